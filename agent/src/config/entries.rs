//! Settings as text, and their conversion to typed values by the flag declarations.

use std::{collections::BTreeMap, error::Error, ops::Deref};

use clap::{
    Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches,
    error::{ContextKind, ContextValue},
    parser::ValueSource,
};
use serde::{Deserialize, Serialize};

const MAX_VALUE_BYTES: usize = 4096;
/// No list accepts more. It is checked before parsing, which takes far more memory than the text.
pub(super) const MAX_LIST_VALUES: usize = 1024;

/// Each key that was given, with its values as text.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Entries(pub BTreeMap<String, Vec<String>>);

impl Entries {
    /// Collects the flags of `T` that are on the command line.
    pub(super) fn from_command_line<T: Args>(matches: &ArgMatches) -> Self {
        let is_explicit = |arg: &&Arg| {
            matches.value_source(arg.get_id().as_str()) == Some(ValueSource::CommandLine)
        };
        let command = build_command::<T>();
        let flags = command.get_arguments().filter(is_explicit);
        Self(flags.filter_map(|arg| get_raw_entry(matches, arg)).collect())
    }

    /// Replaces the keys in `changes`. A key with no values reverts to its default.
    pub fn with_changes(&self, changes: &Self) -> Self {
        Self(self.0.clone().into_iter().chain(changes.0.clone()).collect())
    }

    fn parse_flags(&self, command: &mut Command) -> Result<ArgMatches, clap::Error> {
        let flags = (self.0.iter())
            .flat_map(|(key, values)| values.iter().map(move |value| format!("--{key}={value}")));
        command.try_get_matches_from_mut(flags)
    }
}

/// An invalid setting. `message` never repeats a value, which may hold a password.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error("{message}")]
pub struct KeyError {
    pub key: String,
    pub message: String,
}

impl KeyError {
    pub(super) fn new(key: &str, message: impl Into<String>) -> Self {
        Self { key: key.to_owned(), message: message.into() }
    }
}

/// A group of flags with constraints between their values.
pub trait Validate: Args + FromArgMatches {
    fn validate_constraints(&self) -> Result<(), KeyError> {
        Ok(())
    }
}

/// Valid settings, and the entries that they were parsed from.
#[derive(Clone, Debug)]
pub struct Settings<T> {
    entries: Entries,
    value: T,
}

impl<T: Validate> Settings<T> {
    pub fn from_entries(mut entries: Entries) -> Result<Self, KeyError> {
        let mut command = build_command::<T>();
        for (key, values) in &mut entries.0 {
            let arg = find_flag(&command, key)
                .ok_or_else(|| KeyError::new(key, describe_unknown_key(key, &list_keys::<T>())))?;
            check_limits(arg, key, values).map_err(|message| KeyError::new(key, message))?;
            // One comma-separated string takes a tenth of the memory of many short ones.
            if arg.get_value_delimiter() == Some(',') && values.len() > 1 {
                *values = vec![values.join(",")];
            }
        }
        entries.0.retain(|_, values| !values.is_empty());
        let value = (entries.parse_flags(&mut command))
            .and_then(|mut matches| T::from_arg_matches_mut(&mut matches))
            .map_err(|error| convert_error(&error))?;
        value.validate_constraints()?;
        Ok(Self { entries, value })
    }

    pub fn get_entries(&self) -> &Entries {
        &self.entries
    }

    /// Lists `(key, values, is_list)` for each key that has a value or a default, in `--help` order.
    pub fn list_effective_values(&self) -> Vec<(String, Vec<String>, bool)> {
        let mut command = build_command::<T>();
        let matches = self.entries.parse_flags(&mut command).expect("the entries were validated");
        let get_entry =
            |arg| get_raw_entry(&matches, arg).map(|(key, values)| (key, values, is_list(arg)));
        command.get_arguments().filter_map(get_entry).collect()
    }
}

impl<T> Deref for Settings<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

fn build_command<T: Args>() -> Command {
    T::augment_args(Command::new("settings").no_binary_name(true).disable_help_flag(true))
}

pub(super) fn list_keys<T: Args>() -> Vec<String> {
    build_command::<T>().get_arguments().filter_map(Arg::get_long).map(str::to_owned).collect()
}

fn find_flag<'a>(command: &'a Command, key: &str) -> Option<&'a Arg> {
    command.get_arguments().find(|arg| arg.get_long() == Some(key))
}

fn get_raw_entry(matches: &ArgMatches, arg: &Arg) -> Option<(String, Vec<String>)> {
    let values = matches.get_raw(arg.get_id().as_str())?;
    Some((arg.get_long()?.to_owned(), values.map(|it| it.to_string_lossy().into()).collect()))
}

fn is_list(arg: &Arg) -> bool {
    matches!(arg.get_action(), ArgAction::Append)
}

fn check_limits(arg: &Arg, key: &str, values: &[String]) -> Result<(), String> {
    let mut items = values.iter().flat_map(|it| it.split(|c| Some(c) == arg.get_value_delimiter()));
    if !is_list(arg) && values.len() > 1 {
        Err(format!("{key} takes one value"))
    } else if is_list(arg) && values.iter().flat_map(|it| it.split(',')).count() > MAX_LIST_VALUES {
        Err(format!("{key} exceeds the limit of {MAX_LIST_VALUES} values"))
    } else if items.any(|item| item.len() > MAX_VALUE_BYTES) {
        Err(format!("the value of {key} is longer than the limit of {MAX_VALUE_BYTES} bytes"))
    } else {
        Ok(())
    }
}

pub(super) fn describe_unknown_key(key: &str, known_keys: &[String]) -> String {
    const MAX_KEY_CHARS: usize = 64;
    /// The Jaro-Winkler similarity above which a known key is suggested.
    const MIN_SIMILARITY: f64 = 0.7;
    let key: String = key.chars().take(MAX_KEY_CHARS).collect();
    let normalized = key.to_lowercase().replace('_', "-");
    let scored = known_keys.iter().map(|name| (strsim::jaro_winkler(&normalized, name), name));
    match scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > MIN_SIMILARITY) {
        Some((_, name)) => format!("unknown key {key:?}; did you mean \"{name}\"?"),
        None => format!("unknown key {key:?}; `connshed run --help` lists the keys"),
    }
}

/// Rewrites clap's error in terms of the key, without the value.
fn convert_error(error: &clap::Error) -> KeyError {
    // clap names one invalid flag as a string, such as `--max-wait <D>`, and missing flags as a list.
    let Some(ContextValue::String(flag)) = error.get(ContextKind::InvalidArg) else {
        return KeyError::new("port", "a service needs a port");
    };
    let key = flag.trim_start_matches('-').split([' ', '=', '[']).next().unwrap_or_default();
    let cause = match (error.source(), error.get(ContextKind::ValidValue)) {
        (Some(cause), _) => cause.to_string(),
        (_, Some(ContextValue::Strings(choices))) if !choices.is_empty() => {
            format!("use one of {}", choices.join(", "))
        }
        _ => "it is empty".to_owned(),
    };
    KeyError::new(key, format!("bad value for {key}: {cause}"))
}

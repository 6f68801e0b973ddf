//! Reads and writes the TOML file.

use std::{collections::BTreeMap, fs::File, io::Read, path::Path};

use anyhow::{Context, Result, anyhow, ensure};
use toml::Value;
use toml_parser::lexer::TokenKind::{self, LeftSquareBracket, RightSquareBracket};

use super::{
    Agent, Config, Entries, MAX_SERVICES, Service, Settings,
    entries::{Validate, describe_unknown_key, list_keys},
    reader::{ParseError, ParseResult, TomlReader},
};

const MAX_FILE_BYTES: usize = 4 << 20;
const SERVICE_KEY: &str = "service";
const INVALID_HEADER: &str = "begin each service with [[service]], in double brackets";

impl Config {
    /// `flags` override the file's top-level keys.
    pub fn from_file(path: &Path, flags: &Entries) -> Result<Self> {
        let mut bytes = Vec::with_capacity(MAX_FILE_BYTES + 1);
        File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read {}", path.display()))?;
        let (path, limit) = (path.display(), MAX_FILE_BYTES >> 20);
        ensure!(bytes.len() <= MAX_FILE_BYTES, "{path} is larger than the limit of {limit} MiB");
        let text =
            str::from_utf8(&bytes).with_context(|| format!("{path} must be saved as UTF-8"))?;
        Self::from_toml(text, flags).map_err(|error| anyhow!("{path}:{error}"))
    }

    /// An error starts with `LINE:COLUMN:` if one entry causes it, and with a space otherwise.
    pub fn from_toml(text: &str, flags: &Entries) -> Result<Self> {
        let text = text.trim_start_matches('\u{feff}');
        let mut parser = FileParser {
            agent_keys: list_keys::<Agent>(),
            service_keys: list_keys::<Service>(),
            services: Vec::new(),
        };
        let agent = parser.parse_file(&mut TomlReader::new(text), flags).map_err(|error| {
            let prefix = &text[..text.floor_char_boundary(error.offset)];
            let column = prefix.rsplit('\n').next().unwrap_or_default().chars().count() + 1;
            anyhow!("{}:{column}: {}", prefix.matches('\n').count() + 1, error.message)
        })?;
        Self::new(agent, parser.services).map_err(|error| anyhow!(" {error}"))
    }

    /// Formats a file that parses to the same settings.
    pub fn to_toml(&self) -> String {
        let mut text = format_table(&self.agent);
        for service in &self.services {
            text += &format!("\n[[{SERVICE_KEY}]]\n{}", format_table(service));
        }
        text
    }
}

/// Converts each service as soon as it is read, and stops at the first error, so memory is bounded
/// by the size of valid settings.
struct FileParser {
    agent_keys: Vec<String>,
    service_keys: Vec<String>,
    services: Vec<Settings<Service>>,
}

/// The top level of the file, or one service.
#[derive(Default)]
struct Table {
    offset: usize,
    entries: Entries,
    value_offsets: BTreeMap<String, usize>,
}

impl FileParser {
    fn parse_file(
        &mut self,
        reader: &mut TomlReader,
        flags: &Entries,
    ) -> ParseResult<Settings<Agent>> {
        let mut top_level = Table::default();
        read_lines(reader, |reader| self.parse_entry(reader, &mut top_level, true))?;
        let has_inline_services = top_level.value_offsets.contains_key(SERVICE_KEY);
        let agent = top_level.into_settings(flags)?;
        while reader.kind != TokenKind::Eof {
            let mut table = Table { offset: reader.get_offset(), ..Table::default() };
            parse_header(reader)?;
            if has_inline_services {
                return Err(ParseError::new(table.offset, format!("duplicate key {SERVICE_KEY}")));
            }
            read_lines(reader, |reader| self.parse_entry(reader, &mut table, false))?;
            self.add_service(table)?;
        }
        Ok(agent)
    }

    /// Parses `key = value` into `table`.
    fn parse_entry(
        &mut self,
        reader: &mut TomlReader,
        table: &mut Table,
        is_top_level: bool,
    ) -> ParseResult<()> {
        let key_offset = reader.get_offset();
        let key = reader.read_key()?;
        self.check_key(&key, is_top_level)
            .map_err(|message| ParseError::new(key_offset, message))?;
        reader.expect_token(TokenKind::Equals)?;
        if table.value_offsets.insert(key.clone(), reader.get_offset()).is_some() {
            return Err(ParseError::new(key_offset, format!("duplicate key {key}")));
        }
        if key == SERVICE_KEY {
            return self.parse_inline_services(reader);
        }
        let values = reader.read_values(&key)?;
        table.entries.0.insert(key, values);
        Ok(())
    }

    fn check_key(&self, key: &String, is_top_level: bool) -> Result<(), String> {
        match (is_top_level, self.agent_keys.contains(key), self.service_keys.contains(key)) {
            (true, true, _) | (false, _, true) => Ok(()),
            (true, ..) if key == SERVICE_KEY => Ok(()),
            (true, _, true) => {
                Err(format!("{key} belongs to a service; put it under a [[service]] line"))
            }
            (false, true, _) => {
                Err(format!("{key} is a top-level key; put it before the first [[service]]"))
            }
            (true, ..) => Err(describe_unknown_key(
                key,
                &[&self.agent_keys[..], &[SERVICE_KEY.into()]].concat(),
            )),
            (false, ..) => Err(describe_unknown_key(key, &self.service_keys)),
        }
    }

    /// Parses the value of `service = [{ port = 80 }]`, TOML's other form of `[[service]]`.
    fn parse_inline_services(&mut self, reader: &mut TomlReader) -> ParseResult<()> {
        let check_token = |reader: &TomlReader, kind| {
            let offset = reader.get_offset();
            (reader.kind == kind).then_some(offset).ok_or(ParseError::new(offset, INVALID_HEADER))
        };
        check_token(reader, LeftSquareBracket)?;
        reader.read_list(RightSquareBracket, |reader| {
            let offset = check_token(reader, TokenKind::LeftCurlyBracket)?;
            let mut table = Table { offset, ..Table::default() };
            let parse_entry = |reader: &mut TomlReader| self.parse_entry(reader, &mut table, false);
            reader.read_list(TokenKind::RightCurlyBracket, parse_entry)?;
            self.add_service(table)
        })
    }

    fn add_service(&mut self, table: Table) -> ParseResult<()> {
        if self.services.len() == MAX_SERVICES {
            let message = format!("this service exceeds the limit of {MAX_SERVICES} services");
            return Err(ParseError::new(table.offset, message));
        }
        table.into_settings(&Entries::default()).map(|service| self.services.push(service))
    }
}

/// Calls `parse_line` for each non-empty line up to the next table header.
fn read_lines(
    reader: &mut TomlReader,
    mut parse_line: impl FnMut(&mut TomlReader) -> ParseResult<()>,
) -> ParseResult<()> {
    while reader.kind != TokenKind::Eof {
        reader.expect_token(TokenKind::Newline)?;
        match reader.kind {
            LeftSquareBracket => break,
            TokenKind::Newline | TokenKind::Eof => {}
            _ => parse_line(reader)?,
        }
    }
    Ok(())
}

fn parse_header(reader: &mut TomlReader) -> ParseResult<()> {
    let offset = reader.get_offset();
    reader.expect_token(LeftSquareBracket)?;
    let is_array = reader.accept_token(LeftSquareBracket)?;
    let key_offset = reader.get_offset();
    let key = reader.read_key()?;
    if key != SERVICE_KEY {
        return Err(ParseError::new(key_offset, describe_unknown_key(&key, &[SERVICE_KEY.into()])));
    }
    if !is_array {
        return Err(ParseError::new(offset, INVALID_HEADER));
    }
    reader.expect_token(RightSquareBracket)?;
    reader.expect_token(RightSquareBracket)
}

impl Table {
    fn into_settings<T: Validate>(mut self, overrides: &Entries) -> ParseResult<Settings<T>> {
        self.entries.0.extend(overrides.0.clone());
        Settings::from_entries(self.entries).map_err(|error| {
            let offset = self.value_offsets.get(&error.key).unwrap_or(&self.offset);
            ParseError::new(*offset, error.message)
        })
    }
}

fn format_table<T: Validate>(settings: &Settings<T>) -> String {
    let convert_text = |text: String| {
        // A value is left unquoted only if it parses back to the same text.
        let unquoted = text.parse().map(Value::Integer).or(text.parse().map(Value::Boolean));
        unquoted.ok().filter(|value| value.to_string() == text).unwrap_or(Value::String(text))
    };
    let format_line = |(key, texts, is_list): (String, Vec<String>, bool)| {
        let mut values: Vec<_> = texts.into_iter().map(convert_text).collect();
        format!("{key} = {}\n", if is_list { Value::Array(values) } else { values.remove(0) })
    };
    settings.list_effective_values().into_iter().map(format_line).collect()
}

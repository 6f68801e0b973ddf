//! Loads settings from the flags of one service, or from a file.

use std::path::PathBuf;

use anyhow::Result;
use clap::{Arg, ArgMatches, Args, Command, FromArgMatches, value_parser};

use super::{Agent, Config, Entries, Service, Settings};

const CONFIG_FLAG: &str = "config";

#[derive(Clone, Debug)]
pub struct ConfigSource {
    pub file: Option<PathBuf>,
    agent_flags: Entries,
    service_flags: Entries,
}

impl ConfigSource {
    pub fn load_config(&self) -> Result<Config> {
        match &self.file {
            Some(path) => Config::from_file(path, &self.agent_flags),
            None => Config::new(
                Settings::from_entries(self.agent_flags.clone())?,
                vec![Settings::from_entries(self.service_flags.clone())?],
            ),
        }
    }
}

impl Args for ConfigSource {
    fn augment_args(command: Command) -> Command {
        let file = Arg::new(CONFIG_FLAG)
            .long(CONFIG_FLAG)
            .value_name("FILE")
            .value_parser(value_parser!(PathBuf));
        let file = file
            .help("Read the services from a TOML file")
            .help_heading("Agent")
            .conflicts_with_all(Service::group_id());
        let command = Agent::augment_args(Service::augment_args(command)).arg(file);
        command.mut_args(|arg| match arg.get_id().as_str() {
            "port" => arg.required(false).required_unless_present(CONFIG_FLAG),
            // clap would print an invalid value, so `load_config` validates these instead.
            _ if arg.get_long().is_some_and(|key| Service::SECRET_KEYS.contains(&key)) => {
                arg.value_parser(value_parser!(String))
            }
            _ => arg,
        })
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for ConfigSource {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self {
            file: matches.get_one(CONFIG_FLAG).cloned(),
            agent_flags: Entries::from_command_line::<Agent>(matches),
            service_flags: Entries::from_command_line::<Service>(matches),
        })
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|source| *self = source)
    }
}

//! One settings type behind the flags, the TOML file and `set`.
//!
//! Each setting is declared once, as a flag. The file and `set` are turned into [`Entries`], and
//! those are parsed by the same declarations.

mod address;
mod entries;
mod file;
pub mod redact;
mod sample_source;
pub mod selector;
mod service;
mod source;
#[cfg(test)]
mod tests;
mod values;

use std::path::PathBuf;

use anyhow::{Result, bail, ensure};
use clap::{Args, ValueEnum};

pub use self::{
    address::{Endpoint, PgBouncerUrl, StreamAddress, UserInfo},
    entries::{Entries, KeyError, Settings},
    sample_source::{SourceSettings, SourceUrl},
    service::{Action, Service, ServiceId, hook_name},
    source::Source,
    values::{Listen, duration, rate},
};

pub const MAX_SERVICES: usize = 512;
/// Kernel memory is set aside for each namespace, and a container holds few services.
pub const MAX_SERVICES_IN_CONTAINER: usize = 32;

pub const DEFAULT_SOCKET: &str = "/run/connshed/control.sock";

/// The settings of the agent as a whole: the top-level keys of the file.
#[derive(Args, Clone, Debug, PartialEq)]
#[command(next_help_heading = "Agent")]
pub struct Agent {
    /// The control socket
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET)]
    pub socket: PathBuf,
    /// Where to serve /metrics, /healthz and /ready, or "off"
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:9478")]
    pub metrics_listen: Listen,
    /// How to write the log, which goes to standard error
    #[arg(long, value_name = "FORMAT", default_value = "text", ignore_case = true)]
    pub log_format: LogFormat,
    /// Log up to ten shed connections a second
    #[arg(long, value_name = "BOOL", default_value = "false", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", action = clap::ArgAction::Set, value_parser = values::switch)]
    pub log_shed: bool,
    /// The host's cgroup v2 tree, for an agent in a container [default: the cgroup v2 mount]
    #[arg(long, value_name = "PATH")]
    pub cgroup_root: Option<PathBuf>,
}

impl entries::Checked for Agent {}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone, Debug)]
pub struct Config {
    pub agent: Settings<Agent>,
    pub services: Vec<Settings<Service>>,
}

impl Config {
    /// Checks what no one service can: that they fit together.
    pub fn new(agent: Settings<Agent>, services: Vec<Settings<Service>>) -> Result<Self> {
        ensure!(
            services.len() <= MAX_SERVICES,
            "{} services are more than the limit of {MAX_SERVICES}",
            services.len()
        );
        for (index, service) in services.iter().enumerate() {
            let earlier = &services[..index];
            let name = service.name();
            if earlier.iter().any(|other| other.id().overlaps(&service.id())) {
                bail!(
                    "port {} is listed twice; keep one entry, or give each an address of its own",
                    service.port
                );
            }
            if service.name.is_some()
                && services.iter().filter(|other| other.name() == name).count() > 1
            {
                bail!("two services are named {name}; rename one");
            }
            if service.agent_check.is_some()
                && earlier.iter().any(|other| other.agent_check == service.agent_check)
            {
                bail!("service {name} has the agent-check address of another; give each its own");
            }
            let neighbours = earlier
                .iter()
                .filter(|other| other.netns.is_some() && other.netns == service.netns);
            ensure!(
                neighbours.count() < MAX_SERVICES_IN_CONTAINER,
                "service {name} is past the limit of {MAX_SERVICES_IN_CONTAINER} for one netns; run an agent inside it"
            );
        }
        Ok(Self { agent, services })
    }
}

//! The command line. One file a command.

mod check;
mod events;
mod incidents;
mod override_command;
mod set;
mod stats;
mod status;
mod table;
mod top;

use std::{
    io::{self, ErrorKind, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::Result;
use clap::{CommandFactory, Parser, Subcommand};
use serde::Serialize;

use crate::{
    api::{Request, RequestError, Snapshot, client::send_request},
    config::{Config, ConfigSource, DEFAULT_SOCKET, Entries, KeyError},
};

/// Sheds new TCP connections in the kernel before an overloaded service collapses
#[derive(Parser)]
#[command(name = "connshed", version, max_term_width = 100)]
pub struct Cli {
    /// The agent's control socket
    #[arg(long, value_name = "PATH", default_value = DEFAULT_SOCKET, global = true)]
    socket: PathBuf,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    #[command(about = "Protect a service, or those in a file, until stopped", long_about = None)]
    Run(ConfigSource),
    #[command(about = "Test the kernel, privileges, listener and signals for `run`, and change nothing", long_about = None)]
    Check(ConfigSource),
    Status(status::Options),
    Stats(stats::Options),
    Top(top::Options),
    Events(events::Options),
    Incidents(incidents::Options),
    Set(set::Options),
    Override(override_command::Options),
    /// Print the running agent's effective settings, as a file that `run` accepts
    Config {
        /// Print those of this file instead, which also checks it
        #[arg(long, value_name = "FILE")]
        config: Option<PathBuf>,
    },
    /// Print a completion script for a shell
    Completions {
        shell: clap_complete::Shell,
    },
    /// Write the man pages, for packaging
    #[command(hide = true)]
    ManPages {
        #[arg(value_name = "DIR")]
        output_directory: PathBuf,
    },
}

/// `run_agent` implements `connshed run`.
pub fn run_command_line(run_agent: fn(ConfigSource) -> Result<()>) -> ExitCode {
    let Err(error) = Cli::parse().run_command(run_agent) else { return ExitCode::SUCCESS };
    // The reader of the pipe has exited.
    if error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
    {
        return ExitCode::SUCCESS;
    }
    let _ = writeln!(io::stderr(), "error: {error:#}");
    let is_usage = error.is::<KeyError>()
        || error.downcast_ref::<RequestError>().is_some_and(|error| error.is_usage);
    ExitCode::from(if is_usage { 2 } else { 1 })
}

impl Cli {
    fn run_command(self, run_agent: fn(ConfigSource) -> Result<()>) -> Result<()> {
        let socket = &self.socket;
        match self.command {
            Command::Run(source) => run_agent(source),
            Command::Check(source) => check::run_command(&source.load_config()?),
            Command::Status(options) => options.run_command(socket),
            Command::Stats(options) => options.run_command(socket),
            Command::Top(options) => options.run_command(socket),
            Command::Events(options) => options.run_command(socket),
            Command::Incidents(options) => options.run_command(socket),
            Command::Set(options) => options.run_command(socket),
            Command::Override(options) => options.run_command(socket),
            Command::Config { config: Some(file) } => {
                print_text(&Config::from_file(&file, &Entries::default())?.to_toml())
            }
            Command::Config { config: None } => {
                print_text(&send_request::<String>(socket, &Request::Config)?)
            }
            Command::ManPages { output_directory } => {
                Ok(clap_mangen::generate_to(Self::command(), output_directory)?)
            }
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Self::command(), "connshed", &mut script);
                print_text(&String::from_utf8(script)?)
            }
        }
    }
}

fn fetch_snapshot(socket: &Path) -> Result<Snapshot> {
    send_request(socket, &Request::Snapshot)
}

/// Unlike `print!`, this does not panic at a closed pipe.
fn print_text(text: &str) -> Result<()> {
    let mut out = io::stdout().lock();
    Ok(out.write_all(text.as_bytes()).and_then(|()| out.flush())?)
}

fn print_json(value: &impl Serialize) -> Result<()> {
    print_text(&(serde_json::to_string(value)? + "\n"))
}

#[cfg(test)]
#[test]
fn the_flags_are_consistent() {
    Cli::command().debug_assert();
}

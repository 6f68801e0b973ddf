//! `connshed override`

use std::{path::Path, time::Duration};

use anyhow::Result;

use super::print_text;
use crate::{
    api::{Override, Request, Target, client::send_request},
    config::{duration, rate},
    units::Rate,
};

/// Replace the controller's decision for a time
#[derive(clap::Args)]
pub struct Options {
    #[command(subcommand)]
    mode: Mode,
    /// How long the override lasts, up to 24h
    #[arg(long = "for", value_name = "D", default_value = "10m", value_parser = duration, global = true)]
    duration: Duration,
    #[command(flatten)]
    target: Target,
}

#[derive(clap::Subcommand)]
enum Mode {
    /// Admit everything, even past max-rate
    Open,
    /// Admit only exempt sources
    Closed,
    /// Admit this many new connections a second
    Rate {
        #[arg(value_name = "N", value_parser = rate)]
        rate: Rate,
    },
    /// Return control to the controller now
    Clear,
}

impl Options {
    pub fn run_command(self, socket: &Path) -> Result<()> {
        let mode = match self.mode {
            Mode::Open => Some(Override::Open),
            Mode::Closed => Some(Override::Closed),
            Mode::Rate { rate } => Some(Override::Rate(rate)),
            Mode::Clear => None,
        };
        print_text(&send_request::<String>(
            socket,
            &Request::Override {
                target: self.target,
                mode: mode.map(|mode| (mode, self.duration)),
            },
        )?)
    }
}

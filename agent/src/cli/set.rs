//! `connshed set`

use std::path::Path;

use anyhow::Result;

use super::print_text;
use crate::{
    api::{Request, RequestError, Target, client::send_request},
    config::Entries,
};

/// Change settings of the running agent, all or none, until it reloads or restarts
#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    target: Target,
    /// Such as max-wait=100ms. Keys are `run`'s flags; KEY= restores the default; repeat a key for a list
    #[arg(value_name = "KEY=VALUE", required = true)]
    changes: Vec<String>,
}

impl Options {
    pub fn run_command(self, socket: &Path) -> Result<()> {
        let mut changes = Entries::default();
        for change in &self.changes {
            let (key, value) = change.split_once('=').ok_or(RequestError::from_usage(
                "write each change as KEY=VALUE, such as max-wait=100ms",
            ))?;
            changes
                .0
                .entry(key.to_owned())
                .or_default()
                .extend((!value.is_empty()).then(|| value.to_owned()));
        }
        print_text(&send_request::<String>(socket, &Request::Set { target: self.target, changes })?)
    }
}

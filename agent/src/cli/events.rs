//! `connshed events`

use std::{path::Path, thread, time::Duration};

use anyhow::Result;

use super::{print_json, print_text};
use crate::api::{Event, Request, client::send_request};

/// List recent changes of state, each with the signal, value and threshold that caused it
#[derive(clap::Args)]
pub struct Options {
    /// Keep listing new events
    #[arg(long, short)]
    follow: bool,
    /// Print JSON, one line an event
    #[arg(long)]
    json: bool,
}

impl Options {
    pub fn run_command(&self, socket: &Path) -> Result<()> {
        let mut seen = None;
        loop {
            for event in
                send_request::<Vec<Event>>(socket, &Request::Events { after: seen.clone() })?
            {
                if self.json {
                    print_json(&event)?;
                } else {
                    print_text(&format!(
                        "{}  {}  {}\n",
                        event.time,
                        event.service.as_deref().unwrap_or("agent"),
                        event.message
                    ))?;
                }
                seen = Some(event.to_cursor());
            }
            if !self.follow {
                return Ok(());
            }
            thread::sleep(Duration::from_millis(200));
        }
    }
}

//! `connshed top`

mod history;
mod screen;

use std::{
    io::{self, IsTerminal},
    path::Path,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use ratatui::{
    DefaultTerminal,
    crossterm::event::{self, KeyCode, KeyModifiers},
};

use self::{history::History, screen::Screen};
use super::fetch_snapshot;
use crate::api::RequestError;

const REFRESH_INTERVAL: Duration = Duration::from_millis(500);

/// Plot connections, completed and abandoned requests, and latency against the budget, live
#[derive(clap::Args)]
pub struct Options {
    /// Start with the service on this port
    #[arg(long, value_name = "N")]
    port: Option<u16>,
}

impl Options {
    pub fn run_command(&self, socket: &Path) -> Result<()> {
        ensure!(
            io::stdout().is_terminal(),
            RequestError::from_usage(
                "top needs a terminal; for a pipe, use `connshed stats --watch`"
            )
        );
        let history = History::new(fetch_snapshot(socket)?);
        let selected =
            history.latest.services.iter().position(|service| Some(service.port) == self.port);
        ensure!(
            selected.is_some() || self.port.is_none(),
            RequestError::from_usage("the agent has no service on that port")
        );
        let screen = Screen { history, selected: selected.unwrap_or(0), error: None };
        let result = run_event_loop(&mut ratatui::try_init()?, screen, socket);
        ratatui::try_restore()?;
        result
    }
}

fn run_event_loop(terminal: &mut DefaultTerminal, mut screen: Screen, socket: &Path) -> Result<()> {
    let mut refreshed = Instant::now();
    loop {
        terminal.draw(|frame| screen.draw_frame(frame))?;
        if !event::poll(REFRESH_INTERVAL.saturating_sub(refreshed.elapsed()))? {
            refreshed = Instant::now();
            // The agent may be restarting, so an error is displayed and is not fatal.
            screen.error = fetch_snapshot(socket)
                .map(|snapshot| screen.history.add_snapshot(snapshot))
                .err()
                .map(|error| error.to_string());
            continue;
        }
        let Some(key) = event::read()?.as_key_press_event() else { continue };
        let services = screen.history.latest.services.len().max(1);
        match key.code {
            KeyCode::Char('q') | KeyCode::Esc => return Ok(()),
            KeyCode::Char('c') if key.modifiers.contains(KeyModifiers::CONTROL) => return Ok(()),
            KeyCode::Right | KeyCode::Down | KeyCode::Tab => {
                screen.selected = (screen.selected + 1) % services
            }
            KeyCode::Left | KeyCode::Up | KeyCode::BackTab => {
                screen.selected = (screen.selected + services - 1) % services
            }
            _ => {}
        }
    }
}

//! Sends notifications to systemd, if it is listening.

use std::{
    sync::mpsc::{self, SyncSender},
    thread,
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tracing::debug;

/// systemd's socket can fill up, so a separate thread does the sending.
pub struct Notifier(SyncSender<NotifyState<'static>>);

impl Notifier {
    pub fn start_thread() -> Result<Self> {
        let (sender, states) = mpsc::sync_channel(2);
        let send_states = move || {
            for state in states {
                if let Err(error) = sd_notify::notify(&[state]) {
                    debug!("cannot notify systemd: {error}");
                }
            }
        };
        thread::Builder::new()
            .name("notify".to_owned())
            .spawn(send_states)
            .context("cannot start a thread")?;
        Ok(Self(sender))
    }

    pub fn send_state(&self, state: NotifyState<'static>) {
        if let Err(error) = self.0.try_send(state) {
            debug!("systemd is not reading its notifications: {error}");
        }
    }
}

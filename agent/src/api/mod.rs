//! The messages between the daemon and its clients: the commands, and the HTTP server.

pub mod client;
mod snapshot;

use std::{fmt, sync::Arc, time::Duration};

use clap::Args;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

pub use self::snapshot::*;
use crate::config::Entries;

/// Attaching XDP can take a NIC several seconds.
pub const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
pub const MAX_REQUEST_BYTES: u64 = 256 << 10;

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Request {
    Snapshot,
    Config,
    Events {
        after: Option<EventCursor>,
    },
    Incidents,
    Set {
        target: Target,
        changes: Entries,
    },
    /// `None` clears the override.
    Override {
        target: Target,
        mode: Option<(Override, Duration)>,
    },
}

/// The client knows from its request which variant to expect.
#[derive(Debug, Serialize)]
#[serde(untagged)]
pub enum Response {
    Snapshot(Snapshot),
    Events(Vec<Event>),
    Incidents(Vec<Incident>),
    Text(String),
}

/// The services that a command applies to.
#[derive(Args, Clone, Debug, Default, Serialize, Deserialize)]
#[group(multiple = false)]
pub struct Target {
    /// The service on this port, where the agent has several
    #[arg(long, value_name = "N", global = true)]
    port: Option<u16>,
    /// The service of this name
    #[arg(long, value_name = "NAME", global = true)]
    service: Option<String>,
    /// Every service
    #[arg(long, global = true)]
    all: bool,
}

impl Target {
    /// Returns the indices of the matching services, given each one's port and name. Only a command
    /// that `is_harmless` applies to several without `--all`.
    pub fn select_services<'a>(
        &self,
        services: impl Iterator<Item = (u16, &'a str)>,
        is_harmless: bool,
    ) -> Result<Vec<usize>, RequestError> {
        let is_match = |(port, name): (u16, &str)| {
            self.port.is_none_or(|expected| expected == port)
                && self.service.as_ref().is_none_or(|expected| expected == name)
        };
        let indices: Vec<_> = services
            .enumerate()
            .filter(|&(_, service)| is_match(service))
            .map(|(index, _)| index)
            .collect();
        match indices.len() {
            0 => Err(RequestError::from_usage(
                "the agent has no such service; `connshed status` lists its services",
            )),
            count @ 2.. if !self.all && !is_harmless => Err(RequestError::from_usage(format!(
                "that would change {count} services; choose with --port, --service or --all"
            ))),
            _ => Ok(indices),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct RequestError {
    message: String,
    /// The request itself is invalid, which is exit code 2.
    pub is_usage: bool,
}

impl RequestError {
    pub fn from_usage(message: impl fmt::Display) -> Self {
        Self { message: message.to_string(), is_usage: true }
    }

    pub fn from_failure(message: impl fmt::Display) -> Self {
        Self { message: format!("{message:#}"), is_usage: false }
    }
}

pub type ReplySender = oneshot::Sender<Result<Response, RequestError>>;

/// Delivers requests to the daemon from another thread. The function must not block.
#[derive(Clone)]
pub struct RequestSender(pub Arc<dyn Fn(Request, ReplySender) + Send + Sync>);

impl RequestSender {
    pub async fn send_request(&self, request: Request) -> Result<Response, RequestError> {
        let (sender, reply) = oneshot::channel();
        self.0(request, sender);
        reply.await.unwrap_or_else(|_| Err(RequestError::from_failure("the agent is stopping")))
    }
}

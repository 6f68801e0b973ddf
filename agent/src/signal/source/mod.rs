//! The interface of a source of samples, and the parts that all sources share.
//!
//! To add a source, implement [`SampleSource`] and create it in `Sampler::new`.

mod connector;
mod credentials;

use std::{error::Error, time::Duration};

use futures_util::future::BoxFuture;

pub use self::{
    connector::{Connector, Dial, Stream},
    credentials::{Credentials, read_credentials},
};
use super::sample::Sample;
use crate::config::redact::format_root_cause;

/// Covers a whole fetch: name resolution, connecting, authentication and reading.
pub const FETCH_TIMEOUT: Duration = Duration::from_secs(2);

pub trait SampleSource: Send {
    /// The caller may drop the future at any await point, which must close the connection.
    fn fetch_sample(&mut self) -> BoxFuture<'_, Result<Sample, SourceError>>;

    /// One line that names the metrics being read, after the first successful fetch.
    fn describe_selection(&self) -> Option<String>;
}

/// A failed fetch. `message` gives the cause and the next step, and any text in it that came from
/// the service has been sanitized.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct SourceError {
    pub kind: ErrorKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ErrorKind {
    /// The service is down, slow or faulty.
    Transient,
    /// A setting must change.
    Misconfigured,
    /// The response lacks the selected metrics, so a selector must change.
    NoMatch,
}

impl SourceError {
    pub fn new_transient(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Transient, message: message.into() }
    }

    pub fn new_misconfigured(message: impl Into<String>) -> Self {
        Self { kind: ErrorKind::Misconfigured, message: message.into() }
    }

    pub fn from_protocol_error(error: &(dyn Error + 'static)) -> Self {
        Self::new_transient(format!(
            "the request failed ({}); check the port, the protocol and the service's log",
            format_root_cause(error)
        ))
    }

    pub fn is_misconfigured(&self) -> bool {
        self.kind != ErrorKind::Transient
    }
}

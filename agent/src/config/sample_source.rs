//! The settings that say where a service's samples come from.

use std::{fmt, path::PathBuf};

use super::{Endpoint, PgBouncerUrl, StreamAddress, selector::SelectorText};

#[derive(Clone, Debug, PartialEq)]
pub struct SourceSettings {
    pub url: SourceUrl,
    pub credentials_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    pub depth_metric: Option<SelectorText>,
    pub wait_metric: Option<SelectorText>,
    pub completed_metric: Option<SelectorText>,
}

/// `Display` and `Debug` redact secrets.
#[derive(Clone, Debug, PartialEq)]
pub enum SourceUrl {
    Scrape(Endpoint),
    PgBouncer(PgBouncerUrl),
}

impl SourceUrl {
    /// Returns `None` for a Unix socket.
    pub fn get_tcp_port(&self) -> Option<u16> {
        let (Self::Scrape(Endpoint { address, .. })
        | Self::PgBouncer(PgBouncerUrl { address, .. })) = self;
        if let StreamAddress::Tcp { port, .. } = address { Some(*port) } else { None }
    }
}

impl fmt::Display for SourceUrl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scrape(endpoint) => endpoint.fmt(f),
            Self::PgBouncer(url) => url.fmt(f),
        }
    }
}

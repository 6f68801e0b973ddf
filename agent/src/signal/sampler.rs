//! Creates the [`SampleSource`] that the settings name, and applies the timeout to it.

use std::sync::Arc;

use tokio::time::timeout;

use super::{
    pgbouncer::PgBouncerSource,
    sample::Sample,
    scrape::Scraper,
    source::{Dial, FETCH_TIMEOUT, SampleSource, SourceError, read_credentials},
};
use crate::config::{SourceSettings, SourceUrl};

pub struct Sampler {
    source: Box<dyn SampleSource>,
    redacted_url: String,
}

impl Sampler {
    /// Validates `settings` and the files that they name. Needs neither a runtime nor the network.
    pub fn new(settings: SourceSettings, dial: Arc<dyn Dial>) -> anyhow::Result<Self> {
        settings.credentials_file.as_deref().map(read_credentials).transpose()?;
        anyhow::ensure!(
            settings.ca_file.is_none()
                || matches!(&settings.url, SourceUrl::Scrape(endpoint) if endpoint.is_https()),
            "--ca-file applies only to an https:// URL in --scrape; remove it"
        );
        let source: Box<dyn SampleSource> = match &settings.url {
            SourceUrl::Scrape(endpoint) => Box::new(Scraper::new(endpoint, &settings, dial)?),
            SourceUrl::PgBouncer(url) => Box::new(PgBouncerSource::new(url, &settings, dial)?),
        };
        Ok(Self { source, redacted_url: settings.url.to_string() })
    }

    /// Fetches one sample within [`FETCH_TIMEOUT`]. Dropping the future closes the connection.
    pub async fn fetch_sample(&mut self) -> Result<Sample, SourceError> {
        let result =
            timeout(FETCH_TIMEOUT, self.source.fetch_sample()).await.unwrap_or_else(|_| {
                Err(SourceError::new_transient(format!(
                    "no complete response within {FETCH_TIMEOUT:?}; \
                 check that its host name resolves and that it responds under load"
                )))
            });
        result.map_err(|error| SourceError {
            message: format!("cannot read {}: {error}", self.redacted_url),
            ..error
        })
    }

    /// One line that names the metrics being read, after the first successful fetch.
    pub fn describe_selection(&self) -> Option<String> {
        self.source.describe_selection()
    }
}

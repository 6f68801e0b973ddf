//! Scrapes a Prometheus, OpenMetrics or JSON endpoint.
//!
//! [`http`] fetches the body, [`response`] parses it into series, and a [`plan`] maps those to the
//! fields of a sample. The plan comes from the operator's [`selectors`] and from [`detect`].

mod catalog;
mod detect;
mod exposition;
mod http;
mod json;
mod labels;
mod line;
mod plan;
mod response;
mod selectors;
mod suggest;
#[cfg(test)]
mod tests;
mod totals;

use std::sync::Arc;

use futures_util::future::BoxFuture;

use self::{
    http::HttpClient,
    plan::Plan,
    response::{Response, ResponseParser},
    selectors::MetricSelectors,
    totals::Totals,
};
use super::{
    sample::Sample,
    source::{Dial, ErrorKind, SampleSource, SourceError},
};
use crate::config::{Endpoint, SourceSettings, selector::Metric};

pub struct Scraper {
    client: HttpClient,
    selectors: MetricSelectors,
    /// Every metric that a plan could read, so that a new plan can be built from any response.
    candidates: Vec<Metric>,
    plan: Option<Plan>,
    totals: Totals,
    description: Option<String>,
    /// Set if scraping resets the service's statistics. No further request is sent.
    fatal_error: Option<SourceError>,
}

impl SampleSource for Scraper {
    fn fetch_sample(&mut self) -> BoxFuture<'_, Result<Sample, SourceError>> {
        Box::pin(async {
            self.fatal_error.clone().map_or(Ok(()), Err)?;
            let (format, body) = self.client.send_request(self.selectors.format).await?;
            let records_names = self.plan.is_none() && self.selectors.has_named_metric();
            let mut parser = ResponseParser::new(format, &self.candidates, records_names);
            http::read_body(body, |chunk| parser.parse_chunk(chunk)).await?;
            let response = parser.into_response()?;
            self.read_sample(&response)
        })
    }

    fn describe_selection(&self) -> Option<String> {
        self.description.clone()
    }
}

impl Scraper {
    pub fn new(
        endpoint: &Endpoint,
        settings: &SourceSettings,
        dial: Arc<dyn Dial>,
    ) -> anyhow::Result<Self> {
        let selectors = MetricSelectors::new(settings)?;
        Ok(Self {
            client: HttpClient::new(endpoint, settings, dial)?,
            candidates: selectors.list_candidates(),
            selectors,
            plan: None,
            totals: Totals::default(),
            description: None,
            fatal_error: None,
        })
    }

    /// Keeps the current plan while it matches any series, so that a second pool does not end
    /// protection, unless a queue of higher precedence has appeared.
    fn read_sample(&mut self, response: &Response) -> Result<Sample, SourceError> {
        if self.selectors.is_automatic() {
            detect::check_reset_on_read(response)
                .inspect_err(|error| self.fatal_error = Some(error.clone()))?;
        }
        let build_plan = || Plan::new(&self.selectors, response);
        let plan = match &mut self.plan {
            Some(plan) if plan.matches_response(response) => {
                if plan.is_superseded(&self.selectors, response) {
                    *plan = build_plan()?;
                }
                plan
            }
            Some(plan) => {
                *plan = build_plan().map_err(|error| match error.kind {
                    ErrorKind::NoMatch => SourceError::new_transient(
                        "the selected metrics are gone; check whether the service is restarting",
                    ),
                    _ => error,
                })?;
                plan
            }
            vacant => vacant.insert(build_plan()?),
        };
        let (sample, description) = plan.read_sample(response, &mut self.totals)?;
        self.description = Some(description);
        Ok(sample)
    }
}

//! Scrapes mock servers on loopback through [`Sampler`].

mod detection;
mod exposition;
mod limits;
mod properties;
mod selectors;
mod suggestions;
mod transport;

use std::sync::Arc;

use crate::{
    config::SourceSettings,
    signal::{sample::Sample, sampler::Sampler, source::SourceError, test_support::*},
};

fn start_server(bodies: &[&str]) -> MockServer {
    let is_json = |body: &str| body.starts_with("{\"") && body.ends_with('}');
    let build_response =
        |body: &&str| build_ok_response(if is_json(body) { JSON } else { TEXT }, body);
    MockServer::with_responses(bodies.iter().map(build_response).collect())
}

/// Creates a sampler whose server sends `bodies` in order.
fn create_scraper(bodies: &[&str], selectors: &[(&str, &str)]) -> Sampler {
    create_sampler(create_settings(&start_server(bodies).get_url(), selectors))
}

async fn fetch_once(body: &str, selectors: &[(&str, &str)]) -> Sample {
    create_scraper(&[body], selectors).fetch_sample().await.unwrap()
}

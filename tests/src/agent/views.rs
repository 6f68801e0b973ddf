//! Parsed `status --json` and `/metrics` output.

use std::fmt;
use std::net::SocketAddr;

use serde::Deserialize;
use serde_json::Value;

use crate::Namespace;

/// The output of `status --json`. The accessors refer to the selected service, by default the
/// first.
#[derive(Clone, Debug)]
pub struct Status {
    pub json: Value,
    index: usize,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
pub struct Counters {
    pub offered: u64,
    pub admitted: u64,
    pub refused: u64,
    pub dropped: u64,
    pub responded: u64,
}

/// The counts in a service's `requests` object.
#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Eq)]
pub struct RequestCounts {
    pub in_flight: u64,
    pub completed: u64,
    pub abandoned: u64,
}

impl Counters {
    pub fn count_shed(&self) -> u64 {
        self.refused + self.dropped + self.responded
    }
}

impl Status {
    #[track_caller]
    pub(super) fn parse(text: &str) -> Self {
        let json = serde_json::from_str(text);
        let json = json.unwrap_or_else(|error| panic!("status is not JSON ({error}): {text}"));
        Self { json, index: 0 }
    }

    /// Returns the same status with the service on `port` selected.
    #[track_caller]
    pub fn select_port(&self, port: u16) -> Self {
        let mut services = self.json["services"].as_array().into_iter().flatten();
        let index = services.position(|service| service["port"] == port);
        Self {
            json: self.json.clone(),
            index: index.unwrap_or_else(|| panic!("no service on port {port}: {self}")),
        }
    }

    pub fn get_service(&self) -> &Value {
        &self.json["services"][self.index]
    }

    #[track_caller]
    pub fn get_state(&self) -> &str {
        let state = self.get_service()["state"].as_str();
        state.unwrap_or_else(|| panic!("status has no state: {self}"))
    }

    #[track_caller]
    pub fn is_shedding(&self) -> bool {
        self.get_state() == "shedding"
    }

    #[track_caller]
    pub fn get_request_counts(&self) -> RequestCounts {
        RequestCounts::deserialize(&self.get_service()["requests"])
            .unwrap_or_else(|error| panic!("status has no valid `requests` ({error}): {self}"))
    }

    /// Returns the client timeout that the agent has estimated, in seconds.
    pub fn get_client_timeout(&self) -> Option<f64> {
        self.get_service()["requests"]["client_timeout_seconds"].as_f64()
    }

    #[track_caller]
    pub fn get_counters(&self) -> Counters {
        Counters::deserialize(&self.get_service()["counters"])
            .unwrap_or_else(|error| panic!("status has no valid `counters` ({error}): {self}"))
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.json.fmt(f)
    }
}

/// A response in the Prometheus text format, from the agent or from a service.
#[derive(Clone, Debug)]
pub struct Metrics {
    pub text: String,
}

impl Metrics {
    #[track_caller]
    pub fn fetch_from(from: &Namespace, address: SocketAddr) -> Self {
        match from.http_get(address, "/metrics") {
            Ok(response) if response.status == 200 => Self { text: response.body },
            failure => panic!("cannot fetch /metrics from {address}: {failure:?}"),
        }
    }

    /// Returns the sum of the series `name` that have all of `labels`, or `None` if none matches.
    pub fn sum_series(&self, name: &str, labels: &[(&str, &str)]) -> Option<f64> {
        let parse_value = |line: &str| {
            let (series, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let has_label = |(key, text): &(&str, &str)| {
                let contains_label =
                    |separator| series.contains(&format!("{separator}{key}=\"{text}\""));
                contains_label('{') || contains_label(',')
            };
            let has_name = series.is_empty() || series.starts_with('{');
            (has_name && labels.iter().all(has_label)).then(|| value.parse::<f64>().ok())?
        };
        self.text.lines().filter_map(parse_value).reduce(|a, b| a + b)
    }
}

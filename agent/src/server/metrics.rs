//! A snapshot, as Prometheus metrics. A value that is unknown has no series.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::{self, Display},
    sync::Arc,
};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeMetric, NoLabelSet, prometheus_text},
    metrics::{
        MetricType::{self, Counter, Gauge},
        counter::ConstCounter,
        gauge::ConstGauge,
    },
    registry::Registry,
};

use crate::api::{OutcomeCount, OverrideReport, ServiceReport, Snapshot, State};

/// The name, type and help text of each family, except the histogram.
#[rustfmt::skip]
const FAMILIES: &[(&str, MetricType, &str)] = &[
    ("build_info", Gauge, "The agent's version."),
    ("config_last_reload_successful", Gauge, "0 after a reload that failed."),
    ("connections", Counter, "New connections offered, by what became of them and why."),
    ("completed", Counter, "The service's own count of useful work."),
    ("requests", Counter, "Requests, by what became of them."),
    ("requests_delayed", Counter, "Requests that delay-requests has delayed."),
    ("requests_in_flight", Gauge, "Requests that await their reply."),
    ("client_timeout_seconds", Gauge, "The measured time after which clients leave."),
    ("concurrency_limit", Gauge, "The limit on requests in flight, while shedding."),
    ("service_info", Gauge, "How the service is protected."),
    ("state", Gauge, "1 for the state that the service is in."),
    ("condition", Gauge, "1 for each condition that holds."),
    ("admit_rate", Gauge, "New connections a second that are admitted; +Inf while there is no limit."),
    ("drain_rate", Gauge, "Requests a second that the service completes."),
    ("signal_depth", Gauge, "Requests waiting, by each signal."),
    ("signal_depth_threshold", Gauge, "The max-queue setting."),
    ("signal_wait_seconds", Gauge, "The wait, by each signal."),
    ("signal_wait_threshold_seconds", Gauge, "The waiting budget."),
    ("signal_state", Gauge, "1 for the state that each signal is in."),
    ("override_remaining_seconds", Gauge, "The time until an operator's override expires."),
    ("weight_ratio", Gauge, "The weight that agent-check reports."),
    ("ready", Gauge, "What /ready reports."),
];

type Labels = Vec<(&'static str, String)>;

/// Each family's series, by name.
type SeriesTable = BTreeMap<&'static str, Vec<(Labels, f64)>>;

fn collect_series(service: &ServiceReport, table: &mut SeriesTable) {
    let mut add_series = |family, labels: &[(_, &dyn Display)], value: Option<f64>| {
        let labels = labels.iter().map(|&(name, value)| (name, value.to_string()));
        let labels = [("service", service.name.clone())].into_iter().chain(labels);
        table.entry(family).or_default().extend(value.map(|value| (labels.collect(), value)));
    };
    for OutcomeCount { class, verdict, reason, count } in &service.connections {
        let labels = [("class", class as _), ("verdict", verdict as _), ("reason", reason as _)];
        add_series("connections", &labels, Some(*count as f64));
    }
    if let Some(requests) = &service.requests {
        add_series("requests", &[("outcome", &"completed")], Some(requests.completed as f64));
        add_series("requests", &[("outcome", &"abandoned")], Some(requests.abandoned as f64));
        add_series("requests_delayed", &[], Some(requests.delayed as f64));
        add_series("requests_in_flight", &[], Some(requests.in_flight as f64));
        add_series("client_timeout_seconds", &[], requests.client_timeout_seconds);
    }
    for signal in &service.signals {
        let label = ("signal", &signal.name as _);
        add_series("signal_depth", &[label], signal.depth);
        add_series("signal_depth_threshold", &[label], signal.depth_threshold);
        add_series("signal_wait_seconds", &[label], signal.wait_seconds);
        add_series("signal_wait_threshold_seconds", &[label], Some(signal.wait_threshold_seconds));
        add_series("signal_state", &[label, ("state", &signal.state)], Some(1.0));
    }
    for state in State::ALL {
        add_series("state", &[("state", &state)], Some(f64::from(state == service.state)));
    }
    for kind in BTreeSet::from_iter(service.conditions.iter().map(|condition| condition.kind)) {
        add_series("condition", &[("condition", &kind)], Some(1.0));
    }
    if let Some(OverrideReport { mode, remaining_seconds }) = service.active_override {
        let labels = [("mode", &mode.get_name() as _)];
        add_series("override_remaining_seconds", &labels, Some(remaining_seconds));
    }
    let ServiceReport { port, hook, action, dry_run, .. } = service;
    let labels: [(_, &dyn Display); _] =
        [("port", port), ("hook", hook), ("action", action), ("dry_run", dry_run)];
    add_series("service_info", &labels, Some(1.0));
    add_series("completed", &[], service.completed);
    add_series("concurrency_limit", &[], service.concurrency_limit.map(|limit| limit as f64));
    add_series("admit_rate", &[], Some(service.admit_rate.map_or(f64::INFINITY, |rate| rate.0)));
    add_series("drain_rate", &[], Some(service.drain_rate.0));
    add_series("weight_ratio", &[], Some(f64::from(service.weight_percent) / 100.0));
    add_series("ready", &[], Some(f64::from(service.ready)));
}

pub fn render_metrics(snapshot: Arc<Snapshot>) -> Result<String, fmt::Error> {
    let (mut registry, mut text) = (Registry::with_prefix("connshed"), String::new());
    registry.register_collector(Box::new(snapshot));
    prometheus_text::encode(&mut text, &registry).map(|()| text)
}

impl Collector for Snapshot {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let mut table = SeriesTable::from([
            ("build_info", vec![(vec![("version", self.version.clone())], 1.0)]),
            (
                "config_last_reload_successful",
                vec![(vec![], f64::from(self.reload_error.is_none()))],
            ),
        ]);
        self.services.iter().for_each(|service| collect_series(service, &mut table));
        for &(name, kind, help) in FAMILIES {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            for (labels, value) in table.get(name).into_iter().flatten() {
                let series = family.encode_family(labels)?;
                match kind {
                    Counter => ConstCounter::new(*value as u64).encode(series),
                    _ => ConstGauge::new(*value).encode(series),
                }?;
            }
        }
        let help = "The time from a request's last byte to the first byte of its reply.";
        let mut family = encoder.encode_descriptor(
            "request_duration_seconds",
            help,
            None,
            MetricType::Histogram,
        )?;
        for service in &self.services {
            let Some(requests) = &service.requests else { continue };
            let count = requests.latency_buckets.iter().map(|(_, count)| count).sum();
            // The last bucket also holds every longer duration, so the encoder's +Inf replaces it.
            let buckets = requests.latency_buckets.split_last().map_or(&[][..], |(_, rest)| rest);
            family
                .encode_family(&[("service", service.name.as_str())])?
                .encode_histogram::<NoLabelSet>(
                    requests.latency_sum_seconds,
                    count,
                    buckets,
                    None,
                )?;
        }
        Ok(())
    }
}

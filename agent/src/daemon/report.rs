//! A service's part of the snapshot.

use std::collections::HashMap;

use connshed_common::{
    counters::{Cause, Counters, Outcome, Verdict},
    flow::Source,
    requests::histogram::BUCKETS_PER_OCTAVE,
};

use super::{control_loop::to_verdict, service::ProtectedService};
use crate::{
    api::{
        ConnectionCounts, OutcomeCount, OverrideReport, RequestReport, ServiceReport, ShedSource,
        State,
    },
    config::{Action, Service, get_hook_name},
    datapath::policy::AdmissionMode,
    signal::requests::RequestTotals,
    units::{DurationHistogram, Rate, Timestamp},
};

const MAX_LISTED_SOURCES: usize = 10;

impl ProtectedService {
    pub fn build_report(&self, now: Timestamp) -> ServiceReport {
        let (config, control, totals) =
            (&self.assignment.config, &self.control, self.read_totals());
        let (settings, state) = (&config.settings, self.status.state.unwrap_or_default());
        let poll_state = self.get_poll_state();
        let (admit_rate, concurrency) = match control.mode {
            AdmissionMode::Open => (None, None),
            AdmissionMode::Closed => (Some(Rate(0.0)), None),
            AdmissionMode::Limited(admission, _) => (Some(admission.rate), admission.concurrency),
        };
        ServiceReport {
            name: config.name.clone(),
            port: settings.port,
            address: settings.address,
            netns: settings.netns.clone(),
            state,
            hook: get_hook_name(settings.get_hook()).to_owned(),
            action: settings.action.to_string(),
            effective_action: control.resolve_action(now, settings).to_string(),
            dry_run: settings.dry_run,
            reason: (state == State::Shedding).then(|| self.describe_reason(now)).flatten(),
            admit_rate,
            concurrency_limit: concurrency.map(|bounds| bounds.limit.round() as u64),
            drain_rate: Rate(control.controller.get_estimate().throughput),
            offered_rate: control.traffic.offered.get_rate(),
            active_override: self.active_override.map(|(mode, expiry)| OverrideReport {
                mode,
                remaining_seconds: expiry.saturating_sub(now).as_secs_f64(),
            }),
            requests: control.has_accounting().then(|| self.report_requests(now, &totals.requests)),
            signals: self.report_signals(now),
            source: poll_state.as_ref().and_then(|state| state.selection.clone()),
            completed: poll_state.and_then(|state| state.sample?.1.completed),
            conditions: self.status.conditions.clone(),
            weight_percent: self.feedback.compute_weight(),
            ready: self.feedback.is_ready(now),
            counters: sum_by_verdict(&totals.connections),
            connections: list_outcomes(&totals.connections, settings),
            shed_sources: rank_sources(self.get_shed_sources()),
            settings: config.displayed_settings.clone(),
            changed: config.list_changed_keys(),
        }
    }

    fn report_requests(&self, now: Timestamp, totals: &RequestTotals) -> RequestReport {
        let estimate = self.control.controller.get_estimate();
        let compute_latency = |quantile| {
            self.control.traffic.compute_latency(quantile).map(|latency| latency.as_secs_f64())
        };
        let sum_octave = |(index, counts): (usize, &[u64])| {
            (
                DurationHistogram::get_bound((index + 1) * BUCKETS_PER_OCTAVE).as_secs_f64(),
                counts.iter().sum(),
            )
        };
        RequestReport {
            in_flight: self.count_in_flight(now),
            completed: totals.count_completed(),
            abandoned: totals.abandonment_ages.sum_counts(),
            delayed: totals.delayed,
            latency_p50_seconds: compute_latency(0.5),
            latency_p99_seconds: compute_latency(0.99),
            client_timeout_seconds: estimate.client_timeout,
            concurrency: Some(estimate.capacity * estimate.service_time)
                .filter(|&count| estimate.has_saturated && count > 0.0),
            suggested_max_wait_seconds: estimate.client_timeout.map(|timeout| timeout / 4.0),
            latency_sum_seconds: totals.latency_sum.as_secs_f64(),
            latency_buckets: totals
                .latencies
                .0
                .chunks(BUCKETS_PER_OCTAVE)
                .enumerate()
                .map(sum_octave)
                .collect(),
        }
    }
}

fn rank_sources(sample: &[Source]) -> Vec<ShedSource> {
    let mut counts = HashMap::new();
    for source in sample {
        *counts.entry(source.to_network()).or_insert(0) += 1;
    }
    let mut ranked: Vec<_> = counts.into_iter().collect();
    ranked.sort_by_key(|&(network, count)| (-count, network));
    let build_entry =
        |((address, prefix_length), count): ((std::net::IpAddr, u8), i32)| ShedSource {
            source: if address.is_ipv4() {
                address.to_string()
            } else {
                format!("{address}/{prefix_length}")
            },
            share: f64::from(count) / sample.len() as f64,
        };
    ranked.into_iter().take(MAX_LISTED_SOURCES).map(build_entry).collect()
}

fn sum_by_verdict(counters: &Counters) -> ConnectionCounts {
    let sum_verdict = |verdict| counters.sum_outcomes(|outcome| outcome.get_verdict() == verdict);
    ConnectionCounts {
        offered: counters.sum_outcomes(|_| true),
        admitted: sum_verdict(Verdict::Admitted),
        refused: sum_verdict(Verdict::Refused),
        dropped: sum_verdict(Verdict::Dropped),
        responded: sum_verdict(Verdict::Responded),
        would_shed: counters.sum_outcomes(|outcome| outcome == Outcome::WOULD_SHED),
    }
}

/// The expected outcomes are listed from zero, so that a rate over them includes their first increase.
fn list_outcomes(counters: &Counters, settings: &Service) -> Vec<OutcomeCount> {
    let to_outcome = |action| Outcome::from_cause(to_verdict(action), Cause::Overload);
    let is_expected = |outcome| match settings.dry_run {
        _ if outcome == Outcome::ADMITTED => true,
        true => outcome == Outcome::WOULD_SHED,
        false => {
            outcome == to_outcome(settings.action)
                || settings.action == Action::Auto && outcome == to_outcome(Action::Respond)
        }
    };
    let mut rows = Vec::new();
    for class in 0..counters.0.len() {
        let name =
            settings.iter_class_names().find(|&(index, _)| index == class).map(|(_, name)| name);
        for outcome in Outcome::list_all() {
            let count = counters.get_count(class, outcome);
            if count > 0 || name.is_some() && is_expected(outcome) {
                rows.push(OutcomeCount {
                    class: name.map_or_else(|| format!("former-{class}"), str::to_owned),
                    verdict: outcome.get_verdict().get_name().to_owned(),
                    reason: outcome.get_reason().to_owned(),
                    count,
                });
            }
        }
    }
    rows
}

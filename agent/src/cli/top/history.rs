//! Rates over the last minute, from one snapshot to the next.

use std::collections::{BTreeMap, VecDeque};

use crate::api::{RequestReport, ServiceReport, Snapshot};

pub const HISTORY_SECONDS: f64 = 60.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Point {
    /// The agent's uptime.
    pub time: f64,
    pub offered: f64,
    pub admitted: f64,
    pub shed: f64,
    pub completed: Option<f64>,
    pub abandoned: Option<f64>,
    /// The mean latency of the requests that completed since the previous point.
    pub latency: Option<f64>,
    /// The longest that any signal shows.
    pub wait: Option<f64>,
}

pub struct History {
    pub latest: Snapshot,
    points: BTreeMap<String, VecDeque<Point>>,
}

impl History {
    pub fn new(latest: Snapshot) -> Self {
        Self { latest, points: BTreeMap::new() }
    }

    pub fn add_snapshot(&mut self, snapshot: Snapshot) {
        let before = std::mem::replace(&mut self.latest, snapshot);
        let (now, mut earlier) = (self.latest.uptime_seconds, std::mem::take(&mut self.points));
        let elapsed = now - before.uptime_seconds;
        // The uptime decreases when the agent has restarted.
        for service in self.latest.services.iter().filter(|_| elapsed > 0.0) {
            let Some(old) = before.services.iter().find(|old| old.name == service.name) else {
                continue;
            };
            let compute_rate = |total: fn(&ServiceReport) -> u64| {
                total(service).saturating_sub(total(old)) as f64 / elapsed
            };
            let (offered, admitted) = (
                compute_rate(|service| service.counters.offered),
                compute_rate(|service| service.counters.admitted - service.counters.would_shed),
            );
            let requests = service.requests.as_ref().zip(old.requests.as_ref());
            let compute_request_rate = |get_total: fn(&RequestReport) -> u64| {
                requests.map(|(new, old)| {
                    get_total(new).saturating_sub(get_total(old)) as f64 / elapsed
                })
            };
            let reported = service.completed.zip(old.completed);
            let completed = compute_request_rate(|requests| requests.completed)
                .or(reported.map(|(new, old)| (new - old).max(0.0) / elapsed));
            let latency = requests.and_then(|(new, old)| {
                let count_timed = |requests: &RequestReport| {
                    requests.latency_buckets.iter().map(|bucket| bucket.1).sum::<u64>()
                };
                let count = count_timed(new).saturating_sub(count_timed(old));
                (count > 0)
                    .then(|| (new.latency_sum_seconds - old.latency_sum_seconds) / count as f64)
            });
            let wait =
                service.signals.iter().filter_map(|signal| signal.wait_seconds).reduce(f64::max);
            let mut points = earlier.remove(&service.name).unwrap_or_default();
            points.retain(|point| point.time + HISTORY_SECONDS >= now);
            points.push_back(Point {
                time: now,
                abandoned: compute_request_rate(|requests| requests.abandoned),
                latency,
                offered,
                admitted,
                shed: offered - admitted,
                completed,
                wait,
            });
            self.points.insert(service.name.clone(), points);
        }
    }

    /// Seconds before now, and a value.
    pub fn build_series(
        &self,
        service: &ServiceReport,
        value: impl Fn(&Point) -> Option<f64>,
    ) -> Vec<(f64, f64)> {
        let points = self.points.get(&service.name).into_iter().flatten();
        points
            .filter_map(|point| Some((point.time - self.latest.uptime_seconds, value(point)?)))
            .collect()
    }
}

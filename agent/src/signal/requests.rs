//! Reads the kernel's request accounting for one service.

use std::time::Duration;

use connshed_common::requests::{AGE_LIMIT, RequestStats};

use crate::{
    controller::{Distributions, RequestSample},
    units::{DurationHistogram, Timestamp},
};

/// A copy of the counters in [`RequestStats`], or the difference between two copies.
#[derive(Clone, Debug, Default)]
pub struct RequestTotals {
    pub started: u64,
    pub ended: u64,
    pub latency_sum: Duration,
    pub reused: u64,
    pub untimed: u64,
    pub delayed: u64,
    pub multiplexed: u64,
    pub http1_connections: u64,
    pub other_connections: u64,
    pub latencies: DurationHistogram,
    pub abandonment_ages: DurationHistogram,
}

impl RequestTotals {
    /// Reads the counters in the reverse of the order in which the kernel writes them, so that no
    /// request has an outcome without having started.
    pub fn load(stats: &RequestStats) -> Self {
        Self {
            latencies: DurationHistogram(stats.latencies.load_counts()),
            abandonment_ages: DurationHistogram(stats.abandonment_ages.load_counts()),
            latency_sum: Duration::from_nanos(stats.latency_sum.load()),
            ended: stats.ended.load(),
            started: stats.started.load(),
            reused: stats.reused.load(),
            untimed: stats.untimed.load(),
            delayed: stats.delayed.load(),
            multiplexed: stats.multiplexed.load(),
            http1_connections: stats.http1_connections.load(),
            other_connections: stats.other_connections.load(),
        }
    }

    pub fn count_completed(&self) -> u64 {
        self.latencies.sum_counts() + self.untimed
    }

    pub fn subtract_totals(&self, earlier: &Self) -> Self {
        self.zip_with(earlier, u64::wrapping_sub)
    }

    pub fn add_totals(&self, other: &Self) -> Self {
        self.zip_with(other, u64::wrapping_add)
    }

    fn zip_with(&self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        let zip_counts = |a: &DurationHistogram, b: &DurationHistogram| {
            DurationHistogram(std::array::from_fn(|index| combine(a.0[index], b.0[index])))
        };
        let [own_sum, other_sum] = [self, other].map(|totals| totals.latency_sum.as_nanos() as u64);
        Self {
            started: combine(self.started, other.started),
            ended: combine(self.ended, other.ended),
            latency_sum: Duration::from_nanos(combine(own_sum, other_sum)),
            reused: combine(self.reused, other.reused),
            untimed: combine(self.untimed, other.untimed),
            delayed: combine(self.delayed, other.delayed),
            multiplexed: combine(self.multiplexed, other.multiplexed),
            http1_connections: combine(self.http1_connections, other.http1_connections),
            other_connections: combine(self.other_connections, other.other_connections),
            latencies: zip_counts(&self.latencies, &other.latencies),
            abandonment_ages: zip_counts(&self.abandonment_ages, &other.abandonment_ages),
        }
    }
}

/// Converts the kernel's cumulative counters into a sample for each step.
#[derive(Debug)]
pub struct RequestMeter {
    previous: RequestTotals,
    start_time: Timestamp,
}

impl RequestMeter {
    pub fn new(now: Timestamp, stats: &RequestStats) -> Self {
        Self { previous: RequestTotals::load(stats), start_time: now }
    }

    /// Returns the counters as of the latest sample.
    pub fn get_totals(&self) -> &RequestTotals {
        &self.previous
    }

    /// Returns the sample, and the change in the counters from which it is derived.
    pub fn take_sample(
        &mut self,
        now: Timestamp,
        stats: &RequestStats,
    ) -> (RequestSample, RequestTotals) {
        let totals = RequestTotals::load(stats);
        let step = totals.subtract_totals(&self.previous);
        let unfinished = totals.started.saturating_sub(totals.ended);
        self.previous = totals;
        stats.expire_old_requests(now.as_nanos() as u64);

        let (timed, abandoned) = (step.latencies.sum_counts(), step.abandonment_ages.sum_counts());
        // A TLS handshake flight, or a request that the server closed, ends without an outcome.
        let discarded = step.ended as f64 - (timed + abandoned) as f64;
        // A request that predates the accounting has waited at least since it began.
        let uptime = now.saturating_sub(self.start_time);
        let min_latency =
            (step.untimed > timed && uptime.as_nanos() < AGE_LIMIT.into()).then_some(uptime);
        let sample = RequestSample {
            arrived: step.started as f64 - discarded,
            completed: (timed + step.untimed) as f64,
            abandoned: abandoned as f64,
            latency: min_latency.or_else(|| step.latencies.compute_median()),
            in_flight_by_age: read_in_flight(now, stats, unfinished),
            distributions: Some(Distributions {
                latencies: step.latencies.clone(),
                abandonment_ages: step.abandonment_ages.clone(),
            }),
        };
        (sample, step)
    }
}

/// Reads the ring only as far as its oldest request.
fn read_in_flight(now: Timestamp, stats: &RequestStats, mut unfinished: u64) -> Vec<f64> {
    let take_cell = |count: u64| {
        (unfinished > 0).then(|| {
            unfinished = unfinished.saturating_sub(count);
            count as f64
        })
    };
    stats.count_in_flight_by_age(now.as_nanos() as u64).map_while(take_cell).collect()
}

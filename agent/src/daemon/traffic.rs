//! Recent rates and latencies of a service's traffic, and the protocol that it speaks. Pure.

use std::time::Duration;

use crate::{
    signal::requests::RequestTotals,
    units::{DurationHistogram, Ewma, Rate, Timestamp},
};

const RATE_TIME_CONSTANT: Duration = Duration::from_millis(500);
/// Quantiles cover the current window and the previous one.
const LATENCY_WINDOW: Duration = Duration::from_secs(5);
/// A port that has answered in another protocol within this time is not sent HTTP.
const PROTOCOL_MEMORY: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct TrafficStats {
    /// Connection attempts.
    pub offered: Ewma,
    /// Requests.
    pub arrived: Ewma,
    pub reused: Ewma,
    pub abandoned: Ewma,
    /// Segments on HTTP/2 and WebSocket connections.
    multiplexed: Ewma,
    latencies: [DurationHistogram; 2],
    window_start: Timestamp,
    has_spoken_http1: bool,
    last_other_protocol: Option<Timestamp>,
}

impl Default for TrafficStats {
    fn default() -> Self {
        let rate = Ewma::new(RATE_TIME_CONSTANT);
        Self {
            offered: rate,
            arrived: rate,
            reused: rate,
            abandoned: rate,
            multiplexed: rate,
            latencies: Default::default(),
            window_start: Timestamp::ZERO,
            has_spoken_http1: false,
            last_other_protocol: None,
        }
    }
}

impl TrafficStats {
    pub fn record_requests(&mut self, now: Timestamp, elapsed: Duration, step: &RequestTotals) {
        self.arrived.add_events(step.started as f64, elapsed);
        self.reused.add_events(step.reused as f64, elapsed);
        self.abandoned.add_events(step.abandonment_ages.sum_counts() as f64, elapsed);
        self.multiplexed.add_events(step.multiplexed as f64, elapsed);
        if now >= self.window_start + LATENCY_WINDOW {
            self.latencies[1] = std::mem::take(&mut self.latencies[0]);
            self.window_start = now;
        }
        self.latencies[0].add_counts(&step.latencies);
        self.has_spoken_http1 |= step.http1_connections > 0;
        if step.other_connections > 0 {
            self.last_other_protocol = Some(now);
        }
    }

    pub fn compute_latency(&self, quantile: f64) -> Option<Duration> {
        let mut histogram = self.latencies[0].clone();
        histogram.add_counts(&self.latencies[1]);
        histogram.compute_quantile(quantile)
    }

    pub fn speaks_only_http1(&self, now: Timestamp) -> bool {
        self.has_spoken_http1
            && self.last_other_protocol.is_none_or(|time| now > time + PROTOCOL_MEMORY)
    }

    /// Whether most of the load is on connections whose requests cannot be counted.
    pub fn is_multiplexed(&self) -> bool {
        self.multiplexed.get_rate() > self.arrived.get_rate().scale_by(2.0).max(Rate(1.0))
    }

    /// Whether most requests arrive on connections that are already established.
    pub fn is_pooled(&self) -> bool {
        self.reused.get_rate() > self.arrived.get_rate().scale_by(0.5)
    }
}

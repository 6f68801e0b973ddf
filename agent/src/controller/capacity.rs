//! Estimates the service's capacity: its throughput while a queue stands, and otherwise the highest
//! lower bound since then.

use super::{
    estimator::Estimate,
    history::{Counts, History},
    parameters::*,
};

#[derive(Debug, Default)]
pub struct CapacityEstimator {
    /// The capacity when a queue last stood.
    saturated_capacity: f64,
    /// The time since a stall longer than the client timeout, in which the service processed orphans.
    time_since_drain: Seconds,
}

impl CapacityEstimator {
    /// `span` is the time over which `estimate.throughput` was measured.
    pub fn update_capacity(
        &mut self,
        estimate: &mut Estimate,
        history: &History,
        span: Seconds,
        elapsed: Seconds,
    ) {
        let is_draining = estimate.client_timeout.is_some_and(|timeout| estimate.stall > timeout);
        self.time_since_drain = if is_draining { 0.0 } else { self.time_since_drain } + elapsed;
        let recent = history.count_recent(span);
        // A few slow requests do not refute a measured capacity. But one that no queue has confirmed
        // may come from cheaper requests.
        estimate.has_saturated &= estimate.capacity < SIGNIFICANCE * self.saturated_capacity;
        let is_saturated = history.count_recent(elapsed / 2.0).completed > 0.0
            && estimate.is_queueing()
            && (estimate.queueing_for + estimate.latency).min(self.time_since_drain) >= span
            && (estimate.in_flight >= estimate.capacity * estimate.compute_target_latency() / 2.0
                || !estimate.has_saturated && recent.completed >= MIN_SAMPLES);
        let noise = 2.0 * recent.completed.max(0.0).sqrt() / span;
        if is_saturated {
            // The service may also have worked on orphans.
            let max_capacity = recent.abandoned / span
                + estimate.throughput * (1.0 + estimate.orphans / estimate.in_flight.max(1.0));
            let error =
                estimate.capacity.clamp(estimate.throughput, max_capacity) - estimate.capacity;
            let is_step_change = error.abs() > noise || !estimate.has_saturated;
            let gain = if is_step_change { 1.0 } else { (elapsed / span / SIGNIFICANCE).min(1.0) };
            estimate.capacity += gain * error;
            self.saturated_capacity = estimate.capacity;
            estimate.has_saturated |= recent.completed >= MIN_SAMPLES;
        }
        estimate.capacity =
            estimate.capacity.max(estimate.throughput - noise.min(estimate.throughput / 2.0));
        if !estimate.is_queueing() {
            let busy_throughput = compute_busy_throughput(history, span);
            estimate.capacity = estimate.capacity.max(busy_throughput.unwrap_or(0.0));
        }
    }
}

/// Returns a lower bound of `throughput / utilization`, if the service is idle at times. By the
/// utilization law that is at most its capacity. Steps sample a low utilization too coarsely, so at
/// least a half is assumed.
fn compute_busy_throughput(history: &History, min_span: Seconds) -> Option<f64> {
    let span = history.find_span(min_span, HISTORY, |n| n.completed >= MIN_SAMPLES);
    let Counts { completed, busy_time, .. } = history.count_recent(span);
    (busy_time < SATURATION * span)
        .then(|| (completed - completed.max(0.0).sqrt()) / busy_time.max(span / 2.0))
}

//! Holds an overloaded service at its capacity, with a short queue. By Little's law:
//!
//! ```text
//! target = X × (mean service time + target wait)
//! limit  = X × (mean service time + 2 × target wait)    checked by the kernel at each SYN
//! rate   = X + (target − N) / CORRECTION_TIME           paces admissions across a round trip
//! ```
//!
//! `X` counts only answered clients. While a service processes orphans it is near zero, so the
//! limit closes until they have drained.

use super::{
    budget::Budget,
    estimator::Estimate,
    history::History,
    input::{Observation, QueueReading, Thresholds},
    output::{Admission, Concurrency},
    parameters::*,
    to_duration,
};
use crate::units::Rate;

pub struct Regulator<'a> {
    pub estimate: &'a Estimate,
    pub history: &'a History,
    pub observation: &'a Observation,
    pub queues: &'a [QueueReading],
    pub thresholds: &'a Thresholds,
    pub budget: Budget,
}

impl Regulator<'_> {
    pub fn compute_admission(&self) -> Admission {
        let estimate = self.estimate;
        // Without a queue, throughput reflects the admissions and not the service.
        let throughput = match (estimate.is_queueing(), estimate.orphans > 0.0) {
            (true, _) => estimate.throughput,
            // One prompt reply does not prove that the orphans have drained.
            (false, true) => estimate
                .capacity
                .clamp(estimate.throughput, MIN_SAMPLES / 2.0 * estimate.throughput),
            (false, false) => estimate.capacity.max(estimate.throughput),
        };
        // The probes that show when a stalled service completes requests again.
        let probe_rate = (FLOOR_FRACTION * estimate.capacity).max(match estimate.capacity {
            0.0 => 1.0,
            capacity => (capacity / 4.0).min(1.0),
        });
        let min_target = if estimate.is_stalled() { 0.0 } else { MIN_CONCURRENCY - 0.5 };
        let target = (throughput * self.compute_latency(TARGET_FRACTION)).max(min_target);
        // A latency that stays above the target while capacity is unused may be service time, which
        // only less concurrency shows.
        let is_probing = estimate.queueing_for > SIGNIFICANCE * estimate.latency
            && SLOW_FACTOR * throughput < estimate.capacity;
        let limit_fraction = if is_probing { 1.0 } else { 2.0 } * TARGET_FRACTION;
        let limit = (throughput * self.compute_latency(limit_fraction)).max(MIN_CONCURRENCY);
        let (correction, headroom) = self.compute_correction(throughput, target, limit);

        let is_too_deep = self.list_bounded_queues().any(|(depth, _, limit)| depth > limit);
        let automatic_floor = match (is_too_deep, estimate.is_stalled()) {
            (true, _) => 0.0,
            // Requests that never complete may fill the limit.
            (false, true) => self.compute_spare_rate().max(probe_rate),
            (false, false) => self.compute_spare_rate(),
        };
        let floor = self.thresholds.min_rate.unwrap_or_default().max(Rate(automatic_floor));
        let connections_per_request = self.estimate_connections_per_request();
        let nominal_rate = Rate(throughput * connections_per_request);
        let min_rate = floor
            .max(self.thresholds.min_rate.unwrap_or(Rate(probe_rate * connections_per_request)));
        let max_useful_delay = estimate
            .client_timeout
            .map(|timeout| to_duration(TIMEOUT_FRACTION * timeout - estimate.latency));
        let concurrency =
            Concurrency { in_flight: estimate.in_flight, target, limit, max_useful_delay };
        Admission {
            rate: Rate((throughput + correction) * connections_per_request).max(min_rate),
            burst: headroom
                .min(throughput * self.budget.compute_wait(1.0))
                .max((limit - target) / 4.0),
            floor,
            nominal_rate: Rate(self.history.count_recent(RESUME_TIME).admitted / RESUME_TIME)
                .min(nominal_rate),
            light_rate: (estimate.in_flight < SIGNIFICANCE * limit)
                .then(|| nominal_rate.scale_by(LIGHT_FRACTION)),
            // Batching costs capacity, and only helps against a proxy that hides its clients' timeouts.
            max_batch: (estimate.in_flight < limit && estimate.client_timeout.is_none())
                .then(|| to_duration(self.budget.compute_wait(2.0 * TARGET_FRACTION))),
            concurrency: self.observation.requests.distributions.is_some().then_some(concurrency),
        }
    }

    /// A dry run does not change the queue, so it models a live run: that admits nothing until the
    /// `excess` backlog of the onset has drained, and then the service's capacity.
    pub fn compute_dry_run_admission(&self, excess: Seconds) -> Admission {
        let is_draining = excess > self.budget.compute_wait(TARGET_FRACTION);
        Admission::from_rate(Rate(if is_draining { 1.0 } else { self.estimate.capacity.max(1.0) }))
    }

    /// Returns the rate that is admitted regardless of the backlog once demand is below capacity.
    ///
    /// The backlog then drains by itself. Shedding a request shortens that by `1 / capacity`, which
    /// saves `demand / capacity` other requests, so it only pays if the request is less likely to be
    /// answered than that.
    fn compute_spare_rate(&self) -> f64 {
        let Estimate { capacity, demand, client_timeout, backlog, .. } = *self.estimate;
        let timeout = client_timeout.unwrap_or(HISTORY);
        let outcomes = self.history.count_recent(timeout / 2.0);
        let success_ratio = match backlog < capacity * timeout && !self.estimate.has_stopped() {
            true => 1.0,
            false => outcomes.completed / (outcomes.completed + outcomes.timed_out + 1.0),
        };
        match demand < success_ratio.min(SATURATION) * capacity {
            true => 2.0 * capacity,
            false => capacity - SLOW_FACTOR * demand,
        }
    }

    /// Returns the mean service time, plus a wait of `fraction` of the budget.
    fn compute_latency(&self, fraction: f64) -> Seconds {
        let Estimate { capacity, latency, service_time, .. } = *self.estimate;
        let known =
            self.thresholds.max_in_flight.map_or(0.0, |count| f64::from(count) / capacity.max(1.0));
        let estimate =
            Estimate { service_time: service_time.max(known.min(latency)), ..*self.estimate };
        let median = estimate.compute_allowed_latency(self.budget.compute_wait(fraction), fraction);
        // Near the client timeout, a longer queue loses more requests than idle workers do.
        (median + estimate.skew * service_time).min(estimate.compute_safe_latency()).max(median)
    }

    /// Returns the rate correction that brings the fullest queue to its target, and the number of
    /// requests that fit below every limit.
    fn compute_correction(&self, throughput: f64, target: f64, limit: f64) -> (f64, f64) {
        let queues = [(self.estimate.in_flight, target, limit)]
            .into_iter()
            .chain(self.list_bounded_queues());
        queues.fold((f64::MAX, f64::MAX), |(correction, headroom), (depth, target, limit)| {
            // A fast service would overflow a short queue within CORRECTION_TIME.
            let time = (limit / throughput)
                .clamp(CORRECTION_TIME / 4.0, CORRECTION_TIME.max(self.estimate.service_time));
            (correction.min((target - depth) / time), headroom.min(target - depth))
        })
    }

    /// Lists the depth, target and limit of the queues that the listen backlog or `max-queue` bound.
    fn list_bounded_queues(&self) -> impl Iterator<Item = (f64, f64, f64)> {
        let (accept_queue, max_queue) =
            (self.observation.accept_queue, self.thresholds.max_queue.map(f64::from));
        let fraction = TARGET_FRACTION + self.budget.initial_weight * (1.0 - TARGET_FRACTION);
        let backlog = f64::from(accept_queue.limit.max(1));
        let bounded = self.queues.iter().filter_map(move |queue| {
            Some((queue.depth?, TARGET_FRACTION * max_queue?, max_queue?))
        });
        bounded.chain([(f64::from(accept_queue.depth), fraction * backlog, backlog)])
    }

    /// Half-open connections and health checks are admitted and make no request. The latest
    /// admissions are left out, because their requests may still be a round trip away.
    fn estimate_connections_per_request(&self) -> f64 {
        let admitted =
            self.history.count_between(RESUME_TIME + CORRECTION_TIME, CORRECTION_TIME).admitted;
        let arrived = self.history.count_recent(RESUME_TIME).arrived;
        ((admitted + MIN_CONCURRENCY) / (arrived.max(0.0) + MIN_CONCURRENCY)).max(1.0)
    }
}

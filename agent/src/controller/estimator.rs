//! Estimates the state of the service from what becomes of its requests.
//!
//! ```text
//! X = completions / span              throughput
//! R = median latency of the latest completions
//! N = requests in flight, less those that are parked
//! ```
//!
//! A request is parked if most later ones complete promptly while it waits: it is a long poll or an
//! upload, and is not in the queue.

use super::{
    budget::compute_sustained_budget,
    capacity::CapacityEstimator,
    history::{Counts, History},
    input::{Observation, Thresholds},
    parameters::*,
    service_time::ServiceTimeTest,
    skew::SkewEstimator,
    timeout::TimeoutEstimator,
    to_duration,
};

#[derive(Clone, Copy, Debug, Default)]
pub struct Estimate {
    /// `X`, in requests a second. It counts only replies to clients that are still connected.
    pub throughput: f64,
    /// The throughput when a queue last stood, or any higher throughput since.
    pub capacity: f64,
    /// Whether a queue has stood at about that throughput. Otherwise it is only a lower bound.
    pub has_saturated: bool,
    /// Requests and shed connections a second.
    pub demand: f64,
    /// `R`.
    pub latency: Seconds,
    /// How long requests have been in flight without any completing.
    pub stall: Seconds,
    /// How long [`Self::is_queueing`] has been true.
    pub queueing_for: Seconds,
    /// `N`.
    pub in_flight: f64,
    /// The usual latency, which may include a standing queue.
    pub baseline: Seconds,
    /// The latency without any queue.
    pub service_time: Seconds,
    /// By how much the mean of the usual latency exceeds its median, as a fraction of the median.
    pub skew: f64,
    /// The budget in a lasting overload.
    pub sustained_budget: Seconds,
    pub client_timeout: Option<Seconds>,
    /// Abandoned requests that the service may still have to process. The kernel cannot see them.
    pub orphans: f64,
    /// The requests in flight and the orphans, if the service works at its capacity.
    pub backlog: f64,
}

impl Estimate {
    /// Returns the latency at which a queue is held, given the `wait` that is allowed and its
    /// `fraction` of the budget. A slow service needs a queue in proportion to its service time to
    /// stay busy, but not one that makes its clients time out.
    pub fn compute_allowed_latency(&self, wait: Seconds, fraction: f64) -> Seconds {
        let max_wait =
            self.client_timeout.map_or(f64::MAX, |timeout| (timeout - self.service_time) / 2.0);
        self.service_time + wait.max((self.service_time * fraction / TARGET_FRACTION).min(max_wait))
    }

    /// Returns the latency that a lasting overload is held at.
    pub fn compute_target_latency(&self) -> Seconds {
        self.compute_allowed_latency(TARGET_FRACTION * self.sustained_budget, TARGET_FRACTION)
    }

    /// Returns a latency that can double without making clients time out.
    pub fn compute_safe_latency(&self) -> Seconds {
        self.client_timeout.map_or(f64::MAX, |timeout| TIMEOUT_FRACTION * timeout / 2.0)
    }

    /// Whether requests take longer than the target latency. Only then does throughput show what
    /// the service can do, as opposed to what it has been given.
    pub fn is_queueing(&self) -> bool {
        self.latency.max(self.stall) > self.compute_target_latency()
    }

    /// Whether nothing has completed for much longer than the latest request took.
    pub fn is_stalled(&self) -> bool {
        exceeds_reference(self.stall, self.latency.max(CORRECTION_TIME))
    }

    /// Whether nothing has completed for longer than a pause lasts.
    pub fn has_stopped(&self) -> bool {
        self.stall >= STALL_TIMEOUT / 2.0
    }

    /// Returns the measured queueing delay.
    pub fn compute_wait(&self) -> Seconds {
        (self.latency.max(self.stall) - self.baseline).max(0.0)
    }
}

pub fn exceeds_reference(latency: Seconds, reference: Seconds) -> bool {
    latency > SLOW_FACTOR * reference + SLOW_MARGIN
}

#[derive(Debug, Default)]
pub struct Estimator {
    pub estimate: Estimate,
    pub history: History,
    timeouts: TimeoutEstimator,
    capacity: CapacityEstimator,
    skew: SkewEstimator,
    service_time_test: Option<ServiceTimeTest>,
    /// Otherwise requests are inferred from a queue, and their latency has no service time in it.
    has_accounting: bool,
    parked: f64,
    /// The time since the latest stall ended. Earlier latencies say nothing about the present.
    time_since_stall: Seconds,
    /// The time over which the baseline has been averaged.
    baseline_age: Seconds,
}

impl Estimator {
    pub fn update_estimate(
        &mut self,
        observation: &Observation,
        thresholds: &Thresholds,
        elapsed: Seconds,
    ) {
        self.has_accounting = observation.requests.distributions.is_some();
        self.record_step(observation, elapsed);
        let (estimate, requests) = (&mut self.estimate, &observation.requests);
        estimate.sustained_budget = thresholds
            .max_wait
            .map_or(compute_sustained_budget(estimate), |wait| wait.as_secs_f64());
        self.time_since_stall =
            if estimate.is_stalled() { 0.0 } else { self.time_since_stall } + elapsed;
        if let Some(latest) = requests.latency.map(|latency| latency.as_secs_f64()) {
            let max_span = (SIGNIFICANCE * latest)
                .max(MIN_SAMPLES * estimate.service_time / 2.0)
                .min(self.time_since_stall);
            let span =
                self.history.find_span(SLOW_MARGIN, max_span, |n| n.completed >= MIN_SAMPLES);
            estimate.latency = self.history.find_median_latency(span, 0.0).unwrap_or(latest);
            // Timeouts are latency samples too. Otherwise health checks would hide a collapse.
            let timeout = estimate.client_timeout.unwrap_or(0.0);
            let outcomes = self.history.count_recent(timeout);
            if outcomes.timed_out > outcomes.completed {
                estimate.latency = estimate.latency.max(TIMEOUT_FRACTION * timeout);
            }
        }
        let has_progress = requests.completed > 0.0 || estimate.in_flight + estimate.orphans == 0.0;
        estimate.stall = if has_progress { 0.0 } else { estimate.stall + elapsed };
        let usual_latency = estimate.compute_target_latency().max(SLOW_FACTOR * estimate.baseline);
        let in_flight = requests.count_in_flight(0.0..f64::INFINITY);
        let overtaken = in_flight - requests.count_in_flight(0.0..2.0 * usual_latency);
        let recent = self.history.count_recent(2.0 * usual_latency);
        let is_prompt = estimate.latency.max(estimate.stall) <= usual_latency
            && recent.completed >= recent.arrived / 2.0
            && self.history.find_median_latency(2.0 * usual_latency, 0.0) <= Some(usual_latency);
        self.parked = if is_prompt { overtaken } else { self.parked.min(overtaken) };
        estimate.in_flight = in_flight - self.parked;
        self.update_rates(elapsed);
        self.update_orphans(requests.abandoned, elapsed);
        let Estimate { backlog, capacity, in_flight, orphans, .. } = self.estimate;
        let drain_rate = if self.estimate.has_stopped() { 0.0 } else { capacity };
        self.estimate.backlog = (backlog + requests.arrived - drain_rate * elapsed)
            .min(in_flight + orphans)
            .max(in_flight);
    }

    fn update_rates(&mut self, elapsed: Seconds) {
        let (estimate, history) = (&mut self.estimate, &self.history);
        // Workers that start together also finish together, so the span covers whole service times.
        let min_span = CORRECTION_TIME
            .max(2.0 * estimate.service_time)
            .max(estimate.latency.min(2.0 * estimate.compute_target_latency()));
        let max_span = (MIN_SAMPLES * min_span / 2.0).min(self.time_since_stall + estimate.latency);
        let span =
            history.find_span(min_span, max_span.max(min_span), |n| n.completed >= MIN_SAMPLES);
        estimate.throughput = history.count_recent(span).completed.max(0.0) / span;

        estimate.queueing_for =
            if estimate.is_queueing() { estimate.queueing_for + elapsed } else { 0.0 };
        self.capacity.update_capacity(estimate, history, span, elapsed);

        let span = (MIN_SAMPLES / estimate.capacity)
            .clamp(CORRECTION_TIME, HISTORY)
            .min(history.get_length().max(CORRECTION_TIME));
        let recent = history.count_recent(span);
        estimate.demand = (recent.arrived + recent.shed + recent.overflowed) / span;
    }

    fn record_step(&mut self, observation: &Observation, elapsed: Seconds) {
        let (estimate, requests) = (&mut self.estimate, &observation.requests);
        self.timeouts.observe_requests(
            requests,
            exceeds_reference(estimate.latency.max(estimate.stall), estimate.service_time),
        );
        estimate.client_timeout = self.timeouts.timeout;
        let count_abandoned_after = |age: Seconds| {
            let step = requests.distributions.as_ref();
            step.map_or(0.0, |step| step.abandonment_ages.count_above(to_duration(age)) as f64)
        };
        let overflowed = observation.accept_queue.overflowed as f64;
        let growth = requests.arrived - requests.completed - requests.abandoned;
        let mean_in_flight = (estimate.in_flight + growth / 2.0).max(0.0);
        let counts = Counts {
            admitted: observation.admitted as f64 - overflowed,
            shed: observation.shed as f64,
            overflowed,
            arrived: requests.arrived,
            completed: requests.completed,
            abandoned: requests.abandoned,
            timed_out: estimate
                .client_timeout
                .map_or(0.0, |timeout| count_abandoned_after(TIMEOUT_FRACTION * timeout)),
            stale: requests.abandoned - count_abandoned_after(MIN_TIMEOUT),
            occupancy: mean_in_flight * elapsed,
            busy_time: mean_in_flight.min(1.0) * elapsed,
        };
        let latency = requests.latency.map(|latency| latency.as_secs_f64());
        self.history.record_step(observation.time.as_secs_f64(), counts, latency);
    }

    /// Orphans complete at the same rate as other requests, and also through the capacity that those
    /// leave unused. Half of the capacity is assumed, so that the estimate outlasts the orphans.
    fn update_orphans(&mut self, abandoned: f64, elapsed: Seconds) {
        let estimate = &mut self.estimate;
        let shared_rate = estimate.throughput * estimate.orphans
            / (estimate.in_flight + estimate.orphans).max(1.0);
        let rate = shared_rate.max(estimate.capacity / 2.0 - estimate.throughput);
        // A pool that serves in random order answers a few requests promptly, while most still wait.
        let turnover = self.history.count_recent(CORRECTION_TIME.max(2.0 * estimate.latency));
        let is_prompt = turnover.completed >= estimate.in_flight
            && !exceeds_reference(estimate.latency.max(estimate.stall), estimate.service_time);
        let has_recovered = is_prompt
            || estimate.client_timeout.is_some_and(|timeout| {
                let recent = self.history.count_recent(2.0 * timeout);
                recent.timed_out == 0.0 && recent.completed > 0.0
            });
        estimate.orphans = if has_recovered {
            0.0
        } else {
            (estimate.orphans + abandoned - rate * elapsed).max(0.0)
        };
    }

    /// Learns the latency of a service that keeps up with its arrivals. The baseline is an EWMA that
    /// falls faster than it rises, and the service time is its minimum over a much longer time.
    pub fn update_baseline(&mut self, elapsed: Seconds) {
        self.service_time_test = None;
        let estimate = &mut self.estimate;
        let recent = self.history.count_recent(CORRECTION_TIME.max(estimate.latency));
        let excess = recent.arrived + recent.overflowed - recent.completed;
        if recent.completed <= 0.0 || excess > 2.0 * recent.completed.sqrt() {
            return;
        }
        let settling_time = 1.0 + SIGNIFICANCE * estimate.latency;
        self.baseline_age = (self.baseline_age + elapsed).min(BASELINE_TIME_CONSTANT);
        let has_recovered = exceeds_reference(estimate.baseline, estimate.latency);
        let time_constant =
            if has_recovered { settling_time } else { f64::MAX }.min(self.baseline_age);
        estimate.baseline +=
            (estimate.latency - estimate.baseline) * (elapsed / time_constant).min(1.0);
        // The first requests to complete are the shortest.
        let is_settled = self.baseline_age
            >= (1.0 + MIN_SAMPLES * estimate.service_time).min(BASELINE_TIME_CONSTANT);
        let drift = if is_settled { elapsed / (MAX_BUDGET * BASELINE_TIME_CONSTANT) } else { 1.0 };
        estimate.service_time += (estimate.baseline - estimate.service_time) * drift;
        estimate.service_time = estimate.service_time.min(estimate.baseline);
        if self.has_accounting {
            let step = self.history.count_recent(elapsed);
            estimate.skew = self.skew.update_skew(&step, estimate.latency, elapsed);
        }
    }

    /// Learns the service time of a service that is being limited.
    pub fn update_service_time(&mut self, elapsed: Seconds) {
        if self.has_accounting {
            let test = self.service_time_test.get_or_insert_default();
            test.run_step(&mut self.estimate, &self.history, elapsed);
        }
        self.estimate.baseline = self.estimate.service_time;
    }
}

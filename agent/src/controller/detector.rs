//! Decides when a backlog is overload.
//!
//! A backlog alone is not: bursts drain, closed loops hold a constant queue, runtimes pause, and
//! long polls look unanswered. Overload is a queue that keeps growing past the budget, or one that
//! has already made most clients time out.

use super::{
    estimator::{Estimate, exceeds_reference},
    history::History,
    input::{Observation, QueueReading, Thresholds},
    output::Trigger,
    parameters::*,
    to_duration,
    trend::Trend,
};
use crate::{api::Signal, units::Rate};

pub struct Detector<'a> {
    pub estimate: &'a Estimate,
    pub history: &'a History,
    pub observation: &'a Observation,
    pub queues: &'a [QueueReading],
    pub budget: Seconds,
}

impl Detector<'_> {
    /// An explicit `max-queue` needs no evidence of harm.
    pub fn detect_depth(&self, thresholds: &Thresholds) -> Option<Trigger> {
        let max_queue = thresholds.max_queue?;
        self.queues.iter().find_map(|&QueueReading { signal, depth, .. }| {
            let depth = depth.filter(|&depth| depth > f64::from(max_queue))?;
            Some(Trigger::Depth { signal, depth, max_queue })
        })
    }

    /// Detects overload that the port's own requests show.
    pub fn detect_harm(&self) -> Option<Trigger> {
        self.detect_growth().or_else(|| self.detect_overflow()).or_else(|| self.detect_timeouts())
    }

    /// Tries spans of increasing length, because a milder overload takes longer to be significant.
    fn detect_growth(&self) -> Option<Trigger> {
        let latency = self.observation.requests.latency?.as_secs_f64();
        let min_span = (latency / 4.0).max(SLOW_MARGIN);
        let latest_span =
            self.history.find_span(SLOW_MARGIN, min_span, |n| n.completed >= MIN_SAMPLES);
        if self.history.count_recent(latest_span).compute_growth() < 0.0 {
            return None;
        }
        let is_slow = exceeds_reference(latency, self.estimate.baseline);
        (0..)
            .map(|step| min_span * SLOW_FACTOR.powi(step))
            .take_while(|span| 2.0 * span <= self.history.get_length())
            .find_map(|span| self.detect_growth_over(&Trend::new(self.history, span), is_slow))
    }

    /// A growing backlog is overload if it is a queue, and if it slows this port's requests.
    fn detect_growth_over(&self, trend: &Trend, is_slow: bool) -> Option<Trigger> {
        let estimate = self.estimate;
        if !trend.is_backlog_growing(estimate.in_flight) {
            return None;
        }
        let capacity = if estimate.has_saturated { estimate.capacity } else { f64::MAX };
        let throughput = trend.compute_max_throughput(capacity);
        let (signal, wait) = self.predict_wait(throughput, |_| true)?;
        if wait <= self.budget {
            return None;
        }
        // A second measurement of the queue spares inferring it from throughput.
        let reported = self.predict_wait(throughput, |signal| signal != Signal::InFlight);
        let is_confirmed = self.observation.requests.distributions.is_some()
            && reported.is_some_and(|(_, wait)| wait > self.budget);
        // A service that has collapsed before is known to have a finite capacity.
        let exceeds_capacity = estimate.client_timeout.is_some() && trend.exceeds_rate(capacity);
        let is_overload = is_confirmed && trend.is_surge_continuing(estimate.baseline, throughput)
            || is_slow && trend.is_surge && exceeds_capacity
            || is_slow
                && (is_confirmed || trend.is_throughput_flat())
                && trend.is_latency_rising(estimate.baseline)?;
        let (wait, budget) = (to_duration(wait), to_duration(self.budget));
        is_overload.then_some(Trigger::Wait { signal, wait, budget })
    }

    /// Returns the longest wait that a selected signal predicts for a new request, by Little's law.
    /// No queue holds more of this port's requests than are in flight.
    fn predict_wait(
        &self,
        throughput: f64,
        is_selected: impl Fn(Signal) -> bool,
    ) -> Option<(Signal, Seconds)> {
        let predict_one = |queue: &QueueReading| {
            let measured = queue.wait.map_or(0.0, |wait| wait.as_secs_f64());
            let depth = queue.depth.map(|depth| depth.min(self.estimate.in_flight));
            (queue.signal, depth.map_or(measured, |depth| depth / throughput))
        };
        let waits = self.queues.iter().filter(|queue| is_selected(queue.signal)).map(predict_one);
        waits.max_by(|a, b| a.1.total_cmp(&b.1))
    }

    /// A short listen backlog overflows before it holds a budget of waiting.
    fn detect_overflow(&self) -> Option<Trigger> {
        let span = CORRECTION_TIME / 2.0;
        let halves =
            [self.history.count_between(2.0 * span, span), self.history.count_recent(span)];
        let is_overflowing = exceeds_reference(self.estimate.latency, self.estimate.service_time)
            && self.observation.requests.completed > 0.0
            && halves.iter().all(|half| half.overflowed >= MIN_SAMPLES && half.completed > 0.0);
        is_overflowing.then_some(Trigger::Overflow { backlog: self.observation.accept_queue.limit })
    }

    /// Timeouts bound the requests in flight, so a queue that has collapsed no longer appears to
    /// grow. It is overload while the orphans would make a new request time out too.
    fn detect_timeouts(&self) -> Option<Trigger> {
        let (estimate, history) = (self.estimate, self.history);
        let timeout = estimate.client_timeout?;
        // A service that stopped without first slowing down has paused, and may resume at any time.
        let is_paused = estimate.capacity > 0.0
            && !exceeds_reference(estimate.latency, estimate.service_time)
            && !estimate.has_stopped();
        let span =
            history.find_span(timeout / 8.0, 4.0 * timeout, |n| n.timed_out >= MIN_SAMPLES / 2.0);
        let (earlier, recent) =
            (history.count_between(2.0 * span, span), history.count_recent(span));
        // A burst that has ended drains by itself, unless later requests time out as well.
        let window = timeout.min(HISTORY / 2.0);
        let before = history.count_between(2.0 * window, window);
        let is_lasting = before.timed_out > before.completed
            || [window, window / 2.0].into_iter().all(|age| {
                let arrived = history.count_between(age, age - window / 2.0).arrived;
                arrived > SLOW_FACTOR * estimate.capacity * window / 2.0
            });
        let is_collapsed = !is_paused
            && is_lasting
            && recent.timed_out >= recent.completed.max(MIN_SAMPLES / 2.0)
            && recent.completed <= earlier.completed
            && estimate.in_flight + estimate.orphans > estimate.capacity * timeout;
        is_collapsed.then_some(Trigger::Timeouts {
            timed_out: Rate(recent.timed_out / span),
            completed: Rate(recent.completed / span),
        })
    }
}

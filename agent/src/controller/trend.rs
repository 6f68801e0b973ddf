//! Statistical tests that compare the latest span of the history with the one before it.

use super::{
    estimator::exceeds_reference,
    history::{Counts, History},
    parameters::*,
};

pub struct Trend<'a> {
    history: &'a History,
    span: Seconds,
    first: Counts,
    second: Counts,
    both: Counts,
    /// Arrivals have more than doubled. Otherwise the service has slowed down or paused, and need
    /// not have a queue at all, which takes stronger evidence.
    pub is_surge: bool,
}

impl<'a> Trend<'a> {
    pub fn new(history: &'a History, span: Seconds) -> Self {
        let (first, second) = (history.count_between(2.0 * span, span), history.count_recent(span));
        let (both, before) =
            (history.count_recent(2.0 * span), history.count_between(4.0 * span, 2.0 * span));
        // Accepting a surge can itself lower throughput, but so does a pause.
        let margin = if both.completed < before.completed {
            SIGNIFICANCE * both.arrived.sqrt()
        } else {
            0.0
        };
        let is_surge =
            history.get_length() >= 4.0 * span && both.arrived > 2.0 * before.arrived + margin;
        Self { history, span, first, second, both, is_surge }
    }

    /// Whether the requests in flight increase through both spans, by more than chance explains.
    /// Requests that replace ones that have just completed, as long polls do, are no increase.
    pub fn is_backlog_growing(&self, in_flight: f64) -> bool {
        let deviation = (self.both.arrived + self.both.completed).min(2.0 * in_flight).sqrt();
        let growth = self.both.compute_growth();
        growth > SIGNIFICANCE * deviation
            && self.first.compute_growth().min(self.second.compute_growth()) > deviation / 2.0
            && self.history.count_recent(2.0 * (self.span + CORRECTION_TIME)).compute_growth()
                > growth / 2.0
    }

    /// Without a queue, completions divide between the spans as the requests in flight do.
    pub fn is_throughput_flat(&self) -> bool {
        let share = (self.second.occupancy / self.both.occupancy).min(0.75);
        let deviation = (self.both.completed * share * (1.0 - share)).sqrt();
        let shortfall = share * self.both.completed - self.second.completed;
        shortfall > (share - 0.5) * self.both.completed / 2.0
            && shortfall > deviation * if self.is_surge { 1.0 } else { SIGNIFICANCE }
    }

    /// Whether latency is above `baseline`, and rises with the backlog.
    pub fn is_latency_rising(&self, baseline: Seconds) -> Option<bool> {
        let Self { history, span, both, .. } = *self;
        let earlier = history.find_median_latency(2.0 * span, span)?;
        let later = history.find_median_latency(span, 0.0)?;
        let slow_latency = if self.is_surge {
            later
        } else {
            earlier.min(history.find_first_latency(2.0 * span)?)
        };
        let is_rising = later - earlier > span * both.compute_growth() / both.arrived / 4.0;
        Some(is_rising && exceeds_reference(slow_latency, baseline))
    }

    /// Whether a surge has outlasted both a step and the `baseline` latency, unlike a single burst.
    pub fn is_surge_continuing(&self, baseline: Seconds, throughput: f64) -> bool {
        let step = self.history.get_latest_step_length();
        self.is_surge
            && self.span >= step.max(baseline)
            && self.history.count_recent(step).arrived
                > (2.0 * throughput * step).max(MIN_SAMPLES / 2.0)
    }

    /// Whether the latest arrivals are more than twice `rate`.
    pub fn exceeds_rate(&self, rate: f64) -> bool {
        self.second.arrived / self.span > 2.0 * rate
    }

    /// Returns an upper bound of throughput, so that a wait computed from it is a lower bound.
    pub fn compute_max_throughput(&self, capacity: f64) -> f64 {
        let measured = (self.both.completed / 2.0).max(self.second.completed) / self.span;
        let noise = if self.is_surge { 0.0 } else { self.both.completed.sqrt() / self.span / 2.0 };
        capacity.clamp(measured, measured + noise)
    }
}

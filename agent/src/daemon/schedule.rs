//! When a service's controller is stepped. Pure.
//!
//! Between steps a cheap poll compares arrivals with throughput, so that a spike is seen before it
//! has filled the budget. Times are aligned to their interval, so that services share wake-ups.

use std::time::Duration;

use crate::{
    controller::{Decision, Estimate},
    units::Timestamp,
};

/// The interval between steps: normally, while limiting, and at least while a queue builds up.
const CONTROL_INTERVAL: Duration = Duration::from_millis(100);
const LIMITING_INTERVAL: Duration = Duration::from_millis(25);
const MIN_INTERVAL: Duration = Duration::from_millis(5);
/// The interval between steps while nothing arrives. It must be shorter than the lease.
const IDLE_INTERVAL: Duration = Duration::from_millis(800);
/// A budget shorter than `SHORT_BUDGET` is polled at this interval, and others at `CONTROL_INTERVAL`.
const SHORT_POLL_INTERVAL: Duration = Duration::from_millis(20);
const SHORT_BUDGET: Duration = Duration::from_secs(2);
/// A smaller excess of arrivals over throughput occurs by chance.
const MIN_EXCESS_ARRIVALS: f64 = 8.0;

#[derive(Debug, Default)]
pub struct Schedule {
    step_time: Timestamp,
    next_step: Timestamp,
    next_poll: Timestamp,
    poll_interval: Duration,
    /// The arrival counter and the throughput at the latest step.
    arrivals: u64,
    throughput: f64,
    /// The backlog at which a queue is watched closely: an eighth of the budget.
    threshold: f64,
    is_queue_building: bool,
}

impl Schedule {
    pub fn record_step(
        &mut self,
        now: Timestamp,
        arrivals: u64,
        estimate: &Estimate,
        decision: &Decision,
    ) {
        let throughput = estimate.throughput;
        // A service without a listener has no budget, and is not idle: it may start at any time.
        let is_idle = arrivals == self.arrivals
            && estimate.demand + estimate.in_flight == 0.0
            && decision.admission.is_none()
            && !decision.budget.is_zero();
        let threshold = match is_idle {
            true => 0.0,
            false => (throughput * decision.budget.as_secs_f64() / 8.0).max(MIN_EXCESS_ARRIVALS),
        };
        let is_queue_building = decision.overload.is_none()
            && estimate.in_flight - throughput * estimate.baseline > threshold;
        let interval = match decision.overload {
            Some(_) => LIMITING_INTERVAL,
            // The detector's spans are proportional to the latency.
            None if is_queue_building => {
                Duration::from_secs_f64(estimate.latency.max(estimate.stall) / 16.0)
                    .clamp(MIN_INTERVAL, CONTROL_INTERVAL)
            }
            None if is_idle => IDLE_INTERVAL,
            None => CONTROL_INTERVAL,
        };
        let needs_polls = decision.overload.is_none() && decision.budget < SHORT_BUDGET;
        let poll_interval = if needs_polls { SHORT_POLL_INTERVAL } else { CONTROL_INTERVAL };
        let (next_step, next_poll) = (align_after(now, interval), align_after(now, poll_interval));
        *self = Self {
            step_time: now,
            next_step,
            next_poll,
            poll_interval,
            arrivals,
            throughput,
            threshold,
            is_queue_building,
        };
    }

    pub fn get_next_wakeup(&self) -> Timestamp {
        self.next_step.min(self.next_poll)
    }

    pub fn is_queue_building(&self) -> bool {
        self.is_queue_building
    }

    /// `read_arrivals` returns the counter that was passed to [`Self::record_step`].
    pub fn poll_step_due(&mut self, now: Timestamp, read_arrivals: impl FnOnce() -> u64) -> bool {
        if now < self.get_next_wakeup() || now >= self.next_step {
            return now >= self.next_step;
        }
        self.next_poll = align_after(now, self.poll_interval);
        let expected = self.throughput * (now - self.step_time).as_secs_f64();
        read_arrivals().saturating_sub(self.arrivals) as f64 > expected + self.threshold
    }
}

/// Returns the first multiple of `interval` that is at least [`MIN_INTERVAL`] / 2 after `now`.
fn align_after(now: Timestamp, interval: Duration) -> Timestamp {
    Duration::from_nanos_u128(
        (now + MIN_INTERVAL / 2).as_nanos().next_multiple_of(interval.as_nanos()),
    )
}

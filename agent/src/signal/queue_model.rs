//! Infers requests from admissions and queue depths, for hosts without request accounting.
//!
//! It assumes one request for each connection and a first-in, first-out queue. It cannot observe
//! clients that leave.

use std::{collections::VecDeque, time::Duration};

use crate::{
    controller::{AcceptQueue, QueueReading, RequestSample},
    units::{Ewma, Timestamp},
};

/// Longer waits are all reported as this one.
const MAX_WAIT: Duration = Duration::from_secs(16);
const DRAIN_TIME_CONSTANT: Duration = Duration::from_millis(300);

/// The connections that had entered the accept queue by `time`, and those that had left it.
#[derive(Clone, Copy, Debug)]
struct Step {
    time: Timestamp,
    entered: f64,
    accepted: f64,
}

#[derive(Debug)]
pub struct QueueModel {
    steps: VecDeque<Step>,
    /// The connections that have left every queue.
    drained: f64,
    /// The time of the latest reading, and the connections that had drained by then.
    measurement: Option<(Timestamp, f64)>,
    drain_rate: Ewma,
}

impl Default for QueueModel {
    fn default() -> Self {
        Self {
            steps: VecDeque::new(),
            drained: 0.0,
            measurement: None,
            drain_rate: Ewma::new(DRAIN_TIME_CONSTANT),
        }
    }
}

impl QueueModel {
    /// `reported` is the latest reading of a queue inside the service, however old.
    pub fn infer_sample(
        &mut self,
        now: Timestamp,
        admitted: u64,
        accept_queue: AcceptQueue,
        reported: Option<QueueReading>,
    ) -> RequestSample {
        let arrived = admitted.saturating_sub(accept_queue.overflowed) as f64;
        let is_first_step = self.steps.is_empty();
        let entered = self.steps.back().map_or(0.0, |step| step.entered) + arrived;
        let accepted = entered - f64::from(accept_queue.depth);
        self.steps.push_back(Step { time: now, entered, accepted });
        while self.steps.pop_front_if(|step| step.time + MAX_WAIT < now).is_some() {}

        let drained = reported
            .map_or(accepted, |reading| self.extrapolate_drained(now, reading).min(accepted));
        // Requests on kept-alive connections can raise a gauge, but no connection re-enters a queue.
        let drained = if is_first_step { drained } else { drained.max(self.drained) };
        let completed = if is_first_step { 0.0 } else { drained - self.drained };
        self.drained = drained;
        // The latest connection to drain entered in this step.
        let entry_step = self.steps.iter().find(|step| step.entered >= drained - 0.5);
        RequestSample {
            arrived,
            completed,
            abandoned: 0.0,
            latency: entry_step.filter(|_| completed > 0.0).map(|step| now - step.time),
            in_flight_by_age: vec![(entered - drained).max(0.0)],
            distributions: None,
        }
    }

    /// Carries a reading forward to `now` at the recent drain rate.
    fn extrapolate_drained(&mut self, now: Timestamp, reading: QueueReading) -> f64 {
        let drained = match (reading.depth, reading.wait) {
            (Some(depth), _) => self.count_accepted(reading.time) - depth,
            (None, wait) => {
                self.count_accepted(reading.time.saturating_sub(wait.unwrap_or_default()))
            }
        };
        let (time, earlier) =
            self.measurement.replace((reading.time, drained)).unwrap_or((reading.time, drained));
        self.drain_rate.add_events((drained - earlier).max(0.0), reading.time.saturating_sub(time));
        drained + self.drain_rate.get_rate() * now.saturating_sub(reading.time)
    }

    fn count_accepted(&self, time: Timestamp) -> f64 {
        let next = self.steps.partition_point(|step| step.time <= time);
        match (next.checked_sub(1).map(|index| &self.steps[index]), self.steps.get(next)) {
            (Some(before), Some(after)) => {
                let fraction = (time - before.time).div_duration_f64(after.time - before.time);
                before.accepted + (after.accepted - before.accepted) * fraction
            }
            (before, after) => before.or(after).map_or(0.0, |step| step.accepted),
        }
    }
}

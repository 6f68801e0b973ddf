//! Computes how many requests a service can take. Pure: it has no I/O and no clock.
//!
//! Each step, the [`estimator`] updates throughput, latency and concurrency. The [`detector`]
//! decides whether the service is overloaded, and if it is, the [`regulator`] sets the limits.

mod budget;
mod capacity;
mod detector;
mod estimator;
mod history;
mod input;
mod output;
mod overload;
mod parameters;
mod regulator;
mod service_time;
mod skew;
mod timeout;
mod trend;

use std::time::Duration;

use self::{
    budget::Budget,
    detector::Detector,
    estimator::Estimator,
    overload::{FAILURE_WINDOW, Overload, OverloadStep},
    parameters::*,
    regulator::Regulator,
};
pub use self::{
    estimator::Estimate,
    input::{AcceptQueue, Distributions, Observation, QueueReading, RequestSample, Thresholds},
    output::{Admission, Concurrency, Decision, Trigger},
};
use crate::{api::Signal, units::Timestamp};

#[derive(Debug, Default)]
pub struct Controller {
    estimator: Estimator,
    previous_time: Option<Timestamp>,
    overload: Option<Overload>,
    /// How long ago limiting proved ineffective, while clients still time out.
    ineffective_for: Option<Seconds>,
    queues: Vec<QueueReading>,
}

impl Controller {
    pub fn run_step(&mut self, observation: &Observation, thresholds: &Thresholds) -> Decision {
        let previous_time =
            self.previous_time.replace(observation.time).unwrap_or(observation.time);
        let elapsed = observation.time.saturating_sub(previous_time).as_secs_f64();
        self.estimator.update_estimate(observation, thresholds, elapsed);
        match self.overload {
            None => self.estimator.update_baseline(elapsed),
            Some(_) if thresholds.is_enforced => self.estimator.update_service_time(elapsed),
            Some(_) => {}
        }
        self.measure_queues(observation, thresholds);

        let (estimate, history, queues) =
            (&self.estimator.estimate, &self.estimator.history, &self.queues[..]);
        let budget = Budget::new(
            thresholds,
            estimate,
            observation.requests.distributions.is_some(),
            self.overload.as_ref(),
        );
        if self.overload.is_none() {
            let detector = Detector {
                estimate,
                history,
                observation,
                queues,
                budget: budget.compute_wait(1.0),
            };
            let detect_harm = || self.ineffective_for.is_none().then(|| detector.detect_harm())?;
            self.overload = detector
                .detect_depth(thresholds)
                .or_else(detect_harm)
                .map(|trigger| Overload::new(trigger, estimate));
        }
        let regulator = Regulator { estimate, history, observation, queues, thresholds, budget };
        let admission = self.overload.map(|overload| match thresholds.is_enforced {
            true => regulator.compute_admission(),
            false => regulator.compute_dry_run_admission(overload.initial_backlog),
        });
        let decision = Decision {
            admission: apply_ceiling(admission, thresholds),
            overload: self.overload.map(|overload| overload.trigger),
            prefers_fast_failure: budget.prefers_fast_failure
                || self.overload.is_some_and(|overload| overload.has_stale_requests),
            is_ineffective: self.ineffective_for.is_some(),
            budget: to_duration(budget.compute_wait(1.0)),
        };
        self.update_overload(observation, thresholds, budget.compute_wait(1.0), elapsed);
        decision
    }

    pub fn get_estimate(&self) -> &Estimate {
        &self.estimator.estimate
    }

    /// Returns every measurement of the backlog at the latest step.
    pub fn get_queues(&self) -> &[QueueReading] {
        &self.queues
    }

    fn measure_queues(&mut self, observation: &Observation, thresholds: &Thresholds) {
        let (estimate, time) = (&self.estimator.estimate, observation.time);
        let build_reading = |signal, depth: f64, wait| QueueReading {
            signal,
            time,
            depth: Some(depth.max(0.0)),
            wait,
        };
        let in_service =
            thresholds.max_in_flight.map_or(estimate.throughput * estimate.baseline, f64::from);
        self.queues = vec![
            build_reading(Signal::AcceptQueue, observation.accept_queue.depth.into(), None),
            build_reading(
                Signal::InFlight,
                estimate.in_flight - in_service,
                Some(to_duration(estimate.compute_wait())),
            ),
        ];
        self.queues.extend(&observation.reported_queues);
    }

    /// Ends an overload when demand has fallen, or when limiting does not stop the timeouts.
    fn update_overload(
        &mut self,
        observation: &Observation,
        thresholds: &Thresholds,
        budget: Seconds,
        elapsed: Seconds,
    ) {
        let (estimate, history, queues) =
            (&self.estimator.estimate, &self.estimator.history, &self.queues[..]);
        let outcomes =
            history.count_recent(FAILURE_WINDOW * estimate.client_timeout.unwrap_or(0.0));
        let is_failing = outcomes.timed_out > outcomes.completed / 2.0;
        // A service that stays stalled may be processing orphans, so limiting is tried again.
        let is_retry_due = |time: Seconds| estimate.is_stalled() && time > SATURATED_RESUME_TIME;
        self.ineffective_for = self
            .ineffective_for
            .map(|time| time + elapsed)
            .filter(|&time| is_failing && !is_retry_due(time));
        let Some(overload) = &mut self.overload else { return };
        overload.record_step(&OverloadStep {
            estimate,
            observation,
            thresholds,
            queues,
            elapsed,
            budget,
            history,
            is_failing,
        });
        if overload.is_ineffective(estimate) {
            (self.overload, self.ineffective_for) = (None, Some(0.0));
        } else if overload.has_ended(estimate) {
            self.overload = None;
        }
    }
}

fn apply_ceiling(admission: Option<Admission>, thresholds: &Thresholds) -> Option<Admission> {
    let Some(ceiling) = thresholds.max_rate.map(Admission::from_rate) else { return admission };
    Some(admission.map_or(ceiling, |admission| Admission {
        rate: admission.rate.min(ceiling.rate),
        burst: admission.burst.min(ceiling.burst),
        floor: admission.floor.min(ceiling.rate),
        ..admission
    }))
}

fn to_duration(seconds: Seconds) -> Duration {
    Duration::try_from_secs_f64(seconds).unwrap_or_default()
}

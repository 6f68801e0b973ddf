//! One service's feedback loop, from counters and samples to a policy. It does no I/O, so the daemon
//! and the simulator run the same code.

use std::time::Duration;

use connshed_common::{
    counters::{Cause, Verdict},
    policy::AdmissionPolicy,
    requests::RequestStats,
    route::Hook,
};

use super::{schedule::Schedule, traffic::TrafficStats};
use crate::{
    api::Override,
    config::{Action, Service},
    controller::{
        AcceptQueue, Admission, Controller, Decision, Observation, QueueReading, Thresholds,
    },
    datapath::policy::{AdmissionMode, PolicyInputs, build_policy},
    signal::{
        interpret::Interpreter,
        poll_scheduler::SamplingMode,
        poller::{MAX_LATENESS, PollState},
        queue_model::QueueModel,
        requests::RequestMeter,
    },
    units::{Rate, Timestamp},
};

/// Without request accounting, a stale reading is extrapolated for this long.
pub const HOLD_TIME: Duration = Duration::from_millis(1500);

pub struct StepInputs<'a> {
    pub now: Timestamp,
    pub service: &'a Service,
    pub active_override: Option<Override>,
    /// Connections since the previous step.
    pub admitted: u64,
    pub shed: u64,
    pub accept_queue: AcceptQueue,
    /// `None` without request accounting.
    pub requests: Option<&'a RequestStats>,
    pub poll_state: Option<&'a PollState>,
    pub responder_capacity: Rate,
}

#[derive(Debug, Default)]
pub struct ControlLoop {
    pub schedule: Schedule,
    pub controller: Controller,
    pub traffic: TrafficStats,
    pub decision: Decision,
    pub mode: AdmissionMode,
    /// The responder could answer under half of the connections that are shed.
    is_responder_saturated: bool,
    source: ReportedQueues,
    meter: Meter,
    previous_step: Option<Timestamp>,
}

/// Measures requests with the kernel's accounting, or else infers them.
#[derive(Debug)]
enum Meter {
    Accounting(Box<RequestMeter>),
    Model { model: QueueModel, admitted: u64 },
}

impl Default for Meter {
    fn default() -> Self {
        Self::Model { model: QueueModel::default(), admitted: 0 }
    }
}

#[derive(Debug, Default)]
struct ReportedQueues {
    interpreter: Interpreter,
    sample_time: Timestamp,
    max_age: Duration,
    /// At the latest step, a reading was current or held.
    is_usable: bool,
}

impl ControlLoop {
    pub fn run_step(&mut self, inputs: &StepInputs) -> AdmissionPolicy {
        let StepInputs { now, service, active_override, .. } = *inputs;
        let elapsed = now.saturating_sub(self.previous_step.replace(now).unwrap_or(now));
        self.traffic.offered.add_events((inputs.admitted + inputs.shed) as f64, elapsed);
        let observation = self.build_observation(inputs, elapsed);
        let thresholds = Thresholds {
            max_wait: service.max_wait.0,
            resume_wait: service.resume_wait,
            max_queue: service.max_queue,
            max_in_flight: service.max_in_flight,
            min_rate: service.min_rate,
            max_rate: service.max_rate,
            is_enforced: !service.dry_run && active_override.is_none(),
        };
        self.decision = self.controller.run_step(&observation, &thresholds);
        let excess = self.traffic.offered.get_rate().0 - self.controller.get_estimate().capacity;
        self.is_responder_saturated = excess > 2.0 * inputs.responder_capacity.0;
        let (arrivals, unfinished) = match &self.meter {
            Meter::Accounting(meter) => {
                let totals = meter.get_totals();
                (totals.started, totals.started.saturating_sub(totals.ended))
            }
            Meter::Model { admitted, .. } => (*admitted, 0),
        };
        self.schedule.record_step(now, arrivals, self.controller.get_estimate(), &self.decision);
        self.select_policy(now, service, active_override, unfinished)
    }

    /// Forgets the service, whose next listener may be a different program.
    pub fn run_step_without_listener(
        &mut self,
        now: Timestamp,
        service: &Service,
        active_override: Option<Override>,
    ) -> AdmissionPolicy {
        *self = Self::default();
        self.schedule.record_step(now, 0, self.controller.get_estimate(), &self.decision);
        self.select_policy(now, service, active_override, 0)
    }

    /// `read_admitted` returns the connections admitted since the previous step.
    pub fn poll_step_due(
        &mut self,
        now: Timestamp,
        requests: &RequestStats,
        read_admitted: impl FnOnce() -> u64,
    ) -> bool {
        let has_listener = self.previous_step.is_some();
        self.schedule.poll_step_due(now, || match &self.meter {
            Meter::Accounting(_) => requests.started.load(),
            Meter::Model { admitted, .. } if has_listener => admitted + read_admitted(),
            Meter::Model { .. } => 0,
        })
    }

    /// Forgets the readings, after the source of samples has changed.
    pub fn reset_readings(&mut self) {
        self.source = ReportedQueues::default();
    }

    /// Returns the latest reading of each reported signal, and how long ago it became stale.
    pub fn list_readings(
        &self,
        now: Timestamp,
    ) -> impl Iterator<Item = (QueueReading, Option<Duration>)> + use<> {
        let max_age = self.source.max_age;
        self.source
            .interpreter
            .list_readings()
            .map(move |reading| (reading, now.checked_sub(reading.time + max_age)))
    }

    pub fn has_accounting(&self) -> bool {
        matches!(self.meter, Meter::Accounting(_))
    }

    pub fn get_sampling_mode(&self) -> SamplingMode {
        let is_idle =
            self.traffic.offered.get_rate().max(self.traffic.arrived.get_rate()) < Rate(0.5);
        match () {
            _ if self.schedule.is_queue_building() => SamplingMode::Surge,
            _ if is_idle && self.decision.overload.is_none() => SamplingMode::Idle,
            _ => SamplingMode::Normal,
        }
    }

    /// Resolves `auto`. A 503 spares a proxy its connect timeout and ends a retry storm, and a drop
    /// lets a client that can wait retransmit its SYN. A saturated responder would use the service's
    /// CPU, and most connections would be dropped nevertheless.
    pub fn resolve_action(&self, now: Timestamp, service: &Service) -> Action {
        let should_respond = service.get_hook() == Hook::SkLookup
            && self.decision.overload.is_some()
            && self.decision.prefers_fast_failure
            && !self.is_responder_saturated
            && self.traffic.speaks_only_http1(now);
        match service.action {
            Action::Auto if should_respond => Action::Respond,
            Action::Auto => Action::Drop,
            action => action,
        }
    }

    fn build_observation(&mut self, inputs: &StepInputs, elapsed: Duration) -> Observation {
        let StepInputs { now, admitted, shed, accept_queue, .. } = *inputs;
        if let Some(PollState { sample: Some((time, sample)), period, .. }) = inputs.poll_state
            && *time > self.source.sample_time
        {
            self.source.interpreter.add_sample(*time, *sample);
            (self.source.sample_time, self.source.max_age) = (*time, *period + MAX_LATENESS);
        }
        if inputs.requests.is_some() != self.has_accounting() {
            self.meter = inputs.requests.map_or_else(Meter::default, |stats| {
                Meter::Accounting(Box::new(RequestMeter::new(now, stats)))
            });
        }
        let held = self.list_readings(now).find(|(_, stale_for)| *stale_for < Some(HOLD_TIME));
        // Fails open: the overload that only a lost signal showed is no longer known to exist.
        if std::mem::replace(&mut self.source.is_usable, held.is_some())
            && held.is_none()
            && !self.has_accounting()
        {
            self.controller = Controller::default();
        }
        let requests = match (&mut self.meter, inputs.requests) {
            (Meter::Accounting(meter), Some(stats)) => {
                let (sample, step) = meter.take_sample(now, stats);
                self.traffic.record_requests(now, elapsed, &step);
                sample
            }
            (Meter::Model { model, admitted: total }, _) => {
                *total += admitted;
                model.infer_sample(now, admitted, accept_queue, held.map(|(reading, _)| reading))
            }
            (Meter::Accounting(_), None) => Default::default(),
        };
        let current = self.list_readings(now).filter(|(_, stale_for)| stale_for.is_none());
        let reported_queues = current.map(|(reading, _)| reading).collect();
        Observation { time: now, admitted, shed, accept_queue, requests, reported_queues }
    }

    fn select_policy(
        &mut self,
        now: Timestamp,
        service: &Service,
        active_override: Option<Override>,
        unfinished: u64,
    ) -> AdmissionPolicy {
        let cause = if self.decision.overload.is_some() { Cause::Overload } else { Cause::MaxRate };
        self.mode = match (active_override, self.decision.admission) {
            (Some(Override::Open), _) | (None, None) => AdmissionMode::Open,
            (Some(Override::Closed), _) => AdmissionMode::Closed,
            (Some(Override::Rate(rate)), _) => {
                AdmissionMode::Limited(Admission::from_rate(rate), Cause::Override)
            }
            (None, Some(admission)) => AdmissionMode::Limited(admission, cause),
        };
        let verdict = to_verdict(self.resolve_action(now, service));
        build_policy(&PolicyInputs { now, mode: self.mode, verdict, unfinished, service })
    }
}

pub fn to_verdict(action: Action) -> Verdict {
    match action {
        Action::Auto | Action::Drop => Verdict::Dropped,
        Action::Refuse => Verdict::Refused,
        Action::Respond => Verdict::Responded,
    }
}

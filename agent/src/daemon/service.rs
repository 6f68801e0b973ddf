//! One protected service on the control thread: reads its counters, runs its control loop, and
//! writes its policy.

use std::{sync::Arc, time::Duration};

use anyhow::Result;
use connshed_common::{
    counters::{Counters, Outcome, Verdict},
    flow::Source,
    policy::{AdmissionPolicy, EXEMPT, LEASE},
    route::Hook,
};

use super::{
    assignment::{Assignment, Binding},
    control_loop::{ControlLoop, StepInputs},
    event_log::{EventLog, PendingEvent},
    feedback::LoadBalancerFeedback,
    status::ServiceStatus,
};
use crate::{
    api::{Condition, ConditionKind, Override},
    datapath::{MappedRequestStats, ResponderAction, policy::AdmissionMode},
    signal::{accept_queue::AcceptQueueMeter, poller::PollState, requests::RequestTotals},
    sys,
    units::Timestamp,
};

/// An unchanged policy is written again when this much of its lease has passed.
const LEASE_RENEWAL: u64 = LEASE / 4;
const SHED_SAMPLE_INTERVAL: Duration = Duration::from_secs(1);

pub struct ProtectedService {
    pub assignment: Assignment,
    /// The override, and when it expires.
    pub active_override: Option<(Override, Timestamp)>,
    pub control: ControlLoop,
    pub feedback: LoadBalancerFeedback,
    pub status: ServiceStatus,
    slot: Option<SlotState>,
    /// The counts of the service's previous slots, in namespaces that no longer exist.
    retired: Totals,
}

#[derive(Default)]
pub struct Totals {
    pub connections: Counters,
    pub requests: RequestTotals,
}

/// The state of the service's entries in its namespace's maps.
struct SlotState {
    requests: MappedRequestStats,
    /// The slot's counters when the service took it over, and its connections at the latest step.
    initial: Totals,
    connections: Counters,
    accept_queue: AcceptQueueMeter,
    written_policy: AdmissionPolicy,
    shed_sources: (Timestamp, Vec<Source>),
}

impl ProtectedService {
    pub fn new(assignment: Assignment) -> Self {
        Self {
            assignment,
            active_override: None,
            control: ControlLoop::default(),
            feedback: LoadBalancerFeedback::new(fastrand::Rng::new()),
            status: ServiceStatus::default(),
            slot: None,
            retired: Totals::default(),
        }
    }

    /// Keeps the controller's estimates, so that shedding continues through a change of settings.
    /// Returns whether anything has changed.
    pub fn update_assignment(&mut self, assignment: Assignment) -> bool {
        let identify_slot = |binding: &Binding| (Arc::as_ptr(&binding.monitor), binding.slot);
        let identify_poller = |binding: &Binding| binding.poller.as_ref().map(Arc::as_ptr);
        let (old, new) = (self.assignment.binding.as_ref(), assignment.binding.as_ref());
        let has_new_slot = old.map(identify_slot) != new.map(identify_slot);
        let has_changed = has_new_slot
            || !Arc::ptr_eq(&self.assignment.config, &assignment.config)
            || self.assignment.faults != assignment.faults
            || old.map(|old| &old.listener_cookies) != new.map(|new| &new.listener_cookies);
        if old.and_then(identify_poller) != new.and_then(identify_poller) {
            self.control.reset_readings();
            self.status.reset_grace_period();
        }
        if has_new_slot {
            self.retired = self.read_totals();
            (self.slot, self.control) = Default::default();
        }
        self.assignment = assignment;
        has_changed
    }

    /// Opens the service's slot, before it is given to another service.
    pub fn release_slot(&self) -> Result<()> {
        let Some(binding) = &self.assignment.binding else { return Ok(()) };
        binding.monitor.lock_maps().write_policy(binding.slot, &AdmissionPolicy::default())
    }

    pub fn poll_step_due(&mut self, now: Timestamp) -> bool {
        let Some((slot, binding)) = self.slot.as_ref().zip(self.assignment.binding.as_ref()) else {
            return self.control.schedule.poll_step_due(now, || 0);
        };
        // A step repeats a failed read, and reports the error.
        let read_admitted = || {
            let counters =
                binding.monitor.lock_maps().read_counters(binding.slot).unwrap_or(slot.connections);
            counters.zip_with(&slot.connections, u64::wrapping_sub).sum_outcomes(is_admitted)
        };
        self.control.poll_step_due(now, &slot.requests, read_admitted)
    }

    /// Returns whether the listeners differ from those that the hooks were reconciled for.
    pub fn run_step(&mut self, events: &mut EventLog) -> bool {
        let (now, config) = (sys::read_clock(), self.assignment.config.clone());
        if self.active_override.take_if(|(_, expiry)| now >= *expiry).is_some() {
            events.record_event(PendingEvent::from_info(
                Some(&config.name),
                "the override has expired",
            ));
        }
        let mut conditions = self.assignment.faults.clone();
        let result = self
            .assignment
            .binding
            .clone()
            .map(|binding| self.run_control_step(now, &binding, &mut conditions));
        let needs_reconciliation = match result {
            Some(Ok(needs_reconciliation)) => needs_reconciliation,
            // No policy is written, so the lease expires and the port opens.
            failure => {
                self.control.run_step_without_listener(now, &config.settings, None);
                conditions.extend(
                    failure
                        .and_then(Result::err)
                        .map(|error| ConditionKind::NotAttached.with_message(error)),
                );
                false
            }
        };
        if let Some(agent_check) = &self.assignment.agent_check {
            agent_check.set_weight(self.feedback.compute_weight());
        }
        self.update_status(now, conditions, events);
        needs_reconciliation
    }

    fn run_control_step(
        &mut self,
        now: Timestamp,
        binding: &Binding,
        conditions: &mut Vec<Condition>,
    ) -> Result<bool> {
        let (config, monitor) = (&self.assignment.config, &binding.monitor);
        let service = &*config.settings;
        let listeners = monitor.list_listeners(now, &config.id)?;
        let slot = match &mut self.slot {
            Some(slot) => slot,
            none => none.insert(SlotState::open(binding)?),
        };
        let previous = std::mem::replace(
            &mut slot.connections,
            monitor.lock_maps().read_counters(binding.slot)?,
        );
        let step = slot.connections.zip_with(&previous, u64::wrapping_sub);
        let (admitted, shed) =
            (step.sum_outcomes(is_admitted), step.sum_outcomes(|outcome| !is_admitted(outcome)));
        self.feedback.record_step(now, admitted + shed, shed);
        let is_exempt_shed = Outcome::list_all()
            .any(|outcome| !is_admitted(outcome) && step.get_count(EXEMPT, outcome) > 0);
        self.status.record_shedding(
            now,
            shed + step.sum_outcomes(|outcome| outcome == Outcome::WOULD_SHED) > 0,
            is_exempt_shed,
        );

        let active_override = self.active_override.map(|(mode, _)| mode);
        let mut policy = if listeners
            .iter()
            .any(|listener| binding.listener_cookies.contains(&listener.cookie))
        {
            let filtered = if service.get_hook() == Hook::SocketFilter { shed } else { 0 };
            let poll_state = binding.poller.as_ref().map(|poller| poller.get_state());
            self.control.run_step(&StepInputs {
                now,
                service,
                active_override,
                admitted,
                shed,
                accept_queue: slot.accept_queue.read_queue(now, &listeners, filtered),
                requests: (!ConditionKind::AccountingUnavailable.is_in(conditions))
                    .then_some(&slot.requests),
                poll_state: poll_state.as_deref(),
                responder_capacity: monitor.responder.get_capacity(),
            })
        } else {
            conditions.push(ConditionKind::NoListener.with_message(format!(
                "nothing listens on port {} yet, so the kernel refuses its clients; the agent resumes when the service starts",
                config.id.port
            )));
            self.control.run_step_without_listener(now, service, active_override)
        };
        binding
            .poller
            .iter()
            .for_each(|poller| poller.set_sampling_mode(self.control.get_sampling_mode()));

        if service.get_hook() == Hook::SkLookup {
            policy.flags |= monitor.read_tcp_flags(now);
            let outcome = policy.get_shed_outcome();
            let action = match outcome.get_verdict() {
                _ if self.control.mode == AdmissionMode::Open => None,
                Verdict::Admitted | Verdict::Dropped => None,
                Verdict::Refused => Some(ResponderAction::Reset),
                Verdict::Responded => Some(ResponderAction::Unavailable(outcome.get_reason())),
            };
            if let Some(action) = action {
                policy.responder = monitor.responder.set_response(now, &config.id, action);
            }
        }
        slot.write_policy(now, binding, &policy)?;
        Ok(!listeners.iter().map(|listener| &listener.cookie).eq(&binding.listener_cookies))
    }

    /// Returns the counts since the agent started, as of this moment.
    pub fn read_totals(&self) -> Totals {
        // A step repeats a failed read, and reports the error.
        let read_counters =
            |binding: &Binding| binding.monitor.lock_maps().read_counters(binding.slot).ok();
        self.sum_totals(self.assignment.binding.as_ref().and_then(read_counters))
    }

    /// Returns the counts since the agent started, without the connections that the latest step's
    /// decision has affected.
    pub fn get_step_totals(&self) -> Totals {
        self.sum_totals(None)
    }

    fn sum_totals(&self, current: Option<Counters>) -> Totals {
        let Some(slot) = &self.slot else {
            return Totals {
                connections: self.retired.connections,
                requests: self.retired.requests.clone(),
            };
        };
        let connections = current.unwrap_or(slot.connections);
        Totals {
            connections: connections
                .zip_with(&slot.initial.connections, u64::wrapping_sub)
                .zip_with(&self.retired.connections, u64::wrapping_add),
            requests: RequestTotals::load(&slot.requests)
                .subtract_totals(&slot.initial.requests)
                .add_totals(&self.retired.requests),
        }
    }

    pub fn count_in_flight(&self, now: Timestamp) -> u64 {
        self.slot
            .as_ref()
            .map_or(0, |slot| slot.requests.count_in_flight_by_age(now.as_nanos() as u64).sum())
    }

    pub fn get_shed_sources(&self) -> &[Source] {
        self.slot.as_ref().map_or(&[], |slot| &slot.shed_sources.1)
    }

    pub fn get_poll_state(&self) -> Option<Arc<PollState>> {
        Some(self.assignment.binding.as_ref()?.poller.as_ref()?.get_state())
    }
}

impl SlotState {
    fn open(binding: &Binding) -> Result<Self> {
        let mut maps = binding.monitor.lock_maps();
        let (requests, connections) =
            (maps.map_request_stats(binding.slot)?, maps.read_counters(binding.slot)?);
        maps.take_shed_sources(binding.slot)?;
        Ok(Self {
            initial: Totals { connections, requests: RequestTotals::load(&requests) },
            requests,
            connections,
            accept_queue: AcceptQueueMeter::default(),
            written_policy: AdmissionPolicy::default(),
            shed_sources: Default::default(),
        })
    }

    /// Also collects what the kernel has recorded about shed connections.
    fn write_policy(
        &mut self,
        now: Timestamp,
        binding: &Binding,
        policy: &AdmissionPolicy,
    ) -> Result<()> {
        let (mut maps, written) = (binding.monitor.lock_maps(), self.written_policy);
        if policy.expires >= written.expires + LEASE_RENEWAL
            || *policy != (AdmissionPolicy { expires: policy.expires, ..written })
        {
            maps.write_policy(binding.slot, policy)?;
            self.written_policy = *policy;
        }
        let (sample_time, sources) = &self.shed_sources;
        if !(policy.shared.is_unlimited() && sources.is_empty()) {
            maps.flush_log();
            if now >= *sample_time + SHED_SAMPLE_INTERVAL {
                self.shed_sources = (now, maps.take_shed_sources(binding.slot)?);
            }
        }
        Ok(())
    }
}

fn is_admitted(outcome: Outcome) -> bool {
    outcome.get_verdict() == Verdict::Admitted
}

//! Derives a service's state, and logs each change of it or of its conditions.

use std::time::Duration;

use connshed_common::counters::Cause;

use super::{
    event_log::{EventLog, PendingEvent},
    incidents::OpenIncident,
    service::ProtectedService,
};
use crate::{
    api::{Condition, ConditionKind, Evidence, Signal, State},
    controller::Trigger,
    datapath::policy::AdmissionMode,
    units::{Rate, Timestamp, format_duration, format_seconds},
};

/// After a connection is shed, a ceiling or an override counts as shedding for this long.
const SHEDDING_STATE_HOLD_TIME: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct ServiceStatus {
    pub state: Option<State>,
    pub conditions: Vec<Condition>,
    pub incident: Option<OpenIncident>,
    /// The metric selection that was last logged.
    selection: Option<String>,
    pub(super) source_start: Option<Timestamp>,
    last_shed: Option<Timestamp>,
    pub(super) last_exempt_shed: Option<Timestamp>,
    /// Since when a queue has stood on connections that are already established.
    pub(super) established_queue_start: Option<Timestamp>,
}

impl ServiceStatus {
    pub fn reset_grace_period(&mut self) {
        self.source_start = None;
    }

    pub fn record_shedding(&mut self, now: Timestamp, is_any_shed: bool, is_exempt_shed: bool) {
        self.last_shed = is_any_shed.then_some(now).or(self.last_shed);
        self.last_exempt_shed = is_exempt_shed.then_some(now).or(self.last_exempt_shed);
    }
}

impl ProtectedService {
    /// `conditions` holds the faults of the hooks and of the listener.
    pub(super) fn update_status(
        &mut self,
        now: Timestamp,
        mut conditions: Vec<Condition>,
        events: &mut EventLog,
    ) {
        let is_waiting = ConditionKind::NoListener.is_in(&conditions)
            || ConditionKind::NamespaceGone.is_in(&conditions);
        if is_waiting {
            self.status.reset_grace_period();
        } else {
            conditions.extend(self.list_conditions(now));
        }
        let state = match () {
            _ if ConditionKind::NotAttached.is_in(&conditions) => State::Unprotected,
            _ if ConditionKind::PublishedByDnat.is_in(&conditions) => State::Unprotected,
            _ if is_waiting => State::Waiting,
            _ if self.is_shedding(now) => State::Shedding,
            _ if ConditionKind::SignalUnknown.is_in(&conditions) => State::SignalUnavailable,
            _ => State::Open,
        };

        let name = Some(self.assignment.config.name.as_str());
        if let Some(selection) = self.get_poll_state().and_then(|state| state.selection.clone())
            && self.status.selection.as_ref() != Some(&selection)
        {
            events.record_event(PendingEvent::from_info(name, format!("reading {selection}")));
            self.status.selection = Some(selection);
        }
        for new in conditions.iter().filter(|new| !new.kind.is_in(&self.status.conditions)) {
            events.record_event(PendingEvent::from_warning(
                name,
                format!("{}: {}", new.kind, new.message),
            ));
        }
        for old in self.status.conditions.iter().filter(|old| !old.kind.is_in(&conditions)) {
            events.record_event(PendingEvent::from_info(name, format!("{} has cleared", old.kind)));
        }
        if self.status.state != Some(state) {
            events.record_event(self.describe_transition(now, state));
        }
        (self.status.state, self.status.conditions) = (Some(state), conditions);
        self.update_incident(now, events);
    }

    fn is_shedding(&self, now: Timestamp) -> bool {
        match self.control.mode {
            AdmissionMode::Open => false,
            AdmissionMode::Closed | AdmissionMode::Limited(_, Cause::Overload) => true,
            AdmissionMode::Limited(..) => is_recent(self.status.last_shed, now),
        }
    }

    fn describe_transition(&self, now: Timestamp, state: State) -> PendingEvent {
        let name = Some(self.assignment.config.name.as_str());
        let trigger = self.control.decision.overload.filter(|_| self.active_override.is_none());
        let mut pending = match state {
            State::Shedding => {
                let reason = trigger.map(describe_trigger).or_else(|| self.describe_reason(now));
                PendingEvent::from_warning(
                    name,
                    format!("shedding: {}", reason.unwrap_or_default()),
                )
            }
            State::Open if self.status.state == Some(State::Shedding) => {
                PendingEvent::from_info(name, "open: nothing is being shed")
            }
            _ => PendingEvent::from_info(name, state.to_string()),
        };
        pending.event.state = Some(state);
        pending.event.evidence = trigger.filter(|_| state == State::Shedding).map(build_evidence);
        pending
    }

    /// Describes why connections are shed, from the latest measurements.
    pub(super) fn describe_reason(&self, now: Timestamp) -> Option<String> {
        let (settings, control) = (&self.assignment.config.settings, &self.control);
        let (estimate, offered) =
            (control.controller.get_estimate(), control.traffic.offered.get_rate());
        let reason = match (self.active_override, control.decision.overload) {
            _ if control.mode == AdmissionMode::Open => return None,
            (Some((mode, _)), _) => format!("an operator's override: {mode}"),
            (None, None) => format!("{offered} connections are offered, and max-rate is {}", settings.max_rate?),
            (None, Some(_)) if estimate.is_stalled() => format!(
                "nothing has completed for {}, and {} requests are abandoned; waiting for the service to drain its queue",
                format_seconds(estimate.stall),
                control.traffic.abandoned.get_rate()
            ),
            (None, Some(_)) if self.status.last_shed.is_none_or(|time| now > time + Duration::from_secs(1)) => {
                "nothing has been shed for a second; the limit stays until the service has spare capacity".to_owned()
            }
            (None, Some(_)) => format!(
                "{offered} connections are offered, and the service completes {} requests, with a latency of {}",
                Rate(estimate.throughput),
                format_seconds(estimate.latency)
            ),
        };
        Some(if settings.dry_run { format!("{reason} (dry run: nothing is shed)") } else { reason })
    }
}

pub(super) fn is_recent(time: Option<Timestamp>, now: Timestamp) -> bool {
    time.is_some_and(|time| now < time + SHEDDING_STATE_HOLD_TIME)
}

pub fn describe_trigger(trigger: Trigger) -> String {
    match trigger {
        Trigger::Wait { signal, wait, budget } => format!(
            "the queue is growing, and the {signal} signal predicts a wait of {} against a budget of {}",
            format_duration(wait),
            format_duration(budget)
        ),
        Trigger::Depth { signal, depth, max_queue } => {
            format!("the {signal} signal shows a depth of {depth:.0} against max-queue {max_queue}")
        }
        Trigger::Overflow { backlog } => {
            format!("the accept queue keeps overflowing its backlog of {backlog}")
        }
        Trigger::Timeouts { timed_out, completed } => {
            format!("clients time out on {timed_out} requests, while {completed} are completed")
        }
    }
}

fn build_evidence(trigger: Trigger) -> Evidence {
    let (signal, value, threshold, unit) = match trigger {
        Trigger::Wait { signal, wait, budget } => {
            (signal, wait.as_secs_f64(), budget.as_secs_f64(), "seconds")
        }
        Trigger::Depth { signal, depth, max_queue } => {
            (signal, depth, max_queue.into(), "requests")
        }
        Trigger::Overflow { backlog } => {
            (Signal::AcceptQueue, backlog.into(), backlog.into(), "connections")
        }
        Trigger::Timeouts { timed_out, completed } => {
            (Signal::InFlight, timed_out.0, completed.0, "requests per second")
        }
    };
    Evidence { signal, value, threshold, unit: unit.to_owned() }
}

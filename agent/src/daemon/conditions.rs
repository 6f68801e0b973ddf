//! The conditions that follow from a service's signals and traffic.

use std::time::Duration;

use super::{control_loop::HOLD_TIME, service::ProtectedService, status::is_recent};
use crate::{
    api::{Condition, ConditionKind, SignalState},
    signal::poller::MAX_LATENESS,
    units::{Timestamp, format_duration},
};

/// The time in which a source must deliver its first sample.
const GRACE_PERIOD: Duration = Duration::from_secs(3);
/// How long a queue that shedding cannot reach must stand before it is reported.
const MIN_QUEUE_DURATION: Duration = Duration::from_secs(2);

impl ProtectedService {
    pub(super) fn list_conditions(&mut self, now: Timestamp) -> impl Iterator<Item = Condition> {
        [self.check_source(now), self.check_effectiveness(now), self.check_exempt_allowance(now)]
            .into_iter()
            .flatten()
    }

    fn check_source(&mut self, now: Timestamp) -> Option<Condition> {
        let poll_state = self.get_poll_state()?;
        let is_due = now >= *self.status.source_start.get_or_insert(now) + GRACE_PERIOD;
        let stale_for = self.control.list_readings(now).map(|(_, stale_for)| stale_for).min();
        let is_missing = match (stale_for, poll_state.sample) {
            (Some(stale_for), _) => stale_for.is_some(),
            // A response may have no queue to read, as uWSGI's does.
            (None, Some((time, _))) => now > time + poll_state.period + MAX_LATENESS,
            (None, None) => is_due || poll_state.failure.is_some(),
        };
        if !is_missing {
            return None;
        }
        let cause = poll_state
            .failure
            .as_deref()
            .unwrap_or("the service's response is late, or has no value for its queue");
        Some(match self.control.has_accounting() {
            true => ConditionKind::SignalUnknown
                .with_message(format!("{cause}. Request accounting still protects the service")),
            false
                if self.control.decision.overload.is_some()
                    && stale_for.is_some_and(|time| time < Some(HOLD_TIME)) =>
            {
                ConditionKind::SignalHolding.with_message(format!(
                    "{cause}. Shedding continues at the last measured rate for up to {}",
                    format_duration(HOLD_TIME)
                ))
            }
            false => ConditionKind::SignalUnknown
                .with_message(format!("{cause}. Only the accept queue can show overload")),
        })
    }

    fn check_effectiveness(&mut self, now: Timestamp) -> Option<Condition> {
        let (control, settings) = (&self.control, &self.assignment.config.settings);
        let is_multiplexed = control.traffic.is_multiplexed();
        let has_queue = if is_multiplexed {
            self.report_signals(now).iter().any(|signal| signal.state == SignalState::Ineffective)
        } else {
            let concurrency =
                control.decision.admission.and_then(|admission| admission.concurrency);
            control.traffic.is_pooled()
                && concurrency.is_some_and(|bounds| bounds.in_flight > 2.0 * bounds.limit)
        };
        let start = has_queue.then(|| self.status.established_queue_start.unwrap_or(now));
        self.status.established_queue_start = start;
        let is_standing = start.is_some_and(|start| now >= start + MIN_QUEUE_DURATION);
        Some(match () {
            _ if is_standing && is_multiplexed => ConditionKind::Multiplexed.with_message(
                "the service is overloaded through HTTP/2 or WebSocket connections, so its clients wait or time out. Shedding connections cannot limit streams; limit them in the service or its proxy",
            ),
            _ if control.decision.is_ineffective => ConditionKind::SheddingIneffective.with_message(
                "clients time out even when almost nothing is admitted, so the port is open again. The workers have stalled, or a dependency is slower than the clients' timeout",
            ),
            _ if is_standing && !settings.delay_requests => ConditionKind::SheddingIneffective.with_message(
                "connections that are already established keep the queue over its budget, so clients see high latency. Set delay-requests, or reduce the clients' pool size",
            ),
            _ => return None,
        })
    }

    fn check_exempt_allowance(&self, now: Timestamp) -> Option<Condition> {
        let allowance = self.assignment.config.settings.get_exempt_rate()?;
        is_recent(self.status.last_exempt_shed, now).then(|| {
            ConditionKind::ExemptAllowanceExhausted.with_message(format!(
                "exempt sources open more than {allowance} connections, so health checks may be shed. Raise exempt-rate, or send health checks from an address that carries no other traffic"
            ))
        })
    }
}

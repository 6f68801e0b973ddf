//! Each signal's reading, threshold and state, as the snapshot reports them.

use std::time::Duration;

use super::{control_loop::HOLD_TIME, service::ProtectedService};
use crate::{
    api::{Signal, SignalReport, SignalState},
    controller::QueueReading,
    units::{Rate, Timestamp},
};

/// The wait that counts as a queue on multiplexed connections, whose clients' timeout is unknown,
/// and the depth that does where no wait is reported.
const MULTIPLEXED_MAX_WAIT: Duration = Duration::from_millis(250);
const MULTIPLEXED_MAX_DEPTH: f64 = 32.0;

impl ProtectedService {
    /// Each signal's state follows from the values that are reported beside it.
    pub(super) fn report_signals(&self, now: Timestamp) -> Vec<SignalReport> {
        let (settings, control) = (&self.assignment.config.settings, &self.control);
        let (estimate, is_multiplexed) =
            (control.controller.get_estimate(), control.traffic.is_multiplexed());
        let budget = match settings.max_wait.0 {
            None if is_multiplexed => MULTIPLEXED_MAX_WAIT,
            _ => control.decision.budget,
        };
        let max_depth = settings.max_queue.map(f64::from);
        let build_report = |(reading, fixed_state): (QueueReading, Option<SignalState>)| {
            let QueueReading { signal, depth, wait, .. } = reading;
            let drain_time = depth.and_then(|depth| match depth {
                0.0 => Some(Duration::ZERO),
                _ => (!estimate.is_stalled() && estimate.throughput > 0.0)
                    .then(|| Rate(estimate.throughput).compute_duration(depth)),
            });
            let wait = wait.or(drain_time.filter(|_| signal == Signal::AcceptQueue));
            let max_depth =
                max_depth.or((is_multiplexed && wait.is_none()).then_some(MULTIPLEXED_MAX_DEPTH));
            let is_over = wait > Some(budget) || max_depth.is_some_and(|max| depth > Some(max));
            let state = fixed_state.unwrap_or(match () {
                _ if is_over && (control.decision.is_ineffective || is_multiplexed) => {
                    SignalState::Ineffective
                }
                _ if is_over => SignalState::Overloaded,
                // Requests are queued and none is completing, so their wait cannot be measured.
                _ if wait.is_none() && depth > Some(0.0) && estimate.is_stalled() => {
                    SignalState::Unknown
                }
                _ => SignalState::Healthy,
            });
            SignalReport {
                name: signal,
                state,
                depth: depth.filter(|_| fixed_state.is_none()),
                depth_threshold: max_depth,
                wait_seconds: wait.filter(|_| fixed_state.is_none()).map(|wait| wait.as_secs_f64()),
                wait_threshold_seconds: budget.as_secs_f64(),
            }
        };
        let measured =
            control.controller.get_queues().iter().filter_map(|&reading| match reading.signal {
                Signal::AcceptQueue => Some((reading, None)),
                Signal::InFlight if control.has_accounting() => {
                    Some((reading, is_multiplexed.then_some(SignalState::Unknown)))
                }
                _ => None,
            });
        let reported = control.list_readings(now).map(|(reading, stale_for)| {
            let is_held = !control.has_accounting()
                && control.decision.overload.is_some()
                && stale_for < Some(HOLD_TIME);
            (
                reading,
                stale_for
                    .map(|_| if is_held { SignalState::Holding } else { SignalState::Unknown }),
            )
        });
        measured.chain(reported).map(build_report).collect()
    }
}

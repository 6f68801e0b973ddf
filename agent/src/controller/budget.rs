//! The waiting budget: how long a request may queue.
//!
//! With `max-wait = auto` it starts as long as clients are known to wait, so that a burst that they
//! would outlast is not shed. It decays once more work has been shed than they would have waited for.

use super::{estimator::Estimate, input::Thresholds, overload::Overload, parameters::*};

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The budget at the start of an overload, and in a lasting one.
    initial: Seconds,
    sustained: Seconds,
    /// The weight of `initial`: 1 at the start of an overload, decaying to 0.
    pub initial_weight: f64,
    /// Whether a retransmitted SYN is unlikely to be answered in time.
    pub prefers_fast_failure: bool,
}

impl Budget {
    pub fn new(
        thresholds: &Thresholds,
        estimate: &Estimate,
        has_accounting: bool,
        overload: Option<&Overload>,
    ) -> Self {
        let (shed_work, excess_for) =
            overload.map_or((0.0, 0.0), |overload| (overload.shed_work, overload.excess_for));
        let sustained = estimate.sustained_budget;
        let (initial, max_shed_work) = match estimate.client_timeout {
            Some(timeout) => {
                ((TIMEOUT_FRACTION * timeout - estimate.baseline).max(sustained), timeout)
            }
            // Beyond the first second, it is proportional to the latency that clients have accepted.
            None if has_accounting => {
                ((INITIAL_BUDGET * estimate.latency.max(1.0)).min(MAX_BUDGET), MAX_BUDGET)
            }
            None => (INITIAL_BUDGET, INITIAL_BUDGET),
        };
        let initial_weight = if thresholds.max_wait.is_some() {
            0.0
        } else {
            (1.0 - shed_work / max_shed_work).exp().powi(2).min(1.0)
        };
        let prefers_fast_failure = excess_for > MAX_BUDGET
            || estimate.client_timeout.is_some_and(|timeout| timeout < MIN_RETRANSMISSION_TIMEOUT);
        Self { initial, sustained, initial_weight, prefers_fast_failure }
    }

    /// Returns a wait that decays from the initial budget to `fraction` of the sustained one.
    pub fn compute_wait(&self, fraction: f64) -> Seconds {
        let sustained = fraction * self.sustained;
        sustained + self.initial_weight * (self.initial - sustained)
    }
}

/// Returns the automatic budget in a lasting overload. A service with a low capacity gets a longer
/// one, so that its queue holds enough requests to keep it busy.
pub fn compute_sustained_budget(estimate: &Estimate) -> Seconds {
    let timeout = estimate.client_timeout.unwrap_or(INITIAL_BUDGET / TIMEOUT_FRACTION);
    let min_budget = MIN_SAMPLES / 2.0 / estimate.capacity.max(1.0) / TARGET_FRACTION;
    let max_budget = TIMEOUT_FRACTION * (timeout - estimate.service_time);
    SUSTAINED_BUDGET.min(timeout / 4.0).max(min_budget.min(max_budget))
}

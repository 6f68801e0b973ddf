//! Limits one kind of work to a fraction of a core, with a token bucket of time.

use std::time::Duration;

use crate::units::Timestamp;

#[derive(Clone, Copy, Debug)]
pub struct CpuBudget {
    /// The maximum idle time that accumulates for a burst of work.
    max_credit: Duration,
    consumed_until: Timestamp,
}

impl CpuBudget {
    pub const fn new(max_credit: Duration) -> Self {
        Self { max_credit, consumed_until: Timestamp::ZERO }
    }

    /// Charges `interval`, which is the work's cost divided by its fraction of a core, and returns
    /// the time at which more work may be done.
    pub fn charge_work(&mut self, now: Timestamp, interval: Duration) -> Timestamp {
        self.consumed_until =
            self.consumed_until.max(now.saturating_sub(self.max_credit)) + interval;
        self.consumed_until
    }
}

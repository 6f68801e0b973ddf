//! The controller's outputs.

use std::time::Duration;

use crate::{api::Signal, units::Rate};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Decision {
    /// `None` admits every connection.
    pub admission: Option<Admission>,
    /// What started the overload that sets the admit rate. Without one, the rate is `max-rate`.
    pub overload: Option<Trigger>,
    /// Whether a shed client gains more from an immediate error than from a SYN retransmission.
    pub prefers_fast_failure: bool,
    /// Clients time out, and limiting admissions has been shown not to prevent that.
    pub is_ineffective: bool,
    /// The waiting budget in force.
    pub budget: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Admission {
    /// New connections a second.
    pub rate: Rate,
    /// The number of connections that may arrive at once after an idle period.
    pub burst: f64,
    /// The rate that is admitted regardless of the concurrency limit.
    pub floor: Rate,
    /// The rate of admissions against which a source's share is measured.
    pub nominal_rate: Rate,
    /// The rate that light sources keep while `rate` is lowered to drain a backlog.
    pub light_rate: Option<Rate>,
    /// The span of admissions that the queue can absorb in one batch, if it is within its budget.
    pub max_batch: Option<Duration>,
    pub concurrency: Option<Concurrency>,
}

/// Bounds on the requests in flight.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Concurrency {
    /// The present number, without long polls and other requests that are not queued.
    pub in_flight: f64,
    pub target: f64,
    pub limit: f64,
    /// A request that is delayed for longer would complete after its client's timeout.
    pub max_useful_delay: Option<Duration>,
}

impl Admission {
    /// A fixed rate, with a burst size of 100 ms for the variance of random arrivals.
    pub fn from_rate(rate: Rate) -> Self {
        Self {
            rate,
            burst: rate * Duration::from_millis(100),
            floor: rate,
            nominal_rate: rate,
            light_rate: None,
            max_batch: None,
            concurrency: None,
        }
    }
}

/// The measurement that started an overload.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trigger {
    /// The predicted wait of a new request exceeded the budget.
    Wait { signal: Signal, wait: Duration, budget: Duration },
    /// A queue's depth exceeded `max-queue`.
    Depth { signal: Signal, depth: f64, max_queue: u32 },
    /// The accept queue kept overflowing its listen backlog.
    Overflow { backlog: u32 },
    /// More clients timed out than were answered.
    Timeouts { timed_out: Rate, completed: Rate },
}

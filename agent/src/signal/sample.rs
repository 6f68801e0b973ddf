//! The queue metrics that a service reports, independent of their format.

use std::time::Duration;

/// One response of a service, in base units. A value that is missing, negative or NaN is `None`.
///
/// Totals are monotonic: a source compensates for counter resets, and for series that appear or
/// disappear.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sample {
    /// Requests waiting now.
    pub depth: Option<f64>,
    /// A gauge of the present wait, such as the age of the oldest waiter.
    pub wait: Option<Duration>,
    /// The total length of all waits that have ended.
    pub waited: Option<Duration>,
    /// How many waits have ended: the `_count` beside a `_sum`.
    pub waits_ended: Option<f64>,
    /// How many waits have begun, as Go's `database/sql` counts them.
    pub waits_begun: Option<f64>,
    pub pool: Option<Pool>,
    /// The service's own count of useful work.
    pub completed: Option<f64>,
}

/// The utilisation of a connection pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pool {
    pub in_use: f64,
    pub size: f64,
}

//! The controller's inputs.

use std::{ops::Range, time::Duration};

use connshed_common::requests::AGE_TICK;

use crate::{
    api::Signal,
    units::{DurationHistogram, Rate, Timestamp},
};

/// The operator's settings. `None` selects the automatic value.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Thresholds {
    pub max_wait: Option<Duration>,
    pub resume_wait: Option<Duration>,
    pub max_queue: Option<u32>,
    pub max_in_flight: Option<u32>,
    pub min_rate: Option<Rate>,
    pub max_rate: Option<Rate>,
    /// False in a dry run and under an override, when decisions have no effect.
    pub is_enforced: bool,
}

/// What has happened since the previous step, and the present state of the queues.
#[derive(Clone, Debug, Default)]
pub struct Observation {
    pub time: Timestamp,
    /// Connection attempts that the hook passed, and those that it shed.
    pub admitted: u64,
    pub shed: u64,
    pub accept_queue: AcceptQueue,
    pub requests: RequestSample,
    /// The queues that the service reports, if their readings are current.
    pub reported_queues: Vec<QueueReading>,
}

/// The kernel's queue of connections that the service has not accepted yet.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AcceptQueue {
    pub depth: u32,
    /// The listen backlog.
    pub limit: u32,
    /// Connections discarded since the previous step because the queue was full.
    pub overflowed: u64,
}

/// Requests since the previous step.
#[derive(Clone, Debug, Default)]
pub struct RequestSample {
    pub arrived: f64,
    pub completed: f64,
    pub abandoned: f64,
    /// The median latency of the completed requests.
    pub latency: Option<Duration>,
    /// Requests in flight now, for each `AGE_TICK` of age, youngest first.
    pub in_flight_by_age: Vec<f64>,
    /// `None` without request accounting, when the other fields are inferred from queue depths.
    pub distributions: Option<Distributions>,
}

impl RequestSample {
    /// Counts the requests in flight whose age may be in `ages`, in seconds.
    pub fn count_in_flight(&self, ages: Range<f64>) -> f64 {
        let to_index = |age: f64| (age * 1e9 / AGE_TICK as f64).ceil() as usize;
        let (first, last) = (to_index(ages.start), to_index(ages.end));
        self.in_flight_by_age.iter().take(last.saturating_add(1)).skip(first).sum()
    }
}

#[derive(Clone, Debug, Default)]
pub struct Distributions {
    pub latencies: DurationHistogram,
    pub abandonment_ages: DurationHistogram,
}

/// One measurement of a queue.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueueReading {
    pub signal: Signal,
    pub time: Timestamp,
    /// The number of requests that are waiting.
    pub depth: Option<f64>,
    /// How long the request at the head had waited.
    pub wait: Option<Duration>,
}

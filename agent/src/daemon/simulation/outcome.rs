//! What the simulated clients saw, and what the agent decided.

use std::ops::Range;

use crate::controller::{Decision, Estimate};

#[derive(Clone, Copy, Debug)]
pub struct RequestRecord {
    pub due: f64,
    /// When the service received it, and when its client had the reply.
    pub received: Option<f64>,
    pub answered: Option<f64>,
    pub is_shed: bool,
    pub is_delayed: bool,
    /// The worker time of its answered attempt.
    pub work: (f64, f64),
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub workers: usize,
    pub requests: Vec<RequestRecord>,
    pub steps: Vec<(f64, Decision, Estimate)>,
    pub would_shed: u64,
}

impl Outcome {
    fn select_requests(&self, window: Range<f64>) -> impl Iterator<Item = &RequestRecord> {
        self.requests.iter().filter(move |request| window.contains(&request.due))
    }

    /// Returns the fraction of the workers' time that went to requests that were answered in time.
    pub fn compute_useful_work(&self, window: Range<f64>) -> f64 {
        let answered = self.requests.iter().filter(|request| request.answered.is_some());
        let overlap = |request: &RequestRecord| {
            (request.work.1.min(window.end) - request.work.0.max(window.start)).max(0.0)
        };
        answered.map(overlap).sum::<f64>() / self.workers as f64 / (window.end - window.start)
    }

    pub fn count_answered(&self) -> f64 {
        self.requests.iter().filter(|request| request.answered.is_some()).count() as f64
    }

    /// Returns the fraction of the requests due in `window` that satisfy `predicate`.
    pub fn compute_share(
        &self,
        window: Range<f64>,
        predicate: impl Fn(&RequestRecord) -> bool,
    ) -> f64 {
        let count =
            self.select_requests(window.clone()).filter(|request| predicate(request)).count();
        count as f64 / self.select_requests(window).count() as f64
    }

    pub fn compute_shed_share(&self, window: Range<f64>) -> f64 {
        self.compute_share(window, |request| request.is_shed)
    }

    pub fn compute_answered_share(&self, window: Range<f64>) -> f64 {
        self.compute_share(window, |request| request.answered.is_some())
    }

    /// Returns a quantile of the latency of the requests that were never shed and reached the service.
    pub fn compute_latency(&self, window: Range<f64>, quantile: f64) -> f64 {
        let admitted = self
            .select_requests(window)
            .filter(|request| !request.is_shed && request.received.is_some());
        let mut latencies: Vec<_> = admitted
            .map(|request| request.answered.unwrap_or(f64::INFINITY) - request.due)
            .collect();
        latencies.sort_by(f64::total_cmp);
        latencies.get((quantile * latencies.len() as f64) as usize).copied().unwrap_or(f64::NAN)
    }

    pub fn find_onset(&self) -> Option<f64> {
        self.steps
            .iter()
            .find(|(_, decision, _)| decision.overload.is_some())
            .map(|(time, ..)| *time)
    }

    pub fn count_state_changes(&self) -> f64 {
        self.steps
            .array_windows()
            .filter(|[a, b]| a.1.overload.is_some() != b.1.overload.is_some())
            .count() as f64
    }

    pub fn find_step(&self, time: f64) -> (Decision, Estimate) {
        let (_, decision, estimate) =
            self.steps[self.steps.partition_point(|(step_time, ..)| *step_time < time) - 1];
        (decision, estimate)
    }
}

//! The state of an overload in progress, and the conditions that end it.

use super::{
    estimator::Estimate,
    history::History,
    input::{Observation, QueueReading, Thresholds},
    output::Trigger,
    parameters::*,
};

/// The span over which outcomes are compared, in client timeouts. Timeouts must outlast it to be new.
pub const FAILURE_WINDOW: f64 = 2.0;

#[derive(Clone, Copy, Debug)]
pub struct Overload {
    pub trigger: Trigger,
    /// How long demand has been at or above capacity.
    pub excess_for: Seconds,
    /// The time that the service would need for the shed connections, less the spare time since.
    pub shed_work: Seconds,
    /// The backlog at the onset, less the time since.
    pub initial_backlog: Seconds,
    /// Many requests arrive just before their deadline: dropped SYNs have moved the queue into a
    /// client's pool.
    pub has_stale_requests: bool,
    /// How long nothing has been shed, and how long the service has also had spare capacity.
    calm_for: Seconds,
    underloaded_for: Seconds,
    /// How long clients have kept timing out although no orphans remain.
    failing_for: Seconds,
}

impl Overload {
    pub fn new(trigger: Trigger, estimate: &Estimate) -> Self {
        let initial_backlog = (estimate.in_flight + estimate.orphans) / estimate.capacity.max(1.0);
        Self {
            trigger,
            excess_for: 0.0,
            shed_work: 0.0,
            initial_backlog,
            has_stale_requests: false,
            calm_for: 0.0,
            underloaded_for: 0.0,
            failing_for: 0.0,
        }
    }

    pub fn record_step(&mut self, step: &OverloadStep) {
        let OverloadStep { estimate, observation, thresholds, elapsed, .. } = *step;
        let is_underloaded = estimate.demand < SATURATION * estimate.capacity;
        let shed = match thresholds.is_enforced {
            true => observation.shed as f64,
            false => (estimate.demand - estimate.capacity).max(0.0) * elapsed,
        };
        let shed_work = (shed / estimate.capacity.max(1.0)).min(MAX_SHED_LOAD * elapsed);
        // Demand also dips by chance, so a dip forgets the shed work gradually.
        let max_shed_work = SIGNIFICANCE * estimate.client_timeout.unwrap_or(MAX_BUDGET);
        let change = if is_underloaded { -MAX_SHED_LOAD * elapsed } else { shed_work };
        self.shed_work = (self.shed_work + change).clamp(0.0, max_shed_work);
        self.initial_backlog -= elapsed;
        let recent = step.history.count_recent(RESUME_TIME / 2.0);
        self.has_stale_requests |= recent.stale > (recent.completed / 2.0).max(MIN_SAMPLES);
        let has_spare_capacity =
            recent.arrived < SATURATION * estimate.capacity * RESUME_TIME / 2.0;

        let resume_wait =
            thresholds.resume_wait.map_or(step.budget / 2.0, |wait| wait.as_secs_f64());
        let max_depth = Some(thresholds.max_queue.map_or(f64::MAX, f64::from));
        let is_calm = observation.shed == 0
            && estimate.compute_wait() < resume_wait
            && step.queues.iter().all(|queue| queue.depth <= max_depth);
        let extend_if = |time: &mut Seconds, condition: bool| {
            *time = if condition { *time + elapsed } else { 0.0 }
        };
        extend_if(&mut self.excess_for, !is_underloaded);
        extend_if(&mut self.calm_for, is_calm);
        extend_if(&mut self.underloaded_for, is_calm && has_spare_capacity);
        // The orphans that a stopped service gets after the backlog has drained are only probes.
        let has_drained = estimate.orphans <= MIN_CONCURRENCY + FLOOR_FRACTION * estimate.capacity
            || self.failing_for > 0.0 && estimate.has_stopped();
        extend_if(&mut self.failing_for, step.is_failing && has_drained && thresholds.is_enforced);
    }

    /// At a low capacity, a gap of `RESUME_TIME` between arrivals occurs by chance.
    pub fn has_ended(&self, estimate: &Estimate) -> bool {
        self.underloaded_for >= RESUME_TIME.max(MIN_SAMPLES / estimate.capacity)
            || self.calm_for >= SATURATED_RESUME_TIME
    }

    /// Whether clients time out regardless of the limit. While nothing at all completes, limiting
    /// costs nothing, so it lasts longer. An explicit `max-queue` is always obeyed.
    pub fn is_ineffective(&self, estimate: &Estimate) -> bool {
        let timeout = estimate.client_timeout.unwrap_or(0.0);
        !matches!(self.trigger, Trigger::Depth { .. })
            && self.failing_for > (FAILURE_WINDOW + 1.0) * timeout
            && !(timeout..STALL_TIMEOUT).contains(&estimate.stall)
    }
}

#[derive(Clone, Copy)]
pub struct OverloadStep<'a> {
    pub estimate: &'a Estimate,
    pub history: &'a History,
    pub observation: &'a Observation,
    pub thresholds: &'a Thresholds,
    pub queues: &'a [QueueReading],
    pub elapsed: Seconds,
    pub budget: Seconds,
    /// A third or more of the clients time out.
    pub is_failing: bool,
}

//! The controller's parameters. `docs/architecture.md` gives the formulas that use them.

/// Durations are plain seconds inside the controller, which keeps the formulas readable.
pub type Seconds = f64;

/// The length of the measurement history.
pub const HISTORY: Seconds = 16.0;
/// The minimum number of events in a rate or a median, where the traffic allows.
pub const MIN_SAMPLES: f64 = 16.0;
/// The number of standard deviations at which a difference is not attributed to chance.
pub const SIGNIFICANCE: f64 = 4.0;

/// The time constant of the baseline latency while latency is above it.
pub const BASELINE_TIME_CONSTANT: Seconds = 20.0;
/// A latency above `SLOW_FACTOR × reference + SLOW_MARGIN` includes queueing.
pub const SLOW_FACTOR: f64 = 1.5;
pub const SLOW_MARGIN: Seconds = 0.015;

/// The bounds of the automatic budget while the client timeout is unknown.
pub const INITIAL_BUDGET: Seconds = 3.3;
pub const MAX_BUDGET: Seconds = 30.0;
/// A request that is abandoned sooner was sent just before its deadline.
pub const MIN_TIMEOUT: Seconds = 0.05;
/// The fraction of the client timeout that a request may take before shedding starts.
pub const TIMEOUT_FRACTION: f64 = 0.75;
/// The shortest client timeout that leaves a retransmitted SYN enough time to be answered.
pub const MIN_RETRANSMISSION_TIMEOUT: Seconds = 2.5;
/// The automatic budget in a lasting overload, unless a quarter of the client timeout is shorter.
pub const SUSTAINED_BUDGET: Seconds = 0.25;
/// The most shed load that counts towards a lasting overload, as a multiple of capacity. Beyond it,
/// the retransmitted SYNs of a short burst would look like one.
pub const MAX_SHED_LOAD: f64 = 4.0;
/// The fraction of the budget at which the queue is held. The concurrency limit is at twice that.
pub const TARGET_FRACTION: f64 = 0.4;

/// The time in which the admit rate would bring the requests in flight to their target.
pub const CORRECTION_TIME: Seconds = 0.2;
/// The lowest concurrency limit: one request in service and one waiting.
pub const MIN_CONCURRENCY: f64 = 2.0;
/// The fraction of throughput that light sources keep while a backlog drains.
pub const LIGHT_FRACTION: f64 = 0.7;
/// The default `min-rate`, as a fraction of capacity.
pub const FLOOR_FRACTION: f64 = 0.03;

/// The fraction of capacity below which demand leaves capacity to spare.
pub const SATURATION: f64 = 0.9;
/// How long nothing must be shed before an overload ends: with spare capacity, and without.
pub const RESUME_TIME: Seconds = 2.0;
pub const SATURATED_RESUME_TIME: Seconds = 30.0;
/// How long a service may complete nothing, with no known work left, before the limit is lifted.
pub const STALL_TIMEOUT: Seconds = 10.0;

//! Measures how far the mean latency is above the median.
//!
//! The controller measures medians, which slow requests do not disturb. But by Little's law it is
//! the mean that determines the concurrency at which the workers are busy.

use super::{history::Counts, parameters::*, to_duration};
use crate::units::Ewma;

#[derive(Debug)]
pub struct SkewEstimator {
    /// The time that requests spend in flight, in units of the median latency.
    occupancy: Ewma,
    completed: Ewma,
}

impl Default for SkewEstimator {
    fn default() -> Self {
        let average = Ewma::new(to_duration(BASELINE_TIME_CONSTANT));
        Self { occupancy: average, completed: average }
    }
}

impl SkewEstimator {
    /// Returns `mean / median − 1`.
    pub fn update_skew(&mut self, step: &Counts, median_latency: Seconds, elapsed: Seconds) -> f64 {
        // The median lags a slowdown, which must not pass for skew.
        let occupancy =
            (step.occupancy / median_latency).min(SIGNIFICANCE * (step.completed + 1.0));
        self.occupancy.add_events(occupancy, to_duration(elapsed));
        self.completed.add_events(step.completed, to_duration(elapsed));
        let throughput = self.completed.get_rate().0.max(MIN_SAMPLES / BASELINE_TIME_CONSTANT);
        (self.occupancy.get_rate().0 / throughput).clamp(1.0, SIGNIFICANCE) - 1.0
    }
}

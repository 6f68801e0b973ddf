//! Estimates the clients' timeout: the median of the Kaplan-Meier survival curve of their wait, in
//! which abandonment is the event, and completed and unfinished requests are censored.
//!
//! Users who leave at random times lower the curve a little. Only a timeout takes it below half.

use connshed_common::requests::histogram::BUCKET_COUNT;

use super::{
    input::{Distributions, RequestSample},
    parameters::{MIN_SAMPLES, MIN_TIMEOUT, SLOW_FACTOR, Seconds},
};
use crate::units::DurationHistogram;

#[derive(Debug, Default)]
pub struct TimeoutEstimator {
    /// The outcomes since the service became slow. A service that answers promptly makes no client
    /// time out, so what its clients close are long polls and idle connections.
    outcomes: Option<Box<Distributions>>,
    pub timeout: Option<Seconds>,
}

impl TimeoutEstimator {
    pub fn observe_requests(&mut self, sample: &RequestSample, is_slow: bool) {
        let Some(step) = sample.distributions.as_ref().filter(|_| is_slow) else {
            self.outcomes = None;
            return;
        };
        let outcomes = self.outcomes.get_or_insert_default();
        outcomes.latencies.add_counts(&step.latencies);
        outcomes.abandonment_ages.add_counts(&step.abandonment_ages);
        if sample.abandoned > 0.0 || self.timeout.is_some() {
            let (median, max_survived_age) = compute_survival(outcomes, sample);
            let is_refuted = |timeout: &Seconds| max_survived_age > SLOW_FACTOR * timeout;
            self.timeout = median.or(self.timeout.filter(|timeout| !is_refuted(timeout)));
        }
    }
}

/// Returns the age by which half of the clients leave, and the highest age that enough have reached.
fn compute_survival(
    outcomes: &Distributions,
    sample: &RequestSample,
) -> (Option<Seconds>, Seconds) {
    let Distributions { latencies, abandonment_ages } = outcomes;
    let mut finished = (latencies.sum_counts() + abandonment_ages.sum_counts()) as f64;
    let (mut survival, mut age) = (1.0, 0.0);
    for index in 0..BUCKET_COUNT {
        let [lower, upper] =
            [index, index + 1].map(|i| DurationHistogram::get_bound(i).as_secs_f64());
        let abandoned = abandonment_ages.0[index] as f64;
        if abandoned > 0.0 && lower >= MIN_TIMEOUT {
            let at_risk = finished + sample.count_in_flight(upper..f64::INFINITY);
            survival *= 1.0 - abandoned / at_risk;
            if at_risk < MIN_SAMPLES / 2.0 {
                break;
            }
        }
        if survival < 0.5 {
            return (Some(lower.midpoint(upper)), age);
        }
        finished -= abandoned + latencies.0[index] as f64;
        if finished >= MIN_SAMPLES {
            age = upper;
        }
    }
    (None, age)
}

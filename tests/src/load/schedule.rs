//! Computes the due time of each request.

use std::iter;
use std::time::Duration;

use crate::secs;

#[derive(Clone, Copy, Debug, Default)]
pub enum Arrivals {
    /// Exponentially distributed intervals, as from independent clients.
    #[default]
    Poisson,
    /// Constant intervals.
    Even,
    /// All requests of each period are due at its start.
    Synchronized(Duration),
}

#[derive(Clone, Copy, Debug)]
pub enum Phase {
    Ramp { from: f64, to: f64, duration: Duration },
    Burst(usize),
}

#[derive(Clone, Debug, Default)]
pub struct Schedule {
    pub phases: Vec<Phase>,
    pub arrivals: Arrivals,
    pub seed: u64,
}

impl Schedule {
    pub fn get_duration(&self) -> Duration {
        self.phases.iter().map(Phase::get_duration).sum()
    }

    /// Returns every request's due time, in ascending order.
    pub fn compute_due_times(&self) -> Vec<Duration> {
        let mut random = fastrand::Rng::with_seed(self.seed);
        let (mut times, mut start) = (Vec::new(), Duration::ZERO);
        for phase in &self.phases {
            match *phase {
                Phase::Burst(count) => times.extend(iter::repeat_n(start, count)),
                Phase::Ramp { from, to, duration } => {
                    // Samples arrivals on the cumulative expected count, and inverts that to get
                    // times.
                    let total = (from + to) / 2.0 * duration.as_secs_f64();
                    let slope = (to - from) / duration.as_secs_f64();
                    let mut count = self.arrivals.sample_interval(&mut random) / 2.0;
                    while count < total {
                        let rate = (from * from + 2.0 * slope * count).sqrt();
                        times.push(start + self.arrivals.align_time(2.0 * count / (from + rate)));
                        count += self.arrivals.sample_interval(&mut random);
                    }
                }
            }
            start += phase.get_duration();
        }
        times
    }
}

impl Phase {
    fn get_duration(&self) -> Duration {
        match *self {
            Self::Ramp { duration, .. } => duration,
            Self::Burst(_) => Duration::ZERO,
        }
    }
}

impl Arrivals {
    /// Samples the interval to the next arrival, normalized to a mean of 1.
    fn sample_interval(self, random: &mut fastrand::Rng) -> f64 {
        match self {
            Self::Poisson => -(1.0 - random.f64()).ln(),
            Self::Even | Self::Synchronized(_) => 1.0,
        }
    }

    fn align_time(self, seconds: f64) -> Duration {
        match self {
            Self::Synchronized(period) => period.mul_f64((seconds / period.as_secs_f64()).floor()),
            Self::Poisson | Self::Even => secs(seconds),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn compute_due_times(from: f64, to: f64, arrivals: Arrivals) -> Vec<Duration> {
        let duration = secs(10);
        let schedule =
            Schedule { phases: vec![Phase::Ramp { from, to, duration }], arrivals, seed: 1 };
        schedule.compute_due_times()
    }

    #[test]
    fn a_ramp_from_zero_has_a_quarter_of_its_requests_in_its_first_half() {
        let times = compute_due_times(0.0, 200.0, Arrivals::Even);
        assert_eq!(times.len(), 1000);
        assert_eq!(times.partition_point(|&due| due < secs(5)), 250);
    }

    #[test]
    fn poisson_arrivals_keep_the_rate_and_repeat_with_the_seed() {
        let times = compute_due_times(1000.0, 1000.0, Arrivals::Poisson);
        assert!((9700..10300).contains(&times.len()), "{}", times.len());
        assert!(times.is_sorted());
        assert_eq!(times, compute_due_times(1000.0, 1000.0, Arrivals::Poisson));
    }

    #[test]
    fn synchronized_arrivals_share_a_due_time() {
        let mut times = compute_due_times(50.0, 50.0, Arrivals::Synchronized(secs(2)));
        assert_eq!(times.len(), 500);
        times.dedup();
        assert_eq!(times, [0, 2, 4, 6, 8].map(secs));
    }
}

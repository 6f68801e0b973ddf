//! The weight and readiness that are reported to load balancers. Pure.
//!
//! An agent cannot see whether other hosts have spare capacity, so it never removes its host for
//! long: in a fleet that is evenly overloaded, that would only lose capacity.

use std::{ops::Range, time::Duration};

use crate::units::{Ewma, Timestamp};

/// Equal weights balance alike however low they are, as long as none is zero.
const MIN_WEIGHT: f64 = 10.0;
const TIME_CONSTANT: Duration = Duration::from_secs(1);

/// Shedding counts as sustained while the weight is below this.
const SUSTAINED_WEIGHT: u8 = 90;
/// `/ready` then returns 503 for this long, so that the load balancer pauses traffic. The delays
/// before that, in seconds, are random so that hosts are not unready together.
const UNREADY_DURATION: Duration = Duration::from_secs(3);
const FIRST_UNREADY_DELAY: Range<f64> = 5.0..15.0;
const NEXT_UNREADY_DELAY: Range<f64> = 12.0..30.0;

#[derive(Debug)]
pub struct LoadBalancerFeedback {
    offered: Ewma,
    shed: Ewma,
    previous_step: Option<Timestamp>,
    next_unready: Option<Timestamp>,
    random: fastrand::Rng,
}

impl LoadBalancerFeedback {
    pub fn new(random: fastrand::Rng) -> Self {
        Self {
            offered: Ewma::new(TIME_CONSTANT),
            shed: Ewma::new(TIME_CONSTANT),
            previous_step: None,
            next_unready: None,
            random,
        }
    }

    pub fn record_step(&mut self, now: Timestamp, offered: u64, shed: u64) {
        let elapsed = now.saturating_sub(self.previous_step.replace(now).unwrap_or(now));
        self.offered.add_events(offered as f64, elapsed);
        self.shed.add_events(shed as f64, elapsed);
        self.next_unready = match self.next_unready {
            _ if self.compute_weight() >= SUSTAINED_WEIGHT => None,
            None => Some(now + self.draw_delay(FIRST_UNREADY_DELAY)),
            Some(start) if now >= start + UNREADY_DURATION => {
                Some(now + self.draw_delay(NEXT_UNREADY_DELAY))
            }
            planned => planned,
        };
    }

    fn draw_delay(&mut self, seconds: Range<f64>) -> Duration {
        Duration::from_secs_f64(seconds.start + self.random.f64() * (seconds.end - seconds.start))
    }

    /// The percentage of recent connections that were admitted. With no traffic it returns to 100.
    pub fn compute_weight(&self) -> u8 {
        let shed_share = self.shed.get_rate().0 / self.offered.get_rate().0.max(1.0);
        (100.0 * (1.0 - shed_share)).round().clamp(MIN_WEIGHT, 100.0) as u8
    }

    pub fn is_ready(&self, now: Timestamp) -> bool {
        self.next_unready.is_none_or(|start| now < start)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STEP: Duration = Duration::from_millis(100);

    /// Weight and readiness at each step, while `shed(step)` of every 100 connections are shed.
    fn simulate_feedback(seed: u64, steps: u32, shed: impl Fn(u32) -> u64) -> Vec<(u8, bool)> {
        let mut feedback = LoadBalancerFeedback::new(fastrand::Rng::with_seed(seed));
        let step = |n| {
            feedback.record_step(STEP * n, 100, shed(n));
            (feedback.compute_weight(), feedback.is_ready(STEP * n))
        };
        (0..steps).map(step).collect()
    }

    #[test]
    fn a_short_spike_never_makes_a_host_unready() {
        for seed in 0..100 {
            let history = simulate_feedback(seed, 300, |n| if n < 25 { 90 } else { 0 });
            assert!(history.iter().all(|&(_, is_ready)| is_ready));
            assert_eq!(history.last(), Some(&(100, true)));
        }
    }

    #[test]
    fn an_evenly_overloaded_fleet_keeps_its_weight_and_most_of_its_hosts() {
        const STEPS: u32 = 36_000;
        let hosts: Vec<_> = (0..5).map(|seed| simulate_feedback(seed, STEPS, |_| 99)).collect();
        assert!(hosts.iter().flatten().all(|&(weight, _)| weight >= 10));
        let ready = |step: usize| hosts.iter().filter(|host| host[step].1).count();
        let share = (0..STEPS as usize).map(ready).sum::<usize>() as f64 / f64::from(5 * STEPS);
        assert!((0.8..0.95).contains(&share), "{share}");
        assert!((0..STEPS as usize).all(|step| ready(step) > 0));
    }
}

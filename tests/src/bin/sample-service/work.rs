//! Simulates the service time of a request, by sleeping or by computing.

use std::f64::consts::TAU;
use std::hint::black_box;
use std::sync::{Condvar, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use connshed_lab::{Cost, ms};

use crate::App;

/// The log-normal distribution's sigma, which puts its 99th percentile at about 10 times its mean.
const TAIL_SIGMA: f64 = 1.5;

pub struct Work {
    cost: Cost,
    iterations_per_second: f64,
    /// The factor on costs, or `None` while the service hangs.
    slowdown: Mutex<Option<f64>>,
    changed: Condvar,
}

impl Work {
    pub fn new(cost: Cost) -> Self {
        Self {
            cost,
            iterations_per_second: match cost {
                Cost::Cpu(_) => measure_loop_rate(),
                _ => 0.0,
            },
            slowdown: Mutex::new(Some(1.0)),
            changed: Condvar::new(),
        }
    }

    pub fn set_slowdown(&self, slowdown: Option<f64>) {
        *self.slowdown.lock().unwrap() = slowdown;
        self.changed.notify_all();
    }

    /// Returns the cost of one request. Blocks while the service hangs.
    pub fn sample_cost(&self, random: &mut fastrand::Rng) -> Duration {
        let slowdown = self.slowdown.lock().unwrap();
        let slowdown = self.changed.wait_while(slowdown, |factor| factor.is_none()).unwrap();
        sample_distribution(self.cost, random).mul_f64(slowdown.unwrap_or(1.0))
    }
}

pub struct Worker<'a> {
    app: &'a App,
    random: fastrand::Rng,
    /// The scheduled end time of the previous request, excluding wake-up latency.
    scheduled_end: Instant,
}

impl<'a> Worker<'a> {
    pub fn new(app: &'a App, index: usize) -> Self {
        Self { app, random: fastrand::Rng::with_seed(index as u64), scheduled_end: Instant::now() }
    }

    pub fn process_request(&mut self, arrival_time: Instant) {
        let work = &self.app.work;
        let cost = work.sample_cost(&mut self.random);
        if let Cost::Cpu(_) = work.cost {
            run_cpu_loop((cost.as_secs_f64() * work.iterations_per_second) as u64);
        } else {
            // Wake-up latency of up to 5 ms is subtracted from the next request, which keeps the
            // capacity exact. A longer pause is not compensated.
            let now = Instant::now();
            self.scheduled_end = self.scheduled_end.max(arrival_time).max(now - ms(5)) + cost;
            thread::sleep(self.scheduled_end.saturating_duration_since(now));
        }
        self.app.metrics.record_completion();
    }
}

fn sample_distribution(cost: Cost, random: &mut fastrand::Rng) -> Duration {
    let exponential = -(1.0 - random.f64()).ln();
    let uniform = random.f64();
    match cost {
        Cost::Fixed(time) | Cost::Cpu(time) => time,
        Cost::Exponential(mean) => mean.mul_f64(exponential),
        Cost::HeavyTailed(mean) => {
            // The Box-Muller transform.
            let normal = (2.0 * exponential).sqrt() * (TAU * uniform).cos();
            mean.mul_f64((TAIL_SIGMA * (normal - TAIL_SIGMA / 2.0)).exp())
        }
        Cost::Mixed { slow, slow_probability, .. } if uniform < slow_probability => slow,
        Cost::Mixed { normal, .. } => normal,
    }
}

/// Runs `iteration_count` iterations. A loop that polled the clock would count interrupt time as
/// work, and so hide the CPU cost of shedding.
#[inline(never)]
fn run_cpu_loop(iteration_count: u64) {
    let mut state = black_box(1u64);
    for _ in 0..iteration_count {
        state = (state ^ (state >> 7)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    }
    black_box(state);
}

/// Returns the iterations a second of [`run_cpu_loop`], as the maximum of 200 short trials.
fn measure_loop_rate() -> f64 {
    const ITERATION_COUNT: u64 = 200_000;
    let run_trial = |_| {
        let start = Instant::now();
        run_cpu_loop(black_box(ITERATION_COUNT));
        ITERATION_COUNT as f64 / start.elapsed().as_secs_f64()
    };
    (0..200).map(run_trial).fold(0.0, f64::max)
}

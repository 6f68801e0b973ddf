//! Schedules scrapes, which cost the service CPU time, within a budget.

use std::time::Duration;

use tokio::{sync::watch, time::timeout};

use crate::sys::{self, cpu_budget::CpuBudget};

/// The interval between readings is at least this multiple of their cost.
const NORMAL_INTERVAL_FACTOR: u32 = 32;
/// The multiple for a reading that would otherwise be older than `MAX_INTERVAL`.
const MIN_INTERVAL_FACTOR: u32 = 4;
const MAX_INTERVAL: Duration = Duration::from_secs(1);
/// Allows a burst of eight expensive readings, which is enough for two surges in a row.
const MAX_CREDIT: Duration = Duration::from_secs(8);

/// How much the controller depends on fresh readings.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SamplingMode {
    /// Nothing is arriving or waiting.
    Idle,
    #[default]
    Normal,
    /// A queue is growing, and a reading can confirm it.
    Surge,
}

pub struct PollScheduler {
    mode: watch::Receiver<SamplingMode>,
    budget: CpuBudget,
}

impl PollScheduler {
    pub fn new(mode: watch::Receiver<SamplingMode>) -> Self {
        Self { mode, budget: CpuBudget::new(MAX_CREDIT) }
    }

    /// Waits until the next reading is due. A change of mode can bring that time forward.
    pub async fn wait_until_due(&mut self, cost: Duration) {
        let end_time = sys::read_clock();
        let earliest = self.budget.charge_work(end_time, compute_sustainable_interval(cost));
        loop {
            let due =
                earliest.max(end_time + compute_interval(*self.mode.borrow_and_update(), cost));
            let mode_change = async {
                if self.mode.changed().await.is_err() {
                    std::future::pending().await
                }
            };
            if timeout(due.saturating_sub(sys::read_clock()), mode_change).await.is_err() {
                return;
            }
        }
    }
}

fn compute_sustainable_interval(cost: Duration) -> Duration {
    (cost * NORMAL_INTERVAL_FACTOR).min(MAX_INTERVAL.max(cost * MIN_INTERVAL_FACTOR))
}

pub fn compute_interval(mode: SamplingMode, cost: Duration) -> Duration {
    let sustainable = compute_sustainable_interval(cost);
    match mode {
        SamplingMode::Idle => sustainable.max(MAX_INTERVAL),
        // Slightly longer than is sustainable, which restores the credit.
        SamplingMode::Normal => (sustainable * 9 / 8).max(Duration::from_millis(100)),
        // This consumes the credit.
        SamplingMode::Surge => (cost * 2).max(Duration::from_millis(20)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_expensive_reading_is_taken_less_often_even_in_a_surge() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let cost = Duration::from_micros(random.u64(1..2_000_000));
            let (mut budget, mut now, mut spent) =
                (CpuBudget::new(MAX_CREDIT), Duration::ZERO, Duration::ZERO);
            for _ in 0..10_000 {
                (now, spent) = (now + cost, spent + cost);
                let earliest = budget.charge_work(now, compute_sustainable_interval(cost));
                now = earliest.max(now + compute_interval(SamplingMode::Surge, cost));
            }
            let limit = if cost * NORMAL_INTERVAL_FACTOR <= MAX_INTERVAL { 0.033 } else { 0.251 };
            assert!(spent.div_duration_f64(now) <= limit, "{cost:?}");
        }
    }

    #[test]
    fn the_credit_covers_eight_readings_of_any_cost() {
        for cost in [1, 15, 50, 250].map(Duration::from_millis) {
            let (mut budget, now) = (CpuBudget::new(MAX_CREDIT), Duration::from_secs(1000));
            let interval = compute_sustainable_interval(cost);
            assert!((0..8).all(|_| budget.charge_work(now, interval) <= now), "{cost:?}");
        }
    }
}

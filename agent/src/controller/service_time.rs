//! Separates service time from queueing delay while the limit is in force.
//!
//! While a queue stands, less concurrency lowers latency and leaves throughput unchanged. So if it
//! has lowered throughput, workers are idle, and the latency is the service time.

use super::{
    estimator::{Estimate, exceeds_reference},
    history::{Counts, History},
    parameters::*,
};

/// Measurements over one round, which lasts at least one latency.
#[derive(Clone, Copy, Debug)]
struct Round {
    span: Seconds,
    concurrency: f64,
    throughput: f64,
    /// The median latency of the completed requests.
    latency: Seconds,
}

impl Round {
    /// Stands for the time before a drain of orphans, whose concurrency the kernel cannot see.
    fn from_capacity(capacity: f64) -> Self {
        Self { span: 0.0, concurrency: f64::INFINITY, throughput: capacity, latency: 0.0 }
    }

    fn precedes_drain(&self) -> bool {
        self.concurrency.is_infinite()
    }

    /// By Little's law.
    fn compute_mean_latency(&self) -> Seconds {
        self.concurrency / self.throughput
    }

    /// Whether concurrency and throughput have both fallen, by more than chance explains.
    fn has_lost_throughput(&self, reference: &Self) -> bool {
        let expected = reference.throughput * self.span;
        let bound = (expected / SLOW_FACTOR).min(expected - SIGNIFICANCE * expected.sqrt());
        SLOW_FACTOR * self.concurrency < reference.concurrency
            && self.throughput * self.span < bound
    }

    /// The same evidence from few requests, whose latency varies less than their count.
    fn has_same_latency(&self, reference: &Self) -> bool {
        let ratio = self.compute_mean_latency() / reference.compute_mean_latency();
        (1.0 / SLOW_FACTOR..SLOW_FACTOR).contains(&ratio)
            && SLOW_FACTOR * self.latency > reference.latency
    }
}

#[derive(Debug, Default)]
pub struct ServiceTimeTest {
    /// The duration of the current round.
    elapsed: Seconds,
    /// The lowest latency in it. While nothing is admitted, latency rises as fast as time passes.
    min_latency: Option<Seconds>,
    /// The round against which one with less concurrency is compared.
    reference: Option<Round>,
}

impl ServiceTimeTest {
    pub fn run_step(&mut self, estimate: &mut Estimate, history: &History, elapsed: Seconds) {
        // Behind orphans, latency is high at any concurrency.
        if estimate.orphans > estimate.in_flight.max(MIN_CONCURRENCY) / 2.0 {
            let earlier = self.reference.filter(Round::precedes_drain);
            let reference = earlier.or(Some(Round::from_capacity(estimate.capacity)));
            *self = Self { reference, ..Self::default() };
            return;
        }
        let Some(round) = self.finish_round(estimate, history, elapsed) else { return };
        // The median is too low while concurrency rises, because the short requests complete first.
        let mean = round.compute_mean_latency();
        let latency = mean.clamp(round.latency, SIGNIFICANCE * round.latency);
        if exceeds_reference(estimate.service_time, latency) {
            estimate.service_time = latency.midpoint(estimate.service_time);
        }
        self.reference = match self.reference {
            Some(reference) if reference.precedes_drain() => {
                compare_across_drain(estimate, round, reference)
            }
            _ if round.latency <= estimate.compute_target_latency() => None,
            Some(reference) => Some(compare_rounds(estimate, round, reference)),
            None => Some(round),
        };
    }

    fn finish_round(
        &mut self,
        estimate: &Estimate,
        history: &History,
        elapsed: Seconds,
    ) -> Option<Round> {
        self.elapsed += elapsed;
        let latency = estimate.latency.min(self.min_latency.unwrap_or(f64::MAX));
        self.min_latency = Some(latency);
        // At a low concurrency, a full sample would take too long.
        let latency_count = self.elapsed / latency.max(CORRECTION_TIME / 2.0);
        let Counts { completed, occupancy, .. } = history.count_recent(self.elapsed);
        if latency_count < 1.0 || completed * latency_count < MIN_SAMPLES {
            return None;
        }
        let span = self.elapsed.min(history.get_length());
        (self.elapsed, self.min_latency) = (0.0, None);
        Some(Round {
            span,
            concurrency: occupancy / span,
            throughput: completed / span,
            latency: history.find_median_latency(span, 0.0)?,
        })
    }
}

/// Updates the service time if `round` shows idle workers, and returns the next reference.
fn compare_rounds(estimate: &mut Estimate, round: Round, reference: Round) -> Round {
    // The lowest limit cannot be halved. There one request may still wait for the other.
    let is_halved = round.concurrency <= reference.concurrency / 2.0
        || round.concurrency <= MIN_CONCURRENCY
            && round.latency > MIN_CONCURRENCY * estimate.service_time;
    // A latency near the client timeout may include a wait behind the last orphans.
    let has_idle_workers = round.has_lost_throughput(&reference)
        && round.latency < estimate.compute_safe_latency()
        || is_halved && round.has_same_latency(&reference);
    if has_idle_workers {
        let mean = round.compute_mean_latency().min(reference.compute_mean_latency());
        estimate.service_time = estimate.service_time.max(mean.min(round.latency));
        estimate.capacity = reference.throughput;
    }
    let is_outdated = has_idle_workers || is_halved || round.concurrency > reference.concurrency;
    if is_outdated { round } else { reference }
}

/// The first rounds after a drain are short, so the reference is kept until one is conclusive.
fn compare_across_drain(estimate: &mut Estimate, round: Round, reference: Round) -> Option<Round> {
    let is_slow = exceeds_reference(round.latency, estimate.service_time);
    let is_inconclusive = !(is_slow && round.has_lost_throughput(&reference))
        && SLOW_FACTOR * round.throughput < reference.throughput
        && estimate.demand > reference.throughput
        && round.latency < estimate.compute_safe_latency();
    match is_inconclusive {
        true => Some(reference),
        false => is_slow.then(|| compare_rounds(estimate, round, reference)),
    }
}

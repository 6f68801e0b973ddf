//! Converts a service's samples into queue readings. Pure.
//!
//! Many pools export only totals, which change when a wait ends. They give the wait at the head of
//! the queue a moment ago, and are as constant for a stalled pool as for an idle one.

use std::time::Duration;

use super::sample::Sample;
use crate::{
    api::Signal,
    controller::QueueReading,
    units::{Rate, Timestamp},
};

/// The longest time for which a service is expected to cache a value. HikariCP's is one second.
const MAX_CACHE_TIME: Duration = Duration::from_millis(1250);
/// A live gauge at or above this depth rarely repeats a value.
const MIN_VOLATILE_DEPTH: f64 = 8.0;

#[derive(Debug, Default)]
pub struct Interpreter {
    depth: Option<QueueReading>,
    wait: Option<QueueReading>,
    /// The latest sample in which the totals had changed, or the pool was known to be idle.
    totals: Option<(Timestamp, Sample)>,
}

impl Interpreter {
    /// Returns the latest reading of each signal that the service has reported, however old.
    pub fn list_readings(&self) -> impl Iterator<Item = QueueReading> + use<> {
        self.depth.into_iter().chain(self.wait)
    }

    pub fn add_sample(&mut self, time: Timestamp, sample: Sample) {
        let wait = match sample.wait {
            Some(wait) => Some((None, Some(wait))),
            None => self.interpret_totals(time, sample),
        };
        if let Some((depth, wait)) = wait {
            self.wait = Some(QueueReading { signal: Signal::Wait, time, depth, wait });
        }
        // A repeated value is a cached one, and would read as a queue that drains as fast as it fills.
        let is_cached = self.depth.is_some_and(|previous| {
            previous.depth == sample.depth
                && sample.depth >= Some(MIN_VOLATILE_DEPTH)
                && time < previous.time + MAX_CACHE_TIME
        });
        if sample.depth.is_some() && !is_cached {
            let (signal, depth) = (Signal::Depth, sample.depth);
            self.depth = Some(QueueReading { signal, time, depth, wait: sample.wait });
        }
    }

    /// Returns the mean depth or the mean wait since the totals last changed.
    fn interpret_totals(
        &mut self,
        time: Timestamp,
        sample: Sample,
    ) -> Option<(Option<f64>, Option<Duration>)> {
        let total_wait = sample.waited?;
        let (earlier_time, earlier) = *self.totals.get_or_insert((time, sample));
        let (waited, span) = (total_wait.saturating_sub(earlier.waited?), time - earlier_time);
        let compute_increase = |get_total: fn(&Sample) -> Option<f64>| {
            Some(get_total(&sample)? - get_total(&earlier)?)
        };
        let (ended, begun) =
            (compute_increase(|s| s.waits_ended), compute_increase(|s| s.waits_begun));
        if ended.map_or(!waited.is_zero(), |ended| ended > 0.0) {
            self.totals = Some((time, sample));
            return Some(match ended.or(begun) {
                Some(count) => (None, Some(waited.div_f64(count.max(1.0)))),
                // Little's law.
                None => (Some(Rate::from_count(waited.as_secs_f64(), span).0), None),
            });
        }
        let has_free_slot = sample.pool.is_some_and(|pool| pool.in_use < pool.size);
        let waiters =
            sample.depth.or(has_free_slot.then_some(0.0)).or(begun.filter(|&count| count > 0.0));
        if waiters > Some(0.0) {
            // No wait has ended, so the head of the queue has waited at least this long.
            return (span >= MAX_CACHE_TIME).then_some((None, Some(span)));
        }
        if waiters.is_none() && span < MAX_CACHE_TIME {
            return None;
        }
        self.totals = Some((
            time.saturating_sub(if waiters.is_none() { MAX_CACHE_TIME } else { Duration::ZERO }),
            sample,
        ));
        Some((None, Some(Duration::ZERO)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const fn ms(milliseconds: u64) -> Duration {
        Duration::from_millis(milliseconds)
    }

    fn build_totals(waited_ms: u64, ended: u64) -> Sample {
        Sample { waited: Some(ms(waited_ms)), waits_ended: Some(ended as f64), ..Sample::default() }
    }

    /// Two seconds of 100 waits a second, of 5 ms each.
    fn build_busy_interpreter() -> Interpreter {
        let mut interpreter = Interpreter::default();
        (0..=20).for_each(|n| interpreter.add_sample(ms(100 * n), build_totals(50 * n, 10 * n)));
        interpreter
    }

    #[test]
    fn totals_give_the_mean_wait() {
        assert_eq!(build_busy_interpreter().wait.unwrap().wait, Some(ms(5)));
    }

    #[test]
    fn constant_totals_are_a_stalled_pool_only_with_waiters() {
        for (depth, expected) in [(Some(140.0), ms(1500)), (Some(0.0), ms(0)), (None, ms(0))] {
            let mut interpreter = build_busy_interpreter();
            interpreter.add_sample(ms(3500), Sample { depth, ..build_totals(1000, 200) });
            assert_eq!(interpreter.wait.unwrap().wait, Some(expected), "{depth:?}");
        }
    }

    #[test]
    fn a_missing_or_cached_value_is_not_a_new_reading() {
        let mut interpreter = Interpreter::default();
        let gauge = Sample { depth: Some(90.0), ..Sample::default() };
        for (time, sample, expected) in
            [(0, gauge, 0), (100, Sample::default(), 0), (900, gauge, 0), (1300, gauge, 1300)]
        {
            interpreter.add_sample(ms(time), sample);
            assert_eq!(
                interpreter.depth.map(|reading| (reading.time, reading.depth)),
                Some((ms(expected), Some(90.0)))
            );
        }
    }
}

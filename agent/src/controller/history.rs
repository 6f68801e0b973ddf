//! A sliding window of cumulative counts, from which every rate is a difference.

use std::collections::VecDeque;

use super::parameters::{HISTORY, Seconds};

/// Counts of connections and requests, either cumulative or over a span.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    /// Connection attempts that reached the accept queue.
    pub admitted: f64,
    pub shed: f64,
    pub overflowed: f64,
    pub arrived: f64,
    pub completed: f64,
    pub abandoned: f64,
    /// The abandoned requests whose age was near the client timeout.
    pub timed_out: f64,
    /// Those that were abandoned almost as soon as they arrived.
    pub stale: f64,
    /// The integral of the requests in flight over time.
    pub occupancy: Seconds,
    /// The time in which any request was in flight.
    pub busy_time: Seconds,
}

impl Counts {
    /// Returns the change in the number of requests in flight.
    pub fn compute_growth(&self) -> f64 {
        self.arrived - self.completed - self.abandoned
    }

    fn zip_with(self, other: Self, combine: impl Fn(f64, f64) -> f64) -> Self {
        Self {
            admitted: combine(self.admitted, other.admitted),
            shed: combine(self.shed, other.shed),
            overflowed: combine(self.overflowed, other.overflowed),
            arrived: combine(self.arrived, other.arrived),
            completed: combine(self.completed, other.completed),
            abandoned: combine(self.abandoned, other.abandoned),
            timed_out: combine(self.timed_out, other.timed_out),
            stale: combine(self.stale, other.stale),
            occupancy: combine(self.occupancy, other.occupancy),
            busy_time: combine(self.busy_time, other.busy_time),
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Entry {
    time: Seconds,
    totals: Counts,
    /// The median latency of the step that ends here, and its weight.
    latency: Option<(Seconds, f64)>,
}

/// Queries take ages: the seconds before the latest step.
#[derive(Debug, Default)]
pub struct History(VecDeque<Entry>);

impl History {
    pub fn record_step(&mut self, time: Seconds, counts: Counts, latency: Option<Seconds>) {
        let previous = self.0.back().copied().unwrap_or_default().totals;
        let totals = previous.zip_with(counts, |total, count| total + count);
        // An idle period needs only its two ends.
        if self.0.iter().rev().take(2).filter(|entry| entry.totals == totals).count() == 2 {
            self.0.pop_back();
        }
        let latency = latency.map(|latency| (latency, counts.completed));
        self.0.push_back(Entry { time, totals, latency });
        while self.0.get(1).is_some_and(|entry| entry.time + HISTORY < time) {
            self.0.pop_front();
        }
    }

    /// Returns the counts from `start_age` to `end_age`.
    pub fn count_between(&self, start_age: Seconds, end_age: Seconds) -> Counts {
        self.interpolate_totals(end_age).zip_with(self.interpolate_totals(start_age), |a, b| a - b)
    }

    pub fn count_recent(&self, span: Seconds) -> Counts {
        self.count_between(span, 0.0)
    }

    /// Returns the shortest span from `min` to `max` whose counts satisfy `is_enough`, or else the
    /// longest that the history covers.
    pub fn find_span(
        &self,
        min: Seconds,
        max: Seconds,
        is_enough: impl Fn(&Counts) -> bool,
    ) -> Seconds {
        let max = max.min(self.get_length());
        let mut span = min;
        while span < max && !is_enough(&self.count_recent(span)) {
            span *= 1.25;
        }
        span.min(max).max(f64::EPSILON)
    }

    /// Returns the weighted median of the latencies of the steps from `start_age` to `end_age`.
    pub fn find_median_latency(&self, start_age: Seconds, end_age: Seconds) -> Option<Seconds> {
        let steps = self.0.range(self.find_index(start_age)..self.find_index(end_age));
        let mut latencies: Vec<_> = steps.filter_map(|entry| entry.latency).collect();
        latencies.sort_by(|a, b| a.0.total_cmp(&b.0));
        let mut rank = latencies.iter().map(|(_, weight)| weight).sum::<f64>() / 2.0;
        latencies.into_iter().find_map(|(latency, weight)| {
            rank -= weight;
            (rank <= 0.0).then_some(latency)
        })
    }

    /// Returns the latency of the first step after `age` in which a request completed.
    pub fn find_first_latency(&self, age: Seconds) -> Option<Seconds> {
        self.0.range(self.find_index(age)..).find_map(|entry| Some(entry.latency?.0))
    }

    pub fn get_length(&self) -> Seconds {
        self.0.front().zip(self.0.back()).map_or(0.0, |(first, last)| last.time - first.time)
    }

    pub fn get_latest_step_length(&self) -> Seconds {
        let mut times = self.0.iter().rev().map(|entry| entry.time);
        times.next().zip(times.next()).map_or(0.0, |(latest, previous)| latest - previous)
    }

    /// Returns the index of the first step that is younger than `age`.
    fn find_index(&self, age: Seconds) -> usize {
        let now = self.0.back().map_or(0.0, |entry| entry.time);
        self.0.partition_point(|entry| entry.time <= now - age)
    }

    fn interpolate_totals(&self, age: Seconds) -> Counts {
        let next = self.find_index(age);
        match (next.checked_sub(1).map(|index| &self.0[index]), self.0.get(next)) {
            (Some(before), Some(after)) => {
                let time = self.0[self.0.len() - 1].time - age;
                let fraction = (time - before.time) / (after.time - before.time);
                before.totals.zip_with(after.totals, |a, b| a + (b - a) * fraction)
            }
            (before, after) => before.or(after).map(|entry| entry.totals).unwrap_or_default(),
        }
    }
}

//! A copy of one of the kernel's histograms, or the difference between two copies.

use std::time::Duration;

use connshed_common::requests::histogram::{BUCKET_COUNT, get_lower_bound};

#[derive(Clone, Debug, PartialEq)]
pub struct DurationHistogram(pub [u64; BUCKET_COUNT]);

impl Default for DurationHistogram {
    fn default() -> Self {
        Self([0; BUCKET_COUNT])
    }
}

impl DurationHistogram {
    /// Returns the lower bound of bucket `index`.
    pub fn get_bound(index: usize) -> Duration {
        Duration::from_nanos(get_lower_bound(index))
    }

    pub fn sum_counts(&self) -> u64 {
        self.0.iter().sum()
    }

    /// Returns the number of durations in the buckets that start at or above `bound`.
    pub fn count_above(&self, bound: Duration) -> u64 {
        let buckets = self.0.iter().enumerate();
        buckets.filter(|&(index, _)| Self::get_bound(index) >= bound).map(|(_, count)| count).sum()
    }

    pub fn add_counts(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(sum, count)| *sum += count);
    }

    pub fn subtract_counts(&self, earlier: &Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].saturating_sub(earlier.0[index])))
    }

    /// Of an even count, returns the geometric mean of the two middle durations. The lower one would
    /// bias the median of a small sample.
    pub fn compute_median(&self) -> Option<Duration> {
        let count = self.sum_counts();
        let [lower, upper] = [count.checked_sub(1)? / 2, count / 2]
            .map(|index| self.compute_quantile((index as f64 + 0.5) / count as f64));
        Some(Duration::from_secs_f64((lower?.as_secs_f64() * upper?.as_secs_f64()).sqrt()))
    }

    /// Interpolates linearly within the bucket. Returns `None` for an empty histogram.
    pub fn compute_quantile(&self, quantile: f64) -> Option<Duration> {
        let mut rank = quantile * self.sum_counts() as f64;
        let (index, &count) = self.0.iter().enumerate().find(|&(_, &count)| {
            let is_found = count > 0 && rank <= count as f64;
            rank -= if is_found { 0.0 } else { count as f64 };
            is_found
        })?;
        let (lower, upper) = (Self::get_bound(index), Self::get_bound(index + 1));
        Some(lower + (upper - lower).mul_f64(rank / count as f64))
    }
}

#[cfg(test)]
#[test]
fn a_quantile_is_within_one_bucket_of_the_exact_value() {
    use connshed_common::requests::histogram::find_bucket;
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..500 {
        let draw_nanos = |_| (1e5 * (random.f64() * 13.0).exp()) as u64;
        let mut durations: Vec<_> = (0..201).map(draw_nanos).collect();
        let mut histogram = DurationHistogram::default();
        durations.iter().for_each(|&nanos| histogram.0[find_bucket(nanos)] += 1);
        durations.sort_unstable();
        for (quantile, rank) in [(0.0, 0), (0.5, 100), (0.99, 198), (1.0, 200)] {
            let estimate = histogram.compute_quantile(quantile).unwrap().as_nanos() as f64;
            assert!((0.88..1.13).contains(&(estimate / durations[rank] as f64)));
        }
    }
    assert_eq!(DurationHistogram::default().compute_quantile(0.5), None);
}

#[cfg(test)]
#[test]
fn the_median_of_two_durations_lies_between_them() {
    use connshed_common::requests::histogram::find_bucket;
    let mut histogram = DurationHistogram::default();
    assert_eq!(histogram.compute_median(), None);
    for (nanos, expected) in [(10_000_000, 0.01), (1_000_000_000, 0.1), (20_000_000, 0.02)] {
        histogram.0[find_bucket(nanos)] += 1;
        let median = histogram.compute_median().unwrap().as_secs_f64();
        assert!((0.93..1.07).contains(&(median / expected)), "{median} for {expected}");
    }
}

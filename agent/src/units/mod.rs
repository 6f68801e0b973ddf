//! The quantities that every layer shares.

mod histogram;

use std::{fmt, ops::Mul, time::Duration};

use serde::{Deserialize, Serialize};

pub use self::histogram::DurationHistogram;

/// A point in time, as the duration since the monotonic clock's origin.
pub type Timestamp = Duration;

/// Events a second.
#[derive(Clone, Copy, Debug, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
pub struct Rate(pub f64);

impl Rate {
    /// The rate of `count` events in `span`, or zero if `span` is zero.
    pub fn from_count(count: f64, span: Duration) -> Self {
        Self(if span.is_zero() { 0.0 } else { count / span.as_secs_f64() })
    }

    pub fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    pub fn min(self, other: Self) -> Self {
        Self(self.0.min(other.0))
    }

    pub fn scale_by(self, factor: f64) -> Self {
        Self(self.0 * factor)
    }

    /// Returns how long `count` events take at this rate, up to an hour.
    pub fn compute_duration(self, count: f64) -> Duration {
        let seconds = if count > 0.0 { count / self.0.max(0.0) } else { 0.0 };
        Duration::from_secs_f64(seconds.min(3600.0))
    }
}

impl Mul<Duration> for Rate {
    type Output = f64;

    fn mul(self, span: Duration) -> f64 {
        self.0 * span.as_secs_f64()
    }
}

impl fmt::Display for Rate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.*}/s", usize::from(self.0 < 10.0 && self.0.fract() != 0.0), self.0)
    }
}

/// An exponentially weighted moving average over time, for samples at uneven intervals.
#[derive(Clone, Copy, Debug)]
pub struct Ewma {
    value: f64,
    time_constant: Duration,
}

impl Ewma {
    pub const fn new(time_constant: Duration) -> Self {
        Self { value: 0.0, time_constant }
    }

    /// Adds `count` events that occurred over `span`, so that the average is a rate.
    pub fn add_events(&mut self, count: f64, span: Duration) {
        let weight = -(-span.div_duration_f64(self.time_constant)).exp_m1();
        self.value += (Rate::from_count(count, span).0 - self.value) * weight;
    }

    pub fn get_rate(self) -> Rate {
        Rate(self.value.max(0.0))
    }
}

/// Formats a duration with two or three significant digits.
pub fn format_duration(duration: Duration) -> String {
    match duration.as_secs_f64() {
        seconds @ 0.000_05..0.000_95 => format!("{:.1}ms", seconds * 1e3),
        seconds @ ..0.9995 => format!("{:.0}ms", seconds * 1e3),
        seconds @ ..9.95 => format!("{seconds:.1}s"),
        seconds => {
            humantime::format_duration(Duration::from_secs(seconds.round() as u64)).to_string()
        }
    }
}

/// Like [`format_duration`], for a number of seconds.
pub fn format_seconds(seconds: f64) -> String {
    format_duration(Duration::try_from_secs_f64(seconds).unwrap_or_default())
}

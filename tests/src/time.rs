//! Duration constructors, and polling with a timeout.

use std::thread;
use std::time::{Duration, Instant};

/// The timeout for events that have no time requirement, sized for a busy machine.
pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(20);

pub fn secs(seconds: impl Into<f64>) -> Duration {
    Duration::from_secs_f64(seconds.into())
}

pub fn ms(milliseconds: impl Into<f64>) -> Duration {
    secs(milliseconds.into() / 1000.0)
}

/// Polls `condition`, and returns whether it became true within `timeout`.
#[must_use]
pub fn poll_until(timeout: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > timeout {
            return false;
        }
        thread::sleep(ms(20));
    }
    true
}

/// Polls `condition`, and panics with `description` if it is still false after `DEFAULT_TIMEOUT`.
#[track_caller]
pub fn wait_until(description: &str, condition: impl FnMut() -> bool) {
    assert!(
        poll_until(DEFAULT_TIMEOUT, condition),
        "timed out after {DEFAULT_TIMEOUT:?} waiting until {description}"
    );
}

//! Admission windows: selects which of a proxy's SYNs to drop, so that its retries are dropped too.
//!
//! A proxy may keep connecting, from new ports, for a client that has timed out. No field
//! distinguishes such a SYN from a fresh one, but it arrives a whole number of seconds after the
//! dropped attempt. So time is divided into periods that divide a second, and a source that exceeds
//! its share is admitted only at the start of each period. Its retries then fall outside the window
//! again.
//!
//! That batches admissions, so it applies only to a source that is observed to retry persistently.

use crate::{Nanos, bucket::RateLimit, history::DecayingCounter, word::Word};

/// How fast the reserve grows through a period. A steeper slope reduces the jitter of the window's end.
const RESERVE_SLOPE: u64 = 4;

/// The tokens that a source loses when the service's bucket is empty within its window. This
/// shortens the windows of concurrent heavy sources until their sum fits the admit rate.
const EMPTY_BUCKET_PENALTY: u64 = 4;

/// One flow in this many is counted, so that a flood seldom writes to its source's cache line.
const SAMPLING_DIVISOR: u64 = 8;

const WINDOW_COUNT: usize = 1 << 10;

/// The window of each source, by hash. It only selects among SYNs and enforces no rate, so updates
/// from two CPUs may overwrite each other.
#[repr(C)]
pub struct AdmissionWindows([AdmissionWindow; WINDOW_COUNT]);

impl Default for AdmissionWindows {
    fn default() -> Self {
        Self(core::array::from_fn(|_| AdmissionWindow::default()))
    }
}

impl AdmissionWindows {
    #[inline(always)]
    pub fn get_window(&self, source_hash: u64) -> &AdmissionWindow {
        &self.0[(source_hash >> 16) as usize % WINDOW_COUNT]
    }
}

#[repr(C)]
#[derive(Default)]
pub struct AdmissionWindow {
    /// The source's dropped SYNs: first transmissions, and retransmissions.
    dropped: [DecayingCounter; 2],
    /// A token bucket: the time up to which the source has consumed tokens.
    consumed_until: Word,
}

impl AdmissionWindow {
    #[inline(always)]
    pub fn record_drop(
        &self,
        flow_hash: u64,
        now: Nanos,
        is_retransmission: impl FnOnce() -> bool,
    ) {
        if (flow_hash >> 48).is_multiple_of(SAMPLING_DIVISOR) {
            self.dropped[usize::from(is_retransmission())].increment(now);
        }
    }

    /// Whether the source retransmits most SYNs at least twice, which a client with a short timeout
    /// does not.
    #[inline(always)]
    pub fn is_persistent(&self, now: Nanos) -> bool {
        let [first, retransmitted] = &self.dropped;
        retransmitted.get_count(now) > first.get_count(now) * 3 / 2 + 4
    }

    /// Calls `try_admit` if the source's window is open. A retransmission ranks last in a period.
    #[inline(always)]
    pub fn try_acquire(
        &self,
        now: Nanos,
        period: Nanos,
        limit: RateLimit,
        is_retransmission: bool,
        try_admit: impl FnOnce() -> bool,
    ) -> bool {
        let phase = if is_retransmission { period } else { now % period };
        let earliest = now.saturating_sub(limit.depth + RESERVE_SLOPE * period);
        let consumed_until = self.consumed_until.load().max(earliest);
        if consumed_until + limit.interval + RESERVE_SLOPE * phase > now {
            return false;
        }
        let is_admitted = try_admit();
        let tokens = if is_admitted { 1 } else { EMPTY_BUCKET_PENALTY };
        self.consumed_until.store(now.min(consumed_until + tokens * limit.interval));
        is_admitted
    }
}

//! A token bucket in one word (GCRA), shared by all CPUs.

use core::hint::black_box;

use crate::{MILLISECOND, Nanos, word::Word};

/// A rate and its burst size, both as durations, so that the kernel never divides.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RateLimit {
    /// The cost of one token.
    pub interval: Nanos,
    /// The maximum unused time that accumulates.
    pub depth: Nanos,
}

impl RateLimit {
    pub const UNLIMITED: Self = Self { interval: 0, depth: 0 };
    pub const CLOSED: Self = Self { interval: 1, depth: 0 };

    #[inline(always)]
    pub fn is_unlimited(self) -> bool {
        self.interval == 0
    }

    #[inline(always)]
    pub fn is_closed(self) -> bool {
        self.interval > self.depth
    }
}

/// The time up to which tokens have been consumed.
///
/// A token consumes time that has already passed, so a period at a low rate leaves no debt and a
/// new rate applies at once. A failed attempt only reads, so a flood invalidates no cache line.
#[repr(transparent)]
#[derive(Debug, Default)]
pub struct Bucket(Word);

/// How far [`Bucket::force_acquire`] may run ahead of the clock, in tokens and in time. Debt that
/// is incurred at a low rate is repaid at whatever rate follows.
const MAX_DEBT_TOKENS: u64 = 16;
const MAX_DEBT: Nanos = 250 * MILLISECOND;

/// Maximum compare-and-swap attempts; after 8 failures the connection is admitted uncharged.
///
/// `black_box` prevents unrolling: a socket filter must fit `net.core.optmem_max`, 20 KiB before Linux 6.8.
const MAX_CAS_ATTEMPTS: usize = 8;

impl Bucket {
    /// Consumes one token, if at least `reserve` would remain.
    #[inline(always)]
    pub fn try_acquire(&self, now: Nanos, limit: RateLimit, reserve: Nanos) -> bool {
        for _ in 0..black_box(MAX_CAS_ATTEMPTS) {
            let (current, next) = self.compute_next(now, limit);
            if next + reserve > now {
                return false;
            }
            if self.0.compare_and_swap(current, next) {
                break;
            }
        }
        true
    }

    /// Consumes one token for an admission that another bucket granted, with bounded debt.
    #[inline(always)]
    pub fn force_acquire(&self, now: Nanos, limit: RateLimit) {
        let max_time = now + limit.depth.min(limit.interval * MAX_DEBT_TOKENS).min(MAX_DEBT);
        for _ in 0..black_box(MAX_CAS_ATTEMPTS) {
            let (current, next) = self.compute_next(now, limit);
            if current >= max_time || self.0.compare_and_swap(current, next.min(max_time)) {
                break;
            }
        }
    }

    #[inline(always)]
    fn compute_next(&self, now: Nanos, limit: RateLimit) -> (Nanos, Nanos) {
        let current = self.0.load();
        (current, current.max(now.saturating_sub(limit.depth)) + limit.interval)
    }
}

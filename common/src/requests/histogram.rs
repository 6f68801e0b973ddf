//! A log-linear histogram of durations from 64 µs to 67 s, with eight buckets for each power of two.

use crate::{
    Nanos,
    word::{Word, clamp_index},
};

const MIN_EXPONENT: u32 = 6;
const MAX_EXPONENT: u32 = 26;
const MANTISSA_BITS: u32 = 3;
pub const BUCKETS_PER_OCTAVE: usize = 1 << MANTISSA_BITS;
pub const BUCKET_COUNT: usize = (MAX_EXPONENT - MIN_EXPONENT) as usize * BUCKETS_PER_OCTAVE;

/// Returns the index of the bucket for `duration`. The first and last buckets take the outliers.
#[inline(always)]
pub fn find_bucket(duration: Nanos) -> usize {
    let micros = (duration / 1000).clamp(1 << MIN_EXPONENT, (1 << MAX_EXPONENT) - 1);
    let exponent = count_significant_bits(micros) - 1;
    let mantissa = (micros >> (exponent - MANTISSA_BITS)) as usize % BUCKETS_PER_OCTAVE;
    (exponent - MIN_EXPONENT) as usize * BUCKETS_PER_OCTAVE + mantissa
}

/// Returns the lower bound of bucket `index`, which is the upper bound of the previous bucket.
pub const fn get_lower_bound(index: usize) -> Nanos {
    let exponent = (index / BUCKETS_PER_OCTAVE) as u32 + MIN_EXPONENT;
    let mantissa = (BUCKETS_PER_OCTAVE + index % BUCKETS_PER_OCTAVE) as u64;
    1000 * (mantissa << (exponent - MANTISSA_BITS))
}

/// Returns the bit length of a 32-bit `value`. It has no branches, because each branch multiplies
/// the paths that the verifier explores.
#[inline(always)]
pub(crate) const fn count_significant_bits(value: u64) -> u32 {
    let mut ones = value | value >> 1;
    ones |= ones >> 2;
    ones |= ones >> 4;
    ones |= ones >> 8;
    ones |= ones >> 16;
    ones.count_ones()
}

#[repr(C)]
#[derive(Debug)]
pub struct Histogram([Word; BUCKET_COUNT]);

impl Default for Histogram {
    fn default() -> Self {
        Self(Word::new_array())
    }
}

impl Histogram {
    #[inline(always)]
    pub fn record_duration(&self, duration: Nanos) {
        self.0[clamp_index::<BUCKET_COUNT>(find_bucket(duration))].increment();
    }

    pub fn load_counts(&self) -> [u64; BUCKET_COUNT] {
        self.0.each_ref().map(Word::load)
    }
}

//! Recently admitted sources and shed flows, in fixed memory. Updates from two CPUs may overwrite
//! each other, which slightly affects a source's rank and never the admit rate.

use crate::{Nanos, flow::Source, requests::histogram::count_significant_bits, word::Word};

/// The level of the heaviest source. Each lower level stands for half the share of admissions.
pub const MAX_LEVEL: u64 = 9;

/// An epoch lasts slightly more than a second.
#[inline(always)]
const fn get_epoch(now: Nanos) -> u64 {
    now >> 30
}

/// A count that is halved every epoch. The upper half of the word holds the epoch of its last change.
#[repr(transparent)]
#[derive(Default)]
pub struct DecayingCounter(Word);

impl DecayingCounter {
    #[inline(always)]
    pub fn get_count(&self, now: Nanos) -> u64 {
        let word = self.0.load();
        (word & 0xffff_ffff) >> get_epoch(now).saturating_sub(word >> 32).min(32)
    }

    #[inline(always)]
    pub fn increment(&self, now: Nanos) {
        self.0.store(get_epoch(now) << 32 | (self.get_count(now) + 1));
    }
}

const SKETCH_CELLS: usize = 1 << 14;

/// A count-min sketch of admissions by source.
///
/// It counts admissions, not attempts, so a flood from any number of addresses fills it no faster
/// than the admit rate.
#[repr(C)]
pub struct Sketch([DecayingCounter; SKETCH_CELLS]);

impl Default for Sketch {
    fn default() -> Self {
        Self(core::array::from_fn(|_| DecayingCounter::default()))
    }
}

impl Sketch {
    #[inline(always)]
    fn get_cells(&self, hash: u64) -> [&DecayingCounter; 2] {
        [&self.0[hash as usize % SKETCH_CELLS], &self.0[(hash >> 32) as usize % SKETCH_CELLS]]
    }

    #[inline(always)]
    pub fn record_admission(&self, hash: u64, now: Nanos) {
        for cell in self.get_cells(hash) {
            cell.increment(now);
        }
    }

    /// Returns the source's weight, from 0 to [`MAX_LEVEL`]: the bit length of its share out of 256.
    #[inline(always)]
    pub fn get_level(&self, hash: u64, now: Nanos, share_scale: u64) -> u64 {
        let [first, second] = self.get_cells(hash);
        let count = first.get_count(now).min(second.get_count(now));
        count_significant_bits((count.wrapping_mul(share_scale) >> 16).min(256)).into()
    }
}

const FLOW_SETS: usize = 1 << 16;

/// When each recent flow was recorded: a two-way set-associative cache that evicts the older entry.
#[repr(C)]
pub struct FlowTimestamps([[Word; 2]; FLOW_SETS]);

impl Default for FlowTimestamps {
    fn default() -> Self {
        Self([const { Word::new_array() }; FLOW_SETS])
    }
}

impl FlowTimestamps {
    /// An entry is the hash with the time in its low bits, in ticks of about a millisecond that wrap
    /// after five hours.
    const TICK_BITS: u32 = 20;
    const TIME_MASK: u64 = (1 << 24) - 1;

    #[inline(always)]
    const fn build_entry(hash: u64, now: Nanos) -> u64 {
        hash & !Self::TIME_MASK | now >> Self::TICK_BITS & Self::TIME_MASK
    }

    /// Returns the slot that holds the flow, or else the slot that it would replace.
    #[inline(always)]
    fn find_slot(&self, hash: u64, now: Nanos) -> &Word {
        let set = &self.0[hash as usize % FLOW_SETS];
        let score_slot = |slot: &Word| {
            let stored = slot.load();
            let age = Self::build_entry(hash, now).wrapping_sub(stored) & Self::TIME_MASK;
            if stored ^ hash <= Self::TIME_MASK { u64::MAX } else { age }
        };
        &set[usize::from(score_slot(&set[1]) > score_slot(&set[0]))]
    }

    #[inline(always)]
    pub fn record_flow(&self, hash: u64, now: Nanos) {
        self.find_slot(hash, now).store(Self::build_entry(hash, now));
    }

    #[inline(always)]
    pub fn get_age(&self, hash: u64, now: Nanos) -> Option<Nanos> {
        let (stored, entry) = (self.find_slot(hash, now).load(), Self::build_entry(hash, now));
        (stored ^ entry <= Self::TIME_MASK)
            .then(|| (entry.wrapping_sub(stored) & Self::TIME_MASK) << Self::TICK_BITS)
    }

    /// Removes the flow, and returns its age.
    #[inline(always)]
    pub fn remove_flow(&self, hash: u64, now: Nanos) -> Option<Nanos> {
        self.get_age(hash, now).inspect(|_| self.find_slot(hash, now).store(0))
    }
}

pub const SHED_SAMPLES: usize = 128;

/// The sources of some recently shed connections, which the agent reads and clears.
#[repr(C)]
pub struct ShedSample([Word; SHED_SAMPLES]);

impl Default for ShedSample {
    fn default() -> Self {
        Self(Word::new_array())
    }
}

impl ShedSample {
    /// Stores the complement, so that a cleared cell differs from the source `::/64`.
    #[inline(always)]
    pub fn record_source(&self, flow_hash: u64, source: Source) {
        let cell = &self.0[(flow_hash >> 16) as usize % SHED_SAMPLES];
        // A flood usually has one heavy source, and then the cache line stays shared.
        if cell.load() != !source.0 {
            cell.store(!source.0);
        }
    }

    pub fn decode_sources(cells: [u64; SHED_SAMPLES]) -> impl Iterator<Item = Source> {
        cells.into_iter().filter(|&cell| cell != 0).map(|cell| Source(!cell))
    }
}

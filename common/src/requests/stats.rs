//! One service's request counters. The kernel updates them, and the agent maps them into memory.

use super::{histogram::Histogram, tls::TicketLengths};
use crate::{Nanos, word::Word};

const TICK_BITS: u32 = 26;
/// The resolution of the ages of requests in flight: about 67 ms.
pub const AGE_TICK: Nanos = 1 << TICK_BITS;
const RING_TICKS: u64 = 512;
const TRACKED_TICKS: u64 = 480;
/// A request leaves the ring at this age, about 32 s, so a count that leaks does not persist.
pub const AGE_LIMIT: Nanos = TRACKED_TICKS * AGE_TICK;
/// The ticks that separate the cleared cells from the cells in use, on both sides.
const GUARD_TICKS: u64 = 4;

/// All counters only increase, except the cells of `in_flight_ring`.
#[repr(C)]
#[derive(Debug, Default)]
pub struct RequestStats {
    /// Waits for the service that have started: requests, and TLS handshake flights.
    pub started: Word,
    /// Those that have ended in any way.
    pub ended: Word,
    /// The sum of the durations in `latencies`.
    pub latency_sum: Word,
    /// Requests that were not the first on their connection.
    pub reused: Word,
    /// Replies to requests that predate the agent, whose latency is unknown.
    pub untimed: Word,
    /// Requests that `delay-requests` has delayed.
    pub delayed: Word,
    /// Inbound segments on HTTP/2 and WebSocket connections, which are not counted as requests.
    pub multiplexed: Word,
    /// Connections on which the service has answered in plain HTTP/1.
    pub http1_connections: Word,
    /// Connections on which it has answered in any other protocol.
    pub other_connections: Word,
    pub(super) ticket_lengths: TicketLengths,
    /// Completed requests, by latency.
    pub latencies: Histogram,
    /// Abandoned requests, by their age when the client closed the connection.
    pub abandonment_ages: Histogram,
    in_flight_ring: Ring,
}

/// Requests in flight, indexed by the tick in which they started.
#[repr(C)]
#[derive(Debug)]
struct Ring([Word; RING_TICKS as usize]);

impl Default for Ring {
    fn default() -> Self {
        Self(Word::new_array())
    }
}

impl RequestStats {
    /// Returns `started - ended`. It includes requests that never end, for which the agent
    /// compensates in the limits that it writes.
    #[inline(always)]
    pub fn count_unfinished(&self) -> u64 {
        // In this order a concurrent request cannot make the difference negative.
        let ended = self.ended.load();
        self.started.load().saturating_sub(ended)
    }

    /// Returns the number of requests in flight for each [`AGE_TICK`] of age, youngest first.
    pub fn count_in_flight_by_age(&self, now: Nanos) -> impl Iterator<Item = u64> {
        (0..TRACKED_TICKS)
            .map(move |age| self.get_cell(now, age).load().cast_signed().max(0) as u64)
    }

    /// Clears the cells of requests older than [`AGE_LIMIT`]. The agent calls it at least once a
    /// second; a cell that it misses is cleared when the ring wraps again.
    pub fn expire_old_requests(&self, now: Nanos) {
        for age in TRACKED_TICKS + GUARD_TICKS..RING_TICKS - GUARD_TICKS {
            self.get_cell(now, age).store(0);
        }
    }

    #[inline(always)]
    pub(super) fn add_in_flight(&self, started_at: Nanos) {
        self.get_cell(started_at, 0).increment();
    }

    #[inline(always)]
    pub(super) fn remove_in_flight(&self, started_at: Nanos, now: Nanos) {
        if now.saturating_sub(started_at) < AGE_LIMIT {
            self.get_cell(started_at, 0).decrement();
        }
    }

    #[inline(always)]
    fn get_cell(&self, time: Nanos, ticks_earlier: u64) -> &Word {
        let tick = (time >> TICK_BITS).wrapping_sub(ticks_earlier);
        &self.in_flight_ring.0[(tick % RING_TICKS) as usize]
    }
}

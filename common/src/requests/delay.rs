//! `delay-requests`: drops the segments of a new request on a kept-alive connection while the
//! service is over its concurrency limit. The client's TCP retransmits them, so the byte stream
//! stays intact.

use super::{Segment, Tracker, connection::HALF_CLOSE_WINDOW};
use crate::{
    Nanos, SECOND,
    packet::Bytes,
    policy::{AdmissionPolicy, flag},
    word::Word,
};

/// The first retransmission after this time is delivered regardless of load. It is shorter than
/// common keep-alive timeouts, because the service sees the connection as idle meanwhile.
pub const MAX_DELAY: Nanos = 3 * SECOND;

/// When the delayed request first arrived; 0 if none is delayed; or [`ABANDONED`]. The low bit of
/// the time marks a possible half-close, whose request is still delivered.
#[repr(transparent)]
#[derive(Debug, Default)]
pub struct DelayState(Word);

/// The client has closed the connection, so its request is never delivered. After a retransmission
/// timeout, Linux 6.10 and later send no FIN until the request is acknowledged, so this is missed.
const ABANDONED: Nanos = Nanos::MAX;

impl Tracker<'_> {
    /// Whether to drop an inbound segment that is not a pure ACK. `is_exempt` looks up the source.
    #[inline(always)]
    pub fn should_delay(
        &self,
        segment: &Segment<impl Bytes + ?Sized>,
        policy: &AdmissionPolicy,
        is_exempt: impl FnOnce() -> bool,
    ) -> bool {
        let state = &self.connection.delay.0;
        let delayed_since = state.load();
        if !policy.has_flag(flag::DELAY_REQUESTS) || !policy.is_leased(self.now) || segment.is_reset
        {
            if delayed_since != 0 {
                state.store(0);
            }
            return false;
        }
        let (limits, in_flight) = (&policy.concurrency, self.stats.count_unfinished());
        if delayed_since == 0 {
            let is_delayed = in_flight >= limits.keep_alive
                && self.is_keep_alive_request(segment)
                && !is_exempt();
            if is_delayed {
                state.store(self.now & !1 | u64::from(segment.is_fin));
                self.stats.delayed.increment();
            }
            return is_delayed;
        }
        let delay = self.now.saturating_sub(delayed_since);
        if segment.is_fin && delayed_since & 1 == 0 {
            if delay >= HALF_CLOSE_WINDOW {
                state.store(ABANDONED);
                return true;
            }
            state.store(delayed_since | 1);
        }
        let has_capacity = in_flight < limits.ordinary && delay < limits.max_useful_delay;
        let is_released = delayed_since != ABANDONED
            && segment.is_in_order
            && (has_capacity || delay >= MAX_DELAY);
        if is_released {
            state.store(0);
        }
        !is_released
    }
}

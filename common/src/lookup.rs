//! sk_lookup sees no TCP flags, and the kernel runs it more than once for some connections. This
//! module infers the kind of a lookup from the flow's previous lookup.

use crate::{
    MILLISECOND, Nanos, SECOND,
    policy::{AdmissionPolicy, flag},
};

/// The result of a lookup.
#[repr(u64)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Destination {
    Service,
    /// The lookup finds no listener, so the kernel sends a reset.
    Nowhere,
    Discard,
    Responder,
}

/// One CPU's latest lookup. Netfilter's `socket` match and `bpf_sk_lookup_tcp` look a packet up
/// before TCP does, and each repetition must get the first one's result without being counted.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct LatestLookup {
    pub flow_hash: u64,
    pub time: Nanos,
    pub destination: Destination,
}

impl LatestLookup {
    /// Longer than a packet takes from the first hook to TCP.
    const REPETITION_WINDOW: Nanos = MILLISECOND / 10;

    #[inline(always)]
    pub fn is_repeated_by(&self, flow_hash: u64, now: Nanos) -> bool {
        self.flow_hash == flow_hash && now.wrapping_sub(self.time) < Self::REPETITION_WINDOW
    }
}

/// What last happened to a flow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LastAction {
    /// Passed it to the service; the handshake may need a second lookup.
    Admitted,
    /// The same, for a flow that was used before. A SYN that meets TIME_WAIT never gets a cookie
    /// (`tcp_conn_request`), and then there is no second lookup.
    Readmitted,
    /// Steered it to the responder; the handshake may need a second lookup.
    Steered,
    /// Request accounting saw a reset from the client.
    Reset,
    /// No further lookup is expected for that connection.
    Finished,
}

/// A [`LastAction`] in the low three bits of its timestamp.
#[repr(transparent)]
#[derive(Clone, Copy, Debug)]
pub struct FlowState(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LookupKind {
    /// A new connection on a flow with no recent history.
    First,
    /// A new connection that may meet the TIME_WAIT socket of an earlier one.
    Reused,
    /// The ACK that completes an admitted SYN-cookie handshake (`cookie_v4_check`).
    CookieAck,
    /// The same, for a handshake with the responder.
    ResponderAck,
    /// A segment that crossed the responder's reset, and so found no socket.
    LateSegment,
    /// A client that has closed its socket answers each later segment with a reset. The first one
    /// closes the server's socket, and the others find only the listener.
    RepeatedReset,
    /// Either a reused port or the ACK for a cookie that the agent has not detected yet. It is
    /// admitted in case it is the second, and charged in case it is the first.
    Ambiguous,
}

/// A refused SYN that meets TIME_WAIT gets a stale ACK instead of a reset (`tcp_v4_rcv`), and its
/// client retransmits it two jiffies later (`tcp_rcv_synsent_state_process`). A lookup within this
/// time of a refusal belongs to the same connection.
pub const REFUSED_SYN_DEDUP_WINDOW: Nanos = 50 * MILLISECOND;

const HANDSHAKE_TIMEOUT: Nanos = 3 * SECOND;
/// Longer than the agent takes to detect that cookies are being sent.
const COOKIE_DETECTION_TIME: Nanos = 250 * MILLISECOND;
/// The resets for one reply arrive within a round trip of each other.
const RESET_WINDOW: Nanos = 250 * MILLISECOND;
/// Few clients reuse a port within this time.
const MIN_PORT_REUSE_INTERVAL: Nanos = 20 * MILLISECOND;
/// `TCP_TIMEWAIT_LEN`, plus the same time for the connection itself.
const TIME_WAIT: Nanos = 120 * SECOND;

impl FlowState {
    #[inline(always)]
    pub const fn new(action: LastAction, now: Nanos) -> Self {
        Self(now & !7 | action as u64)
    }

    /// With SYN cookies, a repeated lookup may also be the ACK of a nearby client. Returns the
    /// action that makes the next lookup correct in both cases. If the ACK of a steered flow is
    /// still to come, its cookie is valid for the service and for the responder.
    #[inline(always)]
    pub fn get_action_after_repetition(self) -> Option<LastAction> {
        match () {
            _ if self.has_action(LastAction::Admitted) => Some(LastAction::Readmitted),
            _ if self.has_action(LastAction::Steered) => Some(LastAction::Finished),
            _ => None,
        }
    }

    #[inline(always)]
    pub fn has_action(self, action: LastAction) -> bool {
        self.0 & 7 == action as u64
    }

    #[inline(always)]
    pub fn classify_lookup(self, now: Nanos, policy: &AdmissionPolicy) -> LookupKind {
        let age = now.saturating_sub(self.0);
        let was = |action| self.has_action(action);
        let may_be_cookie = policy.has_flag(flag::SYN_COOKIES) && age < HANDSHAKE_TIMEOUT;
        let was_admitted = was(LastAction::Admitted) || was(LastAction::Readmitted);
        if may_be_cookie
            && (was(LastAction::Admitted) || was_admitted && age < MIN_PORT_REUSE_INTERVAL)
        {
            LookupKind::CookieAck
        } else if was_admitted && (may_be_cookie || age < COOKIE_DETECTION_TIME) {
            LookupKind::Ambiguous
        } else if was(LastAction::Steered) && may_be_cookie {
            LookupKind::ResponderAck
        } else if was(LastAction::Steered) && age < REFUSED_SYN_DEDUP_WINDOW {
            LookupKind::LateSegment
        } else if was(LastAction::Reset) && age < RESET_WINDOW {
            LookupKind::RepeatedReset
        } else if age < TIME_WAIT {
            LookupKind::Reused
        } else {
            LookupKind::First
        }
    }
}

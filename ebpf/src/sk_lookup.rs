//! Sheds when the kernel looks up a listener, which it never does for an established connection.
//! Requires Linux 5.12, for the atomics.

use aya_ebpf::{
    bindings::{
        BPF_SK_LOOKUP_F_REPLACE, bpf_sk_lookup,
        sk_action::{SK_DROP, SK_PASS},
    },
    helpers::{bpf_ktime_get_coarse_ns, bpf_ktime_get_ns},
    macros::sk_lookup,
    programs::SkLookupContext,
};
use connshed_common::{
    Nanos, SECOND,
    admission::ServiceState,
    counters::{Outcome, Verdict},
    flow::{Address, Flow},
    lookup::{
        Destination, FlowState, LastAction, LatestLookup, LookupKind, REFUSED_SYN_DEDUP_WINDOW,
    },
    packet::TCP,
    policy::flag,
    route::{Hook, Sink},
};

use crate::{
    context::{read_addresses, read_field},
    maps::{FLOWS, HASH_KEY, LATEST_LOOKUP, SINKS},
    service::NewConnection,
};

/// Linux doubles the interval between SYNs; few clients wait for a longer one than this.
const SYN_RETRY_WINDOW: Nanos = 20 * SECOND;

#[sk_lookup]
fn connshed_lookup(context: SkLookupContext) -> u32 {
    handle_lookup(&context).unwrap_or(SK_PASS)
}

#[inline(always)]
fn handle_lookup(context: &SkLookupContext) -> Option<u32> {
    let flow = read_flow(context.lookup)?;
    let connection = NewConnection::find_service(Hook::SkLookup, &flow)?;
    // SAFETY: the value is this CPU's own, and the helper takes no arguments.
    let (latest, time) = unsafe { (&mut *LATEST_LOOKUP.get_ptr_mut(0)?, bpf_ktime_get_ns()) };
    let flow_hash = connection.arrival.flow_hash;
    if !latest.is_repeated_by(flow_hash, time) {
        let destination = select_destination(context, &connection);
        *latest = LatestLookup { flow_hash, time, destination };
    } else if connection.arrival.service.policy.has_flag(flag::SYN_COOKIES)
        && let Some(action) = read_state(flow_hash).and_then(FlowState::get_action_after_repetition)
    {
        record_action(flow_hash, action, connection.arrival.now);
    }
    let sink = match latest.destination {
        Destination::Service => return None,
        Destination::Nowhere => return Some(SK_DROP),
        Destination::Discard => Sink::Discard,
        Destination::Responder => Sink::Responder,
    };
    // The sinks exist for as long as the program is attached. A failure would fail open.
    let index = sink.get_index(flow.local.is_v4());
    SINKS.redirect_sk_lookup(context, index, BPF_SK_LOOKUP_F_REPLACE.into()).ok()?;
    Some(SK_PASS)
}

#[inline(always)]
fn select_destination(context: &SkLookupContext, connection: &NewConnection) -> Destination {
    let arrival = &connection.arrival;
    let (now, flow_hash) = (arrival.now, arrival.flow_hash);
    let ServiceState { policy, tables, .. } = arrival.service;
    let state = read_state(flow_hash);
    // Recording flows is most of the cost to a healthy service. Without cookies only a refusal
    // needs their history: if an ACK is dropped, its client retransmits it.
    if state.is_none()
        && policy.shared.is_unlimited()
        && !policy.has_flag(flag::SYN_COOKIES)
        && policy.get_shed_outcome().get_verdict() == Verdict::Dropped
    {
        connection.record_outcome(context, arrival.decide_admission());
        return Destination::Service;
    }
    let record_action = |action| record_action(flow_hash, action, now);

    let kind = state.map_or(LookupKind::First, |state| state.classify_lookup(now, policy));
    if matches!(kind, LookupKind::CookieAck | LookupKind::ResponderAck | LookupKind::Ambiguous) {
        record_action(LastAction::Finished);
    }
    let refusal_age = tables.refused.remove_flow(flow_hash, now);
    let is_duplicate = refusal_age.is_some_and(|age| age < REFUSED_SYN_DEDUP_WINDOW);
    let mut outcome = match kind {
        LookupKind::First | LookupKind::Reused if is_duplicate => policy.get_shed_outcome(),
        LookupKind::First | LookupKind::Reused => arrival.decide_admission(),
        LookupKind::Ambiguous => {
            arrival.force_acquire_token();
            Outcome::ADMITTED
        }
        // The responder's listener resets a late segment, and answers a SYN that reuses the port.
        LookupKind::ResponderAck | LookupKind::LateSegment if policy.is_leased(now) => {
            return Destination::Responder;
        }
        _ => return Destination::Service,
    };

    // Where a reset does not end TIME_WAIT, a refused client that meets it would get stale ACKs
    // until its timeout. Steering replaces that socket, and the responder then sends the reset.
    let needs_responder = match outcome.get_verdict() {
        Verdict::Responded => true,
        Verdict::Refused => {
            refusal_age.is_some_and(|age| age < SYN_RETRY_WINDOW) && policy.has_flag(flag::RFC_1337)
        }
        Verdict::Admitted | Verdict::Dropped => false,
    };
    if needs_responder && !arrival.try_acquire_responder() {
        outcome = Outcome::RESPONDER_FULL;
    }
    if !is_duplicate {
        connection.record_outcome(context, outcome);
    }
    match outcome.get_verdict() {
        Verdict::Admitted => {
            match kind {
                LookupKind::Ambiguous => {}
                LookupKind::Reused => record_action(LastAction::Readmitted),
                _ => record_action(LastAction::Admitted),
            }
            Destination::Service
        }
        Verdict::Dropped => Destination::Discard,
        _ if needs_responder => {
            record_action(LastAction::Steered);
            Destination::Responder
        }
        _ => {
            if !is_duplicate {
                tables.refused.record_flow(flow_hash, now);
            }
            Destination::Nowhere
        }
    }
}

/// Keeps the resets that follow this one from being counted as new connections. A SYN passes in
/// their place, so the reset of a connection that passed in that way does not extend the window.
#[inline(always)]
pub fn record_reset(slot: u32, flow: &Flow) {
    let flow_hash = HASH_KEY.load().hash_flow(flow, slot).flow;
    if !read_state(flow_hash).is_some_and(|state| state.has_action(LastAction::Reset)) {
        // SAFETY: the helper takes no arguments.
        record_action(flow_hash, LastAction::Reset, unsafe { bpf_ktime_get_coarse_ns() });
    }
}

#[inline(always)]
fn read_state(flow_hash: u64) -> Option<FlowState> {
    // SAFETY: the value is copied at once, and RCU keeps it until the program ends.
    unsafe { FLOWS.get(&flow_hash) }.copied()
}

#[inline(always)]
fn record_action(flow_hash: u64, action: LastAction, now: Nanos) {
    // Insertion into an LRU map evicts an entry rather than failing.
    let _ = FLOWS.insert(&flow_hash, &FlowState::new(action, now), 0);
}

#[inline(always)]
fn read_flow(lookup: *const bpf_sk_lookup) -> Option<Flow> {
    if read_field!(lookup, protocol) != u32::from(TCP) {
        return None;
    }
    let (remote, local) = read_addresses!(lookup, (remote_ip4, local_ip4), (remote_ip6, local_ip6));
    Some(Flow {
        remote,
        local,
        remote_port: u16::from_be(read_field!(lookup, remote_port)),
        local_port: read_field!(lookup, local_port) as u16,
    })
}

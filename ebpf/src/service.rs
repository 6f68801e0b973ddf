//! Resolves a flow to its service's map entries, and records the outcome.

use core::net::{Ipv4Addr, Ipv6Addr};

use aya_ebpf::{EbpfContext, helpers::bpf_ktime_get_coarse_ns, maps::lpm_trie::Key};
use aya_log_ebpf::info;
use connshed_common::{
    SECOND,
    admission::{Arrival, ServiceState},
    bucket::RateLimit,
    clamp_index,
    counters::{Outcome, Verdict},
    flow::{Address, Flow},
    policy::{self, ORDINARY, flag},
    route::{ClassKey, Hook, Route},
};

use crate::maps::*;

const LOG_RATE: RateLimit = RateLimit { interval: SECOND / 10, depth: SECOND };

/// A new connection to a protected service.
pub struct NewConnection<'a> {
    pub arrival: Arrival<'static>,
    flow: &'a Flow,
}

impl<'a> NewConnection<'a> {
    #[inline(always)]
    pub fn find_service(hook: Hook, flow: &'a Flow) -> Option<Self> {
        let (tables, key) = (TABLES.get(0)?, HASH_KEY.load());
        let route = Route::new(hook, flow.local, flow.local_port);
        let look_up = || {
            find_slot(route, hook != Hook::Xdp)
                .filter(|_| hook != Hook::SkLookup || is_local_destination(flow))
        };
        let slot =
            tables.routes.get_or_insert_slot(&route, key, *ROUTE_GENERATION.get(0)?, look_up)?;
        if is_own_connection(flow) {
            return None;
        }
        let policy = POLICIES.get(slot)?;
        let class =
            if policy.has_flag(flag::CLASSES) { find_class(slot, flow.remote) } else { ORDINARY };
        // SAFETY: the helper takes no arguments.
        let now = unsafe { bpf_ktime_get_coarse_ns() };
        let (buckets, requests) = (BUCKETS.get(slot)?, REQUESTS.get(slot)?);
        let service = ServiceState { slot, policy, buckets, requests, tables };
        Some(Self { arrival: Arrival::new(now, flow, key, class, service), flow })
    }

    /// Counts what the hook did with the connection.
    #[inline(always)]
    pub fn record_outcome(&self, context: &impl EbpfContext, outcome: Outcome) {
        let Arrival { now, class, service: ServiceState { slot, tables, .. }, .. } = self.arrival;
        if let Some(counters) = COUNTERS.get_ptr_mut(slot) {
            // SAFETY: the value is this CPU's own, and hooks run with soft interrupts disabled.
            unsafe { &mut *counters }.count_outcome(class, outcome);
        }
        if outcome.get_verdict() == Verdict::Admitted && outcome != Outcome::WOULD_SHED {
            return;
        }
        if let Some(sample) = SHED_SAMPLES.get(slot) {
            self.arrival.record_shed(outcome, sample);
        }
        if LOG_SHED.load() != 0 && tables.log.try_acquire(now, LOG_RATE, 0) {
            log_shed(context, self.flow);
        }
    }
}

/// Looks up `route`, and then, if `matches_wildcard`, the route for any local address.
#[inline(always)]
pub fn find_slot(route: Route, matches_wildcard: bool) -> Option<u32> {
    // SAFETY: the value is copied at once, and RCU keeps it until the program ends.
    let look_up = |route: Route| unsafe { ROUTES.get(&route) }.copied();
    match look_up(route) {
        None if matches_wildcard => look_up(Route { address: Address::ANY, ..route }),
        exact => exact,
    }
}

/// Netfilter's `socket` match and `bpf_sk_lookup_tcp` also run sk_lookup, for forwarded packets.
#[inline(always)]
fn is_local_destination(flow: &Flow) -> bool {
    LOCAL_NETWORKS.get(&Key::new(ClassKey::BITS, ClassKey::new(0, flow.local))).is_some()
        || ROUTES.get_ptr(&Route::for_transparent_port(flow.local_port)).is_some()
}

#[inline(always)]
pub fn find_class(slot: u32, source: Address) -> usize {
    let key = Key::new(ClassKey::BITS, ClassKey::new(slot, source));
    clamp_index::<{ policy::CLASSES }>(CLASSES.get(&key).map_or(ORDINARY, |&class| class as usize))
}

/// Whether the agent made the connection. It binds to the address that it connects to.
#[inline(always)]
pub fn is_own_connection(flow: &Flow) -> bool {
    flow.remote == flow.local && OWN_PORTS.get_ptr(&flow.remote_port).is_some()
}

#[inline(always)]
fn log_shed(context: &impl EbpfContext, flow: &Flow) {
    let (from, to) = (flow.remote_port, flow.local_port);
    if flow.remote.is_v4() {
        let source = Ipv4Addr::from(flow.remote.0[3].to_ne_bytes());
        info!(context, "shed a connection from {:i}:{} to port {}", source, from, to);
    } else {
        // SAFETY: any sixteen bytes are an address.
        let source =
            Ipv6Addr::from(unsafe { core::mem::transmute::<[u32; 4], [u8; 16]>(flow.remote.0) });
        info!(context, "shed a connection from [{:i}]:{} to port {}", source, from, to);
    }
}

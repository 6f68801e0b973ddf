//! Request accounting, on the ingress and egress hooks of the listener's cgroup. It passes every
//! packet unless `delay-requests` is set.

use core::ptr;

use aya_ebpf::{
    EbpfContext,
    bindings::{
        __sk_buff, BPF_F_CURRENT_NETNS, BPF_SK_STORAGE_GET_F_CREATE, BPF_TCP_ESTABLISHED,
        BPF_TCP_LISTEN, bpf_sock, bpf_tcp_sock,
    },
    helpers::{
        bpf_ktime_get_ns, bpf_sk_fullsock, bpf_sk_lookup_udp, bpf_sk_release, bpf_sk_storage_get,
        bpf_tcp_sock,
    },
    macros::cgroup_skb,
    programs::SkBuffContext,
};
use connshed_common::{
    flow::{Address, Flow},
    policy::{EXEMPT, flag},
    requests::{Connection, Segment, Tracker},
    route::Route,
};

use crate::{
    context::{SkbBytes, read_addresses, read_field},
    maps::{ANCHOR_PORT, CONNECTIONS, POLICIES, PORTS, REQUESTS, ROUTE_GENERATION},
    service::{find_class, find_slot, is_own_connection},
    sk_lookup::record_reset,
};

const PASS: i32 = 1;
const DROP: i32 = 0;
/// In `Connection::route`: the socket belongs to no protected service.
const NO_SLOT: u32 = u32::MAX;
/// The whole of `Connection::route` on the agent's own listeners, and so on their connections.
const EXCLUDED: u64 = u64::MAX;

#[cgroup_skb(ingress)]
fn connshed_in(context: SkBuffContext) -> i32 {
    observe_ingress(&context).unwrap_or(PASS)
}

#[cgroup_skb(egress)]
fn connshed_out(context: SkBuffContext) -> i32 {
    observe_egress(&context);
    PASS
}

#[inline(always)]
fn observe_ingress(context: &SkBuffContext) -> Option<i32> {
    let socket = Socket::from_context(context)?;
    let packet = SkbBytes(context);
    let segment =
        Segment::parse(&packet, context.len() as usize, read_field!(socket.tcp, rcv_nxt))?;
    if segment.is_pure_ack() {
        return None;
    }
    let connection = socket.get_connection(segment.payload_length > 0)?;
    let slot = socket.resolve_slot(context, connection)?;
    let (tracker, policy) = (build_tracker(connection, slot)?, POLICIES.get(slot)?);
    let is_exempt =
        || policy.has_flag(flag::CLASSES) && find_class(slot, socket.read_flow().remote) == EXEMPT;
    if tracker.should_delay(&segment, policy, is_exempt) {
        return Some(DROP);
    }
    tracker.observe_inbound(&segment);
    if segment.is_reset {
        record_reset(slot, &socket.read_flow());
    }
    None
}

#[inline(always)]
fn observe_egress(context: &SkBuffContext) -> Option<()> {
    let socket = Socket::from_context(context)?;
    let packet = SkbBytes(context);
    let segment =
        Segment::parse(&packet, context.len() as usize, read_field!(socket.tcp, snd_nxt))?;
    if segment.is_pure_ack() && read_field!(socket.tcp, data_segs_out) != 0 {
        return None;
    }
    let may_have_request = read_field!(socket.tcp, data_segs_in) != 0
        && read_field!(socket.common, state) == BPF_TCP_ESTABLISHED;
    let connection = socket.get_connection(may_have_request)?;
    let is_new = connection.route.load() == 0;
    let tracker = build_tracker(connection, socket.resolve_slot(context, connection)?)?;
    match (is_new, segment.is_pure_ack()) {
        // Payload on the last ACK of the handshake is filtered against the listener, so ingress
        // has missed it. That is every first request with `TCP_DEFER_ACCEPT`.
        (true, true) => tracker.start_request(),
        (true, false) => tracker.stats.untimed.add(u64::from(segment.payload_length > 0)),
        (false, _) => tracker.observe_outbound(&segment),
    }
    Some(())
}

#[inline(always)]
fn build_tracker(connection: &Connection, slot: u32) -> Option<Tracker<'_>> {
    // SAFETY: the helper takes no arguments.
    Some(Tracker { connection, stats: REQUESTS.get(slot)?, now: unsafe { bpf_ktime_get_ns() } })
}

/// A connected TCP socket whose local port is protected in the agent's namespace. The socket itself
/// may be in another namespace.
struct Socket {
    common: *mut bpf_sock,
    tcp: *mut bpf_tcp_sock,
}

impl Socket {
    #[inline(always)]
    fn from_context(context: &SkBuffContext) -> Option<Self> {
        let skb: *const __sk_buff = context.as_ptr().cast();
        let port = read_field!(skb, local_port);
        if PORTS.get(port / u64::BITS)? >> (port % u64::BITS) & 1 == 0 {
            return None;
        }
        let filter_null = |socket: *mut bpf_sock| (!socket.is_null()).then_some(socket);
        let socket = filter_null(read_field!(skb, __bindgen_anon_2.sk))?;
        // SAFETY: the pointer is the kernel's, and not null.
        let common = filter_null(unsafe { bpf_sk_fullsock(socket) })?;
        // SAFETY: as above.
        let tcp = unsafe { bpf_tcp_sock(common) };
        (!tcp.is_null() && read_field!(common, state) != BPF_TCP_LISTEN)
            .then_some(Self { common, tcp })
    }

    #[inline(always)]
    fn get_connection(&self, should_create: bool) -> Option<&'static Connection> {
        get_storage(self.common, u64::from(should_create) * u64::from(BPF_SK_STORAGE_GET_F_CREATE))
    }

    /// Returns the socket's service, which is cached until the routes change.
    #[inline(always)]
    fn resolve_slot(&self, context: &SkBuffContext, connection: &Connection) -> Option<u32> {
        let (generation, cached) = (*ROUTE_GENERATION.get(0)?, connection.route.load());
        let mut slot = cached as u32;
        if (cached >> 32) as u32 != generation && cached != EXCLUDED {
            let flow = self.read_flow();
            slot = find_slot(Route::for_accounting(flow.local, flow.local_port), true)
                .filter(|_| !is_own_connection(&flow) && is_in_own_namespace(context))
                .unwrap_or(NO_SLOT);
            connection.route.store(u64::from(generation) << 32 | u64::from(slot));
        }
        (slot != NO_SLOT).then_some(slot)
    }

    #[inline(always)]
    fn read_flow(&self) -> Flow {
        let (remote, local) = read_addresses!(self.common, (dst_ip4, src_ip4), (dst_ip6, src_ip6));
        Flow {
            remote,
            local,
            remote_port: u16::from_be(read_field!(self.common, dst_port)),
            local_port: read_field!(self.common, src_port) as u16,
        }
    }
}

#[inline(always)]
fn get_storage(socket: *mut bpf_sock, flags: u64) -> Option<&'static Connection> {
    let map = ptr::from_ref(&CONNECTIONS).cast_mut().cast();
    // SAFETY: the socket is the kernel's, and its storage lives until the program ends.
    unsafe {
        bpf_sk_storage_get(map, socket.cast(), ptr::null_mut(), flags).cast::<Connection>().as_ref()
    }
}

/// A cgroup spans network namespaces, and this hook has no namespace cookie before Linux 6.15. So
/// the agent binds a UDP socket in the service's namespace and gives it storage in this map. A
/// lookup in the packet's namespace finds that socket only if the namespaces are the same.
#[inline(always)]
fn is_in_own_namespace(context: &SkBuffContext) -> bool {
    const LOOPBACK: u32 = 0x7f00_0001_u32.to_be();
    let port = u32::from(ANCHOR_PORT.load().to_be());
    // The IPv4 form of `bpf_sock_tuple`: source, destination, and both ports.
    let mut tuple = [LOOPBACK, LOOPBACK, port << 16 | port];
    // SAFETY: the tuple has the given size, and the reference is released before returning.
    unsafe {
        let anchor = bpf_sk_lookup_udp(
            context.as_ptr(),
            tuple.as_mut_ptr().cast(),
            size_of_val(&tuple) as u32,
            BPF_F_CURRENT_NETNS as u64,
            0,
        );
        if anchor.is_null() {
            return false;
        }
        let is_own = get_storage(anchor, 0).is_some();
        bpf_sk_release(anchor.cast());
        is_own
    }
}

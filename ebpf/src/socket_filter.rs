//! Drops SYNs on the service's own listeners. Linux 5.12, for the atomics.

use aya_ebpf::{
    EbpfContext,
    bindings::bpf_hdr_start_off::BPF_HDR_START_NET,
    helpers::{bpf_get_socket_cookie, bpf_skb_load_bytes_relative},
    macros::socket_filter,
    programs::SkBuffContext,
};
use connshed_common::{
    counters::Verdict,
    flow::Flow,
    packet::{self, Bytes},
    route::Hook,
};

use crate::{context::SkbBytes, maps::CONNSHED_SOCKS, service::NewConnection};

/// A filter answers with the number of bytes to keep.
const KEEP_ALL: i64 = u32::MAX as i64;
const DROP: i64 = 0;

#[socket_filter]
fn connshed_filter(context: SkBuffContext) -> i64 {
    handle_packet(&context).unwrap_or(KEEP_ALL)
}

#[inline(always)]
fn handle_packet(context: &SkBuffContext) -> Option<i64> {
    let (remote_port, local_port) = packet::read_syn_ports(&SkbBytes(context), 0)?;
    // Accepted sockets inherit the filter, but they have cookies of their own.
    // SAFETY: the context is the kernel's.
    CONNSHED_SOCKS.get_ptr(&unsafe { bpf_get_socket_cookie(context.as_ptr()) })?;
    let (remote, local) = packet::read_addresses(&Packet(context), 0)?;
    let flow = Flow { remote, local, remote_port, local_port };
    let connection = NewConnection::find_service(Hook::SocketFilter, &flow)?;
    let outcome = connection.arrival.decide_admission();
    connection.record_outcome(context, outcome);
    (outcome.get_verdict() != Verdict::Admitted).then_some(DROP)
}

/// From the IP header on.
struct Packet<'a>(&'a SkBuffContext);

impl Bytes for Packet<'_> {
    #[inline(always)]
    fn read_array<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        let to = bytes.as_mut_ptr().cast();
        // SAFETY: `to` has room for `N` bytes.
        let error = unsafe {
            bpf_skb_load_bytes_relative(
                self.0.as_ptr(),
                offset as u32,
                to,
                N as u32,
                BPF_HDR_START_NET,
            )
        };
        (error == 0).then_some(bytes)
    }
}

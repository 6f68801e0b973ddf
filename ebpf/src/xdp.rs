//! Sheds in the driver, before the kernel has spent anything on the packet. Linux 5.18, for `frags`.

use aya_ebpf::{
    bindings::xdp_action::{XDP_DROP, XDP_PASS, XDP_TX},
    helpers::bpf_xdp_adjust_tail,
    macros::xdp,
    programs::XdpContext,
};
use connshed_common::{
    counters::Verdict,
    packet::{self, Bytes, IPV4_HEADER, IPV6_HEADER, MAX_SYN_LENGTH, Syn, TCP_HEADER},
    reset::{self, Reset},
    route::Hook,
};

use crate::{maps::LOCAL_MACS, service::NewConnection};

#[xdp(frags)]
fn connshed_xdp(context: XdpContext) -> u32 {
    handle_packet(&context).unwrap_or(XDP_PASS)
}

#[inline(always)]
fn handle_packet(context: &XdpContext) -> Option<u32> {
    let frame = Frame { start: context.data(), end: context.data_end() };
    let syn = frame.hide_offsets_from_verifier(packet::parse_syn(&frame)?)?;
    let connection = NewConnection::find_service(Hook::Xdp, &syn.flow)?;
    if packet::is_mptcp_join(&frame, syn.tcp) {
        return None;
    }
    let outcome = connection.arrival.decide_admission();
    let action = match outcome.get_verdict() {
        Verdict::Admitted => XDP_PASS,
        Verdict::Dropped => XDP_DROP,
        Verdict::Refused | Verdict::Responded => send_reset(context, &syn)?,
    };
    connection.record_outcome(context, outcome);
    Some(action)
}

/// Rewrites the SYN into its reset, in place.
#[inline(always)]
fn send_reset(context: &XdpContext, syn: &Syn) -> Option<u32> {
    let frame = Frame { start: context.data(), end: context.data_end() };
    let (to, from) = (frame.read_array::<6>(0)?, frame.read_array::<6>(6)?);
    if LOCAL_MACS.get_ptr(&to).is_none() || !reset::is_valid_syn(&frame, syn) {
        return None;
    }
    let reset = Reset::new(&frame, syn)?;
    let tcp = if syn.flow.remote.is_v4() {
        frame.write_value(syn.ip, reset.build_ipv4_header())?;
        syn.ip + IPV4_HEADER
    } else {
        frame.write_value(syn.ip, reset.build_ipv6_header())?;
        syn.ip + IPV6_HEADER
    };
    frame.write_value(tcp, reset.build_tcp_header())?;
    frame.write_value(0, [from, to])?;
    let excess = (syn.tcp + syn.segment).wrapping_sub(tcp + TCP_HEADER);
    // SAFETY: the context is the kernel's, and the frame is not touched again. Should trimming
    // fail, the receiver takes the rest for padding.
    unsafe { bpf_xdp_adjust_tail(context.ctx, (excess as i32).wrapping_neg()) };
    Some(XDP_TX)
}

struct Frame {
    start: usize,
    end: usize,
}

impl Frame {
    /// Makes the verifier forget what it knows of the offsets. It then walks the rest of the
    /// program once, and not once for each way through the headers, which is too many for Linux 6.1.
    #[inline(always)]
    fn hide_offsets_from_verifier(&self, syn: Syn) -> Option<Syn> {
        let unknown = self.read_word(0)? as usize;
        let hide_offset = |mut offset: usize| {
            // SAFETY: arithmetic on registers only, which leaves the value as it was.
            unsafe {
                core::arch::asm!("{0} ^= {1}", "{0} ^= {1}", inout(reg) offset, in(reg) unknown, options(pure, nomem, nostack));
            }
            offset
        };
        Some(Syn {
            ip: hide_offset(syn.ip),
            tcp: hide_offset(syn.tcp),
            segment: hide_offset(syn.segment),
            ..syn
        })
    }

    /// In assembly because LLVM merges and reorders comparisons until the verifier can no longer
    /// tie them to the access.
    #[inline(always)]
    fn get_pointer<T>(&self, offset: usize) -> Option<*mut T> {
        let pointer: usize;
        // SAFETY: arithmetic on registers only.
        unsafe {
            core::arch::asm!(
                "{pointer} = 0",
                "if {offset} > {longest} goto 2f",
                "{past} = {start}",
                "{past} += {offset}",
                "{past} += {size}",
                "if {past} > {end} goto 2f",
                "{pointer} = {past}",
                "{pointer} += -{size}",
                "2:",
                pointer = out(reg) pointer,
                past = out(reg) _,
                offset = in(reg) offset,
                start = in(reg) self.start,
                end = in(reg) self.end,
                longest = const MAX_SYN_LENGTH,
                size = const size_of::<T>(),
                options(pure, nomem, nostack),
            );
        }
        (pointer != 0).then_some(pointer as *mut T)
    }

    #[inline(always)]
    fn read_value<T>(&self, offset: usize) -> Option<T> {
        // SAFETY: `get_pointer` checked the bounds, and the verifier checks the alignment.
        self.get_pointer::<T>(offset).map(|pointer| unsafe { pointer.read() })
    }

    #[inline(always)]
    fn write_value<T>(&self, offset: usize, value: T) -> Option<()> {
        // SAFETY: `get_pointer` checked the bounds.
        self.get_pointer::<T>(offset).map(|pointer| unsafe { pointer.write(value) })
    }
}

/// LLVM would assemble words from single bytes. Where the CPU cannot load them unaligned, the
/// verifier rejects the program instead.
impl Bytes for Frame {
    #[inline(always)]
    fn read_array<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.read_value(offset)
    }

    #[inline(always)]
    fn read_word(&self, offset: usize) -> Option<u32> {
        self.read_value(offset)
    }

    #[inline(always)]
    fn read_be16(&self, offset: usize) -> Option<u16> {
        self.read_value(offset).map(u16::from_be)
    }
}

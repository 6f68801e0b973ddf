//! The reset that refuses a SYN in XDP, and the checks that the kernel would have made before
//! sending one.

use crate::{
    flow::{Address, Flow},
    packet::{
        self, ACK, Bytes, IPV4_HEADER, IPV6_HEADER, MAX_SYN_LENGTH, RST, Syn, TCP, TCP_HEADER,
    },
};

const HOP_LIMIT: u32 = 64;

/// Whether the kernel's own TCP would have seen this SYN, as far as the packet alone can tell.
#[inline(always)]
pub fn is_valid_syn(frame: &(impl Bytes + ?Sized), syn: &Syn) -> bool {
    is_plausible_source(&syn.flow)
        && has_valid_ip_header(frame, syn)
        && has_valid_tcp_checksum(frame, syn)
}

/// The martians of `ip_route_input_slow` and `ip6_rcv_core`.
#[inline(always)]
fn is_plausible_source(flow: &Flow) -> bool {
    let [a, b, c, d] = flow.remote.0.map(u32::from_be);
    let is_martian = if flow.remote.is_v4() {
        matches!(d >> 24, 0 | 127 | 224..=239) || d == u32::MAX
    } else {
        a >> 24 == 0xff || a | b | c == 0 && d <= 1
    };
    !is_martian && flow.remote != flow.local
}

#[inline(always)]
fn has_valid_ip_header(frame: &(impl Bytes + ?Sized), syn: &Syn) -> bool {
    if !syn.flow.remote.is_v4() {
        return packet::skip_extension_headers(frame, syn.ip, |at, end| {
            check_options_skippable(frame, at, end)
        })
        .is_some();
    }
    let is_source_route = |kind, _| matches!(kind, 131 | 137);
    packet::has_option(frame, syn.ip + IPV4_HEADER, syn.tcp, is_source_route) == Some(false)
        && sum_bytes::<60>(frame, syn.ip, syn.tcp - syn.ip)
            .is_some_and(|sum| fold_checksum(sum) == 0xffff)
}

/// An IPv6 option with either of its top two bits set requires a host that does not recognise it to
/// discard the packet (`ip6_tlvopt_unknown`).
#[inline(always)]
fn check_options_skippable(frame: &(impl Bytes + ?Sized), mut at: usize, end: usize) -> Option<()> {
    /// `net.ipv6.max_dst_opts_number`.
    const OPTIONS: usize = 8;
    for _ in 0..OPTIONS {
        if at >= end {
            break;
        }
        at += match frame.read_array(at)? {
            [0, _] => 1,
            [..0x40, length] => 2 + usize::from(length),
            _ => return None,
        };
    }
    (at == end).then_some(())
}

/// A sender on the same machine leaves the checksum for a NIC to finish, so across a veth or from
/// a virtual machine the field holds only the pseudo-header's sum (`CHECKSUM_PARTIAL`).
#[inline(always)]
fn has_valid_tcp_checksum(frame: &(impl Bytes + ?Sized), syn: &Syn) -> bool {
    let pseudo = sum_pseudo_header(&syn.flow, syn.segment);
    frame.read_be16(syn.tcp + 16).is_some_and(|field| field.to_be() == fold_checksum(pseudo))
        || sum_bytes::<MAX_SYN_LENGTH>(frame, syn.tcp, syn.segment)
            .is_some_and(|sum| fold_checksum(sum + pseudo) == 0xffff)
}

/// The Internet checksum is the same in either byte order, so words are summed without conversion.
#[inline(always)]
fn sum_bytes<const MAX_LENGTH: usize>(
    frame: &(impl Bytes + ?Sized),
    at: usize,
    length: usize,
) -> Option<u64> {
    let mut sum = 0;
    let tail = at + (length & !3);
    if length & 2 != 0 {
        sum += u64::from(u16::from_ne_bytes(frame.read_array(tail)?));
    }
    if length & 1 != 0 {
        sum += u64::from(u16::from_ne_bytes([frame.read_u8(tail + (length & 2))?, 0]));
    }
    for word in 0..MAX_LENGTH / 4 {
        if word >= length / 4 {
            break;
        }
        sum += u64::from(frame.read_word(at + word * 4)?);
    }
    Some(sum)
}

#[inline(always)]
fn sum_words<const N: usize>(words: [u32; N]) -> u64 {
    words.into_iter().map(u64::from).sum()
}

#[inline(always)]
fn fold_checksum(mut sum: u64) -> u16 {
    for _ in 0..4 {
        sum = (sum & 0xffff) + (sum >> 16);
    }
    sum as u16
}

/// The `ffff` of a mapped address is a zero in ones' complement, so one sum serves both families.
#[inline(always)]
fn sum_pseudo_header(flow: &Flow, segment: usize) -> u64 {
    sum_words(flow.remote.0)
        + sum_words(flow.local.0)
        + sum_words([u32::from(TCP).to_be(), (segment as u32).to_be()])
}

/// Adds the checksum to the word at `index`, in its first half or its second.
#[inline(always)]
fn insert_checksum(mut header: [u32; 5], index: usize, half: usize, extra: u64) -> [u32; 5] {
    let checksum = u16::from_be(!fold_checksum(sum_words(header) + extra));
    header[index] |= (u32::from(checksum) << (16 * (1 - half))).to_be();
    header
}

/// The reply to a [`Syn`], as words in network byte order, to be written where its IP header was.
/// It is never longer than the SYN.
pub struct Reset<'a> {
    flow: &'a Flow,
    acknowledged: u32,
}

impl<'a> Reset<'a> {
    /// Acknowledges the SYN and any Fast Open payload, as `tcp_v4_send_reset` does.
    #[inline(always)]
    pub fn new(frame: &(impl Bytes + ?Sized), syn: &'a Syn) -> Option<Self> {
        let payload = syn.segment.wrapping_sub(packet::read_tcp_header_length(frame, syn.tcp)?);
        let sequence = u32::from_be(frame.read_word(syn.tcp + 4)?);
        Some(Self {
            flow: &syn.flow,
            acknowledged: sequence.wrapping_add(payload as u32).wrapping_add(1),
        })
    }

    #[inline(always)]
    pub fn build_ipv4_header(&self) -> [u32; IPV4_HEADER / 4] {
        const DONT_FRAGMENT: u32 = 0x4000;
        let header = [
            (0x4500_0000 | (IPV4_HEADER + TCP_HEADER) as u32).to_be(),
            DONT_FRAGMENT.to_be(),
            (HOP_LIMIT << 24 | u32::from(TCP) << 16).to_be(),
            self.flow.local.0[3],
            self.flow.remote.0[3],
        ];
        insert_checksum(header, 2, 1, 0)
    }

    #[inline(always)]
    pub fn build_ipv6_header(&self) -> [u32; IPV6_HEADER / 4] {
        let (Address([a, b, c, d]), Address([e, f, g, h])) = (self.flow.local, self.flow.remote);
        let lengths = (TCP_HEADER as u32) << 16 | u32::from(TCP) << 8 | HOP_LIMIT;
        [0x6000_0000_u32.to_be(), lengths.to_be(), a, b, c, d, e, f, g, h]
    }

    #[inline(always)]
    pub fn build_tcp_header(&self) -> [u32; TCP_HEADER / 4] {
        let header = [
            (u32::from(self.flow.local_port) << 16 | u32::from(self.flow.remote_port)).to_be(),
            0,
            self.acknowledged.to_be(),
            (0x5000_0000 | u32::from(RST | ACK) << 16).to_be(),
            0,
        ];
        insert_checksum(header, 4, 0, sum_pseudo_header(self.flow, TCP_HEADER))
    }
}

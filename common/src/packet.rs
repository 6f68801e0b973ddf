//! Finds the SYN of a new connection in a frame. Any other frame, or one that cannot be read,
//! gives `None`, and the hooks pass it.

use crate::flow::{Address, Flow};

/// Bytes that can be read at any offset, in whatever way the hook allows.
pub trait Bytes {
    fn read_array<const N: usize>(&self, offset: usize) -> Option<[u8; N]>;

    /// Reads a word and leaves it in network byte order.
    #[inline(always)]
    fn read_word(&self, offset: usize) -> Option<u32> {
        self.read_array(offset).map(u32::from_ne_bytes)
    }

    #[inline(always)]
    fn read_be16(&self, offset: usize) -> Option<u16> {
        self.read_array(offset).map(u16::from_be_bytes)
    }

    #[inline(always)]
    fn read_u8(&self, offset: usize) -> Option<u8> {
        self.read_array(offset).map(|[byte]| byte)
    }
}

impl Bytes for [u8] {
    fn read_array<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.get(offset..)?.first_chunk().copied()
    }
}

pub const IPV4_HEADER: usize = 20;
pub const IPV6_HEADER: usize = 40;
pub const TCP_HEADER: usize = 20;
pub const TCP: u8 = 6;

pub const VLAN_TAGS: usize = 2;
pub const EXTENSION_HEADERS: usize = 6;
/// A longer packet is not a plain SYN: Fast Open carries at most one segment.
pub const MAX_SYN_LENGTH: usize = 1600;

pub const FIN: u8 = 0x01;
pub const SYN: u8 = 0x02;
pub const RST: u8 = 0x04;
pub const ACK: u8 = 0x10;

const HOP_BY_HOP: u8 = 0;
const ROUTING: u8 = 43;
const DESTINATION_OPTIONS: u8 = 60;

/// A new connection's first packet, and the offsets of its headers in the frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Syn {
    pub flow: Flow,
    pub ip: usize,
    pub tcp: usize,
    /// The length of the TCP header and its payload.
    pub segment: usize,
}

/// Parses an Ethernet frame.
#[inline(always)]
pub fn parse_syn(frame: &(impl Bytes + ?Sized)) -> Option<Syn> {
    let mut ip = 14;
    let mut ether_type = frame.read_be16(12)?;
    for _ in 0..VLAN_TAGS {
        if !matches!(ether_type, 0x8100 | 0x88a8) {
            break;
        }
        ether_type = frame.read_be16(ip + 2)?;
        ip += 4;
    }
    let (version, (tcp, end)) = match ether_type {
        0x0800 => (4, parse_ipv4(frame, ip)?),
        0x86dd => (6, parse_ipv6(frame, ip)?),
        _ => return None,
    };
    let (remote_port, local_port) = read_syn_ports(frame, tcp)?;
    let segment = end.checked_sub(tcp)?;
    if frame.read_u8(ip)? >> 4 != version
        || segment < read_tcp_header_length(frame, tcp)?
        || end > MAX_SYN_LENGTH
    {
        return None;
    }
    frame.read_u8(end - 1)?;
    let (remote, local) = read_addresses(frame, ip)?;
    let flow = Flow { remote, local, remote_port, local_port };
    // An IPv6 packet between mapped addresses is not the IPv4 connection that it looks like.
    (remote.is_v4() == (version == 4) && local.is_v4() == (version == 4)).then_some(Syn {
        flow,
        ip,
        tcp,
        segment,
    })
}

/// Where the TCP header starts and the packet ends.
#[inline(always)]
fn parse_ipv4(frame: &(impl Bytes + ?Sized), ip: usize) -> Option<(usize, usize)> {
    let length = usize::from(frame.read_u8(ip)? & 0xf) * 4;
    let is_fragment = frame.read_be16(ip + 6)? & 0x3fff != 0;
    if frame.read_u8(ip + 9)? != TCP || is_fragment || length < IPV4_HEADER {
        return None;
    }
    Some((ip + length, ip + usize::from(frame.read_be16(ip + 2)?)))
}

#[inline(always)]
fn parse_ipv6(frame: &(impl Bytes + ?Sized), ip: usize) -> Option<(usize, usize)> {
    let tcp = skip_extension_headers(frame, ip, |_, _| Some(()))?;
    Some((tcp, ip + IPV6_HEADER + usize::from(frame.read_be16(ip + 4)?)))
}

/// Walks to the TCP header, giving `options` the start and end of each header's options.
#[inline(always)]
pub(crate) fn skip_extension_headers(
    frame: &(impl Bytes + ?Sized),
    ip: usize,
    mut options: impl FnMut(usize, usize) -> Option<()>,
) -> Option<usize> {
    let mut next = frame.read_u8(ip + 6)?;
    let mut at = ip + IPV6_HEADER;
    for index in 0..EXTENSION_HEADERS {
        if next == TCP {
            break;
        }
        let [following, length, _, segments_left] = frame.read_array(at)?;
        let end = at + 8 + usize::from(length) * 8;
        match next {
            HOP_BY_HOP if index == 0 => options(at + 2, end)?,
            DESTINATION_OPTIONS => options(at + 2, end)?,
            // With segments left, this host is only an intermediate hop.
            ROUTING if segments_left == 0 => {}
            _ => return None,
        }
        (next, at) = (following, end);
    }
    (next == TCP).then_some(at)
}

/// The source and destination of the IP header at `ip`.
#[inline(always)]
pub fn read_addresses(frame: &(impl Bytes + ?Sized), ip: usize) -> Option<(Address, Address)> {
    if frame.read_u8(ip)? >> 4 == 4 {
        return Some((
            Address::from_v4(frame.read_word(ip + 12)?),
            Address::from_v4(frame.read_word(ip + 16)?),
        ));
    }
    Some((read_address(frame, ip + 8)?, read_address(frame, ip + 24)?))
}

#[inline(always)]
fn read_address(frame: &(impl Bytes + ?Sized), at: usize) -> Option<Address> {
    Some(Address([
        frame.read_word(at)?,
        frame.read_word(at + 4)?,
        frame.read_word(at + 8)?,
        frame.read_word(at + 12)?,
    ]))
}

/// The source and destination port, if the TCP header at `tcp` asks for a connection. Only the
/// flags that `tcp_rcv_state_process` looks at matter, so an ECN SYN is a SYN.
#[inline(always)]
pub fn read_syn_ports(frame: &(impl Bytes + ?Sized), tcp: usize) -> Option<(u16, u16)> {
    if frame.read_u8(tcp + 13)? & (SYN | ACK | RST | FIN) != SYN {
        return None;
    }
    Some((frame.read_be16(tcp)?, frame.read_be16(tcp + 2)?))
}

#[inline(always)]
pub(crate) fn read_tcp_header_length(frame: &(impl Bytes + ?Sized), tcp: usize) -> Option<usize> {
    Some(usize::from(frame.read_u8(tcp + 12)? >> 4) * 4).filter(|&length| length >= TCP_HEADER)
}

/// Whether the SYN adds a subflow to an established MPTCP connection.
#[inline(always)]
pub fn is_mptcp_join(frame: &(impl Bytes + ?Sized), tcp: usize) -> bool {
    const MPTCP: u8 = 30;
    const MP_JOIN: u8 = 1;
    let end = tcp + read_tcp_header_length(frame, tcp).unwrap_or(TCP_HEADER);
    let is_join =
        |kind, at| kind == MPTCP && frame.read_u8(at + 2).is_some_and(|byte| byte >> 4 == MP_JOIN);
    has_option(frame, tcp + TCP_HEADER, end, is_join) == Some(true)
}

/// Searches IPv4 or TCP options, which share a format. `None` if they are malformed.
#[inline(always)]
pub(crate) fn has_option(
    frame: &(impl Bytes + ?Sized),
    mut at: usize,
    end: usize,
    predicate: impl Fn(u8, usize) -> bool,
) -> Option<bool> {
    /// Counting padding, more than any stack sends.
    const OPTIONS: usize = 12;
    for _ in 0..OPTIONS {
        if at >= end {
            break;
        }
        match frame.read_u8(at)? {
            0 => return Some(false),
            1 => at += 1,
            kind if predicate(kind, at) => return Some(true),
            _ => at += usize::from(frame.read_u8(at + 1).filter(|&length| length >= 2)?),
        }
    }
    (at <= end).then_some(false)
}

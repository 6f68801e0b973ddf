//! The parts of a TCP segment that request accounting reads.

use crate::packet::{self, Bytes, FIN, IPV4_HEADER, RST, SYN, TCP_HEADER};

/// A segment that starts further ahead of the expected sequence number is outside the receive
/// window. The ingress hook runs before TCP makes that check.
const MAX_WINDOW: u32 = 1 << 26;

/// A TCP segment that is not a retransmission.
pub struct Segment<'a, B: ?Sized> {
    packet: &'a B,
    payload_offset: usize,
    pub payload_length: usize,
    /// It starts at the expected sequence number, so its payload follows the previous segment's.
    pub is_in_order: bool,
    pub is_fin: bool,
    pub is_reset: bool,
}

impl<'a, B: Bytes + ?Sized> Segment<'a, B> {
    /// Parses an IP packet of `packet_length` bytes on a TCP socket. `next_sequence` is the
    /// socket's `rcv_nxt` for an inbound packet, and its `snd_nxt` for an outbound one.
    #[inline(always)]
    pub fn parse(packet: &'a B, packet_length: usize, next_sequence: u32) -> Option<Self> {
        let first_byte = packet.read_u8(0)?;
        let tcp = match first_byte >> 4 {
            4 => (usize::from(first_byte & 0xf) * 4).max(IPV4_HEADER),
            _ => packet::skip_extension_headers(packet, 0, |_, _| Some(()))?,
        };
        let [a, b, c, d, _, _, _, _, data_offset, flags] = packet.read_array(tcp + 4)?;
        let payload_offset = tcp + (usize::from(data_offset >> 4) * 4).max(TCP_HEADER);
        let distance = u32::from_be_bytes([a, b, c, d]).wrapping_sub(next_sequence);
        (distance < MAX_WINDOW && flags & SYN == 0).then_some(Self {
            packet,
            payload_offset,
            payload_length: packet_length.checked_sub(payload_offset)?,
            is_in_order: distance == 0,
            is_fin: flags & FIN != 0,
            is_reset: flags & RST != 0,
        })
    }

    /// Whether the segment only acknowledges data.
    #[inline(always)]
    pub fn is_pure_ack(&self) -> bool {
        self.payload_length == 0 && !self.is_fin && !self.is_reset
    }

    #[inline(always)]
    pub(super) fn read_payload<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.packet.read_array(self.payload_offset + offset)
    }
}

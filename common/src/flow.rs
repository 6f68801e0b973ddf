//! A connection's addresses, and the keyed hashes that index tables by them.

use core::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// An IPv6 address, or an IPv4 address mapped into one, as four words in network byte order.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Eq, PartialOrd, Ord)]
pub struct Address(pub [u32; 4]);

const MAPPED: u32 = 0xffff_u32.to_be();

impl Address {
    pub const ANY: Self = Self([0; 4]);

    #[inline(always)]
    pub const fn from_v4(word: u32) -> Self {
        Self([0, 0, MAPPED, word])
    }

    #[inline(always)]
    pub const fn is_v4(&self) -> bool {
        self.0[0] | self.0[1] == 0 && self.0[2] == MAPPED
    }

    /// The unit of fairness: an IPv4 address, or the /64 that one IPv6 subscriber holds.
    #[inline(always)]
    pub const fn to_source(&self) -> Source {
        let [a, b, c, d] = self.0;
        Source(if self.is_v4() { join_words(c, d) } else { join_words(a, b) })
    }
}

/// Word by word: the derived comparison becomes a call to `memcmp` in the kernel.
impl PartialEq for Address {
    #[inline(always)]
    fn eq(&self, other: &Self) -> bool {
        let ([a, b, c, d], [e, f, g, h]) = (self.0, other.0);
        (a ^ e) | (b ^ f) | (c ^ g) | (d ^ h) == 0
    }
}

impl From<IpAddr> for Address {
    fn from(address: IpAddr) -> Self {
        let bits = match address {
            IpAddr::V4(v4) => v4.to_ipv6_mapped().to_bits(),
            IpAddr::V6(v6) => v6.to_bits(),
        };
        Self([96, 64, 32, 0].map(|shift| ((bits >> shift) as u32).to_be()))
    }
}

#[inline(always)]
const fn join_words(high: u32, low: u32) -> u64 {
    (high as u64) << 32 | low as u64
}

/// See [`Address::to_source`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Source(pub u64);

impl Source {
    /// The network's first address and its prefix length.
    pub fn to_network(self) -> (IpAddr, u8) {
        let (high, low) = ((self.0 >> 32) as u32, self.0 as u32);
        if high == MAPPED {
            return (Ipv4Addr::from_bits(u32::from_be(low)).into(), 32);
        }
        let prefix = join_words(u32::from_be(high), u32::from_be(low));
        (Ipv6Addr::from_bits(u128::from(prefix) << 64).into(), 64)
    }
}

/// The two ends of a TCP connection, seen from the server. Ports are in host byte order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flow {
    pub remote: Address,
    pub local: Address,
    pub remote_port: u16,
    pub local_port: u16,
}

/// Drawn at random for each load, so that a client cannot aim at another's table cells.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct HashKey(pub [u64; 2]);

impl HashKey {
    #[inline(always)]
    fn mix_word(&self, state: u64, word: u64) -> u64 {
        let first = (state ^ word).wrapping_mul(self.0[1] | 1);
        let second = (first ^ first >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        second ^ second >> 32
    }

    #[inline(always)]
    pub fn hash_address(&self, &Address([a, b, c, d]): &Address, salt: u64) -> u64 {
        self.mix_word(
            self.mix_word((self.0[0] | 1).wrapping_mul(salt * 2 + 1), join_words(a, b)),
            join_words(c, d),
        )
    }

    /// The hashes depend on `slot`, so that weight gained at one service does not count at another.
    #[inline(always)]
    pub fn hash_flow(&self, flow: &Flow, slot: u32) -> FlowHashes {
        let seed = self.0[0].wrapping_mul(u64::from(slot) * 2 + 1);
        let source = self.mix_word(seed, flow.remote.to_source().0);
        let host = self.mix_word(source, join_words(flow.remote.0[2], flow.remote.0[3]));
        let flow = self.mix_word(host, join_words(flow.local.0[3], u32::from(flow.remote_port)));
        FlowHashes { source, flow }
    }
}

/// The hashes of a flow's [`Source`] and of the whole flow.
pub struct FlowHashes {
    pub source: u64,
    pub flow: u64,
}

//! The iptables extensions that `iptables-nft` embeds in nftables rules. Each has a C structure
//! from `linux/netfilter/` as its argument.

use std::{ffi::CStr, net::SocketAddr};

use netlink_packet_core::DefaultNla;

use super::{
    evaluate::{Step, parse_address, translate_destination},
    read_bytes, read_u32,
};

/// `NFTA_MATCH_*` and `NFTA_TARGET_*` have the same values.
const ATTRIBUTE_NAME: u16 = 1;
const ATTRIBUTE_REVISION: u16 = 2;
const ATTRIBUTE_INFO: u16 = 3;

const XT_TCP_INV_DSTPT: u8 = 2;
const XT_MULTIPORT_SOURCE: u8 = 0;
const XT_ADDRTYPE_LOCAL: u16 = 1 << 2;
const XT_ADDRTYPE_INVERT_DEST: u32 = 2;
const NF_NAT_RANGE_MAP_IPS: u32 = 1;
const NF_NAT_RANGE_PROTO_SPECIFIED: u32 = 2;

struct Extension {
    name: String,
    revision: u32,
    info: Vec<u8>,
}

impl Extension {
    fn parse(attributes: &[DefaultNla]) -> Option<Self> {
        let name = read_bytes(attributes, ATTRIBUTE_NAME)?;
        Some(Self {
            name: CStr::from_bytes_until_nul(&name).ok()?.to_str().ok()?.to_owned(),
            revision: read_u32(attributes, ATTRIBUTE_REVISION)?,
            info: read_bytes(attributes, ATTRIBUTE_INFO)?,
        })
    }

    fn read_array<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.info.get(offset..)?.first_chunk().copied()
    }

    fn read_u16(&self, offset: usize) -> Option<u16> {
        self.read_array(offset).map(u16::from_ne_bytes)
    }

    /// Evaluates `struct xt_multiport_v1`.
    fn evaluate_multiport(&self, port: u16) -> Option<Step<'static>> {
        let [direction, count] = self.read_array(0)?;
        if direction == XT_MULTIPORT_SOURCE {
            return Some(Step::PartialMatch);
        }
        let [starts_range @ .., is_inverted] = self.read_array::<16>(32)?;
        let mut is_listed = false;
        for (index, &is_range) in starts_range.iter().take(count.into()).enumerate() {
            let last_index = index + usize::from(is_range != 0);
            let range = self.read_u16(2 + 2 * index)?..=self.read_u16(2 + 2 * last_index)?;
            is_listed |= range.contains(&port);
        }
        Some(Step::from_condition(is_listed == (is_inverted == 0)))
    }
}

/// Returns `None` for a match that may depend on the destination in an unknown way, as `set` does.
pub fn evaluate_match(attributes: &[DefaultNla], destination: SocketAddr) -> Option<Step<'static>> {
    let extension = Extension::parse(attributes)?;
    match (extension.name.as_str(), extension.revision) {
        ("comment", _) => Some(Step::Match),
        // `struct xt_tcp`
        ("tcp", _) => {
            let ports = extension.read_u16(4)?..=extension.read_u16(6)?;
            let is_inverted = extension.info.get(11)? & XT_TCP_INV_DSTPT != 0;
            Some(Step::from_condition(ports.contains(&destination.port()) != is_inverted))
        }
        ("multiport", 1) => extension.evaluate_multiport(destination.port()),
        // `struct xt_addrtype_info_v1`
        ("addrtype", 1) => {
            let (source_types, destination_types) =
                (extension.read_u16(0)?, extension.read_u16(2)?);
            let flags = u32::from_ne_bytes(extension.read_array(4)?);
            let is_match = destination_types == 0
                || (destination_types & XT_ADDRTYPE_LOCAL != 0)
                    == (flags & XT_ADDRTYPE_INVERT_DEST == 0);
            Some(if is_match && source_types != 0 {
                Step::PartialMatch
            } else {
                Step::from_condition(is_match)
            })
        }
        ("statistic" | "conntrack" | "state" | "mark" | "physdev" | "recent" | "limit", _) => {
            Some(Step::PartialMatch)
        }
        _ => None,
    }
}

pub fn evaluate_target(
    attributes: &[DefaultNla],
    destination: SocketAddr,
) -> Option<Step<'static>> {
    let extension = Extension::parse(attributes)?;
    let (flags_offset, address_offset, port_offset) =
        match (extension.name.as_str(), extension.revision) {
            // `struct nf_nat_ipv4_multi_range_compat`
            ("DNAT", 0) => (4, 8, 16),
            // `struct nf_nat_range` and `nf_nat_range2`
            ("DNAT", _) => (0, 4, 36),
            ("REDIRECT", _) => return Some(Step::Stop),
            _ => return Some(Step::Match),
        };
    let flags = u32::from_ne_bytes(extension.read_array(flags_offset)?);
    let address = parse_address(extension.info.get(address_offset..)?, destination);
    let read_port = |offset| extension.read_array(offset).map(u16::from_be_bytes);
    let ports = read_port(port_offset)?..=read_port(port_offset + 2)?;
    Some(Step::Dnat(translate_destination(
        destination,
        address.filter(|_| flags & NF_NAT_RANGE_MAP_IPS != 0),
        (flags & NF_NAT_RANGE_PROTO_SPECIFIED != 0).then_some(ports),
    )))
}

//! The interfaces and addresses of a namespace.

use std::{collections::BTreeSet, io, net::IpAddr};

use netlink_packet_route::{
    RouteNetlinkMessage,
    address::{AddressAttribute, AddressMessage},
    link::{InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage, LinkXdp},
};

use super::{Namespace, netlink::Netlink};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Interface {
    pub index: u32,
    pub name: String,
    pub is_up: bool,
    pub is_veth: bool,
    /// `None` for loopback, and for tunnels whose frames have no Ethernet header.
    pub mac: Option<[u8; 6]>,
    pub xdp_program: Option<u32>,
}

#[derive(Clone, Debug, Default)]
pub struct Interfaces {
    pub links: Vec<Interface>,
    pub addresses: BTreeSet<IpAddr>,
}

impl Interfaces {
    pub fn from_namespace(namespace: &Namespace) -> io::Result<Self> {
        let mut netlink = Netlink::open(namespace, libc::NETLINK_ROUTE)?;
        let mut found = Self::default();
        for request in [
            RouteNetlinkMessage::GetLink(LinkMessage::default()),
            RouteNetlinkMessage::GetAddress(AddressMessage::default()),
        ] {
            netlink.run_dump(request, |reply| match reply {
                RouteNetlinkMessage::NewLink(link) => found.links.push(parse_interface(link)),
                RouteNetlinkMessage::NewAddress(address) => {
                    found.addresses.extend(parse_local_address(&address))
                }
                _ => {}
            })?;
        }
        Ok(found)
    }

    pub fn find_link(&self, name: &str) -> Option<&Interface> {
        self.links.iter().find(|link| link.name == name)
    }
}

fn parse_interface(link: LinkMessage) -> Interface {
    let is_ethernet = link.header.link_layer_type == LinkLayerType::Ether;
    let mut interface = Interface {
        index: link.header.index,
        is_up: link.header.flags.contains(LinkFlags::Up),
        ..Interface::default()
    };
    for attribute in link.attributes {
        match attribute {
            LinkAttribute::IfName(name) => interface.name = name,
            LinkAttribute::Address(bytes) if is_ethernet => interface.mac = bytes.try_into().ok(),
            LinkAttribute::LinkInfo(info) => {
                interface.is_veth = info.contains(&LinkInfo::Kind(InfoKind::Veth))
            }
            LinkAttribute::Xdp(xdp) => {
                interface.xdp_program = xdp.into_iter().find_map(|item| match item {
                    LinkXdp::ProgId(id) | LinkXdp::DrvProgId(id) | LinkXdp::SkbProgId(id) => {
                        Some(id)
                    }
                    _ => None,
                });
            }
            _ => {}
        }
    }
    interface
}

/// On a point-to-point link `IFA_ADDRESS` is the other end's, and `IFA_LOCAL` is ours.
pub(super) fn parse_local_address(message: &AddressMessage) -> Option<IpAddr> {
    let ranked = message.attributes.iter().filter_map(|attribute| match attribute {
        AddressAttribute::Local(address) => Some((0, *address)),
        AddressAttribute::Address(address) => Some((1, *address)),
        _ => None,
    });
    ranked.min().map(|(_, address)| address)
}

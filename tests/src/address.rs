//! The test network's addresses, in the benchmarking range 198.18.0.0/15 and an IPv6 ULA prefix.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

/// The number of server addresses in each family.
pub const SERVER_ADDRESS_COUNT: u8 = 8;
pub const SERVER_MAC: &str = "02:00:00:00:00:01";
pub const CLIENT_MAC: &str = "02:00:00:00:00:02";
/// The interface name in every namespace.
pub const INTERFACE: &str = "eth0";

const ULA_PREFIX: [u16; 2] = [0xfd00, 0xc5];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    V4,
    V6,
}

impl Family {
    pub const ALL: [Self; 2] = [Self::V4, Self::V6];

    pub fn from_address(address: IpAddr) -> Self {
        match address {
            IpAddr::V4(_) => Self::V4,
            IpAddr::V6(_) => Self::V6,
        }
    }

    /// Returns the server address with this `index`, starting at 198.18.0.1 or fd00:c5::1.
    pub fn get_server_address(self, index: u8) -> IpAddr {
        assert!(
            index < SERVER_ADDRESS_COUNT,
            "server address index must be below {SERVER_ADDRESS_COUNT}, got {index}"
        );
        self.get_host_address(0, index + 1)
    }

    /// Returns the client's default source address.
    pub fn get_client_address(self) -> IpAddr {
        self.get_host_address(0, 254)
    }

    /// Returns an additional client address: 198.19.0.0 plus `index`, or an address in its own /64.
    pub fn get_source_address(self, index: u16) -> IpAddr {
        let [high, low] = index.to_be_bytes();
        match self {
            Self::V4 => Ipv4Addr::new(198, 19, high, low).into(),
            Self::V6 => Ipv6Addr::new(ULA_PREFIX[0], ULA_PREFIX[1], 1, index, 0, 0, 0, 1).into(),
        }
    }

    /// Returns the prefix that contains every [`get_source_address`](Self::get_source_address).
    pub fn get_source_prefix(self) -> &'static str {
        match self {
            Self::V4 => "198.19.0.0/16",
            Self::V6 => "fd00:c5:1::/48",
        }
    }

    pub(crate) fn get_host_address(self, subnet: u8, host: u8) -> IpAddr {
        match self {
            Self::V4 => Ipv4Addr::new(198, 18, subnet, host).into(),
            Self::V6 => {
                Ipv6Addr::new(ULA_PREFIX[0], ULA_PREFIX[1], 0, subnet.into(), 0, 0, 0, host.into())
                    .into()
            }
        }
    }
}

/// Returns the command that adds `address` to `device`, without duplicate address detection.
pub(crate) fn format_address_command(address: IpAddr, device: &str) -> String {
    match address {
        IpAddr::V4(_) => format!("ip address add {address}/24 dev {device}"),
        IpAddr::V6(_) => format!("ip address add {address}/64 dev {device} nodad"),
    }
}

//! A third namespace behind DNAT, like a Docker container with a published port.

use std::net::SocketAddr;

use crate::address::{INTERFACE, format_address_command};
use crate::{Family, Namespace, TestNetwork};

const BRIDGE: &str = "docker0";
const SUBNET: u8 = 1;

/// A namespace behind a bridge on the server. It is deleted when this handle and its processes are
/// dropped.
pub struct Container {
    pub namespace: Namespace,
    published_port: u16,
}

impl Container {
    /// Forwards `published_port` on the server to `port` in the container. A network can have one
    /// container.
    pub fn start_container(network: &TestNetwork, published_port: u16, port: u16) -> Self {
        let (host, namespace) = (&network.server, network.server.create_sibling());
        host.set_sysctl("net.ipv4.ip_forward", 1);
        host.set_sysctl("net.ipv6.conf.all.forwarding", 1);
        host.run_script(&format!(
            "ip link add {BRIDGE} up type bridge mcast_snooping 0
             ip link add veth0 up master {BRIDGE} type veth peer name {INTERFACE} netns {}
             nft add table inet docker
             nft add chain inet docker publish '{{ type nat hook prerouting priority dstnat; }}'",
            namespace.get_path()
        ));
        namespace.run_script(&format!("ip link set {INTERFACE} up"));
        for (family, protocol) in [(Family::V4, "ip"), (Family::V6, "ip6")] {
            let (gateway, container_address) =
                (family.get_host_address(SUBNET, 1), family.get_host_address(SUBNET, 2));
            let target = SocketAddr::new(container_address, port);
            host.run_script(&format_address_command(gateway, BRIDGE));
            host.run_script(&format!(
                "nft 'add rule inet docker publish tcp dport {published_port} dnat {protocol} to {target}'"
            ));
            namespace.run_script(&format_address_command(container_address, INTERFACE));
            namespace.run_script(&format!("ip route add default via {gateway}"));
        }
        Self { namespace, published_port }
    }

    /// Returns the address at which the client reaches the published port.
    pub fn get_published_address(&self, family: Family) -> SocketAddr {
        SocketAddr::new(family.get_server_address(0), self.published_port)
    }
}

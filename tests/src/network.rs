//! Two hosts and the link between them.

use std::sync::Arc;
use std::time::Duration;

use crate::address::{
    CLIENT_MAC, INTERFACE, SERVER_ADDRESS_COUNT, SERVER_MAC, format_address_command,
};
use crate::delay_relay::DelayRelay;
use crate::load::CLIENT_PORTS;
use crate::scratch::ScratchDirectory;
use crate::{Core, Family, Namespace, programs, quote_argument, raise_open_file_limit};

/// A server and a client namespace, each pinned to its own core, joined by a link.
///
/// Only one test on the machine has networks at a time: [`TestNetwork::new`] blocks on a lock.
pub struct TestNetwork {
    pub server: Namespace,
    pub client: Namespace,
    _relay: Option<DelayRelay>,
}

impl TestNetwork {
    #[allow(clippy::new_without_default, reason = "it blocks and creates namespaces")]
    pub fn new() -> Self {
        Self::with_rtt(Duration::ZERO)
    }

    /// Creates a network whose link has the round-trip time `rtt`. If `rtt` is not zero, the link
    /// is a pair of TAP devices joined by a relay thread.
    pub fn with_rtt(rtt: Duration) -> Self {
        Self::require_root();
        // Compile before locking, so that other test processes do not wait for the compiler.
        programs::get_agent_path();
        Self::without_building_agent(rtt)
    }

    /// Like [`Self::with_rtt`], for a caller that builds the agent itself.
    pub fn without_building_agent(rtt: Duration) -> Self {
        programs::get_sample_service_path();
        raise_open_file_limit();

        let scratch = Arc::new(ScratchDirectory::new());
        let (server_core, client_core) = Core::select_pair();
        let mut network = Self {
            server: Namespace::new(server_core, scratch.clone()),
            client: Namespace::new(client_core, scratch),
            _relay: None,
        };
        // The kernel cannot assign a port that a load has bound, so the two ranges are disjoint.
        let ephemeral = format!("{} 65535", CLIENT_PORTS.end);
        network.client.set_sysctl("net.ipv4.ip_local_port_range", ephemeral);
        network.client.set_sysctl("net.ipv6.ip_nonlocal_bind", 1);
        // Duplicate address detection would add the link-local addresses in the middle of a test.
        network.server.set_sysctl("net.ipv6.conf.default.accept_dad", 0);
        for family in Family::ALL {
            let sources = family.get_source_prefix();
            network.client.run_script(&format!("ip route add local {sources} dev lo"));
        }
        if rtt.is_zero() {
            network.create_link();
        } else {
            network._relay =
                Some(DelayRelay::start_relay(&network.server, &network.client, rtt / 2));
            network.configure_link();
        }
        network
    }

    pub fn require_root() {
        assert!(
            rustix::process::geteuid().is_root(),
            "creating network namespaces and loading eBPF programs requires root; run \
             `sudo -E env \"PATH=$PATH\" cargo ...`"
        );
    }

    /// Creates the veth pair. Call it again to recreate the link after `ip link delete eth0`.
    pub fn create_link(&self) {
        self.server.run_script(&format!(
            "ip link add {INTERFACE} address {SERVER_MAC} type veth \
             peer name {INTERFACE} address {CLIENT_MAC} netns {}",
            self.client.get_path()
        ));
        self.configure_link();
    }

    /// Sets the link up and adds its addresses and routes, some of which are lost when it goes
    /// down.
    pub fn configure_link(&self) {
        let up = format!("ip link set {INTERFACE} up");
        let (mut server, mut client) = (vec![up.clone()], vec![up]);
        // Static neighbor entries, so that the first packet does not wait for ARP or NDP.
        let format_neighbor_command =
            |ip, mac| format!("ip neighbour replace {ip} lladdr {mac} dev {INTERFACE}");
        for family in Family::ALL {
            for address in (0..SERVER_ADDRESS_COUNT).map(|n| family.get_server_address(n)) {
                server.push(format_address_command(address, INTERFACE));
                client.push(format_neighbor_command(address, SERVER_MAC));
            }
            let (gateway, sources) = (family.get_client_address(), family.get_source_prefix());
            client.push(format_address_command(gateway, INTERFACE));
            server.push(format_neighbor_command(gateway, CLIENT_MAC));
            server.push(format!("ip route replace {sources} via {gateway}"));
        }
        for (host, commands) in [(&self.client, client), (&self.server, server)] {
            // Without RPS, a veth's receive processing runs on the sender's core.
            let (mask, queue) = (host.get_core().format_mask(), "queues/rx-0/rps_cpus");
            let batch = quote_argument(commands.join("\n"));
            host.run_with_sysfs(&format!(
                "ip address flush dev {INTERFACE}
                 echo {batch} | cut -c 4- | ip -batch -
                 echo {mask} > /sys/class/net/{INTERFACE}/{queue}"
            ));
        }
    }
}

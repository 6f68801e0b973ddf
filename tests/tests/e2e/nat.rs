//! The agent acts only on connections to the service, and reports those that DNAT sends elsewhere.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use socket2::{Domain, Socket, Type};

use crate::support::*;

const DNAT_CONDITION: &str = "published-by-dnat";
const CONTAINER_V4: &str = "198.18.1.2";
const CONTAINER_V6: &str = "fd00:c5:0:1::2";

/// Installs a `socket` match, and the local default routes for marked packets, as Cilium does.
fn install_socket_match(host: &Namespace) {
    host.run_script(
        "nft 'add table inet divert
              add chain inet divert input { type filter hook prerouting priority mangle; }
              add rule inet divert input meta l4proto tcp socket transparent 1 meta mark set 1'
         for family in -4 -6; do
             ip $family rule add fwmark 1 lookup 100
             ip $family route add local default dev lo table 100
         done",
    );
}

fn route_through_server(network: &TestNetwork, destination: &str) {
    let family = if destination.contains(':') { Family::V6 } else { Family::V4 };
    let gateway = family.get_server_address(0);
    network.client.run_script(&format!("ip route add {destination} via {gateway}"));
}

fn create_address(ip: &str, port: u16) -> SocketAddr {
    SocketAddr::new(ip.parse().unwrap(), port)
}

#[test]
fn forwarded_packets_are_neither_counted_nor_shed() {
    let network = TestNetwork::new();
    let container = Container::start_container(&network, 80, 8080);
    let config = SampleConfig::with_pool(10, ms(0));
    let (_remote, service) =
        (config.start_service(&container.namespace), config.start_service(&network.server));
    install_socket_match(&network.server);
    let agent = Agent::protect_port(&service, "--max-rate 50 --action drop");
    for ip in [CONTAINER_V4, CONTAINER_V6] {
        route_through_server(&network, ip);
        let mut connection = network.client.connect(create_address(ip, 8080)).unwrap();
        for _ in 0..200 {
            assert_eq!(connection.http_get("/").unwrap().status, 200);
        }
    }
    assert_eq!(agent.get_status().get_counters().offered, 0);
    assert!((0..5).all(|_| is_admitted(&network.client, service.get_address())));

    agent.run_command("override closed");
    assert!(!is_admitted(&network.client, service.get_address()));
    assert!(is_admitted(&network.client, create_address(CONTAINER_V4, 8080)));
}

#[test]
fn a_socket_match_does_not_count_a_connection_twice() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    install_socket_match(&network.server);
    let agent = Agent::protect_port(&service, "--action refuse");
    for (mode, expected) in [("clear", (20, 0)), ("rate 1000", (40, 0)), ("closed", (40, 20))] {
        agent.run_command(&format!("override {mode}"));
        for _ in 0..20 {
            assert_eq!(is_admitted(&network.client, service.get_address()), mode != "closed");
        }
        let counters = agent.get_status().get_counters();
        assert_eq!((counters.admitted, counters.count_shed()), expected, "override {mode}");
    }
}

#[test]
fn every_local_destination_is_protected() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    let agent = Agent::protect_port(&service, "--action refuse");
    agent.run_command("override closed");
    let mut destinations = Vec::new();
    for (command, ip) in [
        ("address add 198.18.2.1/32 dev lo", "198.18.2.1"),
        ("address add fd00:c5:2::1/128 dev lo nodad", "fd00:c5:2::1"),
        ("route add local 198.18.3.0/24 dev lo", "198.18.3.77"),
        ("route add local fd00:c5:3::/64 dev lo", "fd00:c5:3::77"),
        (
            "rule add to fd00:c5:4::/64 lookup 200; ip -6 route add local default dev lo table 200",
            "fd00:c5:4::77",
        ),
    ] {
        let family_flag = if ip.contains(':') { "-6" } else { "-4" };
        route_through_server(&network, ip);
        network.server.run_script(&format!("ip {family_flag} {command}"));
        // Well below the agent's maintenance interval of 1 s.
        std::thread::sleep(ms(200));
        destinations.push((&network.client, create_address(ip, 8080)));
        assert!(!is_admitted(&network.client, create_address(ip, 8080)), "{command}");
    }
    for ip in [IpAddr::from(Ipv4Addr::new(127, 9, 9, 9)), Ipv6Addr::LOCALHOST.into()] {
        destinations.push((&network.server, SocketAddr::new(ip, 8080)));
        assert!(!is_admitted(&network.server, SocketAddr::new(ip, 8080)), "{ip}");
    }
    agent.run_command("override clear");
    for (client, destination) in destinations {
        assert!(is_admitted(client, destination), "{destination} is unreachable");
    }
}

#[test]
fn a_transparent_listener_is_protected_on_foreign_addresses() {
    let network = TestNetwork::new();
    install_socket_match(&network.server);
    network.server.run_script("nft add rule inet divert input tcp dport 8080 meta mark set 1");
    let _listener = network.server.run_closure(|| {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
        socket.set_ip_transparent_v4(true).unwrap();
        socket.bind(&create_address("0.0.0.0", 8080).into()).unwrap();
        socket.listen(16).unwrap();
        socket
    });
    let destination = create_address("198.18.9.9", 8080);
    route_through_server(&network, "198.18.9.9");
    let agent = Agent::start_agent(&network.server, "--port 8080 --action drop");
    assert!(is_admitted(&network.client, destination));
    agent.run_command("override closed");
    assert!(!is_admitted(&network.client, destination));
}

#[test]
fn a_published_port_is_unprotected_and_the_suggested_command_protects_it() {
    let network = TestNetwork::new();
    let host = &network.server;
    // Stands in for docker-proxy, which listens on the published port.
    let proxy = create_pool_config().with_port(80).start_service(host);
    let container = Container::start_container(&network, 80, 8080);
    let _service = create_pool_config().start_service(&container.namespace);
    let agent = Agent::protect_port(&proxy, "--metrics-listen off");
    let output = host.run_connshed("check --port 80");
    assert_eq!(output.code, Some(1), "{output:?}");
    let command = output
        .stdout
        .split('`')
        .find(|part| part.starts_with("connshed run"))
        .expect("check suggests no command");
    assert_contains(command, "connshed run --port 8080 --netns /proc/");
    let is_reported =
        || get_condition(&agent, DNAT_CONDITION).is_some_and(|it| it.contains(command));
    assert!(poll_until(secs(15), is_reported), "{}", agent.get_status());
    assert_eq!(agent.get_status().get_state(), "unprotected");

    let container_agent = Agent::start_agent(host, command.trim_start_matches("connshed run "));
    assert_eq!(container_agent.get_status().get_state(), "open");
    container_agent.run_command("override closed");
    assert!(!is_admitted(&network.client, container.get_published_address(Family::V4)));

    host.run_script("nft flush ruleset");
    wait_for_state(&agent, "open");
    host.run_script(
        "iptables-nft -t nat -A PREROUTING -p tcp --dport 80 -j DNAT --to-destination 198.18.1.2:8080",
    );
    wait_for_state(&agent, "unprotected");
}

/// Each case has rules, and the target that they translate port 8080 to, if that bypasses the
/// service. `add_rule` appends to an nftables prerouting NAT chain.
#[rustfmt::skip]
const DNAT_CASES: &[(&str, Option<&str>)] = &[
    // Docker.
    ("iptables-nft -t nat -N DOCKER
      iptables-nft -t nat -A PREROUTING -m addrtype --dst-type LOCAL -j DOCKER
      iptables-nft -t nat -A DOCKER -i docker0 -j RETURN
      iptables-nft -t nat -A DOCKER ! -i docker0 -p tcp -m tcp --dport 8080 -j DNAT --to-destination 198.18.1.2:81", Some("198.18.1.2:81")),
    ("ip6tables-nft -t nat -A PREROUTING -p tcp -m comment --comment web -m multiport --dports 22,8000:8100 -j DNAT --to-destination [fd00:c5:0:1::2]:82", Some("[fd00:c5:0:1::2]:82")),
    ("iptables-nft -t nat -A PREROUTING -d 127.0.0.1 -p tcp --dport 8080 -j DNAT --to-destination 198.18.1.2:81", None),
    ("iptables-nft -t nat -A PREROUTING -m addrtype ! --dst-type LOCAL -p tcp --dport 8080 -j DNAT --to-destination 198.18.1.2", None),
    // A service mesh, and a Kubernetes ClusterIP.
    ("iptables-nft -t nat -A PREROUTING -p tcp -j REDIRECT --to-ports 15006", None),
    ("add_rule 'ip daddr 198.18.50.0/24 tcp dport 8080 dnat to 198.18.1.2'", None),
    ("add_rule 'ip daddr 198.18.0.0/23 tcp dport 8000-8100 dnat to 198.18.1.2'", Some("198.18.1.2:8080")),
    ("add_rule 'fib daddr type local iifname eth0 tcp dport { 22, 8000-8100 } dnat ip to 198.18.1.2:83'", Some("198.18.1.2:83")),
    ("add_rule 'dnat ip to tcp dport map { 80 : 198.18.1.2 . 80, 8080 : 198.18.1.2 . 84 }'", Some("198.18.1.2:84")),
    ("nft 'add chain inet test web; add rule inet test web meta l4proto tcp dnat ip to 198.18.1.2:85'
      add_rule 'meta l4proto . th dport vmap { tcp . 8080 : goto web }'", Some("198.18.1.2:85")),
    ("add_rule 'tcp dport 8080 dnat ip to 198.18.0.1:86'", Some("198.18.0.1:86")),
    ("add_rule 'tcp dport 8080 dnat ip to 198.18.0.2:8080'", None),
    ("add_rule 'tcp dport 80 dnat ip to 198.18.0.1:8080'", None),
    ("add_rule 'udp dport 8080 dnat ip to 198.18.1.2'", None),
    ("add_rule 'tcp dport != { 22, 8080 } dnat ip to 198.18.1.2'", None),
    ("add_rule 'tcp dport 8080 accept'; add_rule 'dnat ip to 198.18.1.2'", None),
    ("add_rule 'dnat ip to 198.18.1.2'; nft 'add table inet test { flags dormant; }'", None),
];

#[test]
fn check_fails_only_for_dnat_rules_that_bypass_the_service() {
    const PRELUDE: &str = "
        nft 'add table inet test; add chain inet test pre { type nat hook prerouting priority dstnat; }'
        add_rule() { nft \"add rule inet test pre $1\"; }";
    let network = TestNetwork::new();
    let check_rules = |rules: &str, expected_target: Option<&str>| {
        let host = network.server.create_sibling();
        host.run_script(&format!(
            "for address in 198.18.0.1 198.18.0.2 fd00:c5::1; do ip address add $address dev lo; done
             {PRELUDE}
             {rules}"
        ));
        let _listener = host.run_closure(|| std::net::TcpListener::bind("[::]:8080").unwrap());
        let output = host.run_connshed("check --port 8080");
        assert_eq!(output.code, Some(expected_target.is_some().into()), "{rules}: {output:?}");
        if let Some(target) = expected_target {
            assert_contains(&output.stdout, &format!(":8080 to {target}, "));
        }
    };
    std::thread::scope(|scope| {
        for &(rules, expected_target) in DNAT_CASES {
            scope.spawn(move || check_rules(rules, expected_target));
        }
    });
}

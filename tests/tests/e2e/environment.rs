//! The agent follows changes to listeners, interfaces and other programs, or reports that it
//! cannot.

use std::net::{Ipv4Addr, SocketAddr};

use socket2::{Domain, SockFilter, Socket, Type};

use crate::support::*;

#[test]
fn a_service_that_starts_late_or_restarts_is_protected() {
    for hook in Hook::ALL {
        let network = TestNetwork::new();
        let agent = Agent::start_agent(
            &network.server,
            &format!("--port 8080 {}", hook.format_flags(Action::Drop)),
        );
        assert_eq!(agent.get_status().get_state(), "waiting");
        assert_contains(&agent.run_command("status"), "nothing listens on port 8080");
        agent.run_command("override closed");
        let mut service = create_blocking_config()
            .with_address(Ipv4Addr::UNSPECIFIED)
            .start_service(&network.server);
        for _ in 0..2 {
            wait_for_state(&agent, "shedding");
            assert!(!is_admitted(&network.client, service.get_address()), "{hook}");
            service.kill();
            wait_for_state(&agent, "waiting");
            assert_eq!(
                network.server.run_script("ss -Hltn sport = :8080"),
                "",
                "the agent holds the port open"
            );
            service.restart();
        }
    }
}

#[test]
fn every_member_of_a_reuseport_group_is_protected_and_counted() {
    for hook in Hook::ALL {
        let network = TestNetwork::new();
        let start_member =
            || create_blocking_config().with_reuse_port().start_service(&network.server);
        let old = start_member();
        let agent = start_closed_agent(&network, &old, hook);
        let new = start_member();
        std::thread::sleep(ms(300));
        let load = Load::new(new.get_address()).with_deadline(ms(200)).add_phase(200, ms(200));
        assert_eq!(load.run(&network.client).get_shed_ratio(), 1.0, "{hook}");
        agent.run_command("override open");
        [&old, &new].iter().for_each(|member| member.pause());
        let queued = load.run(&network.client).count_requests() as f64;
        wait_until("both queues are summed", || {
            agent.get_status().get_service()["signals"][0]["depth"] == queued
        });
    }
}

#[test]
fn one_hung_member_of_a_reuseport_group_causes_no_shedding() {
    let network = TestNetwork::new();
    let members =
        [(); 3].map(|()| create_blocking_config().with_reuse_port().start_service(&network.server));
    let agent = Agent::protect_service(&members[0], &format!("{FIXED_BUDGET} --action refuse"));
    members[0].pause();
    let report = Load::new(members[1].get_address())
        .add_phase(300, secs(4))
        .run(&network.client)
        .select_after(secs(2.5));
    assert!(
        report.count_outcome(Outcome::Refused) == 0 && report.get_answered_ratio() > 0.55,
        "{report}\n{}",
        agent.get_status()
    );
}

#[test]
fn an_mptcp_listener_is_protected_or_reported_as_unprotected() {
    let network = TestNetwork::new();
    network.server.set_sysctl("net.mptcp.enabled", 1);
    let agent = Agent::start_agent(
        &network.server,
        &format!("--port 8080 --hook socket-filter {FIXED_BUDGET_DROP}"),
    );
    let service = create_blocking_config().with_mptcp().start_service(&network.server);
    wait_for_state(&agent, "unprotected");
    assert_contains(&get_condition(&agent, "not-attached").unwrap(), "MPTCP");
    agent.run_command("set hook=sk-lookup");
    assert_protected(&network, service.get_address(), CAPACITY, "MPTCP");
}

#[test]
fn a_service_keeps_its_own_socket_filter() {
    let network = TestNetwork::new();
    let mut agent = Agent::start_agent(&network.server, "--port 8080 --hook socket-filter");
    let address = SocketAddr::new(Family::V4.get_server_address(0), 8080);
    let listener =
        network.server.run_closure(|| Socket::new(Domain::IPV4, Type::STREAM, None).unwrap());
    listener
        .attach_filter(&[SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)])
        .unwrap();
    listener.bind(&address.into()).and_then(|()| listener.listen(16)).unwrap();
    wait_for_state(&agent, "unprotected");
    assert_contains(&agent.run_command("status"), "a socket filter of its own");
    agent.send_signal(Signal::TERM);
    agent.wait_for_exit();
    assert!(!is_admitted(&network.client, address), "the service's filter was removed");
}

#[test]
fn xdp_follows_an_interface_that_goes_down_is_renamed_or_is_recreated() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = start_closed_agent(&network, &service, Hook::Xdp);
    let assert_sheds = |address| {
        let before = agent.get_status().get_counters().dropped;
        wait_until("the agent sheds again", || {
            !is_admitted(&network.client, address)
                && agent.get_status().get_counters().dropped > before
        });
    };
    network.server.run_script("ip link set eth0 down");
    wait_until("the agent reports interface-down", || {
        get_condition(&agent, "interface-down").is_some()
    });
    network.server.run_script("ip link set eth0 name wan; ip link set wan up");
    assert_sheds(service.get_address());

    network.server.run_script("ip link delete wan");
    wait_for_state(&agent, "unprotected");
    network.create_link();
    wait_for_state(&agent, "shedding");
    assert_sheds(service.get_family_address(Family::V6));
    network.server.run_script("ip address add 198.18.0.99/24 dev eth0");
    assert_sheds("198.18.0.99:8080".parse().unwrap());
}

#[test]
fn another_xdp_program_is_never_replaced() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = start_closed_agent(&network, &service, Hook::Xdp);
    agent.pause();
    network.server.run_script("ip link delete eth0");
    network.create_link();
    network.server.run_with_sysfs("LIBXDP_SKIP_DISPATCHER=1 xdp-filter load --features tcp eth0");
    agent.resume();
    wait_for_state(&agent, "unprotected");
    assert_contains(&agent.run_command("status"), "is attached there");
    assert_contains(&network.server.run_script("ip link show eth0"), "xdpfilt");
}

#[test]
fn another_sk_lookup_program_is_reported_unless_it_belongs_to_an_agent() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = start_closed_agent(&network, &service, Hook::SkLookup);
    // Without CAP_SYS_ADMIN, the second agent cannot inspect the first agent's program.
    let limited =
        format!("setpriv --bounding-set -sys_admin {}", quote_argument(programs::get_agent_path()));
    let mut second =
        Agent::spawn_with_program(&network.server, &limited, "--port 8081 --metrics-listen off");
    second.wait_until_attached();
    assert!(get_condition(&second, "other-program").is_some(), "{}", second.get_status());
    std::thread::sleep(ms(1300));
    assert_eq!(get_condition(&agent, "other-program"), None);
    assert!(!is_admitted(&network.client, service.get_address()));
}

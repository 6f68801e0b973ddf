//! The kernel's request counts, as `status --json` and `/metrics` report them.

use std::net::SocketAddr;
use std::thread;

use crate::support::*;

const COMPLETED_COUNT: u64 = 20;
const ABANDONED_COUNT: u64 = 7;
/// A budget that these requests never exceed, so that none is shed.
const FLAGS: &str = "--max-wait 60s";
/// One slot for each request, so that a request takes exactly the service time.
const SLOW_POOL: StackOptions = StackOptions {
    pool_size: 20,
    service_time: std::time::Duration::from_millis(500),
    uses_tls: false,
};

fn create_slow_sample() -> SampleConfig {
    SampleConfig::with_pool(SLOW_POOL.pool_size, SLOW_POOL.service_time)
}

/// Sends `COMPLETED_COUNT` requests that are answered, then `ABANDONED_COUNT` that time out, and
/// waits until the service has finished those too.
#[track_caller]
fn send_mixed_requests(load: &Load, client: &Namespace) {
    let add_requests =
        |count| load.clone().with_arrivals(Arrivals::Even).add_phase(50, ms(20) * count as u32);
    let completed = add_requests(COMPLETED_COUNT).with_deadline(secs(3)).run(client);
    assert_eq!(completed.count_outcome(Outcome::Answered) as u64, COMPLETED_COUNT, "{completed}");
    let abandoned = add_requests(ABANDONED_COUNT).with_deadline(ms(300)).run(client);
    assert_eq!(
        abandoned.count_outcome(Outcome::ResponseTimedOut) as u64,
        ABANDONED_COUNT,
        "{abandoned}"
    );
    thread::sleep(SLOW_POOL.service_time);
}

/// Asserts that `status` and `/metrics` both reach these counts, with no request in flight.
#[track_caller]
fn assert_counts(agent: &Agent, completed: u64, abandoned: u64) {
    let expected = RequestCounts { in_flight: 0, completed, abandoned };
    let _ = poll_until(secs(3), || agent.get_status().get_request_counts() == expected);
    // `/metrics` is cached briefly, and a count that is too high must have time to show.
    thread::sleep(ms(300));
    let actual = agent.get_status().get_request_counts();
    print_result(format!("{actual:?}"));
    assert_eq!(actual, expected);

    let metrics = agent.fetch_metrics();
    let actual = [
        metrics.sum_series("connshed_requests_in_flight", &[]),
        metrics.sum_series("connshed_requests_total", &[("outcome", "completed")]),
        metrics.sum_series("connshed_requests_total", &[("outcome", "abandoned")]),
        metrics.sum_series("connshed_request_duration_seconds_count", &[]),
    ];
    assert_eq!(actual, [0, completed, abandoned, completed].map(|count| Some(count as f64)));
}

/// Starts an agent for `service`, sends the mixed requests to `address` and checks the counts.
#[track_caller]
fn assert_exact_counts(network: &TestNetwork, service: &Service, address: SocketAddr) -> Agent {
    let agent = Agent::protect_port(service, FLAGS);
    wait_for_stage(Stage::Ready);
    send_mixed_requests(&Load::new(address), &network.client);
    assert_counts(&agent, COMPLETED_COUNT, ABANDONED_COUNT);
    agent
}

fn create_plain_case(family: Family) -> Case {
    Case::new(format!("plain, IP{family:?}"), move || {
        let network = TestNetwork::new();
        let service = create_slow_sample().start_service(&network.server);
        let status = assert_exact_counts(&network, &service, service.get_family_address(family))
            .get_status();
        // The histogram's buckets are logarithmic.
        for key in ["latency_p50_seconds", "latency_p99_seconds"] {
            let latency = status.get_service()["requests"][key].as_f64();
            assert!(latency.is_some_and(|seconds| (0.35..0.75).contains(&seconds)), "{status}");
        }
    })
}

fn create_tls_case(stack: Stack, version: TlsVersion, family: Family, rtt_ms: u32) -> Case {
    Case::new(format!("{stack:?}, TLS {version:?}, IP{family:?}, RTT {rtt_ms} ms"), move || {
        let network = TestNetwork::with_rtt(ms(rtt_ms));
        let service =
            stack.start_with_options(&network.server, StackOptions { uses_tls: true, ..SLOW_POOL });
        let agent = Agent::protect_port(&service, FLAGS);
        wait_for_stage(Stage::Ready);
        send_mixed_requests(
            &Load::new(service.get_family_address(family)).with_tls(version),
            &network.client,
        );
        assert_counts(&agent, COMPLETED_COUNT, ABANDONED_COUNT);
    })
}

fn check_accept_queue() {
    let network = TestNetwork::new();
    let service = SampleConfig::with_blocking_workers(SLOW_POOL.pool_size, SLOW_POOL.service_time)
        .start_service(&network.server);
    let agent = assert_exact_counts(&network, &service, service.get_address());

    // Requests are in flight before the service accepts their connections.
    service.pause();
    let load = Load::new(service.get_address())
        .with_deadline(secs(10))
        .add_burst(5)
        .start_load(&network.client);
    let has_five_in_flight = || agent.get_status().get_request_counts().in_flight == 5;
    assert!(poll_until(secs(3), has_five_in_flight), "{}", agent.get_status());
    service.resume();
    assert_eq!(load.wait_for_report().get_answered_ratio(), 1.0);
    assert_counts(&agent, COMPLETED_COUNT + 5, ABANDONED_COUNT);
}

fn check_mptcp_listener() {
    let network = TestNetwork::new();
    network.server.set_sysctl("net.mptcp.enabled", 1);
    let service = create_slow_sample().with_mptcp().start_service(&network.server);
    assert_exact_counts(&network, &service, service.get_address());
}

fn check_deferred_accept() {
    let network = TestNetwork::new();
    let _backend = create_slow_sample().with_port(8081).start_service(&network.server);
    let config = "pid /run/nginx.pid; events {} http { access_log off; server {
        listen 8080 deferred; location / { proxy_pass http://127.0.0.1:8081; } } }";
    let nginx = Proxy::Nginx.start_proxy(
        &network.server,
        config,
        (Family::V4.get_server_address(0), 8080).into(),
    );
    assert_exact_counts(&network, &nginx, nginx.get_address());
    assert_contains(
        &network.server.run_script("nstat -as TcpExtTCPDeferAcceptDrop"),
        "DeferAcceptDrop",
    );
}

fn check_child_cgroup() {
    let network = TestNetwork::new();
    let cgroup = Cgroup::create(&network.server);
    let service =
        create_slow_sample().start_with_wrapper(&network.server, &cgroup.get_wrapper_command());
    assert_contains(
        &network.server.run_script(&format!("cat /proc/{}/cgroup", service.get_pid())),
        "connshed-lab-",
    );
    assert_exact_counts(&network, &service, service.get_address());
}

fn check_netns_flag() {
    let network = TestNetwork::new();
    let container = Container::start_container(&network, 80, 8080);
    let _service = create_slow_sample().start_service(&container.namespace);
    let flags = format!("--port 8080 --netns {} {FLAGS}", container.namespace.get_path());
    let agent = Agent::start_agent(&network.server, &flags);
    wait_for_stage(Stage::Ready);
    send_mixed_requests(&Load::new(container.get_published_address(Family::V4)), &network.client);
    assert_counts(&agent, COMPLETED_COUNT, ABANDONED_COUNT);
}

fn check_unrelated_traffic() {
    let (network, other_network) = (TestNetwork::new(), TestNetwork::new());
    let service = create_slow_sample().start_service(&network.server);
    let other_port = create_slow_sample().with_port(8081).start_service(&network.server);
    let other_namespace = create_slow_sample().start_service(&other_network.server);
    // These predate the agent, so it sees their packets without having seen their handshakes.
    let mut other_connections =
        other_network.client.open_idle_connections(other_namespace.get_address(), 3);
    let agent = Agent::protect_port(&service, FLAGS);
    wait_for_stage(Stage::Ready);
    send_mixed_requests(&Load::new(other_namespace.get_address()), &other_network.client);
    send_mixed_requests(&Load::new(other_port.get_address()), &network.client);
    for connection in &mut other_connections {
        assert_eq!(connection.http_get("/cached").unwrap().status, 200);
    }
    assert_eq!(network.client.http_get(service.get_address(), "/cached").unwrap().status, 200);
    assert_counts(&agent, 1, 0);
}

fn check_preexisting_connections() {
    let network = TestNetwork::new();
    let service = create_slow_sample().start_service(&network.server);
    let mut connections = network.client.open_idle_connections(service.get_address(), 10);
    let agent = Agent::protect_port(&service, FLAGS);
    wait_for_stage(Stage::Ready);
    for connection in &mut connections {
        assert!((0..3).all(|_| connection.http_get("/cached").unwrap().status == 200));
    }
    for connection in &mut connections[..4] {
        connection.0.set_read_timeout(Some(ms(100))).unwrap();
        assert!(connection.http_get("/").is_err());
        connection.0.shutdown(std::net::Shutdown::Both).unwrap();
    }
    drop(connections);
    thread::sleep(SLOW_POOL.service_time);
    assert_counts(&agent, 30, 4);
}

fn check_killed_service() {
    let network = TestNetwork::new();
    let mut service = create_slow_sample().start_service(&network.server);
    let agent = Agent::protect_port(&service, FLAGS);
    wait_for_stage(Stage::Ready);
    service.apply_change(ServiceChange::Hang);
    let load = Load::new(service.get_address())
        .with_deadline(secs(10))
        .add_phase(0, ms(100))
        .add_burst(10);
    let load = load.start_load(&network.client);
    // `requests` is null while the service has no listener.
    let has_in_flight =
        |count: u64| agent.get_status().get_service()["requests"]["in_flight"] == count;
    assert!(poll_until(secs(3), || has_in_flight(10)), "{}", agent.get_status());
    service.restart();
    assert_eq!(load.wait_for_report().get_outcome_ratio(Outcome::Reset), 1.0);
    assert!(poll_until(secs(3), || has_in_flight(0)), "{}", agent.get_status());
    let counts = agent.get_status().get_request_counts();
    print_result(format!("{counts:?}"));
    assert_eq!(counts.completed, 0);
}

/// A client that has closed its socket answers each later segment with a reset, such as a TLS
/// server's `close_notify` and its FIN. All but the first reach the listener.
fn create_connection_count_case(flags: &'static str) -> Case {
    Case::new(format!("connections over TLS and keep-alive {flags}").trim(), move || {
        let network = TestNetwork::new();
        let options = StackOptions { service_time: ms(100), uses_tls: true, ..SLOW_POOL };
        let service = Stack::Node.start_with_options(&network.server, options);
        let agent = Agent::protect_port(&service, flags);
        wait_for_stage(Stage::Ready);
        let load = Load::new(service.get_address()).with_tls(TlsVersion::V1_3).with_keep_alive(2);
        let report =
            load.with_cancellation(0.2, ms(200)).add_phase(20, secs(2)).run(&network.client);
        thread::sleep(ms(500));
        let opened = report.filter_records(|record| !record.connect_time.is_zero());
        assert_eq!(agent.get_status().get_counters().offered, opened.count_connections() as u64);
    })
}

#[test]
fn completed_and_abandoned_requests_are_counted_exactly() {
    run_cases([
        create_connection_count_case(""),
        create_connection_count_case("--max-rate 1000"),
        create_plain_case(Family::V4),
        create_plain_case(Family::V6),
        create_tls_case(Stack::Node, TlsVersion::V1_2, Family::V4, 0),
        create_tls_case(Stack::Node, TlsVersion::V1_3, Family::V6, 0),
        Case::new("requests in the accept queue", check_accept_queue),
        Case::new("MPTCP listener", check_mptcp_listener),
        Case::new("TCP_DEFER_ACCEPT", check_deferred_accept),
        Case::new("service in a child cgroup", check_child_cgroup),
        Case::new("--netns", check_netns_flag),
        Case::new("other ports and other namespaces", check_unrelated_traffic),
        Case::new("connections that predate the agent", check_preexisting_connections),
        Case::new("service killed with requests in flight", check_killed_service),
    ]);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn tls_requests_are_counted_exactly_on_every_stack() {
    let mut cases = Vec::new();
    for stack in [Stack::Node, Stack::GoPostgres, Stack::NginxPhpFpm] {
        for version in TlsVersion::ALL {
            cases.extend([0, 40].map(|rtt_ms| create_tls_case(stack, version, Family::V4, rtt_ms)));
        }
    }
    run_cases_in_batches(6, cases);
}

/// Returns the IDs of the programs that `agent` has attached to a cgroup.
fn list_cgroup_program_ids(agent: &Agent) -> Vec<String> {
    let parse_id = |fdinfo: String| {
        let id = fdinfo.lines().find_map(|line| line.strip_prefix("prog_id:\t"))?;
        fdinfo.contains("link_type:\tcgroup").then(|| id.to_owned())
    };
    agent.read_fdinfo().into_iter().filter_map(parse_id).collect()
}

#[test]
fn the_cgroup_programs_detach_when_the_agent_exits() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    for signal in [Signal::TERM, Signal::KILL] {
        let mut agent = Agent::protect_port(&service, "");
        let mut connection =
            network.client.open_idle_connections(service.get_address(), 1).remove(0);
        let program_ids = list_cgroup_program_ids(&agent);
        assert!(!program_ids.is_empty(), "the agent has no cgroup link");
        agent.send_signal(signal);
        agent.wait_for_exit();
        let is_loaded =
            |id| network.server.try_run_script(&format!("bpftool prog show id {id}")).is_success();
        wait_until("the programs are unloaded", || !program_ids.iter().any(is_loaded));
        assert_eq!(connection.http_get("/").unwrap().status, 200);
    }
}

#[test]
fn without_a_cgroup_tree_the_agent_reports_it_and_uses_the_accept_queue() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let flag = create_empty_cgroup_root_flag(&network);
    let output = network.server.run_connshed(&format!("check --port 8080 {flag}"));
    assert!(output.is_success(), "{output:?}");
    assert_contains(&output.stdout, "--cgroup-root");

    let agent = Agent::protect_port(&service, &format!("{FIXED_BUDGET_DROP} {flag}"));
    let message = get_condition(&agent, "accounting-unavailable");
    assert_contains(&message.unwrap_or_else(|| panic!("{}", agent.get_status())), "--cgroup-root");
    assert!(
        agent.get_status().get_service()["requests"]["completed"].is_null(),
        "{}",
        agent.get_status()
    );
    assert_protected(&network, service.get_address(), CAPACITY, "without request accounting");
}

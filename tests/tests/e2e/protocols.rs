//! `--action auto` follows the port's protocol, and the agent reports what it cannot shed.

use std::thread;
use std::time::Instant;

use crate::scenario::*;
use crate::support::*;

/// Normal load, then 3× from 1 s to 6 s.
const OVERLOAD: [(f64, f64); 2] = [(NORMAL_LOAD_FACTOR, 1.0), (3.0, 5.0)];

/// Runs `load`, and asserts that the agent sheds it with `expected_action` under `--action auto`.
#[track_caller]
fn assert_effective_action(deployment: &Deployment, load: Load, expected_action: &str) -> Report {
    let load = load.start_load(&deployment.network.client);
    load.sleep_until(secs(5.5));
    let status = deployment.agent.get_status();
    let (report, service) = (load.wait_for_report(), status.get_service());
    let counters = deployment.agent.get_status().get_counters();
    print_result(format!("effective action {}, {counters:?}", service["effective_action"]));
    assert_eq!(
        (&service["action"], &service["effective_action"]),
        (&"auto".into(), &expected_action.into())
    );
    assert!(counters.count_shed() > 0, "nothing was shed: {status}");
    assert_eq!(counters.responded > 0, expected_action == "respond", "{counters:?}");
    assert_eq!(report.count_outcome(Outcome::ProtocolError), 0, "{report}");
    report
}

fn check_plain_http() {
    let deployment = Deployment::start_stack(Stack::Node, "");
    let load = deployment.create_load(&[(NORMAL_LOAD_FACTOR, 1.0), (5.0, 5.0)]);
    let report = assert_effective_action(&deployment, load, "respond");
    assert!(report.count_outcome(Outcome::Unavailable) > 0, "{report}");
}

fn create_tls_case(version: TlsVersion) -> Case {
    Case::new(format!("TLS {version:?}"), move || {
        let options = StackOptions { uses_tls: true, ..SMALL_POOL };
        let start_service = |host: &Namespace| Stack::Node.start_with_options(host, options);
        let deployment = Deployment::start_service(TestNetwork::new(), start_service, FIXED_BUDGET);
        assert_effective_action(
            &deployment,
            deployment.create_load(&OVERLOAD).with_tls(version),
            "drop",
        );
    })
}

fn check_line_protocol() {
    let deployment = Deployment::start_with_nominal_capacity(Stack::NodeLineProtocol, FIXED_BUDGET);
    assert_effective_action(
        &deployment,
        deployment.create_load(&OVERLOAD).with_command("PING"),
        "drop",
    );
}

/// The HTTP/2 connection preface resembles an HTTP/1 request line.
fn check_unknown_protocol_and_http2() {
    let deployment = Deployment::start_with_nominal_capacity(Stack::NodeHttp2, "");
    let (agent, client) = (&deployment.agent, &deployment.network.client);
    let assert_drops = || {
        agent.run_command("override closed");
        assert!(!is_admitted(client, deployment.service.get_address()), "{}", agent.get_status());
        assert_eq!(agent.get_status().get_service()["effective_action"], "drop");
        agent.run_command("override clear");
    };
    assert_drops();
    let report = deployment
        .create_load(&[(0.2, 2.0)])
        .run_with_client(ExternalClient::Http2Visitors, client);
    assert_eq!(report.get_answered_ratio(), 1.0, "{report}");
    assert_drops();
    print_result(format!("{:?}", agent.get_status().get_counters()));
}

fn check_multiplexed_condition() {
    let flags = "--scrape http://127.0.0.1:9080/metrics";
    let deployment = Deployment::start_with_nominal_capacity(Stack::NodeHttp2, flags);
    let (agent, client) = (&deployment.agent, &deployment.network.client);
    let load = deployment.create_load(&[(NORMAL_LOAD_FACTOR, 1.0), (3.0, 6.0)]);
    thread::scope(|scope| {
        scope.spawn(|| load.run_with_client(ExternalClient::Http2Multiplexed, client));
        let has_queue = || {
            let metrics =
                Metrics::fetch_from(&deployment.network.server, ([127, 0, 0, 1], 9080).into());
            metrics.sum_series("hikaricp_connections_pending", &[]) >= Some(10.0)
        };
        wait_until("the overload starts", has_queue);
        let start = Instant::now();
        wait_for_condition(agent, "multiplexed", secs(5));
        print_result(format!("reported {:.1?} into the overload", start.elapsed()));
    });
}

fn check_exempt_allowance_condition() {
    let flags = format!("{FIXED_BUDGET} --exempt {}", Family::V4.get_client_address());
    let deployment = Deployment::start_sample(SampleConfig::with_pool(4, ms(40)), &flags);
    let load =
        deployment.create_load(&[(0.1, 1.0), (3.0, 6.0)]).start_load(&deployment.network.client);
    load.sleep_until(secs(0.8));
    assert_eq!(get_condition(&deployment.agent, "exempt-allowance-exhausted"), None);
    let message = wait_for_condition(&deployment.agent, "exempt-allowance-exhausted", secs(5));
    print_result(&message);
    assert_contains(&message, "exempt");
}

#[test]
fn the_action_and_the_conditions_match_the_protocol() {
    run_cases([
        Case::new("plain HTTP/1", check_plain_http),
        create_tls_case(TlsVersion::V1_2),
        create_tls_case(TlsVersion::V1_3),
        Case::new("a line protocol", check_line_protocol),
        Case::new("no traffic, then cleartext HTTP/2", check_unknown_protocol_and_http2),
        Case::new("overloaded HTTP/2", check_multiplexed_condition),
        Case::new("exempt allowance", check_exempt_allowance_condition),
    ]);
}

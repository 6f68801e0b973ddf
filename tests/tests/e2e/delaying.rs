//! `--delay-requests` delays requests on established connections without damaging any.

use std::thread;
use std::time::Duration;

use crate::scenario::*;
use crate::support::*;

const FLAGS: &str = "--delay-requests --max-wait 250ms";
/// Below TCP's minimum retransmission timeout of 200 ms, which a delayed request waits at least once.
const MAX_UNDELAYED_LATENCY: Duration = Duration::from_millis(190);
/// Normal load, then 3× from 1 s to 7 s.
const OVERLOAD: [(f64, f64); 2] = [(NORMAL_LOAD_FACTOR, 1.0), (3.0, 6.0)];
const DURATION: Duration = Duration::from_secs(7);
/// A time at which the agent is limiting the overload.
const LIMITED_TIME: Duration = Duration::from_secs(3);

#[track_caller]
fn get_delayed_count(agent: &Agent) -> u64 {
    let status = agent.get_status();
    let count = status.get_service()["requests"]["delayed"].as_u64();
    count.unwrap_or_else(|| panic!("status has no `requests.delayed`: {status}"))
}

/// Starts an overload from a connection pool that is much larger than the concurrency limit.
fn start_overload(deployment: &Deployment, tls_version: Option<TlsVersion>) -> RunningLoad {
    let load =
        deployment.create_load(&OVERLOAD).with_keep_alive(u32::MAX).with_idle_connections(100);
    load.with_tls(tls_version).start_load(&deployment.network.client)
}

/// Returns a light load that uses only connections that it opened before the overload.
fn create_probe(deployment: &Deployment) -> Load {
    const CONNECTION_COUNT: usize = 50;
    Load::new(deployment.service.get_address())
        .with_seed(1)
        .with_deadline(secs(20))
        .with_keep_alive(u32::MAX)
        .with_idle_connections(CONNECTION_COUNT)
        .with_max_connections(CONNECTION_COUNT)
        .add_phase(10, DURATION)
}

#[track_caller]
fn assert_not_delayed(report: &Report) {
    assert!(
        report.get_answered_ratio() == 1.0
            && report.get_latency_quantile(1.0) < MAX_UNDELAYED_LATENCY,
        "{report}"
    );
}

#[track_caller]
fn assert_some_delayed(report: &Report) {
    assert!(
        report.count_requests() > 0 && report.get_latency_quantile(1.0) > MAX_UNDELAYED_LATENCY,
        "none was delayed: {report}"
    );
}

fn create_checksum_case(tls_version: Option<TlsVersion>) -> Case {
    Case::new(format!("POST bodies, TLS {tls_version:?}"), move || {
        let options = StackOptions { uses_tls: tls_version.is_some(), ..SMALL_POOL };
        let start_service = |host: &Namespace| Stack::Node.start_with_options(host, options);
        let deployment = Deployment::start_service(TestNetwork::new(), start_service, FLAGS);
        // Both a body within one segment and a body of many segments.
        let posts = [200, 50_000].map(|size| {
            let load = create_probe(&deployment).with_tls(tls_version);
            load.with_post_body(size, Duration::ZERO).start_load(&deployment.network.client)
        });
        let overload = start_overload(&deployment, tls_version).wait_for_report();
        let [small, large] = posts.map(RunningLoad::wait_for_report);
        let posts = small.merge_records(&large);
        print_result(format!("maximum latency {:.0?}; {posts}", posts.get_latency_quantile(1.0)));
        assert_eq!((posts.get_answered_ratio(), posts.count_connections()), (1.0, 0), "{posts}");
        assert_eq!(overload.count_outcome(Outcome::Reset), 0, "{overload}");
        assert!(get_delayed_count(&deployment.agent) > 0, "no request was delayed");
    })
}

fn check_exempt_source() {
    let flags = format!("{FLAGS} --exempt {} --exempt-rate 1000", Family::V4.get_source_address(1));
    let deployment = Deployment::start_stack(Stack::Node, &flags);
    let probes = [1, 2].map(|source| {
        create_probe(&deployment)
            .with_path("/health")
            .with_sources([source])
            .start_load(&deployment.network.client)
    });
    let _overload = start_overload(&deployment, None);
    let [exempt, other] = probes.map(RunningLoad::wait_for_report);
    print_result(format!(
        "maximum latency {:.0?} exempt, {:.0?} otherwise",
        exempt.get_latency_quantile(1.0),
        other.get_latency_quantile(1.0)
    ));
    assert_not_delayed(&exempt);
    assert_some_delayed(&other);
}

fn check_departed_client() {
    let deployment = Deployment::start_stack(Stack::Node, FLAGS);
    let (client, address) = (&deployment.network.client, deployment.service.get_address());
    let connections = client.open_idle_connections(address, 20);
    let overload = start_overload(&deployment, None);
    // Before the pool's excess connections have timed out.
    overload.sleep_until(secs(1.4));
    // The service answers a marker immediately, so a timeout means that the request was delayed.
    let mut abandoned_paths = Vec::new();
    for (index, mut connection) in connections.into_iter().enumerate() {
        let path = format!("/marker/{index}");
        connection.0.set_read_timeout(Some(ms(150))).unwrap();
        if connection.http_get(&path).is_err() {
            abandoned_paths.push(path);
        }
    }
    overload.wait_for_report();
    // The closed sockets retransmit with exponential backoff, the fifth time after 6.2 s. By then the
    // overload has ended, and a request that the agent had only postponed would be delivered.
    thread::sleep(secs(5));

    let markers = client.http_get(address, "/markers").unwrap().body;
    let delivered: Vec<_> =
        markers.lines().filter(|path| abandoned_paths.iter().any(|it| it == path)).collect();
    print_result(format!(
        "{} abandoned while delayed, {} delivered",
        abandoned_paths.len(),
        delivered.len()
    ));
    assert!(!abandoned_paths.is_empty(), "no request was delayed");
    assert!(delivered.is_empty(), "the service received {delivered:?}");
}

fn check_websockets() {
    let deployment = Deployment::start_stack(Stack::Node, FLAGS);
    let _overload = start_overload(&deployment, None);
    let messages = Load::new(deployment.service.get_address()).add_phase(20, DURATION);
    let report =
        messages.run_with_client(ExternalClient::WebSocketMessages, &deployment.network.client);
    print_result(format!("maximum latency {:.0?}", report.get_latency_quantile(1.0)));
    assert_not_delayed(&report);
    assert!(get_delayed_count(&deployment.agent) > 0, "no request was delayed");
}

fn check_http2() {
    let flags = format!("{FLAGS} --scrape http://127.0.0.1:9080/metrics");
    let deployment = Deployment::start_with_nominal_capacity(Stack::NodeHttp2, &flags);
    let load = deployment.create_load(&OVERLOAD);
    let report = load.run_with_client(ExternalClient::Http2Multiplexed, &deployment.network.client);
    let delayed_count = get_delayed_count(&deployment.agent);
    print_result(format!("{delayed_count} delayed; {report}"));
    assert!(
        report.get_outcome_ratio(Outcome::ResponseTimedOut) > 0.5,
        "the service was not overloaded: {report}"
    );
    assert_eq!((delayed_count, report.count_outcome(Outcome::Reset)), (0, 0));
}

fn check_lease_expiry() {
    let deployment = Deployment::start_stack(Stack::Node, FLAGS);
    let probe =
        create_probe(&deployment).with_path("/health").start_load(&deployment.network.client);
    let overload = start_overload(&deployment, None);
    overload.sleep_until(LIMITED_TIME);
    deployment.agent.send_signal(Signal::STOP);
    let report = probe.wait_for_report();
    let after = report.select_after(LIMITED_TIME + secs(2));
    print_result(format!(
        "maximum latency {:.0?} from 2 s after the agent froze",
        after.get_latency_quantile(1.0)
    ));
    assert_eq!(report.get_answered_ratio(), 1.0, "{report}");
    assert_not_delayed(&after);
    assert_some_delayed(&report.select_before(LIMITED_TIME));
}

fn create_normal_load_case(flags: &'static str) -> Case {
    Case::new(format!("70% load with bursts, {flags}"), move || {
        let deployment = Deployment::start_sample(SampleConfig::with_pool(4, ms(20)), flags);
        // Each burst is 100 ms of work.
        let add_period =
            |load: Load, _| load.add_phase(0.7 * deployment.capacity, secs(1.5)).add_burst(20);
        let load = (0..5).fold(deployment.create_load(&[]).with_keep_alive(u32::MAX), add_period);
        let report = load.run(&deployment.network.client);
        let delayed_count = get_delayed_count(&deployment.agent);
        print_result(format!("{delayed_count} delayed; {report}"));
        assert_eq!((delayed_count, report.get_answered_ratio()), (0, 1.0));
    })
}

#[test]
fn delayed_requests_arrive_intact_and_only_eligible_requests_are_delayed() {
    run_cases([
        create_checksum_case(None),
        create_checksum_case(Some(TlsVersion::V1_3)),
        Case::new("exempt source", check_exempt_source),
        Case::new("client that has left", check_departed_client),
        Case::new("WebSockets", check_websockets),
        Case::new("HTTP/2", check_http2),
        Case::new("lease expiry", check_lease_expiry),
        create_normal_load_case(FLAGS),
    ]);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn delaying_works_with_tls_1_2_and_the_default_budget() {
    run_cases([
        create_checksum_case(Some(TlsVersion::V1_2)),
        create_normal_load_case("--delay-requests"),
    ]);
}

//! Fairness, priority classes, and the responses that shed clients receive.

use std::{io::Write, net::SocketAddr};

use crate::support::*;

#[test]
fn low_rate_sources_are_admitted_during_a_flood_in_both_families() {
    for family in Family::ALL {
        let network = TestNetwork::new();
        let service = create_pool_config().start_service(&network.server);
        let (agent, address) = (
            Agent::protect_service(&service, FIXED_BUDGET_DROP),
            service.get_family_address(family),
        );
        // The IPv6 flood rotates through addresses of one /64.
        let create_address = |n| std::net::Ipv6Addr::new(0xfd00, 0xc5, 1, 99, 0, 0, 0, n).into();
        let flood_sources: Vec<_> = if family == Family::V6 {
            (1..1000).map(create_address).collect()
        } else {
            vec![family.get_source_address(99)]
        };
        let flood = create_spike_load(address, CAPACITY, 10.0, secs(3.5))
            .with_source_addresses(flood_sources)
            .start_load(&network.client);
        let light = Load::new(address)
            .with_sources(1..21)
            .with_seed(1)
            .add_phase(0.5 * CAPACITY, secs(3.5))
            .start_load(&network.client);
        light.sleep_until(secs(3));
        let top = agent.get_status().get_service()["shed_sources"][0]["source"].clone();
        assert_eq!(top, if family == Family::V6 { "fd00:c5:1:63::/64" } else { "198.19.0.99" });
        let (flood, light) = (
            flood.cancel_at_end().select_after(MEASUREMENT_START),
            light.wait_for_report().select_after(MEASUREMENT_START),
        );
        assert!(light.get_answered_ratio() > 0.95, "{light}");
        assert!(flood.get_goodput() + light.get_goodput() > 0.8 * CAPACITY, "{flood}");
    }
}

#[test]
fn health_checks_and_small_classes_are_admitted_beside_a_flooding_class() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    let [checker, small] = [1, 2].map(|n| Family::V4.get_source_address(n));
    let flags = format!(
        "{FIXED_BUDGET_DROP} --exempt {checker} --class top=60%:{} --class small=30%:{small}",
        Family::V4.get_client_address()
    );
    let agent = Agent::protect_service(&service, &flags);
    let _flood = create_spike_load(service.get_address(), CAPACITY, 10.0, secs(3.5))
        .start_load(&network.client);
    let checks = Load::new(service.get_address())
        .with_sources([1])
        .with_path("/health")
        .with_arrivals(Arrivals::Even)
        .add_phase(10, secs(3.5))
        .start_load(&network.client);
    let small = Load::new(service.get_address())
        .with_sources([2])
        .add_phase(CAPACITY, secs(3.5))
        .start_load(&network.client);
    assert_min_goodput(
        &small.cancel_at_end().select_after(MEASUREMENT_START),
        0.3 * CAPACITY,
        "the small class",
    );
    assert_eq!(checks.wait_for_report().get_answered_ratio(), 1.0);
    let count_connections = |class, verdict| {
        agent
            .fetch_metrics()
            .sum_series("connshed_connections_total", &[("class", class), ("verdict", verdict)])
    };
    assert_eq!(
        (
            count_connections("exempt", "dropped"),
            count_connections("top", "dropped") > Some(1000.0)
        ),
        (Some(0.0), true)
    );
}

fn run_curl(network: &TestNetwork, address: SocketAddr, options: &str) -> String {
    network.client.run_script(&format!("curl --silent --show-error --include --noproxy '*' --max-time 10 {options} 'http://{address}/'"))
}

#[test]
fn the_responder_sends_503s_and_goodput_holds() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    let agent = Agent::protect_service(&service, &format!("{FIXED_BUDGET} --action respond"));
    let load = create_spike_load(service.get_address(), CAPACITY, 10.0, secs(30))
        .start_load(&network.client);
    load.sleep_until(MEASUREMENT_START);
    // curl uses the flood's source address, so fairness does not prioritize it.
    let is_shed =
        |_| run_curl(&network, service.get_address(), "").contains("Connshed-Reason: overload");
    assert!((0..10).any(is_shed), "no request got a 503");
    load.sleep_until(secs(3));
    let report = load.get_partial_report().select_between(MEASUREMENT_START, secs(3));
    assert_min_goodput(&report, CAPACITY, "respond");
    assert!(
        report.count_outcome(Outcome::Unavailable) > 200
            && report.count_outcome(Outcome::Reset) == 0,
        "{report}"
    );
    assert!(agent.get_status().get_counters().responded > 200);
}

#[test]
fn curl_receives_a_complete_503_without_reaching_the_service() {
    for cookies in [1, 2] {
        let network = TestNetwork::new();
        network.server.set_sysctl("net.ipv4.tcp_syncookies", cookies);
        let service = create_pool_config().start_service(&network.server);
        let agent = Agent::protect_service(&service, "--action respond");
        agent.run_command("override closed");
        let upload = format!(
            "--header Expect: --data-binary @{}",
            quote_argument(network.client.write_file("upload", vec![b'x'; 2 << 20]))
        );
        let mut delays = std::collections::BTreeSet::new();
        for family in Family::ALL {
            for options in ["", "", "", "", "", &upload] {
                let reply = run_curl(&network, service.get_family_address(family), options);
                assert_contains(&reply, "HTTP/1.1 503");
                let body: serde_json::Value =
                    serde_json::from_str(reply.lines().last().unwrap()).unwrap();
                assert_eq!(body["reason"], "override");
                assert_contains(&reply, &format!("Retry-After: {}\r", body["retry_after_seconds"]));
                delays.insert(body["retry_after_seconds"].as_u64());
            }
        }
        assert!(delays.len() > 1, "Retry-After has no jitter");
        assert_eq!(
            (service.fetch_completed_count(), agent.get_status().get_counters().responded),
            (0.0, 12)
        );
    }
}

#[test]
fn slow_and_silent_clients_cannot_exhaust_the_responder() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = Agent::protect_service(&service, "--action respond");
    agent.run_command("override closed");
    let files = agent.count_open_files();
    let open_connection = |n: usize| {
        std::thread::sleep(ms(1));
        let mut stream =
            std::net::TcpStream::connect_timeout(&service.get_address(), ms(20)).ok()?;
        stream.write_all(&b"GET / HT"[..n % 2 * 8]).ok().map(|()| stream)
    };
    let held: Vec<_> =
        network.client.run_closure(|| (0..1000).filter_map(open_connection).collect());
    assert!(held.len() > 300, "{}", held.len());
    assert!(agent.count_open_files() <= files + 260);
    assert_contains(&run_curl(&network, service.get_address(), ""), "503");
    wait_until("the responder closes its connections", || agent.count_open_files() <= files);
}

/// The hook may have no state for the earlier connection, which can predate the agent or have
/// expired.
#[test]
fn a_refusal_that_meets_time_wait_is_prompt_and_counted_once() {
    let cases = [(Hook::SkLookup, 0), (Hook::SkLookup, 1), (Hook::Xdp, 1)];
    for ((hook, rfc1337), is_known) in cases.into_iter().flat_map(|it| [(it, true), (it, false)]) {
        let network = TestNetwork::new();
        network.server.set_sysctl("net.ipv4.tcp_rfc1337", rfc1337);
        let service = SampleConfig::with_blocking_workers(4, ms(0)).start_service(&network.server);
        let mut agent = Agent::protect_service(&service, &hook.format_flags(Action::Refuse));
        let load = Load::new(service.get_address())
            .with_ports(2000..2020)
            .with_arrivals(Arrivals::Even)
            .add_phase(100, ms(200));
        assert_eq!(load.run(&network.client).get_answered_ratio(), 1.0);
        assert_contains(&network.server.run_script("ss -Htn state time-wait"), ":2010");
        std::thread::sleep(ms(300));
        if !is_known {
            agent.kill();
            agent.restart();
        }
        agent.run_command("override closed");
        let report = load.run(&network.client);
        let refused = report.count_outcome(Outcome::Refused) + report.count_outcome(Outcome::Reset);
        assert_eq!(
            (refused, agent.get_status().get_counters().refused as usize),
            (report.count_requests(), report.count_requests()),
            "{hook}, rfc1337 {rfc1337}, known {is_known}: {report}"
        );
    }
}

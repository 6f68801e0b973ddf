//! Queue signals from real stacks, misleading signals, and `check`.

use crate::support::*;

fn assert_stack_protection(stack: Stack) {
    let network = TestNetwork::new();
    let service = stack.start_service(&network.server);
    let capacity = service.get_capacity(&network.client);
    let checked = network.server.run_connshed(&format!("check {}", service.get_agent_flags()));
    assert!(checked.is_success(), "{checked:?}");

    let agent = Agent::protect_service(&service, FIXED_BUDGET_DROP);
    let normal =
        Load::new(service.get_address()).add_phase(0.7 * capacity, secs(1.5)).run(&network.client);
    assert_eq!(
        (normal.get_answered_ratio(), agent.get_status().get_counters().count_shed()),
        (1.0, 0),
        "{normal}"
    );
    assert_protected(&network, service.get_address(), capacity, format!("{stack:?}"));
}

#[test]
fn go_with_database_sql_is_protected() {
    assert_stack_protection(Stack::GoPostgres);
}

#[test]
fn go_behind_pgbouncer_is_protected() {
    assert_stack_protection(Stack::GoPgBouncer);
}

#[test]
fn puma_is_protected() {
    assert_stack_protection(Stack::Puma);
}

#[test]
fn node_is_protected_with_no_metrics() {
    assert_stack_protection(Stack::Node);
}

#[test]
fn idle_connections_neither_count_as_waiting_nor_hide_overload() {
    let network = TestNetwork::new();
    let service =
        create_pool_config().with_exports(ExportedMetrics::None).start_service(&network.server);
    let _idle = network.client.open_idle_connections(service.get_address(), 15_000);
    let checked = network.server.run_connshed("check --port 8080 --max-in-flight 10");
    assert_contains(&checked.stdout, "0 completed, 0 in flight");
    let agent = Agent::protect_service(
        &service,
        &format!("{FIXED_BUDGET} --max-in-flight 10 --action refuse"),
    );
    let report = create_spike_load(service.get_address(), CAPACITY, 5.0, secs(4))
        .start_load(&network.client)
        .cancel_at_end();
    assert_eq!(report.select_before(SPIKE_START).get_answered_ratio(), 1.0);
    assert_min_goodput(&report.select_after(secs(2.5)), CAPACITY, agent.get_status());
}

#[test]
fn an_in_process_queue_is_protected_without_any_exported_signal() {
    let network = TestNetwork::new();
    let service =
        create_pool_config().with_exports(ExportedMetrics::None).start_service(&network.server);
    let agent = Agent::protect_port(&service, "");
    let report = create_spike_load(service.get_address(), CAPACITY, 2.0, secs(7.5))
        .start_load(&network.client)
        .cancel_at_end();
    assert_min_goodput(&report.select_after(SPIKE_START + secs(5)), CAPACITY, agent.get_status());
    assert!(agent.get_status().is_shedding(), "{}", agent.get_status());
}

#[test]
fn a_gauge_that_is_a_second_old_still_protects() {
    let network = TestNetwork::new();
    let service = create_pool_config()
        .with_exports(ExportedMetrics::CachedGauge)
        .start_service(&network.server);
    let agent = Agent::protect_service(&service, FIXED_BUDGET_DROP);
    let report = create_spike_load(service.get_address(), CAPACITY, 2.0, secs(8))
        .start_load(&network.client)
        .cancel_at_end();
    assert_min_goodput(&report.select_after(secs(5)), CAPACITY, agent.get_status());
}

#[test]
fn a_hung_pool_is_overload_until_shedding_proves_ineffective() {
    let network = TestNetwork::new();
    let service =
        create_pool_config().with_exports(ExportedMetrics::Wait).start_service(&network.server);
    let agent = Agent::protect_service(&service, &format!("{FIXED_BUDGET} --action refuse"));
    let load = Load::new(service.get_address())
        .with_deadline(secs(0.5))
        .add_phase(200, secs(45))
        .start_load(&network.client);
    load.sleep_until(secs(1.5));
    service.apply_change(ServiceChange::Hang);
    wait_for_state(&agent, "shedding");
    // The agent first allows time for the requests that were abandoned before it shed.
    assert!(poll_until(secs(35), || get_condition(&agent, "shedding-ineffective").is_some()));
    assert_eq!(
        agent
            .fetch_metrics()
            .sum_series("connshed_condition", &[("condition", "shedding-ineffective")]),
        Some(1.0)
    );
    assert_contains(&agent.read_log(), "shedding-ineffective");
    assert!(
        (0..5).all(|_| is_admitted(&network.client, service.get_address())),
        "{}",
        agent.get_status()
    );
}

#[test]
fn a_scrape_on_the_protected_port_passes_while_other_local_clients_are_shed() {
    for hook in [Hook::SkLookup, Hook::SocketFilter] {
        let network = TestNetwork::new();
        let mut service =
            create_pool_config().with_metrics_port(8080).start_service(&network.server);
        assert_contains(
            &network.server.run_connshed(&format!("check {}", service.get_agent_flags())).stdout,
            "shares the protected port",
        );
        let agent = start_closed_agent(&network, &service, hook);
        // The restart makes the agent reconnect while the port is closed to other clients.
        service.restart();
        std::thread::sleep(secs(2));
        assert_eq!(
            agent
                .fetch_metrics()
                .sum_series("connshed_signal_state", &[("signal", "depth"), ("state", "healthy")]),
            Some(1.0),
            "{hook}"
        );
        assert!(!is_admitted(&network.server, "127.0.0.1:8080".parse().unwrap()), "{hook}");
    }
}

#[test]
fn an_unreachable_signal_holds_the_limit_and_then_fails_open() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    let flags =
        format!("{FIXED_BUDGET} --action refuse {}", create_empty_cgroup_root_flag(&network));
    let agent = Agent::protect_service(&service, &flags);
    let load = create_spike_load(service.get_address(), CAPACITY, 2.0, secs(20))
        .start_load(&network.client);
    load.sleep_until(secs(2));
    network.server.run_script("nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }; add rule inet t c tcp dport 9080 drop'");
    wait_until("the rate is held", || get_condition(&agent, "signal-holding").is_some());
    assert!(
        agent.fetch_metrics().sum_series("connshed_signal_state", &[("state", "holding")])
            >= Some(1.0)
    );
    wait_for_state(&agent, "blind");
    assert_eq!(
        agent.fetch_metrics().sum_series("connshed_signal_depth", &[("signal", "depth")]),
        None
    );
    assert!((0..20).all(|_| is_admitted(&network.client, service.get_address())));
    assert_min_goodput(
        &load.get_partial_report().select_between(secs(2.5), secs(4.5)),
        CAPACITY,
        "while held",
    );
}

#[test]
fn check_fails_only_for_what_would_stop_run() {
    let network = TestNetwork::new();
    let run_check =
        |flags: &str| network.server.run_connshed(&format!("check --port 8080 {flags}"));
    let scrape = "--scrape http://127.0.0.1:9080/metrics";
    let without_listener = run_check(&format!("{scrape} --action respond"));
    assert!(without_listener.is_success(), "{without_listener:?}");
    assert_contains(&without_listener.stdout, "would wait");
    assert_contains(&without_listener.stdout, "plain HTTP");

    let service = create_pool_config().start_service(&network.server);
    let _load = Load::new(service.get_address())
        .with_keep_alive(10_000)
        .add_phase(400, secs(10))
        .start_load(&network.client);
    std::thread::sleep(ms(500));
    let with_listener = run_check(scrape);
    assert!(with_listener.is_success(), "{with_listener:?}");
    ["HikariCP", "backlog of 4096", "waiting", "long-lived"]
        .into_iter()
        .for_each(|text| assert_contains(&with_listener.stdout, text));

    let misspelled = run_check(&format!("{scrape} --depth-metric hikaricp_connection_pending"));
    assert_eq!(misspelled.code, Some(1));
    assert_contains(&misspelled.stdout, "hikaricp_connections_pending");
    assert_eq!(run_check("--interface eth9").code, Some(1));
}

#[test]
fn credentials_appear_in_no_log_status_or_label() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = Agent::protect_service(
        &service,
        "--scrape 'http://user:hunter2@127.0.0.1:1/metrics?token=hunter2'",
    );
    wait_for_state(&agent, "blind");
    let set = agent.run_command("set 'scrape=http://127.0.0.1:2/?token=hunter2' 'depth-metric=waiting{pool=\"Password=hunter2\"}'");
    let path =
        agent.run_command("set 'depth-metric=$[?@.pool == \"pg://app:hunter2@db\"].waiting'");
    let refused = agent.try_run_command("set scrape=ftp://user:hunter2@localhost/").stderr;
    let usage = network
        .server
        .run_connshed("run --port 1 --pgbouncer mysql://user:hunter2@localhost")
        .stderr;
    let unclosed = "run --port 1 --depth-metric 'waiting{pool=\"Password=hunter2\"'";
    let outputs = [
        set,
        path,
        network.server.run_connshed(unclosed).stderr,
        refused,
        usage,
        agent.run_command("status"),
        agent.run_command("status --json"),
        agent.run_command("events"),
        agent.fetch_metrics().text,
        agent.read_log(),
    ];
    outputs
        .iter()
        .for_each(|text| assert!(!text.is_empty() && !text.contains("hunter2"), "{text}"));
}

//! An overloaded service keeps its goodput, and recovers.

use crate::support::*;

/// Runs one spike for each hook with `drop` and `refuse`, and checks goodput, latency, recovery and
/// counters.
fn assert_spike_protection(start: impl Fn(&TestNetwork) -> Service) {
    const SPIKE_END_SECONDS: f64 = 3.5;
    let mut known_capacity = None;
    for (hook, action) in
        Hook::list_hook_action_pairs().filter(|&(_, action)| action != Action::Respond)
    {
        let network = TestNetwork::new();
        let service = start(&network);
        let capacity = *known_capacity.get_or_insert_with(|| service.get_capacity(&network.client));
        let agent = Agent::protect_service(
            &service,
            &format!("{FIXED_BUDGET} {}", hook.format_flags(action)),
        );
        let load =
            create_spike_load(service.get_address(), capacity, 10.0, secs(SPIKE_END_SECONDS))
                .add_phase(0.5 * capacity, secs(1.5))
                .start_load(&network.client);
        load.sleep_until(secs(2));
        assert!(agent.get_status().is_shedding(), "{hook} {action}");

        let report = load.wait_for_report();
        let context = format!("{hook} {action}");
        assert_min_goodput(
            &report.select_between(MEASUREMENT_START, secs(SPIKE_END_SECONDS)),
            capacity,
            &context,
        );
        // Excludes the spike's last second, whose dropped SYNs are retransmitted and admitted after
        // the spike.
        let admitted = report.select_between(MEASUREMENT_START, secs(SPIKE_END_SECONDS - 1.0));
        assert!(admitted.get_latency_quantile(0.95) < ms(400), "{context}: {admitted}");
        let after = report.select_after(secs(SPIKE_END_SECONDS + 1.0));
        assert!(after.get_answered_ratio() > 0.98, "{context}: {after}");
        assert_eq!(report.count_outcome(Outcome::Reset), 0, "{context}");

        let counters = agent.get_status().get_counters();
        assert_eq!(counters.offered, counters.admitted + counters.count_shed());
        if action == Action::Refuse {
            let is_within_one_percent =
                |agent: u64, client: usize| (agent as f64 / client as f64 - 1.0).abs() < 0.01;
            assert!(
                is_within_one_percent(counters.refused, report.count_outcome(Outcome::Refused)),
                "{context}: {counters:?}, {report}"
            );
            assert!(
                is_within_one_percent(counters.offered, report.count_connections()),
                "{context}: {counters:?}, {report}"
            );
        }
    }
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn gunicorn_is_protected_on_every_hook() {
    assert_spike_protection(|network| Stack::Gunicorn.start_service(&network.server));
}

#[test]
fn a_scraped_pool_is_protected_on_every_hook() {
    assert_spike_protection(|network| create_pool_config().start_service(&network.server));
}

#[test]
fn goodput_collapses_in_the_same_spike_without_the_agent() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    let report = create_spike_load(service.get_address(), CAPACITY, 10.0, secs(3))
        .start_load(&network.client)
        .cancel_at_end()
        .select_after(secs(2));
    assert!(report.get_goodput() < 0.1 * CAPACITY, "{report}");
}

#[test]
fn the_limit_tracks_a_slowdown_and_a_recovery() {
    for (exports, action) in
        [(ExportedMetrics::GaugeAndWait, Action::Refuse), (ExportedMetrics::Wait, Action::Drop)]
    {
        let network = TestNetwork::new();
        let service = create_pool_config().with_exports(exports).start_service(&network.server);
        let _agent = Agent::protect_service(&service, &format!("{FIXED_BUDGET} --action {action}"));
        let load = Load::new(service.get_address())
            .add_phase(0.8 * CAPACITY, secs(5.5))
            .start_load(&network.client);
        load.sleep_until(secs(0.5));
        service.apply_change(ServiceChange::Slowdown(4.0));
        load.sleep_until(secs(3.5));
        service.apply_change(ServiceChange::Recovery);
        let report = load.wait_for_report();
        assert_min_goodput(
            &report.select_between(secs(2), secs(3.5)),
            CAPACITY / 4.0,
            format!("{exports:?}"),
        );
        assert!(
            report.select_after(secs(4.5)).get_shed_ratio() < 0.02,
            "{exports:?}: {}",
            report.select_after(secs(4.5))
        );
    }
}

#[test]
fn an_accept_queue_overflow_starts_shedding_before_the_budget() {
    for (backlog, hook) in [(128, Hook::SocketFilter), (511, Hook::SkLookup)] {
        let network = TestNetwork::new();
        let service = SampleConfig::with_blocking_workers(25, ms(10))
            .with_backlog(backlog)
            .start_service(&network.server);
        let agent = Agent::protect_service(
            &service,
            &format!("{FIXED_BUDGET} {}", hook.format_flags(Action::Drop)),
        );
        let report = create_spike_load(service.get_address(), 2500.0, 3.0, secs(2.5))
            .start_load(&network.client)
            .cancel_at_end();
        assert_min_goodput(&report.select_after(MEASUREMENT_START), 2500.0, backlog);
        let counters = agent.get_status().get_counters();
        assert!(counters.count_shed() > counters.offered / 3, "{backlog}: {counters:?}");
    }
}

#[test]
fn established_connections_are_not_affected() {
    for (hook, action) in Hook::list_hook_action_pairs() {
        let network = TestNetwork::new();
        let service = create_pool_config().start_service(&network.server);
        let open_connection = || {
            Family::ALL
                .map(|family| network.client.connect(service.get_family_address(family)).unwrap())
        };
        let before = open_connection();
        let agent = Agent::protect_service(&service, &hook.format_flags(action));
        let during = open_connection();
        agent.run_command("override closed");
        for family in Family::ALL {
            let result = network.client.run_closure(|| {
                std::net::TcpStream::connect_timeout(&service.get_family_address(family), ms(150))
            });
            let expected = [
                Some(std::io::ErrorKind::TimedOut),
                Some(std::io::ErrorKind::ConnectionRefused),
                None,
            ][action as usize];
            assert_eq!(
                result.err().map(|error| error.kind()),
                expected,
                "{hook} {action} {family:?}"
            );
        }
        for mut connection in before.into_iter().chain(during) {
            assert!(
                (0..5).all(|_| connection.http_get("/health").unwrap().status == 200),
                "{hook} {action}"
            );
        }
    }
}

#[test]
fn max_rate_holds_with_syn_cookies_and_with_reused_ports() {
    for (cookies, action) in
        [(2, Action::Drop), (2, Action::Refuse), (1, Action::Drop), (1, Action::Refuse)]
    {
        let network = TestNetwork::new();
        network.server.set_sysctl("net.ipv4.tcp_syncookies", cookies);
        let service = SampleConfig::with_blocking_workers(4, ms(0)).start_service(&network.server);
        let _agent = Agent::protect_service(&service, &format!("--max-rate 200 --action {action}"));
        // A dropped attempt holds its port until the deadline.
        let ports = if action == Action::Drop { 2000..2300 } else { 2000..2100 };
        let load = Load::new(service.get_address())
            .with_ports(ports)
            .with_deadline(ms(100))
            .add_phase(1000, secs(3));
        let report = load.run(&network.client);
        assert_eq!(
            report.count_outcome(Outcome::Reset),
            0,
            "cookies {cookies}, {action}: {report}"
        );
        assert!(
            (180.0..=220.0).contains(&report.select_after(secs(0.5)).get_goodput()),
            "cookies {cookies}, {action}: {report}"
        );
    }
}

#[test]
fn immediate_retries_do_not_prevent_recovery() {
    let network = TestNetwork::new();
    let service = SampleConfig::with_pool(4, ms(20)).start_service(&network.server);
    let _agent = Agent::protect_service(&service, &format!("{FIXED_BUDGET} --action refuse"));
    let load = Load::new(service.get_address())
        .with_retries(3)
        .add_phase(160, SPIKE_START)
        .add_phase(1000, secs(3))
        .add_phase(160, secs(2.5));
    let after = load.run(&network.client).select_after(secs(5.5));
    assert!(after.get_answered_ratio() > 0.98 && after.get_p50() < ms(200), "{after}");
}

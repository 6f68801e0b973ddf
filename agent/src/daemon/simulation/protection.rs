//! An overloaded service stays useful, and recovers.

use super::{scenario::*, *};

/// 500 requests a second, on each kind of server.
fn list_servers() -> impl Iterator<Item = Scenario> + Clone {
    Server::ALL.into_iter().map(|server| Scenario { server, ..Scenario::new(10, 0.02) })
}

fn vary_distribution(scenario: Scenario) -> impl Iterator<Item = Scenario> {
    Distribution::ALL
        .into_iter()
        .map(move |distribution| Scenario { distribution, ..scenario.clone() })
}

#[test]
fn the_first_spike_teaches_the_timeout_and_later_spikes_cost_nothing() {
    let services = list_servers().chain([Scenario::new(4, 0.01), Scenario::new(5, 0.05)]);
    let scenarios = services.map(|service| {
        service
            .with_phase(0.5, 2.0)
            .with_phase(10.0, 8.0)
            .with_phase(0.5, 6.0)
            .with_phase(10.0, 4.0)
            .with_phase(0.5, 5.0)
    });
    check_scenarios(scenarios, 3, |_, outcome| {
        let (decision, estimate) = outcome.find_step(24.9);
        vec![
            expect_min("first spike", outcome.compute_useful_work(7.0..10.0), 0.95),
            expect_min("second spike", outcome.compute_useful_work(17.0..20.0), 0.95),
            expect_max("timeout error", (estimate.client_timeout.unwrap_or(0.0) - 1.0).abs(), 0.1),
            expect_max("shed after", outcome.compute_shed_share(21.0..25.0), 0.0),
            expect_max("state changes", outcome.count_state_changes(), 4.0),
            expect_max("still limited", decision.admission.is_some().into(), 0.0),
        ]
    });
}

#[test]
fn a_fixed_budget_holds_from_the_first_second() {
    let scenarios = [1.2, 2.0, 10.0].into_iter().flat_map(|load| {
        list_servers().map(move |service| {
            service
                .with_fixed_budget()
                .with_phase(0.5, 2.0)
                .with_phase(load, 8.0)
                .with_phase(0.7, 5.0)
        })
    });
    check_scenarios(scenarios, 3, |scenario, outcome| {
        // A mild overload takes longer to pass the budget, and random order has a long tail.
        let settled = if scenario.clients[0].phases[1].0 < 2.0 { 6.5 } else { 3.2 };
        let quantile = if scenario.server == Server::RandomPool { 0.8 } else { 0.99 };
        vec![
            expect_min("useful work", outcome.compute_useful_work(3.0..10.0), 0.95),
            expect_max("latency", outcome.compute_latency(settled..10.0, quantile), 0.27),
            expect_max("shed after", outcome.compute_shed_share(11.0..15.0), 0.0),
            expect_max("state changes", outcome.count_state_changes(), 2.0),
        ]
    });
}

#[test]
fn services_from_2_to_20000_a_second_stay_useful() {
    let sizes = [
        (1, 0.5, 300.0),
        (1, 0.2, 200.0),
        (10, 2.0, 400.0),
        (4, 0.05, 40.0),
        (200, 0.2, 40.0),
        (20, 0.001, 8.0),
    ];
    let scenarios = sizes.into_iter().flat_map(|(workers, service_time, duration)| {
        let service = Scenario::new(workers, service_time)
            .with_clients(|clients| clients.timeout = (20.0 * service_time).max(1.0));
        vary_distribution(service.with_phase(0.5, duration / 4.0).with_phase(3.0, duration))
    });
    // One heavy-tailed request can occupy a single worker for the whole measurement.
    let scenarios = scenarios.filter(|scenario| {
        scenario.workers > 1 || scenario.distribution != Distribution::HeavyTailed
    });
    check_scenarios(scenarios, 1, |scenario, outcome| {
        let duration = scenario.compute_duration();
        // A heavy tail spends a fifth of the time on requests that outlast even an idle service's clients.
        let min = if scenario.distribution == Distribution::HeavyTailed { 0.65 } else { 0.9 };
        vec![expect_min("useful work", outcome.compute_useful_work(0.75 * duration..duration), min)]
    });
}

#[test]
fn a_slow_service_drains_a_long_queue() {
    let scenarios = [Server::BLOCKING, Server::Pool].map(|server| {
        Scenario { server, ..Scenario::new(1, 0.5) }
            .with_phase(0.5, 10.0)
            .with_phase(f64::INFINITY, 100.0)
            .with_phase(3.0, 200.0)
    });
    check_scenarios(scenarios, 3, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(170.0..210.0), 0.9)]
    });
}

#[test]
fn a_collapse_is_detected_although_the_client_timeout_exceeds_the_history() {
    let scenarios = [20.0, 30.0, 60.0].map(|timeout| {
        Scenario { agent_start: 200.0, ..Scenario::new(2, 0.2) }
            .with_clients(|clients| clients.timeout = timeout)
            .with_phase(2.0, 900.0)
    });
    check_scenarios(scenarios, 2, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(800.0..900.0), 0.9)]
    });
}

/// A concurrency limit for the median latency is below the number of workers here.
#[test]
fn a_service_whose_mean_latency_exceeds_its_median_keeps_its_workers_busy() {
    let service = Scenario { distribution: Distribution::Exponential, ..Scenario::new(50, 0.4) }
        .with_clients(|clients| clients.timeout = 5.0);
    check_scenarios([service.with_phase(0.2, 10.0).with_phase(4.0, 70.0)], 6, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(50.0..80.0), 0.9)]
    });
}

/// Demand is measured over few arrivals here, so it often appears to be below capacity.
#[test]
fn a_lasting_mild_overload_keeps_its_short_queue() {
    let service = Scenario::new(4, 0.08).with_clients(|clients| clients.timeout = 2.0);
    check_scenarios([service.with_phase(0.5, 2.0).with_phase(1.5, 120.0)], 4, |_, outcome| {
        vec![expect_max("latency", outcome.compute_latency(40.0..120.0, 0.99), 0.8)]
    });
}

/// The collapse takes the concurrency straight to that of the probes, so it never halves by steps.
#[test]
fn a_large_pool_that_has_become_slow_is_filled_again_after_its_collapse() {
    let scenarios = [Server::Pool, Server::CancellingPool].map(|server| {
        Scenario { server, slowdown: Some((6.0, 10.0..f64::MAX)), ..Scenario::new(60, 0.3) }
            .with_clients(|clients| clients.timeout = 14.0)
            .with_phase(0.5, 200.0)
    });
    check_scenarios(scenarios, 3, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(150.0..200.0), 0.9)]
    });
}

#[test]
fn a_burst_of_cheap_requests_does_not_inflate_the_capacity() {
    let scenarios = [false, true].map(|has_saturated| {
        let cheap = Clients {
            phases: vec![(1e-9, 9.0), (f64::INFINITY, 2000.0)],
            bypass_time: Some(1e-4),
            ..Clients::default()
        };
        let service = Scenario::new(4, 0.02).with_fixed_budget().with_other_clients(cheap);
        let first_load = if has_saturated { 2.0 } else { 0.5 };
        service
            .with_phase(0.5, 2.0)
            .with_phase(first_load, 2.0)
            .with_phase(0.5, 7.0)
            .with_phase(4.0, 6.0)
    });
    check_scenarios(scenarios, 3, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(12.0..17.0), 0.95)]
    });
}

#[test]
fn a_slower_pool_is_followed_down_and_up() {
    let scenarios = [(4.0, 14.0), (25.0, 45.0)].into_iter().flat_map(|(factor, end)| {
        list_servers().flat_map(move |service| {
            let service = Scenario {
                slowdown: Some((factor, 2.0..end)),
                ..service.with_phase(0.7, end + 5.0)
            };
            [service.clone(), service.with_fixed_budget()]
        })
    });
    check_scenarios(scenarios, 3, |scenario, outcome| {
        let end = scenario.slowdown.as_ref().unwrap().1.end;
        // With a service time of half the timeout, random order makes some clients wait for two turns.
        let min = if scenario.server == Server::RandomPool { 0.8 } else { 0.9 };
        vec![
            expect_min("useful work", outcome.compute_useful_work(end - 6.0..end), min),
            expect_max("shed after", outcome.compute_shed_share(end + 1.0..end + 5.0), 0.01),
        ]
    });
}

#[test]
fn round_trips_and_half_open_connections_cost_no_capacity() {
    let spike = |load| Scenario::new(10, 0.02).with_phase(0.5, 2.0).with_phase(load, 12.0);
    let distant =
        [0.04, 0.1, 0.2].map(|time| spike(4.0).with_clients(|clients| clients.round_trip = time));
    let half_open = spike(3.0).with_other_clients(Clients {
        phases: vec![(2.0, 14.0)],
        is_half_open: true,
        ..Clients::default()
    });
    let scenarios = distant
        .into_iter()
        .chain([half_open])
        .flat_map(|scenario| [scenario.clone(), scenario.with_fixed_budget()]);
    check_scenarios(scenarios, 3, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(8.0..14.0), 0.95)]
    });
}

/// A TLS 1.2 handshake at a round trip of 40 ms delays a request as much as this round trip does.
#[test]
fn a_slow_handshake_does_not_make_a_short_queue_oscillate() {
    let scenario = Scenario::new(4, 0.04)
        .with_clients(|clients| clients.round_trip = 0.15)
        .with_phase(0.5, 2.0)
        .with_phase(10.0, 20.0);
    check_scenarios([scenario], 4, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(9.0..22.0), 0.97)]
    });
}

#[test]
fn prompt_health_checks_do_not_hide_a_collapse() {
    let scenarios = [1.0, 3.0, 10.0].into_iter().flat_map(|rate| {
        let service = Scenario::new(2, 0.04).with_phase(0.5, 2.0).with_phase(10.0, 20.0);
        let checks = Clients {
            phases: vec![(rate / service.compute_capacity(), 22.0)],
            bypass_time: Some(1e-4),
            ..Clients::default()
        };
        let service = service.with_other_clients(checks).with_setting("exempt", "0.0.0.1");
        [service.clone().with_fixed_budget(), service]
    });
    check_scenarios(scenarios, 3, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(10.0..22.0), 0.95)]
    });
}

#[test]
fn long_polls_do_not_use_up_the_concurrency_limit() {
    let polls = Clients {
        closed_loop_workers: 500,
        bypass_time: Some(20.0),
        timeout: 60.0,
        pool: Some(0),
        ..Clients::default()
    };
    let scenario = Scenario { distribution: Distribution::Exponential, ..Scenario::new(10, 0.02) };
    let scenario = scenario
        .with_fixed_budget()
        .with_other_clients(polls)
        .with_phase(0.5, 4.0)
        .with_phase(5.0, 8.0);
    check_scenarios([scenario], 3, |_, outcome| {
        vec![
            expect_min("useful work", outcome.compute_useful_work(6.0..12.0), 0.95),
            expect_max("latency", outcome.compute_latency(6.0..12.0, 0.5), 0.2),
        ]
    });
}

#[test]
fn a_pooled_client_is_held_at_capacity() {
    let scenarios = [(3.0, 0), (10.0, 0), (4.0, 1000)].into_iter().flat_map(|(load, idle)| {
        [Server::Pool, Server::RandomPool].map(|server| {
            let service = Scenario { server, ..Scenario::new(10, 0.02) }
                .with_clients(|clients| clients.pool = Some(idle));
            service.with_phase(0.5, 2.0).with_phase(load, 30.0).with_phase(0.5, 5.0)
        })
    });
    check_scenarios(scenarios, 2, |_, outcome| {
        vec![
            expect_min("useful work", outcome.compute_useful_work(8.0..32.0), 0.95),
            expect_min("answered after", outcome.compute_answered_share(34.0..37.0), 0.99),
            expect_max("state changes", outcome.count_state_changes(), 2.0),
        ]
    });
}

#[test]
fn delaying_requests_bounds_the_latency_of_a_pooled_client() {
    let build_service = |idle| {
        Scenario::new(10, 0.02)
            .with_fixed_budget()
            .with_setting("delay-requests", true)
            .with_clients(|clients| clients.pool = Some(idle))
    };
    let spikes = [(3.0, 0), (10.0, 0), (4.0, 1000)]
        .map(|(load, idle)| build_service(idle).with_phase(0.5, 2.0).with_phase(load, 12.0));
    check_scenarios(spikes, 3, |scenario, outcome| {
        // The requests on a large pool's excess connections are delivered after the maximum delay.
        let settled = if scenario.clients[0].pool == Some(0) { 3.0 } else { 9.0 };
        vec![
            expect_min("useful work", outcome.compute_useful_work(settled..14.0), 0.93),
            expect_max("latency", outcome.compute_latency(settled..14.0, 0.5), 0.27),
        ]
    });
    let bursts = (0..10).fold(build_service(200), |service, _| {
        service.with_phase(0.7, 1.5).with_phase(f64::INFINITY, 90.0)
    });
    check_scenarios([bursts], 5, |_, outcome| {
        vec![expect_max(
            "delayed",
            outcome.compute_share(0.0..16.0, |request| request.is_delayed),
            0.0,
        )]
    });
}

/// HAProxy without `option abortonclose` waits for its own timeouts, and not for its clients'.
#[test]
fn a_lasting_overload_gets_a_short_queue_although_no_client_leaves() {
    let scenarios = [2.0, 10.0].map(|load| {
        Scenario::new(4, 0.04)
            .with_clients(|clients| (clients.timeout, clients.connect_timeout) = (50.0, 5.0))
            .with_phase(0.5, 2.0)
            .with_phase(load, 100.0)
    });
    check_scenarios(scenarios, 2, |_, outcome| {
        vec![
            expect_min("useful work", outcome.compute_useful_work(3.0..102.0), 0.97),
            expect_max("latency", outcome.find_step(80.0).1.latency, 0.5),
        ]
    });
}

#[test]
fn a_retry_storm_ends_with_its_spike() {
    let scenarios = list_servers().map(|service| {
        service
            .with_clients(|clients| clients.retries = 3)
            .with_phase(0.8, 2.0)
            .with_phase(10.0, 6.0)
            .with_phase(0.8, 5.0)
    });
    check_scenarios(scenarios, 2, |_, outcome| {
        vec![
            expect_min("answered after", outcome.compute_answered_share(10.0..13.0), 0.99),
            expect_max("latency after", outcome.compute_latency(10.0..13.0, 0.5), 0.2),
        ]
    });
}

#[test]
fn clients_that_arrive_together_are_served_up_to_their_timeout() {
    let scenario = (0..40).fold(Scenario::new(10, 0.02).with_phase(0.5, 2.0), |service, _| {
        service.with_phase(f64::INFINITY, 750.0).with_phase(1e-9, 0.5)
    });
    check_scenarios([scenario], 1, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(12.0..22.0), 0.85)]
    });
}

#[test]
fn a_backlog_that_overflows_before_the_budget_is_overload() {
    let scenarios = [128, 511].map(|backlog| {
        Scenario { server: Server::Blocking { backlog }, ..Scenario::new(5, 0.001) }
            .with_fixed_budget()
            .with_phase(0.5, 1.0)
            .with_phase(5.0, 3.0)
    });
    check_scenarios(scenarios, 1, |_, outcome| {
        vec![
            expect_min("useful work", outcome.compute_useful_work(2.0..4.0), 0.97),
            expect_min("shed", outcome.compute_shed_share(2.0..4.0), 0.75),
        ]
    });
}

#[test]
fn an_agent_that_starts_in_an_overload_recovers_the_service() {
    let early =
        list_servers().map(|service| Scenario { agent_start: 1.1, ..service.with_fixed_budget() });
    check_scenarios(
        early.map(|service| service.with_phase(0.5, 1.0).with_phase(5.0, 5.0)),
        3,
        |_, outcome| {
            vec![
                expect_max("onset", outcome.find_onset().unwrap_or(f64::NAN), 1.6),
                expect_min("useful work", outcome.compute_useful_work(4.0..6.0), 0.95),
            ]
        },
    );
    let late = list_servers()
        .map(|service| Scenario { agent_start: 6.0, ..service }.with_phase(3.0, 30.0));
    check_scenarios(late, 2, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(25.0..30.0), 0.95)]
    });
}

#[test]
fn load_near_capacity_does_not_flap() {
    let scenarios = [0.97, 1.0, 1.03].into_iter().flat_map(|load| {
        let service =
            Scenario { distribution: Distribution::Exponential, ..Scenario::new(10, 0.02) }
                .with_phase(0.5, 2.0)
                .with_phase(load, 60.0);
        [service.clone(), service.with_fixed_budget()]
    });
    check_scenarios(scenarios, 4, |_, outcome| {
        vec![
            expect_max("state changes", outcome.count_state_changes(), 4.0),
            expect_min("answered", outcome.compute_answered_share(0.0..62.0), 0.92),
        ]
    });
}

#[test]
fn a_stalled_service_is_limited_and_then_reported() {
    let scenarios = list_servers()
        .map(|service| Scenario { pause: Some(2.0..25.0), ..service.with_phase(0.4, 45.0) });
    check_scenarios(scenarios, 2, |_, outcome| {
        vec![
            expect_min("shed", outcome.compute_shed_share(8.0..14.0), 0.8),
            expect_min("ineffective", outcome.find_step(20.0).0.is_ineffective.into(), 1.0),
            expect_max("shed when ineffective", outcome.compute_shed_share(20.0..25.0), 0.0),
            expect_min("answered after", outcome.compute_answered_share(40.0..45.0), 1.0),
        ]
    });
}

#[test]
fn requests_that_never_complete_do_not_block_the_probes() {
    let hung = Clients {
        phases: vec![(1e-9, 10.0), (f64::INFINITY, 30.0)],
        bypass_time: Some(1000.0),
        timeout: 1000.0,
        ..Clients::default()
    };
    let service = Scenario::new(10, 0.02).with_phase(0.5, 10.0).with_phase(10.0, 15.0);
    check_scenarios([service.with_other_clients(hung)], 3, |_, outcome| {
        vec![expect_min("useful work", outcome.compute_useful_work(18.0..25.0), 0.95)]
    });
}

#[test]
fn without_accounting_each_reported_queue_protects() {
    let exports = [
        (Server::BLOCKING, Export::Nothing),
        (Server::Pool, Export::Gauge),
        (Server::Pool, Export::WaitTotals),
        (Server::Pool, Export::CachedGauge),
    ];
    let scenarios = exports.into_iter().flat_map(|(server, export)| {
        let service = Scenario { server, export, has_accounting: false, ..Scenario::new(10, 0.02) };
        [service.clone(), service.with_fixed_budget()]
            .map(|service| service.with_phase(0.5, 2.0).with_phase(3.0, 20.0).with_phase(0.5, 8.0))
    });
    check_scenarios(scenarios, 3, |scenario, outcome| {
        let min = if scenario.export == Export::CachedGauge { 0.75 } else { 0.9 };
        vec![
            expect_min("useful work", outcome.compute_useful_work(14.0..22.0), min),
            expect_max("shed after", outcome.compute_shed_share(26.0..30.0), 0.0),
        ]
    });
}

#[test]
fn the_floor_the_ceiling_and_max_queue_are_obeyed() {
    let count_admitted = |scenario: Scenario| {
        let outcome = run_scenario(&scenario);
        outcome
            .requests
            .iter()
            .filter(|request| request.received.is_some_and(|time| (7.0..12.0).contains(&time)))
            .count() as f64
            / 5.0
    };
    let service = Scenario::new(10, 0.02);
    assert!((195.0..=205.0).contains(&count_admitted(
        service.clone().with_setting("max-rate", 200).with_phase(10.0, 12.0)
    )));
    let stalled = Scenario { pause: Some(1.0..20.0), ..service.clone() };
    assert!(
        (45.0..=55.0)
            .contains(&count_admitted(stalled.with_setting("min-rate", 50).with_phase(0.7, 12.0)))
    );
    let bounded = Scenario { export: Export::Gauge, ..service }
        .with_setting("max-queue", 50)
        .with_phase(0.5, 1.0)
        .with_phase(1.5, 6.0);
    check_scenarios([bounded], 3, |_, outcome| {
        vec![
            expect_min("useful work", outcome.compute_useful_work(2.0..7.0), 0.9),
            expect_max("latency", outcome.compute_latency(2.5..7.0, 0.9), 0.13),
        ]
    });
}

#[test]
fn a_dry_run_counts_what_a_live_run_sheds() {
    let scenarios = [2.0, 3.0, 10.0].into_iter().flat_map(|load| {
        let service = Scenario::new(10, 0.02)
            .with_setting("action", "refuse")
            .with_phase(0.5, 2.0)
            .with_phase(load, 12.0);
        [service.clone(), service.with_fixed_budget()]
    });
    check_scenarios(scenarios, 1, |scenario, live| {
        let dry = run_scenario(&scenario.clone().with_setting("dry-run", true));
        let shed = live.requests.iter().filter(|request| request.is_shed).count() as f64;
        vec![
            expect_max("shed in the dry run", dry.compute_shed_share(0.0..14.0), 0.0),
            expect_max("error", (dry.would_shed as f64 / shed - 1.0).abs(), 0.1),
        ]
    });
}

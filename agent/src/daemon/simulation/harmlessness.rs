//! Clients are never worse off with the agent than without it.

use fastrand::Rng;

use super::{scenario::*, *};

#[track_caller]
fn assert_nothing_shed(scenarios: impl IntoIterator<Item = Scenario>, seed_count: u64) {
    check_scenarios(scenarios, seed_count, |_, outcome| {
        vec![expect_max("shed", outcome.compute_shed_share(0.0..f64::MAX), 0.0)]
    });
}

fn compare_answers(scenario: &Scenario, outcome: &Outcome, min_ratio: f64) -> Vec<Check> {
    let unprotected = run_scenario(&scenario.without_agent()).count_answered();
    vec![expect_min(
        "answers against no agent",
        (outcome.count_answered() + 1.0) / (unprotected + 1.0),
        min_ratio,
    )]
}

fn with_both_budgets(scenario: Scenario) -> [Scenario; 2] {
    [scenario.clone(), scenario.with_fixed_budget()]
}

fn with_timeout(scenario: Scenario, timeout: f64) -> Scenario {
    scenario.with_clients(|clients| clients.timeout = timeout)
}

#[test]
fn random_load_with_users_who_leave_is_not_shed_and_teaches_no_timeout() {
    let sizes = [(10, 0.02, 20.0), (8, 0.002, 5.0), (8, 0.2, 150.0), (100, 0.4, 30.0)];
    let scenarios = sizes.into_iter().flat_map(|(workers, service_time, duration)| {
        let service = Scenario {
            distribution: Distribution::Exponential,
            ..Scenario::new(workers, service_time)
        };
        with_both_budgets(
            with_timeout(service, 10.0)
                .with_clients(|clients| clients.leaver_share = 0.05)
                .with_phase(0.7, duration),
        )
    });
    check_scenarios(scenarios, 4, |scenario, outcome| {
        vec![
            expect_max("shed", outcome.compute_shed_share(0.0..f64::MAX), 0.0),
            expect_max(
                "timeout",
                outcome.find_step(scenario.compute_duration()).1.client_timeout.unwrap_or(0.0),
                0.0,
            ),
        ]
    });
}

#[test]
fn bursts_closed_loops_pauses_and_cold_starts_are_not_shed() {
    let scenarios = Server::ALL.into_iter().flat_map(|server| {
        let build_service =
            |workers, service_time| Scenario { server, ..Scenario::new(workers, service_time) };
        [
            with_timeout(build_service(4, 0.04), 3.0)
                .with_phase(0.6, 3.0)
                .with_phase(2.6, 1.0)
                .with_phase(0.6, 5.0),
            with_timeout(build_service(4, 0.1), 10.0)
                .with_clients(|clients| clients.closed_loop_workers = 64)
                .with_phase(1e-9, 20.0),
            Scenario { pause: Some(2.0..5.0), ..with_timeout(build_service(4, 0.04), 10.0) }
                .with_phase(0.5, 15.0),
            Scenario { pause: Some(2.0..7.0), ..with_timeout(build_service(10, 0.02), 10.0) }
                .with_phase(0.5, 15.0),
            Scenario { pause: Some(2.05..2.55), ..build_service(10, 0.02) }
                .with_fixed_budget()
                .with_phase(0.5, 5.0),
            Scenario { slowdown: Some((3.0, 0.0..1.0)), ..build_service(10, 0.02) }
                .with_phase(0.7, 5.0),
            build_service(10, 0.02)
                .with_fixed_budget()
                .with_phase(0.7, 2.03)
                .with_phase(f64::INFINITY, 100.0)
                .with_phase(0.7, 2.0),
        ]
    });
    assert_nothing_shed(scenarios, 5);
}

#[test]
fn a_dependency_without_a_queue_may_slow_down_or_take_more_load() {
    let service = with_timeout(Scenario::new(100_000, 0.02), 60.0);
    let to_load = |rate: f64| rate / service.compute_capacity();
    let slower = Scenario { slowdown: Some((100.0, 3.0..15.0)), ..service.clone() }
        .with_phase(to_load(200.0), 20.0);
    let busier = Scenario { slowdown: Some((20.0, 0.0..99.0)), ..service.clone() }
        .with_phase(to_load(200.0), 4.0)
        .with_phase(to_load(2000.0), 4.0);
    let scenarios = [slower, busier].into_iter().flat_map(with_both_budgets).flat_map(|scenario| {
        [Distribution::Fixed, Distribution::Exponential]
            .map(|distribution| Scenario { distribution, ..scenario.clone() })
    });
    assert_nothing_shed(scenarios.map(|scenario| scenario.with_setting("max-in-flight", 10)), 5);
}

/// With a heavy tail, throughput rises so slowly that it can pass for that of a queue.
#[test]
fn a_limit_that_lowers_the_throughput_of_a_dependency_without_a_queue_is_raised() {
    let service = Scenario {
        distribution: Distribution::HeavyTailed,
        slowdown: Some((100.0, 3.0..33.0)),
        ..with_timeout(Scenario::new(100_000, 0.02), 30.0).with_fixed_budget()
    };
    let load = 200.0 / service.compute_capacity();
    check_scenarios([service.with_phase(load, 35.0)], 10, |scenario, outcome| {
        compare_answers(scenario, outcome, 0.99)
    });
}

/// Its throughput stays near the capacity that it had while it was slow.
#[test]
fn a_small_service_is_not_shed_after_a_slowdown_has_ended() {
    let scenarios = [(1, 0.07), (2, 0.1)].map(|(workers, service_time)| {
        Scenario {
            server: Server::CancellingPool,
            slowdown: Some((4.0, 10.0..25.0)),
            ..Scenario::new(workers, service_time)
        }
        .with_phase(0.5, 55.0)
    });
    check_scenarios(scenarios, 10, |_, outcome| {
        vec![expect_max("shed", outcome.compute_shed_share(27.0..55.0), 0.01)]
    });
}

/// The first requests to complete after a slowdown are the shortest, so the median stays low.
#[test]
fn requests_that_have_all_slowed_down_are_not_counted_as_parked() {
    let service = Scenario {
        distribution: Distribution::Exponential,
        slowdown: Some((100.0, 3.0..99.0)),
        ..with_timeout(Scenario::new(100_000, 0.02), 60.0)
    };
    let load = 200.0 / service.compute_capacity();
    check_scenarios([service.with_phase(load, 6.0)], 10, |_, outcome| {
        let requests = outcome.requests.iter();
        let expected = requests.filter(|it| it.due < 5.0 && it.answered > Some(5.0)).count();
        vec![expect_min("in flight", outcome.find_step(5.0).1.in_flight / expected as f64, 0.9)]
    });
}

#[test]
fn long_polls_and_wrong_gauges_are_not_overload() {
    let service = Scenario { export: Export::Gauge, ..Scenario::new(10, 0.02) }
        .with_setting("max-in-flight", 10)
        .with_phase(0.4, 20.0);
    let polls = [2.0, 10.0].map(|time| {
        service.clone().with_other_clients(Clients {
            phases: vec![(1e-9, 2.0), (0.2, 18.0)],
            bypass_time: Some(time),
            timeout: 60.0,
            ..Clients::default()
        })
    });
    let leaked = Scenario { gauge_error: Some((2.0, 300.0)), ..service };
    let unmeasured = Scenario { has_accounting: false, ..leaked.clone() };
    assert_nothing_shed(
        polls.into_iter().chain([leaked, unmeasured]).flat_map(with_both_budgets),
        5,
    );
}

#[test]
fn the_backlog_of_a_spike_that_has_ended_drains_without_shedding() {
    let scenarios = [3.0, 3.3].map(|load| {
        Scenario::new(4, 0.04).with_phase(0.4, 2.0).with_phase(load, 1.0).with_phase(0.4, 8.0)
    });
    check_scenarios(scenarios, 20, |scenario, outcome| compare_answers(scenario, outcome, 1.0));
}

#[test]
fn one_overloaded_route_does_not_shed_the_cheap_ones() {
    let cheap =
        Clients { phases: vec![(12.5, 20.0)], bypass_time: Some(0.002), ..Clients::default() };
    assert_nothing_shed(
        with_both_budgets(Scenario::new(2, 0.25).with_phase(2.0, 20.0).with_other_clients(cheap)),
        5,
    );
}

#[test]
fn a_batch_is_answered_if_its_clients_wait() {
    let batch = with_timeout(Scenario::new(4, 0.1), 30.0)
        .with_clients(|clients| clients.has_linear_backoff = false);
    let batch = batch.with_phase(0.3, 2.0).with_phase(5.3, 2.0).with_phase(0.3, 15.0);
    check_scenarios([batch.clone()], 10, |scenario, outcome| {
        compare_answers(scenario, outcome, 1.0)
    });
    let impatient = batch.with_clients(|clients| clients.connect_timeout = 5.0);
    check_scenarios([impatient], 10, |scenario, outcome| compare_answers(scenario, outcome, 0.9));
}

/// Draws a service and its traffic: a healthy minute or so, with one or two disturbances.
fn generate_scenario(seed: u64) -> Scenario {
    let random = &mut Rng::with_seed(seed);
    let draw_between = |random: &mut Rng, min: f64, max: f64| min * (max / min).powf(random.f64());
    let (capacity, service_time) =
        (draw_between(random, 10.0, 600.0), draw_between(random, 0.002, 0.5));
    let workers = (capacity * service_time).ceil() as usize;
    let timeout = draw_between(random, 0.5, 30.0).max(4.0 * service_time);
    let load = draw_between(random, 0.1, 0.9);
    let mut scenario = Scenario {
        distribution: Distribution::ALL[random.usize(..3)],
        server: Server::ALL[random.usize(..4)],
        export: [Export::Nothing, Export::Gauge, Export::CachedGauge, Export::WaitTotals]
            [random.usize(..4)],
        clients: vec![Clients {
            closed_loop_workers: if random.u8(..8) == 0 { random.usize(1..100) } else { 0 },
            timeout,
            has_linear_backoff: random.bool(),
            retries: if random.u8(..6) == 0 { 2 } else { 0 },
            round_trip: if random.bool() { 0.0002 } else { draw_between(random, 0.002, 0.1) },
            pool: (random.u8(..4) == 0).then(|| random.usize(..200)),
            leaver_share: if random.bool() { 0.05 } else { 0.0 },
            ..Clients::default()
        }],
        seed,
        ..Scenario::new(workers, workers as f64 / capacity)
    };
    scenario = scenario.with_phase(load, 10.0);
    for _ in 0..random.usize(1..=2) {
        let (start, duration) = (scenario.compute_duration(), draw_between(random, 0.2, 10.0));
        scenario = match random.u8(..5) {
            0 => scenario.with_phase(f64::INFINITY, capacity * draw_between(random, 0.1, 5.0)),
            1 => Scenario { pause: Some(start..start + duration / 2.0), ..scenario }
                .with_phase(load, duration),
            2 => Scenario {
                slowdown: Some((draw_between(random, 1.5, 25.0), start..start + duration)),
                ..scenario
            }
            .with_phase(load, duration),
            _ => scenario.with_phase(draw_between(random, 0.9, 10.0), duration),
        }
        .with_phase(load, 25.0);
    }
    scenario
}

fn generate_scenarios() -> impl Iterator<Item = Scenario> {
    let first_seed = env::var("SIMULATION_FIRST_SEED").map_or(0, |seed| seed.parse().unwrap());
    (first_seed..first_seed + get_seed_count(150)).map(generate_scenario)
}

/// A server that cancels abandoned work, or serves in random order, hardly collapses. In an overload
/// of a few seconds it can answer requests that the agent sheds.
#[test]
#[ignore = "unmet target: see the no-harm figures in docs/benchmarks.md"]
fn generated_services_answer_at_least_99_percent_as_many_requests() {
    check_runs(generate_scenarios(), |scenario, outcome| compare_answers(scenario, outcome, 0.99));
}

/// Bounds the distance to the target of the previous test, so that it cannot grow.
#[test]
fn generated_services_gain_on_average_and_seldom_lose() {
    let compute_ratio = |scenario: Scenario| {
        (
            compare_answers(&scenario, &run_scenario(&scenario), 0.0)[0].1,
            scenario.server,
            scenario.seed,
        )
    };
    let mut runs: Vec<_> = generate_scenarios().map(compute_ratio).collect();
    runs.sort_by(|a, b| a.0.total_cmp(&b.0));
    let mean = runs.iter().map(|run| run.0).sum::<f64>() / runs.len() as f64;
    let losses = &runs[..runs.partition_point(|run| run.0 < 0.99)];
    let count_losses = |server| losses.iter().filter(|run| run.1 == server).count();
    let summary = format!(
        "{} runs, mean {mean:.3}, worst {:.3?}, below 0.99: {:?}, below 0.95: {}",
        runs.len(),
        &runs[..runs.len().min(3)],
        Server::ALL.map(|server| (server, count_losses(server))),
        runs.partition_point(|run| run.0 < 0.95),
    );
    println!("{summary}");
    assert!(mean > 1.02 && runs[0].0 > 0.9 && losses.len() <= runs.len() / 12, "{summary}");
}

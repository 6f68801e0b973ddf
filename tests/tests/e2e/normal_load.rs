//! A service under normal load loses no connection. The controller's simulations cover rarer
//! events.

use crate::support::*;

#[track_caller]
fn assert_nothing_shed(agent: &Agent, report: &Report) {
    let counters = agent.get_status().get_counters();
    assert!(
        counters.offered > 0 && counters.count_shed() == 0,
        "{counters:?}\n{}",
        agent.read_log()
    );
    assert_eq!(report.count_outcome(Outcome::Answered), report.count_requests(), "{report}");
}

fn start_both_queue_types(network: &TestNetwork) -> [(Service, f64); 2] {
    let gunicorn = Stack::Gunicorn.start_service(&network.server);
    let capacity = gunicorn.get_capacity(&network.client);
    [
        (gunicorn, capacity),
        (create_pool_config().with_port(8081).start_service(&network.server), CAPACITY),
    ]
}

#[test]
fn random_load_a_burst_and_a_pause_are_not_overload() {
    let network = TestNetwork::new();
    for (service, capacity) in start_both_queue_types(&network) {
        let agent = Agent::protect_service(&service, &format!("{FIXED_BUDGET} --action refuse"));
        let load = Load::new(service.get_address())
            .with_deadline(secs(3))
            .add_phase(0, secs(1))
            .add_burst((0.2 * capacity) as usize);
        let load = load
            .add_phase(0, secs(0.5))
            .add_phase(0.7 * capacity, secs(2))
            .add_phase(0.5 * capacity, secs(2.5))
            .start_load(&network.client);
        load.sleep_until(secs(4.2));
        service.pause();
        load.sleep_until(secs(4.7));
        service.resume();
        assert_nothing_shed(&agent, &load.wait_for_report());
    }
}

#[test]
fn keep_alive_traffic_below_capacity_is_not_shed() {
    let network = TestNetwork::new();
    let service =
        SampleConfig::with_pool(10, Cost::Exponential(ms(20))).start_service(&network.server);
    let agent = Agent::protect_service(&service, &format!("{FIXED_BUDGET} --action refuse"));
    let report = Load::new(service.get_address())
        .with_keep_alive(100)
        .add_phase(0.7 * CAPACITY, secs(4))
        .run(&network.client);
    assert_nothing_shed(&agent, &report);
    assert_eq!(agent.read_log().lines().count(), 3, "expected 3 log lines:\n{}", agent.read_log());
}

#[test]
fn other_ports_and_addresses_are_not_shed() {
    for hook in Hook::ALL {
        let network = TestNetwork::new();
        let (service, other_service) = (
            create_blocking_config().start_service(&network.server),
            create_blocking_config().with_port(8081).start_service(&network.server),
        );
        let protected_address = Family::V4.get_server_address(1);
        let agent = Agent::protect_service(
            &service,
            &format!("--address {protected_address} {}", hook.format_flags(Action::Drop)),
        );
        agent.run_command("override closed");
        assert!(!is_admitted(&network.client, (protected_address, 8080).into()), "{hook}");
        for other in [
            service.get_address(),
            service.get_family_address(Family::V6),
            (protected_address, other_service.get_port()).into(),
        ] {
            assert!(is_admitted(&network.client, other), "{hook} shed {other}");
        }
    }
}

//! What the agent reports about an overload agrees with what its clients saw.

use serde_json::Value;

use crate::scenario::*;
use crate::support::*;

/// One overload, and enough normal load for it to end.
const PHASES: [(f64, f64); 3] = [(NORMAL_LOAD_FACTOR, 1.0), (5.0, 6.0), (0.3, 4.0)];

fn create_sample() -> SampleConfig {
    SampleConfig::with_pool(4, ms(40))
}

#[track_caller]
fn assert_near(name: &str, value: Option<f64>, expected: f64, tolerance: f64) {
    let is_near = |value: f64| (value / expected - 1.0).abs() <= tolerance;
    assert!(value.is_some_and(is_near), "{name} is {value:?}, expected {expected}");
}

fn create_dry_run_case(budget_flag: &'static str) -> Case {
    Case::new(format!("dry run {budget_flag}").trim(), move || {
        let deployments = ["", "--dry-run"].map(|flag| {
            let network = TestNetwork::new();
            let service = create_sample().start_service(&network.server);
            let flags = format!("--action refuse {budget_flag} {flag}");
            (Agent::protect_port(&service, &flags), service, network)
        });
        wait_for_stage(Stage::Ready);
        let loads = deployments.each_ref().map(|(_, service, network)| {
            Load::new(service.get_address())
                .add_phases(100.0, &PHASES[..2])
                .start_load(&network.client)
        });
        let [live, dry] = loads.map(RunningLoad::wait_for_report);
        let status = deployments[1].0.get_status();
        let would_shed = status.get_service()["counters"]["would_shed"].as_f64();
        let shed_count = live.count_outcome(Outcome::Refused) as f64;
        print_result(format!("{would_shed:?} would be shed, and a live run shed {shed_count}"));
        assert_near("would_shed", would_shed, shed_count, 0.1);
        assert_eq!(dry.count_outcome(Outcome::Refused), 0);
        assert_eq!(status.get_counters().admitted, status.get_counters().offered);
        assert_eq!(status.get_service()["weight_percent"], 100);
    })
}

fn check_incident() {
    let flags = "--action refuse --log-format json";
    let Deployment { agent, service, network, capacity } =
        &Deployment::start_sample(create_sample(), flags);
    let fetch_incident = || -> Value {
        serde_json::from_str(&agent.run_command("incidents --json")).expect("expected one row")
    };
    assert_contains(&agent.run_command("incidents"), "No service has been overloaded");
    let load = Load::new(service.get_address()).add_phases(*capacity, &PHASES);
    let load = load.start_load(&network.client);
    load.sleep_until(secs(6));
    assert_eq!(fetch_incident()["ongoing"], true);
    let report = load.wait_for_report();
    wait_until("the incident ends", || fetch_incident()["ongoing"] == false);

    let incident = fetch_incident();
    print_result(&incident);
    for (key, expected, tolerance) in [
        ("shed", report.count_outcome(Outcome::Refused) as f64, 0.0),
        ("abandoned", report.count_outcome(Outcome::ResponseTimedOut) as f64, 0.1),
        ("peak_offered_rate", PHASES[1].0 * capacity, 0.25),
    ] {
        assert_near(key, incident[key].as_f64(), expected, tolerance);
    }
    let log = agent.read_log();
    let line = log.lines().find(|line| line.contains("incident ended")).expect("no log line");
    let line: Value = serde_json::from_str(line).unwrap();
    for key in ["start", "cause", "shed", "completed", "abandoned"] {
        assert_eq!(line[key], incident[key], "{key}");
    }
}

#[test]
fn incidents_and_dry_runs_count_what_clients_see() {
    run_cases([
        create_dry_run_case(""),
        create_dry_run_case(FIXED_BUDGET),
        Case::new("incident", check_incident),
    ]);
}

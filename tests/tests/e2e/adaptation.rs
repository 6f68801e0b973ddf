//! The agent follows changes of capacity, and holds overload that is difficult to measure.

use serde_json::Value;

use crate::scenario::*;
use crate::support::*;

const SCRAPE: &str = "--scrape http://127.0.0.1:9080/metrics";

/// A pool at 70% load becomes `factor` times slower, and later recovers. Goodput is measured from
/// `settling_seconds` after the slowdown, when the work that was queued before shedding has drained.
fn create_slowdown_case(factor: f64, settling_seconds: f64, flags: &'static str) -> Case {
    Case::new(format!("a pool turns {factor}× slower {flags}").trim(), move || {
        let deployment = Deployment::start_sample(SampleConfig::with_pool(8, ms(20)), flags);
        let slow_capacity = deployment.capacity / factor;
        let measurement_start = WARM_UP_SECONDS + settling_seconds;
        // Long enough for 200 responses, so that one batch of the pool changes the result little.
        let recovery_time = measurement_start + (200.0 / slow_capacity).max(4.0);
        let load = deployment.create_load(&[(0.7, recovery_time + 4.0)]);
        let load = load.start_load(&deployment.network.client);
        load.sleep_until(secs(WARM_UP_SECONDS));
        deployment.service.apply_change(ServiceChange::Slowdown(factor));
        load.sleep_until(secs(recovery_time));
        deployment.service.apply_change(ServiceChange::Recovery);

        let report = load.wait_for_report();
        let (during, after) =
            (measurement_start..recovery_time, report.select_after(secs(recovery_time + 1.0)));
        print_result(format!(
            "{} from {settling_seconds} s after the slowdown; {:.1}% shed from 1 s after recovery",
            format_goodput(&select_range(&report, during.clone()), slow_capacity),
            100.0 * after.get_shed_ratio()
        ));
        assert_goodput(&report, during, slow_capacity, 0.9);
        assert!(after.get_shed_ratio() < 0.01, "{after}");
    })
}

/// Runs `spike` on `deployment`, and asserts 90% of capacity and a drained queue afterwards.
#[track_caller]
fn assert_spike_is_held(deployment: &Deployment, spike: Spike) {
    let report = deployment.create_load(&spike.get_phases()).run(&deployment.network.client);
    spike.assert_goodput_and_recovery(&report, deployment.capacity, 0.9);
}

fn create_tomcat_scrape_case(metrics_port: u16) -> Case {
    Case::new(format!("Tomcat, HikariCP metrics on port {metrics_port}"), move || {
        let flags = format!("--scrape http://127.0.0.1:{metrics_port}/metrics");
        assert_spike_is_held(&Deployment::start_stack(Stack::Tomcat, &flags), Spike::new(10.0));
    })
}

fn create_pgbouncer_login_case() -> Case {
    Case::new("PgBouncer clients that wait at login", || {
        let flags = "--pgbouncer postgres://postgres@127.0.0.1:6432/pgbouncer";
        assert_spike_is_held(
            &Deployment::start_stack(Stack::GoPgBouncerLogin, flags),
            Spike::new(10.0),
        );
    })
}

fn create_long_rtt_case() -> Case {
    Case::new("4× spike, 200 ms RTT", || {
        let start_service =
            |host: &Namespace| SampleConfig::with_pool(4, ms(20)).start_service(host);
        assert_spike_is_held(
            &Deployment::start_service(TestNetwork::with_rtt(ms(200)), start_service, ""),
            Spike::new(4.0),
        );
    })
}

fn create_half_open_syn_case() -> Case {
    Case::new("3× spike beside 1,000 half-open SYNs a second", || {
        let deployment = Deployment::start_sample(SampleConfig::with_pool(4, ms(20)), "");
        let syn_load =
            Load::new(deployment.service.get_address()).with_seed(1).add_phase(1000, secs(20));
        let syn_load = syn_load.start_half_open(&deployment.network.client);
        assert_spike_is_held(&deployment, Spike::new(3.0));
        let syn_report = syn_load.stop_sending();
        assert_eq!(syn_report.get_outcome_ratio(Outcome::ConnectTimedOut), 1.0, "{syn_report}");
    })
}

fn create_slow_metrics_case() -> Case {
    Case::new("a metrics endpoint that takes 1 s", || {
        let sample = SampleConfig::with_pool(4, ms(40)).with_metrics_delay(secs(1));
        assert_spike_is_held(&Deployment::start_sample(sample, SCRAPE), Spike::new(5.0));
    })
}

fn create_low_capacity_case() -> Case {
    Case::new("capacity 2/s, load 6/s, 100 queued", || {
        let deployment =
            Deployment::start_sample(SampleConfig::with_blocking_workers(1, ms(500)), "");
        let load = deployment.create_load(&[]).add_burst(100).add_phase(6, secs(105));
        let report = load.run(&deployment.network.client);
        // The initial queue alone takes 50 s to drain.
        let range = 75.0..105.0;
        let window = select_range(&report, range.clone());
        print_result(format!("{}, p50 {:.0?}", format_goodput(&window, 2.0), window.get_p50()));
        assert_goodput(&report, range, deployment.capacity, 0.9);
    })
}

fn create_saturation_case(load_factor: f64, seconds: f64, flags: &'static str) -> Case {
    Case::new(format!("load held at {load_factor}× {flags}").trim(), move || {
        let deployment = Deployment::start_sample(SampleConfig::with_pool(4, ms(20)), flags);
        let report =
            deployment.create_load(&[(load_factor, seconds)]).run(&deployment.network.client);
        let events = deployment.agent.run_command("events --json");
        let parse_event = |line| serde_json::from_str::<Value>(line).unwrap();
        let episode_count =
            events.lines().map(parse_event).filter(|event| event["state"] == "shedding").count();
        print_result(format!(
            "{episode_count} shedding episodes in {seconds} s, {}",
            format_goodput(&report, deployment.capacity)
        ));
        assert!(episode_count as f64 <= (seconds / 10.0).ceil(), "the state flaps:\n{events}");
        assert_goodput(&report, 0.0..seconds, deployment.capacity, 0.9);
    })
}

/// Only the real timeouts may determine the estimate.
fn create_mixed_fin_spike_case() -> Case {
    Case::new("5× spike with cancellations and health checks", || {
        let deployment = Deployment::start_sample(SampleConfig::with_pool(4, ms(40)), "");
        let health_checks = deployment.create_load(&[(0.2, 17.0)]).with_seed(1).without_request();
        let _health_checks = health_checks.start_load(&deployment.network.client);
        let spike = Spike::new(5.0);
        let load = deployment.create_load(&spike.get_phases()).with_cancellation(0.05, secs(1));
        let report = load.run(&deployment.network.client);
        print_result(format!(
            "{}, estimated timeout {:?}",
            format_goodput(&select_range(&report, spike.get_measured_range()), deployment.capacity),
            deployment.agent.get_status().get_client_timeout()
        ));
        deployment.assert_timeout_estimate(secs(1));
        assert_goodput(&report, spike.get_measured_range(), deployment.capacity, 0.9);
    })
}

#[test]
fn goodput_holds_through_a_slowdown_a_long_rtt_and_half_open_syns() {
    run_cases([
        create_slowdown_case(4.0, 6.0, ""),
        create_long_rtt_case(),
        create_half_open_syn_case(),
        create_slow_metrics_case(),
        create_saturation_case(1.05, 15.0, FIXED_BUDGET),
    ]);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn goodput_holds_through_every_slowdown() {
    run_cases([
        create_slowdown_case(4.0, 6.0, SCRAPE),
        create_slowdown_case(25.0, 35.0, ""),
        create_slowdown_case(25.0, 35.0, SCRAPE),
    ]);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn goodput_holds_with_signals_that_lag_or_understate_the_queue() {
    run_cases([
        create_tomcat_scrape_case(9080),
        create_tomcat_scrape_case(8080),
        create_pgbouncer_login_case(),
        create_mixed_fin_spike_case(),
    ]);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn a_slow_service_drains_its_queue_and_load_near_capacity_does_not_flap() {
    let mut cases = vec![create_low_capacity_case()];
    for load_factor in [0.98, 1.0, 1.05] {
        cases.extend(
            ["", FIXED_BUDGET].map(|flags| create_saturation_case(load_factor, 100.0, flags)),
        );
    }
    run_cases(cases);
}

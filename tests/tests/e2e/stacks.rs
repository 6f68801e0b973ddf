//! Real servers keep their capacity through a 10× spike, with no flag that describes them.

use std::time::Duration;

use crate::scenario::*;
use crate::support::*;

const LOAD_FACTOR: f64 = 10.0;
const STACKS: [Stack; 7] = [
    Stack::Node,
    Stack::GoPostgres,
    Stack::Tomcat,
    Stack::FastApi,
    Stack::Uwsgi,
    Stack::NginxPhpFpm,
    Stack::Gunicorn,
];
const TLS_STACKS: [Stack; 3] = [Stack::Node, Stack::GoPostgres, Stack::NginxPhpFpm];

/// Two spikes, from 2 s to 10 s and from 13 s to 17 s.
const TWO_SPIKES: [(f64, f64); 4] = [
    (NORMAL_LOAD_FACTOR, WARM_UP_SECONDS),
    (LOAD_FACTOR, 8.0),
    (NORMAL_LOAD_FACTOR, 3.0),
    (LOAD_FACTOR, 4.0),
];

fn create_default_flags_case(stack: Stack) -> Case {
    Case::new(format!("{stack:?}, no flags"), move || {
        let deployment = Deployment::start_stack(stack, "");
        let report = deployment
            .create_load(&TWO_SPIKES)
            .start_load(&deployment.network.client)
            .cancel_at_end();
        let (capacity, first_spike, second_spike) = (deployment.capacity, 7.0..10.0, 14.0..17.0);
        print_result(format!(
            "{} from 5 s into the first spike, {} from 1 s into the second",
            format_goodput(&select_range(&report, first_spike.clone()), capacity),
            format_goodput(&select_range(&report, second_spike.clone()), capacity),
        ));
        assert_goodput(&report, first_spike, capacity, 0.95);
        assert_goodput(&report, second_spike, capacity, 0.95);
        deployment.assert_timeout_estimate(secs(1));
    })
}

/// Bounds the distance to the target of [`go_keeps_95_percent_of_its_capacity`].
fn create_go_steady_state_case() -> Case {
    Case::new("GoPostgres, steady state", || {
        let (deployment, spike) =
            (Deployment::start_stack(Stack::GoPostgres, ""), Spike::new(LOAD_FACTOR));
        let report = deployment.create_load(&spike.get_phases()).run(&deployment.network.client);
        spike.assert_goodput_and_recovery(&report, deployment.capacity, 0.85);
    })
}

fn create_fixed_budget_case(stack: Stack) -> Case {
    Case::new(format!("{stack:?}, {FIXED_BUDGET}"), move || {
        let deployment = Deployment::start_stack(stack, FIXED_BUDGET);
        let spike =
            Spike { settling_seconds: 1.0, measured_seconds: 6.0, ..Spike::new(LOAD_FACTOR) };
        let report = deployment.create_load(&spike.get_phases()).run(&deployment.network.client);
        spike.assert_goodput_and_recovery(&report, deployment.capacity, 0.95);
        // A SYN that was shed is retransmitted at the deadline, and may still connect.
        let admitted = select_range(&report, spike.get_measured_range())
            .filter_records(|record| record.connect_time < ms(900));
        let quantile = if has_exact_targets() { 0.99 } else { 0.9 };
        assert!(
            admitted.get_latency_quantile(quantile) <= ms(250) + SMALL_POOL.service_time,
            "{admitted}"
        );
    })
}

fn create_tls_case(stack: Stack, version: TlsVersion, rtt: Duration) -> Case {
    Case::new(format!("{stack:?}, TLS {version:?}, RTT {rtt:?}"), move || {
        let options = StackOptions { uses_tls: true, ..SMALL_POOL };
        let deployment = Deployment::start_service(
            TestNetwork::with_rtt(rtt),
            |host| stack.start_with_options(host, options),
            "",
        );
        let spike = Spike::new(LOAD_FACTOR);
        let load = deployment.create_load(&spike.get_phases()).with_tls(version);
        let report = load.run(&deployment.network.client);
        spike.assert_goodput_and_recovery(&report, deployment.capacity, 0.9);
        assert_eq!(report.count_outcome(Outcome::ProtocolError), 0, "{report}");
    })
}

/// Also shows that the pool is the bottleneck: at the spike's rate the server answers `/health`.
fn create_unprotected_case(stack: Stack) -> Case {
    Case::new(format!("{stack:?}, unprotected"), move || {
        let network = TestNetwork::new();
        let service = stack.start_with_options(&network.server, SMALL_POOL);
        let capacity = service.get_capacity(&network.client);
        let health_load = Load::new(service.get_address()).with_path("/health");
        let health = health_load.add_phases(capacity, &[(LOAD_FACTOR, 3.0)]).run(&network.client);
        let load = Load::new(service.get_address()).add_phases(capacity, &TWO_SPIKES[..2]);
        let report = select_range(&load.start_load(&network.client).cancel_at_end(), 7.0..10.0);
        print_result(format!("{} from 5 s into the spike", format_goodput(&report, capacity)));
        assert!(
            health.select_after(secs(1)).get_answered_ratio() > 0.99,
            "the CPU is saturated: {health}"
        );
        assert!(report.get_goodput() < 0.5 * capacity, "{report}");
    })
}

#[test]
fn node_go_and_tomcat_are_protected_with_only_the_port() {
    // The last case runs alone. Beside another 10× spike on two cores, its goodput varies by 30%.
    let batch_size = if has_exact_targets() { 1 } else { 2 };
    run_cases_in_batches(
        batch_size,
        [
            create_default_flags_case(Stack::Node),
            create_default_flags_case(Stack::Tomcat),
            create_fixed_budget_case(Stack::Node),
            create_go_steady_state_case(),
            create_tls_case(Stack::NginxPhpFpm, TlsVersion::V1_3, ms(40)),
        ],
    );
}

/// `database/sql` serves its waiters in map order, so some time out at any queue length, and each
/// cancelled query costs its database connection.
#[test]
#[ignore = "unmet target: see the Go figures in docs/benchmarks.md"]
fn go_keeps_95_percent_of_its_capacity() {
    run_cases([create_default_flags_case(Stack::GoPostgres)]);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn python_and_php_servers_are_protected_with_only_the_port() {
    run_cases_in_batches(1, STACKS[3..].iter().copied().map(create_default_flags_case));
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn a_fixed_budget_bounds_latency_on_every_stack() {
    run_cases_in_batches(1, STACKS.map(create_fixed_budget_case));
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn tls_servers_are_protected_with_only_the_port() {
    let mut cases = Vec::new();
    for version in TlsVersion::ALL {
        for rtt in [ms(0), ms(40)] {
            cases.extend(TLS_STACKS.map(|stack| create_tls_case(stack, version, rtt)));
        }
    }
    run_cases_in_batches(1, cases);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn every_stack_collapses_without_the_agent() {
    run_cases_in_batches(1, STACKS.map(create_unprotected_case));
}

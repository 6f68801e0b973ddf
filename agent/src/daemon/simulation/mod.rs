//! Tests of the control loop in virtual time, with the kernel's own admission and accounting code.
//!
//! `SIMULATION_SEEDS=N` replaces each test's number of seeds. `SIMULATION_TRACE=TEXT` prints the steps
//! of the first failing run whose description contains the text.

mod harmlessness;
mod host;
mod outcome;
mod protection;
mod scenario;
mod world;

use std::{env, fmt::Write};

use self::{outcome::Outcome, scenario::Scenario, world::run_scenario};

const MAX_LISTED_FAILURES: usize = 12;

/// A measurement's name and value, and whether that is acceptable.
type Check = (&'static str, f64, bool);

fn expect_min(name: &'static str, value: f64, min: f64) -> Check {
    (name, value, value >= min)
}

fn expect_max(name: &'static str, value: f64, max: f64) -> Check {
    (name, value, value <= max)
}

fn get_seed_count(default: u64) -> u64 {
    env::var("SIMULATION_SEEDS").map_or(default, |count| count.parse().unwrap())
}

/// Runs every scenario with `seed_count` seeds, and fails with the checks that did not hold.
#[track_caller]
fn check_scenarios(
    scenarios: impl IntoIterator<Item = Scenario>,
    seed_count: u64,
    list_checks: impl Fn(&Scenario, &Outcome) -> Vec<Check>,
) {
    let seeds = 0..get_seed_count(seed_count);
    check_runs(
        scenarios.into_iter().flat_map(|scenario| {
            seeds.clone().map(move |seed| Scenario { seed, ..scenario.clone() })
        }),
        list_checks,
    );
}

#[track_caller]
fn check_runs(
    runs: impl Iterator<Item = Scenario>,
    list_checks: impl Fn(&Scenario, &Outcome) -> Vec<Check>,
) {
    let (mut failures, mut run_count) = (Vec::new(), 0);
    let mut trace_filter = env::var("SIMULATION_TRACE").ok();
    for scenario in runs {
        let outcome = run_scenario(&scenario);
        run_count += 1;
        let mut failed = list_checks(&scenario, &outcome);
        failed.retain(|(.., is_acceptable)| !is_acceptable);
        if failed.is_empty() {
            continue;
        }
        let failed: Vec<_> = failed.iter().map(|(name, value, _)| (name, value)).collect();
        let failure = format!(
            "{failed:.3?}, onset {:.2?}: {}",
            outcome.find_onset(),
            describe_scenario(&scenario)
        );
        if trace_filter.take_if(|text| failure.contains(text.as_str())).is_some() {
            println!("{}", format_trace(&outcome));
        }
        failures.push(failure);
    }
    let listed = &failures[..failures.len().min(MAX_LISTED_FAILURES)];
    assert!(
        run_count > 0 && failures.is_empty(),
        "{} of {run_count} runs failed:\n{}",
        failures.len(),
        listed.join("\n")
    );
}

fn describe_scenario(scenario: &Scenario) -> String {
    let Scenario {
        workers, service_time, distribution, server, export, slowdown, pause, seed, ..
    } = scenario;
    let clients = &scenario.clients[0];
    format!(
        "seed {seed}, {workers} × {service_time:.3}s {distribution:?}, {server:?}, {export:?}, slowdown {slowdown:.1?}, pause {pause:.1?}, \
         phases {:.1?}, timeout {:.1}, rtt {:.3}, pool {:?}, closed loop {}, {:?}",
        &clients.phases[..clients.phases.len().min(6)],
        clients.timeout,
        clients.round_trip,
        clients.pool,
        clients.closed_loop_workers,
        &scenario.settings[1..]
    )
}

fn format_trace(outcome: &Outcome) -> String {
    let mut text = String::new();
    for (time, decision, estimate) in &outcome.steps {
        let limits = decision
            .admission
            .map(|admission| (admission.rate.0, admission.concurrency.map(|bounds| bounds.limit)));
        writeln!(text, "{time:.3} {estimate:.3?} budget {:.2?} {limits:.1?}", decision.budget)
            .unwrap();
    }
    text
}

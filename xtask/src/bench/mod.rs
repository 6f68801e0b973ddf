//! `cargo xtask bench`: runs benchmark cases, and prints a Markdown table for each.

mod cases;
mod measurements;
mod plot;
mod setup;
mod table;

use std::num::NonZeroUsize;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use connshed_lab::{TestNetwork, programs};
use xshell::Shell;

use crate::install;
use measurements::Measurements;
use table::Table;

/// Benchmark connshed and its alternatives (as root, on an idle machine)
#[derive(clap::Args)]
pub struct Options {
    /// Cases to run [default: all except the long ones]
    #[arg(value_name = "CASE", value_parser = create_case_parser())]
    cases: Vec<String>,
    /// Times to run each row [default: 3, and 1 for a long case]
    #[arg(long)]
    rounds: Option<NonZeroUsize>,
    /// Run only the rows whose labels contain this, and draw no plots
    #[arg(long, value_name = "TEXT")]
    rows: Option<String>,
}

/// One table of results.
struct Case {
    name: &'static str,
    description: &'static str,
    /// Runs only when named.
    long: bool,
    rows: fn() -> Vec<Row>,
    /// Prints ratios between rows, and draws plots.
    summarize: fn(&Table) -> Result<()>,
}

/// One measurement, repeated in a new network for each round.
struct Row {
    label: String,
    /// The round-trip time of its network.
    rtt: Duration,
    measure: Box<dyn Fn(&TestNetwork) -> Measurements>,
}

impl Case {
    const fn new(name: &'static str, description: &'static str, rows: fn() -> Vec<Row>) -> Self {
        Self { name, description, long: false, rows, summarize: |_| Ok(()) }
    }

    const fn mark_long(self) -> Self {
        Self { long: true, ..self }
    }

    const fn with_summary(self, summarize: fn(&Table) -> Result<()>) -> Self {
        Self { summarize, ..self }
    }
}

impl Row {
    fn new(label: impl ToString, measure: impl Fn(&TestNetwork) -> Measurements + 'static) -> Self {
        Self { label: label.to_string(), rtt: Duration::ZERO, measure: Box::new(measure) }
    }
}

fn create_case_parser() -> PossibleValuesParser {
    let create_value = |case: &Case| PossibleValue::new(case.name).help(case.description);
    PossibleValuesParser::new(cases::ALL.iter().map(create_value))
}

pub fn run_benchmarks(sh: &Shell, options: &Options) -> Result<()> {
    install::prepare_machine(sh, install::ALL_PACKAGES, programs::RELEASE_BUILD)?;
    install::install_debian_packages(sh, &["python3-pip", "wrk"])?;
    install::install_envoy(sh)?;
    let is_selected = |case: &&Case| match &options.cases[..] {
        [] => !case.long,
        names => names.iter().any(|name| name == case.name),
    };
    let mut failures = 0;
    for case in cases::ALL.iter().filter(is_selected) {
        let start = Instant::now();
        let table = run_case(case, options);
        println!("\n### {}\n\n{}.\n\n{table}", case.name, case.description);
        if table.count_failures() == 0 && options.rows.is_none() {
            (case.summarize)(&table)?;
        }
        failures += table.count_failures();
        eprintln!("{} took {:.0?}", case.name, start.elapsed());
    }
    ensure!(failures == 0, "{failures} runs failed; see above");
    Ok(())
}

fn run_case(case: &Case, options: &Options) -> Table {
    let default_rounds = if case.long { 1 } else { 3 };
    let rounds = options.rounds.map_or(default_rounds, NonZeroUsize::get);
    let mut rows = (case.rows)();
    rows.retain(|row| row.label.contains(options.rows.as_deref().unwrap_or("")));
    let mut table = Table::new(rows.iter().map(|row| row.label.clone()));
    for round in 1..=rounds {
        for row in &rows {
            eprintln!("{} {round}/{rounds}: {}", case.name, row.label);
            // A panic in one row must not discard the results of the others.
            let measurements =
                catch_unwind(AssertUnwindSafe(|| (row.measure)(&TestNetwork::with_rtt(row.rtt))));
            table.add_round(&row.label, measurements.ok());
        }
        // Alternating the order cancels a drift in the machine's speed.
        rows.reverse();
    }
    table
}

//! `cargo xtask demo`: one spike on one service, without the agent and with it.

use std::{thread, time::Duration};

use anyhow::Result;
use connshed_lab::{
    Agent, ExportedMetrics, Load, Report, SampleConfig, TestNetwork, ms, programs, secs,
};
use xshell::Shell;

use crate::install;

const POOL_SIZE: usize = 4;
const REQUEST_TIME: Duration = Duration::from_millis(20);
/// Load as a multiple of capacity, outside the spike and during it.
const NORMAL_LOAD_FACTOR: f64 = 0.7;
const SPIKE_LOAD_FACTOR: f64 = 10.0;
const SPIKE_START: Duration = Duration::from_secs(2);
const SPIKE_END: Duration = Duration::from_secs(11);
/// The default `--max-wait auto` measures the clients' timeout in the first seconds of a spike.
const SETTLING_TIME: Duration = Duration::from_secs(5);
const LOAD_END: Duration = Duration::from_secs(14);
const PRINT_INTERVAL: Duration = Duration::from_secs(1);
/// The length of the bar at full capacity.
const BAR_WIDTH: f64 = 40.0;

pub fn run_demo(sh: &Shell) -> Result<()> {
    TestNetwork::require_root();
    install::install_debian_packages(sh, install::NETWORK_PACKAGES)?;
    // Cargo runs one build at a time, so the sample service's comes first.
    programs::get_sample_service_path();
    println!(
        "\nA service with a pool of {POOL_SIZE} and {REQUEST_TIME:?} requests receives {SPIKE_LOAD_FACTOR} times its \
         capacity.\nClients time out after 1 s. Everything runs in private network namespaces."
    );
    let unprotected = thread::scope(|scope| {
        scope.spawn(|| programs::build_agent(&["--workspace", "--bin=connshed"]));
        let report = run_spike(false);
        eprintln!("\nBuilding the agent");
        report
    });
    let protected = run_spike(true);

    let print_row = |name: &str, format_value: &dyn Fn(&Report) -> String| {
        println!("{name:<36}{:>14}{:>14}", format_value(&unprotected), format_value(&protected));
    };
    let select_spike =
        |report: &Report| report.select_between(SPIKE_START + SETTLING_TIME, SPIKE_END);
    let format_goodput = |report: Report| format!("{:.0}/s", report.get_goodput());
    println!("\n{:<36}{:>14}{:>14}", "", "unprotected", "connshed");
    print_row("Goodput, from 5 s into the spike", &|all| format_goodput(select_spike(all)));
    // Excludes clients whose SYN was shed, and whose retransmission connected at their deadline.
    print_row("p99 of admitted requests, the same", &|all| match select_spike(all)
        .filter_records(|record| record.connect_time < ms(900))
        .get_p99()
    {
        p99 if p99 < secs(1) => format!("{} ms", p99.as_millis()),
        _ => "over 1 s".into(),
    });
    print_row("Answered, from 1 s after the spike", &|all| {
        let after = all.select_after(SPIKE_END + secs(1));
        format!("{:.0}%", 100.0 * after.get_answered_ratio())
    });
    Ok(())
}

/// Runs the spike, and prints one line for each `PRINT_INTERVAL`.
fn run_spike(protected: bool) -> Report {
    let network = TestNetwork::without_building_agent(Duration::ZERO);
    let service = SampleConfig::with_pool(POOL_SIZE, REQUEST_TIME)
        .with_exports(ExportedMetrics::None)
        .start_service(&network.server);
    let capacity = service.get_capacity(&network.client);
    let agent = protected.then(|| Agent::protect_port(&service, ""));
    match protected {
        true => println!("\nWith: connshed run --port {}", service.get_port()),
        false => println!("\nUnprotected"),
    }
    println!("  time   offered   goodput (capacity {capacity:.0}/s)");

    let load = Load::new(service.get_address())
        .add_phase(NORMAL_LOAD_FACTOR * capacity, SPIKE_START)
        .add_phase(SPIKE_LOAD_FACTOR * capacity, SPIKE_END - SPIKE_START)
        .add_phase(NORMAL_LOAD_FACTOR * capacity, LOAD_END - SPIKE_END)
        .start_load(&network.client);
    for start in (0..).map(|n| PRINT_INTERVAL * n).take_while(|&start| start < LOAD_END) {
        let end = start + PRINT_INTERVAL;
        load.sleep_until(end + ms(5));
        let spiking = (SPIKE_START..SPIKE_END).contains(&start);
        let offered = capacity * if spiking { SPIKE_LOAD_FACTOR } else { NORMAL_LOAD_FACTOR };
        let goodput = load.get_partial_report().select_between(start, end).get_goodput();
        let bar = "█".repeat((BAR_WIDTH * goodput / capacity).round() as usize);
        let state = agent.as_ref().map(|agent| agent.get_status().get_state().to_owned());
        println!(
            "{:>5.1}s {offered:>7.0}/s {goodput:>5.0}/s {bar:<width$} {}",
            end.as_secs_f64(),
            state.unwrap_or_default(),
            width = BAR_WIDTH as usize + 1
        );
    }
    load.wait_for_report()
}

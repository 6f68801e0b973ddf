//! Resource leaks over a long run.

use connshed_lab::{Agent, Load, Stack, StackOptions, TestNetwork, TlsVersion, ms, secs};

use crate::bench::measurements::{Measurements, Unit};
use crate::bench::{Case, Row};

pub const SOAK: Case = Case::new(
    "soak",
    "A 4× spike of 5 s every 20 s, over TLS and keep-alive, with cancellations (long: 20 minutes)",
    || vec![Row::new("connshed, defaults", run_soak_test)],
)
.mark_long();

const CYCLE_COUNT: usize = 60;

fn run_soak_test(network: &TestNetwork) -> Measurements {
    let options = StackOptions { pool_size: 4, service_time: ms(40), uses_tls: true };
    let service = Stack::Node.start_with_options(&network.server, options);
    let (capacity, agent) = (options.get_nominal_capacity(), Agent::protect_port(&service, ""));
    let (spike, normal) = (secs(5), secs(15));
    let add_cycle =
        |load: Load, _| load.add_phase(4.0 * capacity, spike).add_phase(0.5 * capacity, normal);
    let load = Load::new(service.get_address())
        .with_tls(TlsVersion::V1_3)
        .with_keep_alive(20)
        .with_cancellation(0.05, secs(1));
    let load = (0..CYCLE_COUNT).fold(load, add_cycle).start_load(&network.client);

    load.sleep_until(spike + normal);
    let (memory, files) = (agent.get_resident_bytes(), agent.count_open_files());
    let report = load.wait_for_report();
    let status = agent.get_status();
    let requests = status.get_request_counts();
    let connection_count =
        report.filter_records(|record| !record.connect_time.is_zero()).count_connections();
    let answered = report.count_outcome(connshed_lab::Outcome::Answered);
    Measurements::new()
        .add_offered_rate(&report)
        .add_memory("resident after one spike", memory)
        .add_memory("resident at the end", agent.get_resident_bytes())
        .add_value("files after one spike", Unit::Count, files as f64)
        .add_value("files at the end", Unit::Count, agent.count_open_files() as f64)
        .add_value("connections", Unit::Count, connection_count as f64)
        .add_value("agent's admitted", Unit::Count, status.get_counters().admitted as f64)
        .add_value("answered", Unit::Count, answered as f64)
        .add_value("agent's completed", Unit::Count, requests.completed as f64)
        .add_value("in flight at the end", Unit::Count, requests.in_flight as f64)
}

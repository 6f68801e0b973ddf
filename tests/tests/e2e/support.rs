//! Fixtures and assertions shared by the test modules.

use std::{fmt::Display, io::ErrorKind, net::SocketAddr, net::TcpStream, time::Duration};

pub use connshed_lab::*;

/// The start of the spike in [`create_spike_load`]. Measurement starts one client deadline later.
pub const SPIKE_START: Duration = Duration::from_millis(500);
pub const MEASUREMENT_START: Duration = Duration::from_millis(1500);

/// Makes the agent shed at a fixed wait, without first measuring the clients' timeout.
pub const FIXED_BUDGET: &str = "--max-wait 250ms";
pub const FIXED_BUDGET_DROP: &str = "--max-wait 250ms --action drop";

/// Returns a `--cgroup-root` flag that disables request accounting by naming an empty directory.
pub fn create_empty_cgroup_root_flag(network: &TestNetwork) -> String {
    let directory = network.server.create_unique_path("empty");
    std::fs::create_dir(&directory).unwrap();
    format!("--cgroup-root {}", quote_argument(directory))
}

/// Returns a service with an in-process queue and a capacity of `CAPACITY`.
pub fn create_pool_config() -> SampleConfig {
    SampleConfig::with_pool(10, ms(20))
}

/// Returns a service that queues in the accept queue, with a capacity of `CAPACITY`.
pub fn create_blocking_config() -> SampleConfig {
    SampleConfig::with_blocking_workers(10, ms(20))
}

pub const CAPACITY: f64 = 500.0;

/// Returns half load until `SPIKE_START`, then `load_factor` times `capacity` until `end`.
pub fn create_spike_load(to: SocketAddr, capacity: f64, load_factor: f64, end: Duration) -> Load {
    Load::new(to)
        .add_phase(0.5 * capacity, SPIKE_START)
        .add_phase(load_factor * capacity, end - SPIKE_START)
}

/// Runs a 10× spike for 3 s, and asserts that goodput stays above 75% of `capacity`.
#[track_caller]
pub fn assert_protected(
    network: &TestNetwork,
    to: SocketAddr,
    capacity: f64,
    context: impl Display,
) {
    let report = create_spike_load(to, capacity, 10.0, secs(3))
        .start_load(&network.client)
        .cancel_at_end()
        .select_after(MEASUREMENT_START);
    assert_min_goodput(&report, capacity, context);
}

#[track_caller]
pub fn assert_min_goodput(report: &Report, capacity: f64, context: impl Display) {
    assert!(report.get_goodput() > 0.75 * capacity, "of {capacity:.0}/s, {report}; {context}");
}

/// Returns whether one SYN establishes a connection.
pub fn is_admitted(from: &Namespace, to: SocketAddr) -> bool {
    match from.run_closure(|| TcpStream::connect_timeout(&to, ms(150))) {
        Ok(_) => true,
        Err(error)
            if matches!(error.kind(), ErrorKind::TimedOut | ErrorKind::ConnectionRefused) =>
        {
            false
        }
        Err(error) => panic!("cannot connect to {to}: {error}"),
    }
}

/// Protects `service` on `hook` with `override closed`, so that one connection shows whether the
/// hook is attached.
#[track_caller]
pub fn start_closed_agent(network: &TestNetwork, service: &Service, hook: Hook) -> Agent {
    let agent = Agent::protect_service(service, &hook.format_flags(Action::Drop));
    agent.run_command("override closed");
    assert!(
        !is_admitted(&network.client, service.get_address()),
        "{hook} does not shed: {}",
        agent.get_status()
    );
    agent
}

#[track_caller]
pub fn wait_for_state(agent: &Agent, state: &str) {
    assert!(
        poll_until(secs(15), || agent.get_status().get_state() == state),
        "expected state {state}: {}",
        agent.get_status()
    );
}

/// Returns the message of the first service's condition `kind`.
pub fn get_condition(agent: &Agent, kind: &str) -> Option<String> {
    let status = agent.get_status();
    let conditions = status.get_service()["conditions"].as_array()?;
    Some(
        conditions.iter().find(|condition| condition["kind"] == kind)?["message"]
            .as_str()?
            .to_owned(),
    )
}

/// Returns the message of the condition `kind`, and panics if it does not appear within `timeout`.
#[track_caller]
pub fn wait_for_condition(agent: &Agent, kind: &str, timeout: Duration) -> String {
    let start = std::time::Instant::now();
    loop {
        if let Some(message) = get_condition(agent, kind) {
            return message;
        }
        assert!(start.elapsed() < timeout, "no {kind} within {timeout:?}: {}", agent.get_status());
        // Each poll starts a process on the service's core.
        std::thread::sleep(ms(200));
    }
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

/// Writes `text` to the agent's config file, and returns the `--config` flag for it.
pub fn write_config(network: &TestNetwork, text: &str) -> String {
    format!("--config {}", quote_argument(network.server.write_file("connshed.toml", text)))
}

/// Returns a command prefix that runs a program as an unprivileged user with only `capabilities`.
pub fn format_unprivileged_prefix(capabilities: &[&str]) -> String {
    let list: String = capabilities.iter().map(|name| format!(",+{name}")).collect();
    format!(
        "setpriv --reuid 65534 --regid 65534 --clear-groups --inh-caps -all{list} --ambient-caps -all{list} --bounding-set -all{list}"
    )
}

/// Copies the agent to a world-writable directory, for users who cannot read the repository.
/// Returns the quoted executable and the directory.
pub fn install_public_agent(network: &TestNetwork) -> (String, std::path::PathBuf) {
    let directory = network.server.create_unique_path("public");
    network.server.run_script(&format!(
        "install -d -m 1777 {0}; cp {1} {0}/connshed",
        quote_argument(&directory),
        quote_argument(programs::get_agent_path())
    ));
    (quote_argument(directory.join("connshed")), directory)
}

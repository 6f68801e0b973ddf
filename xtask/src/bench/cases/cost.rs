//! The agent's overhead: for each shed connection, on a healthy service, and as a process.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use connshed_lab::{
    Action, Agent, Family, Hook, Load, Outcome, Proxy, RunningLoad, SampleConfig, TestNetwork, ms,
    programs, secs,
};

use super::peers::HAPROXY_REJECT;
use super::spikes::create_hook_agent;
use crate::bench::measurements::{Measurements, Unit};
use crate::bench::setup::{
    FIRST_PORT, FIXED_BUDGET, FIXED_BUDGET_DROP, PROXY_PORT, Protection, SPIKE_END, ServiceKind,
    add_spike, create_pool_config, start_idle_services,
};
use crate::bench::table::get_median;
use crate::bench::{Case, Row, Table};

pub const SHED_CPU: Case = Case::new(
    "shed-cpu",
    "Time on the server's core, interrupts included, to shed one connection",
    create_shed_cpu_rows,
)
.with_summary(summarize_shed_cpu);

pub const HEALTHY: Case = Case::new(
    "healthy",
    "nginx with a fixed response, at maximum throughput, without and with the agent",
    create_healthy_rows,
)
.with_summary(summarize_healthy);

pub const FOOTPRINT: Case = Case::new(
    "footprint",
    "The agent's own CPU and memory, and how long its commands take",
    create_footprint_rows,
);

/// Connections a second. At the lower rate, the responder answers all of them.
const FLOOD_RATE: f64 = 10_000.0;
const RESPONDER_RATE: f64 = 1500.0;

const CPU_COLUMN: &str = "CPU a connection";
const HEALTHY_LABELS: [&str; 3] = ["no agent", "connshed", "connshed on another port"];
const KEEP_ALIVE_COLUMN: &str = "keep-alive requests";
const CONNECTIONS_COLUMN: &str = "connections";
const BULK_COLUMN: &str = "bulk transfer";

fn create_shed_cpu_rows() -> Vec<Row> {
    let create_row = |label: String, protection: Protection, family: Family, rate: f64| {
        Row::new(label, move |network| {
            let deployment = protection.deploy_service(
                network,
                &ServiceKind::Sample(SampleConfig::with_blocking_workers(1, ms(1))),
            );
            if let Some(agent) = &deployment.agent {
                agent.run_command("override closed --for 1m");
            }
            let address =
                SocketAddr::new(family.get_server_address(0), deployment.get_address().port());
            let (core, duration) = (network.server.get_core(), secs(1.5));
            let background = core.measure_busy_time(duration / 3) * 3;
            let load = Load::new(address).add_phase(rate, duration).start_load(&network.client);
            let busy = core.measure_busy_time(duration).saturating_sub(background);
            let report = load.cancel_at_end();
            let microseconds = 1e6 * busy.as_secs_f64() / report.count_connections() as f64;
            Measurements::new()
                .add_offered_rate(&report)
                .add_value(CPU_COLUMN, Unit::Microseconds, microseconds)
                .add_ratio("503", report.get_outcome_ratio(Outcome::Unavailable))
        })
    };
    let agents =
        Hook::list_hook_action_pairs().map(|(hook, action)| create_hook_agent(hook, action));
    let protections = agents.chain([HAPROXY_REJECT, Protection::Nftables(1.0)]);
    let mut rows: Vec<_> = protections
        .map(|protection| create_row(protection.to_string(), protection, Family::V4, FLOOD_RATE))
        .collect();
    for protection in Hook::ALL.map(|hook| create_hook_agent(hook, Action::Drop)) {
        rows.push(create_row(format!("{protection}, IPv6"), protection, Family::V6, FLOOD_RATE));
    }
    for protection in [create_hook_agent(Hook::SkLookup, Action::Respond), HAPROXY_REJECT] {
        let label = format_responder_label(&protection);
        rows.push(create_row(label, protection, Family::V4, RESPONDER_RATE));
    }
    rows
}

fn format_responder_label(protection: &Protection) -> String {
    format!("{protection}, within the responder's rate")
}

fn summarize_shed_cpu(table: &Table) -> Result<()> {
    for action in [Action::Drop, Action::Refuse] {
        let agent = create_hook_agent(Hook::SkLookup, action).to_string();
        table.print_comparison(CPU_COLUMN, &agent, &[HAPROXY_REJECT.to_string()]);
    }
    let agent = format_responder_label(&create_hook_agent(Hook::SkLookup, Action::Respond));
    table.print_comparison(CPU_COLUMN, &agent, &[format_responder_label(&HAPROXY_REJECT)]);
    Ok(())
}

fn create_healthy_rows() -> Vec<Row> {
    let create_row = |label, protected_port: Option<u16>| {
        Row::new(label, move |network| {
            let address = SocketAddr::new(Family::V4.get_server_address(0), PROXY_PORT);
            let config = include_str!("../../../peers/nginx-static.conf");
            let mut nginx = Proxy::Nginx.start_proxy(&network.server, config, address);
            let _listener = network.server.run_closure(|| TcpListener::bind(("::", FIRST_PORT)));
            let _agent = protected_port
                .map(|port| Agent::start_agent(&network.server, &format!("--port {port}")));
            let measure_rate = |flags: &str| {
                let output = network.client.run_script(&format!(
                    "wrk -t1 -c64 -d2s {flags} http://{address}/ | awk '/^Requests.sec/ {{print $2}}'"
                ));
                output.trim().parse().expect("wrk printed no rate")
            };
            let measurements = Measurements::new()
                .add_value(KEEP_ALIVE_COLUMN, Unit::PerSecond, measure_rate(""))
                .add_value(
                    CONNECTIONS_COLUMN,
                    Unit::PerSecond,
                    measure_rate("-H 'Connection: close'"),
                );
            nginx.kill();
            let bulk = measure_bulk_transfer(network, address).expect("the bulk transfer failed");
            measurements.add_value(BULK_COLUMN, Unit::GigabitsPerSecond, bulk)
        })
    };
    vec![
        create_row(HEALTHY_LABELS[0], None),
        create_row(HEALTHY_LABELS[1], Some(PROXY_PORT)),
        create_row(HEALTHY_LABELS[2], Some(FIRST_PORT)),
    ]
}

/// Returns the throughput of one connection to `address`, in Gbit/s.
fn measure_bulk_transfer(network: &TestNetwork, address: SocketAddr) -> io::Result<f64> {
    const CHUNK_SIZE: usize = 1 << 17;
    let listener = network.server.run_closure(|| TcpListener::bind(address))?;
    // Until the agent has attached to the new listener.
    thread::sleep(ms(600));
    let mut sender = network.client.connect(address)?.0;
    let (mut receiver, _) = listener.accept()?;
    let start = Instant::now();
    let send_bytes = move || {
        let chunk = vec![0; CHUNK_SIZE];
        while start.elapsed() < secs(1.5) && sender.write_all(&chunk).is_ok() {}
    };
    let receive_bytes = move || {
        let (mut chunk, mut bytes) = (vec![0; CHUNK_SIZE], 0);
        while let count @ 1.. = receiver.read(&mut chunk)? {
            bytes += count;
        }
        Ok(8e-9 * bytes as f64 / start.elapsed().as_secs_f64())
    };
    thread::scope(|scope| {
        scope.spawn(|| network.client.run_closure(send_bytes));
        network.server.run_closure(receive_bytes)
    })
}

fn summarize_healthy(table: &Table) -> Result<()> {
    for column in [KEEP_ALIVE_COLUMN, CONNECTIONS_COLUMN, BULK_COLUMN] {
        for label in &HEALTHY_LABELS[1..] {
            table.print_comparison(column, label, &HEALTHY_LABELS[..1]);
        }
    }
    Ok(())
}

fn create_footprint_rows() -> Vec<Row> {
    let create_row = |label, flags: String, load_factor: f64, idle_count: usize| {
        Row::new(label, move |network| {
            let service = create_pool_config().start_service(&network.server);
            let _idle = network.client.open_idle_connections(service.get_address(), idle_count);
            let agent = Agent::protect_port(&service, &flags);
            let capacity = service.get_capacity(&network.client);
            let load = (load_factor > 0.0).then(|| {
                add_spike(Load::new(service.get_address()), capacity, load_factor)
                    .start_load(&network.client)
            });
            measure_footprint(network, &agent, service.get_port(), load)
        })
    };
    let scrape = "--scrape http://127.0.0.1:9080/metrics";
    vec![
        create_row("idle", String::new(), 0.0, 0),
        create_row("idle, 15,000 connections", String::new(), 0.0, 15_000),
        create_row("half load", String::new(), 0.5, 0),
        create_row("half load, scraping", scrape.into(), 0.5, 0),
        create_row("dropping", FIXED_BUDGET_DROP.into(), 10.0, 0),
        create_row("responding", format!("{FIXED_BUDGET} --action respond"), 10.0, 0),
        Row::new("512 services, idle", |network| {
            let (agent, _listeners) = start_idle_services(network, 512, "");
            measure_footprint(network, &agent, FIRST_PORT, None)
        }),
    ]
}

/// Measures the agent's CPU and memory under `load`, then stops the load and times its commands.
fn measure_footprint(
    network: &TestNetwork,
    agent: &Agent,
    port: u16,
    load: Option<RunningLoad>,
) -> Measurements {
    let duration = secs(2);
    thread::sleep(SPIKE_END - duration);
    let before = agent.get_cpu_time();
    thread::sleep(duration);
    let mut measurements =
        Measurements::new().add_footprint(agent, agent.get_cpu_time() - before, duration);
    drop(load);

    let set = format!("set --port {port} max-wait=200ms");
    for (name, args) in [("status", "status"), ("stats", "stats"), ("set", &set)] {
        let mut command = Command::new(programs::get_agent_path());
        command.args(args.split(' ')).arg("--socket").arg(agent.get_socket_path());
        let run =
            || assert!(command.output().is_ok_and(|out| out.status.success()), "{args} failed");
        measurements = measurements
            .add_duration(name, network.server.run_closure(|| measure_median_time(run)));
    }
    measurements.add_duration("/metrics", measure_median_time(|| drop(agent.fetch_metrics())))
}

fn measure_median_time(mut operation: impl FnMut()) -> Duration {
    let time_once = |_| {
        // Longer than the agent caches its metrics response.
        thread::sleep(ms(260));
        let start = Instant::now();
        operation();
        start.elapsed().as_secs_f64()
    };
    secs(get_median((0..3).map(time_once).collect()))
}

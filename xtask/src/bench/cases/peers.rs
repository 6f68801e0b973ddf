//! Goodput in comparison with alternative ways to shed load.

use anyhow::Result;
use connshed_lab::{
    Action, Cost, ExportedMetrics, Hook, Load, Proxy, SampleConfig, ServiceChange, TestNetwork, ms,
    secs,
};

use crate::bench::measurements::{GOODPUT, Measurements};
use crate::bench::plot::Plot;
use crate::bench::setup::{FIXED_BUDGET, Protection, ServiceKind, create_pool_config, limit_rate};
use crate::bench::{Case, Row, Table};

pub const SWEEP: Case = Case::new(
    "sweep",
    "A CPU-bound service (1 ms a request) at 1.2 to 20 times its capacity",
    create_sweep_rows,
)
.with_summary(summarize_sweep);

pub const SLOWDOWN: Case = Case::new(
    "slowdown",
    "A pool at 80% load turns 4 times slower for 8 s, then recovers",
    create_slowdown_rows,
)
.with_summary(summarize_slowdown);

/// The client cannot open connections faster than the last of these. It can still send SYNs that
/// are dropped, so protections that drop also run at `FLOOD_LOAD_FACTOR`.
const LOAD_FACTORS: [f64; 4] = [1.2, 2.0, 5.0, 10.0];
const MAX_LOAD_FACTOR: f64 = LOAD_FACTORS[LOAD_FACTORS.len() - 1];
const FLOOD_LOAD_FACTOR: f64 = 20.0;

macro_rules! proxy {
    ($kind:ident, $label:literal, $file:literal) => {
        Protection::Proxy(Proxy::$kind, $label, include_str!(concat!("../../../peers/", $file)))
    };
}
const HAPROXY: Protection = proxy!(HaProxy, "HAProxy", "haproxy-cpu.cfg");
const HAPROXY_BACKLOG: Protection =
    proxy!(HaProxy, "HAProxy, small backlog", "haproxy-backlog.cfg");
pub const HAPROXY_POOL: Protection = proxy!(HaProxy, "HAProxy", "haproxy-pool.cfg");
pub const HAPROXY_POOL_TLS: Protection = proxy!(HaProxy, "HAProxy", "haproxy-pool-tls.cfg");
const NGINX: Protection = proxy!(Nginx, "nginx", "nginx-cpu.conf");
pub const HAPROXY_REJECT: Protection = proxy!(HaProxy, "HAProxy reject", "haproxy-reject.cfg");

fn list_agents() -> [Protection; 2] {
    [Protection::Defaults, Protection::from_action(Action::Drop)]
}

fn list_dropping_agents() -> [Protection; 2] {
    let xdp_flags = format!("{FIXED_BUDGET} {}", Hook::Xdp.format_flags(Action::Drop));
    [
        Protection::from_action(Action::Drop),
        Protection::Connshed("connshed drop, in XDP".into(), xdp_flags),
    ]
}

fn list_dropping_peers(rate: f64) -> [Protection; 3] {
    [Protection::Nftables(rate), Protection::SmallBacklog, HAPROXY_BACKLOG]
}

fn list_peers(rate: f64) -> [Protection; 6] {
    [
        HAPROXY,
        NGINX,
        Protection::Envoy,
        Protection::Nftables(rate),
        Protection::SmallBacklog,
        Protection::None,
    ]
}

fn format_label(load: f64, protection: &Protection) -> String {
    format!("{load}×, {protection}")
}

fn create_sweep_rows() -> Vec<Row> {
    let service_kind =
        ServiceKind::Sample(SampleConfig::with_blocking_workers(4, Cost::Cpu(ms(1))));
    let capacity = service_kind.measure_capacity();
    let mut rows = Vec::new();
    for load in LOAD_FACTORS.into_iter().chain([FLOOD_LOAD_FACTOR]) {
        let rate = measure_capacity_under_flood(&service_kind, (load - 1.0) * capacity);
        let protections: Vec<_> = match load {
            FLOOD_LOAD_FACTOR => {
                list_dropping_agents().into_iter().chain(list_dropping_peers(rate)).collect()
            }
            _ => list_agents().into_iter().chain(list_peers(rate)).collect(),
        };
        for protection in protections {
            let service_kind = service_kind.clone();
            rows.push(Row::new(format_label(load, &protection), move |network| {
                let deployment = protection.deploy_service(network, &service_kind);
                let requests = Load::new(deployment.get_address());
                let report = protection.run_steady_overload(network, requests, capacity, load);
                Measurements::from_report(&report, capacity).add_duration("p50", report.get_p50())
            }));
        }
    }
    rows
}

/// Returns the optimal static rate limit: the service's capacity while nftables drops `excess` SYNs
/// a second on the same core.
fn measure_capacity_under_flood(service_kind: &ServiceKind, excess: f64) -> f64 {
    let network = TestNetwork::new();
    let service = service_kind.start_service(&network);
    let mut flood_target = service.get_address();
    flood_target.set_port(flood_target.port() + 1);
    limit_rate(&network, flood_target.port(), 1.0);
    let _flood = Load::new(flood_target).add_phase(excess, secs(2)).start_load(&network.client);
    service.measure_capacity(&network.client)
}

fn summarize_sweep(table: &Table) -> Result<()> {
    for agent in list_agents() {
        let proxies =
            [HAPROXY, NGINX, Protection::Envoy].map(|proxy| format_label(MAX_LOAD_FACTOR, &proxy));
        table.print_comparison(GOODPUT, &format_label(MAX_LOAD_FACTOR, &agent), &proxies);
        for load in LOAD_FACTORS {
            let peers = list_peers(0.0).map(|peer| format_label(load, &peer));
            table.print_comparison(GOODPUT, &format_label(load, &agent), &peers);
        }
    }
    let format_flood_label = |protection| format_label(FLOOD_LOAD_FACTOR, &protection);
    for agent in list_dropping_agents() {
        let peers = list_dropping_peers(0.0).map(format_flood_label);
        table.print_comparison(GOODPUT, &format_flood_label(agent), &peers);
    }
    let create_line = |protection: Protection| {
        let points = LOAD_FACTORS
            .map(|load| (load, table.get_median(&format_label(load, &protection), GOODPUT)));
        (protection.to_string(), points.to_vec())
    };
    Plot {
        file: "goodput.svg",
        title: "Goodput of a CPU-bound service that shares a core with its load shedder",
        x_axis: "offered load, as a multiple of capacity",
        lines: list_agents().into_iter().chain(list_peers(0.0)).map(create_line).collect(),
    }
    .write_svg()
}

fn create_slowdown_rows() -> Vec<Row> {
    const FACTOR: f64 = 4.0;
    let capacity = ServiceKind::Sample(create_pool_config()).measure_capacity();
    let (slow, recovered) = (secs(1), secs(9));
    let create_row = |label: String, protection: Protection, exports| {
        Row::new(label, move |network| {
            let deployment = protection.deploy_service(
                network,
                &ServiceKind::Sample(create_pool_config().with_exports(exports)),
            );
            let load =
                Load::new(deployment.get_address()).add_phase(0.8 * capacity, recovered + secs(2));
            let load = load.start_load(&network.client);
            load.sleep_until(slow);
            deployment.service.apply_change(ServiceChange::Slowdown(FACTOR));
            load.sleep_until(recovered);
            deployment.service.apply_change(ServiceChange::Recovery);
            let report = load.wait_for_report();
            let compute_ratio = |start| {
                report.select_between(slow + secs(start), recovered).get_goodput() * FACTOR
                    / capacity
            };
            Measurements::from_report(
                &report.select_between(slow + secs(6), recovered),
                capacity / FACTOR,
            )
            .add_ratio("the same, from 1.5 s", compute_ratio(1.5))
            .add_ratio(
                "answered from 1 s after",
                report.select_after(recovered + secs(1)).get_answered_ratio(),
            )
        })
    };
    let protections = list_agents().into_iter().chain([
        HAPROXY_POOL,
        Protection::Envoy,
        Protection::Nftables(capacity),
    ]);
    let mut rows: Vec<_> = protections
        .map(|protection| {
            create_row(protection.to_string(), protection, ExportedMetrics::GaugeAndWait)
        })
        .collect();
    let agent = Protection::from_action(Action::Drop);
    rows.push(create_row(format!("{agent}, wait totals only"), agent, ExportedMetrics::Wait));
    rows
}

fn summarize_slowdown(table: &Table) -> Result<()> {
    for agent in list_agents() {
        for peer in [Protection::Nftables(0.0), HAPROXY_POOL] {
            table.print_comparison(GOODPUT, &agent.to_string(), &[peer.to_string()]);
        }
    }
    Ok(())
}

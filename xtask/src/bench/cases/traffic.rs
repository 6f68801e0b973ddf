//! Kept-alive connections, TLS, distant clients and bursts, in comparison with the alternatives.

use connshed_lab::{Load, Stack, StackOptions, TlsVersion, ms, secs};

use super::peers::{HAPROXY_POOL, HAPROXY_POOL_TLS};
use crate::bench::measurements::Measurements;
use crate::bench::setup::{Protection, ServiceKind, create_pool_config};
use crate::bench::{Case, Row};

pub const TRAFFIC: Case = Case::new(
    "traffic",
    "Node with a pool of 10 × 50 ms at 3 times its capacity",
    create_traffic_rows,
);

pub const BURST: Case = Case::new(
    "burst",
    "Requests lost by a pool at 70% load with 1 s at 2.6×, when clients wait for 3 s",
    create_burst_rows,
);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Traffic {
    KeepAlive,
    Tls,
    Rtt100ms,
}

fn list_protections(capacity: f64, uses_tls: bool) -> impl Iterator<Item = Protection> {
    // Envoy's filter sees requests only if Envoy terminates TLS.
    let proxies =
        if uses_tls { vec![HAPROXY_POOL_TLS] } else { vec![HAPROXY_POOL, Protection::Envoy] };
    let agents = [Protection::Defaults, Protection::with_fixed_budget()];
    agents.into_iter().chain(proxies).chain([Protection::Nftables(capacity)])
}

fn create_traffic_rows() -> Vec<Row> {
    let mut rows = Vec::new();
    for traffic in [Traffic::KeepAlive, Traffic::Tls, Traffic::Rtt100ms] {
        let uses_tls = traffic == Traffic::Tls;
        let options = StackOptions { pool_size: 10, service_time: ms(50), uses_tls };
        let capacity = options.get_nominal_capacity();
        let rtt = if traffic == Traffic::Rtt100ms { ms(100) } else { ms(0) };
        rows.extend(list_protections(capacity, uses_tls).map(|protection| {
            let row = Row::new(format!("{traffic:?}, {protection}"), move |network| {
                let service = Stack::Node.start_with_options(&network.server, options);
                let deployment = protection.protect_service(network, service);
                let load = Load::new(deployment.get_address())
                    .with_tls(uses_tls.then_some(TlsVersion::V1_3))
                    .with_keep_alive(if traffic == Traffic::KeepAlive { u32::MAX } else { 1 });
                let report = protection.run_steady_overload(network, load, capacity, 3.0);
                Measurements::from_report(&report, capacity).add_duration("p50", report.get_p50())
            });
            Row { rtt, ..row }
        }));
    }
    rows
}

fn create_burst_rows() -> Vec<Row> {
    let service_kind = ServiceKind::Sample(create_pool_config());
    let capacity = service_kind.measure_capacity();
    let create_row = |protection: Protection| {
        let service_kind = service_kind.clone();
        Row::new(protection.to_string(), move |network| {
            let deployment = protection.deploy_service(network, &service_kind);
            let report = Load::new(deployment.get_address())
                .with_deadline(secs(3))
                .add_phases(capacity, &[(0.7, 1.0), (2.6, 1.0), (0.7, 3.0)])
                .run(&network.client);
            Measurements::new().add_ratio("lost", 1.0 - report.get_answered_ratio())
        })
    };
    list_protections(capacity, false).chain([Protection::None]).map(create_row).collect()
}

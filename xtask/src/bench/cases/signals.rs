//! Real stacks, and signals that are stale, costly or absent.

use std::time::Duration;

use connshed_lab::{Agent, ExportedMetrics, Load, SampleConfig, Service, Stack, TestNetwork, secs};

use crate::bench::measurements::Measurements;
use crate::bench::setup::{FIXED_BUDGET, ServiceKind, create_pool_config};
use crate::bench::{Case, Row};

pub const STACKS: Case =
    Case::new("stacks", "Real servers at 70% load for 1 s, then in a 10× spike", create_stack_rows);

pub const SIGNALS: Case = Case::new(
    "signals",
    "A pool at 70% load for 1 s, then overloaded, with a stale, costly or absent signal",
    create_signal_rows,
);

struct Overload {
    load_factor: f64,
    /// The time from the start of the overload to the start of the measurement.
    settling_time: Duration,
}

const DROP: &str = "--action drop";
const TENFOLD: Overload = Overload { load_factor: 10.0, settling_time: Duration::from_secs(1) };

fn create_stack_rows() -> Vec<Row> {
    let create_row = |stack| {
        let capacity = ServiceKind::Stack(stack).measure_capacity();
        Row::new(format!("{stack:?}"), move |network| {
            measure_overload(
                network,
                &stack.start_service(&network.server),
                DROP,
                capacity,
                &TENFOLD,
            )
        })
    };
    [Stack::GoPostgres, Stack::GoPgBouncer, Stack::Puma, Stack::Node].map(create_row).into()
}

fn create_signal_rows() -> Vec<Row> {
    let create_row =
        |label, sample: SampleConfig, flags: &'static str, idle, overload: Overload| {
            Row::new(label, move |network| {
                let service = sample.start_service(&network.server);
                let _idle = network.client.open_idle_connections(service.get_address(), idle);
                measure_overload(
                    network,
                    &service,
                    flags,
                    service.get_capacity(&network.client),
                    &overload,
                )
            })
        };
    let (cached, without_metrics) = (
        create_pool_config().with_exports(ExportedMetrics::CachedGauge),
        create_pool_config().with_exports(ExportedMetrics::None),
    );
    // A gauge that is one second old allows one second of backlog, which must drain first.
    let twofold = Overload { load_factor: 2.0, settling_time: secs(4) };
    vec![
        create_row("gauge cached for 1 s, 2×", cached, DROP, 0, twofold),
        // The idle connections leave the client too few descriptors to wait on dropped SYNs.
        create_row(
            "15,000 idle connections, 10×",
            without_metrics,
            "--action refuse",
            15_000,
            TENFOLD,
        ),
        create_row(
            "1.5 MB of metrics, 10×",
            create_pool_config().with_padding(1_500_000),
            DROP,
            0,
            TENFOLD,
        ),
    ]
}

fn measure_overload(
    network: &TestNetwork,
    service: &Service,
    flags: &str,
    capacity: f64,
    load: &Overload,
) -> Measurements {
    let warm_up = secs(1);
    let agent = Agent::protect_service(service, &format!("{FIXED_BUDGET} {flags}"));
    let before = agent.get_cpu_time();
    let duration = load.settling_time + secs(2);
    let report = Load::new(service.get_address())
        .add_phase(0.7 * capacity, warm_up)
        .add_phase(load.load_factor * capacity, duration)
        .start_load(&network.client)
        .cancel_at_end();
    Measurements::from_report(&report.select_after(warm_up + load.settling_time), capacity)
        .add_ratio("shed at 70%", report.select_before(warm_up).get_shed_ratio())
        .add_footprint(&agent, agent.get_cpu_time() - before, warm_up + duration)
}

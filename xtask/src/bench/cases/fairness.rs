//! The success rate of other sources while one source floods.

use connshed_lab::{Agent, Arrivals, Family, Load};

use crate::bench::measurements::{GOODPUT, Measurements, Unit};
use crate::bench::setup::{
    FIXED_BUDGET_DROP, MEASUREMENT_START, SPIKE_END, add_spike, create_pool_config,
};
use crate::bench::{Case, Row};

pub const FAIRNESS: Case = Case::new(
    "fairness",
    "One source floods a pool while other sources stay within their share",
    create_rows,
);

/// Source address indices. The flood comes from the client's default address.
const OTHER_SOURCES: std::ops::Range<u16> = 1..21;

fn create_rows() -> Vec<Row> {
    let (flooder, others) = (Family::V4.get_client_address(), Family::V4.get_source_prefix());
    let classes = format!("--class top=60%:{flooder}/32 --class rest=30%:{others}");
    vec![
        create_row("20× flood, twenty sources at 50%", String::new(), 20.0, |load, capacity| {
            load.with_sources(OTHER_SOURCES).add_phase(0.5 * capacity, SPIKE_END)
        }),
        create_row(
            "10× flood, exempt health check",
            format!("--exempt {others}"),
            10.0,
            |load, _| {
                let probe = load.with_sources([OTHER_SOURCES.start]).with_path("/health");
                probe.with_arrivals(Arrivals::Even).add_phase(10, SPIKE_END)
            },
        ),
        create_row("10× top class, another at its 30% share", classes, 10.0, |load, capacity| {
            load.with_sources([OTHER_SOURCES.start]).add_phase(0.3 * capacity, SPIKE_END)
        }),
    ]
}

fn create_row(label: &str, flags: String, load_factor: f64, others: fn(Load, f64) -> Load) -> Row {
    Row::new(label, move |network| {
        let service = create_pool_config().start_service(&network.server);
        let (address, capacity) = (service.get_address(), service.get_capacity(&network.client));
        let _agent = Agent::protect_service(&service, &format!("{FIXED_BUDGET_DROP} {flags}"));
        let flood =
            add_spike(Load::new(address), capacity, load_factor).start_load(&network.client);
        let others = others(Load::new(address).with_seed(1), capacity).run(&network.client);
        let flood = flood.cancel_at_end().select_after(MEASUREMENT_START);
        let goodput = flood.get_goodput() + others.select_after(MEASUREMENT_START).get_goodput();
        Measurements::new()
            .add_offered_rate(&flood)
            .add_value(GOODPUT, Unit::PerSecond, goodput)
            .add_ratio("of capacity", goodput / capacity)
            .add_ratio("others answered", others.get_answered_ratio())
            .add_ratio(
                "the same, from 1 s in",
                others.select_after(MEASUREMENT_START).get_answered_ratio(),
            )
    })
}

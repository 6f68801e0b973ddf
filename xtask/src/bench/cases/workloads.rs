//! Services and traffic that the controller was not tuned on.

use connshed_lab::{
    Agent, Arrivals, Cost, Family, Load, Namespace, SampleConfig, Service, ms, secs,
};

use crate::bench::measurements::Measurements;
use crate::bench::setup::{
    FIXED_BUDGET_DROP, MEASUREMENT_START, Protection, add_spike, create_pool_config,
};
use crate::bench::{Case, Row};

pub const WIDE: Case =
    Case::new("wide", "Other services and other patterns of overload", create_rows);

/// Adds phases to a load, given the service's capacity.
type LoadPattern = fn(Load, f64) -> Load;

fn create_rows() -> Vec<Row> {
    let mixed = Cost::Mixed { normal: ms(5), slow: ms(300), slow_probability: 0.05 };
    let tenfold: LoadPattern = |load, capacity| add_spike(load, capacity, 10.0);
    let square: LoadPattern =
        |load, capacity| load.add_phases(capacity, &[(5.0, 0.5), (0.5, 0.5)].repeat(4));
    let (v4, v6) = (Family::V4, Family::V6);
    vec![
        create_row(
            "5 a second, 10×, 5 s deadline",
            SampleConfig::with_blocking_workers(1, ms(200)),
            v4,
            |load, capacity| {
                load.with_deadline(secs(5))
                    .add_phase(0.5 * capacity, secs(1))
                    .add_phase(10.0 * capacity, secs(9))
            },
        ),
        // The pool allows 10,000 requests a second, which is more than the core can accept and answer.
        create_row_with_capacity(
            "a service that is limited by its connections' CPU time, 2×",
            SampleConfig::with_pool(20, ms(2)),
            v4,
            |load, capacity| add_spike(load, capacity, 2.0),
            Service::measure_capacity,
        ),
        create_row(
            "heavy-tailed costs, 10×",
            SampleConfig::with_pool(20, Cost::HeavyTailed(ms(20))),
            v4,
            // The mean of fewer costs would differ from the nominal one by 10%.
            |load, capacity| load.add_phases(capacity, &[(0.5, 0.5), (10.0, 20.0)]),
        ),
        create_row("mixed costs, 10×", SampleConfig::with_blocking_workers(20, mixed), v4, tenfold),
        create_row("IPv6, 10×", create_pool_config(), v6, tenfold),
        create_row("ramp from 0.7× to 2×", create_pool_config(), v4, |load, capacity| {
            load.add_ramp(0.7 * capacity, 2.0 * capacity, secs(5))
        }),
        create_row("square wave, 5× and 0.5×", create_pool_config(), v4, square),
        Row::new("synchronized clients every 500 ms, 3×, defaults", |network| {
            let (service, protection) =
                (create_pool_config().start_service(&network.server), Protection::Defaults);
            let capacity = service.get_capacity(&network.client);
            let deployment = protection.protect_service(network, service);
            let load =
                Load::new(deployment.get_address()).with_arrivals(Arrivals::Synchronized(ms(500)));
            let report = protection.run_steady_overload(network, load, capacity, 3.0);
            Measurements::from_report(&report, capacity).add_duration("p50", report.get_p50())
        }),
    ]
}

fn create_row(label: &str, sample: SampleConfig, family: Family, pattern: LoadPattern) -> Row {
    create_row_with_capacity(label, sample, family, pattern, Service::get_capacity)
}

fn create_row_with_capacity(
    label: &str,
    sample: SampleConfig,
    family: Family,
    pattern: LoadPattern,
    find_capacity: fn(&Service, &Namespace) -> f64,
) -> Row {
    Row::new(label, move |network| {
        let service = sample.start_service(&network.server);
        let capacity = find_capacity(&service, &network.client);
        let _agent = Agent::protect_service(&service, FIXED_BUDGET_DROP);
        let load = pattern(Load::new(service.get_family_address(family)), capacity);
        let report = load.run(&network.client).select_after(MEASUREMENT_START);
        Measurements::from_report(&report, capacity).add_duration("p50", report.get_p50())
    })
}

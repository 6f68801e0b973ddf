//! A spike on each hook and action, and the recovery from it.

use anyhow::Result;
use connshed_lab::{Action, Hook, Load, Report, SampleConfig, Stack, ms, secs};

use crate::bench::measurements::Measurements;
use crate::bench::plot::Plot;
use crate::bench::setup::{
    FIXED_BUDGET, MEASUREMENT_START, Protection, SPIKE_END, SPIKE_START, ServiceKind, add_spike,
    create_pool_config, run_spike,
};
use crate::bench::{Case, Row, Table};

pub const SPIKE: Case =
    Case::new("spike", "A 10× spike of 2.5 s between periods of half load", create_spike_rows);

pub const FIRST_SPIKE: Case = Case::new(
    "first-spike",
    "Goodput of a pool as a part of its capacity, through two 10× spikes",
    create_first_spike_rows,
)
.with_summary(plot_timeline);

pub const RETRY_STORM: Case = Case::new(
    "retry-storm",
    "Clients that retry three times immediately, after a 10× spike of 3 s over 80% load",
    create_retry_storm_rows,
);

pub fn create_hook_agent(hook: Hook, action: Action) -> Protection {
    Protection::Connshed(
        format!("{hook} {action}"),
        format!("{FIXED_BUDGET} {}", hook.format_flags(action)),
    )
}

fn create_spike_rows() -> Vec<Row> {
    let mut rows = Vec::new();
    let services = [
        ("pool", ServiceKind::Sample(create_pool_config())),
        ("gunicorn", ServiceKind::Stack(Stack::Gunicorn)),
    ];
    for (name, service_kind) in services {
        let capacity = service_kind.measure_capacity();
        let agents =
            Hook::list_hook_action_pairs().map(|(hook, action)| create_hook_agent(hook, action));
        for protection in agents.chain([Protection::None]) {
            let service_kind = service_kind.clone();
            rows.push(Row::new(format!("{name}, {protection}"), move |network| {
                let deployment = protection.deploy_service(network, &service_kind);
                let load = add_spike(Load::new(deployment.get_address()), capacity, 10.0)
                    .add_phase(0.5 * capacity, secs(1.5));
                summarize_spike(&load.run(&network.client), capacity)
            }));
        }
    }
    for backlog in [128, 511] {
        let service_kind = ServiceKind::Sample(
            SampleConfig::with_blocking_workers(25, ms(10)).with_backlog(backlog),
        );
        let capacity = service_kind.measure_capacity();
        // Fast enough to overflow either backlog well within the budget.
        rows.push(Row::new(format!("backlog of {backlog}, 4× spike"), move |network| {
            let deployment =
                Protection::from_action(Action::Drop).deploy_service(network, &service_kind);
            let report =
                run_spike(network, &add_spike(Load::new(deployment.get_address()), capacity, 4.0));
            let counters = deployment
                .agent
                .as_ref()
                .expect("the deployment has an agent")
                .get_status()
                .get_counters();
            Measurements::from_report(&report, capacity).add_ratio(
                "shed by the agent",
                counters.count_shed() as f64 / counters.offered as f64,
            )
        }));
    }
    rows
}

fn summarize_spike(report: &Report, capacity: f64) -> Measurements {
    let during = report.select_between(MEASUREMENT_START, SPIKE_END);
    let after = report.select_after(SPIKE_END + secs(1));
    let mut measurements = Measurements::from_report(&during, capacity)
        // Excludes the spike's last second, whose dropped SYNs are retransmitted and admitted after
        // the spike.
        .add_duration(
            "p99",
            report.select_between(MEASUREMENT_START, SPIKE_END - secs(1)).get_p99(),
        )
        .add_ratio("answered from 1 s after", after.get_answered_ratio());
    if let Some(first) = report.select_after(SPIKE_START).get_first_shed_time() {
        measurements = measurements.add_duration("first shed", first - SPIKE_START);
    }
    measurements
}

fn create_first_spike_rows() -> Vec<Row> {
    let create_row = |protection: Protection| {
        Row::new(protection.to_string(), move |network| {
            let service = create_pool_config().start_service(&network.server);
            let capacity = service.get_capacity(&network.client);
            let deployment = protection.protect_service(network, service);
            let phases = [(0.5, 2.0), (10.0, 8.0), (0.5, 4.0), (10.0, 4.0), (0.5, 2.0)];
            let load = Load::new(deployment.get_address()).add_phases(capacity, &phases);
            let report = load.start_load(&network.client).cancel_at_end();
            let compute_ratio =
                |start, end| report.select_between(secs(start), secs(end)).get_goodput() / capacity;
            let mut measurements = Measurements::new()
                .add_ratio("first spike, first 5 s", compute_ratio(2, 7))
                .add_ratio("first spike, then", compute_ratio(7, 10))
                .add_ratio("second spike", compute_ratio(14, 18));
            let step = ms(500);
            let to_point = |(start, window): (_, Report)| {
                ((step / 2 + start).as_secs_f64(), window.get_goodput())
            };
            measurements.timeline = report.split_windows(step).map(to_point).collect();
            measurements
        })
    };
    list_plotted_protections().map(create_row).into()
}

fn list_plotted_protections() -> [Protection; 3] {
    [Protection::Defaults, Protection::with_fixed_budget(), Protection::None]
}

fn plot_timeline(table: &Table) -> Result<()> {
    let create_line = |label: String| (label.clone(), table.get_timeline(&label));
    Plot {
        file: "spike.svg",
        title: "Half load, with 10× spikes from 2 s to 10 s and from 14 s to 18 s",
        x_axis: "seconds",
        lines: list_plotted_protections()
            .map(|protection| create_line(protection.to_string()))
            .into(),
    }
    .write_svg()
}

fn create_retry_storm_rows() -> Vec<Row> {
    // A low capacity, so that four attempts for each request fit the client's open-file limit.
    let service_kind = ServiceKind::Sample(SampleConfig::with_pool(4, ms(20)));
    let capacity = service_kind.measure_capacity();
    let spike_end = SPIKE_START + secs(3);
    let create_row = |protection: Protection| {
        let service_kind = service_kind.clone();
        Row::new(protection.to_string(), move |network| {
            let deployment = protection.deploy_service(network, &service_kind);
            let load = Load::new(deployment.get_address())
                .with_retries(3)
                .add_phase(0.8 * capacity, SPIKE_START)
                .add_phase(10.0 * capacity, spike_end - SPIKE_START)
                .add_phase(0.8 * capacity, secs(3.5));
            let report = load.start_load(&network.client).cancel_at_end();
            let after = report.select_between(spike_end + secs(2), spike_end + secs(2.5));
            Measurements::from_report(
                &report.select_between(MEASUREMENT_START, spike_end),
                capacity,
            )
            .add_ratio("new requests answered, 2 s after", after.get_answered_ratio())
            .add_duration("their p50", after.get_p50())
        })
    };
    let protections = [
        Protection::from_action(Action::Drop),
        Protection::from_action(Action::Refuse),
        Protection::from_action(Action::Auto),
        Protection::None,
    ];
    protections.map(create_row).into()
}

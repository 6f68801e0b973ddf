//! Three instances behind a load balancer, which runs on the client's core.

use std::time::Duration;

use connshed_lab::{
    Action, Agent, Fleet, Load, Proxy, ProxyConfig, SampleConfig, Service, ServiceChange,
    TestNetwork, ms, secs,
};

use crate::bench::measurements::Measurements;
use crate::bench::setup::{FIXED_BUDGET, SPIKE_START};
use crate::bench::{Case, Row};

pub const FLEET: Case =
    Case::new("fleet", "Three instances behind a load balancer, in a 2× spike of 2 s", || {
        create_overload_rows(secs(2), &Action::ALL, SERVICE_TIME)
    });

pub const FLEET_LONG: Case = Case::new(
    "fleet-long",
    "Three instances behind a load balancer, in a 2× spike of 2 minutes (long: 30 minutes)",
    // Stock HAProxy holds two descriptors for 20 s for each excess request. With a 30 ms service
    // time they fit the limit of 20,000, beyond which HAProxy would stop accepting.
    || create_overload_rows(secs(120), &[Action::Drop, Action::Auto], ms(30)),
)
.mark_long();

pub const SLOW_INSTANCE: Case = Case::new(
    "slow-instance",
    "One of three instances turns 5 times slower, at 60% of the fleet's load",
    create_slow_instance_rows,
);

pub const COLD_INSTANCE: Case = Case::new(
    "cold-instance",
    "A third instance joins two at 2× load: its own goodput 2 to 3 s later",
    create_cold_instance_rows,
);

/// The time for which a request occupies one of an instance's four workers.
const SERVICE_TIME: Duration = Duration::from_millis(20);

/// The configuration of the load balancer and the agents. With `Action::Auto` the agents run on
/// their defaults, and with another action on a fixed budget.
#[derive(Clone, Copy)]
enum FleetSetup {
    Unprotected,
    Stock(Action),
    Recipe(Action),
}

impl FleetSetup {
    fn format_label(self, proxy: Proxy) -> String {
        match self {
            Self::Unprotected => format!("stock {}, no protection", proxy.get_name()),
            Self::Stock(action) => format!("stock {}, connshed {action}", proxy.get_name()),
            Self::Recipe(action) => format!("{} recipe, {action}", proxy.get_name()),
        }
    }

    fn deploy_fleet(
        self,
        network: &TestNetwork,
        proxy: Proxy,
        cost: Duration,
    ) -> (Fleet, Vec<Agent>, Service) {
        let fleet =
            Fleet::start_fleet(&network.server, 3, &SampleConfig::with_blocking_workers(4, cost));
        let agents = match self {
            Self::Unprotected => Vec::new(),
            Self::Stock(Action::Auto) | Self::Recipe(Action::Auto) => fleet.start_agents(""),
            Self::Stock(action) | Self::Recipe(action) => {
                fleet.start_agents(&format!("{FIXED_BUDGET} --action {action}"))
            }
        };
        let balancer = match self {
            Self::Unprotected | Self::Stock(_) => {
                proxy.start_balancer(&network.client, ProxyConfig::Stock, &fleet.get_addresses())
            }
            Self::Recipe(action) => proxy.start_balancer(
                &network.client,
                ProxyConfig::Recipe(action),
                &fleet.get_addresses(),
            ),
        };
        (fleet, agents, balancer)
    }
}

fn create_overload_rows(duration: Duration, recipes: &[Action], cost: Duration) -> Vec<Row> {
    let mut rows = Vec::new();
    for proxy in Proxy::NGINX_AND_HAPROXY {
        let create_stock_pair = |deadline| {
            [(FleetSetup::Unprotected, deadline), (FleetSetup::Stock(Action::Drop), deadline)]
        };
        let stock = [secs(1), secs(30)].into_iter().flat_map(create_stock_pair);
        let recipes = recipes.iter().map(|&action| (FleetSetup::Recipe(action), secs(1)));
        // Stock HAProxy keeps retrying connections for clients that have left, unless it gets a
        // response.
        let respond_row =
            (proxy == Proxy::HaProxy).then_some((FleetSetup::Stock(Action::Respond), secs(1)));
        // Only a long spike outlasts the time that the default budget takes to settle.
        let default_row =
            (duration > secs(10)).then_some((FleetSetup::Stock(Action::Auto), secs(1)));
        for (setup, deadline) in stock.chain(respond_row).chain(default_row).chain(recipes) {
            let label = format!("{}, {deadline:?} deadline", setup.format_label(proxy));
            rows.push(Row::new(label, move |network| {
                let (fleet, _agents, balancer) = setup.deploy_fleet(network, proxy, cost);
                let capacity = fleet.get_capacity(&network.client);
                let load = Load::new(balancer.get_address())
                    .with_deadline(deadline)
                    .add_phase(0.5 * capacity, SPIKE_START)
                    .add_phase(2.0 * capacity, duration);
                Measurements::from_report(
                    &load.start_load(&network.client).cancel_at_end().select_after(SPIKE_START),
                    capacity,
                )
            }));
        }
    }
    rows
}

fn create_slow_instance_rows() -> Vec<Row> {
    let create_row = |proxy, setup: FleetSetup| {
        Row::new(setup.format_label(proxy), move |network| {
            let (fleet, _agents, balancer) = setup.deploy_fleet(network, proxy, SERVICE_TIME);
            let rate = 0.6 * fleet.get_capacity(&network.client);
            let load = Load::new(balancer.get_address())
                .add_phase(rate, secs(3))
                .start_load(&network.client);
            load.sleep_until(SPIKE_START);
            fleet.instances[0].apply_change(ServiceChange::Slowdown(5.0));
            let report = load.wait_for_report().select_after(SPIKE_START);
            Measurements::new()
                .add_offered_rate(&report)
                .add_ratio("answered", report.get_answered_ratio())
                .add_duration("p99", report.get_p99())
        })
    };
    let create_rows =
        |proxy| Action::ALL.map(|action| create_row(proxy, FleetSetup::Recipe(action)));
    Proxy::NGINX_AND_HAPROXY.into_iter().flat_map(create_rows).collect()
}

fn create_cold_instance_rows() -> Vec<Row> {
    let setup = FleetSetup::Recipe(Action::Drop);
    let create_row = |proxy| {
        Row::new(setup.format_label(proxy), move |network| {
            let (mut fleet, mut agents, balancer) =
                setup.deploy_fleet(network, proxy, SERVICE_TIME);
            let capacity = fleet.get_capacity(&network.client);
            let (cold, cold_agent) = (&mut fleet.instances[0], &mut agents[0]);
            cold.kill();
            cold_agent.kill();
            let load = Load::new(balancer.get_address()).add_phase(2.0 * capacity, secs(10));
            let load = load.start_load(&network.client);
            load.sleep_until(secs(1));
            cold.restart();
            cold_agent.restart();
            let join_time = load.get_elapsed_time();
            load.sleep_until(join_time + secs(2));
            let before = cold.fetch_completed_count();
            load.sleep_until(join_time + secs(3));
            let completed = cold.fetch_completed_count() - before;
            // The instance's count includes responses after the deadline, which goodput excludes.
            let fleet_goodput =
                load.get_partial_report().select_after(join_time + secs(2)).get_goodput();
            Measurements::new()
                .add_ratio(
                    "completed, of its capacity",
                    completed / cold.get_capacity(&network.client),
                )
                .add_ratio("fleet goodput, of capacity", fleet_goodput / capacity)
        })
    };
    Proxy::NGINX_AND_HAPROXY.map(create_row).into()
}

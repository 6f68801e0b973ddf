//! Shared setup: a service, the protection in front of it, and the timing of a spike.

use std::fmt;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::time::Duration;

use connshed_lab::{
    Action, Agent, Load, Proxy, Report, SampleConfig, Service, Stack, TestNetwork, ms,
    quote_argument, secs,
};

use crate::install;

/// The duration of half load before a spike.
pub const SPIKE_START: Duration = Duration::from_millis(500);
/// One client deadline into the spike. Until then, even an unprotected service answers in time.
pub const MEASUREMENT_START: Duration = Duration::from_millis(1500);
pub const SPIKE_END: Duration = Duration::from_millis(3000);

/// About 70 ms of the CPU-bound service's work, which keeps its workers busy.
const SMALL_BACKLOG: i32 = 64;
/// The port of each proxy in `xtask/peers`.
pub const PROXY_PORT: u16 = 80;

/// Most cases measure a short first spike, which `--max-wait auto` would spend measuring the
/// clients' timeout.
pub const FIXED_BUDGET: &str = "--max-wait 250ms";
pub const FIXED_BUDGET_DROP: &str = "--max-wait 250ms --action drop";

/// The first port of [`start_idle_services`].
pub const FIRST_PORT: u16 = 8080;

/// Returns the service that most cases use, with a capacity of 500 requests a second.
pub fn create_pool_config() -> SampleConfig {
    SampleConfig::with_pool(10, ms(20))
}

pub fn add_spike(load: Load, capacity: f64, load_factor: f64) -> Load {
    load.add_phase(0.5 * capacity, SPIKE_START)
        .add_phase(load_factor * capacity, SPIKE_END - SPIKE_START)
}

/// Runs `load` to the end of its phases, and returns the report from `MEASUREMENT_START`.
pub fn run_spike(network: &TestNetwork, load: &Load) -> Report {
    load.start_load(&network.client).cancel_at_end().select_after(MEASUREMENT_START)
}

#[derive(Clone)]
pub enum ServiceKind {
    Sample(SampleConfig),
    Stack(Stack),
}

impl ServiceKind {
    pub fn start_service(&self, network: &TestNetwork) -> Service {
        match self {
            Self::Sample(sample) => sample.start_service(&network.server),
            Self::Stack(stack) => stack.start_service(&network.server),
        }
    }

    /// Measures the unprotected capacity, in a separate network.
    pub fn measure_capacity(&self) -> f64 {
        let network = TestNetwork::new();
        self.start_service(&network).get_capacity(&network.client)
    }
}

/// The load shedding between the client and the service, which runs on the service's core.
#[derive(Clone)]
pub enum Protection {
    None,
    SmallBacklog,
    /// Admits this many connections a second.
    Nftables(f64),
    /// The proxy, its label and its configuration.
    Proxy(Proxy, &'static str, &'static str),
    /// Envoy's adaptive concurrency filter.
    Envoy,
    /// The agent with no flag but `--port`.
    Defaults,
    /// The agent's label, and its flags, which set a fixed budget.
    Connshed(String, String),
}

/// A running service and its protection.
pub struct Deployment {
    pub service: Service,
    pub agent: Option<Agent>,
    proxy: Option<Service>,
}

impl Deployment {
    pub fn get_address(&self) -> SocketAddr {
        self.proxy.as_ref().unwrap_or(&self.service).get_address()
    }
}

impl Protection {
    /// Returns the agent with a fixed budget and `action`.
    pub fn from_action(action: Action) -> Self {
        Self::Connshed(format!("connshed {action}"), format!("{FIXED_BUDGET} --action {action}"))
    }

    /// Returns the agent with the budget that the proxies are given, and the default action.
    pub fn with_fixed_budget() -> Self {
        Self::Connshed("connshed, 250 ms".into(), FIXED_BUDGET.into())
    }

    /// Overloads a deployment, and returns the report of the steady state. The default budget first
    /// measures the clients' timeout, so it is measured later.
    pub fn run_steady_overload(
        &self,
        network: &TestNetwork,
        load: Load,
        capacity: f64,
        load_factor: f64,
    ) -> Report {
        // A mild overload takes longer to build a backlog.
        let settling_time = match self {
            Self::Defaults => secs(7.0 + 1.0 / (load_factor - 1.0)),
            _ => secs(1.5),
        };
        let load = load
            .add_phase(0.5 * capacity, SPIKE_START)
            .add_phase(load_factor * capacity, settling_time + secs(2));
        load.start_load(&network.client).cancel_at_end().select_after(SPIKE_START + settling_time)
    }

    pub fn deploy_service(&self, network: &TestNetwork, service_kind: &ServiceKind) -> Deployment {
        let service = match (self, service_kind) {
            (Self::SmallBacklog, ServiceKind::Sample(sample)) => {
                sample.clone().with_backlog(SMALL_BACKLOG).start_service(&network.server)
            }
            (Self::SmallBacklog, ServiceKind::Stack(stack)) => {
                panic!("{stack:?} has its own backlog")
            }
            _ => service_kind.start_service(network),
        };
        self.protect_service(network, service)
    }

    pub fn protect_service(&self, network: &TestNetwork, service: Service) -> Deployment {
        let (mut agent, mut proxy) = (None, None);
        let proxy_address = SocketAddr::new(service.get_address().ip(), PROXY_PORT);
        match self {
            Self::None | Self::SmallBacklog => {}
            Self::Nftables(rate) => limit_rate(network, service.get_port(), *rate),
            Self::Proxy(kind, _, config) => {
                proxy = Some(kind.start_proxy(&network.server, config, proxy_address));
            }
            Self::Envoy => proxy = Some(start_envoy(network, proxy_address)),
            Self::Defaults => agent = Some(Agent::protect_port(&service, "")),
            Self::Connshed(_, flags) => agent = Some(Agent::protect_service(&service, flags)),
        }
        Deployment { service, agent, proxy }
    }
}

impl fmt::Display for Protection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::None => "no protection",
            Self::SmallBacklog => "small backlog",
            Self::Nftables(_) => "nftables",
            Self::Envoy => "Envoy",
            Self::Defaults => "connshed, defaults",
            Self::Proxy(_, label, _) => label,
            Self::Connshed(label, _) => label,
        })
    }
}

fn start_envoy(network: &TestNetwork, address: SocketAddr) -> Service {
    let config =
        network.server.write_file("envoy.yaml", include_str!("../../peers/envoy-adaptive.yaml"));
    let command = format!(
        "{} --concurrency 1 --disable-hot-restart --log-level error --config-path {}",
        quote_argument(install::get_envoy_path()),
        quote_argument(config)
    );
    Service::start_process(&network.server, "envoy", &command, address)
}

pub fn limit_rate(network: &TestNetwork, port: u16, rate: f64) {
    let rules = include_str!("../../peers/limit-rate.nft")
        .replace("PORT", &port.to_string())
        .replace("RATE", &format!("{rate:.0}"));
    network.server.run_script(&format!("nft {}", quote_argument(rules)));
}

/// Starts one agent for `count` idle listeners, with `settings` in each `[[service]]` table.
pub fn start_idle_services(
    network: &TestNetwork,
    count: u16,
    settings: &str,
) -> (Agent, Vec<TcpListener>) {
    let ports = FIRST_PORT..FIRST_PORT + count;
    let bind_listener = |port| {
        TcpListener::bind((Ipv6Addr::UNSPECIFIED, port)).expect("cannot bind an idle listener")
    };
    let listeners = network.server.run_closure(|| ports.clone().map(bind_listener).collect());
    let format_table = |port| format!("[[service]]\nport = {port}\n{settings}\n");
    let file =
        network.server.write_file("connshed.toml", ports.map(format_table).collect::<String>());
    let agent = Agent::start_agent(&network.server, &format!("--config {}", quote_argument(file)));
    (agent, listeners)
}

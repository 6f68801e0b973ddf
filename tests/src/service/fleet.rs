//! Several instances of one service, to put behind a [`Proxy`].

use std::net::SocketAddr;

use super::{Proxy, SampleConfig, Service};
use crate::{Agent, Family, Namespace};

/// The port on which the HAProxy recipes query each host's agent for a weight.
const AGENT_CHECK_PORT: u16 = 9479;

/// Instances in the server namespace, each with its own address and port.
pub struct Fleet {
    pub instances: Vec<Service>,
}

impl Fleet {
    #[track_caller]
    pub fn start_fleet(server: &Namespace, size: u8, sample: &SampleConfig) -> Self {
        let start_instance = |index| Self::configure_instance(sample, index).start_service(server);
        Self { instances: (0..size).map(start_instance).collect() }
    }

    /// Returns the configuration of the instance with this `index`.
    pub fn configure_instance(sample: &SampleConfig, index: u8) -> SampleConfig {
        let port = sample.port + u16::from(index);
        sample.clone().with_address(Family::V4.get_server_address(index)).with_port(port)
    }

    pub fn get_addresses(&self) -> Vec<SocketAddr> {
        self.instances.iter().map(Service::get_address).collect()
    }

    pub fn get_capacity(&self, client: &Namespace) -> f64 {
        let capacities = self.instances.iter().map(|instance| instance.get_capacity(client));
        capacities.sum()
    }

    /// Starts an agent for each instance.
    #[track_caller]
    pub fn start_agents(&self, flags: &str) -> Vec<Agent> {
        let start_agent = |instance| Self::start_agent(instance, flags);
        self.instances.iter().map(start_agent).collect()
    }

    /// Starts an agent as the recipes describe, with its listeners on the instance's own address.
    #[track_caller]
    pub fn start_agent(instance: &Service, flags: &str) -> Agent {
        let ip = instance.get_address().ip();
        let recipe_flags = format!(
            "--metrics-listen {ip}:9478 --agent-check {ip}:{AGENT_CHECK_PORT} --exempt {}",
            Proxy::get_health_check_source()
        );
        Agent::protect_service(instance, &format!("{recipe_flags} {flags}"))
    }
}

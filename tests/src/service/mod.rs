//! Servers behind one handle type: the sample service, real stacks and proxies.

mod database;
mod fleet;
mod proxy;
mod sample;
mod stack;

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::path::PathBuf;

pub use fleet::Fleet;
pub use proxy::{Proxy, ProxyConfig};
pub use sample::{ConcurrencyModel, Cost, ExportedMetrics, SampleConfig, ServiceChange};
pub use stack::{Stack, StackOptions};

use crate::{Family, Load, Namespace, Process, ms, programs, secs};

/// A listening server. Dereferences to its [`Process`].
pub struct Service {
    process: Process,
    namespace: Namespace,
    name: &'static str,
    command: String,
    address: SocketAddr,
    /// The agent flags that name the service's queue signals.
    signal_flags: String,
    stack_options: Option<StackOptions>,
    /// Set for the sample service.
    sample: Option<SampleConfig>,
    /// Services that this one depends on, such as a database.
    _backends: Vec<Service>,
}

impl Service {
    /// Runs `command`, and waits until it listens on the port of `address`.
    #[track_caller]
    pub fn start_process(
        namespace: &Namespace,
        name: &'static str,
        command: &str,
        address: SocketAddr,
    ) -> Self {
        let mut service = Self {
            process: namespace.spawn_process(name, command),
            namespace: namespace.clone(),
            name,
            command: command.into(),
            address,
            signal_flags: String::new(),
            stack_options: None,
            sample: None,
            _backends: Vec::new(),
        };
        service.wait_until_listening();
        service
    }

    /// Kills the service if it is running, and starts it again.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = self.namespace.spawn_process(self.name, &self.command);
        self.wait_until_listening();
    }

    /// Polls `ss`, because a probe connection could be shed or reach another listener on the port.
    #[track_caller]
    fn wait_until_listening(&mut self) {
        let list_listeners = format!("ss -Hltnp sport = :{}", self.get_port());
        // With a wrapper that forks, the listener belongs to a child process.
        let list_pids = format!("echo {0}; pgrep --parent {0} || true", self.get_pid());
        let is_listening = || {
            let listeners = self.namespace.run_script(&list_listeners);
            let is_owner = |pid: &str| listeners.contains(&format!("pid={pid},"));
            !listeners.is_empty() && self.namespace.run_script(&list_pids).lines().any(is_owner)
        };
        self.process.wait_until_ready(is_listening);
    }

    pub fn get_namespace(&self) -> &Namespace {
        &self.namespace
    }

    pub fn get_port(&self) -> u16 {
        self.address.port()
    }

    /// Returns the address that the service is bound to, or else the server's first IPv4 address.
    pub fn get_address(&self) -> SocketAddr {
        self.address
    }

    /// Returns the service's port on the server's first address in `family`.
    pub fn get_family_address(&self, family: Family) -> SocketAddr {
        SocketAddr::new(family.get_server_address(0), self.get_port())
    }

    /// Returns `--port` and the flags that name the service's queue signals.
    pub fn get_agent_flags(&self) -> String {
        format!("--port {} {}", self.get_port(), self.signal_flags)
    }

    /// Returns the capacity in requests a second. It is computed for a sample service that only
    /// sleeps, and otherwise measured on every call, so call this before starting an agent.
    pub fn get_capacity(&self, client: &Namespace) -> f64 {
        let computed = self.sample.as_ref().and_then(SampleConfig::get_capacity);
        computed.unwrap_or_else(|| self.measure_capacity(client))
    }

    /// Saturates the service with a closed loop for 2 s, and returns its throughput.
    pub fn measure_capacity(&self, client: &Namespace) -> f64 {
        let clients = self.sample.as_ref().map_or(0, |sample| 2 * sample.workers);
        let load = Load::new(self.address).with_closed_loop(clients.max(32), secs(2));
        let load = load.with_tls(self.stack_options.and_then(StackOptions::get_tls_version));
        let capacity =
            load.with_deadline(secs(10)).run(client).select_after(ms(600)).estimate_throughput();
        // An underestimate would lower every threshold that is a fraction of the capacity.
        let nominal = self.stack_options.map_or(0.0, StackOptions::get_nominal_capacity);
        assert!(
            capacity > 0.8 * nominal,
            "{} answers {capacity:.0}/s although its pool allows {nominal:.0}/s; the CPU is saturated",
            self.name
        );
        capacity
    }
}

impl Deref for Service {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Service {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

pub fn get_fixture_path(name: &str) -> PathBuf {
    programs::get_repository_root().join("tests/fixtures").join(name)
}

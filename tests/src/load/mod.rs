//! An open-loop client: each request starts at its due time, regardless of earlier responses.

mod client;
mod connection;
mod external;
mod report;
mod running;
mod schedule;

use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::time::Duration;

pub use external::ExternalClient;
pub use report::{Outcome, Record, Report};
pub use running::RunningLoad;
pub use schedule::Arrivals;
use schedule::{Phase, Schedule};

use crate::{Family, Namespace, TlsVersion, ms, secs};

/// The source ports that loads use, in round-robin order.
pub(crate) const CLIENT_PORTS: Range<u16> = 1024..45000;

/// A traffic specification. The defaults are Poisson arrivals, one connection for each `GET /`, one
/// source address, a 1 s deadline and no retries. Rates are in requests a second.
#[derive(Clone, Debug)]
#[must_use]
pub struct Load {
    target: SocketAddr,
    schedule: Schedule,
    closed_loop: Option<usize>,
    path: String,
    deadline: Duration,
    retries: u8,
    requests_per_connection: u32,
    max_connections: Option<usize>,
    sources: Vec<IpAddr>,
    ports: Range<u16>,
    exchange: Exchange,
    tls_version: Option<TlsVersion>,
    connect_timeout: Option<Duration>,
    half_close: bool,
    idle_connection_count: usize,
    cancellation: Option<Cancellation>,
}

/// What the client sends on a connection.
#[derive(Clone, Debug)]
enum Exchange {
    Get,
    /// A random body. The response body must be its CRC-32 in decimal.
    Post {
        body_size: usize,
        upload_time: Duration,
    },
    /// A Redis inline command, which has a one-line response.
    Command(String),
    /// No payload: the client connects and closes.
    ConnectOnly,
}

#[derive(Clone, Copy, Debug)]
struct Cancellation {
    probability: f64,
    max_delay: Duration,
}

impl Load {
    pub fn new(target: SocketAddr) -> Self {
        Self {
            target,
            schedule: Schedule::default(),
            closed_loop: None,
            path: "/".into(),
            deadline: secs(1),
            retries: 0,
            requests_per_connection: 1,
            max_connections: None,
            sources: Vec::new(),
            ports: CLIENT_PORTS,
            exchange: Exchange::Get,
            tls_version: None,
            connect_timeout: None,
            half_close: false,
            idle_connection_count: 0,
            cancellation: None,
        }
    }

    /// Appends a phase with a constant `rate`.
    pub fn add_phase(self, rate: impl Into<f64>, duration: Duration) -> Self {
        let rate = rate.into();
        self.add_ramp(rate, rate, duration)
    }

    /// Appends `(load factor, seconds)` phases, whose rates are multiples of `capacity`.
    pub fn add_phases(self, capacity: f64, phases: &[(f64, f64)]) -> Self {
        let add_phase =
            |load: Self, &(factor, seconds)| load.add_phase(factor * capacity, secs(seconds));
        phases.iter().fold(self, add_phase)
    }

    /// Appends a phase whose rate changes linearly from `from` to `to`.
    pub fn add_ramp(
        mut self,
        from: impl Into<f64>,
        to: impl Into<f64>,
        duration: Duration,
    ) -> Self {
        self.schedule.phases.push(Phase::Ramp { from: from.into(), to: to.into(), duration });
        self
    }

    /// Appends `count` requests that are due at the same instant.
    pub fn add_burst(mut self, count: usize) -> Self {
        self.schedule.phases.push(Phase::Burst(count));
        self
    }

    /// Runs `clients` closed-loop clients, each of which sends a request when its previous one
    /// ends.
    pub fn with_closed_loop(mut self, clients: usize, duration: Duration) -> Self {
        self.closed_loop = Some(clients);
        self.add_phase(0, duration)
    }

    pub fn with_arrivals(mut self, arrivals: Arrivals) -> Self {
        self.schedule.arrivals = arrivals;
        self
    }

    /// Loads with the same seed and phases have the same arrival times.
    pub fn with_seed(mut self, seed: u64) -> Self {
        self.schedule.seed = seed;
        self
    }

    pub fn with_path(mut self, path: &str) -> Self {
        self.path = path.into();
        self
    }

    /// Sets the time from an attempt's due time until the client closes the connection.
    pub fn with_deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Retries a failed request immediately, up to `retries` times, each with a new deadline.
    pub fn with_retries(mut self, retries: u8) -> Self {
        self.retries = retries;
        self
    }

    /// Reuses each connection for `requests_per_connection` requests, and opens one whenever none
    /// is idle.
    pub fn with_keep_alive(mut self, requests_per_connection: u32) -> Self {
        self.requests_per_connection = requests_per_connection;
        self
    }

    /// Queues requests in the client while `connections` connections are busy.
    pub fn with_max_connections(mut self, connections: usize) -> Self {
        self.max_connections = Some(connections);
        self
    }

    /// Sends from the [`Family::get_source_address`] of each of `indices`, in round-robin order.
    pub fn with_sources(self, indices: impl IntoIterator<Item = u16>) -> Self {
        let family = Family::from_address(self.target.ip());
        self.with_source_addresses(
            indices.into_iter().map(|index| family.get_source_address(index)),
        )
    }

    /// Sends from `addresses`, in round-robin order.
    pub fn with_source_addresses(mut self, addresses: impl IntoIterator<Item = IpAddr>) -> Self {
        self.sources = addresses.into_iter().collect();
        self
    }

    /// Sends from `ports` in round-robin order, skipping those in use.
    pub fn with_ports(mut self, ports: Range<u16>) -> Self {
        self.ports = ports;
        self
    }

    /// Uses TLS with a full handshake on each connection, and sends `close_notify` before closing.
    pub fn with_tls(self, version: impl Into<Option<TlsVersion>>) -> Self {
        Self { tls_version: version.into(), ..self }
    }

    /// Fails an attempt whose TCP handshake takes longer than `timeout`.
    pub fn with_connect_timeout(self, timeout: Duration) -> Self {
        Self { connect_timeout: Some(timeout), ..self }
    }

    /// Fills the keep-alive pool with `count` connections before the load starts. Each has made
    /// one request for `/health`.
    pub fn with_idle_connections(self, count: usize) -> Self {
        Self { idle_connection_count: count, ..self }
    }

    /// Sends a FIN directly after the request, and then reads the response.
    pub fn with_half_close(self) -> Self {
        Self { half_close: true, ..self }
    }

    /// Cancels each request with `probability`, after a uniformly random delay up to `max_delay`.
    pub fn with_cancellation(self, probability: f64, max_delay: Duration) -> Self {
        Self { cancellation: Some(Cancellation { probability, max_delay }), ..self }
    }

    /// Sends POST requests with `body_size` random bytes, written over `upload_time`, and verifies
    /// the checksum that the server returns.
    pub fn with_post_body(self, body_size: usize, upload_time: Duration) -> Self {
        Self { exchange: Exchange::Post { body_size, upload_time }, ..self }
    }

    /// Sends the Redis inline command `command` instead of an HTTP request.
    pub fn with_command(self, command: &str) -> Self {
        Self { exchange: Exchange::Command(command.into()), ..self }
    }

    /// Closes each connection after the handshake, like a TCP health check.
    pub fn without_request(self) -> Self {
        Self { exchange: Exchange::ConnectOnly, ..self }
    }

    /// Starts sending SYNs that never complete a handshake, from 256 IPv4 addresses. A firewall
    /// rule in the namespace `from` drops the SYN-ACKs.
    pub fn start_half_open(self, from: &Namespace) -> RunningLoad {
        const FIRST_SOURCE: u16 = 0xff00;
        from.run_script(&format!(
            "nft 'add table ip half_open
                  add chain ip half_open input {{ type filter hook input priority 0; }}
                  add rule ip half_open input ip daddr {}/24 drop'",
            Family::V4.get_source_address(FIRST_SOURCE)
        ));
        self.with_sources(FIRST_SOURCE..=u16::MAX).with_deadline(ms(50)).start_load(from)
    }

    /// Starts sending on a background thread. Several loads can run concurrently.
    pub fn start_load(&self, from: &Namespace) -> RunningLoad {
        RunningLoad::start_thread(self.clone(), from.clone())
    }

    /// Sends all requests, and waits for the last to end.
    pub fn run(&self, from: &Namespace) -> Report {
        self.start_load(from).wait_for_report()
    }
}

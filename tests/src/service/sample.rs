//! Configures and starts the `sample-service` program, which reads these types as JSON.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Service;
use crate::{Family, Metrics, Namespace, programs, quote_argument};

/// A service with a known capacity and queue. `/health` is answered immediately, `/cached` after 5
/// ms without a worker, and any other path by a worker.
///
/// By default it listens on port 8080 of every address in both families.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[must_use]
pub struct SampleConfig {
    pub model: ConcurrencyModel,
    pub workers: usize,
    pub cost: Cost,
    pub port: u16,
    pub address: Option<IpAddr>,
    pub backlog: i32,
    pub reuse_port: bool,
    pub mptcp: bool,
    pub exports: ExportedMetrics,
    /// `None` means the service's port plus 1000.
    pub metrics_port: Option<u16>,
    /// Bytes of unrelated series in the metrics response.
    pub padding: usize,
    /// The time that a request for `/metrics` takes.
    pub metrics_delay: Duration,
}

/// How the service accepts and queues requests.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ConcurrencyModel {
    /// Connections are accepted immediately, and requests wait in a FIFO queue for a pool. A
    /// request is processed even if its client has closed the connection.
    Pool,
    /// Each worker accepts a connection after it has closed the previous one.
    Blocking,
    /// No queue: every request waits for its cost concurrently, as for a remote call.
    Unbounded,
}

/// How long a request holds a worker.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Cost {
    Fixed(Duration),
    /// Exponentially distributed with this mean.
    Exponential(Duration),
    /// Log-normal with this mean. The median is a third of the mean, and the p99 is 10 times the
    /// mean.
    HeavyTailed(Duration),
    Mixed {
        normal: Duration,
        slow: Duration,
        slow_probability: f64,
    },
    /// Computation that takes this long on an otherwise idle core.
    Cpu(Duration),
}

/// The HikariCP metrics that the service exports, in addition to `sample_requests_completed_total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ExportedMetrics {
    GaugeAndWait,
    /// `hikaricp_connections_pending`.
    Gauge,
    /// The gauge alone, refreshed at most once a second.
    CachedGauge,
    /// `hikaricp_connections_acquire_seconds_sum` and `_count`.
    Wait,
    /// No pool metrics. The agent flags then omit `--scrape`.
    None,
}

/// A change to a running sample service.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum ServiceChange {
    /// Multiplies every service time by this factor.
    Slowdown(f64),
    /// Blocks all workers.
    Hang,
    /// Reverts `Slowdown` and `Hang`.
    Recovery,
    /// Queues this many jobs on the pool that belong to no request.
    BackgroundJobs(usize),
    /// Adds this offset to the exported gauge of waiting requests.
    GaugeLeak(u64),
}

impl From<Duration> for Cost {
    fn from(time: Duration) -> Self {
        Self::Fixed(time)
    }
}

impl SampleConfig {
    /// An event-loop server with a pool of `size` workers, which exports the pool's metrics.
    pub fn with_pool(size: usize, cost: impl Into<Cost>) -> Self {
        Self {
            model: ConcurrencyModel::Pool,
            workers: size,
            cost: cost.into(),
            port: 8080,
            address: None,
            backlog: 4096,
            reuse_port: false,
            mptcp: false,
            exports: ExportedMetrics::GaugeAndWait,
            metrics_port: None,
            padding: 0,
            metrics_delay: Duration::ZERO,
        }
    }

    /// Blocking workers that take connections from the accept queue.
    pub fn with_blocking_workers(workers: usize, cost: impl Into<Cost>) -> Self {
        Self {
            model: ConcurrencyModel::Blocking,
            exports: ExportedMetrics::None,
            ..Self::with_pool(workers, cost)
        }
    }

    /// A service without a queue, whose requests each take `latency`.
    pub fn with_unbounded_concurrency(latency: Duration) -> Self {
        Self {
            model: ConcurrencyModel::Unbounded,
            exports: ExportedMetrics::None,
            ..Self::with_pool(0, latency)
        }
    }

    pub fn with_metrics_delay(self, metrics_delay: Duration) -> Self {
        Self { metrics_delay, ..self }
    }

    pub fn with_port(self, port: u16) -> Self {
        Self { port, ..self }
    }

    /// Listens on one address. `0.0.0.0` is IPv4 only.
    pub fn with_address(self, address: impl Into<IpAddr>) -> Self {
        let address = Some(address.into());
        Self { address, ..self }
    }

    pub fn with_backlog(self, backlog: i32) -> Self {
        Self { backlog, ..self }
    }

    pub fn with_reuse_port(mut self) -> Self {
        self.reuse_port = true;
        self
    }

    pub fn with_mptcp(mut self) -> Self {
        self.mptcp = true;
        self
    }

    pub fn with_exports(self, exports: ExportedMetrics) -> Self {
        Self { exports, ..self }
    }

    /// Serves `/metrics` on this port, which may be the service's own.
    pub fn with_metrics_port(mut self, port: u16) -> Self {
        self.metrics_port = Some(port);
        self
    }

    pub fn with_padding(self, padding: usize) -> Self {
        Self { padding, ..self }
    }

    /// Returns the address of `/metrics` within the service's namespace.
    pub fn get_metrics_address(&self) -> SocketAddr {
        let ip = self.get_specific_address();
        let port = self.metrics_port.unwrap_or(self.port + 1000);
        SocketAddr::new(ip.unwrap_or(Ipv4Addr::LOCALHOST.into()), port)
    }

    #[track_caller]
    pub fn start_service(&self, namespace: &Namespace) -> Service {
        self.start_with_wrapper(namespace, "")
    }

    /// Starts the service through `wrapper`, a command that executes its arguments.
    #[track_caller]
    pub fn start_with_wrapper(&self, namespace: &Namespace, wrapper: &str) -> Service {
        let command = format!(
            "{wrapper} {} {}",
            quote_argument(programs::get_sample_service_path()),
            quote_argument(serialize_json(self))
        );
        let ip = self.get_specific_address().unwrap_or(Family::V4.get_server_address(0));
        let address = SocketAddr::new(ip, self.port);
        let mut service = Service::start_process(namespace, "sample-service", &command, address);
        if self.exports != ExportedMetrics::None {
            service.signal_flags =
                format!("--scrape 'http://{}/metrics'", self.get_metrics_address());
        }
        service.sample = Some(self.clone());
        service
    }

    /// Returns the worker count divided by the mean cost, or `None` if the CPU is the bottleneck.
    pub fn get_capacity(&self) -> Option<f64> {
        let mean = match self.cost {
            Cost::Fixed(mean) | Cost::Exponential(mean) | Cost::HeavyTailed(mean) => mean,
            Cost::Mixed { normal, slow, slow_probability } => {
                normal.mul_f64(1.0 - slow_probability) + slow.mul_f64(slow_probability)
            }
            Cost::Cpu(_) => return None,
        };
        (!mean.is_zero()).then(|| self.workers as f64 / mean.as_secs_f64())
    }

    fn get_specific_address(&self) -> Option<IpAddr> {
        self.address.filter(|address| !address.is_unspecified())
    }
}

/// Operations that only the sample service supports.
impl Service {
    #[track_caller]
    pub fn apply_change(&self, change: ServiceChange) {
        assert!(
            self.sample.is_some(),
            "{} is not the sample service, so it accepts no ServiceChange",
            self.name
        );
        self.write_line(&serialize_json(&change));
    }

    #[track_caller]
    pub fn fetch_metrics(&self) -> Metrics {
        let sample = self.sample.as_ref().expect("not the sample service");
        Metrics::fetch_from(&self.namespace, sample.get_metrics_address())
    }

    /// Returns the number of requests processed, including those whose clients had timed out.
    #[track_caller]
    pub fn fetch_completed_count(&self) -> f64 {
        let count = self.fetch_metrics().sum_series("sample_requests_completed_total", &[]);
        count.expect("the counter is always exported")
    }
}

fn serialize_json(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the value is serializable")
}

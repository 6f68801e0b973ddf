//! A two-host network in which to overload services, shared by connshed's end-to-end tests, its demo
//! and its benchmarks.
//!
//! ```no_run
//! use connshed_lab::*;
//!
//! let network = TestNetwork::new();
//! let service = SampleConfig::with_pool(10, ms(20)).start_service(&network.server);
//! let capacity = service.get_capacity(&network.client);
//! let agent = Agent::protect_port(&service, "--max-wait 250ms");
//!
//! let spike = Load::new(service.get_address())
//!     .add_phase(0.5 * capacity, secs(1))
//!     .add_phase(10.0 * capacity, secs(3))
//!     .start_load(&network.client);
//! spike.sleep_until(secs(2));
//! assert!(agent.get_status().is_shedding());
//!
//! let report = spike.wait_for_report().select_after(secs(2));
//! assert!(report.get_goodput() > 0.9 * capacity, "{report}");
//! ```
//!
//! All calls block. Each handle releases its resources when it is dropped or the process is killed.
//! Setup errors panic, so a test that cannot run never passes. `sh` parses commands and flags.

pub mod address;
mod agent;
mod case;
mod cgroup;
mod container;
mod delay_relay;
mod http;
mod load;
mod namespace;
mod network;
mod process;
pub mod programs;
mod scratch;
mod service;
mod system;
mod time;
mod tls;

pub use address::Family;
pub use agent::{Action, Agent, Counters, Hook, Metrics, RequestCounts, Status};
pub use case::{Case, Stage, print_result, run_cases, run_cases_in_batches, wait_for_stage};
pub use cgroup::Cgroup;
pub use container::Container;
pub use http::{Connection, Response};
pub use load::{Arrivals, ExternalClient, Load, Outcome, Record, Report, RunningLoad};
pub use namespace::{Namespace, Output};
pub use network::TestNetwork;
pub use process::{Process, quote_argument};
pub use rustix::process::Signal;
pub use service::{
    ConcurrencyModel, Cost, ExportedMetrics, Fleet, Proxy, ProxyConfig, SampleConfig, Service,
    ServiceChange, Stack, StackOptions, get_fixture_path,
};
pub use system::{Core, raise_open_file_limit};
pub use time::{ms, poll_until, secs, wait_until};
pub use tls::{Certificate, TlsVersion};

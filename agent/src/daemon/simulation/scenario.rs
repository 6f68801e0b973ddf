//! Describes a simulated service and its traffic. Times are in seconds.

use std::ops::Range;

use fastrand::Rng;

/// The distribution of service times about their mean.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Distribution {
    Fixed,
    Exponential,
    /// Log-normal: one request in a hundred takes ten times the mean.
    HeavyTailed,
}

impl Distribution {
    pub const ALL: [Self; 3] = [Self::Fixed, Self::Exponential, Self::HeavyTailed];

    pub fn draw_factor(self, random: &mut Rng) -> f64 {
        const SIGMA: f64 = 1.5;
        match self {
            Self::Fixed => 1.0,
            Self::Exponential => draw_exponential(random),
            Self::HeavyTailed => {
                let normal = (2.0 * draw_exponential(random)).sqrt()
                    * (std::f64::consts::TAU * random.f64()).cos();
                (SIGMA * normal - SIGMA * SIGMA / 2.0).exp()
            }
        }
    }
}

pub fn draw_exponential(random: &mut Rng) -> f64 {
    -(1.0 - random.f64()).ln()
}

/// Where requests wait, and what happens to them when their client leaves.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    /// In the accept queue, like gunicorn. Abandoned requests are still processed.
    Blocking { backlog: u32 },
    /// In a pool inside the process, in order, like Node. Abandoned requests are still processed.
    Pool,
    /// The same, in random order, like Go's `database/sql`.
    RandomPool,
    /// In order; an abandoned request is removed from the queue.
    CancellingPool,
}

impl Server {
    pub const BLOCKING: Self = Self::Blocking { backlog: 4096 };
    pub const ALL: [Self; 4] = [Self::BLOCKING, Self::Pool, Self::RandomPool, Self::CancellingPool];
}

/// What the service reports about its pool.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Export {
    Nothing,
    Gauge,
    /// Refreshed once a second.
    CachedGauge,
    WaitTotals,
}

/// One population of clients.
#[derive(Clone, Debug)]
pub struct Clients {
    /// Each phase's rate, as a multiple of the service's capacity, and its duration. An infinite
    /// rate is a burst, whose second value is its number of requests.
    pub phases: Vec<(f64, f64)>,
    /// Workers that each send their next request when the previous one has ended.
    pub closed_loop_workers: usize,
    pub timeout: f64,
    pub connect_timeout: f64,
    /// SYNs are retransmitted after 1, 2, 4 … seconds, or, as since Linux 6.5, first five times after 1.
    pub has_linear_backoff: bool,
    pub retries: u32,
    pub round_trip: f64,
    /// The idle connections at the start, if connections are reused.
    pub pool: Option<usize>,
    /// The fraction of users who leave at a random time within their timeout.
    pub leaver_share: f64,
    /// A service time of their own, for requests that need no worker, such as long polls.
    pub bypass_time: Option<f64>,
    /// They send one SYN and never complete the handshake.
    pub is_half_open: bool,
}

impl Default for Clients {
    fn default() -> Self {
        Self {
            phases: Vec::new(),
            closed_loop_workers: 0,
            timeout: 1.0,
            connect_timeout: f64::INFINITY,
            has_linear_backoff: true,
            retries: 0,
            round_trip: 0.0002,
            pool: None,
            leaver_share: 0.0,
            bypass_time: None,
            is_half_open: false,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Scenario {
    pub workers: usize,
    pub service_time: f64,
    pub distribution: Distribution,
    pub server: Server,
    pub export: Export,
    /// Requests that start in the range take this many times as long.
    pub slowdown: Option<(f64, Range<f64>)>,
    pub pause: Option<Range<f64>>,
    /// From this time on, the gauge reads this much too high.
    pub gauge_error: Option<(f64, f64)>,
    /// The first population is the one that is measured.
    pub clients: Vec<Clients>,
    /// When the agent starts; infinite for an unprotected service.
    pub agent_start: f64,
    pub has_accounting: bool,
    pub settings: Vec<(&'static str, String)>,
    pub seed: u64,
}

impl Scenario {
    pub fn new(workers: usize, service_time: f64) -> Self {
        Self {
            workers,
            service_time,
            distribution: Distribution::Fixed,
            server: Server::Pool,
            export: Export::Nothing,
            slowdown: None,
            pause: None,
            gauge_error: None,
            clients: vec![Clients::default()],
            agent_start: 0.0,
            has_accounting: true,
            settings: vec![("port", "80".to_owned())],
            seed: 0,
        }
    }

    pub fn with_phase(self, load: f64, duration: f64) -> Self {
        self.with_clients(|clients| clients.phases.push((load, duration)))
    }

    pub fn with_clients(mut self, update: impl FnOnce(&mut Clients)) -> Self {
        update(&mut self.clients[0]);
        self
    }

    pub fn with_other_clients(mut self, clients: Clients) -> Self {
        self.clients.push(clients);
        self
    }

    pub fn with_setting(mut self, key: &'static str, value: impl ToString) -> Self {
        self.settings.push((key, value.to_string()));
        self
    }

    pub fn with_fixed_budget(self) -> Self {
        self.with_setting("max-wait", "250ms")
    }

    pub fn without_agent(&self) -> Self {
        Self { agent_start: f64::INFINITY, ..self.clone() }
    }

    pub fn compute_capacity(&self) -> f64 {
        self.workers as f64 / self.service_time
    }

    pub fn compute_duration(&self) -> f64 {
        self.clients[0]
            .phases
            .iter()
            .filter(|(load, _)| load.is_finite())
            .map(|(_, duration)| duration)
            .sum()
    }
}

//! Building blocks for cases that measure goodput, or compare a protected run with an unprotected one.

use std::ops::Range;
use std::time::Duration;
use std::{panic, thread};

use crate::support::*;

/// The offered load outside a spike, as a fraction of capacity.
pub const NORMAL_LOAD_FACTOR: f64 = 0.5;
/// The duration of normal load before the first spike, in seconds.
pub const WARM_UP_SECONDS: f64 = 2.0;
/// The time into a first spike under `--max-wait auto` at which the steady state is measured. A
/// milder spike takes longer to reach the initial budget, and a round trip adds to the backlog.
pub const STEADY_STATE_SECONDS: f64 = 7.0;

/// The goodput that a stall of half a second costs a measurement, as a fraction of capacity. A
/// collapse loses nearly all of it, and the simulations assert the exact targets.
const NOISE_MARGIN: f64 = 0.15;

/// 100 requests a second, so that the pool and not the CPU is the bottleneck at 10 times that.
pub const SMALL_POOL: StackOptions =
    StackOptions { pool_size: 4, service_time: Duration::from_millis(40), uses_tls: false };

/// A service and its agent, in their own network.
pub struct Deployment {
    pub agent: Agent,
    pub service: Service,
    pub network: TestNetwork,
    /// Requests a second, measured before the agent started.
    pub capacity: f64,
}

impl Deployment {
    /// Starts the service and an agent with `--port` and `flags`, then waits for concurrent cases.
    pub fn start_service(
        network: TestNetwork,
        start_service: impl FnOnce(&Namespace) -> Service,
        flags: &str,
    ) -> Self {
        let service = start_service(&network.server);
        wait_for_stage(Stage::ServicesListening);
        let capacity = service.get_capacity(&network.client);
        wait_for_stage(Stage::CapacityMeasured);
        let agent = Agent::protect_port(&service, flags);
        wait_for_stage(Stage::Ready);
        Self { agent, service, network, capacity }
    }

    pub fn start_stack(stack: Stack, flags: &str) -> Self {
        Self::start_service(
            TestNetwork::new(),
            |host| stack.start_with_options(host, SMALL_POOL),
            flags,
        )
    }

    /// For a stack whose capacity the HTTP/1 client cannot measure.
    pub fn start_with_nominal_capacity(stack: Stack, flags: &str) -> Self {
        let network = TestNetwork::new();
        let service = stack.start_with_options(&network.server, SMALL_POOL);
        let agent = Agent::protect_port(&service, flags);
        wait_for_stage(Stage::Ready);
        Self { agent, service, network, capacity: SMALL_POOL.get_nominal_capacity() }
    }

    pub fn start_sample(sample: SampleConfig, flags: &str) -> Self {
        Self::start_service(TestNetwork::new(), |host| sample.start_service(host), flags)
    }

    /// Returns a load on the service with the given `(load factor, seconds)` phases.
    pub fn create_load(&self, phases: &[(f64, f64)]) -> Load {
        Load::new(self.service.get_address()).add_phases(self.capacity, phases)
    }

    /// Asserts that the agent's estimate of the client timeout is absent or close to `expected`.
    #[track_caller]
    pub fn assert_timeout_estimate(&self, expected: Duration) {
        let estimate = self.agent.get_status().get_client_timeout();
        let is_close = |seconds: f64| (0.7..=1.4).contains(&(seconds / expected.as_secs_f64()));
        assert!(estimate.is_none_or(is_close), "estimated {estimate:?} s, expected {expected:?}");
    }
}

/// One spike between two periods of normal load.
#[derive(Clone, Copy)]
pub struct Spike {
    pub load_factor: f64,
    /// The time into the spike from which goodput is measured.
    pub settling_seconds: f64,
    pub measured_seconds: f64,
}

impl Spike {
    /// The time after the spike from which requests must succeed again.
    const RECOVERY_SECONDS: f64 = 2.0;

    /// A first spike under `--max-wait auto`.
    pub const fn new(load_factor: f64) -> Self {
        Self { load_factor, settling_seconds: STEADY_STATE_SECONDS, measured_seconds: 4.0 }
    }

    pub fn get_phases(self) -> [(f64, f64); 3] {
        [
            (NORMAL_LOAD_FACTOR, WARM_UP_SECONDS),
            (self.load_factor, self.settling_seconds + self.measured_seconds),
            (NORMAL_LOAD_FACTOR, Self::RECOVERY_SECONDS + 2.0),
        ]
    }

    pub fn get_measured_range(self) -> Range<f64> {
        let start = WARM_UP_SECONDS + self.settling_seconds;
        start..start + self.measured_seconds
    }

    /// Prints the run's measurements. Asserts that goodput is at least `min_ratio` of `capacity`,
    /// and that the queue has drained after the spike.
    #[track_caller]
    pub fn assert_goodput_and_recovery(self, report: &Report, capacity: f64, min_ratio: f64) {
        let before = report.select_before(secs(WARM_UP_SECONDS));
        let during = select_range(report, self.get_measured_range());
        let answered = during.filter_outcome(Outcome::Answered);
        let after =
            report.select_after(secs(self.get_measured_range().end + Self::RECOVERY_SECONDS));
        let latency = match answered.count_requests() {
            0 => "none answered".into(),
            _ => format!("p50 {:.0?}, p99 {:.0?}", answered.get_p50(), answered.get_p99()),
        };
        print_result(format!(
            "{} from {} s into the spike, {latency}; {:.1}% answered from {} s after",
            format_goodput(&during, capacity),
            self.settling_seconds,
            100.0 * after.get_answered_ratio(),
            Self::RECOVERY_SECONDS
        ));
        assert_goodput(report, self.get_measured_range(), capacity, min_ratio);
        assert!(after.get_answered_ratio() >= 0.99, "requests fail after the spike: {after}");
        assert!(after.get_p50() < before.get_p50() + ms(100), "the queue has not drained: {after}");
    }
}

/// Returns the part of `report` within `range`, in seconds.
pub fn select_range(report: &Report, range: Range<f64>) -> Report {
    report.select_between(secs(range.start), secs(range.end))
}

pub fn format_goodput(report: &Report, capacity: f64) -> String {
    format!("goodput {:.1}% of {capacity:.0}/s", 100.0 * report.get_goodput() / capacity)
}

/// Whether the machine is quiet enough for exact targets, as `cargo xtask test --full` assumes.
pub fn has_exact_targets() -> bool {
    std::env::var_os("CONNSHED_EXACT_TARGETS").is_some()
}

/// Asserts that goodput within `range`, in seconds, is at least `min_ratio` of `capacity`.
#[track_caller]
pub fn assert_goodput(report: &Report, range: Range<f64>, capacity: f64, min_ratio: f64) {
    let min_ratio = min_ratio - if has_exact_targets() { 0.0 } else { NOISE_MARGIN };
    let window = select_range(report, range);
    let timeline: Vec<_> =
        report.split_windows(secs(1)).map(|(_, step)| step.get_goodput() as u32).collect();
    assert!(
        window.get_goodput() >= min_ratio * capacity,
        "expected {min_ratio} of {capacity:.0}/s, got {window}\ngoodput by second: {timeline:?}"
    );
}

/// The results of the same traffic on two identical services, of which one has an agent.
pub struct Comparison {
    pub protected: Report,
    pub unprotected: Report,
    /// Kept alive so that a failed assertion prints its log.
    pub agent: Agent,
}

impl Comparison {
    /// Runs `send_traffic` on both services concurrently. The agent gets `--port` and `flags`.
    pub fn run(
        rtt: Duration,
        start_service: impl Fn(&Namespace) -> Service,
        flags: &str,
        send_traffic: impl Fn(&TestNetwork, &Service) -> Report + Sync,
    ) -> Self {
        let networks = [TestNetwork::with_rtt(rtt), TestNetwork::with_rtt(rtt)];
        let services = networks.each_ref().map(|network| start_service(&network.server));
        let agent = Agent::protect_port(&services[0], flags);
        wait_for_stage(Stage::Ready);
        let (protected, unprotected) = thread::scope(|scope| {
            let unprotected = scope.spawn(|| send_traffic(&networks[1], &services[1]));
            let protected = send_traffic(&networks[0], &services[0]);
            (protected, unprotected.join().unwrap_or_else(|cause| panic::resume_unwind(cause)))
        });
        let comparison = Self { protected, unprotected, agent };
        comparison.print_counts();
        comparison
    }

    fn print_counts(&self) {
        let [protected, unprotected] = [&self.protected, &self.unprotected].map(|report| {
            format!("{} of {}", report.count_outcome(Outcome::Answered), report.count_requests())
        });
        let shed_count = self.agent.get_status().get_counters().count_shed();
        print_result(format!(
            "answered {protected} with the agent ({shed_count} shed), {unprotected} without"
        ));
    }

    /// Asserts that every request due from `start` that succeeded without the agent also succeeded
    /// with it.
    #[track_caller]
    pub fn assert_no_loss_after(&self, start: Duration) {
        let (protected, unprotected) =
            (self.protected.select_after(start), self.unprotected.select_after(start));
        assert!(unprotected.get_answered_ratio() > 0.5, "invalid baseline: {unprotected}");
        // If the agent shed nothing, the runs still differ in requests that end at their deadline.
        // The baseline's own losses show how many those are on this machine.
        let is_shedding = self.agent.get_status().get_counters().count_shed() > 0;
        let request_count = unprotected.count_requests();
        let noise_count = request_count - unprotected.count_outcome(Outcome::Answered);
        let max_lost_count = if is_shedding { 0 } else { request_count / 100 + noise_count };
        let lost_count = protected.count_lost_requests(&unprotected);
        assert!(lost_count <= max_lost_count, "{lost_count} requests were lost: {protected}");
    }

    #[track_caller]
    pub fn assert_no_loss(&self) {
        self.assert_no_loss_after(Duration::ZERO);
    }

    #[track_caller]
    pub fn assert_no_fewer_answers(&self) {
        let Self { protected, unprotected, .. } = self;
        assert!(
            unprotected.count_outcome(Outcome::Answered) > 0,
            "invalid baseline: {unprotected}"
        );
        assert!(
            protected.count_outcome(Outcome::Answered)
                >= unprotected.count_outcome(Outcome::Answered),
            "with the agent {protected}\nwithout {unprotected}"
        );
    }
}

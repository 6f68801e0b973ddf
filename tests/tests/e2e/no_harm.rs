//! Traffic that resembles overload: the agent must not lose a request that succeeds without it.

use std::thread;
use std::time::Duration;

use crate::scenario::*;
use crate::support::*;

const NO_RTT: Duration = Duration::ZERO;
const MAX_IN_FLIGHT: &str = "--max-in-flight 10";
const SCRAPE: &str = "--scrape http://127.0.0.1:9080/metrics";

/// Where the sample service's requests queue.
#[derive(Clone, Copy, Debug)]
enum Queue {
    Kernel,
    Process,
}

impl Queue {
    fn create_sample(self, workers: usize, service_time: Duration) -> SampleConfig {
        match self {
            Self::Kernel => SampleConfig::with_blocking_workers(workers, service_time),
            Self::Process => SampleConfig::with_pool(workers, service_time),
        }
    }
}

fn compare_on_sample(
    sample: SampleConfig,
    flags: &str,
    send_traffic: impl Fn(&TestNetwork, &Service) -> Report + Sync,
) -> Comparison {
    Comparison::run(NO_RTT, |host| sample.start_service(host), flags, send_traffic)
}

/// Asserts that no request failed in either run of a closed loop, whose arrivals differ by run.
#[track_caller]
fn assert_no_failures(comparison: &Comparison) {
    assert_eq!(comparison.unprotected.get_answered_ratio(), 1.0, "{}", comparison.unprotected);
    assert_eq!(comparison.protected.get_answered_ratio(), 1.0, "{}", comparison.protected);
}

/// Sends `foreground` while `background` runs, and asserts that no background request is rejected.
#[track_caller]
fn run_with_background(network: &TestNetwork, foreground: Load, background: Load) -> Report {
    let background = background.with_seed(1).with_deadline(secs(120)).start_load(&network.client);
    let report = foreground.run(&network.client);
    let background = background.cancel_at_end();
    // `ResponseTimedOut` is a request that is still waiting for its response.
    let is_served =
        |record: &Record| record.outcome.is_admitted() || record.due > report.get_end() - secs(1);
    assert!(
        background.count_requests() > 0 && background.iter_records().all(is_served),
        "{background}"
    );
    report
}

fn create_burst_case(queue: Queue) -> Case {
    Case::new(format!("2.6× for 1 s, 3 s deadline, {queue:?} queue"), move || {
        let comparison =
            compare_on_sample(queue.create_sample(4, ms(40)), "", |network, service| {
                let load = Load::new(service.get_address()).with_deadline(secs(3));
                load.add_phase(60, secs(2))
                    .add_phase(260, secs(1))
                    .add_phase(60, secs(5))
                    .run(&network.client)
            });
        comparison.assert_no_loss();
    })
}

fn create_closed_loop_case(queue: Queue) -> Case {
    Case::new(format!("64 closed-loop workers, {queue:?} queue"), move || {
        let comparison =
            compare_on_sample(queue.create_sample(4, ms(100)), "", |network, service| {
                Load::new(service.get_address())
                    .with_deadline(secs(10))
                    .with_closed_loop(64, secs(12))
                    .run(&network.client)
            });
        assert_no_failures(&comparison);
    })
}

/// Sends 10 s of work in 2 s, from clients with a 30 s deadline and exponential SYN backoff.
fn compare_batch_job(queue: Queue, connect_timeout: Duration) -> Comparison {
    compare_on_sample(queue.create_sample(4, ms(100)), "", |network, service| {
        // Before Linux 6.5 this setting does not exist, and the backoff is always exponential.
        network.client.run_script("sysctl --ignore net.ipv4.tcp_syn_linear_timeouts=0");
        let load = Load::new(service.get_address())
            .with_deadline(secs(30))
            .with_connect_timeout(connect_timeout);
        load.add_phase(20, secs(2))
            .add_phase(200, secs(2))
            .add_phase(20, secs(4))
            .run(&network.client)
    })
}

fn create_batch_job_case(queue: Queue) -> Case {
    Case::new(format!("batch job, {queue:?} queue"), move || {
        compare_batch_job(queue, secs(30)).assert_no_loss();
    })
}

fn create_batch_job_with_connect_timeout_case(queue: Queue) -> Case {
    Case::new(format!("batch job, 5 s connect timeout, {queue:?} queue"), move || {
        let Comparison { protected, agent: _agent, .. } = compare_batch_job(queue, secs(5));
        assert!(protected.get_answered_ratio() >= 0.9, "{protected}");
    })
}

fn create_pause_case(queue: Queue, pause: Duration, flags: &'static str) -> Case {
    Case::new(format!("{pause:?} pause, {queue:?} queue {flags}").trim(), move || {
        let comparison =
            compare_on_sample(queue.create_sample(4, ms(25)), flags, |network, service| {
                let load = Load::new(service.get_address())
                    .with_deadline(secs(10))
                    .with_connect_timeout(secs(2));
                let load = load.add_phase(80, 2 * pause + secs(4)).start_load(&network.client);
                load.sleep_until(secs(2));
                service.pause();
                load.sleep_until(secs(2) + pause);
                service.resume();
                load.wait_for_report()
            });
        comparison.assert_no_loss();
    })
}

fn create_cold_start_case(queue: Queue) -> Case {
    Case::new(format!("cold start, {queue:?} queue"), move || {
        let comparison =
            compare_on_sample(queue.create_sample(4, ms(25)), "", |network, service| {
                service.apply_change(ServiceChange::Slowdown(3.0));
                let load = Load::new(service.get_address())
                    .add_phase(0.7 * 160.0, secs(5))
                    .start_load(&network.client);
                load.sleep_until(secs(1));
                service.apply_change(ServiceChange::Recovery);
                load.wait_for_report()
            });
        comparison.assert_no_loss();
    })
}

fn create_keep_alive_closed_loop_case() -> Case {
    Case::new("newcomers beside 100 closed-loop keep-alive clients", || {
        let comparison = compare_on_sample(
            SampleConfig::with_pool(10, ms(60)),
            MAX_IN_FLIGHT,
            |network, service| {
                let load = Load::new(service.get_address());
                let background =
                    load.clone().with_keep_alive(u32::MAX).with_closed_loop(100, secs(12));
                run_with_background(network, load.add_phase(20, secs(12)), background)
            },
        );
        comparison.assert_no_loss();
    })
}

fn create_slow_dependency_case() -> Case {
    Case::new("a dependency without a queue goes from 20 ms to 2 s", || {
        let sample = SampleConfig::with_unbounded_concurrency(ms(20));
        let comparison = compare_on_sample(sample, "", |network, service| {
            let load =
                Load::new(service.get_address()).with_deadline(secs(10)).add_phase(100, secs(12));
            let load = load.start_load(&network.client);
            load.sleep_until(secs(3));
            service.apply_change(ServiceChange::Slowdown(100.0));
            load.wait_for_report()
        });
        assert!(comparison.unprotected.select_after(secs(4)).get_p50() >= secs(2));
        comparison.assert_no_loss();
    })
}

/// Traffic or a signal that suggests a queue although the service's clients are not waiting in one.
#[derive(Clone, Copy, Debug)]
enum FalseSignal {
    IdleHttp2Connections,
    IdleWebSockets,
    BlockedRedisWorkers,
    LongPolls,
    SlowUploads,
    SlowCallsWithoutQueue,
    BackgroundJob,
    LeakedGauge,
    OneOverloadedRoute,
}

impl FalseSignal {
    const ALL: [Self; 9] = [
        Self::IdleHttp2Connections,
        Self::IdleWebSockets,
        Self::BlockedRedisWorkers,
        Self::LongPolls,
        Self::SlowUploads,
        Self::SlowCallsWithoutQueue,
        Self::BackgroundJob,
        Self::LeakedGauge,
        Self::OneOverloadedRoute,
    ];

    fn create_case(self, budget_flag: &'static str, duration: Duration) -> Case {
        Case::new(format!("{self:?} {budget_flag}").trim(), move || {
            let signal_flag = match self {
                Self::BackgroundJob | Self::LeakedGauge | Self::OneOverloadedRoute => SCRAPE,
                _ => MAX_IN_FLIGHT,
            };
            let comparison = Comparison::run(
                if let Self::IdleHttp2Connections = self { ms(40) } else { NO_RTT },
                |host| self.start_service(host),
                &format!("{signal_flag} {budget_flag}"),
                |network, service| self.send_traffic(network, service, duration),
            );
            match self {
                // The spike that precedes the leak is real overload, whose backlog lasts until 6 s.
                Self::LeakedGauge => {
                    let [protected, unprotected] = [&comparison.protected, &comparison.unprotected]
                        .map(|report| report.get_answered_ratio());
                    assert!(protected >= 0.98 * unprotected, "{protected} against {unprotected}");
                    comparison.assert_no_loss_after(secs(6));
                }
                Self::OneOverloadedRoute => comparison.assert_no_fewer_answers(),
                _ => comparison.assert_no_loss(),
            }
        })
    }

    fn start_service(self, host: &Namespace) -> Service {
        match self {
            Self::IdleHttp2Connections => Stack::NodeHttp2.start_service(host),
            Self::IdleWebSockets | Self::LongPolls | Self::SlowUploads => {
                Stack::Node.start_service(host)
            }
            Self::BlockedRedisWorkers => Stack::Redis.start_service(host),
            Self::SlowCallsWithoutQueue => {
                SampleConfig::with_unbounded_concurrency(ms(400)).start_service(host)
            }
            Self::BackgroundJob | Self::LeakedGauge => {
                SampleConfig::with_pool(4, ms(40)).start_service(host)
            }
            Self::OneOverloadedRoute => SampleConfig::with_pool(2, ms(240)).start_service(host),
        }
    }

    fn send_traffic(self, network: &TestNetwork, service: &Service, duration: Duration) -> Report {
        let create_load = || Load::new(service.get_address());
        let foreground = create_load().add_phase(50, duration);
        match self {
            Self::IdleHttp2Connections => create_load()
                .add_phase(20, duration)
                .run_with_client(ExternalClient::Http2Visitors, &network.client),
            Self::IdleWebSockets => {
                let visitors = create_load()
                    .with_seed(1)
                    .add_phase(100, secs(3))
                    .add_phase(0, duration - secs(3));
                let foreground = foreground.start_load(&network.client);
                let visitors =
                    visitors.run_with_client(ExternalClient::WebSocketVisitors, &network.client);
                foreground.wait_for_report().merge_records(&visitors)
            }
            Self::BlockedRedisWorkers => {
                let workers =
                    create_load().with_command("BLPOP jobs 0").with_closed_loop(60, duration);
                run_with_background(network, foreground.with_command("PING"), workers)
            }
            Self::LongPolls => {
                let polls = create_load().with_path("/long-poll").with_closed_loop(100, duration);
                run_with_background(network, foreground, polls)
            }
            Self::SlowUploads => {
                let uploads = create_load().with_post_body(16_384, secs(4)).add_phase(15, duration);
                run_with_background(network, foreground, uploads)
            }
            Self::SlowCallsWithoutQueue => {
                create_load().add_phase(200, duration).run(&network.client)
            }
            Self::BackgroundJob => {
                let load = foreground.with_path("/cached").start_load(&network.client);
                load.sleep_until(secs(1));
                service
                    .apply_change(ServiceChange::BackgroundJobs(100 * duration.as_secs() as usize));
                load.wait_for_report()
            }
            Self::LeakedGauge => {
                let load = create_load().add_phase(40, secs(2)).add_phase(300, secs(1));
                let load = load.add_phase(40, duration).start_load(&network.client);
                load.sleep_until(secs(3));
                service.apply_change(ServiceChange::GaugeLeak(300));
                load.wait_for_report()
            }
            Self::OneOverloadedRoute => {
                // Twice the pool's capacity. Even arrivals keep every latency away from the deadline.
                let slow =
                    create_load().with_arrivals(Arrivals::Even).add_phase(4.0 / 0.24, duration);
                let slow = slow.start_load(&network.client);
                let cheap = create_load()
                    .with_path("/cached")
                    .add_phase(100, duration)
                    .run(&network.client);
                cheap.merge_records(&slow.wait_for_report())
            }
        }
    }
}

/// Clients that send a FIN before the response for a reason other than a timeout.
fn create_early_fin_case(name: &str, create_loads: fn(Load) -> Vec<Load>) -> Case {
    Case::new(name, move || {
        let sample = SampleConfig::with_pool(20, Cost::Exponential(ms(100)));
        let deployment = Deployment::start_sample(sample, "");
        let deadline = secs(3);
        let loads = create_loads(deployment.create_load(&[(0.5, 12.0)]).with_deadline(deadline));
        let loads: Vec<_> =
            loads.iter().map(|load| load.start_load(&deployment.network.client)).collect();
        while !loads[0].is_finished() {
            thread::sleep(secs(1));
            deployment.assert_timeout_estimate(deadline);
        }
        let report = loads
            .into_iter()
            .map(RunningLoad::wait_for_report)
            .reduce(|a, b| a.merge_records(&b))
            .unwrap();
        let status = deployment.agent.get_status();
        let (shed_count, estimate) =
            (status.get_counters().count_shed(), status.get_client_timeout());
        print_result(format!("{shed_count} shed, estimated timeout {estimate:?}; {report}"));
        assert_eq!(shed_count, 0, "{status}");
        let unfailed_count =
            report.count_outcome(Outcome::Answered) + report.count_outcome(Outcome::Cancelled);
        assert_eq!(unfailed_count, report.count_requests(), "{report}");
    })
}

fn create_early_fin_cases() -> [Case; 3] {
    [
        create_early_fin_case("half-closing clients", |load| vec![load.with_half_close()]),
        create_early_fin_case("connect-and-close health checks", |load| {
            vec![load.clone(), load.with_seed(1).without_request()]
        }),
        // About half of the selected requests complete before they would be cancelled.
        create_early_fin_case("5% of users cancel at random times", |load| {
            vec![load.with_cancellation(0.1, ms(160))]
        }),
    ]
}

fn create_transient_overload_cases(queue: Queue) -> [Case; 6] {
    [
        create_burst_case(queue),
        create_closed_loop_case(queue),
        create_batch_job_case(queue),
        create_batch_job_with_connect_timeout_case(queue),
        create_pause_case(queue, secs(3), ""),
        create_cold_start_case(queue),
    ]
}

#[test]
fn no_request_is_lost_that_succeeds_without_the_agent() {
    let mut cases = Vec::from(create_transient_overload_cases(Queue::Kernel));
    cases.extend([create_keep_alive_closed_loop_case(), create_slow_dependency_case()]);
    cases.extend(create_early_fin_cases());
    run_cases(cases);
}

/// Together with the cases of the previous test, these would saturate the server's core.
#[test]
fn false_signals_lose_no_request() {
    let mut cases = Vec::from(
        [FalseSignal::IdleHttp2Connections, FalseSignal::BackgroundJob, FalseSignal::LeakedGauge]
            .map(|signal| signal.create_case("", secs(12))),
    );
    cases.extend(
        [
            FalseSignal::LongPolls,
            FalseSignal::SlowCallsWithoutQueue,
            FalseSignal::OneOverloadedRoute,
        ]
        .map(|signal| signal.create_case(FIXED_BUDGET, secs(12))),
    );
    run_cases(cases);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn transient_overload_of_an_in_process_queue_loses_no_request() {
    let long_pauses = [Queue::Kernel, Queue::Process]
        .map(|queue| create_pause_case(queue, secs(5), "--max-wait 60s"));
    run_cases(create_transient_overload_cases(Queue::Process).into_iter().chain(long_pauses));
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn false_signals_lose_no_request_with_either_budget() {
    let create_cases = |flag| FalseSignal::ALL.map(|signal| signal.create_case(flag, secs(50)));
    // More cases at once would saturate the CPU, and so overload their services.
    run_cases_in_batches(5, ["", FIXED_BUDGET].into_iter().flat_map(create_cases));
}

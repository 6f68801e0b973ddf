//! Overload that arrives through connection pools and proxies.

use std::thread;

use crate::scenario::*;
use crate::support::*;

const DELAY_FLAGS: &str = "--delay-requests --max-wait 250ms";

#[derive(Clone, Copy, Debug)]
enum PoolingClient {
    Proxy(Proxy),
    Library(ExternalClient),
}

const NGINX: PoolingClient = PoolingClient::Proxy(Proxy::Nginx);
const HAPROXY: PoolingClient = PoolingClient::Proxy(Proxy::HaProxy);
const GO: PoolingClient = PoolingClient::Library(ExternalClient::GoPool);
const NODE: PoolingClient = PoolingClient::Library(ExternalClient::NodePool);

/// Asserts that the median latency of answered requests is within the budget plus `service_ms`.
#[track_caller]
fn assert_median_latency_within_budget(report: &Report, spike: Spike, service_ms: u32) {
    let answered =
        select_range(report, spike.get_measured_range()).filter_outcome(Outcome::Answered);
    assert!(answered.get_p50() <= ms(250 + service_ms), "{answered}");
}

/// Waits through most of a load's warm-up, and asserts that it took few connections.
#[track_caller]
fn assert_connections_are_reused(agents: &[Agent], capacity: f64) {
    let seconds = 0.8 * WARM_UP_SECONDS;
    thread::sleep(secs(seconds));
    let connection_count: u64 =
        agents.iter().map(|agent| agent.get_status().get_counters().offered).sum();
    let request_count = NORMAL_LOAD_FACTOR * capacity * seconds;
    assert!(
        connection_count as f64 <= request_count / 2.0,
        "{connection_count} connections for about {request_count} requests"
    );
}

fn create_pool_case(client: PoolingClient, spike: Spike, flags: &'static str) -> Case {
    Case::new(format!("{client:?}, {}× {flags}", spike.load_factor).trim(), move || {
        let network = TestNetwork::new();
        let _proxy = match client {
            PoolingClient::Proxy(proxy) => {
                let backend = (Family::V4.get_server_address(0), 8080).into();
                Some(proxy.start_balancer(&network.client, ProxyConfig::StockWithReuse, &[backend]))
            }
            PoolingClient::Library(library) => {
                library.build_command();
                None
            }
        };
        let deployment = Deployment::start_service(
            network,
            |host| SampleConfig::with_pool(4, ms(40)).start_service(host),
            flags,
        );
        let (capacity, namespace) = (deployment.capacity, &deployment.network.client);
        let send_load = || match client {
            PoolingClient::Proxy(_) => {
                Load::new(Proxy::ADDRESS).add_phases(capacity, &spike.get_phases()).run(namespace)
            }
            PoolingClient::Library(library) => {
                deployment.create_load(&spike.get_phases()).run_with_client(library, namespace)
            }
        };
        let report = thread::scope(|scope| {
            let sender = scope.spawn(send_load);
            assert_connections_are_reused(std::slice::from_ref(&deployment.agent), capacity);
            sender.join().expect("the client failed")
        });
        if flags == DELAY_FLAGS {
            spike.assert_goodput_and_recovery(&report, capacity, 0.93);
            assert_median_latency_within_budget(&report, spike, 40);
        } else {
            spike.assert_goodput_and_recovery(&report, capacity, 0.95);
            for (_, window) in
                select_range(&report, spike.get_measured_range()).split_windows(secs(5))
            {
                assert!(window.get_goodput() >= 0.85 * capacity, "{window}");
            }
        }
    })
}

fn create_idle_pool_case(flags: &'static str) -> Case {
    Case::new(format!("4× spike on 1,000 idle connections {flags}").trim(), move || {
        let deployment = Deployment::start_sample(SampleConfig::with_pool(4, ms(20)), flags);
        // One request on each idle connection is 5 s of work, which no SYN limit can prevent.
        // Delayed requests start that work only after the maximum delay, about 3.5 s.
        let settling_seconds = if flags == DELAY_FLAGS { 9.5 } else { 8.0 };
        let spike = Spike { settling_seconds, ..Spike::new(4.0) };
        let load = deployment.create_load(&spike.get_phases()).with_keep_alive(u32::MAX);
        let report = load.with_idle_connections(1000).run(&deployment.network.client);
        assert_eq!(
            report.select_before(secs(WARM_UP_SECONDS + 1.0)).count_connections(),
            0,
            "the pool is unused"
        );
        if flags == DELAY_FLAGS {
            spike.assert_goodput_and_recovery(&report, deployment.capacity, 0.93);
            assert_median_latency_within_budget(&report, spike, 20);
        } else {
            spike.assert_goodput_and_recovery(&report, deployment.capacity, 0.9);
        }
    })
}

/// With the default `max_fails`, one connect timeout ejects a backend for 10 s.
fn create_nginx_ejection_case() -> Case {
    Case::new("nginx with proxy_connect_timeout 1s", || {
        let networks = [TestNetwork::new(), TestNetwork::new()];
        let deployments = networks.each_ref().map(|network| {
            let fleet = Fleet::start_fleet(
                &network.server,
                2,
                &SampleConfig::with_blocking_workers(4, ms(21)),
            );
            let config = Proxy::Nginx
                .render_config(ProxyConfig::Stock, &fleet.get_addresses())
                .replace("proxy_pass", "proxy_connect_timeout 1s; proxy_pass")
                // The default would limit the queue, and so protect the unprotected run.
                .replace("worker_connections 768", "worker_connections 8192");
            (Proxy::Nginx.start_proxy(&network.client, &config, Proxy::ADDRESS), fleet)
        });
        let _agents = deployments[0].1.start_agents("");
        wait_for_stage(Stage::Ready);

        let load = Load::new(Proxy::ADDRESS).with_deadline(secs(2));
        let load = load.add_phase(100, secs(2)).add_phase(700, secs(3)).add_phase(100, secs(8));
        let reports = networks
            .each_ref()
            .map(|network| load.start_load(&network.client))
            .map(RunningLoad::wait_for_report);
        let [protected, unprotected] =
            reports.each_ref().map(|it| it.count_outcome(Outcome::Answered));
        print_result(format!("answered {protected} with the agent, {unprotected} without"));
        let error_log = networks[0].client.run_script("cat ./*-nginx-error.log");
        assert!(!error_log.contains("no live upstreams"), "nginx ejected both backends");
        // Two unprotected runs differ by this much, in requests that end within 5 ms of the deadline.
        let is_marginal = |record: &&Record| (record.ended - record.due).abs_diff(secs(2)) < ms(5);
        let answered = reports[1].filter_outcome(Outcome::Answered);
        let marginal_count = answered.iter_records().filter(is_marginal).count();
        assert!(protected + marginal_count >= unprotected, "{}\n{}", reports[0], reports[1]);
    })
}

fn create_retry_storm_case() -> Case {
    Case::new("retry storm", || {
        let deployment = Deployment::start_sample(SampleConfig::with_pool(2, ms(40)), "");
        let load = deployment.create_load(&[(0.8, 2.0), (10.0, 8.0), (0.8, 6.0)]).with_retries(3);
        let after = load.run(&deployment.network.client).select_after(secs(12));
        print_result(format!(
            "{:.1}% answered from 2 s after the spike, p50 {:.0?}",
            100.0 * after.get_answered_ratio(),
            after.get_p50()
        ));
        assert!(after.get_answered_ratio() >= 0.99 && after.get_p50() < ms(200), "{after}");
    })
}

/// Sends a spike through the recipe for `action`, run by the executable `program`.
fn create_recipe_case(proxy: Proxy, program: String, action: Action, load_factor: f64) -> Case {
    Case::new(format!("{program} recipe for {action}, {load_factor}×"), move || {
        let network = TestNetwork::new();
        let mut fleet = Fleet::start_fleet(&network.server, 2, &SampleConfig::with_pool(2, ms(40)));
        let capacity = fleet.get_capacity(&network.client);
        let agents = fleet.start_agents(&format!("--action {action}"));
        let config = proxy.render_config(ProxyConfig::Recipe(action), &fleet.get_addresses());
        let balancer = proxy.start_program(&program, &network.client, &config, Proxy::ADDRESS);
        wait_for_stage(Stage::Ready);

        let spike = Spike::new(load_factor);
        let load = Load::new(Proxy::ADDRESS).add_phases(capacity, &spike.get_phases());
        let load = load.start_load(&network.client);
        assert_connections_are_reused(&agents, capacity);
        let report = load.wait_for_report();
        assert!(!balancer.read_log().contains("is DOWN"), "a health check failed");
        spike.assert_goodput_and_recovery(&report, capacity, 0.95);

        if proxy == Proxy::HaProxy {
            fleet.instances[0].kill();
            wait_until("the health check detects the failure", || {
                balancer.read_log().contains("app/app1 is DOWN")
            });
        }
    })
}

fn create_recipe_cases(proxy: Proxy, program: &str) -> Vec<Case> {
    let actions = Action::ALL.into_iter().chain([Action::Auto]);
    actions.map(|action| create_recipe_case(proxy, program.into(), action, 10.0)).collect()
}

/// Returns the executable that `cargo xtask test --full` installed from conda-forge.
fn get_current_release(variable: &str) -> String {
    std::env::var(variable).unwrap_or_else(|_| panic!("set {variable} to the proxy's executable"))
}

#[test]
fn pooled_and_proxied_traffic_is_held_at_capacity() {
    let spike = Spike { measured_seconds: 5.0, ..Spike::new(3.0) };
    run_cases([
        create_pool_case(NGINX, spike, ""),
        create_pool_case(HAPROXY, spike, ""),
        create_pool_case(GO, spike, DELAY_FLAGS),
        create_idle_pool_case(""),
        create_recipe_case(Proxy::HaProxy, "haproxy".into(), Action::Auto, 10.0),
    ]);
}

#[test]
fn retries_and_connect_timeouts_do_not_prolong_an_overload() {
    run_cases([
        create_retry_storm_case(),
        create_nginx_ejection_case(),
        create_recipe_case(Proxy::Caddy, "caddy".into(), Action::Auto, 3.0),
    ]);
}

fn run_long_pool_cases(flags: &'static str) {
    let mut cases = Vec::new();
    for client in [NGINX, GO, HAPROXY, NODE] {
        let create_spike =
            |load_factor| Spike { measured_seconds: 53.0, ..Spike::new(load_factor) };
        cases.extend(
            [3.0, 10.0].map(|factor| create_pool_case(client, create_spike(factor), flags)),
        );
    }
    // More clients at 10× would saturate their core.
    run_cases_in_batches(2, cases);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn every_pool_is_held_at_capacity_for_a_minute() {
    run_long_pool_cases("");
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn delaying_requests_bounds_latency_on_every_pool() {
    run_long_pool_cases(DELAY_FLAGS);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn delaying_requests_bounds_latency_on_a_large_idle_pool() {
    run_cases([create_idle_pool_case(DELAY_FLAGS)]);
}

/// Stock HAProxy hides its clients' timeouts, so the backlog first grows to the longest budget.
#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn stock_haproxy_returns_to_capacity_within_a_two_minute_spike() {
    let network = TestNetwork::new();
    let fleet =
        Fleet::start_fleet(&network.server, 3, &SampleConfig::with_blocking_workers(2, ms(40)));
    let capacity = fleet.get_capacity(&network.client);
    let _agents = fleet.start_agents("");
    let _haproxy =
        Proxy::HaProxy.start_balancer(&network.client, ProxyConfig::Stock, &fleet.get_addresses());
    let spike = Spike { load_factor: 2.0, settling_seconds: 80.0, measured_seconds: 40.0 };
    let load = Load::new(Proxy::ADDRESS).add_phases(capacity, &spike.get_phases()[..2]);
    let report = load.start_load(&network.client).cancel_at_end();
    print_result(format_goodput(&select_range(&report, spike.get_measured_range()), capacity));
    assert_goodput(&report, spike.get_measured_range(), capacity, 0.95);
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn every_recipe_holds_pooled_traffic_at_capacity() {
    let mut cases = create_recipe_cases(Proxy::Nginx, "nginx");
    cases.extend(create_recipe_cases(Proxy::HaProxy, "haproxy"));
    // Last, in a batch of its own: at this rate Caddy uses a third of the client's core.
    cases.push(create_recipe_case(Proxy::Caddy, "caddy".into(), Action::Auto, 10.0));
    run_cases_in_batches(2, cases);
}

#[test]
#[ignore = "run by `cargo xtask test --full` if conda-forge has nginx"]
fn recipes_work_on_the_current_release_of_nginx() {
    run_cases_in_batches(
        2,
        create_recipe_cases(Proxy::Nginx, &get_current_release("CURRENT_NGINX_BIN")),
    );
}

#[test]
#[ignore = "run by `cargo xtask test --full` if conda-forge has HAProxy"]
fn recipes_work_on_the_current_release_of_haproxy() {
    run_cases_in_batches(
        2,
        create_recipe_cases(Proxy::HaProxy, &get_current_release("CURRENT_HAPROXY_BIN")),
    );
}

//! Fleets behind nginx and HAProxy, and the agent's feedback to load balancers.

use std::io::Read;

use crate::support::*;

fn create_instance_config() -> SampleConfig {
    SampleConfig::with_blocking_workers(4, ms(20))
}

fn assert_fleet_goodput(network: &TestNetwork, fleet: &Fleet, balancer: &Service, context: &str) {
    let capacity = fleet.get_capacity(&network.client);
    let report = create_spike_load(balancer.get_address(), capacity, 2.0, secs(2.5))
        .start_load(&network.client)
        .cancel_at_end();
    assert_min_goodput(&report.select_after(secs(1)), capacity, context);
}

#[test]
fn dropping_protects_a_fleet_behind_stock_proxies() {
    for proxy in Proxy::NGINX_AND_HAPROXY {
        let network = TestNetwork::new();
        let fleet = Fleet::start_fleet(&network.server, 3, &create_instance_config());
        let agents = fleet.start_agents(FIXED_BUDGET_DROP);
        assert_fleet_goodput(
            &network,
            &fleet,
            &proxy.start_balancer(&network.client, ProxyConfig::Stock, &fleet.get_addresses()),
            proxy.get_name(),
        );
        assert!(agents.iter().all(|agent| agent.get_status().get_counters().dropped > 0));
    }
}

#[test]
fn stock_nginx_ejects_neither_address_of_one_service() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    let _agent = Agent::protect_service(&service, FIXED_BUDGET_DROP);
    let nginx = Proxy::Nginx.start_balancer(
        &network.client,
        ProxyConfig::Stock,
        &[0, 1].map(|n| (Family::V4.get_server_address(n), 8080).into()),
    );
    let report = create_spike_load(nginx.get_address(), CAPACITY, 2.0, secs(4))
        .start_load(&network.client)
        .cancel_at_end();
    assert_min_goodput(&report.select_after(MEASUREMENT_START), CAPACITY, "nginx");
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn every_recipe_handles_an_overload_and_a_slow_instance() {
    for proxy in Proxy::NGINX_AND_HAPROXY {
        for action in Action::ALL {
            let network = TestNetwork::new();
            let fleet = Fleet::start_fleet(&network.server, 3, &create_instance_config());
            let _agents = fleet.start_agents(&format!("{FIXED_BUDGET} --action {action}"));
            let balancer = proxy.start_balancer(
                &network.client,
                ProxyConfig::Recipe(action),
                &fleet.get_addresses(),
            );
            let context = format!("{} {action}", proxy.get_name());
            fleet.instances[0].apply_change(ServiceChange::Slowdown(5.0));
            let report = Load::new(balancer.get_address())
                .add_phase(0.6 * fleet.get_capacity(&network.client), secs(1.5))
                .run(&network.client);
            assert!(report.get_answered_ratio() > 0.97, "{context}: {report}");
            fleet.instances[0].apply_change(ServiceChange::Recovery);
            assert_fleet_goodput(&network, &fleet, &balancer, &context);
        }
    }
}

#[test]
fn sustained_shedding_lowers_the_weight_and_readiness_but_not_liveness() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = Agent::protect_service(
        &service,
        &format!("{FIXED_BUDGET} --agent-check 127.0.0.1:9479 --action refuse"),
    );
    let read_weight = || {
        let mut line = String::new();
        network
            .server
            .connect("127.0.0.1:9479".parse().unwrap())
            .unwrap()
            .0
            .read_to_string(&mut line)
            .unwrap();
        line.strip_suffix("%\n").unwrap().parse::<u8>().unwrap()
    };
    let fetch_status =
        |path| network.server.http_get(agent.get_metrics_address(), path).unwrap().status;
    assert_eq!(
        (
            read_weight(),
            fetch_status("/ready"),
            fetch_status("/ready/8080"),
            fetch_status("/ready/other")
        ),
        (100, 200, 200, 404)
    );

    let _load = Load::new(service.get_address())
        .add_phase(2.0 * CAPACITY, secs(30))
        .start_load(&network.client);
    wait_until("/ready returns 503", || fetch_status("/ready") == 503);
    assert!((35..=65).contains(&read_weight()));
    assert_eq!(fetch_status("/healthz"), 200);
    // Readiness returns although the overload continues.
    assert!(poll_until(secs(5), || fetch_status("/ready") == 200));
}

//! Many services, reloads and containers.

use crate::support::*;

fn format_service_table(port: u16, settings: &str) -> String {
    format!("[[service]]\nport = {port}\naction = \"drop\"\n{settings}\n")
}

#[track_caller]
fn reload_config(network: &TestNetwork, agent: &Agent, text: &str) {
    let count_reloads = || agent.run_command("events").matches("reload").count();
    let before = count_reloads();
    write_config(network, text);
    agent.send_signal(Signal::HUP);
    wait_until("the agent reloads", || count_reloads() > before);
}

#[test]
fn a_reload_during_an_overload_affects_none_of_256_services() {
    let network = TestNetwork::new();
    let (overloaded, healthy) = (
        create_blocking_config().start_service(&network.server),
        create_blocking_config().with_port(8081).start_service(&network.server),
    );
    let format_config = |ports: std::ops::Range<u16>, settings| {
        ports.map(|port| format_service_table(port, settings)).collect::<String>()
    };
    let agent = Agent::start_agent(
        &network.server,
        &write_config(&network, &format_config(8080..8336, "max-wait = \"250ms\"")),
    );
    assert_eq!(agent.try_run_command("override closed").code, Some(2));

    let flood = create_spike_load(overloaded.get_address(), CAPACITY, 5.0, secs(4))
        .start_load(&network.client);
    let healthy_load = Load::new(healthy.get_address())
        .add_phase(0.5 * CAPACITY, secs(4))
        .start_load(&network.client);
    flood.sleep_until(secs(2));
    let before = agent.get_status().get_counters();
    // The overloaded service's index changes, and other services are added and removed.
    reload_config(&network, &agent, &format_config(8000..8300, "max-wait = \"200ms\""));
    let after = agent.get_status().select_port(8080);
    assert!(
        after.is_shedding() && after.get_counters().dropped > before.dropped && before.dropped > 0,
        "{after}"
    );

    for (_, window) in flood.cancel_at_end().select_after(MEASUREMENT_START).split_windows(ms(500))
    {
        assert_min_goodput(&window, CAPACITY, "through the reload");
    }
    assert_eq!(healthy_load.wait_for_report().get_answered_ratio(), 1.0);
    assert_eq!(agent.get_status().select_port(8081).get_counters().count_shed(), 0);
    assert_eq!(agent.run_command("events").matches("shedding:").count(), 1);
}

#[test]
fn an_invalid_config_file_changes_no_running_setting() {
    let network = TestNetwork::new();
    let (first, second) = (
        create_blocking_config().start_service(&network.server),
        create_blocking_config().with_port(8081).start_service(&network.server),
    );
    let agent = Agent::start_agent(
        &network.server,
        &write_config(&network, &format_service_table(8080, "")),
    );
    agent.run_command("override closed");
    let before = agent.run_command("config");
    for (text, expected) in [
        (
            format_service_table(8080, "max-wiat = \"1s\""),
            "connshed.toml:4:1: unknown key \"max-wiat\"; did you mean \"max-wait\"?",
        ),
        (
            format_service_table(8081, "interface = \"eth0\"")
                + &format_service_table(8082, "interface = \"eth9\""),
            "no such interface",
        ),
        ("log-format = \"json\"\n".to_owned(), "restart"),
    ] {
        reload_config(&network, &agent, &text);
        assert_contains(&agent.run_command("status"), expected);
        assert_eq!(
            agent.fetch_metrics().sum_series("connshed_config_last_reload_successful", &[]),
            Some(0.0)
        );
        assert_eq!(agent.run_command("config"), before);
        assert!(
            !is_admitted(&network.client, first.get_address())
                && !network.server.run_script("ip link show eth0").contains("xdp")
        );
    }

    // The new service reuses the first one's map slot, and must not inherit its state.
    reload_config(&network, &agent, &format_service_table(8081, ""));
    assert!(
        is_admitted(&network.client, first.get_address())
            && is_admitted(&network.client, second.get_address())
    );
    assert_eq!(
        (
            agent.get_status().get_counters().offered,
            agent.get_status().json["reload_error"].is_null()
        ),
        (1, true)
    );
}

#[test]
fn a_container_is_protected_behind_dnat_and_released_when_it_exits() {
    for hook in Hook::ALL {
        let network = TestNetwork::new();
        let container = Container::start_container(&network, 80, 8080);
        let service = create_pool_config().start_service(&container.namespace);
        let agent = Agent::start_agent(
            &network.server,
            &format!(
                "{FIXED_BUDGET} {} --netns /proc/{}/ns/net {}",
                service.get_agent_flags(),
                service.get_pid(),
                hook.format_flags(Action::Drop)
            ),
        );
        if hook == Hook::SkLookup {
            assert_protected(
                &network,
                container.get_published_address(Family::V4),
                CAPACITY,
                agent.get_status(),
            );
        }
        agent.run_command("override closed");
        assert!(
            Family::ALL.iter().all(|&family| !is_admitted(
                &network.client,
                container.get_published_address(family)
            )),
            "{hook}"
        );

        drop((service, container));
        wait_until("the agent releases the namespace", || {
            get_condition(&agent, "namespace-gone").is_some()
        });
        wait_until("the namespace is deleted", || {
            !network.server.run_script("ip link").contains("veth0")
        });
        assert!(agent.get_status().get_counters().dropped >= 2);
    }
}

#[test]
fn a_namespace_recreated_at_the_same_path_is_protected_again() {
    let network = TestNetwork::new();
    let name = network.server.create_unique_path("netns");
    let start_instance = || {
        let namespace = network.server.create_sibling();
        network.server.run_script(&format!(
            "ln -sfn {} {}",
            namespace.get_path(),
            quote_argument(&name)
        ));
        create_blocking_config().start_service(&namespace)
    };
    let first = start_instance();
    let agent = Agent::start_agent(
        &network.server,
        &format!("--port 8080 --action drop --netns {}", quote_argument(&name)),
    );
    agent.run_command("override closed");
    let local = "127.0.0.1:8080".parse().unwrap();
    assert!(!is_admitted(first.get_namespace(), local));
    let second = start_instance();
    wait_until("the new namespace is protected", || !is_admitted(second.get_namespace(), local));
    assert!(is_admitted(first.get_namespace(), local));
    assert_eq!(agent.get_status().get_counters().dropped, 2);
}

//! The operator's commands and their output.

use serde_json::Value;

use crate::support::*;

#[test]
fn set_is_atomic_and_status_lists_changed_settings() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = Agent::protect_service(&service, &format!("{FIXED_BUDGET} --action refuse"));
    let before = agent.run_command("config");
    for (changes, code, expected) in [
        ("max-rate=50 max-wiat=1s", 2, "did you mean \"max-wait\""),
        ("max-rate=50 resume-wait=1s", 2, "shorter than max-wait"),
        ("max-rate=50 port=1", 2, "cannot be set"),
        ("max-rate", 2, "KEY=VALUE"),
        ("max-rate=50 interface=eth9", 1, "no such interface"),
    ] {
        let output = agent.try_run_command(&format!("set {changes}"));
        assert_eq!(
            (output.code, agent.run_command("config")),
            (Some(code), before.clone()),
            "{output:?}"
        );
        assert_contains(&output.stderr, expected);
    }
    let load = Load::new(service.get_address()).add_phase(300, secs(1.5));
    agent.run_command("set max-wait=100ms max-rate=100");
    assert!((80.0..120.0).contains(&load.run(&network.client).select_after(ms(500)).get_goodput()));
    assert_contains(&agent.run_command("status"), "max-wait = 100ms");
    assert_contains(&agent.run_command("stats"), "max_rate");
    assert_eq!(
        agent.get_status().get_service()["changed"],
        serde_json::json!(["max-rate", "max-wait"])
    );

    let printed = agent.run_command("config");
    drop(agent);
    let restarted = Agent::start_agent(&network.server, &write_config(&network, &printed));
    assert_eq!(
        restarted.run_command("config").lines().skip(1).collect::<Vec<_>>(),
        printed.lines().skip(1).collect::<Vec<_>>()
    );
    restarted.run_command("set max-rate=");
    assert!((0..50).all(|_| is_admitted(&network.client, service.get_address())));
}

#[test]
fn set_can_move_a_service_between_hooks() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = start_closed_agent(&network, &service, Hook::SkLookup);
    for (step, changes) in ["hook=socket-filter", "hook=xdp interface=eth0", "hook= interface="]
        .into_iter()
        .enumerate()
    {
        agent.run_command(&format!("set {changes}"));
        assert!(!is_admitted(&network.client, service.get_address()), "{changes}");
        assert_eq!(agent.get_status().get_counters().dropped, step as u64 + 2, "{changes}");
    }
    assert!(!network.server.run_script("ip link show eth0").contains("xdp"));
}

#[test]
fn an_override_is_reported_and_expires() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = Agent::protect_service(&service, "--action refuse --max-rate 1");
    assert_eq!(agent.try_run_command("override closed --for 25h").code, Some(2));
    agent.run_command("override rate 100");
    let goodput = Load::new(service.get_address())
        .add_phase(300, secs(1.5))
        .run(&network.client)
        .select_after(ms(500))
        .get_goodput();
    assert!((80.0..120.0).contains(&goodput), "{goodput}");
    assert_contains(&agent.run_command("status"), "rate 100/s, for another 9m");

    agent.run_command("override open --for 1s");
    assert!(
        agent
            .fetch_metrics()
            .sum_series("connshed_override_remaining_seconds", &[("mode", "open")])
            > Some(0.0)
    );
    assert!((0..20).all(|_| is_admitted(&network.client, service.get_address())));
    wait_until("the override expires", || agent.get_status().get_service()["override"].is_null());
    assert!(!(0..20).all(|_| is_admitted(&network.client, service.get_address())));
    assert_contains(&agent.run_command("events"), "the override has expired");
}

#[test]
fn events_the_log_and_top_explain_a_spike() {
    let network = TestNetwork::new();
    let service = create_pool_config().start_service(&network.server);
    let agent = Agent::protect_service(
        &service,
        &format!(
            "{FIXED_BUDGET_DROP} --log-format json --log-shed --completed-metric sample_requests_completed_total"
        ),
    );
    let events =
        network.server.spawn_process("events", &agent.format_command("events --follow --json"));
    let watch = network.server.spawn_process("stats", &agent.format_command("stats --watch"));
    let tmux = format!("tmux -u -S {}", quote_argument(network.server.create_unique_path("tmux")));
    let _terminal = network.server.spawn_process("tmux", &format!("{tmux} -D"));
    let top = quote_argument(format!(
        "NO_COLOR=1 {}; echo ended $?; sleep 20",
        agent.format_command("top")
    ));
    wait_until("tmux starts", || {
        network
            .server
            .try_run_script(&format!("{tmux} -N new-session -d -x 80 -y 24 {top}"))
            .is_success()
    });

    let load = create_spike_load(service.get_address(), CAPACITY, 5.0, secs(2.5))
        .add_phase(0.3 * CAPACITY, secs(10))
        .start_load(&network.client);
    load.sleep_until(secs(2.4));
    let capture_screen = || network.server.run_script(&format!("{tmux} capture-pane -p"));
    let screen_text = capture_screen();
    for text in [
        "SHEDDING",
        "o offered",
        "# admitted",
        "x shed",
        "+ completed",
        "budget 250ms",
        "100% 198.18.0.254",
    ] {
        assert_contains(&screen_text, text);
    }
    network.server.run_script(&format!("{tmux} send-keys q"));
    wait_until("top quits", || capture_screen().contains("ended 0"));

    let parse_lines = |text: String| {
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect::<Vec<Value>>()
    };
    let list_state_changes = || {
        parse_lines(events.read_log())
            .into_iter()
            .filter(|event| !event["state"].is_null())
            .collect::<Vec<_>>()
    };
    wait_until("the state returns to open", || list_state_changes().len() == 3);
    let shedding = &list_state_changes()[1];
    assert!(
        shedding["signal"].is_string() && shedding["value"].as_f64() > Some(0.25),
        "{shedding}"
    );
    assert_eq!(
        (&shedding["threshold"], &list_state_changes()[2]["state"]),
        (&0.25.into(), &"open".into())
    );
    let sampled = parse_lines(agent.read_log())
        .into_iter()
        .filter(|line| line["message"].as_str().unwrap().contains("from 198.18.0.254:"));
    assert!((5..=45).contains(&sampled.count()), "{}", agent.read_log());
    assert_contains(&watch.read_log(), "RATE");
    assert!(agent.fetch_metrics().sum_series("connshed_completed_total", &[]) > Some(500.0));
}

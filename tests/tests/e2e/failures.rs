//! A failure of the agent does not affect the service.

use std::{fs, io::Write, os::unix::net::UnixStream, thread, thread::sleep};

use crate::support::*;

#[test]
fn a_killed_frozen_or_aborted_agent_fails_open() {
    // SIGABRT stands for a panic or a failed allocation, which both abort the process.
    for (hook, signal) in Hook::ALL
        .into_iter()
        .flat_map(|hook| [Signal::KILL, Signal::STOP, Signal::ABORT].map(|signal| (hook, signal)))
    {
        let network = TestNetwork::new();
        let service = create_blocking_config().start_service(&network.server);
        let agent = start_closed_agent(&network, &service, hook);
        network.server.run_script(&format!("prlimit --pid {} --core=0", agent.get_pid()));
        agent.send_signal(signal);
        assert!(
            poll_until(secs(2), || is_admitted(&network.client, service.get_address())),
            "{hook} {signal:?}"
        );
        if signal == Signal::STOP {
            let abandoned = network
                .server
                .try_run_script(&format!("timeout 0.2 {}", agent.format_command("override open")));
            assert!(!abandoned.is_success());
            agent.send_signal(Signal::CONT);
            assert_eq!(agent.get_status().get_service()["override"]["mode"], "closed");
            wait_until("control resumes", || !is_admitted(&network.client, service.get_address()));
            assert!(
                agent
                    .fetch_metrics()
                    .sum_series("connshed_connections_total", &[("reason", "lease_expired")])
                    >= Some(1.0)
            );
        }
    }
}

/// The main thread scans `/proc`, attaches hooks and reads the config file. Stopping it stands for
/// any of those taking longer than a lease.
#[test]
fn a_blocked_reconciler_lets_no_lease_expire() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let agent = start_closed_agent(&network, &service, Hook::SkLookup);
    let (script, pid) = (get_fixture_path("stop_thread.py"), agent.get_pid());
    thread::scope(|scope| {
        scope.spawn(|| network.server.run_script(&format!("python3 {} {pid} 4", script.display())));
        let command = format!("timeout 0.3 {}", agent.format_command("config"));
        wait_until("the reconciler is blocked", || {
            !network.server.try_run_script(&command).is_success()
        });
        sleep(secs(1.5));
        assert!(!is_admitted(&network.client, service.get_address()));
        assert!(agent.get_status().is_shedding());
    });
}

#[test]
fn a_terminated_agent_opens_the_port_and_frees_its_resources() {
    for hook in Hook::ALL {
        let network = TestNetwork::new();
        let service = create_blocking_config().start_service(&network.server);
        let mut agent = start_closed_agent(&network, &service, hook);
        let objects = list_bpf_objects(&agent);
        agent.send_signal(Signal::TERM);
        assert!(agent.wait_for_exit().success());
        assert!(is_admitted(&network.client, service.get_address()), "{hook}");
        assert!(!agent.get_socket_path().exists());
        wait_until("the kernel frees the BPF objects", || {
            count_loaded_objects(&network, &objects) == 0
        });
    }
}

/// Returns the type and ID of each BPF program and map that the agent holds.
fn list_bpf_objects(agent: &Agent) -> Vec<String> {
    let text = agent.read_fdinfo().concat();
    let parse_object = |line: &str| {
        line.split_once("_id:\t")
            .filter(|(kind, _)| ["map", "prog"].contains(kind))
            .map(|(kind, id)| format!("{kind} {id}"))
    };
    let objects: Vec<_> = text.lines().filter_map(parse_object).collect();
    assert!(objects.len() > 5);
    objects
}

fn count_loaded_objects(network: &TestNetwork, objects: &[String]) -> usize {
    let loaded = network.server.run_script(
        "for kind in map prog; do bpftool $kind | sed -n \"s/^\\([0-9]*\\):.*/$kind \\1/p\"; done",
    );
    objects.iter().filter(|object| loaded.lines().any(|line| line == *object)).count()
}

#[test]
fn a_hundred_restarts_leak_no_bpf_object_and_reset_no_connection() {
    for hook in Hook::ALL {
        let network = TestNetwork::new();
        let service = create_pool_config().start_service(&network.server);
        let mut agent = Agent::protect_service(&service, &hook.format_flags(Action::Drop));
        let load = Load::new(service.get_address())
            .with_keep_alive(20)
            .with_deadline(secs(5))
            .add_phase(100, secs(120))
            .start_load(&network.client);
        let mut objects = Vec::new();
        for _ in 0..100 {
            objects.extend(list_bpf_objects(&agent));
            agent.restart();
        }
        let report = load.stop_sending();
        assert_eq!(report.get_answered_ratio(), 1.0, "{hook}: {report}");
        assert_eq!(fs::read_dir(agent.get_socket_path().parent().unwrap()).unwrap().count(), 1);
        // Accepted sockets reference their inherited filter until they close.
        wait_until("the kernel frees the BPF objects", || {
            count_loaded_objects(&network, &objects) == 0
        });
        agent.run_command("override closed");
        assert!(!is_admitted(&network.client, service.get_address()), "{hook}");
    }
}

#[test]
fn a_restart_in_a_spike_sheds_again_within_a_second() {
    for hook in Hook::ALL {
        let network = TestNetwork::new();
        let service = create_pool_config().start_service(&network.server);
        let mut agent = Agent::protect_service(
            &service,
            &format!("{FIXED_BUDGET} {}", hook.format_flags(Action::Drop)),
        );
        let load = create_spike_load(service.get_address(), CAPACITY, 5.0, secs(5))
            .start_load(&network.client);
        load.sleep_until(secs(1));
        agent.restart();
        assert!(
            poll_until(secs(1), || agent.get_status().get_counters().count_shed() > 0),
            "{hook}: {}",
            agent.get_status()
        );
    }
}

#[test]
fn control_continues_without_descriptors_cpu_or_a_log_reader() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    // The log pipe is full and never read. Without CAP_SYS_NICE the agent cannot raise its
    // priority.
    network.server.run_script("mkfifo log");
    let _reader = network
        .server
        .spawn_process("reader", "sh -c 'exec 3<>log; head -c 65536 /dev/zero >&3; sleep 60'");
    let program = format!(
        "sh -c 'exec \"$@\" 2>log' - setpriv --bounding-set -sys_nice {}",
        quote_argument(programs::get_agent_path())
    );
    let mut agent = Agent::spawn_with_program(
        &network.server,
        &program,
        &format!("--port 8080 --log-shed {FIXED_BUDGET_DROP}"),
    );
    agent.wait_until_attached();
    network.server.run_script(&format!("prlimit --pid {} --nofile=3", agent.get_pid()));
    let _cpu_burners = [(); 4].map(|()| {
        network
            .server
            .spawn_process("cpu-burner", "timeout --foreground 20 sh -c 'while :; do :; done'")
    });

    let capacity = service.measure_capacity(&network.client);
    assert_protected(
        &network,
        service.get_address(),
        capacity,
        "without descriptors, CPU or a log reader",
    );
    agent.send_signal(Signal::TERM);
    assert!(agent.wait_for_exit().success());
}

#[test]
fn control_continues_after_the_log_reader_exits() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    network.server.run_script("mkfifo log");
    let mut reader = network.server.spawn_process("reader", "cat log");
    let mut agent = Agent::spawn_with_program(
        &network.server,
        &format!("sh -c 'exec \"$@\" 2>log' - {}", quote_argument(programs::get_agent_path())),
        "--port 8080 --action drop",
    );
    agent.wait_until_attached();
    reader.kill();
    agent.run_command("override closed");
    sleep(ms(1200));
    assert!(!is_admitted(&network.client, service.get_address()));
}

#[test]
fn an_agent_that_runs_out_of_memory_fails_open() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let mut agent = start_closed_agent(&network, &service, Hook::SocketFilter);
    // Not `--as` as well: beyond that limit, the kernel lets `mprotect` grow a malloc arena.
    network.server.run_script(&format!("prlimit --pid {} --core=0 --data=1", agent.get_pid()));
    // The agent buffers each unfinished request.
    let send_partial_request = |_| {
        let mut client = UnixStream::connect(agent.get_socket_path()).ok()?;
        client.write_all(&[b' '; 200_000]).ok().map(|()| client)
    };
    let _clients: Vec<_> = (0..60).map_while(send_partial_request).collect();
    assert!(!agent.wait_for_exit().success());
    assert!(poll_until(secs(2), || is_admitted(&network.client, service.get_address())));
}

#[test]
fn a_wall_clock_step_affects_no_lease_or_override() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let offset = quote_argument(network.server.write_file("offset", "+0"));
    let library = network.server.run_script("ls /usr/lib/*/faketime/libfaketimeMT.so.1");
    let faketime_prefix = format!(
        "env LD_PRELOAD={} FAKETIME_TIMESTAMP_FILE={offset} FAKETIME_NO_CACHE=1 FAKETIME_DONT_FAKE_MONOTONIC=1",
        library.trim()
    );
    let mut agent = Agent::spawn_with_program(
        &network.server,
        &format!("{faketime_prefix} {}", quote_argument(programs::get_agent_path())),
        "--port 8080 --action drop",
    );
    agent.wait_until_attached();
    let mut days = std::collections::BTreeSet::new();
    for step in ["+400d", "-400d"] {
        agent.run_command("override closed --for 1m");
        network.server.write_file("offset", step);
        sleep(ms(1200));
        assert!(!is_admitted(&network.client, service.get_address()), "{step}");
        agent.run_command("override clear");
        days.extend(agent.run_command("events").lines().map(|line| line[..10].to_owned()));
    }
    assert!(days.len() >= 3, "the clock was not stepped: {days:?}");
}

#[test]
fn a_startup_failure_prints_one_error_and_leaves_nothing_attached() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let (program, directory) = install_public_agent(&network);
    let assert_fails = |before: &str, flags: &str, code, expected: &str| {
        let output = network.server.try_run_script(&format!(
            "{before} {program} run --socket {} {flags}",
            quote_argument(directory.join("s"))
        ));
        assert_eq!(output.code, Some(code), "{output:?}");
        let errors: Vec<_> =
            output.stderr.lines().filter(|line| line.starts_with("error")).collect();
        assert_eq!(errors.len(), 1, "{output:?}");
        assert_contains(errors[0], expected);
        assert!(!directory.join("s").exists());
    };
    assert_fails(&format_unprivileged_prefix(&[]), "--port 8080", 1, "run it as root");
    assert_fails("setarch --uname-2.6", "--port 8080", 1, "upgrade the kernel");
    assert_fails("unshare --time --monotonic 1000", "--port 8080", 1, "time namespace");
    assert_fails("", "--port 8080 --interface eth0 --interface eth9", 1, "no such interface");
    assert_fails("", "--port 8080 --interface lo", 1, "not an Ethernet interface");
    assert_fails("", "--port 8080 --netns /etc/passwd", 1, "cannot enter the network namespace");
    assert_fails("", "--port 8080 --max-wait 250", 2, "with its unit");
    assert_fails("", "--port 8080 --hook socket-filter --action refuse", 2, "can only drop");
    assert_fails("", "--port 8080 --interface eth0 --action respond", 2, "cannot respond");
    assert!(!network.server.run_script("ip link show eth0").contains("xdp"));

    let first = start_closed_agent(&network, &service, Hook::Xdp);
    assert_fails("", "--port 8080", 1, "another connshed agent already protects port 8080");
    assert_fails("", "--port 8081", 1, "--metrics-listen");
    assert_fails("", "--port 8081 --metrics-listen off --interface eth0", 1, "is attached there");
    assert!(!is_admitted(&network.client, service.get_address()), "{}", first.get_status());
}

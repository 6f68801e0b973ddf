//! Malformed, excessive and unprivileged use of the agent's own sockets.

use std::{
    io::{Read, Write},
    net::TcpStream,
    os::unix::{fs::PermissionsExt, net::UnixStream},
};

use crate::support::*;

trait Stream: Read + Write + Send {}

impl<T: Read + Write + Send> Stream for T {}

#[test]
fn no_socket_client_can_exhaust_memory_or_delay_the_control_loop() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    // The data limit is 100 MB, most of which is untouched thread stacks.
    let mut agent = Agent::spawn_with_program(
        &network.server,
        &format!("prlimit --data=100000000 {}", quote_argument(programs::get_agent_path())),
        "--port 8080 --action drop --agent-check 127.0.0.1:9479",
    );
    agent.wait_until_attached();
    agent.run_command("override closed");
    let probes = Load::new(service.get_address())
        .with_deadline(ms(100))
        .add_phase(100, secs(60))
        .start_load(&network.client);

    let tcp =
        |port: u16| Box::new(TcpStream::connect(("127.0.0.1", port)).unwrap()) as Box<dyn Stream>;
    let connectors: [&(dyn Fn() -> Box<dyn Stream> + Sync); 3] =
        [&|| tcp(9478), &|| tcp(9479), &|| {
            Box::new(UnixStream::connect(agent.get_socket_path()).unwrap())
        }];
    let mut random = fastrand::Rng::with_seed(1);
    for connect in connectors {
        let _idle: Vec<_> = network.server.run_closure(|| (0..1000).map(|_| connect()).collect());
        network.server.run_closure(|| {
            let mut stream = connect();
            assert!(
                (0..16_000).any(|_| stream.write_all(&[b'a'; 1 << 16]).is_err()),
                "the agent read 1 GB from one connection"
            );
            for _ in 0..200 {
                let random_bytes: Vec<_> =
                    (0..random.usize(..2000)).map(|_| random.u8(..)).chain(*b"\r\n\r\n").collect();
                let _ = connect().write_all(&random_bytes);
            }
        });
        assert!(agent.get_status().is_shedding());
        assert_eq!(
            network.server.http_get(agent.get_metrics_address(), "/healthz").unwrap().status,
            200
        );
        assert!(agent.count_open_files() < 300, "{}", agent.count_open_files());
    }
    assert_eq!(probes.stop_sending().get_shed_ratio(), 1.0);
}

#[test]
fn an_unprivileged_user_can_neither_control_nor_impersonate_the_agent() {
    let network = TestNetwork::new();
    let service = create_blocking_config().start_service(&network.server);
    let ((program, directory), unprivileged) =
        (install_public_agent(&network), format_unprivileged_prefix(&[]));
    let socket = directory.join("control.sock");
    let listener_script = "const net = require('net'); for (const name of [process.argv[1], '\\0connshed/8080']) net.createServer(() => {}).listen(name)";
    let _impostor = network.server.spawn_process(
        "impostor",
        &format!(
            "{unprivileged} node -e {} {}",
            quote_argument(listener_script),
            quote_argument(&socket)
        ),
    );
    wait_until("the impostor listens", || socket.exists());
    assert_contains(
        &network
            .server
            .run_connshed(&format!("status --socket {}", quote_argument(&socket)))
            .stderr,
        "held by an unprivileged process",
    );

    let mut agent =
        Agent::spawn_with_socket(&network.server, &program, "--port 8080", socket.clone());
    agent.wait_until_attached();
    let try_override = || {
        network.server.try_run_script(&format!(
            "{unprivileged} {program} override closed --socket {}",
            quote_argument(&socket)
        ))
    };
    assert_contains(&try_override().stderr, "run this as root");
    // The agent checks peer credentials in addition to the file's mode.
    std::fs::set_permissions(&socket, PermissionsExt::from_mode(0o666)).unwrap();
    assert_eq!(try_override().code, Some(1));
    assert!(is_admitted(&network.client, service.get_address()));
}

//! The Debian package and the tarball.

use std::{fs, os::unix::net::UnixDatagram};

use serde_json::json;

use crate::deployment::get_dist_path;
use crate::support::*;

/// Returns the capabilities that a unit or drop-in grants, in `setpriv`'s notation.
fn read_capabilities(file: &str) -> Vec<String> {
    let text = fs::read_to_string(get_dist_path("systemd").join(file)).unwrap();
    let names = text
        .lines()
        .filter_map(|line| line.strip_prefix("AmbientCapabilities="))
        .flat_map(str::split_whitespace);
    names.map(|name| name.trim_start_matches("CAP_").to_lowercase()).collect()
}

#[test]
fn the_installed_package_sheds_with_only_the_units_capabilities() {
    let network = TestNetwork::new();
    let (_, root) = install_public_agent(&network);
    let (directory, host) = (quote_argument(&root), &network.server);
    host.run_script(&format!(
        "CONNSHED_BIN={} {} package --output {directory}/out
         mkdir -p {directory}/var/lib/dpkg
         dpkg --root {directory} --log /dev/null --force-depends --force-script-chrootless --install {directory}/out/*.deb
         tar --compare --file {directory}/out/*.tar.gz --directory {directory}",
        quote_argument(programs::get_agent_path()),
        quote_argument(programs::get_xtask_path())
    ));
    assert_contains(
        &host.run_script(&format!("zcat {directory}/usr/share/man/man1/connshed-run.1.gz")),
        "max\\-wait",
    );
    assert_contains(
        &host
            .run_script(&format!("cat {directory}/usr/share/bash-completion/completions/connshed")),
        "--max-wait",
    );
    // The unit refers to /usr/bin/connshed, so an overlay in a private mount namespace provides it.
    let verify = format!(
        "mount -t overlay overlay -o lowerdir={directory}/usr/bin:/usr/bin /usr/bin
         mkdir {directory}/usr/lib/systemd/system/connshed.service.d
         cp {directory}/usr/share/connshed/drop-ins/* {directory}/usr/lib/systemd/system/connshed.service.d
         systemd-analyze verify --man=no {directory}/usr/lib/systemd/system/connshed.service 2>&1"
    );
    let output = host.run_script(&format!("unshare --mount sh -ec {}", quote_argument(verify)));
    assert!(!output.contains("connshed"), "{output}");

    let systemd = UnixDatagram::bind(root.join("notify")).unwrap();
    host.run_script(&format!("chmod 666 {directory}/notify"));
    systemd.set_read_timeout(Some(secs(10))).unwrap();
    let start_agent = |drop_in: Option<&str>, flags: &str| {
        let capabilities: Vec<_> =
            ["connshed.service"].into_iter().chain(drop_in).flat_map(read_capabilities).collect();
        let user = format_unprivileged_prefix(
            &capabilities.iter().map(String::as_str).collect::<Vec<_>>(),
        );
        let mut agent = Agent::spawn_with_socket(
            host,
            &format!("env NOTIFY_SOCKET={directory}/notify {user} {directory}/usr/bin/connshed"),
            flags,
            root.join("control.sock"),
        );
        agent.wait_until_attached();
        agent
    };
    let agent = start_agent(None, &format!("--config {directory}/etc/connshed/connshed.toml"));
    assert_eq!(
        (read_capabilities("connshed.service").len(), &agent.get_status().json["services"]),
        (3, &json!([]))
    );
    for expected in ["READY=1\n", "WATCHDOG=1\n"] {
        let mut message = [0; 64];
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..length], expected.as_bytes());
    }
    // Later notifications are never read, which must not block the agent.
    let service = create_blocking_config().start_service(host);
    fs::write(
        root.join("etc/connshed/connshed.toml"),
        "[[service]]\nport = 8080\nmax-wait = \"250ms\"\naction = \"drop\"\n",
    )
    .unwrap();
    agent.send_signal(Signal::HUP);
    wait_until("the agent loads the service", || agent.get_status().json["services"] != json!([]));
    assert_protected(&network, service.get_address(), CAPACITY, "as an unprivileged user");
    drop(agent);

    let netns = format!("--netns /proc/{}/ns/net", service.get_pid());
    for (drop_in, flags) in [
        (None, "--interface eth0"),
        (None, "--action refuse"),
        (Some("socket-filter.conf"), "--hook socket-filter"),
        (Some("netns.conf"), &netns),
    ] {
        let agent = start_agent(drop_in, &format!("--port 8080 {flags}"));
        agent.run_command("override closed");
        assert!(
            !is_admitted(&network.client, service.get_address()),
            "{flags}: {}",
            agent.get_status()
        );
    }
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn the_package_has_debians_required_files_and_no_lintian_error() {
    let network = TestNetwork::new();
    let output_directory = quote_argument(network.server.create_unique_path("package"));
    let listing = network.server.run_script(&format!(
        "CONNSHED_BIN={} {} package --output {output_directory}
         dpkg-deb --contents {output_directory}/*.deb
         dpkg-deb --ctrl-tarfile {output_directory}/*.deb | tar --list",
        quote_argument(programs::get_agent_path()),
        quote_argument(programs::get_xtask_path())
    ));
    for path in ["doc/connshed/copyright", "doc/connshed/changelog.gz", "./postrm"] {
        assert_contains(&listing, path);
    }
    let lintian = format!("lintian --allow-root --fail-on error {output_directory}/*.deb");
    print_result(network.server.run_script(&lintian));
}

//! Runs the systemd unit, the container image and the Kubernetes sidecar, and `cargo install`.

use std::fs;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};
use socket2::{Domain, Socket, Type};
use tempfile::TempDir;

use crate::support::*;

/// The capacity of the tests' service, in requests a second. Only request accounting sees its queue.
const SERVICE_CAPACITY: f64 = 100.0;

pub fn get_dist_path(name: &str) -> PathBuf {
    programs::get_repository_root().join("agent/dist").join(name)
}

/// Runs a script that needs no test network, and so must not hold the test lock.
#[track_caller]
fn run_host_script(directory: &Path, script: &str) -> String {
    let output = Command::new("sh").args(["-ec", script]).current_dir(directory).output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "`{script}` failed: {stderr}");
    String::from_utf8(output.stdout).unwrap()
}

fn format_service_argument() -> String {
    quote_argument(serde_json::to_string(&SampleConfig::with_pool(4, ms(40))).unwrap())
}

fn get_service_address() -> SocketAddr {
    SocketAddr::new(Family::V4.get_server_address(0), 8080)
}

/// Returns the first service of an agent's `status --json`, or `Null` if the command fails.
fn read_service_status(host: &Namespace, connshed_command: &str) -> Value {
    let output = host.try_run_script(&format!("{connshed_command} status --json"));
    serde_json::from_str::<Value>(&output.stdout).unwrap_or_default()["services"][0].clone()
}

/// Asserts that the agent measures requests, and keeps the service useful at 5 times its capacity.
#[track_caller]
fn assert_overload_is_shed(network: &TestNetwork, connshed_command: &str) {
    let read_status = || read_service_status(&network.server, connshed_command);
    assert!(poll_until(secs(60), || read_status()["state"] == "open"), "{}", read_status());
    assert_eq!(read_status()["conditions"], json!([]));
    let load = Load::new(get_service_address()).add_phase(0.5 * SERVICE_CAPACITY, secs(2));
    let load = load.add_phase(5.0 * SERVICE_CAPACITY, secs(9));
    let report = load.run(&network.client).select_after(secs(7));
    let status = read_status();
    println!("{report}; {}", status["requests"]["completed"]);
    assert_min_goodput(&report, SERVICE_CAPACITY, &status);
    assert!(status["requests"]["completed"].as_u64() > Some(400), "{status}");
}

/// A script that runs as process 1 in its own mount, PID and cgroup namespaces, with a cgroup v2
/// tree at `/sys/fs/cgroup` and an empty `/run`. Dropping it ends everything that it started.
struct Sandbox {
    process: Process,
    _cgroup: Cgroup,
}

impl Sandbox {
    fn start_sandbox(host: &Namespace, script: &str) -> Self {
        let cgroup = Cgroup::create(host);
        let script = format!(
            "mount -t tmpfs tmpfs /sys/fs/cgroup
             mount -t cgroup2 cgroup2 /sys/fs/cgroup
             for directory in /run /var/lib /var/log /var/cache; do mount -t tmpfs tmpfs $directory; done
             {script}"
        );
        let command = format!(
            "{} unshare --cgroup --mount --ipc --pid --mount-proc --kill-child sh -ec {}",
            cgroup.get_wrapper_command(),
            quote_argument(script)
        );
        Self { process: host.spawn_process("sandbox", &command), _cgroup: cgroup }
    }

    /// Returns a command prefix that enters the namespaces of the descendant at `depth`.
    fn format_enter_command(&self, depth: usize) -> String {
        let pid = (0..depth).fold(self.process.get_pid().to_string(), |pid, _| {
            format!("$(pgrep --oldest --parent {pid})")
        });
        format!("nsenter --all --root --wd --target {pid}")
    }
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn the_unit_sheds_an_overload_under_systemd() {
    let network = TestNetwork::new();
    let host = &network.server;
    let application_unit = format!(
        "[Service]\nDynamicUser=yes\nExecStart=/usr/bin/sample-service {}\n",
        format_service_argument()
    );
    host.write_file("app.service", application_unit);
    host.write_file("connshed.toml", "[[service]]\nport = 8080\n");
    // The container has the host's /usr, and starts only the journal and the two services.
    host.run_script(&format!(
        "mkdir -p overlay/bin root/usr root/etc/connshed root/etc/systemd/system
         cp {} overlay/bin/connshed; cp {} overlay/bin/sample-service
         cp {} app.service root/etc/systemd/system; cp connshed.toml root/etc/connshed
         cp -L /etc/os-release root/etc; ln -s usr/bin usr/sbin usr/lib usr/lib64 root
         echo root:x:0:0::/:/bin/sh > root/etc/passwd; echo root:x:0: > root/etc/group
         systemd-id128 new > root/etc/machine-id
         printf '[Unit]\\nWants=connshed.service app.service systemd-journald.service\\n' > root/etc/systemd/system/test.target
         chmod -R a+rX overlay root",
        quote_argument(programs::get_agent_path()),
        quote_argument(programs::get_sample_service_path()),
        quote_argument(get_dist_path("systemd/connshed.service")),
    ));
    let sandbox = Sandbox::start_sandbox(
        host,
        "mount -t overlay overlay -o lowerdir=overlay:/usr root/usr
         export SYSTEMD_NSPAWN_UNIFIED_HIERARCHY=1
         exec systemd-nspawn --directory root --register=no --keep-unit --console=pipe --link-journal=no \
             --resolv-conf=off --timezone=off --tmpfs /usr/lib/systemd/system/sysinit.target.wants \
             --capability=CAP_BPF,CAP_NET_ADMIN,CAP_PERFMON --system-call-filter='bpf pidfd_getfd' \
             --boot -- --unit=test.target",
    );
    let enter = sandbox.format_enter_command(2);
    let connshed = format!("{enter} connshed");
    let run_inside =
        |script: &str| host.run_script(&format!("{enter} sh -ec {}", quote_argument(script)));
    let is_running = || !read_service_status(host, &connshed).is_null();
    assert!(poll_until(secs(30), is_running), "{}", run_inside("journalctl --lines 30"));
    let process_status =
        run_inside("cat /proc/$(systemctl show --value -p MainPID connshed)/status");
    assert_contains(&process_status, "NoNewPrivs:\t1");
    assert!(!process_status.contains("Uid:\t0\t"), "{process_status}");
    assert_overload_is_shed(&network, &connshed);

    // The service gets a new cgroup, and the agent a new setting.
    run_inside(
        "systemctl restart app; echo 'name = \"web\"' >> /etc/connshed/connshed.toml; systemctl reload connshed",
    );
    wait_until("the reload is applied", || read_service_status(host, &connshed)["name"] == "web");
    let read_completed = || read_service_status(host, &connshed)["requests"]["completed"].as_u64();
    let previous_count = read_completed();
    let is_counted = || {
        network.client.http_get(get_service_address(), "/").is_ok()
            && read_completed() > previous_count
    };
    assert!(
        poll_until(secs(10), is_counted),
        "{}",
        run_inside("connshed status; journalctl --lines 20")
    );
    assert_eq!(run_inside("systemctl show --value -p NRestarts connshed"), "0\n");

    // The sandbox hides other users' processes, but the agent still finds a container's.
    let container = Container::start_container(&network, 8080, 80);
    let join_container = quote_argument(
        "mkdir /sys/fs/cgroup/container; echo $$ > /sys/fs/cgroup/container/cgroup.procs
         exec nsenter --net=/proc/self/fd/3 sleep 60",
    );
    let command = format!("{enter} sh -ec {join_container} 3< {}", container.namespace.get_path());
    let _container_process = host.spawn_process("container", &command);
    let has_command = || {
        let conditions = read_service_status(host, &connshed)["conditions"].to_string();
        conditions.contains("own port: `connshed run --port 80 --netns /proc/")
    };
    assert!(poll_until(secs(20), has_command), "{}", run_inside("connshed status"));
    run_inside("nft flush ruleset");

    let drop_ins = [
        ("socket-filter.conf", "hook = \"socket-filter\"".to_owned()),
        (
            "netns.conf",
            "netns = \"/proc/$(systemctl show --value -p MainPID app)/ns/net\"".to_owned(),
        ),
    ];
    for (drop_in, setting) in drop_ins {
        let directory = host.get_directory().join("root/etc/systemd/system/connshed.service.d");
        fs::create_dir_all(&directory).unwrap();
        fs::copy(get_dist_path("systemd").join(drop_in), directory.join("test.conf")).unwrap();
        run_inside(&format!(
            "cat > /etc/connshed/connshed.toml <<END\n[[service]]\nport = 8080\n{setting}\nEND
             systemctl daemon-reload; systemctl restart connshed || ! journalctl --lines 10"
        ));
        assert!(is_admitted(&network.client, get_service_address()), "{drop_in}");
        run_inside("connshed override closed");
        assert!(!is_admitted(&network.client, get_service_address()), "{drop_in}");
        assert_eq!(read_service_status(host, &connshed)["conditions"], json!([]), "{drop_in}");
    }
}

#[test]
fn a_service_can_bind_its_port_again_after_the_agent_has_responded() {
    for set_option in [Socket::set_reuse_address, Socket::set_reuse_port] {
        let network = TestNetwork::new();
        let open_listener = || {
            let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
            set_option(&socket, true)?;
            socket.bind(&SocketAddr::from(([0; 4], 8080)).into())?;
            socket.listen(16).map(|()| socket)
        };
        let listener = network.server.run_closure(open_listener).unwrap();
        let agent = Agent::start_agent(&network.server, "--port 8080 --action respond");
        agent.run_command("override closed");
        assert_eq!(network.client.http_get(get_service_address(), "/").unwrap().status, 503);
        wait_until("the responder's socket is in TIME_WAIT", || {
            !network.server.run_script("ss -Htn state time-wait sport = :8080").is_empty()
        });
        drop(listener);
        network.server.run_closure(open_listener).expect("cannot bind port 8080 again");
    }
}

/// Returns the pod template of the sidecar manifest.
fn read_pod_template() -> Value {
    let to_json = "import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout)";
    let script = format!("/usr/bin/python3 -c '{to_json}' < sidecar.yaml");
    let manifest = run_host_script(&get_dist_path("kubernetes"), &script);
    serde_json::from_str::<Value>(&manifest).unwrap()["spec"]["template"].take()
}

fn iter_strings(array: &Value) -> impl Iterator<Item = &str> {
    array.as_array().unwrap().iter().map(|item| item.as_str().unwrap())
}

/// Returns the container's command and arguments, quoted for the shell.
fn format_container_command(container: &Value) -> String {
    let arguments = iter_strings(&container["command"]).chain(iter_strings(&container["args"]));
    arguments.map(quote_argument).collect::<Vec<_>>().join(" ")
}

#[test]
fn the_sidecar_command_limits_memory_and_restarts_the_agent() {
    let network = TestNetwork::new();
    let host = &network.server;
    let service = create_blocking_config().start_service(host);
    let sidecar = &read_pod_template()["spec"]["initContainers"][0];
    let capabilities: String = iter_strings(&sidecar["securityContext"]["capabilities"]["add"])
        .map(|name| format!(",+{}", name.to_lowercase()))
        .collect();
    let (program, directory) = install_public_agent(&network);
    let socket_flag = format!("--socket {}", quote_argument(directory.join("control.sock")));
    let command = format!(
        "env PATH={}:$PATH setpriv --bounding-set -all{capabilities} {} {socket_flag}",
        quote_argument(&directory),
        format_container_command(sidecar)
    );
    let mut shell = host.spawn_process("sidecar", &command);
    let wait_until_closed = || {
        wait_until("the agent runs", || {
            host.try_run_script(&format!("{program} override closed {socket_flag}")).is_success()
        });
        assert!(!is_admitted(&network.client, service.get_address()));
    };
    wait_until_closed();

    let agent_pid = format!("$(pgrep --parent {} connshed)", shell.get_pid());
    let data_limit =
        host.run_script(&format!("prlimit --pid {agent_pid} --data --output SOFT --noheadings"));
    let memory_limit = sidecar["resources"]["limits"]["memory"].as_str().unwrap();
    let memory_limit = memory_limit.strip_suffix("Mi").unwrap().parse::<u64>().unwrap() << 20;
    assert!(data_limit.trim().parse::<u64>().unwrap() <= memory_limit / 2, "{data_limit}");

    host.run_script(&format!("kill -KILL {agent_pid}"));
    wait_until_closed();
    shell.send_signal(Signal::TERM);
    assert!(shell.wait_for_exit().success());
    assert!(is_admitted(&network.client, service.get_address()));
}

const STORAGE_FLAGS: &str = "--storage-driver vfs --root $PWD/storage --runroot $PWD/runroot";

/// Builds the Dockerfile as `connshed`, and the sample service as `app`, in a new image store.
///
/// The base images are made from this machine's files, so that no image registry is needed. The
/// compiler is this machine's, and does not optimise.
fn build_images() -> TempDir {
    let directory = TempDir::with_prefix("connshed-images-").unwrap();
    let dockerfile = fs::read_to_string(get_dist_path("Dockerfile")).unwrap();
    let base_images: Vec<_> = dockerfile
        .lines()
        .filter_map(|line| line.strip_prefix("FROM ")?.split(' ').next())
        .collect();
    let [build_image, runtime_image] = base_images[..] else { panic!("found {base_images:?}") };
    assert!(build_image.starts_with(concat!("rust:", env!("CARGO_PKG_RUST_VERSION"), "-")));
    let script = format!(
        r#"repository={repository}; sysroot=$(cd "$repository"; rustc --print sysroot)
        cargo_home=${{CARGO_HOME:-$HOME/.cargo}}
        buildah="buildah {STORAGE_FLAGS}"
        commit_image() {{
            name=$1; files=$2; shift 2
            container=$($buildah from scratch)
            $buildah copy --quiet $container $files /
            $buildah config "$@" $container
            $buildah commit --quiet --rm $container $name
        }}
        mkdir -p build/usr build/tmp build/etc/ssl/certs runtime/usr/bin "$repository/target/image"
        ln -s usr/bin usr/lib usr/lib64 build
        cp -a /etc/alternatives build/etc
        cp /etc/ssl/certs/ca-certificates.crt build/etc/ssl/certs
        commit_image {build_image} build --env PATH=/rust/bin:/usr/bin --env CARGO_HOME=/cargo \
            --env CARGO_NET_OFFLINE=true --env CARGO_TARGET_DIR=/target --env CARGO_PROFILE_RELEASE_OPT_LEVEL=0

        cp -L /bin/sh /bin/sleep runtime/usr/bin; ln -s usr/bin runtime
        cp -L --parents $(ldd /bin/sh /bin/sleep {agent} | grep -o '[[:space:]]/[^ ]*' | sort -u) runtime
        commit_image {runtime_image} runtime --env PATH=/usr/bin
        cp {service} runtime/usr/bin/sample-service
        commit_image app runtime --env PATH=/usr/bin --entrypoint '["sample-service"]'

        $buildah build --quiet --pull-never --isolation chroot --tag connshed \
            --volume /usr:/usr:ro --volume "$sysroot":/rust:ro --volume "$cargo_home":/cargo \
            --volume "$repository/target/image":/target \
            --ignorefile "$repository/agent/dist/Dockerfile.dockerignore" \
            --file "$repository/agent/dist/Dockerfile" "$repository""#,
        repository = quote_argument(programs::get_repository_root()),
        agent = quote_argument(programs::get_agent_path()),
        service = quote_argument(programs::get_sample_service_path()),
    );
    run_host_script(directory.path(), &script);
    directory
}

/// Translates the sidecar's security context and volumes into flags for `podman run`.
fn format_podman_flags(pod: &Value) -> String {
    let sidecar = &pod["initContainers"][0];
    let context = &sidecar["securityContext"];
    let mut flags = vec![
        format!("--user={}", context["runAsUser"]),
        format!("--read-only={} --read-only-tmpfs=false", context["readOnlyRootFilesystem"]),
        format!(
            "--security-opt=no-new-privileges={}",
            context["allowPrivilegeEscalation"] == false
        ),
    ];
    for key in ["drop", "add"] {
        flags.extend(
            iter_strings(&context["capabilities"][key]).map(|name| format!("--cap-{key}={name}")),
        );
    }
    for mount in sidecar["volumeMounts"].as_array().unwrap() {
        let volumes = pod["volumes"].as_array().unwrap();
        let volume = volumes.iter().find(|volume| volume["name"] == mount["name"]).unwrap();
        let (path, mode) =
            (&mount["mountPath"], if mount["readOnly"] == true { "ro" } else { "rw" });
        flags.push(match volume["hostPath"]["path"].as_str() {
            Some(host_path) => format!("--volume={host_path}:{path}:{mode}"),
            None => format!("--tmpfs={path}"),
        });
    }
    flags.join(" ")
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn the_image_sheds_for_a_neighbouring_container_with_the_manifests_privileges() {
    let images = build_images();
    let pod = &read_pod_template()["spec"];
    let network = TestNetwork::new();
    let storage_flags = STORAGE_FLAGS.replace("$PWD", &quote_argument(images.path()));
    let podman = format!(
        "podman {storage_flags} --runtime runc --cgroup-manager cgroupfs --events-backend none"
    );
    // Both containers join the test network's server, as a pod's containers join its namespace.
    // Kubernetes applies no seccomp profile by default.
    let run = format!(
        "{podman} run --pull never --network host --cgroupns private --pids-limit -1 --ulimit host --security-opt seccomp=unconfined"
    );
    let script = format!(
        "mount -t tmpfs tmpfs /dev/shm
         {run} --detach --name app app {}
         {run} --name connshed --entrypoint '' {} connshed {}",
        format_service_argument(),
        format_podman_flags(pod),
        format_container_command(&pod["initContainers"][0])
    );
    let sandbox = Sandbox::start_sandbox(&network.server, &script);
    let enter = sandbox.format_enter_command(1);
    assert_overload_is_shed(&network, &format!("{enter} {podman} exec connshed connshed"));
}

#[test]
#[ignore = "run by `cargo xtask test --full`"]
fn cargo_install_from_git_protects_a_service() {
    let directory = TempDir::with_prefix("connshed-install-").unwrap();
    let repository = quote_argument(programs::get_repository_root());
    run_host_script(
        directory.path(),
        &format!("cargo install --locked --debug --git file://{repository} --root . connshed"),
    );
    let network = TestNetwork::new();
    let _service = SampleConfig::with_pool(4, ms(40)).start_service(&network.server);
    let program = quote_argument(directory.path().join("bin/connshed"));
    let agent = Agent::spawn_with_program(&network.server, &program, "--port 8080");
    let socket = quote_argument(agent.get_socket_path());
    assert_overload_is_shed(
        &network,
        &format!("sh -c '\"$0\" \"$2\" \"$3\" --socket \"$1\"' {program} {socket}"),
    );
}

//! PostgreSQL and PgBouncer, on the loopback address of a stack's namespace.

use std::net::{Ipv4Addr, SocketAddr};

use super::{Service, StackOptions};
use crate::{Namespace, quote_argument, wait_until};

pub const POSTGRES_PORT: u16 = 5432;
pub const PGBOUNCER_PORT: u16 = 6432;
/// PostgreSQL and PgBouncer both refuse to run as root.
const AS_POSTGRES_USER: &str = "setpriv --reuid postgres --regid postgres --clear-groups";

pub fn start_postgres(host: &Namespace) -> Service {
    // Debian installs the server's programs outside `PATH`, in one directory for each version.
    let initdb = host.run_script("ls -v /usr/lib/postgresql/*/bin/initdb | tail -n 1");
    let bin = initdb.trim().strip_suffix("/initdb");
    let bin = bin.expect("PostgreSQL is not installed; `cargo xtask test` installs it");
    let data_directory = quote_argument(host.create_unique_path("postgres"));
    host.run_script(&format!(
        "install -d -o postgres {data_directory}
         {AS_POSTGRES_USER} {bin}/initdb --no-sync --no-locale --auth trust {data_directory}"
    ));
    // A private IPC namespace frees the System V segment that a killed server cannot remove.
    let command = format!(
        "unshare --ipc {AS_POSTGRES_USER} {bin}/postgres -D {data_directory} -p {POSTGRES_PORT} \
         -h 127.0.0.1 -k '' -c dynamic_shared_memory_type=mmap"
    );
    let service =
        Service::start_process(host, "postgres", &command, get_loopback_address(POSTGRES_PORT));
    wait_until("PostgreSQL accepts connections", || service.read_log().contains("ready to accept"));
    service
}

pub fn start_pgbouncer(host: &Namespace, options: StackOptions) -> Service {
    host.run_script("psql --host 127.0.0.1 --username postgres --command 'CREATE ROLE app LOGIN'");
    // Copied, because the `postgres` user may be unable to read the repository.
    let config = include_str!("../../fixtures/pgbouncer.ini");
    let config = config
        .replace("@POOL_SIZE@", &options.pool_size.to_string())
        .replace("@SERVICE_TIME@", &options.service_time.as_secs_f64().to_string());
    host.write_file("pgbouncer.ini", config);
    host.write_file("pgbouncer-users.txt", "\"postgres\" \"\"\n");
    let command = format!("{AS_POSTGRES_USER} pgbouncer pgbouncer.ini");
    Service::start_process(host, "pgbouncer", &command, get_loopback_address(PGBOUNCER_PORT))
}

pub fn get_loopback_address(port: u16) -> SocketAddr {
    (Ipv4Addr::LOCALHOST, port).into()
}

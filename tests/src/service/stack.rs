//! Real servers from Debian, each running a small application from `tests/fixtures`.
//!
//! The applications read `POOL_SIZE`, `SERVICE_TIME_MS` and, for TLS, `TLS_CERTIFICATE` and
//! `TLS_KEY` from the environment.

use std::net::SocketAddr;
use std::time::Duration;

use super::database::{
    PGBOUNCER_PORT, POSTGRES_PORT, get_loopback_address, start_pgbouncer, start_postgres,
};
use super::{Proxy, Service, get_fixture_path};
use crate::{
    Certificate, Family, Load, Namespace, TlsVersion, ms, programs, quote_argument, wait_until,
};

const PORT: u16 = 8080;
const PHP_FPM_PORT: u16 = 9000;
const SCRAPE_FLAG: &str = "--scrape http://127.0.0.1:9080/metrics";
const JAVA_LIBRARIES: [&str; 6] = [
    "tomcat10-embed-core",
    "jakarta-annotation-api",
    "HikariCP",
    "postgresql",
    "slf4j-api",
    "slf4j-nop",
];

/// Each listens on port 8080. The HTTP servers answer `/health` without using their pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stack {
    /// Sync workers.
    Gunicorn,
    /// `net/http` with a `database/sql` pool, exported by client_golang. Supports TLS.
    GoPostgres,
    /// The same program with no connection limit, behind a PgBouncer pool.
    GoPgBouncer,
    /// The same with one login for each request. Logins queue for a slow `auth_query`.
    GoPgBouncerLogin,
    /// A thread pool, with the control app.
    Puma,
    /// HTTP/1.1 and WebSockets, with an in-process pool. Supports TLS.
    Node,
    /// The same application over cleartext HTTP/2. It exports its queue length.
    NodeHttp2,
    /// The same pool behind a line-based protocol that is not HTTP.
    NodeLineProtocol,
    /// Uvicorn, with a semaphore as the pool.
    FastApi,
    /// Embedded Tomcat with a HikariCP pool, exported on port 9080 and on its own port.
    Tomcat,
    /// `uwsgi --http`: an HTTP router process in front of the workers.
    Uwsgi,
    /// nginx in front of PHP-FPM. Supports TLS.
    NginxPhpFpm,
    /// Redis, which has no pool.
    Redis,
}

#[derive(Clone, Copy, Debug)]
pub struct StackOptions {
    pub pool_size: usize,
    /// How long a request holds one slot of the pool.
    pub service_time: Duration,
    pub uses_tls: bool,
}

impl Stack {
    /// Starts the stack with a capacity of 400 to 500 requests a second.
    #[track_caller]
    pub fn start_service(self, host: &Namespace) -> Service {
        let (pool_size, service_time) = match self {
            Self::Gunicorn => (4, ms(10)),
            Self::Puma => (5, ms(10)),
            _ => (10, ms(20)),
        };
        self.start_with_options(host, StackOptions { pool_size, service_time, uses_tls: false })
    }

    #[track_caller]
    pub fn start_with_options(self, host: &Namespace, options: StackOptions) -> Service {
        let backends = self.start_backends(host, options);
        let address = SocketAddr::new(Family::V4.get_server_address(0), PORT);
        let mut service = self.start_server(host, options, address);
        service.signal_flags = self.get_signal_flags(options);
        service.stack_options = Some(options);
        service._backends = backends;

        // Workers and database connections become ready some time after the listener.
        let probe = Load::new(address).add_burst(1).with_tls(options.get_tls_version());
        let probe = match self {
            Self::NodeHttp2 => probe.without_request(),
            Self::NodeLineProtocol | Self::Redis => probe.with_command("PING"),
            _ => probe,
        };
        wait_until(&format!("{self:?} responds"), || probe.run(host).get_answered_ratio() == 1.0);
        service
    }

    fn start_backends(self, host: &Namespace, options: StackOptions) -> Vec<Service> {
        match self {
            Self::GoPostgres | Self::Tomcat => vec![start_postgres(host)],
            Self::GoPgBouncer | Self::GoPgBouncerLogin => {
                vec![start_postgres(host), start_pgbouncer(host, options)]
            }
            Self::NginxPhpFpm => vec![start_php_fpm(host, options)],
            _ => Vec::new(),
        }
    }

    #[track_caller]
    fn start_server(self, host: &Namespace, options: StackOptions, address: SocketAddr) -> Service {
        let (pool_size, fixtures) = (options.pool_size, quote_argument(get_fixture_path("")));
        let format_go_command = |flags| {
            ("go", format!("{} {flags}", quote_argument(programs::build_go_fixture("service"))))
        };
        let format_node_command =
            |protocol| ("node", format!("node {fixtures}service.js {protocol}"));
        let (name, command) = match self {
            Self::Gunicorn => (
                "gunicorn",
                format!(
                    "gunicorn --workers {pool_size} --preload --bind '[::]:{PORT}' \
                     --pythonpath {fixtures} wsgi_app:app"
                ),
            ),
            Self::GoPostgres => {
                format_go_command(format!("-database-port {POSTGRES_PORT} -max-open {pool_size}"))
            }
            Self::GoPgBouncer => format_go_command(format!("-database-port {PGBOUNCER_PORT}")),
            Self::GoPgBouncerLogin => format_go_command(format!(
                "-database-port {PGBOUNCER_PORT} -user app -max-idle 0 -query 'SELECT 1'"
            )),
            Self::Puma => ("puma", format!("puma -C {fixtures}puma.rb {fixtures}puma.ru")),
            Self::Node => format_node_command("http1"),
            Self::NodeHttp2 => format_node_command("http2"),
            Self::NodeLineProtocol => format_node_command("line"),
            Self::FastApi => (
                "uvicorn",
                format!(
                    "/usr/bin/python3 -m uvicorn --host 0.0.0.0 --port {PORT} --no-access-log \
                     --app-dir {fixtures} fastapi_app:app"
                ),
            ),
            Self::Tomcat => ("tomcat", build_tomcat_command(host)),
            Self::Uwsgi => (
                "uwsgi",
                format!(
                    "uwsgi --plugins http,python3 --http :{PORT} --master --processes {pool_size} \
                     --disable-logging --wsgi-file {fixtures}wsgi_app.py --callable app"
                ),
            ),
            Self::NginxPhpFpm => {
                return Proxy::Nginx.start_proxy(
                    host,
                    &create_nginx_config(host, options),
                    address,
                );
            }
            Self::Redis => {
                ("redis", format!("redis-server --port {PORT} --protected-mode no --save ''"))
            }
        };
        Service::start_process(
            host,
            name,
            &format!("{} {command}", options.format_env(host)),
            address,
        )
    }

    /// Returns the agent flags that name this stack's queue signals.
    fn get_signal_flags(self, options: StackOptions) -> String {
        match self {
            Self::GoPostgres | Self::Tomcat | Self::NodeHttp2 => SCRAPE_FLAG.into(),
            Self::GoPgBouncer | Self::GoPgBouncerLogin => {
                format!("--pgbouncer postgres://postgres@127.0.0.1:{PGBOUNCER_PORT}/pgbouncer")
            }
            Self::Puma => "--scrape http://127.0.0.1:9293/stats".into(),
            Self::Node => format!("--max-in-flight {}", options.pool_size),
            _ => String::new(),
        }
    }
}

impl StackOptions {
    /// Returns the requests a second that the pool allows, ignoring all overhead.
    pub fn get_nominal_capacity(self) -> f64 {
        self.pool_size as f64 / self.service_time.as_secs_f64()
    }

    /// Returns the TLS version for a client that does not care which it uses.
    pub(super) fn get_tls_version(self) -> Option<TlsVersion> {
        self.uses_tls.then_some(TlsVersion::V1_3)
    }

    /// Returns an `env` command prefix that passes these options to an application.
    fn format_env(self, host: &Namespace) -> String {
        let mut command = format!(
            "env PYTHONDONTWRITEBYTECODE=1 POOL_SIZE={} SERVICE_TIME_MS={}",
            self.pool_size,
            self.service_time.as_millis()
        );
        if self.uses_tls {
            let Certificate { certificate_path, key_path } = Certificate::get_or_create(host);
            command += &format!(
                " TLS_CERTIFICATE={} TLS_KEY={}",
                quote_argument(certificate_path),
                quote_argument(key_path)
            );
        }
        command
    }
}

fn build_tomcat_command(host: &Namespace) -> String {
    let libraries = JAVA_LIBRARIES.map(|name| format!("/usr/share/java/{name}.jar")).join(":");
    let classes = programs::build_java_fixture("TomcatService", &libraries);
    // The optimizing JIT compiler would occupy the server's only core during measurements.
    format!(
        "java -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -XX:-UsePerfData -cp {}:{libraries} \
         TomcatService {}",
        quote_argument(classes),
        quote_argument(host.create_unique_path("tomcat"))
    )
}

fn start_php_fpm(host: &Namespace, options: StackOptions) -> Service {
    // Copied, because the `www-data` user may be unable to read the repository.
    host.write_file("index.php", include_str!("../../fixtures/index.php"));
    let binary = host.run_script("ls -v /usr/sbin/php-fpm* | tail -n 1");
    // PHP-FPM leaves its process group with `setsid`. A PID namespace ends it with its parent.
    let command = format!(
        "{} unshare --pid --kill-child {} --nodaemonize --no-php-ini --force-stderr --fpm-config {}",
        options.format_env(host),
        binary.trim(),
        quote_argument(get_fixture_path("php-fpm.conf"))
    );
    Service::start_process(host, "php-fpm", &command, get_loopback_address(PHP_FPM_PORT))
}

fn create_nginx_config(host: &Namespace, options: StackOptions) -> String {
    Certificate::get_or_create(host);
    include_str!("../../fixtures/nginx-php.conf")
        .replace("@DIRECTORY@", &host.get_directory().to_string_lossy())
        .replace("@LISTEN_OPTIONS@", if options.uses_tls { "ssl" } else { "" })
}

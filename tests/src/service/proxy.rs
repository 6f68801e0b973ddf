//! Starts nginx, HAProxy or Caddy from the text of a configuration.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use super::{Service, get_fixture_path};
use crate::{Action, Family, Namespace, programs, quote_argument};

/// The backends that the stock configurations and the recipes name, one on each line.
const EXAMPLE_BACKENDS: [&str; 3] = ["192.0.2.11:8080", "192.0.2.12:8080", "192.0.2.13:8080"];
/// The address from which the HAProxy recipes send health checks.
const EXAMPLE_HEALTH_CHECK_SOURCE: &str = "192.0.2.2";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    Nginx,
    HaProxy,
    Caddy,
}

/// A load balancer configuration for up to three backends, which listens on port 80.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProxyConfig {
    /// Debian's default settings.
    Stock,
    /// Debian's default settings with nginx's `keepalive` or HAProxy's `http-reuse always`.
    StockWithReuse,
    /// The shipped recipe for agents that use this action.
    Recipe(Action),
}

impl Proxy {
    /// The proxies that have a stock configuration and a recipe for every action.
    pub const NGINX_AND_HAPROXY: [Self; 2] = [Self::Nginx, Self::HaProxy];
    /// Where a client in the proxy's namespace reaches a [`ProxyConfig`].
    pub const ADDRESS: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::LOCALHOST), 80);

    pub fn get_name(self) -> &'static str {
        match self {
            Self::Nginx => "nginx",
            Self::HaProxy => "haproxy",
            Self::Caddy => "caddy",
        }
    }

    /// Returns the address that replaces the recipes' health check source.
    pub fn get_health_check_source() -> IpAddr {
        Family::V4.get_source_address(0xfe00)
    }

    /// Starts a load balancer. With `host` as the client namespace, the backends are across the link.
    #[track_caller]
    pub fn start_balancer(
        self,
        host: &Namespace,
        config: ProxyConfig,
        backends: &[SocketAddr],
    ) -> Service {
        self.start_proxy(host, &self.render_config(config, backends), Self::ADDRESS)
    }

    /// Returns the text of `config` with `backends` in place of the example addresses.
    #[track_caller]
    pub fn render_config(self, config: ProxyConfig, backends: &[SocketAddr]) -> String {
        let name = self.get_name();
        let path = match config {
            ProxyConfig::Stock | ProxyConfig::StockWithReuse => {
                get_fixture_path("stock").join(name)
            }
            ProxyConfig::Recipe(action) => {
                programs::get_repository_root().join(format!("agent/dist/recipes/{name}-{action}"))
            }
        };
        let path = path.with_extension(match self {
            Self::Nginx => "conf",
            Self::HaProxy => "cfg",
            Self::Caddy => "caddyfile",
        });
        let mut text = fs::read_to_string(&path)
            .unwrap_or_else(|error| panic!("cannot read {}: {error}", path.display()));
        if config == ProxyConfig::StockWithReuse {
            text = text.replace("#reuse: ", "");
        }
        let health_check_source = Self::get_health_check_source().to_string();
        substitute_backends(
            &text.replace(EXAMPLE_HEALTH_CHECK_SOURCE, &health_check_source),
            backends,
        )
    }

    /// Runs the proxy from `PATH` with the configuration text `config`, which listens on `address`.
    #[track_caller]
    pub fn start_proxy(self, host: &Namespace, config: &str, address: SocketAddr) -> Service {
        self.start_program(self.get_name(), host, config, address)
    }

    /// Like [`start`](Self::start), with the executable `program`.
    #[track_caller]
    pub fn start_program(
        self,
        program: &str,
        host: &Namespace,
        config: &str,
        address: SocketAddr,
    ) -> Service {
        // Logs, PID files and state go to the scratch directory.
        let prefix = format!("{}-", host.create_unique_path(self.get_name()).display());
        let config = config.replace("/var/log/nginx/", &prefix).replace("/run/", &prefix);
        let (program, path) = (
            quote_argument(program),
            quote_argument(host.write_file(format!("{prefix}config"), config)),
        );
        let command = match self {
            Self::Nginx => format!("{program} -e stderr -g 'daemon off;' -c {path}"),
            Self::HaProxy => format!("{program} -db -f {path}"),
            Self::Caddy => format!(
                "env XDG_CONFIG_HOME={0} XDG_DATA_HOME={0} {program} run --adapter caddyfile --config {path}",
                quote_argument(host.get_directory())
            ),
        };
        Service::start_process(host, self.get_name(), &command, address)
    }
}

/// Replaces the example backends with `backends`, and removes the lines of unused examples.
fn substitute_backends(config: &str, backends: &[SocketAddr]) -> String {
    let (count, max_count) = (backends.len(), EXAMPLE_BACKENDS.len());
    assert!(count <= max_count, "expected at most {max_count} backends, got {count}");
    let substitute_line =
        |line: &str| match EXAMPLE_BACKENDS.iter().position(|example| line.contains(example)) {
            Some(index) => {
                Some(line.replace(EXAMPLE_BACKENDS[index], &backends.get(index)?.to_string()))
            }
            None => Some(line.to_owned()),
        };
    config.split_inclusive('\n').filter_map(substitute_line).collect()
}

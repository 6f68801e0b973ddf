//! The settings of one protected service.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use clap::{ArgAction, Args, ValueEnum};
use connshed_common::{
    policy::{CLASSES, EXEMPT},
    route::Hook,
};
use ipnet::IpNet;

use super::{
    Endpoint, PgBouncerUrl, SourceSettings, SourceUrl,
    entries::{KeyError, Validate},
    selector::SelectorText,
    values::{self, Class, MaxWait},
};
use crate::units::Rate;

/// The classes that every service has, in BPF class index order.
const BUILT_IN_CLASSES: [&str; 2] = ["ordinary", "exempt"];
const MAX_CLASSES: usize = CLASSES - BUILT_IN_CLASSES.len();
/// Ordinary traffic keeps the rest, so that no class can starve it.
const MAX_RESERVED_PERCENT: u32 = 95;
const MAX_NETWORKS: usize = 1024;
const MAX_INTERFACES: usize = 64;

#[derive(Args, Clone, Debug, PartialEq)]
#[command(next_help_heading = "Service")]
pub struct Service {
    /// The TCP port to protect, over IPv4 and IPv6
    #[arg(long, value_name = "N", value_parser = values::parse_port)]
    pub port: u16,
    /// The service's name in status, metrics and the log [default: the port]
    #[arg(long, value_parser = values::parse_name)]
    pub name: Option<String>,
    /// Protect only this local address
    #[arg(long, value_name = "IP", value_parser = values::parse_local_address)]
    pub address: Option<IpAddr>,
    /// The service's network namespace, such as /proc/PID/ns/net
    #[arg(long, value_name = "PATH")]
    pub netns: Option<PathBuf>,
    /// Shed in XDP on this interface (repeatable)
    #[arg(long, value_name = "NAME", value_delimiter = ',')]
    pub interface: Vec<String>,
    /// Where to shed; auto is xdp with --interface, and sk-lookup without
    #[arg(long, default_value = "auto", ignore_case = true)]
    hook: HookChoice,
    /// Discard the SYN, answer with a TCP reset, or answer with an HTTP 503; auto answers 503 on a
    /// plain HTTP/1 port when that serves clients better than a retransmission, and otherwise drops
    #[arg(long, default_value = "auto", ignore_case = true)]
    pub action: Action,
    /// Also delay new requests on kept-alive connections while the service is over its limit
    #[arg(long, value_name = "BOOL", default_value = "false", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", action = ArgAction::Set, value_parser = values::parse_bool)]
    pub delay_requests: bool,
    /// Shed nothing, and count what would be shed
    #[arg(long, value_name = "BOOL", default_value = "false", num_args = 0..=1, require_equals = true)]
    #[arg(default_missing_value = "true", action = ArgAction::Set, value_parser = values::parse_bool)]
    pub dry_run: bool,

    /// The waiting budget: shedding starts when a growing queue passes it; auto follows the clients'
    /// measured timeout
    #[arg(long, value_name = "auto|D", default_value = "auto", help_heading = "Thresholds")]
    pub max_wait: MaxWait,
    /// Shedding ends once the wait stays below this [default: half of max-wait]
    #[arg(long, value_name = "D", value_parser = values::parse_wait, help_heading = "Thresholds")]
    pub resume_wait: Option<Duration>,
    /// Also shed past this queue depth
    #[arg(long, value_name = "N", value_parser = values::parse_count, help_heading = "Thresholds")]
    pub max_queue: Option<u32>,
    /// The number of requests that the service works on at once [default: estimated]
    #[arg(long, value_name = "N", value_parser = values::parse_count, help_heading = "Thresholds")]
    pub max_in_flight: Option<u32>,
    /// The floor, in new connections a second [default: 3% of capacity, and about 1 at least]
    #[arg(long, value_name = "N", value_parser = values::parse_rate, help_heading = "Thresholds")]
    pub min_rate: Option<Rate>,
    /// The hard ceiling, in new connections a second
    #[arg(long, value_name = "N", value_parser = values::parse_rate, help_heading = "Thresholds")]
    pub max_rate: Option<Rate>,

    /// The service's Prometheus, OpenMetrics or JSON endpoint
    #[arg(long, value_name = "URL", help_heading = "Signals")]
    scrape: Option<Endpoint>,
    /// Read PgBouncer's SHOW POOLS, such as postgres://stats@127.0.0.1:6432/pgbouncer
    #[arg(long, value_name = "URL", help_heading = "Signals")]
    pgbouncer: Option<PgBouncerUrl>,
    /// The queue depth to read there, such as jobs_waiting{queue="web"} [default: detected]
    #[arg(long, value_name = "SELECTOR", help_heading = "Signals")]
    depth_metric: Option<SelectorText>,
    /// The wait to read there [default: detected]
    #[arg(long, value_name = "SELECTOR", help_heading = "Signals")]
    wait_metric: Option<SelectorText>,
    /// The service's own count of useful work, for top and /metrics
    #[arg(long, value_name = "SELECTOR", help_heading = "Signals")]
    completed_metric: Option<SelectorText>,
    /// A file that holds user:password or a bearer token
    #[arg(long, value_name = "FILE", help_heading = "Signals")]
    credentials_file: Option<PathBuf>,
    /// The certificates to trust for HTTPS, in place of the system's
    #[arg(long, value_name = "FILE", help_heading = "Signals")]
    ca_file: Option<PathBuf>,

    /// Health checkers and admins, admitted first up to exempt-rate (repeatable)
    #[arg(long, value_name = "CIDR", value_delimiter = ',', value_parser = values::parse_network, help_heading = "Priority")]
    exempt: Vec<IpNet>,
    /// The exempt sources' allowance, in new connections a second
    #[arg(long, value_name = "N", default_value = "20", value_parser = values::parse_rate, help_heading = "Priority")]
    exempt_rate: Rate,
    /// Reserve a share of the admit rate, such as paid=40%:192.0.2.0/24 (up to four)
    #[arg(long, value_name = "NAME=SHARE%:CIDR[,CIDR]", help_heading = "Priority")]
    class: Vec<Class>,
    /// Report a weight to HAProxy's agent-check on this address
    #[arg(long, value_name = "ADDR", value_parser = values::parse_socket_address, help_heading = "Priority")]
    pub agent_check: Option<SocketAddr>,
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq)]
enum HookChoice {
    Auto,
    Xdp,
    SocketFilter,
    SkLookup,
}

pub fn get_hook_name(hook: Hook) -> &'static str {
    match hook {
        Hook::Xdp => "xdp",
        Hook::SocketFilter => "socket-filter",
        Hook::SkLookup => "sk-lookup",
    }
}

#[derive(ValueEnum, Clone, Copy, Debug, PartialEq)]
pub enum Action {
    Auto,
    Drop,
    Refuse,
    Respond,
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.to_possible_value().ok_or(fmt::Error)?.get_name().fmt(f)
    }
}

/// Identifies a service across reloads.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ServiceId {
    pub port: u16,
    pub address: Option<IpAddr>,
    pub netns: Option<PathBuf>,
}

impl ServiceId {
    /// The config keys of these fields.
    pub const KEYS: [&str; 3] = ["port", "address", "netns"];

    pub(super) fn overlaps_with(&self, other: &Self) -> bool {
        self.port == other.port
            && self.netns == other.netns
            && self.address.zip(other.address).is_none_or(|(a, b)| a == b)
    }

    /// Whether a connection to `local` belongs to this service.
    pub fn matches_local_address(&self, local: SocketAddr) -> bool {
        local.port() == self.port
            && self.address.is_none_or(|address| address == local.ip().to_canonical())
    }
}

impl Service {
    /// The keys whose values can contain passwords and tokens.
    pub const SECRET_KEYS: [&str; 5] =
        ["scrape", "pgbouncer", "depth-metric", "wait-metric", "completed-metric"];

    /// The value of one of the [`Self::SECRET_KEYS`], without its secrets.
    pub fn get_redacted_value(&self, key: &str) -> Option<String> {
        let format_selector = |text: &SelectorText| text.to_selector().to_string();
        match key {
            "scrape" => self.scrape.as_ref().map(Endpoint::to_string),
            "pgbouncer" => self.pgbouncer.as_ref().map(PgBouncerUrl::to_string),
            "depth-metric" => self.depth_metric.as_ref().map(format_selector),
            "wait-metric" => self.wait_metric.as_ref().map(format_selector),
            "completed-metric" => self.completed_metric.as_ref().map(format_selector),
            _ => None,
        }
    }

    pub fn get_id(&self) -> ServiceId {
        ServiceId { port: self.port, address: self.address, netns: self.netns.clone() }
    }

    pub fn get_name(&self) -> String {
        self.name.clone().unwrap_or_else(|| {
            let local_address = self
                .address
                .map_or(self.port.to_string(), |ip| SocketAddr::new(ip, self.port).to_string());
            match &self.netns {
                Some(path) => format!("{local_address}@{}", path.to_string_lossy().escape_debug()),
                None => local_address,
            }
        })
    }

    /// Resolves `auto`. XDP is the cheapest hook, but it is opt-in because attaching it resets many
    /// NICs.
    pub fn get_hook(&self) -> Hook {
        match self.hook {
            HookChoice::Auto if self.interface.is_empty() => Hook::SkLookup,
            HookChoice::Auto | HookChoice::Xdp => Hook::Xdp,
            HookChoice::SocketFilter => Hook::SocketFilter,
            HookChoice::SkLookup => Hook::SkLookup,
        }
    }

    /// Whether `scrape` or `pgbouncer` is set.
    pub fn has_source(&self) -> bool {
        self.scrape.is_some() || self.pgbouncer.is_some()
    }

    pub fn get_source_settings(&self) -> Option<SourceSettings> {
        let url = self
            .scrape
            .clone()
            .map(SourceUrl::Scrape)
            .or(self.pgbouncer.clone().map(SourceUrl::PgBouncer))?;
        Some(SourceSettings {
            url,
            credentials_file: self.credentials_file.clone(),
            ca_file: self.ca_file.clone(),
            depth_metric: self.depth_metric.clone(),
            wait_metric: self.wait_metric.clone(),
            completed_metric: self.completed_metric.clone(),
        })
    }

    /// `exempt-rate`, capped at half of `max-rate`, or `None` if `exempt` is empty.
    pub fn get_exempt_rate(&self) -> Option<Rate> {
        let rate =
            self.max_rate.map_or(self.exempt_rate, |max| self.exempt_rate.min(max.scale_by(0.5)));
        (!self.exempt.is_empty()).then_some(rate)
    }

    /// The BPF class index and name of each class in use.
    pub fn iter_class_names(&self) -> impl Iterator<Item = (usize, &str)> {
        let named = self.class.iter().map(|class| class.name.as_str());
        BUILT_IN_CLASSES
            .into_iter()
            .chain(named)
            .enumerate()
            .filter(|&(index, _)| index != EXEMPT || !self.exempt.is_empty())
    }

    /// The BPF class index of each named class, and its fraction of the admit rate.
    pub fn iter_class_shares(&self) -> impl Iterator<Item = (usize, f64)> {
        (BUILT_IN_CLASSES.len()..)
            .zip(self.class.iter().map(|class| f64::from(class.percent) / 100.0))
    }

    /// Each listed network and its BPF class index.
    pub fn iter_class_networks(&self) -> impl Iterator<Item = (IpNet, usize)> {
        let lists =
            std::iter::once(&*self.exempt).chain(self.class.iter().map(|class| &*class.networks));
        lists
            .zip(EXEMPT..)
            .flat_map(|(networks, index)| networks.iter().map(move |&network| (network, index)))
    }
}

impl Validate for Service {
    fn validate_constraints(&self) -> Result<(), KeyError> {
        self.validate_hook()?;
        reject_if(
            self.resume_wait.zip(self.max_wait.0).is_some_and(|(resume, max)| resume >= max),
            "resume-wait",
            "resume-wait must be shorter than max-wait",
        )?;
        reject_if(
            self.min_rate.zip(self.max_rate).is_some_and(|(min, max)| min > max),
            "min-rate",
            "min-rate must not be above max-rate",
        )?;
        self.validate_source()?;
        self.validate_classes()
    }
}

impl Service {
    fn validate_hook(&self) -> Result<(), KeyError> {
        let (key, message) = match (self.get_hook(), self.interface.len(), self.action) {
            (Hook::Xdp, 0, _) => {
                ("hook", "the xdp hook needs an interface; name one, such as eth0")
            }
            (Hook::SocketFilter | Hook::SkLookup, 1.., _) => {
                ("interface", "only the xdp hook takes an interface; remove interface or hook")
            }
            (_, count, _) if count > MAX_INTERFACES => {
                ("interface", &*format!("{count} interfaces exceed the limit of {MAX_INTERFACES}"))
            }
            (Hook::SocketFilter, _, Action::Refuse) => (
                "action",
                "the socket-filter hook can only drop; to refuse, use the sk-lookup or xdp hook",
            ),
            (hook @ (Hook::Xdp | Hook::SocketFilter), _, Action::Respond) => (
                "action",
                &*format!(
                    "the {} hook cannot respond; use the sk-lookup hook",
                    get_hook_name(hook)
                ),
            ),
            _ => return Ok(()),
        };
        Err(KeyError::new(key, message))
    }

    fn validate_source(&self) -> Result<(), KeyError> {
        let has_both = self.scrape.is_some() && self.pgbouncer.is_some();
        reject_if(has_both, "pgbouncer", "a service has one source; use scrape or pgbouncer")?;
        for (key, selector) in [
            ("depth-metric", &self.depth_metric),
            ("wait-metric", &self.wait_metric),
            ("completed-metric", &self.completed_metric),
        ] {
            let message = format!("{key} needs scrape, the URL to read it from");
            reject_if(selector.is_some() && self.scrape.is_none(), key, message)?;
        }
        for (key, file) in
            [("credentials-file", &self.credentials_file), ("ca-file", &self.ca_file)]
        {
            let message = format!("{key} needs scrape or pgbouncer");
            reject_if(file.is_some() && !self.has_source(), key, message)?;
        }
        Ok(())
    }

    fn validate_classes(&self) -> Result<(), KeyError> {
        let count = self.class.len();
        reject_if(
            count > MAX_CLASSES,
            "class",
            format!("{count} classes exceed the limit of {MAX_CLASSES}"),
        )?;
        let percent: u32 = self.class.iter().map(|class| u32::from(class.percent)).sum();
        let message = format!(
            "the classes reserve {percent}%; the limit is {MAX_RESERVED_PERCENT}%, \
             so that other traffic is not starved"
        );
        reject_if(percent > MAX_RESERVED_PERCENT, "class", message)?;
        let mut names = Vec::from(BUILT_IN_CLASSES);
        for Class { name, .. } in &self.class {
            let message = format!("the class name {name} is already in use; choose another");
            reject_if(names.contains(&name.as_str()), "class", message)?;
            names.push(name);
        }
        let mut networks: Vec<_> = self.iter_class_networks().collect();
        let message =
            format!("{} networks exceed the limit of {MAX_NETWORKS} a service", networks.len());
        reject_if(networks.len() > MAX_NETWORKS, "exempt", message)?;
        networks.sort();
        networks.dedup();
        match networks.array_windows().find(|[first, second]| first.0 == second.0) {
            Some([(network, _), _]) => {
                Err(KeyError::new("class", format!("{network} is in two classes; keep it in one")))
            }
            None => Ok(()),
        }
    }
}

fn reject_if(is_invalid: bool, key: &str, message: impl Into<String>) -> Result<(), KeyError> {
    if is_invalid { Err(KeyError::new(key, message)) } else { Ok(()) }
}

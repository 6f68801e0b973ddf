//! Everything that the agent reports. `status`, `stats`, `top` and `/metrics` are views of one
//! [`Snapshot`]. The serialized names are part of the documented interface.

use std::{collections::BTreeMap, fmt, net::IpAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::units::Rate;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    pub version: String,
    pub uptime_seconds: f64,
    /// Why the last reload changed nothing.
    pub reload_error: Option<String>,
    pub services: Vec<ServiceReport>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ServiceReport {
    pub name: String,
    pub port: u16,
    pub address: Option<IpAddr>,
    pub netns: Option<PathBuf>,
    pub state: State,
    pub hook: String,
    /// The `action` setting, and what it resolves to at present.
    pub action: String,
    pub effective_action: String,
    pub dry_run: bool,
    #[serde(rename = "why")]
    pub reason: Option<String>,
    /// New connections a second; `None` while there is no limit.
    pub admit_rate: Option<Rate>,
    pub concurrency_limit: Option<u64>,
    /// The service's throughput. It equals the capacity only while requests are queued.
    pub drain_rate: Rate,
    pub offered_rate: Rate,
    #[serde(rename = "override")]
    pub active_override: Option<OverrideReport>,
    /// `None` without request accounting.
    pub requests: Option<RequestReport>,
    pub signals: Vec<SignalReport>,
    /// The metrics that are read from the service.
    pub source: Option<String>,
    /// The value of `completed-metric`.
    pub completed: Option<f64>,
    pub conditions: Vec<Condition>,
    pub weight_percent: u8,
    pub ready: bool,
    pub counters: ConnectionCounts,
    pub connections: Vec<OutcomeCount>,
    pub shed_sources: Vec<ShedSource>,
    pub settings: BTreeMap<String, String>,
    /// The keys that `set` has changed.
    pub changed: Vec<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RequestReport {
    pub in_flight: u64,
    /// Replies to clients that were still connected.
    pub completed: u64,
    pub abandoned: u64,
    pub delayed: u64,
    /// Over the last five to ten seconds.
    pub latency_p50_seconds: Option<f64>,
    pub latency_p99_seconds: Option<f64>,
    pub client_timeout_seconds: Option<f64>,
    /// The requests that the service has been measured to work on at once.
    pub concurrency: Option<f64>,
    pub suggested_max_wait_seconds: Option<f64>,
    pub latency_sum_seconds: f64,
    /// Each bucket's upper bound in seconds, and its count. They are not cumulative.
    pub latency_buckets: Vec<(f64, u64)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum State {
    Open,
    Shedding,
    /// Open, with a signal that cannot be read.
    #[serde(rename = "blind")]
    SignalUnavailable,
    /// There is no listener to protect.
    #[default]
    Waiting,
    /// The hook does not see some of the service's traffic.
    Unprotected,
}

impl State {
    pub const ALL: [Self; 5] =
        [Self::Open, Self::Shedding, Self::SignalUnavailable, Self::Waiting, Self::Unprotected];
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Condition {
    pub kind: ConditionKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ConditionKind {
    NoListener,
    NamespaceGone,
    NotAttached,
    PublishedByDnat,
    InterfaceDown,
    OtherProgram,
    AccountingUnavailable,
    SignalUnknown,
    SignalHolding,
    SheddingIneffective,
    Multiplexed,
    ExemptAllowanceExhausted,
}

impl ConditionKind {
    pub fn with_message(self, message: impl fmt::Display) -> Condition {
        Condition { kind: self, message: format!("{message:#}") }
    }

    pub fn is_in(self, conditions: &[Condition]) -> bool {
        conditions.iter().any(|condition| condition.kind == self)
    }
}

/// An operator's command that replaces the controller's decision for a time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case", tag = "mode", content = "rate")]
pub enum Override {
    Open,
    Closed,
    Rate(Rate),
}

impl Override {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Open => "open",
            Self::Closed => "closed",
            Self::Rate(_) => "rate",
        }
    }
}

impl fmt::Display for Override {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Rate(rate) => write!(f, "rate {rate}"),
            _ => f.write_str(self.get_name()),
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct OverrideReport {
    #[serde(flatten)]
    pub mode: Override,
    pub remaining_seconds: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Signal {
    AcceptQueue,
    /// The requests in flight, from request accounting.
    InFlight,
    /// The queue depth that the service reports.
    Depth,
    /// The wait that the service reports.
    Wait,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum SignalState {
    /// Within its thresholds.
    Healthy,
    /// Over a threshold.
    Overloaded,
    /// Missing, not a number, stale, or not applicable to the traffic.
    Unknown,
    /// Stale during an overload, while its last reading is extrapolated.
    Holding,
    /// Over a threshold, and shedding new connections does not lower it.
    #[serde(rename = "futile")]
    Ineffective,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SignalReport {
    pub name: Signal,
    pub state: SignalState,
    pub depth: Option<f64>,
    pub depth_threshold: Option<f64>,
    pub wait_seconds: Option<f64>,
    pub wait_threshold_seconds: f64,
}

/// `offered` is the sum of the next four.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ConnectionCounts {
    pub offered: u64,
    pub admitted: u64,
    pub refused: u64,
    pub dropped: u64,
    pub responded: u64,
    /// The admitted connections that a dry run would have shed.
    pub would_shed: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct OutcomeCount {
    pub class: String,
    pub verdict: String,
    pub reason: String,
    pub count: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShedSource {
    pub source: String,
    /// Its fraction of a sample of the connections shed in the last second.
    pub share: f64,
}

/// One change, as `events` lists it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Event {
    pub id: u64,
    /// RFC 3339, in UTC.
    pub time: String,
    pub service: Option<String>,
    /// The state that the service entered, if it entered one.
    pub state: Option<State>,
    pub message: String,
    #[serde(flatten)]
    pub evidence: Option<Evidence>,
}

/// Identifies an event. Its id alone would not, because each agent process counts from 1.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EventCursor(u64, String);

impl Event {
    pub fn to_cursor(&self) -> EventCursor {
        EventCursor(self.id, self.time.clone())
    }
}

/// The measurement that started the shedding.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Evidence {
    pub signal: Signal,
    pub value: f64,
    pub threshold: f64,
    pub unit: String,
}

/// One episode of overload.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Incident {
    pub service: String,
    /// RFC 3339, in UTC.
    pub start: String,
    pub duration_seconds: f64,
    pub ongoing: bool,
    pub cause: String,
    pub peak_offered_rate: Rate,
    /// Connections shed; in a dry run, those that would have been.
    pub shed: u64,
    /// Requests; `None` without request accounting.
    pub completed: Option<u64>,
    pub abandoned: Option<u64>,
}

/// Displays each of these by its serialized name.
macro_rules! display_serialized_name {
    ($($kind:ty),*) => {$(
        impl fmt::Display for $kind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.serialize(f)
            }
        }
    )*};
}
display_serialized_name!(State, ConditionKind, Signal, SignalState);

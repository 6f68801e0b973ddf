//! The values that one run of one row measured.

use std::time::Duration;

use connshed_lab::{Agent, Report};

use super::plot::Point;

pub const GOODPUT: &str = "goodput";

#[derive(Clone, Copy, PartialEq)]
pub struct Column {
    pub name: &'static str,
    pub unit: Unit,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Unit {
    Count,
    PerSecond,
    Percent,
    Milliseconds,
    Microseconds,
    Nanoseconds,
    Megabytes,
    GigabitsPerSecond,
}

impl Unit {
    pub fn get_symbol(self) -> &'static str {
        match self {
            Self::Count => "count",
            Self::PerSecond => "/s",
            Self::Percent => "%",
            Self::Milliseconds => "ms",
            Self::Microseconds => "µs",
            Self::Nanoseconds => "ns",
            Self::Megabytes => "MB",
            Self::GigabitsPerSecond => "Gbit/s",
        }
    }

    /// Formats `value` with about three significant digits, and counts as integers.
    pub fn format_value(self, value: f64) -> String {
        let decimals = match (self, value.abs()) {
            (Self::Count | Self::Nanoseconds, _) | (_, 0.0 | 99.95..) => 0,
            (_, 9.995..) => 1,
            _ => 2,
        };
        format!("{value:.decimals$}")
    }
}

#[derive(Default)]
pub struct Measurements {
    pub values: Vec<(Column, f64)>,
    /// Goodput against seconds, for a row that is plotted.
    pub timeline: Vec<Point>,
}

impl Measurements {
    pub fn new() -> Self {
        Self::default()
    }

    /// Returns the columns that every overload case reports.
    pub fn from_report(report: &Report, capacity: f64) -> Self {
        Self::new()
            .add_offered_rate(report)
            .add_value(GOODPUT, Unit::PerSecond, report.get_goodput())
            .add_ratio("of capacity", report.get_goodput() / capacity)
    }

    pub fn add_value(mut self, name: &'static str, unit: Unit, value: f64) -> Self {
        self.values.push((Column { name, unit }, value));
        self
    }

    pub fn add_ratio(self, name: &'static str, ratio: f64) -> Self {
        self.add_value(name, Unit::Percent, 100.0 * ratio)
    }

    /// `Duration::MAX`, the latency of zero requests, leaves the cell empty.
    pub fn add_duration(self, name: &'static str, time: Duration) -> Self {
        match time {
            Duration::MAX => self,
            _ => self.add_value(name, Unit::Milliseconds, 1e3 * time.as_secs_f64()),
        }
    }

    /// An offered ratio well under 100% means that the client was the bottleneck, and the row is
    /// too favorable.
    pub fn add_offered_rate(self, report: &Report) -> Self {
        self.add_value("intended", Unit::PerSecond, report.get_scheduled_rate())
            .add_ratio("offered", report.get_offered_rate() / report.get_scheduled_rate())
    }

    pub fn add_memory(self, name: &'static str, bytes: u64) -> Self {
        self.add_value(name, Unit::Megabytes, bytes as f64 / 1e6)
    }

    /// Adds the agent's memory, and its CPU use of `cpu_time` during `elapsed`.
    pub fn add_footprint(self, agent: &Agent, cpu_time: Duration, elapsed: Duration) -> Self {
        self.add_ratio("agent CPU", cpu_time.div_duration_f64(elapsed))
            .add_memory("agent resident", agent.get_resident_bytes())
            .add_memory("its peak", agent.get_peak_resident_bytes())
    }
}

//! `connshed status`

use std::path::Path;

use anyhow::Result;

use super::{fetch_snapshot, print_json, print_text, table::format_table};
use crate::{
    api::{ConnectionCounts, RequestReport, ServiceReport, SignalReport},
    units::format_seconds,
};

/// Show each service's state, its requests, its signals beside their thresholds, and why it sheds
#[derive(clap::Args)]
pub struct Options {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl Options {
    pub fn run_command(&self, socket: &Path) -> Result<()> {
        let snapshot = fetch_snapshot(socket)?;
        if self.json {
            return print_json(&snapshot);
        }
        let mut blocks: Vec<_> = snapshot.services.iter().map(describe_service).collect();
        if blocks.is_empty() {
            blocks.push("No service is configured.\n".to_owned());
        }
        blocks.extend(
            snapshot.reload_error.map(|error| format!("The last reload failed: {error}\n")),
        );
        print_text(&blocks.join("\n"))
    }
}

fn describe_service(service: &ServiceReport) -> String {
    let ServiceReport { name, state, hook, offered_rate, drain_rate, .. } = service;
    let ConnectionCounts { offered, admitted, refused, dropped, responded, would_shed } =
        service.counters;
    let mut rows = Vec::new();
    let mut add_row = |label: &str, text: String| rows.push([label.to_owned(), text]);
    if let Some(reason) = &service.reason {
        add_row("why", reason.clone());
    }
    if let Some(active) = &service.active_override {
        add_row(
            "override",
            format!("{}, for another {}", active.mode, format_seconds(active.remaining_seconds)),
        );
    }
    for condition in &service.conditions {
        add_row("condition", format!("{}: {}", condition.kind, condition.message));
    }
    add_row(
        "rates",
        format!("{offered_rate} connections offered, {drain_rate} requests completed"),
    );
    add_row("limits", describe_limits(service));
    for (label, text) in service.requests.iter().flat_map(describe_requests) {
        add_row(label, text);
    }
    for signal in &service.signals {
        add_row(&signal.name.to_string(), describe_signal(signal, true));
    }
    if let Some(source) = &service.source {
        add_row("reading", source.clone());
    }
    let dry_run = if service.dry_run || would_shed > 0 {
        format!(" ({would_shed} would be shed)")
    } else {
        String::new()
    };
    add_row(
        "connections",
        format!(
            "{offered} offered: {admitted} admitted{dry_run}, {dropped} dropped, {refused} refused, {responded} responded"
        ),
    );
    for key in &service.changed {
        add_row(
            "changed by set",
            format!("{key} = {}", service.settings.get(key).map_or("(default)", String::as_str)),
        );
    }
    let dry_run = if service.dry_run { ", dry run" } else { "" };
    format!(
        "{name}: {state} ({hook}, {}{dry_run})\n{}",
        describe_action(service),
        format_table("  ", &rows)
    )
}

pub fn describe_action(ServiceReport { action, effective_action, .. }: &ServiceReport) -> String {
    if action == effective_action {
        action.clone()
    } else {
        format!("{action}: {effective_action}")
    }
}

pub fn describe_limits(service: &ServiceReport) -> String {
    match (service.admit_rate, service.concurrency_limit) {
        (None, _) => "none".to_owned(),
        (Some(rate), None) => format!("{rate} new connections"),
        (Some(rate), Some(limit)) => format!("{limit} in flight, {rate} new connections"),
    }
}

fn describe_requests(requests: &RequestReport) -> [(&'static str, String); 3] {
    let RequestReport { in_flight, completed, abandoned, delayed, .. } = *requests;
    let delayed = if delayed > 0 { format!(", {delayed} delayed") } else { String::new() };
    let latency = match requests.latency_p50_seconds.zip(requests.latency_p99_seconds) {
        Some((p50, p99)) => format!("p50 {}, p99 {}", format_seconds(p50), format_seconds(p99)),
        None if in_flight > 0 => "nothing is completing".to_owned(),
        None => "no recent requests".to_owned(),
    };
    let concurrency =
        requests.concurrency.map_or("unknown".to_owned(), |count| format!("{:.0}", count.max(1.0)));
    let timeout = match requests.client_timeout_seconds.zip(requests.suggested_max_wait_seconds) {
        Some((timeout, max_wait)) => format!(
            "{}, which suggests max-wait {}",
            format_seconds(timeout),
            format_seconds(max_wait)
        ),
        None => "unknown".to_owned(),
    };
    [
        (
            "requests",
            format!("{in_flight} in flight, {completed} completed, {abandoned} abandoned{delayed}"),
        ),
        ("latency", latency),
        ("measured", format!("concurrency {concurrency}, client timeout {timeout}")),
    ]
}

pub fn describe_signal(signal: &SignalReport, with_budget: bool) -> String {
    let budget = if with_budget {
        format!(" of {}", format_seconds(signal.wait_threshold_seconds))
    } else {
        String::new()
    };
    let wait = signal.wait_seconds.map(|wait| format!("wait {}{budget}", format_seconds(wait)));
    let limit = signal.depth_threshold.map(|limit| format!(" of {limit}")).unwrap_or_default();
    let depth = signal.depth.map(|depth| format!("depth {depth:.0}{limit}"));
    [Some(signal.state.to_string()), wait, depth]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join(", ")
}

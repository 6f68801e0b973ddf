//! `connshed stats`

use std::{path::Path, thread, time::Duration};

use anyhow::Result;
use serde_json::json;

use super::{fetch_snapshot, print_json, print_text, table::format_table};
use crate::api::{OutcomeCount, ServiceReport, Snapshot};

/// Show the counters by service, class and reason
#[derive(clap::Args)]
pub struct Options {
    /// Print JSON, one line for each reading
    #[arg(long)]
    json: bool,
    /// Print again each second, with rates
    #[arg(long)]
    watch: bool,
}

impl Options {
    pub fn run_command(&self, socket: &Path) -> Result<()> {
        let mut before = None;
        loop {
            let now = fetch_snapshot(socket)?;
            if self.json {
                let build_entry = |service: &ServiceReport| json!({"name": service.name, "port": service.port, "counters": service.counters, "connections": service.connections});
                print_json(
                    &json!({"services": now.services.iter().map(build_entry).collect::<Vec<_>>()}),
                )?;
            } else {
                print_text(&format_counters(&now, before.as_ref()))?;
            }
            if !self.watch {
                return Ok(());
            }
            before = Some(now);
            thread::sleep(Duration::from_secs(1));
        }
    }
}

fn format_counters(now: &Snapshot, before: Option<&Snapshot>) -> String {
    let mut rows = vec![
        [
            "SERVICE",
            "CLASS",
            "VERDICT",
            "REASON",
            "COUNT",
            if before.is_some() { "RATE" } else { "" },
        ]
        .map(String::from),
    ];
    for service in &now.services {
        let earlier =
            before.and_then(|before| before.services.iter().find(|old| old.name == service.name));
        for OutcomeCount { class, verdict, reason, count } in &service.connections {
            let old = earlier
                .iter()
                .flat_map(|old| &old.connections)
                .find(|old| (&old.class, &old.verdict, &old.reason) == (class, verdict, reason));
            let growth = count.saturating_sub(old.map_or(0, |old| old.count)) as f64;
            let rate = before.map(|before| {
                format!("{:.0}/s", growth / (now.uptime_seconds - before.uptime_seconds).abs())
            });
            rows.push([
                service.name.clone(),
                class.clone(),
                verdict.clone(),
                reason.clone(),
                count.to_string(),
                rate.unwrap_or_default(),
            ]);
        }
    }
    format!("{}{}", if before.is_some() { "\n" } else { "" }, format_table("", &rows))
}

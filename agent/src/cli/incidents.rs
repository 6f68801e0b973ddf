//! `connshed incidents`

use std::path::Path;

use anyhow::Result;

use super::{print_json, print_text, table::format_table};
use crate::{
    api::{Incident, Request, client::send_request},
    units::format_seconds,
};

/// List each episode of overload since the agent started
#[derive(clap::Args)]
pub struct Options {
    /// Print JSON, one line an incident
    #[arg(long)]
    json: bool,
}

impl Options {
    pub fn run_command(&self, socket: &Path) -> Result<()> {
        let incidents: Vec<Incident> = send_request(socket, &Request::Incidents)?;
        if self.json {
            return incidents.iter().try_for_each(print_json);
        }
        if incidents.is_empty() {
            return print_text("No service has been overloaded since the agent started.\n");
        }
        let header = [
            "START",
            "SERVICE",
            "DURATION",
            "PEAK OFFERED",
            "SHED",
            "COMPLETED",
            "ABANDONED",
            "CAUSE",
        ];
        let format_count =
            |count: Option<u64>| count.map_or("unknown".to_owned(), |count| count.to_string());
        let format_row = |incident: Incident| {
            [
                incident.start,
                incident.service,
                format_seconds(incident.duration_seconds)
                    + if incident.ongoing { " (ongoing)" } else { "" },
                incident.peak_offered_rate.to_string(),
                incident.shed.to_string(),
                format_count(incident.completed),
                format_count(incident.abandoned),
                incident.cause,
            ]
        };
        let rows: Vec<_> = [header.map(String::from)]
            .into_iter()
            .chain(incidents.into_iter().map(format_row))
            .collect();
        print_text(&format_table("", &rows))
    }
}

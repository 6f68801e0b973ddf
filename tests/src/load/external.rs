//! Runs a load's schedule with another language's HTTP client.
//!
//! The program reads a JSON plan from the file that its argument names. When the last request has
//! ended, it prints a JSON array with one `{"ended": seconds, "outcome": name}` for each due time.

use serde::Deserialize;
use serde_json::json;

use super::{Load, Outcome, Record, Report};
use crate::service::get_fixture_path;
use crate::{Namespace, programs, quote_argument, secs};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExternalClient {
    /// Go's `net/http` with a connection pool.
    GoPool,
    /// Node's `http.Agent` with keep-alive.
    NodePool,
    /// One cleartext HTTP/2 connection for each request, which then stays open and idle.
    Http2Visitors,
    /// All requests on four cleartext HTTP/2 connections.
    Http2Multiplexed,
    /// One WebSocket for each request, which then stays open and answers pings.
    WebSocketVisitors,
    /// Each request is a message that the server echoes, on one of four WebSockets.
    WebSocketMessages,
}

#[derive(Deserialize)]
struct RequestResult {
    ended: f64,
    outcome: Outcome,
}

impl ExternalClient {
    /// Returns the command that runs this client, compiling it on first use.
    pub fn build_command(self) -> String {
        match self {
            Self::GoPool => quote_argument(programs::build_go_fixture("client")),
            _ => format!("node {} {self:?}", quote_argument(get_fixture_path("client.js"))),
        }
    }
}

impl Load {
    /// Sends this load with `client`, which uses only its target, path, schedule and deadline.
    /// Blocks until the schedule and the last request have ended.
    pub fn run_with_client(&self, client: ExternalClient, from: &Namespace) -> Report {
        let (due_times, duration) =
            (self.schedule.compute_due_times(), self.schedule.get_duration());
        let plan = json!({
            "url": format!("http://{}{}", self.target, self.path),
            "deadline": self.deadline.as_secs_f64(),
            "duration": duration.as_secs_f64(),
            "due_times": due_times.iter().map(|time| time.as_secs_f64()).collect::<Vec<_>>(),
        });
        let plan_path = from.write_file(from.create_unique_path("plan.json"), plan.to_string());
        let output =
            from.run_script(&format!("{} {}", client.build_command(), quote_argument(plan_path)));
        let results: Vec<RequestResult> = serde_json::from_str(&output)
            .unwrap_or_else(|error| panic!("{client:?} printed invalid results: {error}"));
        assert_eq!(results.len(), due_times.len(), "{client:?} omitted results");
        let create_record = |(due, result): (_, RequestResult)| Record {
            due,
            started: due,
            ended: secs(result.ended).max(due),
            outcome: result.outcome,
            ..Record::default()
        };
        Report::new(due_times.into_iter().zip(results).map(create_record).collect(), duration)
    }
}

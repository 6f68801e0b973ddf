//! Summarises each episode of overload.

use connshed_common::counters::{Outcome, Verdict};

use super::{
    event_log::EventLog,
    service::{ProtectedService, Totals},
    status::describe_trigger,
};
use crate::{
    api::Incident,
    sys,
    units::{Rate, Timestamp},
};

pub struct OpenIncident {
    start: Timestamp,
    wall_time: String,
    cause: String,
    peak_offered_rate: Rate,
    /// The shed, completed and abandoned totals at the start.
    initial_counts: [u64; 3],
}

impl ProtectedService {
    pub(super) fn update_incident(&mut self, now: Timestamp, events: &mut EventLog) {
        let Some(trigger) = self.control.decision.overload else {
            return self.close_incident(now, events);
        };
        let mut incident = self.status.incident.take().unwrap_or_else(|| OpenIncident {
            start: now,
            wall_time: sys::format_wall_time(),
            cause: describe_trigger(trigger),
            peak_offered_rate: Rate(0.0),
            initial_counts: count_outcomes(&self.get_step_totals()),
        });
        incident.peak_offered_rate =
            incident.peak_offered_rate.max(self.control.traffic.offered.get_rate());
        self.status.incident = Some(incident);
    }

    pub fn close_incident(&mut self, now: Timestamp, events: &mut EventLog) {
        if let Some(incident) = self.report_incident(now) {
            events.record_incident(Incident { ongoing: false, ..incident });
        }
        self.status.incident = None;
    }

    pub fn report_incident(&self, now: Timestamp) -> Option<Incident> {
        let (incident, counts) =
            (self.status.incident.as_ref()?, count_outcomes(&self.read_totals()));
        let [shed, completed, abandoned] =
            std::array::from_fn(|index| counts[index] - incident.initial_counts[index]);
        let has_accounting = self.control.has_accounting() || completed + abandoned > 0;
        Some(Incident {
            service: self.assignment.config.name.clone(),
            start: incident.wall_time.clone(),
            duration_seconds: (now - incident.start).as_secs_f64(),
            ongoing: true,
            cause: incident.cause.clone(),
            peak_offered_rate: Rate(incident.peak_offered_rate.0.round()),
            shed,
            completed: has_accounting.then_some(completed),
            abandoned: has_accounting.then_some(abandoned),
        })
    }
}

fn count_outcomes(totals: &Totals) -> [u64; 3] {
    let is_shed = |outcome: Outcome| {
        outcome.get_verdict() != Verdict::Admitted || outcome == Outcome::WOULD_SHED
    };
    [
        totals.connections.sum_outcomes(is_shed),
        totals.requests.count_completed(),
        totals.requests.abandonment_ages.sum_counts(),
    ]
}

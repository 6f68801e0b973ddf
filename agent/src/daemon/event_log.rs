//! Recent events and incidents. Each is also one line of the log; steady state produces neither.

use std::collections::VecDeque;

use tracing::{field, info, warn};

use crate::{
    api::{Event, EventCursor, Incident},
    sys,
};

const MAX_EVENTS: usize = 2048;
const MAX_INCIDENTS: usize = 1024;

/// An event that has no id or time yet.
pub struct PendingEvent {
    pub event: Event,
    is_warning: bool,
}

impl PendingEvent {
    pub fn from_info(service: Option<&str>, message: impl Into<String>) -> Self {
        let event = Event {
            service: service.map(str::to_owned),
            message: message.into(),
            ..Event::default()
        };
        Self { event, is_warning: false }
    }

    pub fn from_warning(service: Option<&str>, message: impl Into<String>) -> Self {
        Self { is_warning: true, ..Self::from_info(service, message) }
    }

    /// Formats it as a line of a command's output.
    pub fn format_line(&self) -> String {
        format!("{}: {}\n", self.event.service.as_deref().unwrap_or("agent"), self.event.message)
    }
}

#[derive(Debug, Default)]
pub struct EventLog {
    events: VecDeque<Event>,
    incidents: VecDeque<Incident>,
}

impl EventLog {
    pub fn record_event(&mut self, PendingEvent { mut event, is_warning }: PendingEvent) {
        let (service, state) =
            (event.service.as_ref().map(field::display), event.state.map(field::display));
        if is_warning {
            warn!(service, state, "{}", event.message);
        } else {
            info!(service, state, "{}", event.message);
        }
        event.id = self.events.back().map_or(1, |last| last.id + 1);
        event.time = sys::format_wall_time();
        push_bounded(&mut self.events, event, MAX_EVENTS);
    }

    /// The log line has the same fields as `incidents --json`, so that it outlives the agent.
    pub fn record_incident(&mut self, incident: Incident) {
        info!(
            service = %incident.service,
            start = %incident.start,
            duration_seconds = (incident.duration_seconds * 10.0).round() / 10.0,
            cause = incident.cause,
            peak_offered_rate = incident.peak_offered_rate.0,
            shed = incident.shed,
            completed = incident.completed,
            abandoned = incident.abandoned,
            "incident ended"
        );
        push_bounded(&mut self.incidents, incident, MAX_INCIDENTS);
    }

    /// Returns the events after `cursor`, or all of them if it identifies none.
    pub fn list_events(&self, cursor: Option<&EventCursor>) -> Vec<Event> {
        let last_seen = cursor
            .and_then(|cursor| self.events.iter().rposition(|event| event.to_cursor() == *cursor));
        self.events.range(last_seen.map_or(0, |index| index + 1)..).cloned().collect()
    }

    pub fn list_incidents(&self) -> impl Iterator<Item = Incident> {
        self.incidents.iter().cloned()
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, item: T, capacity: usize) {
    if queue.len() == capacity {
        queue.pop_front();
    }
    queue.push_back(item);
}

#[cfg(test)]
#[test]
fn a_follower_gets_each_event_once_even_from_a_new_agent() {
    let mut log = EventLog::default();
    ["one", "two", "three"]
        .into_iter()
        .for_each(|message| log.record_event(PendingEvent::from_info(None, message)));
    let list_ids_after = |seen: &Event| -> Vec<_> {
        log.list_events(Some(&seen.to_cursor())).iter().map(|event| event.id).collect()
    };
    let all = log.list_events(None);
    assert_eq!((list_ids_after(&all[0]), list_ids_after(&all[2])), (vec![2, 3], vec![]));
    let from_another_agent = Event { time: "2001-01-01T00:00:00.000Z".into(), ..all[1].clone() };
    assert_eq!(list_ids_after(&from_another_agent), [1, 2, 3]);
}

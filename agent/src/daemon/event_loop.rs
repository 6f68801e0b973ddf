//! The control thread: steps each service when it is due, and answers requests in between.

use std::{
    collections::BTreeMap,
    sync::mpsc::{Receiver, RecvTimeoutError},
    time::Duration,
};

use sd_notify::NotifyState;

use super::{
    DaemonHandle,
    assignment::Configuration,
    event_log::{EventLog, PendingEvent},
    reconcile::ReconcileMessage,
    service::ProtectedService,
};
use crate::{
    api::{Override, ReplySender, Request, RequestError, Response, Snapshot, Target},
    sys::{self, systemd::Notifier},
    units::{Timestamp, format_duration},
};

const WATCHDOG_INTERVAL: Duration = Duration::from_secs(1);
const MAX_OVERRIDE: Duration = Duration::from_secs(24 * 3600);

pub enum ControlMessage {
    Request(Request, ReplySender),
    /// The reply, if any, is sent once the configuration is in effect.
    Configure(Configuration, Option<(ReplySender, Result<Response, RequestError>)>),
    Stop,
}

pub struct EventLoop {
    services: Vec<ProtectedService>,
    events: EventLog,
    reload_error: Option<String>,
    start_time: Timestamp,
    daemon: DaemonHandle,
    notifier: Notifier,
    /// The reconciler has been told of changed listeners, and has not answered yet.
    is_reconciling: bool,
}

impl EventLoop {
    pub fn new(configuration: Configuration, daemon: DaemonHandle, notifier: Notifier) -> Self {
        let mut event_loop = Self {
            services: Vec::new(),
            events: EventLog::default(),
            reload_error: None,
            start_time: sys::read_clock(),
            daemon,
            notifier,
            is_reconciling: false,
        };
        event_loop.apply_configuration(configuration);
        event_loop
    }

    pub fn run_until_stopped(mut self, messages: &Receiver<ControlMessage>) {
        let mut next_watchdog = sys::read_clock() + WATCHDOG_INTERVAL;
        loop {
            let now = sys::read_clock();
            if now >= next_watchdog {
                self.notifier.send_state(NotifyState::Watchdog);
                next_watchdog = now + WATCHDOG_INTERVAL;
            }
            let mut next_wakeup = next_watchdog;
            for index in 0..self.services.len() {
                if self.services[index].poll_step_due(now) {
                    self.step_service(index);
                }
                next_wakeup =
                    next_wakeup.min(self.services[index].control.schedule.get_next_wakeup());
            }
            let (reply, response) =
                match messages.recv_timeout(next_wakeup.saturating_sub(sys::read_clock())) {
                    Err(RecvTimeoutError::Timeout) => continue,
                    Ok(ControlMessage::Stop) | Err(RecvTimeoutError::Disconnected) => break,
                    // A command whose client has timed out must not take effect later, unannounced.
                    Ok(ControlMessage::Request(_, reply)) if reply.is_closed() => continue,
                    Ok(ControlMessage::Request(request, reply)) => {
                        (reply, self.handle_request(request))
                    }
                    Ok(ControlMessage::Configure(configuration, reply)) => {
                        self.apply_configuration(configuration);
                        let Some(reply) = reply else { continue };
                        reply
                    }
                };
            // This fails only if the client has disconnected.
            drop(reply.send(response));
        }
        let now = sys::read_clock();
        self.services.iter_mut().for_each(|service| service.close_incident(now, &mut self.events));
    }

    fn step_service(&mut self, index: usize) {
        if self.services[index].run_step(&mut self.events) && !self.is_reconciling {
            self.is_reconciling = true;
            self.daemon.send_to_reconciler(ReconcileMessage::ListenersChanged);
        }
    }

    fn apply_configuration(&mut self, configuration: Configuration) {
        (self.reload_error, self.is_reconciling) = (configuration.reload_error, false);
        configuration.events.into_iter().for_each(|event| self.events.record_event(event));
        let assignments = configuration.assignments;
        let ids = self.services.iter().map(|service| &service.assignment.config.id);
        if !ids.eq(assignments.iter().map(|assignment| &assignment.config.id)) {
            let mut previous: BTreeMap<_, _> = self
                .services
                .drain(..)
                .map(|service| (service.assignment.config.id.clone(), service))
                .collect();
            for assignment in &assignments {
                let service = previous.remove(&assignment.config.id);
                self.services
                    .push(service.unwrap_or_else(|| ProtectedService::new(assignment.clone())));
            }
            for mut service in previous.into_values() {
                service.close_incident(sys::read_clock(), &mut self.events);
                if let Err(error) = service.release_slot() {
                    self.events.record_event(PendingEvent::from_warning(
                        Some(&service.assignment.config.name),
                        format!("{error:#}"),
                    ));
                }
            }
        }
        for (index, assignment) in assignments.into_iter().enumerate() {
            if self.services[index].update_assignment(assignment)
                || self.services[index].status.state.is_none()
            {
                self.step_service(index);
            }
        }
    }

    fn handle_request(&mut self, request: Request) -> Result<Response, RequestError> {
        let now = sys::read_clock();
        Ok(match request {
            Request::Snapshot => Response::Snapshot(Snapshot {
                version: env!("CARGO_PKG_VERSION").to_owned(),
                uptime_seconds: (now - self.start_time).as_secs_f64(),
                reload_error: self.reload_error.clone(),
                services: self.services.iter().map(|service| service.build_report(now)).collect(),
            }),
            Request::Events { after } => Response::Events(self.events.list_events(after.as_ref())),
            Request::Incidents => {
                let ongoing =
                    self.services.iter().filter_map(|service| service.report_incident(now));
                Response::Incidents(self.events.list_incidents().chain(ongoing).collect())
            }
            Request::Override { target, mode } => {
                Response::Text(self.set_override(now, &target, mode)?)
            }
            Request::Config | Request::Set { .. } => {
                return Err(RequestError::from_failure(
                    "the control thread does not handle settings",
                ));
            }
        })
    }

    fn set_override(
        &mut self,
        now: Timestamp,
        target: &Target,
        mode: Option<(Override, Duration)>,
    ) -> Result<String, RequestError> {
        let message = match mode {
            None => "override cleared".to_owned(),
            Some((_, duration)) if duration.is_zero() || duration > MAX_OVERRIDE => {
                return Err(RequestError::from_usage(format!(
                    "--for must be greater than 0s and at most 24h, got {}",
                    format_duration(duration)
                )));
            }
            Some((mode, duration)) => format!("override {mode} for {}", format_duration(duration)),
        };
        let services = self
            .services
            .iter()
            .map(|service| (service.assignment.config.id.port, &*service.assignment.config.name));
        let mut reply = String::new();
        for index in
            target.select_services(services, mode.is_none_or(|(mode, _)| mode == Override::Open))?
        {
            let service = &mut self.services[index];
            service.active_override = mode.map(|(mode, duration)| (mode, now + duration));
            let event = PendingEvent::from_info(Some(&service.assignment.config.name), &message);
            reply += &event.format_line();
            self.events.record_event(event);
            self.step_service(index);
        }
        Ok(reply)
    }
}

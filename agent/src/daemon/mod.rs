//! The running agent, as two threads that share no mutable state.
//!
//! The [`reconcile`] thread owns the settings and attaches the hooks, which can take seconds. It
//! sends each result as a [`Configuration`] to the [`event_loop`] thread, which steps the
//! controllers and renews the leases, and never blocks.

mod agent_check;
mod assignment;
mod conditions;
mod control_loop;
mod event_log;
mod event_loop;
mod feedback;
mod incidents;
mod monitor;
mod namespace;
mod reconcile;
mod report;
mod schedule;
mod service;
mod signal_report;
#[cfg(test)]
mod simulation;
mod status;
mod traffic;

use std::{
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread,
};

use anyhow::{Context, Result};
use sd_notify::NotifyState;
use tracing::info;

use self::{
    assignment::Configuration,
    event_loop::{ControlMessage, EventLoop},
    namespace::SharedResources,
    reconcile::{ReconcileMessage, Reconciler},
};
use crate::{
    api::{Request, RequestSender},
    config::{Agent, ConfigSource, Service, Settings},
    datapath::{self, Responder},
    sys::{Namespace, PortLock, systemd::Notifier, worker::Worker},
};

pub struct Daemon {
    reconciler: Reconciler,
    handle: DaemonHandle,
    reconcile_messages: Receiver<ReconcileMessage>,
    control_messages: Receiver<ControlMessage>,
}

/// Sends messages to the daemon's threads. A message to a thread that has stopped is dropped, which
/// also drops its reply channel.
#[derive(Clone)]
pub struct DaemonHandle {
    reconciler: Sender<ReconcileMessage>,
    control: Sender<ControlMessage>,
}

impl Daemon {
    /// `is_reloadable` reserves map slots for services that a reload may add.
    pub fn new(
        agent: Settings<Agent>,
        is_reloadable: bool,
        server_worker: Worker,
        responder: Responder,
    ) -> Result<(Self, DaemonHandle)> {
        let ((reconciler, reconcile_messages), (control, control_messages)) =
            (mpsc::channel(), mpsc::channel());
        let handle = DaemonHandle { reconciler, control };
        let resources = SharedResources {
            agent,
            is_reloadable,
            server_worker,
            source_worker: Worker::start_thread("sources")?,
            responder,
            daemon: handle.clone(),
        };
        let reconciler = Reconciler::new(resources, handle.clone());
        Ok((
            Self { reconciler, handle: handle.clone(), reconcile_messages, control_messages },
            handle,
        ))
    }

    /// Requests are queued until the hooks for `services` are attached.
    pub fn run_until_stopped(mut self, services: Vec<Settings<Service>>) -> Result<()> {
        if services.is_empty() {
            info!("no service is configured, so nothing is shed; add a [[service]] and reload");
        }
        let configuration: Configuration = self.reconciler.load_services(services)?;
        let notifier = Notifier::start_thread()?;
        notifier.send_state(NotifyState::Ready);
        let event_loop = EventLoop::new(configuration, self.handle.clone(), notifier);
        let control_thread = thread::Builder::new()
            .name("control".to_owned())
            .spawn(move || event_loop.run_until_stopped(&self.control_messages))
            .context("cannot start the control thread")?;
        self.reconciler.run_until_stopped(&self.reconcile_messages);
        self.handle.send_to_control(ControlMessage::Stop);
        control_thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic));
        Ok(())
    }
}

impl DaemonHandle {
    pub fn to_request_sender(&self) -> RequestSender {
        let handle = self.clone();
        RequestSender(Arc::new(move |request, reply| match request {
            Request::Config => handle.send_to_reconciler(ReconcileMessage::GetConfig(reply)),
            Request::Set { target, changes } => {
                handle.send_to_reconciler(ReconcileMessage::Set { target, changes, reply });
            }
            request => handle.send_to_control(ControlMessage::Request(request, reply)),
        }))
    }

    pub fn request_reload(&self, source: ConfigSource) {
        self.send_to_reconciler(ReconcileMessage::Reload(source));
    }

    pub fn request_stop(&self) {
        self.send_to_reconciler(ReconcileMessage::Stop);
    }

    fn send_to_reconciler(&self, message: ReconcileMessage) {
        drop(self.reconciler.send(message));
    }

    fn send_to_control(&self, message: ControlMessage) {
        drop(self.control.send(message));
    }
}

/// Checks the kernel, the privileges, and that no other agent protects the port.
pub fn check_prerequisites(service: &Service) -> Result<()> {
    datapath::check_kernel(service)?;
    datapath::check_capabilities(service)?;
    PortLock::acquire(&Namespace::open(service.netns.as_deref())?, service.port).map(drop)
}

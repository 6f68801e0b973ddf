//! The sk_lookup hook, and the listeners that it steers shed connections to.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpListener},
    os::fd::AsFd,
};

use anyhow::{Context, Result};
use aya::{
    maps::{MapData, SockMap},
    programs::{SkLookup, loaded_programs, sk_lookup::SkLookupLink},
};
use connshed_common::route::{Hook, Sink};
use socket2::Type;

use super::{HookContext, HookDriver, Target};
use crate::{
    api::{Condition, ConditionKind},
    config::Service,
    datapath::{ResponderHandle, Slot, programs::Programs, routes::RouteTable},
    sys::{self, Namespace, ffi, worker::Task},
};

const PROGRAM: &str = "connshed_lookup";
/// As many connections as the responder takes in a few tenths of a second.
const SINK_BACKLOG: i32 = 1024;

pub struct SkLookupDriver {
    attachment: Option<Attachment>,
    sinks: SockMap<MapData>,
    responder: Option<ResponderHandle>,
    fault: Option<Condition>,
    transparent_ports: BTreeSet<u16>,
}

struct Attachment {
    /// First, so that the program is detached before the listeners close.
    _link: SkLookupLink,
    _discard_listeners: Vec<TcpListener>,
    _responder_tasks: Vec<Task>,
    program_id: u32,
    /// Whether each attached program belongs to a connshed agent, by id.
    is_agent: BTreeMap<u32, bool>,
}

impl SkLookupDriver {
    pub fn new(programs: &mut Programs, responder: Option<ResponderHandle>) -> Result<Self> {
        Ok(Self {
            attachment: None,
            sinks: programs.take_map("SINKS")?,
            responder,
            fault: None,
            transparent_ports: BTreeSet::new(),
        })
    }

    fn attach_program(&mut self, context: &mut HookContext) -> Result<Attachment> {
        let discard_listeners = self.open_sink(&context.namespace, Sink::Discard)?;
        let listeners = self.open_sink(&context.namespace, Sink::Responder)?;
        listeners.iter().try_for_each(|listener| context.programs.mark_own_socket(listener))?;
        let responder = self.responder.as_ref().context("there is no responder")?;
        let tasks = listeners.into_iter().map(|listener| responder.serve_listener(listener));
        let responder_tasks =
            tasks.collect::<Result<_, _>>().context("cannot start the responder")?;
        let program: &mut SkLookup = context.programs.load_program(PROGRAM)?;
        let link = program
            .attach(context.namespace.as_fd())
            .context("cannot attach the sk_lookup program (the limit is 64 a namespace)")?;
        let program_id = program.info()?.id();
        Ok(Attachment {
            _link: program.take_link(link)?,
            _discard_listeners: discard_listeners,
            _responder_tasks: responder_tasks,
            program_id,
            is_agent: [(program_id, true)].into(),
        })
    }

    /// Opens a listener for each address family. The kernel steers to them until they are closed.
    fn open_sink(&mut self, namespace: &Namespace, sink: Sink) -> Result<Vec<TcpListener>> {
        let mut listeners = Vec::new();
        for loopback in [IpAddr::from(Ipv4Addr::LOCALHOST), Ipv6Addr::LOCALHOST.into()] {
            let open_listener = || {
                let socket = sys::bind_loopback(loopback, Type::STREAM, sink == Sink::Discard)?;
                // A steered connection inherits these options and occupies the service's port. Without
                // them, its TIME_WAIT state would keep a restarted service from binding for a minute.
                socket.set_reuse_address(true)?;
                socket.set_reuse_port(true)?;
                // The response and the FIN then share one segment.
                socket.set_tcp_cork(true)?;
                socket.listen(SINK_BACKLOG).map(|()| TcpListener::from(socket))
            };
            let listener = match namespace.run_inside(open_listener) {
                // A kernel without IPv6 has no such connections to shed.
                Err(error) if error.raw_os_error() == Some(libc::EAFNOSUPPORT) => continue,
                other => other
                    .with_context(|| format!("cannot listen on {loopback} for shed connections"))?,
            };
            self.sinks
                .set(sink.get_index(loopback.is_ipv4()), &listener, 0)
                .context("cannot add a listener to the sk_lookup program's map")?;
            listeners.push(listener);
        }
        Ok(listeners)
    }

    fn update_attachment(&mut self, context: &mut HookContext) -> Result<Option<Condition>> {
        let attachment = match self.attachment.take() {
            Some(attachment) => attachment,
            None => self.attach_program(context)?,
        };
        let conflict =
            self.attachment.insert(attachment).find_conflicting_program(&context.namespace);
        Ok(conflict.map(|id| {
            ConditionKind::OtherProgram.with_message(format!(
                "sk_lookup program {id} is attached too, and connections that it steers are not shed; see `bpftool prog show id {id}`"
            ))
        }))
    }
}

impl Attachment {
    /// Finds another sk_lookup program in the namespace, which can overrule this one. Other agents
    /// act only on their own ports, but recognising them requires `CAP_SYS_ADMIN`.
    fn find_conflicting_program(&mut self, namespace: &Namespace) -> Option<u32> {
        let attached = ffi::list_sk_lookup_programs(namespace.as_fd())
            .inspect_err(|error| tracing::debug!("cannot list the sk_lookup programs: {error}"))
            .ok()?;
        if attached.iter().any(|id| !self.is_agent.contains_key(id)) {
            let agents = loaded_programs()
                .flatten()
                .filter(|program| program.name_as_str() == Some(PROGRAM));
            let agents: Vec<_> =
                agents.map(|program| program.id()).chain([self.program_id]).collect();
            self.is_agent = attached.iter().map(|id| (*id, agents.contains(id))).collect();
        }
        attached.into_iter().find(|id| !self.is_agent[id])
    }
}

impl HookDriver for SkLookupDriver {
    fn is_used_by(&self, service: &Service) -> bool {
        service.get_hook() == Hook::SkLookup
    }

    fn check_target(&mut self, context: &mut HookContext, _: &Target) -> Result<()> {
        context.programs.load_program::<&mut SkLookup>(PROGRAM).map(drop)
    }

    fn reconcile_attachments(&mut self, context: &mut HookContext, targets: &[&Target]) {
        let listeners = targets.iter().flat_map(|target| &target.listeners);
        self.transparent_ports = listeners
            .filter(|listener| listener.is_transparent)
            .map(|listener| listener.local.port())
            .collect();
        if targets.is_empty() {
            self.attachment = None;
            return;
        }
        self.fault = self
            .update_attachment(context)
            .unwrap_or_else(|error| Some(ConditionKind::NotAttached.with_message(error)));
    }

    fn list_faults(&self, _: &Target) -> Vec<Condition> {
        Vec::from_iter(self.fault.clone())
    }

    fn add_routes(&self, table: &mut RouteTable, service: &Service, slot: Slot) {
        table.add_route(Hook::SkLookup, service.address, service.port, slot);
        if self.transparent_ports.contains(&service.port) {
            table.add_transparent_port(service.port);
        }
    }
}

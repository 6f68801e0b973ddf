//! The socket-filter hook, on each of the service's own listeners.

use std::{
    collections::BTreeMap,
    os::fd::{AsFd, OwnedFd},
    time::Duration,
};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use aya::{
    maps::{HashMap, Map, MapData, loaded_maps},
    programs::SocketFilter,
};
use connshed_common::route::Hook;
use procfs::process::{FDTarget, all_processes};
use rustix::{
    fs::fstat,
    net::{ipproto, sockopt::socket_protocol},
    process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open},
};

use super::{HookContext, HookDriver, Target};
use crate::{
    api::{Condition, ConditionKind},
    config::Service,
    datapath::{Slot, programs::Programs, routes::RouteTable},
    sys::{self, diag::Listener, ffi},
    units::Timestamp,
};

const PROGRAM: &str = "connshed_filter";
const COOKIE_MAP: &str = "CONNSHED_SOCKS";
/// Finding a listener's process scans all of `/proc`, so a failure is not retried at once.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);

pub struct SocketFilterDriver {
    /// The filter passes every packet on a socket whose cookie is not in this map.
    cookies: HashMap<MapData, u64, u8>,
    attached: BTreeMap<u64, Listener>,
    /// When attaching to a listener failed, and why, by cookie.
    failures: BTreeMap<u64, (Timestamp, String)>,
}

impl SocketFilterDriver {
    pub fn new(programs: &mut Programs) -> Result<Self> {
        Ok(Self {
            cookies: programs.take_map(COOKIE_MAP)?,
            attached: BTreeMap::new(),
            failures: BTreeMap::new(),
        })
    }

    fn attach_filter(&mut self, context: &mut HookContext, listener: &Listener) -> Result<()> {
        let socket = open_attachable_listener(listener)?;
        let program: &mut SocketFilter = context.programs.load_program(PROGRAM)?;
        program.attach(&socket)?;
        Ok(self.cookies.insert(&listener.cookie, &1, 0)?)
    }

    fn detach_filters(&mut self, should_keep: impl Fn(u64) -> bool) {
        for (cookie, listener) in self.attached.extract_if(.., |&cookie, _| !should_keep(cookie)) {
            if let Err(error) = self.cookies.remove(&cookie) {
                tracing::warn!("cannot disable the filter on {}: {error}", listener.local);
            }
            // Usually the listener has been closed. Otherwise its filter now passes everything.
            if let Err(error) = duplicate_listener_fd(&listener)
                .and_then(|socket| Ok(SocketFilter::detach(socket)?))
            {
                tracing::debug!("cannot detach the filter from {}: {error:#}", listener.local);
            }
        }
    }
}

impl HookDriver for SocketFilterDriver {
    fn is_used_by(&self, service: &Service) -> bool {
        service.hook() == Hook::SocketFilter
    }

    fn check_target(&mut self, context: &mut HookContext, target: &Target) -> Result<()> {
        context.programs.load_program::<&mut SocketFilter>(PROGRAM)?;
        target.listeners.iter().try_for_each(|listener| {
            open_attachable_listener(listener)
                .map(drop)
                .map_err(|cause| describe_failure(listener, cause))
        })
    }

    fn reconcile_attachments(&mut self, context: &mut HookContext, targets: &[&Target]) {
        let listeners: BTreeMap<_, _> = targets
            .iter()
            .flat_map(|target| &target.listeners)
            .map(|listener| (listener.cookie, listener))
            .collect();
        self.detach_filters(|cookie| listeners.contains_key(&cookie));
        let now = sys::read_clock();
        self.failures.retain(|cookie, (time, _)| {
            listeners.contains_key(cookie) && now < *time + RETRY_INTERVAL
        });
        for (cookie, listener) in listeners {
            if self.attached.contains_key(&cookie) || self.failures.contains_key(&cookie) {
                continue;
            }
            match self.attach_filter(context, listener) {
                Ok(()) => drop(self.attached.insert(cookie, *listener)),
                Err(cause) => drop(
                    self.failures
                        .insert(cookie, (now, describe_failure(listener, cause).to_string())),
                ),
            }
        }
    }

    fn list_faults(&self, target: &Target) -> Vec<Condition> {
        let failure =
            target.listeners.iter().find_map(|listener| self.failures.get(&listener.cookie));
        Vec::from_iter(failure.map(|(_, message)| ConditionKind::NotAttached.with_message(message)))
    }

    fn add_routes(&self, table: &mut RouteTable, service: &Service, slot: Slot) {
        table.add_route(Hook::SocketFilter, service.address, service.port, slot);
    }
}

/// A socket filter has no link, so it must be detached explicitly.
impl Drop for SocketFilterDriver {
    fn drop(&mut self) {
        self.detach_filters(|_| false);
    }
}

fn describe_failure(listener: &Listener, cause: Error) -> Error {
    anyhow!(
        "cannot attach a filter to the listener on {}: {cause:#}; use the sk-lookup hook",
        listener.local
    )
}

fn open_attachable_listener(listener: &Listener) -> Result<OwnedFd> {
    let socket = duplicate_listener_fd(listener)?;
    ensure!(
        socket_protocol(&socket)? != Some(ipproto::MPTCP),
        "it is an MPTCP socket, which takes no filter"
    );
    // A socket has at most one filter.
    ensure!(
        !ffi::has_filter(socket.as_fd())? || is_filter_from_agent(listener),
        "it has a socket filter of its own"
    );
    Ok(socket)
}

/// Listing maps requires `CAP_SYS_ADMIN`; without it, every filter is assumed to be the service's.
fn is_filter_from_agent(listener: &Listener) -> bool {
    loaded_maps()
        .flatten()
        .filter(|map| map.name_as_str() == Some(COOKIE_MAP))
        .filter_map(|map| {
            HashMap::<_, u64, u8>::try_from(Map::HashMap(MapData::from_id(map.id()).ok()?)).ok()
        })
        .any(|cookies| cookies.get(&listener.cookie, 0).is_ok())
}

/// Duplicates the listener from a process that holds it. The duplicate must be closed promptly, or
/// it would keep the port open after the service exits.
fn duplicate_listener_fd(listener: &Listener) -> Result<OwnedFd> {
    let inode = u64::from(listener.inode);
    // Processes and descriptors come and go during the scan.
    for process in all_processes()?.flatten() {
        let mut descriptors = process.fd().into_iter().flatten().flatten();
        let Some(found) =
            descriptors.find(|fd| matches!(fd.target, FDTarget::Socket(id) if id == inode))
        else {
            continue;
        };
        let pid = Pid::from_raw(process.pid).context("a process has no id")?;
        let socket =
            pidfd_getfd(pidfd_open(pid, PidfdFlags::empty())?, found.fd, PidfdGetfdFlags::empty())
                .with_context(|| format!("cannot duplicate it from process {pid}"))?;
        // The descriptor may have been reused for another file since it was read.
        if fstat(&socket)?.st_ino == inode {
            return Ok(socket);
        }
    }
    bail!("no process that the agent can see holds it")
}

//! The control thread's access to one network namespace. No method blocks.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use anyhow::{Context, Result};

use crate::{
    config::ServiceId,
    datapath::{ResponderHandle, ServiceMaps},
    signal::accept_queue::select_listeners,
    sys::{
        self, Namespace, TcpState,
        diag::{Listener, SocketDiag},
        lock_mutex,
    },
    units::Timestamp,
};

/// Services that are stepped together share one reading of the listeners.
const LISTENER_CACHE_TIME: Duration = Duration::from_millis(4);
const TCP_FLAGS_CACHE_TIME: Duration = Duration::from_millis(90);

pub struct NamespaceMonitor {
    pub responder: ResponderHandle,
    maps: Mutex<ServiceMaps>,
    sockets: Mutex<SocketCache>,
}

struct SocketCache {
    diag: SocketDiag,
    /// The kernel can restrict a dump to one port.
    port_filter: Option<u16>,
    listeners: Option<(Timestamp, Vec<Listener>)>,
    tcp: TcpState,
    tcp_flags: Option<(Timestamp, u32)>,
}

impl NamespaceMonitor {
    pub fn open(
        namespace: &Namespace,
        maps: ServiceMaps,
        responder: ResponderHandle,
    ) -> Result<Self> {
        let sockets = SocketCache {
            diag: SocketDiag::open(namespace)?,
            port_filter: None,
            listeners: None,
            tcp: TcpState::open(namespace)
                .context("cannot read the namespace's TCP settings in /proc")?,
            tcp_flags: None,
        };
        Ok(Self { responder, maps: Mutex::new(maps), sockets: Mutex::new(sockets) })
    }

    pub fn lock_maps(&self) -> MutexGuard<'_, ServiceMaps> {
        lock_mutex(&self.maps)
    }

    pub fn set_port_filter(&self, port: Option<u16>) {
        let mut sockets = lock_mutex(&self.sockets);
        (sockets.port_filter, sockets.listeners) = (port, None);
    }

    pub fn list_listeners(&self, now: Timestamp, service: &ServiceId) -> Result<Vec<Listener>> {
        let sockets = &mut *lock_mutex(&self.sockets);
        let cached =
            match sockets.listeners.take().filter(|(time, _)| now < *time + LISTENER_CACHE_TIME) {
                Some(cached) => cached,
                None => {
                    let listeners = sockets.diag.list_listeners(sockets.port_filter)?;
                    (sys::read_clock(), listeners)
                }
            };
        Ok(select_listeners(service, &sockets.listeners.insert(cached).1))
    }

    pub fn read_tcp_flags(&self, now: Timestamp) -> u32 {
        let sockets = &mut *lock_mutex(&self.sockets);
        sockets.tcp_flags.take_if(|(time, _)| now >= *time + TCP_FLAGS_CACHE_TIME);
        sockets.tcp_flags.get_or_insert_with(|| (now, sockets.tcp.read_flags(now))).1
    }
}

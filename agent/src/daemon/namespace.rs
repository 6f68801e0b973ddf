//! What the reconciler has set up in one network namespace.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use anyhow::{Context, Result};

use super::{
    DaemonHandle,
    assignment::{Binding, ServiceConfig},
    monitor::NamespaceMonitor,
    reconcile::ReconcileMessage,
};
use crate::{
    api::Condition,
    config::{Agent, MAX_SERVICES, MAX_SERVICES_IN_CONTAINER, ServiceId, Settings, SourceSettings},
    datapath::{Datapath, DatapathOptions, Responder, Slot, Target},
    signal::{accept_queue::select_listeners, dial::Dialer, poller::Poller, sampler::Sampler},
    sys::{
        Namespace, PortLock, diag::SocketDiag, local_networks::LocalNetworkWatcher, worker::Worker,
    },
};

/// What every namespace is built with.
pub struct SharedResources {
    pub agent: Settings<Agent>,
    pub is_reloadable: bool,
    pub server_worker: Worker,
    pub source_worker: Worker,
    pub responder: Responder,
    pub daemon: DaemonHandle,
}

pub struct NamespaceState {
    datapath: Datapath,
    namespace: Arc<Namespace>,
    monitor: Arc<NamespaceMonitor>,
    diag: SocketDiag,
    network_watcher: LocalNetworkWatcher,
    slot_count: u32,
    port_locks: BTreeMap<u16, PortLock>,
    slots: BTreeMap<ServiceId, Slot>,
    /// While a change is being prepared, a service can have a poller for each of two sources.
    pollers: Vec<(ServiceId, SourceSettings, Arc<Poller>)>,
}

impl NamespaceState {
    pub fn open(config: &ServiceConfig, resources: &mut SharedResources) -> Result<Self> {
        let namespace = Arc::new(Namespace::open(config.id.netns.as_deref())?);
        let slot_count = match config.id.netns {
            _ if !resources.is_reloadable => 1,
            Some(_) => MAX_SERVICES_IN_CONTAINER as u32,
            None => MAX_SERVICES as u32,
        };
        let responder = resources.responder.create_handle();
        let options = DatapathOptions {
            slot_count,
            log_shed: resources.agent.log_shed,
            cgroup_root: resources.agent.cgroup_root.as_deref(),
            responder: Some(responder.clone()),
        };
        let (datapath, maps) = Datapath::load(namespace.clone(), options)?;
        let daemon = resources.daemon.clone();
        let notify = move || daemon.send_to_reconciler(ReconcileMessage::LocalNetworksChanged);
        let network_watcher =
            LocalNetworkWatcher::start_watching(&namespace, &resources.server_worker, notify)
                .context("cannot subscribe to route changes")?;
        Ok(Self {
            datapath,
            network_watcher,
            monitor: Arc::new(NamespaceMonitor::open(&namespace, maps, responder)?),
            diag: SocketDiag::open(&namespace)?,
            namespace,
            slot_count,
            port_locks: BTreeMap::new(),
            slots: BTreeMap::new(),
            pollers: Vec::new(),
        })
    }

    pub fn is_stale(&self) -> bool {
        self.namespace.is_stale()
    }

    /// Acquires what `config` needs, and releases nothing, so that a failure changes nothing.
    pub fn prepare_service(
        &mut self,
        config: &ServiceConfig,
        resources: &SharedResources,
    ) -> Result<()> {
        let port = config.id.port;
        if !self.port_locks.contains_key(&port) {
            self.port_locks.insert(port, PortLock::acquire(&self.namespace, port)?);
        }
        if let Some(source) =
            config.settings.get_source_settings().filter(|_| self.find_poller(config).is_none())
        {
            let dialer =
                Dialer::new(self.namespace.clone(), Some((port, self.datapath.get_own_ports())));
            let poller = Poller::start_polling(
                Sampler::new(source.clone(), dialer)?,
                &resources.source_worker,
            );
            self.pollers.push((config.id.clone(), source, Arc::new(poller)));
        }
        Ok(())
    }

    /// Attaches exactly the hooks that `configs` need. Returns each one's faults and listener cookies.
    pub fn reconcile_hooks(
        &mut self,
        configs: &[&ServiceConfig],
    ) -> Result<Vec<(Vec<Condition>, Vec<u64>)>> {
        let listeners = self.diag.list_listeners(None)?;
        let build_target = |config: &&'_ ServiceConfig| select_listeners(&config.id, &listeners);
        let targets: Vec<_> = configs
            .iter()
            .map(|config| Target { service: &config.settings, listeners: build_target(config) })
            .collect();
        let faults = self.datapath.reconcile_hooks(&targets, false);
        let cookies = targets
            .iter()
            .map(|target| target.listeners.iter().map(|listener| listener.cookie).collect());
        Ok(faults.into_iter().zip(cookies).collect())
    }

    /// Routes `configs`, which have been prepared, and releases everything that they do not need.
    pub fn commit_services(&mut self, configs: &[&ServiceConfig]) -> Result<()> {
        if self.network_watcher.take_change() {
            self.datapath.update_local_networks()?;
        }
        let by_id: BTreeMap<_, _> = configs.iter().map(|config| (&config.id, *config)).collect();
        let previous_slots: BTreeSet<_> = self.slots.values().copied().collect();
        let mut slots = self.slots.clone();
        let released: Vec<_> =
            slots.extract_if(.., |id, _| !by_id.contains_key(id)).map(|(_, slot)| slot).collect();
        // A released slot holds its previous service's policy until the control thread has been told.
        // So it is used last, and is routed by the next reconciliation.
        let unused = (0..self.slot_count).map(Slot).filter(|slot| !previous_slots.contains(slot));
        let mut free_slots = unused.chain(released.iter().copied());
        for &id in by_id.keys() {
            if !slots.contains_key(id) {
                slots.insert(
                    id.clone(),
                    free_slots.next().context("no BPF map slot is free for another service")?,
                );
            }
        }
        let routed = configs.iter().map(|config| (&*config.settings, slots[&config.id]));
        self.datapath.write_routes(routed.filter(|(_, slot)| !released.contains(slot)))?;

        self.slots = slots;
        let ports: BTreeSet<_> = by_id.keys().map(|id| id.port).collect();
        self.port_locks.retain(|port, _| ports.contains(port));
        self.monitor.set_port_filter(ports.first().copied().filter(|_| ports.len() == 1));
        self.pollers.retain(|(id, source, _)| {
            by_id.get(id).is_some_and(|config| {
                config.settings.get_source_settings().as_ref() == Some(source)
            })
        });
        Ok(())
    }

    pub fn build_binding(
        &self,
        config: &ServiceConfig,
        listener_cookies: Vec<u64>,
    ) -> Option<Binding> {
        let (monitor, slot) = (self.monitor.clone(), *self.slots.get(&config.id)?);
        Some(Binding { monitor, slot, poller: self.find_poller(config), listener_cookies })
    }

    fn find_poller(&self, config: &ServiceConfig) -> Option<Arc<Poller>> {
        let expected = config.settings.get_source_settings()?;
        let found =
            self.pollers.iter().find(|(id, source, _)| *id == config.id && *source == expected);
        found.map(|(.., poller)| poller.clone())
    }
}

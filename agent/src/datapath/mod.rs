//! Loads and attaches the eBPF programs, and reads and writes their maps. All use of aya is here.
//!
//! One network namespace has one [`Datapath`], which may block, and one [`ServiceMaps`], which
//! never does and is used on the control thread.

mod dnat;
mod hooks;
mod maps;
pub mod policy;
mod programs;
mod responder;
mod routes;

use std::{path::Path, sync::Arc};

use anyhow::{Context, Result};
use aya::util::KernelVersion;
use connshed_common::route::Hook;
use ipnet::{Ipv4Net, Ipv6Net};
use rustix::thread::CapabilitySet;
use tracing::warn;

use self::{
    dnat::DnatDetector,
    hooks::{HookContext, HookDriver},
    programs::Programs,
    routes::{RouteMaps, RouteTable},
};
pub use self::{
    hooks::Target,
    maps::{MappedRequestStats, OwnPort, OwnPorts, ServiceMaps, Slot},
    responder::{Responder, ResponderAction, ResponderHandle},
};
use crate::{
    api::Condition,
    config::{Service, get_hook_name},
    sys::{Namespace, local_networks::list_local_networks, privilege},
};

pub struct DatapathOptions<'a> {
    pub slot_count: u32,
    pub log_shed: bool,
    pub cgroup_root: Option<&'a Path>,
    /// `None` if no shedding hook will be attached.
    pub responder: Option<ResponderHandle>,
}

pub struct Datapath {
    // The hooks come first, so that they are detached before anything that they use is closed.
    hooks: Vec<Box<dyn HookDriver>>,
    context: HookContext,
    routes: RouteMaps,
    own_ports: OwnPorts,
    dnat: DnatDetector,
}

impl Datapath {
    pub fn load(
        namespace: Arc<Namespace>,
        options: DatapathOptions,
    ) -> Result<(Self, ServiceMaps)> {
        let mut programs = Programs::load(&namespace, options.slot_count, options.log_shed)?;
        let maps = ServiceMaps::new(&mut programs, options.log_shed)?;
        let datapath = Self {
            hooks: hooks::create_drivers(&mut programs, &options)?,
            routes: RouteMaps::new(&mut programs)?,
            own_ports: OwnPorts::new(&mut programs)?,
            dnat: DnatDetector::default(),
            context: HookContext { programs, namespace },
        };
        Ok((datapath, maps))
    }

    /// Tests, for each hook that `target` uses, whether it could be attached. Attaches nothing.
    pub fn check_hooks(&mut self, target: &Target) -> Result<()> {
        let mut hooks = self.hooks.iter_mut().filter(|hook| hook.is_used_by(target.service));
        hooks.try_for_each(|hook| hook.check_target(&mut self.context, target))
    }

    /// Attaches the hooks that `targets` use, detaches the others, and returns each target's faults.
    /// With `is_observing_only`, hooks that can shed are left out.
    pub fn reconcile_hooks(
        &mut self,
        targets: &[Target],
        is_observing_only: bool,
    ) -> Vec<Vec<Condition>> {
        self.dnat.update_faults(&self.context.namespace, targets);
        let mut faults: Vec<_> =
            targets.iter().map(|target| Vec::from_iter(self.dnat.get_fault(target))).collect();
        for hook in self.hooks.iter_mut().filter(|hook| !(is_observing_only && hook.can_shed())) {
            let (indices, users): (Vec<_>, Vec<_>) = targets
                .iter()
                .enumerate()
                .filter(|(_, target)| hook.is_used_by(target.service))
                .unzip();
            hook.reconcile_attachments(&mut self.context, &users);
            for (index, target) in indices.into_iter().zip(users) {
                faults[index].extend(hook.list_faults(target));
            }
        }
        faults
    }

    /// Routes each service's traffic to its slot, and removes every other route.
    pub fn write_routes<'a>(
        &mut self,
        services: impl Iterator<Item = (&'a Service, Slot)>,
    ) -> Result<()> {
        let mut table = RouteTable::default();
        for (service, slot) in services {
            for hook in self.hooks.iter().filter(|hook| hook.is_used_by(service)) {
                hook.add_routes(&mut table, service, slot);
            }
            service
                .iter_class_networks()
                .for_each(|(network, class)| table.add_class(slot, network, class));
        }
        self.routes.write_table(&table)
    }

    /// Restricts sk_lookup to the namespace's local routes. If those cannot be read or stored, it
    /// acts on every destination, so that the services stay protected.
    pub fn update_local_networks(&mut self) -> Result<()> {
        self.dnat.invalidate_scan();
        let networks =
            list_local_networks(&self.context.namespace).context("cannot list the local routes");
        networks.and_then(|networks| self.routes.write_local_networks(&networks)).or_else(|error| {
            warn!("forwarded packets may be counted as connections: {error:#}");
            self.routes.write_local_networks(
                &[Ipv4Net::default().into(), Ipv6Net::default().into()].into(),
            )
        })
    }

    pub fn get_own_ports(&self) -> OwnPorts {
        self.own_ports.clone()
    }
}

/// `BPF_CMPXCHG` came in Linux 5.12, and XDP programs that accept jumbo frames in 5.18.
pub fn check_kernel(service: &Service) -> Result<KernelVersion> {
    let min_version = if service.get_hook() == Hook::Xdp { (5, 18) } else { (5, 12) };
    privilege::check_kernel(&format!("the {} hook", get_hook_name(service.get_hook())), min_version)
}

pub fn check_capabilities(service: &Service) -> Result<()> {
    let mut needed = CapabilitySet::BPF | CapabilitySet::NET_ADMIN | CapabilitySet::PERFMON;
    needed.set(CapabilitySet::SYS_ADMIN, service.netns.is_some());
    needed.set(CapabilitySet::SYS_PTRACE, service.get_hook() == Hook::SocketFilter);
    privilege::check_capabilities(needed)
        .with_context(|| format!("cannot protect port {}", service.port))
}

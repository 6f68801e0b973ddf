//! The XDP hook, on each interface that a service names.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use aya::programs::{Xdp, XdpMode, links::FdLink};
use connshed_common::route::Hook;
use tracing::{info, warn};

use super::{HookContext, HookDriver, Target};
use crate::{
    api::{Condition, ConditionKind},
    config::Service,
    datapath::{Slot, routes::RouteTable},
    sys::{Interfaces, interfaces::Interface},
};

const PROGRAM: &str = "connshed_xdp";
const MAX_SUGGESTED_NAMES: usize = 8;

struct Attachment {
    interface_index: u32,
    program_id: u32,
    /// The kernel detaches the program when this is closed, however the agent exits.
    _link: FdLink,
}

/// The maps are keyed by the interface name in the settings.
#[derive(Default)]
pub struct XdpDriver {
    attachments: BTreeMap<String, Attachment>,
    faults: BTreeMap<String, Condition>,
    interfaces: Interfaces,
}

impl XdpDriver {
    /// Attaches to the interface `name` unless that is done, and returns whether it is up. An
    /// attachment stays with a renamed interface until another interface takes the name.
    fn attach_by_name(&mut self, context: &mut HookContext, name: &str) -> Result<bool> {
        let named = self.interfaces.find_link(name);
        let is_attached = |link: &&Interface| {
            self.attachments.get(name).is_some_and(|attachment| {
                (attachment.interface_index, Some(attachment.program_id))
                    == (link.index, link.xdp_program)
            })
        };
        if let Some(link) = self.interfaces.links.iter().find(is_attached)
            && named.is_none_or(|named| named.index == link.index)
        {
            return Ok(link.is_up);
        }
        self.attachments.remove(name);
        let link = named.ok_or_else(|| describe_missing_interface(&self.interfaces))?;
        // The interface may be attached under its previous name.
        let renamed =
            self.attachments.extract_if(.., |_, other| other.interface_index == link.index).next();
        let attachment = renamed
            .map_or_else(|| attach_program(context, link), |(_, attachment)| Ok(attachment))?;
        self.attachments.insert(name.to_owned(), attachment);
        Ok(link.is_up)
    }
}

impl HookDriver for XdpDriver {
    fn is_used_by(&self, service: &Service) -> bool {
        service.get_hook() == Hook::Xdp
    }

    fn check_target(&mut self, context: &mut HookContext, target: &Target) -> Result<()> {
        context.programs.load_program::<&mut Xdp>(PROGRAM)?;
        let interfaces =
            Interfaces::from_namespace(&context.namespace).context("cannot list the interfaces")?;
        target.service.interface.iter().try_for_each(|name| {
            let link =
                interfaces.find_link(name).ok_or_else(|| describe_missing_interface(&interfaces));
            link.and_then(check_attachable).map_err(|cause| describe_failure(name, cause))
        })
    }

    fn reconcile_attachments(&mut self, context: &mut HookContext, targets: &[&Target]) {
        let names: BTreeSet<_> =
            targets.iter().flat_map(|target| &target.service.interface).collect();
        self.attachments.retain(|name, _| names.contains(name));
        if names.is_empty() {
            return;
        }
        match Interfaces::from_namespace(&context.namespace) {
            Ok(interfaces) => self.interfaces = interfaces,
            Err(error) if names.iter().all(|name| self.attachments.contains_key(*name)) => {
                return warn!("cannot list the interfaces, so changes to them are missed: {error}");
            }
            Err(error) => warn!("cannot list the interfaces: {error}"),
        }
        self.faults.clear();
        for name in names {
            let fault = match self.attach_by_name(context, name) {
                Ok(true) => continue,
                Ok(false) => ConditionKind::InterfaceDown.with_message(format!(
                    "{} is down, so no client reaches the service through it",
                    name.escape_debug()
                )),
                Err(cause) => {
                    ConditionKind::NotAttached.with_message(describe_failure(name, cause))
                }
            };
            self.faults.insert(name.clone(), fault);
        }
    }

    fn list_faults(&self, target: &Target) -> Vec<Condition> {
        target.service.interface.iter().filter_map(|name| self.faults.get(name)).cloned().collect()
    }

    /// XDP also sees forwarded packets, so it has a route for each local address and no wildcard.
    fn add_routes(&self, table: &mut RouteTable, service: &Service, slot: Slot) {
        for &address in &self.interfaces.addresses {
            if service.address.is_none_or(|only| only == address) {
                table.add_route(Hook::Xdp, Some(address), service.port, slot);
            }
        }
        self.interfaces
            .links
            .iter()
            .filter_map(|link| link.mac)
            .for_each(|mac| table.add_local_mac(mac));
    }
}

fn describe_failure(name: &str, cause: Error) -> Error {
    anyhow!(
        "cannot attach XDP to {}: {cause:#}; leave out --interface to shed at the socket",
        name.escape_debug()
    )
}

fn describe_missing_interface(interfaces: &Interfaces) -> Error {
    let ethernet =
        interfaces.links.iter().filter(|link| link.mac.is_some()).take(MAX_SUGGESTED_NAMES);
    let names: Vec<_> = ethernet.map(|link| link.name.escape_debug().to_string()).collect();
    anyhow!("there is no such interface (the Ethernet ones are [{}])", names.join(", "))
}

fn check_attachable(link: &Interface) -> Result<()> {
    if let Some(program) = link.xdp_program {
        bail!("program {program} is attached there");
    }
    ensure!(link.mac.is_some(), "it is not an Ethernet interface");
    Ok(())
}

fn attach_program(context: &mut HookContext, link: &Interface) -> Result<Attachment> {
    check_attachable(link)?;
    let program: &mut Xdp = context.programs.load_program(PROGRAM)?;
    // The mode is explicit because the default does not report which one was used. A veth in driver
    // mode loses every `XDP_TX` unless its peer has GRO or a program.
    let (link_id, mode) = context.namespace.run_inside(|| {
        let native = (!link.is_veth).then(|| program.attach(link.index, XdpMode::Driver));
        Ok(match native {
            Some(Ok(id)) => (Ok(id), "native"),
            _ => (program.attach(link.index, XdpMode::Skb), "generic"),
        })
    })?;
    // Where the link call fails aya attaches by netlink, which would outlive a crash.
    let fd_link =
        program.take_link(link_id?)?.try_into().context("the kernel offers no XDP link")?;
    info!("attached XDP to {} in {mode} mode", link.name.escape_debug());
    Ok(Attachment { interface_index: link.index, program_id: program.info()?.id(), _link: fd_link })
}

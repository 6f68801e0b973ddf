//! The attachment points of the eBPF programs. To add one, implement [`HookDriver`] in a new file
//! and add it to [`create_drivers`].

mod cgroup;
mod sk_lookup;
mod socket_filter;
mod xdp;

use std::sync::Arc;

use anyhow::Result;

use super::{DatapathOptions, Slot, programs::Programs, routes::RouteTable};
use crate::{
    api::Condition,
    config::Service,
    sys::{Namespace, diag::Listener},
};

pub struct HookContext {
    pub programs: Programs,
    pub namespace: Arc<Namespace>,
}

/// A service, and the listeners that it has at present.
pub struct Target<'a> {
    pub service: &'a Service,
    pub listeners: Vec<Listener>,
}

/// Manages one hook's attachments in one namespace. Dropping it detaches them. Any method may block.
pub trait HookDriver {
    fn is_used_by(&self, service: &Service) -> bool;

    fn can_shed(&self) -> bool {
        true
    }

    /// Fails if the hook could not be attached for `target`. Attaches nothing.
    fn check_target(&mut self, context: &mut HookContext, target: &Target) -> Result<()>;

    /// Attaches wherever `targets` need the hook, and detaches everywhere else. It is called every
    /// second, and whenever the settings or the listeners change.
    fn reconcile_attachments(&mut self, context: &mut HookContext, targets: &[&Target]);

    /// Returns what the latest reconciliation found wrong for `target`.
    fn list_faults(&self, target: &Target) -> Vec<Condition>;

    fn add_routes(&self, table: &mut RouteTable, service: &Service, slot: Slot);
}

pub fn create_drivers(
    programs: &mut Programs,
    options: &DatapathOptions,
) -> Result<Vec<Box<dyn HookDriver>>> {
    Ok(vec![
        Box::new(sk_lookup::SkLookupDriver::new(programs, options.responder.clone())?),
        Box::new(xdp::XdpDriver::default()),
        Box::new(socket_filter::SocketFilterDriver::new(programs)?),
        Box::new(cgroup::CgroupDriver::new(options.cgroup_root)),
    ])
}

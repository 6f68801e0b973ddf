//! Request accounting, on the cgroup of each listener.
//!
//! Attaching there and not at the root keeps the programs off other services' packets, and stays
//! within the kernel's limit of 64 programs a cgroup on a host with many agents.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs::File,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use aya::programs::{CgroupAttachMode, CgroupSkb, CgroupSkbAttachType, cgroup_skb::CgroupSkbLink};

use super::{HookContext, HookDriver, Target};
use crate::{
    api::{Condition, ConditionKind},
    config::Service,
    datapath::{Slot, routes::RouteTable},
    sys::cgroup::find_cgroup,
};

const PROGRAMS: [(&str, CgroupSkbAttachType); 2] =
    [("connshed_out", CgroupSkbAttachType::Egress), ("connshed_in", CgroupSkbAttachType::Ingress)];

pub struct CgroupDriver {
    root: Option<PathBuf>,
    /// The directory of each listener's cgroup, by id, or why it is not attached.
    directories: BTreeMap<Option<u64>, Result<PathBuf, String>>,
    /// A restarted service can have a new cgroup at the same path, so the key includes the id.
    links: BTreeMap<(Option<u64>, PathBuf), Vec<CgroupSkbLink>>,
}

impl CgroupDriver {
    pub fn new(root: Option<&Path>) -> Self {
        Self {
            root: root.map(Path::to_owned),
            directories: BTreeMap::new(),
            links: BTreeMap::new(),
        }
    }

    fn find_directory(&self, id: Option<u64>) -> Result<PathBuf, String> {
        let directory = id
            .context("the kernel reports no cgroup for the listener")
            .and_then(|id| find_cgroup(id, self.root.as_deref()));
        directory.map_err(|error| {
            format!("{error:#}. Mount the host's cgroup v2 tree and name it in --cgroup-root")
        })
    }
}

impl HookDriver for CgroupDriver {
    fn is_used_by(&self, _: &Service) -> bool {
        true
    }

    fn can_shed(&self) -> bool {
        false
    }

    /// The agent runs without request accounting, so nothing here is fatal.
    fn check_target(&mut self, _: &mut HookContext, _: &Target) -> Result<()> {
        Ok(())
    }

    fn reconcile_attachments(&mut self, context: &mut HookContext, targets: &[&Target]) {
        let ids: BTreeSet<_> = targets
            .iter()
            .flat_map(|target| &target.listeners)
            .map(|listener| listener.cgroup_id)
            .collect();
        self.directories.retain(|id, directory| ids.contains(id) && directory.is_ok());
        for id in ids {
            if !self.directories.contains_key(&id) {
                self.directories.insert(id, self.find_directory(id));
            }
        }
        // A program also runs for its cgroup's descendants, and must see each packet once.
        let mut needed: Vec<_> = self
            .directories
            .iter()
            .filter_map(|(&id, directory)| Some((id, directory.clone().ok()?)))
            .collect();
        needed.sort_by(|a, b| a.1.cmp(&b.1));
        needed.dedup_by(|descendant, ancestor| descendant.1.starts_with(&ancestor.1));
        self.links.retain(|key, _| needed.contains(key));
        for key in needed {
            if self.links.contains_key(&key) {
                continue;
            }
            match attach_programs(context, &key.1) {
                Ok(links) => drop(self.links.insert(key, links)),
                Err(error) => {
                    let is_covered = |directory: &&mut Result<PathBuf, String>| {
                        directory.as_ref().is_ok_and(|path| path.starts_with(&key.1))
                    };
                    self.directories
                        .values_mut()
                        .filter(is_covered)
                        .for_each(|directory| *directory = Err(format!("{error:#}")));
                }
            }
        }
    }

    fn list_faults(&self, target: &Target) -> Vec<Condition> {
        let error = target
            .listeners
            .iter()
            .find_map(|listener| self.directories.get(&listener.cgroup_id)?.as_ref().err());
        Vec::from_iter(error.map(|error| {
            ConditionKind::AccountingUnavailable.with_message(format!(
                "requests are not measured, so only the accept queue and --scrape or --pgbouncer can show overload, and client timeouts are unknown: {error}"
            ))
        }))
    }

    fn add_routes(&self, table: &mut RouteTable, service: &Service, slot: Slot) {
        table.add_accounting_route(service.address, service.port, slot);
    }
}

/// The kernel detaches a program when its link is closed, however the agent exits.
fn attach_programs(context: &mut HookContext, directory: &Path) -> Result<Vec<CgroupSkbLink>> {
    let cgroup = File::open(directory).with_context(|| format!("cannot open {directory:?}"))?;
    let attach_program = |(name, direction)| {
        let program: &mut CgroupSkb = context.programs.load_program(name)?;
        // Links always coexist with other programs, and the kernel rejects any other mode for them.
        let link = program.attach(&cgroup, direction, CgroupAttachMode::Single);
        Ok(program.take_link(link.with_context(|| format!("cannot attach to {directory:?}"))?)?)
    };
    PROGRAMS.into_iter().map(attach_program).collect()
}

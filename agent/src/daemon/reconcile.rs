//! Makes the kernel's state match the settings: at start-up, on a reload or `set`, and every second.
//! A change of settings is applied completely or not at all.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    net::SocketAddr,
    path::PathBuf,
    sync::{
        Arc,
        mpsc::{Receiver, RecvTimeoutError},
    },
    time::Duration,
};

use anyhow::{Result, bail, ensure};

use super::{
    DaemonHandle,
    agent_check::AgentCheck,
    assignment::{Assignment, Configuration, ServiceConfig},
    event_log::PendingEvent,
    event_loop::ControlMessage,
    namespace::{NamespaceState, SharedResources},
};
use crate::{
    api::{ConditionKind, ReplySender, RequestError, Response, Target},
    config::{Config, ConfigSource, Entries, Service, ServiceId, Settings, get_hook_name},
    datapath, sys,
};

/// Interfaces, addresses and namespaces are checked this often.
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(1);

pub enum ReconcileMessage {
    GetConfig(ReplySender),
    Set { target: Target, changes: Entries, reply: ReplySender },
    Reload(ConfigSource),
    ListenersChanged,
    LocalNetworksChanged,
    Stop,
}

pub struct Reconciler {
    resources: SharedResources,
    daemon: DaemonHandle,
    assignments: Vec<Assignment>,
    /// By the `netns` setting. A namespace that no longer exists has no entry.
    namespaces: BTreeMap<Option<PathBuf>, NamespaceState>,
    agent_checks: BTreeMap<SocketAddr, Arc<AgentCheck>>,
    reload_error: Option<String>,
    events: Vec<PendingEvent>,
}

impl Reconciler {
    pub fn new(resources: SharedResources, daemon: DaemonHandle) -> Self {
        Self {
            resources,
            daemon,
            assignments: Vec::new(),
            namespaces: BTreeMap::new(),
            agent_checks: BTreeMap::new(),
            reload_error: None,
            events: Vec::new(),
        }
    }

    pub fn load_services(&mut self, services: Vec<Settings<Service>>) -> Result<Configuration> {
        self.apply_file_settings(services).map(|()| self.take_configuration())
    }

    /// Detaches every hook before it returns.
    pub fn run_until_stopped(mut self, messages: &Receiver<ReconcileMessage>) {
        let mut next_maintenance = sys::read_clock() + MAINTENANCE_INTERVAL;
        loop {
            let mut reply = None;
            match messages.recv_timeout(next_maintenance.saturating_sub(sys::read_clock())) {
                Ok(ReconcileMessage::Stop) | Err(RecvTimeoutError::Disconnected) => return,
                Ok(ReconcileMessage::GetConfig(sender)) => {
                    reply = Some((sender, Ok(Response::Text(self.build_config().to_toml()))));
                }
                // A command whose client has timed out must not take effect later, unannounced.
                Ok(ReconcileMessage::Set { reply: sender, .. }) if sender.is_closed() => continue,
                Ok(ReconcileMessage::Set { target, changes, reply: sender }) => {
                    reply =
                        Some((sender, self.apply_changes(&target, &changes).map(Response::Text)));
                }
                Ok(ReconcileMessage::Reload(source)) => self.reload_config(&source),
                Ok(ReconcileMessage::ListenersChanged | ReconcileMessage::LocalNetworksChanged)
                | Err(RecvTimeoutError::Timeout) => {
                    next_maintenance = sys::read_clock() + MAINTENANCE_INTERVAL;
                    self.run_maintenance();
                }
            }
            let configuration = self.take_configuration();
            self.daemon.send_to_control(ControlMessage::Configure(configuration, reply));
        }
    }

    fn take_configuration(&mut self) -> Configuration {
        Configuration {
            assignments: self.assignments.clone(),
            reload_error: self.reload_error.clone(),
            events: std::mem::take(&mut self.events),
        }
    }

    fn list_configs(&self) -> Vec<Arc<ServiceConfig>> {
        self.assignments.iter().map(|assignment| assignment.config.clone()).collect()
    }

    fn build_config(&self) -> Config {
        let services = self.assignments.iter().map(|assignment| assignment.config.settings.clone());
        Config { agent: self.resources.agent.clone(), services: services.collect() }
    }

    /// The file replaces whatever `set` has changed.
    fn reload_config(&mut self, source: &ConfigSource) {
        let previous_count = self.assignments.len();
        let result = source.load_config().and_then(|config| {
            ensure!(
                *config.agent == *self.resources.agent,
                "a top-level key has changed, and those require a restart"
            );
            self.apply_file_settings(config.services)
        });
        self.reload_error = result.err().map(|error| format!("{error:#}"));
        self.events.push(match (&self.reload_error, self.assignments.len()) {
            (Some(error), _) => {
                PendingEvent::from_warning(None, format!("the reload failed, and the running settings are unchanged: {error}"))
            }
            (None, 0) if previous_count > 0 => PendingEvent::from_warning(
                None,
                format!("the reload removed all {previous_count} service(s), so no port is protected; check the file"),
            ),
            (None, count) => PendingEvent::from_info(None, format!("reloaded the settings of {count} service(s)")),
        });
        sys::ffi::release_free_memory();
    }

    fn apply_file_settings(&mut self, services: Vec<Settings<Service>>) -> Result<()> {
        let build_config = |settings: Settings<Service>| {
            let entries = settings.get_entries().clone();
            Arc::new(ServiceConfig::new(settings, entries))
        };
        let result = self.apply_configs(services.into_iter().map(build_config).collect());
        sys::ffi::release_free_memory();
        result
    }

    fn apply_changes(
        &mut self,
        target: &Target,
        changes: &Entries,
    ) -> Result<String, RequestError> {
        if let Some(key) = changes.0.keys().find(|key| ServiceId::KEYS.contains(&key.as_str())) {
            return Err(RequestError::from_usage(format!(
                "{key} identifies the service, and cannot be set; change the file and reload"
            )));
        }
        let mut configs = self.list_configs();
        let indices = target
            .select_services(configs.iter().map(|config| (config.id.port, &*config.name)), false)?;
        let mut events = Vec::new();
        for index in indices {
            let old = &configs[index];
            let settings = Settings::from_entries(old.settings.get_entries().with_changes(changes))
                .map_err(RequestError::from_usage)?;
            let new = ServiceConfig::new(settings, old.loaded_entries.clone());
            let describe_change = |key: &String| {
                format!("{key}={} (was {})", new.display_setting(key), old.display_setting(key))
            };
            let message = format!(
                "set {}",
                changes.0.keys().map(describe_change).collect::<Vec<_>>().join(", ")
            );
            events.push(PendingEvent::from_info(Some(&new.name), message));
            configs[index] = Arc::new(new);
        }
        let services = configs.iter().map(|config| config.settings.clone()).collect();
        Config::new(self.resources.agent.clone(), services).map_err(RequestError::from_usage)?;
        self.apply_configs(configs).map_err(RequestError::from_failure)?;
        let reply = events.iter().map(PendingEvent::format_line).collect();
        self.events.extend(events);
        Ok(reply)
    }

    /// Makes `configs` the protected services, or fails and restores the previous ones.
    fn apply_configs(&mut self, configs: Vec<Arc<ServiceConfig>>) -> Result<()> {
        let previous = self.list_configs();
        let result = self.prepare_services(&previous, &configs);
        if result.is_ok() {
            self.record_changes(&previous, &configs);
        }
        self.commit_services(if result.is_ok() { &configs } else { &previous });
        result
    }

    /// Acquires resources and attaches hooks for `configs`, in addition to those of `previous`.
    fn prepare_services(
        &mut self,
        previous: &[Arc<ServiceConfig>],
        configs: &[Arc<ServiceConfig>],
    ) -> Result<()> {
        let previous_groups = group_by_namespace(previous);
        for (netns, group) in group_by_namespace(configs) {
            let running = previous_groups.get(netns).map_or(&[][..], Vec::as_slice);
            let running_by_id: BTreeMap<_, _> =
                running.iter().map(|config| (&config.id, &config.settings)).collect();
            let state = match self.namespaces.entry(netns.clone()) {
                Entry::Occupied(entry) => entry.into_mut(),
                // A container that has exited does not prevent other changes.
                Entry::Vacant(_)
                    if group.iter().all(|config| running_by_id.contains_key(&config.id)) =>
                {
                    continue;
                }
                Entry::Vacant(entry) => {
                    entry.insert(NamespaceState::open(group[0], &mut self.resources)?)
                }
            };
            let has_new_hook = |config: &&ServiceConfig| {
                let new = &config.settings;
                running_by_id.get(&config.id).is_none_or(|old| {
                    (old.get_hook(), &old.interface) != (new.get_hook(), &new.interface)
                })
            };
            let added: Vec<_> = group.iter().copied().filter(has_new_hook).collect();
            for config in &added {
                datapath::check_kernel(&config.settings)?;
                datapath::check_capabilities(&config.settings)?;
            }
            group.iter().try_for_each(|config| state.prepare_service(config, &self.resources))?;
            if added.is_empty() {
                continue;
            }
            let results = state.reconcile_hooks(&[&added, running].concat())?;
            let mut faults = results.into_iter().take(added.len()).flat_map(|(faults, _)| faults);
            if let Some(fault) = faults.find(|fault| fault.kind == ConditionKind::NotAttached) {
                bail!(fault.message);
            }
        }
        for address in configs.iter().filter_map(|config| config.settings.agent_check) {
            if let Entry::Vacant(entry) = self.agent_checks.entry(address) {
                entry.insert(Arc::new(AgentCheck::start_server(
                    address,
                    &self.resources.server_worker,
                )?));
            }
        }
        Ok(())
    }

    /// Attaches and routes exactly `configs`, and rebuilds the assignments. An error becomes a fault.
    fn commit_services(&mut self, configs: &[Arc<ServiceConfig>]) {
        let groups = group_by_namespace(configs);
        self.namespaces.retain(|netns, _| groups.contains_key(netns));
        self.agent_checks.retain(|address, _| {
            configs.iter().any(|config| config.settings.agent_check == Some(*address))
        });
        let mut bindings = BTreeMap::new();
        for (netns, group) in groups {
            let Some(state) = self.namespaces.get_mut(netns) else { continue };
            let results = state
                .reconcile_hooks(&group)
                .and_then(|results| state.commit_services(&group).map(|()| results));
            for (index, config) in group.iter().enumerate() {
                let (faults, cookies) = match &results {
                    Ok(results) => results[index].clone(),
                    Err(error) => {
                        (vec![ConditionKind::NotAttached.with_message(error)], Vec::new())
                    }
                };
                bindings.insert(&config.id, (state.build_binding(config, cookies), faults));
            }
        }
        let build_assignment = |config: &Arc<ServiceConfig>| {
            let (binding, faults) = bindings.remove(&config.id).unwrap_or_else(|| {
                let message = "the network namespace no longer exists; the agent resumes if its path is created again";
                (None, vec![ConditionKind::NamespaceGone.with_message(message)])
            });
            let agent_check = config
                .settings
                .agent_check
                .and_then(|address| self.agent_checks.get(&address).cloned());
            Assignment { config: config.clone(), binding, faults, agent_check }
        };
        self.assignments = configs.iter().map(build_assignment).collect();
    }

    fn record_changes(&mut self, previous: &[Arc<ServiceConfig>], configs: &[Arc<ServiceConfig>]) {
        let mut removed: BTreeMap<_, _> =
            previous.iter().map(|config| (&config.id, config)).collect();
        for config in configs {
            let (port, hook, action) =
                (config.id.port, config.settings.get_hook(), config.settings.action);
            if removed
                .remove(&config.id)
                .is_none_or(|old| (old.settings.get_hook(), old.settings.action) != (hook, action))
            {
                let dry_run = if config.settings.dry_run { ", as a dry run" } else { "" };
                let message = format!(
                    "protecting port {port} with the {} hook and the {action} action{dry_run}",
                    get_hook_name(hook)
                );
                self.events.push(PendingEvent::from_info(Some(&config.name), message));
            }
        }
        self.events.extend(
            removed
                .values()
                .map(|config| PendingEvent::from_info(Some(&config.name), "no longer protected")),
        );
    }

    /// Releases namespaces whose container has exited, and opens those that have been recreated. A
    /// path under `/proc` is never reopened, because a process id is reused by another process.
    fn run_maintenance(&mut self) {
        self.namespaces.retain(|_, state| !state.is_stale());
        let configs = self.list_configs();
        let mut errors = BTreeMap::new();
        for (netns, group) in group_by_namespace(&configs) {
            let is_recreated = |path: &PathBuf| path.exists() && !path.starts_with("/proc");
            if self.namespaces.contains_key(netns) || !netns.as_ref().is_some_and(is_recreated) {
                continue;
            }
            let opened =
                NamespaceState::open(group[0], &mut self.resources).and_then(|mut state| {
                    group
                        .iter()
                        .try_for_each(|config| state.prepare_service(config, &self.resources))
                        .map(|()| state)
                });
            match opened {
                Ok(state) => drop(self.namespaces.insert(netns.clone(), state)),
                Err(error) => drop(errors.insert(netns, error)),
            }
        }
        self.commit_services(&configs);
        for assignment in &mut self.assignments {
            if let Some(error) = errors.get(&assignment.config.id.netns) {
                assignment.faults = vec![ConditionKind::NotAttached.with_message(error)];
            }
        }
    }
}

fn group_by_namespace(
    configs: &[Arc<ServiceConfig>],
) -> BTreeMap<&Option<PathBuf>, Vec<&ServiceConfig>> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for config in configs {
        groups.entry(&config.id.netns).or_default().push(&**config);
    }
    groups
}

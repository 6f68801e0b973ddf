//! What the reconciler hands to the control thread.

use std::{collections::BTreeMap, sync::Arc};

use super::{agent_check::AgentCheck, event_log::PendingEvent, monitor::NamespaceMonitor};
use crate::{
    api::Condition,
    config::{Entries, Service, ServiceId, Settings},
    datapath::Slot,
    signal::poller::Poller,
};

/// The maximum number of a list's values that `status` shows.
const MAX_LISTED_VALUES: usize = 8;

/// The complete state that the control thread should have.
pub struct Configuration {
    /// In the order of the config file.
    pub assignments: Vec<Assignment>,
    /// Why the last reload changed nothing.
    pub reload_error: Option<String>,
    pub events: Vec<PendingEvent>,
}

#[derive(Clone)]
pub struct Assignment {
    pub config: Arc<ServiceConfig>,
    /// `None` while the service's namespace does not exist.
    pub binding: Option<Binding>,
    pub faults: Vec<Condition>,
    pub agent_check: Option<Arc<AgentCheck>>,
}

/// A service's resources in its namespace.
#[derive(Clone)]
pub struct Binding {
    pub monitor: Arc<NamespaceMonitor>,
    pub slot: Slot,
    pub poller: Option<Arc<Poller>>,
    /// The cookies of the listeners for which the hooks have been reconciled.
    pub listener_cookies: Vec<u64>,
}

/// A service's settings, and the values derived from them.
pub struct ServiceConfig {
    pub settings: Settings<Service>,
    pub id: ServiceId,
    pub name: String,
    /// The settings before any `set`.
    pub loaded_entries: Entries,
    /// Every effective setting, as text that is safe to display.
    pub displayed_settings: BTreeMap<String, String>,
}

impl ServiceConfig {
    pub fn new(settings: Settings<Service>, loaded_entries: Entries) -> Self {
        let format_entry = |(key, values, _): (String, Vec<String>, bool)| {
            let mut values = settings.redacted(&key).map_or(values, |value| vec![value]);
            let ellipsis = if values.len() > MAX_LISTED_VALUES { ",…" } else { "" };
            values.truncate(MAX_LISTED_VALUES);
            (key, values.join(",").replace(char::is_control, " ") + ellipsis)
        };
        let displayed_settings = settings.effective().into_iter().map(format_entry).collect();
        Self {
            id: settings.id(),
            name: settings.name(),
            settings,
            loaded_entries,
            displayed_settings,
        }
    }

    /// Returns the keys that `set` has changed.
    pub fn list_changed_keys(&self) -> Vec<String> {
        let (current, loaded) = (&self.settings.entries().0, &self.loaded_entries.0);
        let keys = current.keys().chain(loaded.keys().filter(|key| !current.contains_key(*key)));
        keys.filter(|key| current.get(*key) != loaded.get(*key)).cloned().collect()
    }

    pub fn display_setting(&self, key: &str) -> &str {
        self.displayed_settings.get(key).map_or("(default)", String::as_str)
    }
}

//! The maps that resolve a connection to its service and class.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::IpAddr,
};

use anyhow::{Context, Result, ensure};
use aya::{
    Pod,
    maps::{Array, HashMap, LpmTrie, MapData, MapError, lpm_trie::Key},
};
use connshed_common::route::{ClassKey, Hook, MAX_LOCAL_NETWORKS, MAX_ROUTES, Route};
use ipnet::IpNet;

use super::{Slot, programs::Programs};

/// The intended contents of the maps.
#[derive(Debug, Default, PartialEq)]
pub struct RouteTable {
    routes: BTreeMap<Route, u32>,
    classes: BTreeMap<(u32, ClassKey), u32>,
    local_macs: BTreeMap<[u8; 6], u8>,
    /// The words of the bitmap of ports with request accounting.
    port_words: BTreeMap<u32, u64>,
}

impl RouteTable {
    pub fn add_route(&mut self, hook: Hook, address: Option<IpAddr>, port: u16, slot: Slot) {
        self.routes
            .insert(Route::new(hook, address.map(Into::into).unwrap_or_default(), port), slot.0);
    }

    pub fn add_accounting_route(&mut self, address: Option<IpAddr>, port: u16, slot: Slot) {
        self.routes.insert(
            Route::for_accounting(address.map(Into::into).unwrap_or_default(), port),
            slot.0,
        );
        let port = u32::from(port);
        *self.port_words.entry(port / u64::BITS).or_default() |= 1 << (port % u64::BITS);
    }

    pub fn add_class(&mut self, slot: Slot, network: IpNet, class: usize) {
        self.classes.insert(build_prefix_key(slot, network), class as u32);
    }

    pub fn add_transparent_port(&mut self, port: u16) {
        self.routes.insert(Route::for_transparent_port(port), 0);
    }

    pub fn add_local_mac(&mut self, mac: [u8; 6]) {
        self.local_macs.insert(mac, 1);
    }
}

pub struct RouteMaps {
    routes: HashMap<MapData, Route, u32>,
    classes: LpmTrie<MapData, ClassKey, u32>,
    local_macs: HashMap<MapData, [u8; 6], u8>,
    local_networks: LpmTrie<MapData, ClassKey, u8>,
    written_networks: BTreeMap<(u32, ClassKey), u8>,
    ports: Array<MapData, u64>,
    generation: Array<MapData, u32>,
    written: RouteTable,
}

impl RouteMaps {
    pub fn new(programs: &mut Programs) -> Result<Self> {
        let mut maps = Self {
            routes: programs.take_map("ROUTES")?,
            classes: programs.take_map("CLASSES")?,
            local_macs: programs.take_map("LOCAL_MACS")?,
            local_networks: programs.take_map("LOCAL_NETWORKS")?,
            written_networks: BTreeMap::new(),
            ports: programs.take_map("PORTS")?,
            generation: programs.take_map("ROUTE_GENERATION")?,
            written: RouteTable::default(),
        };
        // New socket storage is zero, which must not be a valid generation.
        maps.increment_generation()?;
        Ok(maps)
    }

    pub fn write_table(&mut self, table: &RouteTable) -> Result<()> {
        if *table == self.written {
            return Ok(());
        }
        ensure!(
            table.routes.len() <= MAX_ROUTES as usize,
            "XDP needs a route for each pair of port and local address, and the limit is 32768"
        );
        let result = self.write_differences(table).context("cannot write the routes");
        self.increment_generation().and(result)
    }

    /// Replaces the destinations that sk_lookup acts on.
    pub fn write_local_networks(&mut self, networks: &BTreeSet<IpNet>) -> Result<()> {
        ensure!(
            networks.len() <= MAX_LOCAL_NETWORKS as usize,
            "there are {} local routes, and the limit is {MAX_LOCAL_NETWORKS}",
            networks.len()
        );
        let entries = networks.iter().map(|&network| (build_prefix_key(Slot(0), network), 1));
        let result =
            sync_entries(&mut self.written_networks, &entries.collect(), |&(bits, key), value| {
                match value {
                    Some(value) => self.local_networks.insert(&Key::new(bits, key), &value, 0),
                    None => self.local_networks.remove(&Key::new(bits, key)),
                }
            });
        self.increment_generation().and(result.context("cannot write the local routes"))
    }

    fn write_differences(&mut self, table: &RouteTable) -> Result<(), MapError> {
        let Self { routes, classes, local_macs, ports, written, .. } = self;
        sync_entries(&mut written.local_macs, &table.local_macs, |key, value| {
            update_entry(local_macs, key, value)
        })?;
        sync_entries(&mut written.classes, &table.classes, |&(bits, key), class| match class {
            Some(class) => classes.insert(&Key::new(bits, key), &class, 0),
            None => classes.remove(&Key::new(bits, key)),
        })?;
        sync_entries(&mut written.routes, &table.routes, |key, value| {
            update_entry(routes, key, value)
        })?;
        sync_entries(&mut written.port_words, &table.port_words, |&index, word| {
            ports.set(index, &word.unwrap_or(0), 0)
        })
    }

    /// Invalidates the routes that the programs have cached.
    fn increment_generation(&mut self) -> Result<()> {
        Ok(self.generation.set(0, &self.generation.get(&0, 0)?.wrapping_add(1), 0)?)
    }
}

/// Returns the prefix length and the data of a trie key.
fn build_prefix_key(slot: Slot, network: IpNet) -> (u32, ClassKey) {
    let host_bits = u32::from(network.max_prefix_len() - network.prefix_len());
    (ClassKey::BITS - host_bits, ClassKey::new(slot.0, network.network().into()))
}

pub fn update_entry<K: Pod, V: Pod>(
    map: &mut HashMap<MapData, K, V>,
    key: &K,
    value: Option<V>,
) -> Result<(), MapError> {
    match value {
        Some(value) => map.insert(key, &value, 0),
        None => map.remove(key),
    }
}

/// Writes only the differences, so that an entry that stays is never absent.
fn sync_entries<K: Ord + Copy, V: PartialEq + Copy>(
    written: &mut BTreeMap<K, V>,
    intended: &BTreeMap<K, V>,
    mut write_entry: impl FnMut(&K, Option<V>) -> Result<(), MapError>,
) -> Result<(), MapError> {
    for key in written.keys().filter(|key| !intended.contains_key(key)).copied().collect::<Vec<_>>()
    {
        write_entry(&key, None)?;
        written.remove(&key);
    }
    for (&key, &value) in intended {
        if written.get(&key) != Some(&value) {
            write_entry(&key, Some(value))?;
            written.insert(key, value);
        }
    }
    Ok(())
}

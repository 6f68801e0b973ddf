//! Detects a service whose port is published by DNAT, as by `docker run --publish`. Netfilter
//! translates those connections before the socket lookup, so they never reach the port's listener.

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    net::{IpAddr, SocketAddr},
    time::Duration,
};

use ipnet::IpNet;
use tracing::debug;

use super::Target;
use crate::{
    api::{Condition, ConditionKind},
    config::ServiceId,
    sys::{
        self, Namespace,
        linked_namespaces::find_namespace_path,
        local_networks::list_local_networks,
        nftables::{NatTable, Nftables, list_dnat_targets},
    },
    units::Timestamp,
};

/// After a scan, the next waits for this multiple of its CPU time. That bounds the cost on a host
/// with a large rule set that changes often.
const SCAN_INTERVAL_FACTOR: u32 = 200;
/// A fault's message names a process, which can exit without a change to the rules.
const FAULT_REFRESH_INTERVAL: Duration = Duration::from_secs(10);
/// Without nftables, each request makes the kernel try to load its module.
const ERROR_RETRY_INTERVAL: Duration = Duration::from_secs(30);

/// The rule set's generation, and each service's listening addresses.
type ScanInputs = (u32, BTreeMap<ServiceId, BTreeSet<IpAddr>>);

#[derive(Default)]
pub struct DnatDetector {
    nftables: Option<Nftables>,
    scanned_inputs: Option<ScanInputs>,
    last_scan: Timestamp,
    earliest_next_scan: Timestamp,
    faults: BTreeMap<ServiceId, Condition>,
}

impl DnatDetector {
    /// Costs one netlink request unless the rules, the services or their listeners have changed.
    pub fn update_faults(&mut self, namespace: &Namespace, targets: &[Target]) {
        let now = sys::read_clock();
        if now < self.earliest_next_scan {
            return;
        }
        let start_cpu_time = sys::read_thread_cpu_time();
        let delay = match self.scan_if_changed(namespace, targets, now) {
            Ok(()) => (sys::read_thread_cpu_time() - start_cpu_time) * SCAN_INTERVAL_FACTOR,
            Err(error) => {
                debug!("cannot read the nftables rules, so DNAT is not detected: {error}");
                self.nftables = None;
                // A set that was deleted during the scan gives `ENOENT`.
                if error.kind() == io::ErrorKind::NotFound {
                    Duration::ZERO
                } else {
                    ERROR_RETRY_INTERVAL
                }
            }
        };
        self.earliest_next_scan = now + delay;
    }

    /// Forces a scan, after the local addresses have changed.
    pub fn invalidate_scan(&mut self) {
        self.scanned_inputs = None;
    }

    pub fn get_fault(&self, target: &Target) -> Option<Condition> {
        self.faults.get(&target.service.get_id()).cloned()
    }

    fn scan_if_changed(
        &mut self,
        namespace: &Namespace,
        targets: &[Target],
        now: Timestamp,
    ) -> io::Result<()> {
        let nftables = match &mut self.nftables {
            Some(nftables) => nftables,
            empty => empty.insert(Nftables::open(namespace)?),
        };
        let services = targets.iter().map(|target| {
            let addresses = target.listeners.iter().map(|listener| listener.local.ip());
            (target.service.get_id(), addresses.collect())
        });
        let inputs: ScanInputs = (nftables.read_generation()?, services.collect());
        let is_expired = !self.faults.is_empty() && now >= self.last_scan + FAULT_REFRESH_INTERVAL;
        if self.scanned_inputs.as_ref() == Some(&inputs) && !is_expired {
            return Ok(());
        }
        let (tables, networks) = (nftables.list_nat_tables()?, list_local_networks(namespace)?);
        let find_fault = |(id, listeners): (&ServiceId, &BTreeSet<IpAddr>)| {
            let (published, target) = find_translation(&tables, &networks, id, listeners)?;
            let remedy = describe_remedy(namespace, &networks, id, target);
            Some((id.clone(), ConditionKind::PublishedByDnat.with_message(format!(
                "a DNAT rule sends connections for {published} to {target}, so they bypass this service's listener and are not protected. {remedy}"
            ))))
        };
        self.faults = inputs.1.iter().filter_map(find_fault).collect();
        (self.scanned_inputs, self.last_scan) = (Some(inputs), now);
        if !tables.is_empty() {
            drop(tables);
            sys::ffi::release_free_memory();
        }
        Ok(())
    }
}

/// Returns an address of the service, and the address outside the service that it is translated to.
fn find_translation(
    tables: &[NatTable],
    networks: &BTreeSet<IpNet>,
    service: &ServiceId,
    listeners: &BTreeSet<IpAddr>,
) -> Option<(SocketAddr, SocketAddr)> {
    let is_service_address = |address: SocketAddr| {
        let ip = address.ip();
        // `::` also accepts IPv4. A service that has no listener yet may bind any address.
        let accepts_address = |listener: &IpAddr| {
            *listener == ip || listener.is_unspecified() && (listener.is_ipv6() || ip.is_ipv4())
        };
        service.matches_local_address(address)
            && (listeners.is_empty() || listeners.iter().any(accepts_address))
            && is_local_address(networks, ip)
    };
    // Connections to a loopback address do not pass the prerouting hook's NAT chains.
    let candidates =
        networks.iter().map(IpNet::addr).chain(listeners.iter().copied()).chain(service.address);
    candidates
        .filter(|ip| !ip.is_loopback() && !ip.is_unspecified())
        .map(|ip| SocketAddr::new(ip, service.port))
        .filter(|&published| is_service_address(published))
        .find_map(|published| {
            let mut targets = list_dnat_targets(tables, published).into_iter();
            Some((published, targets.find(|&target| !is_service_address(target))?))
        })
}

fn is_local_address(networks: &BTreeSet<IpNet>, address: IpAddr) -> bool {
    networks.contains(&address.into()) || networks.iter().any(|network| network.contains(&address))
}

fn describe_remedy(
    namespace: &Namespace,
    networks: &BTreeSet<IpNet>,
    service: &ServiceId,
    target: SocketAddr,
) -> String {
    let (address, port) = (target.ip(), target.port());
    if is_local_address(networks, address) {
        let netns_flag = service.netns.as_ref().map(|path| format!(" --netns {}", path.display()));
        let address_flag = (port == service.port).then(|| format!(" --address {address}"));
        let flags: String = netns_flag.into_iter().chain(address_flag).collect();
        return format!("Protect the translated address: `connshed run --port {port}{flags}`");
    }
    let path = find_namespace_path(namespace, address)
        .inspect_err(|error| debug!("cannot find the network namespace of {address}: {error}"));
    match path {
        Ok(Some(path)) => format!(
            "Protect the container's own port: `connshed run --port {port} --netns {}`",
            path.display()
        ),
        _ => format!(
            "Run `connshed run --port {port}` on the host that has {address}; for a container on this host, add `--netns /proc/PID/ns/net` with the id of its process"
        ),
    }
}

//! The maps that hold each service's policy and counters.

use std::{
    io,
    ops::Deref,
    os::fd::{AsFd, AsRawFd},
    sync::{Arc, Mutex},
};

use anyhow::{Context, Result, bail};
use aya::maps::{Array, HashMap, Map, MapData, MapError, PerCpuArray};
use aya_log::EbpfLogger;
use connshed_common::{
    counters::Counters,
    flow::Source,
    history::{SHED_SAMPLES, ShedSample},
    policy::AdmissionPolicy,
    requests::RequestStats,
};
use log::Log;
use memmap2::{MmapOptions, MmapRaw};

use super::{programs::Programs, routes::update_entry};
use crate::sys::lock_mutex;

/// A service's index in the maps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot(pub u32);

pub struct ServiceMaps {
    policies: Array<MapData, AdmissionPolicy>,
    counters: PerCpuArray<MapData, Counters>,
    shed_samples: Array<MapData, [u64; SHED_SAMPLES]>,
    requests: MapData,
    logger: Option<EbpfLogger<&'static dyn Log>>,
}

impl ServiceMaps {
    pub(super) fn new(programs: &mut Programs, log_shed: bool) -> Result<Self> {
        let Map::Array(requests) = programs.take_untyped_map("REQUESTS")? else {
            bail!("the map REQUESTS is not an array");
        };
        Ok(Self {
            policies: programs.take_map("POLICIES")?,
            counters: programs.take_map("COUNTERS")?,
            shed_samples: programs.take_map("SHED_SAMPLES")?,
            requests,
            logger: log_shed.then(|| EbpfLogger::init(&mut programs.ebpf)).transpose()?,
        })
    }

    pub fn write_policy(&mut self, slot: Slot, policy: &AdmissionPolicy) -> Result<()> {
        self.policies.set(slot.0, policy, 0).context("cannot write the admission policy")
    }

    /// The counters are never reset, so they include those of the slot's previous services.
    pub fn read_counters(&self, slot: Slot) -> Result<Counters> {
        let per_cpu =
            self.counters.get(&slot.0, 0).context("cannot read the connection counters")?;
        Ok(per_cpu
            .iter()
            .fold(Counters::default(), |sum, cpu| sum.zip_with(cpu, u64::wrapping_add)))
    }

    /// Returns a sample of the sources that were shed since the previous call.
    pub fn take_shed_sources(&mut self, slot: Slot) -> Result<Vec<Source>> {
        let cells = self.shed_samples.get(&slot.0, 0)?;
        self.shed_samples.set(slot.0, &[0; SHED_SAMPLES], 0)?;
        Ok(ShedSample::decode_sources(cells).collect())
    }

    /// Maps one slot only, so that unused slots add nothing to the agent's resident memory.
    pub fn map_request_stats(&self, slot: Slot) -> Result<MappedRequestStats> {
        let size = size_of::<RequestStats>();
        let mapping = MmapOptions::new()
            .offset(u64::from(slot.0) * size as u64)
            .len(size)
            .map_raw(self.requests.fd().as_fd().as_raw_fd());
        mapping.map(MappedRequestStats).context("cannot map the request counters into memory")
    }

    /// Forwards the kernel's sample of shed connections to the log.
    pub fn flush_log(&mut self) {
        self.logger.iter_mut().for_each(EbpfLogger::flush);
    }
}

/// One service's request counters, which are read without a system call.
pub struct MappedRequestStats(MmapRaw);

impl Deref for MappedRequestStats {
    type Target = RequestStats;

    #[expect(unsafe_code, reason = "memory that is shared with the kernel")]
    fn deref(&self) -> &RequestStats {
        // SAFETY: the mapping covers one element of an array of `RequestStats`, which the kernel
        // aligns to 8 bytes. The type consists of atomics, for which every bit pattern is valid.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

/// The source ports of the agent's own connections to local services, which the hooks ignore.
#[derive(Clone)]
pub struct OwnPorts(Arc<Mutex<HashMap<MapData, u16, u8>>>);

/// A source port that is in the map until this is dropped.
pub struct OwnPort(OwnPorts, u16);

impl OwnPorts {
    pub(super) fn new(programs: &mut Programs) -> Result<Self> {
        Ok(Self(Arc::new(Mutex::new(programs.take_map("OWN_PORTS")?))))
    }

    pub fn insert_port(&self, port: u16) -> io::Result<OwnPort> {
        self.update_port(port, Some(1)).map_err(io::Error::other)?;
        Ok(OwnPort(self.clone(), port))
    }

    fn update_port(&self, port: u16, value: Option<u8>) -> Result<(), MapError> {
        update_entry(&mut lock_mutex(&self.0), &port, value)
    }
}

impl Drop for OwnPort {
    fn drop(&mut self) {
        if let Err(error) = self.0.update_port(self.1, None) {
            tracing::debug!("source port {} was already removed from the map: {error}", self.1);
        }
    }
}

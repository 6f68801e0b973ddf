//! The state of one network namespace. The agent sizes the maps that are indexed by slot.

use core::ptr::null;

use aya_ebpf::{
    Global,
    bindings::{
        BPF_F_CLONE, BPF_F_MMAPABLE, BPF_F_NO_PREALLOC, bpf_map_type::BPF_MAP_TYPE_SK_STORAGE,
    },
    macros::{btf_map, map},
    maps::{Array, HashMap, LpmTrie, LruHashMap, PerCpuArray, SockMap},
};
use connshed_common::{
    admission::{Buckets, Tables},
    counters::Counters,
    flow::HashKey,
    history::ShedSample,
    lookup::{FlowState, LatestLookup},
    policy::AdmissionPolicy,
    requests::{Connection, RequestStats},
    route::{ClassKey, MAX_LOCAL_NETWORKS, MAX_ROUTES, Route, Sink},
};

#[unsafe(no_mangle)]
pub static HASH_KEY: Global<HashKey> = Global::new(HashKey([0; 2]));

/// While this is zero the verifier removes the logging code.
#[unsafe(no_mangle)]
pub static LOG_SHED: Global<u8> = Global::new(0);

/// The port of the UDP socket by which request accounting identifies the namespace.
#[unsafe(no_mangle)]
pub static ANCHOR_PORT: Global<u16> = Global::new(0);

/// A bitmap of the protected ports, which keeps the cost of accounting off other traffic.
#[map]
pub static PORTS: Array<u64> = Array::with_max_entries((1 << u16::BITS) / u64::BITS, 0);

#[map]
pub static REQUESTS: Array<RequestStats> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[btf_map]
pub static CONNECTIONS: InheritedSkStorage =
    InheritedSkStorage { r#type: null(), key: null(), value: null(), map_flags: null() };

/// The BTF definition of per-socket storage that a connection inherits from its listener. aya's
/// `SkStorage` has no `BPF_F_CLONE`. Each field's type encodes its value.
#[repr(C)]
pub struct InheritedSkStorage {
    r#type: *const [i32; BPF_MAP_TYPE_SK_STORAGE as usize],
    key: *const i32,
    value: *const Connection,
    map_flags: *const [i32; (BPF_F_NO_PREALLOC | BPF_F_CLONE) as usize],
}

// SAFETY: the pointers are never dereferenced.
unsafe impl Sync for InheritedSkStorage {}

#[map]
pub static ROUTES: HashMap<Route, u32> = HashMap::with_max_entries(MAX_ROUTES, BPF_F_NO_PREALLOC);

/// How many times the routes have been written.
#[map]
pub static ROUTE_GENERATION: Array<u32> = Array::with_max_entries(1, 0);

#[map]
pub static CLASSES: LpmTrie<ClassKey, u32> = LpmTrie::with_max_entries(1 << 19, BPF_F_NO_PREALLOC);

#[map]
pub static POLICIES: Array<AdmissionPolicy> = Array::with_max_entries(1, 0);

#[map]
pub static BUCKETS: Array<Buckets> = Array::with_max_entries(1, 0);

#[map]
pub static COUNTERS: PerCpuArray<Counters> = PerCpuArray::with_max_entries(1, 0);

#[map]
pub static SHED_SAMPLES: Array<ShedSample> = Array::with_max_entries(1, 0);

#[map]
pub static TABLES: Array<Tables> = Array::with_max_entries(1, 0);

/// The source ports of the agent's own connections to local services.
#[map]
pub static OWN_PORTS: HashMap<u16, u8> = HashMap::with_max_entries(1 << 12, BPF_F_NO_PREALLOC);

/// XDP: the Ethernet addresses of this host.
#[map]
pub static LOCAL_MACS: HashMap<[u8; 6], u8> = HashMap::with_max_entries(1 << 12, BPF_F_NO_PREALLOC);

/// Socket filter: the cookies of the listeners that it is attached to. A filter outlives its agent
/// and keeps this map alive, which is how the next agent, looking for it by name, tells such a
/// filter from the service's own.
#[map]
pub static CONNSHED_SOCKS: HashMap<u64, u8> = HashMap::with_max_entries(1 << 14, BPF_F_NO_PREALLOC);

/// sk_lookup: what it last did with each flow, by the flow's hash.
#[map]
pub static FLOWS: LruHashMap<u64, FlowState> = LruHashMap::with_max_entries(1 << 15, 0);

#[map]
pub static LATEST_LOOKUP: PerCpuArray<LatestLookup> = PerCpuArray::with_max_entries(1, 0);

/// sk_lookup: the prefixes of the namespace's local routes. The keys have slot 0.
#[map]
pub static LOCAL_NETWORKS: LpmTrie<ClassKey, u8> =
    LpmTrie::with_max_entries(MAX_LOCAL_NETWORKS, BPF_F_NO_PREALLOC);

#[map]
pub static SINKS: SockMap = SockMap::with_max_entries(Sink::ENTRIES, 0);

//! The keys that map a connection to its service and its class.

use crate::{
    flow::{Address, HashKey},
    word::Word,
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Hook {
    Xdp,
    SocketFilter,
    SkLookup,
}

/// Maps to a service's slot. The hook is part of the key because one connection can pass all three.
///
/// XDP also sees packets that are only forwarded, so it has a route for each local address. The
/// socket hooks fall back to [`Address::ANY`], and sk_lookup then checks that the address is local.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Route {
    pub address: Address,
    pub port: u16,
    pub hook: u16,
}

impl Route {
    #[inline(always)]
    pub const fn new(hook: Hook, address: Address, port: u16) -> Self {
        Self { address, port, hook: hook as u16 }
    }

    /// The route that request accounting looks up, whichever hook sheds.
    #[inline(always)]
    pub const fn for_accounting(address: Address, port: u16) -> Self {
        Self { address, port, hook: u16::MAX }
    }

    /// Present if `port` has a transparent listener, which accepts any destination address.
    #[inline(always)]
    pub const fn for_transparent_port(port: u16) -> Self {
        Self { address: Address::ANY, port, hook: u16::MAX - 1 }
    }
}

/// 32,768 for XDP, and three for each of 512 services.
pub const MAX_ROUTES: u32 = (1 << 15) + 3 * 512;
pub const MAX_LOCAL_NETWORKS: u32 = 1 << 16;

const CACHED_ROUTES: usize = 1 << 10;

/// A cache of the route map, whose lookup would otherwise be the most expensive part of shedding.
///
/// A cell holds 48 bits of the route's hash above the slot, so it is read and written whole.
#[repr(C)]
pub struct RouteCache([Word; CACHED_ROUTES]);

impl Default for RouteCache {
    fn default() -> Self {
        Self(Word::new_array())
    }
}

impl RouteCache {
    /// The agent increments `generation` after it has changed the map, which invalidates every cell.
    #[inline(always)]
    pub fn get_or_insert_slot(
        &self,
        route: &Route,
        key: HashKey,
        generation: u32,
        look_up: impl FnOnce() -> Option<u32>,
    ) -> Option<u32> {
        const SLOT: u64 = 0xffff;
        let hash = key.hash_address(
            &route.address,
            u64::from(generation) << 32 | u64::from(route.hook) << 16 | u64::from(route.port),
        );
        let cell = &self.0[hash as usize % CACHED_ROUTES];
        let mut word = cell.load();
        if (word ^ hash) > SLOT {
            word = hash & !SLOT | look_up().map_or(SLOT, u64::from);
            cell.store(word);
        }
        (word & SLOT != SLOT).then_some((word & SLOT) as u32)
    }
}

/// Maps to a class, by longest prefix.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ClassKey {
    /// The slot and the family, so that `::/0` does not take in mapped IPv4 addresses.
    scope: u32,
    address: Address,
}

impl ClassKey {
    pub const BITS: u32 = 32 + 128;

    #[inline(always)]
    pub const fn new(slot: u32, address: Address) -> Self {
        Self { scope: slot << 1 | address.is_v4() as u32, address }
    }
}

/// The agent's listeners that sk_lookup steers shed connections to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sink {
    /// Its filter discards everything: sk_lookup's only way to drop without a reset.
    Discard,
    Responder,
}

impl Sink {
    pub const ENTRIES: u32 = 4;

    /// Each sink has a socket for each family.
    #[inline(always)]
    pub const fn get_index(self, v4: bool) -> u32 {
        (self as u32) << 1 | v4 as u32
    }
}

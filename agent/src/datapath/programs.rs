//! One namespace's instance of the eBPF object.

use std::{
    net::{Ipv4Addr, SocketAddr},
    os::fd::AsRawFd,
};

use anyhow::{Context, Result, anyhow};
use aya::{
    Ebpf, EbpfLoader,
    maps::{Map, MapError, SkStorage},
    programs::{Program, ProgramError},
};
use connshed_common::{flow::HashKey, requests::Connection};
use rustix::rand::{GetRandomFlags, getrandom};
use socket2::{Socket, Type};

use crate::sys::{self, Namespace};

/// Rebuilt by `cargo xtask build-ebpf`, and committed so that installing needs only stable Rust.
static OBJECT: &[u8] = aya::include_bytes_aligned!("connshed.bpf.o");

const MAPS_BY_SLOT: [&str; 5] = ["POLICIES", "BUCKETS", "COUNTERS", "SHED_SAMPLES", "REQUESTS"];

pub struct Programs {
    pub ebpf: Ebpf,
    /// Identifies the namespace to request accounting; see `is_in_own_namespace` in the eBPF crate.
    _anchor: Socket,
}

impl Programs {
    /// Creates the maps. Each program is verified when it is first used.
    pub fn load(namespace: &Namespace, slot_count: u32, log_shed: bool) -> Result<Self> {
        let mut random = [0; 16];
        getrandom(&mut random, GetRandomFlags::empty()).context("cannot generate a hash key")?;
        let random = u128::from_ne_bytes(random);
        let (key, log_shed) = (HashKey([random as u64, (random >> 64) as u64]), u8::from(log_shed));
        let anchor = namespace
            .run_inside(|| sys::bind_loopback(Ipv4Addr::LOCALHOST.into(), Type::DGRAM, true))
            .context("cannot bind a UDP socket to 127.0.0.1")?;
        let anchor_port = anchor.local_addr()?.as_socket().as_ref().map_or(0, SocketAddr::port);

        let mut loader = EbpfLoader::new();
        loader
            .override_global("HASH_KEY", &key, true)
            .override_global("LOG_SHED", &log_shed, true)
            .override_global("ANCHOR_PORT", &anchor_port, true);
        for name in MAPS_BY_SLOT {
            loader.map_max_entries(name, slot_count);
        }
        let ebpf = loader
            .load(OBJECT)
            .context("cannot create eBPF maps (is the bpf system call allowed here?)")?;
        let mut programs = Self { ebpf, _anchor: anchor.try_clone()? };
        programs.mark_own_socket(&anchor)?;
        Ok(programs)
    }

    /// Excludes a socket, and the connections that it accepts, from request accounting. A connection
    /// that is steered to the responder has the service's address and port.
    pub fn mark_own_socket(&mut self, socket: &impl AsRawFd) -> Result<()> {
        let storage =
            self.ebpf.map_mut("CONNECTIONS").context("the eBPF object has no socket storage")?;
        Ok(SkStorage::try_from(storage)?.insert(socket, &[u8::MAX; size_of::<Connection>()], 0)?)
    }

    /// Returns the program `name`, after loading it into the kernel if that has not been done.
    pub fn load_program<'a, P>(&'a mut self, name: &str) -> Result<P>
    where
        P: TryFrom<&'a mut Program, Error = ProgramError>,
    {
        let program = self
            .ebpf
            .program_mut(name)
            .with_context(|| format!("the eBPF object has no program {name}"))?;
        let result = match program {
            _ if program.fd().is_ok() => Ok(()),
            Program::Xdp(program) => program.load(),
            Program::SocketFilter(program) => program.load(),
            Program::SkLookup(program) => program.load(),
            Program::CgroupSkb(program) => program.load(),
            _ => Err(ProgramError::UnexpectedProgramType),
        };
        result.map_err(|error| {
            anyhow!("the kernel rejects the program {name} ({})", summarize_error(error))
        })?;
        Ok(program.try_into()?)
    }

    pub fn take_map<M: TryFrom<Map, Error = MapError>>(&mut self, name: &str) -> Result<M> {
        Ok(self.take_untyped_map(name)?.try_into()?)
    }

    pub fn take_untyped_map(&mut self, name: &str) -> Result<Map> {
        self.ebpf.take_map(name).with_context(|| format!("the eBPF object has no map {name}"))
    }
}

/// Keeps only the verifier's verdict, which follows the last numbered instruction of its log.
fn summarize_error(error: ProgramError) -> String {
    let ProgramError::LoadError { io_error, verifier_log } = error else {
        return error.to_string();
    };
    let log = verifier_log.to_string();
    let tail = log.lines().rev().take_while(|line| !line.starts_with(|c: char| c.is_ascii_digit()));
    format!("{io_error}: {}", tail.filter(|line| !line.is_empty()).last().unwrap_or_default())
}

//! Thin wrappers around the operating system: clocks, namespaces, netlink, privileges and threads.

pub mod accept_loop;
pub mod cgroup;
pub mod cpu_budget;
pub mod diag;
pub mod ffi;
pub mod interfaces;
pub mod linked_namespaces;
pub mod local_networks;
pub mod logging;
mod namespace;
mod netlink;
pub mod nftables;
mod port_lock;
pub mod privilege;
pub mod systemd;
mod tcp_state;
pub mod worker;

use std::{
    io,
    net::{IpAddr, SocketAddr},
    sync::{Mutex, MutexGuard, PoisonError},
    time::{Duration, SystemTime},
};

use rustix::{
    process::{Resource, Rlimit, getpriority_process, getrlimit, setpriority_process, setrlimit},
    time::{ClockId, clock_gettime},
};
use socket2::{Domain, SockFilter, Socket, Type};
use tracing::debug;

pub use self::{
    interfaces::Interfaces, namespace::Namespace, port_lock::PortLock, tcp_state::TcpState,
};
use crate::units::Timestamp;

/// Reads `CLOCK_MONOTONIC`, the clock of leases. Stepping the wall clock does not affect it.
pub fn read_clock() -> Timestamp {
    Timestamp::try_from(clock_gettime(ClockId::Monotonic)).unwrap_or_default()
}

/// Reads the CPU time that this thread has used, in user space and in the kernel.
pub fn read_thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// Formats the wall clock's time as RFC 3339, in UTC.
pub fn format_wall_time() -> String {
    humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string()
}

/// A panic aborts the process, so a mutex is never poisoned outside tests.
pub fn lock_mutex<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn raise_open_file_limit() {
    let limit = getrlimit(Resource::Nofile);
    if let Err(error) = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }) {
        debug!("cannot raise the limit on open files: {error}");
    }
}

/// The overloaded service may be using every core. Without `CAP_SYS_NICE` the priority is unchanged.
pub fn raise_priority() {
    const NICENESS: i32 = -10;
    if getpriority_process(None).is_ok_and(|niceness| niceness > NICENESS)
        && let Err(error) = setpriority_process(None, NICENESS)
    {
        debug!("cannot set the niceness to {NICENESS}: {error}");
    }
}

/// Binds a socket to an ephemeral port of `loopback`, even if that interface is down. With
/// `discards_packets` it has a filter that drops everything.
pub fn bind_loopback(loopback: IpAddr, kind: Type, discards_packets: bool) -> io::Result<Socket> {
    let address = SocketAddr::new(loopback, 0);
    let socket = Socket::new(Domain::for_address(address), kind.nonblocking(), None)?;
    if discards_packets {
        socket.attach_filter(&[SockFilter::new((libc::BPF_RET | libc::BPF_K) as u16, 0, 0, 0)])?;
    }
    socket.set_freebind_v4(true)?;
    socket.bind(&address.into())?;
    Ok(socket)
}

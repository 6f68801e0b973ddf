//! Checks the kernel version, the agent's capabilities, and the credentials of its peers.

use std::{fs, os::fd::AsFd};

use anyhow::{Context, Result, ensure};
use aya::util::KernelVersion;
use rustix::{
    net::sockopt::socket_peercred,
    process::geteuid,
    thread::{CapabilitySet, capabilities},
};

/// `requirement` names the feature that needs `min_version`.
pub fn check_kernel(requirement: &str, (major, minor): (u8, u8)) -> Result<KernelVersion> {
    let running = KernelVersion::current().context("cannot determine the kernel's version")?;
    ensure!(
        running >= KernelVersion::new(major, minor, 0),
        "{requirement} needs Linux {major}.{minor}, and this is {running}; upgrade the kernel"
    );
    // The kernel would treat every lease as expired, and shed nothing.
    let offsets = fs::read_to_string("/proc/self/timens_offsets").unwrap_or_default();
    let is_shifted = offsets.lines().any(|line| {
        line.starts_with("monotonic") && line.split_whitespace().skip(1).any(|part| part != "0")
    });
    ensure!(
        !is_shifted,
        "the agent is in a time namespace, whose clock is not the kernel's; start it outside"
    );
    Ok(running)
}

pub fn check_capabilities(needed: CapabilitySet) -> Result<()> {
    let mut held = capabilities(None).context("cannot read the agent's capabilities")?.effective;
    if held.contains(CapabilitySet::SYS_ADMIN) {
        held |= CapabilitySet::BPF | CapabilitySet::PERFMON;
    }
    let missing: Vec<_> =
        (needed - held).iter_names().map(|(name, _)| format!("CAP_{name}")).collect();
    ensure!(
        missing.is_empty(),
        "the agent lacks {}; run it as root, or grant those capabilities",
        missing.join(", ")
    );
    Ok(())
}

/// Whether the other end of a Unix socket is root or the agent's own user.
pub fn is_administrator(socket: impl AsFd) -> bool {
    socket_peercred(socket).is_ok_and(|peer| peer.uid.is_root() || peer.uid == geteuid())
}

/// Whether the other end of a Unix socket could be an agent, and not a user who took its name.
pub fn could_be_agent(socket: impl AsFd) -> bool {
    let can_load = socket_peercred(&socket).is_ok_and(|peer| {
        // Anyone has every capability in a user namespace of their own.
        let read_uid_map = |process: &str| fs::read(format!("/proc/{process}/uid_map")).ok();
        capabilities(Some(peer.pid)).is_ok_and(|sets| sets.permitted.contains(CapabilitySet::BPF))
            && read_uid_map(&peer.pid.as_raw_pid().to_string()) == read_uid_map("self")
    });
    can_load || is_administrator(socket)
}

//! CPU affinity, resource limits, and system calls that have no safe wrapper.
#![allow(unsafe_code, reason = "this module contains the crate's only unsafe calls")]

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::time::{Duration, Instant};
use std::{io, thread};

use rustix::process::{Resource, getpid, getrlimit, setpriority_process, setrlimit};
use rustix::thread::{CpuSet, UnshareFlags, sched_getaffinity, sched_setaffinity};
use tokio::io::unix::AsyncFd;

/// A CPU, identified by its kernel index.
#[derive(Clone, Copy, Debug)]
pub struct Core(usize);

impl Core {
    /// Returns the first and last cores in this process's affinity mask, which are equal on a
    /// single core.
    pub(crate) fn select_pair() -> (Self, Self) {
        let allowed = sched_getaffinity(Some(getpid())).expect("cannot read the CPU affinity");
        let mut cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let first = cores.next().expect("the affinity mask is not empty");
        (Self(first), Self(cores.next_back().unwrap_or(first)))
    }

    /// Pins the calling thread and its future children to this core, under `SCHED_OTHER`.
    pub(crate) fn pin_current_thread(self) {
        let mut cpu_set = CpuSet::new();
        cpu_set.set(self.0);
        sched_setaffinity(None, &cpu_set).expect("cannot set the CPU affinity");
        // Measurements must not inherit `SCHED_IDLE` from `chrt --idle 0 cargo test`.
        let priority = libc::sched_param { sched_priority: 0 };
        // SAFETY: the call only reads `priority`, which outlives it.
        let result = unsafe { libc::sched_setscheduler(0, libc::SCHED_OTHER, &priority) };
        assert_eq!(result, 0, "cannot set the SCHED_OTHER policy");
    }

    /// Returns this core as a sysfs CPU mask: hexadecimal, with a comma every 32 bits.
    pub(crate) fn format_mask(self) -> String {
        format!("{:x}{}", 1u32 << (self.0 % 32), ",0".repeat(self.0 / 32))
    }

    /// Measures how much of the next `duration` the core spends on other work. A thread at nice 19
    /// sums the gaps in its clock readings, which includes interrupt time that the kernel's CPU
    /// accounting often misses.
    pub fn measure_busy_time(self, duration: Duration) -> Duration {
        const MIN_PREEMPTION_TIME: Duration = Duration::from_nanos(400);
        let measure_gaps = || {
            self.pin_current_thread();
            setpriority_process(None, 19).expect("cannot set nice 19");
            let start = Instant::now();
            let (mut last, mut busy) = (start, Duration::ZERO);
            while last - start < duration {
                let gap = last.elapsed();
                last += gap;
                busy += if gap > MIN_PREEMPTION_TIME { gap } else { Duration::ZERO };
            }
            busy
        };
        thread::scope(|scope| {
            scope.spawn(measure_gaps).join().expect("the measuring thread panicked")
        })
    }
}

/// Moves the calling thread to a new network namespace.
pub(crate) fn unshare_network() -> io::Result<()> {
    // SAFETY: only `FILES` can break Rust's assumptions, by splitting the descriptor table.
    Ok(unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }?)
}

/// Creates the TAP device `name` in the calling thread's network namespace. The returned file is
/// non-blocking, and closing it deletes the device.
pub(crate) fn create_tap_device(name: &str) -> io::Result<File> {
    let file = File::options()
        .read(true)
        .write(true)
        .custom_flags(libc::O_NONBLOCK)
        .open("/dev/net/tun")?;
    let mut ifr_name = [0; libc::IFNAMSIZ];
    for (destination, byte) in ifr_name[..libc::IFNAMSIZ - 1].iter_mut().zip(name.bytes()) {
        *destination = byte as libc::c_char;
    }
    // SAFETY: `ifreq` is plain data, for which all-zero bytes are a valid value.
    let mut request = libc::ifreq { ifr_name, ..unsafe { std::mem::zeroed() } };
    request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as libc::c_short;
    // SAFETY: `TUNSETIFF` reads and writes one `ifreq`, and `request` outlives the call.
    match unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, &raw mut request) } {
        0 => Ok(file),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Registers `file` with the current Tokio runtime.
pub(crate) fn register_fd(file: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as the `AsyncFd` owns it.
    Ok(unsafe { AsyncFd::register(file) }?)
}

/// Raises the soft limit on open files to the hard limit, and returns it.
pub fn raise_open_file_limit() -> i32 {
    const MAX_FD_COUNT: u64 = 1 << 17;
    let mut limit = getrlimit(Resource::Nofile);
    let fd_count = limit.maximum.unwrap_or(MAX_FD_COUNT).min(MAX_FD_COUNT);
    limit.current = Some(fd_count);
    setrlimit(Resource::Nofile, limit).expect("cannot raise the open-file limit");
    // Each doubling of the descriptor table stalls a threaded process for an RCU grace period
    // (`expand_fdtable`), so grow it now and not in the middle of a spike.
    drop(rustix::io::fcntl_dupfd_cloexec(io::stderr(), fd_count as i32 - 1));
    fd_count as i32
}

//! The few calls that no library wraps.

#![expect(unsafe_code, reason = "raw system calls")]

use std::{
    io,
    os::fd::{AsRawFd, BorrowedFd},
    ptr,
};

/// Whether a socket has a filter of any kind.
pub fn has_filter(socket: BorrowedFd) -> io::Result<bool> {
    let mut instructions: libc::socklen_t = 0;
    // SAFETY: with a length of zero, `sk_get_filter` writes only the length.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_GET_FILTER,
            ptr::null_mut(),
            &raw mut instructions,
        )
    };
    match (result, io::Error::last_os_error()) {
        (0, _) => Ok(instructions > 0),
        // An eBPF filter has no classic form to be read back.
        (_, error) if error.raw_os_error() == Some(libc::EACCES) => Ok(true),
        (_, error) => Err(error),
    }
}

/// The ids of the sk_lookup programs that are attached to a network namespace.
pub fn list_sk_lookup_programs(namespace: BorrowedFd) -> io::Result<Vec<u32>> {
    const BPF_PROG_QUERY: libc::c_long = 16;
    const BPF_SK_LOOKUP: u32 = 36;
    /// `BPF_SK_LOOKUP_MAX_PROGS`.
    const MAX_PROGRAMS: usize = 64;
    let mut ids = [0_u32; MAX_PROGRAMS];
    // The `query` member of `union bpf_attr`, two fields to a little-endian word, with room for
    // what newer kernels write back.
    let mut query = [0_u64; 16];
    query[0] = namespace.as_raw_fd() as u64 | u64::from(BPF_SK_LOOKUP) << 32;
    (query[2], query[3]) = (ids.as_mut_ptr() as u64, MAX_PROGRAMS as u64);
    // SAFETY: both buffers are as long as the kernel is told.
    match unsafe {
        libc::syscall(libc::SYS_bpf, BPF_PROG_QUERY, query.as_mut_ptr(), size_of_val(&query))
    } {
        0 => Ok(ids.into_iter().take(query[3] as u32 as usize).collect()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Returns to the kernel the memory that parsing the eBPF object and the config file has freed.
pub fn release_free_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it has no preconditions.
    unsafe {
        libc::malloc_trim(0);
    }
}

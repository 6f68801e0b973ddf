//! Reads the kernel's context structures in the forms that the verifier accepts.

use aya_ebpf::programs::SkBuffContext;
use connshed_common::packet::Bytes;

/// Reads one field. The read is volatile because the verifier allows only whole fields, at
/// constant offsets.
macro_rules! read_field {
    ($context:expr, $($path:tt)*) => {{
        let context = $context;
        // SAFETY: the pointer is the kernel's, and valid while the program runs.
        unsafe { (&raw const (*context).$($path)*).read_volatile() }
    }};
}

/// Reads the remote and local address from a context with a `family` field.
macro_rules! read_addresses {
    (@v6 $context:expr, $name:ident) => {
        Address([
            read_field!($context, $name[0]),
            read_field!($context, $name[1]),
            read_field!($context, $name[2]),
            read_field!($context, $name[3]),
        ])
    };
    ($context:expr, ($remote4:ident, $local4:ident), ($remote6:ident, $local6:ident)) => {{
        const AF_INET: u32 = 2;
        // Both families are read, or LLVM would select between offsets and then load.
        let v4 = (
            Address::from_v4(read_field!($context, $remote4)),
            Address::from_v4(read_field!($context, $local4)),
        );
        let v6 = (read_addresses!(@v6 $context, $remote6), read_addresses!(@v6 $context, $local6));
        if read_field!($context, family) == AF_INET { v4 } else { v6 }
    }};
}

pub(crate) use {read_addresses, read_field};

/// A packet from its data pointer on: the TCP header in a socket filter, and the IP header in a
/// cgroup hook.
pub struct SkbBytes<'a>(pub &'a SkBuffContext);

impl Bytes for SkbBytes<'_> {
    #[inline(always)]
    fn read_array<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        self.0.load(offset).ok()
    }
}

//! What the agent and its eBPF programs share: map layouts, packet handling, the admission
//! arithmetic and request accounting. Everything here runs in the kernel and is tested on the host.
//!
//! The kernel's verifier shapes the style: loops have constant bounds, nothing panics, and times
//! are plain nanoseconds on the monotonic clock.

#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch, core_intrinsics))]
#![cfg_attr(target_arch = "bpf", expect(internal_features, reason = "see `word`"))]

pub mod admission;
pub mod bucket;
pub mod counters;
pub mod flow;
pub mod history;
pub mod lookup;
pub mod packet;
pub mod policy;
pub mod requests;
pub mod reset;
pub mod route;
pub mod windows;
mod word;

pub use word::clamp_index;

/// A timestamp on `CLOCK_MONOTONIC`, or a duration. Admission reads the coarse clock, which advances
/// once a jiffy.
pub type Nanos = u64;

pub const MILLISECOND: Nanos = 1_000_000;
pub const SECOND: Nanos = 1_000 * MILLISECOND;

#[cfg(feature = "aya")]
#[expect(unsafe_code, reason = "marks the layouts that cross the kernel boundary")]
mod pod {
    macro_rules! implement_pod {
        ($($layout:ty),*) => {$(
            // SAFETY: each is `repr(C)`, holds only integers, and has no padding.
            unsafe impl aya::Pod for $layout {}
        )*};
    }
    implement_pod!(
        crate::counters::Counters,
        crate::flow::HashKey,
        crate::policy::AdmissionPolicy,
        crate::route::ClassKey,
        crate::route::Route
    );
}

//! Primitives whose safe `core` forms do not compile for BPF or do not pass the verifier.
//!
//! LLVM lowers no atomic loads or stores for this instruction set, and `core` offers no
//! read-modify-write there. Aligned accesses are atomic nevertheless, and the `BPF_ATOMIC`
//! instructions have existed since Linux 5.12.

use core::sync::atomic::AtomicU64;

pub use self::target::clamp_index;

/// A 64-bit word that every CPU reads and writes. Arithmetic wraps.
#[repr(transparent)]
#[derive(Debug, Default)]
pub struct Word(AtomicU64);

impl Word {
    pub const fn new_array<const N: usize>() -> [Self; N] {
        [const { Self(AtomicU64::new(0)) }; N]
    }

    #[inline(always)]
    pub fn increment(&self) {
        self.add(1);
    }

    #[inline(always)]
    pub fn decrement(&self) {
        self.add(u64::MAX);
    }
}

#[cfg(not(target_arch = "bpf"))]
mod target {
    use core::sync::atomic::Ordering::Relaxed;

    /// Returns `index` if it is less than `N`, and otherwise 0.
    pub fn clamp_index<const N: usize>(index: usize) -> usize {
        if index < N { index } else { 0 }
    }

    impl super::Word {
        #[inline]
        pub fn load(&self) -> u64 {
            self.0.load(Relaxed)
        }

        #[inline]
        pub fn store(&self, value: u64) {
            self.0.store(value, Relaxed);
        }

        #[inline]
        pub fn add(&self, value: u64) {
            self.0.fetch_add(value, Relaxed);
        }

        #[inline]
        pub fn swap(&self, value: u64) -> u64 {
            self.0.swap(value, Relaxed)
        }

        #[inline]
        pub fn compare_and_swap(&self, expected: u64, value: u64) -> bool {
            self.0.compare_exchange(expected, value, Relaxed, Relaxed).is_ok()
        }
    }
}

#[cfg(target_arch = "bpf")]
#[expect(unsafe_code, reason = "the safe forms do not compile for this target")]
mod target {
    use core::intrinsics::{
        AtomicOrdering::{Relaxed, SeqCst},
        atomic_cxchg, atomic_xadd, atomic_xchg,
    };

    /// Returns `index` if it is less than `N`, and otherwise 0.
    ///
    /// In assembly because LLVM scales an index before it checks it, or omits a check that it can
    /// prove redundant, and the verifier then treats the access as unbounded.
    #[inline(always)]
    pub fn clamp_index<const N: usize>(mut index: usize) -> usize {
        // SAFETY: arithmetic on a register only, which leaves it less than `N`.
        unsafe {
            core::arch::asm!("if {0} < {1} goto 2f", "{0} = 0", "2:", inout(reg) index, const N, options(pure, nomem, nostack));
            core::hint::assert_unchecked(index < N);
        }
        index
    }

    impl super::Word {
        #[inline(always)]
        pub fn load(&self) -> u64 {
            // SAFETY: the pointer comes from a live atomic.
            unsafe { self.0.as_ptr().read_volatile() }
        }

        #[inline(always)]
        pub fn store(&self, value: u64) {
            // SAFETY: as above.
            unsafe { self.0.as_ptr().write_volatile(value) }
        }

        #[inline(always)]
        pub fn add(&self, value: u64) {
            // SAFETY: as above.
            unsafe { atomic_xadd::<u64, u64, { Relaxed }>(self.0.as_ptr(), value) };
        }

        #[inline(always)]
        pub fn swap(&self, value: u64) -> u64 {
            // SAFETY: as above.
            unsafe { atomic_xchg::<u64, { SeqCst }>(self.0.as_ptr(), value) }
        }

        #[inline(always)]
        pub fn compare_and_swap(&self, expected: u64, value: u64) -> bool {
            // SAFETY: as above.
            unsafe {
                atomic_cxchg::<u64, { SeqCst }, { SeqCst }>(self.0.as_ptr(), expected, value).1
            }
        }
    }
}

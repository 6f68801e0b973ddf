//! The agent's decision for one service, in the form that the kernel reads.

use crate::{Nanos, SECOND, bucket::RateLimit, counters::Outcome};

/// How long a policy is valid unless the agent renews it.
pub const LEASE: Nanos = SECOND;

/// Ordinary traffic, the exempt class, and four named classes.
pub const CLASSES: usize = 6;
pub const ORDINARY: usize = 0;
pub const EXEMPT: usize = 1;

/// The kernel replaces an array element with a plain copy, so a packet may see a mix of two
/// consecutive policies. Every such mix is valid. A policy of zeroes has expired.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AdmissionPolicy {
    pub expires: Nanos,
    /// The admit rate, to which every admission is charged.
    pub shared: RateLimit,
    /// The reserve that each level of a source's weight must leave in a bucket.
    pub reserve_step: Nanos,
    /// Converts a source's recent admissions into its share of all admissions, out of 2^24.
    pub share_scale: u64,
    /// The period of the [`windows`](crate::windows), or zero if they are disabled.
    pub window_period: Nanos,
    /// A union of the constants in [`flag`].
    pub flags: u32,
    /// The [`Outcome`] of a connection that is not admitted.
    pub shed_outcome: u32,
    pub concurrency: ConcurrencyLimits,
    /// The rate that is admitted even above the concurrency limits.
    pub floor: RateLimit,
    /// The rate that light sources keep while the admit rate is lowered to drain a backlog.
    pub light: RateLimit,
    /// Each class's share of the admit rate.
    pub reserved: [RateLimit; CLASSES],
    /// The rate of connections that the responder can take.
    pub responder: RateLimit,
}

/// Upper bounds on [`RequestStats::count_unfinished`](crate::requests::RequestStats).
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConcurrencyLimits {
    /// For new connections, and for the retransmission of a delayed request.
    pub ordinary: u64,
    /// For new connections from light sources, and those within their class's share.
    pub priority: u64,
    /// For a new request on a kept-alive connection, with `delay-requests`.
    pub keep_alive: u64,
    /// A request that has been delayed for longer would complete after its client's timeout.
    pub max_useful_delay: Nanos,
}

impl Default for ConcurrencyLimits {
    /// No limit.
    fn default() -> Self {
        const MAX: u64 = u64::MAX;
        Self { ordinary: MAX, priority: MAX, keep_alive: MAX, max_useful_delay: MAX }
    }
}

pub mod flag {
    /// The service has classes, so sources are looked up.
    pub const CLASSES: u32 = 1;
    /// The namespace is sending SYN cookies.
    pub const SYN_COOKIES: u32 = 1 << 1;
    /// `net.ipv4.tcp_rfc1337` is set, so a reset does not end TIME_WAIT.
    pub const RFC_1337: u32 = 1 << 2;
    /// The `delay-requests` setting.
    pub const DELAY_REQUESTS: u32 = 1 << 3;
}

impl AdmissionPolicy {
    /// A lease that ends too far ahead was written with another clock, such as a time namespace's,
    /// and would outlive a dead agent.
    #[inline(always)]
    pub fn is_leased(&self, now: Nanos) -> bool {
        self.expires.wrapping_sub(now) <= 2 * LEASE && self.expires != 0
    }

    #[inline(always)]
    pub fn has_flag(&self, flag: u32) -> bool {
        self.flags & flag != 0
    }

    #[inline(always)]
    pub fn get_shed_outcome(&self) -> Outcome {
        Outcome::from_bits(self.shed_outcome)
    }
}

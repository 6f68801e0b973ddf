//! The outcome of each connection attempt, and its reason.

use core::array::from_fn;

use crate::policy::CLASSES;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    Admitted,
    Dropped,
    Refused,
    Responded,
}

impl Verdict {
    pub const fn get_name(self) -> &'static str {
        match self {
            Self::Admitted => "admitted",
            Self::Dropped => "dropped",
            Self::Refused => "refused",
            Self::Responded => "responded",
        }
    }
}

/// Why admissions are limited.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Overload,
    MaxRate,
    Override,
}

/// A verdict in the upper two bits and its reason in the lower two: an index into [`Counters`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Outcome(u32);

const OUTCOMES: usize = 16;

impl Outcome {
    pub const ADMITTED: Self = Self(0);
    /// Admitted by a dry run that would have shed it.
    pub const WOULD_SHED: Self = Self(1);
    /// Admitted because the agent had not renewed its decision.
    pub const LEASE_EXPIRED: Self = Self(2);
    /// Dropped because the responder was at its limits.
    pub const RESPONDER_FULL: Self = Self((Verdict::Dropped as u32) << 2 | 3);

    #[inline(always)]
    pub const fn from_cause(verdict: Verdict, cause: Cause) -> Self {
        Self((verdict as u32) << 2 | cause as u32)
    }

    #[inline(always)]
    pub const fn from_bits(bits: u32) -> Self {
        Self(bits % OUTCOMES as u32)
    }

    #[inline(always)]
    pub const fn to_bits(self) -> u32 {
        self.0
    }

    #[inline(always)]
    pub const fn get_verdict(self) -> Verdict {
        match self.0 >> 2 {
            0 => Verdict::Admitted,
            1 => Verdict::Dropped,
            2 => Verdict::Refused,
            _ => Verdict::Responded,
        }
    }

    pub fn list_all() -> impl Iterator<Item = Self> {
        (0..OUTCOMES as u32).map(Self)
    }

    /// The reason, as users read it.
    pub const fn get_reason(self) -> &'static str {
        match (self.get_verdict(), self.0 & 3) {
            (Verdict::Admitted, 0) => "none",
            (Verdict::Admitted, 1) => "would_shed",
            (Verdict::Admitted, _) => "lease_expired",
            (_, 0) => "overload",
            (_, 1) => "max_rate",
            (_, 2) => "override",
            (_, _) => "responder_full",
        }
    }
}

/// One service's connections by class and outcome. The kernel keeps one for each CPU.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters(pub [[u64; OUTCOMES]; CLASSES]);

impl Counters {
    #[inline(always)]
    pub fn count_outcome(&mut self, class: usize, outcome: Outcome) {
        if let Some(row) = self.0.get_mut(class) {
            row[outcome.0 as usize % OUTCOMES] += 1;
        }
    }

    pub fn zip_with(&self, other: &Self, combine: fn(u64, u64) -> u64) -> Self {
        let zip_row =
            |class: usize| from_fn(|index| combine(self.0[class][index], other.0[class][index]));
        Self(from_fn(zip_row))
    }

    pub fn get_count(&self, class: usize, outcome: Outcome) -> u64 {
        self.0[class][outcome.0 as usize]
    }

    /// The connections of every class whose outcome passes `predicate`.
    pub fn sum_outcomes(&self, predicate: impl Fn(Outcome) -> bool) -> u64 {
        Outcome::list_all()
            .filter(|&outcome| predicate(outcome))
            .flat_map(|outcome| (0..CLASSES).map(move |class| self.get_count(class, outcome)))
            .sum()
    }
}

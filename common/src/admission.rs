//! The decision that every hook shares: admit this connection, or shed it.

use crate::{
    MILLISECOND, Nanos, SECOND,
    bucket::{Bucket, RateLimit},
    counters::{Outcome, Verdict},
    flow::{Flow, FlowHashes, HashKey, Source},
    history::{FlowTimestamps, MAX_LEVEL, ShedSample, Sketch},
    policy::{AdmissionPolicy, CLASSES, EXEMPT},
    requests::RequestStats,
    route::RouteCache,
    windows::AdmissionWindows,
};

/// A retransmitted SYN ranks this many levels behind a first SYN from the same source. Its client
/// has already waited for a second and may have timed out, although a proxy keeps connecting.
const RETRANSMISSION_LEVELS: u64 = 3;

/// The tolerance of TCP's SYN retransmission timer. A busy proxy also reuses its ports within
/// seconds, so a flow that recurs at any other interval is a new connection.
const MAX_TIMER_ADVANCE: Nanos = 12 * MILLISECOND;
const MAX_TIMER_LAG: Nanos = 90 * MILLISECOND;

/// The number of reserve steps for which a bucket needs depth.
pub const RESERVE_STEPS: u64 = MAX_LEVEL + RETRANSMISSION_LEVELS;

/// The highest level of a light source: one with under an eighth of the admissions.
const MAX_LIGHT_LEVEL: u64 = 5;

/// The token buckets of one service.
#[repr(C)]
#[derive(Default)]
pub struct Buckets {
    shared: Bucket,
    floor: Bucket,
    light: Bucket,
    reserved: [Bucket; CLASSES],
}

/// The state that all services in a namespace share.
#[repr(C)]
#[derive(Default)]
pub struct Tables {
    admitted: Sketch,
    dropped: FlowTimestamps,
    windows: AdmissionWindows,
    pub refused: FlowTimestamps,
    pub routes: RouteCache,
    pub responder: Bucket,
    pub log: Bucket,
}

/// The map entries that an admission decision reads and updates.
#[derive(Clone, Copy)]
pub struct ServiceState<'a> {
    pub slot: u32,
    pub policy: &'a AdmissionPolicy,
    pub buckets: &'a Buckets,
    pub requests: &'a RequestStats,
    pub tables: &'a Tables,
}

/// A connection attempt to a protected service.
pub struct Arrival<'a> {
    pub now: Nanos,
    pub class: usize,
    pub flow_hash: u64,
    pub service: ServiceState<'a>,
    source: Source,
    source_hash: u64,
}

impl<'a> Arrival<'a> {
    #[inline(always)]
    pub fn new(
        now: Nanos,
        flow: &Flow,
        key: HashKey,
        class: usize,
        service: ServiceState<'a>,
    ) -> Self {
        let FlowHashes { source: source_hash, flow: flow_hash } = key.hash_flow(flow, service.slot);
        Self { now, class, flow_hash, service, source: flow.remote.to_source(), source_hash }
    }

    #[inline(always)]
    pub fn decide_admission(&self) -> Outcome {
        let ServiceState { policy, tables, .. } = self.service;
        if !policy.is_leased(self.now) {
            return Outcome::LEASE_EXPIRED;
        }
        // The sketch is updated without a limit too, so heavy sources are known when one starts.
        if policy.shared.is_unlimited() || self.try_acquire_token() {
            tables.admitted.record_admission(self.source_hash, self.now);
            return Outcome::ADMITTED;
        }
        policy.get_shed_outcome()
    }

    /// Charges the admit rate for a connection that is admitted regardless of it.
    #[inline(always)]
    pub fn force_acquire_token(&self) {
        let ServiceState { policy, buckets, .. } = self.service;
        if !policy.shared.is_unlimited() {
            buckets.shared.force_acquire(self.now, policy.shared);
        }
    }

    /// Records a connection that the hook did not admit.
    #[inline(always)]
    pub fn record_shed(&self, outcome: Outcome, sample: &ShedSample) {
        let tables = self.service.tables;
        sample.record_source(self.flow_hash, self.source);
        if outcome.get_verdict() == Verdict::Dropped {
            let window = tables.windows.get_window(self.source_hash);
            window.record_drop(self.flow_hash, self.now, || self.is_retransmission());
            tables.dropped.record_flow(self.flow_hash, self.now);
        }
    }

    /// Acquires a token of the responder. Light sources have priority, as they do for admission,
    /// and a client that was dropped and has retransmitted its SYN has priority over all of them.
    #[inline(always)]
    pub fn try_acquire_responder(&self) -> bool {
        let limit = self.service.policy.responder;
        let reserve = u64::from(!self.is_retransmission()) * self.get_level() * (limit.depth / 16);
        self.service.tables.responder.try_acquire(self.now, limit, reserve)
    }

    #[inline(always)]
    fn is_retransmission(&self) -> bool {
        let age = self.service.tables.dropped.get_age(self.flow_hash, self.now).unwrap_or(0);
        let is_near = |timeout: Nanos| {
            age.wrapping_sub(timeout - MAX_TIMER_ADVANCE) <= MAX_TIMER_ADVANCE + MAX_TIMER_LAG
        };
        is_near(SECOND) | is_near(2 * SECOND)
    }

    #[inline(always)]
    fn get_level(&self) -> u64 {
        let ServiceState { policy, tables, .. } = self.service;
        tables.admitted.get_level(self.source_hash, self.now, policy.share_scale)
    }

    /// The heavier a source, the larger the reserve that it must leave in a bucket. Light sources
    /// therefore always find a token, and heavy ones get the tokens that they leave.
    #[inline(always)]
    fn try_acquire_token(&self) -> bool {
        let (now, ServiceState { policy, buckets, requests, tables, .. }) =
            (self.now, self.service);
        let is_retransmission = self.is_retransmission();
        let level = self.get_level() + u64::from(is_retransmission) * RETRANSMISSION_LEVELS;
        let (reserve, is_light) = (level * policy.reserve_step, level <= MAX_LIGHT_LEVEL);
        let in_flight = requests.count_unfinished();
        let has_priority_capacity = in_flight < policy.concurrency.priority;
        if (has_priority_capacity || self.class == EXEMPT) && self.try_acquire_class_token(reserve)
            || has_priority_capacity && is_light && self.try_acquire_light_token()
        {
            self.force_acquire_token();
            return true;
        }
        let is_over_limit = in_flight >= policy.concurrency.ordinary;
        let (bucket, limit) = match is_over_limit {
            true => (&buckets.floor, policy.floor),
            false => (&buckets.shared, policy.shared),
        };
        let window = tables.windows.get_window(self.source_hash);
        let try_acquire = || try_acquire_if_open(bucket, now, limit, reserve);
        if policy.window_period == 0 || is_light || is_over_limit || !window.is_persistent(now) {
            return try_acquire();
        }
        window.try_acquire(now, policy.window_period, limit, is_retransmission, try_acquire)
    }

    #[inline(always)]
    fn try_acquire_class_token(&self, reserve: Nanos) -> bool {
        let ServiceState { policy, buckets, .. } = self.service;
        let share = policy.reserved.get(self.class).zip(buckets.reserved.get(self.class));
        let reserve = if self.class == EXEMPT { 0 } else { reserve };
        share.is_some_and(|(&limit, bucket)| try_acquire_if_open(bucket, self.now, limit, reserve))
    }

    /// Failed attempts are charged too. When light sources cause the overload, their bucket stays
    /// in debt and the lowered admit rate applies to them in full.
    #[inline(always)]
    fn try_acquire_light_token(&self) -> bool {
        let (limit, bucket) = (self.service.policy.light, &self.service.buckets.light);
        if limit.is_closed() {
            return false;
        }
        let is_acquired = bucket.try_acquire(self.now, limit, 0);
        if !is_acquired {
            bucket.force_acquire(self.now, limit);
        }
        is_acquired
    }
}

#[inline(always)]
fn try_acquire_if_open(bucket: &Bucket, now: Nanos, limit: RateLimit, reserve: Nanos) -> bool {
    !limit.is_closed() && bucket.try_acquire(now, limit, reserve)
}

//! Converts a decision into the policy that the kernel reads. Pure.

use std::time::Duration;

use connshed_common::{
    Nanos, SECOND,
    admission::RESERVE_STEPS,
    bucket::RateLimit,
    counters::{Cause, Outcome, Verdict},
    policy::{AdmissionPolicy, CLASSES, ConcurrencyLimits, EXEMPT, LEASE, ORDINARY, flag},
};

use crate::{
    config::Service,
    controller::{Admission, Concurrency},
    units::{Rate, Timestamp},
};

/// The kernel's coarse clock advances once a jiffy, so a bucket must hold the longest jiffy.
const JIFFY: Duration = Duration::from_millis(10);
/// The most that one level of a source's weight delays its admission.
const MAX_RESERVE_STEP: Duration = Duration::from_millis(20);
/// The burst size of the floor and of light sources, as a duration at their rate.
const SMALL_BURST: Duration = Duration::from_millis(60);

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum AdmissionMode {
    #[default]
    Open,
    Limited(Admission, Cause),
    /// To all but the exempt sources.
    Closed,
}

/// Everything that a policy is built from.
pub struct PolicyInputs<'a> {
    pub now: Timestamp,
    pub mode: AdmissionMode,
    /// What the hook does with a connection that it sheds.
    pub verdict: Verdict,
    /// The kernel's count of unfinished requests when the decision was made.
    pub unfinished: u64,
    pub service: &'a Service,
}

pub fn build_policy(inputs: &PolicyInputs) -> AdmissionPolicy {
    let service = inputs.service;
    let mut policy = AdmissionPolicy {
        expires: to_nanos(inputs.now) + LEASE,
        shared: RateLimit::UNLIMITED,
        floor: RateLimit::CLOSED,
        light: RateLimit::CLOSED,
        reserved: [RateLimit::CLOSED; CLASSES],
        responder: RateLimit::CLOSED,
        flags: u32::from(service.iter_class_networks().next().is_some()) * flag::CLASSES
            + u32::from(service.delay_requests && !service.dry_run) * flag::DELAY_REQUESTS,
        ..AdmissionPolicy::default()
    };
    // Health checkers are often synchronised, so they get a burst of one second.
    if let Some(rate) = service.get_exempt_rate() {
        policy.reserved[EXEMPT] = build_rate_limit(rate, rate.0, 0);
    }
    let cause = match inputs.mode {
        AdmissionMode::Open => Cause::Overload,
        AdmissionMode::Closed => {
            policy.shared = RateLimit::CLOSED;
            Cause::Override
        }
        AdmissionMode::Limited(admission, cause) => {
            set_bucket_limits(&mut policy, &admission, service);
            if let Some(concurrency) = admission.concurrency {
                policy.concurrency = build_concurrency_limits(concurrency, inputs);
            }
            // A proxy retries only after a SYN that is dropped.
            if inputs.verdict == Verdict::Dropped {
                policy.window_period = admission.max_batch.map_or(0, compute_window_period);
            }
            cause
        }
    };
    let outcome = if service.dry_run {
        Outcome::WOULD_SHED
    } else {
        Outcome::from_cause(inputs.verdict, cause)
    };
    AdmissionPolicy { shed_outcome: outcome.to_bits(), ..policy }
}

fn set_bucket_limits(policy: &mut AdmissionPolicy, admission: &Admission, service: &Service) {
    let Admission { rate, burst, floor, nominal_rate, light_rate, .. } = *admission;
    // Two tokens a level absorb the variance of a light source's own arrivals. A slow service
    // cannot reserve that many, and ranks its sources by a head start in time instead.
    // The step must not follow `rate`: each change would release reserved tokens in a burst.
    let step = nominal_rate.compute_duration(2.0).clamp(JIFFY / 2, MAX_RESERVE_STEP);
    policy.reserve_step = to_nanos(step);
    policy.share_scale = (f64::from(1 << 24) / nominal_rate.0.max(1.0)) as u64;
    policy.shared = build_rate_limit(rate, burst, policy.reserve_step);
    if floor > Rate(0.0) {
        policy.floor = build_rate_limit(floor, floor * SMALL_BURST, policy.reserve_step);
    }

    // These take precedence over the shared bucket, so together they must fit under the ceiling.
    let ceiling = service
        .max_rate
        .map_or(f64::INFINITY, |max| max.0 - service.get_exempt_rate().unwrap_or_default().0);
    let light_rate = light_rate.map(|light| light.min(Rate(ceiling - rate.0)));
    if let Some(light_rate) = light_rate.filter(|light| light.0 >= 1.0) {
        policy.light = build_rate_limit(light_rate, light_rate * SMALL_BURST, 0);
    }
    let named_share: f64 = service.iter_class_shares().map(|(_, share)| share).sum();
    let ordinary_share = (named_share > 0.0).then_some((ORDINARY, 1.0 - named_share));
    for (class, share) in service.iter_class_shares().chain(ordinary_share) {
        let class_rate = rate.min(Rate(ceiling)).scale_by(share);
        policy.reserved[class] = build_rate_limit(class_rate, burst * share, policy.reserve_step);
    }
}

/// The kernel's count includes long polls and leaked requests, so each limit is offset by them.
fn build_concurrency_limits(concurrency: Concurrency, inputs: &PolicyInputs) -> ConcurrencyLimits {
    let Concurrency { in_flight, target, limit, max_useful_delay } = concurrency;
    let add_offset =
        |count: f64| (count + (inputs.unfinished as f64 - in_flight).max(0.0)).round() as u64;
    // A pool stops growing before its requests are delayed, or every reused connection would be.
    let ordinary = if inputs.service.delay_requests { target.midpoint(limit) } else { limit };
    ConcurrencyLimits {
        ordinary: add_offset(ordinary),
        priority: add_offset(2.0 * limit),
        keep_alive: add_offset(limit),
        max_useful_delay: max_useful_delay.map_or(Nanos::MAX, to_nanos),
    }
}

/// Returns the unit fraction of a second that is nearest to `max_batch`, or zero if the clock is too
/// coarse for it.
fn compute_window_period(max_batch: Duration) -> Nanos {
    let periods = (max_batch.as_secs_f64().recip().round() as u64).max(1);
    if max_batch < 3 * JIFFY { 0 } else { SECOND / periods }
}

/// The bucket holds `burst` tokens above the reserves, and enough that no time is lost to rounding.
pub fn build_rate_limit(rate: Rate, burst: f64, reserve_step: Nanos) -> RateLimit {
    let interval = rate.compute_duration(1.0);
    let depth = rate.compute_duration(burst.max(2.0)).max(interval + JIFFY);
    RateLimit {
        interval: to_nanos(interval).max(1),
        depth: to_nanos(depth) + RESERVE_STEPS * reserve_step,
    }
}

fn to_nanos(duration: Duration) -> Nanos {
    duration.as_nanos() as Nanos
}

/// Allocates the kernel's tables, which are too large for a test thread's stack.
#[cfg(test)]
pub fn allocate_tables() -> Box<connshed_common::admission::Tables> {
    std::thread::Builder::new().stack_size(32 << 20).spawn(Box::default).unwrap().join().unwrap()
}

#[cfg(test)]
mod tests {
    use std::net::{IpAddr, Ipv4Addr};

    use connshed_common::{
        admission::{Arrival, Buckets, ServiceState},
        flow::{Flow, HashKey},
        requests::RequestStats,
    };

    use super::*;
    use crate::config::{Entries, Settings};

    const RATE: f64 = 500.0;
    const SECONDS: f64 = 10.0;

    /// Arrivals a second, their class, and the sources that they come from.
    type Stream = (f64, usize, std::ops::Range<u32>);

    /// Admissions a second for each stream, under a limit of [`RATE`].
    fn measure_admit_rates<const N: usize>(
        settings: &[(&str, &str)],
        streams: [Stream; N],
    ) -> [f64; N] {
        let mut entries = Entries([("port".to_owned(), vec!["80".to_owned()])].into());
        settings.iter().for_each(|(key, value)| {
            entries.0.entry((*key).to_owned()).or_default().push((*value).to_owned())
        });
        let service = Settings::<Service>::from_entries(entries).unwrap();
        let (mut random, buckets, tables) =
            (fastrand::Rng::with_seed(1), Buckets::default(), allocate_tables());
        let mut policy = build_policy(&PolicyInputs {
            now: Timestamp::ZERO,
            mode: AdmissionMode::Limited(Admission::from_rate(Rate(RATE)), Cause::Overload),
            verdict: Verdict::Dropped,
            unfinished: 0,
            service: &service,
        });
        let requests = RequestStats::default();
        let total: f64 = streams.iter().map(|(rate, ..)| rate).sum();
        let (mut time, mut admitted) = (0.0, [0.0; N]);
        // The first two seconds consume the initial burst and fill the sketch.
        while time < 2.0 + SECONDS {
            time -= (1.0 - random.f64()).ln() / total;
            let mut draw = random.f64() * total;
            let index =
                streams.iter().position(|(rate, ..)| (draw -= rate, draw < 0.0).1).unwrap_or(0);
            let (_, class, sources) = &streams[index];
            let flow = Flow {
                remote: IpAddr::from(Ipv4Addr::from(random.u32(sources.clone()))).into(),
                ..Flow::default()
            };
            let now = (1000e9 + time * 1e9) as u64 / 4_000_000 * 4_000_000;
            policy.expires = now + LEASE;
            let (policy, buckets, requests) = (&policy, &buckets, &requests);
            let state = ServiceState { slot: 0, policy, buckets, requests, tables: &tables };
            let arrival =
                Arrival::new(now, &flow, HashKey([3, 0x9e37_79b9_7f4a_7c15]), *class, state);
            admitted[index] +=
                f64::from(arrival.decide_admission() == Outcome::ADMITTED && time > 2.0);
        }
        admitted.map(|count| count / SECONDS)
    }

    #[track_caller]
    fn assert_near(value: f64, expected: f64) {
        assert!((value / expected - 1.0).abs() < 0.05, "{value} is not near {expected}");
    }

    #[test]
    fn one_source_gets_the_whole_rate() {
        assert_near(measure_admit_rates(&[], [(5000.0, ORDINARY, 1..2)])[0], RATE);
    }

    #[test]
    fn a_heavy_source_gets_only_what_light_ones_leave() {
        let [heavy, light] =
            measure_admit_rates(&[], [(10_000.0, ORDINARY, 1..2), (250.0, ORDINARY, 2..22)]);
        assert_near(light, 250.0);
        assert_near(heavy + light, RATE);
    }

    #[test]
    fn the_rate_holds_against_a_million_sources() {
        assert_near(measure_admit_rates(&[], [(100_000.0, ORDINARY, 0..u32::MAX)])[0], RATE);
    }

    #[test]
    fn a_flooding_class_leaves_the_others_their_shares() {
        let classes = [("class", "top=60%:192.0.2.1"), ("class", "next=30%:192.0.2.2")];
        let [top, next, ordinary] = measure_admit_rates(
            &classes,
            [(5000.0, 2, 1..1000), (1000.0, 3, 1000..1001), (1000.0, ORDINARY, 2000..2001)],
        );
        assert!(
            top >= 0.55 * RATE && next >= 0.28 * RATE && ordinary >= 0.09 * RATE,
            "{top} {next} {ordinary}"
        );
        assert_near(top + next + ordinary, RATE);
    }

    #[test]
    fn a_window_period_divides_a_second_or_is_not_used() {
        for max_batch in (0..3000).map(Duration::from_millis) {
            match compute_window_period(max_batch) {
                0 => assert!(max_batch < Duration::from_millis(30)),
                period => {
                    assert!(SECOND % period < 100 && period <= to_nanos(max_batch) * 3 / 2 + 1)
                }
            }
        }
    }

    #[test]
    fn an_unused_share_is_borrowed() {
        assert_near(
            measure_admit_rates(&[("class", "top=90%:192.0.2.1")], [(5000.0, ORDINARY, 1..2)])[0],
            RATE,
        );
    }

    #[test]
    fn an_exempt_flood_neither_starves_the_rest_nor_passes_the_ceiling() {
        let settings = [("exempt", "192.0.2.1"), ("max-rate", "500")];
        let [exempt, ordinary] =
            measure_admit_rates(&settings, [(5000.0, EXEMPT, 1..2), (5000.0, ORDINARY, 2..3)]);
        assert!(ordinary > 0.25 * RATE, "{exempt} {ordinary}");
        assert!(exempt + ordinary <= 1.01 * RATE, "{exempt} {ordinary}");
    }
}

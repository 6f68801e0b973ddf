//! The admission arithmetic, on seeded random traffic.

use std::thread;

use connshed_common::{
    MILLISECOND, SECOND,
    bucket::{Bucket, RateLimit},
    policy::{AdmissionPolicy, LEASE},
};
use fastrand::Rng;

const START: u64 = 1000 * SECOND;

#[test]
fn a_flood_gets_the_rate_and_at_most_one_burst_more() {
    for seed in 0..300 {
        let mut random = Rng::with_seed(seed);
        let interval = random.u64(100_000..SECOND / 10);
        let (limit, bucket) =
            (RateLimit { interval, depth: interval * random.u64(2..50) }, Bucket::default());
        let (mut now, mut admitted) = (START, 0);
        for _ in 0..5000 {
            now += random.u64(..interval / 2);
            admitted += u64::from(bucket.try_acquire(now, limit, 0));
        }
        let token_count = (now - START) / interval;
        assert!(
            (token_count..=token_count + 1 + limit.depth / interval).contains(&admitted),
            "seed {seed}"
        );
    }
}

#[test]
fn a_period_at_a_low_rate_leaves_no_debt() {
    let (slow, fast) = (
        RateLimit { interval: SECOND / 5, depth: SECOND },
        RateLimit { interval: MILLISECOND, depth: 10 * MILLISECOND },
    );
    let bucket = Bucket::default();
    while bucket.try_acquire(START, slow, 0) {}
    assert!(bucket.try_acquire(START + MILLISECOND, fast, 0));
}

#[test]
fn concurrent_threads_share_one_rate() {
    let (bucket, limit) = (Bucket::default(), RateLimit { interval: 1000, depth: 50_000_000 });
    let acquire_tokens = || (0..100_000).filter(|_| bucket.try_acquire(START, limit, 0)).count();
    let admitted: usize = thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(acquire_tokens))
            .into_iter()
            .map(|thread| thread.join().unwrap())
            .sum()
    });
    // After 8 failed compare-and-swap attempts, a connection is admitted uncharged.
    assert!((50_000..52_500).contains(&admitted), "{admitted}");
}

#[test]
fn a_lease_holds_until_it_expires_and_only_on_this_clock() {
    let build_policy = |expires| AdmissionPolicy { expires, ..AdmissionPolicy::default() };
    assert!(build_policy(START + LEASE).is_leased(START) && build_policy(START).is_leased(START));
    assert!(!build_policy(START - 1).is_leased(START));
    assert!(!build_policy(START + 100 * LEASE).is_leased(START));
    assert!(!build_policy(0).is_leased(0));
}

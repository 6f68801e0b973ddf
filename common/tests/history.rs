//! The kernel's tables of flows and sources, on seeded random traffic.

use connshed_common::{
    MILLISECOND, SECOND, bucket::RateLimit, history::FlowTimestamps, windows::AdmissionWindow,
};
use fastrand::Rng;

const START: u64 = 1000 * SECOND;

/// Runs a test on a stack that holds the table.
fn run_with_table(test: fn(&FlowTimestamps)) {
    let thread = std::thread::Builder::new().stack_size(16 << 20);
    thread.spawn(move || test(&FlowTimestamps::default())).unwrap().join().unwrap();
}

#[test]
fn a_flows_age_is_that_of_its_last_record_until_it_is_removed() {
    run_with_table(|flows| {
        let mut random = Rng::with_seed(1);
        for _ in 0..100_000 {
            let (hash, time) = (random.u64(..), random.u64(START..1 << 56));
            let age = random.u64(..3600 * SECOND);
            assert_eq!(flows.get_age(hash, time), None);
            flows.record_flow(hash, time - random.u64(..START));
            flows.record_flow(hash, time);
            assert!(flows.remove_flow(hash, time + age).unwrap().abs_diff(age) < 2 * MILLISECOND);
            assert_eq!(flows.get_age(hash, time + age), None);
        }
    });
}

#[test]
fn at_10000_flows_a_second_nearly_all_are_present_a_second_later() {
    run_with_table(|flows| {
        let (mut written, mut read, mut evicted_count) = (Rng::with_seed(2), Rng::with_seed(2), 0);
        for index in 0..210_000 {
            let now = START + index * SECOND / 10_000;
            flows.record_flow(written.u64(..), now);
            evicted_count +=
                u32::from(index >= 10_000 && flows.get_age(read.u64(..), now).is_none());
        }
        assert!(evicted_count < 3000, "{evicted_count} of 200,000");
    });
}

#[test]
fn a_source_is_persistent_while_it_retransmits_each_syn_twice() {
    for (retransmission_count, expected) in [(0, false), (1, false), (2, true), (4, true)] {
        let (mut random, window, mut now) = (Rng::with_seed(3), AdmissionWindow::default(), START);
        for _ in 0..5000 {
            let flow = random.u64(..);
            now += MILLISECOND;
            (0..=retransmission_count).for_each(|sent| window.record_drop(flow, now, || sent > 0));
        }
        assert_eq!(window.is_persistent(now), expected, "{retransmission_count}");
        assert!(!window.is_persistent(now + 30 * SECOND));
    }
}

/// How far into the period each admission comes, at a steady `load`. Both are percentages.
fn list_admission_phases(load: u64, seed: u64) -> Vec<u64> {
    let (period, limit) = (SECOND / 5, RateLimit { interval: MILLISECOND, depth: SECOND / 10 });
    let (mut random, window, mut now) = (Rng::with_seed(seed), AdmissionWindow::default(), START);
    let mut phases = Vec::new();
    while now < START + 15 * SECOND {
        now += random.u64(..2 * limit.interval * 100 / load);
        if window.try_acquire(now, period, limit, false, || true) && now > START + 5 * SECOND {
            phases.push(now % period * 100 / period);
        }
    }
    phases
}

#[test]
fn a_flood_gets_the_whole_rate_early_in_each_period() {
    for (load, seed) in [150, 200, 500, 2000].into_iter().zip(0..) {
        let phases = list_admission_phases(load, seed);
        assert!((9900..=10_100).contains(&phases.len()), "{load}%: {}", phases.len());
        assert!(phases.iter().all(|&phase| phase < 100 * 100 / load + 10), "{load}%");
    }
}

#[test]
fn a_source_within_the_rate_is_admitted_in_any_phase() {
    let phases = list_admission_phases(80, 0);
    assert!((7850..=8150).contains(&phases.len()) && phases.contains(&99), "{}", phases.len());
}

//! The simulated host's kernel and agent: the real admission code, accounting and control loop.

use std::{
    net::{IpAddr, Ipv4Addr},
    time::Duration,
};

use connshed_common::{
    admission::{Arrival, Buckets, ServiceState, Tables},
    counters::{Outcome, Verdict},
    flow::{Flow, HashKey},
    history::ShedSample,
    packet::FIN,
    policy::{AdmissionPolicy, EXEMPT, ORDINARY},
    requests::{Connection, RequestStats, Segment, Tracker},
};

use super::scenario::Scenario;
use crate::{
    config::{Entries, Service, Settings},
    controller::AcceptQueue,
    daemon::control_loop::{ControlLoop, StepInputs},
    datapath::policy::allocate_tables,
    signal::{poll_scheduler::compute_interval, poller::PollState, sample::Sample},
    units::{Rate, Timestamp},
};

/// The clock at the start of a simulation, which like a real one is far from zero.
const EPOCH: f64 = 1000.0;
const JIFFY: u64 = 4_000_000;
const SCRAPE_COST: Duration = Duration::from_micros(500);

/// What a simulated TCP segment carries.
#[derive(Clone, Copy, PartialEq)]
pub enum Payload {
    Request,
    Reply,
    Fin,
}

pub struct Host {
    pub control: ControlLoop,
    settings: Settings<Service>,
    has_accounting: bool,
    start_time: f64,
    policy: AdmissionPolicy,
    buckets: Buckets,
    tables: Box<Tables>,
    stats: Box<RequestStats>,
    shed_sample: ShedSample,
    poll_state: PollState,
    /// Connections since the previous step.
    admitted: u64,
    shed: u64,
    pub overflowed: u64,
    pub would_shed: u64,
}

fn to_timestamp(time: f64) -> Timestamp {
    Duration::from_secs_f64(EPOCH + time)
}

impl Host {
    pub fn new(scenario: &Scenario) -> Self {
        let entries =
            scenario.settings.iter().map(|(key, value)| ((*key).to_owned(), vec![value.clone()]));
        Self {
            control: ControlLoop::default(),
            settings: Settings::from_entries(Entries(entries.collect())).unwrap(),
            has_accounting: scenario.has_accounting,
            start_time: scenario.agent_start,
            policy: AdmissionPolicy::default(),
            buckets: Buckets::default(),
            tables: allocate_tables(),
            stats: Box::default(),
            shed_sample: ShedSample::default(),
            poll_state: PollState::default(),
            admitted: 0,
            shed: 0,
            overflowed: 0,
            would_shed: 0,
        }
    }

    pub fn handle_syn(&mut self, now: f64, population: usize, connection: usize) -> Verdict {
        if now < self.start_time {
            return Verdict::Admitted;
        }
        // The connection's index goes in the local address, because a port has too few bits.
        let to_address = |index: usize| IpAddr::from(Ipv4Addr::from(index as u32)).into();
        let flow = Flow {
            remote: to_address(population),
            local: to_address(connection),
            ..Flow::default()
        };
        let (policy, buckets, requests, tables) =
            (&self.policy, &self.buckets, &*self.stats, &*self.tables);
        let state = ServiceState { slot: 0, policy, buckets, requests, tables };
        let coarse_time = to_timestamp(now).as_nanos() as u64 / JIFFY * JIFFY;
        let is_exempt = population > 0 && self.settings.get_exempt_rate().is_some();
        let (key, class) =
            (HashKey([1, 0x2545_f491_4f6c_dd1d]), if is_exempt { EXEMPT } else { ORDINARY });
        let arrival = Arrival::new(coarse_time, &flow, key, class, state);
        let outcome = arrival.decide_admission();
        self.would_shed += u64::from(outcome == Outcome::WOULD_SHED);
        if outcome.get_verdict() == Verdict::Admitted {
            self.admitted += 1;
        } else {
            arrival.record_shed(outcome, &self.shed_sample);
            self.shed += 1;
        }
        outcome.get_verdict()
    }

    /// Runs the accounting hooks, and returns whether the segment is delivered.
    pub fn handle_segment(&self, now: f64, connection: &Connection, payload: Payload) -> bool {
        if now < self.start_time || !self.has_accounting {
            connection.route.add(u64::from(payload == Payload::Fin));
            return true;
        }
        let mut packet = [0; 52];
        (packet[0], packet[32], packet[33]) =
            (0x45, 0x50, if payload == Payload::Fin { FIN } else { 0 });
        packet[40..].copy_from_slice(if payload == Payload::Request {
            b"GET / HTTP/1"
        } else {
            b"HTTP/1.1 200"
        });
        let length = if payload == Payload::Fin { 40 } else { packet.len() };
        let segment = Segment::parse(&packet[..length], length, 0).unwrap();
        let tracker =
            Tracker { connection, stats: &self.stats, now: to_timestamp(now).as_nanos() as u64 };
        // A FIN on a connection without storage leaves ESTABLISHED, and so is never counted.
        let is_tracked = connection.route.swap(1) != 0;
        match payload {
            Payload::Reply if is_tracked => tracker.observe_outbound(&segment),
            Payload::Reply => self.stats.untimed.increment(),
            _ if tracker.should_delay(&segment, &self.policy, || false) => return false,
            _ => tracker.observe_inbound(&segment),
        }
        true
    }

    /// Stores a scrape's result, and returns the time of the next scrape.
    pub fn handle_scrape(&mut self, now: f64, sample: Sample) -> f64 {
        let period = compute_interval(self.control.get_sampling_mode(), SCRAPE_COST);
        self.poll_state =
            PollState { sample: Some((to_timestamp(now), sample)), period, ..PollState::default() };
        now + period.as_secs_f64()
    }

    /// Does what the control thread does when it wakes. Returns whether it ran a step, and the time
    /// of its next wake-up.
    pub fn handle_wakeup(&mut self, time: f64, accept_queue: AcceptQueue) -> (bool, f64) {
        let now = to_timestamp(time);
        let is_due = self.control.poll_step_due(now, &self.stats, || self.admitted);
        if is_due {
            self.policy = self.control.run_step(&StepInputs {
                now,
                service: &self.settings,
                active_override: None,
                admitted: std::mem::take(&mut self.admitted),
                shed: std::mem::take(&mut self.shed),
                accept_queue: AcceptQueue {
                    overflowed: std::mem::take(&mut self.overflowed),
                    ..accept_queue
                },
                requests: self.has_accounting.then_some(&self.stats),
                poll_state: Some(&self.poll_state),
                responder_capacity: Rate(f64::INFINITY),
            });
        }
        // A timer expires slightly late.
        (is_due, self.control.schedule.get_next_wakeup().as_secs_f64() - EPOCH + 1e-4)
    }
}

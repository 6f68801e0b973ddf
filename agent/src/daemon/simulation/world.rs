//! The discrete-event simulation of the clients, the network and the service.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap},
    time::Duration,
};

use connshed_common::{counters::Verdict, requests::Connection};
use fastrand::Rng;

use super::{
    host::{Host, Payload},
    outcome::{Outcome, RequestRecord},
    scenario::{Clients, Export, Scenario, Server, draw_exponential},
};
use crate::{controller::AcceptQueue, signal::sample::Sample};

/// Linux's minimum retransmission timeout.
const MIN_RTO: f64 = 0.2;

/// Each index is that of an attempt, except where noted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Event {
    /// Holds the index of a request.
    StartRequest(usize),
    /// With the number of earlier transmissions.
    SynArrives(usize, u32),
    RequestArrives(usize, u32),
    RefusalArrives(usize),
    WorkEnds(usize),
    ReplyArrives(usize),
    ClientLeaves(usize),
    FinArrives(usize),
    Scrape,
    AgentWakes,
}

struct Request {
    population: usize,
    /// Its service time as a multiple of the mean, and when its user leaves.
    cost_factor: f64,
    leave_after: f64,
    retries: u32,
    is_closed_loop: bool,
    /// The source of its later random choices, and of its closed loop's next request. Runs with and
    /// without the agent then make the same choices for it.
    random: Rng,
    record: RequestRecord,
}

struct Attempt {
    request: usize,
    connection: usize,
    start: f64,
    work: (f64, f64),
    is_connected: bool,
    /// After a retransmission timeout the congestion window has no room for a FIN.
    is_fin_blocked: bool,
    is_over: bool,
}

struct World<'a> {
    scenario: &'a Scenario,
    now: f64,
    /// By time in nanoseconds, and then in order of creation.
    events: BinaryHeap<Reverse<(u64, u64, Event)>>,
    event_count: u64,
    random: Rng,
    host: Host,
    requests: Vec<Request>,
    attempts: Vec<Attempt>,
    connections: Vec<Connection>,
    /// The idle connections of each population.
    pools: Vec<Vec<usize>>,
    /// The waiting attempts and their arrival times, by rank and then in order of arrival.
    queue: BTreeMap<(u64, u64), (usize, f64)>,
    /// The rank of the latest attempt to leave the queue.
    served_rank: u64,
    busy_workers: usize,
    /// The pool's total wait and count of waits, and the time and value of its cached gauge.
    wait_totals: (f64, f64),
    cached_gauge: (f64, f64),
    outcome: Outcome,
}

pub fn run_scenario(scenario: &Scenario) -> Outcome {
    let mut world = World {
        scenario,
        now: 0.0,
        events: BinaryHeap::new(),
        event_count: 0,
        random: Rng::with_seed(scenario.seed),
        host: Host::new(scenario),
        requests: Vec::new(),
        attempts: Vec::new(),
        connections: Vec::new(),
        pools: vec![Vec::new(); scenario.clients.len()],
        queue: BTreeMap::new(),
        served_rank: 0,
        busy_workers: 0,
        wait_totals: (0.0, 0.0),
        cached_gauge: (0.0, 0.0),
        outcome: Outcome { workers: scenario.workers, ..Outcome::default() },
    };
    (0..scenario.clients.len()).for_each(|population| world.create_population(population));
    if scenario.agent_start.is_finite() {
        world.schedule_event(scenario.agent_start, Event::AgentWakes);
        if scenario.export != Export::Nothing {
            world.schedule_event(scenario.agent_start, Event::Scrape);
        }
    }
    let clients = &scenario.clients[0];
    let end = scenario.compute_duration() + clients.timeout * f64::from(clients.retries + 1);
    while let Some(Reverse((nanos, _, event))) = world.events.pop()
        && nanos as f64 <= end * 1e9
    {
        world.now = nanos as f64 / 1e9;
        world.handle_event(event);
    }
    let measured = world.requests.iter().filter(|request| request.population == 0);
    Outcome {
        requests: measured.map(|request| request.record).collect(),
        would_shed: world.host.would_shed,
        ..world.outcome
    }
}

impl<'a> World<'a> {
    fn schedule_event(&mut self, time: f64, event: Event) {
        self.event_count += 1;
        self.events.push(Reverse(((time * 1e9).ceil() as u64, self.event_count, event)));
    }

    /// Open-loop requests are drawn in advance, so that runs with and without the agent share them.
    fn create_population(&mut self, population: usize) {
        let clients = &self.scenario.clients[population];
        for _ in 0..clients.pool.unwrap_or(0) {
            let connection = self.open_connection();
            for payload in [Payload::Request, Payload::Reply] {
                self.host.handle_segment(0.0, &self.connections[connection], payload);
            }
            self.pools[population].push(connection);
        }
        for _ in 0..clients.closed_loop_workers {
            self.create_request(population, 0.0, true, None);
        }
        let mut start = 0.0;
        for &(load, duration) in &clients.phases {
            if load.is_infinite() {
                (0..duration as usize)
                    .for_each(|_| self.create_request(population, start, false, None));
                continue;
            }
            let mut time = start;
            start += duration;
            loop {
                time +=
                    draw_exponential(&mut self.random) / (load * self.scenario.compute_capacity());
                if time >= start {
                    break;
                }
                self.create_request(population, time, false, None);
            }
        }
    }

    /// `predecessor` is the previous request of the same closed-loop worker.
    fn create_request(
        &mut self,
        population: usize,
        due: f64,
        is_closed_loop: bool,
        predecessor: Option<usize>,
    ) {
        let random = match predecessor {
            Some(index) => &mut self.requests[index].random,
            None => &mut self.random,
        };
        let clients = &self.scenario.clients[population];
        let leave_after =
            clients.timeout * if random.f64() < clients.leaver_share { random.f64() } else { 1.0 };
        let cost_factor = self.scenario.distribution.draw_factor(random);
        let random = random.clone().fork();
        let record = RequestRecord {
            due,
            received: None,
            answered: None,
            is_shed: false,
            is_delayed: false,
            work: (0.0, 0.0),
        };
        self.requests.push(Request {
            population,
            cost_factor,
            leave_after,
            retries: clients.retries,
            is_closed_loop,
            random,
            record,
        });
        self.schedule_event(due, Event::StartRequest(self.requests.len() - 1));
    }

    fn open_connection(&mut self) -> usize {
        self.connections.push(Connection::default());
        self.connections.len() - 1
    }

    fn get_clients(&self, attempt: usize) -> &'a Clients {
        &self.scenario.clients[self.requests[self.attempts[attempt].request].population]
    }

    fn get_record(&mut self, attempt: usize) -> &mut RequestRecord {
        &mut self.requests[self.attempts[attempt].request].record
    }

    /// Schedules `event` after `legs` one-way trips of the attempt's network path.
    fn send_packet(&mut self, attempt: usize, legs: f64, event: Event) {
        self.schedule_event(self.now + legs * self.get_clients(attempt).round_trip / 2.0, event);
    }

    fn deliver_segment(&self, attempt: usize, payload: Payload) -> bool {
        self.host.handle_segment(
            self.now,
            &self.connections[self.attempts[attempt].connection],
            payload,
        )
    }

    fn handle_event(&mut self, event: Event) {
        match event {
            Event::StartRequest(request) => self.start_attempt(request),
            Event::SynArrives(attempt, transmissions) => self.handle_syn(attempt, transmissions),
            Event::RequestArrives(attempt, transmissions) => {
                self.handle_request(attempt, transmissions)
            }
            Event::WorkEnds(attempt) => {
                self.deliver_segment(attempt, Payload::Reply);
                self.send_packet(attempt, 1.0, Event::ReplyArrives(attempt));
                self.busy_workers -= usize::from(self.get_clients(attempt).bypass_time.is_none());
                self.dispatch_work();
            }
            Event::ReplyArrives(attempt) => self.end_attempt(attempt, true),
            Event::RefusalArrives(attempt) => self.end_attempt(attempt, false),
            Event::ClientLeaves(attempt) => {
                let Attempt { is_connected, is_fin_blocked, is_over, .. } = self.attempts[attempt];
                if is_connected && !is_fin_blocked && !is_over {
                    self.send_packet(attempt, 1.0, Event::FinArrives(attempt));
                }
                self.end_attempt(attempt, false);
            }
            Event::FinArrives(attempt) => drop(self.deliver_segment(attempt, Payload::Fin)),
            Event::Scrape => {
                let sample = self.export_metrics();
                let next = self.host.handle_scrape(self.now, sample);
                self.schedule_event(next, Event::Scrape);
            }
            Event::AgentWakes => {
                let accept_queue = match self.scenario.server {
                    Server::Blocking { backlog } => AcceptQueue {
                        depth: self.queue.len() as u32,
                        limit: backlog,
                        overflowed: 0,
                    },
                    _ => AcceptQueue { limit: 4096, ..AcceptQueue::default() },
                };
                let (has_stepped, next) = self.host.handle_wakeup(self.now, accept_queue);
                if has_stepped {
                    let control = &self.host.control;
                    self.outcome.steps.push((
                        self.now,
                        control.decision,
                        *control.controller.get_estimate(),
                    ));
                }
                self.schedule_event(next, Event::AgentWakes);
            }
        }
    }

    fn start_attempt(&mut self, request: usize) {
        let pooled = self.pools[self.requests[request].population].pop();
        let connection = pooled.unwrap_or_else(|| self.open_connection());
        let (attempt, is_connected) = (self.attempts.len(), pooled.is_some());
        self.attempts.push(Attempt {
            request,
            connection,
            start: self.now,
            work: (0.0, 0.0),
            is_connected,
            is_fin_blocked: false,
            is_over: false,
        });
        self.schedule_event(
            self.now + self.requests[request].leave_after,
            Event::ClientLeaves(attempt),
        );
        self.send_packet(
            attempt,
            1.0,
            if is_connected {
                Event::RequestArrives(attempt, 0)
            } else {
                Event::SynArrives(attempt, 0)
            },
        );
    }

    fn end_attempt(&mut self, attempt: usize, is_answered: bool) {
        if std::mem::replace(&mut self.attempts[attempt].is_over, true) {
            return;
        }
        let (Attempt { request: index, connection, work, .. }, clients) =
            (&self.attempts[attempt], self.get_clients(attempt));
        let (index, request) = (*index, &mut self.requests[*index]);
        if is_answered {
            (request.record.answered, request.record.work) = (Some(self.now), *work);
            self.pools[request.population].extend(clients.pool.map(|_| *connection));
        } else if request.retries > 0 {
            request.retries -= 1;
            return self.start_attempt(index);
        }
        if request.is_closed_loop && self.now < self.scenario.compute_duration() {
            let population = request.population;
            self.create_request(population, self.now + 1e-3, true, Some(index));
        }
    }

    fn handle_syn(&mut self, attempt: usize, transmissions: u32) {
        let (Attempt { request, connection, start, is_over, .. }, clients) =
            (&self.attempts[attempt], self.get_clients(attempt));
        if *is_over {
            return;
        }
        let connect_deadline = start + clients.connect_timeout;
        let verdict =
            self.host.handle_syn(self.now, self.requests[*request].population, *connection);
        self.get_record(attempt).is_shed |= verdict != Verdict::Admitted;
        let is_full = matches!(self.scenario.server, Server::Blocking { backlog } if self.queue.len() > backlog as usize);
        match verdict {
            _ if clients.is_half_open => {}
            Verdict::Admitted if !is_full => {
                self.attempts[attempt].is_connected = true;
                self.send_packet(attempt, 2.0, Event::RequestArrives(attempt, 0));
            }
            Verdict::Refused => self.send_packet(attempt, 1.0, Event::RefusalArrives(attempt)),
            Verdict::Responded => self.send_packet(attempt, 3.0, Event::RefusalArrives(attempt)),
            Verdict::Admitted | Verdict::Dropped => {
                self.host.overflowed += u64::from(verdict == Verdict::Admitted);
                let doublings =
                    transmissions.saturating_sub(if clients.has_linear_backoff { 4 } else { 0 });
                // The retransmission timer is coarse, and always late.
                match self.now + f64::from(doublings).exp2() + 0.02 {
                    time if time < connect_deadline => {
                        self.schedule_event(time, Event::SynArrives(attempt, transmissions + 1))
                    }
                    _ => self.schedule_event(
                        connect_deadline.max(self.now),
                        Event::RefusalArrives(attempt),
                    ),
                }
            }
        }
    }

    fn handle_request(&mut self, attempt: usize, transmissions: u32) {
        // The client closed the connection before its request could be sent or retransmitted.
        let Attempt { request, start, is_fin_blocked, is_over, .. } = self.attempts[attempt];
        let send_time = self.now - self.get_clients(attempt).round_trip / 2.0;
        if send_time > start + self.requests[request].leave_after && !is_fin_blocked {
            return;
        }
        let is_delivered = self.deliver_segment(attempt, Payload::Request);
        self.attempts[attempt].is_fin_blocked = !is_delivered && transmissions > 1;
        if is_delivered && is_fin_blocked && is_over {
            self.send_packet(attempt, 2.0, Event::FinArrives(attempt));
        }
        if !is_delivered {
            self.get_record(attempt).is_delayed = true;
            // A tail loss probe precedes the exponential backoff.
            let timeout = (MIN_RTO + self.get_clients(attempt).round_trip)
                * f64::from(transmissions.saturating_sub(1)).exp2();
            return self.schedule_event(
                self.now + timeout,
                Event::RequestArrives(attempt, transmissions + 1),
            );
        }
        self.get_record(attempt).received = Some(self.now);
        match self.get_clients(attempt).bypass_time {
            Some(time) => self.start_work(attempt, time * self.requests[request].cost_factor),
            None => {
                // Exponential draws are memoryless, so each waiter is equally likely to rank first.
                let rank_offset = match self.scenario.server {
                    Server::RandomPool => {
                        1e9 * draw_exponential(&mut self.requests[request].random)
                    }
                    _ => 0.0,
                };
                self.event_count += 1;
                let key = (self.served_rank + rank_offset as u64, self.event_count);
                self.queue.insert(key, (attempt, self.now));
                self.dispatch_work();
            }
        }
    }

    fn dispatch_work(&mut self) {
        let scenario = self.scenario;
        while self.busy_workers < scenario.workers
            && let Some(((rank, _), (attempt, queued_at))) = self.queue.pop_first()
        {
            self.served_rank = rank;
            if scenario.server == Server::CancellingPool && self.attempts[attempt].is_over {
                continue;
            }
            self.wait_totals =
                (self.wait_totals.0 + self.now - queued_at, self.wait_totals.1 + 1.0);
            self.busy_workers += 1;
            let slowdown = scenario
                .slowdown
                .as_ref()
                .filter(|(_, range)| range.contains(&self.now))
                .map_or(1.0, |(factor, _)| *factor);
            self.start_work(
                attempt,
                scenario.service_time
                    * slowdown
                    * self.requests[self.attempts[attempt].request].cost_factor,
            );
        }
    }

    fn start_work(&mut self, attempt: usize, duration: f64) {
        let pause = self
            .scenario
            .pause
            .as_ref()
            .filter(|pause| self.now < pause.end && self.now + duration > pause.start);
        let end =
            self.now + duration + pause.map_or(0.0, |pause| pause.end - pause.start.max(self.now));
        self.attempts[attempt].work = (self.now, end);
        self.schedule_event(end, Event::WorkEnds(attempt));
    }

    fn export_metrics(&mut self) -> Sample {
        let error = self
            .scenario
            .gauge_error
            .filter(|(start, _)| self.now >= *start)
            .map_or(0.0, |(_, error)| error);
        let depth = self.queue.len() as f64 + error;
        if self.now >= self.cached_gauge.0 + 1.0 {
            self.cached_gauge = (self.now, depth);
        }
        match self.scenario.export {
            Export::Nothing => Sample::default(),
            Export::Gauge => Sample { depth: Some(depth), ..Sample::default() },
            Export::CachedGauge => Sample { depth: Some(self.cached_gauge.1), ..Sample::default() },
            Export::WaitTotals => Sample {
                waited: Some(Duration::from_secs_f64(self.wait_totals.0)),
                waits_ended: Some(self.wait_totals.1),
                ..Sample::default()
            },
        }
    }
}

//! Request accounting, driven with the segments that real clients and servers send.

use connshed_common::{
    MILLISECOND, Nanos, SECOND,
    packet::{FIN, RST},
    policy::{AdmissionPolicy, ConcurrencyLimits, LEASE, flag},
    requests::{
        AGE_LIMIT, Connection, MAX_DELAY, RequestStats, Segment, Tracker,
        histogram::{BUCKET_COUNT, Histogram, find_bucket, get_lower_bound},
    },
};
use fastrand::Rng;

const REQUEST: &[u8] = b"GET / HTTP/1.1\r\n\r\n";
const REPLY: &[u8] = b"HTTP/1.1 200 OK\r\n\r\n";
const CHANGE_CIPHER_SPEC: u8 = 20;
const ALERT: u8 = 21;
const HANDSHAKE: u8 = 22;
const DATA: u8 = 23;

/// One service, and its current connection.
struct Service {
    stats: Box<RequestStats>,
    connection: Connection,
    policy: AdmissionPolicy,
    now: Nanos,
}

impl Service {
    fn new() -> Self {
        let (stats, connection, policy) = Default::default();
        Self { stats, connection, policy, now: 1000 * SECOND }
    }

    fn open_connection(&mut self) -> &mut Self {
        self.connection = Connection::default();
        self
    }

    /// Advances the clock, with the lease renewed.
    fn advance_time(&mut self, duration: Nanos) -> &mut Self {
        self.now += duration;
        self.policy.expires = self.now + LEASE;
        self
    }

    fn get_tracker(&self) -> Tracker<'_> {
        Tracker { connection: &self.connection, stats: &self.stats, now: self.now }
    }

    /// Runs the ingress hook on a segment that is `distance` bytes ahead of the expected sequence
    /// number, and returns whether it is delivered.
    fn receive_segment(&self, distance: i32, flags: u8, payload: &[u8]) -> bool {
        let packet = build_packet(distance, flags, payload);
        let Some(segment) = Segment::parse(&packet[..], packet.len(), 0) else { return true };
        let is_delivered = !self.get_tracker().should_delay(&segment, &self.policy, || false);
        if is_delivered {
            self.get_tracker().observe_inbound(&segment);
        }
        is_delivered
    }

    fn receive_payload(&mut self, payload: &[u8]) -> &mut Self {
        assert!(self.receive_segment(0, 0, payload));
        self
    }

    fn send_segment(&mut self, flags: u8, payload: &[u8]) -> &mut Self {
        let packet = build_packet(0, flags, payload);
        self.get_tracker().observe_outbound(&Segment::parse(&packet[..], packet.len(), 0).unwrap());
        self
    }

    fn send_payload(&mut self, payload: &[u8]) -> &mut Self {
        self.send_segment(0, payload)
    }

    /// Returns the requests in flight, completed and abandoned.
    fn count_requests(&self) -> [u64; 3] {
        let sum_counts = |histogram: &Histogram| histogram.load_counts().iter().sum();
        let in_flight = self.stats.count_in_flight_by_age(self.now).sum();
        [in_flight, sum_counts(&self.stats.latencies), sum_counts(&self.stats.abandonment_ages)]
    }

    fn run_tls13_handshake(&mut self) -> &mut Self {
        self.open_connection()
            .receive_payload(&build_records(&[(HANDSHAKE, 512)]))
            .send_payload(&build_records(&[(HANDSHAKE, 122), (CHANGE_CIPHER_SPEC, 1), (DATA, 900)]))
            .receive_payload(&build_records(&[(CHANGE_CIPHER_SPEC, 1), (DATA, 69)]))
    }
}

fn build_packet(sequence: i32, flags: u8, payload: &[u8]) -> Vec<u8> {
    let mut packet = vec![0; 40];
    (packet[0], packet[32], packet[33]) = (0x45, 0x50, flags);
    packet[24..28].copy_from_slice(&sequence.to_be_bytes());
    packet.extend(payload);
    packet
}

/// Builds TLS records from their content types and lengths.
fn build_records(records: &[(u8, u16)]) -> Vec<u8> {
    let build_record = |&(content_type, length): &(u8, u16)| {
        [&[content_type, 3, 3], &length.to_be_bytes()[..], &vec![0; length.into()]].concat()
    };
    records.iter().flat_map(build_record).collect()
}

/// Returns a service that is over its limit, with an idle kept-alive connection.
fn create_limited_service() -> Service {
    let mut service = Service::new();
    service.receive_payload(REQUEST).send_payload(REPLY).advance_time(SECOND);
    service.policy.flags = flag::DELAY_REQUESTS;
    service.policy.concurrency =
        ConcurrencyLimits { ordinary: 0, keep_alive: 0, ..ConcurrencyLimits::default() };
    service
}

#[test]
fn a_request_is_timed_from_its_last_byte_to_the_first_byte_of_the_reply() {
    let mut service = Service::new();
    service.receive_payload(b"POST / HTTP/1.1").advance_time(SECOND).receive_payload(b"body");
    assert_eq!(service.count_requests(), [1, 0, 0]);
    service.advance_time(30 * MILLISECOND).send_payload(REPLY).send_payload(b"more of the body");
    assert_eq!(service.count_requests(), [0, 1, 0]);
    assert_eq!(service.stats.latency_sum.load(), 30 * MILLISECOND);
    assert_eq!(service.stats.http1_connections.load(), 1);
}

#[test]
fn a_retransmission_or_a_segment_outside_the_window_starts_no_request() {
    let service = Service::new();
    for distance in [-1, -1000, i32::MAX] {
        service.receive_segment(distance, 0, REQUEST);
    }
    assert_eq!(service.count_requests(), [0, 0, 0]);
}

#[test]
fn a_late_fin_or_a_reset_abandons_a_request_and_a_half_close_does_not() {
    for (delay, flags, expected) in
        [(SECOND, FIN, [0, 0, 1]), (0, RST, [0, 0, 1]), (MILLISECOND, FIN, [0, 1, 0])]
    {
        let mut service = Service::new();
        service.receive_payload(REQUEST).advance_time(delay).receive_segment(0, flags, b"");
        assert_eq!(service.advance_time(SECOND).send_payload(REPLY).count_requests(), expected);
    }
}

/// A pool gives a free connection to its oldest waiter, whose deadline is about to pass.
#[test]
fn an_immediate_fin_on_a_reused_connection_abandons_the_request() {
    let mut service = Service::new();
    service.receive_payload(REQUEST).send_payload(REPLY).receive_payload(REQUEST);
    service.advance_time(MILLISECOND).receive_segment(0, FIN, b"");
    assert_eq!(service.send_payload(REPLY).count_requests(), [0, 1, 1]);
}

#[test]
fn health_checks_and_one_way_protocols_abandon_nothing() {
    for payload in [&b""[..], b"<13>a log line\n"] {
        let mut service = Service::new();
        service.receive_payload(payload).advance_time(SECOND).receive_segment(0, FIN, b"");
        assert_eq!(service.count_requests(), [0, 0, 0]);
    }
}

#[test]
fn tls_handshakes_and_session_tickets_are_not_replies() {
    let (request, reply) = (build_records(&[(DATA, 100)]), build_records(&[(DATA, 150)]));
    let ticket = build_records(&[(DATA, 282)]);
    let mut service = Service::new();
    service.run_tls13_handshake();
    assert_eq!(service.count_requests(), [0, 0, 0]);
    // Two tickets in one segment, after the request.
    service.receive_payload(&request).send_payload(&ticket.repeat(2));
    assert_eq!(service.count_requests(), [1, 0, 0]);
    assert_eq!(service.send_payload(&reply).count_requests(), [0, 1, 0]);
    // Their length is now known, so one alone is recognised too.
    service.run_tls13_handshake().receive_payload(&request).send_payload(&ticket);
    assert_eq!(service.count_requests(), [1, 1, 0]);
    assert_eq!(service.stats.http1_connections.load(), 0);
}

#[test]
fn the_reply_to_an_abandoned_request_is_not_learned_as_a_ticket() {
    let (request, reply) = (build_records(&[(DATA, 100)]), build_records(&[(DATA, 150)]));
    let mut service = Service::new();
    service.run_tls13_handshake().receive_payload(&request).advance_time(SECOND);
    service.receive_segment(0, FIN, b"");
    service.send_payload(&reply).run_tls13_handshake().receive_payload(&request);
    assert_eq!(service.send_payload(&reply).count_requests(), [0, 1, 1]);
}

#[test]
fn close_notify_is_not_a_request_and_does_not_restart_the_timer() {
    for close_notify in [(DATA, 19), (ALERT, 26)] {
        let mut service = Service::new();
        service.run_tls13_handshake().receive_payload(&build_records(&[(DATA, 100)]));
        service.advance_time(SECOND).receive_payload(&build_records(&[close_notify]));
        service.receive_segment(0, FIN, b"");
        assert_eq!(service.count_requests(), [0, 0, 1]);
        assert_eq!(service.stats.abandonment_ages.load_counts()[find_bucket(SECOND)], 1);
    }
}

#[test]
fn http2_and_websocket_frames_are_not_requests() {
    let mut service = Service::new();
    service
        .receive_payload(b"PRI * HTTP/2.0\r\n")
        .send_payload(b"settings")
        .receive_payload(b"ack");
    service.run_tls13_handshake().receive_payload(&build_records(&[(DATA, 90), (DATA, 26)]));
    service.receive_payload(&build_records(&[(DATA, 90)]));
    assert_eq!(service.count_requests(), [0, 0, 0]);
    service.open_connection().receive_payload(REQUEST).send_payload(b"HTTP/1.1 101 Switching");
    assert_eq!(service.receive_payload(b"pong").count_requests(), [0, 1, 0]);
}

#[test]
fn a_request_that_never_ends_expires_and_its_late_reply_corrupts_no_count() {
    let mut service = Service::new();
    service.receive_payload(REQUEST);
    for second in 1..100 {
        service.advance_time(SECOND);
        service.stats.expire_old_requests(service.now);
        assert_eq!(service.count_requests()[0], u64::from(second * SECOND < AGE_LIMIT), "{second}");
    }
    service.send_payload(REPLY);
    for _ in 0..1000 {
        service.advance_time(50 * MILLISECOND).receive_payload(REQUEST);
        assert_eq!(service.count_requests()[0], 1);
        service.send_payload(REPLY);
    }
}

#[test]
fn any_sequence_of_segments_leaves_nothing_in_flight_after_a_close() {
    let random = &mut Rng::with_seed(1);
    let mut service = Service::new();
    for _ in 0..2000 {
        for _ in 0..random.usize(..12) {
            let length = random.choice([1, 19, 26, 53, 69, 200]).unwrap();
            let payload = match random.u8(..4) {
                0 => random.choice([REQUEST, REPLY, b"PRI ", b"HTTP/1.1 101"]).unwrap().to_vec(),
                1 => (0..length).map(|_| random.u8(..)).collect(),
                _ => build_records(&[(random.u8(20..24), length)]).repeat(random.usize(1..6)),
            };
            service.advance_time(random.u64(..50 * MILLISECOND));
            match random.bool() {
                true => service.receive_payload(&payload),
                false => service.send_payload(&payload),
            };
            assert_eq!(service.count_requests()[0], service.stats.count_unfinished());
        }
        service.send_segment(FIN, b"").open_connection();
        assert_eq!((service.count_requests()[0], service.stats.count_unfinished()), (0, 0));
    }
}

#[test]
fn a_duration_lies_within_the_bounds_of_its_bucket() {
    let random = &mut Rng::with_seed(1);
    for _ in 0..100_000 {
        let duration = random.u64(..) >> random.u32(..64);
        let index = find_bucket(duration);
        assert!(index == 0 || get_lower_bound(index) <= duration, "{duration}");
        assert!(index == BUCKET_COUNT - 1 || duration < get_lower_bound(index + 1), "{duration}");
    }
}

#[test]
fn a_delayed_request_is_released_in_order_when_there_is_capacity() {
    let mut service = create_limited_service();
    assert!(!service.receive_segment(0, 0, REQUEST));
    service.advance_time(200 * MILLISECOND).policy.concurrency = ConcurrencyLimits::default();
    assert!(!service.receive_segment(1000, 0, b"a later segment"));
    assert!(service.receive_segment(0, 0, REQUEST));
    assert_eq!((service.count_requests(), service.stats.delayed.load()), ([1, 1, 0], 1));
}

#[test]
fn a_delay_ends_at_its_maximum_or_with_the_lease() {
    let mut service = create_limited_service();
    assert!(!service.receive_segment(0, 0, REQUEST));
    assert!(!service.advance_time(MAX_DELAY - 1).receive_segment(0, 0, REQUEST));
    assert!(service.advance_time(1).receive_segment(0, 0, REQUEST));

    let mut service = create_limited_service();
    assert!(!service.receive_segment(0, 0, REQUEST));
    service.now += LEASE + 1;
    assert!(service.receive_segment(0, 0, REQUEST));
}

#[test]
fn a_delayed_request_whose_client_has_left_is_never_delivered() {
    let mut service = create_limited_service();
    assert!(!service.receive_segment(0, 0, REQUEST));
    assert!(!service.advance_time(SECOND).receive_segment(REQUEST.len() as i32, FIN, b""));
    service.policy.concurrency = ConcurrencyLimits::default();
    assert!(!service.advance_time(MAX_DELAY).receive_segment(0, 0, REQUEST));
}

#[test]
fn only_a_new_request_on_a_kept_alive_connection_is_delayed() {
    let mut service = create_limited_service();
    service.receive_payload(b"the rest of an upload").receive_payload(REQUEST);
    service.open_connection().receive_payload(REQUEST);
    service.open_connection().receive_payload(b"PRI ").send_payload(b"x").receive_payload(REQUEST);
    assert_eq!(service.stats.delayed.load(), 0);
}

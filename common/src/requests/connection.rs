//! The state machine of one connection.

use super::{
    RequestStats, Segment,
    delay::DelayState,
    tls::{self, Record},
};
use crate::{MILLISECOND, Nanos, packet::Bytes, word::Word};

/// A FIN that follows the request within this time is a half-close, and the client still waits,
/// unless the connection has been kept alive.
pub(super) const HALF_CLOSE_WINDOW: Nanos = 20 * MILLISECOND;

/// The values of `Connection::protocol`.
mod protocol {
    pub const UNKNOWN: u64 = 0;
    /// Without TLS, before the first reply: with and without an HTTP method at the start.
    pub const HTTP1_OPENING: u64 = 1;
    pub const PLAIN_OPENING: u64 = 2;
    pub const HTTP1: u64 = 3;
    pub const PLAIN_OTHER: u64 = 4;
    /// The client has sent no application data and no TLS 1.3 Finished.
    pub const TLS_HANDSHAKE: u64 = 5;
    /// After the handshake and before the first reply, when session tickets are sent.
    pub const TLS_OPENING: u64 = 6;
    pub const TLS: u64 = 7;
    /// HTTP/2 or WebSocket: inbound payload does not imply that a reply is due.
    pub const MULTIPLEXED: u64 = 8;
    /// The client has closed the connection with a request in flight.
    pub const ABANDONED: u64 = 9;
}

/// The per-socket storage. Ingress runs without the socket lock, so every field is atomic.
#[repr(C)]
#[derive(Debug, Default)]
pub struct Connection {
    /// The cached result of the route lookup, in a format that the hook defines.
    pub route: Word,
    /// When the last byte of the request in flight arrived, or 0 if the connection is idle.
    started_at: Word,
    /// The time for which the service has kept the TLS handshake waiting. It is added to the first
    /// request, because a server with blocking workers queues the handshake, not the request.
    handshake_wait: Word,
    /// The length of the first record after the handshake, until the next record in any direction.
    first_record_length: Word,
    protocol: Word,
    pub(super) delay: DelayState,
}

/// Applies one segment to a connection and to its service's counters.
pub struct Tracker<'a> {
    pub connection: &'a Connection,
    pub stats: &'a RequestStats,
    pub now: Nanos,
}

impl Tracker<'_> {
    #[inline(always)]
    pub fn observe_inbound(&self, segment: &Segment<impl Bytes + ?Sized>) {
        if segment.payload_length > 0 && !segment.is_reset && self.classify_inbound(segment) {
            self.start_request();
        }
        let age = self.now.saturating_sub(self.connection.started_at.load());
        if (segment.is_reset
            || segment.is_fin && (age >= HALF_CLOSE_WINDOW || self.is_kept_alive()))
            && let Some(age) = self.end_request()
            && self.expects_reply()
        {
            self.stats.abandonment_ages.record_duration(age);
            // The late reply must not be taken for a session ticket.
            self.connection.protocol.store(protocol::ABANDONED);
        }
    }

    #[inline(always)]
    pub fn observe_outbound(&self, segment: &Segment<impl Bytes + ?Sized>) {
        if segment.payload_length > 0
            && self.classify_outbound(segment)
            && let Some(latency) = self.end_request()
        {
            self.stats.latencies.record_duration(latency);
            self.stats.latency_sum.add(latency);
        }
        if segment.is_fin || segment.is_reset {
            self.end_request();
        }
    }

    /// Starts a request, or restarts its timer: a request is timed from its last inbound byte.
    #[inline(always)]
    pub fn start_request(&self) {
        let Self { connection, stats, now } = *self;
        let started_at = now - connection.handshake_wait.load();
        stats.add_in_flight(started_at);
        match connection.started_at.swap(started_at) {
            0 => stats.started.increment(),
            previous => stats.remove_in_flight(previous, now),
        }
    }

    /// Ends the request in flight, if there is one, and returns its age. The atomic swap ensures
    /// that concurrent ingress and egress end it once.
    #[inline(always)]
    fn end_request(&self) -> Option<Nanos> {
        if self.is_idle() {
            return None;
        }
        let started_at = Some(self.connection.started_at.swap(0)).filter(|&time| time != 0)?;
        self.connection.handshake_wait.store(0);
        self.stats.remove_in_flight(started_at, self.now);
        self.stats.ended.increment();
        Some(self.now.saturating_sub(started_at))
    }

    /// In a one-way protocol, such as log shipping, a client that closes has not timed out.
    #[inline(always)]
    fn expects_reply(&self) -> bool {
        self.connection.protocol.load() != protocol::PLAIN_OPENING
            || self.stats.other_connections.load() | self.stats.http1_connections.load() != 0
    }

    #[inline(always)]
    fn is_kept_alive(&self) -> bool {
        matches!(self.connection.protocol.load(), protocol::HTTP1 | protocol::TLS)
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.connection.started_at.load() == 0
    }

    /// Whether `segment` starts a request on a kept-alive HTTP/1 connection, plain or over TLS.
    #[inline(always)]
    pub(super) fn is_keep_alive_request(&self, segment: &Segment<impl Bytes + ?Sized>) -> bool {
        let has_request_prefix = || match self.connection.protocol.load() {
            protocol::HTTP1 => starts_with_method(segment),
            protocol::TLS => Record::parse(segment, 0)
                .is_some_and(|record| record.is_data() && !record.is_control_frame()),
            _ => false,
        };
        self.is_idle() && segment.is_in_order && has_request_prefix()
    }

    /// Updates the protocol, and returns whether the client now waits for the service.
    #[inline(always)]
    fn classify_inbound(&self, segment: &Segment<impl Bytes + ?Sized>) -> bool {
        let Self { connection, stats, .. } = *self;
        let mut current = connection.protocol.load();
        if current == protocol::UNKNOWN {
            current = match Record::parse(segment, 0) {
                // The connection predates the agent.
                Some(record) if record.is_data() => protocol::TLS,
                Some(_) => protocol::TLS_HANDSHAKE,
                None if segment.read_payload(0) == Some(*b"PRI ") => {
                    stats.other_connections.increment();
                    protocol::MULTIPLEXED
                }
                None if starts_with_method(segment) => protocol::HTTP1_OPENING,
                None => protocol::PLAIN_OPENING,
            };
            connection.protocol.store(current);
        }
        let is_request = match current {
            protocol::TLS_HANDSHAKE | protocol::TLS_OPENING => {
                return self.classify_opening_records(segment, current);
            }
            protocol::TLS => match Record::parse(segment, 0) {
                Some(record) if !record.is_data() => false,
                Some(record) if record.is_control_frame() && self.is_idle() => {
                    connection.protocol.store(protocol::MULTIPLEXED);
                    false
                }
                _ => true,
            },
            protocol::MULTIPLEXED => {
                stats.multiplexed.increment();
                false
            }
            protocol::PLAIN_OPENING | protocol::HTTP1_OPENING => return true,
            _ => true,
        };
        if is_request && self.is_idle() {
            connection.first_record_length.store(0);
            stats.reused.increment();
        }
        is_request
    }

    /// Like [`Self::classify_inbound`], for a TLS connection that has had no reply yet.
    #[inline(always)]
    fn classify_opening_records(
        &self,
        segment: &Segment<impl Bytes + ?Sized>,
        current: u64,
    ) -> bool {
        let (mut has_finished, mut has_request, mut has_settings_ack) = (false, false, false);
        tls::visit_data_records(segment, |record| {
            // Only the first such record is Finished; those before it are client certificates.
            let is_finished = record.is_finished() && current == protocol::TLS_HANDSHAKE;
            has_request = has_finished || !is_finished;
            has_finished |= is_finished;
            has_settings_ack |= record.is_settings_ack();
        });
        if has_settings_ack {
            self.connection.protocol.store(protocol::MULTIPLEXED);
            self.end_request();
            return false;
        }
        if has_finished || has_request {
            self.connection.protocol.store(protocol::TLS_OPENING);
            return has_request;
        }
        // A handshake flight or the continuation of a record, but not an alert.
        Record::parse(segment, 0).is_none_or(Record::is_handshake)
    }

    /// Updates the protocol, and returns whether `segment` carries a reply.
    #[inline(always)]
    fn classify_outbound(&self, segment: &Segment<impl Bytes + ?Sized>) -> bool {
        let Self { connection, stats, .. } = *self;
        let mut current = connection.protocol.load();
        if self.is_idle() && current != protocol::TLS_OPENING {
            self.detect_second_ticket(segment);
            return false;
        }
        // The first inbound payload arrived with the last ACK of the TCP handshake, unseen.
        if current == protocol::UNKNOWN {
            let is_tls = Record::parse(segment, 0).is_some();
            current = if is_tls { protocol::TLS_HANDSHAKE } else { protocol::PLAIN_OPENING };
            connection.protocol.store(current);
        }
        match current {
            protocol::TLS_HANDSHAKE => {
                connection.handshake_wait.store(self.end_request().unwrap_or(0));
                false
            }
            protocol::TLS_OPENING => self.has_reply_record(segment),
            protocol::PLAIN_OPENING | protocol::HTTP1_OPENING | protocol::HTTP1 => {
                let status_line = segment.read_payload::<12>(0).unwrap_or_default();
                let is_http1 = matches!(status_line, [b'H', b'T', b'T', b'P', b'/', b'1', ..]);
                if is_http1 && matches!(status_line, [.., b'1', b'0', b'1']) {
                    connection.protocol.store(protocol::MULTIPLEXED);
                } else if current != protocol::HTTP1 && is_http1 {
                    connection.protocol.store(protocol::HTTP1);
                    stats.http1_connections.increment();
                } else if current != protocol::HTTP1 {
                    connection.protocol.store(protocol::PLAIN_OTHER);
                    stats.other_connections.increment();
                }
                true
            }
            _ => true,
        }
    }

    /// Whether a segment that follows the TLS handshake contains more than session tickets.
    ///
    /// A ticket's length is learned from a record that precedes any request, or from two records
    /// of equal length: OpenSSL sends two tickets.
    #[inline(always)]
    fn has_reply_record(&self, segment: &Segment<impl Bytes + ?Sized>) -> bool {
        let Self { connection, stats, .. } = *self;
        let (mut first_length, mut last_length, mut record_count) = (0, 0, 0);
        tls::visit_data_records(segment, |record| {
            first_length = if record_count == 0 { record.length } else { first_length };
            (last_length, record_count) = (record.length, record_count + 1);
        });
        if record_count == 0 {
            return false;
        }
        if self.is_idle() || record_count == 2 && first_length == last_length {
            stats.ticket_lengths.insert_length(first_length);
            return false;
        }
        if stats.ticket_lengths.contains_length(last_length) {
            return false;
        }
        connection.first_record_length.store(last_length.into());
        connection.protocol.store(protocol::TLS);
        stats.other_connections.increment();
        true
    }

    /// Learns the length of tickets that are sent in separate segments. The first of the two has
    /// been counted as a reply, which happens once for each length.
    #[inline(always)]
    fn detect_second_ticket(&self, segment: &Segment<impl Bytes + ?Sized>) {
        let first_length = self.connection.first_record_length.load() as u16;
        if first_length != 0 {
            self.connection.first_record_length.store(0);
            if Record::parse(segment, 0).is_some_and(|record| record.length == first_length) {
                self.stats.ticket_lengths.insert_length(first_length);
            }
        }
    }
}

#[inline(always)]
fn starts_with_method(segment: &Segment<impl Bytes + ?Sized>) -> bool {
    segment.read_payload(0).is_some_and(|prefix: [u8; 4]| {
        matches!(&prefix, b"GET " | b"POST" | b"PUT " | b"HEAD" | b"DELE" | b"PATC" | b"OPTI")
    })
}

//! Distinguishes TLS application data from handshake traffic by the plaintext record headers.
//!
//! TLS 1.3 labels every encrypted record as application data, so its Finished messages, session
//! tickets and alerts are recognised by their lengths.

use super::Segment;
use crate::{packet::Bytes, word::Word};

const CHANGE_CIPHER_SPEC: u8 = 20;
const HANDSHAKE: u8 = 22;
const APPLICATION_DATA: u8 = 23;
const HEADER_LENGTH: usize = 5;
/// The longest flight of interest: key exchange, change-cipher-spec, Finished and a request.
const MAX_RECORDS: usize = 4;

/// The TLS 1.3 record lengths of an alert, and of Finished with SHA-256 and SHA-384.
const ALERT_LENGTH: u16 = 19;
const FINISHED_LENGTHS: [u16; 2] = [53, 69];
/// The record lengths of an HTTP/2 SETTINGS acknowledgement: in TLS 1.2 with ChaCha20-Poly1305,
/// in TLS 1.3, and in TLS 1.2 with AES-GCM.
const SETTINGS_ACK_LENGTHS: [u16; 3] = [25, 26, 33];
/// No HTTP/1.1 request fits a record of this length; HTTP/2 and WebSocket control frames do.
const MAX_CONTROL_FRAME_LENGTH: u16 = 40;
const MAX_TICKET_LENGTH: u16 = 4096;

#[derive(Clone, Copy)]
pub struct Record {
    content_type: u8,
    pub length: u16,
}

impl Record {
    /// Reads the record header at `offset` in the payload.
    #[inline(always)]
    pub fn parse(segment: &Segment<impl Bytes + ?Sized>, offset: usize) -> Option<Self> {
        let [content_type, major_version, _, high, low] = segment.read_payload(offset)?;
        (matches!(content_type, CHANGE_CIPHER_SPEC..=APPLICATION_DATA) && major_version == 3)
            .then_some(Self { content_type, length: u16::from_be_bytes([high, low]) })
    }

    /// Whether it is labelled as application data, and is not a TLS 1.3 alert.
    #[inline(always)]
    pub fn is_data(self) -> bool {
        self.content_type == APPLICATION_DATA && self.length != ALERT_LENGTH
    }

    #[inline(always)]
    pub fn is_handshake(self) -> bool {
        matches!(self.content_type, CHANGE_CIPHER_SPEC | HANDSHAKE)
    }

    #[inline(always)]
    pub fn is_finished(self) -> bool {
        self.length == FINISHED_LENGTHS[0] || self.length == FINISHED_LENGTHS[1]
    }

    #[inline(always)]
    pub fn is_settings_ack(self) -> bool {
        let [first, second, third] = SETTINGS_ACK_LENGTHS;
        self.length == first || self.length == second || self.length == third
    }

    #[inline(always)]
    pub fn is_control_frame(self) -> bool {
        self.length <= MAX_CONTROL_FRAME_LENGTH
    }
}

/// Calls `visit` for each of the first records of `segment` that [`Record::is_data`].
#[inline(always)]
pub fn visit_data_records(segment: &Segment<impl Bytes + ?Sized>, mut visit: impl FnMut(Record)) {
    let mut offset = 0;
    for _ in 0..MAX_RECORDS {
        let Some(record) = Record::parse(segment, offset) else { break };
        if record.is_data() {
            visit(record);
        }
        offset += HEADER_LENGTH + usize::from(record.length);
    }
}

const TICKET_SLOTS: usize = 8;

/// The record lengths of a service's session tickets, which vary in steps of a cipher block.
#[repr(C)]
#[derive(Debug, Default)]
pub struct TicketLengths([Word; TICKET_SLOTS]);

impl TicketLengths {
    #[inline(always)]
    pub fn contains_length(&self, length: u16) -> bool {
        self.get_slot(length).load() == u64::from(length)
    }

    #[inline(always)]
    pub fn insert_length(&self, length: u16) {
        if length <= MAX_TICKET_LENGTH {
            self.get_slot(length).store(length.into());
        }
    }

    #[inline(always)]
    fn get_slot(&self, length: u16) -> &Word {
        &self.0[usize::from(length / 16) % TICKET_SLOTS]
    }
}

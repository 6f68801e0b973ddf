//! One netlink request or dump, up to its last reply.

use std::io;

use netlink_packet_core::{
    NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkDeserializable, NetlinkHeader, NetlinkMessage,
    NetlinkPayload, NetlinkSerializable,
};
use netlink_sys::Socket;

use super::Namespace;

/// The most that `netlink_dump` puts in one datagram.
const MAX_DATAGRAM_BYTES: usize = 32 << 10;

#[derive(Debug)]
pub struct Netlink {
    socket: Socket,
    reply: Vec<u8>,
}

impl Netlink {
    pub fn open(namespace: &Namespace, protocol: i32) -> io::Result<Self> {
        let socket = namespace.run_inside(|| Socket::new(protocol))?;
        // The kernel has each part of a dump ready before it is asked, so nothing ever has to wait.
        socket.set_nonblocking(true)?;
        Ok(Self { socket, reply: vec![0; MAX_DATAGRAM_BYTES] })
    }

    /// Makes the kernel apply the fields of a dump request as filters.
    pub fn enable_dump_filters(&self) -> io::Result<()> {
        self.socket.set_netlink_strict_chk(true)
    }

    pub fn run_dump<T: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: T,
        handle_reply: impl FnMut(T),
    ) -> io::Result<()> {
        self.exchange_messages(NLM_F_DUMP, request, handle_reply)
    }

    /// Sends a request that has a single reply, and returns that reply.
    pub fn send_request<T: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        request: T,
    ) -> io::Result<T> {
        let mut reply = None;
        self.exchange_messages(NLM_F_ACK, request, |message| reply = Some(message))?;
        reply.ok_or_else(|| io::Error::other("the kernel acknowledged the request without a reply"))
    }

    fn exchange_messages<T: NetlinkSerializable + NetlinkDeserializable>(
        &mut self,
        flags: u16,
        request: T,
        handle_reply: impl FnMut(T),
    ) -> io::Result<()> {
        let mut header = NetlinkHeader::default();
        header.flags = NLM_F_REQUEST | flags;
        let mut message = NetlinkMessage::new(header, NetlinkPayload::InnerMessage(request));
        message.finalize();
        let mut bytes = vec![0; message.buffer_len()];
        message.serialize(&mut bytes);
        self.socket.send(&bytes, 0)?;
        self.receive_replies(handle_reply).inspect_err(|_| {
            // The remainder of a failed dump would be read as the start of the next.
            while self.socket.recv(&mut bytes, 0).is_ok() {}
        })
    }

    fn receive_replies<T: NetlinkDeserializable>(
        &mut self,
        mut handle_reply: impl FnMut(T),
    ) -> io::Result<()> {
        loop {
            let length = self.socket.recv(&mut self.reply, 0)?;
            let mut rest = &self.reply[..length];
            while !rest.is_empty() {
                let message = NetlinkMessage::<T>::deserialize(rest).map_err(io::Error::other)?;
                rest = rest
                    .get((message.header.length as usize).next_multiple_of(4)..)
                    .unwrap_or_default();
                match message.payload {
                    NetlinkPayload::InnerMessage(inner) => handle_reply(inner),
                    NetlinkPayload::Done(done) if done.code < 0 => {
                        return Err(io::Error::from_raw_os_error(-done.code));
                    }
                    NetlinkPayload::Done(_) => return Ok(()),
                    NetlinkPayload::Error(ack) if ack.code.is_none() => return Ok(()),
                    NetlinkPayload::Error(error) => return Err(error.to_io()),
                    _ => {}
                }
            }
        }
    }
}

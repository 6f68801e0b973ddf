//! Lists TCP listeners through `sock_diag`.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use netlink_packet_core::Nla as _;
use netlink_packet_sock_diag::{
    AF_INET, AF_INET6, IPPROTO_TCP, SockDiagMessage,
    inet::{ExtensionFlags, InetRequest, InetResponse, SocketId, StateFlags, nlas::Nla},
};

use super::{Namespace, netlink::Netlink};

const INET_DIAG_CGROUP_ID: u16 = 21;
const INET_DIAG_SOCKOPT: u16 = 22;
/// The `transparent` bit in the first byte of `struct inet_diag_sockopt`.
const SOCKOPT_TRANSPARENT: u8 = if cfg!(target_endian = "little") { 1 << 5 } else { 1 << 2 };

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Listener {
    pub local: SocketAddr,
    /// The connections that wait to be accepted, and their maximum.
    pub depth: u32,
    pub backlog: u32,
    /// The packets that it has discarded, because its queue was full or by its filter. It wraps.
    pub drops: u32,
    pub cookie: u64,
    pub inode: u32,
    /// The cgroup in which it was created, which its connections inherit.
    pub cgroup_id: Option<u64>,
    /// Whether it has `IP_TRANSPARENT`, and so accepts connections to addresses that are not local.
    pub is_transparent: bool,
}

#[derive(Debug)]
pub struct SocketDiag(Netlink);

impl SocketDiag {
    pub fn open(namespace: &Namespace) -> Result<Self> {
        Netlink::open(namespace, libc::NETLINK_SOCK_DIAG)
            .map(Self)
            .context("cannot query sockets (the kernel needs CONFIG_INET_DIAG)")
    }

    /// Returns the listeners on `port`, or on all ports, sorted by port. An MPTCP listener appears
    /// as the TCP listener inside it.
    pub fn list_listeners(&mut self, port: Option<u16>) -> Result<Vec<Listener>> {
        let mut listeners = Vec::new();
        for (family, wildcard) in [(AF_INET, SocketId::new_v4()), (AF_INET6, SocketId::new_v6())] {
            let request = InetRequest {
                family,
                protocol: IPPROTO_TCP,
                extensions: ExtensionFlags::SKMEMINFO,
                states: StateFlags::LISTEN,
                socket_id: SocketId { source_port: port.unwrap_or(0), ..wildcard },
            };
            self.0
                .run_dump(SockDiagMessage::InetRequest(request), |reply| {
                    if let SockDiagMessage::InetResponse(socket) = reply {
                        listeners.push(parse_listener(&socket));
                    }
                })
                .context("cannot list the listeners")?;
        }
        listeners.sort_by_key(|listener| (listener.local.port(), listener.cookie));
        Ok(listeners)
    }
}

fn parse_listener(InetResponse { header, nlas }: &InetResponse) -> Listener {
    let id = &header.socket_id;
    let mut listener = Listener {
        local: SocketAddr::new(id.source_address.to_canonical(), id.source_port),
        depth: header.recv_queue,
        backlog: header.send_queue,
        drops: 0,
        cookie: u64::from_le_bytes(id.cookie),
        inode: header.inode,
        cgroup_id: None,
        is_transparent: false,
    };
    for attribute in nlas {
        match attribute {
            Nla::MemInfo(info) => listener.drops = info.drops,
            Nla::Other(other) if other.kind() == INET_DIAG_CGROUP_ID && other.value_len() == 8 => {
                let mut bytes = [0; 8];
                other.emit_value(&mut bytes);
                listener.cgroup_id = Some(u64::from_ne_bytes(bytes));
            }
            Nla::Other(other) if other.kind() == INET_DIAG_SOCKOPT && other.value_len() > 0 => {
                let mut bytes = vec![0; other.value_len()];
                other.emit_value(&mut bytes);
                listener.is_transparent = bytes[0] & SOCKOPT_TRANSPARENT != 0;
            }
            _ => {}
        }
    }
    listener
}

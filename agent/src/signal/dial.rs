//! Creates the agent's own sockets in a service's network namespace, exempt from shedding.

use std::{
    io,
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use socket2::{Domain, Socket, Type};
use tokio::net::TcpSocket;

use super::source::Dial;
use crate::{
    datapath::{OwnPort, OwnPorts},
    sys::{Namespace, lock_mutex},
};

pub struct Dialer {
    namespace: Arc<Namespace>,
    /// The protected port, and the map of source ports that bypass its admission check.
    bypass: Option<(u16, OwnPorts)>,
    /// The map entry of the latest socket. A source uses one connection at a time.
    bypass_entry: Mutex<Option<OwnPort>>,
}

impl Dialer {
    pub fn new(namespace: Arc<Namespace>, bypass: Option<(u16, OwnPorts)>) -> Arc<Self> {
        Arc::new(Self { namespace, bypass, bypass_entry: Mutex::default() })
    }
}

impl Dial for Dialer {
    fn create_socket(&self, peer: SocketAddr) -> io::Result<TcpSocket> {
        let mut bypass_entry = lock_mutex(&self.bypass_entry);
        *bypass_entry = None;
        let bypass_entry = &mut *bypass_entry;
        let socket = self.namespace.run_inside(|| {
            let socket = Socket::new(Domain::for_address(peer), Type::STREAM.nonblocking(), None)?;
            if let Some((protected_port, own_ports)) = &self.bypass
                && *protected_port == peer.port()
                && is_local_address(peer)
            {
                // On failure the connection is still made, subject to admission like any other.
                *bypass_entry = bind_ephemeral_port(&socket, peer)
                    .and_then(|port| own_ports.insert_port(port))
                    .inspect_err(|error| {
                        tracing::debug!("cannot exempt a scrape of {peer}: {error}")
                    })
                    .ok();
            }
            Ok(socket)
        })?;
        Ok(TcpSocket::from_std_stream(socket.into()))
    }
}

/// The route to a local address has that address as its source. Connecting a UDP socket looks up
/// the route without sending a packet.
fn is_local_address(peer: SocketAddr) -> bool {
    let get_source_address = || {
        let probe = Socket::new(Domain::for_address(peer), Type::DGRAM, None).ok()?;
        probe.connect(&peer.into()).ok()?;
        Some(probe.local_addr().ok()?.as_socket()?.ip())
    };
    peer.ip().is_loopback() || get_source_address() == Some(peer.ip())
}

/// Binds `socket` to the IP of `address`, and returns the port that the kernel assigned.
fn bind_ephemeral_port(socket: &Socket, mut address: SocketAddr) -> io::Result<u16> {
    address.set_port(0);
    socket.bind(&address.into())?;
    Ok(socket.local_addr()?.as_socket().map_or(0, |local| local.port()))
}

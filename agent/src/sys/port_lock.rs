//! Prevents two agents from protecting one port, which would couple their controllers.

use std::{
    io::ErrorKind,
    os::linux::net::SocketAddrExt,
    os::unix::net::{SocketAddr, UnixListener},
};

use anyhow::{Context, Result, ensure};
use socket2::{Domain, SockAddr, Socket, Type};
use tracing::warn;

use super::{Namespace, privilege::could_be_agent};

/// A socket in the abstract namespace, which belongs to the network namespace and leaves no file.
#[derive(Debug)]
pub struct PortLock {
    _listener: Option<UnixListener>,
}

impl PortLock {
    pub fn acquire(namespace: &Namespace, port: u16) -> Result<Self> {
        let name = format!("connshed/{port}");
        let bind_name = || UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?);
        let is_held_by_agent = || {
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            socket.connect(&SockAddr::unix(format!("\0{name}"))?).map(|()| could_be_agent(socket))
        };
        let listener = match namespace.run_inside(bind_name) {
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                ensure!(
                    !namespace.run_inside(is_held_by_agent).unwrap_or(false),
                    "another connshed agent already protects port {port}; stop it, or tune it with `connshed set`"
                );
                // Any user can bind the name, which must not disable protection.
                warn!(
                    "an unprivileged process holds the socket @{name}, so a second agent on port {port} would not be detected"
                );
                None
            }
            result => Some(result.with_context(|| format!("cannot lock port {port}"))?),
        };
        Ok(Self { _listener: listener })
    }
}

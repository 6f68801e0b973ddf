//! The client of the control socket: one line of JSON in each direction.

use std::{
    io::{self, ErrorKind, Read, Write},
    os::unix::net::UnixStream,
    path::Path,
};

use anyhow::{Context, Result, anyhow, ensure};
use serde::de::DeserializeOwned;
use socket2::{Domain, SockAddr, Socket, Type};

use super::{MAX_REQUEST_BYTES, REQUEST_TIMEOUT, Request, RequestError};
use crate::sys::privilege::could_be_agent;

const MAX_RESPONSE_BYTES: u64 = 64 << 20;

pub fn connect_socket(path: &Path) -> io::Result<UnixStream> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM, None)?;
    // The write timeout also bounds `connect`, which blocks while the listener's queue is full.
    socket.set_write_timeout(Some(REQUEST_TIMEOUT))?;
    socket.set_read_timeout(Some(REQUEST_TIMEOUT))?;
    socket.connect(&SockAddr::unix(path)?)?;
    Ok(socket.into())
}

pub fn send_request<T: DeserializeOwned>(path: &Path, request: &Request) -> Result<T> {
    let explain_error = |error: io::Error| {
        let advice = match error.kind() {
            ErrorKind::NotFound | ErrorKind::ConnectionRefused => {
                "start one with `connshed run`, or name its --socket"
            }
            ErrorKind::PermissionDenied => "run this as root",
            ErrorKind::WouldBlock => {
                return anyhow!(
                    "the agent on {} does not answer; if it is frozen, its ports are open",
                    path.display()
                );
            }
            _ => "try again",
        };
        anyhow!("cannot reach an agent on {}: {error}; {advice}", path.display())
    };
    let mut stream = connect_socket(path).map_err(explain_error)?;
    ensure!(
        could_be_agent(&stream),
        "{} is held by an unprivileged process, not by an agent",
        path.display()
    );
    let (mut line, mut response) = (serde_json::to_vec(request)?, Vec::new());
    ensure!(
        (line.len() as u64) < MAX_REQUEST_BYTES,
        RequestError::from_usage("the request is over the limit of 256 KiB")
    );
    line.push(b'\n');
    stream
        .write_all(&line)
        .and_then(|()| stream.take(MAX_RESPONSE_BYTES).read_to_end(&mut response))
        .map_err(explain_error)?;
    let response: Result<T, RequestError> = serde_json::from_slice(&response)
        .context("the agent's response is truncated, or from another version of connshed")?;
    Ok(response?)
}

//! The control socket: one line of JSON in each direction, for root and the agent's own user.

use std::{
    fs::{self, DirBuilder},
    io,
    os::unix::fs::{DirBuilderExt, FileTypeExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use rustix::{
    fs::{Mode, fchmod},
    net::RecvFlags,
};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::{UnixListener, UnixStream},
};

use crate::{
    api::{
        MAX_REQUEST_BYTES, REQUEST_TIMEOUT, RequestError, RequestSender, client::connect_socket,
    },
    sys::{
        accept_loop::{ListenerLimits, serve_connections},
        privilege::{could_be_agent, is_administrator},
        worker::{Task, Worker},
    },
};

const LIMITS: ListenerLimits =
    ListenerLimits { max_connections: 64, lifetime: REQUEST_TIMEOUT, cpu_divisor: 2 };

/// Removes the socket's file when dropped.
pub struct ControlSocket {
    path: PathBuf,
    _task: Task,
}

impl Drop for ControlSocket {
    fn drop(&mut self) {
        if let Err(error) = fs::remove_file(&self.path) {
            tracing::warn!("cannot remove {}: {error}", self.path.display());
        }
    }
}

pub fn start_server(path: &Path, daemon: RequestSender, worker: &Worker) -> Result<ControlSocket> {
    ensure!(
        !connect_socket(path).is_ok_and(could_be_agent),
        "another connshed agent is running on {}; add this service to its file, or give this agent its own --socket",
        path.display()
    );
    let _context = worker.enter();
    let listener = bind_socket(path).with_context(|| {
        format!("cannot listen on {} (choose another path with --socket)", path.display())
    })?;
    let handle = move |stream| handle_connection(stream, daemon.clone());
    Ok(ControlSocket {
        path: path.to_owned(),
        _task: worker.spawn(serve_connections(listener, LIMITS, handle)),
    })
}

fn bind_socket(path: &Path) -> io::Result<UnixListener> {
    DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap_or(Path::new("")))?;
    // It was left by an agent that was killed, or created by a process that is not an agent.
    if fs::symlink_metadata(path).is_ok_and(|file| file.file_type().is_socket()) {
        fs::remove_file(path)?;
    }
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    // `bind` gives the file the socket's own mode, so it is never accessible to other users.
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    socket.bind(&SockAddr::unix(path)?)?;
    socket.listen(LIMITS.max_connections as i32 * 16)?;
    UnixListener::from_std(socket.into())
}

async fn handle_connection(mut stream: UnixStream, daemon: RequestSender) -> io::Result<()> {
    let response = if is_administrator(&stream) {
        let mut line = Vec::new();
        BufReader::new((&mut stream).take(MAX_REQUEST_BYTES)).read_until(b'\n', &mut line).await?;
        // A command whose client timed out while the agent was frozen must not take effect now.
        let peeked = rustix::net::recv(&stream, &mut [0], RecvFlags::PEEK | RecvFlags::DONTWAIT);
        if peeked.is_ok_and(|(length, _)| length == 0) {
            return Ok(());
        }
        match serde_json::from_slice(&line) {
            Ok(request) => daemon.send_request(request).await,
            Err(_) => Err(RequestError::from_usage(
                "the agent cannot read the request: it is over 256 KiB, or from another version of connshed",
            )),
        }
    } else {
        Err(RequestError::from_failure("only root may use the control socket"))
    };
    stream.write_all(&serde_json::to_vec(&response)?).await
}

//! Answers HAProxy's `agent-check` with a weight.

use std::{
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering::Relaxed},
    },
    time::Duration,
};

use anyhow::Result;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy, sink},
    net::TcpStream,
};

use crate::sys::{
    accept_loop::{ListenerLimits, bind_listener, serve_connections},
    worker::{Task, Worker},
};

const LIMITS: ListenerLimits =
    ListenerLimits { max_connections: 32, lifetime: Duration::from_secs(2), cpu_divisor: 4 };
/// For the `agent-send` string. Closing with it unread would reset the connection.
const MAX_REQUEST_BYTES: u64 = 1024;

pub struct AgentCheck {
    weight: Arc<AtomicU8>,
    _task: Task,
}

impl AgentCheck {
    pub fn start_server(address: SocketAddr, worker: &Worker) -> Result<Self> {
        let _context = worker.enter();
        let weight = Arc::new(AtomicU8::new(100));
        let shared = weight.clone();
        let answer = move |mut stream: TcpStream| {
            // Never `drain` or `down`: HAProxy keeps the last answer if the agent dies.
            let line = format!("{}%\n", shared.load(Relaxed));
            async move {
                stream.write_all(line.as_bytes()).await?;
                stream.shutdown().await?;
                copy(&mut stream.take(MAX_REQUEST_BYTES), &mut sink()).await
            }
        };
        Ok(Self {
            weight,
            _task: worker.spawn(serve_connections(
                bind_listener(address, "agent-check")?,
                LIMITS,
                answer,
            )),
        })
    }

    pub fn set_weight(&self, percent: u8) {
        self.weight.store(percent, Relaxed);
    }
}

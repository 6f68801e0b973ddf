//! The accept loop behind every listener, which enforces its limits.

use std::{cell::Cell, collections::VecDeque, io, net::SocketAddr, thread, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    net::{TcpListener, TcpSocket, TcpStream, UnixListener, UnixStream},
    task::{AbortHandle, JoinSet, yield_now},
    time::{sleep, timeout},
};

use crate::sys::{self, cpu_budget::CpuBudget};

const BACKLOG: u32 = 1024;
/// Out of descriptors, `accept` fails at once for as long as a client waits.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug)]
pub struct ListenerLimits {
    /// A further connection evicts the oldest, so idle clients cannot lock others out.
    pub max_connections: usize,
    pub lifetime: Duration,
    /// The listener's thread may use `1 / cpu_divisor` of a core.
    pub cpu_divisor: u32,
}

pub trait Listener: Send + Sync + 'static {
    type Stream: Send + 'static;

    fn accept_stream(&self) -> impl Future<Output = io::Result<Self::Stream>> + Send;
}

impl Listener for TcpListener {
    type Stream = TcpStream;

    async fn accept_stream(&self) -> io::Result<TcpStream> {
        Ok(self.accept().await?.0)
    }
}

impl Listener for UnixListener {
    type Stream = UnixStream;

    async fn accept_stream(&self) -> io::Result<UnixStream> {
        Ok(self.accept().await?.0)
    }
}

/// Must be called inside a worker. `key` is the setting that gave the address.
pub fn bind_listener(address: SocketAddr, key: &str) -> Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| {
        format!("cannot listen on {address} (choose another address with --{key})")
    })
}

pub async fn serve_connections<L: Listener, F: Future<Output: Send> + Send + 'static>(
    listener: L,
    limits: ListenerLimits,
    mut handle: impl FnMut(L::Stream) -> F,
) {
    let (mut tasks, mut oldest_first) = (JoinSet::new(), VecDeque::<AbortHandle>::new());
    loop {
        let accepted = listener.accept_stream().await;
        while tasks.try_join_next().is_some() {}
        if oldest_first.len() >= limits.max_connections || accepted.is_err() {
            oldest_first.retain(|task| !task.is_finished());
        }
        if oldest_first.len() >= limits.max_connections || accepted.is_err() {
            oldest_first.pop_front().inspect(AbortHandle::abort);
        }
        match accepted {
            Ok(stream) => {
                let work = timeout(limits.lifetime, handle(stream));
                oldest_first.push_back(tasks.spawn(async { drop(work.await) }));
                // Runs the new connections before later ones can evict them.
                if oldest_first.len() % 16 == 0 {
                    yield_now().await;
                }
            }
            Err(_) => sleep(ACCEPT_RETRY_DELAY).await,
        }
        throttle_thread_cpu(limits.cpu_divisor);
    }
}

/// Deliberately blocks the whole thread while its CPU time exceeds `1 / divisor` of a core.
pub fn throttle_thread_cpu(divisor: u32) {
    thread_local! {
        static ACCOUNT: Cell<(CpuBudget, Duration)> = const { Cell::new((CpuBudget::new(Duration::from_millis(500)), Duration::ZERO)) };
    }
    let ((mut budget, charged), used, now) =
        (ACCOUNT.get(), sys::read_thread_cpu_time(), sys::read_clock());
    let debt = budget.charge_work(now, (used - charged) * divisor).saturating_sub(now);
    ACCOUNT.set((budget, used));
    // Many short sleeps would cost more than they save.
    if debt > Duration::from_millis(10) {
        thread::sleep(debt);
    }
}

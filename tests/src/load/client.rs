//! Sends a load's requests over new or pooled connections, and records their outcomes.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::iter;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsRawFd;
use std::sync::Mutex;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use tokio::net::{TcpSocket, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{timeout, timeout_at};
use tokio_rustls::TlsConnector;

use super::connection::Connection;
use super::{Load, Outcome, Record};
use crate::{Certificate, Namespace, raise_open_file_limit};

/// File descriptors kept free, so that a test can run commands while a load is at the limit.
const RESERVED_FD_COUNT: i32 = 200;
const MAX_BIND_ATTEMPTS: usize = 64;

/// Shared by all loads, to maximize the time before a source port is reused.
static NEXT_PORT: AtomicUsize = AtomicUsize::new(0);

pub struct Client {
    load: Load,
    tls_connector: Option<TlsConnector>,
    idle_connections: Mutex<VecDeque<Connection>>,
    connection_permits: Semaphore,
    next_source: AtomicUsize,
    max_fd: i32,
}

impl Client {
    pub fn new(load: Load, namespace: &Namespace) -> Self {
        let create_connector =
            |version| Certificate::get_or_create(namespace).create_connector(version);
        let permit_count = load.max_connections.unwrap_or(Semaphore::MAX_PERMITS);
        Self {
            tls_connector: load.tls_version.map(create_connector),
            idle_connections: Mutex::default(),
            connection_permits: Semaphore::new(permit_count),
            next_source: AtomicUsize::new(0),
            max_fd: raise_open_file_limit() - RESERVED_FD_COUNT,
            load,
        }
    }

    /// Opens the load's initial idle connections.
    pub async fn fill_pool(&self) -> Result<(), Outcome> {
        let health_check =
            Load::new(self.load.target).with_path("/health").with_keep_alive(u32::MAX);
        for _ in 0..self.load.idle_connection_count {
            let mut connection = self.open_connection(&mut Record::default()).await?;
            connection.send_request(&health_check, &mut fastrand::Rng::new()).await?;
            self.idle_connections.lock().unwrap().push_back(connection);
        }
        Ok(())
    }

    /// Sends one request, with retries. `record` is up to date at every await point, so the future
    /// is safe to cancel.
    pub async fn send_request(&self, due: Instant, record: &mut Record) {
        // Seeded by the due time, so that two runs of a schedule make the same random choices.
        let mut random = fastrand::Rng::with_seed(record.due.as_nanos() as u64);
        let cancellation = self.load.cancellation.filter(|it| random.f64() < it.probability);
        if let Some(cancellation) = cancellation {
            let cancel_time = due + cancellation.max_delay.mul_f64(random.f64());
            if timeout_at(cancel_time.into(), self.run_attempt(record, &mut random)).await.is_err()
            {
                record.outcome = Outcome::Cancelled;
            }
            return;
        }
        let mut deadline = due + self.load.deadline;
        for _ in 0..=self.load.retries {
            record.outcome = Outcome::Unsent;
            // The timeout drops the attempt, which closes its connection.
            let _ = timeout_at(deadline.into(), self.run_attempt(record, &mut random)).await;
            if record.outcome == Outcome::Answered {
                break;
            }
            deadline = Instant::now() + self.load.deadline;
        }
    }

    async fn run_attempt(&self, record: &mut Record, random: &mut fastrand::Rng) {
        let _permit = self.connection_permits.acquire().await;
        record.outcome = match self.try_attempt(record, random).await {
            Ok(()) => Outcome::Answered,
            Err(outcome) => outcome,
        };
    }

    async fn try_attempt(
        &self,
        record: &mut Record,
        random: &mut fastrand::Rng,
    ) -> Result<(), Outcome> {
        let mut connection = match self.take_idle_connection() {
            Some(connection) => connection,
            None => self.open_connection(record).await?,
        };
        record.outcome = Outcome::ResponseTimedOut;
        let result = connection.send_request(&self.load, random).await;
        if connection.is_reusable(&self.load) {
            self.idle_connections.lock().unwrap().push_back(connection);
        }
        result
    }

    /// Returns the least recently used idle connection that the server has not closed.
    fn take_idle_connection(&self) -> Option<Connection> {
        let mut connections = self.idle_connections.lock().unwrap();
        iter::from_fn(|| connections.pop_front()).find(Connection::is_open)
    }

    async fn open_connection(&self, record: &mut Record) -> Result<Connection, Outcome> {
        record.outcome = Outcome::ConnectTimedOut;
        record.connections += 1;
        let start = Instant::now();
        let result = match self.load.connect_timeout {
            Some(limit) => {
                timeout(limit, self.connect()).await.or(Err(Outcome::ConnectTimedOut))?
            }
            None => self.connect().await,
        };
        record.connect_time = start.elapsed();
        record.connections -= u16::from(matches!(result, Err(Outcome::Unsent)));
        record.outcome = Outcome::ResponseTimedOut;
        Connection::new(result?, self.tls_connector.as_ref()).await
    }

    /// Binds the source port explicitly, because the kernel's ephemeral port search becomes very
    /// slow when half of its range is in use.
    async fn connect(&self) -> Result<TcpStream, Outcome> {
        let (source, ports) = (self.select_source_address(), &self.load.ports);
        for _ in 0..MAX_BIND_ATTEMPTS {
            let port = ports.start + (NEXT_PORT.fetch_add(1, Relaxed) % ports.len()) as u16;
            let socket = self.create_socket().ok_or(Outcome::Unsent)?;
            if socket.bind(SocketAddr::new(source, port)).is_err() {
                continue;
            }
            return match socket.connect(self.load.target).await {
                Ok(stream) => Ok(stream),
                Err(error) => Err(match error.kind() {
                    ErrorKind::AddrNotAvailable => continue,
                    ErrorKind::ConnectionRefused => Outcome::Refused,
                    ErrorKind::ConnectionReset => Outcome::Reset,
                    ErrorKind::TimedOut => Outcome::ConnectTimedOut,
                    _ => Outcome::Unsent,
                }),
            };
        }
        Err(Outcome::Unsent)
    }

    fn create_socket(&self) -> Option<TcpSocket> {
        let socket = match self.load.target {
            SocketAddr::V4(_) => TcpSocket::new_v4().ok()?,
            SocketAddr::V6(_) => TcpSocket::new_v6().ok()?,
        };
        socket.set_reuseaddr(true).ok()?;
        // The kernel allocates the lowest free descriptor, so its number is a count of the open
        // ones.
        (socket.as_raw_fd() < self.max_fd).then_some(socket)
    }

    fn select_source_address(&self) -> IpAddr {
        match (&self.load.sources[..], self.load.target) {
            ([], SocketAddr::V4(_)) => Ipv4Addr::UNSPECIFIED.into(),
            ([], SocketAddr::V6(_)) => Ipv6Addr::UNSPECIFIED.into(),
            (sources, _) => sources[self.next_source.fetch_add(1, Relaxed) % sources.len()],
        }
    }
}

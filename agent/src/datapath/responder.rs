//! Answers the connections that sk_lookup steers away from a service, with a 503 or a reset.

use std::{
    collections::BTreeMap,
    io::{self, Write},
    net::{self, IpAddr, TcpListener},
    ops::RangeInclusive,
    sync::{Arc, Mutex},
    time::Duration,
};

use connshed_common::{bucket::RateLimit, policy::LEASE};
use rustix::{
    buffer::spare_capacity,
    net::{SocketFlags, accept_with},
};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::policy::build_rate_limit;
use crate::{
    config::ServiceId,
    sys::{
        self,
        accept_loop::{Listener, ListenerLimits, serve_connections, throttle_thread_cpu},
        lock_mutex,
        worker::{Task, Worker},
    },
    units::{Rate, Timestamp},
};

/// For each listener, except that the CPU limit applies to all of them together.
const LIMITS: ListenerLimits =
    ListenerLimits { max_connections: 256, lifetime: Duration::from_secs(2), cpu_divisor: 11 };
/// The kernel steers only as many connections as fit in this fraction of a core, so none waits.
const TARGET_CPU: f64 = 0.075;
const RATE_RANGE: RangeInclusive<f64> = 50.0..=20_000.0;
const BURST: Duration = Duration::from_millis(200);
/// A wake-up costs more than a response, and each connection would otherwise cause three.
const BATCH_INTERVAL: Duration = Duration::from_millis(4);
/// The number of connections over which their cost is measured.
const COST_BATCH_SIZE: u32 = 64;

/// Some clients treat a response that precedes their request as an error.
const REQUEST_TIMEOUT: Duration = Duration::from_millis(500);
/// Closing with an unread request would send a reset, which can overtake the response.
const MAX_REQUEST_BYTES: usize = 16 << 20;
const READ_SIZE: usize = 16 << 10;
const RETRY_AFTER_SECONDS: RangeInclusive<u8> = 1..=5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ResponderAction {
    /// A 503 with this reason.
    Unavailable(&'static str),
    Reset,
}

/// The thread that serves every namespace.
pub struct Responder {
    worker: Worker,
    load: Arc<Mutex<Load>>,
    next_id: u64,
}

struct Load {
    /// The thread's CPU time for each connection.
    mean_cost: Duration,
    batch_count: u32,
    batch_start: Duration,
    /// When each namespace last asked for a rate. Those that are shedding share the thread.
    last_used: BTreeMap<u64, Timestamp>,
}

/// The responder's state for one namespace.
#[derive(Clone)]
pub struct ResponderHandle {
    id: u64,
    worker: Worker,
    load: Arc<Mutex<Load>>,
    actions: Arc<Mutex<BTreeMap<LocalAddress, ResponderAction>>>,
}

type LocalAddress = (u16, Option<IpAddr>);

impl Responder {
    pub fn start_worker() -> anyhow::Result<Self> {
        let worker = Worker::start_batching("respond", BATCH_INTERVAL)?;
        let load = Load {
            mean_cost: Duration::from_micros(40),
            batch_count: 0,
            batch_start: Duration::ZERO,
            last_used: BTreeMap::new(),
        };
        Ok(Self { worker, load: Arc::new(Mutex::new(load)), next_id: 0 })
    }

    pub fn create_handle(&mut self) -> ResponderHandle {
        self.next_id += 1;
        ResponderHandle {
            id: self.next_id,
            worker: self.worker.clone(),
            load: self.load.clone(),
            actions: Arc::default(),
        }
    }
}

impl ResponderHandle {
    pub(super) fn serve_listener(&self, listener: TcpListener) -> io::Result<Task> {
        let _context = self.worker.enter();
        let listener = SinkListener {
            listener: tokio::net::TcpListener::from_std(listener)?,
            handle: self.clone(),
        };
        Ok(self.worker.spawn(serve_connections(listener, LIMITS, PendingResponse::send_response)))
    }

    /// Sets the response for a service, and returns the rate at which connections may be steered here.
    pub fn set_response(
        &self,
        now: Timestamp,
        service: &ServiceId,
        action: ResponderAction,
    ) -> RateLimit {
        lock_mutex(&self.actions).insert((service.port, service.address), action);
        let mut load = lock_mutex(&self.load);
        load.last_used.insert(self.id, now);
        load.last_used.retain(|_, time| now < *time + Duration::from_nanos(LEASE));
        let rate = load.compute_capacity().0 / load.last_used.len() as f64;
        let rate = Rate(rate.clamp(*RATE_RANGE.start(), *RATE_RANGE.end()));
        build_rate_limit(rate, rate * BURST, 0)
    }

    /// Returns the rate of connections that the thread can answer.
    pub fn get_capacity(&self) -> Rate {
        lock_mutex(&self.load).compute_capacity()
    }

    fn find_action(&self, stream: &net::TcpStream) -> Option<ResponderAction> {
        let (local, actions) = (stream.local_addr().ok()?, lock_mutex(&self.actions));
        let addresses = [Some(local.ip().to_canonical()), None];
        addresses.into_iter().find_map(|address| actions.get(&(local.port(), address)).copied())
    }
}

impl Load {
    fn compute_capacity(&self) -> Rate {
        Rate::from_count(TARGET_CPU, self.mean_cost)
    }

    fn count_connection(&mut self) {
        self.batch_count += 1;
        if self.batch_count == COST_BATCH_SIZE {
            let cpu_time = sys::read_thread_cpu_time();
            self.mean_cost =
                (self.mean_cost * 3 + (cpu_time - self.batch_start) / COST_BATCH_SIZE) / 4;
            (self.batch_count, self.batch_start) = (0, cpu_time);
        }
    }
}

/// Answers a complete request at once, which spares it a task and half of the system calls, and
/// yields the other connections.
struct SinkListener {
    listener: tokio::net::TcpListener,
    handle: ResponderHandle,
}

struct PendingResponse {
    stream: net::TcpStream,
    action: ResponderAction,
    /// The part of the request that has been read.
    request: Vec<u8>,
}

impl Listener for SinkListener {
    type Stream = PendingResponse;

    async fn accept_stream(&self) -> io::Result<PendingResponse> {
        loop {
            // Only wait in the runtime, which also registers each connection with epoll.
            let flags = SocketFlags::NONBLOCK | SocketFlags::CLOEXEC;
            let mut stream = match accept_with(&self.listener, flags) {
                Ok(socket) => socket.into(),
                Err(_) => self.listener.accept().await?.0.into_std()?,
            };
            lock_mutex(&self.handle.load).count_connection();
            let action = self.handle.find_action(&stream).unwrap_or(ResponderAction::Reset);
            let mut request = Vec::with_capacity(READ_SIZE);
            let is_answered = if let ResponderAction::Unavailable(reason) = action {
                rustix::io::read(&stream, spare_capacity(&mut request)).is_ok()
                    && is_complete_request(&request)
                    && stream.write_all(format_response(reason, &request).as_bytes()).is_ok()
            } else {
                false
            };
            if !is_answered {
                return Ok(PendingResponse { stream, action, request });
            }
            drop(stream);
            throttle_thread_cpu(LIMITS.cpu_divisor);
        }
    }
}

impl PendingResponse {
    async fn send_response(self) -> io::Result<()> {
        let (mut stream, mut buffer) = (TcpStream::from_std(self.stream)?, self.request);
        let ResponderAction::Unavailable(reason) = self.action else {
            return stream.set_zero_linger();
        };
        if buffer.is_empty() {
            timeout(REQUEST_TIMEOUT, stream.read_buf(&mut buffer)).await.unwrap_or(Ok(0))?;
        }
        stream.write_all(format_response(reason, &buffer).as_bytes()).await?;
        stream.shutdown().await?;
        let mut received = buffer.len();
        while received <= MAX_REQUEST_BYTES {
            buffer.clear();
            match stream.read_buf(&mut buffer).await? {
                0 => break,
                count => received += count,
            }
            throttle_thread_cpu(LIMITS.cpu_divisor);
        }
        Ok(())
    }
}

/// Whether `request` is a whole HTTP/1 request without a body.
fn is_complete_request(request: &[u8]) -> bool {
    let has_header = |name: &[u8]| {
        let mut lines = request.split(|&byte| byte == b'\n');
        lines.any(|line| line.get(..name.len()).is_some_and(|it| it.eq_ignore_ascii_case(name)))
    };
    request.ends_with(b"\r\n\r\n")
        && !has_header(b"content-length:")
        && !has_header(b"transfer-encoding:")
}

fn format_response(reason: &str, request: &[u8]) -> String {
    let retry_after = fastrand::u8(RETRY_AFTER_SECONDS);
    let body = format!(
        "{{\"error\":\"shed\",\"reason\":\"{reason}\",\"retry_after_seconds\":{retry_after}}}\n"
    );
    format!(
        "HTTP/1.1 503 Service Unavailable\r\nRetry-After: {retry_after}\r\nConnshed-Reason: {reason}\r\n\
         Cache-Control: no-store\r\nContent-Type: application/json\r\nContent-Length: {}\r\nConnection: close\r\n\r\n{}",
        body.len(),
        if request.starts_with(b"HEAD ") { "" } else { &body }
    )
}

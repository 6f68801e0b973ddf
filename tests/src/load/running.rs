//! Executes a load on its own thread.

use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};
use tokio::io::unix::AsyncFd;
use tokio::task::JoinSet;
use tokio::time::timeout;

use super::client::Client;
use super::{Load, Record, Report};
use crate::time::DEFAULT_TIMEOUT;
use crate::{Namespace, ms, system};

/// The longest time between checks of the stop flags.
const STOP_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// A started [`Load`]. Dropping it stops the load.
#[must_use = "dropping a load stops it"]
pub struct RunningLoad {
    state: Arc<LoadState>,
    thread: Option<JoinHandle<()>>,
}

struct LoadState {
    client: Client,
    start_time: Instant,
    duration: Duration,
    records: Mutex<Vec<Record>>,
    /// Stops the sending of new requests.
    is_stopped: AtomicBool,
    /// Cancels the requests in flight.
    is_cancelled: AtomicBool,
}

impl RunningLoad {
    pub(super) fn start_thread(load: Load, from: Namespace) -> Self {
        let (started, state) = mpsc::channel();
        let thread = thread::spawn(move || {
            from.move_current_thread();
            let mut runtime = tokio::runtime::Builder::new_current_thread();
            let runtime = runtime.enable_all().build().expect("cannot start tokio");
            let (due_times, closed_loop) = (load.schedule.compute_due_times(), load.closed_loop);
            let (duration, client) = (load.schedule.get_duration(), Client::new(load, &from));
            let result =
                runtime.block_on(async { timeout(DEFAULT_TIMEOUT, client.fill_pool()).await });
            assert_eq!(result, Ok(Ok(())), "cannot open the load's idle connections");
            let start_time = Instant::now();
            let state = Arc::new(LoadState {
                start_time,
                duration,
                records: Mutex::new(Vec::with_capacity(due_times.len())),
                is_stopped: AtomicBool::new(false),
                is_cancelled: AtomicBool::new(false),
                client,
            });
            started.send(state.clone()).expect("the caller is blocked on the channel");
            match closed_loop {
                Some(clients) => runtime.block_on(state.run_closed_loop(clients)),
                None => runtime.block_on(state.run_open_loop(due_times)),
            }
        });
        Self { state: state.recv().expect("the load did not start"), thread: Some(thread) }
    }

    /// Returns the time since the load started, which is the time base of its reports.
    pub fn get_elapsed_time(&self) -> Duration {
        self.state.start_time.elapsed()
    }

    /// Sleeps until `time` after the load's start.
    pub fn sleep_until(&self, time: Duration) {
        thread::sleep(time.saturating_sub(self.get_elapsed_time()));
    }

    pub fn is_finished(&self) -> bool {
        self.thread.as_ref().is_none_or(JoinHandle::is_finished)
    }

    /// Returns a report of the requests that have ended so far.
    pub fn get_partial_report(&self) -> Report {
        let records = self.state.records.lock().unwrap().clone();
        Report::new(records, self.get_elapsed_time().min(self.state.duration))
    }

    /// Waits for the last request to end.
    pub fn wait_for_report(self) -> Report {
        let duration = self.state.duration;
        self.collect_report(duration)
    }

    /// Stops sending, and waits for the requests in flight.
    pub fn stop_sending(self) -> Report {
        self.state.is_stopped.store(true, Relaxed);
        let duration = self.get_elapsed_time().min(self.state.duration);
        self.collect_report(duration)
    }

    /// Waits for the last phase to end, and cancels the requests in flight. Rates are valid; ratios
    /// and latencies are invalid within one deadline of the end.
    pub fn cancel_at_end(self) -> Report {
        self.sleep_until(self.state.duration);
        self.state.is_cancelled.store(true, Relaxed);
        self.wait_for_report()
    }

    fn collect_report(mut self, duration: Duration) -> Report {
        let thread = self.thread.take().expect("the thread is taken only here and on drop");
        thread.join().expect("the load's thread panicked");
        Report::new(mem::take(&mut self.state.records.lock().unwrap()), duration)
    }
}

impl Drop for RunningLoad {
    fn drop(&mut self) {
        self.state.is_stopped.store(true, Relaxed);
        self.state.is_cancelled.store(true, Relaxed);
        let _ = self.thread.take().map(JoinHandle::join);
    }
}

impl LoadState {
    async fn run_open_loop(self: Arc<Self>, due_times: Vec<Duration>) {
        let timer = Timer::new().expect("cannot create a timerfd");
        let mut requests = JoinSet::new();
        for due in due_times {
            if !self.sleep_unless_stopped(due, &timer).await {
                break;
            }
            requests.spawn(self.clone().send_request(self.start_time + due));
            while requests.try_join_next().is_some() {}
        }
        self.sleep_unless_stopped(self.duration, &timer).await;
        self.join_tasks(requests).await;
    }

    async fn run_closed_loop(self: Arc<Self>, clients: usize) {
        let run_client = |state: Arc<Self>| async move {
            while state.start_time.elapsed() < state.duration && !state.is_stopped.load(Relaxed) {
                state.clone().send_request(Instant::now()).await;
                // A request that failed before its first await has not yielded to the runtime.
                tokio::task::yield_now().await;
            }
        };
        let clients: JoinSet<()> = (0..clients).map(|_| run_client(self.clone())).collect();
        self.join_tasks(clients).await;
    }

    async fn join_tasks(&self, mut tasks: JoinSet<()>) {
        while !tasks.is_empty() && !self.is_cancelled.load(Relaxed) {
            let _ = timeout(STOP_POLL_INTERVAL, tasks.join_next()).await;
        }
    }

    async fn send_request(self: Arc<Self>, due: Instant) {
        let record = Record {
            due: due - self.start_time,
            started: self.start_time.elapsed(),
            ..Record::default()
        };
        let mut guard = RecordGuard(record, &self);
        self.client.send_request(due, &mut guard.0).await;
    }

    /// Sleeps until `time`. Returns false if the load is stopped first.
    async fn sleep_unless_stopped(&self, time: Duration, timer: &Timer) -> bool {
        while !self.is_stopped.load(Relaxed) {
            let Some(remaining) = time.checked_sub(self.start_time.elapsed()) else {
                return true;
            };
            // The lower bound batches several arrivals into one wake-up at high rates.
            let sleep_time = remaining.clamp(ms(0.2), STOP_POLL_INTERVAL);
            timer.sleep(sleep_time).await.expect("cannot set the timerfd");
        }
        false
    }
}

/// Stores its record on drop, so that a cancelled request still counts as offered.
struct RecordGuard<'a>(Record, &'a LoadState);

impl Drop for RecordGuard<'_> {
    fn drop(&mut self) {
        let Self(record, state) = self;
        record.ended = state.start_time.elapsed();
        state.records.lock().unwrap().push(*record);
    }
}

/// A `timerfd`. Tokio's timer rounds up to a millisecond, which would add to every latency.
struct Timer(AsyncFd<OwnedFd>);

impl Timer {
    fn new() -> io::Result<Self> {
        let flags = TimerfdFlags::NONBLOCK | TimerfdFlags::CLOEXEC;
        let timer = rustix::time::timerfd_create(TimerfdClockId::Monotonic, flags)?;
        system::register_fd(timer).map(Self)
    }

    async fn sleep(&self, duration: Duration) -> io::Result<()> {
        let one_shot = Itimerspec {
            it_interval: Timespec::default(),
            it_value: duration.try_into().map_err(io::Error::other)?,
        };
        rustix::time::timerfd_settime(&self.0, TimerfdTimerFlags::empty(), &one_shot)?;
        self.0.readable().await?.clear_ready();
        Ok(())
    }
}

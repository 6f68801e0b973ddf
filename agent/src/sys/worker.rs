//! Threads for asynchronous I/O, so that the control thread never waits for it.

use std::{future, thread, time::Duration};

use anyhow::{Context, Result};
use tokio::{
    runtime::{Builder, EnterGuard, Handle},
    task::AbortHandle,
};

/// A thread with a runtime of its own, which lasts as long as the process.
#[derive(Clone, Debug)]
pub struct Worker(Handle);

/// Aborts the task when dropped.
#[derive(Debug)]
#[must_use]
pub struct Task(AbortHandle);

impl Worker {
    pub fn start_thread(name: &str) -> Result<Self> {
        Self::start_with_builder(name, &mut Builder::new_current_thread())
    }

    /// Starts a worker that sleeps for `interval` whenever it has no work, and so handles the events
    /// of that interval in one wake-up.
    pub fn start_batching(name: &str, interval: Duration) -> Result<Self> {
        let sleep = move || thread::sleep(interval);
        Self::start_with_builder(name, Builder::new_current_thread().on_thread_park(sleep))
    }

    fn start_with_builder(name: &str, builder: &mut Builder) -> Result<Self> {
        let runtime = builder
            .enable_all()
            .max_blocking_threads(8)
            .thread_name(name)
            .build()
            .context("cannot start an async runtime")?;
        let handle = runtime.handle().clone();
        thread::Builder::new()
            .name(name.to_owned())
            .spawn(move || runtime.block_on(future::pending::<()>()))
            .context("cannot start a thread")?;
        Ok(Self(handle))
    }

    pub fn spawn(&self, work: impl Future<Output = ()> + Send + 'static) -> Task {
        Task(self.0.spawn(work).abort_handle())
    }

    /// Sockets that are made while the guard lives belong to this worker.
    pub fn enter(&self) -> EnterGuard<'_> {
        self.0.enter()
    }
}

impl Drop for Task {
    fn drop(&mut self) {
        self.0.abort();
    }
}

//! The log, which drops lines instead of blocking when its reader is slow.

use std::{io, sync::mpsc, thread, time::Duration};

use tracing::Level;
use tracing_appender::non_blocking::{NonBlockingBuilder, WorkerGuard};

/// Room for every service to change state at once.
const MAX_BUFFERED_LINES: usize = 2048;
const LOG_FLUSH_TIMEOUT: Duration = Duration::from_millis(300);

/// Flushes the log when dropped.
pub struct Log(Option<WorkerGuard>);

pub fn start_logging(is_json: bool) -> Log {
    let (writer, guard) = NonBlockingBuilder::default()
        .buffered_lines_limit(MAX_BUFFERED_LINES)
        .thread_name("log")
        .finish(io::stderr());
    let subscriber = tracing_subscriber::fmt()
        .with_writer(writer)
        .with_max_level(Level::INFO)
        .with_target(false);
    match is_json {
        false => subscriber.init(),
        true => subscriber.json().flatten_event(true).init(),
    }
    Log(Some(guard))
}

impl Drop for Log {
    /// On another thread, because a guard that cannot flush prints an error to standard output, which may
    /// be the same stalled pipe.
    fn drop(&mut self) {
        let (flushed, wait) = mpsc::channel::<()>();
        let guard = self.0.take();
        if thread::Builder::new().spawn(move || drop((guard, flushed))).is_ok() {
            let _ = wait.recv_timeout(LOG_FLUSH_TIMEOUT);
        }
    }
}

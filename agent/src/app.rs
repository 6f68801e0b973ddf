//! The process: parses the command line, and for `run` connects the servers to the daemon.

use std::process::ExitCode;

use anyhow::{Context, Result};
use tokio::signal::unix::{SignalKind, signal};
use tracing::{info, warn};

use crate::{
    cli,
    config::{ConfigSource, LogFormat},
    daemon::{self, Daemon, DaemonHandle},
    datapath::Responder,
    server,
    sys::{
        self, logging,
        worker::{Task, Worker},
    },
};

pub fn main() -> ExitCode {
    cli::run_command_line(run_agent)
}

/// Runs until SIGTERM or SIGINT. A failure during start-up leaves nothing attached.
fn run_agent(source: ConfigSource) -> Result<()> {
    let config = source.load_config()?;
    let _log = logging::start_logging(config.agent.log_format == LogFormat::Json);
    // The likeliest errors come first, so that a socket that is in use cannot hide them.
    config.services.iter().try_for_each(|service| daemon::check_prerequisites(service))?;
    sys::raise_open_file_limit();

    // Threads inherit the priority, so those that outsiders can keep busy are started first.
    let (server_worker, responder) = (Worker::start_thread("serve")?, Responder::start_worker()?);
    sys::raise_priority();
    let (daemon, handle) =
        Daemon::new(config.agent.clone(), source.file.is_some(), server_worker.clone(), responder)?;
    let requests = handle.to_request_sender();
    let _signals = handle_signals(source, handle, &server_worker)?;
    let _control =
        server::control::start_server(&config.agent.socket, requests.clone(), &server_worker)?;
    let listen_http = |address| server::http::start_server(address, requests, &server_worker);
    let _http = config.agent.metrics_listen.0.map(listen_http).transpose()?;

    daemon.run_until_stopped(config.services)?;
    info!("stopped; every port is open");
    Ok(())
}

fn handle_signals(source: ConfigSource, daemon: DaemonHandle, worker: &Worker) -> Result<Task> {
    let _context = worker.enter();
    let listen_for = |kind| signal(kind).context("cannot install a signal handler");
    let mut terminate = listen_for(SignalKind::terminate())?;
    let mut interrupt = listen_for(SignalKind::interrupt())?;
    let mut hangup = listen_for(SignalKind::hangup())?;
    Ok(worker.spawn(async move {
        loop {
            tokio::select! {
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
                _ = hangup.recv() => match source.file {
                    Some(_) => daemon.request_reload(source.clone()),
                    None => warn!("there is nothing to reload: the agent was started without --config"),
                },
            }
        }
        daemon.request_stop();
    }))
}

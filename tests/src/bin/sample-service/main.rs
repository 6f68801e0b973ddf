//! A service of known capacity. The argument is a [`SampleConfig`] as JSON, and each line of
//! standard input is a [`ServiceChange`] as JSON.

mod blocking;
mod event_loop;
mod metrics;
mod pool;
mod protocol;
mod work;

use std::error::Error;
use std::net::{Ipv6Addr, SocketAddr, TcpListener};
use std::{env, io, thread};

use connshed_lab::{ConcurrencyModel, SampleConfig, ServiceChange, raise_open_file_limit};
use socket2::{Domain, Protocol, Socket, Type};

use metrics::Metrics;
use pool::Pool;
use work::Work;

/// State shared by all threads.
struct App {
    sample: SampleConfig,
    pool: Pool,
    work: Work,
    metrics: Metrics,
}

fn main() -> Result<(), Box<dyn Error>> {
    let argument = env::args().nth(1).ok_or("usage: sample-service JSON")?;
    let sample: SampleConfig = serde_json::from_str(&argument)?;
    raise_open_file_limit();
    let app: &App = Box::leak(Box::new(App {
        sample: sample.clone(),
        pool: Pool::new(),
        work: Work::new(sample.cost),
        metrics: Metrics::new(&sample),
    }));
    if let ConcurrencyModel::Pool = sample.model {
        pool::start_workers(app);
    }

    // The service's port is bound last, because the tests treat its listener as readiness.
    let metrics_port = sample.get_metrics_address().port();
    if metrics_port != sample.port {
        let listener = create_listener(&sample, metrics_port, Protocol::TCP)?;
        thread::spawn(move || event_loop::serve_connections(app, listener));
    }
    let protocol = match sample.mptcp {
        true => Protocol::MPTCP,
        false => Protocol::TCP,
    };
    let listener = create_listener(&sample, sample.port, protocol)?;

    thread::spawn(|| {
        for line in io::stdin().lines().map_while(Result::ok) {
            match serde_json::from_str::<ServiceChange>(&line) {
                Ok(change) => apply_change(app, change),
                Err(error) => eprintln!("ignoring `{line}`: {error}"),
            }
        }
    });
    match sample.model {
        ConcurrencyModel::Pool | ConcurrencyModel::Unbounded => {
            event_loop::serve_connections(app, listener)?
        }
        ConcurrencyModel::Blocking => blocking::serve_connections(app, &listener, sample.workers),
    }
    Ok(())
}

fn apply_change(app: &App, change: ServiceChange) {
    match change {
        ServiceChange::Slowdown(factor) => app.work.set_slowdown(Some(factor)),
        ServiceChange::Hang => app.work.set_slowdown(None),
        ServiceChange::Recovery => app.work.set_slowdown(Some(1.0)),
        ServiceChange::BackgroundJobs(count) => {
            (0..count).for_each(|_| drop(pool::submit_job(app)))
        }
        ServiceChange::GaugeLeak(offset) => app.metrics.set_gauge_offset(offset),
    }
}

fn create_listener(
    sample: &SampleConfig,
    port: u16,
    protocol: Protocol,
) -> io::Result<TcpListener> {
    let ip = sample.address.unwrap_or(Ipv6Addr::UNSPECIFIED.into());
    let address = SocketAddr::new(ip, port);
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, Some(protocol))?;
    socket.set_reuse_address(true)?;
    socket.set_reuse_port(sample.reuse_port)?;
    socket.bind(&address.into())?;
    socket.listen(sample.backlog)?;
    Ok(socket.into())
}

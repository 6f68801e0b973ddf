//! An event-loop server that accepts connections immediately, so requests queue in the process.

use std::time::Duration;
use std::{io, net};

use connshed_lab::{ConcurrencyModel, ms};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::sleep;

use crate::protocol::{MAX_REQUEST_SIZE, Request, Route};
use crate::{App, pool};

const CACHED_RESPONSE_TIME: Duration = Duration::from_millis(5);

pub fn serve_connections(app: &'static App, listener: net::TcpListener) -> io::Result<()> {
    listener.set_nonblocking(true)?;
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().build()?.block_on(async {
        let listener = TcpListener::from_std(listener)?;
        loop {
            match listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(handle_connection(app, stream))),
                // `EMFILE`: retry after the pool has completed some requests.
                Err(_) => sleep(ms(5)).await,
            }
        }
    })
}

async fn handle_connection(app: &App, mut stream: TcpStream) -> io::Result<()> {
    let (mut bytes, mut length) = ([0; MAX_REQUEST_SIZE], 0);
    while let count @ 1.. = stream.read(&mut bytes[length..]).await? {
        length += count;
        let Some(request) = Request::parse(&bytes[..length])? else {
            continue;
        };
        length = 0;
        match (&request.route, app.sample.model) {
            (Route::Work, ConcurrencyModel::Unbounded) => {
                sleep(app.work.sample_cost(&mut fastrand::Rng::new())).await;
                app.metrics.record_completion();
            }
            (Route::Work, _) => pool::submit_job(app).await.map_err(io::Error::other)?,
            (Route::Cached, _) => sleep(CACHED_RESPONSE_TIME).await,
            (Route::Metrics, _) if !app.sample.metrics_delay.is_zero() => {
                sleep(app.sample.metrics_delay).await;
            }
            (Route::Metrics | Route::Health, _) => {}
        }
        stream.write_all(request.format_response(app).as_bytes()).await?;
        if !request.keep_alive {
            break;
        }
    }
    Ok(())
}

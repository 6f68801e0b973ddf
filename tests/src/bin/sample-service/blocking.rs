//! Worker threads that each handle one connection at a time, so requests wait in the accept queue.

use std::io::{self, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::thread;
use std::time::Instant;

use crate::App;
use crate::protocol::{MAX_REQUEST_SIZE, Request};
use crate::work::Worker;

pub fn serve_connections(app: &App, listener: &TcpListener, workers: usize) {
    thread::scope(|scope| {
        for index in 0..workers {
            scope.spawn(move || {
                let mut worker = Worker::new(app, index);
                for stream in listener.incoming().flatten() {
                    // An error means that the client has closed the connection.
                    let _ = handle_connection(app, &mut worker, stream);
                }
            });
        }
    });
}

fn handle_connection(app: &App, worker: &mut Worker, mut stream: TcpStream) -> io::Result<()> {
    let (mut bytes, mut length) = ([0; MAX_REQUEST_SIZE], 0);
    while let count @ 1.. = stream.read(&mut bytes[length..])? {
        length += count;
        let Some(mut request) = Request::parse(&bytes[..length])? else {
            continue;
        };
        // As in gunicorn's sync workers, because an idle connection would occupy the worker.
        request.keep_alive = false;
        if request.needs_worker() {
            worker.process_request(Instant::now());
        }
        return stream.write_all(request.format_response(app).as_bytes());
    }
    Ok(())
}

//! A FIFO job queue and the worker threads that serve it.

use std::sync::Mutex;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use tokio::sync::oneshot;

use crate::App;
use crate::work::Worker;

pub struct Pool {
    sender: Sender<Job>,
    receiver: Mutex<Receiver<Job>>,
}

struct Job {
    arrival_time: Instant,
    completion: oneshot::Sender<()>,
}

impl Pool {
    pub fn new() -> Self {
        let (sender, receiver) = mpsc::channel();
        Self { sender, receiver: Mutex::new(receiver) }
    }
}

pub fn start_workers(app: &'static App) {
    for index in 0..app.sample.workers {
        thread::spawn(move || {
            let mut worker = Worker::new(app, index);
            let receive_job = || app.pool.receiver.lock().unwrap().recv();
            while let Ok(job) = receive_job() {
                app.metrics.record_acquisition(job.arrival_time.elapsed());
                worker.process_request(job.arrival_time);
                // A background job has no receiver.
                let _ = job.completion.send(());
            }
        });
    }
}

/// Queues one job, and returns a receiver that resolves when the job has completed.
pub fn submit_job(app: &App) -> oneshot::Receiver<()> {
    let (completion, receiver) = oneshot::channel();
    let job = Job { arrival_time: Instant::now(), completion };
    app.pool.sender.send(job).expect("the pool owns the queue's receiver");
    app.metrics.record_enqueue();
    receiver
}

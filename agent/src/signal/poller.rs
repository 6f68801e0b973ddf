//! Fetches samples from a service repeatedly, on a worker thread.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use tokio::sync::watch;

use super::{
    poll_scheduler::{PollScheduler, SamplingMode, compute_interval},
    sample::Sample,
    sampler::Sampler,
};
use crate::{
    sys::{
        self,
        worker::{Task, Worker},
    },
    units::Timestamp,
};

/// A fetch's cost is the minimum duration of this many. Any additional time was spent waiting in the
/// queue that is being measured.
const DURATION_SAMPLES: usize = 8;
/// The minimum cost of a failure, which spaces attempts by about a third of a second.
const FAILURE_COST: Duration = Duration::from_millis(10);
/// A sample is stale once the next one is this late.
pub const MAX_LATENESS: Duration = Duration::from_millis(1400);

#[derive(Clone, Debug, Default)]
pub struct PollState {
    pub sample: Option<(Timestamp, Sample)>,
    /// The expected time from one sample to the next.
    pub period: Duration,
    /// The metrics that are being read.
    pub selection: Option<String>,
    /// Why the last fetch failed, if it did.
    pub failure: Option<String>,
}

pub struct Poller {
    mode: watch::Sender<SamplingMode>,
    state: watch::Receiver<Arc<PollState>>,
    _task: Task,
}

impl Poller {
    pub fn start_polling(mut sampler: Sampler, worker: &Worker) -> Self {
        let (mode, mode_receiver) = watch::channel(SamplingMode::default());
        let (publisher, state) = watch::channel(Arc::<PollState>::default());
        let task = worker.spawn(async move {
            let (mut scheduler, mut durations) =
                (PollScheduler::new(mode_receiver), VecDeque::new());
            loop {
                let start_time = sys::read_clock();
                let result = sampler.fetch_sample().await;
                let end_time = sys::read_clock();
                durations.truncate(DURATION_SAMPLES - 1);
                durations.push_front(end_time - start_time);
                let min_duration = durations.iter().copied().min().unwrap_or_default();
                let cost =
                    if result.is_ok() { min_duration } else { min_duration.max(FAILURE_COST) };
                publisher.send_modify(|state| match result {
                    Ok(sample) => {
                        *state = Arc::new(PollState {
                            sample: Some((end_time - cost / 2, sample)),
                            period: compute_interval(SamplingMode::Normal, cost) + cost,
                            selection: sampler.describe_selection(),
                            failure: None,
                        });
                    }
                    Err(error) => Arc::make_mut(state).failure = Some(error.to_string()),
                });
                scheduler.wait_until_due(cost).await;
            }
        });
        Self { mode, state, _task: task }
    }

    pub fn set_sampling_mode(&self, mode: SamplingMode) {
        self.mode.send_if_modified(|current| std::mem::replace(current, mode) != mode);
    }

    pub fn get_state(&self) -> Arc<PollState> {
        self.state.borrow().clone()
    }
}

//! Runs several test cases concurrently under one acquisition of the machine-wide lock.
//!
//! Most cases spend their time sleeping, so running them together shortens the suite. Each case
//! creates its own network namespaces.

use std::cell::RefCell;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex};
use std::{env, thread};

use crate::programs;
use crate::scratch::{acquire_test_lock, share_test_lock};

/// Selects the cases whose names contain this variable's value.
const FILTER_VARIABLE: &str = "CONNSHED_CASE";

/// A named part of a test.
pub struct Case {
    name: String,
    body: Box<dyn FnOnce() + Send>,
}

impl Case {
    pub fn new(name: impl Display, body: impl FnOnce() + Send + 'static) -> Self {
        Self { name: name.to_string(), body: Box::new(body) }
    }
}

/// The stages of a case, in order. Barriers between them keep the CPU-heavy startup of one case
/// from disturbing the measurements of another. A case may skip any stage before `Ready`.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Started,
    ServicesListening,
    CapacityMeasured,
    Ready,
}

/// The stage that each case has reached.
struct Progress {
    stages: Mutex<Vec<Stage>>,
    changed: Condvar,
}

thread_local! {
    static CURRENT_CASE: RefCell<Option<(Arc<Progress>, usize)>> = const { RefCell::new(None) };
}

impl Progress {
    fn set_stage(&self, index: usize, stage: Stage) {
        self.stages.lock().unwrap()[index] = stage;
        self.changed.notify_all();
    }
}

/// Blocks until every concurrent case has reached `stage` or has ended.
pub fn wait_for_stage(stage: Stage) {
    if let Some((progress, index)) = CURRENT_CASE.with_borrow(Clone::clone) {
        progress.set_stage(index, stage);
        let is_pending = |stages: &mut Vec<Stage>| stages.iter().any(|&other| other < stage);
        drop(progress.changed.wait_while(progress.stages.lock().unwrap(), is_pending));
    }
}

/// Prints one line of measurements, prefixed with the name of the current case or test.
pub fn print_result(measurements: impl Display) {
    println!("{}: {measurements}", thread::current().name().unwrap_or("case"));
}

/// Runs each case on its own thread, and panics after all have ended if any of them panicked.
#[track_caller]
pub fn run_cases(cases: impl IntoIterator<Item = Case>) {
    run_cases_in_batches(usize::MAX, cases);
}

/// Like [`run_cases`], with at most `batch_size` cases running at a time.
#[track_caller]
pub fn run_cases_in_batches(batch_size: usize, cases: impl IntoIterator<Item = Case>) {
    let filter = env::var(FILTER_VARIABLE).unwrap_or_default();
    let (mut cases, excluded): (Vec<_>, Vec<_>) =
        cases.into_iter().partition(|case| case.name.contains(&filter));
    let excluded: Vec<_> = excluded.into_iter().map(|case| case.name).collect();
    assert!(!cases.is_empty(), "{FILTER_VARIABLE}={filter:?} matches none of {excluded:#?}");

    // Compile before locking, so that other test processes do not wait for the compiler.
    programs::get_agent_path();
    programs::get_sample_service_path();
    let mut failed = Vec::new();
    while !cases.is_empty() {
        failed.extend(run_batch(cases.drain(..batch_size.min(cases.len())).collect()));
    }
    assert!(failed.is_empty(), "failed cases (select one with {FILTER_VARIABLE}): {failed:#?}");
}

/// Returns the names of the cases that panicked.
fn run_batch(cases: Vec<Case>) -> Vec<String> {
    let lock = acquire_test_lock();
    let stages = Mutex::new(vec![Stage::Started; cases.len()]);
    let progress = Arc::new(Progress { stages, changed: Condvar::new() });
    let spawn_case = |(index, Case { name, body })| {
        let (lock, progress) = (lock.clone(), progress.clone());
        let thread = thread::Builder::new().name(name.clone()).spawn(move || {
            share_test_lock(&lock);
            CURRENT_CASE.set(Some((progress.clone(), index)));
            let result = catch_unwind(AssertUnwindSafe(body));
            progress.set_stage(index, Stage::Ready);
            result.is_err().then_some(name)
        });
        thread.expect("cannot spawn a thread for a case")
    };
    let threads: Vec<_> = cases.into_iter().enumerate().map(spawn_case).collect();
    threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect()
}

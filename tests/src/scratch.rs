//! A test network's temporary directory, and the machine-wide lock.

use std::cell::RefCell;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Weak};

use crate::process::{CleanupProcess, quote_argument};

const LOCK_PATH: &str = "/tmp/connshed-lab.lock";

pub(crate) struct ScratchDirectory {
    directory: PathBuf,
    next_index: AtomicU32,
    _cleanup_process: CleanupProcess,
    _lock: Arc<File>,
}

impl ScratchDirectory {
    /// Blocks until it holds the machine-wide lock, because measurements need both cores.
    pub fn new() -> Self {
        let lock = acquire_test_lock();
        let directory = tempfile::TempDir::with_prefix("connshed-lab-");
        let directory = directory.expect("cannot create a scratch directory").keep();
        // PostgreSQL and the proxies' workers run as other users.
        fs::set_permissions(&directory, Permissions::from_mode(0o755))
            .expect("cannot set the scratch directory's mode");
        Self {
            _cleanup_process: CleanupProcess::new(&format!(
                "rm -rf {}",
                quote_argument(&directory)
            )),
            directory,
            next_index: AtomicU32::new(1),
            _lock: lock,
        }
    }

    pub fn get_path(&self) -> &Path {
        &self.directory
    }

    /// Returns an unused path in this directory that ends in `name`.
    pub fn create_unique_path(&self, name: &str) -> PathBuf {
        let index = self.next_index.fetch_add(1, Ordering::Relaxed);
        self.directory.join(format!("{index}-{name}"))
    }
}

thread_local! {
    /// Makes the lock reentrant, so that one thread can create several test networks.
    static HELD_LOCK: RefCell<Weak<File>> = const { RefCell::new(Weak::new()) };
}

/// Blocks until the calling thread holds the machine-wide lock, which `CONNSHED_SHARE_MACHINE` makes
/// a shared one.
pub(crate) fn acquire_test_lock() -> Arc<File> {
    HELD_LOCK.with_borrow(Weak::upgrade).unwrap_or_else(|| {
        let file = File::options().create(true).append(true).open(LOCK_PATH);
        let file =
            Arc::new(file.unwrap_or_else(|error| panic!("cannot open {LOCK_PATH}: {error}")));
        let is_shared = std::env::var_os("CONNSHED_SHARE_MACHINE").is_some();
        let result = if is_shared { file.lock_shared() } else { file.lock() };
        result.unwrap_or_else(|error| panic!("cannot lock {LOCK_PATH}: {error}"));
        share_test_lock(&file);
        file
    })
}

/// Makes the calling thread a holder of `lock`, which another thread acquired.
pub(crate) fn share_test_lock(lock: &Arc<File>) {
    HELD_LOCK.set(Arc::downgrade(lock));
}

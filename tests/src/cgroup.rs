//! A temporary child cgroup in the cgroup v2 hierarchy.

use std::path::PathBuf;

use crate::process::CleanupProcess;
use crate::{Namespace, quote_argument};

/// Removed on drop, which must follow the drop of the processes in it.
pub struct Cgroup {
    path: PathBuf,
    _cleanup: CleanupProcess,
}

impl Cgroup {
    /// Creates a child of the cgroup that this process is in.
    pub fn create(namespace: &Namespace) -> Self {
        let path = namespace.run_script(
            "mount_point=$(findmnt --noheadings --first-only --types cgroup2 --output TARGET)
             mktemp -d \"$mount_point$(sed -n 's/^0:://p' /proc/self/cgroup)/connshed-lab-XXXXXX\"",
        );
        let path = PathBuf::from(path.trim());
        // Removal fails with `EBUSY` until the last process in the cgroup or a descendant has exited.
        let remove = format!(
            "for _ in $(seq 50); do find {} -depth -type d -delete && break; sleep 0.1; done",
            quote_argument(&path)
        );
        Self { path, _cleanup: CleanupProcess::new(&remove) }
    }

    /// Returns a command prefix that executes its arguments in this cgroup.
    pub fn get_wrapper_command(&self) -> String {
        format!(
            "sh -ec 'echo $$ > \"$0\"/cgroup.procs; exec \"$@\"' {}",
            quote_argument(&self.path)
        )
    }
}

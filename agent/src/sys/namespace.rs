//! A network namespace: the agent's own, or a container's.

use std::{
    fs::{self, File, Metadata},
    io,
    os::{
        fd::{AsFd, BorrowedFd},
        unix::fs::{MetadataExt, OpenOptionsExt},
    },
    path::{Path, PathBuf},
    thread,
};

use anyhow::{Context, Result};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

#[derive(Debug)]
pub struct Namespace {
    file: File,
    /// `None` for the agent's own.
    path: Option<PathBuf>,
}

impl Namespace {
    pub fn open(path: Option<&Path>) -> Result<Self> {
        let name = path.unwrap_or(Path::new("/proc/self/ns/net"));
        let open = || {
            // A FIFO given by mistake must not block the agent.
            let file = File::options().read(true).custom_flags(libc::O_NONBLOCK).open(name)?;
            let namespace = Self { file, path: path.map(Path::to_owned) };
            namespace.run_inside(|| Ok(())).map(|()| namespace)
        };
        open().with_context(|| {
            format!("cannot enter the network namespace {name:?} (give a path such as /proc/PID/ns/net or /run/netns/NAME)")
        })
    }

    /// Runs `work` inside the namespace. Sockets that it creates stay there.
    pub fn run_inside<T: Send>(
        &self,
        work: impl FnOnce() -> io::Result<T> + Send,
    ) -> io::Result<T> {
        if self.path.is_none() {
            return work();
        }
        thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, || {
                move_into_link_name_space(self.file.as_fd(), Some(LinkNameSpaceType::Network))?;
                work()
            })?;
            thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    }

    /// Whether the path no longer refers to this namespace. The agent's sockets would keep the namespace, and so
    /// its interfaces and addresses, alive after its container.
    pub fn is_stale(&self) -> bool {
        let get_identity = |metadata: Metadata| (metadata.dev(), metadata.ino());
        self.path.as_ref().is_some_and(|path| {
            fs::metadata(path).map(get_identity).ok() != self.file.metadata().map(get_identity).ok()
        })
    }
}

impl AsFd for Namespace {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

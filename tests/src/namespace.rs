//! A network namespace, and functions that run closures, scripts and processes in it.

use std::fs::{self, File};
use std::os::fd::{AsFd, AsRawFd};
use std::path::{Path, PathBuf};
use std::process::{self, Command, Stdio};
use std::sync::Arc;
use std::{panic, thread};

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use crate::scratch::ScratchDirectory;
use crate::{Core, Process, programs, quote_argument, system};

/// One host of a test network: a network namespace, and the core to which its processes are pinned.
///
/// It has no entry in `/run/netns`, so it is deleted with its last handle and its last process.
#[derive(Clone)]
pub struct Namespace {
    file: Arc<File>,
    core: Core,
    scratch: Arc<ScratchDirectory>,
}

/// The result of a finished command.
#[derive(Debug)]
pub struct Output {
    /// The exit code, or `None` if a signal terminated the command.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Output {
    pub fn is_success(&self) -> bool {
        self.code == Some(0)
    }
}

impl Namespace {
    pub(crate) fn new(core: Core, scratch: Arc<ScratchDirectory>) -> Self {
        let file = run_on_new_thread(|| {
            system::unshare_network()?;
            File::open("/proc/thread-self/ns/net")
        });
        let file =
            file.unwrap_or_else(|error| panic!("cannot create a network namespace: {error}"));
        let namespace = Self { file: Arc::new(file), core, scratch };
        namespace.run_script("ip link set lo up");
        namespace
    }

    /// Creates an empty namespace on the same core.
    pub fn create_sibling(&self) -> Self {
        Self::new(self.core, self.scratch.clone())
    }

    /// Returns a path for `--netns` or `ip link set netns`, valid for the lifetime of this handle.
    pub fn get_path(&self) -> String {
        format!("/proc/{}/fd/{}", process::id(), self.file.as_raw_fd())
    }

    pub fn get_core(&self) -> Core {
        self.core
    }

    /// Runs `closure` in this namespace. Sockets and processes that it creates stay in the
    /// namespace.
    pub fn run_closure<T: Send>(&self, closure: impl FnOnce() -> T + Send) -> T {
        run_on_new_thread(|| {
            self.move_current_thread();
            closure()
        })
    }

    /// Moves the calling thread into this namespace permanently.
    pub(crate) fn move_current_thread(&self) {
        move_into_link_name_space(self.file.as_fd(), Some(LinkNameSpaceType::Network))
            .expect("cannot enter a network namespace");
        self.core.pin_current_thread();
    }

    /// Runs a shell script in the scratch directory and returns its output. Panics if it fails.
    #[track_caller]
    pub fn run_script(&self, script: &str) -> String {
        let output = self.try_run_script(script);
        let hint = programs::get_exit_code_hint(output.code);
        assert!(output.is_success(), "`{script}` failed: {}{}{hint}", output.stdout, output.stderr);
        output.stdout
    }

    /// Like [`run_script`](Self::run_script), for a script that may fail.
    pub fn try_run_script(&self, script: &str) -> Output {
        // Without the timeout, a hung script would hold the machine-wide lock indefinitely.
        let mut shell = Command::new("timeout");
        shell.args(["--signal=KILL", "180", "sh", "-ec", script]);
        shell.current_dir(self.get_directory()).stdin(Stdio::null());
        let output = self.run_closure(|| shell.output()).expect("cannot start sh");
        Output {
            code: output.status.code(),
            stdout: String::from_utf8_lossy(&output.stdout).into_owned(),
            stderr: String::from_utf8_lossy(&output.stderr).into_owned(),
        }
    }

    /// Like [`run_script`](Self::run_script), with this namespace's `/sys` and an empty
    /// `/sys/fs/bpf`.
    #[track_caller]
    pub fn run_with_sysfs(&self, script: &str) -> String {
        let script = format!("mount -t sysfs sysfs /sys; mount -t bpf bpf /sys/fs/bpf; {script}");
        self.run_script(&format!("unshare --mount sh -ec {}", quote_argument(script)))
    }

    /// Starts `command` in the background, with a log file named after `name`.
    pub fn spawn_process(&self, name: &str, command: &str) -> Process {
        let log = self.create_unique_path(&format!("{name}.log"));
        self.run_closure(|| Process::spawn(command, log))
    }

    /// Sets `key`, which must start with `net.`, because other sysctls affect the whole machine.
    #[track_caller]
    pub fn set_sysctl(&self, key: &str, value: impl ToString) {
        assert!(key.starts_with("net."), "sysctl key must start with `net.`, got {key}");
        let (path, value) = (key.replace('.', "/"), value.to_string());
        let result = self.run_closure(|| fs::write(format!("/proc/sys/{path}"), &value));
        result.unwrap_or_else(|error| panic!("cannot set {key} to {value}: {error}"));
    }

    /// Returns the network's scratch directory.
    pub fn get_directory(&self) -> &Path {
        self.scratch.get_path()
    }

    /// Creates or overwrites a file in the scratch directory.
    pub fn write_file(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.get_directory().join(name);
        fs::write(&path, contents).expect("cannot write to the scratch directory");
        path
    }

    /// Returns an unused path in the scratch directory that ends in `name`.
    pub fn create_unique_path(&self, name: &str) -> PathBuf {
        self.scratch.create_unique_path(name)
    }
}

fn run_on_new_thread<T: Send>(closure: impl FnOnce() -> T + Send) -> T {
    thread::scope(|scope| scope.spawn(closure).join())
        .unwrap_or_else(|cause| panic::resume_unwind(cause))
}

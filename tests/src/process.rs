//! Background processes that are killed when the test process ends.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread;
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process, kill_process_group};

use crate::wait_until;

/// Quotes `text` as a single shell argument.
pub fn quote_argument(text: impl AsRef<OsStr>) -> String {
    let text = text.as_ref().to_string_lossy();
    format!("'{}'", text.replace('\'', r"'\''"))
}

/// A shell that blocks on a pipe, and runs a command when this value is dropped or the test process
/// dies.
///
/// `PR_SET_PDEATHSIG` is insufficient: it does not reach a server's workers, and `setuid` clears
/// it.
pub(crate) struct CleanupProcess(Child);

impl CleanupProcess {
    pub fn new(command: &str) -> Self {
        let shell = Command::new("sh")
            .args(["-c", &format!("trap '' HUP INT TERM; read _; {command}")])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn();
        Self(shell.expect("cannot start sh"))
    }

    /// Returns the shell's PID, which is also its process group ID.
    fn get_pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }
}

impl Drop for CleanupProcess {
    fn drop(&mut self) {
        // `wait` closes the pipe before it blocks.
        let _ = self.0.wait();
    }
}

/// A program and its children, all killed on drop. See [`crate::Namespace::spawn_process`].
pub struct Process {
    child: Child,
    cleanup_process: CleanupProcess,
    log: PathBuf,
}

impl Process {
    /// Starts `command` in the calling thread's namespace, in the directory that contains `log`.
    pub(crate) fn spawn(command: &str, log: PathBuf) -> Self {
        let cleanup_process = CleanupProcess::new("kill -KILL 0");
        let output = File::create(&log).expect("cannot create a log file");
        let child = Command::new("sh")
            .args(["-c", &format!("exec {command}")])
            .current_dir(log.parent().expect("the log is in the scratch directory"))
            .stdin(Stdio::piped())
            .stdout(output.try_clone().expect("cannot duplicate the log's file descriptor"))
            .stderr(output)
            .process_group(cleanup_process.get_pid().as_raw_pid())
            .spawn()
            .expect("cannot start sh");
        Self { child, cleanup_process, log }
    }

    pub fn get_pid(&self) -> u32 {
        self.child.id()
    }

    /// Sends `signal` to the main process only.
    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).expect("the process has exited");
    }

    /// Sends `SIGSTOP` to the program and its children.
    pub fn pause(&self) {
        self.signal_group(Signal::STOP);
        kill_process(self.cleanup_process.get_pid(), Signal::CONT)
            .expect("the cleanup process is an unreaped child");
    }

    pub fn resume(&self) {
        self.signal_group(Signal::CONT);
    }

    /// Kills the program and its children, and waits for the main process.
    pub fn kill(&mut self) {
        self.signal_group(Signal::KILL);
        // In case it has left the process group.
        let _ = self.child.kill();
        let _ = self.child.wait();
    }

    fn signal_group(&self, signal: Signal) {
        // The group ID cannot have been reused, because its leader is reaped only when `self` is
        // dropped.
        let _ = kill_process_group(self.cleanup_process.get_pid(), signal);
    }

    /// Returns the exit status, or `None` if the process is running.
    pub fn get_exit_status(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().expect("cannot wait for a child")
    }

    #[track_caller]
    pub fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the process exits", || self.get_exit_status().is_some());
        self.child.wait().expect("cannot wait for a child")
    }

    /// Polls `is_ready`, and panics with the log if the program exits first.
    #[track_caller]
    pub(crate) fn wait_until_ready(&mut self, mut is_ready: impl FnMut() -> bool) {
        let name = self.get_name();
        wait_until(&format!("{name} is ready"), || {
            if let Some(status) = self.get_exit_status() {
                let hint = crate::programs::get_exit_code_hint(status.code());
                panic!("{name} did not start ({status}): {}{hint}", self.read_log());
            }
            is_ready()
        });
    }

    /// Writes `line` to the process's standard input.
    pub fn write_line(&self, line: &str) {
        let mut input = self.child.stdin.as_ref().expect("the process has exited");
        writeln!(input, "{line}").expect("the process has closed its input");
    }

    /// Returns the process's standard output and standard error so far.
    pub fn read_log(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap_or_default()).into_owned()
    }

    /// Returns the CPU time of the main process's live threads, with nanosecond resolution.
    pub fn get_cpu_time(&self) -> Duration {
        let tasks = self.open_procfs().tasks().expect("the process has exited");
        let statistics = tasks.filter_map(|task| task.ok()?.schedstat().ok());
        Duration::from_nanos(statistics.map(|schedstat| schedstat.sum_exec_runtime).sum())
    }

    pub fn get_resident_bytes(&self) -> u64 {
        self.open_procfs().statm().expect("the process has exited").resident * procfs::page_size()
    }

    pub fn get_peak_resident_bytes(&self) -> u64 {
        let status = self.open_procfs().status().expect("the process has exited");
        status.vmhwm.expect("the process has no address space") * 1024
    }

    pub fn count_open_files(&self) -> usize {
        self.open_procfs().fd_count().expect("the process has exited")
    }

    /// Returns the contents of each file in `/proc/PID/fdinfo`, which identify BPF objects.
    pub fn read_fdinfo(&self) -> Vec<String> {
        let entries = fs::read_dir(format!("/proc/{}/fdinfo", self.get_pid()));
        let entries = entries.expect("the process has exited").flatten();
        entries.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect()
    }

    fn open_procfs(&self) -> procfs::process::Process {
        procfs::process::Process::new(self.get_pid().cast_signed()).expect("the process has exited")
    }

    fn get_name(&self) -> String {
        let stem = self.log.file_stem().unwrap_or_default().to_string_lossy();
        stem.split_once('-').unwrap_or_default().1.to_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
        if !thread::panicking() {
            return;
        }
        // Print the end of the log for a failed test, before the scratch directory is deleted.
        let log = self.read_log();
        let lines: Vec<_> = log.lines().collect();
        if !lines.is_empty() {
            let tail = lines[lines.len().saturating_sub(30)..].join("\n");
            eprintln!("--- last output of {} ---\n{tail}", self.get_name());
        }
    }
}

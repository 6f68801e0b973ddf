//! A running agent, controlled only through its command line and its sockets.

mod views;

use std::net::SocketAddr;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::{fmt, fs};

pub use views::{Counters, Metrics, RequestCounts, Status};

use crate::address::INTERFACE;
use crate::{Namespace, Output, Process, Service, programs, quote_argument};

const DEFAULT_METRICS_ADDRESS: &str = "127.0.0.1:9478";

/// A `connshed run` process with its own control socket. Dereferences to its [`Process`].
pub struct Agent {
    process: Process,
    namespace: Namespace,
    socket: PathBuf,
    command: String,
}

impl Agent {
    /// Protects `service` with the flags for its port and signals, followed by `flags`.
    #[track_caller]
    pub fn protect_service(service: &Service, flags: &str) -> Self {
        Self::start_agent(
            service.get_namespace(),
            &format!("{} {flags}", service.get_agent_flags()),
        )
    }

    /// Protects `service` with `--port` and `flags` only, without the flags for its signals.
    #[track_caller]
    pub fn protect_port(service: &Service, flags: &str) -> Self {
        Self::start_agent(
            service.get_namespace(),
            &format!("--port {} {flags}", service.get_port()),
        )
    }

    /// Runs `connshed run FLAGS`, and waits until it is attached.
    #[track_caller]
    pub fn start_agent(namespace: &Namespace, flags: &str) -> Self {
        let mut agent = Self::spawn(namespace, flags);
        agent.wait_until_attached();
        agent
    }

    /// Returns without waiting for attachment, for an agent that is expected to fail.
    pub fn spawn(namespace: &Namespace, flags: &str) -> Self {
        Self::spawn_with_program(namespace, &quote_argument(programs::get_agent_path()), flags)
    }

    /// Like [`spawn`](Self::spawn), with `program` as the command before `run`, such as `prlimit
    /// ... /usr/bin/connshed`.
    pub fn spawn_with_program(namespace: &Namespace, program: &str, flags: &str) -> Self {
        let directory = namespace.create_unique_path("agent");
        fs::create_dir(&directory).expect("cannot create the agent's directory");
        Self::spawn_with_socket(namespace, program, flags, directory.join("control.sock"))
    }

    /// Like [`spawn_with_program`](Self::spawn_with_program), with the control socket at `socket`.
    pub fn spawn_with_socket(
        namespace: &Namespace,
        program: &str,
        flags: &str,
        socket: PathBuf,
    ) -> Self {
        let command = format!("{program} run --socket {} {flags}", quote_argument(&socket));
        Self {
            process: namespace.spawn_process("connshed", &command),
            namespace: namespace.clone(),
            socket,
            command,
        }
    }

    #[track_caller]
    pub fn wait_until_attached(&mut self) {
        let status = self.format_command("status --json");
        let is_attached = || self.namespace.try_run_script(&status).is_success();
        self.process.wait_until_ready(is_attached);
    }

    /// Kills the agent if it is running, and starts it on the same socket with a new log.
    #[track_caller]
    pub fn restart(&mut self) {
        self.process.kill();
        self.process = self.namespace.spawn_process("connshed", &self.command);
        self.wait_until_attached();
    }

    pub fn get_socket_path(&self) -> &Path {
        &self.socket
    }

    /// Returns the shell command that sends `args`, such as `events --follow`, to this agent.
    pub fn format_command(&self, args: &str) -> String {
        let (program, socket) =
            (quote_argument(programs::get_agent_path()), quote_argument(&self.socket));
        format!("{program} {args} --socket {socket}")
    }

    /// Runs a command, such as `set max-rate=100`, and returns its output. Panics if it fails.
    #[track_caller]
    pub fn run_command(&self, args: &str) -> String {
        self.namespace.run_script(&self.format_command(args))
    }

    pub fn try_run_command(&self, args: &str) -> Output {
        self.namespace.try_run_script(&self.format_command(args))
    }

    #[track_caller]
    pub fn get_status(&self) -> Status {
        Status::parse(&self.run_command("status --json"))
    }

    /// Returns the address of `--metrics-listen`, or its default.
    pub fn get_metrics_address(&self) -> SocketAddr {
        let mut arguments = self.command.split([' ', '=']);
        let flag = arguments.find(|&word| word == "--metrics-listen");
        let address = flag.and(arguments.next()).unwrap_or(DEFAULT_METRICS_ADDRESS);
        address.parse().expect("--metrics-listen is not a socket address")
    }

    #[track_caller]
    pub fn fetch_metrics(&self) -> Metrics {
        Metrics::fetch_from(&self.namespace, self.get_metrics_address())
    }
}

impl Deref for Agent {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

impl DerefMut for Agent {
    fn deref_mut(&mut self) -> &mut Process {
        &mut self.process
    }
}

impl Namespace {
    /// Runs a `connshed` command that needs no running agent, such as `check --port 8080`.
    pub fn run_connshed(&self, args: &str) -> Output {
        self.try_run_script(&format!("{} {args}", quote_argument(programs::get_agent_path())))
    }
}

/// Displays as the value of `--hook`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Hook {
    SkLookup,
    SocketFilter,
    Xdp,
}

/// Displays as the value of `--action`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Drop,
    Refuse,
    Respond,
    Auto,
}

impl Hook {
    pub const ALL: [Self; 3] = [Self::SkLookup, Self::SocketFilter, Self::Xdp];

    pub fn get_supported_actions(self) -> &'static [Action] {
        match self {
            Self::SkLookup => &Action::ALL,
            Self::SocketFilter => &[Action::Drop],
            Self::Xdp => &[Action::Drop, Action::Refuse],
        }
    }

    /// Returns the flags that select this hook and `action` in a test network.
    pub fn format_flags(self, action: Action) -> String {
        let flags = format!("--hook {self} --action {action}");
        match self {
            Self::Xdp => format!("{flags} --interface {INTERFACE}"),
            Self::SkLookup | Self::SocketFilter => flags,
        }
    }

    /// Returns every combination of a hook and an action that it supports.
    pub fn list_hook_action_pairs() -> impl Iterator<Item = (Self, Action)> {
        let list_pairs =
            |hook: Self| hook.get_supported_actions().iter().map(move |&action| (hook, action));
        Self::ALL.into_iter().flat_map(list_pairs)
    }
}

impl Action {
    /// Every action except `Auto`, which selects one of these.
    pub const ALL: [Self; 3] = [Self::Drop, Self::Refuse, Self::Respond];
}

impl fmt::Display for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::SkLookup => "sk-lookup",
            Self::SocketFilter => "socket-filter",
            Self::Xdp => "xdp",
        })
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Auto => "auto",
            Self::Drop => "drop",
            Self::Refuse => "refuse",
            Self::Respond => "respond",
        })
    }
}

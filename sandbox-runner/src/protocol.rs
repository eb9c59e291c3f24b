//! What a worker and the runner say to each other over the socket of one run.
//!
//! The worker writes one [`Spec`], then any number of [`Control`]s, and reads one [`Report`] up to
//! the end of the stream. Both ends are the same binary, so the encoding has no version. A second
//! socket, the channel, is the tool's descriptor 3. A [`Role::Child`] takes two specs.

use std::io;
use std::net::SocketAddrV4;
use std::ops::Add;

use std::path::PathBuf;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::wire;

/// How much of the end of a tool's stderr a report keeps.
pub const STDERR_TAIL_BYTES: usize = 8 * 1024;

/// One run of one program. It has no `Debug`, because its environment and input can hold secrets.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Spec {
    pub tier: Tier,
    pub role: Role,
    /// The program and its arguments. A bare name is looked up in the sandbox's `PATH`.
    pub command: Vec<String>,
    /// Added to the sandbox's own variables. It may replace any but `TMPDIR` and those that name
    /// toolbus.
    pub env: Vec<(String, String)>,
    /// An unpacked image, whose programs and libraries the tool sees in place of the host's.
    pub image_dir: Option<PathBuf>,
    /// Where the tool starts, read-only. A root worker must make its contents readable by everyone.
    pub files_dir: Option<PathBuf>,
    /// A program of the worker's, shown read-only at a path that the tier chooses. An argument of
    /// `command` that lies beneath it is changed to match.
    pub host_dir: Option<PathBuf>,
    /// Shown read-only at their own paths, with each one's `bin` first on `PATH`.
    pub runtime_dirs: Vec<PathBuf>,
    /// Shown read-only at its own path.
    pub inputs_dir: Option<PathBuf>,
    pub mounts: Vec<Mount>,
    /// A mount must lie beneath one of these once links are resolved.
    pub allow_paths: Vec<PathBuf>,
    /// The port forwards, at most [`MAX_PORT_FORWARDS`]. The worker gets their listening sockets
    /// from [`crate::receive_descriptors`].
    pub doors: Vec<PortForward>,
    /// The contents of the file that `$TOOLBUS_CONTEXT` names.
    #[serde(skip)]
    pub context: Vec<u8>,
    #[serde(skip)]
    pub stdin: Vec<u8>,
    pub limits: Limits,
    /// The run is ended at this moment, unless [`Control::ExtendLease`] comes first.
    pub lease_until: BootInstant,
}

pub const MAX_PORT_FORWARDS: usize = 72;
/// The most files that a tool may leave in `$TOOLBUS_OUT`.
pub const MAX_OUT_FILES: usize = 100;

/// The mechanism that confines a run.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Tier {
    /// No confinement at all.
    None,
    /// Uses nothing that came after `newest_version` of Landlock.
    Landlock {
        newest_version: u8,
    },
    Namespaces,
    Gvisor {
        runsc: PathBuf,
    },
}

/// What a run is for. Both roles of a warm start need [`Tier::Namespaces`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// A program that handles one call and exits.
    Program,
    /// A long-lived program whose stdin and stdout are the worker's own pipes.
    Server,
    /// A long-lived program that forks a child into each sandbox that is described to it on its
    /// channel.
    Parent,
    /// A sandbox for such a child, which has the parent's command and environment. The first spec
    /// builds the sandbox, which then stands by until that spec's lease ends. The second brings the
    /// call: its context, input, timeout and lease.
    Child,
}

/// A port on the sandbox's own loopback, whose connections the worker accepts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PortForward {
    pub address: SocketAddrV4,
    /// A host name that resolves to `address` inside the sandbox.
    pub name: Option<String>,
}

/// A host file or folder that the tool sees at the same path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub path: PathBuf,
    pub writable: bool,
    /// It must also lie beneath every one of these once links are resolved.
    pub within: Vec<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub wall_time: Duration,
    /// Real memory, including what the scratch folder holds.
    pub memory_bytes: u64,
    pub cpu_millicores: u32,
    /// Where the CPU limit is polled, it is a budget for the whole wall time. With this set, it is
    /// instead a budget for the time so far plus this much, which suits a long-lived program.
    pub cpu_head_start: Option<Duration>,
    /// Processes and threads together.
    pub processes: u32,
    pub scratch_bytes: u64,
    pub stdout_bytes: u64,
    /// The total size of the files in `$TOOLBUS_OUT`.
    pub out_bytes: u64,
}

/// A reading of `CLOCK_BOOTTIME`, which means the same in every process and keeps counting while
/// the host sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct BootInstant(Duration);

/// A message from the worker to a run that has started.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// Never shortens the lease, and does not revive a run that is already being ended.
    ExtendLease(BootInstant),
    Kill,
}

/// How a run went. When the report arrives, every process of the run is gone. For a warm child
/// without mounts, they have at least been killed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub end: RunEnd,
    #[serde(skip)]
    pub stdout: Vec<u8>,
    /// The last 8 KiB.
    #[serde(skip)]
    pub stderr_tail: Vec<u8>,
    /// What a tool that succeeded left in `$TOOLBUS_OUT`.
    pub out_files: Vec<OutFile>,
    pub cpu: Duration,
    pub memory_peak_bytes: u64,
    pub enforcement: Enforcement,
    pub reuse: Reuse,
}

/// What a run took over from earlier runs, and so did not have to create.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reuse {
    /// Whether its supervisor had served another run with the same reuse key.
    pub supervisor: bool,
    /// Whether its network namespace was one that an earlier run had left unused.
    pub network_namespace: bool,
    /// Whether the tool's process was forked from a warm parent.
    pub warm_parent: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OutFile {
    /// The file's path, relative to `$TOOLBUS_OUT`.
    pub name: String,
    #[serde(skip)]
    pub content: Vec<u8>,
}

/// What enforces a run's memory, CPU and process limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Enforcement {
    /// The kernel.
    Cgroup,
    /// The runner, which polls the run's usage and treats the CPU limit as a budget of time.
    Polled,
    Nothing,
}

/// Why a run ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunEnd {
    Exited(i32),
    Signalled(i32),
    TimedOut,
    LeaseLapsed,
    Killed,
    OverLimit(Limit),
    /// Not one instruction of the tool ran.
    NotStarted(SetupFailure),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    Memory,
    Cpu,
    Processes,
    Scratch,
    Stdout,
    OutFiles,
}

/// Why a tool was never started.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum SetupFailure {
    /// The host's fault: another worker may succeed.
    #[error("the sandbox could not be set up: {cause}. {remedy}")]
    Sandbox { cause: String, remedy: String },
    #[error("{} cannot be mounted: {reason}", path.display())]
    Mount { path: PathBuf, reason: String },
    #[error("the command cannot be started: {reason}")]
    Command { reason: String },
    #[error("the lease lapsed before the tool started")]
    LeaseLapsed,
    #[error("the warm parent is gone")]
    ParentGone,
}

impl Spec {
    /// Returns a spec for a program with no files, mounts or network, and with small limits.
    pub fn new(tier: Tier, command: Vec<String>, wall_time: Duration) -> Self {
        Self {
            tier,
            role: Role::Program,
            command,
            env: Vec::new(),
            image_dir: None,
            files_dir: None,
            host_dir: None,
            runtime_dirs: Vec::new(),
            inputs_dir: None,
            mounts: Vec::new(),
            allow_paths: Vec::new(),
            doors: Vec::new(),
            context: Vec::new(),
            stdin: Vec::new(),
            limits: Limits {
                wall_time,
                memory_bytes: 256 << 20,
                cpu_millicores: 2000,
                cpu_head_start: None,
                processes: 64,
                scratch_bytes: 8 << 20,
                stdout_bytes: 8 << 20,
                out_bytes: 8 << 20,
            },
            lease_until: BootInstant::now() + wall_time.saturating_mul(10),
        }
    }

    pub fn encode(&self) -> Vec<u8> {
        // Only a path that is not UTF-8 has no JSON form. The empty header makes the runner refuse
        // the run.
        let header = serde_json::to_vec(self).unwrap_or_default();
        wire::join([&header, &self.context, &self.stdin])
    }

    /// Takes a spec off the front of `received`, once all of it is there.
    pub(crate) fn decode_next(received: &mut Vec<u8>) -> Option<Result<Self, SetupFailure>> {
        let ([header, context, stdin], rest) = wire::split(received)?;
        let spec = serde_json::from_slice(header)
            .map(|spec| Self {
                context: context.to_vec(),
                stdin: stdin.to_vec(),
                ..spec
            })
            .map_err(|_| SetupFailure::Command {
                reason: "one of its paths is not UTF-8".into(),
            });
        *received = rest.to_vec();
        Some(spec)
    }
}

impl Control {
    pub fn encode(&self) -> Vec<u8> {
        wire::join([&serde_json::to_vec(self).expect("a control is plain data")])
    }

    /// Takes a control off the front of `received`. A malformed one is read as a kill.
    pub(crate) fn decode_next(received: &mut Vec<u8>) -> Option<Self> {
        let ([header], rest) = wire::split(received)?;
        let control = serde_json::from_slice(header).unwrap_or(Self::Kill);
        received.drain(..received.len() - rest.len());
        Some(control)
    }
}

impl Report {
    /// An error means that the runner died: the tool is stopped, but it may have run.
    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let cut_short = || {
            io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "the sandbox runner ended without a report",
            )
        };
        let ([header, stdout, stderr_tail], mut rest) = wire::split(bytes).ok_or_else(cut_short)?;
        let mut report = Self {
            stdout: stdout.to_vec(),
            stderr_tail: stderr_tail.to_vec(),
            ..serde_json::from_slice(header)?
        };
        for file in &mut report.out_files {
            let ([content], after) = wire::split(rest).ok_or_else(cut_short)?;
            file.content = content.to_vec();
            rest = after;
        }
        Ok(report)
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let header = serde_json::to_vec(self).expect("a report's only path came from JSON");
        let mut message = wire::join([&header, &self.stdout, &self.stderr_tail]);
        for file in &self.out_files {
            message.extend(wire::join([&file.content]));
        }
        message
    }

    pub(crate) fn not_started(failure: SetupFailure, enforcement: Enforcement) -> Self {
        Self::empty(RunEnd::NotStarted(failure), enforcement)
    }

    /// Returns a report with no output and no usage.
    pub fn empty(end: RunEnd, enforcement: Enforcement) -> Self {
        Self {
            end,
            stdout: Vec::new(),
            stderr_tail: Vec::new(),
            out_files: Vec::new(),
            cpu: Duration::ZERO,
            memory_peak_bytes: 0,
            enforcement,
            reuse: Reuse::default(),
        }
    }
}

impl BootInstant {
    pub fn now() -> Self {
        #[cfg(target_os = "linux")]
        let clock = ClockId::Boottime;
        #[cfg(not(target_os = "linux"))]
        let clock = ClockId::Monotonic;
        Self(
            clock_gettime(clock)
                .try_into()
                .expect("the time since boot is not negative"),
        )
    }

    /// Returns the time until this instant, or zero once it has passed.
    pub fn remaining(self) -> Duration {
        self.0.saturating_sub(Self::now().0)
    }
}

impl Add<Duration> for BootInstant {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

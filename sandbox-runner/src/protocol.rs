//! What a worker and the runner say to each other over the socket of one run.
//!
//! The worker writes one [`Spec`], then any number of [`Control`]s, and reads one [`Report`] up to the end of the
//! stream. Both ends are the same binary, so the encoding has no version.

use std::io;
use std::ops::Add;
use std::path::PathBuf;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::wire;

/// One run of one program. It has no `Debug`, because its environment and input can hold secrets.
#[derive(Clone, Serialize, Deserialize)]
pub struct Spec {
    /// The program and its arguments. A bare name is looked up in the sandbox's `PATH`.
    pub command: Vec<String>,
    /// Added to the sandbox's own variables. It may replace any but `TMPDIR` and `TOOLBUS_CONTEXT`.
    pub env: Vec<(String, String)>,
    /// Shown read-only at `/tool`. A root worker must make its contents readable by everyone.
    pub files_dir: Option<PathBuf>,
    /// Shown read-only at their own paths, with each one's `bin` first on `PATH`.
    pub runtime_dirs: Vec<PathBuf>,
    pub mounts: Vec<Mount>,
    /// A mount must lie beneath one of these once links are resolved.
    pub allow_paths: Vec<PathBuf>,
    /// The contents of the file that `$TOOLBUS_CONTEXT` names.
    #[serde(skip)]
    pub context: Vec<u8>,
    #[serde(skip)]
    pub stdin: Vec<u8>,
    pub limits: Limits,
    /// The run is ended at this moment, unless [`Control::ExtendLease`] comes first.
    pub lease_until: Moment,
}

/// A host file or folder that the tool sees at the same path.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mount {
    pub path: PathBuf,
    pub writable: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub wall_time: Duration,
    /// Real memory, including what the scratch folder holds.
    pub memory_bytes: u64,
    pub cpu_millicores: u32,
    /// Processes and threads together.
    pub processes: u32,
    pub scratch_bytes: u64,
    pub stdout_bytes: u64,
}

/// A reading of `CLOCK_BOOTTIME`, which means the same in every process and keeps counting while the host sleeps.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Moment(Duration);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Control {
    /// Never shortens the lease, and does not revive a run that is already being ended.
    ExtendLease(Moment),
    Kill,
}

/// How a run went. When it arrives, every process of the run is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report {
    pub end: End,
    #[serde(skip)]
    pub stdout: Vec<u8>,
    /// The last 8 KiB.
    #[serde(skip)]
    pub stderr_tail: Vec<u8>,
    pub cpu: Duration,
    pub memory_peak_bytes: u64,
    pub enforcement: Enforcement,
}

/// What holds a run to its memory, CPU and process limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Enforcement {
    /// The kernel.
    Cgroup,
    /// The runner, which looks at intervals and treats CPU as a budget of time.
    Polled,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum End {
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
}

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
}

impl Spec {
    pub fn encode(&self) -> Vec<u8> {
        // Only a path that is not UTF-8 has no JSON form. The empty header makes the runner refuse the run.
        let header = serde_json::to_vec(self).unwrap_or_default();
        wire::join([&header, &self.context, &self.stdin])
    }

    /// Takes a spec off the front of `received`, once all of it is there.
    pub(crate) fn take(received: &mut Vec<u8>) -> Option<Result<Self, SetupFailure>> {
        let ([header, context, stdin], rest) = wire::split(received)?;
        let spec = serde_json::from_slice(header)
            .map(|spec| Self { context: context.to_vec(), stdin: stdin.to_vec(), ..spec })
            .map_err(|_| SetupFailure::Command { reason: "one of its paths is not UTF-8".into() });
        *received = rest.to_vec();
        Some(spec)
    }
}

impl Control {
    pub fn encode(&self) -> Vec<u8> {
        wire::join([&serde_json::to_vec(self).expect("a control is plain data")])
    }

    /// Takes a control off the front of `received`. One that makes no sense ends the run.
    pub(crate) fn take(received: &mut Vec<u8>) -> Option<Self> {
        let ([header], rest) = wire::split(received)?;
        let control = serde_json::from_slice(header).unwrap_or(Self::Kill);
        received.drain(..received.len() - rest.len());
        Some(control)
    }
}

impl Report {
    /// An error means that the runner died: the tool is stopped, but it may have run.
    pub fn decode(bytes: &[u8]) -> io::Result<Self> {
        let Some(([header, stdout, stderr_tail], _)) = wire::split(bytes) else {
            return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the sandbox runner ended without a report"));
        };
        Ok(Self { stdout: stdout.to_vec(), stderr_tail: stderr_tail.to_vec(), ..serde_json::from_slice(header)? })
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let header = serde_json::to_vec(self).expect("a report's only path came from JSON");
        wire::join([&header, &self.stdout, &self.stderr_tail])
    }

    pub(crate) fn not_started(failure: SetupFailure, enforcement: Enforcement) -> Self {
        Self {
            end: End::NotStarted(failure),
            stdout: Vec::new(),
            stderr_tail: Vec::new(),
            cpu: Duration::ZERO,
            memory_peak_bytes: 0,
            enforcement,
        }
    }
}

impl Moment {
    pub fn now() -> Self {
        Self(clock_gettime(ClockId::Boottime).try_into().expect("the time since boot is not negative"))
    }

    /// Zero once the moment has passed.
    pub fn remaining(self) -> Duration {
        self.0.saturating_sub(Self::now().0)
    }
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(duration))
    }
}

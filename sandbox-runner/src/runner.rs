//! The worker's handle on the runner process. Nothing here runs inside that process.

use std::fs::Permissions;
use std::io::{self, ErrorKind, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::{Mutex, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use rustix::io::retry_on_intr;
use rustix::net::sockopt::{Timeout, set_socket_timeout};
use rustix::net::{Shutdown, shutdown};
use rustix::process::{Pid, WaitOptions, waitpgid};
use tempfile::TempDir;

use crate::protocol::{End, Enforcement, Limits, Moment, Report, SetupFailure, Spec};
use crate::{RUNNER_FLAG, packet};

/// How long `open` waits when hundreds of runs are already queued for the runner.
const OPEN_TIMEOUT: Duration = Duration::from_secs(1);
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// Starts sandboxes. Dropping it ends every run and waits until they are cleared away.
#[derive(Debug)]
pub struct Runner {
    exe: PathBuf,
    // Declared before `work_dir`, so that the runs end before their files go.
    process: Mutex<Process>,
    work_dir: TempDir,
}

/// What this host offers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub limits: Enforcement,
}

impl Runner {
    /// `exe` is a program whose `main` begins with [`crate::run_if_asked`].
    pub fn start(exe: &Path) -> io::Result<Self> {
        let private = Permissions::from_mode(0o700);
        let work_dir = tempfile::Builder::new().prefix("toolbus-work-").permissions(private).tempdir()?;
        let exe = std::path::absolute(exe)?;
        let process = Mutex::new(Process::spawn(&exe, work_dir.path())?);
        Ok(Self { exe, process, work_dir })
    }

    /// The socket of one new run, in blocking mode. See [`crate::protocol`] for what to say on it.
    pub fn open(&self) -> io::Result<UnixStream> {
        let (ours, theirs) = UnixStream::pair()?;
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        match process.hand_over(&theirs) {
            Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => {
                std::mem::replace(&mut *process, Process::spawn(&self.exe, self.work_dir())?).abandon();
                process.hand_over(&theirs)?;
            }
            other => other?,
        }
        Ok(ours)
    }

    /// A private folder for tools' files, removed with the runner even if the worker is killed.
    pub fn work_dir(&self) -> &Path {
        self.work_dir.path()
    }

    /// Runs `true` in a real sandbox, and blocks until it has ended.
    pub fn probe(&self) -> Result<Probe, SetupFailure> {
        let failure = |cause, remedy: &str| SetupFailure::Sandbox { cause, remedy: remedy.into() };
        let report = self.run_true().map_err(|error| {
            failure(format!("the runner did not answer: {error}"), "Look for its message on the worker's stderr.")
        })?;
        match report.end {
            End::Exited(0) => Ok(Probe { limits: report.enforcement }),
            End::NotStarted(refusal @ SetupFailure::Sandbox { .. }) => Err(refusal),
            end => Err(failure(
                format!("`true` ended as {end:?}"),
                "Tools need the system's programs and libraries under /usr, /bin and /lib.",
            )),
        }
    }

    fn run_true(&self) -> io::Result<Report> {
        let spec = Spec {
            command: vec!["true".into()],
            env: Vec::new(),
            files_dir: None,
            runtime_dirs: Vec::new(),
            mounts: Vec::new(),
            allow_paths: Vec::new(),
            context: Vec::new(),
            stdin: Vec::new(),
            limits: Limits {
                wall_time: PROBE_TIMEOUT,
                memory_bytes: 64 << 20,
                cpu_millicores: 1000,
                processes: 8,
                scratch_bytes: 1 << 20,
                stdout_bytes: 1 << 10,
            },
            lease_until: Moment::now() + PROBE_TIMEOUT,
        };
        let mut socket = self.open()?;
        socket.set_read_timeout(Some(PROBE_TIMEOUT + STOP_TIMEOUT))?;
        socket.write_all(&spec.encode())?;
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer)?;
        Report::decode(&answer)
    }
}

#[derive(Debug)]
struct Process {
    /// The runner lives as long as this is open. A parent-death signal would instead tie it to the starting thread.
    requests: OwnedFd,
    reaper: Option<JoinHandle<()>>,
}

impl Process {
    fn spawn(exe: &Path, work_dir: &Path) -> io::Result<Self> {
        let (requests, theirs) = packet::pair()?;
        set_socket_timeout(&requests, Timeout::Send, Some(OPEN_TIMEOUT))?;
        let child = Command::new(exe)
            .arg0("toolbus")
            .arg(RUNNER_FLAG)
            .arg(std::path::absolute(work_dir)?)
            .env_clear()
            .current_dir("/")
            .stdin(theirs)
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()?;
        // The whole group, because a worker that is PID 1 inherits the supervisors of a runner that was killed.
        let group = Pid::from_child(&child);
        let reap = move || while retry_on_intr(|| waitpgid(group, WaitOptions::empty())).is_ok() {};
        let reaper = thread::Builder::new().name("sandbox-reaper".into()).spawn(reap)?;
        Ok(Self { requests, reaper: Some(reaper) })
    }

    fn hand_over(&self, run: &UnixStream) -> io::Result<()> {
        packet::send(&self.requests, b"run", &[run.as_fd()])
    }

    /// Lets go of a dead runner without waiting for its runs to end.
    fn abandon(mut self) {
        self.reaper = None;
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = shutdown(&self.requests, Shutdown::Both);
        let deadline = Instant::now() + STOP_TIMEOUT;
        while self.reaper.as_ref().is_some_and(|reaper| !reaper.is_finished()) && Instant::now() < deadline {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

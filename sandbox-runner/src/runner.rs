//! The worker's way to start runs, whichever tier they have.

use std::fs::Permissions;
use std::hash::{BuildHasher, Hash, RandomState};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;

use tempfile::TempDir;

use crate::linux::Server;
use crate::protocol::{Enforcement, Report, RunEnd, SetupFailure, Spec, Tier};
use crate::unconfined;

/// How long a supervisor waits for another run with its reuse key.
const SUPERVISOR_IDLE_TIMEOUT: Duration = Duration::from_millis(250);
const PROBE_TIMEOUT: Duration = Duration::from_secs(30);

/// Starts sandboxes. Dropping it ends every run and waits until they are cleaned up.
#[derive(Debug)]
pub struct Runner {
    // Declared before `work_dir`, so that the runs end before their files go.
    server: Server,
    work_dir: TempDir,
    hasher: RandomState,
}

/// The worker's ends of one new run, in blocking mode.
pub struct RunSockets {
    /// See [`crate::protocol`] for what to say on it.
    pub socket: UnixStream,
    /// Its other end is the tool's descriptor 3.
    pub channel: UnixStream,
}

/// What this host offers on one tier.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Probe {
    pub enforcement: Enforcement,
}

impl Runner {
    /// Starts the runner. `exe` is a program whose `main` begins with [`crate::run_if_asked`].
    pub fn start(exe: &Path) -> io::Result<Self> {
        Self::with_idle_timeout(exe, SUPERVISOR_IDLE_TIMEOUT)
    }

    /// Like [`Self::start`], but supervisors wait for `idle_timeout` to be reused.
    pub fn with_idle_timeout(exe: &Path, idle_timeout: Duration) -> io::Result<Self> {
        let parent = std::env::temp_dir().canonicalize()?;
        let work_dir = tempfile::Builder::new()
            .prefix("toolbus-work-")
            .tempdir_in(parent)?;
        // Without a mount namespace a tool reaches its files by their path, as another user if the
        // worker is root.
        let mode = if rustix::process::geteuid().is_root() {
            0o711
        } else {
            0o700
        };
        std::fs::set_permissions(work_dir.path(), Permissions::from_mode(mode))?;
        Ok(Self {
            server: Server::start(exe, work_dir.path(), idle_timeout)?,
            work_dir,
            hasher: RandomState::new(),
        })
    }

    /// Opens a run that shares nothing with any other.
    ///
    /// For a server, `handed` is its stdin and stdout. For a warm child, it is the descriptors that
    /// arrived on its parent's channel, and then that channel. Other roles have none.
    pub fn open(&self, tier: &Tier, handed: &[BorrowedFd]) -> io::Result<RunSockets> {
        self.open_with_key(tier, handed, None)
    }

    /// Like [`Self::open`], for programs or for the children of one parent. Runs with an equal
    /// `reuse_key` that follow each other closely may share a supervisor and its cgroup, and a
    /// network namespace that none of them has used.
    pub fn open_reusable(
        &self,
        tier: &Tier,
        handed: &[BorrowedFd],
        reuse_key: impl Hash,
    ) -> io::Result<RunSockets> {
        self.open_with_key(
            tier,
            handed,
            (*tier == Tier::Namespaces).then(|| self.hasher.hash_one(reuse_key)),
        )
    }

    /// Returns how many supervisors are waiting to be reused. A supervisor starts to wait a moment
    /// after its run's socket has been closed.
    pub fn idle_supervisors(&self) -> io::Result<usize> {
        self.server.idle_supervisors()
    }

    fn open_with_key(
        &self,
        tier: &Tier,
        handed: &[BorrowedFd],
        reuse_key: Option<u64>,
    ) -> io::Result<RunSockets> {
        let (socket, their_socket) = UnixStream::pair()?;
        let (channel, their_channel) = UnixStream::pair()?;
        match tier {
            Tier::None => {
                let handed = handed
                    .iter()
                    .map(BorrowedFd::try_clone_to_owned)
                    .collect::<io::Result<_>>()?;
                unconfined::start(self.work_dir(), their_socket, their_channel, handed)?;
            }
            _ => self.server.hand_over(
                &[&[their_socket.as_fd(), their_channel.as_fd()], handed].concat(),
                reuse_key,
            )?,
        }
        Ok(RunSockets { socket, channel })
    }

    /// Returns a folder for tools' files, which is removed with the runner even if the worker is
    /// killed. Other users cannot list it but may enter it, so what is put there needs a name that
    /// cannot be guessed.
    pub fn work_dir(&self) -> &Path {
        self.work_dir.path()
    }

    /// Runs `true` in a real sandbox, and blocks until it has ended.
    pub fn probe(&self, tier: &Tier) -> Result<Probe, SetupFailure> {
        let failure = |cause, remedy: &str| SetupFailure::Sandbox {
            cause,
            remedy: remedy.into(),
        };
        let report = self.run_true(tier).map_err(|error| {
            failure(
                format!("the runner did not answer: {error}"),
                "Look for its message on the worker's stderr.",
            )
        })?;
        match report.end {
            RunEnd::Exited(0) => Ok(Probe {
                enforcement: report.enforcement,
            }),
            RunEnd::NotStarted(refusal @ SetupFailure::Sandbox { .. }) => Err(refusal),
            end => Err(failure(
                format!(
                    "`true` ended as {end:?} {:.500}",
                    String::from_utf8_lossy(&report.stderr_tail).trim()
                ),
                "Tools need the system's programs and libraries under /usr, /bin and /lib.",
            )),
        }
    }

    fn run_true(&self, tier: &Tier) -> io::Result<Report> {
        let mut socket = self.open(tier, &[])?.socket;
        socket.set_read_timeout(Some(PROBE_TIMEOUT * 2))?;
        socket.write_all(&Spec::new(tier.clone(), vec!["true".into()], PROBE_TIMEOUT).encode())?;
        let mut answer = Vec::new();
        socket.read_to_end(&mut answer)?;
        Report::decode(&answer)
    }
}

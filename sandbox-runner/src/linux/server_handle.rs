//! The worker's handle on the server process. Nothing here runs inside that process.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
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

use super::{COUNT_IDLE_REQUEST, NO_REUSE_KEY, RUNNER_FLAG, packet};

/// How long a hand-over waits when hundreds of runs are already queued for the server.
const HAND_OVER_TIMEOUT: Duration = Duration::from_secs(1);
const STOP_TIMEOUT: Duration = Duration::from_secs(5);

/// The runner's server process. Dropping this ends every run and waits until they are cleaned up.
#[derive(Debug)]
pub(crate) struct Server {
    exe: PathBuf,
    work_dir: PathBuf,
    idle_timeout: Duration,
    process: Mutex<ServerProcess>,
}

impl Server {
    pub(crate) fn start(exe: &Path, work_dir: &Path, idle_timeout: Duration) -> io::Result<Self> {
        let exe = std::path::absolute(exe)?;
        Ok(Self {
            process: Mutex::new(ServerProcess::spawn(&exe, work_dir, idle_timeout)?),
            exe,
            work_dir: work_dir.into(),
            idle_timeout,
        })
    }

    /// Passes a new run to the server, and restarts the server if it has died. `run` holds the
    /// run's socket, its channel, and then any descriptors that its role needs.
    pub(crate) fn hand_over(&self, run: &[BorrowedFd], reuse_key: Option<u64>) -> io::Result<()> {
        let mut process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
        match process.hand_over(run, reuse_key) {
            Err(error)
                if matches!(
                    error.kind(),
                    ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
                ) =>
            {
                let restarted = ServerProcess::spawn(&self.exe, &self.work_dir, self.idle_timeout)?;
                std::mem::replace(&mut *process, restarted).abandon();
                process.hand_over(run, reuse_key)
            }
            other => other,
        }
    }

    pub(crate) fn idle_supervisors(&self) -> io::Result<usize> {
        let (ours, theirs) = packet::pair()?;
        {
            let process = self.process.lock().unwrap_or_else(PoisonError::into_inner);
            packet::send(&process.requests, COUNT_IDLE_REQUEST, &[theirs.as_fd()])?;
        }
        drop(theirs);
        let mut count = [0; size_of::<usize>()];
        packet::receive_into(&ours, &mut count)?;
        Ok(usize::from_ne_bytes(count))
    }
}

#[derive(Debug)]
struct ServerProcess {
    /// The runner lives as long as this is open. A parent-death signal would instead tie it to the
    /// starting thread.
    requests: OwnedFd,
    reaper: Option<JoinHandle<()>>,
}

impl ServerProcess {
    fn spawn(exe: &Path, work_dir: &Path, idle_timeout: Duration) -> io::Result<Self> {
        let (requests, theirs) = packet::pair()?;
        set_socket_timeout(&requests, Timeout::Send, Some(HAND_OVER_TIMEOUT))?;
        let child = Command::new(exe)
            .arg0("toolbus")
            .arg(RUNNER_FLAG)
            .arg(std::path::absolute(work_dir)?)
            .arg(idle_timeout.as_millis().to_string())
            .env_clear()
            .current_dir("/")
            .stdin(theirs)
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()?;
        // Reap the whole group, because a worker that is PID 1 inherits the supervisors of a runner
        // that was killed.
        let group = Pid::from_child(&child);
        let reap = move || while retry_on_intr(|| waitpgid(group, WaitOptions::empty())).is_ok() {};
        let reaper = thread::Builder::new()
            .name("sandbox-reaper".into())
            .spawn(reap)?;
        Ok(Self {
            requests,
            reaper: Some(reaper),
        })
    }

    fn hand_over(&self, run: &[BorrowedFd], reuse_key: Option<u64>) -> io::Result<()> {
        match reuse_key {
            Some(key) => packet::send(&self.requests, &key.to_ne_bytes(), run),
            None => packet::send(&self.requests, NO_REUSE_KEY, run),
        }
    }

    /// Lets go of a dead runner without waiting for its runs to end.
    fn abandon(mut self) {
        self.reaper = None;
    }
}

impl Drop for ServerProcess {
    fn drop(&mut self) {
        let _ = shutdown(&self.requests, Shutdown::Both);
        let deadline = Instant::now() + STOP_TIMEOUT;
        while self
            .reaper
            .as_ref()
            .is_some_and(|reaper| !reaper.is_finished())
            && Instant::now() < deadline
        {
            thread::sleep(Duration::from_millis(2));
        }
    }
}

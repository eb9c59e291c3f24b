//! The owner's handle on one program that runs under a launcher.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, thread};

use parking_lot::Mutex;
use rustix::io::Errno;
use rustix::process::{Pid, Signal, kill_process};

use crate::error::IoContext;
use crate::launcher::{GUARD_FLAG, ProgramKind};
use crate::{Result, logs, wait};

/// Only a process stuck in the kernel survives `SIGKILL` for this long.
const KILL_TIMEOUT: Duration = Duration::from_secs(30);

/// A program that dies, with all its descendants, when this is dropped or its owner ends.
#[derive(Debug)]
pub struct SupervisedProcess {
    launcher: Mutex<Child>,
    pid: Pid,
    status: Arc<OnceLock<ExitStatus>>,
    name: String,
    log: PathBuf,
}

impl SupervisedProcess {
    /// Starts `program` in a process group of its own, with its output appended to `log`. It
    /// inherits this process's environment without the `TOOLBUS_` variables, and then gets `env`.
    pub fn spawn(
        launcher: &Path,
        program: &Path,
        args: &[String],
        env: &[(String, String)],
        log: &Path,
    ) -> Result<Self> {
        Self::launch(launcher, ProgramKind::Plain, program, log, |command| {
            for (name, _) in
                env::vars_os().filter(|(name, _)| name.as_encoded_bytes().starts_with(b"TOOLBUS_"))
            {
                command.env_remove(name);
            }
            command.args(args).envs(env.iter().cloned());
        })
    }

    /// The program gets the arguments, environment and working directory that `prepare` adds.
    pub(crate) fn launch(
        launcher: &Path,
        kind: ProgramKind,
        program: &Path,
        log: &Path,
        prepare: impl FnOnce(&mut Command),
    ) -> Result<Self> {
        let name = program
            .file_name()
            .unwrap_or(OsStr::new("the program"))
            .to_string_lossy()
            .into_owned();
        let mut command = Command::new(launcher);
        prepare(command.args([GUARD_FLAG, kind.as_arg()]).arg(program));
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(logs::open(log)?);
        let mut child = command.spawn().path_context("start", launcher)?;

        let lines = BufReader::new(child.stdout.take().expect("stdout is piped")).lines();
        let mut reports = lines.map_while(|line| line.ok()?.parse::<i32>().ok());
        let Some(pid) = reports.next().and_then(Pid::from_raw) else {
            let _ = child.kill();
            let _ = child.wait();
            return Err(logs::failure(&name, "could not be started".to_owned(), log));
        };
        let status = Arc::new(OnceLock::new());
        let reported = Arc::clone(&status);
        // The thread ends with the launcher. A launcher that ends without a report was killed, and
        // that kills the program.
        thread::spawn(move || {
            reported.set(ExitStatus::from_raw(
                reports.next().unwrap_or(Signal::KILL.as_raw()),
            ))
        });
        Ok(Self {
            launcher: Mutex::new(child),
            pid,
            status,
            name,
            log: log.to_owned(),
        })
    }

    /// The process id of the program itself.
    pub fn pid(&self) -> u32 {
        self.pid.as_raw_pid().unsigned_abs()
    }

    /// Signals the program but not its descendants. Does nothing if it has ended.
    pub fn signal(&self, signal: Signal) -> Result<()> {
        if self.try_wait().is_some() {
            return Ok(());
        }
        match kill_process(self.pid, signal) {
            Err(Errno::SRCH) => Ok(()),
            sent => sent.context(&format!("signal {}", self.name)),
        }
    }

    /// Returns how the program ended, or `None` while it runs.
    pub fn try_wait(&self) -> Option<ExitStatus> {
        self.status.get().copied()
    }

    /// Returns how the program ended, or `None` if it still runs after `timeout`.
    pub fn wait(&self, timeout: Duration) -> Option<ExitStatus> {
        wait::for_value(timeout, || self.try_wait())
    }

    /// Sends `SIGTERM`, waits up to `grace`, and kills whatever is left of the tree.
    /// Returns how the program ended, or `None` if even `SIGKILL` did not end it.
    pub fn stop(&self, grace: Duration) -> Option<ExitStatus> {
        self.stop_with(Signal::TERM, grace)
    }

    pub(crate) fn stop_with(&self, signal: Signal, grace: Duration) -> Option<ExitStatus> {
        // A stopped process would not act on the first signal.
        if self
            .signal(signal)
            .and_then(|()| self.signal(Signal::CONT))
            .is_ok()
        {
            self.wait(grace);
        }
        self.close_launcher();
        self.wait(KILL_TIMEOUT)
    }

    /// Names the program in errors, for when its executable is only an interpreter.
    pub(crate) fn with_name(mut self, name: &str) -> Self {
        name.clone_into(&mut self.name);
        self
    }

    /// Waits for a program that is meant to end, and fails unless it succeeds.
    pub(crate) fn wait_for_success(self, limit: Duration) -> Result<()> {
        match self.wait(limit) {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(self.failure(format!("failed ({status})"))),
            None => Err(self.failure(format!("did not finish within {limit:?}"))),
        }
    }

    pub(crate) fn failure(&self, problem: String) -> crate::Error {
        logs::failure(&self.name, problem, &self.log)
    }

    /// Closes the pipe and waits for the launcher, which ends once it has reaped the whole tree.
    fn close_launcher(&self) {
        let mut launcher = self.launcher.lock();
        if launcher.stdin.take().is_some() {
            // Resume the launcher in case it was stopped. It has not been reaped yet, so the id is
            // still its own.
            let _ = kill_process(Pid::from_child(&launcher), Signal::CONT);
        }
        if !wait::until(KILL_TIMEOUT, || !matches!(launcher.try_wait(), Ok(None))) {
            tracing::warn!(
                program = self.name,
                pid = self.pid(),
                "a process has survived being killed"
            );
        }
    }
}

impl Drop for SupervisedProcess {
    fn drop(&mut self) {
        self.close_launcher();
    }
}

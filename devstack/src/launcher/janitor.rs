//! Removes the directory once the owner closes the pipe, even if the owner is killed.

use std::fs::{self, File};
use std::io;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use super::JANITOR_FLAG;
use crate::error::IoContext;
use crate::{Result, stack_dir, wait};

const REMOVAL_TIMEOUT: Duration = Duration::from_secs(10);

/// The owner's handle on the janitor process. Dropping it removes the directory.
#[derive(Debug)]
pub(crate) struct Janitor(Child);

impl Janitor {
    /// Starts the janitor. It shares the directory's lock, so that no new owner moves in during the
    /// removal.
    pub(crate) fn spawn(launcher: &Path, dir: &Path, dir_lock: &File) -> Result<Self> {
        let dir_lock = dir_lock
            .try_clone()
            .path_context("share the lock of", dir)?;
        let mut command = Command::new(launcher);
        command
            .arg(JANITOR_FLAG)
            .arg(dir)
            .stdin(Stdio::piped())
            .stdout(dir_lock)
            .stderr(Stdio::null());
        command.spawn().map(Self).path_context("start", launcher)
    }
}

impl Drop for Janitor {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        wait::until(stack_dir::EXIT_TIMEOUT + REMOVAL_TIMEOUT, || {
            !matches!(self.0.try_wait(), Ok(None))
        });
    }
}

pub(super) fn run(dir: &Path) -> io::Result<()> {
    super::detach()?;
    super::wait_for_owner_to_close_pipe();
    stack_dir::wait_for_services_to_exit(dir);
    // The owner's other children are dying too, and may write a last file.
    wait::until(REMOVAL_TIMEOUT, || {
        fs::remove_dir_all(dir).is_ok() || !dir.exists()
    });
    Ok(())
}

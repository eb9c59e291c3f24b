//! Log files, which also tell whether their writers are alive.
//!
//! A log is opened with a shared lock. Every process of a tree inherits that open file as its
//! output, so the lock lasts exactly until the last of them has died, whoever killed it.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::time::Duration;

use crate::error::IoContext;
use crate::{Error, Result, wait};

const TAIL_LINES: usize = 30;
const TAIL_BYTES: u64 = 16 * 1024;

pub(crate) fn open(log: &Path) -> Result<File> {
    let open = || {
        log.parent().map_or(Ok(()), fs::create_dir_all)?;
        let file = File::options()
            .create(true)
            .append(true)
            .mode(0o600)
            .open(log)?;
        file.lock_shared()?;
        io::Result::Ok(file)
    };
    open().path_context("open", log)
}

/// Waits up to `limit` for every process that writes to `log` to exit, and returns whether they
/// did.
pub(crate) fn wait_for_writers(log: &Path, limit: Duration) -> bool {
    File::open(log).map_or(true, |file| wait::until(limit, || file.try_lock().is_ok()))
}

/// Builds an error that shows the end of `log`.
pub(crate) fn failure(program: &str, problem: String, log: &Path) -> Error {
    let tail = tail(log).unwrap_or_else(|error| format!("(unreadable: {error})"));
    Error::Failed {
        program: program.to_owned(),
        problem,
        log: log.to_owned(),
        tail,
    }
}

fn tail(log: &Path) -> io::Result<String> {
    let mut file = File::open(log)?;
    file.seek(SeekFrom::Start(
        file.metadata()?.len().saturating_sub(TAIL_BYTES),
    ))?;
    let mut bytes = Vec::new();
    file.take(TAIL_BYTES).read_to_end(&mut bytes)?;
    let text = String::from_utf8_lossy(&bytes);
    let lines: Vec<_> = text.lines().collect();
    Ok(lines[lines.len().saturating_sub(TAIL_LINES)..].join("\n"))
}

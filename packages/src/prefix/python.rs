//! A plain, trusted Python that is used instead of a tool's own wherever an interpreter has to run
//! outside the sandbox.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use tokio::process::Command;
use walkdir::WalkDir;

use crate::environment_dir::InstallDir;
use crate::{Cache, Error, Lockfile, Progress, Result};

const OLDEST_MINOR: u64 = 8;
const COMPILE_TIMEOUT: Duration = Duration::from_secs(180);
const MAX_SOURCE_BYTES: u64 = 4 << 20;

/// The version of Python 3 in a lock.
#[derive(Clone, Copy)]
pub(super) struct Python {
    minor: u64,
}

impl Python {
    pub fn from_lockfile(lockfile: &Lockfile) -> Result<Self> {
        let mut records = lockfile
            .records()
            .iter()
            .map(|record| &record.package_record);
        let python = records
            .find(|record| record.name.as_normalized() == "python")
            .and_then(|record| {
                let (major, minor) = record.version.as_major_minor()?;
                let build = record.build.to_string();
                let is_plain =
                    build.ends_with("_cpython") || build.ends_with(&format!("_cp3{minor}"));
                (major == 3 && minor >= OLDEST_MINOR && is_plain).then_some(Self { minor })
            });
        python.ok_or_else(|| {
            Error::NoWheels(format!(
                "`pip:` entries need the ordinary build of CPython 3.{OLDEST_MINOR} or later"
            ))
        })
    }

    /// Returns the name in paths such as `bin/python3.12` and `lib/python3.12`.
    pub fn name(self) -> String {
        format!("python3.{}", self.minor)
    }

    /// Returns an interpreter that takes the same wheels and writes the same bytecode, but has no
    /// package that a manifest chose.
    pub async fn trusted_interpreter(self, cache: &Cache) -> Result<PathBuf> {
        let prefix = cache
            .ensure(&[&format!("python=3.{}", self.minor)], Progress::Silent)
            .await?;
        Ok(prefix.join("bin").join(self.name()))
    }

    /// Writes the `.pyc` files that a read-only prefix could not get later. Compiling a module does
    /// not run it.
    pub async fn compile(self, cache: &Cache, install_dir: &Arc<InstallDir>) -> Result<()> {
        let list = install_dir
            .run_blocking(move |install_dir| {
                let list = install_dir.scratch.join("sources");
                let sources = sources(
                    &install_dir.files,
                    &install_dir.files.join("lib").join(self.name()),
                );
                fs::write(&list, sources).map_err(Error::file(&list))?;
                Ok(list)
            })
            .await?;
        let mut command = Command::new(self.trusted_interpreter(cache).await?);
        command
            .args([
                "-I",
                "-S",
                "-B",
                "-X",
                "utf8",
                "-m",
                "compileall",
                "-qq",
                "-i",
            ])
            .arg(list);
        command
            .env_clear()
            .current_dir(&install_dir.scratch)
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        let run = async {
            let mut child = command
                .stdin(install_dir.dir_lock.try_clone()?)
                .kill_on_drop(true)
                .spawn()?;
            // Its status is of no interest: packages often hold templates and Python 2 that do not
            // compile.
            if tokio::time::timeout(COMPILE_TIMEOUT, child.wait())
                .await
                .is_err()
            {
                child.kill().await?;
                return Err(std::io::ErrorKind::TimedOut.into());
            }
            Ok(())
        };
        run.await
            .map_err(|error: std::io::Error| Error::Install(error.into()))
    }
}

/// Lists the Python sources to compile, one path a line, the standard library first. Links are left
/// out, since the compiler would read and write through them. So are packages' tests, which are
/// often half of the work.
fn sources(prefix: &Path, library: &Path) -> Vec<u8> {
    let walk = WalkDir::new(prefix).sort_by_key(|entry| entry.file_name() == "site-packages");
    let entries = walk.into_iter().filter_entry(|entry| {
        let path = entry.path();
        let is_skipped = entry.file_name() == "tests" || path.join("__pycache__").is_symlink();
        library.starts_with(path) && path != library || path.starts_with(library) && !is_skipped
    });
    let mut list = Vec::new();
    for entry in entries
        .flatten()
        .filter(|entry| entry.path().extension() == Some(OsStr::new("py")))
    {
        let path = entry.path().as_os_str().as_bytes();
        let is_one_line = str::from_utf8(path).is_ok_and(|path| !path.contains(char::is_control));
        if is_one_line
            && entry
                .metadata()
                .is_ok_and(|found| found.is_file() && found.len() <= MAX_SOURCE_BYTES)
        {
            list.extend_from_slice(path);
            list.push(b'\n');
        }
    }
    list
}

//! The directory of one tool environment, and the locks that guard it.
//!
//! ```text
//! environments/ID/files/     the prefix or the root, and the only part that a tool sees
//! environments/ID/held       locked by every user, shared; its modification time is the last use
//! environments/ID/ready      written last; holds the path of `files`, so that a moved cache is
//!                            installed again
//! environments/ID/scratch/   the installer's working files
//! ```

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::cache::{run_blocking, wait_for_lock};
use crate::{Result, tree};

pub(crate) const FILES_DIR: &str = "files";
pub(crate) const IN_USE_FILE: &str = "held";
pub(crate) const READY_FILE: &str = "ready";
const SCRATCH_DIR: &str = "scratch";
const MAX_LOCK_ATTEMPTS: usize = 10;

/// The directories and locks of an install in progress. Whatever writes there keeps this alive, so
/// that the lock outlasts the writing.
pub(crate) struct InstallDir {
    pub files: PathBuf,
    pub scratch: PathBuf,
    pub dir_lock: File,
    pub dir: PathBuf,
    _in_use: Arc<InUseLock>,
}

/// Removes an environment's files. The `ready` marker goes first, so that half an environment never
/// counts as installed.
pub(crate) fn clear(dir: &Path) -> io::Result<()> {
    [READY_FILE, FILES_DIR, SCRATCH_DIR]
        .into_iter()
        .try_for_each(|name| tree::remove(&dir.join(name)))
}

impl InstallDir {
    pub fn new(dir: PathBuf, dir_lock: File, in_use: Arc<InUseLock>) -> Self {
        Self {
            files: dir.join(FILES_DIR),
            scratch: dir.join(SCRATCH_DIR),
            dir_lock,
            dir,
            _in_use: in_use,
        }
    }

    pub async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let install_dir = Arc::clone(self);
        run_blocking(move || work(&install_dir)).await
    }

    /// Empties the directory, and creates the folders that an installer writes to.
    pub fn begin(&self) -> io::Result<()> {
        clear(&self.dir)?;
        fs::create_dir(&self.files)?;
        fs::create_dir(&self.scratch)
    }

    /// Makes the installed files readable by every user, and marks the environment as ready.
    pub fn finish(&self) -> io::Result<()> {
        tree::remove(&self.scratch)?;
        tree::make_world_readable(&self.files)?;
        for dir in self.dir.ancestors().take(2) {
            fs::set_permissions(dir, Permissions::from_mode(0o755))?;
        }
        fs::write(self.dir.join(READY_FILE), self.files.as_os_str().as_bytes())
    }
}

/// A shared lock that keeps an environment from being evicted.
#[derive(Debug)]
pub(crate) struct InUseLock(File);

impl InUseLock {
    pub async fn acquire(dir: &Path) -> io::Result<Self> {
        for _ in 0..MAX_LOCK_ATTEMPTS {
            let file = match fs::create_dir_all(dir).and_then(|()| open_in_use_file(dir)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => file?,
            };
            wait_for_lock(|| file.try_lock_shared()).await?;
            if is_still_linked(&file, dir) {
                file.set_modified(SystemTime::now())?;
                return Ok(Self(file));
            }
        }
        Err(io::Error::other("it was evicted again and again"))
    }
}

impl Drop for InUseLock {
    fn drop(&mut self) {
        let _ = self.0.set_modified(SystemTime::now());
        // Closing is not enough while a child that another thread has forked still shares the
        // descriptor.
        let _ = self.0.unlock();
    }
}

pub(crate) fn open_in_use_file(dir: &Path) -> io::Result<File> {
    File::options()
        .create(true)
        .truncate(false)
        .write(true)
        .mode(0o600)
        .open(dir.join(IN_USE_FILE))
}

/// Returns whether the open file is still the one in `dir`. Eviction removes the file that it has
/// locked, and a lock on a removed file protects nothing.
pub(crate) fn is_still_linked(in_use_file: &File, dir: &Path) -> bool {
    match (in_use_file.metadata(), fs::metadata(dir.join(IN_USE_FILE))) {
        (Ok(opened), Ok(named)) => opened.ino() == named.ino(),
        _ => false,
    }
}

//! Installs a tool's environment once, and holds it while it is in use.
//!
//! ```text
//! environments/ID/files/     the prefix or the root, and the only part that a tool sees
//! environments/ID/held       locked by every user, shared; its modification time is the last use
//! environments/ID/ready      written last; holds the path of `files`, so that a moved cache is installed again
//! environments/ID/scratch/   the installer's working files
//! ```

use std::fs::{self, File, Permissions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use crate::cache::{lock_dir, run_blocking, wait_for_lock};
use crate::{Cache, DialRule, Error, PinnedEnvironment, Result, prefix, tree};

pub(crate) const FILES_DIR: &str = "files";
pub(crate) const IN_USE_FILE: &str = "held";
pub(crate) const READY_FILE: &str = "ready";
pub(crate) const SCRATCH_DIR: &str = "scratch";
const MAX_LOCK_ATTEMPTS: usize = 10;

/// Installed files, which callers must not change. They are not evicted while this lives.
#[derive(Debug)]
pub struct Environment {
    pub kind: EnvironmentKind,
    pub path: PathBuf,
    pub env: Vec<(String, String)>,
    _in_use: Arc<InUseLock>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EnvironmentKind {
    /// To be mounted read-only at its own path, with its `bin` first on `PATH`.
    Prefix,
    /// To become the sandbox's read-only root.
    Root,
}

/// The directories and locks of an install in progress. Whatever writes there keeps this alive, so
/// that the lock outlasts the writing.
pub(crate) struct InstallDir {
    pub files: PathBuf,
    pub scratch: PathBuf,
    pub dir_lock: File,
    dir: PathBuf,
    _in_use: Arc<InUseLock>,
}

impl Cache {
    /// Installs `pinned` unless it is installed already, in which case it needs no network.
    pub async fn ensure_environment(
        &self,
        pinned: &PinnedEnvironment,
        may_dial: &DialRule,
    ) -> Result<Environment> {
        let dir = self.path().join("environments").join(pinned.id());
        let path = dir.join(FILES_DIR);
        let hold = Arc::new(InUseLock::acquire(&dir).await.map_err(Error::file(&dir))?);
        if !is_ready(&dir).await {
            let turn = lock_dir(&dir).await?;
            if !is_ready(&dir).await {
                let site = InstallDir {
                    files: path.clone(),
                    scratch: dir.join(SCRATCH_DIR),
                    dir_lock: turn,
                    dir,
                    _in_use: hold.clone(),
                };
                // Install in a separate task, so that the next caller benefits from an install that
                // this one gave up waiting for.
                let task = tokio::spawn(install(
                    self.clone(),
                    pinned.clone(),
                    Arc::new(site),
                    may_dial.clone(),
                ));
                task.await.map_err(|error| Error::Install(error.into()))??;
            }
        }
        let (kind, env) = match pinned {
            PinnedEnvironment::Packages(_) => {
                let path = path.clone();
                (
                    EnvironmentKind::Prefix,
                    run_blocking(move || Ok(prefix::variables(&path))).await?,
                )
            }
            PinnedEnvironment::Image(image) => (EnvironmentKind::Root, image.env()),
            PinnedEnvironment::ImageArchive(archive) => (EnvironmentKind::Root, archive.env()),
        };
        Ok(Environment {
            kind,
            path,
            env,
            _in_use: hold,
        })
    }
}

async fn is_ready(dir: &Path) -> bool {
    let files = dir.join(FILES_DIR);
    tokio::fs::read(dir.join(READY_FILE))
        .await
        .is_ok_and(|path| path == files.as_os_str().as_bytes())
        && files.is_dir()
}

async fn install(
    cache: Cache,
    pinned: PinnedEnvironment,
    site: Arc<InstallDir>,
    may_dial: DialRule,
) -> Result<()> {
    site.run_blocking(|site| site.begin().map_err(Error::file(&site.dir)))
        .await?;
    let built = match pinned {
        PinnedEnvironment::Packages(packages) => packages.install(&cache, &site).await,
        PinnedEnvironment::Image(image) => image.install(&site, &may_dial).await,
        PinnedEnvironment::ImageArchive(archive) => {
            site.run_blocking(move |site| archive.install(site)).await
        }
    };
    site.run_blocking(|site| {
        built
            .and_then(|()| site.finish().map_err(Error::file(&site.dir)))
            .inspect_err(|_| {
                // What cannot be removed now is removed by the next install or by eviction.
                let _ = clear(&site.dir);
            })
    })
    .await
}

/// Removes an environment's files. The `ready` marker goes first, so that half an environment never
/// counts as installed.
pub(crate) fn clear(dir: &Path) -> io::Result<()> {
    [READY_FILE, FILES_DIR, SCRATCH_DIR]
        .into_iter()
        .try_for_each(|name| tree::remove(&dir.join(name)))
}

impl InstallDir {
    pub async fn run_blocking<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let site = Arc::clone(self);
        run_blocking(move || work(&site)).await
    }

    fn begin(&self) -> io::Result<()> {
        clear(&self.dir)?;
        fs::create_dir(&self.files)?;
        fs::create_dir(&self.scratch)
    }

    fn finish(&self) -> io::Result<()> {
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
struct InUseLock(File);

impl InUseLock {
    async fn acquire(dir: &Path) -> io::Result<Self> {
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
pub(crate) fn is_still_linked(held: &File, dir: &Path) -> bool {
    matches!((held.metadata(), fs::metadata(dir.join(IN_USE_FILE))), (Ok(ours), Ok(named)) if ours.ino() == named.ino())
}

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

use crate::cache::{blocking, take_turn, wait_for_lock};
use crate::{Cache, DialRule, Error, Pinned, Result, prefix, tree};

pub(crate) const FILES: &str = "files";
pub(crate) const HELD: &str = "held";
pub(crate) const READY: &str = "ready";
pub(crate) const SCRATCH: &str = "scratch";
const HOLD_ATTEMPTS: usize = 10;

/// Installed files, which callers must not change. They are not evicted while this lives.
#[derive(Debug)]
pub struct Environment {
    pub kind: EnvironmentKind,
    pub path: PathBuf,
    pub env: Vec<(String, String)>,
    _hold: Arc<Hold>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum EnvironmentKind {
    /// To be mounted read-only at its own path, with its `bin` first on `PATH`.
    Prefix,
    /// To become the sandbox's read-only root.
    Root,
}

/// The directories and locks of an install in progress. Whatever writes there keeps this alive, so that the lock outlasts the writing.
pub(crate) struct Site {
    pub files: PathBuf,
    pub scratch: PathBuf,
    pub turn: File,
    dir: PathBuf,
    _hold: Arc<Hold>,
}

impl Cache {
    /// Installs `pinned` unless it is installed already, in which case it needs no network.
    pub async fn environment(&self, pinned: &Pinned, may_dial: &DialRule) -> Result<Environment> {
        let dir = self.path().join("environments").join(pinned.id());
        let path = dir.join(FILES);
        let hold = Arc::new(Hold::take(&dir).await.map_err(Error::file(&dir))?);
        if !is_ready(&dir).await {
            let turn = take_turn(&dir).await?;
            if !is_ready(&dir).await {
                let site = Site { files: path.clone(), scratch: dir.join(SCRATCH), turn, dir, _hold: hold.clone() };
                // Install in a separate task, so that the next caller benefits from an install that this one gave up waiting for.
                let task = tokio::spawn(install(self.clone(), pinned.clone(), Arc::new(site), may_dial.clone()));
                task.await.map_err(|error| Error::Install(error.into()))??;
            }
        }
        let (kind, env) = match pinned {
            Pinned::Packages(_) => {
                let path = path.clone();
                (EnvironmentKind::Prefix, blocking(move || Ok(prefix::variables(&path))).await?)
            }
            Pinned::Image(image) => (EnvironmentKind::Root, image.env()),
            Pinned::ImageArchive(archive) => (EnvironmentKind::Root, archive.env()),
        };
        Ok(Environment { kind, path, env, _hold: hold })
    }
}

async fn is_ready(dir: &Path) -> bool {
    let files = dir.join(FILES);
    tokio::fs::read(dir.join(READY)).await.is_ok_and(|path| path == files.as_os_str().as_bytes()) && files.is_dir()
}

async fn install(cache: Cache, pinned: Pinned, site: Arc<Site>, may_dial: DialRule) -> Result<()> {
    site.work(|site| site.begin().map_err(Error::file(&site.dir))).await?;
    let built = match pinned {
        Pinned::Packages(packages) => packages.install(&cache, &site).await,
        Pinned::Image(image) => image.install(&site, &may_dial).await,
        Pinned::ImageArchive(archive) => site.work(move |site| archive.install(site)).await,
    };
    site.work(|site| {
        built.and_then(|()| site.finish().map_err(Error::file(&site.dir))).inspect_err(|_| {
            // What cannot be removed now is removed by the next install or by eviction.
            let _ = clear(&site.dir);
        })
    })
    .await
}

/// Removes an environment's files. The `ready` marker goes first, so that half an environment never counts as installed.
pub(crate) fn clear(dir: &Path) -> io::Result<()> {
    [READY, FILES, SCRATCH].into_iter().try_for_each(|name| tree::remove(&dir.join(name)))
}

impl Site {
    pub async fn work<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let site = Arc::clone(self);
        blocking(move || work(&site)).await
    }

    fn begin(&self) -> io::Result<()> {
        clear(&self.dir)?;
        fs::create_dir(&self.files)?;
        fs::create_dir(&self.scratch)
    }

    fn finish(&self) -> io::Result<()> {
        tree::remove(&self.scratch)?;
        tree::open_to_all(&self.files)?;
        for dir in self.dir.ancestors().take(2) {
            fs::set_permissions(dir, Permissions::from_mode(0o755))?;
        }
        fs::write(self.dir.join(READY), self.files.as_os_str().as_bytes())
    }
}

/// A shared lock that keeps an environment from being evicted.
#[derive(Debug)]
struct Hold(File);

impl Hold {
    async fn take(dir: &Path) -> io::Result<Self> {
        for _ in 0..HOLD_ATTEMPTS {
            let file = match fs::create_dir_all(dir).and_then(|()| open_held(dir)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                file => file?,
            };
            wait_for_lock(|| file.try_lock_shared()).await?;
            if is_current(&file, dir) {
                file.set_modified(SystemTime::now())?;
                return Ok(Self(file));
            }
        }
        Err(io::Error::other("it was evicted again and again"))
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let _ = self.0.set_modified(SystemTime::now());
        // Closing is not enough while a child that another thread has forked still shares the descriptor.
        let _ = self.0.unlock();
    }
}

pub(crate) fn open_held(dir: &Path) -> io::Result<File> {
    File::options().create(true).truncate(false).write(true).mode(0o600).open(dir.join(HELD))
}

/// Returns whether the open file is still the one in `dir`. Eviction removes the file that it has locked, and a lock on a removed file protects nothing.
pub(crate) fn is_current(held: &File, dir: &Path) -> bool {
    matches!((held.metadata(), fs::metadata(dir.join(HELD))), (Ok(ours), Ok(named)) if ours.ino() == named.ino())
}

//! The cache's layout, and how processes take turns to change it.
//!
//! ```text
//! environments/   one folder for each tool environment, until it is evicted
//! index/          the channel's package index
//! locks/          what each request resolved to the first time
//! packages/       unpacked packages, shared between prefixes and environments through hard links
//! prefixes/       one installed prefix for each lock, never evicted
//! scratch/        working files of requests that are being pinned
//! ```

use std::env;
use std::fs::{self, File, TryLockError};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use futures::future::BoxFuture;
use rattler::package_cache::PackageCache;

use crate::lockfile::short_digest;
use crate::{Error, Lockfile, Progress, Result, install, resolve};

pub(crate) const DIR_LOCK_FILE: &str = ".turn";
const SYSTEM_CACHE_DIR: &str = "/var/cache/toolbus";
const LOCK_WAIT_TIMEOUT: Duration = Duration::from_secs(30 * 60);

/// A directory of installed packages that any number of processes may share.
///
/// The methods that resolve or install return boxed futures, so that their code is generated once,
/// in this crate, and not again in every crate that calls them.
#[derive(Clone, Debug)]
pub struct Cache {
    root: PathBuf,
}

impl Cache {
    /// `$TOOLBUS_CACHE_DIR`, else `$XDG_CACHE_HOME/toolbus`, else `~/.cache/toolbus`.
    /// A user without a home gets `.cache/toolbus` in the working directory.
    pub fn per_user() -> Self {
        let variable = |name| {
            env::var_os(name)
                .filter(|value| !value.is_empty())
                .map(PathBuf::from)
        };
        Self::at(variable("TOOLBUS_CACHE_DIR").unwrap_or_else(|| {
            variable("XDG_CACHE_HOME")
                .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache"))
                .join("toolbus")
        }))
    }

    /// Like [`Self::per_user`], for a root process whose tools run as another user and see the
    /// host's own paths. That user usually cannot enter root's home folder.
    pub fn for_other_users() -> Self {
        let own = Self::per_user();
        let is_closed = |folder: &Path| {
            folder
                .metadata()
                .is_ok_and(|found| found.mode() & 0o001 == 0)
        };
        let is_chosen = env::var_os("TOOLBUS_CACHE_DIR").is_some_and(|value| !value.is_empty());
        if !is_chosen && own.root.ancestors().any(is_closed) {
            Self::at(SYSTEM_CACHE_DIR)
        } else {
            own
        }
    }

    pub fn at(path: impl AsRef<Path>) -> Self {
        let path = path.as_ref();
        Self {
            root: std::path::absolute(path)
                .unwrap_or_else(|_| path.to_owned())
                .components()
                .collect(),
        }
    }

    pub fn path(&self) -> &Path {
        &self.root
    }

    /// Returns a prefix that satisfies `specs`. Needs the network only the first time.
    pub async fn ensure(&self, specs: &[&str], progress: Progress) -> Result<PathBuf> {
        self.install(&self.pin(specs).await?, progress).await
    }

    /// Returns what `specs` resolved to the first time this cache was asked.
    pub async fn pin(&self, specs: &[&str]) -> Result<Lockfile> {
        let mut request: Vec<_> = specs.iter().map(|&spec| spec.to_owned()).collect();
        request.sort();
        request.push(resolve::platform()?.to_string());
        let path = self
            .root
            .join("locks")
            .join(short_digest(request.into_iter()))
            .with_extension("json");
        // An unreadable lockfile is harmless: the request is resolved again.
        if let Ok(Some(lockfile)) = Lockfile::read(&path) {
            return Ok(lockfile);
        }
        let _dir_lock = lock_dir(&self.root.join("locks")).await?;
        if let Ok(Some(lockfile)) = Lockfile::read(&path) {
            return Ok(lockfile);
        }
        let lockfile = self.resolve(specs).await?;
        lockfile.write(&path)?;
        Ok(lockfile)
    }

    /// Asks the channel for the newest packages that satisfy `specs`.
    pub fn resolve<'a>(&'a self, specs: &'a [&str]) -> BoxFuture<'a, Result<Lockfile>> {
        Box::pin(async move {
            resolve::resolve(
                specs,
                &self.root.join("index"),
                PackageCache::new(self.root.join("packages")),
            )
            .await
        })
    }

    /// Installs `lockfile` unless it is installed already, and returns its prefix, which callers
    /// must not change.
    pub fn install<'a>(
        &'a self,
        lockfile: &'a Lockfile,
        progress: Progress,
    ) -> BoxFuture<'a, Result<PathBuf>> {
        Box::pin(async move {
            let prefix = self.root.join("prefixes").join(lockfile.id());
            if install::is_installed(&prefix).await {
                return Ok(prefix);
            }
            let dir_lock = lock_dir(&self.root.join("prefixes")).await?;
            let lockfile = lockfile.clone();
            let packages_dir = self.root.join("packages");
            // Install in a separate task: a caller that gives up must not release the directory's
            // lock while files are still being written.
            let task = tokio::spawn(async move {
                let _dir_lock = dir_lock;
                if !install::is_installed(&prefix).await {
                    install::install(&lockfile, &prefix, &packages_dir, progress).await?;
                }
                Ok(prefix)
            });
            task.await.map_err(|error| Error::Install(error.into()))?
        })
    }
}

/// Takes the exclusive lock on `dir`. It is released when the file is closed, however its holder
/// ends.
pub(crate) async fn lock_dir(dir: &Path) -> Result<File> {
    let file = fs::create_dir_all(dir)
        .and_then(|()| File::create(dir.join(DIR_LOCK_FILE)))
        .map_err(Error::file(dir))?;
    wait_for_lock(|| file.try_lock())
        .await
        .map_err(Error::file(dir))?;
    Ok(file)
}

pub(crate) async fn wait_for_lock(
    try_lock: impl Fn() -> Result<(), TryLockError>,
) -> io::Result<()> {
    let deadline = Instant::now() + LOCK_WAIT_TIMEOUT;
    loop {
        match try_lock() {
            Err(TryLockError::WouldBlock) if Instant::now() < deadline => {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            outcome => return Ok(outcome?),
        }
    }
}

pub(crate) async fn run_blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work)
        .await
        .map_err(|error| Error::Install(error.into()))?
}

//! Installs a tool's environment once, and holds it while it is in use.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use futures::future::BoxFuture;

use crate::cache::{lock_dir, run_blocking};
use crate::environment_dir::{FILES_DIR, InUseLock, InstallDir, READY_FILE, clear};
use crate::{Cache, DialRule, Error, PinnedEnvironment, Result, prefix};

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

impl Cache {
    /// Installs `pinned` unless it is installed already, in which case it needs no network.
    pub fn ensure_environment<'a>(
        &'a self,
        pinned: &'a PinnedEnvironment,
        may_dial: &'a DialRule,
    ) -> BoxFuture<'a, Result<Environment>> {
        Box::pin(async move {
            let dir = self.path().join("environments").join(pinned.id());
            let path = dir.join(FILES_DIR);
            let in_use = Arc::new(InUseLock::acquire(&dir).await.map_err(Error::file(&dir))?);
            if !is_ready(&dir).await {
                let dir_lock = lock_dir(&dir).await?;
                if !is_ready(&dir).await {
                    let install_dir = InstallDir::new(dir, dir_lock, in_use.clone());
                    // Install in a separate task, so that the next caller benefits from an install
                    // that this one gave up waiting for.
                    let task = tokio::spawn(install(
                        self.clone(),
                        pinned.clone(),
                        Arc::new(install_dir),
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
                _in_use: in_use,
            })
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
    install_dir: Arc<InstallDir>,
    may_dial: DialRule,
) -> Result<()> {
    install_dir
        .run_blocking(|install_dir| install_dir.begin().map_err(Error::file(&install_dir.dir)))
        .await?;
    let built = match pinned {
        PinnedEnvironment::Packages(packages) => packages.install(&cache, &install_dir).await,
        PinnedEnvironment::Image(image) => image.install(&install_dir, &may_dial).await,
        PinnedEnvironment::ImageArchive(archive) => {
            install_dir
                .run_blocking(move |install_dir| archive.install(install_dir))
                .await
        }
    };
    install_dir
        .run_blocking(|install_dir| {
            built
                .and_then(|()| install_dir.finish().map_err(Error::file(&install_dir.dir)))
                .inspect_err(|_| {
                    // What cannot be removed now is removed by the next install or by eviction.
                    let _ = clear(&install_dir.dir);
                })
        })
        .await
}

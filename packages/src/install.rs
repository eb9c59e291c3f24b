//! Builds a prefix from a lock.
//!
//! A prefix cannot be built elsewhere and renamed, because its path is patched into its files. So
//! it is built in place, and counts as installed only once its marker is written. Without the
//! marker it is thrown away.

use std::io;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use rattler::install::{ExternalSymlinkPolicy, IndicatifReporter, Installer};
use rattler::package_cache::PackageCache;
use tokio::fs;

use crate::{Error, Lockfile, Result, channel};

/// This file holds the prefix's own path, so that a cache that was moved is installed again.
const MARKER: &str = ".installed";
const CONCURRENT_DOWNLOADS: usize = 8;
/// Keeps the open files well below the common limit of 1,024.
const CONCURRENT_FILE_OPERATIONS: usize = 32;

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub enum Progress {
    /// Drawn on standard error, if that is a terminal.
    Bar,
    Silent,
}

pub(crate) async fn is_installed(prefix: &Path) -> bool {
    fs::read(prefix.join(MARKER))
        .await
        .is_ok_and(|path| path == prefix.as_os_str().as_bytes())
}

/// The caller must be the only one installing into this cache.
pub(crate) async fn install(
    lockfile: &Lockfile,
    prefix: &Path,
    packages_dir: &Path,
    progress: Progress,
) -> Result<()> {
    link(
        lockfile,
        prefix,
        packages_dir,
        progress,
        ExternalSymlinkPolicy::Warn,
    )
    .await?;
    fs::write(prefix.join(MARKER), prefix.as_os_str().as_bytes())
        .await
        .map_err(Error::file(prefix))
}

/// Like [`install`], but does not write the marker.
pub(crate) async fn link(
    lockfile: &Lockfile,
    prefix: &Path,
    packages_dir: &Path,
    progress: Progress,
    links_out: ExternalSymlinkPolicy,
) -> Result<()> {
    let packages = lockfile.records().len();
    tracing::info!(packages, prefix = %prefix.display(), "installing packages");
    if prefix.exists() {
        fs::remove_dir_all(prefix)
            .await
            .map_err(Error::file(prefix))?;
    }
    remove_partial_downloads(packages_dir)
        .await
        .map_err(Error::file(packages_dir))?;

    let mut installer = Installer::new()
        .with_download_client(channel::client().map_err(|error| Error::Install(error.into()))?)
        .with_package_cache(PackageCache::new(packages_dir))
        .with_max_concurrent_requests(CONCURRENT_DOWNLOADS)
        .with_io_concurrency_limit(CONCURRENT_FILE_OPERATIONS)
        .with_external_symlink_policy(links_out)
        .with_execute_link_scripts(false);
    if progress == Progress::Bar {
        installer.set_reporter(IndicatifReporter::builder().clear_when_done(true).finish());
    }
    installer
        .install(prefix, lockfile.records().to_vec())
        .await
        .map_err(|error| Error::Install(error.into()))?;
    Ok(())
}

/// A package is unpacked into a hidden directory and then renamed, so a killed installer leaves
/// those behind.
async fn remove_partial_downloads(packages_dir: &Path) -> io::Result<()> {
    fs::create_dir_all(packages_dir).await?;
    let mut entries = fs::read_dir(packages_dir).await?;
    while let Some(entry) = entries.next_entry().await? {
        if entry.file_name().as_bytes().starts_with(b".") && entry.file_type().await?.is_dir() {
            fs::remove_dir_all(entry.path()).await?;
        }
    }
    Ok(())
}

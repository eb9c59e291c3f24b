//! What a manifest asks for, and the exact files that it meant at registration.

use std::fs;
use std::path::Path;

use futures::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tempfile::TempDir;

use crate::cache::run_blocking;
use crate::{Cache, DialRule, Error, PinnedArchive, PinnedImage, PinnedPackages, Result, evict};

/// What a manifest asks for.
#[derive(Clone, Copy, Debug)]
pub enum EnvironmentSpec<'a> {
    /// Entries such as `python=3.12` and `pip:six==1.16.0`.
    Packages(&'a [String]),
    /// `[host[:port]/]name[:tag][@digest]`.
    Image(&'a str),
    /// A `docker save` or OCI layout tarball. The caller decides which paths may be read.
    ImageArchive(&'a Path),
}

/// The exact files of an environment. This is stored as JSON and read by later releases: a field
/// may be added with a default, but never renamed.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum PinnedEnvironment {
    Packages(PinnedPackages),
    Image(PinnedImage),
    ImageArchive(PinnedArchive),
}

impl PinnedEnvironment {
    /// Returns a hexadecimal id that is the same for the same files.
    pub fn id(&self) -> String {
        match self {
            Self::Packages(packages) => packages.id(),
            Self::Image(image) => image.id(),
            Self::ImageArchive(archive) => archive.id(),
        }
    }

    /// Returns one readable line for each package or image.
    pub fn summary(&self) -> Vec<String> {
        match self {
            Self::Packages(packages) => packages.summary(),
            Self::Image(image) => vec![image.to_string()],
            Self::ImageArchive(archive) => vec![archive.to_string()],
        }
    }
}

impl Cache {
    /// Resolves `spec` to exact files. It runs no code of any package that the spec names.
    pub fn pin_environment<'a>(
        &'a self,
        spec: EnvironmentSpec<'a>,
        may_dial: &'a DialRule,
    ) -> BoxFuture<'a, Result<PinnedEnvironment>> {
        Box::pin(async move {
            match spec {
                EnvironmentSpec::Packages(entries) => PinnedPackages::pin(self, entries)
                    .await
                    .map(PinnedEnvironment::Packages),
                EnvironmentSpec::Image(reference) => PinnedImage::pin(reference, may_dial)
                    .await
                    .map(PinnedEnvironment::Image),
                EnvironmentSpec::ImageArchive(path) => {
                    let path = path.to_owned();
                    let scratch = self.scratch_dir().await?;
                    run_blocking(move || PinnedArchive::pin(path, scratch.path()))
                        .await
                        .map(PinnedEnvironment::ImageArchive)
                }
            }
        })
    }

    pub(crate) async fn scratch_dir(&self) -> Result<TempDir> {
        let dir = self.path().join("scratch");
        run_blocking(move || {
            evict::remove_abandoned_scratch(&dir);
            fs::create_dir_all(&dir)
                .and_then(|()| tempfile::tempdir_in(&dir))
                .map_err(Error::file(&dir))
        })
        .await
    }
}

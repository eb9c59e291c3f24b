//! Container images, from a registry or an archive, unpacked into one folder without a container
//! runtime.

mod archive;
mod credentials;
mod dial;
mod layer;
mod manifest;
mod reference;
mod registry;
mod tarball;

use std::fmt;
use std::fs::File;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use self::archive::PinnedArchive;
pub use self::dial::DialRule;
use self::manifest::{Config, Document, MAX_NESTING, Manifest};
use self::reference::{Digest, Reference, Repository};
use self::registry::Registry;
use self::tarball::UnpackBudget;
use crate::environment_dir::InstallDir;
use crate::lockfile::short_digest;
use crate::{Error, Result};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PinnedImage {
    repository: Repository,
    /// The digest of the manifest for one platform, never that of an index.
    digest: Digest,
    config: Config,
}

impl PinnedImage {
    pub(crate) async fn pin(reference: &str, may_dial: &DialRule) -> Result<Self> {
        let Reference {
            repository,
            tag,
            digest,
        } = Reference::parse(reference)?;
        let mut registry = Registry::new(&repository, may_dial).await?;
        let (digest, manifest) = find_manifest(&mut registry, &tag, digest).await?;
        let config = Config::parse(&registry.small_blob(&manifest.config).await?)?;
        config.check_platform()?;
        Ok(Self {
            repository,
            digest,
            config,
        })
    }

    pub(crate) async fn install(
        &self,
        install_dir: &Arc<InstallDir>,
        may_dial: &DialRule,
    ) -> Result<()> {
        self.config.check_platform()?;
        tracing::info!(image = %self, "fetching an image");
        let mut registry = Registry::new(&self.repository, may_dial).await?;
        let (_, manifest) = find_manifest(&mut registry, "", Some(self.digest.clone())).await?;
        let mut budget = UnpackBudget::default();
        for layer in &manifest.layers {
            // Download to a file, so that nothing is unpacked before its digest is known to be
            // right.
            let path = install_dir.scratch.join("layer");
            registry.download(layer, &path).await?;
            let apply = move |install_dir: &InstallDir| {
                layer::apply(
                    File::open(&path).map_err(Error::file(&path))?,
                    &install_dir.files,
                    &mut budget,
                )?;
                Ok(budget)
            };
            budget = install_dir.run_blocking(apply).await?;
        }
        Ok(())
    }

    pub(crate) fn id(&self) -> String {
        short_digest(["image".to_owned(), self.digest.to_string()].into_iter())
    }

    pub(crate) fn env(&self) -> Vec<(String, String)> {
        self.config.env.clone()
    }
}

impl fmt::Display for PinnedImage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.repository, self.digest)
    }
}

/// Follows indexes to this platform's manifest. The tag counts only where there is no digest.
async fn find_manifest(
    registry: &mut Registry,
    tag: &str,
    mut digest: Option<Digest>,
) -> Result<(Digest, Manifest)> {
    for _ in 0..MAX_NESTING {
        let json = registry
            .manifest(digest.as_ref().map_or(tag, Digest::as_str))
            .await?;
        let found = Digest::of(&json);
        if let Some(digest) = &digest {
            digest.check(&found)?;
        }
        match Document::parse(&json)? {
            Document::Manifest(manifest) => return Ok((found, manifest)),
            Document::Index(chosen) => digest = Some(chosen),
        }
    }
    Err(Error::bad_image("its indexes are nested too deeply"))
}

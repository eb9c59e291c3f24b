//! Images in a file, as `docker save` writes them or in the OCI layout.
//! The file is hashed in the same pass that unpacks it, so what is checked is what is used.

use std::fmt;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use rattler_digest::{HashingReader, Sha256};
use serde::{Deserialize, Serialize};

use super::layer;
use super::manifest::{self, Config, Document, MAX_DOCUMENT_BYTES, MAX_LAYERS, MAX_NESTING};
use super::reference::Digest;
use super::tarball::UnpackBudget;
use crate::environment_dir::InstallDir;
use crate::lockfile::short_digest;
use crate::{Error, Result, tree};

const MAX_SAVED_IMAGES: usize = 64;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PinnedArchive {
    path: PathBuf,
    /// The digest of the whole file.
    digest: Digest,
    config: Config,
}

impl PinnedArchive {
    pub(crate) fn pin(path: PathBuf, scratch: &Path) -> Result<Self> {
        if !path.is_absolute() || path.to_str().is_none() {
            return Err(Error::bad_image(
                "the path of an archive must be absolute, and in UTF-8",
            ));
        }
        let digest = unpack(&path, scratch, None)?;
        let Image { config, layers } = Image::find(scratch)?;
        layers
            .iter()
            .try_for_each(|layer| open(scratch, layer).map(drop))?;
        Ok(Self {
            path,
            digest,
            config,
        })
    }

    pub(crate) fn install(&self, install_dir: &InstallDir) -> Result<()> {
        self.config.check_platform()?;
        tracing::info!(image = %self, "unpacking an image");
        unpack(&self.path, &install_dir.scratch, Some(&self.digest))?;
        let mut budget = UnpackBudget::default();
        let layers = Image::find(&install_dir.scratch)?.layers;
        layers.iter().try_for_each(|name| {
            layer::apply(
                open(&install_dir.scratch, name)?,
                &install_dir.files,
                &mut budget,
            )
        })
    }

    /// Returns the archive's path, for a caller that limits which paths may be read.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn id(&self) -> String {
        short_digest(
            [
                "archive".to_owned(),
                self.digest.to_string(),
                self.config.platform.clone(),
            ]
            .into_iter(),
        )
    }

    pub(crate) fn env(&self) -> Vec<(String, String)> {
        self.config.env.clone()
    }
}

impl fmt::Display for PinnedArchive {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.path.display(), self.digest)
    }
}

/// An archive is unpacked like a layer: it may hold links too, and deserves no more trust.
fn unpack(path: &Path, dir: &Path, expected: Option<&Digest>) -> Result<Digest> {
    let refuse = |reason: &str| Error::BadImage(format!("{} {reason}", path.display()));
    match fs::metadata(path) {
        Ok(found) if !found.is_file() => return Err(refuse("is not a file")),
        Ok(found) if found.len() > tree::MAX_BYTES => return Err(refuse("is too large")),
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            return Err(refuse("does not exist"));
        }
        _ => {}
    }
    let mut file = HashingReader::<_, Sha256>::new(
        File::open(path)
            .map_err(Error::file(path))?
            .take(tree::MAX_BYTES),
    );
    let unpacked = layer::apply(&mut file, dir, &mut UnpackBudget::default());
    io::copy(&mut file, &mut io::sink()).map_err(Error::file(path))?;
    let digest = Digest::from(file.finalize().1);
    if expected.is_some_and(|expected| *expected != digest) {
        return Err(refuse("has changed since the tool was registered"));
    }
    match unpacked {
        // The reason is left out: it would quote a file that may be anything.
        Err(Error::BadImage(_)) => {
            Err(refuse("is not a well-formed tar archive within the limits"))
        }
        unpacked => unpacked.map(|()| digest),
    }
}

struct Image {
    config: Config,
    layers: Vec<String>,
}

impl Image {
    fn find(dir: &Path) -> Result<Self> {
        // Docker writes both since version 25, but its index may list platforms that it has not
        // saved.
        if tree::symlink_metadata(&dir.join("manifest.json"))
            .map_err(Error::file(dir))?
            .is_some()
        {
            Self::from_docker_save(dir)
        } else {
            Self::from_oci_layout(dir)
        }
    }

    fn from_docker_save(dir: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "PascalCase")]
        struct Saved {
            config: String,
            layers: Vec<String>,
        }
        let saved: Vec<Saved> = manifest::parse(&read(dir, "manifest.json")?, "manifest.json")?;
        if saved.len() > MAX_SAVED_IMAGES {
            return Err(manifest::several_images_error());
        }
        let mut chosen = None;
        for Saved { config, layers } in saved {
            let config = Config::parse(&read(dir, &config)?)?;
            if layers.len() > MAX_LAYERS {
                return Err(Error::BadImage(format!(
                    "it has more than {MAX_LAYERS} layers"
                )));
            }
            if config.check_platform().is_ok() && chosen.replace(Self { config, layers }).is_some()
            {
                return Err(manifest::several_images_error());
            }
        }
        chosen.ok_or_else(manifest::no_build_error)
    }

    fn from_oci_layout(dir: &Path) -> Result<Self> {
        let blob = |digest: &Digest| format!("blobs/{}", digest.as_str().replace(':', "/"));
        let mut name = "index.json".to_owned();
        for _ in 0..MAX_NESTING {
            match Document::parse(&read(dir, &name)?)? {
                Document::Index(chosen) => name = blob(&chosen),
                Document::Manifest(manifest) => {
                    let config = Config::parse(&read(dir, &blob(&manifest.config.digest))?)?;
                    config.check_platform()?;
                    return Ok(Self {
                        config,
                        layers: manifest
                            .layers
                            .iter()
                            .map(|layer| blob(&layer.digest))
                            .collect(),
                    });
                }
            }
        }
        Err(Error::bad_image("its indexes are nested too deeply"))
    }
}

fn open(dir: &Path, name: &str) -> Result<File> {
    match tree::resolve(dir, Path::new(name)) {
        Ok(path) if path.is_file() => File::open(&path).map_err(Error::file(&path)),
        _ => Err(Error::BadImage(format!(
            "the archive has no `{name:.200}`; write it with `docker save`"
        ))),
    }
}

fn read(dir: &Path, name: &str) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    open(dir, name)?
        .take(MAX_DOCUMENT_BYTES)
        .read_to_end(&mut bytes)
        .map_err(Error::file(dir))?;
    Ok(bytes)
}

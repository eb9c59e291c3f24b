//! The JSON that describes an image. Docker's and OCI's agree in every field read here, so
//! documents are told apart by their shape and not by their media type.

use std::collections::BTreeMap;
use std::env::consts::ARCH;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::reference::Digest;
use crate::{Error, Result, tree};

pub(super) const MAX_DOCUMENT_BYTES: u64 = 4 << 20;
pub(super) const MAX_LAYERS: usize = 256;
pub(super) const MAX_NESTING: usize = 4;
const MAX_ENV_BYTES: usize = 64 << 10;

pub(super) enum Document {
    Manifest(Manifest),
    /// An index, reduced to the digest of its entry for this platform.
    Index(Digest),
}

pub(super) struct Manifest {
    pub config: Descriptor,
    pub layers: Vec<Descriptor>,
}

#[derive(Deserialize)]
pub(super) struct Descriptor {
    pub digest: Digest,
    pub size: u64,
    platform: Option<Platform>,
}

#[derive(Deserialize)]
struct Platform {
    os: String,
    architecture: String,
    variant: Option<String>,
}

impl Document {
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        match parse(json, "manifest")? {
            Fields {
                manifests: Some(entries),
                config: None,
                ..
            } => choose_for_platform(&entries).map(Self::Index),
            Fields {
                manifests: None,
                config: Some(config),
                layers: Some(layers),
            } => {
                let size = layers
                    .iter()
                    .map(|layer| layer.size)
                    .fold(0, u64::saturating_add);
                if layers.len() > MAX_LAYERS || size > tree::MAX_BYTES {
                    let max_gib = tree::MAX_BYTES >> 30;
                    return Err(Error::BadImage(format!(
                        "it has more than {MAX_LAYERS} layers or {max_gib} GiB"
                    )));
                }
                Ok(Self::Manifest(Manifest { config, layers }))
            }
            _ => Err(Error::bad_image(
                "its manifest is neither Docker's schema 2 nor OCI's",
            )),
        }
    }
}

fn choose_for_platform(entries: &[Descriptor]) -> Result<Digest> {
    let ours = entries.iter().filter_map(|entry| {
        let platform = entry.platform.as_ref()?;
        (platform.os == "linux" && platform.architecture == architecture())
            .then_some((&platform.variant, entry))
    });
    // The lowest variant runs on the most processors.
    if let Some((_, entry)) = ours.min_by_key(|(variant, _)| *variant) {
        return Ok(entry.digest.clone());
    }
    let mut unlabelled = entries
        .iter()
        .filter(|entry| entry.platform.is_none())
        .map(|entry| &entry.digest);
    match unlabelled.next() {
        Some(first) if unlabelled.all(|other| other == first) => Ok(first.clone()),
        Some(_) => Err(several_images_error()),
        None => Err(no_build_error()),
    }
}

/// The part of an image's configuration that is used.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Config {
    /// The operating system and the architecture, as in `linux/amd64`.
    pub platform: String,
    pub env: Vec<(String, String)>,
}

impl Config {
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Fields {
            os: String,
            architecture: String,
            config: Option<Process>,
        }
        #[derive(Deserialize)]
        struct Process {
            #[serde(rename = "Env")]
            env: Option<Vec<String>>,
        }
        let Fields {
            os,
            architecture,
            config,
        } = parse(json, "configuration")?;
        let lines = config.and_then(|process| process.env).unwrap_or_default();
        if lines.iter().map(String::len).sum::<usize>() > MAX_ENV_BYTES {
            return Err(Error::BadImage(format!(
                "its variables take more than {} KiB",
                MAX_ENV_BYTES >> 10
            )));
        }
        let env: BTreeMap<_, _> = (lines.iter().filter(|line| !line.contains('\0')))
            .filter_map(|line| line.split_once('=').filter(|(name, _)| !name.is_empty()))
            .map(|(name, value)| (name.to_owned(), value.to_owned()))
            .collect();
        Ok(Self {
            platform: format!("{os}/{architecture}"),
            env: env.into_iter().collect(),
        })
    }

    pub fn check_platform(&self) -> Result<()> {
        if self.platform.strip_prefix("linux/") == Some(architecture()) {
            return Ok(());
        }
        Err(Error::BadImage(format!(
            "it is for {:.40}, not linux/{}",
            self.platform,
            architecture()
        )))
    }
}

pub(super) fn parse<T: DeserializeOwned>(json: &[u8], what: &str) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| Error::BadImage(format!("its {what} is malformed: {error}")))
}

pub(super) fn several_images_error() -> Error {
    Error::bad_image("it holds several images, and must hold one")
}

pub(super) fn no_build_error() -> Error {
    Error::BadImage(format!("it has no build for linux/{}", architecture()))
}

fn architecture() -> &'static str {
    match ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        "powerpc64" => "ppc64le",
        other => other,
    }
}

//! The names of images and of their parts, checked well enough to go into an address or a path as
//! they are.

use std::fmt;

use rattler_digest::{Sha256, Sha256Hash, compute_bytes_digest};
use serde::{Deserialize, Serialize};
use url::Url;

use crate::{Error, Result};

pub(super) const DOCKER_HUB: &str = "docker.io";
const MAX_NAME_BYTES: usize = 255;
const MAX_TAG_BYTES: usize = 128;

pub(super) struct Reference {
    pub repository: Repository,
    pub tag: String,
    pub digest: Option<Digest>,
}

impl Reference {
    pub fn parse(text: &str) -> Result<Self> {
        let (rest, digest) = match text.split_once('@') {
            Some((rest, digest)) => (
                rest,
                Some(Digest::try_from(digest.to_owned()).map_err(Error::BadImage)?),
            ),
            None => (text, None),
        };
        let (name, tag) = rest
            .rsplit_once(':')
            .filter(|(_, tag)| !tag.contains('/'))
            .unwrap_or((rest, "latest"));
        let is_word = |c: char| c.is_ascii_alphanumeric() || c == '_';
        if tag.len() > MAX_TAG_BYTES
            || !tag.starts_with(is_word)
            || !tag.chars().all(|c| is_word(c) || ".-".contains(c))
        {
            return Err(Error::BadImage(malformed()));
        }
        Ok(Self {
            repository: name.to_owned().try_into().map_err(Error::BadImage)?,
            tag: tag.to_owned(),
            digest,
        })
    }
}

fn malformed() -> String {
    "write it as `host[:port]/name[:tag][@digest]`, with the name in lower case".to_owned()
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Repository {
    /// The host, with its port if one was given.
    pub host: String,
    pub name: String,
}

impl TryFrom<String> for Repository {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let with_host = text
            .split_once('/')
            .filter(|(first, _)| first.contains(['.', ':']) || *first == "localhost");
        let (host, name) = with_host.unwrap_or((DOCKER_HUB, &text));
        let is_edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
        let is_part = |part: &str| {
            part.starts_with(is_edge)
                && part.ends_with(is_edge)
                && part.chars().all(|c| is_edge(c) || "._-".contains(c))
        };
        let is_host = host
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || ".-:[]".contains(c))
            && Url::parse(&format!("https://{host}")).is_ok();
        if text.len() > MAX_NAME_BYTES || !is_host || !name.split('/').all(is_part) {
            return Err(malformed());
        }
        let host = canonical_host(host);
        let name = if host == DOCKER_HUB && !name.contains('/') {
            format!("library/{name}")
        } else {
            name.to_owned()
        };
        Ok(Self { host, name })
    }
}

pub(super) fn canonical_host(host: &str) -> String {
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.to_owned(),
        other => other.to_owned(),
    }
}

impl From<Repository> for String {
    fn from(repository: Repository) -> Self {
        repository.to_string()
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.host, self.name)
    }
}

/// `sha256:HEX`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Digest(String);

impl Digest {
    pub fn of(bytes: &[u8]) -> Self {
        compute_bytes_digest::<Sha256>(bytes).into()
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn check(&self, found: &Self) -> Result<()> {
        if self == found {
            Ok(())
        } else {
            Err(Error::BadImage(format!(
                "the registry sent {found} for {self}"
            )))
        }
    }
}

impl From<Sha256Hash> for Digest {
    fn from(hash: Sha256Hash) -> Self {
        Self(format!("sha256:{}", hex::encode(hash)))
    }
}

impl TryFrom<String> for Digest {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        match text.strip_prefix("sha256:") {
            Some(hex)
                if hex.len() == 64 && hex.chars().all(|c| matches!(c, '0'..='9' | 'a'..='f')) =>
            {
                Ok(Self(text))
            }
            _ => Err("a digest is `sha256:` and 64 hexadecimal digits".to_owned()),
        }
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

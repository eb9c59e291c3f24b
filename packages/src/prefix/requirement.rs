//! The two kinds of line that reach a requirements file. Both are written afresh from their parsed
//! parts, because that format also has options, addresses and paths.

use std::fmt;

use pep440_rs::{Version, VersionSpecifiers};
use serde::{Deserialize, Serialize};

const FILE_ENDINGS: [&str; 7] = [".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz"];

/// `NAME[extras][specifier][; marker]`.
pub(super) struct Requirement {
    pub name: String,
    extras: Vec<String>,
    versions: VersionSpecifiers,
    marker: Option<String>,
}

impl Requirement {
    pub fn parse(text: &str) -> Option<Self> {
        let (text, marker) = match text.split_once(';') {
            Some((text, marker)) => (text.trim(), Some(marker.trim())),
            None => (text.trim(), None),
        };
        // With no hyphen, `#` or line break, a marker cannot start an option or another line.
        let is_marker_char = |c: char| c.is_ascii_alphanumeric() || " _.'\"<>=!~()*".contains(c);
        if marker.is_some_and(|marker| !marker.chars().all(is_marker_char)) {
            return None;
        }
        let (name, rest) = text.split_at(text.find(|c| !is_name_char(c)).unwrap_or(text.len()));
        if FILE_ENDINGS.iter().any(|ending| name.ends_with(ending)) {
            return None;
        }
        let (extras, versions) = match rest.trim_start().strip_prefix('[') {
            Some(rest) => {
                let (extras, versions) = rest.split_once(']')?;
                (
                    extras
                        .split(',')
                        .map(|extra| normalize(extra.trim()))
                        .collect::<Option<_>>()?,
                    versions,
                )
            }
            None => (Vec::new(), rest),
        };
        Some(Self {
            name: normalize(name)?,
            extras,
            versions: versions.trim().parse().ok()?,
            marker: marker.map(str::to_owned),
        })
    }
}

impl fmt::Display for Requirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)?;
        if !self.extras.is_empty() {
            write!(f, "[{}]", self.extras.join(","))?;
        }
        self.versions.fmt(f)?;
        self.marker
            .iter()
            .try_for_each(|marker| write!(f, " ; {marker}"))
    }
}

/// `NAME==VERSION --hash=sha256:HEX ...`: one release, and the files that may stand for it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(super) struct Wheel {
    pub name: String,
    pub version: Version,
    hashes: Vec<String>,
}

impl Wheel {
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split_whitespace();
        let (name, version) = words.next()?.split_once("==")?;
        let hash = |word: &str| {
            let hex = word.strip_prefix("--hash=sha256:")?;
            (hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()))
                .then(|| hex.to_owned())
        };
        let mut hashes = words
            .map(hash)
            .collect::<Option<Vec<_>>>()
            .filter(|hashes| !hashes.is_empty())?;
        hashes.sort();
        Some(Self {
            name: normalize(name)?,
            version: version.parse().ok()?,
            hashes,
        })
    }
}

impl TryFrom<String> for Wheel {
    type Error = String;

    fn try_from(line: String) -> Result<Self, String> {
        Self::parse(&line)
            .ok_or_else(|| format!("`{line}` is not a release with its SHA-256 hashes"))
    }
}

impl From<Wheel> for String {
    fn from(wheel: Wheel) -> Self {
        let release = format!("{}=={}", wheel.name, wheel.version);
        wheel
            .hashes
            .iter()
            .fold(release, |line, hash| line + " --hash=sha256:" + hash)
    }
}

/// Returns the normalised spelling of a name (PEP 503), or `None` if it is not a valid name.
pub(super) fn normalize(name: &str) -> Option<String> {
    let is_edge = |c: char| c.is_ascii_alphanumeric();
    let words = name.split(['-', '_', '.']).filter(|word| !word.is_empty());
    (name.starts_with(is_edge) && name.ends_with(is_edge) && name.chars().all(is_name_char))
        .then(|| words.collect::<Vec<_>>().join("-").to_ascii_lowercase())
}

fn is_name_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '-' | '_' | '.')
}

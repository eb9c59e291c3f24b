//! The exact packages that a request resolved to.

use std::io::{self, Write};
use std::path::Path;

use rattler_conda_types::RepoDataRecord;
use rattler_digest::{Sha256, compute_bytes_digest};
use serde::{Deserialize, Serialize};

use crate::{Error, Result, channel};

/// Exact versions, builds and checksums. Installing the same lock always gives the same files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Vec<RepoDataRecord>", into = "Vec<RepoDataRecord>")]
pub struct Lockfile {
    records: Vec<RepoDataRecord>,
}

impl Lockfile {
    /// Reads what [`Lockfile::write`] wrote, or returns `None` if there is no such file.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        match std::fs::read(path) {
            Ok(json) => serde_json::from_slice(&json).map_err(io::Error::from),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        }
        .map_err(Error::file(path))
    }

    /// Replaces the file in one step, so that no reader sees half of it.
    pub fn write(&self, path: &Path) -> Result<()> {
        let write = || {
            let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
            file.write_all(&serde_json::to_vec_pretty(self)?)?;
            file.as_file().sync_all()?;
            file.persist(path)?;
            Ok(())
        };
        write().map_err(Error::file(path))
    }

    pub fn version_of(&self, package: &str) -> Option<String> {
        let mut records = self.records.iter().map(|record| &record.package_record);
        records
            .find(|record| record.name.as_normalized() == package)
            .map(|record| record.version.to_string())
    }

    pub(crate) fn records(&self) -> &[RepoDataRecord] {
        &self.records
    }

    /// Returns an id that is the same for any two lockfiles of the same files.
    pub(crate) fn id(&self) -> String {
        short_digest(self.records.iter().map(|record| {
            format!(
                "{} {}",
                record.url,
                record
                    .package_record
                    .sha256
                    .map(hex::encode)
                    .unwrap_or_default()
            )
        }))
    }
}

impl TryFrom<Vec<RepoDataRecord>> for Lockfile {
    type Error = Error;

    fn try_from(mut records: Vec<RepoDataRecord>) -> Result<Self> {
        let channel = channel::conda_forge().base_url;
        if let Some(foreign) = records
            .iter()
            .find(|record| !record.url.as_str().starts_with(channel.as_str()))
        {
            let spec = foreign.package_record.name.as_normalized().to_owned();
            return Err(Error::BadSpec {
                spec,
                reason: "it does not come from conda-forge".to_owned(),
            });
        }
        records.sort_by(|a, b| a.package_record.name.cmp(&b.package_record.name));
        Ok(Self { records })
    }
}

impl From<Lockfile> for Vec<RepoDataRecord> {
    fn from(lock: Lockfile) -> Self {
        lock.records
    }
}

/// Hashes `lines`. The digest is short, because it is part of a prefix's path, which is patched
/// into binaries that have room for 255 bytes.
pub(crate) fn short_digest(lines: impl Iterator<Item = String>) -> String {
    let text = lines.collect::<Vec<_>>().join("\n");
    hex::encode(&compute_bytes_digest::<Sha256>(text)[..12])
}

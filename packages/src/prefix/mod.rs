//! A tool's prefix: conda-forge packages, with wheels and npm packages on top. Never starts a
//! program from it. Even its Python would run what packages have put in `.pth` files.

mod installer;
mod npm;
mod python;
mod requirement;
mod uv;
mod wheels;

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;

use rattler::install::ExternalSymlinkPolicy;
use serde::{Deserialize, Serialize};

pub(crate) use self::npm::NODE;
use self::python::Python;
use self::requirement::{Requirement, Wheel};
use crate::cache::lock_dir;
use crate::environment_dir::InstallDir;
use crate::lockfile::short_digest;
use crate::{Cache, Error, Lockfile, Progress, Result, install, resolve, tree};

pub const DEFAULT_PYTHON: &str = "python=3.12";
const MAX_ENTRIES: usize = 200;
const MAX_ENTRY_BYTES: usize = 200;
const MAX_VARIABLE_FILES: usize = 64;
const MAX_VARIABLE_FILE_BYTES: u64 = 8 << 10;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PinnedPackages {
    conda: Lockfile,
    wheels: Vec<Wheel>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    npm: Option<npm::NpmLockfile>,
}

impl PinnedPackages {
    pub(crate) async fn pin(cache: &Cache, entries: &[String]) -> Result<Self> {
        let Entries {
            specs,
            requirements,
            modules,
        } = parse(entries)?;
        let conda = cache.resolve(&specs).await?;
        let sizes = conda
            .records()
            .iter()
            .filter_map(|record| record.package_record.size);
        if sizes.fold(0, u64::saturating_add) > tree::MAX_BYTES {
            return Err(Error::Unsatisfiable(format!(
                "they come to more than {} GiB",
                tree::MAX_BYTES >> 30
            )));
        }
        let wheels = if requirements.is_empty() {
            Vec::new()
        } else {
            uv::lock(cache, &conda, &requirements).await?
        };
        let npm = if modules.is_empty() {
            None
        } else {
            Some(npm::lock(cache, modules).await?)
        };
        Ok(Self { conda, wheels, npm })
    }

    pub(crate) async fn install(&self, cache: &Cache, install_dir: &Arc<InstallDir>) -> Result<()> {
        let platform = resolve::platform()?.to_string();
        let mut subdirs = self
            .conda
            .records()
            .iter()
            .map(|record| &record.package_record.subdir);
        if let Some(other) = subdirs.find(|&subdir| *subdir != platform && subdir != "noarch") {
            return Err(Error::UnsupportedSystem(
                format!("they were locked for {other}, not {platform}").into(),
            ));
        }

        let dir_lock = lock_dir(&cache.path().join("prefixes")).await?;
        let packages_dir = cache.path().join("packages");
        install::link(
            &self.conda,
            &install_dir.files,
            &packages_dir,
            Progress::Silent,
            ExternalSymlinkPolicy::Deny,
        )
        .await?;
        drop(dir_lock);

        if !self.wheels.is_empty() {
            wheels::install(
                cache,
                Python::from_lockfile(&self.conda)?,
                &self.wheels,
                install_dir,
            )
            .await?;
        }
        if let Some(locked) = &self.npm {
            locked.install(cache, install_dir).await?;
        }
        if let Ok(python) = Python::from_lockfile(&self.conda)
            && let Err(error) = python.compile(cache, install_dir).await
        {
            tracing::warn!(
                error = error.message_with_causes(),
                "some Python modules were not compiled, and will load more slowly"
            );
        }
        Ok(())
    }

    pub(crate) fn id(&self) -> String {
        short_digest(
            [self.conda.id()]
                .into_iter()
                .chain(self.wheels.iter().cloned().map(String::from))
                .chain(self.npm.iter().map(npm::NpmLockfile::text)),
        )
    }

    pub(crate) fn summary(&self) -> Vec<String> {
        let conda = self
            .conda
            .records()
            .iter()
            .map(|record| &record.package_record);
        conda
            .map(|record| format!("{}={}", record.name.as_normalized(), record.version))
            .chain(
                self.wheels
                    .iter()
                    .map(|wheel| format!("pip:{}=={}", wheel.name, wheel.version)),
            )
            .chain(self.npm.iter().flat_map(npm::NpmLockfile::summary))
            .collect()
    }
}

struct Entries<'a> {
    specs: Vec<&'a str>,
    requirements: Vec<Requirement>,
    /// Each npm package with its range.
    modules: BTreeMap<String, String>,
}

pub(crate) fn name_in(entry: &str) -> Option<String> {
    if let Some(text) = entry.strip_prefix("pip:") {
        Some(Requirement::parse(text)?.name)
    } else if let Some(text) = entry.strip_prefix("npm:") {
        Some(npm::parse(text)?.0)
    } else {
        let spec = resolve::parse(entry).ok()?;
        Some(spec.name.as_exact()?.as_normalized().to_owned())
    }
}

fn parse(entries: &[String]) -> Result<Entries<'_>> {
    if entries.is_empty() || entries.len() > MAX_ENTRIES {
        return Err(Error::Unsatisfiable(format!(
            "name between 1 and {MAX_ENTRIES} packages"
        )));
    }
    let mut specs = Vec::new();
    let mut requirements = Vec::new();
    let mut has_python = false;
    let mut modules = BTreeMap::new();
    let mut has_node = false;
    for entry in entries.iter().map(|entry| entry.trim()) {
        let refuse = |reason: &str| Error::BadSpec {
            spec: entry[..entry.floor_char_boundary(MAX_ENTRY_BYTES)].to_owned(),
            reason: reason.to_owned(),
        };
        if entry.len() > MAX_ENTRY_BYTES {
            return Err(refuse("it is too long"));
        } else if let Some(text) = entry.strip_prefix("pip:") {
            requirements.push(Requirement::parse(text).ok_or_else(|| {
                refuse(
                    "give a name, extras and versions, as in `pip:name[extra]>=1.2`, \
                     and no address, path or option",
                )
            })?);
        } else if let Some(text) = entry.strip_prefix("npm:") {
            let wrong = || {
                refuse(
                    "give a name and a version or a range, as in `npm:@scope/name@1.2`, \
                     and no address or path",
                )
            };
            modules.extend([npm::parse(text).ok_or_else(wrong)?]);
        } else {
            let spec = resolve::parse(entry)?;
            let name = spec
                .name
                .as_exact()
                .ok_or_else(|| refuse("give one name"))?
                .as_normalized();
            has_python = has_python || name == "python";
            has_node = has_node || name == "nodejs";
            specs.push(entry);
        }
    }
    if !requirements.is_empty() && !has_python {
        specs.push(DEFAULT_PYTHON);
    }
    if !modules.is_empty() && !has_node {
        specs.push(npm::NODE);
    }
    Ok(Entries {
        specs,
        requirements,
        modules,
    })
}

/// Returns `CONDA_PREFIX`, and the variables that packages declare as plain JSON. Activation
/// scripts are not run.
pub(crate) fn variables(prefix: &Path) -> Vec<(String, String)> {
    let listing = tree::resolve(prefix, Path::new("etc/conda/env_vars.d")).and_then(fs::read_dir);
    let mut files: Vec<_> = (listing.into_iter().flatten().flatten())
        .filter(|file| {
            file.metadata()
                .is_ok_and(|found| found.is_file() && found.len() <= MAX_VARIABLE_FILE_BYTES)
        })
        .map(|file| file.path())
        .collect();
    files.sort();
    let mut variables: BTreeMap<String, String> = (files.iter().take(MAX_VARIABLE_FILES))
        .filter_map(|file| {
            serde_json::from_slice::<BTreeMap<String, String>>(&fs::read(file).ok()?).ok()
        })
        .flatten()
        .filter(|(name, value)| {
            !name.is_empty() && !name.contains(['=', '\0']) && !value.contains('\0')
        })
        .collect();
    variables.insert(
        "CONDA_PREFIX".to_owned(),
        prefix.to_string_lossy().into_owned(),
    );
    if prefix.join(npm::MODULES).is_dir() {
        variables.insert(
            "NODE_PATH".to_owned(),
            prefix.join(npm::MODULES).to_string_lossy().into_owned(),
        );
    }
    variables.into_iter().collect()
}

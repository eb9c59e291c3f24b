//! Runs `npm`, from conda-forge, to lock and unpack packages of the registry. Never lets it run a
//! package's scripts.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::{fs, io};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::process::Command;

use super::installer::{self, RESOLVE_TIMEOUT, UNPACK_TIMEOUT, run};
use crate::environment_dir::InstallDir;
use crate::{Cache, Error, Progress, Result, tree};

/// The default Node.js for tools, which also provides the `npm` that installs packages.
pub(crate) const NODE: &str = "nodejs=26";
pub(super) const MODULES: &str = "node_modules";
const LOCK_FILE: &str = "package-lock.json";
const MAX_LOCK_BYTES: usize = 8 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct NpmLockfile {
    wanted: BTreeMap<String, String>,
    /// npm's own file: a version and a hash for each package, and no address.
    lock: Value,
}

/// Parses a name and its range. It refuses anything that npm would read as a path, an address, a
/// repository or an option.
pub(super) fn parse(text: &str) -> Option<(String, String)> {
    let (name, range) = text
        .trim()
        .rsplit_once('@')
        .filter(|(name, _)| !name.is_empty())
        .unwrap_or((text.trim(), "latest"));
    let is_part = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part
                .chars()
                .all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    let is_name = name.strip_prefix('@').map_or(is_part(name), |scoped| {
        scoped
            .split_once('/')
            .is_some_and(|(scope, own)| is_part(scope) && is_part(own))
    });
    let is_file = range.starts_with('.')
        || [".tgz", ".tar", ".gz"]
            .iter()
            .any(|end| range.to_lowercase().ends_with(end));
    let is_range = !range.is_empty()
        && range
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-+.^~<>=*| ".contains(c));
    (is_name && is_range && !is_file).then(|| (name.to_owned(), range.to_owned()))
}

pub(super) async fn lock(cache: &Cache, wanted: BTreeMap<String, String>) -> Result<NpmLockfile> {
    let scratch = cache.scratch_dir().await?;
    let dir = scratch.path();
    let mut command = npm(cache, &wanted, dir).await?;
    command
        .args(["install", "--package-lock-only"])
        .stdin(Stdio::null());
    run(command, dir, RESOLVE_TIMEOUT, Error::WheelIndex).await?;
    let text = tokio::fs::read(dir.join(LOCK_FILE))
        .await
        .map_err(Error::file(dir))?;
    let lock = serde_json::from_slice(&text)
        .ok()
        .filter(|_| text.len() <= MAX_LOCK_BYTES);
    let locked = NpmLockfile {
        wanted,
        lock: lock.ok_or_else(|| Error::NoNpmPackages("it needs too many".into()))?,
    };
    let is_foreign = |entry: &Value| {
        entry["link"] == true || (entry["integrity"].is_null() && entry["inBundle"] != true)
    };
    if let Some((name, _)) = locked.packages().find(|(_, entry)| is_foreign(entry)) {
        return Err(Error::NoNpmPackages(format!(
            "{name} does not come from the registry"
        )));
    }
    Ok(locked)
}

impl NpmLockfile {
    fn packages(&self) -> impl Iterator<Item = (&str, &Value)> {
        let all = self.lock["packages"]
            .as_object()
            .into_iter()
            .flatten()
            .filter(|(path, _)| !path.is_empty());
        all.map(|(path, entry)| (path.rsplit("node_modules/").next().unwrap_or(path), entry))
    }

    pub(super) fn text(&self) -> String {
        self.lock.to_string()
    }

    pub(super) fn summary(&self) -> impl Iterator<Item = String> {
        self.packages().map(|(name, entry)| {
            format!(
                "npm:{name}@{}",
                entry["version"].as_str().unwrap_or_default()
            )
        })
    }

    pub(super) async fn install(&self, cache: &Cache, install_dir: &Arc<InstallDir>) -> Result<()> {
        let mut command = npm(cache, &self.wanted, &install_dir.scratch).await?;
        tokio::fs::write(install_dir.scratch.join(LOCK_FILE), self.text())
            .await
            .map_err(Error::file(&install_dir.scratch))?;
        // With the directory's lock file as its stdin, an `npm` that outlives a killed worker keeps
        // the next installer waiting.
        command.arg("ci").stdin(
            install_dir
                .dir_lock
                .try_clone()
                .map_err(Error::file(&install_dir.scratch))?,
        );
        run(
            command,
            &install_dir.scratch,
            UNPACK_TIMEOUT,
            Error::Install,
        )
        .await?;
        let programs = self.programs();
        install_dir
            .run_blocking(move |install_dir| {
                move_into_prefix(&install_dir.scratch, &install_dir.files, &programs)
                    .map_err(Error::file(&install_dir.files))
            })
            .await
    }

    /// Returns each name to put on the `PATH`, and the program that it starts. As with `npx`, a
    /// package's name starts its only program.
    fn programs(&self) -> Vec<(String, String)> {
        let mut programs = Vec::new();
        for name in self.wanted.keys() {
            let own = self.lock["packages"][format!("{MODULES}/{name}")]["bin"]
                .as_object()
                .into_iter()
                .flatten();
            let own: Vec<_> = own
                .map(|(program, _)| program.clone())
                .filter(|program| !program.contains('/'))
                .collect();
            if let [only] = &own[..] {
                programs.push((
                    name.rsplit('/').next().unwrap_or(name).to_owned(),
                    only.clone(),
                ));
            }
            programs.extend(own.into_iter().map(|program| (program.clone(), program)));
        }
        programs
    }
}

fn move_into_prefix(stage: &Path, prefix: &Path, programs: &[(String, String)]) -> io::Result<()> {
    let modules = prefix.join(MODULES);
    tree::remove(&modules)?;
    fs::rename(stage.join(MODULES), &modules)?;
    for (name, program) in programs {
        let link = tree::resolve_no_follow(prefix, &Path::new("bin").join(name))?;
        if tree::symlink_metadata(&link)?.is_none() {
            symlink(modules.join(".bin").join(program), link)?;
        }
    }
    Ok(())
}

/// Builds an `npm` command that writes only in `dir`, its cache included.
async fn npm(cache: &Cache, wanted: &BTreeMap<String, String>, dir: &Path) -> Result<Command> {
    let package = json!({"name": "tool", "private": true, "dependencies": wanted});
    tokio::fs::write(dir.join("package.json"), package.to_string())
        .await
        .map_err(Error::file(dir))?;
    let bin: PathBuf = cache.ensure(&[NODE], Progress::Silent).await?.join("bin");
    let mut command = installer::command(bin.join("node"), dir);
    command
        .env("PATH", &bin)
        .env("NODE_USE_SYSTEM_CA", "1")
        .arg(bin.join("npm"));
    command.args([
        "--ignore-scripts",
        "--allow-git=none",
        "--allow-remote=none",
        "--allow-file=none",
        "--allow-directory=none",
    ]);
    command.args([
        "--omit-lockfile-registry-resolved",
        "--no-audit",
        "--no-fund",
        "--no-update-notifier",
        "--loglevel=error",
    ]);
    command.args(["--cache=cache", "--logs-max=0"]);
    Ok(command)
}

#[cfg(test)]
mod tests {
    use super::parse;

    #[test]
    fn only_a_name_and_a_range_are_taken() {
        for (text, name, range) in [
            ("a", "a", "latest"),
            ("@s/a.js", "@s/a.js", "latest"),
            ("@s/a@>=1 <2", "@s/a", ">=1 <2"),
        ] {
            assert_eq!(parse(text), Some((name.into(), range.into())));
        }
        for text in [
            "",
            "@",
            "-g",
            "../a",
            "owner/repo",
            "a@owner/repo",
            "a@file:b",
            "a@https://b",
            "a@..",
            "a@b.tgz",
            "a@",
        ] {
            assert_eq!(parse(text), None, "{text}");
        }
    }
}

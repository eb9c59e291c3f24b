//! Runs `uv`, from conda-forge, to lock and unpack wheels. Never lets it build a source
//! distribution.

use std::collections::BTreeMap;
use std::path::Path;
use std::process::Stdio;

use pep440_rs::Version;
use tokio::fs;
use tokio::process::Command;

use super::installer::{self, RESOLVE_TIMEOUT, UNPACK_TIMEOUT, run};
use super::python::Python;
use super::requirement::{self, Requirement, Wheel};
use crate::environment_dir::InstallDir;
use crate::required::SDK_NAME;
use crate::{Cache, Error, Lockfile, Progress, Result};

const MAX_WHEELS: usize = 1000;

/// Resolves the wheels that `requirements` need on top of `conda`.
pub(super) async fn lock(
    cache: &Cache,
    conda: &Lockfile,
    requirements: &[Requirement],
) -> Result<Vec<Wheel>> {
    let python = Python::from_lockfile(conda)?;
    let scratch = cache.scratch_dir().await?;
    let dir = scratch.path();
    let provided = provided_by(conda);
    write(
        dir,
        "wanted.in",
        requirements.iter().map(Requirement::to_string),
    )
    .await?;
    write(
        dir,
        "conda.in",
        provided
            .iter()
            .map(|(name, version)| format!("{name}=={version}")),
    )
    .await?;

    // A wheel may depend on toolbus, which never comes from an index.
    let never_needed = format!("{SDK_NAME} ; sys_platform == 'never'");
    write(dir, "overrides.in", [never_needed].into_iter()).await?;

    let mut command = uv(cache, python, dir, "compile").await?;
    command.args([
        "--override",
        "overrides.in",
        "wanted.in",
        "--constraint",
        "conda.in",
        "--output-file",
        "locked.txt",
    ]);
    command
        .args(["--generate-hashes", "--no-header", "--no-annotate"])
        .stdin(Stdio::null());
    command.args(
        conda
            .version_of("python")
            .map(|version| format!("--python-version={version}")),
    );
    run(command, dir, RESOLVE_TIMEOUT, Error::WheelIndex).await?;

    let locked = fs::read_to_string(dir.join("locked.txt"))
        .await
        .map_err(Error::file(dir))?
        .replace("\\\n", " ");
    let lines = locked.lines().filter(|line| !line.trim().is_empty());
    let wheels = lines.map(|line| Wheel::try_from(line.to_owned()).map_err(Error::NoWheels));
    let mut wheels = wheels.collect::<Result<Vec<_>>>()?;
    wheels.retain(|wheel| !provided.contains_key(&wheel.name));
    if wheels.len() > MAX_WHEELS {
        return Err(Error::NoWheels(format!("it needs more than {MAX_WHEELS}")));
    }
    Ok(wheels)
}

/// Unpacks `wheels` into the empty prefix `stage`, whose scripts will name the trusted interpreter.
pub(super) async fn unpack(
    cache: &Cache,
    python: Python,
    wheels: &[Wheel],
    install_dir: &InstallDir,
    stage: &Path,
) -> Result<()> {
    write(
        &install_dir.scratch,
        "locked.txt",
        wheels.iter().cloned().map(String::from),
    )
    .await?;
    let mut command = uv(cache, python, &install_dir.scratch, "install").await?;
    command
        .args([
            "--requirement",
            "locked.txt",
            "--no-deps",
            "--require-hashes",
            "--prefix",
        ])
        .arg(stage);
    // With the directory's lock file as its stdin, a `uv` that outlives a killed worker keeps the
    // next installer waiting.
    command.stdin(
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
    .await
}

/// Returns the Python libraries in a lockfile, on the assumption that PyPI knows them by the same
/// names.
fn provided_by(conda: &Lockfile) -> BTreeMap<String, Version> {
    (conda.records().iter().map(|record| &record.package_record))
        .filter(|record| {
            record
                .depends
                .iter()
                .any(|spec| spec.split([' ', '>', '<', '=']).next() == Some("python"))
        })
        .filter_map(|record| {
            Some((
                requirement::normalize(record.name.as_normalized())?,
                record.version.to_string().parse().ok()?,
            ))
        })
        .collect()
}

async fn write(dir: &Path, name: &str, lines: impl Iterator<Item = String>) -> Result<()> {
    let text: String = lines.map(|line| line + "\n").collect();
    fs::write(dir.join(name), text)
        .await
        .map_err(Error::file(dir))
}

/// Builds a `uv` command that writes only in `dir`, its cache included.
async fn uv(cache: &Cache, python: Python, dir: &Path, verb: &str) -> Result<Command> {
    let mut command = installer::command(
        cache
            .ensure(&["uv"], Progress::Silent)
            .await?
            .join("bin/uv"),
        dir,
    );
    command.args([
        "pip",
        verb,
        "--only-binary",
        ":all:",
        "--no-config",
        "--no-python-downloads",
        "--quiet",
    ]);
    command
        .args(["--color", "never", "--cache-dir", "cache", "--python"])
        .arg(python.trusted_interpreter(cache).await?);
    // The older and the newer name for trusting the system's certificates.
    command
        .env("UV_NATIVE_TLS", "true")
        .env("UV_SYSTEM_CERTS", "true");
    command
        .env("UV_HTTP_TIMEOUT", "120")
        .env("UV_NO_WRAP", "true");
    Ok(command)
}

//! Adds wheels to a prefix. They are unpacked elsewhere and moved in, and never replace or open a
//! file that is there: it may be a hard link into the package cache, which every prefix shares.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Read};
use std::path::Path;
use std::sync::Arc;

use pep440_rs::Version;
use walkdir::WalkDir;

use super::python::Python;
use super::requirement::{self, Wheel};
use super::uv;
use crate::environment_dir::InstallDir;
use crate::{Cache, Error, Result, tree};

/// Older kernels read no more of a `#!` line.
const MAX_SHEBANG_BYTES: usize = 127;
const MAX_SCRIPT_BYTES: u64 = 16 << 20;

pub(super) async fn install(
    cache: &Cache,
    python: Python,
    wheels: &[Wheel],
    install_dir: &Arc<InstallDir>,
) -> Result<()> {
    let present = install_dir
        .run_blocking(move |install_dir| Ok(installed_distributions(&install_dir.files, python)))
        .await?;
    wheels
        .iter()
        .try_for_each(|wheel| check_version_agrees(wheel, &present))?;
    let wheels: Vec<_> = wheels
        .iter()
        .filter(|wheel| !present.contains_key(&wheel.name))
        .cloned()
        .collect();
    if wheels.is_empty() {
        return Ok(());
    }
    let stage = install_dir.scratch.join("stage");
    uv::unpack(cache, python, &wheels, install_dir, &stage).await?;
    let trusted_python = python.trusted_interpreter(cache).await?;
    install_dir
        .run_blocking(move |install_dir| {
            let tool_python = install_dir.files.join("bin").join(python.name());
            rewrite_shebangs(&stage.join("bin"), &trusted_python, &tool_python)
                .map_err(Error::file(&stage))?;
            move_into_prefix(&stage, &install_dir.files).map_err(Error::file(&install_dir.files))
        })
        .await
}

/// A conda package may hold a wheel's library under another name, as `pytorch` holds `torch`. The
/// lock cannot know that, and conda's copy is the one that is kept.
fn check_version_agrees(
    Wheel {
        name,
        version: locked,
        ..
    }: &Wheel,
    present: &HashMap<String, Option<Version>>,
) -> Result<()> {
    match present.get(name) {
        Some(Some(found)) if found.release() != locked.release() => Err(Error::NoWheels(format!(
            "a conda package holds {name} {found}, and the wheels were locked with {locked}. \
             Add `pip:{name}=={}`, or take the library from one source",
            found.only_release()
        ))),
        _ => Ok(()),
    }
}

/// Returns the libraries in a prefix, by their names on PyPI, each with its version if that is
/// known.
fn installed_distributions(prefix: &Path, python: Python) -> HashMap<String, Option<Version>> {
    let listing = tree::resolve(
        prefix,
        &Path::new("lib").join(python.name()).join("site-packages"),
    );
    (listing
        .and_then(fs::read_dir)
        .into_iter()
        .flatten()
        .flatten())
    .filter_map(|entry| {
        let name = entry.file_name().into_string().ok()?;
        let stem = name
            .strip_suffix(".dist-info")
            .or(name.strip_suffix(".egg-info"))?;
        let mut parts = stem.split('-');
        Some((
            requirement::normalize(parts.next()?)?,
            parts.next().and_then(|version| version.parse().ok()),
        ))
    })
    .collect()
}

fn rewrite_shebangs(bin: &Path, trusted_python: &Path, tool_python: &Path) -> io::Result<()> {
    // Recognise the interpreter by its prefix's folder name, the only part that is sure to appear
    // unchanged: uv quotes the path, and may follow links in it.
    let mark = trusted_python
        .ancestors()
        .nth(2)
        .and_then(Path::file_name)
        .unwrap_or_default()
        .to_string_lossy();
    for entry in fs::read_dir(bin).into_iter().flatten() {
        let entry = entry?;
        if !entry
            .metadata()
            .is_ok_and(|found| found.is_file() && found.len() <= MAX_SCRIPT_BYTES)
        {
            continue;
        }
        let mut script = Vec::new();
        File::open(entry.path())?.read_to_end(&mut script)?;
        // uv writes one line, or three that go through `sh` if the path is long or has spaces.
        let lines = if script.starts_with(b"#!/bin/sh\n'''exec' ") {
            3
        } else {
            1
        };
        let length = script
            .split_inclusive(|&byte| byte == b'\n')
            .take(lines)
            .map(<[u8]>::len)
            .sum();
        let (head, body) = script.split_at(length);
        if head.starts_with(b"#!") && String::from_utf8_lossy(head).contains(&*mark) {
            fs::write(
                entry.path(),
                [shebang(&tool_python.to_string_lossy()).as_bytes(), body].concat(),
            )?;
        }
    }
    Ok(())
}

fn shebang(python: &str) -> String {
    if python.len() + "#!".len() <= MAX_SHEBANG_BYTES && !python.contains(char::is_whitespace) {
        return format!("#!{python}\n");
    }
    // `sh` reads the second line as a command, and Python reads it as a string.
    format!(
        "#!/bin/sh\n'''exec' '{}' \"$0\" \"$@\"\n' '''\n",
        python.replace('\'', "'\"'\"'")
    )
}

fn move_into_prefix(stage: &Path, prefix: &Path) -> io::Result<()> {
    // Sorting makes each folder be read in full before anything is moved out of it.
    for entry in WalkDir::new(stage).sort_by_file_name() {
        let entry = entry?;
        let name = entry.path().strip_prefix(stage).map_err(io::Error::other)?;
        if !entry.file_type().is_file() || name == Path::new(".lock") {
            continue;
        }
        let target = tree::resolve_no_follow(prefix, name)?;
        if tree::symlink_metadata(&target)?.is_none() {
            fs::create_dir_all(target.parent().unwrap_or(prefix))?;
            fs::rename(entry.path(), target)?;
        }
    }
    Ok(())
}

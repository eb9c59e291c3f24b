//! Finds manifests on disk, and fills in a tool's files from its folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use toolbus_cli_support::output::note;
use toolbus_schemas::limits::{MAX_MANIFEST_BYTES, MAX_TOOL_FILES_BYTES, MIB};
use toolbus_schemas::manifest::{EntryPoint, Files, Program, Run};
use toolbus_schemas::{CallError, Code, Manifest};

const MANIFEST_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Returns the manifests at `path`: the file itself, the folder's `tool.yaml`, or else the
/// manifests of the files and folders directly in it.
pub fn find_manifests(path: &Path) -> anyhow::Result<Vec<PathBuf>> {
    if !fs::metadata(path)
        .with_context(|| format!("cannot read {}", path.display()))?
        .is_dir()
    {
        return Ok(vec![path.to_owned()]);
    }
    if let Some(manifest) = manifest_in(path)? {
        return Ok(vec![manifest]);
    }
    let mut found = Vec::new();
    for entry in visible_entries(path)? {
        found.extend(if entry.is_dir() {
            manifest_in(&entry)?
        } else {
            Some(entry).filter(|entry| has_manifest_extension(entry))
        });
    }
    ensure!(
        !found.is_empty(),
        "{} holds no manifest: `toolbus tool init` writes a tool.yaml",
        path.display()
    );
    Ok(found)
}

/// Reads a manifest. One that is called `tool.yaml` also gets the other files of its folder, though
/// files that it defines inline take precedence.
pub fn load_manifest(path: &Path) -> anyhow::Result<Manifest> {
    ensure!(
        fs::metadata(path)?.len() <= MAX_MANIFEST_BYTES as u64,
        CallError::new(Code::TOO_LARGE, "the manifest is too large")
    );
    let mut manifest = toolbus_core::manifest::read(&fs::read(path)?)?;
    if let Some(files) = manifest.run.files_mut().filter(|_| is_tool_manifest(path)) {
        add_folder(
            std::path::absolute(path)?
                .parent()
                .context("the manifest has no folder")?,
            files,
        )?;
        toolbus_core::manifest::check(&manifest)?;
    }
    if let Run::Sandboxed(Program {
        entry: EntryPoint::Handler(handler),
        files,
        ..
    }) = &manifest.run
    {
        let file = handler
            .split(':')
            .next()
            .unwrap_or_default()
            .trim_start_matches("./");
        ensure!(
            files.contains_key(file),
            "its handler needs {file}, which must be in `run.files` or beside a tool.yaml"
        );
    }
    if let Run::Sandboxed(Program {
        entry: EntryPoint::Command { command, .. },
        files,
        ..
    }) = &manifest.run
    {
        let is_left_behind = |word: &&String| {
            let name = word.trim_start_matches("./");
            !name.starts_with('/')
                && path.parent().unwrap_or(path).join(name).is_file()
                && !files.contains_key(name)
        };
        if let Some(name) = command
            .iter()
            .find(is_left_behind)
            .filter(|_| !is_tool_manifest(path))
        {
            bail!(
                "its command needs {name}, and only a manifest called tool.yaml brings the \
                 files beside it"
            );
        }
    }
    if manifest.retry.is_some() && !manifest.is_repeatable() {
        note!(
            "warning: {} is never retried, since it is not `idempotent`, `pure` or `read`",
            manifest.tool_id
        );
    }
    Ok(manifest)
}

pub fn add_folder(folder: &Path, files: &mut Files) -> anyhow::Result<()> {
    let folder = folder
        .canonicalize()
        .with_context(|| format!("cannot read {}", folder.display()))?;
    add_files_recursively(&folder, &folder, files, &mut 0)
}

fn add_files_recursively(
    root: &Path,
    folder: &Path,
    files: &mut Files,
    bytes: &mut u64,
) -> anyhow::Result<()> {
    for path in visible_entries(folder)? {
        let name = path
            .strip_prefix(root)?
            .to_str()
            .with_context(|| format!("{} is not a UTF-8 name", path.display()))?;
        // Without this check, a symbolic link could upload any file of this machine to the
        // registry.
        let stays_inside = path
            .canonicalize()
            .is_ok_and(|target| target.starts_with(root));
        if path.is_dir() && !path.is_symlink() {
            add_files_recursively(root, &path, files, bytes)?;
        } else if !stays_inside || !path.is_file() {
            note!(
                "warning: leaving out {}, which is not a file within the tool's folder",
                path.display()
            );
        } else if !(files.contains_key(name) || folder == root && is_tool_manifest(&path)) {
            *bytes += path.metadata()?.len();
            if *bytes > MAX_TOOL_FILES_BYTES as u64 {
                bail!(CallError::new(
                    Code::TOO_LARGE,
                    format!(
                        "with {name}, the tool's files are over {} MiB",
                        MAX_TOOL_FILES_BYTES / MIB
                    )
                ));
            }
            files.insert(
                name.to_owned(),
                fs::read(&path)
                    .with_context(|| format!("cannot read {}", path.display()))?
                    .into(),
            );
        }
    }
    Ok(())
}

/// Lists a folder in sorted order, without hidden entries (`.env`, `.git`), editor backups or
/// `__pycache__`.
pub fn visible_entries(folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in
        fs::read_dir(folder).with_context(|| format!("cannot read {}", folder.display()))?
    {
        let path = entry?.path();
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        if !is_ignored(&name) {
            paths.push(path);
        }
    }
    paths.sort();
    Ok(paths)
}

pub fn is_ignored(name: &str) -> bool {
    name.starts_with('.') || name.ends_with('~') || name == "__pycache__"
}

/// Formats a manifest as YAML, or as JSON if the YAML would not parse back to the same manifest.
pub fn manifest_to_text(manifest: &Manifest) -> String {
    let value = serde_json::json!(manifest);
    let yaml = serde_saphyr::to_string(&value).ok();
    let is_same = |text: &String| {
        toolbus_core::manifest::read(text.as_bytes()).is_ok_and(|read| read == *manifest)
    };
    yaml.filter(is_same)
        .unwrap_or_else(|| format!("{value:#}\n"))
}

fn manifest_in(folder: &Path) -> anyhow::Result<Option<PathBuf>> {
    let mut manifests: Vec<_> = visible_entries(folder)?
        .into_iter()
        .filter(|path| is_tool_manifest(path))
        .collect();
    ensure!(
        manifests.len() < 2,
        "{} holds more than one of tool.yaml, tool.yml and tool.json",
        folder.display()
    );
    Ok(manifests.pop())
}

fn has_manifest_extension(path: &Path) -> bool {
    path.extension().is_some_and(|extension| {
        MANIFEST_EXTENSIONS
            .iter()
            .any(|known| extension.eq_ignore_ascii_case(known))
    })
}

pub fn is_tool_manifest(path: &Path) -> bool {
    has_manifest_extension(path)
        && path
            .file_stem()
            .is_some_and(|stem| stem.eq_ignore_ascii_case("tool"))
}

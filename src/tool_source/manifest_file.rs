//! Reads a manifest from disk, and fills in its tool's files from its folder.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use toolbus_cli_support::output::note;
use toolbus_schemas::limits::{MAX_MANIFEST_BYTES, MAX_TOOL_FILES_BYTES, MIB};
use toolbus_schemas::manifest::{EntryPoint, Files, Handler, Program, Run};
use toolbus_schemas::{CallError, Code, Manifest};

use super::project;

const MANIFEST_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];

/// Reads a manifest. One that is called `tool.yaml` also gets the other files of its folder, though
/// files that it defines inline take precedence.
pub(super) fn read_with_files(path: &Path) -> anyhow::Result<Manifest> {
    ensure!(
        fs::metadata(path)?.len() <= MAX_MANIFEST_BYTES as u64,
        CallError::new(Code::TOO_LARGE, "the manifest is too large")
    );
    let mut manifest = toolbus_core::manifest::read(&fs::read(path)?)?;
    let is_function = manifest.run.program().and_then(Program::handler).is_some();
    if let Some(files) = manifest.run.files_mut().filter(|_| is_tool_manifest(path)) {
        let path = std::path::absolute(path)?;
        let folder = path.parent().context("the manifest has no folder")?;
        let tracked = project::list_files(folder)?;
        if is_function {
            add_files(folder, &tracked, files)?;
        } else {
            // A program may well be built, or need packages, that git ignores.
            add_folder(folder, files)?;
            let tracked: HashSet<_> = tracked.iter().map(PathBuf::as_path).collect();
            let is_untracked =
                |name: &&String| !tracked.contains(Path::new(name)) && folder.join(name).is_file();
            if let Some(name) = files.keys().find(is_untracked) {
                note!(
                    "warning: uploading all of {}, with files such as {name} that git ignores or \
                     that are installed",
                    folder.display()
                );
            }
        }
        toolbus_core::manifest::check(&manifest)?;
    }
    if let Some(program) = manifest.run.program()
        && let Some(file) = program.handler().map(Handler::file)
    {
        ensure!(
            program.files.contains_key(file),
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

/// Adds every file of a folder but the hidden ones.
pub fn add_folder(folder: &Path, files: &mut Files) -> anyhow::Result<()> {
    let mut pending = vec![folder.to_owned()];
    let mut names = Vec::new();
    while let Some(inner) = pending.pop() {
        for path in visible_entries(&inner)? {
            if path.is_dir() && !path.is_symlink() {
                pending.push(path);
            } else {
                names.push(path.strip_prefix(folder)?.to_owned());
            }
        }
    }
    add_files(folder, &names, files)
}

/// Reads the files that `names` give within `folder`, except for its manifest and for those that
/// `files` has already.
pub fn add_files(folder: &Path, names: &[PathBuf], files: &mut Files) -> anyhow::Result<()> {
    let root = folder
        .canonicalize()
        .with_context(|| format!("cannot read {}", folder.display()))?;
    let mut bytes = 0;
    for name in names {
        let path = root.join(name);
        let is_manifest = name.components().count() == 1 && is_tool_manifest(name);
        let name = name
            .to_str()
            .with_context(|| format!("{} is not a UTF-8 name", path.display()))?;
        // Without this check, a symbolic link could upload any file of this machine to the
        // registry.
        let stays_inside = path
            .canonicalize()
            .is_ok_and(|target| target.starts_with(&root));
        if !stays_inside || !path.is_file() {
            note!(
                "warning: leaving out {}, which is not a file within the tool's folder",
                path.display()
            );
        } else if !files.contains_key(name) && !is_manifest {
            bytes += path.metadata()?.len();
            ensure!(
                bytes <= MAX_TOOL_FILES_BYTES as u64,
                CallError::new(
                    Code::TOO_LARGE,
                    format!(
                        "with {name}, the tool's files are over {} MiB",
                        MAX_TOOL_FILES_BYTES / MIB
                    )
                )
            );
            let content =
                fs::read(&path).with_context(|| format!("cannot read {}", path.display()))?;
            files.insert(name.to_owned(), content.into());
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

pub(super) fn manifest_in(folder: &Path) -> anyhow::Result<Option<PathBuf>> {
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

pub(super) fn has_manifest_extension(path: &Path) -> bool {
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

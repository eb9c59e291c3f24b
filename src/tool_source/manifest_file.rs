//! Reads a manifest from disk, and fills in its tool's files from its folder.

use std::fs;
use std::path::Path;

use anyhow::{Context, bail, ensure};
use toolbus_cli_support::output::note;
use toolbus_schemas::limits::MAX_MANIFEST_BYTES;
use toolbus_schemas::manifest::{EntryPoint, Handler, Program, Run};
use toolbus_schemas::{CallError, Code, Manifest};

use super::files::{add_files, is_tool_manifest, list_files_for};

/// Reads a manifest. One that is called `tool.yaml` also gets the other files of its folder, though
/// files that it defines inline take precedence.
pub(super) fn read_with_files(path: &Path) -> anyhow::Result<Manifest> {
    ensure!(
        fs::metadata(path)?.len() <= MAX_MANIFEST_BYTES as u64,
        CallError::new(Code::TOO_LARGE, "the manifest is too large")
    );
    let mut manifest = toolbus_core::manifest::read(&fs::read(path)?)?;
    if is_tool_manifest(path) && manifest.run.program().is_some() {
        let path = std::path::absolute(path)?;
        let folder = path.parent().context("the manifest has no folder")?;
        let names = list_files_for(&manifest.run, folder)?;
        if let Some(files) = manifest.run.files_mut() {
            add_files(folder, &names, files)?;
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
        if let Some(name) = command.iter().find(is_left_behind) {
            ensure!(
                !is_tool_manifest(path),
                "its command needs {name}, which is hidden or which git ignores: rename it, or add \
                 `!{}` to a .gitignore in its folder",
                name.trim_start_matches("./")
            );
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

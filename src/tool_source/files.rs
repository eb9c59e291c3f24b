//! Lists and reads the files of a tool's folder.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use toolbus_cli_support::output::note;
use toolbus_schemas::limits::{MAX_TOOL_FILES_BYTES, MIB};
use toolbus_schemas::manifest::{Files, Program, Run};
use toolbus_schemas::{CallError, Code};

const MANIFEST_EXTENSIONS: [&str; 3] = ["yaml", "yml", "json"];
/// A folder that holds one of these is a virtual environment, or a build's cache.
const GENERATED_FOLDER_SIGNS: [&str; 3] = ["pyvenv.cfg", "conda-meta", "CACHEDIR.TAG"];
/// This keeps a mistaken path, such as a home folder, from being read to its end.
const MAX_LISTED_FILES: usize = 20_000;

/// Lists a project's files by their paths from `root`. It leaves out hidden files, what git
/// ignores, virtual environments and `node_modules`.
pub fn list_files(root: &Path) -> anyhow::Result<Vec<PathBuf>> {
    list(root, false)
}

/// Lists the files beside a manifest as [`list_files`] does. A program that is not a function may
/// bring its own installed packages, unless git ignores them.
pub fn list_files_for(run: &Run, folder: &Path) -> anyhow::Result<Vec<PathBuf>> {
    list(folder, run.program().and_then(Program::handler).is_none())
}

fn list(root: &Path, keeps_installed: bool) -> anyhow::Result<Vec<PathBuf>> {
    let whole = root
        .canonicalize()
        .with_context(|| format!("cannot read {}", root.display()))?;
    let is_in_repository = whole.ancestors().any(|folder| folder.join(".git").exists());
    let walk = ignore::WalkBuilder::new(&whole)
        .ignore(false)
        .require_git(is_in_repository)
        .parents(is_in_repository)
        .sort_by_file_name(Ord::cmp)
        .filter_entry(move |entry| {
            let name = entry.file_name().to_string_lossy();
            let is_generated = || {
                let mut signs = GENERATED_FOLDER_SIGNS.iter();
                name == "node_modules"
                    || name.ends_with(".egg-info")
                    || signs.any(|sign| entry.path().join(sign).exists())
            };
            !is_ignored(&name) && (keeps_installed || entry.path().is_file() || !is_generated())
        })
        .build();
    let mut names = Vec::new();
    for entry in walk {
        let entry = entry?;
        if entry.file_type().is_some_and(|kind| !kind.is_dir()) {
            names.push(entry.path().strip_prefix(&whole)?.to_owned());
        }
        ensure!(
            names.len() <= MAX_LISTED_FILES,
            "{} holds too many files for a project: list what it does not need in .gitignore",
            root.display()
        );
    }
    Ok(names)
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

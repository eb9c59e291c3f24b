//! Finds the tools in an author's files, and makes manifests of them. They are written either as a
//! manifest, or as a project whose code declares them.

pub mod dependencies;
pub mod describe;
pub mod files;
pub mod import;
pub mod manifest_file;
mod modules;
pub mod project;
pub mod sandbox;
pub mod written;

use std::fmt;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, ensure};
use serde::{Deserialize, Serialize};
use toolbus_core::manifest::decode;
use toolbus_schemas::{CallError, Code};

use self::files::{has_manifest_extension, manifest_in, visible_entries};
use self::project::Project;

pub enum Source {
    Manifest(PathBuf),
    Project(Project),
}

/// A place in an author's files.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Place {
    pub file: PathBuf,
    pub line: Option<usize>,
}

/// Something that the author must change.
#[derive(Debug, Serialize, Deserialize)]
pub struct Problem {
    #[serde(flatten)]
    pub place: Place,
    pub message: String,
}

impl Source {
    pub fn path(&self) -> &Path {
        match self {
            Self::Manifest(path) => path,
            Self::Project(project) => &project.given,
        }
    }
}

/// Returns the manifest or the project at `path`, or else those directly in it.
pub fn find(path: &Path) -> anyhow::Result<Vec<Source>> {
    let metadata = fs::metadata(path).with_context(|| format!("cannot read {}", path.display()))?;
    if !metadata.is_dir() && project::language_of(path).is_none() {
        return Ok(vec![Source::Manifest(path.to_owned())]);
    }
    if metadata.is_dir() && is_collection(path)? {
        return find_many(path);
    }
    match source_at(path)? {
        Some(source) => Ok(vec![source]),
        None if metadata.is_dir() => find_many(path),
        None => Err(no_tool_error(path)),
    }
}

fn no_tool_error(path: &Path) -> anyhow::Error {
    anyhow!(
        "{} holds no tool: mark a function with `@tool` from toolbus, export a `tool()`, or run \
         `toolbus tool init`",
        path.display()
    )
}

/// Whether a folder that is neither a tool's nor a project's holds some of those, or manifests.
fn is_collection(folder: &Path) -> anyhow::Result<bool> {
    if manifest_in(folder)?.is_some() || project::root_of(folder).is_some() {
        return Ok(false);
    }
    let is_source = |entry: &PathBuf| match entry.is_dir() {
        true => project::has_project_file(entry) || !matches!(manifest_in(entry), Ok(None)),
        // A project's data may be JSON or YAML too.
        false => {
            has_manifest_extension(entry)
                && fs::read(entry)
                    .is_ok_and(|bytes| decode(&bytes).is_ok_and(|text| text.contains("tool_id")))
        }
    };
    Ok(visible_entries(folder)?.iter().any(is_source))
}

/// Returns the manifests, the tools' folders, the projects and the scripts directly in `folder`,
/// unless that is itself a tool's folder or a project's root.
pub fn find_many(folder: &Path) -> anyhow::Result<Vec<Source>> {
    if (manifest_in(folder)?.is_some() || project::has_project_file(folder))
        && let Some(itself) = source_at(folder)?
    {
        return Ok(vec![itself]);
    }
    let mut found = Vec::new();
    for entry in visible_entries(folder)? {
        if !entry.is_dir() && has_manifest_extension(&entry) {
            found.extend((!entry.ends_with("package.json")).then_some(Source::Manifest(entry)));
        } else {
            found.extend(source_at(&entry)?);
        }
    }
    ensure!(!found.is_empty(), no_tool_error(folder));
    Ok(found)
}

fn source_at(path: &Path) -> anyhow::Result<Option<Source>> {
    if path.is_dir()
        && let Some(manifest) = manifest_in(path)?
    {
        return Ok(Some(Source::Manifest(manifest)));
    }
    Ok(Project::at(path)?.map(Source::Project))
}

impl Place {
    pub fn problem(&self, message: impl fmt::Display) -> Problem {
        Problem {
            place: self.clone(),
            message: message.to_string(),
        }
    }
}

impl fmt::Display for Place {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{}", self.file.display())?;
        self.line.iter().try_for_each(|line| write!(to, ":{line}"))
    }
}

impl fmt::Display for Problem {
    fn fmt(&self, to: &mut fmt::Formatter) -> fmt::Result {
        write!(to, "{}: {}", self.place, self.message)
    }
}

/// Builds one error with a line for each problem.
pub fn refusal(problems: &[Problem]) -> CallError {
    let lines: Vec<_> = problems.iter().map(ToString::to_string).collect();
    CallError::new(Code::INVALID_MANIFEST, lines.join("\n"))
        .with_detail("problems", serde_json::json!(problems))
}

//! Writes a tenant's tools to a folder: a project as its source, and any other tool as a manifest.

use std::collections::HashSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use toolbus_client::Http;
use toolbus_schemas::api::{Bundle, ToolSummary};
use toolbus_schemas::manifest::Handler;
use toolbus_schemas::{Manifest, Name, version};

use crate::tool_source::dependencies::Dependencies;
use crate::tool_source::manifest_file;
use crate::tool_source::project::{self, Project};

pub(super) async fn write_all(
    http: &Http,
    tools: &[ToolSummary],
    folder: &Path,
) -> anyhow::Result<()> {
    let mut projects: Vec<Bundle> = Vec::new();
    for tool in tools {
        let mut manifest = http.manifest(&tool.tool_id, None).await?;
        // A draft's number is no use once the draft is gone.
        manifest
            .version
            .take_if(|version| version::is_draft(version));
        if project_of(&manifest).is_none() {
            write_tool(&folder.join(&tool.tool_id), manifest)?;
            continue;
        }
        let own = Bundle::from(manifest);
        let is_same = |other: &&mut Bundle| {
            project_of(&other.tools[0]) == project_of(&own.tools[0]) && other.files == own.files
        };
        match projects.iter_mut().find(is_same) {
            Some(project) => project.tools.extend(own.tools),
            None => projects.push(own),
        }
    }
    for project in projects {
        if !write_source(&project, tools, folder)? {
            for mut manifest in project.tools {
                if let Some(files) = manifest.run.files_mut() {
                    files.clone_from(&project.files);
                }
                write_tool(&folder.join(manifest.tool_id.as_str()), manifest)?;
            }
        }
    }
    Ok(())
}

fn handler_of(manifest: &Manifest) -> Option<&Handler> {
    manifest.run.program()?.handler()
}

fn project_of(manifest: &Manifest) -> Option<&[String]> {
    Some(&handler_of(manifest)?.project[..]).filter(|project| !project.is_empty())
}

/// Writes a project's files once. Returns false instead if applying them would register other tools
/// than these, as when one of its tools has been removed or replaced.
fn write_source(bundle: &Bundle, all_tools: &[ToolSummary], folder: &Path) -> anyhow::Result<bool> {
    let first = &bundle.tools[0];
    let Some(handler) =
        handler_of(first).filter(|handler| handler.project.len() == bundle.tools.len())
    else {
        return Ok(false);
    };
    fs::create_dir_all(folder)?;
    let scratch = tempfile::tempdir_in(folder)?;
    let source = scratch.path().join("source");
    for (name, content) in &bundle.files {
        write_new_file(&source.join(name), content.bytes()?)?;
    }
    let is_declaring = |module: &String| handler.project_files().any(|file| file == module);
    let project = Project::at(&source)?.filter(|project| {
        project.modules.iter().all(is_declaring) && project.names.len() == bundle.files.len()
    });
    let Some(project) = project else {
        return Ok(false);
    };
    let dependencies = Dependencies::read(project.language, &source, &project.modules, false);
    let is_free = |name: &String| {
        Name::is_valid(name)
            && !folder.join(name).exists()
            && all_tools.iter().all(|tool| tool.tool_id != *name)
    };
    let name = dependencies
        .ok()
        .and_then(|found| found.project_name)
        .filter(is_free);
    fs::rename(
        source,
        folder.join(name.unwrap_or(first.tool_id.to_string())),
    )?;
    Ok(true)
}

/// Writes a tool's manifest with its files beside it. A file that `tool add` would not pick up from
/// the folder stays inline in the manifest.
fn write_tool(folder: &Path, mut manifest: Manifest) -> anyhow::Result<()> {
    let is_plain = |part: Component| match part {
        Component::Normal(name) => !manifest_file::is_ignored(&name.to_string_lossy()),
        _ => false,
    };
    let is_function = handler_of(&manifest).is_some();
    if let Some(files) = manifest.run.files_mut() {
        let is_beside = |name: &str| {
            Path::new(name).components().all(is_plain)
                && !manifest_file::is_tool_manifest(Path::new(name))
        };
        for (name, content) in files.iter().filter(|(name, _)| is_beside(name)) {
            write_new_file(&folder.join(name), content.bytes()?)?;
        }
        let mut left_out: HashSet<PathBuf> = HashSet::new();
        if is_function && folder.is_dir() {
            left_out.extend(
                files
                    .keys()
                    .filter(|name| is_beside(name))
                    .map(PathBuf::from),
            );
            for name in project::list_files(folder)? {
                left_out.remove(&name);
            }
            left_out
                .iter()
                .try_for_each(|name| fs::remove_file(folder.join(name)))?;
        }
        files.retain(|name, _| !is_beside(name) || left_out.contains(Path::new(name)));
    }
    write_new_file(
        &folder.join("tool.yaml"),
        manifest_file::manifest_to_text(&manifest),
    )
}

/// Writes a file, and fails if it exists. On a case-insensitive file system, two names that differ
/// only in case would otherwise overwrite each other.
pub(super) fn write_new_file(path: &Path, content: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let made =
        fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| fs::File::create_new(path));
    made.and_then(|mut file| std::io::Write::write_all(&mut file, content.as_ref()))
        .with_context(|| format!("cannot write {}", path.display()))
}

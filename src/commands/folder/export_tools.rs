//! Writes a tenant's tools to a folder: a project as its source, and any other tool as a manifest.

use std::collections::HashSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use toolbus_client::Http;
use toolbus_schemas::api::{Bundle, ToolSummary};
use toolbus_schemas::manifest::Handler;
use toolbus_schemas::{Manifest, Name, version};

use crate::tool_source::describe::{CredentialHosts, describe_project, stored_credential_hosts};
use crate::tool_source::project::Project;
use crate::tool_source::sandbox::LocalSandbox;
use crate::tool_source::{files, manifest_file};

pub(super) async fn write_all(
    http: &Http,
    sandbox: &mut LocalSandbox,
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
    let hosts = stored_credential_hosts(http).await?;
    let is_name_free =
        |name: &str| !folder.join(name).exists() && tools.iter().all(|tool| tool.tool_id != name);
    for project in projects {
        if !write_source(sandbox, &project, &hosts, folder, is_name_free).await? {
            for manifest in project.whole_manifests() {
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

/// Writes a project's files once. Returns false instead if applying them would not give just these
/// tools, as when one has been removed, or was registered again with another manifest.
async fn write_source(
    sandbox: &mut LocalSandbox,
    bundle: &Bundle,
    hosts: &CredentialHosts,
    folder: &Path,
    is_name_free: impl Fn(&str) -> bool,
) -> anyhow::Result<bool> {
    fs::create_dir_all(folder)?;
    let scratch = tempfile::tempdir_in(folder)?;
    let source = scratch.path().join("source");
    for (name, content) in &bundle.files {
        write_new_file(&source.join(name), content.bytes()?)?;
    }
    let Ok(Some(project)) = Project::at(&source) else {
        return Ok(false);
    };
    let Ok(described) = describe_project(sandbox, &project, hosts).await else {
        return Ok(false);
    };
    let is_stored = |declared: &Manifest| {
        bundle.tools.iter().any(|stored| {
            stored.canonical_content() == declared.canonical_content()
                && (declared.version.is_none() || declared.version == stored.version)
        })
    };
    let Bundle { tools, files, .. } = &described.bundle;
    if *files != bundle.files || tools.len() != bundle.tools.len() || !tools.iter().all(is_stored) {
        return Ok(false);
    }
    let own_name = described.dependencies.project_name;
    let own_name = own_name.filter(|name| Name::is_valid(name) && is_name_free(name));
    fs::rename(
        source,
        folder.join(own_name.unwrap_or(bundle.tools[0].tool_id.to_string())),
    )?;
    Ok(true)
}

/// Writes a tool's manifest with its files beside it. A file that `tool add` would not pick up from
/// the folder stays inline in the manifest.
fn write_tool(folder: &Path, mut manifest: Manifest) -> anyhow::Result<()> {
    let is_plain = |part: Component| match part {
        Component::Normal(name) => !files::is_ignored(&name.to_string_lossy()),
        _ => false,
    };
    let is_function = handler_of(&manifest).is_some();
    if let Some(files) = manifest.run.files_mut() {
        let is_beside = |name: &str| {
            Path::new(name).components().all(is_plain) && !files::is_tool_manifest(Path::new(name))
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
            for name in files::list_files(folder)? {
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

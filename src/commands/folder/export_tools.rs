//! Writes a tenant's tools to a folder: a project as its source, and any other tool as a manifest.

use std::collections::HashSet;
use std::fs;
use std::path::{Component, Path, PathBuf};

use anyhow::Context;
use toolbus_client::Http;
use toolbus_schemas::api::{Bundle, ToolSummary};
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

fn project_of(manifest: &Manifest) -> Option<&[String]> {
    Some(&manifest.run.program()?.handler()?.project[..]).filter(|project| !project.is_empty())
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
    let mut inline = manifest
        .run
        .files_mut()
        .map(std::mem::take)
        .unwrap_or_default();
    let is_beside = |name: &Path| name.components().all(is_plain) && !files::is_tool_manifest(name);
    let mut written = HashSet::new();
    for (name, content) in inline.iter().filter(|(name, _)| is_beside(name.as_ref())) {
        write_new_file(&folder.join(name), content.bytes()?)?;
        written.insert(PathBuf::from(name));
    }
    if !written.is_empty() {
        let listed = HashSet::from_iter(files::list_files_for(&manifest.run, folder)?);
        for name in written.difference(&listed) {
            fs::remove_file(folder.join(name))?;
        }
        inline.retain(|name, _| !listed.contains(Path::new(name)));
    }
    if let Some(files) = manifest.run.files_mut() {
        *files = inline;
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

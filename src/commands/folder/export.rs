//! `toolbus export`: writes a tenant's tools, projects and policies to a folder. Applying that
//! folder changes nothing.

use std::fs;
use std::path::{Component, Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, say};
use toolbus_schemas::{Manifest, Name};

use super::{stored_projects, stored_tools};
use crate::commands::tool_files;

const SUBFOLDERS: [&str; 3] = ["tools", "projects", "policies"];

#[derive(clap::Args)]
pub struct Args {
    folder: PathBuf,
    /// Delete the folder's tools/, projects/ and policies/, and write them anew
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    let folder = &args.folder;
    let is_taken = SUBFOLDERS.iter().any(|part| folder.join(part).exists());
    ensure!(
        args.replace || !is_taken,
        "{} already holds tools, projects or policies: --replace replaces them",
        folder.display()
    );
    // Write to a temporary folder inside the target first, so that a failure leaves the existing
    // files intact.
    let draft = fs::create_dir_all(folder).and_then(|()| tempfile::tempdir_in(folder));
    let draft = draft.with_context(|| format!("cannot write to {}", folder.display()))?;
    let tools = stored_tools(&http).await?;
    let projects = stored_projects(&http).await?;
    let policies = http.policies().await?;
    let counts =
        json!({"tools": tools.len(), "projects": projects.len(), "policies": policies.len()});
    for tool in tools {
        write_tool(
            &draft.path().join("tools").join(&tool.tool_id),
            http.manifest(&tool.tool_id, None).await?,
        )?;
    }
    for (id, mut project) in projects {
        let name = if Name::is_valid(&id) {
            id
        } else {
            url::form_urlencoded::byte_serialize(project.project_id.insert(id).as_bytes())
                .collect::<String>()
                .replace('.', "%2E")
        };
        write_new_file(
            &draft.path().join(format!("projects/{name}.yaml")),
            serde_saphyr::to_string(&project)?,
        )?;
    }
    for policy in policies {
        write_new_file(
            &draft.path().join(format!("policies/{}.rego", policy.name)),
            policy.rego,
        )?;
    }
    for part in SUBFOLDERS {
        let from = draft.path().join(part);
        let to = folder.join(part);
        let moved = fs::create_dir_all(&from).and_then(|()| {
            if to.exists() {
                fs::remove_dir_all(&to)
            } else {
                Ok(())
            }
        });
        moved
            .and_then(|()| fs::rename(from, &to))
            .with_context(|| format!("cannot write {}", to.display()))?;
    }
    printer.show(&counts, |_| {
        say!(
            "wrote {} tools, {} projects and {} policies to {}",
            counts["tools"],
            counts["projects"],
            counts["policies"],
            folder.display()
        )
    })
}

/// Writes a tool's manifest with its files beside it. A file that `tool add` would not pick up from
/// the folder stays inline in the manifest.
fn write_tool(folder: &Path, mut manifest: Manifest) -> anyhow::Result<()> {
    let is_plain = |part: Component| match part {
        Component::Normal(name) => !tool_files::is_ignored(&name.to_string_lossy()),
        _ => false,
    };
    if let Some(files) = manifest.run.files_mut() {
        for (name, content) in std::mem::take(files) {
            if Path::new(&name).components().all(is_plain)
                && !tool_files::is_tool_manifest(Path::new(&name))
            {
                write_new_file(&folder.join(name), content.bytes()?)?;
            } else {
                files.insert(name, content);
            }
        }
    }
    write_new_file(
        &folder.join("tool.yaml"),
        tool_files::manifest_to_text(&manifest),
    )
}

/// Writes a file, and fails if it exists. On a case-insensitive file system, two names that differ
/// only in case would otherwise overwrite each other.
fn write_new_file(path: &Path, content: impl AsRef<[u8]>) -> anyhow::Result<()> {
    let made =
        fs::create_dir_all(path.parent().unwrap_or(path)).and_then(|()| fs::File::create_new(path));
    made.and_then(|mut file| std::io::Write::write_all(&mut file, content.as_ref()))
        .with_context(|| format!("cannot write {}", path.display()))
}

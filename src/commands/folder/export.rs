//! `toolbus export`: writes a tenant's tools, projects, policies, hooks and triggers to a folder.
//! Applying that folder changes nothing.

use std::fs;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, say};
use toolbus_schemas::Name;
use toolbus_schemas::api::HookDefinition;

use super::export_tools::{self, write_new_file};
use super::{SUBFOLDERS, definitions, stored_projects, stored_tools};
use crate::settings::RuntimeArgs;
use crate::tool_source::sandbox::LocalSandbox;

#[derive(clap::Args)]
pub struct Args {
    folder: PathBuf,
    /// Delete the folder's tools/, projects/, policies/, hooks/ and triggers/, and write them anew
    #[arg(long)]
    replace: bool,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    let folder = &args.folder;
    let is_taken = SUBFOLDERS.iter().any(|part| folder.join(part).exists());
    ensure!(
        args.replace || !is_taken,
        "{} already holds tools, projects, policies, hooks or triggers: --replace replaces them",
        folder.display()
    );
    // Write to a temporary folder inside the target first, so that a failure leaves the existing
    // files intact.
    let draft = fs::create_dir_all(folder).and_then(|()| tempfile::tempdir_in(folder));
    let draft = draft.with_context(|| format!("cannot write to {}", folder.display()))?;
    let tools = stored_tools(&http).await?;
    let projects = stored_projects(&http).await?;
    let policies = http.policies().await?;
    let hooks = http.hooks().await?;
    let triggers = http.triggers().await?;
    let counts = json!({
        "tools": tools.len(),
        "projects": projects.len(),
        "policies": policies.len(),
        "hooks": hooks.len(),
        "triggers": triggers.len(),
    });
    let mut sandbox = LocalSandbox::new(args.runtime.config());
    export_tools::write_all(&http, &mut sandbox, &tools, &draft.path().join("tools")).await?;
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
    for hook in hooks {
        let file = draft.path().join("hooks").join(&hook.name);
        let (extension, text) = definitions::to_text(&HookDefinition::from(hook))?;
        write_new_file(&file.with_extension(extension), text)?;
    }
    for trigger in triggers {
        let file = draft.path().join("triggers").join(&trigger.name);
        let (extension, text) = definitions::to_text(&trigger.definition)?;
        write_new_file(&file.with_extension(extension), text)?;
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
            "wrote {} tools, {} projects, {} policies, {} hooks and {} triggers to {}",
            counts["tools"],
            counts["projects"],
            counts["policies"],
            counts["hooks"],
            counts["triggers"],
            folder.display()
        )
    })
}

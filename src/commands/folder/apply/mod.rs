//! `toolbus apply`: makes a tenant match a folder. All changes are planned before any is made, and
//! applying again completes an interrupted run.

mod tools;

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde_json::json;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, note, say};
use toolbus_client::{Http, Json};
use toolbus_core::redaction::masking::SECRET_PLACEHOLDER;
use toolbus_schemas::Name;
use toolbus_schemas::api::{Bundle, DryRun, HookDefinition, ProjectTool, TriggerDefinition};
use toolbus_schemas::version::ToolStatus;

use super::read::{self, Folder};
use super::{ProjectFile, definitions, stored_projects, stored_tools};
use crate::settings::RuntimeArgs;
use crate::tool_source::sandbox::LocalSandbox;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds tools/, projects/, policies/, hooks/ and triggers/
    folder: PathBuf,
    /// Print the changes, and make none
    #[arg(long)]
    dry_run: bool,
    /// Also disable the tools, and remove everything else, that the folder lacks
    #[arg(long)]
    prune: bool,
    /// Also make active again a version in the folder that has been rolled back, deprecated or
    /// disabled
    #[arg(long)]
    reactivate: bool,
    #[command(flatten)]
    client: ClientArgs,
    #[command(flatten)]
    runtime: RuntimeArgs,
}

enum Change {
    /// Registers a bundle, for the sake of those of its tools that have changed.
    Register(Bundle, Vec<String>),
    /// Sets the status of one version of a tool, or of all its versions if none is given.
    SetStatus(String, Option<String>, ToolStatus),
    PutProject(String, Box<[ProjectFile; 2]>),
    RemoveProject(String),
    PutPolicy(String, String),
    RemovePolicy(String),
    PutHook(Name, HookDefinition),
    RemoveHook(String),
    PutTrigger(Name, TriggerDefinition),
    RemoveTrigger(String),
}

impl std::fmt::Display for Change {
    fn fmt(&self, to: &mut std::fmt::Formatter) -> std::fmt::Result {
        let at = |version: Option<String>| {
            version
                .map(|version| format!("@{version}"))
                .unwrap_or_default()
        };
        match self {
            Self::Register(_, changed) => {
                let noun = if changed.len() == 1 { "tool" } else { "tools" };
                write!(to, "register {noun} {}", changed.join(", "))
            }
            Self::SetStatus(tool_id, version, status) => {
                write!(to, "make tool {tool_id}{} {status}", at(version.clone()))
            }
            Self::PutProject(id, _) => write!(to, "set project {id}"),
            Self::RemoveProject(id) => write!(to, "remove project {id}"),
            Self::PutPolicy(name, _) => write!(to, "set policy {name}"),
            Self::RemovePolicy(name) => write!(to, "remove policy {name}"),
            Self::PutHook(name, _) => write!(to, "set hook {name}"),
            Self::RemoveHook(name) => write!(to, "remove hook {name}"),
            Self::PutTrigger(name, _) => write!(to, "set trigger {name}"),
            Self::RemoveTrigger(name) => write!(to, "remove trigger {name}"),
        }
    }
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    let mut sandbox = LocalSandbox::new(args.runtime.config());
    let folder = read::read_folder(&args.folder, &http, &mut sandbox).await?;
    let (mut changes, mut prune_changes) = plan(&http, folder).await?;
    // Somebody deactivated that version on purpose, and the folder may just be out of date.
    if let Some(change) = changes
        .iter()
        .find(|change| matches!(change, Change::SetStatus(.., ToolStatus::Active)))
    {
        ensure!(
            args.reactivate,
            "nothing was changed, since the folder would {change} again: revert its file, or \
             pass --reactivate"
        );
    }
    if args.prune {
        changes.append(&mut prune_changes);
    }
    for change in &changes {
        if !args.dry_run {
            apply_change(&http, change)
                .await
                .with_context(|| format!("cannot {change}; the changes before it were made"))?;
        }
        if !printer.json {
            say!("{}{change}", if args.dry_run { "would " } else { "" });
        }
    }
    let descriptions = |changes: &[Change]| Vec::from_iter(changes.iter().map(ToString::to_string));
    let report = json!({
        "changes": descriptions(&changes),
        "with_prune": descriptions(&prune_changes),
        "applied": !args.dry_run,
    });
    printer.show(&report, |_| {
        if changes.is_empty() {
            say!("nothing to change");
        }
        for change in &prune_changes {
            note!("--prune would {change}");
        }
    })
}

/// Returns the changes to make, and separately those that only `--prune` makes. Policies are added
/// first and removed last, so that no tool is ever callable without its policy. A hook follows
/// the tools, since its own must exist. Triggers are added last and removed first, so that none
/// fires without what it needs.
async fn plan(
    http: &Http,
    Folder {
        bundles,
        mut projects,
        policies,
        hooks,
        triggers,
    }: Folder,
) -> anyhow::Result<(Vec<Change>, Vec<Change>)> {
    let (hook_changes, hook_removals) = plan_hooks(http, hooks).await?;
    let (trigger_changes, trigger_removals) = plan_triggers(http, triggers).await?;
    let mut changes = Vec::new();
    let mut prune_changes = trigger_removals;
    let mut old_policies: BTreeMap<_, _> = http
        .policies()
        .await?
        .into_iter()
        .map(|policy| (policy.name, policy.rego))
        .collect();
    for (name, rego) in policies {
        if old_policies
            .remove(name.as_str())
            .is_none_or(|old| old.replace("\r\n", "\n") != rego)
        {
            let trial = DryRun {
                request: Json::from(json!({"tool_id": "echo"})),
                policies: [(name.clone(), rego.clone())].into(),
            };
            http.dry_run(&trial)
                .await
                .with_context(|| format!("policies/{name}.rego"))?;
            changes.push(Change::PutPolicy(name.to_string(), rego));
        }
    }
    let listed = bundles.iter().flat_map(|bundle| &bundle.tools);
    let listed: HashSet<_> = listed.map(|tool| tool.tool_id.to_string()).collect();
    let unlisted = stored_tools(http)
        .await?
        .into_iter()
        .filter(|tool| !listed.contains(&tool.tool_id));
    prune_changes
        .extend(unlisted.map(|tool| Change::SetStatus(tool.tool_id, None, ToolStatus::Disabled)));
    changes.extend(tools::plan(http, bundles).await?);
    changes.extend(hook_changes);
    for (id, old) in stored_projects(http).await? {
        match projects.remove(&id) {
            Some(new) => {
                changes.extend((new != old).then(|| Change::PutProject(id, [old, new].into())))
            }
            None => prune_changes.push(Change::RemoveProject(id)),
        }
    }
    changes.extend(
        projects
            .into_iter()
            .map(|(id, new)| Change::PutProject(id, [ProjectFile::default(), new].into())),
    );
    changes.extend(trigger_changes);
    prune_changes.extend(hook_removals);
    prune_changes.extend(old_policies.into_keys().map(Change::RemovePolicy));
    Ok((changes, prune_changes))
}

/// A hook whose key is no longer valid is stored again, which gives it the key that applies.
async fn plan_hooks(
    http: &Http,
    hooks: BTreeMap<Name, HookDefinition>,
) -> anyhow::Result<(Vec<Change>, Vec<Change>)> {
    let stored = http.hooks().await?.into_iter();
    let mut stored = BTreeMap::from_iter(stored.map(|hook| (hook.name.clone(), hook)));
    let mut changes = Vec::new();
    for (name, new) in hooks {
        let old = stored.remove(name.as_str());
        if old.is_none_or(|old| old.error.is_some() || HookDefinition::from(old) != new) {
            changes.push(Change::PutHook(name, new));
        }
    }
    let removals = stored.into_keys().map(Change::RemoveHook).collect();
    Ok((changes, removals))
}

/// A trigger that has stopped is stored again, which starts it with the key that applies.
async fn plan_triggers(
    http: &Http,
    triggers: BTreeMap<Name, TriggerDefinition>,
) -> anyhow::Result<(Vec<Change>, Vec<Change>)> {
    let stored = http.triggers().await?.into_iter();
    let mut stored = BTreeMap::from_iter(stored.map(|trigger| (trigger.name.clone(), trigger)));
    let quoted_placeholder = json!(SECRET_PLACEHOLDER).to_string();
    let mut changes = Vec::new();
    for (name, new) in triggers {
        let old = stored.remove(name.as_str());
        let is_masked = new.parameters.as_str().contains(&quoted_placeholder);
        let has_values = old.as_ref().map(|old| &old.definition.tool_id) == Some(&new.tool_id);
        ensure!(
            has_values || !is_masked,
            "triggers/{name} has `{SECRET_PLACEHOLDER}` in place of a value that this tenant does \
             not have: give it once, with `toolbus trigger set`"
        );
        let is_unchanged = old.is_some_and(|old| {
            old.stopped.is_none() && definitions::is_same(&old.definition, &new)
        });
        if !is_unchanged {
            changes.push(Change::PutTrigger(name, new));
        }
    }
    let removals = stored.into_keys().map(Change::RemoveTrigger).collect();
    Ok((changes, removals))
}

async fn apply_change(http: &Http, change: &Change) -> anyhow::Result<()> {
    match change {
        Change::Register(bundle, _) => {
            for registered in http.register_bundle(bundle).await? {
                for warning in registered.warnings {
                    note!("warning: {}: {warning}", registered.tool_id);
                }
            }
        }
        Change::SetStatus(tool_id, version, status) => drop(
            http.set_tool_status(tool_id, version.as_deref(), *status)
                .await?,
        ),
        Change::RemoveProject(id) => drop(http.remove_project(id).await?),
        Change::PutPolicy(name, rego) => drop(http.put_policy(name, rego.clone()).await?),
        Change::RemovePolicy(name) => drop(http.remove_policy(name).await?),
        Change::PutHook(name, hook) => drop(http.put_hook(name, hook).await?),
        Change::RemoveHook(name) => drop(http.remove_hook(name).await?),
        Change::PutTrigger(name, trigger) => drop(http.put_trigger(name, trigger).await?),
        Change::RemoveTrigger(name) => drop(http.remove_trigger(name).await?),
        Change::PutProject(id, pair) => {
            let [old, new] = &**pair;
            let [old_members, new_members] = pair.each_ref().map(ProjectFile::members);
            http.put_project(id, &new.settings()).await?;
            for member in old_members
                .iter()
                .filter(|member| !new_members.contains(member))
            {
                http.remove_member(id, member).await?;
            }
            for member in new_members
                .iter()
                .filter(|member| !old_members.contains(member))
            {
                http.add_member(id, member).await?;
            }
            // Add before removing, so that the tool stays allowed while its version range changes.
            for rule in new.tools.difference(&old.tools) {
                http.add_project_tool(
                    id,
                    &ProjectTool {
                        tool_id: rule.parse().map_err(anyhow::Error::msg)?,
                    },
                )
                .await?;
            }
            for rule in old.tools.difference(&new.tools) {
                http.remove_project_tool(id, rule).await?;
            }
        }
    }
    Ok(())
}

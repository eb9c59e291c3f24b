//! Reads a whole folder, so that a mistake in any file is found before anything is changed.

use std::collections::{BTreeMap, HashSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::de::DeserializeOwned;
use toolbus_client::Http;
use toolbus_core::manifest::decode;
use toolbus_schemas::api::{Bundle, HookDefinition, TriggerDefinition};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::{Name, check_id};

use super::{ProjectFile, SUBFOLDERS, definitions};
use crate::tool_source::sandbox::LocalSandbox;
use crate::tool_source::{self, Source, describe, files, written};

#[derive(Default)]
pub(super) struct Folder {
    /// Each project as a bundle, and each manifest as a bundle of one.
    pub bundles: Vec<Bundle>,
    pub projects: BTreeMap<String, ProjectFile>,
    pub policies: BTreeMap<Name, String>,
    pub hooks: BTreeMap<Name, HookDefinition>,
    pub triggers: BTreeMap<Name, TriggerDefinition>,
}

pub(super) async fn read_folder(
    path: &Path,
    http: &Http,
    sandbox: &mut LocalSandbox,
) -> anyhow::Result<Folder> {
    let [tools, projects, policies, hooks, triggers] = SUBFOLDERS.map(|name| path.join(name));
    let has_subfolder = SUBFOLDERS.iter().any(|name| path.join(name).is_dir());
    ensure!(
        has_subfolder,
        "{} holds none of the folders tools, projects, policies, hooks and triggers: \
         `toolbus export` writes an example",
        path.display()
    );
    let mut folder = Folder::default();
    if tools.is_dir() {
        folder.bundles = read_tools(&tools, http, sandbox).await?;
    }
    read_each_into(
        files_with_extension(&projects, &["yaml", "yml", "json"])?,
        &mut folder.projects,
        read_project,
    )?;
    read_each_into(
        files_with_extension(&policies, &["rego"])?,
        &mut folder.policies,
        |file| {
            // Normalize line endings, so that a checkout with CRLF does not count as a change.
            Ok((
                file_stem(file).parse().map_err(anyhow::Error::msg)?,
                read_text(file)?.replace("\r\n", "\n"),
            ))
        },
    )?;
    folder.hooks = read_definitions(&hooks)?;
    folder.triggers = read_definitions(&triggers)?;
    Ok(folder)
}

fn read_definitions<T: DeserializeOwned>(folder: &Path) -> anyhow::Result<BTreeMap<Name, T>> {
    let mut all = BTreeMap::new();
    let files = files_with_extension(folder, &["yaml", "yml", "json"])?;
    read_each_into(files, &mut all, |file| {
        let name = file_stem(file).parse().map_err(anyhow::Error::msg)?;
        Ok((name, definitions::parse(file, &read_text(file)?)?))
    })?;
    Ok(all)
}

async fn read_tools(
    folder: &Path,
    http: &Http,
    sandbox: &mut LocalSandbox,
) -> anyhow::Result<Vec<Bundle>> {
    if files::visible_entries(folder)?.is_empty() {
        return Ok(Vec::new());
    }
    let mut bundles = Vec::new();
    let mut names = HashSet::new();
    for source in tool_source::find_many(folder)? {
        let read = async {
            anyhow::Ok(match &source {
                Source::Manifest(path) => {
                    let manifest = written::load_manifest(sandbox, path).await?;
                    Bundle::from(manifest)
                }
                Source::Project(project) => {
                    let hosts = describe::stored_credential_hosts(http).await?;
                    describe::describe_project(sandbox, project, &hosts)
                        .await?
                        .bundle
                }
            })
        };
        let path = source.path().display();
        let bundle = read.await.with_context(|| path.to_string())?;
        for manifest in &bundle.tools {
            let tool_id = manifest.tool_id.clone();
            ensure!(
                names.insert(tool_id),
                "{path}: another file has the same id, {}",
                manifest.tool_id
            );
        }
        bundles.push(bundle);
    }
    Ok(bundles)
}

fn read_each_into<K: Ord, T>(
    files: Vec<PathBuf>,
    into: &mut BTreeMap<K, T>,
    read: impl Fn(&Path) -> anyhow::Result<(K, T)>,
) -> anyhow::Result<()> {
    for file in files {
        let (name, item) = read(&file).with_context(|| file.display().to_string())?;
        ensure!(
            into.insert(name, item).is_none(),
            "{}: another file has the same id",
            file.display()
        );
    }
    Ok(())
}

fn files_with_extension(folder: &Path, extensions: &[&str]) -> anyhow::Result<Vec<PathBuf>> {
    let all = if folder.is_dir() {
        files::visible_entries(folder)?
    } else {
        Vec::new()
    };
    let is_wanted = |path: &PathBuf| {
        path.extension().is_some_and(|own| {
            extensions
                .iter()
                .any(|known| own.eq_ignore_ascii_case(known))
        })
    };
    Ok(all.into_iter().filter(is_wanted).collect())
}

fn file_stem(file: &Path) -> String {
    file.file_stem()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}

fn read_text(file: &Path) -> anyhow::Result<String> {
    Ok(decode(&std::fs::read(file)?)?.into_owned())
}

fn read_project(file: &Path) -> anyhow::Result<(String, ProjectFile)> {
    let mut project =
        serde_saphyr::from_str::<Option<ProjectFile>>(&read_text(file)?)?.unwrap_or_default();
    let id = project.project_id.take().unwrap_or_else(|| file_stem(file));
    project
        .agents
        .iter()
        .chain(&project.users)
        .chain([&id])
        .try_for_each(|id| check_id("id", Some(id)))?;
    let rules = project
        .tools
        .iter()
        .map(|rule| rule.parse::<ToolRule>().map(String::from));
    project.tools = rules
        .collect::<Result<_, _>>()
        .map_err(anyhow::Error::msg)?;
    project.members_only |= !project.members().is_empty();
    Ok((id, project))
}

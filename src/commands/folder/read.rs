//! Reads a whole folder, so that a mistake in any file is found before anything is changed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use toolbus_core::manifest::decode;
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::{Manifest, Name, check_id};

use super::Project;
use crate::commands::tool_files;

#[derive(Default)]
pub(super) struct Folder {
    pub tools: BTreeMap<String, Manifest>,
    pub projects: BTreeMap<String, Project>,
    pub policies: BTreeMap<Name, String>,
}

pub(super) fn folder(path: &Path) -> anyhow::Result<Folder> {
    let [tools, projects, policies] = ["tools", "projects", "policies"].map(|name| path.join(name));
    let is_one = [&tools, &projects, &policies].iter().any(|part| part.is_dir());
    ensure!(
        is_one,
        "{} holds none of the folders tools, projects and policies: `toolbus export` writes an example",
        path.display()
    );
    let mut folder = Folder::default();
    let manifests =
        if tools.is_dir() && !tool_files::entries(&tools)?.is_empty() { tool_files::find(&tools)? } else { Vec::new() };
    gather(manifests, &mut folder.tools, |file| {
        tool_files::load(file).map(|manifest| (manifest.tool_id.to_string(), manifest))
    })?;
    gather(files(&projects, &["yaml", "yml", "json"])?, &mut folder.projects, project)?;
    gather(files(&policies, &["rego"])?, &mut folder.policies, |file| {
        // Normalize line endings, so that a checkout with CRLF does not count as a change.
        Ok((stem(file).parse().map_err(anyhow::Error::msg)?, text(file)?.replace("\r\n", "\n")))
    })?;
    Ok(folder)
}

fn gather<K: Ord, T>(
    files: Vec<PathBuf>,
    into: &mut BTreeMap<K, T>,
    read: impl Fn(&Path) -> anyhow::Result<(K, T)>,
) -> anyhow::Result<()> {
    for file in files {
        let (name, thing) = read(&file).with_context(|| file.display().to_string())?;
        ensure!(into.insert(name, thing).is_none(), "{}: another file has the same id", file.display());
    }
    Ok(())
}

fn files(folder: &Path, extensions: &[&str]) -> anyhow::Result<Vec<PathBuf>> {
    let all = if folder.is_dir() { tool_files::entries(folder)? } else { Vec::new() };
    let is_wanted = |path: &PathBuf| {
        path.extension().is_some_and(|own| extensions.iter().any(|known| own.eq_ignore_ascii_case(known)))
    };
    Ok(all.into_iter().filter(is_wanted).collect())
}

fn stem(file: &Path) -> String {
    file.file_stem().unwrap_or_default().to_string_lossy().into_owned()
}

fn text(file: &Path) -> anyhow::Result<String> {
    Ok(decode(&std::fs::read(file)?)?.into_owned())
}

fn project(file: &Path) -> anyhow::Result<(String, Project)> {
    let mut project = serde_saphyr::from_str::<Option<Project>>(&text(file)?)?.unwrap_or_default();
    let id = project.project_id.take().unwrap_or_else(|| stem(file));
    project.agents.iter().chain(&project.users).chain([&id]).try_for_each(|id| check_id("id", Some(id)))?;
    let rules = project.tools.iter().map(|rule| rule.parse::<ToolRule>().map(String::from));
    project.tools = rules.collect::<Result<_, _>>().map_err(anyhow::Error::msg)?;
    project.members_only |= !project.members().is_empty();
    Ok((id, project))
}

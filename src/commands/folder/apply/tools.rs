//! Plans the registrations and the changes of status that make a tenant's tools match a folder's.

use std::collections::HashSet;

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use toolbus_client::{Code, Error, Http};
use toolbus_schemas::api::{Bundle, VersionInfo};
use toolbus_schemas::version::{self, ToolStatus};
use toolbus_schemas::{Manifest, Name};

use super::Change;

pub(super) async fn plan(http: &Http, bundles: Vec<Bundle>) -> anyhow::Result<Vec<Change>> {
    let mut changes = Vec::new();
    let mut registered = HashSet::new();
    for bundle in presets_last(bundles)? {
        changes.extend(plan_bundle(http, bundle, &mut registered).await?);
    }
    Ok(changes)
}

/// Puts each preset after the tool that it calls, from which it takes its schemas.
fn presets_last(mut left: Vec<Bundle>) -> anyhow::Result<Vec<Bundle>> {
    let mut ordered = Vec::new();
    while !left.is_empty() {
        let tools = left.iter().flat_map(|bundle| &bundle.tools);
        let unordered: HashSet<_> = tools.map(|tool| tool.tool_id.clone()).collect();
        let is_ready = |bundle: &mut Bundle| {
            let mut presets = bundle.tools.iter().filter_map(|tool| tool.run.preset());
            presets.all(|preset| !unordered.contains(&preset.tool_id))
        };
        let before = ordered.len();
        ordered.extend(left.extract_if(.., is_ready));
        if ordered.len() == before {
            bail!(
                "the preset {} leads to a circle of presets",
                left[0].tools[0].tool_id
            );
        }
    }
    Ok(ordered)
}

/// `registered` has the tools that earlier changes register.
async fn plan_bundle(
    http: &Http,
    bundle: Bundle,
    registered: &mut HashSet<Name>,
) -> anyhow::Result<Vec<Change>> {
    let mut changed = Vec::new();
    let mut changes = Vec::new();
    for manifest in bundle.whole_manifests() {
        let Manifest {
            tool_id, version, ..
        } = &manifest;
        let planned = plan_tool(http, &manifest).await;
        let (is_new, statuses) = planned.with_context(|| format!("the tool {tool_id}"))?;
        changes.extend(statuses);
        if let Some(preset) = manifest.run.preset()
            && is_new
            && !registered.contains(&preset.tool_id)
        {
            let called = http.tool(&preset.tool_id, None).await;
            called.with_context(|| format!("the preset {tool_id} calls {}", preset.tool_id))?;
        }
        let preset = manifest.run.preset().filter(|_| version.is_none());
        if is_new || preset.is_some_and(|preset| registered.contains(&preset.tool_id)) {
            registered.insert(tool_id.clone());
            let at_version = version
                .as_ref()
                .map(|version| format!("{tool_id}@{version}"));
            changed.push(at_version.unwrap_or(tool_id.to_string()));
        }
    }
    if !changed.is_empty() {
        changes.insert(0, Change::Register(bundle, changed));
    }
    Ok(changes)
}

/// Returns whether the manifest must be registered, and the changes of status that make calls use
/// its version. If the file was reverted to an older version, later versions are deprecated.
async fn plan_tool(http: &Http, manifest: &Manifest) -> anyhow::Result<(bool, Vec<Change>)> {
    #[derive(Deserialize)]
    struct RegisteredTool {
        shared: bool,
        versions: Vec<VersionInfo>,
    }
    let tool_id = manifest.tool_id.to_string();
    let mut versions = match http.tool(&tool_id, None).await {
        Err(Error::Refused(error)) if error.code == Code::TOOL_NOT_FOUND => Vec::new(),
        found => Some(found?.parse::<RegisteredTool>()?)
            .filter(|known| !known.shared)
            .map(|known| known.versions)
            .unwrap_or_default(),
    };
    // Registering the tool is what ends a draft.
    let is_draft = |each: &VersionInfo| version::is_draft(&each.version);
    let has_draft = versions
        .iter()
        .any(|each| is_draft(each) && each.status == ToolStatus::Active);
    versions.retain(|each| !is_draft(each));
    let status = |each: &VersionInfo, status| {
        Change::SetStatus(tool_id.clone(), Some(each.version.to_string()), status)
    };
    let same = versions.iter().find(|each| {
        manifest
            .version
            .as_ref()
            .is_none_or(|asked| each.version == *asked)
    });
    let mut kept = None;
    if let Some(same) = same {
        let is_unchanged = has_content(http, same, manifest).await?;
        // Only a coordinator can compare a preset's sensitive values with the sealed ones.
        ensure!(
            is_unchanged || manifest.version.is_none() || manifest.run.preset().is_some(),
            "{} is taken, and a version never changes: raise `version` or leave it out",
            same.version
        );
        kept = is_unchanged.then_some(same);
    }
    // After a rollback, the version that calls get is not the newest.
    let in_use = versions
        .iter()
        .find(|each| each.status == ToolStatus::Active);
    if let (None, None, Some(in_use)) = (kept, &manifest.version, in_use)
        && same.is_some_and(|newest| newest.version != in_use.version)
    {
        kept = has_content(http, in_use, manifest).await?.then_some(in_use);
    }
    let later = versions.iter().filter(|each| {
        each.status == ToolStatus::Active
            && manifest
                .version
                .as_ref()
                .is_some_and(|asked| each.version > *asked)
    });
    let later: Vec<_> = later
        .map(|each| status(each, ToolStatus::Deprecated))
        .collect();
    let has_active = versions
        .iter()
        .any(|each| each.status == ToolStatus::Active);
    let first = match kept {
        // With no active version, calls already use this deprecated one.
        Some(kept) if kept.status == ToolStatus::Deprecated && !has_active => None,
        Some(kept) => (kept.status != ToolStatus::Active).then(|| status(kept, ToolStatus::Active)),
        None => None,
    };
    Ok((
        kept.is_none() || has_draft,
        first.into_iter().chain(later).collect(),
    ))
}

async fn has_content(
    http: &Http,
    version: &VersionInfo,
    manifest: &Manifest,
) -> Result<bool, Error> {
    if version.status == ToolStatus::Removed {
        return Ok(false);
    }
    let stored = http
        .manifest(&manifest.tool_id, Some(&version.version.to_string()))
        .await?;
    let mut manifest = manifest.clone();
    // Registration takes these from the tool that a preset calls.
    if manifest.run.preset().is_some() {
        manifest.parameters_schema = stored.parameters_schema.clone();
        manifest.result_schema = stored.result_schema.clone();
        manifest.side_effects = stored.side_effects;
        manifest.idempotent = stored.idempotent;
    }
    Ok(normalized_content(stored) == normalized_content(manifest))
}

/// Returns the manifest's content in a form for comparison, in which a file is the same whether it
/// was written as text or in base64.
fn normalized_content(mut manifest: Manifest) -> serde_json::Value {
    for file in manifest
        .run
        .files_mut()
        .into_iter()
        .flat_map(|files| files.values_mut())
    {
        *file = file
            .bytes()
            .map_or(file.clone(), |bytes| bytes.into_owned().into());
    }
    manifest.canonical_content()
}

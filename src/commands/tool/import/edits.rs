//! Finds the hand edits that an import would overwrite, in the folder or in the registry.
//!
//! An imported manifest begins with a checksum of the rest of its text, which distinguishes a
//! person's edit from a change in the API's description.

use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use anyhow::Context;
use futures::{StreamExt, TryStreamExt};
use serde_json::Value;
use toolbus_client::{Error, Http};
use toolbus_infra::crypto::vault::sha256;
use toolbus_schemas::Manifest;

const CHECKSUM_PREFIX: &str =
    "# Imported. Once this file is edited, only `--replace` overwrites it. Checksum: ";
const LOOKUP_CONCURRENCY: usize = 8;

pub fn manifest_path(folder: &Path, manifest: &Manifest) -> PathBuf {
    folder.join(format!("{}.yaml", manifest.tool_id))
}

/// Returns a manifest's text with the checksum line in front, as it is written to its file.
pub fn with_checksum(text: &str) -> String {
    let checksum: String = sha256(text.as_bytes())
        .iter()
        .take(8)
        .map(|byte| format!("{byte:02x}"))
        .collect();
    format!("{CHECKSUM_PREFIX}{checksum}\n{text}")
}

/// Returns the name of each edited file or registered tool. The registry is checked only if `http`
/// is given.
pub async fn find(
    tools: &[(Manifest, String)],
    folder: &Path,
    http: Option<&Http>,
) -> anyhow::Result<Vec<String>> {
    let edits = futures::stream::iter(tools)
        .map(|(manifest, text)| find_edit(manifest, text, folder, http));
    let edits: Vec<_> = edits.buffered(LOOKUP_CONCURRENCY).try_collect().await?;
    Ok(edits.into_iter().flatten().collect())
}

async fn find_edit(
    new: &Manifest,
    text: &str,
    folder: &Path,
    http: Option<&Http>,
) -> anyhow::Result<Option<String>> {
    let path = manifest_path(folder, new);
    let old_text = match std::fs::read(&path) {
        // Git may have changed the line endings, which does not count as an edit.
        Ok(bytes) => Some(String::from_utf8_lossy(&bytes).replace("\r\n", "\n")),
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        Err(error) => return Err(error).with_context(|| format!("cannot read {}", path.display())),
    };
    let is_unedited = |old: &str| {
        old == text
            || old
                .split_once('\n')
                .is_some_and(|(_, rest)| with_checksum(rest) == old)
    };
    if old_text.as_deref().is_some_and(|old| !is_unedited(old)) {
        return Ok(Some(path.display().to_string()));
    }

    let Some(http) = http else { return Ok(None) };
    let Some(registered) = registered_content(http, &new.tool_id).await? else {
        return Ok(None);
    };
    let is_from_file = || {
        old_text.is_some_and(|old| {
            toolbus_core::manifest::read(old.as_bytes())
                .is_ok_and(|old| old.canonical_content() == registered)
        })
    };
    let is_imported = registered == new.canonical_content() || is_from_file();
    Ok((!is_imported).then(|| format!("the registered tool {}", new.tool_id)))
}

/// Returns the current manifest content of the caller's own tool with this id, if there is one.
async fn registered_content(http: &Http, tool_id: &str) -> anyhow::Result<Option<Value>> {
    let mut shown: serde_json::Map<String, Value> = match http.tool(tool_id, None).await {
        Ok(shown) => shown.parse()?,
        Err(Error::Refused(error)) if [404, 410].contains(&error.code.http_status()) => {
            return Ok(None);
        }
        Err(error) => {
            return Err(error)
                .context("cannot see which tools are registered; --no-register only writes");
        }
    };
    // For a tool that the caller cannot replace, the coordinator shows only `run.kind`.
    let is_not_ours = shown
        .get("run")
        .and_then(Value::as_object)
        .is_some_and(|run| run.len() == 1);
    if is_not_ours
        || shown
            .get("status")
            .is_some_and(|status| status == "removed")
    {
        return Ok(None);
    }
    shown.retain(|field, _| {
        !["version", "status", "shared", "versions", "locked"].contains(&field.as_str())
    });
    Ok(Some(shown.into()))
}

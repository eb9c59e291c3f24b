//! Makes each tool's search entry from its manifest.

use std::convert::Infallible;
use std::time::Duration;

use toolbus_infra::postgres::{StoreError, tools};
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{Manifest, TenantId, excerpt};

use super::sql::search::entries::{self, SearchEntry};
use crate::{Coordinator, jobs, registry};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
const MAX_DESCRIPTION_BYTES: usize = 1500;
const MAX_TEXT_BYTES: usize = 3000;
const MAX_NAME_CHARS: usize = 128;
const MAX_TAGS: usize = 100;

pub(super) async fn run_indexer(coordinator: &Coordinator) -> Infallible {
    loop {
        if !jobs::was_busy("indexing", refresh(coordinator, None).await) {
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

/// Updates one batch of stale entries, limited to those that `tenant_id` sees if it is given.
/// Returns false if none was stale.
pub(super) async fn refresh(
    coordinator: &Coordinator,
    tenant_id: Option<&TenantId>,
) -> Result<bool, StoreError> {
    let infra = &coordinator.infra;
    let store = &coordinator.infra.store;
    let stale = entries::stale(store, tenant_id).await?;
    let mut made = Vec::new();
    if stale.is_empty() {
        return Ok(false);
    }
    for owned in stale.chunk_by(|a, b| a.owner == b.owner) {
        let owner = &owned[0].owner;
        let ids = Vec::from_iter(owned.iter().map(|each| each.tool_id.as_str()));
        let mut versions = tools::versions_of_many(store, owner, &ids).await?;
        versions.retain(|each| {
            each.is_shared == (owner == tools::SHARED_OWNER) && each.status != ToolStatus::Removed
        });
        for tool in owned {
            let own: Vec<_> = versions
                .iter()
                .filter(|each| each.tool_id == tool.tool_id)
                .cloned()
                .collect();
            let mut found = None;
            if let Ok(best) = registry::choose(&tool.tool_id, None, &own)
                && let Ok(definition) = infra.catalog.get(best.id).await?
                && definition.manifest.run.profile().is_listed
            {
                found = Some(entry(
                    &definition.manifest,
                    best.status
                        .check_callable(&tool.tool_id, &best.version)
                        .is_ok(),
                ));
            }
            made.push((tool, found));
        }
    }
    if entries::refresh(store, &made).await.is_err() {
        for one in made.chunks(1) {
            match entries::refresh(store, one).await {
                Err(error) if error.is_data_error() => {
                    tracing::warn!(
                        owner = one[0].0.owner.as_str(),
                        tool = one[0].0.tool_id,
                        %error,
                        "leaving a tool out of the search"
                    );
                    entries::refresh(store, &[(one[0].0, None)]).await?;
                }
                done => done?,
            }
        }
    }
    coordinator.embeddings.poll_interval.wake();
    Ok(true)
}

fn entry(manifest: &Manifest, is_callable: bool) -> SearchEntry {
    let id = split_identifier(&manifest.tool_id);
    let title = manifest.tool_name.as_deref();
    let name = title
        .filter(|title| name_key(title) != name_key(&id))
        .map_or(id.clone(), |title| format!("{id}, {title}"));
    let mut parts = vec![format!(
        "{name}: {}",
        excerpt(manifest.description.trim(), MAX_DESCRIPTION_BYTES)
    )];
    parts.extend(
        manifest
            .category
            .iter()
            .chain(&manifest.tags)
            .map(|word| split_identifier(word)),
    );
    parts.extend(
        manifest
            .examples
            .iter()
            .filter_map(|example| example.intent.clone()),
    );
    SearchEntry {
        is_callable,
        side_effects: manifest.side_effects,
        category: manifest.category.as_deref().map(label),
        tags: manifest
            .tags
            .iter()
            .take(MAX_TAGS)
            .map(|tag| label(tag))
            .collect(),
        names: title
            .into_iter()
            .chain([&*id])
            .map(name_key)
            .filter(|key| !key.is_empty())
            .collect(),
        text: storable(&excerpt(&parts.join("\n"), MAX_TEXT_BYTES)),
        replaces: manifest.replaces.clone(),
        requires: manifest.requires.clone(),
    }
}

/// Removes what PostgreSQL cannot index: NUL characters, and the excess of a word that is too long.
pub(super) fn storable(text: &str) -> String {
    let mut run = 0;
    let kept = |letter: &char| {
        run = if letter.is_ascii_whitespace() {
            0
        } else {
            run + 1
        };
        run <= 2 * MAX_NAME_CHARS
    };
    text.chars()
        .map(|letter| if letter == '\0' { ' ' } else { letter })
        .filter(kept)
        .collect()
}

/// Normalizes a tag or a category for comparison.
pub(super) fn label(text: &str) -> String {
    storable(&excerpt(text, 2 * MAX_NAME_CHARS))
}

/// Normalizes a name, so that `csv_parser`, `CSV Parser` and `csvParser` are equal.
pub(super) fn name_key(name: &str) -> String {
    name.chars()
        .filter(|letter| letter.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .take(MAX_NAME_CHARS)
        .collect()
}

/// Splits an identifier into words.
fn split_identifier(name: &str) -> String {
    let letters = Vec::from_iter(name.chars());
    let mut words = String::new();
    for (at, letter) in letters.iter().enumerate() {
        let before = at.checked_sub(1).map(|at| letters[at]);
        let after = letters.get(at + 1);
        let ends_a_word =
            |before: char| before.is_lowercase() || after.is_some_and(|after| after.is_lowercase());
        if letter.is_uppercase() && before.is_some_and(ends_a_word) {
            words.push(' ');
        }
        words.push(if matches!(letter, '_' | '-') {
            ' '
        } else {
            *letter
        });
    }
    words.split_whitespace().collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_identifier_is_split_into_words() {
        for (name, words) in [
            ("github__create-issue", "github create issue"),
            ("PDFReaderTool", "PDF Reader Tool"),
            ("getURL", "get URL"),
            ("_", ""),
        ] {
            assert_eq!(split_identifier(name), words);
            assert_eq!(name_key(name), name_key(&words.to_uppercase()));
        }
    }
}

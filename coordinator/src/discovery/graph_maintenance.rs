//! The scheduled jobs that link similar tools, and that decay and prune the usage graph.

use toolbus_infra::postgres::Store;
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::TenantId;
use toolbus_schemas::api::Search;
use toolbus_schemas::capability::ToolNameSet;

use super::sql::graph::maintenance;
use super::sql::intents;
use super::sql::search::matches::MatchQuery;
use super::sql::search::{entries, vectors};
use super::{rounded, search};
use crate::Coordinator;

const MAX_SIMILAR_TOOLS: usize = 5;
const MIN_SIMILARITY: f64 = 0.5;

/// Links each tool to its most similar ones. It uses the stored vectors, so it needs no embedding
/// model.
pub(super) async fn link_similar_tools(coordinator: &Coordinator) -> Result<(), StoreError> {
    let store = &coordinator.infra.store;
    let Some(model) = super::sql::search::models::current(store).await? else {
        return Ok(());
    };
    let everything = ToolNameSet::common_to([]);
    let no_words = Search::default();
    let mut after = (TenantId::none(), String::new());
    loop {
        let mut tools = vectors::without_similar_tools(store, model.id, &after).await?;
        for owned in tools.chunk_by(|a, b| a.0 == b.0) {
            let survey = search::refresh_and_survey(coordinator, &owned[0].0, model.id).await?;
            for (owner, tool_id) in owned {
                let Some((_, Some(vector))) = entries::get(store, owner, tool_id, model.id).await?
                else {
                    continue;
                };
                let query = MatchQuery {
                    tenant_id: owner,
                    allowed_tools: &everything,
                    search: &no_words,
                    name: "",
                    embedding: Some((model.id, &vector)),
                    nearest_by_intent: &[],
                    is_approximate: false,
                    candidates_per_method: 40,
                };
                let found = search::candidates(store, query, &survey).await?.into_iter();
                let mut similar: Vec<_> = found
                    .filter_map(|each| Some((each.tool_id, rounded(each.described?))))
                    .collect();
                similar.retain(|(other, similarity)| {
                    other != tool_id && *similarity >= MIN_SIMILARITY
                });
                similar.sort_by(|a, b| b.1.total_cmp(&a.1));
                similar.truncate(MAX_SIMILAR_TOOLS);
                maintenance::replace_similar_tools(store, owner, tool_id, &similar).await?;
            }
        }
        let Some(last) = tools.pop() else {
            return Ok(());
        };
        after = last;
    }
}

pub(super) async fn decay(store: &Store) -> Result<(), StoreError> {
    while maintenance::decay(store).await? > 0 {}
    while maintenance::prune(store).await? > 0 {}
    while intents::expire(store).await? > 0 {}
    Ok(())
}

//! Answers a search, among the tools of one caller.

use std::sync::Arc;
use std::time::Instant;

use serde_json::{Map, Value};
use toolbus_infra::postgres::Store;
use toolbus_infra::postgres::StoreError;
use toolbus_schemas::api::{Feature, Hit, Hits, Search, SearchMode, SearchStatus};
use toolbus_schemas::{CallError, Code, Json, Manifest, Name, TenantId, excerpt};

use super::embedding_index::ReadyModel;
use super::index::{self, label, name_key, storable};
use super::learning::LearnedVectors;
use super::sql::graph::count;
use super::sql::search::entries::{self, IndexStatus};
use super::sql::search::matches::{self, Match, MatchQuery};
use super::{rank, rounded, search_error};
use crate::Coordinator;
use crate::access::Caller;
use crate::admission::callable_tools::CallableTools;

const MAX_QUERY_BYTES: usize = 2048;
/// With fewer tools than this, comparing every vector is as quick as the index, and misses none.
const MIN_TOOLS_FOR_VECTOR_INDEX: i64 = 2000;
const MIN_CANDIDATES: u32 = 60;
/// If the vector index returns fewer of the caller's tools than this, other tenants' tools have
/// crowded them out.
const MIN_NEAR_MATCHES: usize = 20;
const MAX_CANDIDATES: u32 = 20_000;
/// More tools are passed in than are needed, since the search's filters rule some out.
const LEARNED_TOOLS_PER_CANDIDATE: usize = 16;
const MAX_REFRESHES_BEFORE_SEARCH: usize = 5;

/// Runs the built-in `search_tools` tool.
pub(crate) async fn run_search_tool(
    coordinator: &Coordinator,
    caller: &Caller,
    parameters: &Json,
) -> Result<Json, CallError> {
    let malformed = |error: serde_json::Error| {
        let problem = error.to_string();
        CallError::for_field(Code::SCHEMA_VIOLATION, "parameters", excerpt(&problem, 400))
    };
    let mut fields: Map<String, Value> = parameters.parse().map_err(malformed)?;
    let is_description = fields.remove("describe") == Some(true.into());
    let wanted: Search = serde_json::from_value(fields.into()).map_err(malformed)?;
    let callable_tools = CallableTools::for_caller(coordinator, caller).await?;
    if is_description {
        return describe(&callable_tools, wanted.query).await;
    }
    let Hits {
        items,
        mode,
        notice,
        ..
    } = search(&callable_tools, wanted).await?;
    Ok(serde_json::json!({"items": items, "mode": mode, "notice": notice}).into())
}

/// Gives the one tool of this name, with the schema of its result.
async fn describe(callable_tools: &CallableTools<'_>, tool_id: String) -> Result<Json, CallError> {
    let names = Vec::from_iter(Name::is_valid(&tool_id).then_some(tool_id));
    let found = callable_tools.first_callable(names, |name| name, |_| true, 1);
    let Some((_, tool)) = found.await?.pop() else {
        let problem = "names no tool that this caller may call";
        return Err(CallError::for_field(Code::TOOL_NOT_FOUND, "query", problem));
    };
    let manifest = &tool.manifest;
    let item = serde_json::json!({
        "tool_id": manifest.tool_id,
        "version": tool.version,
        "description": manifest.description,
        "side_effects": manifest.side_effects,
        "parameters_schema": manifest.parameters_schema,
        "result_schema": manifest.result_schema,
    });
    Ok(serde_json::json!({"items": [item]}).into())
}

pub(crate) async fn search(
    callable_tools: &CallableTools<'_>,
    wanted: Search,
) -> Result<Hits, CallError> {
    let began = Instant::now();
    let _permit = callable_tools
        .coordinator
        .search_limiter
        .acquire(callable_tools.tenant_id())
        .await?;
    let hits = find(callable_tools, wanted, None).await?;
    metrics::histogram!("toolbus_search_seconds", "mode" => hits.mode.as_str())
        .record(began.elapsed());
    Ok(hits)
}

/// Returns the tools that match a text. The caller must already hold a search permit.
pub(super) async fn matching_text(
    callable_tools: &CallableTools<'_>,
    query: String,
    limit: u32,
) -> Result<Vec<Hit>, CallError> {
    Ok(find(
        callable_tools,
        Search {
            query,
            limit: Some(limit),
            ..Search::default()
        },
        None,
    )
    .await?
    .items)
}

/// Returns the tools most similar to `tool_id`, including that tool itself.
pub(super) async fn similar_to(
    callable_tools: &CallableTools<'_>,
    tool_id: &str,
    limit: u32,
) -> Result<Vec<Hit>, CallError> {
    let coordinator = callable_tools.coordinator;
    let store = &callable_tools.coordinator.infra.store;
    let model = coordinator
        .embeddings
        .ready()
        .map_or(0, |ready| ready.model);
    refresh_and_survey(coordinator, callable_tools.tenant_id(), model)
        .await
        .map_err(search_error)?;
    let Some((query, vector)) = entries::get(store, callable_tools.tenant_id(), tool_id, model)
        .await
        .map_err(search_error)?
    else {
        return Ok(Vec::new());
    };
    Ok(find(
        callable_tools,
        Search {
            query,
            limit: Some(limit),
            ..Search::default()
        },
        vector,
    )
    .await?
    .items)
}

/// Runs a search. `known` is the query's vector, if it is already stored.
async fn find(
    callable_tools: &CallableTools<'_>,
    mut search: Search,
    known: Option<Vec<f32>>,
) -> Result<Hits, CallError> {
    let coordinator = callable_tools.coordinator;
    let tenant_id = callable_tools.tenant_id();
    let limit = super::limit(search.limit)?;
    search.query = storable(&excerpt(&search.query, MAX_QUERY_BYTES))
        .trim()
        .to_owned();
    if search.query.is_empty() {
        return Err(CallError::for_field(
            Code::MALFORMED,
            "query",
            "must say what the tool should do, or name it",
        ));
    }
    search
        .category
        .iter_mut()
        .chain(&mut search.tags)
        .for_each(|word| *word = label(word));
    let (ready, survey) = readiness(callable_tools).await.map_err(search_error)?;
    let began = Instant::now();
    let embedding = match (ready, known) {
        (Ok(ready), Some(known)) => Ok((ready.model, known)),
        (Ok(ready), None) => coordinator
            .embeddings
            .embed_query(&ready, &search.query)
            .await
            .map(|vector| (ready.model, vector)),
        (Err(why), _) => Err(why),
    };
    let embedding_ms = rounded(began.elapsed().as_secs_f64() * 1000.0);
    let among = callable_tools.names();
    let name = name_key(&search.query);
    let (model, vector) = embedding
        .as_ref()
        .map_or((0, &[][..]), |(model, vector)| (*model, &vector[..]));
    let mut learned = Arc::<LearnedVectors>::default();
    if embedding.is_ok() && callable_tools.has_feature(Feature::Learning) {
        learned = coordinator
            .learned
            .get(&coordinator.infra.store, tenant_id, model)
            .await
            .map_err(search_error)?;
    }
    let nearest_by_intent = learned.nearest(vector, &among);
    let mut wanted = MatchQuery {
        tenant_id,
        allowed_tools: &among,
        search: &search,
        name: &name,
        embedding: embedding.is_ok().then_some((model, vector)),
        nearest_by_intent: &[],
        is_approximate: false,
        candidates_per_method: MIN_CANDIDATES.max(2 * limit + 2),
    };
    // The caller's version ranges can rule out tools that the index returned, so this may have to
    // fetch more.
    let items = loop {
        wanted.nearest_by_intent = &nearest_by_intent[..nearest_by_intent
            .len()
            .min(LEARNED_TOOLS_PER_CANDIDATE * wanted.candidates_per_method as usize)];
        let mut found = candidates(&coordinator.infra.store, wanted, &survey)
            .await
            .map_err(search_error)?;
        for tool in &mut found {
            tool.learning = learned.learning_for(vector, tool);
        }
        let tools = callable_tools
            .first_callable(
                rank::rank(&found, &search.query),
                |(tool_id, _)| tool_id,
                |tool| passes_filters(&search, tool),
                limit,
            )
            .await?;
        if tools.len() == limit as usize
            || found.len() < wanted.candidates_per_method as usize / 2
            || wanted.candidates_per_method > MAX_CANDIDATES
        {
            break tools;
        }
        wanted.candidates_per_method *= 4;
    };
    let items = items.into_iter().map(|((tool_id, score), tool)| Hit {
        tool_id,
        score: rounded(score),
        version: tool.version.clone(),
        tool_name: tool.manifest.tool_name.clone(),
        description: tool.manifest.description.clone(),
        category: tool.manifest.category.clone(),
        tags: tool.manifest.tags.clone(),
        side_effects: tool.manifest.side_effects,
        parameters_schema: tool.manifest.parameters_schema.clone(),
    });
    let (mode, notice) = mode_and_notice(embedding.err(), &survey);
    Ok(Hits {
        items: items.collect(),
        next_cursor: None,
        mode,
        notice,
        embedding_ms,
    })
}

/// Applies the filters again: the index filtered by each tool's default version, and this caller
/// may get another.
fn passes_filters(search: &Search, tool: &Manifest) -> bool {
    search
        .category
        .as_ref()
        .is_none_or(|wanted| tool.category.as_deref().map(label).as_ref() == Some(wanted))
        && search
            .tags
            .iter()
            .all(|wanted| tool.tags.iter().any(|tag| label(tag) == *wanted))
        && (search.side_effects.is_empty() || search.side_effects.contains(&tool.side_effects))
}

pub(super) async fn candidates(
    store: &Store,
    wanted: MatchQuery<'_>,
    survey: &IndexStatus,
) -> Result<Vec<Match>, StoreError> {
    if wanted.embedding.is_some() && survey.tools >= MIN_TOOLS_FOR_VECTOR_INDEX {
        let found = matches::find(
            store,
            MatchQuery {
                is_approximate: true,
                ..wanted
            },
        )
        .await?;
        if found.iter().filter(|each| each.is_near).count()
            >= MIN_NEAR_MATCHES.max(wanted.candidates_per_method as usize / 2)
        {
            return Ok(found);
        }
    }
    matches::find(store, wanted).await
}

/// Describes the state of the tenant's index. It first indexes new registrations, so that a tool
/// can be found as soon as it can be called.
pub(super) async fn refresh_and_survey(
    coordinator: &Coordinator,
    tenant_id: &TenantId,
    model: i32,
) -> Result<IndexStatus, StoreError> {
    let mut refreshes = 0..MAX_REFRESHES_BEFORE_SEARCH;
    loop {
        let survey = entries::index_status(
            &coordinator.infra.store,
            tenant_id,
            model,
            MIN_TOOLS_FOR_VECTOR_INDEX,
        )
        .await?;
        if !survey.has_stale || refreshes.next().is_none() {
            return Ok(survey);
        }
        index::refresh(coordinator, Some(tenant_id)).await?;
    }
}

async fn readiness(
    callable_tools: &CallableTools<'_>,
) -> Result<(Result<ReadyModel, &'static str>, IndexStatus), StoreError> {
    let ready = if callable_tools.has_feature(Feature::SemanticSearch) {
        callable_tools.coordinator.embeddings.ready()
    } else {
        Err("`semantic_search` is switched off")
    };
    let survey = refresh_and_survey(
        callable_tools.coordinator,
        callable_tools.tenant_id(),
        ready.as_ref().map_or(0, |ready| ready.model),
    )
    .await?;
    let is_indexed = !survey.is_changing
        && (survey.without_vector < survey.tools || survey.tools == MIN_TOOLS_FOR_VECTOR_INDEX);
    Ok((
        ready.and_then(|ready| {
            is_indexed
                .then_some(ready)
                .ok_or("the tools are being indexed")
        }),
        survey,
    ))
}

fn mode_and_notice(why_not: Option<&str>, survey: &IndexStatus) -> (SearchMode, Option<String>) {
    match why_not {
        Some(why) => (
            SearchMode::Text,
            Some(format!("matched by words alone: {why}")),
        ),
        None => (
            SearchMode::Semantic,
            (survey.without_vector > 0).then(|| {
                "some tools have no vector yet, and were matched by words alone".to_owned()
            }),
        ),
    }
}

pub(crate) async fn status(callable_tools: &CallableTools<'_>) -> Result<SearchStatus, StoreError> {
    let coordinator = callable_tools.coordinator;
    let store = &callable_tools.coordinator.infra.store;
    // The lag is read first, so that a call which is processed meanwhile shows up in the counts
    // below.
    let lag_seconds = count::lag_seconds(store).await?;
    let (ready, survey) = readiness(callable_tools).await?;
    let model = coordinator.embeddings.ready().ok().map(|ready| ready.model);
    let (tools, intents, pending) =
        entries::embedding_progress(store, callable_tools.tenant_id(), model.unwrap_or(i32::MAX))
            .await?;
    let (mode, notice) = mode_and_notice(ready.err(), &survey);
    let model = model
        .and(coordinator.config.embedding.as_ref())
        .map(|source| source.name().to_owned());
    Ok(SearchStatus {
        mode,
        notice,
        model,
        tools,
        intents,
        pending,
        lag_seconds,
    })
}

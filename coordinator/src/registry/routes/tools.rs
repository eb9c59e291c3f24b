//! Routes for tools and their cached results.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use futures::{StreamExt, TryStreamExt};
use serde_json::json;
use toolbus_budget::run_blocking;
use toolbus_infra::Infra;
use toolbus_infra::memory;
use toolbus_infra::postgres::tools;
use toolbus_infra::redis::results;
use toolbus_schemas::Manifest;
use toolbus_schemas::api::ToolDetails;
use toolbus_schemas::api::endpoints::{self, ToolListQuery, VersionQuery};
use toolbus_schemas::api::{
    CacheCleared, CacheStats, Page, Registered, Role, StatusChanged, ToolSummary, VersionInfo,
};
use toolbus_schemas::version::{self, ToolStatus};
use toolbus_schemas::{AgentContext, CallError, Code};

use crate::access::Principal;
use crate::admission::callable_tools::{CallableTools, MAX_PAGE_WEIGHT};
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::body::{BodyKind, ReceivedBody, UnreadBody};
use crate::ingress::http::extract::{CallerContext, PathId, Query, TenantMember};
use crate::ingress::http::handler::{HandledBy, RawReply, RouteHandler};
use crate::ingress::http::{ApiResult, App, page, page_size};
use crate::ingress::model_api;

const LOAD_CONCURRENCY: usize = 3;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::RegisterTool::handled_by(register),
        endpoints::RegisterBundle::handled_by(register_bundle),
        endpoints::ListTools::handled_by(list),
        endpoints::GetTool::handled_by(show),
        endpoints::GetManifest::handled_by(manifest),
        endpoints::RemoveTool::handled_by(remove),
        endpoints::DeprecateTool::handled_by(deprecate),
        endpoints::DisableTool::handled_by(disable),
        endpoints::EnableTool::handled_by(enable),
        endpoints::GetToolSearch::handled_by(show_tool_named_search),
        endpoints::RemoveToolSearch::handled_by(remove_tool_named_search),
        endpoints::ClearCache::handled_by(clear_cache),
        endpoints::GetCacheStats::handled_by(cache_stats),
    ]
}

async fn register(
    State(app): State<App>,
    admin: Principal,
    body: UnreadBody,
) -> ApiResult<(StatusCode, Audited<Registered>)> {
    let ReceivedBody {
        bytes,
        reservation: _reservation,
    } = body.read(BodyKind::Manifest).await?;
    let manifest = app
        .coordinator
        .infra
        .budget
        .evaluator
        .read_manifest(admin.owner(), &bytes)
        .await?;
    drop(bytes);
    let registered = app
        .coordinator
        .registry
        .register(admin.owner(), manifest)
        .await?;
    Ok((
        if registered.created {
            StatusCode::CREATED
        } else {
            StatusCode::OK
        },
        with_audit(registered.tool_id.clone(), registered),
    ))
}

async fn register_bundle(
    State(app): State<App>,
    admin: Principal,
    body: UnreadBody,
) -> ApiResult<Audited<Page<Registered>>> {
    let ReceivedBody {
        bytes,
        reservation: _reservation,
    } = body.read(BodyKind::Manifest).await?;
    let evaluator = &app.coordinator.infra.budget.evaluator;
    let bundle = evaluator.read_bundle(admin.owner(), &bytes).await?;
    drop(bytes);
    let registry = &app.coordinator.registry;
    let items = registry.register_bundle(admin.owner(), bundle).await?;
    let names: Vec<_> = items.iter().map(|each| each.tool_id.as_str()).collect();
    let subject = names.join(",");
    let next_cursor = None;
    Ok(with_audit(subject, Page { items, next_cursor }))
}

/// A page may be short where the key lists only some tools, or where they are huge.
async fn list(
    State(app): State<App>,
    reader: Principal,
    CallerContext(context): CallerContext,
    Query(query): Query<ToolListQuery>,
) -> ApiResult<RawReply<Page<ToolSummary>>> {
    if let Some(format) = query.format {
        let Principal::Member(bearer) = &reader else {
            return Err(CallError::for_field(
                Code::NOT_ALLOWED,
                "format",
                "lists what a tenant's key may call: use one",
            )
            .into());
        };
        let caller = app
            .coordinator
            .access
            .identify(&context, Some(bearer))
            .await?;
        let callable_tools = CallableTools::for_caller(&app.coordinator, &caller).await?;
        let page = model_api::list(&callable_tools, format, &query).await?;
        return Ok(RawReply::new(Json(page)));
    }
    let registry = &app.coordinator.registry;
    let size = page_size(query.limit);
    let found = page(
        registry
            .page(reader.owner(), &query.cursor, size + 1)
            .await?,
        size,
        |tool| tool.tool_id.clone(),
    );
    let mut items = Vec::new();
    let visible: Vec<_> = found
        .items
        .iter()
        .filter(|tool| may_see(&reader, &tool.tool_id))
        .collect();
    let loading: Vec<_> = visible
        .iter()
        .map(|found| registry.definition(found))
        .collect();
    let mut tools = futures::stream::iter(loading).buffered(LOAD_CONCURRENCY);
    let mut weight = 0;
    let mut cut_after = None;
    for found in visible {
        if weight > MAX_PAGE_WEIGHT {
            cut_after = items.last().map(|last: &ToolSummary| last.tool_id.clone());
            break;
        }
        let Some(tool) = tools.try_next().await? else {
            break;
        };
        if !is_offered(&app, &reader, &tool.manifest).await? {
            continue;
        }
        weight += tool.memory_bytes;
        let manifest = tool.manifest.clone();
        items.push(ToolSummary {
            tool_id: found.tool_id.clone(),
            version: found.version.clone(),
            status: found.status,
            shared: found.is_shared,
            kind: manifest.run.kind().to_owned(),
            tool_name: manifest.tool_name,
            description: manifest.description,
            category: manifest.category,
            tags: manifest.tags,
            side_effects: manifest.side_effects,
            parameters_schema: manifest.parameters_schema,
        });
    }
    Ok(RawReply::new(Json(Page {
        items,
        next_cursor: cut_after.or(found.next_cursor.clone()),
    })))
}

/// The manifest without its files. Only those who manage the tool see its command and environment.
async fn show(
    State(app): State<App>,
    reader: Principal,
    PathId(id): PathId,
    Query(query): Query<VersionQuery>,
) -> ApiResult<Json<ToolDetails>> {
    if !may_see(&reader, &id) {
        return Err(CallError::for_field(
            Code::NOT_ALLOWED,
            "tool_id",
            "is not among this key's tools",
        )
        .into());
    }
    let registry = &app.coordinator.registry;
    let found = registry
        .find(reader.owner(), &id, query.version.as_deref())
        .await?;
    let tool = registry.definition(&found).await?;
    if !is_offered(&app, &reader, &tool.manifest).await? {
        let problem = "names a tool that exists only where the feature `code` is on";
        return Err(CallError::for_field(Code::TOOL_NOT_FOUND, "tool_id", problem).into());
    }
    let mut versions = registry.versions(reader.owner(), &id).await?;
    versions.sort_by(|a, b| b.version.cmp(&a.version));
    let versions: Vec<_> = versions
        .into_iter()
        .map(|each| VersionInfo {
            version: each.version,
            status: each.status,
        })
        .collect();

    let mut shown = json!(tool.manifest);
    let manages_tool = match &reader {
        Principal::Operator => true,
        Principal::Member(bearer) => bearer.role() == Role::Admin && !found.is_shared,
    };
    if !manages_tool {
        shown["run"] = json!({"kind": tool.manifest.run.kind()});
    } else if let Some(pinned) = toolbus_infra::postgres::tools::pinned::<
        toolbus_packages::PinnedEnvironment,
    >(&app.coordinator.infra.store, found.id)
    .await?
    {
        shown["locked"] = json!(pinned.summary());
    }
    Ok(Json(ToolDetails {
        manifest: shown,
        status: found.status,
        shared: found.is_shared,
        versions,
    }))
}

/// The manifest as it was registered, with its files.
async fn manifest(
    State(app): State<App>,
    admin: Principal,
    PathId(id): PathId,
    Query(query): Query<VersionQuery>,
) -> ApiResult<RawReply<Manifest>> {
    let registry = &app.coordinator.registry;
    let found = registry
        .find(admin.owner(), &id, query.version.as_deref())
        .await?;
    if found.is_shared && admin.tenant_id().is_some() || !may_see(&admin, &id) {
        return Err(CallError::new(
            Code::NOT_ALLOWED,
            "only a key that manages this tool may read it whole",
        )
        .into());
    }
    let mut manifest = registry.definition(&found).await?.manifest.clone();
    let Infra { store, budget, .. } = &*app.coordinator.infra;
    let _reservation = memory::reserve_reply(
        budget,
        admin.owner(),
        tools::files_bytes(store, found.id).await?,
    )
    .await?;
    if let Some(files) = manifest.run.files_mut() {
        *files = run_blocking(tools::files(store, found.id))
            .await?
            .unwrap_or_default();
    }
    Ok(tokio::task::block_in_place(|| {
        RawReply::new(Json(manifest))
    }))
}

async fn remove(
    app: State<App>,
    admin: Principal,
    id: PathId,
    query: Query<VersionQuery>,
) -> ApiResult<Audited<StatusChanged>> {
    set_status(app, admin, id, query, ToolStatus::Removed).await
}

async fn deprecate(
    app: State<App>,
    admin: Principal,
    id: PathId,
    query: Query<VersionQuery>,
) -> ApiResult<Audited<StatusChanged>> {
    set_status(app, admin, id, query, ToolStatus::Deprecated).await
}

async fn disable(
    app: State<App>,
    admin: Principal,
    id: PathId,
    query: Query<VersionQuery>,
) -> ApiResult<Audited<StatusChanged>> {
    set_status(app, admin, id, query, ToolStatus::Disabled).await
}

async fn enable(
    app: State<App>,
    admin: Principal,
    id: PathId,
    query: Query<VersionQuery>,
) -> ApiResult<Audited<StatusChanged>> {
    set_status(app, admin, id, query, ToolStatus::Active).await
}

/// The search's own path, `/v1/tools/search`, would otherwise hide a tool of that name.
async fn show_tool_named_search(
    app: State<App>,
    reader: Principal,
    query: Query<VersionQuery>,
) -> ApiResult<Json<ToolDetails>> {
    show(app, reader, PathId("search".into()), query).await
}

async fn remove_tool_named_search(
    app: State<App>,
    admin: Principal,
    query: Query<VersionQuery>,
) -> ApiResult<Audited<StatusChanged>> {
    remove(app, admin, PathId("search".into()), query).await
}

async fn set_status(
    State(app): State<App>,
    admin: Principal,
    PathId(tool_id): PathId,
    Query(query): Query<VersionQuery>,
    status: ToolStatus,
) -> ApiResult<Audited<StatusChanged>> {
    let only = query.version.as_deref().map(version::parse).transpose();
    let only = only.map_err(|problem| {
        CallError::for_field(Code::MALFORMED, "version", format!("is wrong: {problem}"))
    })?;
    let versions = app
        .coordinator
        .registry
        .set_status(admin.owner(), &tool_id, only.as_ref(), status)
        .await?;
    Ok(with_audit(
        tool_id.clone(),
        StatusChanged { tool_id, versions },
    ))
}

async fn clear_cache(
    State(app): State<App>,
    TenantMember(key): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Audited<CacheCleared>> {
    app.coordinator
        .registry
        .find(&key.tenant_id, &id, None)
        .await?;
    let removed = results::clear(&app.coordinator.infra.redis, &key.tenant_id, &id).await;
    Ok(with_audit(
        id,
        CacheCleared {
            removed: removed.map_err(|_| CallError::unavailable("Redis"))?,
        },
    ))
}

async fn cache_stats(
    State(app): State<App>,
    TenantMember(key): TenantMember,
) -> ApiResult<Json<CacheStats>> {
    let stats = results::stats(&app.coordinator.infra.redis, &key.tenant_id).await;
    Ok(Json(stats.map_err(|_| CallError::unavailable("Redis"))?))
}

/// Whether the tool exists in the reader's tenant, or in the project that its key is bound to.
async fn is_offered(app: &App, reader: &Principal, tool: &Manifest) -> Result<bool, CallError> {
    let (Principal::Member(bearer), true) = (reader, tool.is_code_tool()) else {
        return Ok(true);
    };
    let rules = &app.coordinator.rules;
    let tenant = rules.tenant(&bearer.tenant_id).await?;
    let caller = bearer.to_caller(&AgentContext::default())?;
    let project = rules.project_of(&caller, &tenant).await.ok().flatten();
    Ok(tenant.offers(project.as_deref(), tool))
}

fn may_see(reader: &Principal, tool_id: &str) -> bool {
    match reader {
        Principal::Operator => true,
        Principal::Member(bearer) => bearer.lists_tool(tool_id),
    }
}

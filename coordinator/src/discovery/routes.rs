//! Routes that search, recommend, and read the usage graph.

use std::time::Instant;

use axum::Json;
use axum::extract::State;
use toolbus_schemas::api::IntentsForgotten;
use toolbus_schemas::api::endpoints::{self, ToolQuery};
use toolbus_schemas::api::{
    Advice, Experiment, Hits, NewExperiment, Occasion, Page, Recommendations, Relation, Removed,
    Search, SearchStatus, ToolUsage,
};
use toolbus_schemas::{CallError, Code};

use super::sql::graph::read;
use super::sql::{advice, experiments, intents};
use crate::access::Caller;
use crate::admission::callable_tools::CallableTools;
use crate::discovery::experiments::report;
use crate::discovery::{recommend, search};
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{CallerContext, JsonBody, PathId, Query, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, removed, single_page};
use crate::projects::sql::ProjectId;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::SearchTools::handled_by(search),
        endpoints::GetSearchStatus::handled_by(status),
        endpoints::ForgetIntents::handled_by(forget),
        endpoints::Recommend::handled_by(recommend),
        endpoints::GetToolUsage::handled_by(usage),
        endpoints::ListAdvice::handled_by(advice),
        endpoints::GetExperiment::handled_by(experiment),
        endpoints::StartExperiment::handled_by(start_experiment),
        endpoints::EndExperiment::handled_by(end_experiment),
    ]
}

async fn caller(
    app: &App,
    TenantMember(bearer): TenantMember,
    CallerContext(context): CallerContext,
) -> ApiResult<Caller> {
    Ok(app
        .coordinator
        .access
        .identify(&context, Some(&bearer))
        .await?)
}

async fn search(
    State(app): State<App>,
    member: TenantMember,
    context: CallerContext,
    JsonBody(asked): JsonBody<Search>,
) -> ApiResult<Json<Hits>> {
    let caller = caller(&app, member, context).await?;
    Ok(Json(
        search::search(
            &CallableTools::for_caller(&app.coordinator, &caller).await?,
            asked,
        )
        .await?,
    ))
}

async fn status(
    State(app): State<App>,
    member: TenantMember,
    context: CallerContext,
) -> ApiResult<Json<SearchStatus>> {
    let caller = caller(&app, member, context).await?;
    Ok(Json(
        search::status(&CallableTools::for_caller(&app.coordinator, &caller).await?).await?,
    ))
}

async fn forget(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    Query(query): Query<ToolQuery>,
) -> ApiResult<Audited<IntentsForgotten>> {
    let removed = intents::forget(
        &app.coordinator.infra.store,
        &admin.tenant_id,
        query.tool_id.as_deref(),
    )
    .await?;
    if let Some(tool_id) = query.tool_id.as_deref().filter(|_| removed == 0) {
        app.coordinator
            .registry
            .find(&admin.tenant_id, tool_id, None)
            .await?;
    }
    Ok(with_audit(
        query.tool_id.unwrap_or_else(|| admin.tenant_id.to_string()),
        IntentsForgotten { removed },
    ))
}

async fn recommend(
    State(app): State<App>,
    member: TenantMember,
    context: CallerContext,
    Query(occasion): Query<Occasion>,
) -> ApiResult<Json<Recommendations>> {
    let caller = caller(&app, member, context).await?;
    Ok(Json(
        recommend::recommend(
            &CallableTools::for_caller(&app.coordinator, &caller).await?,
            occasion,
        )
        .await?,
    ))
}

async fn usage(
    State(app): State<App>,
    member: TenantMember,
    context: CallerContext,
    PathId(id): PathId,
) -> ApiResult<Json<ToolUsage>> {
    let caller = caller(&app, member, context).await?;
    let began = Instant::now();
    let callable_tools = CallableTools::for_caller(&app.coordinator, &caller).await?;
    if !callable_tools.is_listed_and_registered(&id).await? {
        return Err(CallError::for_field(
            Code::TOOL_NOT_FOUND,
            "id",
            "names no tool that this key lists",
        )
        .into());
    }
    let mut usage = read::usage(&app.coordinator.infra.store, &caller.tenant_id, &id).await?;
    usage.edges.retain(|edge| {
        callable_tools.is_listed(&edge.target)
            && (edge.kind == Relation::Uses || callable_tools.is_listed(&edge.source))
    });
    metrics::histogram!("toolbus_graph_query_seconds", "query" => "usage").record(began.elapsed());
    Ok(Json(usage))
}

async fn advice(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
) -> ApiResult<Json<Page<Advice>>> {
    let all = advice::get(&app.coordinator.infra.store, &reader.tenant_id).await?;
    Ok(single_page(
        all.into_iter()
            .filter(|advice| reader.lists_tool(&advice.tool_id)),
    ))
}

async fn experiment(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Json<Experiment>> {
    let arms = experiments::get(
        &app.coordinator.infra.store,
        &ProjectId {
            tenant_id: reader.tenant_id.clone(),
            id,
        },
    )
    .await?;
    Ok(Json(report(
        &arms.ok_or_else(|| no_such("project with an experiment"))?,
    )))
}

/// Starts an experiment. If one with the same two rankings is running, it continues.
async fn start_experiment(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(id): PathId,
    JsonBody(NewExperiment { rankings }): JsonBody<NewExperiment>,
) -> ApiResult<Audited<Experiment>> {
    let store = &app.coordinator.infra.store;
    let project = ProjectId {
        tenant_id: admin.tenant_id.clone(),
        id,
    };
    if rankings[0] == rankings[1] {
        return Err(CallError::for_field(
            Code::MALFORMED,
            "rankings",
            "must be two different ones",
        )
        .into());
    }
    if experiments::get(store, &project)
        .await?
        .is_none_or(|arms| arms.map(|arm| arm.ranking) != rankings)
    {
        experiments::start(store, &project, rankings).await?;
    }
    let arms = experiments::get(store, &project)
        .await?
        .ok_or_else(|| no_such("project"))?;
    Ok(with_audit(project.id, report(&arms)))
}

async fn end_experiment(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Audited<Removed>> {
    let project = ProjectId {
        tenant_id: admin.tenant_id.clone(),
        id,
    };
    removed(
        experiments::end(&app.coordinator.infra.store, &project).await?,
        "project with an experiment",
        project.id,
    )
}

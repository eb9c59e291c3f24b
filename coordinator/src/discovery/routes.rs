//! Routes that search, recommend, and read the usage graph.

use std::time::Instant;

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::{Value, json};
use toolbus_schemas::api::{
    Advice, Experiment, Hits, NewExperiment, Occasion, Page, Recommendations, Relation, Removed, Search, SearchStatus,
    ToolUsage,
};
use toolbus_schemas::{CallError, Code};

use super::sql::graph::read;
use super::sql::{advice, experiments, intents};
use crate::access::Caller;
use crate::admission::callable_tools::Offer;
use crate::discovery::experiments::report;
use crate::discovery::{recommend, search};
use crate::ingress::http::authorize::{Changed, changed};
use crate::ingress::http::extract::{Context, Given, Id, Member, Query};
use crate::ingress::http::{Answer, App, no_such, removed, whole};
use crate::projects::sql::ProjectId;

async fn caller(app: &App, Member(bearer): Member, Context(context): Context) -> Answer<Caller> {
    Ok(app.coordinator.access.identify(&context, Some(&bearer)).await?)
}

pub(crate) async fn search(
    State(app): State<App>,
    member: Member,
    context: Context,
    Given(asked): Given<Search>,
) -> Answer<Json<Hits>> {
    let caller = caller(&app, member, context).await?;
    Ok(Json(search::search(&Offer::to(&app.coordinator, &caller).await?, asked).await?))
}

pub(crate) async fn status(State(app): State<App>, member: Member, context: Context) -> Answer<Json<SearchStatus>> {
    let caller = caller(&app, member, context).await?;
    Ok(Json(search::status(&Offer::to(&app.coordinator, &caller).await?).await?))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ToolQuery {
    tool_id: Option<String>,
}

pub(crate) async fn forget(
    State(app): State<App>,
    Member(admin): Member,
    Query(query): Query<ToolQuery>,
) -> Answer<Changed<Value>> {
    let removed = intents::forget(&app.coordinator.backplane.store, &admin.tenant_id, query.tool_id.as_deref()).await?;
    if let Some(tool_id) = query.tool_id.as_deref().filter(|_| removed == 0) {
        app.coordinator.registry.find(&admin.tenant_id, tool_id, None).await?;
    }
    Ok(changed(query.tool_id.unwrap_or_else(|| admin.tenant_id.clone()), json!({"removed": removed})))
}

pub(crate) async fn recommend(
    State(app): State<App>,
    member: Member,
    context: Context,
    Query(occasion): Query<Occasion>,
) -> Answer<Json<Recommendations>> {
    let caller = caller(&app, member, context).await?;
    Ok(Json(recommend::recommend(&Offer::to(&app.coordinator, &caller).await?, occasion).await?))
}

pub(crate) async fn usage(
    State(app): State<App>,
    member: Member,
    context: Context,
    Id(id): Id,
) -> Answer<Json<ToolUsage>> {
    let (caller, began) = (caller(&app, member, context).await?, Instant::now());
    let offer = Offer::to(&app.coordinator, &caller).await?;
    if !offer.knows(&id).await? {
        return Err(CallError::at(Code::TOOL_NOT_FOUND, "id", "names no tool that this key lists").into());
    }
    let mut usage = read::usage(&app.coordinator.backplane.store, &caller.tenant_id, &id).await?;
    usage.edges.retain(|edge| offer.lists(&edge.target) && (edge.kind == Relation::Uses || offer.lists(&edge.source)));
    metrics::histogram!("toolbus_graph_query_seconds", "query" => "usage").record(began.elapsed());
    Ok(Json(usage))
}

pub(crate) async fn advice(State(app): State<App>, Member(reader): Member) -> Answer<Json<Page<Advice>>> {
    let all = advice::get(&app.coordinator.backplane.store, &reader.tenant_id).await?;
    Ok(whole(all.into_iter().filter(|advice| reader.lists_tool(&advice.tool_id))))
}

pub(crate) async fn experiment(State(app): State<App>, Member(reader): Member, Id(id): Id) -> Answer<Json<Experiment>> {
    let arms =
        experiments::get(&app.coordinator.backplane.store, &ProjectId { tenant_id: reader.tenant_id.clone(), id })
            .await?;
    Ok(Json(report(&arms.ok_or_else(|| no_such("project with an experiment"))?)))
}

/// Starts an experiment. If one with the same two rankings is running, it continues.
pub(crate) async fn start_experiment(
    State(app): State<App>,
    Member(admin): Member,
    Id(id): Id,
    Given(NewExperiment { rankings }): Given<NewExperiment>,
) -> Answer<Changed<Experiment>> {
    let (store, project) = (&app.coordinator.backplane.store, ProjectId { tenant_id: admin.tenant_id.clone(), id });
    if rankings[0] == rankings[1] {
        return Err(CallError::at(Code::MALFORMED, "rankings", "must be two different ones").into());
    }
    if experiments::get(store, &project).await?.is_none_or(|arms| arms.map(|arm| arm.ranking) != rankings) {
        experiments::start(store, &project, rankings).await?;
    }
    let arms = experiments::get(store, &project).await?.ok_or_else(|| no_such("project"))?;
    Ok(changed(project.id, report(&arms)))
}

pub(crate) async fn end_experiment(
    State(app): State<App>,
    Member(admin): Member,
    Id(id): Id,
) -> Answer<Changed<Removed>> {
    let project = ProjectId { tenant_id: admin.tenant_id.clone(), id };
    removed(
        experiments::end(&app.coordinator.backplane.store, &project).await?,
        "project with an experiment",
        project.id,
    )
}

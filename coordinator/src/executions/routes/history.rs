//! Routes that read executions. Only a call's own maker sees its outcome unmasked.

use axum::Json;
use axum::extract::State;
use toolbus_core::redaction::masking;
use toolbus_infra::Infra;
use toolbus_infra::postgres::Store;
use toolbus_infra::postgres::executions::{self, ExecutionRecord};
use toolbus_infra::postgres::{self, StoredCall, children, workers};
use toolbus_infra::redis::status;
use toolbus_infra::telemetry::traces::TraceParent;
use toolbus_schemas::api::endpoints::{self, ExecutionListQuery};
use toolbus_schemas::api::{
    Execution, ExecutionSummary, Explanation, GraphStep, History, Page, Role, StatusOnly, explain,
};
use toolbus_schemas::json::Tree;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::{Purpose, Wait};
use toolbus_schemas::workflow::child_prefix;
use toolbus_schemas::{CallError, Code, Outcome, Response, Status};

use crate::access::Bearer;
use crate::executions::sql::{self, ExecutionFilter};
use crate::ingress::http::extract::{PathId, Query, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, acquire_permit, page, page_size, single_page};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListExecutions::handled_by(list),
        endpoints::GetExecution::handled_by(show),
        endpoints::GetStatus::handled_by(status),
    ]
}

async fn list(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    Query(ExecutionListQuery {
        tool_id,
        status,
        agent_did,
        error_code,
        session_id,
        project_id,
        id_prefix,
        cursor,
        limit,
    }): Query<ExecutionListQuery>,
) -> ApiResult<Json<Page<ExecutionSummary>>> {
    let visibility = reader.visibility();
    let size = page_size(limit);
    if visibility
        .agent_did
        .zip(agent_did.as_deref())
        .is_some_and(|(own, asked)| own != asked)
    {
        return Ok(single_page([]));
    }
    let agent_did = agent_did.or(visibility.agent_did.map(Into::into));
    let user_id = visibility.user_id.map(Into::into);
    let filter = ExecutionFilter {
        includes_hooks: reader.can_read_whole_tenant(),
        agent_did,
        user_id,
        key_id: visibility.key_id,
        tool_id,
        status,
        error_code,
        session_id,
        project_id,
        id_prefix,
    };
    let _permit = acquire_permit(&app.listings).await?;
    let rows = sql::list(
        &app.coordinator.infra.store,
        &reader.tenant_id,
        &filter,
        cursor,
        size + 1,
    )
    .await?;
    let Page { items, next_cursor } = page(rows, size, |(id, _)| id.to_string());
    let items = items
        .into_iter()
        .map(|(_, summary)| summary)
        .filter(|summary| reader.can_see_calls_of(&summary.tool_id));
    Ok(Json(Page {
        items: items.collect(),
        next_cursor,
    }))
}

async fn show(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Json<Execution>> {
    let infra = &app.coordinator.infra;
    let found = find(&app.coordinator.infra.store, &reader, &id).await?;
    let execution = &found.execution;
    let mut response = response_for(&app.coordinator.infra, &reader, &found).await?;
    let (pool, is_served) = workers::pool_of(&infra.store, execution.id).await?;
    let lacks_worker = response.status == Status::Pending && !is_served;
    let call = executions::stored_call(&infra.store, execution.id).await?;
    let mut parameters = None;
    if let Some(call) = &call {
        parameters = Some(
            app.with_parse_budget(&execution.tenant_id, call, || call.masked_parameters())
                .await,
        );
    }
    let mut approval_reasons = call
        .as_ref()
        .map(|call| call.approval_reasons.clone())
        .unwrap_or_default();
    let Outcome {
        mut log,
        is_log_masked,
        may_quote_secrets,
        ..
    } = found.outcome().unwrap_or_default();
    let mut is_masked =
        is_log_masked || call.as_ref().is_some_and(|call| !call.sensitive.is_empty());
    // Whoever decides on a waiting call must see exactly what the tool will get.
    let is_deciding = response.status == Status::PendingApproval && reader.role() != Role::Viewer;
    if !reader.can_read_unmasked(execution) && !is_deciding {
        is_masked |= log.take_if(|_| may_quote_secrets).is_some();
        let clean = |json: &mut toolbus_schemas::Json| masking::mask_json(json, &masking::sanitize);
        is_masked |= tokio::task::block_in_place(|| parameters.as_mut().is_some_and(clean));
        for text in approval_reasons.iter_mut().chain(&mut log) {
            is_masked |= masking::mask_text(text, &masking::sanitize);
        }
    }
    response.execution_metadata.masked |= is_masked;
    let approval_id = if response.status.is_final() {
        None
    } else {
        children::find_unapproved(&infra.store, execution.id).await?
    };
    let mut history = History {
        session_id: execution.session_id.clone(),
        project_id: execution.project_id.clone(),
        parent_id: execution.parent_invocation_id.clone(),
        trace_id: call
            .as_ref()
            .and_then(|call| call.trace)
            .map(TraceParent::trace_id),
        graph: graph(&app.coordinator.infra, execution, call.as_ref()).await?,
        explanation: Explanation::default(),
        agent_did: execution.agent_did.clone(),
        pool,
        waiting_for: execution
            .waiting_for()
            .map(Wait::as_str)
            .or(lacks_worker.then_some("worker"))
            .map(str::to_owned),
        approval_id,
        timeline: found.timeline(),
        progress: match response.status {
            Status::Running => status::progress(&infra.redis, &infra.vault, execution).await,
            _ => None,
        },
        log,
        parameters,
        approval_reasons,
    };
    history.explanation = explain(&response, &history);
    Ok(Json(Execution { response, history }))
}

async fn graph(
    infra: &Infra,
    execution: &postgres::Execution,
    call: Option<&StoredCall>,
) -> ApiResult<Vec<GraphStep>> {
    let Some((call, tool_ref)) = call.zip(execution.tool_ref) else {
        return Ok(Vec::new());
    };
    let tool = infra.catalog.get(tool_ref).await?;
    let Some(tool) = tool
        .ok()
        .filter(|tool| tool.manifest.run.profile().is_composite)
    else {
        return Ok(Vec::new());
    };
    let steps = || {
        let inline = toolbus_core::manifest::inline_plan(
            &tool.manifest.run,
            &call.parameters.tree().unwrap_or(Tree::Null),
        )
        .ok()
        .flatten();
        inline
            .iter()
            .chain(&tool.compiled.workflow)
            .flat_map(|plan| plan.graph(&child_prefix(execution.id)))
            .collect()
    };
    let budget = &infra.budget;
    let tenant_id = &execution.tenant_id;
    let size = JsonSize::of(call.parameters.as_str());
    Ok(budget
        .with_parse_memory(tenant_id, size, budget.run_cpu_bound(tenant_id, steps))
        .await)
}

/// Builds the response that `reader` may see. For anybody but the call's maker, personal data is
/// masked and the result of a sensitive call is withheld.
pub(crate) async fn response_for(
    infra: &Infra,
    reader: &Bearer,
    found: &ExecutionRecord,
) -> ApiResult<Response> {
    let execution = &found.execution;
    if !reader.can_see(execution) {
        let outcome = found.outcome().map(|outcome| {
            let execution_metadata = ExecutionMetadata {
                masked: outcome.error.is_none(),
                ..Default::default()
            };
            Outcome {
                error: outcome.error,
                execution_metadata,
                ..Outcome::default()
            }
        });
        return Ok(Response {
            metadata: None,
            ..execution.response(outcome)
        });
    }
    if reader.can_read_unmasked(execution) {
        return Ok(found.response());
    }
    let mut outcome = found.outcome();
    if let Some(outcome) = &mut outcome {
        let is_within_preset = execution.purpose == Purpose::Preset;
        if is_within_preset
            || outcome.execution_metadata.sensitive
            || is_sensitive(infra, execution).await?
        {
            withhold_result(outcome);
        }
        tokio::task::block_in_place(|| masking::mask_outcome(outcome, &masking::sanitize));
    }
    let mut response = execution.response(outcome);
    let repeated = response
        .artifacts
        .iter_mut()
        .map(|artifact| &mut artifact.metadata);
    for metadata in repeated.chain([&mut response.metadata]).flatten() {
        response.execution_metadata.masked |= masking::mask_json(metadata, &masking::sanitize);
    }
    Ok(response)
}

/// Decides whether a call is sensitive when its outcome does not say. A call that shared another's
/// outcome is judged by its tool alone.
async fn is_sensitive(infra: &Infra, execution: &postgres::Execution) -> ApiResult<bool> {
    if let Some(call) = executions::stored_call(&infra.store, execution.id).await? {
        return Ok(call.is_sensitive());
    }
    let tool = infra
        .catalog
        .get(execution.tool_ref.unwrap_or_default())
        .await?;
    // A draft may have been deleted since, and nobody can say what it was.
    let has_tool = execution.tool_ref.is_some();
    Ok(tool.map_or(has_tool, |tool| tool.compiled.is_sensitive))
}

fn withhold_result(outcome: &mut Outcome) {
    let is_success = outcome.error.is_none();
    outcome.execution_metadata.masked |=
        is_success || !outcome.artifacts.is_empty() || !outcome.sources.is_empty();
    outcome.execution_metadata.next = None;
    outcome.result = toolbus_schemas::Json::of(&masking::SECRET_PLACEHOLDER)
        .ok()
        .filter(|_| is_success);
    if let Some(error) = outcome.error.as_mut().filter(|_| outcome.may_quote_secrets) {
        error.message = masking::SECRET_PLACEHOLDER.to_owned();
        outcome.execution_metadata.masked = true;
    }
    outcome.artifacts.clear();
    outcome.sources.clear();
}

/// A cheap read for callers that poll. Redis answers if it knows enough about the call to check who
/// may see it.
async fn status(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Json<StatusOnly>> {
    let visibility = reader.visibility();
    let status = match status::get(&app.coordinator.infra.redis, &reader.tenant_id, &id).await {
        Ok(Some((status, made_with, agent)))
            if visibility.user_id.is_none() && visibility.includes(made_with, agent.as_deref()) =>
        {
            status
        }
        _ => {
            find(&app.coordinator.infra.store, &reader, &id)
                .await?
                .response()
                .status
        }
    };
    Ok(Json(StatusOnly {
        invocation_id: id,
        status,
    }))
}

pub(crate) async fn find(store: &Store, reader: &Bearer, id: &str) -> ApiResult<ExecutionRecord> {
    let found = executions::by_invocation(store, &reader.tenant_id, id).await?;
    Ok(found
        .filter(|found| reader.can_see(&found.execution))
        .ok_or_else(not_found)?)
}

pub(crate) fn not_found() -> CallError {
    CallError::for_field(
        Code::NOT_FOUND,
        "invocation_id",
        "names no execution that this key can see",
    )
}

//! Routes that list, approve and reject the calls that wait for approval.

use axum::extract::State;
use axum::{Extension, Json};
use toolbus_core::redaction::masking;
use toolbus_infra::postgres;
use toolbus_schemas::api::endpoints::{self, ApprovalListQuery};
use toolbus_schemas::api::{self, Approval, Page};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{CallError, Code, Response};

use super::sql::{self, PendingApproval};
use crate::access::Bearer;
use crate::approvals::{self, ApprovalDecision};
use crate::executions::routes::history;
use crate::ingress::http::authorize::{AuditDetails, Audited};
use crate::ingress::http::extract::{JsonBody, PathId, Query, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, page, page_size};

/// A page ends once its size exceeds this.
const MAX_PAGE_BYTES: usize = 4 << 20;
const MAX_REASON_BYTES: usize = 1024;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListApprovals::handled_by(list),
        endpoints::ApproveExecution::handled_by(approve),
        endpoints::RejectExecution::handled_by(reject),
    ]
}

async fn list(
    State(app): State<App>,
    TenantMember(approver): TenantMember,
    Query(query): Query<ApprovalListQuery>,
) -> ApiResult<Json<Page<Approval>>> {
    let store = &app.coordinator.infra.store;
    let size = page_size(query.limit);
    let rows = sql::list(
        store,
        &approver.tenant_id,
        query.cursor.unwrap_or_default(),
        size + 1,
    )
    .await?;
    let Page {
        items: rows,
        mut next_cursor,
    } = page(rows, size, |row| row.execution.id.to_string());
    let mut items = Vec::new();
    let mut bytes = 0;
    for PendingApproval {
        execution,
        expires_at,
    } in rows
    {
        let Some(call) = postgres::executions::stored_call(store, execution.id).await? else {
            continue;
        };
        let (parameters, mask) = app
            .with_parse_budget(&approver.tenant_id, &call, || {
                (call.masked_parameters(), call.mask())
            })
            .await;
        let mut tool_context = call.tool_context;
        if let Some(context) = &mut tool_context {
            masking::mask_json(context, &mask);
        }
        let approval = Approval {
            invocation_id: execution.invocation_id,
            tool_id: execution.tool_id,
            tool_version: execution.tool_version,
            agent_did: execution.agent_did,
            user_id: execution.user_id.clone().filter(|_| call.has_verified_user),
            claimed_user_id: execution.user_id,
            project_id: execution.project_id,
            parameters,
            tool_context,
            intent: call.intent.map(|intent| mask(&intent).into_owned()),
            reasons: call.approval_reasons,
            created_at: execution.created_at,
            expires_at,
        };
        bytes += to_bytes(&approval).len();
        items.push(approval);
        if bytes > MAX_PAGE_BYTES {
            next_cursor = Some(execution.id.to_string());
            break;
        }
    }
    Ok(Json(Page { items, next_cursor }))
}

async fn approve(
    State(app): State<App>,
    TenantMember(approver): TenantMember,
    PathId(id): PathId,
    JsonBody(given): JsonBody<api::Ruling>,
) -> ApiResult<Audited<Response>> {
    decide(&app, &approver, id, ApprovalDecision::Approve, &given).await
}

async fn reject(
    State(app): State<App>,
    TenantMember(approver): TenantMember,
    PathId(id): PathId,
    JsonBody(given): JsonBody<api::Ruling>,
) -> ApiResult<Audited<Response>> {
    decide(
        &app,
        &approver,
        id,
        ApprovalDecision::Reject(given.reason.as_deref()),
        &given,
    )
    .await
}

async fn decide(
    app: &App,
    approver: &Bearer,
    id: String,
    ruling: ApprovalDecision<'_>,
    given: &api::Ruling,
) -> ApiResult<Audited<Response>> {
    if given
        .reason
        .as_ref()
        .is_some_and(|reason| reason.len() > MAX_REASON_BYTES)
    {
        return Err(CallError::for_field(
            Code::MALFORMED,
            "reason",
            format!("may have {MAX_REASON_BYTES} bytes"),
        )
        .into());
    }
    let execution = approvals::decide(&app.coordinator, approver, &id, ruling).await?;
    let response = history::response_for(
        &app.coordinator.infra,
        approver,
        &history::find(&app.coordinator.infra.store, approver, &id).await?,
    )
    .await?;
    let subject = Some(execution.tool_id);
    let reason = given.reason.clone();
    Ok((
        Extension(AuditDetails {
            subject,
            invocation_id: Some(id),
            reason,
            ..AuditDetails::default()
        }),
        Json(response),
    ))
}

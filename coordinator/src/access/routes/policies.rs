//! Routes for a tenant's policies, and the dry run that tries them.

use axum::Json;
use axum::extract::State;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{Decision, DryRun, DryRunResult, NewPolicy, Page, PolicyInfo, Removed};
use toolbus_schemas::{CallError, Code, Request};

use crate::access::policy::{self, MAX_POLICIES};
use crate::access::sql::tenants;
use crate::admission::{self, ProposedCall};
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::body::{CALL_BODY, UnreadBody};
use crate::ingress::http::extract::{JsonBody, PathId, PathName, TenantMember, parse};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, removed, single_page};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListPolicies::handled_by(list),
        endpoints::GetPolicy::handled_by(show),
        endpoints::PutPolicy::handled_by(put),
        endpoints::RemovePolicy::handled_by(remove),
        endpoints::DryRun::handled_by(dry_run),
    ]
}

async fn list(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
) -> ApiResult<Json<Page<PolicyInfo>>> {
    Ok(single_page(
        tenants::policies(&app.coordinator.infra.store, &reader.tenant_id).await?,
    ))
}

async fn show(
    app: State<App>,
    reader: TenantMember,
    PathId(name): PathId,
) -> ApiResult<Json<PolicyInfo>> {
    list(app, reader)
        .await?
        .0
        .items
        .into_iter()
        .find(|policy| policy.name == name)
        .map(Json)
        .ok_or_else(|| no_such("policy"))
}

async fn put(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathName(name): PathName,
    JsonBody(NewPolicy { rego }): JsonBody<NewPolicy>,
) -> ApiResult<Audited<PolicyInfo>> {
    app.coordinator
        .infra
        .budget
        .evaluator
        .check_policy(&admin.tenant_id, &name, &rego)
        .await?;
    let stored = tenants::put_policy(
        &app.coordinator.infra.store,
        &admin.tenant_id,
        (&name, &rego),
        MAX_POLICIES,
    )
    .await?;
    Ok(with_audit(
        name.clone(),
        PolicyInfo {
            name,
            rego,
            updated_at: stored.ok_or_else(too_many)?,
        },
    ))
}

async fn remove(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Audited<Removed>> {
    removed(
        tenants::remove_policy(&app.coordinator.infra.store, &admin.tenant_id, &name).await?,
        "policy",
        name,
    )
}

/// Makes every check of a call, without recording or counting it.
async fn dry_run(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    body: UnreadBody,
) -> ApiResult<Json<DryRunResult>> {
    let body = body.read_and_reserve_for_parsing(CALL_BODY).await?;
    let coordinator = &app.coordinator;
    let DryRun {
        request,
        policies: drafts,
    } = parse(&body.bytes)?;
    let request =
        Request::read(request.as_str().as_bytes()).map_err(|malformed| malformed.error)?;
    if drafts.len() > MAX_POLICIES as usize {
        return Err(too_many().into());
    }
    let mut policies = coordinator
        .rules
        .tenant(&admin.tenant_id)
        .await?
        .policies
        .clone();
    for (name, rego) in &drafts {
        policies.retain(|stored| stored.name != **name);
        coordinator
            .infra
            .budget
            .evaluator
            .check_policy(&admin.tenant_id, name, rego)
            .await?;
        policies.push(policy::from_rego(name.to_string(), rego.clone()));
    }
    let checked = async {
        let asker = request
            .agent_context
            .capability_token
            .is_none()
            .then_some(&admin);
        let caller = coordinator
            .access
            .identify(&request.agent_context, asker)
            .await?;
        if caller.tenant_id != admin.tenant_id {
            return Err(CallError::for_field(
                Code::INVALID_TOKEN,
                "agent_context.capability_token",
                "is another tenant's",
            )
            .into());
        }
        let proposal = ProposedCall {
            policies: Some(&policies),
            ..ProposedCall::from_request(&request, admission::read_parameters(&request)?)
        };
        admission::check(coordinator, &caller, proposal).await
    };
    Ok(Json(match checked.await {
        Ok(cleared) => {
            let reasons = cleared.call.approval_reasons;
            let decision = if reasons.is_empty() {
                Decision::Allow
            } else {
                Decision::RequireApproval
            };
            DryRunResult {
                decision,
                reasons,
                tool_version: Some(cleared.tool.version.to_string()),
                error: None,
            }
        }
        Err(refusal) if refusal.error.retryable => return Err(refusal.error.into()),
        Err(refusal) => {
            let listed = refusal
                .error
                .details
                .get("reasons")
                .and_then(|reasons| serde_json::from_value(reasons.clone()).ok());
            DryRunResult {
                decision: Decision::Deny,
                reasons: listed.unwrap_or_else(|| vec![refusal.error.message.clone()]),
                tool_version: refusal.tool.map(|tool| tool.version.to_string()),
                error: Some(refusal.error),
            }
        }
    }))
}

fn too_many() -> CallError {
    CallError::new(
        Code::TOO_LARGE,
        format!("a tenant may have {MAX_POLICIES} policies"),
    )
}

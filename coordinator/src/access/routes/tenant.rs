//! Routes for a tenant's settings.

use axum::Json;
use axum::extract::State;
use toolbus_core::bridge::{check_documents, check_state};
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{TenantChange, TenantSettings};
use toolbus_schemas::{CallError, Code};

use crate::access::sql::tenants;
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{JsonBody, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App};

const MAX_APPROVAL_SECONDS: u32 = 30 * 86_400;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::GetTenant::handled_by(settings),
        endpoints::PutTenant::handled_by(put_settings),
    ]
}

async fn settings(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
) -> ApiResult<Json<TenantSettings>> {
    Ok(Json(
        tenants::settings(&app.coordinator.infra.store, &reader.tenant_id).await?,
    ))
}

async fn put_settings(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    JsonBody(change): JsonBody<TenantChange>,
) -> ApiResult<Audited<TenantSettings>> {
    if change
        .approval_seconds
        .flatten()
        .is_some_and(|seconds| !(1..=MAX_APPROVAL_SECONDS).contains(&seconds))
    {
        let problem = format!("must be from 1 to {MAX_APPROVAL_SECONDS}");
        return Err(CallError::for_field(Code::MALFORMED, "approval_seconds", problem).into());
    }
    if let Some(Some(bridge)) = &change.documents {
        check_documents(bridge)?;
    }
    if let Some(Some(bridge)) = &change.state {
        check_state(bridge)?;
    }
    if let Some(packages) = &change.code_packages {
        let registry = &app.coordinator.registry;
        (registry.set_code_packages(&admin.tenant_id, packages.as_deref())).await?;
    }
    let settings = tenants::change(&app.coordinator.infra.store, &admin.tenant_id, &change).await?;
    Ok(with_audit(admin.tenant_id.to_string(), settings))
}

//! Routes for a tenant's settings.

use axum::Json;
use axum::extract::State;
use toolbus_core::bridge::{check_documents, check_state};
use toolbus_schemas::api::{TenantChange, TenantSettings};
use toolbus_schemas::{CallError, Code};

use crate::access::sql::tenants;
use crate::ingress::http::authorize::{Changed, changed};
use crate::ingress::http::extract::{Given, Member};
use crate::ingress::http::{Answer, App};

const LONGEST_APPROVAL_SECONDS: u32 = 30 * 86_400;

pub(crate) async fn settings(State(app): State<App>, Member(reader): Member) -> Answer<Json<TenantSettings>> {
    Ok(Json(tenants::settings(&app.coordinator.backplane.store, &reader.tenant_id).await?))
}

pub(crate) async fn put_settings(
    State(app): State<App>,
    Member(admin): Member,
    Given(change): Given<TenantChange>,
) -> Answer<Changed<TenantSettings>> {
    if change.approval_seconds.flatten().is_some_and(|seconds| !(1..=LONGEST_APPROVAL_SECONDS).contains(&seconds)) {
        let problem = format!("must be from 1 to {LONGEST_APPROVAL_SECONDS}");
        return Err(CallError::at(Code::MALFORMED, "approval_seconds", problem).into());
    }
    if let Some(Some(bridge)) = &change.documents {
        check_documents(bridge)?;
    }
    if let Some(Some(bridge)) = &change.state {
        check_state(bridge)?;
    }
    let settings = tenants::change(&app.coordinator.backplane.store, &admin.tenant_id, &change).await?;
    Ok(changed(admin.tenant_id.clone(), settings))
}

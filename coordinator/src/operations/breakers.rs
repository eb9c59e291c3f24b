//! Routes for a tenant's open breakers.

use axum::Json;
use axum::extract::State;
use toolbus_infra::redis::breakers;
use toolbus_schemas::CallError;
use toolbus_schemas::api::{BreakerInfo, Page, Removed};

use crate::ingress::http::authorize::Changed;
use crate::ingress::http::extract::{Id, Member};
use crate::ingress::http::{Answer, App, removed, whole};

pub(crate) async fn list(State(app): State<App>, Member(reader): Member) -> Answer<Json<Page<BreakerInfo>>> {
    Ok(whole(
        breakers::list(&app.coordinator.backplane.state, &reader.tenant_id)
            .await
            .map_err(|_| CallError::unavailable("Redis"))?,
    ))
}

pub(crate) async fn close(State(app): State<App>, Member(admin): Member, Id(name): Id) -> Answer<Changed<Removed>> {
    let closed = breakers::close(&app.coordinator.backplane.state, &admin.tenant_id, &name).await;
    removed(closed.map_err(|_| CallError::unavailable("Redis"))?, "breaker", name)
}

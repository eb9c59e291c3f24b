//! Routes for a tenant's open breakers.

use axum::Json;
use axum::extract::State;
use toolbus_infra::redis::breakers;
use toolbus_schemas::CallError;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{BreakerInfo, Page, Removed};

use crate::ingress::http::authorize::Audited;
use crate::ingress::http::extract::{PathId, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, removed, single_page};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListBreakers::handled_by(list),
        endpoints::CloseBreaker::handled_by(close),
    ]
}

async fn list(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
) -> ApiResult<Json<Page<BreakerInfo>>> {
    Ok(single_page(
        breakers::list(&app.coordinator.infra.redis, &reader.tenant_id)
            .await
            .map_err(|_| CallError::unavailable("Redis"))?,
    ))
}

async fn close(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Audited<Removed>> {
    let closed = breakers::close(&app.coordinator.infra.redis, &admin.tenant_id, &name).await;
    removed(
        closed.map_err(|_| CallError::unavailable("Redis"))?,
        "breaker",
        name,
    )
}

//! Routes that list and expire a call's checkpoints. None returns a checkpoint's state: only the
//! tool sees that.

use axum::Json;
use axum::extract::State;
use toolbus_infra::postgres::checkpoints;
use toolbus_schemas::api::endpoints::{self, CheckpointQuery};
use toolbus_schemas::api::{Page, Removed};
use toolbus_schemas::bridge::CheckpointInfo;

use super::history;
use crate::ingress::http::authorize::Audited;
use crate::ingress::http::extract::{PathId, Query, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, removed, single_page};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListCheckpoints::handled_by(list),
        endpoints::ExpireCheckpoints::handled_by(expire),
    ]
}

async fn list(
    State(app): State<App>,
    TenantMember(reader): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Json<Page<CheckpointInfo>>> {
    let execution = history::find(&app.coordinator.infra.store, &reader, &id)
        .await?
        .execution;
    Ok(single_page(
        checkpoints::list(&app.coordinator.infra.store, execution.id).await?,
    ))
}

async fn expire(
    State(app): State<App>,
    TenantMember(member): TenantMember,
    PathId(id): PathId,
    Query(CheckpointQuery { name }): Query<CheckpointQuery>,
) -> ApiResult<Audited<Removed>> {
    let execution = history::find(&app.coordinator.infra.store, &member, &id)
        .await?
        .execution;
    removed(
        checkpoints::expire(&app.coordinator.infra.store, execution.id, name.as_deref()).await?,
        "checkpoint",
        id,
    )
}

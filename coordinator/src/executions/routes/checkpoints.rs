//! Routes that list and expire a call's checkpoints. None returns a checkpoint's state: only the tool sees that.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use toolbus_infra::postgres::checkpoints;
use toolbus_schemas::Name;
use toolbus_schemas::api::{Page, Removed};
use toolbus_schemas::bridge::CheckpointInfo;

use super::history;
use crate::ingress::http::authorize::Changed;
use crate::ingress::http::extract::{Id, Member, Query};
use crate::ingress::http::{Answer, App, removed, whole};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct NameQuery {
    name: Option<Name>,
}

pub(crate) async fn list(
    State(app): State<App>,
    Member(reader): Member,
    Id(id): Id,
) -> Answer<Json<Page<CheckpointInfo>>> {
    let execution = history::find(&app, &reader, &id).await?.execution;
    Ok(whole(checkpoints::list(&app.coordinator.backplane.store, execution.id).await?))
}

pub(crate) async fn expire(
    State(app): State<App>,
    Member(member): Member,
    Id(id): Id,
    Query(NameQuery { name }): Query<NameQuery>,
) -> Answer<Changed<Removed>> {
    let execution = history::find(&app, &member, &id).await?.execution;
    removed(
        checkpoints::expire(&app.coordinator.backplane.store, execution.id, name.as_deref()).await?,
        "checkpoint",
        id,
    )
}

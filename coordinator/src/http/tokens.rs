//! Routes for capability tokens and their issuers.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::json;
use toolbus_backplane::store::issuers;
use toolbus_schemas::api::{IssuerInfo, Minted, NewIssuer, NewToken, Page, Removed};
use toolbus_schemas::{CallError, Code, masking};

use super::extract::{Given, Id, Member, Named};
use super::guard::{Changed, changed};
use super::{Answer, App, removed, whole};
use crate::access::issuers::info;
use crate::access::tokens;

pub(super) async fn mint(
    State(app): State<App>,
    Member(bearer): Member,
    Given(new): Given<NewToken>,
) -> Answer<(StatusCode, Changed<Minted>)> {
    let minted = tokens::mint(&app.coordinator.backplane.vault, &bearer, new.clone())?;
    let (change, _) = changed(format!("token:{}", minted.id), json!({"expires_at": minted.expires_at, "asked": new}));
    Ok((StatusCode::CREATED, (change, Json(minted))))
}

/// An issuer's tokens are not known until they are used, so any id is taken.
pub(super) async fn revoke(State(app): State<App>, Member(admin): Member, Id(id): Id) -> Answer<Changed<Removed>> {
    if masking::keys(&id) != id {
        return Err(CallError::at(Code::MALFORMED, "id", "must be the token's id, its `jti`, and not the token").into());
    }
    // The audit trail writes `token:ID`.
    for id in [&*id].into_iter().chain(id.strip_prefix("token:")) {
        issuers::revoke_token(&app.coordinator.backplane.store, &admin.tenant_id, id).await?;
    }
    Ok(changed(format!("token:{id}"), Removed { removed: id }))
}

pub(super) async fn issuers(State(app): State<App>, Member(admin): Member) -> Answer<Json<Page<IssuerInfo>>> {
    Ok(whole(issuers::all(&app.coordinator.backplane.store, &admin.tenant_id).await?.into_iter().map(info)))
}

pub(super) async fn put_issuer(
    State(app): State<App>,
    Member(admin): Member,
    Named(name): Named,
    Given(new): Given<NewIssuer>,
) -> Answer<Changed<IssuerInfo>> {
    Ok(changed(name.clone(), app.coordinator.access.issuers.register(&admin.tenant_id, name, new).await?))
}

pub(super) async fn remove_issuer(
    State(app): State<App>,
    Member(admin): Member,
    Id(name): Id,
) -> Answer<Changed<Removed>> {
    removed(issuers::remove(&app.coordinator.backplane.store, &admin.tenant_id, &name).await?, "issuer", name)
}

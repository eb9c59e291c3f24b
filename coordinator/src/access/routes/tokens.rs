//! Routes for capability tokens and their issuers.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::json;
use toolbus_core::redaction::masking;
use toolbus_schemas::api::{IssuerInfo, Minted, NewIssuer, NewToken, Page, Removed, Revoked};
use toolbus_schemas::{CallError, Code};

use crate::access::issuers::info;
use crate::access::sql::issuers;
use crate::access::tokens;
use crate::ingress::http::authorize::{Changed, changed};
use crate::ingress::http::extract::{Given, Id, Member, Named};
use crate::ingress::http::{Answer, App, no_such, removed, whole};

pub(crate) async fn mint(
    State(app): State<App>,
    Member(bearer): Member,
    Given(new): Given<NewToken>,
) -> Answer<(StatusCode, Changed<Minted>)> {
    let minted = tokens::mint(&app.coordinator.backplane.vault, &bearer, new.clone())?;
    let (change, _) = changed(format!("token:{}", minted.id), json!({"expires_at": minted.expires_at, "asked": new}));
    Ok((StatusCode::CREATED, (change, Json(minted))))
}

/// Revokes a token. An issuer's tokens are not known until they are used, so their ids cannot be checked.
pub(crate) async fn revoke(State(app): State<App>, Member(admin): Member, Id(id): Id) -> Answer<Changed<Revoked>> {
    if masking::keys(&id) != id {
        return Err(CallError::at(Code::MALFORMED, "id", "must be the token's id, its `jti`, and not the token").into());
    }
    let backplane = &app.coordinator.backplane;
    // The audit trail writes `token:ID`, and an issuer's `jti` may itself begin so.
    let bare = id.strip_prefix("token:");
    let was_minted = tokens::was_minted(&backplane.vault, &admin.tenant_id, bare.unwrap_or(&id));
    // The id is stored even if the response is 404: an issuer that is registered later must not bring the token back.
    for id in bare.into_iter().chain([&*id]) {
        issuers::revoke_token(&backplane.store, &admin.tenant_id, id).await?;
    }
    let may_exist = match was_minted {
        Some(was_minted) => was_minted,
        None => !issuers::all(&backplane.store, &admin.tenant_id).await?.is_empty(),
    };
    if !may_exist {
        return Err(no_such("token of this tenant: check its spelling"));
    }
    let subject = format!("token:{}", bare.unwrap_or(&id));
    Ok(changed(subject, Revoked { removed: id, checked: was_minted.is_some() }))
}

pub(crate) async fn issuers(State(app): State<App>, Member(admin): Member) -> Answer<Json<Page<IssuerInfo>>> {
    Ok(whole(issuers::all(&app.coordinator.backplane.store, &admin.tenant_id).await?.into_iter().map(info)))
}

pub(crate) async fn put_issuer(
    State(app): State<App>,
    Member(admin): Member,
    Named(name): Named,
    Given(new): Given<NewIssuer>,
) -> Answer<Changed<IssuerInfo>> {
    Ok(changed(name.clone(), app.coordinator.access.issuers.register(&admin.tenant_id, name, new).await?))
}

pub(crate) async fn remove_issuer(
    State(app): State<App>,
    Member(admin): Member,
    Id(name): Id,
) -> Answer<Changed<Removed>> {
    removed(issuers::remove(&app.coordinator.backplane.store, &admin.tenant_id, &name).await?, "issuer", name)
}

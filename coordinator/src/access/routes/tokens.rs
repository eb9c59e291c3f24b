//! Routes for capability tokens and their issuers.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use serde_json::json;
use toolbus_core::redaction::masking;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{
    IssuerInfo, MintedToken, NewIssuer, NewToken, Page, Removed, RevokedToken,
};
use toolbus_schemas::{CallError, Code};

use crate::access::issuers::info;
use crate::access::sql::issuers;
use crate::access::tokens;
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{JsonBody, PathId, PathName, TenantMember};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, removed, single_page};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::MintToken::handled_by(mint),
        endpoints::RevokeToken::handled_by(revoke),
        endpoints::ListIssuers::handled_by(issuers),
        endpoints::PutIssuer::handled_by(put_issuer),
        endpoints::RemoveIssuer::handled_by(remove_issuer),
    ]
}

async fn mint(
    State(app): State<App>,
    TenantMember(bearer): TenantMember,
    JsonBody(new): JsonBody<NewToken>,
) -> ApiResult<(StatusCode, Audited<MintedToken>)> {
    let minted = tokens::mint(&app.coordinator.infra.vault, &bearer, new.clone())?;
    let (change, _) = with_audit(
        format!("token:{}", minted.id),
        json!({"expires_at": minted.expires_at, "asked": new}),
    );
    Ok((StatusCode::CREATED, (change, Json(minted))))
}

/// Revokes a token. An issuer's tokens are not known until they are used, so their ids cannot be
/// checked.
async fn revoke(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(id): PathId,
) -> ApiResult<Audited<RevokedToken>> {
    if masking::mask_api_keys(&id) != id {
        return Err(CallError::for_field(
            Code::MALFORMED,
            "id",
            "must be the token's id, its `jti`, and not the token",
        )
        .into());
    }
    let infra = &app.coordinator.infra;
    // The audit trail writes `token:ID`, and an issuer's `jti` may itself begin so.
    let bare = id.strip_prefix("token:");
    let was_minted = tokens::was_minted(&infra.vault, &admin.tenant_id, bare.unwrap_or(&id));
    // The id is stored even if the response is 404: an issuer that is registered later must not
    // bring the token back.
    for id in bare.into_iter().chain([&*id]) {
        issuers::revoke_token(&infra.store, &admin.tenant_id, id).await?;
    }
    let may_exist = match was_minted {
        Some(was_minted) => was_minted,
        None => !issuers::list(&infra.store, &admin.tenant_id)
            .await?
            .is_empty(),
    };
    if !may_exist {
        return Err(no_such("token of this tenant: check its spelling"));
    }
    let subject = format!("token:{}", bare.unwrap_or(&id));
    Ok(with_audit(
        subject,
        RevokedToken {
            removed: id,
            checked: was_minted.is_some(),
        },
    ))
}

async fn issuers(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
) -> ApiResult<Json<Page<IssuerInfo>>> {
    Ok(single_page(
        issuers::list(&app.coordinator.infra.store, &admin.tenant_id)
            .await?
            .into_iter()
            .map(info),
    ))
}

async fn put_issuer(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathName(name): PathName,
    JsonBody(new): JsonBody<NewIssuer>,
) -> ApiResult<Audited<IssuerInfo>> {
    Ok(with_audit(
        name.clone(),
        app.coordinator
            .access
            .issuers
            .register(&admin.tenant_id, name, new)
            .await?,
    ))
}

async fn remove_issuer(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(name): PathId,
) -> ApiResult<Audited<Removed>> {
    removed(
        issuers::remove(&app.coordinator.infra.store, &admin.tenant_id, &name).await?,
        "issuer",
        name,
    )
}

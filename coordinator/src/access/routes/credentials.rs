//! Routes for credentials. None returns a credential's value.

use axum::Json;
use axum::extract::State;
use toolbus_infra::oauth;
use toolbus_infra::postgres::credentials::{self, CredentialKey};
use toolbus_infra::postgres::grants;
use toolbus_schemas::api::endpoints::{self, OwnerQuery, PageQuery};
use toolbus_schemas::api::{Page, Removed};
use toolbus_schemas::credential::{Consent, CredentialInfo, NewCredential};
use toolbus_schemas::{CallError, Code};

use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{
    PathId, PathName, Query, TenantMember, UntypedJsonBody, parse,
};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, page, page_size, removed};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListCredentials::handled_by(list),
        endpoints::PutCredential::handled_by(put),
        endpoints::RemoveCredential::handled_by(remove),
        endpoints::AskConsent::handled_by(consent),
        endpoints::Disconnect::handled_by(disconnect),
    ]
}

async fn put(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathName(name): PathName,
    UntypedJsonBody(body): UntypedJsonBody,
) -> ApiResult<Audited<CredentialInfo>> {
    // Types are checked here because serde's own error would quote the secret value.
    let wrong = [
        "value",
        "token",
        "password",
        "secret",
        "client_secret",
        "refresh_token",
    ]
    .into_iter()
    .find(|field| {
        body.get(field)
            .is_some_and(|value| !value.is_string() && !value.is_null())
    });
    if let Some(field) = wrong.or((!body.is_object()).then_some("value")) {
        return Err(CallError::for_field(
            Code::MALFORMED,
            field,
            "must be a string in a JSON object",
        )
        .into());
    }
    let new: NewCredential = parse(body.to_string().as_bytes())?;
    let credential_id = CredentialKey {
        tenant_id: admin.tenant_id.clone(),
        name,
        user_id: new.user_id.clone().unwrap_or_default(),
    };
    let stored = credentials::put(
        &app.coordinator.infra.store,
        &credential_id,
        &new.try_into()?,
    )
    .await?;
    Ok(with_audit(credential_id.name, stored))
}

async fn list(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    Query(query): Query<PageQuery>,
) -> ApiResult<Json<Page<CredentialInfo>>> {
    let (name, user_id) = query.cursor.split_once(':').unwrap_or_default();
    let size = page_size(query.limit);
    let after = CredentialKey {
        tenant_id: admin.tenant_id.clone(),
        name: name.to_owned(),
        user_id: user_id.to_owned(),
    };
    let rows = credentials::list(&app.coordinator.infra.store, &after, size + 1).await?;
    Ok(Json(page(rows, size, |last| {
        format!(
            "{}:{}",
            last.name,
            last.user_id.as_deref().unwrap_or_default()
        )
    })))
}

async fn remove(
    State(app): State<App>,
    TenantMember(admin): TenantMember,
    PathId(name): PathId,
    Query(OwnerQuery { user_id }): Query<OwnerQuery>,
) -> ApiResult<Audited<Removed>> {
    let credential_id = CredentialKey {
        tenant_id: admin.tenant_id.clone(),
        name,
        user_id,
    };
    let was_there = credentials::remove(&app.coordinator.infra.store, &credential_id).await?;
    let (mut change, answer) = removed(was_there, "credential", credential_id.name)?;
    change.details = (!credential_id.user_id.is_empty())
        .then(|| serde_json::json!({"user_id": credential_id.user_id}).to_string());
    Ok((change, answer))
}

/// Returns a consent link. Completing it replaces any existing grant.
async fn consent(
    State(app): State<App>,
    admin: TenantMember,
    PathId(name): PathId,
    Query(owner_query): Query<OwnerQuery>,
) -> ApiResult<Audited<Consent>> {
    let client = oauth_client(&app, admin, &name, owner_query).await?;
    let consent =
        client.consent_link(&grants::get(&app.coordinator.infra.store, &client.grant).await?);
    let consent = consent.ok_or_else(|| {
        CallError::new(
            Code::MALFORMED,
            "the credential has no `authorize_url`, and needs no consent",
        )
    })?;
    Ok((
        with_audit(name, serde_json::json!({"user_id": client.grant.user_id})).0,
        Json(consent),
    ))
}

async fn disconnect(
    State(app): State<App>,
    admin: TenantMember,
    PathId(name): PathId,
    Query(owner_query): Query<OwnerQuery>,
) -> ApiResult<Audited<Removed>> {
    let grant = oauth_client(&app, admin, &name, owner_query).await?.grant;
    let (mut change, answer) = removed(
        grants::remove(&app.coordinator.infra.store, &grant).await?,
        "grant",
        name,
    )?;
    change.details = Some(serde_json::json!({"user_id": grant.user_id}).to_string());
    Ok((change, answer))
}

/// Builds the OAuth client for the user's own credential, or else for the tenant's.
async fn oauth_client(
    app: &App,
    TenantMember(admin): TenantMember,
    name: &str,
    OwnerQuery { user_id }: OwnerQuery,
) -> ApiResult<oauth::GrantClient> {
    let store = &app.coordinator.infra.store;
    let config = &app.coordinator.config;
    for owner in [&*user_id, ""] {
        let credential_id = CredentialKey {
            tenant_id: admin.tenant_id.clone(),
            name: name.to_owned(),
            user_id: owner.to_owned(),
        };
        if let Some(stored) = credentials::get(store, &credential_id).await? {
            let user_id = Some(&*user_id).filter(|id| !id.is_empty());
            let client = oauth::GrantClient::new(
                (store, &config.egress),
                (&credential_id, &stored),
                user_id,
                &config.public_url,
            );
            let client = client.map_err(|_| {
                CallError::for_field(
                    Code::MALFORMED,
                    "user_id",
                    "is required, since each user has their own grant",
                )
            })?;
            return client.ok_or_else(|| no_such("`oauth2` credential"));
        }
    }
    Err(no_such("credential"))
}

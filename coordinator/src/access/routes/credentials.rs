//! Routes for credentials. None returns a credential's value.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::Value;
use toolbus_infra::oauth;
use toolbus_infra::postgres::credentials::{self, Place};
use toolbus_infra::postgres::grants;
use toolbus_schemas::api::{Page, Removed};
use toolbus_schemas::credential::{Consent, CredentialInfo, NewCredential};
use toolbus_schemas::{CallError, Code};

use crate::ingress::http::authorize::{Changed, changed};
use crate::ingress::http::extract::{Given, Id, Member, Named, PageQuery, Query, parse};
use crate::ingress::http::{Answer, App, no_such, page, page_size, removed};

pub(crate) async fn put(
    State(app): State<App>,
    Member(admin): Member,
    Named(name): Named,
    Given(body): Given<Value>,
) -> Answer<Changed<CredentialInfo>> {
    // Types are checked here because serde's own error would quote the secret value.
    let wrong = ["value", "token", "password", "secret", "client_secret", "refresh_token"]
        .into_iter()
        .find(|field| body.get(field).is_some_and(|value| !value.is_string() && !value.is_null()));
    if let Some(field) = wrong.or((!body.is_object()).then_some("value")) {
        return Err(CallError::at(Code::MALFORMED, field, "must be a string in a JSON object").into());
    }
    let new: NewCredential = parse(body.to_string().as_bytes())?;
    let place = Place { tenant_id: admin.tenant_id.clone(), name, user_id: new.user_id.clone().unwrap_or_default() };
    let stored = credentials::put(&app.coordinator.backplane.store, &place, &new.try_into()?).await?;
    Ok(changed(place.name, stored))
}

pub(crate) async fn list(
    State(app): State<App>,
    Member(admin): Member,
    Query(query): Query<PageQuery>,
) -> Answer<Json<Page<CredentialInfo>>> {
    let ((name, user_id), size) = (query.cursor.split_once(':').unwrap_or_default(), page_size(query.limit));
    let after = Place { tenant_id: admin.tenant_id.clone(), name: name.to_owned(), user_id: user_id.to_owned() };
    let rows = credentials::list(&app.coordinator.backplane.store, &after, size + 1).await?;
    Ok(Json(page(rows, size, |last| format!("{}:{}", last.name, last.user_id.as_deref().unwrap_or_default()))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Whose {
    #[serde(default)]
    user_id: String,
}

pub(crate) async fn remove(
    State(app): State<App>,
    Member(admin): Member,
    Id(name): Id,
    Query(Whose { user_id }): Query<Whose>,
) -> Answer<Changed<Removed>> {
    let place = Place { tenant_id: admin.tenant_id.clone(), name, user_id };
    let was_there = credentials::remove(&app.coordinator.backplane.store, &place).await?;
    let (mut change, answer) = removed(was_there, "credential", place.name)?;
    change.details = (!place.user_id.is_empty()).then(|| serde_json::json!({"user_id": place.user_id}).to_string());
    Ok((change, answer))
}

/// Returns a consent link. Completing it replaces any existing grant.
pub(crate) async fn consent(
    State(app): State<App>,
    admin: Member,
    Id(name): Id,
    Query(whose): Query<Whose>,
) -> Answer<Changed<Consent>> {
    let client = client(&app, admin, &name, whose).await?;
    let consent = client.consent(&grants::get(&app.coordinator.backplane.store, &client.grant).await?);
    let consent = consent.ok_or_else(|| {
        CallError::new(Code::MALFORMED, "the credential has no `authorize_url`, and needs no consent")
    })?;
    Ok((changed(name, serde_json::json!({"user_id": client.grant.user_id})).0, Json(consent)))
}

pub(crate) async fn disconnect(
    State(app): State<App>,
    admin: Member,
    Id(name): Id,
    Query(whose): Query<Whose>,
) -> Answer<Changed<Removed>> {
    let grant = client(&app, admin, &name, whose).await?.grant;
    let (mut change, answer) = removed(grants::remove(&app.coordinator.backplane.store, &grant).await?, "grant", name)?;
    change.details = Some(serde_json::json!({"user_id": grant.user_id}).to_string());
    Ok((change, answer))
}

/// Builds the OAuth client for the user's own credential, or else for the tenant's.
async fn client(app: &App, Member(admin): Member, name: &str, Whose { user_id }: Whose) -> Answer<oauth::Client> {
    let (store, config) = (&app.coordinator.backplane.store, &app.coordinator.config);
    for owner in [&*user_id, ""] {
        let place = Place { tenant_id: admin.tenant_id.clone(), name: name.to_owned(), user_id: owner.to_owned() };
        if let Some(stored) = credentials::get(store, &place).await? {
            let user_id = Some(&*user_id).filter(|id| !id.is_empty());
            let client = oauth::Client::new((store, &config.outside), (&place, &stored), user_id, &config.public_url);
            let client = client.map_err(|_| {
                CallError::at(Code::MALFORMED, "user_id", "is required, since each user has their own grant")
            })?;
            return client.ok_or_else(|| no_such("`oauth2` credential"));
        }
    }
    Err(no_such("credential"))
}

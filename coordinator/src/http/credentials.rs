//! Routes for credentials. None gives a value back.

use axum::Json;
use axum::extract::State;
use serde::Deserialize;
use serde_json::Value;
use toolbus_backplane::store::credentials::{self, Place};
use toolbus_schemas::api::{Page, Removed};
use toolbus_schemas::credential::{CredentialInfo, NewCredential};
use toolbus_schemas::{CallError, Code};

use super::extract::{Given, Id, Member, Named, Query, parse};
use super::guard::{Changed, changed};
use super::{Answer, App, page, page_size, removed};

pub(super) async fn put(
    State(app): State<App>,
    Member(admin): Member,
    Named(name): Named,
    Given(body): Given<Value>,
) -> Answer<Changed<CredentialInfo>> {
    // The reader's own error would quote a value of the wrong type.
    let wrong = ["value", "token", "password"]
        .into_iter()
        .find(|field| body.get(field).is_some_and(|value| !value.is_string()));
    if let Some(field) = wrong.or((!body.is_object()).then_some("value")) {
        return Err(CallError::at(Code::MALFORMED, field, "must be a string in a JSON object").into());
    }
    let new: NewCredential = parse(body.to_string().as_bytes())?;
    let place = Place { tenant_id: admin.tenant_id.clone(), name, user_id: new.user_id.clone().unwrap_or_default() };
    let stored = credentials::put(&app.coordinator.backplane.store, &place, &new.try_into()?).await?;
    Ok(changed(place.name, stored))
}

#[derive(Deserialize)]
pub(super) struct ListQuery {
    #[serde(default)]
    cursor: String,
    limit: Option<u32>,
}

pub(super) async fn list(
    State(app): State<App>,
    Member(admin): Member,
    Query(query): Query<ListQuery>,
) -> Answer<Json<Page<CredentialInfo>>> {
    let ((name, user_id), size) = (query.cursor.split_once(':').unwrap_or_default(), page_size(query.limit));
    let after = Place { tenant_id: admin.tenant_id.clone(), name: name.to_owned(), user_id: user_id.to_owned() };
    let rows = credentials::list(&app.coordinator.backplane.store, &after, size + 1).await?;
    Ok(Json(page(rows, size, |last| format!("{}:{}", last.name, last.user_id.as_deref().unwrap_or_default()))))
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Whose {
    #[serde(default)]
    user_id: String,
}

pub(super) async fn remove(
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

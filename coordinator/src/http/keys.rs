//! Routes for keys. The operator manages every tenant's, and an admin its own tenant's.

use axum::Json;
use axum::body::Body;
use axum::extract::State;
use axum::http::StatusCode;
use serde::Deserialize;
use toolbus_backplane::store::keys::{self, Key};
use toolbus_backplane::vault;
use toolbus_schemas::api::{KeyInfo, NewKey, Page};
use toolbus_schemas::{CallError, Code, Name, excerpt};
use uuid::Uuid;

use super::extract::{Admin, Id, Query, read_body};
use super::{Answer, App, page, page_size};

const BODY_BYTES: usize = 64 * 1024;
const ID_BYTES: usize = 512;

pub(super) async fn create(State(app): State<App>, admin: Admin, body: Body) -> Answer<(StatusCode, Json<KeyInfo>)> {
    let body = read_body(body, BODY_BYTES).await?;
    let new: NewKey = serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_slice(&body))
        .map_err(|error| CallError::new(Code::MALFORMED, excerpt(&error.to_string(), 400)))?;
    check(&new)?;
    if let Some(maker) = &admin.0 {
        check_no_wider(&new, maker)?;
    }
    let tenant_id = admin.tenant_id().or(new.tenant_id.as_deref());
    let tenant_id =
        tenant_id.ok_or_else(|| CallError::at(Code::MALFORMED, "tenant_id", "is required with the operator's key"))?;
    let secret = vault::new_key();
    let key =
        keys::create(&app.coordinator.backplane.store, tenant_id, &vault::sha256(secret.as_bytes()), &new).await?;
    tracing::info!(tenant = tenant_id, key_id = %key.id, role = %key.role, "key created");
    Ok((StatusCode::CREATED, Json(KeyInfo { key: Some(secret), ..key.into() })))
}

fn check(new: &NewKey) -> Result<(), CallError> {
    new.limits.iter().try_for_each(|limits| limits.check(Code::MALFORMED))?;
    new.permissions.iter().try_for_each(|permissions| permissions.check(Code::MALFORMED))?;
    for (field, id) in [("agent_did", &new.agent_did), ("project_id", &new.project_id)] {
        if id.as_ref().is_some_and(|id| !(1..=ID_BYTES).contains(&id.len()) || id.contains(char::is_control)) {
            return Err(CallError::at(
                Code::MALFORMED,
                field,
                format!("must be 1 to {ID_BYTES} bytes with no control character"),
            ));
        }
    }
    let is_pattern = |text: &String| text == "*" || Name::is_valid(text.strip_suffix('*').unwrap_or(text));
    if !new.tools.iter().flatten().all(is_pattern) {
        return Err(CallError::at(
            Code::MALFORMED,
            "tools",
            "must hold tool names, each with an optional `*` at its end",
        ));
    }
    Ok(())
}

/// An admin can change any tool and key of its tenant, so the tenant is its only bound.
fn check_no_wider(new: &NewKey, maker: &Key) -> Result<(), CallError> {
    if new.tenant_id.as_deref().is_some_and(|tenant_id| tenant_id != maker.tenant_id) {
        return Err(CallError::at(
            Code::NOT_ALLOWED,
            "tenant_id",
            "names another tenant, which takes the operator's key",
        ));
    }
    Ok(())
}

#[derive(Deserialize)]
pub(super) struct ListQuery {
    tenant_id: Option<Name>,
    cursor: Option<Uuid>,
    limit: Option<u32>,
}

pub(super) async fn list(
    State(app): State<App>,
    admin: Admin,
    Query(query): Query<ListQuery>,
) -> Answer<Json<Page<KeyInfo>>> {
    let (tenant_id, size) = (admin.tenant_id().or(query.tenant_id.as_deref()), page_size(query.limit));
    let keys = keys::list(&app.coordinator.backplane.store, tenant_id, query.cursor, size + 1).await?;
    Ok(Json(page(keys.into_iter().map(KeyInfo::from).collect(), size, |key| key.id.clone())))
}

pub(super) async fn revoke(State(app): State<App>, admin: Admin, Id(id): Id) -> Answer<Json<KeyInfo>> {
    let key = keys::revoke(&app.coordinator.backplane.store, admin.tenant_id(), id.parse().unwrap_or_default()).await?;
    let key = key.ok_or_else(|| CallError::at(Code::NOT_FOUND, "id", "names no key"))?;
    app.coordinator.access.keys_changed();
    tracing::info!(tenant = key.tenant_id, key_id = %key.id, "key revoked");
    Ok(Json(key.into()))
}

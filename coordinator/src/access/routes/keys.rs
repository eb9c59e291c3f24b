//! Routes for keys. The operator manages every tenant's, and an admin its own tenant's.

use axum::Json;
use axum::extract::State;
use axum::http::StatusCode;
use toolbus_infra::crypto::vault;
use toolbus_schemas::api::endpoints::{self, KeyListQuery};
use toolbus_schemas::api::{KeyInfo, NewKey, Page};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::{CallError, Code, TenantId, check_id};

use crate::access::Principal;
use crate::access::sql::keys::{self, ApiKey};
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::{JsonBody, PathId, Query};
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, page, page_size};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::CreateKey::handled_by(create),
        endpoints::ListKeys::handled_by(list),
        endpoints::RevokeKey::handled_by(revoke),
    ]
}

/// Creates a key. An admin can change any tool and key of its tenant, so the new key is restricted
/// only to that tenant.
async fn create(
    State(app): State<App>,
    admin: Principal,
    JsonBody(new): JsonBody<NewKey>,
) -> ApiResult<(StatusCode, Audited<KeyInfo>)> {
    check(&new)?;
    let named = new.tenant_id.clone().map(TenantId::from);
    let tenant_id = match (admin.tenant_id(), named.as_ref()) {
        (Some(own), Some(named)) if own != named => Err(CallError::for_field(
            Code::NOT_ALLOWED,
            "tenant_id",
            "names another tenant, which takes the operator's key",
        )),
        (own, named) => own.or(named).ok_or_else(|| {
            CallError::for_field(
                Code::MALFORMED,
                "tenant_id",
                "is required with the operator's key",
            )
        }),
    }?;
    let secret = vault::new_api_key();
    let key = keys::create(
        &app.coordinator.infra.store,
        tenant_id,
        &vault::sha256(secret.as_bytes()),
        &new,
    )
    .await?;
    let (change, Json(made)) = audited_key(key);
    Ok((
        StatusCode::CREATED,
        (
            change,
            Json(KeyInfo {
                key: Some(secret),
                ..made
            }),
        ),
    ))
}

fn check(new: &NewKey) -> Result<(), CallError> {
    new.limits
        .iter()
        .try_for_each(|limits| limits.check(Code::MALFORMED))?;
    new.permissions
        .iter()
        .try_for_each(|permissions| permissions.check(Code::MALFORMED))?;
    for (field, id) in [
        ("agent_did", &new.agent_did),
        ("project_id", &new.project_id),
        ("user_id", &new.user_id),
    ] {
        check_id(field, id.as_deref())?;
    }
    if new.expires_in_seconds == Some(0) {
        return Err(CallError::for_field(
            Code::MALFORMED,
            "expires_in_seconds",
            "must be 1 or more",
        ));
    }
    match new
        .tools
        .iter()
        .flatten()
        .find_map(|rule| rule.parse::<ToolRule>().err())
    {
        Some(problem) => Err(CallError::for_field(
            Code::MALFORMED,
            "tools",
            format!("is wrong: {problem}"),
        )),
        None => Ok(()),
    }
}

/// Audits the change in the key's own tenant, whoever made it.
fn audited_key(key: ApiKey) -> Audited<KeyInfo> {
    let tenant_id = key.tenant_id.clone();
    let (mut change, key) = with_audit(format!("key:{}", key.id), KeyInfo::from(key));
    change.tenant_id = Some(tenant_id);
    (change, key)
}

async fn list(
    State(app): State<App>,
    admin: Principal,
    Query(query): Query<KeyListQuery>,
) -> ApiResult<Json<Page<KeyInfo>>> {
    let named = query.tenant_id.map(TenantId::from);
    let tenant_id = admin.tenant_id().or(named.as_ref());
    let size = page_size(query.limit);
    let keys = keys::list(
        &app.coordinator.infra.store,
        tenant_id,
        query.cursor,
        size + 1,
    )
    .await?;
    Ok(Json(page(
        keys.into_iter().map(KeyInfo::from).collect(),
        size,
        |key| key.id.clone(),
    )))
}

async fn revoke(
    State(app): State<App>,
    admin: Principal,
    PathId(id): PathId,
) -> ApiResult<Audited<KeyInfo>> {
    let key = keys::revoke(
        &app.coordinator.infra.store,
        admin.tenant_id(),
        id.parse().unwrap_or_default(),
    )
    .await?;
    key.map(audited_key).ok_or_else(|| no_such("key"))
}

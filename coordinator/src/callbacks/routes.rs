//! Routes that outsiders call without a key: a browser returning from an OAuth consent, and a
//! webhook's receiver sending its result.

use axum::Json;
use axum::extract::State;
use axum::http::{HeaderMap, StatusCode, header};
use toolbus_infra::crypto::webhook;
use toolbus_infra::oauth::{self, GrantLifetime};
use toolbus_schemas::api::CallbackAccepted;
use toolbus_schemas::api::endpoints::{self, ConsentQuery, PlainText};
use toolbus_schemas::audit::AuditEntry;
use toolbus_schemas::limits::MAX_RESULT_BYTES;
use toolbus_schemas::{CallError, Code, excerpt};

use crate::ingress::http::body::{BodyKind, UnreadBody};
use crate::ingress::http::extract::{PathId, Query};
use crate::ingress::http::handler::{HandledBy, RawReply, RouteHandler};
use crate::ingress::http::{ApiError, ApiResult, App};
use crate::{audit, callbacks};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::FinishConsent::handled_by(consent),
        endpoints::CallBack::handled_by(webhook),
    ]
}

async fn webhook(
    State(app): State<App>,
    PathId(id): PathId,
    headers: HeaderMap,
    body: UnreadBody,
) -> ApiResult<Json<CallbackAccepted>> {
    // The id is checked before the body is read, so that a stranger's body never takes memory.
    webhook::verify_callback_id(&app.coordinator.infra.vault, &id)
        .ok_or_else(|| crate::ingress::http::no_such("call that awaits a callback"))?;
    let signed = webhook::HEADERS.map(|name| {
        headers
            .get(name)
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    });
    let body = body.read(BodyKind::Json(MAX_RESULT_BYTES)).await?;
    toolbus_budget::run_blocking(callbacks::accept(
        &app.coordinator,
        &id,
        signed,
        &body.bytes,
    ))
    .await?;
    Ok(Json(CallbackAccepted { accepted: true }))
}

/// Completes an OAuth consent. A person reads the response, so it is plain text.
async fn consent(State(app): State<App>, Query(query): Query<ConsentQuery>) -> RawReply<PlainText> {
    // A code works only once, so it is redeemed in a task that a disconnect cannot cancel.
    let redeemed = tokio::spawn(redeem(app, query))
        .await
        .unwrap_or_else(|_| Err(CallError::unavailable("the coordinator").into()));
    let (status, text) = match redeemed {
        Ok((name, life)) => (StatusCode::OK, connected_message(&name, &life)),
        Err(ApiError(error)) => (
            StatusCode::from_u16(error.code.http_status()).unwrap_or_default(),
            format!("Nothing was connected. {error}\n"),
        ),
    };
    let headers = [
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
    ];
    RawReply::new((status, headers, text))
}

fn connected_message(name: &str, life: &GrantLifetime) -> String {
    match life {
        GrantLifetime::Renewable => format!("`{name}` is connected. You can close this page.\n"),
        GrantLifetime::Limited(left) => format!(
            "`{name}` is connected, but it will lapse in about {} min, because the provider \
             gave no refresh token. You will then be asked to consent again. For a connection \
             that lasts, an admin must ask the provider for offline access: most take the scope \
             `offline_access`, and Google takes `access_type=offline&prompt=consent` in the \
             `authorize_url`.\n",
            left.as_secs().div_ceil(60).max(1)
        ),
        GrantLifetime::UntilRevoked => format!(
            "`{name}` is connected. The provider gave no refresh token and named no expiry, so \
             the connection will lapse only if the provider ends its token. You can close this \
             page.\n"
        ),
    }
}

/// Exchanges the code for a grant, and returns the credential's name and the grant's lifetime.
async fn redeem(
    app: App,
    ConsentQuery { state, code, error }: ConsentQuery,
) -> ApiResult<(String, GrantLifetime)> {
    let coordinator = &app.coordinator;
    let store = &app.coordinator.infra.store;
    let state = oauth::ConsentState::open(store, &state)?;
    let refusal = || {
        CallError::new(
            Code::CREDENTIAL_DENIED,
            format!(
                "the provider said: {}",
                excerpt(error.as_deref().unwrap_or("nothing"), 80)
            ),
        )
    };
    let code = code.ok_or_else(refusal)?;
    let tenant_id = &state.place.tenant_id;
    let user_id = [&state.grant.user_id, &state.place.user_id]
        .into_iter()
        .find(|id| !id.is_empty())
        .cloned();
    let entry = AuditEntry {
        subject: Some(state.place.name.clone()),
        user_id,
        ..audit::entry("credential.consent")
    };
    let change_id = coordinator
        .auditor
        .begin_change(tenant_id, entry.clone())
        .await?;
    let redeemed = state.redeem(store, &coordinator.config.egress, &code).await;
    let entry = if let Err(error) = &redeemed {
        audit::refused(entry, error)
    } else {
        entry
    };
    coordinator
        .auditor
        .finish_change(change_id, tenant_id, entry)
        .await;
    coordinator.epoch.advance();
    Ok(redeemed.map(|life| (state.place.name, life))?)
}

//! The middleware of every route: authenticates the request, checks its role, and audits refusals
//! and changes.

use axum::extract::{Request, State};
use axum::http::header::CACHE_CONTROL;
use axum::http::{HeaderMap, HeaderValue};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use serde_json::json;
use toolbus_budget::run_blocking;
use toolbus_infra::telemetry::bearer_key;
use toolbus_schemas::api::Role;
use toolbus_schemas::api::endpoints::{Access, Route};
use toolbus_schemas::audit::{AuditEntry, format_time};
use toolbus_schemas::{CallError, Code, TenantId};

use super::{ApiResult, App, query_names, tenant_share};
use crate::access::Principal;
use crate::audit::{self, OPERATOR_CHAIN};

/// What a handler adds to the audit entry of the change that it made.
#[derive(Clone, Default)]
pub(crate) struct AuditDetails {
    /// The tenant whose chain gets the entry, when the operator changes a tenant's data.
    pub tenant_id: Option<TenantId>,
    pub subject: Option<String>,
    pub invocation_id: Option<String>,
    pub reason: Option<String>,
    pub details: Option<String>,
}

pub(crate) type Audited<T> = (Extension<AuditDetails>, Json<T>);

/// Attaches audit details to a response. The whole response goes into the audit trail, so it must
/// hold no secret.
pub(crate) fn with_audit<T: Serialize>(subject: String, answer: T) -> Audited<T> {
    let change = AuditDetails {
        subject: Some(subject),
        details: Some(json!(answer).to_string()),
        ..AuditDetails::default()
    };
    (Extension(change), Json(answer))
}

pub(crate) async fn guard(
    State((app, route)): State<(App, Route)>,
    mut request: Request,
    next: Next,
) -> ApiResult<Response> {
    if route.access == Access::OPEN {
        return Ok((
            [(CACHE_CONTROL, HeaderValue::from_static("no-store"))],
            next.run(request).await,
        )
            .into_response());
    }
    let secret = bearer_secret(request.headers())?;
    let principal = app.coordinator.access.authenticate(secret).await;
    let principal = principal.inspect_err(|error| {
        // In an outage a call gets no further than this, so its refusal is counted here.
        if error.code == Code::UNAVAILABLE && route.access == Access::CALLER {
            let code = error.code.to_string();
            metrics::counter!("toolbus_requests_refused_total", "code" => code).increment(1);
        }
    })?;
    if let Err(error) =
        authorize(&principal, &route).and_then(|()| query_names::check(&route, request.uri()))
    {
        app.coordinator.auditor.record_refusal(
            audit_chain(&principal),
            request_entry(&principal, &route, request.uri().path()),
            &error,
        );
        return Err(error.into());
    }
    request.extensions_mut().insert(principal.clone());
    request.extensions_mut().insert(route.clone());
    let tenant_id = principal.owner().clone();
    let own_app = app.clone();
    let own_route = route.clone();
    let handle = |request| async move {
        if route.audit_action.is_none() {
            return Ok(next.run(request).await);
        }
        // The change runs in its own task, so that a disconnect cannot keep it out of the audit
        // trail.
        let changing = tokio::spawn(run_blocking(run_audited(
            app, principal, route, request, next,
        )));
        changing
            .await
            .map_err(|_| CallError::unavailable("the coordinator"))?
    };
    let response =
        tenant_share::within_share(own_app, tenant_id, own_route, request, handle).await?;
    Ok((
        [(CACHE_CONTROL, HeaderValue::from_static("no-store"))],
        response,
    )
        .into_response())
}

async fn run_audited(
    app: App,
    principal: Principal,
    route: Route,
    request: Request,
    next: Next,
) -> ApiResult<Response> {
    let auditor = &app.coordinator.auditor;
    let entry = request_entry(&principal, &route, request.uri().path());
    let change_id = auditor
        .begin_change(audit_chain(&principal), entry.clone())
        .await?;
    let mut response = next.run(request).await;
    if route.access.roles == [Role::Admin] {
        // An admin's change must take effect here before the response is sent. Other coordinators
        // hear of it from the database.
        app.coordinator.epoch.advance();
    }
    let AuditDetails {
        tenant_id,
        subject,
        invocation_id,
        reason,
        details,
    } = response.extensions_mut().remove().unwrap_or_default();
    let entry = AuditEntry {
        at: format_time(chrono::Utc::now()),
        ..entry
    };
    let entry = match response.extensions().get::<CallError>() {
        Some(error) if error.code == Code::UNAVAILABLE => AuditEntry {
            outcome: "unknown".to_owned(),
            ..entry
        },
        Some(error) => audit::refused(entry, error),
        None => AuditEntry {
            subject: subject.or(entry.subject),
            invocation_id,
            reason,
            details,
            ..entry
        },
    };
    auditor
        .finish_change(
            change_id,
            tenant_id.as_ref().unwrap_or(audit_chain(&principal)),
            entry,
        )
        .await;
    Ok(response)
}

/// The audit chain that records this principal's actions, and that it may read.
pub(crate) fn audit_chain(principal: &Principal) -> &TenantId {
    match principal {
        Principal::Operator => OPERATOR_CHAIN,
        Principal::Member(bearer) => &bearer.tenant_id,
    }
}

pub(crate) fn bearer_secret(headers: &HeaderMap) -> Result<&str, CallError> {
    bearer_key(headers).ok_or_else(|| {
        CallError::new(
            Code::INVALID_TOKEN,
            "send a key as `Authorization: Bearer KEY`",
        )
    })
}

fn authorize(principal: &Principal, route: &Route) -> Result<(), CallError> {
    match principal {
        Principal::Operator if route.access.allows_operator => Ok(()),
        Principal::Operator => Err(CallError::new(
            Code::NOT_ALLOWED,
            "the operator's key has no tenant: make a tenant's key and use that",
        )),
        Principal::Member(bearer) => bearer.require_role(
            route.access.roles,
            &format!("use {} {}", route.method, route.path),
        ),
    }
}

fn request_entry(principal: &Principal, route: &Route, path: &str) -> AuditEntry {
    // The path is decoded so that masking finds any personal data in it.
    let subject = Some(
        percent_encoding::percent_decode_str(path)
            .decode_utf8_lossy()
            .into_owned(),
    );
    let entry = AuditEntry {
        subject,
        ..audit::entry(route.audit_action.unwrap_or("request"))
    };
    let Principal::Member(bearer) = principal else {
        return AuditEntry {
            actor: Some("operator".to_owned()),
            ..entry
        };
    };
    AuditEntry {
        actor: Some(bearer.actor()),
        agent_did: bearer.agent_did().cloned(),
        user_id: bearer.user_id().cloned(),
        ..entry
    }
}

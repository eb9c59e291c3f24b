//! Serves the console's files, and the links that sign in to it. The console uses only the public
//! routes.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use axum::{Json, Router};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use include_dir::{Dir, include_dir};
use toolbus_infra::crypto::vault;
use toolbus_infra::redis::notes;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{ConsoleKeys, SignIn, SignInLink};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{CallError, Code};

use super::extract::{BearerSecret, JsonBody};
use super::{ApiResult, App, routing_error};
use crate::access::Principal;
use crate::ingress::http::handler::{HandledBy, RouteHandler};

static FILES: Dir = include_dir!("$CARGO_MANIFEST_DIR/console");

/// Allows no inline script or style, nothing from another origin, and no way to turn text into
/// markup.
const CONTENT_SECURITY_POLICY: &str = "\
    default-src 'none'; \
    script-src 'self'; \
    style-src 'self'; \
    img-src 'self'; \
    connect-src 'self'; \
    base-uri 'none'; \
    form-action 'none'; \
    frame-ancestors 'none'; \
    require-trusted-types-for 'script'; \
    trusted-types 'none'";
const LINK_LIFETIME: Duration = Duration::from_hours(1);
const TICKET_HASH_PURPOSE: &str = "sign-in";

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::MakeSignInLink::handled_by(create_sign_in_link),
        endpoints::SignIn::handled_by(sign_in),
    ]
}

pub(crate) fn files() -> Router {
    Router::new()
        .route("/", get(async || file("index.html")))
        .route(
            "/console/{*path}",
            get(async |Path(path): Path<String>| file(&path)),
        )
}

fn file(path: &str) -> Response {
    let media_type = match path.rsplit('.').next() {
        Some("html") => "text/html; charset=utf-8",
        Some("js") => "text/javascript; charset=utf-8",
        Some("css") => "text/css; charset=utf-8",
        _ => "image/svg+xml",
    };
    let headers = [
        (header::CONTENT_TYPE, media_type),
        (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (header::REFERRER_POLICY, "no-referrer"),
        (header::CACHE_CONTROL, "no-cache"),
    ];
    match FILES.get_file(path) {
        Some(file) => (headers, file.contents()).into_response(),
        None => routing_error(StatusCode::NOT_FOUND, "there is no such file"),
    }
}

/// The link holds a single-use ticket and no key, so a copy in a terminal or a browser's history is
/// of no lasting use.
async fn create_sign_in_link(
    State(app): State<App>,
    asker: Principal,
    BearerSecret(secret): BearerSecret,
    JsonBody(more): JsonBody<ConsoleKeys>,
) -> ApiResult<Json<SignInLink>> {
    let infra = &app.coordinator.infra;
    let ticket = vault::new_api_key().replace('_', "-");
    let keys = match asker {
        Principal::Operator => ConsoleKeys {
            operator_key: Some(secret),
            ..more
        },
        Principal::Member(_) => ConsoleKeys {
            key: Some(secret),
            ..more
        },
    };
    for secret in keys.key.iter().chain(&keys.operator_key) {
        app.coordinator.access.authenticate(secret).await?;
    }
    let note_key = infra.vault.hash(TICKET_HASH_PURPOSE, &[ticket.as_bytes()]);
    notes::put(
        &infra.redis,
        &note_key,
        &BASE64_STANDARD.encode(infra.vault.seal(&note_key, to_bytes(&keys))),
        LINK_LIFETIME,
    )
    .await;
    notes::get(&infra.redis, &note_key)
        .await
        .ok_or_else(|| CallError::unavailable("Redis"))?;
    Ok(Json(SignInLink {
        url: format!(
            "{}/#/sign-in?ticket={ticket}",
            app.coordinator.config.public_url
        ),
    }))
}

async fn sign_in(
    State(app): State<App>,
    JsonBody(SignIn { ticket }): JsonBody<SignIn>,
) -> ApiResult<Json<ConsoleKeys>> {
    let infra = &app.coordinator.infra;
    let note_key = infra.vault.hash(TICKET_HASH_PURPOSE, &[ticket.as_bytes()]);
    let sealed = notes::take(&infra.redis, &note_key)
        .await
        .and_then(|text| BASE64_STANDARD.decode(text).ok());
    let keys = sealed
        .and_then(|sealed| serde_json::from_slice(&infra.vault.open(&note_key, sealed).ok()?).ok());
    let spent = || {
        CallError::new(
            Code::NOT_FOUND,
            "this link has been used or has expired: `toolbus console` prints another",
        )
    };
    Ok(Json(keys.ok_or_else(spent)?))
}

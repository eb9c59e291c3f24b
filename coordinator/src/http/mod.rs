//! The HTTP entrance. Handlers parse, check the role and call the same functions as the bus.

mod artifacts;
mod executions;
mod extract;
mod keys;
mod tools;

use std::sync::Arc;

use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{delete, get, post};
use axum::serve::ListenerExt;
use axum::{Json, Router};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use toolbus_backplane::batch::Batcher;
use toolbus_backplane::store::StoreError;
use toolbus_backplane::telemetry;
use toolbus_schemas::api::{ErrorBody, Page};
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code};

use crate::admission::Admitted;
use crate::intake::{self, Recorded};
use crate::{Coordinator, access};

const LISTINGS_AT_ONCE: usize = 2;
const TENANTS_REMEMBERED: u64 = 10_000;
const UPLOADS_AT_ONCE: usize = 8;
const DEFAULT_PAGE: u32 = 100;
const LARGEST_PAGE: u32 = 1000;

#[derive(Clone)]
struct App {
    coordinator: Arc<Coordinator>,
    recorder: Batcher<Admitted, Recorded>,
    /// A filtered list may scan a long history, and must leave the database connections to the calls.
    listings: Arc<Semaphore>,
    /// An upload is held in memory until its hash is known.
    uploads: Arc<Semaphore>,
    /// So that one tenant's slow uploads cannot take every turn.
    tenant_uploads: moka::sync::Cache<String, Arc<Semaphore>>,
}

pub(crate) async fn serve(coordinator: &Arc<Coordinator>, listener: TcpListener, stop: CancellationToken) {
    let recording = Arc::clone(coordinator);
    let record = move |batch| {
        let coordinator = Arc::clone(&recording);
        async move { intake::record(&coordinator, batch).await }
    };
    let recorder = Batcher::new(2, |admitted: &Admitted| intake::bytes(&admitted.row), record);
    let to = |status| move |app, admin, id, query| tools::set_status(app, admin, id, query, status);
    let routes = Router::new()
        .route("/v1/keys", post(keys::create).get(keys::list))
        .route("/v1/keys/{id}", delete(keys::revoke))
        .route("/v1/tools", post(tools::register).get(tools::list))
        .route("/v1/tools/{id}", get(tools::show).delete(to(ToolStatus::Removed)))
        .route("/v1/tools/{id}/deprecate", post(to(ToolStatus::Deprecated)))
        .route("/v1/tools/{id}/disable", post(to(ToolStatus::Disabled)))
        .route("/v1/tools/{id}/enable", post(to(ToolStatus::Active)))
        .route("/v1/tools/{id}/cache", delete(tools::clear_cache))
        .route("/v1/cache", get(tools::cache_stats))
        .route("/v1/executions", post(executions::submit).get(executions::list))
        .route("/v1/executions/{id}", get(executions::show))
        .route("/v1/executions/{id}/status", get(executions::status))
        .route("/v1/executions/{id}/cancel", post(executions::cancel))
        .route("/v1/artifacts", post(artifacts::upload))
        .route("/v1/artifacts/{id}", get(artifacts::download))
        .with_state(App {
            coordinator: Arc::clone(coordinator),
            recorder,
            listings: Semaphore::new(LISTINGS_AT_ONCE).into(),
            uploads: Semaphore::new(UPLOADS_AT_ONCE).into(),
            tenant_uploads: moka::sync::Cache::new(TENANTS_REMEMBERED),
        })
        .merge(telemetry::routes(coordinator.backplane.health.clone()))
        .fallback(async || misrouted(StatusCode::NOT_FOUND, "there is no such route"))
        .method_not_allowed_fallback(async || {
            misrouted(StatusCode::METHOD_NOT_ALLOWED, "this route does not take that method")
        });
    let listener = listener.tap_io(|socket| drop(socket.set_nodelay(true)));
    if let Err(error) = axum::serve(listener, routes).with_graceful_shutdown(stop.cancelled_owned()).await {
        tracing::error!(%error, "the HTTP server stopped");
    }
}

fn misrouted(status: StatusCode, message: &str) -> Response {
    (status, Json(ErrorBody { error: CallError::new(Code::MALFORMED, message) })).into_response()
}

struct Failure(CallError);

type Answer<T> = Result<T, Failure>;

impl From<CallError> for Failure {
    fn from(error: CallError) -> Self {
        Self(error)
    }
}

impl From<StoreError> for Failure {
    fn from(error: StoreError) -> Self {
        Self(access::unavailable(error))
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        refusal(self.0.code, Json(ErrorBody { error: self.0 }))
    }
}

fn refusal(code: Code, body: impl IntoResponse) -> Response {
    let status = StatusCode::from_u16(code.http_status()).unwrap_or(StatusCode::BAD_REQUEST);
    let mut response = (status, body).into_response();
    let hint = match status {
        StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
        StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
        _ => None,
    };
    response.headers_mut().extend(hint.map(|(name, value)| (name, HeaderValue::from_static(value))));
    response
}

fn page_size(limit: Option<u32>) -> u32 {
    limit.unwrap_or(DEFAULT_PAGE).clamp(1, LARGEST_PAGE)
}

/// `rows` were read with a limit of one more than `size`, which shows whether another page follows.
fn page<R>(mut rows: Vec<R>, size: u32, cursor: impl Fn(&R) -> String) -> Page<R> {
    let has_more = rows.len() > size as usize;
    rows.truncate(size as usize);
    Page { next_cursor: rows.last().filter(|_| has_more).map(cursor), items: rows }
}

//! Logs, metrics, traces, and the routes that coordinators and workers both serve without an API
//! key.

mod attempt_span;
pub mod metrics;
pub mod traces;

use std::io::{self, IsTerminal, Write};
use std::sync::Arc;

use axum::http::header::{AUTHORIZATION, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::routing::get;
use axum::{Json, Router};
use toolbus_core::redaction::masking;
use toolbus_schemas::Json as RawJson;
use tracing_subscriber::EnvFilter;

use crate::Infra;

/// The AMQP client logs whole frames, payloads included, and every failure that we report
/// ourselves.
const QUIET_LIBRARIES: &str = "lapin=off,amq_protocol=off,amq_protocol_tcp=off,sqlx=error";

/// Sets up logs, metrics and traces. Logs go to stderr: text on a terminal, and JSON lines
/// elsewhere. Call it once, inside the runtime.
pub fn start(role: &'static str, filter: &str, metrics_key: Option<&str>) {
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("{filter},{QUIET_LIBRARIES}")))
        .with_writer(|| MaskedStderr);
    if std::io::stderr().is_terminal() {
        logs.init()
    } else {
        logs.json().flatten_event(true).init()
    }
    metrics::start(metrics_key);
    traces::start(role);
}

/// Writes to stderr with personal data masked. Each write must be one whole log event.
struct MaskedStderr;

impl Write for MaskedStderr {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let masked = match text.parse::<RawJson>() {
            Ok(mut json) => {
                masking::mask_json(&mut json, &masking::sanitize);
                format!("{}\n", json.as_str()).into()
            }
            Err(_) => masking::mask_personal_data(&text),
        };
        io::stderr()
            .write_all(masked.as_bytes())
            .map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

pub fn routes(infra: Arc<Infra>) -> Router {
    let health = infra.health.clone();
    let ready = async move || {
        let readiness = health.readiness();
        (
            if readiness.ready {
                StatusCode::OK
            } else {
                StatusCode::SERVICE_UNAVAILABLE
            },
            Json(readiness),
        )
    };
    let render = async move |headers: HeaderMap| {
        infra.budget.report_metrics();
        (
            [(CONTENT_TYPE, "text/plain; version=0.0.4")],
            metrics::render(bearer_key(&headers)),
        )
    };
    Router::new()
        .route(
            "/healthz",
            get(async || Json(serde_json::json!({"status": "ok"}))),
        )
        .route("/readyz", get(ready))
        .route("/metrics", get(render))
}

/// Returns the key in `Authorization: Bearer KEY`.
pub fn bearer_key(headers: &HeaderMap) -> Option<&str> {
    let header = str::from_utf8(headers.get(AUTHORIZATION)?.as_bytes()).ok()?;
    let (scheme, key) = header.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| key.trim())
}

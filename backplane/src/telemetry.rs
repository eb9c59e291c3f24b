//! Logs, metrics, and the routes that both kinds of process serve without a key.

use std::io::{self, IsTerminal, Write};
use std::sync::OnceLock;
use std::time::Duration;

use axum::http::StatusCode;
use axum::http::header::CONTENT_TYPE;
use axum::routing::get;
use axum::{Json, Router};
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};
use toolbus_schemas::{Json as RawJson, masking};
use tracing_subscriber::EnvFilter;

use crate::health::Health;

const SECONDS_BUCKETS: &[f64] = &[0.001, 0.005, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 120.0, 600.0];
/// The AMQP client logs whole frames, payloads included, and every failure that we report ourselves.
const QUIET_LIBRARIES: &str = "lapin=off,amq_protocol=off,amq_protocol_tcp=off,sqlx=error";

static METRICS: OnceLock<PrometheusHandle> = OnceLock::new();

/// Logs to stderr: text on a terminal, JSON lines elsewhere. Call it once, inside the runtime.
pub fn start(filter: &str) {
    let logs = tracing_subscriber::fmt()
        .with_env_filter(EnvFilter::new(format!("{filter},{QUIET_LIBRARIES}")))
        .with_writer(|| MaskedStderr);
    if std::io::stderr().is_terminal() {
        logs.init()
    } else {
        logs.json().flatten_event(true).init()
    }

    let recorder = PrometheusBuilder::new().set_buckets(SECONDS_BUCKETS).and_then(PrometheusBuilder::install_recorder);
    let handle = METRICS.get_or_init(|| recorder.expect("the recorder is installed once"));
    tokio::spawn(async {
        loop {
            tokio::time::sleep(Duration::from_secs(5)).await;
            handle.run_upkeep();
        }
    });
}

/// Each write is one whole event.
struct MaskedStderr;

impl Write for MaskedStderr {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let text = String::from_utf8_lossy(event);
        let masked = match text.parse::<RawJson>() {
            Ok(mut json) => {
                masking::json(&mut json, &masking::clean);
                format!("{}\n", json.as_str()).into()
            }
            Err(_) => masking::personal(&text),
        };
        io::stderr().write_all(masked.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}

pub fn routes(health: Health) -> Router {
    let ready = async move || {
        let readiness = health.readiness();
        (if readiness.ready { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }, Json(readiness))
    };
    let metrics = async || {
        ([(CONTENT_TYPE, "text/plain; version=0.0.4")], METRICS.get().map(PrometheusHandle::render).unwrap_or_default())
    };
    Router::new()
        .route("/healthz", get(async || Json(serde_json::json!({"status": "ok"}))))
        .route("/readyz", get(ready))
        .route("/metrics", get(metrics))
}

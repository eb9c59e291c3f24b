//! Reports a call's progress to the waiting client: as progress notifications if it gave a token,
//! and as log messages if it asked for those.

use std::convert::Infallible;
use std::future::pending;
use std::time::{Duration, Instant};

use rmcp::model::{CustomNotification, ProgressNotificationParam, ServerNotification};
use serde_json::{Value, json};
use toolbus_infra::postgres::{self, Execution};
use toolbus_infra::redis::status;
use toolbus_schemas::Status;
use uuid::Uuid;

use super::LOG_LEVEL_NOTE;
use super::McpRequest;
use super::handler::McpContext;

const LEVEL_KEY: &str = "io.modelcontextprotocol/logLevel";
const FAST_POLL_INTERVAL: Duration = Duration::from_millis(200);
const SLOW_POLL_INTERVAL: Duration = Duration::from_secs(1);
const FAST_POLL_PERIOD: Duration = Duration::from_secs(10);
/// Clients give up on a call that has been silent for long.
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(5);
/// Progress must rise with every notification.
const MIN_PROGRESS_STEP: f64 = 0.0001;
const AWAITING_APPROVAL: &str = "waiting for approval";

impl McpRequest {
    /// Whether the client has asked for log messages, in this request's `_meta` or for its session.
    pub(super) async fn asks_for_logs(&self, meta: &Value) -> bool {
        let level = match meta[LEVEL_KEY].as_str() {
            Some(level) => Some(level.to_owned()),
            None => self.get_session_note(&LOG_LEVEL_NOTE).await,
        };
        matches!(level.as_deref(), Some("debug" | "info"))
    }

    /// Returns the progress that the tool last reported, if any, and a line that describes the
    /// call's state.
    pub(super) async fn progress_of(&self, execution: &Execution) -> (Option<f64>, String) {
        let infra = &self.app.coordinator.infra;
        match execution.status() {
            Some(Status::PendingApproval) => (None, AWAITING_APPROVAL.to_owned()),
            Some(Status::Running) => {
                let (progress, message) = status::progress(&infra.redis, &infra.vault, execution)
                    .await
                    .map(|report| (report.progress, report.message))
                    .unzip();
                (
                    progress,
                    message.flatten().unwrap_or_else(|| "running".to_owned()),
                )
            }
            _ => (
                None,
                execution.waiting_for().map_or_else(
                    || "waiting for a worker".to_owned(),
                    |wait| format!("waiting for: {wait}"),
                ),
            ),
        }
    }

    pub(super) async fn report_progress(
        &self,
        execution: Option<Uuid>,
        status: Status,
        context: &McpContext,
    ) -> Infallible {
        let began = Instant::now();
        let token = context.meta.get_progress_token();
        tokio::time::sleep(FAST_POLL_INTERVAL).await;
        let wants_logs = self.wants_logs;
        let Some(id) = execution.filter(|_| token.is_some() || wants_logs) else {
            return pending().await;
        };
        let mut last = None;
        let mut reported_at = began;
        let mut sent = -MIN_PROGRESS_STEP;
        loop {
            let found = postgres::executions::by_id(&self.app.coordinator.infra.store, id)
                .await
                .ok()
                .flatten();
            let now = match found.filter(|found| found.execution.finished_at.is_none()) {
                Some(found) => Some(self.progress_of(&found.execution).await),
                None => None,
            };
            let is_news = now != last
                && now.as_ref().is_some_and(|(progress, _)| {
                    progress.is_some() || status == Status::PendingApproval
                });
            if let Some((progress, message)) = now
                .clone()
                .filter(|_| is_news || reported_at.elapsed() >= HEARTBEAT_INTERVAL)
            {
                reported_at = Instant::now();
                sent = progress.unwrap_or_default().max(sent + MIN_PROGRESS_STEP);
                last = now;
                // A client that has gone is noticed by the call itself.
                if let Some(token) = token.clone() {
                    let _ = context
                        .peer
                        .notify_progress(
                            ProgressNotificationParam::new(token, sent)
                                .with_total(sent.max(100.0))
                                .with_message(&message),
                        )
                        .await;
                }
                if wants_logs && is_news {
                    let log = CustomNotification::new(
                        "notifications/message",
                        Some(json!({"level": "info", "data": message})),
                    );
                    let _ = context
                        .peer
                        .send_notification(ServerNotification::CustomNotification(log))
                        .await;
                }
            }
            tokio::time::sleep(if began.elapsed() < FAST_POLL_PERIOD {
                FAST_POLL_INTERVAL
            } else {
                SLOW_POLL_INTERVAL
            })
            .await;
        }
    }
}

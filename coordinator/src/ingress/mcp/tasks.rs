//! MCP tasks. A task is an execution under its invocation id, read from PostgreSQL, so any
//! coordinator can answer for it.

use chrono::SecondsFormat;
use rmcp::ErrorData;
use rmcp::model::{DetailedTask, Task, TaskPayload, TaskStatus};
use serde_json::json;
use toolbus_infra::postgres::executions::ExecutionRecord;
use toolbus_schemas::Status;
use toolbus_schemas::request::is_invocation_id;

use super::McpRequest;
use super::rpc::{from_json, rpc_error};
use crate::executions::routes::history;

const POLL_MS: u64 = 500;
const POLL_FOR_APPROVAL_MS: u64 = 2000;

impl McpRequest {
    pub(super) async fn find(&self, task_id: &str) -> Result<ExecutionRecord, ErrorData> {
        if !is_invocation_id(task_id) {
            return Err(rpc_error(history::not_found()));
        }
        history::find(&self.app.coordinator.infra.store, &self.bearer, task_id)
            .await
            .map_err(|failure| rpc_error(failure.0))
    }

    pub(super) async fn task(&self, task_id: &str) -> Result<DetailedTask, ErrorData> {
        let found = self.find(task_id).await?;
        let response = history::response_for(&self.app.coordinator.infra, &self.bearer, &found)
            .await
            .map_err(|failure| rpc_error(failure.0))?;
        let execution = &found.execution;
        let changed_at = execution
            .finished_at
            .or(execution.started_at)
            .unwrap_or(execution.created_at);
        let [created_at, changed_at] = [execution.created_at, changed_at]
            .map(|at| at.to_rfc3339_opts(SecondsFormat::Millis, true));
        let mut task = Task::new(task_id, TaskStatus::Working, created_at, changed_at)
            .with_ttl_ms(self.app.coordinator.config.retention.as_millis() as u64)
            .with_poll_interval_ms(if response.status == Status::PendingApproval {
                POLL_FOR_APPROVAL_MS
            } else {
                POLL_MS
            });
        let rpc_error = response.error.as_ref().and_then(|error| {
            Some(json!({"code": error.details.get("rpc_code")?, "message": error.to_string()}))
        });
        let payload = match (response.status, rpc_error) {
            (Status::Cancelled, _) => TaskPayload::Cancelled,
            // The state `failed` is for JSON-RPC errors alone. Any other failure is a result.
            (_, Some(error)) => TaskPayload::Failed {
                error: from_json(error)?,
            },
            (status, None) if status.is_final() => TaskPayload::Completed {
                result: from_json(json!(self.result(&response).await))?,
            },
            (_, None) => {
                task = task.with_status_message(self.progress_of(execution).await.1);
                self.unanswered(execution)
                    .await
                    .map_or(TaskPayload::Working, |input_requests| {
                        TaskPayload::InputRequired { input_requests }
                    })
            }
        };
        Ok(DetailedTask::new(task, payload))
    }
}

//! Decides how an attempt ends, from a server's result or from the failure of its request.

use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::mcp::ModelContent;
use toolbus_infra::redis::pauses;
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code};

use super::McpCall;
use crate::executors::api::MAX_PAUSE;
use crate::mcp::{FailureKind, RequestFailure};
use crate::sandbox;

impl McpCall<'_> {
    /// An error that the tool itself reports is the caller's fault, and is never checked against
    /// the result's schema.
    pub(super) fn ending_from_result(&self, result: Tree) -> AttemptEnd {
        let refuse = |message: &str| {
            AttemptEnd::FailedByCaller(CallError::new(Code::TOOL_FAILED, message).into())
        };
        if result.get("isError") == &Tree::Bool(true) {
            let texts: Vec<_> = result
                .get("content")
                .items()
                .iter()
                .map(ModelContent::text_of)
                .collect();
            return refuse(
                if texts.is_empty() {
                    "the tool failed, and gave no reason".into()
                } else {
                    texts.join("\n")
                }
                .as_str(),
            );
        }
        if result
            .get("resultType")
            .as_str()
            .is_some_and(|kind| kind != "complete")
        {
            return refuse("the server gave a kind of result that it was not asked for");
        }
        let mut kept = Tree::object([("content", Tree::Array(Vec::new()))]);
        let fields = if let Tree::Object(fields) = result {
            fields
        } else {
            Default::default()
        };
        for (name, field) in fields {
            if matches!(
                (name.as_str(), &field),
                ("content", Tree::Array(_)) | ("structuredContent", _)
            ) {
                kept.set(&name, field);
            }
        }
        sandbox::accept_result(kept.to_json())
    }

    pub(super) async fn ending_from_failure(
        &self,
        RequestFailure(kind, mut error): RequestFailure,
    ) -> AttemptEnd {
        if let Some((key, pause)) = self.input.call.pause_key.as_ref().zip(error.retry_after()) {
            // Without Redis each call finds out for itself.
            let _ = pauses::extend(
                &self.worker.infra.redis,
                key.as_bytes(),
                pause.min(MAX_PAUSE),
            )
            .await;
        }
        let is_transient = error
            .retry_after()
            .is_none_or(|pause| pause.as_secs_f64() <= self.input.limits.timeout_seconds)
            && (error.retryable || error.code == Code::UPSTREAM_ERROR);
        match kind {
            FailureKind::StaleConnection | FailureKind::NotProcessed if is_transient => {
                AttemptEnd::FailedBeforeEffect(error.into())
            }
            FailureKind::StaleConnection | FailureKind::NotProcessed => {
                AttemptEnd::NotStarted(error.into())
            }
            FailureKind::Rejected => AttemptEnd::FailedByCaller(error.into()),
            FailureKind::OutcomeUnknown => {
                if error.code == Code::CONNECTION_FAILED && !self.tool.manifest.is_repeatable() {
                    let message = format!(
                        "the outcome is unknown, so check whether it acted before calling \
                         again: {}",
                        error.message
                    );
                    error = CallError::new(Code::OUTCOME_UNKNOWN, message);
                }
                AttemptEnd::FailedByTool(error.into())
            }
        }
    }
}

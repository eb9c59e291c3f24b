//! Lets a client without tasks come back for a call that waits for approval, with `get_result`.
//!
//! Here that tool only continues the earlier call. So it is not recorded as a call of its own, and
//! the caller's list of tools need not include it.

use std::time::Duration;

use rmcp::ErrorData;
use rmcp::model::{CallToolResult, ContentBlock};
use serde_json::{Value, json};
use toolbus_schemas::manifest::Builtin;
use toolbus_schemas::mcp::INVOCATION_KEY;
use toolbus_schemas::{CallError, Code, Json, Response, Status};

use super::McpRequest;
use super::rpc::{from_json, rpc_error};
use crate::executions::own::{self, GET_RESULT, is_get_result};

/// How long a request waits for an approver. Clients commonly give up after 30 or 60 seconds.
pub(super) const APPROVAL_WAIT: Duration = Duration::from_secs(15);

impl McpRequest {
    /// Whether a call of this name means `get_result`.
    pub(super) async fn names_get_result(&self, name: &str) -> Result<bool, CallError> {
        let is_alike = name.starts_with(Builtin::GetResult.as_str());
        Ok(is_alike && name == self.get_result_name().await?)
    }

    /// The name gains a `_` for as long as the tenant has a tool of its own by that name.
    async fn get_result_name(&self) -> Result<String, CallError> {
        let registry = &self.app.coordinator.registry;
        let mut name = Builtin::GetResult.as_str().to_owned();
        loop {
            match registry.find(&self.caller.tenant_id, &name, None).await {
                Ok(version) if !is_get_result(&registry.definition(&version).await?.manifest) => {
                    name.push('_');
                }
                Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
                _ => return Ok(name),
            }
        }
    }

    pub(super) async fn describe_get_result(&self) -> Result<Value, CallError> {
        let manifest = toolbus_core::manifest::read(GET_RESULT.as_bytes())?;
        Ok(json!({
            "name": self.get_result_name().await?,
            "description": manifest.description,
            "inputSchema": manifest.parameters_schema,
            "annotations": {"readOnlyHint": true, "openWorldHint": false},
        }))
    }

    pub(super) async fn get_result(
        &self,
        parameters: Option<&Json>,
    ) -> Result<CallToolResult, ErrorData> {
        let store = &self.app.coordinator.infra.store;
        let response = match own::find_named(store, &self.caller, parameters).await {
            Ok(found) => {
                self.app
                    .watch(&found.record)
                    .await
                    .wait(APPROVAL_WAIT)
                    .await
            }
            Err(error) if error.code == Code::UNAVAILABLE => return Err(rpc_error(error)),
            Err(error) => Response::new(Some(error.into())),
        };
        match &response.invocation_id {
            Some(id) if !response.status.is_final() => self.waiting(id, response.status).await,
            _ => Ok(self.result(&response).await),
        }
    }

    /// Tells the model that a call goes on. It is marked as an error, since a success would have to
    /// match the tool's `outputSchema`, and a program would take it for the outcome.
    pub(super) async fn waiting(
        &self,
        invocation_id: &str,
        status: Status,
    ) -> Result<CallToolResult, ErrorData> {
        let awaited = if status == Status::PendingApproval {
            "for approval"
        } else {
            "to finish"
        };
        let text = format!(
            "{}: the call is waiting {awaited}. It has not failed, so do not make it again. To \
             get its outcome, call the tool {} with {}.",
            Code::NO_OUTCOME_YET,
            self.get_result_name().await.map_err(rpc_error)?,
            json!({"invocation_id": invocation_id}),
        );
        let mut result = CallToolResult::error(vec![ContentBlock::text(text)]);
        let meta = json!({INVOCATION_KEY: invocation_id, "toolbus/status": status});
        result.meta = Some(from_json(meta)?);
        Ok(result)
    }
}

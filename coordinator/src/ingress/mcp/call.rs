//! One `tools/call`: its wait, its cancel, and whether it gets a result or a task.

use std::time::Duration;

use rmcp::ErrorData;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CreateTaskResult, ErrorCode, TASKS_EXTENSION_ID,
};
use serde_json::{Value, json};
use toolbus_infra::telemetry::traces::{self, TraceParent};
use toolbus_schemas::api::endpoints::ListingMode;
use toolbus_schemas::audit::AuditEntry;
use toolbus_schemas::manifest::McpTasks;
use toolbus_schemas::mcp::INVOCATION_KEY;
use toolbus_schemas::request::is_invocation_id;
use toolbus_schemas::{CallError, Code, Request, Response, Status, excerpt};
use uuid::Uuid;

use super::McpRequest;
use super::handler::McpContext;
use super::rpc::rpc_error;
use super::waiting::APPROVAL_WAIT;
use crate::audit;
use crate::executions::cancel;
use crate::ingress::http::call::MAX_WAIT;
use crate::ingress::http::extract::RequestOrigin;
use crate::ingress::search_and_call::{self};

/// A call that takes longer than this becomes a task, if the client supports tasks.
const TASK_THRESHOLD: Duration = Duration::from_secs(3);

impl McpRequest {
    pub(super) async fn call(
        &self,
        params: CallToolRequestParams,
        context: &McpContext,
    ) -> Result<CallToolResponse, ErrorData> {
        let target = match &self.target {
            Ok(target)
                if self.listing == ListingMode::Search
                    && target.tool_id == search_and_call::SEARCH =>
            {
                let found = search_and_call::search(
                    &self.app.coordinator,
                    &self.caller,
                    target.parameters.as_ref(),
                )
                .await;
                return Ok(self.result(&found).await.into());
            }
            Ok(target) => target,
            Err(error) => {
                return Ok(self
                    .result(&Response::new(Some(error.clone().into())))
                    .await
                    .into());
            }
        };
        if (self.names_get_result(&target.tool_id).await).map_err(rpc_error)? {
            return Ok(self.get_result(target.parameters.as_ref()).await?.into());
        }
        let has_tasks = context
            .client_capabilities()
            .is_some_and(|capabilities| capabilities.supports_tasks());
        let tasks = match self
            .tool
            .as_ref()
            .map(|tool| tool.manifest.mcp_tasks)
            .unwrap_or_default()
        {
            McpTasks::Required if !has_tasks => {
                return Err(missing_capability_error(
                    &json!({"extensions": {TASKS_EXTENSION_ID: {}}}),
                ));
            }
            // A token without a user could never read the task of a call that merely names one.
            _ if !has_tasks
                || self.bearer.visibility().user_id.is_some_and(|own| {
                    own != self.caller.user_id.as_deref().unwrap_or_default()
                }) =>
            {
                McpTasks::Never
            }
            tasks => tasks,
        };
        let invocation_id = match context
            .meta
            .get(INVOCATION_KEY)
            .map(|id| id.as_str().filter(|id| is_invocation_id(id)))
        {
            Some(id) => id
                .ok_or_else(|| {
                    rpc_error(CallError::for_field(
                        Code::MALFORMED,
                        INVOCATION_KEY,
                        "must be 1 to 128 characters",
                    ))
                })?
                .to_owned(),
            None => Uuid::now_v7().to_string(),
        };
        let invocation_id = match &params.request_state {
            Some(state) => self.resume(state, params.input_responses).await?,
            None => invocation_id,
        };
        let tool_context = self.capabilities_context(context).await;
        let may_be_asked = tool_context.is_some();
        let request = Request {
            tool_context,
            tool_id: excerpt(&target.tool_id, 128).replace(char::is_control, "?"),
            parameters: target.parameters.clone(),
            intent: target.intent.clone(),
            agent_context: self.context.clone(),
            ..Request::default()
        };
        let request_id = json!(context.id);
        let trace = context
            .meta
            .get(traces::HEADER)
            .and_then(|header| TraceParent::parse(header.as_str()?))
            .or(self.origin.trace);
        let ((), submitted) = tokio::join!(
            self.put_session_note(&request_id, &invocation_id),
            self.app.submit_request(
                &self.bearer,
                request.with_id(&invocation_id),
                self.bytes,
                RequestOrigin {
                    trace,
                    ..self.origin
                }
            )
        );
        let max_wait = match tasks {
            McpTasks::Never => MAX_WAIT,
            McpTasks::WhenSlow if submitted.response_so_far.status != Status::PendingApproval => {
                TASK_THRESHOLD
            }
            McpTasks::WhenSlow | McpTasks::Always | McpTasks::Required => Duration::ZERO,
        };
        // Closing the stream cancels only since 2026-07-28, and not for a client that can send the
        // id again.
        let is_bound_to_stream =
            context.meta.protocol_version().is_some() && !context.meta.contains_key(INVOCATION_KEY);
        let execution = submitted.execution();
        let status = submitted.response_so_far.status;
        let response = tokio::select! {
            biased;
            response = submitted.wait(max_wait) => response,
            () = context.ct.cancelled() => {
                // A call that an approver has been asked about outlives its client.
                if is_bound_to_stream
                    && status != Status::PendingApproval
                    && self.app.find_unapproved(execution).await.is_none()
                {
                    self.cancel(&invocation_id).await;
                }
                return Err(ErrorData::internal_error("the client has gone", None));
            }
            _ = self.app.until_unapproved(execution, APPROVAL_WAIT) => {
                return Ok(self.waiting(&invocation_id, Status::PendingApproval).await?.into());
            }
            questions = self.wait_for_questions(execution.filter(|_| may_be_asked)) => {
                return Ok(CallToolResponse::InputRequired(questions));
            }
            never = self.report_progress(execution, status, context) => match never {},
        };
        if let Some(needed) = response
            .error
            .as_ref()
            .and_then(|error| undeclared_capabilities(error, context))
        {
            return Err(missing_capability_error(needed));
        }
        match &response.error {
            Some(error) if error.code == Code::TOOL_NOT_FOUND && target.tool_id == params.name => {
                Err(rpc_error(error.clone()))
            }
            Some(error) if error.code == Code::UNAVAILABLE && !response.recorded => {
                Err(no_outcome_error(&invocation_id))
            }
            None if tasks != McpTasks::Never
                && (!response.status.is_final() || max_wait.is_zero()) =>
            {
                let task = self
                    .task(&invocation_id)
                    .await
                    .map_err(|_| no_outcome_error(&invocation_id))?
                    .task;
                Ok(CallToolResponse::Task(CreateTaskResult::new(task)))
            }
            None if !response.status.is_final() => Err(no_outcome_error(&invocation_id)),
            _ => Ok(self.result(&response).await.into()),
        }
    }

    /// Cancels the call. Returns the error if it could not.
    pub(super) async fn cancel(&self, invocation_id: &str) -> Option<CallError> {
        let coordinator = &self.app.coordinator;
        let caller = &self.caller;
        let entry = AuditEntry {
            actor: Some(self.bearer.actor()),
            agent_did: caller.agent_did.clone(),
            user_id: caller.user_id.clone(),
            invocation_id: Some(invocation_id.to_owned()),
            ..audit::entry("call.cancel")
        };
        let change_id = match coordinator
            .auditor
            .begin_change(&caller.tenant_id, entry.clone())
            .await
        {
            Ok(change_id) => change_id,
            Err(_) => return Some(CallError::unavailable("PostgreSQL")),
        };
        let refusal = cancel::request(coordinator, caller, invocation_id, |call| {
            self.bearer.can_see(call)
        })
        .await
        .err();
        coordinator
            .auditor
            .finish_change(
                change_id,
                &caller.tenant_id,
                refusal.iter().fold(entry, audit::refused),
            )
            .await;
        refusal
    }
}

/// Returns the capabilities that the tool's own server required, if this client has not declared
/// them either.
fn undeclared_capabilities<'a>(error: &'a CallError, context: &McpContext) -> Option<&'a Value> {
    let needed = error.details.get("required_capabilities")?;
    let declared = json!(context.meta.client_capabilities()?);
    needed
        .as_object()?
        .keys()
        .any(|name| declared.get(name).is_none())
        .then_some(needed)
}

fn missing_capability_error(capabilities: &Value) -> ErrorData {
    let data = Some(json!({"requiredCapabilities": capabilities}));
    ErrorData::new(
        ErrorCode::MISSING_REQUIRED_CLIENT_CAPABILITY,
        "the tool needs a capability that the client has not declared",
        data,
    )
}

/// The error for a call without an outcome. It is not a tool result, since a model would take that
/// as permission to call again.
fn no_outcome_error(invocation_id: &str) -> ErrorData {
    let message = format!(
        "the call has no outcome yet, and may still act. Do not make it again: send it with \
         {invocation_id} as {INVOCATION_KEY} in `_meta`"
    );
    ErrorData::internal_error(message, Some(json!({INVOCATION_KEY: invocation_id})))
}

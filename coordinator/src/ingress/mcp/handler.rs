//! Implements the MCP methods.

use std::collections::HashMap;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures::TryStreamExt;
use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CancelTaskParams, GetTaskParams, GetTaskResult,
    ListToolsResult, PaginatedRequestParams, ReadResourceRequestParams, ReadResourceResponse,
    ServerConfig, TASKS_EXTENSION_ID, Tool, UpdateTaskParams,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use toolbus_core::mcp::input_schema;
use toolbus_infra::catalog::Definition;
use toolbus_schemas::api::endpoints::ListingMode;
use toolbus_schemas::artifact::ARTIFACT_URI;
use toolbus_schemas::manifest::SideEffects;
use toolbus_schemas::{CallError, Code, artifact};

use super::Handler;
use crate::admission::callable_tools::CallableTools;
use crate::ingress::http::MAX_PAGE_SIZE;
use crate::ingress::search_and_call::{self};

/// How long a client may keep a list. A call is checked whatever the list said.
const LIST_TTL_MS: u32 = 10_000;

pub(super) type McpContext = RequestContext<RoleServer>;

impl ServerHandler for Handler {
    fn get_info(&self) -> ServerConfig {
        let capabilities = json!({
            "tools": {},
            "resources": {},
            "logging": {},
            "extensions": HashMap::from([(TASKS_EXTENSION_ID, json!({}))]),
        });
        ServerConfig::new(from_json(capabilities).unwrap_or_default()).with_server_info(
            rmcp::model::Implementation::new("toolbus", env!("CARGO_PKG_VERSION")),
        )
    }

    fn get_tool(&self, name: &str) -> Option<Tool> {
        from_json(describe(
            self.0
                .tool
                .as_ref()
                .filter(|tool| *tool.manifest.tool_id == *name)?,
        )?)
        .ok()
    }

    async fn list_tools(
        &self,
        request: Option<PaginatedRequestParams>,
        _: McpContext,
    ) -> Result<ListToolsResult, ErrorData> {
        let after = request
            .and_then(|request| request.cursor)
            .unwrap_or_default();
        if !after.is_empty() && !toolbus_schemas::Name::is_valid(&after) {
            return Err(ErrorData::invalid_params(
                "the cursor is not one of this server's",
                None,
            ));
        }
        let callable_tools = CallableTools::for_caller(&self.0.app.coordinator, &self.0.caller)
            .await
            .map_err(rpc_error)?;
        let (tools, next_cursor) = if self.0.listing == ListingMode::Search {
            (search_and_call::list().map_err(rpc_error)?, None)
        } else {
            let page = callable_tools
                .page(&after, MAX_PAGE_SIZE)
                .await
                .map_err(rpc_error)?;
            (
                page.items
                    .iter()
                    .filter_map(|tool| describe(tool))
                    .collect(),
                page.next_cursor,
            )
        };
        from_json(json!({
            "resultType": "complete",
            "tools": tools,
            "nextCursor": next_cursor,
            "ttlMs": LIST_TTL_MS,
            "cacheScope": "private",
        }))
    }

    async fn call_tool(
        &self,
        request: CallToolRequestParams,
        context: McpContext,
    ) -> Result<CallToolResponse, ErrorData> {
        self.0.call(request, &context).await
    }

    async fn get_task(
        &self,
        request: GetTaskParams,
        _: McpContext,
    ) -> Result<GetTaskResult, ErrorData> {
        self.0.task(&request.task_id).await.map(GetTaskResult::new)
    }

    async fn update_task(&self, request: UpdateTaskParams, _: McpContext) -> Result<(), ErrorData> {
        self.0
            .answer(&request.task_id, request.input_responses)
            .await
    }

    async fn cancel_task(&self, request: CancelTaskParams, _: McpContext) -> Result<(), ErrorData> {
        self.0.find(&request.task_id).await?;
        self.0
            .cancel(&request.task_id)
            .await
            .filter(|error| error.code == Code::UNAVAILABLE)
            .map_or(Ok(()), |error| Err(rpc_error(error)))
    }

    #[expect(
        deprecated,
        reason = "clients of the 2025 revisions still ask for logs"
    )]
    async fn set_level(
        &self,
        request: rmcp::model::SetLevelRequestParams,
        _: McpContext,
    ) -> Result<(), ErrorData> {
        self.0
            .put_session_note(
                &super::LOG_LEVEL_NOTE,
                json!(request.level).as_str().unwrap_or_default(),
            )
            .await;
        Ok(())
    }

    async fn read_resource(
        &self,
        request: ReadResourceRequestParams,
        _: McpContext,
    ) -> Result<ReadResourceResponse, ErrorData> {
        let app = &self.0.app;
        let uri = request.uri;
        let artifacts = &app.coordinator.infra.artifacts;
        let unknown =
            || ErrorData::resource_not_found("no such artifact", Some(json!({"uri": uri})));
        let id = uri
            .strip_prefix(ARTIFACT_URI)
            .filter(|id| artifact::is_id(id))
            .ok_or_else(unknown)?;
        let stored = match crate::executions::routes::artifacts::find(
            &app.coordinator.infra,
            &self.0.bearer,
            id,
        )
        .await
        {
            Err(failure) if failure.0.code == Code::ARTIFACT_NOT_FOUND => return Err(unknown()),
            found => found.map_err(|failure| rpc_error(failure.0))?,
        };
        let budget = &app.coordinator.infra.budget;
        let reservation =
            crate::memory::reserve_reply(budget, &self.0.bearer.tenant_id, stored.bytes as usize);
        let _reservation = reservation.await.map_err(rpc_error)?;
        let mut content = json!({"uri": uri, "mimeType": stored.media_type});
        let bytes = artifacts
            .read(stored)
            .try_collect::<Vec<_>>()
            .await
            .map_err(|error| rpc_error(error.into()))?
            .concat();
        match std::str::from_utf8(&bytes)
            .ok()
            .filter(|text| !text.contains('\0'))
        {
            Some(text) => content["text"] = text.into(),
            None => content["blob"] = BASE64_STANDARD.encode(bytes).into(),
        }
        from_json(json!({
            "resultType": "complete",
            "contents": [content],
            "ttlMs": LIST_TTL_MS,
            "cacheScope": "private",
        }))
        .map(ReadResourceResponse::Complete)
    }
}

/// Describes a tool for `tools/list`. The hints say what an admin registered, and not what a server
/// claims.
fn describe(
    Definition {
        manifest, compiled, ..
    }: &Definition,
) -> Option<Value> {
    let output = manifest
        .result_schema
        .as_ref()
        .filter(|schema| compiled.result.is_some() && schema["type"] == "object");
    let only_reads = manifest.side_effects.only_reads();
    Some(json!({
        "name": manifest.tool_id,
        "title": manifest.tool_name,
        "description": manifest.description,
        "inputSchema": input_schema(manifest)?,
        "outputSchema": output.filter(|_| manifest.fallback.is_none()),
        "annotations": {
            "readOnlyHint": only_reads,
            "destructiveHint": !only_reads,
            "idempotentHint": manifest.is_repeatable(),
            "openWorldHint": manifest.side_effects == SideEffects::External
                || !compiled.hosts.is_empty(),
        },
    }))
}

pub(super) fn from_json<T: DeserializeOwned>(value: Value) -> Result<T, ErrorData> {
    serde_json::from_value(value)
        .map_err(|error| ErrorData::internal_error(error.to_string(), None))
}

/// The JSON-RPC error for a request that is wrong or cannot be served. A tool's own failure is a
/// result instead.
pub(super) fn rpc_error(error: CallError) -> ErrorData {
    let message = error.to_string();
    let data = Some(json!(error));
    if error.code == Code::UNAVAILABLE {
        ErrorData::internal_error(message, data)
    } else {
        ErrorData::invalid_params(message, data)
    }
}

//! Implements the MCP methods.

use std::collections::HashMap;

use rmcp::model::{
    CallToolRequestParams, CallToolResponse, CancelTaskParams, GetTaskParams, GetTaskResult,
    ListToolsResult, PaginatedRequestParams, ReadResourceRequestParams, ReadResourceResponse,
    ServerConfig, TASKS_EXTENSION_ID, Tool, UpdateTaskParams,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer, ServerHandler};
use serde_json::{Value, json};
use toolbus_core::mcp::input_schema;
use toolbus_infra::catalog::Definition;
use toolbus_schemas::Code;
use toolbus_schemas::api::endpoints::ListingMode;
use toolbus_schemas::manifest::SideEffects;

use super::Handler;
use super::rpc::{from_json, rpc_error};
use crate::admission::callable_tools::CallableTools;
use crate::executions::own::is_get_result;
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
            false,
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
        let page = callable_tools.page(&after, MAX_PAGE_SIZE).await;
        let page = page.map_err(rpc_error)?;
        let (mut tools, next_cursor) = if self.0.listing == ListingMode::Search {
            (search_and_call::list().map_err(rpc_error)?, None)
        } else {
            let listed = page
                .items
                .iter()
                .filter(|tool| !is_get_result(&tool.manifest));
            let masks_results = callable_tools.masks_results();
            let described = listed.filter_map(|tool| describe(tool, masks_results));
            (described.collect(), page.next_cursor.clone())
        };
        // The later pages are not read, and any of their tools may need approval.
        let may_wait = page.next_cursor.is_some()
            || (page.items.iter()).any(|tool| {
                callable_tools.may_need_approval(tool) || CallableTools::may_wait_for_others(tool)
            });
        if after.is_empty() && may_wait {
            tools.push(self.0.describe_get_result().await.map_err(rpc_error)?);
        }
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
        let content = self.0.read_resource(&request.uri).await?;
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
fn describe(tool: &Definition, masks_results: bool) -> Option<Value> {
    let Definition {
        manifest, compiled, ..
    } = tool;
    let only_reads = manifest.side_effects.only_reads();
    Some(json!({
        "name": manifest.tool_id,
        "title": manifest.tool_name,
        "description": manifest.description,
        "inputSchema": input_schema(manifest)?,
        "outputSchema": output_schema(tool).filter(|_| !masks_results),
        "annotations": {
            "readOnlyHint": only_reads,
            "destructiveHint": !only_reads,
            "idempotentHint": manifest.is_repeatable(),
            "openWorldHint": manifest.side_effects == SideEffects::External
                || !compiled.hosts.is_empty(),
        },
    }))
}

/// The schema that every success of the tool is promised to match. A fallback's result, or a masked
/// one, may not.
pub(super) fn output_schema(tool: &Definition) -> Option<&Value> {
    let manifest = &tool.manifest;
    let is_kept =
        tool.compiled.result.is_some() && manifest.fallback.is_none() && !manifest.mask_results;
    (manifest.result_schema.as_ref()).filter(|schema| is_kept && schema["type"] == "object")
}

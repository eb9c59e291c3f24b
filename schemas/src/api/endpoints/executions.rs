//! The endpoints for making calls, and for reading and steering them.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use super::{Access, FileContent, ListingMode, McpMessages};
use crate::api::{
    Approval, CallbackAccepted, Execution, ExecutionSummary, Page, Removed, Ruling, StatusOnly,
};
use crate::artifact::Artifact;
use crate::bridge::CheckpointInfo;
use crate::model_api::{AgentCall, AgentCallResult, ToolResults};
use crate::{Code, Name, Request, Response, Status};

endpoints! {
    /// Call a tool, and wait for its outcome.
    CallTool = POST "/v1/executions" {
        access: Access::CALLER,
        query: WaitQuery,
        body: Request,
        reply: Response,
    }

    /// Run the tool calls of a model's reply, and get the messages to append.
    RunToolCalls = POST "/v1/tool-calls" {
        access: Access::CALLER,
        query: ToolCallsQuery,
        caller_fields: [agent_did, user_id, project_id, session_id],
        body: Value,
        reply: ToolResults,
    }

    /// Run one tool call of an agent, or get its recorded outcome, as a model reads it.
    RunAgentCall(key) = POST "/v1/agent-calls/{key}" {
        access: Access::CALLER,
        query: AgentCallQuery,
        caller_fields: [agent_did, user_id, project_id, session_id],
        body: AgentCall,
        reply: AgentCallResult,
    }

    /// Get the outcome of the newest call with this key and place, without making one.
    GetAgentCall(key) = GET "/v1/agent-calls/{key}" {
        access: Access::CALLER,
        query: AgentCallQuery,
        caller_fields: [agent_did, user_id, project_id, session_id],
        reply: AgentCallResult,
    }

    /// Send one MCP message.
    SpeakMcp = POST "/mcp" {
        access: Access::CALLER,
        query: McpQuery,
        caller_fields: [agent_did, user_id, project_id, session_id],
        body: Value,
        reply: McpMessages,
    }

    /// List calls, newest first.
    ListExecutions = GET "/v1/executions" {
        access: Access::ANY_MEMBER,
        query: ExecutionListQuery,
        reply: Page<ExecutionSummary>,
    }

    /// Read a call's response so far, with its history.
    GetExecution(id) = GET "/v1/executions/{id}" {
        access: Access::ANY_MEMBER,
        reply: Execution,
    }

    /// Wait for a call's outcome, and read its response.
    GetResponse(id) = GET "/v1/executions/{id}/response" {
        access: Access::ANY_MEMBER,
        query: WaitQuery,
        reply: Response,
    }

    /// Read a call's status.
    GetStatus(id) = GET "/v1/executions/{id}/status" {
        access: Access::ANY_MEMBER,
        reply: StatusOnly,
    }

    /// Cancel a waiting or a running call.
    CancelExecution(id) = POST "/v1/executions/{id}/cancel" {
        access: Access::CALLER,
        audit_action: "call.cancel",
        query: CancelQuery,
        reply: Response,
    }

    /// Make a finished call again, with its maker's rights.
    RerunExecution(id) = POST "/v1/executions/{id}/rerun" {
        access: Access::ADMIN,
        audit_action: "call.rerun",
        reply: Response,
    }

    /// List the checkpoints of a call that can be resumed from.
    ListCheckpoints(id) = GET "/v1/executions/{id}/checkpoints" {
        access: Access::ANY_MEMBER,
        reply: Page<CheckpointInfo>,
    }

    /// Expire a call's checkpoints, or one of them.
    ExpireCheckpoints(id) = DELETE "/v1/executions/{id}/checkpoints" {
        access: Access::CALLER,
        audit_action: "checkpoint.expire",
        query: CheckpointQuery,
        reply: Removed,
    }

    /// List the calls that wait for a decision.
    ListApprovals = GET "/v1/approvals" {
        access: Access::APPROVER,
        query: ApprovalListQuery,
        reply: Page<Approval>,
    }

    /// Let a waiting call run.
    ApproveExecution(id) = POST "/v1/executions/{id}/approve" {
        access: Access::APPROVER,
        audit_action: "call.approve",
        body: Ruling,
        reply: Response,
    }

    /// End a waiting call without running it.
    RejectExecution(id) = POST "/v1/executions/{id}/reject" {
        access: Access::APPROVER,
        audit_action: "call.reject",
        body: Ruling,
        reply: Response,
    }

    /// Store a file.
    UploadArtifact = POST "/v1/artifacts" {
        access: Access::CALLER,
        query: UploadQuery,
        body: FileContent,
        reply: Artifact,
    }

    /// Fetch a file.
    GetArtifact(id) = GET "/v1/artifacts/{id}" {
        access: Access::ANY_MEMBER,
        reply: FileContent,
    }

    /// Where a webhook's receiver sends its signed result.
    CallBack(id) = POST "/v1/callbacks/{id}" {
        access: Access::OPEN,
        body: Value,
        reply: CallbackAccepted,
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct WaitQuery {
    pub wait: Option<f64>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ToolCallsQuery {
    pub wait: Option<f64>,
    pub reply_id: Option<String>,
    /// False names each image in words, for a model that cannot see images.
    pub images: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct AgentCallQuery {
    pub wait: Option<f64>,
    /// The reply's place in its conversation. Without it, an earlier call at any place matches.
    pub place: Option<String>,
    /// False names each image in words, for a model that cannot see images.
    pub images: Option<bool>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct McpQuery {
    #[serde(default)]
    pub tools: ListingMode,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ExecutionListQuery {
    pub tool_id: Option<String>,
    pub status: Option<Status>,
    pub agent_did: Option<String>,
    pub error_code: Option<Code>,
    pub session_id: Option<String>,
    pub project_id: Option<String>,
    pub id_prefix: Option<String>,
    #[schemars(with = "Option<String>")]
    pub cursor: Option<Uuid>,
    pub limit: Option<u32>,
}

/// The caller that a cancel applies to, if it arrives before its request.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct CancelQuery {
    pub agent_did: Option<String>,
    pub user_id: Option<String>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct CheckpointQuery {
    pub name: Option<Name>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ApprovalListQuery {
    #[schemars(with = "Option<String>")]
    pub cursor: Option<Uuid>,
    pub limit: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct UploadQuery {
    pub name: Option<String>,
}

//! The formats of the model APIs, and the bodies of the routes that run a model's tool calls.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::artifact::Artifact;
use crate::{Json, Status, words};

words! {
    Format {
        /// Chat Completions.
        Openai = "openai",
        OpenaiResponses = "openai_responses",
        Anthropic = "anthropic",
        /// Gemini's `generateContent`.
        Gemini = "gemini",
    }
}

/// The response of `POST /v1/tool-calls`.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ToolResults {
    pub format: Format,
    /// The messages to append after the model's own reply. Empty until every call has ended.
    pub messages: Vec<Value>,
    pub calls: Vec<CallStatus>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallStatus {
    /// The id that the model API gave the call, or the function's name if it gave none.
    pub call_id: String,
    /// Null where no call was recorded, as when the arguments could not be read.
    pub invocation_id: Option<String>,
    pub status: Status,
    /// Set if a value in the call's message was masked.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub masked: bool,
    /// Set if the upstream API has more results than the call's message holds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// The link, cursor or offset at which a truncated result continues.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<Json>,
    /// The earlier call of which this one was treated as a repeat.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merged_with: Option<String>,
}

/// One tool call of a model, as an agent framework hands it to a tool.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AgentCall {
    /// The tool's name in the list of the format `openai`.
    pub name: String,
    /// The arguments, as JSON or as a string that holds JSON.
    pub arguments: Json,
    /// A value that is new each time that the agent makes or resumes this call. Give it if another
    /// conversation may have the same key. A tool that only reads then runs anew, and the model is
    /// told when any other outcome comes from an earlier attempt.
    #[serde(default)]
    pub attempt_id: Option<String>,
    /// Makes the call only if it must wait for approval, and returns at once.
    #[serde(default)]
    pub only_for_approval: bool,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct AgentCallResult {
    /// Null where no call was recorded.
    pub invocation_id: Option<String>,
    pub status: Status,
    /// The id that an approver must decide on: the call's own, or that of one of its steps.
    pub approval_id: Option<String>,
    /// Whether the call itself had to wait for an approver, who may have decided since.
    pub needed_approval: bool,
    /// What to tell the model. It is empty until the call has ended.
    pub content: Vec<ModelPart>,
    pub artifacts: Vec<Artifact>,
}

/// A part of a tool's result, in one of the forms that every model API has.
#[derive(Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ModelPart {
    Text {
        text: String,
    },
    Image {
        media_type: String,
        /// The image in base64.
        data: String,
    },
}

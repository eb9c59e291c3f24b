//! The formats of the model APIs, and what `POST /v1/tool-calls` answers.

use crate::{Json, Status, words};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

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

/// What `POST /v1/tool-calls` answers.
#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct ToolResults {
    pub format: Format,
    /// To append after the model's own reply. Empty until every call has ended.
    pub messages: Vec<Value>,
    pub calls: Vec<CallStatus>,
}

#[derive(Debug, Serialize, Deserialize, JsonSchema)]
pub struct CallStatus {
    /// The function's name, where the API gave the call no id.
    pub call_id: String,
    /// Null where no call was recorded, as when the arguments could not be read.
    pub invocation_id: Option<String>,
    pub status: Status,
    /// Set where a value in the call's message was replaced.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub masked: bool,
    /// Set where the upstream has more than the call's message holds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// Where a truncated result goes on.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub next: Option<Json>,
    /// The earlier call that this one was taken for.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub merged_with: Option<String>,
}

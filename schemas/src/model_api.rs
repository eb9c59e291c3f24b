//! The formats of the model APIs, and what `POST /v1/tool-calls` answers.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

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

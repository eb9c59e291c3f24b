//! Documents and checkpoints: what a request asks for, and the tools that a tenant maps them to.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::artifact::Source;
use crate::limits::MIB;
use crate::{CallError, Code, Name};

pub const MAX_CHECKPOINT_BYTES: usize = 16 * MIB;
/// The most documents in one request, or in one answer to a tool.
pub const MAX_DOCUMENTS: usize = 32;
/// The limit on the total size of the documents in one answer.
pub const MAX_DOCUMENT_BYTES: usize = 16 * MIB;
const MAX_REF_OR_QUERY_BYTES: usize = 4096;

/// The documents that a tool is given.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct DocumentContext {
    #[serde(alias = "documentRefs", alias = "refs")]
    pub document_refs: Vec<String>,
    /// Adds the documents that a search for this text finds.
    pub query: Option<String>,
    #[serde(alias = "versionPinning")]
    pub version_pinning: Option<Pinning>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(untagged)]
pub enum Pinning {
    /// With false, each attempt reads the documents anew.
    Kept(bool),
    /// The SHA-256 that each of these refs must have.
    Exactly(BTreeMap<String, String>),
}

impl DocumentContext {
    pub fn is_empty(&self) -> bool {
        self.document_refs.is_empty() && self.query.is_none()
    }

    pub fn check(&self) -> Result<(), CallError> {
        let fits = |text: &String| (1..=MAX_REF_OR_QUERY_BYTES).contains(&text.len());
        if self.document_refs.len() > MAX_DOCUMENTS
            || !self.document_refs.iter().chain(&self.query).all(fits)
        {
            let problem = format!(
                "takes at most {MAX_DOCUMENTS} refs and a query, \
                 each of 1 to {MAX_REF_OR_QUERY_BYTES} bytes"
            );
            return Err(CallError::for_field(
                Code::MALFORMED,
                "document_context",
                problem,
            ));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Document {
    #[serde(rename = "ref")]
    pub reference: String,
    pub sha256: String,
    pub text: String,
}

impl Document {
    pub fn source(&self) -> Source {
        Source {
            title: None,
            url: Some(self.reference.clone()),
            sha256: Some(self.sha256.clone()),
        }
    }
}

/// A checkpoint of an earlier call by the same caller to the same tool.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ResumeFrom {
    pub invocation_id: String,
    /// The checkpoint's name. The call's last checkpoint when absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub name: Option<Name>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CheckpointInfo {
    /// Increases with each checkpoint of the call.
    pub number: i64,
    pub name: Option<String>,
    /// The size of the state.
    pub bytes: i32,
    pub stored_bytes: i32,
    pub created_at: DateTime<Utc>,
    pub expires_at: DateTime<Utc>,
}

/// Where a tenant's documents come from. Exactly one of `server` and `get` is given.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DocumentBridge {
    /// An MCP server whose resources are the documents. A ref is a resource's URI.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub server: Option<Name>,
    /// The call that turns a `ref` into a document's text.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub get: Option<Mapping>,
    /// The call that turns a `query` into a list of refs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub search: Option<Mapping>,
}

/// Where a tenant's checkpoints are mirrored.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct StateBridge {
    /// The call that saves a checkpoint. Its templates read `key`, `number`, and `state` as JSON
    /// text.
    pub save: Mapping,
    /// The call that turns a `key` into the last `state` saved under it, or null.
    pub restore: Mapping,
}

/// A call to a tool, with templates for its parameters and its result.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Mapping {
    pub tool_id: Name,
    pub parameters: Value,
    /// A template that reads the tool's `result`. The whole result when absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub result: Option<Value>,
}

//! What a caller sends: a request to run a tool, or to cancel one.

mod fields;
mod names;
mod read;

use std::fmt;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::bridge::{DocumentContext, ResumeFrom};
use crate::resources::{Bounds, Scope};
use crate::{CallError, Json};

pub use self::names::is_misspelling;
pub use crate::resources::Limits as ResourceLimits;

/// A request to run a tool. An unknown field is ignored, unless it looks like a misspelling of a
/// known one.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Request {
    /// Unique within the tenant. Sending the same id again returns the same outcome and does not
    /// run the tool again.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 128))]
    pub invocation_id: Option<String>,
    pub tool_id: String,
    /// An exact version, or a range such as `^1`. The newest when absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_version: Option<String>,
    /// Absent or null means `{}`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parameters: Option<Json>,
    #[serde(default)]
    pub agent_context: AgentContext,
    /// Limits tighter than the tool's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resource_limits: Option<ResourceLimits>,
    /// Mounts and hosts narrower than the tool's own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub permissions: Option<Scope>,
    /// Calls with the same key share one run for 24 hours, whatever their ids.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
    /// Orders a tenant's waiting calls, 10 first. 5 when absent.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 1, max = 10))]
    pub priority: Option<u8>,
    /// A call that has not started within this time fails with E3112 (expired).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expires_in_seconds: Option<f64>,
    /// The call waits until then, and is checked again. `expires_in_seconds` counts from then.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub run_at: Option<DateTime<Utc>>,
    /// What the caller wants from this call, in words.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub intent: Option<String>,
    /// Passed to the tool.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool_context: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub document_context: Option<DocumentContext>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resume_from: Option<ResumeFrom>,
    /// Returned unchanged in the response.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Json>,
}

impl Request {
    pub fn new(tool_id: impl Into<String>, parameters: impl Into<Json>) -> Self {
        Self {
            tool_id: tool_id.into(),
            parameters: Some(parameters.into()),
            ..Self::default()
        }
    }

    pub fn bounds(&self) -> Bounds {
        Bounds {
            limits: self.resource_limits.unwrap_or_default(),
            permissions: self.permissions.clone().unwrap_or_default(),
        }
    }

    pub fn with_id(self, invocation_id: impl Into<String>) -> Self {
        Self {
            invocation_id: Some(invocation_id.into()),
            ..self
        }
    }
}

/// Who is calling. A field that contradicts the key is refused.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct AgentContext {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub agent_did: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub project_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user_id: Option<String>,
    /// The caller's key. Over HTTP the `Authorization` header carries it instead.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capability_token: Option<Secret>,
}

/// A key or a token. It never shows in debug output.
#[derive(Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(transparent)]
pub struct Secret(String);

impl Secret {
    pub fn reveal(&self) -> &str {
        &self.0
    }
}

impl<T: Into<String>> From<T> for Secret {
    fn from(text: T) -> Self {
        Self(text.into())
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("<secret>")
    }
}

/// A request to cancel a call, which may not have arrived yet.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Cancel {
    pub invocation_id: String,
    #[serde(default)]
    pub agent_context: AgentContext,
}

/// A message that cannot be read, with its invocation id if that could be read.
#[derive(Debug)]
pub struct Malformed {
    pub invocation_id: Option<String>,
    pub error: CallError,
}

/// Whether `text` could be an invocation's id: 1 to 128 characters, none of them a control
/// character.
pub fn is_invocation_id(text: &str) -> bool {
    (1..=128).contains(&text.chars().count()) && !text.contains(char::is_control)
}

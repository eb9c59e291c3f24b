//! Lifecycle events. They never hold parameters, results or a tool's output.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Code, Status};

pub const CONTENT_TYPE: &str = "application/cloudevents+json";
pub const STARTED: &str = "tool.execution.started";
pub const COMPLETED: &str = "tool.execution.completed";
pub const FAILED: &str = "tool.execution.failed";
pub const PROGRESS: &str = "tool.execution.progress";
pub const RETRYING: &str = "tool.execution.retrying";
pub const APPROVAL_REQUIRED: &str = "tool.execution.approval_required";
pub const BREAKER_OPENED: &str = "tool.breaker.opened";
pub const BREAKER_CLOSED: &str = "tool.breaker.closed";

/// A CloudEvent 1.0 in structured JSON.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Event {
    pub specversion: String,
    /// The same on every repeat of this event.
    pub id: String,
    pub source: String,
    /// Also the routing key.
    #[serde(rename = "type")]
    pub kind: String,
    pub time: DateTime<Utc>,
    pub subject: String,
    pub datacontenttype: String,
    pub data: EventData,
}

impl Event {
    pub fn new(kind: &str, id: String, time: DateTime<Utc>, data: EventData) -> Self {
        Self {
            specversion: "1.0".to_owned(),
            id,
            source: "/toolbus".to_owned(),
            kind: kind.to_owned(),
            time,
            subject: data.invocation_id.clone(),
            datacontenttype: "application/json".to_owned(),
            data,
        }
    }
}

/// The call that an event is about. A breaker's event names the call that opened or closed it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EventData {
    pub invocation_id: String,
    /// The `invocation_id` of the call on whose behalf this one was made.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_id: Option<String>,
    pub tenant_id: String,
    pub agent_did: Option<String>,
    pub session_id: Option<String>,
    pub project_id: Option<String>,
    pub tool_id: String,
    pub tool_version: Option<String>,
    /// Counted from 1. It is 0 where no worker started the tool.
    pub attempt: u32,
    pub status: Status,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cached: Option<bool>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<EventError>,
    /// On `retrying`: the wait before the next attempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_in_ms: Option<u64>,
    /// On `progress`: from 0 to 100.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EventError {
    pub code: Code,
}

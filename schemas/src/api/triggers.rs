//! The bodies of the routes for triggers.

use std::fmt;

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::capability::ToolRule;
use crate::{CallError, Json, Name, event, excerpt};

/// A call that is made on a schedule or on an event. It has either `cron` or `events`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct TriggerDefinition {
    /// The tool that each firing calls.
    pub tool_id: Name,
    /// The call's parameters. Their expressions read `event`, or `scheduled_at`.
    #[serde(default = "Json::empty_object")]
    pub parameters: Json,
    /// The project that the calls are made in. That of the key when absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub project_id: Option<String>,
    /// Five fields, or six with the seconds first.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cron: Option<String>,
    /// The time zone of `cron`, such as `Europe/Berlin`. UTC when absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timezone: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<TriggerEvent>,
    /// The tools whose `events` fire the trigger, written as a key's `tools`. All when absent.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tools: Option<Vec<ToolRule>>,
}

/// The type of an event that can fire a trigger, in full or without `tool.execution.`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String", into = "&'static str")]
#[schemars(with = "String")]
pub enum TriggerEvent {
    Completed,
    Failed,
    ApprovalRequired,
}

impl TriggerEvent {
    /// Returns the event's full type.
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Completed => event::COMPLETED,
            Self::Failed => event::FAILED,
            Self::ApprovalRequired => event::APPROVAL_REQUIRED,
        }
    }
}

impl std::str::FromStr for TriggerEvent {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.strip_prefix("tool.execution.").unwrap_or(text) {
            "completed" => Ok(Self::Completed),
            "failed" => Ok(Self::Failed),
            "approval_required" => Ok(Self::ApprovalRequired),
            _ => Err(format!(
                "{:?} cannot fire a trigger: the events that are recorded are `completed`, \
                 `failed` and `approval_required`",
                excerpt(text, 80)
            )),
        }
    }
}

impl TryFrom<String> for TriggerEvent {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<TriggerEvent> for &'static str {
    fn from(event: TriggerEvent) -> Self {
        event.as_str()
    }
}

impl fmt::Display for TriggerEvent {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.as_str())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TriggerInfo {
    pub name: String,
    /// Its sensitive parameters are masked. Storing it again in this form keeps their values.
    pub definition: TriggerDefinition,
    /// The key that stored the trigger, with whose rights its tool is called.
    pub key_id: String,
    /// Why the trigger no longer fires: its key has been revoked, or has expired.
    pub stopped: Option<CallError>,
    /// The next time of its schedule.
    pub next_at: Option<DateTime<Utc>>,
    pub last_firing: Option<Firing>,
    /// The last firing that was refused. A later one that is not refused does not clear it.
    pub last_refusal: Option<Firing>,
    /// The events on which it has yet to fire.
    pub waiting_events: i64,
    /// The events on which it never fired, because too many were waiting.
    pub dropped_events: i64,
    pub updated_at: DateTime<Utc>,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct Firing {
    pub at: DateTime<Utc>,
    /// The call that it made. Null if it was refused before a call could be recorded.
    pub invocation_id: Option<String>,
    /// Why it was refused. The error of a call that ran is in that call's response.
    pub refusal: Option<CallError>,
}

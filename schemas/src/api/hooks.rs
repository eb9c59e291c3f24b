//! The bodies of the routes for hooks.

use chrono::{DateTime, Utc};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::capability::ToolRule;
use crate::{CallError, Name, words};

words! {
    /// When a hook's tool is called.
    HookStage {
        /// Before the call runs. The hook may change its parameters, or deny it.
        Before = "before",
        /// After the call has succeeded. The hook may change its result, or deny it.
        After = "after",
    }
}

/// A tool that is called before or after each call of some other tools.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct HookDefinition {
    /// The tools whose calls the hook judges, written as a key's `tools`.
    pub tools: Vec<ToolRule>,
    pub when: HookStage,
    /// The tool that judges them.
    pub tool_id: Name,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct HookInfo {
    pub name: String,
    pub tools: Vec<ToolRule>,
    pub when: HookStage,
    pub tool_id: Name,
    /// The key that stored the hook, with whose rights its tool is called.
    pub key_id: String,
    /// Why the hook denies every call: its key has been revoked or has expired, or its tool is gone.
    pub error: Option<CallError>,
    /// The names in `tools` that no tool has, and that may be misspelt.
    pub unknown_tools: Vec<String>,
    pub updated_at: DateTime<Utc>,
}

impl From<HookInfo> for HookDefinition {
    fn from(hook: HookInfo) -> Self {
        Self {
            tools: hook.tools,
            when: hook.when,
            tool_id: hook.tool_id,
        }
    }
}

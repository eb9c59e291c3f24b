//! A workflow as its manifest gives it, the reports on its steps, and the ids of its calls.

use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use uuid::Uuid;

use crate::{Code, words};

/// How deeply calls that make calls may nest, counting the outermost.
pub const MAX_DEPTH: u8 = 5;
/// The priority of a call for which a running call waits. It goes ahead of the tenant's others.
pub const URGENT_PRIORITY: u8 = 10;
pub const CHILD_ID_PREFIX: &str = "toolbus.";

/// The `run` of a registered workflow.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Workflow {
    pub steps: Value,
    pub result: Option<Value>,
}

words! {
    StepStatus {
        Success = "success",
        Failed = "failed",
        /// The step's `when` condition was false.
        Skipped = "skipped",
        /// The workflow ended before all of the step's calls had finished.
        Cancelled = "cancelled",
        NotRun = "not_run",
    }
}

/// What became of one step.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepReport {
    pub status: StepStatus,
    /// The id of the step's call. With `for_each`, each item's id is this, a dot and the item's
    /// index.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub invocation_id: Option<String>,
    /// The code of the step's first failure.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error_code: Option<Code>,
    /// How many items its `for_each` had.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub items: Option<usize>,
    /// The indexes of the first items that failed.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub failed_items: Vec<usize>,
    /// Whether every call of its compensating tool succeeded.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub compensated: Option<bool>,
    /// Set when the step's upstream has more data than the step's result holds.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
}

pub type StepReports = IndexMap<String, StepReport>;

/// Returns the prefix shared by the ids of all child calls of `parent`.
pub fn child_prefix(parent: Uuid) -> String {
    format!("{CHILD_ID_PREFIX}{}.", parent.simple())
}

/// Whether an id has the form of a child call's. Callers may not use such ids.
pub fn is_child_id(invocation_id: &str) -> bool {
    let parent = invocation_id
        .strip_prefix(CHILD_ID_PREFIX)
        .and_then(|rest| rest.split_once('.'));
    parent.is_some_and(|(parent, _)| {
        parent.len() == 32 && parent.bytes().all(|byte| byte.is_ascii_hexdigit())
    })
}

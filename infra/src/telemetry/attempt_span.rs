//! The span of one attempt of a call.

use super::traces::{KeyValue, Span, SpanKind, TraceParent, masked};
use crate::postgres::Execution;

impl Span {
    /// Starts the span of one attempt, following the GenAI semantic conventions.
    pub fn for_attempt(parent: Option<TraceParent>, execution: &Execution) -> Self {
        Self::start(parent, SpanKind::Internal, || {
            let mut attributes = vec![
                KeyValue::new("gen_ai.operation.name", "execute_tool"),
                KeyValue::new("gen_ai.tool.name", execution.tool_id.clone()),
                KeyValue::new("gen_ai.tool.type", "extension"),
                KeyValue::new("gen_ai.tool.call.id", masked(&execution.invocation_id)),
                KeyValue::new("toolbus.tenant_id", execution.tenant_id.to_string()),
                KeyValue::new("toolbus.attempt", i64::from(execution.attempts)),
            ];
            if let Some(version) = &execution.tool_version {
                attributes.push(KeyValue::new("toolbus.tool_version", version.clone()));
            }
            if let Some(agent) = &execution.agent_did {
                attributes.push(KeyValue::new("gen_ai.agent.id", masked(agent)));
            }
            (format!("execute_tool {}", execution.tool_id), attributes)
        })
    }
}

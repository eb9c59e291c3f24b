//! A tenant's policies and their input. The evaluator compiles and runs them.

use std::sync::Arc;

use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::sha256;
use toolbus_schemas::json::to_bytes;
use uuid::Uuid;

use super::Caller;

pub(crate) use toolbus_budget::evaluator::Policy;

pub(crate) const MAX_POLICIES: i64 = 32;

pub(crate) fn from_rego(name: String, rego: String) -> Arc<Policy> {
    let hash = sha256(&to_bytes(&(&name, &rego)));
    let id = Uuid::from_slice(&hash[..size_of::<Uuid>()]).expect("a hash is longer than an id");
    Arc::new(Policy { id, name, rego })
}

/// Builds the input that a policy sees. A field without a value is left out, so that
/// `not input.agent.user_id` works.
pub(crate) fn input_for(caller: &Caller, tool: &Definition) -> serde_json::Value {
    let manifest = &tool.manifest;
    let tool = serde_json::json!({
        "tool_id": manifest.tool_id,
        "version": tool.version,
        "category": manifest.category,
        "tags": manifest.tags,
        "side_effects": manifest.side_effects,
        "kind": manifest.run.kind(),
        "pool": manifest.pool,
    });
    let agent = serde_json::json!({
        "tenant_id": caller.tenant_id,
        "agent_did": caller.agent_did,
        "user_id": caller.verified_user(),
        "project_id": caller.project_id,
        "role": caller.bearer.as_ref().map(|bearer| bearer.role()),
    });
    let [tool, agent] = [tool, agent].map(|mut part| {
        if let Some(fields) = part.as_object_mut() {
            fields.retain(|_, value| !value.is_null());
        }
        part
    });
    serde_json::json!({"tool": tool,
        "agent": agent})
}

//! Rebuilds a waiting event from its call's row, and finds which triggers led to that call.

use serde::{Deserialize, Serialize};
use toolbus_infra::announce;
use toolbus_infra::postgres::{Execution, Store, StoreError, executions};
use toolbus_schemas::Event;
use toolbus_schemas::api::{TriggerDefinition, TriggerEvent};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::workflow::{CHILD_ID_PREFIX, is_child_id};
use uuid::Uuid;

use super::sql::WaitingEvent;

/// The `metadata` of a trigger's call. Unlike the rest of a request, it is kept for a refused call.
#[derive(Serialize, Deserialize)]
pub(super) struct FiringMetadata {
    /// The triggers that led to the call. The last of them made it.
    pub triggers: Vec<String>,
}

/// Returns the event and the triggers that led to its call, or `None` if it must not fire the
/// trigger `name`.
pub(super) async fn load(
    store: &Store,
    name: &str,
    definition: &TriggerDefinition,
    waiting: &WaitingEvent,
) -> Result<Option<(Event, Vec<String>)>, StoreError> {
    if !is_listened_for(definition, waiting) {
        return Ok(None);
    }
    let Some(record) = executions::by_id(store, waiting.execution_id).await? else {
        return Ok(None);
    };
    let led_by = triggers_that_led_to(store, &record.execution).await?;
    let Some(led_by) = led_by.filter(|led_by| led_by.iter().all(|each| each != name)) else {
        return Ok(None);
    };
    let event = match waiting.kind {
        TriggerEvent::ApprovalRequired => Some(announce::approval_required_event(&Execution {
            tool_id: waiting.tool_id.clone(),
            tool_version: waiting.tool_version.clone(),
            attempts: waiting.attempts,
            fallbacks: waiting.fallbacks,
            ..record.execution
        })),
        TriggerEvent::Completed | TriggerEvent::Failed => record
            .outcome()
            .map(|outcome| announce::final_event(&record.execution, &outcome)),
    };
    Ok(event.map(|event| (event, led_by)))
}

/// The statement that handed the event on compared no versions, and the trigger may have been
/// replaced since.
fn is_listened_for(definition: &TriggerDefinition, waiting: &WaitingEvent) -> bool {
    let version = waiting.tool_version.as_ref();
    let version = version.and_then(|version| version.parse().ok());
    let matches = |rule: &ToolRule| match &version {
        Some(version) => rule.allows(&waiting.tool_id, version),
        None => rule.matches_name(&waiting.tool_id),
    };
    let rules = definition.tools.as_ref();
    definition.events.contains(&waiting.kind) && rules.is_none_or(|all| all.iter().any(matches))
}

/// Returns `None` if the record no longer tells, in which case any trigger may have.
async fn triggers_that_led_to(
    store: &Store,
    execution: &Execution,
) -> Result<Option<Vec<String>>, StoreError> {
    // Only a call with a reserved id was made by a trigger or by another call.
    let Some(maker) = maker_id(&execution.invocation_id) else {
        return Ok(Some(Vec::new()));
    };
    // A refused call is not stored, but its parent has the same triggers.
    for id in [execution.id, maker] {
        if let Some(call) = executions::stored_call(store, id).await? {
            return Ok(Some(call.relations.inherited.triggers));
        }
    }
    let metadata = execution.metadata.as_deref().unwrap_or_default();
    let metadata = serde_json::from_slice::<FiringMetadata>(metadata).ok();
    Ok(metadata.map(|metadata| metadata.triggers))
}

/// Returns the id of the call or the trigger that a reserved id is derived from.
fn maker_id(invocation_id: &str) -> Option<Uuid> {
    let rest = invocation_id.strip_prefix(CHILD_ID_PREFIX)?;
    let (maker, _) = rest.split_once('.')?;
    maker.parse().ok().filter(|_| is_child_id(invocation_id))
}

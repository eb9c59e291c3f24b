//! What the expressions in a trigger's parameters can read.

use chrono::{DateTime, SecondsFormat, Utc};
use toolbus_infra::announce;
use toolbus_infra::postgres::Execution;
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code, Event, TenantId};
use uuid::Uuid;

pub(super) const SCHEDULED_AT: &str = "scheduled_at";
pub(super) const EVENT: &str = "event";

pub(super) fn of_due_time(time: DateTime<Utc>) -> Tree {
    let text = time.to_rfc3339_opts(SecondsFormat::Secs, true);
    Tree::object([(SCHEDULED_AT, Tree::String(text))])
}

pub(super) fn of_event(event: &Event) -> Tree {
    Tree::object([(EVENT, Tree::from(&serde_json::json!(event)))])
}

/// Returns the scope of a `failed` event, which has every field that the other types have.
pub(super) fn with_every_event_field() -> Tree {
    let execution = Execution::new(Uuid::nil(), TenantId::none(), String::new(), String::new());
    let outcome = CallError::new(Code::TOOL_FAILED, "").into();
    of_event(&announce::final_event(&execution, &outcome))
}

//! Looks after the calls of tools that call tools, while no worker holds them.

use std::time::Duration;

use toolbus_core::lifecycle::{self, NextStep};
use toolbus_infra::postgres::{Execution, StoreError, children, replies};
use toolbus_infra::{Infra, child_calls};
use toolbus_schemas::state::Wait;
use uuid::Uuid;

/// A parent is woken when the call that it waits for finishes, and also looks at this interval.
const POLL_INTERVAL: Duration = Duration::from_secs(30);

/// Has a suspended call replayed once all its calls have ended. Until then it waits for the newest.
pub(super) async fn wait_or_replay(
    infra: &Infra,
    parent: &Execution,
) -> Result<NextStep, StoreError> {
    let prefix = child_calls::id_prefix(parent);
    let made = children::list(&infra.store, &parent.tenant_id, &prefix).await?;
    let unfinished = made.iter().filter(|child| !child.is_finished);
    Ok(match unfinished.map(|child| child.id).max() {
        Some(id) => lifecycle::wait_to_limit(Wait::Children, POLL_INTERVAL, Some(id.into())),
        None => NextStep::Requeue,
    })
}

/// Asks to be woken by the child that `step` waits for. Call this once the step is written, so that
/// the parent is woken even if that child has just finished.
pub(super) async fn watch_child(infra: &Infra, step: &NextStep) {
    if let NextStep::Wait {
        reason: Wait::Children,
        wake_key: Some(key),
        ..
    } = step
        && let Ok(child) = Uuid::from_slice(key)
    {
        // If this fails, the parent looks again a little later.
        let _ = replies::add_waiter(&infra.store, child, None).await;
    }
}

/// Stops the children of a call that `step` ends.
pub(super) async fn stop_children(
    infra: &Infra,
    parent: &Execution,
    step: &mut NextStep,
) -> Result<(), StoreError> {
    if let (NextStep::Finish(_), Some(tool_ref), 1..) = (&step, parent.tool_ref, parent.attempts)
        && let Ok(tool) = infra.catalog.get(tool_ref).await?
    {
        child_calls::stop_on_failure(infra, parent, &tool.manifest, step).await?;
    }
    Ok(())
}

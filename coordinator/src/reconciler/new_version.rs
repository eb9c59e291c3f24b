//! Moves a waiting call to the version that has replaced its MCP tool's, once the server has been
//! registered again. It is admitted there like any call, with the caller's rights as they are now.

use toolbus_core::lifecycle::NextStep;
use toolbus_infra::postgres::transitions::readmit::{AdmittedColumns, Readmission, readmit};
use toolbus_infra::postgres::{self, Execution, StoreError};
use toolbus_schemas::state::Wait;
use toolbus_schemas::{CallError, Code};

use crate::access::unavailable;
use crate::{Coordinator, admission};

/// Decides the next step for a call that a worker has sent back. Returns `None` if it has been
/// moved to the successor.
pub(super) async fn decide(
    coordinator: &Coordinator,
    execution: &Execution,
) -> Result<Option<NextStep>, StoreError> {
    match move_to_successor(coordinator, execution).await {
        Ok(true) => Ok(None),
        // The successor has been disabled meanwhile, so a worker refuses the call.
        Ok(false) => Ok(Some(NextStep::Requeue)),
        Err(refusal) if refusal.code == Code::UNAVAILABLE => Err(StoreError::Unavailable),
        Err(refusal) => Ok(Some(NextStep::Finish(refusal.into()))),
    }
}

/// Returns false if the call's version has no successor. A call that waits for approval goes on
/// waiting.
pub(crate) async fn move_to_successor(
    coordinator: &Coordinator,
    execution: &Execution,
) -> Result<bool, CallError> {
    let infra = &coordinator.infra;
    let tool = infra
        .catalog
        .get(execution.tool_ref.unwrap_or_default())
        .await
        .map_err(unavailable)??;
    let has_run = execution.attempts > 0;
    let Some(successor) = infra
        .catalog
        .successor(&tool, has_run)
        .await
        .map_err(unavailable)?
    else {
        return Ok(false);
    };
    let version = successor.version.to_string();
    let checked =
        admission::recheck_stored_call(coordinator, execution, &execution.tool_id, Some(&version))
            .await?;

    // An approval holds, since neither the parameters nor what the tool says of itself have
    // changed.
    let call = postgres::executions::stored_call(&infra.store, execution.id)
        .await
        .map_err(unavailable)?;
    let needed_approval = call.is_some_and(|call| !call.approval_reasons.is_empty());
    let is_approved = needed_approval && execution.waiting_for() != Some(Wait::Approval);
    let columns = checked.to_columns(&infra.vault, execution.id);
    let columns = if is_approved {
        AdmittedColumns {
            wait: checked.wait_once_approved(),
            ..columns
        }
    } else {
        columns
    };
    readmit(
        &infra.store,
        Readmission::CheckedAgain,
        execution,
        &checked.tool,
        &columns,
    )
    .await
    .map_err(unavailable)?;
    Ok(true)
}

//! Hands a failed call to its tool's fallback, which is admitted like any call, with the caller's
//! rights as they are now.

use toolbus_core::lifecycle::NextStep;
use toolbus_infra::postgres::executions::ExecutionRecord;
use toolbus_infra::postgres::transitions::readmit::{Readmission, readmit};
use toolbus_infra::postgres::{Execution, StoreError};
use toolbus_schemas::{CallError, Code, Outcome};

use crate::access::unavailable;
use crate::{Coordinator, admission};

/// Hands the call over. If the fallback is refused, returns the step that ends the call with the
/// first tool's error.
pub(super) async fn hand_over(
    coordinator: &Coordinator,
    record: &ExecutionRecord,
) -> Result<Option<NextStep>, StoreError> {
    match admit(coordinator, &record.execution).await {
        Ok(()) => Ok(None),
        Err(refusal) if refusal.code == Code::UNAVAILABLE => Err(StoreError::Unavailable),
        Err(refusal) => {
            let outcome = record.provisional_outcome();
            let error = outcome.error.map(|error| {
                let message = format!(
                    "{} (and its fallback was refused with {})",
                    error.message, refusal.code
                );
                CallError { message, ..error }.with_detail("fallback_refused", refusal.to_string())
            });
            Ok(Some(NextStep::Finish(Outcome { error, ..outcome })))
        }
    }
}

async fn admit(coordinator: &Coordinator, execution: &Execution) -> Result<(), CallError> {
    let infra = &coordinator.infra;
    let failed = infra
        .catalog
        .get(execution.tool_ref.unwrap_or_default())
        .await
        .map_err(unavailable)??;
    let fallback = failed.manifest.fallback.as_deref().unwrap_or_default();
    let mut checked =
        admission::recheck_stored_call(coordinator, execution, fallback, None).await?;
    checked
        .call
        .fallback_from
        .get_or_insert_with(|| execution.tool_id.clone());
    let columns = checked.to_columns(&infra.vault, execution.id);
    readmit(
        &infra.store,
        Readmission::Fallback,
        execution,
        &checked.tool,
        &columns,
    )
    .await
    .map_err(unavailable)?;
    Ok(())
}

//! Hands a failed call to its tool's fallback, which is admitted like any call, with the caller's rights as they are now.

use toolbus_backplane::store::executions::{self, Found};
use toolbus_backplane::store::steps::{self, Handover};
use toolbus_backplane::store::{Execution, StoreError, StoredCall};
use toolbus_schemas::machine::Step;
use toolbus_schemas::{CallError, Code, Outcome, artifact};

use crate::Coordinator;
use crate::access::unavailable;
use crate::admission::{self, Proposal};

/// The step that ends the call with the first tool's error, if the fallback is refused.
pub(super) async fn hand_over(coordinator: &Coordinator, found: &Found) -> Result<Option<Step>, StoreError> {
    match admit(coordinator, &found.execution).await {
        Ok(()) => Ok(None),
        Err(refusal) if refusal.code == Code::UNAVAILABLE => Err(StoreError::Away),
        Err(refusal) => {
            let outcome = found.provisional_outcome();
            let error = outcome.error.map(|error| {
                let message = format!("{} (and its fallback was refused with {})", error.message, refusal.code);
                CallError { message, ..error }.with("fallback_refused", refusal.to_string())
            });
            Ok(Some(Step::Finish(Outcome { error, ..outcome })))
        }
    }
}

async fn admit(coordinator: &Coordinator, execution: &Execution) -> Result<(), CallError> {
    let (backplane, store) = (&coordinator.backplane, &coordinator.backplane.store);
    let failed = backplane.catalog.get(execution.tool_ref.unwrap_or_default()).await.map_err(unavailable)??;
    let packed = executions::call(store, execution.id).await.map_err(unavailable)?;
    let call = StoredCall::unpack(&backplane.vault, execution.id, packed)?;
    let mut parameters = call.parameters.tree().map_err(|error| CallError::at(Code::TOO_LARGE, "parameters", error))?;
    artifact::restore_references(&mut parameters, &call.inputs);
    let proposal = Proposal {
        tool_id: failed.manifest.fallback.as_deref().unwrap_or_default(),
        tool_version: None,
        parameters,
        tool_context: call.tool_context.as_ref(),
        bounds: &call.request_bounds,
        needs_sandbox: execution.reply_to().sandbox,
    };
    let caller = coordinator.access.caller_of(execution).await?;
    let approved = admission::approve(coordinator, &caller, proposal).await.map_err(|refusal| refusal.error)?;
    let tool = &approved.tool;
    let call = StoredCall {
        parameters: approved.parameters,
        inputs: approved.inputs,
        agent_bounds: caller.bounds(),
        fallback_from: call.fallback_from.or_else(|| Some(execution.tool_id.clone())),
        is_sensitive: call.is_sensitive || tool.compiled.is_sensitive,
        ..call
    };
    let handover = Handover {
        tool_id: &tool.manifest.tool_id,
        tool_version: tool.version.to_string(),
        tool_ref: tool.id,
        pool: &tool.manifest.pool,
        call: call.pack(&backplane.vault, execution.id),
        lock_key: approved.lock_key,
        cache_key: approved.cache_key,
    };
    steps::hand_over(store, execution, &handover).await.map_err(unavailable)
}

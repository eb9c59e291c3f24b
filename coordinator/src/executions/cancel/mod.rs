//! Requests to cancel a call, which may be waiting, running, or not yet received.

pub(crate) mod sql;

use toolbus_infra::postgres::{Execution, executions};
use toolbus_schemas::api::Role;
use toolbus_schemas::request::Cancel;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use crate::Coordinator;
use crate::access::{CALLER_ROLES, Caller, unavailable};

pub(crate) async fn from_bus(coordinator: &Coordinator, cancel: &Cancel) -> Result<(), CallError> {
    let caller = coordinator
        .access
        .identify(&cancel.agent_context, None)
        .await?;
    match request(coordinator, &caller, &cancel.invocation_id, |_| false).await {
        // The call may still be on its way, and the cancel has been remembered for it.
        Err(error) if error.code == Code::NOT_FOUND => Ok(()),
        other => other.map(drop),
    }
}

/// Requests the cancellation of a call. Its own caller may cancel it, as may an admin and anyone
/// for whom `is_also_own` holds. Anybody else is told that it does not exist.
pub(crate) async fn request(
    coordinator: &Coordinator,
    caller: &Caller,
    invocation_id: &str,
    is_also_own: impl Fn(&Execution) -> bool,
) -> Result<Uuid, CallError> {
    let store = &coordinator.infra.store;
    let tenant_id = &caller.tenant_id;
    caller
        .bearer
        .as_ref()
        .map(|bearer| bearer.require_role(CALLER_ROLES, "cancel calls"))
        .transpose()?;
    let find = async || {
        executions::by_invocation(store, tenant_id, invocation_id)
            .await
            .map_err(unavailable)
    };
    let mut found = find().await?;
    if found.is_none() {
        let identity = (caller.agent_did.as_deref(), caller.user_id.as_deref());
        sql::record_early_cancel(store, tenant_id, invocation_id, identity)
            .await
            .map_err(unavailable)?;
        found = find().await?;
    }
    let is_admin = caller
        .bearer
        .as_ref()
        .is_some_and(|bearer| bearer.role() == Role::Admin);
    let own = found
        .map(|found| found.execution)
        .filter(|call| is_admin || caller.is_maker_of(call) || is_also_own(call));
    let Some(execution) = own else {
        let problem =
            "names no call of yours; if you send one under this id within a day, it is cancelled";
        return Err(CallError::for_field(
            Code::NOT_FOUND,
            "invocation_id",
            problem,
        ));
    };
    if !sql::request(store, execution.id)
        .await
        .map_err(unavailable)?
    {
        return Err(CallError::for_field(
            Code::ALREADY_FINISHED,
            "invocation_id",
            "names a call that has already finished",
        ));
    }
    coordinator.reconciler_poll.wake();
    Ok(execution.id)
}

//! Sends the calls of a session to the one worker that has its state: those of a stateful MCP server,
//! and those of a stateful function.

pub(crate) mod sql;

use toolbus_infra::amqp::work::{OfferedCall, WorkMessage};
use toolbus_infra::catalog::Definition;

use self::sql::SessionLookup;
use crate::Worker;

/// Forwards the call if another worker owns its session, and returns whether it did. If the message
/// does not arrive, the reconciler sends a new one.
pub(crate) async fn forward_to_session_owner(
    worker: &Worker,
    call: &OfferedCall,
    tool: &Definition,
) -> bool {
    let run = &tool.manifest.run;
    let server = match run.mcp() {
        Some(mcp) if mcp.stateful => &mcp.server,
        None if run.is_stateful_function() => &tool.manifest.tool_id,
        Some(_) | None => return false,
    };
    let infra = &worker.infra;
    let lookup = SessionLookup {
        execution: call.ticket.id,
        server,
        has_verified_user: false,
        worker_id: worker.id,
    };
    let owner = infra
        .store
        .retry_until_available(|| sql::find_or_claim_owner(&infra.store, lookup))
        .await
        .ok()
        .flatten();
    let Some(owner) = owner.filter(|owner| owner.worker_id != worker.id) else {
        return false;
    };
    let key = infra
        .topology()
        .worker_key(&owner.worker_id.to_string(), &tool.manifest.pool);
    let work = WorkMessage::from(call.clone());
    let _ = infra
        .publisher
        .publish(&[work.to_message_with_key(infra.topology(), &key, worker.config.lease)])
        .await;
    true
}

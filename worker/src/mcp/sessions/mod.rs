//! Routes the calls of a stateful server's session to the one process that has its state, and
//! reports when that state is lost.

pub(crate) mod sql;

use std::sync::atomic::Ordering;

use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::amqp::work::{OfferedCall, WorkMessage};
use toolbus_infra::catalog::Definition;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use super::Connection;
use crate::Worker;
use crate::supervisor::SharingKey;
use sql::SessionLookup;

/// Forwards the call if another worker owns its session, and returns whether it did. If the message
/// does not arrive, the reconciler sends a new one.
pub(crate) async fn forward_to_session_owner(
    worker: &Worker,
    call: &OfferedCall,
    tool: &Definition,
) -> bool {
    let Some(mcp) = tool.manifest.run.mcp().filter(|mcp| mcp.stateful) else {
        return false;
    };
    let infra = &worker.infra;
    let lookup = SessionLookup {
        execution: call.ticket.id,
        server: &mcp.server,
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

/// One claimed call's session.
pub(crate) struct Session<'a> {
    worker: &'a Worker,
    query: SessionLookup<'a>,
}

impl<'a> Session<'a> {
    pub(crate) fn new(
        worker: &'a Worker,
        execution: Uuid,
        server: &'a str,
        has_verified_user: bool,
    ) -> Self {
        Self {
            worker,
            query: SessionLookup {
                execution,
                server,
                has_verified_user,
                worker_id: worker.id,
            },
        }
    }

    /// Checks that the session is this worker's and still has its state. Call this before starting
    /// any process for it. A loss is reported to one call, and the next call begins a new session.
    pub(crate) async fn check(&self, key: &SharingKey) -> Result<(), AttemptEnd> {
        let store = &self.worker.infra.store;
        let live = || self.worker.mcp_connections.live(key);
        let bound = live().filter(|connection| connection.is_bound.load(Ordering::Relaxed));
        let owner = store
            .retry_until_available(|| sql::find_or_claim_owner(store, self.query))
            .await
            .ok()
            .flatten();
        let owner = owner
            .filter(|owner| owner.worker_id == self.worker.id)
            .ok_or(AttemptEnd::HandedBack)?;
        // The session has been on another connection since, so this process's state is stale.
        if let Some(bound) = bound
            && Some(bound.id) != owner.connection
        {
            bound.retire();
        }
        let Some(lost) = owner
            .connection
            .filter(|id| live().is_none_or(|live| live.id != *id))
        else {
            return Ok(());
        };
        let _ = store
            .retry_until_available(|| sql::swap_connection(store, self.query, Some(lost), None))
            .await;
        metrics::counter!("toolbus_mcp_sessions_lost_total").increment(1);
        let message = "the server's session has ended, and what it kept is gone. This call \
                       did not run, and the next begins a new session";
        Err(AttemptEnd::NotStarted(
            CallError::new(Code::SESSION_LOST, message).into(),
        ))
    }

    /// Records the connection as the session's. Call this before the process is given any state.
    pub(crate) async fn bind(&self, connection: &Connection) -> Result<(), AttemptEnd> {
        let store = &self.worker.infra.store;
        if !connection.is_bound.load(Ordering::Relaxed) {
            let bound = store
                .retry_until_available(|| {
                    sql::swap_connection(store, self.query, None, Some(connection.id))
                })
                .await;
            bound
                .ok()
                .filter(|bound| *bound)
                .ok_or(AttemptEnd::HandedBack)?;
            connection.is_bound.store(true, Ordering::Relaxed);
        }
        Ok(())
    }
}

//! Keeps a stateful server's session on the one process that has its state, and reports when that
//! state is lost.

use std::sync::atomic::Ordering;

use toolbus_core::lifecycle::AttemptEnd;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use super::Connection;
use crate::Worker;
use crate::session_routing::sql::{self, SessionLookup};
use crate::supervisor::SharingKey;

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

//! Records which worker, and which of its connections, owns each session of a stateful MCP server.
//! A stateful function counts as a server here, and has no connection.

use toolbus_infra::postgres::{Store, StoreError};
use uuid::Uuid;

/// Identifies the session that an execution belongs to, and the worker that is asking about it.
#[derive(Clone, Copy)]
pub(crate) struct SessionLookup<'a> {
    pub execution: Uuid,
    pub server: &'a str,
    pub has_verified_user: bool,
    pub worker_id: Uuid,
}

#[derive(Debug, sqlx_macros::FromRow)]
pub(crate) struct SessionOwner {
    pub worker_id: Uuid,
    pub connection: Option<Uuid>,
}

/// Returns the session's owner. The asking worker becomes the owner if the session is new or its
/// worker is gone. The old connection id is kept, so that the new owner can report the lost
/// session.
pub(crate) async fn find_or_claim_owner(
    store: &Store,
    lookup: SessionLookup<'_>,
) -> Result<Option<SessionOwner>, StoreError> {
    const FIND_OR_CLAIM: &str = "
        INSERT INTO mcp_sessions AS s (tenant_id, server, session_id, agent_did, user_id, worker_id)
        SELECT tenant_id, $2, coalesce(session_id, ''), coalesce(agent_did, ''),
            coalesce(user_id, ''), $3
        FROM executions
        WHERE id = $1
        ON CONFLICT (tenant_id, server, session_id, agent_did, user_id) DO UPDATE
        SET used_at = now(),
            -- The owner stays for as long as it is alive in the call's pool.
            worker_id = coalesce((
                SELECT w.worker_id
                FROM worker_pools w JOIN executions e USING (pool)
                WHERE w.worker_id = s.worker_id AND e.id = $1 AND w.alive_until > now()
            ), $3)
        -- A verified user and a user who is merely named have a connection each.
        RETURNING worker_id, connections[$4::int + 1] AS connection";
    store
        .fetch_optional(
            sqlx::query_as(FIND_OR_CLAIM)
                .bind(lookup.execution)
                .bind(lookup.server)
                .bind(lookup.worker_id)
                .bind(i32::from(lookup.has_verified_user)),
        )
        .await
}

/// Replaces the session's connection `from` with `to`. Returns false if the session is no longer
/// this worker's, or has some other connection.
pub(crate) async fn swap_connection(
    store: &Store,
    lookup: SessionLookup<'_>,
    from: Option<Uuid>,
    to: Option<Uuid>,
) -> Result<bool, StoreError> {
    const SWAP: &str = "
        UPDATE mcp_sessions s
        SET connections[$6::int + 1] = $5
        FROM executions e
        WHERE e.id = $1
            AND s.worker_id = $3
            AND (s.connections[$6::int + 1] IS NOT DISTINCT FROM $4
                -- This statement may be a retry of one that took effect.
                OR s.connections[$6::int + 1] = $5)
            AND (s.tenant_id, s.server, s.session_id, s.agent_did, s.user_id)
                = (e.tenant_id, $2, coalesce(e.session_id, ''), coalesce(e.agent_did, ''),
                    coalesce(e.user_id, ''))
        RETURNING true";
    let query = sqlx::query_as(SWAP)
        .bind(lookup.execution)
        .bind(lookup.server)
        .bind(lookup.worker_id);
    Ok(store
        .fetch_optional::<(bool,)>(
            query
                .bind(from)
                .bind(to)
                .bind(i32::from(lookup.has_verified_user)),
        )
        .await?
        .is_some())
}

//! The claim that a worker or a coordinator has on a running call, and the lease that it renews.

use std::time::Duration;

use toolbus_schemas::state::Wait;
use toolbus_schemas::version::ToolStatus;
use uuid::Uuid;

use crate::postgres::execution::columns;
use crate::postgres::{Execution, Store, StoreError, column};

#[derive(Clone, Debug)]
pub struct Claim {
    pub id: Uuid,
    pub revision: i32,
    /// A random token, new for each delivery of a work message.
    pub token: Uuid,
    pub lease: Duration,
}

#[derive(Debug, sqlx_macros::FromRow)]
pub struct ClaimedExecution {
    #[sqlx(flatten)]
    pub execution: Execution,
    pub call: Vec<u8>,
    pub token: Uuid,
    pub fencing_token: Option<i64>,
    pub is_restored: bool,
    /// How long ago the attempt started. It is zero unless this claim resumes a suspended one.
    pub seconds_since_start: f64,
    /// The tool's status now, which may differ from when the call was admitted.
    pub tool_status: ToolStatus,
}

/// Whether the call `e` must stop for its parent's sake. A compensation outlasts its parent's
/// cancel, and a mirror outlasts its parent altogether.
macro_rules! is_stopped_by_parent {
    () => {
        "coalesce((
            SELECT p.cancel_requested AND NOT e.is_compensation OR p.status IS NOT NULL
            FROM executions p
            WHERE p.id = e.parent_id AND e.purpose IS DISTINCT FROM 'mirror_checkpoint'
        ), false)"
    };
}

/// Claims each execution that is still at its ticket's revision.
///
/// Repeating a claim with the same token succeeds, because a commit's reply can be lost. A unique
/// violation means that another running call holds the lock.
pub async fn claim(
    store: &Store,
    process_id: Uuid,
    claims: &[Claim],
) -> Result<Vec<ClaimedExecution>, StoreError> {
    const CLAIM: &str = concat!(
        "UPDATE executions e
        SET state = 'running', revision = c.revision + 1, claim = c.token, worker_id = $5,
            due_at = now() + c.lease * interval '1 s', wait = NULL, waits = 0,
            written_by = DEFAULT,
            -- A call that has a start is being resumed, or this statement is being repeated.
            attempts = e.attempts + (e.started_at IS NULL)::int,
            started_at = coalesce(e.started_at, now()),
            wait_until = CASE WHEN e.started_at IS NOT NULL THEN e.wait_until END,
            fencing_token = CASE WHEN e.lock_key IS NOT NULL AND e.claim IS NULL
                THEN nextval('fencing_tokens') ELSE e.fencing_token END,
            cancel_requested = e.cancel_requested OR NOT e.is_internal AND (
                SELECT true FROM cancellations x
                WHERE (x.tenant_id, x.invocation_id, x.agent_did, x.user_id) = (e.tenant_id,
                    e.invocation_id, coalesce(e.agent_did, ''), coalesce(e.user_id, ''))
            ) IS NOT NULL OR ",
        is_stopped_by_parent!(),
        "
        FROM unnest($1::uuid[], $2::int[], $3::uuid[], $4::float8[])
            AS c(id, revision, token, lease)
        WHERE e.id = ANY($1) AND e.id = c.id
            AND (e.revision = c.revision OR e.revision = c.revision + 1 AND e.claim = c.token)
            AND (e.attempts > 0 OR e.expires_at IS NULL OR e.expires_at > now())
        RETURNING ",
        columns!(),
        ", coalesce(e.call, '') AS call, e.claim AS token, e.fencing_token, e.is_restored,
            date_part('epoch', now() - e.started_at) AS seconds_since_start,
            coalesce((SELECT status FROM tools WHERE id = e.tool_ref), 'removed') AS tool_status"
    );
    let mut claims: Vec<_> = claims.iter().collect();
    claims.sort_by_key(|claim| claim.id);
    let query = sqlx::query_as(CLAIM)
        .bind(column(&claims, |claim| claim.id))
        .bind(column(&claims, |claim| claim.revision))
        .bind(column(&claims, |claim| claim.token))
        .bind(column(&claims, |claim| claim.lease.as_secs_f64()))
        .bind(process_id);
    let claimed: Vec<ClaimedExecution> = store.fetch_all_on(&store.hot_path_pool, query).await?;
    Ok(claimed
        .into_iter()
        .map(|row| ClaimedExecution {
            execution: row.execution.decrypted(&store.vault),
            ..row
        })
        .collect())
}

/// Extends each lease that is still held, and returns the tokens of those. Each claim's `revision`
/// is the one on its ticket.
pub async fn renew(store: &Store, claims: &[Claim]) -> Result<Vec<Uuid>, StoreError> {
    const RENEW: &str = "
        UPDATE executions e SET due_at = now() + c.lease * interval '1 s', written_by = DEFAULT
        FROM unnest($1::uuid[], $2::int[], $3::uuid[], $4::float8[])
            AS c(id, revision, token, lease)
        WHERE e.id = c.id AND e.revision = c.revision + 1 AND e.claim = c.token
        RETURNING e.claim";
    let mut claims: Vec<_> = claims.iter().collect();
    claims.sort_by_key(|claim| claim.id);
    let query = sqlx::query_as(RENEW)
        .bind(column(&claims, |claim| claim.id))
        .bind(column(&claims, |claim| claim.revision))
        .bind(column(&claims, |claim| claim.token))
        .bind(column(&claims, |claim| claim.lease.as_secs_f64()));
    Ok(store
        .fetch_all(query)
        .await?
        .into_iter()
        .map(|(token,)| token)
        .collect())
}

/// Returns those of `ids` that somebody has asked to cancel, or whose parent has stopped.
pub async fn cancel_requested(store: &Store, ids: &[Uuid]) -> Result<Vec<Uuid>, StoreError> {
    const FIND: &str = concat!(
        "SELECT id FROM executions e WHERE id = ANY($1) AND (cancel_requested OR ",
        is_stopped_by_parent!(),
        ")"
    );
    let query = sqlx::query_as(FIND).bind(ids);
    Ok(store
        .fetch_all(query)
        .await?
        .into_iter()
        .map(|(id,)| id)
        .collect())
}

/// Whether a running call holds this lock.
pub async fn is_locked(store: &Store, lock_key: &[u8]) -> Result<bool, StoreError> {
    const FIND: &str = "SELECT 1 FROM executions WHERE state = 'running' AND lock_key = $1";
    Ok(store
        .fetch_optional::<()>(sqlx::query_as(FIND).bind(lock_key))
        .await?
        .is_some())
}

/// Notes whether a running call only waits for its child calls. One that does takes no place in its
/// lane's window, which those calls may need.
pub async fn set_waiting(
    store: &Store,
    attempt: &Execution,
    is_waiting: bool,
) -> Result<(), StoreError> {
    const SET: &str =
        "UPDATE executions SET wait = $3, written_by = DEFAULT WHERE id = $1 AND revision = $2";
    let wait = is_waiting.then_some(Wait::Children.as_str());
    let query = sqlx::query_as(SET).bind(attempt.id).bind(attempt.revision);
    store.execute(query.bind(wait)).await
}

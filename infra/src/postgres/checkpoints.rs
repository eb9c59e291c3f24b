//! Checkpoints: the states that tools save, stored as chains of compressed deltas.

use chrono::{DateTime, Utc};
use toolbus_schemas::bridge::CheckpointInfo;
use toolbus_schemas::{CallError, Code, Json};
use uuid::Uuid;

use super::{Execution, Store, StoreError};
use crate::delta::{self, CompressedCheckpoint};

fn encryption_context(execution_id: Uuid, number: i64) -> Vec<u8> {
    [
        execution_id.as_bytes(),
        &b"checkpoint"[..],
        &number.to_be_bytes(),
    ]
    .concat()
}

/// Stores a checkpoint. Returns false if the attempt no longer holds the call. A new chain replaces
/// the older chains, except what a named checkpoint needs.
pub async fn put(
    store: &Store,
    attempt: &Execution,
    checkpoint: &CompressedCheckpoint,
    name: Option<&str>,
    lifetime_seconds: f64,
) -> Result<bool, StoreError> {
    // The row lock orders this with lease reaping: either the next attempt sees the checkpoint, or
    // the checkpoint is refused.
    const PUT: &str = "
        WITH holder AS (
            SELECT FROM executions WHERE id = $1 AND revision = $2 AND state = 'running' FOR SHARE
        ),
        -- A name refers to the newest checkpoint that was saved under it.
        renamed AS (
            UPDATE checkpoints SET name = NULL
            WHERE execution_id = $1 AND name = $6 AND number < $3 AND EXISTS (SELECT FROM holder)
        ),
        -- Deletes the older chains, except the parts that a named checkpoint depends on.
        replaced AS (
            DELETE FROM checkpoints c
            WHERE execution_id = $1 AND base < $4 AND EXISTS (SELECT FROM holder)
                AND NOT EXISTS (
                    SELECT FROM checkpoints n
                    WHERE (n.execution_id, n.base) = ($1, c.base)
                        AND n.number >= c.number AND n.name IS NOT NULL)
        )
        INSERT INTO checkpoints
            (execution_id, number, base, tool_id, name, bytes, content, expires_at, tenant_id)
        SELECT $1, $3, $4, $5, $6, $7, $8, now() + $9 * interval '1 s', $10 FROM holder
        ON CONFLICT (execution_id, number) DO UPDATE SET name = $6
        RETURNING 1";
    let content = store.vault.seal(
        &encryption_context(attempt.id, checkpoint.number),
        checkpoint.content.clone(),
    );
    let query = sqlx::query_as(PUT)
        .bind(attempt.id)
        .bind(attempt.revision)
        .bind(checkpoint.number)
        .bind(checkpoint.base);
    let query = query
        .bind(&attempt.tool_id)
        .bind(name)
        .bind(checkpoint.state_bytes)
        .bind(content)
        .bind(lifetime_seconds);
    Ok(store
        .fetch_optional::<()>(query.bind(&attempt.tenant_id))
        .await?
        .is_some())
}

/// Returns the number of the last checkpoint that this tool saved, or saved under `name`, unless it
/// has expired.
pub async fn find(
    store: &Store,
    execution_id: Uuid,
    tool_id: &str,
    name: Option<&str>,
) -> Result<Option<i64>, StoreError> {
    const FIND: &str = "
        SELECT number FROM (SELECT number, expires_at FROM checkpoints
            WHERE execution_id = $1 AND tool_id = $2 AND ($3::text IS NULL OR name = $3)
            ORDER BY number DESC LIMIT 1) last WHERE expires_at > now()";
    let found = store
        .fetch_optional(
            sqlx::query_as(FIND)
                .bind(execution_id)
                .bind(tool_id)
                .bind(name),
        )
        .await?;
    Ok(found.map(|(number,)| number))
}

/// Rebuilds a checkpoint's state. It reads one delta at a time, so that it holds two states in
/// memory at most.
pub async fn restore(
    store: &Store,
    execution_id: Uuid,
    number: i64,
) -> Result<Result<Json, CallError>, StoreError> {
    let read = |sql, number: i64| sqlx::query_as(sql).bind(execution_id).bind(number);
    let query = read(
        "SELECT base FROM checkpoints WHERE execution_id = $1 AND number = $2",
        number,
    );
    let Some((base,)) = store.fetch_optional::<(i64,)>(query).await? else {
        return Ok(Err(CallError::new(
            Code::CHECKPOINT_NOT_FOUND,
            "the checkpoint is no longer kept",
        )));
    };
    let mut state = Vec::new();
    let damaged = CallError::new(Code::RESTORE_FAILED, "the stored checkpoint cannot be read");
    for checkpoint in base..=number {
        let query = sqlx::query_as(
            "SELECT content FROM checkpoints WHERE execution_id = $1 AND number = $2",
        );
        let stored = store
            .fetch_optional::<(Vec<u8>,)>(query.bind(execution_id).bind(checkpoint))
            .await?;
        let next = tokio::task::block_in_place(|| {
            let content = store
                .vault
                .open(&encryption_context(execution_id, checkpoint), stored?.0)
                .ok()?;
            delta::apply(&state, &content).ok()
        });
        let Some(next) = next else {
            return Ok(Err(damaged));
        };
        state = next;
    }
    Ok(tokio::task::block_in_place(|| serde_json::from_slice(&state)).map_err(|_| damaged))
}

/// Lists the checkpoints that a call can resume from, oldest first: the named ones and the last.
pub async fn list(store: &Store, execution_id: Uuid) -> Result<Vec<CheckpointInfo>, StoreError> {
    const LIST: &str = "
        SELECT number, name, bytes, octet_length(content), created_at, expires_at
        FROM checkpoints
        WHERE execution_id = $1 AND expires_at > now()
            AND (name IS NOT NULL
                OR number = (SELECT max(number) FROM checkpoints WHERE execution_id = $1))
        ORDER BY number";
    let rows: Vec<(_, _, _, _, DateTime<Utc>, _)> = store
        .fetch_all(sqlx::query_as(LIST).bind(execution_id))
        .await?;
    let info = |(number, name, bytes, stored_bytes, created_at, expires_at)| CheckpointInfo {
        number,
        name,
        bytes,
        stored_bytes,
        created_at,
        expires_at,
    };
    Ok(rows.into_iter().map(info).collect())
}

/// Expires the checkpoint `name`, or all of a call's checkpoints. Returns false if there was none.
/// A delta stays stored while a later one depends on it.
pub async fn expire(
    store: &Store,
    execution_id: Uuid,
    name: Option<&str>,
) -> Result<bool, StoreError> {
    const EXPIRE: &str = "
        UPDATE checkpoints SET expires_at = now(), name = NULL
        WHERE execution_id = $1 AND ($2::text IS NULL OR name = $2) AND expires_at > now()
        RETURNING 1";
    Ok(store
        .fetch_optional::<()>(sqlx::query_as(EXPIRE).bind(execution_id).bind(name))
        .await?
        .is_some())
}

/// Deletes one batch of expired checkpoints. It skips running calls, whose attempt may still add to
/// a chain.
pub async fn delete_expired(store: &Store) -> Result<usize, StoreError> {
    const DELETE_EXPIRED: &str = "
        DELETE FROM checkpoints
        WHERE (execution_id, number) IN (
            SELECT execution_id, number FROM checkpoints c
            WHERE expires_at <= now()
                -- No unexpired checkpoint depends on this one.
                AND NOT EXISTS (
                    SELECT FROM checkpoints n
                    WHERE (n.execution_id, n.base) = (c.execution_id, c.base)
                        AND n.number > c.number AND n.expires_at > now())
                AND NOT EXISTS (
                    SELECT FROM executions WHERE id = c.execution_id AND state = 'running')
            LIMIT 500
            FOR UPDATE SKIP LOCKED)
        RETURNING 1";
    Ok(store
        .fetch_all::<()>(sqlx::query_as(DELETE_EXPIRED))
        .await?
        .len())
}

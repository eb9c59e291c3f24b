//! What is remembered for one owner's session. Only an attempt that still holds its call may read
//! or write it.

use serde::{Deserialize, Serialize};
use toolbus_schemas::Json;
use toolbus_schemas::json::to_bytes;

use super::{Execution, Store, StoreError};
use crate::crypto::vault::Hash;

pub const MAX_KEYS: i64 = 1000;

/// The keyed hashes under which one value is stored.
pub struct Address {
    pub scope: Hash,
    pub key: Hash,
}

#[derive(Serialize, Deserialize)]
pub struct Entry {
    pub value: Json,
    /// It was written by a call with sensitive data, so a call that reads it is sensitive too.
    pub is_sensitive: bool,
}

pub enum Refusal {
    LeaseLost,
    TooManyKeys,
}

pub type Guarded<T> = Result<Result<T, Refusal>, StoreError>;

/// The start of each statement, which then has a row in `holder` if the attempt holds its call. The
/// lock orders the statement with the reaping of the lease.
macro_rules! with_holder {
    () => {
        "WITH holder AS (
            SELECT tenant_id FROM executions
            WHERE id = $1 AND revision = $2 AND state = 'running' FOR SHARE
        ) "
    };
}

fn query<'q, T>(
    statement: &'static str,
    attempt: &Execution,
    address: &'q Address,
) -> super::Query<'q, T>
where
    T: for<'r> sqlx::FromRow<'r, sqlx::postgres::PgRow>,
{
    sqlx::query_as(statement)
        .bind(attempt.id)
        .bind(attempt.revision)
        .bind(&address.scope)
        .bind(&address.key)
}

pub async fn get(store: &Store, attempt: &Execution, address: &Address) -> Guarded<Option<Entry>> {
    const GET: &str = concat!(
        with_holder!(),
        "SELECT (SELECT content FROM session_memory
            WHERE scope = $3 AND key = $4 AND expires_at > now())
        FROM holder"
    );
    let found = store.fetch_optional(query(GET, attempt, address)).await?;
    let open = |sealed| serde_json::from_slice(&store.vault.open(&address.key, sealed).ok()?).ok();
    let entry = found.map(|(sealed,): (Option<Vec<u8>>,)| sealed.and_then(open));
    Ok(entry.ok_or(Refusal::LeaseLost))
}

pub async fn set(
    store: &Store,
    attempt: &Execution,
    address: &Address,
    entry: &Entry,
    lifetime_seconds: f64,
) -> Guarded<()> {
    const SET: &str = concat!(
        with_holder!(),
        ", written AS (
            INSERT INTO session_memory (scope, key, tenant_id, content, expires_at)
            SELECT $3, $4, tenant_id, $5, now() + $6 * interval '1 s' FROM holder
            WHERE (SELECT count(*) FROM session_memory
                WHERE scope = $3 AND key <> $4 AND expires_at > now()) < $7
            ON CONFLICT (scope, key)
            DO UPDATE SET content = excluded.content, expires_at = excluded.expires_at
            RETURNING 1
        )
        SELECT EXISTS (SELECT FROM written) FROM holder"
    );
    let query = query(SET, attempt, address)
        .bind(store.vault.seal(&address.key, to_bytes(entry)))
        .bind(lifetime_seconds)
        .bind(MAX_KEYS);
    Ok(match store.fetch_optional(query).await? {
        Some((true,)) => Ok(()),
        Some((false,)) => Err(Refusal::TooManyKeys),
        None => Err(Refusal::LeaseLost),
    })
}

pub async fn delete(store: &Store, attempt: &Execution, address: &Address) -> Guarded<()> {
    const DELETE: &str = concat!(
        with_holder!(),
        ", deleted AS (
            DELETE FROM session_memory WHERE scope = $3 AND key = $4 AND EXISTS (SELECT FROM holder)
        )
        SELECT 1 FROM holder"
    );
    let found = store.fetch_optional(query(DELETE, attempt, address));
    Ok(found.await?.ok_or(Refusal::LeaseLost))
}

/// Deletes one batch of expired entries, and returns how many.
pub async fn delete_expired(store: &Store) -> Result<usize, StoreError> {
    const DELETE: &str = "
        DELETE FROM session_memory m
        USING (SELECT scope, key FROM session_memory WHERE expires_at <= now()
            LIMIT 1000 FOR UPDATE SKIP LOCKED) expired
        WHERE (m.scope, m.key) = (expired.scope, expired.key)
        RETURNING 1";
    Ok(store.fetch_all::<()>(sqlx::query_as(DELETE)).await?.len())
}

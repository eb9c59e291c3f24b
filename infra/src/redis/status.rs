//! A cache of recent executions' status, for callers that poll. An entry is never replaced by an
//! older revision, and PostgreSQL answers when there is none.

use std::sync::LazyLock;

use redis::Script;
use toolbus_schemas::artifact::Progress;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{Status, TenantId};
use uuid::Uuid;

use super::{RedisClient, RedisClientError};
use crate::crypto::vault::Vault;
use crate::postgres::Execution;

/// A lost write leaves an unfinished status stale, so such a status expires quickly.
const UNFINISHED_TTL_SECONDS: u32 = 5;
const FINAL_TTL_SECONDS: u32 = 30;
const PROGRESS_TTL_SECONDS: u32 = 3600;

static PUT: LazyLock<Script> = script!("put_status.lua");

/// A status, with the API key's id and the agent that decide who may see it.
pub type CachedStatus = (Status, Option<Uuid>, Option<String>);

pub(crate) struct StatusEntry {
    tenant_id: TenantId,
    invocation_id: String,
    revision: i32,
    cached: CachedStatus,
}

impl StatusEntry {
    pub(crate) fn new(execution: &Execution, status: Status) -> Self {
        Self {
            tenant_id: execution.tenant_id.clone(),
            invocation_id: execution.invocation_id.clone(),
            revision: execution.revision,
            cached: (status, execution.key_id, execution.agent_did.clone()),
        }
    }
}

fn key(redis: &RedisClient, tenant_id: &TenantId, invocation_id: &str) -> String {
    redis.key(format_args!("status:{tenant_id}:{invocation_id}"))
}

pub(crate) async fn put(
    redis: &RedisClient,
    entries: &[StatusEntry],
) -> Result<(), RedisClientError> {
    let mut script = PUT.prepare_invoke();
    for entry in entries {
        let value = [
            format!("{:010}", entry.revision).into_bytes(),
            to_bytes(&entry.cached),
        ]
        .concat();
        let seconds = if entry.cached.0.is_final() {
            FINAL_TTL_SECONDS
        } else {
            UNFINISHED_TTL_SECONDS
        };
        script
            .key(key(redis, &entry.tenant_id, &entry.invocation_id))
            .arg(value)
            .arg(seconds);
    }
    redis.script(&script).await
}

pub async fn get(
    redis: &RedisClient,
    tenant_id: &TenantId,
    invocation_id: &str,
) -> Result<Option<CachedStatus>, RedisClientError> {
    let value: Option<Vec<u8>> = redis
        .command(redis::cmd("GET").arg(key(redis, tenant_id, invocation_id)))
        .await?;
    Ok(value.and_then(|value| serde_json::from_slice(value.get(10..)?).ok()))
}

/// Each attempt has its own key, so a new attempt never shows the previous one's progress.
fn progress_key(redis: &RedisClient, execution: &Execution) -> String {
    redis.key(format_args!(
        "progress:{}:{}",
        execution.id, execution.attempts
    ))
}

/// Stores an attempt's progress. It is encrypted, since its message is a tool's output.
pub async fn put_progress(
    redis: &RedisClient,
    vault: &Vault,
    execution: &Execution,
    progress: &Progress,
) -> Result<(), RedisClientError> {
    let sealed = vault.seal(execution.id.as_bytes(), to_bytes(progress));
    redis
        .command(
            redis::cmd("SET")
                .arg(progress_key(redis, execution))
                .arg(sealed)
                .arg("EX")
                .arg(PROGRESS_TTL_SECONDS),
        )
        .await
}

pub async fn progress(
    redis: &RedisClient,
    vault: &Vault,
    execution: &Execution,
) -> Option<Progress> {
    let sealed: Option<Vec<u8>> = redis
        .command(redis::cmd("GET").arg(progress_key(redis, execution)))
        .await
        .ok()?;
    serde_json::from_slice(&vault.open(execution.id.as_bytes(), sealed?).ok()?).ok()
}

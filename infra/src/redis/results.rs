//! The result cache. Each tenant has its own index, byte budget and counts.

use std::collections::HashMap;
use std::sync::LazyLock;
use std::time::Duration;

use redis::Script;
use toolbus_schemas::api::CacheStats;
use toolbus_schemas::response::CacheTerms;
use toolbus_schemas::{Outcome, TenantId};

use super::{RedisClient, RedisClientError, milliseconds};
use crate::crypto::vault::Vault;

/// A larger result is not cached.
pub const MAX_ENTRY_BYTES: usize = 1 << 20;

static PUT: LazyLock<Script> = script!("results.lua", "put_result.lua");
static CLEAR: LazyLock<Script> = script!("results.lua", "clear_results.lua");
static STATS: LazyLock<Script> = script!("results.lua", "result_stats.lua");
static GET: LazyLock<Script> = script!("get_results.lua");

/// Identifies one call's entry in the result cache.
#[derive(Clone, Copy)]
pub struct ResultCacheKey<'a> {
    pub tenant_id: &'a TenantId,
    pub tool_id: &'a str,
    pub cache_key: &'a [u8],
}

impl ResultCacheKey<'_> {
    fn name(&self) -> String {
        format!("{}:{}", self.tool_id, hex::encode(self.cache_key))
    }

    pub(super) fn key(&self, redis: &RedisClient) -> String {
        prefix(redis, self.tenant_id) + &self.name()
    }

    /// Decrypts a cached result. Results are encrypted and bound to their key, so somebody who can
    /// reach Redis can neither read nor plant one.
    pub fn open(&self, vault: &Vault, sealed: Vec<u8>) -> Option<Outcome> {
        Outcome::from_cache(
            &serde_json::from_slice(&vault.open(self.cache_key, sealed).ok()?).ok()?,
        )
    }
}

fn prefix(redis: &RedisClient, tenant_id: &TenantId) -> String {
    redis.key(format_args!("result:{tenant_id}:"))
}

pub(super) fn counts_key(redis: &RedisClient, tenant_id: &TenantId) -> String {
    redis.key(format_args!("result-counts:{tenant_id}"))
}

fn prepare_script<'a>(
    script: &'a Script,
    redis: &RedisClient,
    tenant_id: &TenantId,
) -> redis::ScriptInvocation<'a> {
    let mut invocation = script.key(redis.key(format_args!("result-index:{tenant_id}")));
    invocation
        .key(counts_key(redis, tenant_id))
        .arg(prefix(redis, tenant_id));
    invocation
}

/// Looks up each key, and counts the hit or the miss.
pub async fn get(
    redis: &RedisClient,
    vault: &Vault,
    entries: &[ResultCacheKey<'_>],
) -> Result<Vec<Option<Outcome>>, RedisClientError> {
    let mut script = GET.prepare_invoke();
    for entry in entries {
        script
            .key(entry.key(redis))
            .key(counts_key(redis, entry.tenant_id));
    }
    let found: Vec<Option<Vec<u8>>> = redis.script(&script).await?;
    Ok(entries
        .iter()
        .zip(found)
        .map(|(entry, sealed)| entry.open(vault, sealed?))
        .collect())
}

/// Caches an outcome. If that exceeds the tenant's budget, the entries nearest to expiry are
/// evicted first.
pub async fn put(
    redis: &RedisClient,
    vault: &Vault,
    entry: ResultCacheKey<'_>,
    outcome: &Outcome,
    terms: &CacheTerms,
) -> Result<(), RedisClientError> {
    let Some(result) = outcome
        .for_cache()
        .filter(|kept| kept.as_str().len() <= MAX_ENTRY_BYTES)
    else {
        return Ok(());
    };
    let mut script = prepare_script(&PUT, redis, entry.tenant_id);
    script
        .arg(entry.tool_id)
        .arg(entry.name())
        .arg(vault.seal(entry.cache_key, result.as_str().into()));
    redis
        .script(
            script
                .arg(milliseconds(Duration::from_secs_f64(terms.ttl_seconds)))
                .arg(terms.max_tenant_bytes)
                .arg(&terms.generation),
        )
        .await
}

/// Removes a tool's results, a page at a time so that Redis stays responsive. Returns how many it
/// removed.
pub async fn clear(
    redis: &RedisClient,
    tenant_id: &TenantId,
    tool_id: &str,
) -> Result<u64, RedisClientError> {
    let mut cursor = "0".to_owned();
    let mut removed = 0;
    loop {
        let (next, count): (String, u64) = redis
            .script(
                prepare_script(&CLEAR, redis, tenant_id)
                    .arg(tool_id)
                    .arg(&cursor),
            )
            .await?;
        cursor = next;
        removed += count;
        if cursor == "0" {
            return Ok(removed);
        }
    }
}

pub async fn stats(
    redis: &RedisClient,
    tenant_id: &TenantId,
) -> Result<CacheStats, RedisClientError> {
    let (entries, counts): (u64, HashMap<String, i64>) = redis
        .script(&prepare_script(&STATS, redis, tenant_id))
        .await?;
    let count = |name| {
        counts
            .get(name)
            .map_or(0, |count| count.max(&0).unsigned_abs())
    };
    Ok(CacheStats {
        entries,
        bytes: count("bytes"),
        hits: count("hits"),
        misses: count("misses"),
        evictions: count("evictions"),
    })
}

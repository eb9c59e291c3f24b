//! Lists a tenant's circuit breakers that are not closed, and closes one on request. The `guards`
//! scripts open and close them as calls run.

use std::time::Duration;

use chrono::{DateTime, Utc};
use toolbus_schemas::TenantId;
use toolbus_schemas::api::{BreakerInfo, BreakerState};
use toolbus_schemas::manifest::CircuitBreaker;

use super::{RedisClient, RedisClientError, milliseconds};

const MAX_LISTED: u32 = 200;

fn opened_set_key(redis: &RedisClient, tenant_id: &TenantId) -> String {
    redis.key(format_args!("breakers:{tenant_id}"))
}

fn breaker_key(redis: &RedisClient, tenant_id: &TenantId, name: &str) -> String {
    redis.key(format_args!("breaker:{tenant_id}:{name}"))
}

/// Adds a breaker to the tenant's list, which keeps only the most recently opened.
pub(super) async fn note_opened(
    redis: &RedisClient,
    tenant_id: &TenantId,
    name: &str,
) -> Result<(), RedisClientError> {
    let key = opened_set_key(redis, tenant_id);
    redis
        .command::<()>(
            redis::cmd("ZADD")
                .arg(&key)
                .arg(Utc::now().timestamp_millis())
                .arg(name),
        )
        .await?;
    redis
        .command::<()>(
            redis::cmd("ZREMRANGEBYRANK")
                .arg(&key)
                .arg(0)
                .arg(-i64::from(MAX_LISTED) - 1),
        )
        .await?;
    redis
        .command(redis::cmd("EXPIRE").arg(&key).arg(2 * 86_400))
        .await
}

pub async fn list(
    redis: &RedisClient,
    tenant_id: &TenantId,
) -> Result<Vec<BreakerInfo>, RedisClientError> {
    let names: Vec<String> = redis
        .command(
            redis::cmd("ZREVRANGE")
                .arg(opened_set_key(redis, tenant_id))
                .arg(0)
                .arg(-1),
        )
        .await?;
    let mut all = Vec::new();
    for name in names {
        let until: Option<i64> = redis
            .command(
                redis::cmd("HGET")
                    .arg(breaker_key(redis, tenant_id, &name))
                    .arg("open_until"),
            )
            .await?;
        if let Some(open_until) = until.and_then(DateTime::from_timestamp_millis) {
            let state = if open_until > Utc::now() {
                BreakerState::Open
            } else {
                BreakerState::HalfOpen
            };
            all.push(BreakerInfo {
                name,
                state,
                open_until,
            });
        }
    }
    Ok(all)
}

pub async fn close(
    redis: &RedisClient,
    tenant_id: &TenantId,
    name: &str,
) -> Result<bool, RedisClientError> {
    redis
        .command(redis::cmd("DEL").arg(breaker_key(redis, tenant_id, name)))
        .await
}

/// Returns a breaker's policy as the arguments that `breaker.lua` reads.
pub(super) fn policy_arguments(policy: &CircuitBreaker) -> Vec<String> {
    vec![
        policy.window.to_string(),
        policy.runs_needed().to_string(),
        policy.failure_rate.to_string(),
        milliseconds(Duration::from_secs_f64(policy.open_seconds)).to_string(),
    ]
}

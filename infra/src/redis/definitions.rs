//! A shared cache of tool definitions, which spares PostgreSQL when many processes start at once.
//!
//! Entries are encrypted and authenticated, so somebody who can reach Redis cannot plant a
//! manifest.

use uuid::Uuid;

use super::{RedisClient, RedisClientError};
use crate::crypto::vault::Vault;

const LIFETIME_SECONDS: u32 = 3600;

fn key(redis: &RedisClient, id: Uuid) -> String {
    redis.key(format_args!("definition:{id}"))
}

pub(crate) async fn get(
    redis: &RedisClient,
    vault: &Vault,
    id: Uuid,
) -> Result<Option<String>, RedisClientError> {
    let sealed: Option<Vec<u8>> = redis.command(redis::cmd("GET").arg(key(redis, id))).await?;
    Ok(sealed.and_then(|sealed| String::from_utf8(vault.open(id.as_bytes(), sealed).ok()?).ok()))
}

pub(crate) async fn put(
    redis: &RedisClient,
    vault: &Vault,
    id: Uuid,
    text: &str,
) -> Result<(), RedisClientError> {
    let sealed = vault.seal(id.as_bytes(), text.into());
    redis
        .command(
            redis::cmd("SET")
                .arg(key(redis, id))
                .arg(sealed)
                .arg("EX")
                .arg(LIFETIME_SECONDS),
        )
        .await
}

pub(crate) async fn delete(redis: &RedisClient, id: Uuid) -> Result<(), RedisClientError> {
    redis.command(redis::cmd("DEL").arg(key(redis, id))).await
}

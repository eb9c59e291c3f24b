//! A shared cache of tool definitions, which spares PostgreSQL when many processes start at once.
//!
//! Entries are encrypted and authenticated, so somebody who can reach Redis cannot plant a
//! manifest.

use uuid::Uuid;

use super::{RedisClient, RedisClientError};
use crate::crypto::vault::Vault;

const LIFETIME_SECONDS: u32 = 3600;

fn key(state: &RedisClient, id: Uuid) -> String {
    state.key(format_args!("definition:{id}"))
}

pub(crate) async fn get(
    state: &RedisClient,
    vault: &Vault,
    id: Uuid,
) -> Result<Option<String>, RedisClientError> {
    let sealed: Option<Vec<u8>> = state.command(redis::cmd("GET").arg(key(state, id))).await?;
    Ok(sealed.and_then(|sealed| String::from_utf8(vault.open(id.as_bytes(), sealed).ok()?).ok()))
}

pub(crate) async fn put(
    state: &RedisClient,
    vault: &Vault,
    id: Uuid,
    text: &str,
) -> Result<(), RedisClientError> {
    let sealed = vault.seal(id.as_bytes(), text.into());
    state
        .command(
            redis::cmd("SET")
                .arg(key(state, id))
                .arg(sealed)
                .arg("EX")
                .arg(LIFETIME_SECONDS),
        )
        .await
}

pub(crate) async fn delete(state: &RedisClient, id: Uuid) -> Result<(), RedisClientError> {
    state.command(redis::cmd("DEL").arg(key(state, id))).await
}

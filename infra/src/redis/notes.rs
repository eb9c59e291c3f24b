//! Short texts that one coordinator leaves for the others. Nothing may depend on one being there.

use std::time::Duration;

use super::{RedisClient, milliseconds};

pub async fn put(state: &RedisClient, key: &[u8], text: &str, lifetime: Duration) {
    let _: Result<(), _> = state
        .command(
            redis::cmd("SET")
                .arg(redis_key(state, key))
                .arg(text)
                .arg("PX")
                .arg(milliseconds(lifetime)),
        )
        .await;
}

pub async fn get(state: &RedisClient, key: &[u8]) -> Option<String> {
    state
        .command(redis::cmd("GET").arg(redis_key(state, key)))
        .await
        .ok()?
}

/// Reads a note and deletes it, so that only one caller gets it.
pub async fn take(state: &RedisClient, key: &[u8]) -> Option<String> {
    state
        .command(redis::cmd("GETDEL").arg(redis_key(state, key)))
        .await
        .ok()?
}

fn redis_key(state: &RedisClient, key: &[u8]) -> String {
    state.key(format_args!("note:{}", hex::encode(key)))
}

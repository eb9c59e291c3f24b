//! Short texts that one coordinator leaves for the others. Nothing may depend on one being there.

use std::time::Duration;

use super::{RedisClient, milliseconds};

pub async fn put(redis: &RedisClient, key: &[u8], text: &str, lifetime: Duration) {
    let _: Result<(), _> = redis
        .command(
            redis::cmd("SET")
                .arg(redis_key(redis, key))
                .arg(text)
                .arg("PX")
                .arg(milliseconds(lifetime)),
        )
        .await;
}

pub async fn get(redis: &RedisClient, key: &[u8]) -> Option<String> {
    redis
        .command(redis::cmd("GET").arg(redis_key(redis, key)))
        .await
        .ok()?
}

/// Reads a note and deletes it, so that only one caller gets it.
pub async fn take(redis: &RedisClient, key: &[u8]) -> Option<String> {
    redis
        .command(redis::cmd("GETDEL").arg(redis_key(redis, key)))
        .await
        .ok()?
}

fn redis_key(redis: &RedisClient, key: &[u8]) -> String {
    redis.key(format_args!("note:{}", hex::encode(key)))
}

//! The pauses that upstream APIs have asked for, which every worker honours.

use std::time::Duration;

use super::{RedisClient, RedisClientError, milliseconds};

/// Sets a pause, unless a longer one is already set.
const EXTEND_SCRIPT: &str = "
    if redis.call('PTTL', KEYS[1]) < tonumber(ARGV[1]) then
        redis.call('SET', KEYS[1], 1, 'PX', ARGV[1])
    end";

pub async fn extend(
    redis: &RedisClient,
    key: &[u8],
    pause: Duration,
) -> Result<(), RedisClientError> {
    redis
        .command(
            redis::cmd("EVAL")
                .arg(EXTEND_SCRIPT)
                .arg(1)
                .arg(redis_key(redis, key))
                .arg(milliseconds(pause)),
        )
        .await
}

/// Returns the time left of a pause, or `None` if there is none or Redis is unavailable.
pub async fn remaining(redis: &RedisClient, key: &[u8]) -> Option<Duration> {
    let command = redis::Cmd::pttl(redis_key(redis, key));
    let remaining_ms: i64 = redis.pipelined(command).await.ok()?;
    remaining_ms.try_into().ok().map(Duration::from_millis)
}

fn redis_key(redis: &RedisClient, key: &[u8]) -> String {
    redis.key(format_args!("pause:{}", hex::encode(key)))
}

//! All use of Redis, which holds only what can be rebuilt. No command here blocks, and no script
//! looks inside a payload.

/// Makes one script of these files of `scripts/`, in order.
macro_rules! script {
    ($($file:literal),+) => {
        std::sync::LazyLock::new(|| {
            redis::Script::new(concat!($(include_str!(concat!("scripts/", $file))),+))
        })
    };
}

pub mod breakers;
pub(crate) mod definitions;
pub mod guards;
pub mod notes;
pub mod pauses;
mod pipeline;
mod pool;
pub mod questions;
pub mod results;
pub mod run_recorder;
pub mod status;

use std::convert::Infallible;
use std::fmt::Display;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use redis::{Cmd, FromRedisValue, RedisResult, ScriptInvocation};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use self::pipeline::Pipeline;
use self::pool::{Connection, Pool};
use crate::health::HealthCheck;
use crate::{BadSetting, Endpoints, ReconnectBackoff};

const COMMAND_TIMEOUT: Duration = Duration::from_secs(2);
const PROBE_INTERVAL: Duration = Duration::from_secs(1);

/// A failed Redis operation. A write that failed may still have been applied.
#[derive(Debug, thiserror::Error)]
#[error("Redis: {0}")]
pub struct RedisClientError(String);

impl RedisClientError {
    fn away() -> Self {
        Self("away".to_owned())
    }
}

#[derive(Clone)]
pub struct RedisClient(Arc<Inner>);

struct Inner {
    pool: Pool,
    pipeline: OnceLock<Pipeline>,
    namespace: String,
    /// Set by any failure and cleared by the monitor, so that calls fail at once and do not each
    /// wait for a timeout.
    is_unavailable: AtomicBool,
    failed: Notify,
}

impl RedisClient {
    pub fn new(endpoints: &Endpoints) -> Result<Self, BadSetting> {
        let pool = pool::open(endpoints).ok_or_else(|| BadSetting {
            variable: "REDIS_URL",
            problem: "must look like redis://:PASSWORD@HOST:6379/0".to_owned(),
        })?;
        let namespace = endpoints.topology.namespace.clone();
        Ok(Self(Arc::new(Inner {
            pool,
            pipeline: OnceLock::new(),
            namespace,
            is_unavailable: AtomicBool::new(false),
            failed: Notify::new(),
        })))
    }

    /// Checks that Redis is usable by writing a key, since a primary that has been demoted still
    /// answers a ping.
    pub async fn probe(&self) -> Result<(), RedisClientError> {
        let mut set = redis::cmd("SET");
        set.arg(self.key("probe")).arg(1).arg("EX").arg(10);
        let mut connection = self.connect().await?;
        self.discard_connection_on_error(set.query_async(&mut *connection).await, connection)
    }

    /// Returns a warning if Redis is configured to evict keys, since guards are keys. Returns
    /// `None` too if Redis does not let us ask.
    pub async fn eviction_problem(&self) -> Option<String> {
        let mut connection = self.connect_if_available().await.ok()?;
        let info: redis::InfoDict = redis::cmd("INFO")
            .arg("memory")
            .query_async(&mut *connection)
            .await
            .ok()?;
        let policy: String = info.get("maxmemory_policy")?;
        (info.get::<u64>("maxmemory")? > 0 && policy != "noeviction").then(|| {
            format!(
                "Redis has `maxmemory-policy {policy}`, so when it is full it drops guards, \
                and calls may pass their `max_concurrency` or `rate_limit`"
            )
        })
    }

    pub(crate) async fn run_monitor(self, check: HealthCheck, eviction: HealthCheck) -> Infallible {
        let mut backoff = ReconnectBackoff::default();
        loop {
            let probed = self.probe().await;
            if probed.is_ok() {
                self.0.is_unavailable.store(false, Ordering::Relaxed);
            }
            eviction.report(self.eviction_problem().await);
            match probed {
                Ok(()) => {
                    check.pass();
                    if timeout(PROBE_INTERVAL, self.0.failed.notified())
                        .await
                        .is_err()
                    {
                        backoff = ReconnectBackoff::default();
                        continue;
                    }
                }
                Err(error) => check.fail(error),
            }
            sleep(backoff.next_delay()).await;
        }
    }

    fn key(&self, rest: impl Display) -> String {
        format!("{}:{rest}", self.0.namespace)
    }

    async fn command<T: FromRedisValue>(&self, command: &Cmd) -> Result<T, RedisClientError> {
        let mut connection = self.connect_if_available().await?;
        self.discard_connection_on_error(command.query_async(&mut *connection).await, connection)
    }

    async fn script<T: FromRedisValue>(
        &self,
        script: &ScriptInvocation<'_>,
    ) -> Result<T, RedisClientError> {
        let mut connection = self.connect_if_available().await?;
        self.discard_connection_on_error(script.invoke_async(&mut *connection).await, connection)
    }

    async fn connect_if_available(&self) -> Result<Connection, RedisClientError> {
        if self.0.is_unavailable.load(Ordering::Relaxed) {
            return Err(RedisClientError::away());
        }
        self.connect().await
    }

    async fn connect(&self) -> Result<Connection, RedisClientError> {
        match timeout(COMMAND_TIMEOUT, self.0.pool.get()).await {
            Ok(connection) => connection.map_err(|error| self.mark_unavailable(error)),
            Err(_) => Err(self.mark_unavailable("no answer in time")),
        }
    }

    fn discard_connection_on_error<T>(
        &self,
        answer: RedisResult<T>,
        connection: Connection,
    ) -> Result<T, RedisClientError> {
        answer.map_err(|error| {
            drop(Connection::take(connection));
            self.mark_unavailable(error)
        })
    }

    /// Marks Redis as unavailable and wakes the monitor. It also drops the idle connections,
    /// because after a failover they all lead to the demoted server.
    fn mark_unavailable(&self, error: impl Display) -> RedisClientError {
        self.0.is_unavailable.store(true, Ordering::Relaxed);
        self.0.pool.retain(|_, _| false);
        self.0.failed.notify_one();
        RedisClientError(error.to_string())
    }
}

fn milliseconds(span: Duration) -> u64 {
    (span.as_millis() as u64).max(1)
}

//! Connections to Redis. The library's own pool pings before every use, which doubles each round
//! trip.

use std::time::Duration;

use deadpool::managed::{self, Manager, Metrics, QueueMode, RecycleResult};
use redis::aio::MultiplexedConnection;
use redis::io::tcp::TcpSettings;
use redis::{AsyncConnectionConfig, IntoConnectionInfo, RedisError};

use super::COMMAND_TIMEOUT;
use crate::Endpoints;

const MAX_CONNECTIONS: usize = 16;
/// A connection that has been idle this long is pinged before use, since the server may have
/// restarted.
const PING_AFTER_IDLE: Duration = Duration::from_millis(100);

pub(super) type Pool = managed::Pool<Connector>;
pub(super) type Connection = managed::Object<Connector>;

pub(super) struct Connector(deadpool_redis::Manager);

impl Manager for Connector {
    type Type = MultiplexedConnection;
    type Error = RedisError;

    async fn create(&self) -> Result<Self::Type, RedisError> {
        // Unboxed, its 7 KB would be part of every task that ever speaks to Redis.
        Box::pin(self.0.create()).await
    }

    async fn recycle(
        &self,
        connection: &mut Self::Type,
        metrics: &Metrics,
    ) -> RecycleResult<RedisError> {
        if metrics.last_used() < PING_AFTER_IDLE {
            Ok(())
        } else {
            Box::pin(self.0.recycle(connection, metrics)).await
        }
    }
}

pub(super) fn open(endpoints: &Endpoints) -> Option<Pool> {
    let mut info = endpoints.redis_url.as_str().into_connection_info().ok()?;
    if let Some(roots) = endpoints
        .trusted_roots
        .clone()
        .filter(|_| endpoints.redis_url.starts_with("rediss:"))
    {
        let certificates = redis::TlsCertificates {
            client_tls: None,
            root_cert: Some(roots.into_bytes()),
        };
        info = redis::Client::build_with_tls(info, certificates)
            .ok()?
            .get_connection_info()
            .clone();
    }
    let info = info.set_tcp_settings(TcpSettings::default().set_nodelay(true));
    let config = AsyncConnectionConfig::new()
        .set_response_timeout(Some(COMMAND_TIMEOUT))
        .set_connection_timeout(Some(COMMAND_TIMEOUT));
    let connector = Connector(deadpool_redis::Manager::new_with_config(info, config).ok()?);
    Pool::builder(connector)
        .max_size(MAX_CONNECTIONS)
        .queue_mode(QueueMode::Lifo)
        .build()
        .ok()
}

//! All use of RabbitMQ.
//!
//! Publishing and consuming never share a connection: a broker that is short of memory stops
//! reading from publishers, and would stop reading their acknowledgements too.

mod connection;
mod consumer;
pub mod dead_letters;
mod declare;
mod high_water_mark;
mod message;
mod publisher;
mod read_limit;
pub mod stream;
pub mod work;

use std::sync::Arc;
use std::time::Duration;

use lapin::tcp::OwnedTLSConfig;
use lapin::types::AMQPValue;
use lapin::uri::AMQPUri;
use lapin::{Connection, ConnectionProperties};
use toolbus_schemas::topology::Topology;

use self::read_limit::ReadAheadLimiter;
use crate::telemetry::traces;
use crate::{BadSetting, Endpoints};

pub use connection::BrokerConnection;
pub use consumer::QueueConsumer;
pub use high_water_mark::HighWaterMark;
pub use lapin::message::Delivery;
pub use message::{Message, ReplyTo};
pub use publisher::Publisher;

/// How long the broker has to answer any operation.
const BROKER_TIMEOUT: Duration = Duration::from_secs(10);
/// A silent connection is closed after two heartbeat intervals. The URL's `heartbeat` parameter
/// overrides this.
const HEARTBEAT_SECONDS: u16 = 5;

#[derive(Debug, thiserror::Error)]
pub enum BusError {
    #[error("RabbitMQ: {0}")]
    Broker(lapin::Error),
    #[error("RabbitMQ did not answer in time")]
    TimedOut,
    #[error("RabbitMQ has blocked publishing: it is short of memory or disk")]
    Blocked,
    #[error("RabbitMQ closed the connection or cancelled the consumer")]
    Closed,
}

impl From<lapin::Error> for BusError {
    fn from(error: lapin::Error) -> Self {
        Self::Broker(error)
    }
}

async fn with_broker_timeout<T>(
    operation: impl Future<Output = lapin::Result<T>>,
) -> Result<T, BusError> {
    Ok(tokio::time::timeout(BROKER_TIMEOUT, operation)
        .await
        .map_err(|_| BusError::TimedOut)??)
}

/// Acknowledges one delivery, and ignores a failure: the message is then redelivered, and every
/// handler is safe to repeat.
pub async fn ack(delivery: &Delivery) {
    let _ = with_broker_timeout(
        delivery
            .acker
            .ack(lapin::options::BasicAckOptions::default()),
    )
    .await;
}

/// Returns the trace context in a delivery's headers, if it is valid.
pub fn traceparent(delivery: &Delivery) -> Option<traces::TraceParent> {
    let header = match delivery
        .properties
        .headers()
        .as_ref()?
        .inner()
        .get(traces::HEADER)?
    {
        AMQPValue::LongString(text) => text.as_bytes(),
        AMQPValue::ShortString(text) => text.as_str().as_bytes(),
        AMQPValue::ByteArray(bytes) => bytes.as_slice(),
        _ => return None,
    };
    traces::TraceParent::parse(std::str::from_utf8(header).ok()?)
}

/// Returns how many times a quorum queue has delivered this message before.
pub fn delivery_count(delivery: &Delivery) -> i64 {
    let headers = delivery.properties.headers().as_ref();
    headers
        .and_then(|headers| headers.inner().get("x-delivery-count")?.as_long_long_int())
        .unwrap_or(0)
}

/// The broker's address, and the names of our exchanges and queues.
#[derive(Clone)]
pub struct Broker(Arc<BrokerConfig>);

struct BrokerConfig {
    uri: AMQPUri,
    trusted_roots: Option<String>,
    topology: Topology,
}

impl Broker {
    pub fn new(endpoints: &Endpoints) -> Result<Self, BadSetting> {
        let mut uri: AMQPUri = endpoints.amqp_url.parse().map_err(|_| BadSetting {
            variable: "AMQP_URL",
            problem: "must look like amqp://USER:PASSWORD@HOST:5672/VHOST".to_owned(),
        })?;
        uri.query.heartbeat.get_or_insert(HEARTBEAT_SECONDS);
        // Most clients read a bare trailing slash as the default virtual host.
        if uri.vhost.is_empty() {
            uri.vhost = "/".to_owned();
        }
        let trusted_roots = endpoints.trusted_roots.clone();
        let topology = endpoints.topology.clone();
        Ok(Self(Arc::new(BrokerConfig {
            uri,
            trusted_roots,
            topology,
        })))
    }

    pub fn topology(&self) -> &Topology {
        &self.0.topology
    }

    /// Opens a connection without declaring the topology. The broker's management tools list it
    /// under `purpose`.
    pub async fn connect(&self, purpose: &str) -> Result<Connection, BusError> {
        self.connect_with_limiter(&ReadAheadLimiter::default(), purpose)
            .await
    }

    async fn connect_with_limiter(
        &self,
        limiter: &ReadAheadLimiter,
        purpose: &str,
    ) -> Result<Connection, BusError> {
        let properties = ConnectionProperties::default()
            .with_connection_name(format!("toolbus {purpose}").into());
        let tls = OwnedTLSConfig {
            identity: None,
            cert_chain: self.0.trusted_roots.clone(),
        };
        with_broker_timeout(Connection::connect_uri_with_config(
            self.0.uri.clone(),
            properties,
            tls,
            limiter.runtime(),
        ))
        .await
    }
}

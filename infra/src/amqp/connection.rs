//! A connection to RabbitMQ, and the loop that reconnects a consumer after a failure.

use std::time::{Duration, Instant};

use lapin::options::{BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Connection};
use tokio_util::sync::CancellationToken;

use super::read_limit::ReadAheadLimiter;
use super::{Broker, BusError, QueueConsumer, declare, with_broker_timeout};
use crate::health::HealthCheck;
use crate::{Infra, ReconnectBackoff};

/// A process that cannot reach PostgreSQL keeps its deliveries for this long, and then returns them
/// for a healthier process to take.
const DATABASE_OUTAGE_GRACE: Duration = Duration::from_secs(5);
/// A connection that lasted this long resets the reconnect backoff.
const STABLE_CONNECTION_AGE: Duration = Duration::from_secs(2);
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

impl Infra {
    /// Runs `consume` on a new connection after every failure, until `stop` is cancelled.
    ///
    /// Nothing is consumed while PostgreSQL is unavailable, so an outage costs a message one
    /// delivery at most. `consume` must pass `check` once it is listening, and may return `Ok` only
    /// because of `stop`.
    pub async fn run_consumer_loop<F>(
        &self,
        check: &HealthCheck,
        stop: &CancellationToken,
        consume: impl Fn(BrokerConnection) -> F,
    ) where
        F: Future<Output = Result<(), BusError>>,
    {
        let mut backoff = ReconnectBackoff::default();
        let connect = async || {
            self.store.until_up().await;
            BrokerConnection::open(&self.broker, check.name()).await
        };
        while let Some(opened) = stop.run_until_cancelled(connect()).await {
            let began = Instant::now();
            match opened {
                Err(error) => check.fail(error),
                Ok(connection) => {
                    tokio::select! {
                        ended = consume(connection.clone()) => {
                            if let Err(error) = ended {
                                check.fail(error);
                            }
                        }
                        () = self.store.until_down_for(DATABASE_OUTAGE_GRACE) => {
                            check.fail("paused until PostgreSQL can be used");
                        }
                    }
                    connection.close().await;
                    if began.elapsed() > STABLE_CONNECTION_AGE {
                        backoff = ReconnectBackoff::default();
                    }
                }
            }
            stop.run_until_cancelled(backoff.wait()).await;
        }
        check.mark_shutting_down();
    }
}

/// One connection with the topology declared. Closing it requeues every delivery that has not been
/// acknowledged.
#[derive(Clone)]
pub struct BrokerConnection {
    connection: std::sync::Arc<Connection>,
    limiter: ReadAheadLimiter,
    broker: Broker,
}

impl BrokerConnection {
    pub async fn open(broker: &Broker, purpose: &str) -> Result<Self, BusError> {
        let limiter = ReadAheadLimiter::default();
        let opened = Self {
            connection: broker.connect_with_limiter(&limiter, purpose).await?.into(),
            limiter,
            broker: broker.clone(),
        };
        opened.declare_base_topology().await?;
        Ok(opened)
    }

    pub(super) async fn declare_base_topology(&self) -> Result<(), BusError> {
        declare::base_topology(&self.channel().await?, self.broker.topology()).await
    }

    pub async fn declare_pool(&self, pool: &str) -> Result<(), BusError> {
        declare::pool_queues(&self.channel().await?, self.broker.topology(), pool).await
    }

    /// Consumes `queue`, with at most `prefetch` unacknowledged messages at a time.
    pub async fn consume(&self, queue: &str, prefetch: u16) -> Result<QueueConsumer, BusError> {
        let channel = self.channel().await?;
        with_broker_timeout(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
        QueueConsumer::new(channel, queue, BasicConsumeOptions::default(), None).await
    }

    /// Like [`Self::consume`], but reads only a few MiB ahead, however large the messages are. The
    /// limit applies to the socket, so this connection must serve nothing else.
    pub async fn consume_with_byte_limit(
        &self,
        queue: &str,
        prefetch: u16,
    ) -> Result<QueueConsumer, BusError> {
        let channel = self.channel().await?;
        with_broker_timeout(channel.basic_qos(prefetch, BasicQosOptions::default())).await?;
        QueueConsumer::new(
            channel,
            queue,
            BasicConsumeOptions::default(),
            Some(self.limiter.clone()),
        )
        .await
    }

    /// Declares and consumes an exclusive queue, which is deleted with this connection. Its
    /// messages need no acknowledgement. The read-ahead limit applies, so this connection must
    /// serve nothing else.
    pub async fn consume_exclusive(&self, queue: &str) -> Result<QueueConsumer, BusError> {
        let channel = self.channel().await?;
        let options = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        with_broker_timeout(channel.queue_declare(queue.into(), options, FieldTable::default()))
            .await?;
        QueueConsumer::new(
            channel,
            queue,
            BasicConsumeOptions {
                no_ack: true,
                ..Default::default()
            },
            Some(self.limiter.clone()),
        )
        .await
    }

    /// Declares an exclusive queue for the work messages with routing key `key`, and returns its
    /// name. The name is new each time, because the broker may still hold the previous connection's
    /// queue.
    pub async fn declare_exclusive_work_queue(&self, key: &str) -> Result<String, BusError> {
        let channel = self.channel().await?;
        let options = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        let queue = format!("{key}.{}", uuid::Uuid::new_v4().simple());
        with_broker_timeout(channel.queue_declare(
            queue.as_str().into(),
            options,
            FieldTable::default(),
        ))
        .await?;
        declare::bind(
            &channel,
            &queue,
            &self.broker.topology().work_exchange(),
            key,
        )
        .await
        .map(|()| queue)
    }

    pub(super) async fn channel(&self) -> Result<Channel, BusError> {
        with_broker_timeout(self.connection.create_channel()).await
    }

    pub fn is_open(&self) -> bool {
        self.connection.status().connected()
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.connection.status().blocked()
    }

    pub async fn close(&self) {
        // A dead connection cannot complete the close handshake, and the broker drops it by itself.
        let _ =
            tokio::time::timeout(CLOSE_TIMEOUT, self.connection.close(200, "closing".into())).await;
    }
}

//! The process's one publishing connection. Every publish is confirmed, and has a timeout.

use std::collections::HashSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::future::try_join_all;
use lapin::options::{BasicPublishOptions, ConfirmSelectOptions};
use lapin::{Channel, Confirmation};
use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use super::message::to_short_string;
use super::{Broker, BrokerConnection, BusError, Message, with_broker_timeout};
use crate::ReconnectBackoff;
use crate::health::HealthCheck;

const MAX_REFUSALS: u32 = 5;
const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct Publisher(watch::Sender<Option<Arc<PublishChannels>>>);

struct PublishChannels {
    connection: BrokerConnection,
    plain: Channel,
    /// Mandatory messages have a channel of their own, so that a returned message is never mistaken
    /// for a refused response.
    mandatory: Channel,
    declared_pools: Mutex<HashSet<String>>,
    broken: CancellationToken,
}

impl Publisher {
    /// Publishes the messages, and returns for each whether the broker confirmed it. An unroutable
    /// message counts as confirmed.
    pub async fn publish(&self, messages: &[Message]) -> Result<Vec<bool>, BusError> {
        if messages.is_empty() {
            return Ok(Vec::new());
        }
        self.channels()?.send(messages, false).await
    }

    /// Like [`Self::publish`], but keeps retrying through an outage or a resource alarm. Messages
    /// that keep breaking the channel count as not confirmed.
    pub async fn publish_with_retries(&self, messages: &[Message]) -> Vec<bool> {
        let mut backoff = ReconnectBackoff::default();
        let mut refusals = 0;
        while refusals < MAX_REFUSALS {
            match self.publish(messages).await {
                Ok(confirmations) => return confirmations,
                Err(error) => refusals += u32::from(matches!(error, BusError::Broker(_))),
            }
            backoff.wait().await;
        }
        vec![false; messages.len()]
    }

    /// Like [`Self::publish_mandatory`], but keeps retrying through an outage or a resource alarm.
    /// It gives up after a few refusals.
    pub async fn publish_mandatory_with_retries(&self, messages: &[Message]) -> bool {
        let mut backoff = ReconnectBackoff::default();
        let mut refusals = 0;
        while refusals < MAX_REFUSALS {
            match self.publish_mandatory(&[], messages).await {
                Ok(true) => return true,
                refused => {
                    refusals += u32::from(matches!(refused, Ok(false) | Err(BusError::Broker(_))))
                }
            }
            backoff.wait().await;
        }
        false
    }

    /// Declares the queues of `pools`, publishes the messages, and returns whether every one
    /// reached a queue. If one did not, the topology is declared again.
    pub async fn publish_mandatory(
        &self,
        pools: &[&str],
        messages: &[Message],
    ) -> Result<bool, BusError> {
        let channels = self.channels()?;
        for &pool in pools {
            if !channels.declared_pools.lock().contains(pool) {
                channels.connection.declare_pool(pool).await?;
                channels.declared_pools.lock().insert(pool.to_owned());
            }
        }
        let all_routed = !channels.send(messages, true).await?.contains(&false);
        if !all_routed {
            channels.declared_pools.lock().clear();
            channels.connection.declare_base_topology().await?;
        }
        Ok(all_routed)
    }

    pub fn is_ready(&self) -> bool {
        self.channels().is_ok()
    }

    pub async fn until_connected(&self) {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }

    fn channels(&self) -> Result<Arc<PublishChannels>, BusError> {
        let channels = self.0.borrow().clone().ok_or(BusError::Closed)?;
        if channels.connection.is_blocked() {
            Err(BusError::Blocked)
        } else {
            Ok(channels)
        }
    }

    /// Keeps the publishing connection open, reconnecting after every failure.
    pub async fn run_connection_loop(self, broker: Broker, check: HealthCheck) -> Infallible {
        let mut backoff = ReconnectBackoff::default();
        loop {
            match PublishChannels::open(&broker).await {
                Err(error) => check.fail(error),
                Ok(channels) => {
                    backoff = ReconnectBackoff::default();
                    self.0.send_replace(Some(Arc::clone(&channels)));
                    while channels.is_open() {
                        if channels.connection.is_blocked() {
                            check.fail(BusError::Blocked)
                        } else {
                            check.pass()
                        }
                        channels
                            .broken
                            .run_until_cancelled(tokio::time::sleep(STATUS_POLL_INTERVAL))
                            .await;
                    }
                    self.0.send_replace(None);
                    check.fail(BusError::Closed);
                    channels.connection.close().await;
                }
            }
            backoff.wait().await;
        }
    }
}

impl PublishChannels {
    async fn open(broker: &Broker) -> Result<Arc<Self>, BusError> {
        let connection = BrokerConnection::open(broker, "publishing").await?;
        let plain = connection.channel().await?;
        let mandatory = connection.channel().await?;
        for channel in [&plain, &mandatory] {
            with_broker_timeout(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        }
        Ok(Arc::new(Self {
            connection,
            plain,
            mandatory,
            declared_pools: Mutex::default(),
            broken: CancellationToken::new(),
        }))
    }

    fn is_open(&self) -> bool {
        !self.broken.is_cancelled()
            && self.plain.status().connected()
            && self.mandatory.status().connected()
    }

    async fn send(&self, messages: &[Message], mandatory: bool) -> Result<Vec<bool>, BusError> {
        let channel = if mandatory {
            &self.mandatory
        } else {
            &self.plain
        };
        let options = BasicPublishOptions {
            mandatory,
            immediate: false,
        };
        let confirmed = try_join_all(messages.iter().map(|message| async move {
            let (Some(exchange), Some(key)) = (
                to_short_string(&message.exchange),
                to_short_string(&message.routing_key),
            ) else {
                return Ok(false);
            };
            let sent = channel
                .basic_publish(
                    exchange,
                    key,
                    options,
                    &message.body,
                    message.properties.clone(),
                )
                .await?;
            Ok(matches!(sent.await?, Confirmation::Ack(None)))
        }));
        let confirmations = with_broker_timeout(confirmed).await;
        // A blocked connection recovers by itself, and a new one would be blocked as well.
        if confirmations.is_err() && !self.connection.is_blocked() {
            self.broken.cancel();
        }
        confirmations
    }
}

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

use super::message::short;
use super::{Broker, BusError, Link, Message, in_time};
use crate::Pacer;
use crate::health::Check;

const REFUSALS_BORNE: u32 = 5;
const LOOK_EVERY: Duration = Duration::from_millis(250);

#[derive(Clone, Default)]
pub struct Publisher(watch::Sender<Option<Arc<Outlet>>>);

struct Outlet {
    link: Link,
    plain: Channel,
    /// Mandatory messages have a channel of their own, so that a returned message is never mistaken for a refused response.
    mandatory: Channel,
    declared_pools: Mutex<HashSet<String>>,
    broken: CancellationToken,
}

impl Publisher {
    /// Publishes the messages, and returns for each whether the broker confirmed it. An unroutable message counts as confirmed.
    pub async fn publish(&self, messages: &[Message]) -> Result<Vec<bool>, BusError> {
        if messages.is_empty() {
            return Ok(Vec::new());
        }
        self.outlet()?.send(messages, false).await
    }

    /// Like [`Self::publish`], but keeps retrying through an outage or a resource alarm. Messages that keep breaking the channel count as not confirmed.
    pub async fn publish_patiently(&self, messages: &[Message]) -> Vec<bool> {
        let (mut pacer, mut refusals) = (Pacer::default(), 0);
        while refusals < REFUSALS_BORNE {
            match self.publish(messages).await {
                Ok(taken) => return taken,
                Err(error) => refusals += u32::from(matches!(error, BusError::Broker(_))),
            }
            pacer.pause().await;
        }
        vec![false; messages.len()]
    }

    /// Like [`Self::publish_mandatory`], but keeps retrying through an outage or a resource alarm. It gives up after a few refusals.
    pub async fn deliver_patiently(&self, messages: &[Message]) -> bool {
        let (mut pacer, mut refusals) = (Pacer::default(), 0);
        while refusals < REFUSALS_BORNE {
            match self.deliver(&[], messages).await {
                Ok(true) => return true,
                refused => refusals += u32::from(matches!(refused, Ok(false) | Err(BusError::Broker(_)))),
            }
            pacer.pause().await;
        }
        false
    }

    /// Declares the queues of `pools`, publishes the messages, and returns whether every one reached a queue. If one did not, the topology is declared again.
    pub async fn deliver(&self, pools: &[&str], messages: &[Message]) -> Result<bool, BusError> {
        let outlet = self.outlet()?;
        for &pool in pools {
            if !outlet.declared_pools.lock().contains(pool) {
                outlet.link.declare_pool(pool).await?;
                outlet.declared_pools.lock().insert(pool.to_owned());
            }
        }
        let all_taken = !outlet.send(messages, true).await?.contains(&false);
        if !all_taken {
            outlet.declared_pools.lock().clear();
            outlet.link.declare_base().await?;
        }
        Ok(all_taken)
    }

    pub fn is_ready(&self) -> bool {
        self.outlet().is_ok()
    }

    pub async fn until_connected(&self) {
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
    }

    fn outlet(&self) -> Result<Arc<Outlet>, BusError> {
        let outlet = self.0.borrow().clone().ok_or(BusError::Closed)?;
        if outlet.link.is_blocked() { Err(BusError::Blocked) } else { Ok(outlet) }
    }

    /// Keeps the publishing connection open, reconnecting after every failure.
    pub async fn maintain(self, broker: Broker, check: Check) -> Infallible {
        let mut pacer = Pacer::default();
        loop {
            match Outlet::open(&broker).await {
                Err(error) => check.fail(error),
                Ok(outlet) => {
                    pacer = Pacer::default();
                    self.0.send_replace(Some(Arc::clone(&outlet)));
                    while outlet.is_open() {
                        if outlet.link.is_blocked() {
                            check.fail(BusError::Blocked)
                        } else {
                            check.pass()
                        }
                        outlet.broken.run_until_cancelled(tokio::time::sleep(LOOK_EVERY)).await;
                    }
                    self.0.send_replace(None);
                    check.fail(BusError::Closed);
                    outlet.link.close().await;
                }
            }
            pacer.pause().await;
        }
    }
}

impl Outlet {
    async fn open(broker: &Broker) -> Result<Arc<Self>, BusError> {
        let link = Link::open(broker, "publishing").await?;
        let (plain, mandatory) = (link.channel().await?, link.channel().await?);
        for channel in [&plain, &mandatory] {
            in_time(channel.confirm_select(ConfirmSelectOptions::default())).await?;
        }
        Ok(Arc::new(Self {
            link,
            plain,
            mandatory,
            declared_pools: Mutex::default(),
            broken: CancellationToken::new(),
        }))
    }

    fn is_open(&self) -> bool {
        !self.broken.is_cancelled() && self.plain.status().connected() && self.mandatory.status().connected()
    }

    async fn send(&self, messages: &[Message], mandatory: bool) -> Result<Vec<bool>, BusError> {
        let channel = if mandatory { &self.mandatory } else { &self.plain };
        let options = BasicPublishOptions { mandatory, immediate: false };
        let confirmed = try_join_all(messages.iter().map(|message| async move {
            let (Some(exchange), Some(key)) = (short(&message.exchange), short(&message.key)) else { return Ok(false) };
            let sent = channel.basic_publish(exchange, key, options, &message.body, message.properties.clone()).await?;
            Ok(matches!(sent.await?, Confirmation::Ack(None)))
        }));
        let taken = in_time(confirmed).await;
        // A blocked connection recovers by itself, and a new one would be blocked as well.
        if taken.is_err() && !self.link.is_blocked() {
            self.broken.cancel();
        }
        taken
    }
}

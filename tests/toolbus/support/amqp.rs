//! A plain AMQP client, for tests that use the broker as an outside program would.

use std::sync::Arc;

use futures::StreamExt;
use lapin::message::Delivery;
use lapin::options::{BasicConsumeOptions, QueueDeclareOptions};
use lapin::types::FieldTable;
use lapin::{BasicProperties, Channel, Connection};
use parking_lot::Mutex;
use serde_json::Value;
use toolbus_client::{Response, Topology};

use super::eventually;

pub struct Amqp {
    pub url: String,
    requests_exchange: String,
}

/// Records every message that reaches its own exclusive queue.
pub struct QueueRecorder {
    pub queue: String,
    channel: Channel,
    deliveries: Arc<Mutex<Vec<Delivery>>>,
}

impl Amqp {
    pub fn new(url: &str, topology: &Topology) -> Self {
        Self {
            url: url.to_owned(),
            requests_exchange: topology.requests_exchange.clone(),
        }
    }

    /// Opens a channel with publisher confirms, on a new connection.
    pub async fn channel(&self) -> Channel {
        let channel = Connection::connect(&self.url, Default::default())
            .await
            .unwrap()
            .create_channel()
            .await
            .unwrap();
        channel.confirm_select(Default::default()).await.unwrap();
        channel
    }

    /// Declares a queue to use as `reply_to`, and records what reaches it.
    pub async fn reply_queue(&self) -> QueueRecorder {
        let channel = self.channel().await;
        let exclusive = QueueDeclareOptions {
            exclusive: true,
            ..Default::default()
        };
        let queue = channel
            .queue_declare("".into(), exclusive, FieldTable::default())
            .await
            .unwrap()
            .name()
            .clone();
        let no_ack = BasicConsumeOptions {
            no_ack: true,
            ..Default::default()
        };
        let mut consumer = channel
            .basic_consume(queue.clone(), "".into(), no_ack, FieldTable::default())
            .await
            .unwrap();
        let deliveries = Arc::new(Mutex::new(Vec::new()));
        let kept = Arc::clone(&deliveries);
        tokio::spawn(async move {
            while let Some(Ok(delivery)) = consumer.next().await {
                kept.lock().push(delivery);
            }
        });
        QueueRecorder {
            queue: queue.to_string(),
            channel,
            deliveries,
        }
    }

    pub async fn record_exchange(&self, exchange: &str, key: &str) -> QueueRecorder {
        let recorder = self.reply_queue().await;
        let queue = recorder.queue.as_str().into();
        recorder
            .channel
            .queue_bind(
                queue,
                exchange.into(),
                key.into(),
                Default::default(),
                FieldTable::default(),
            )
            .await
            .unwrap();
        recorder
    }

    pub async fn publish(&self, key: &str, body: impl ToString, properties: BasicProperties) {
        self.publish_to(
            &self.requests_exchange,
            key,
            body.to_string().as_bytes(),
            properties,
        )
        .await;
    }

    pub async fn publish_to(
        &self,
        exchange: &str,
        key: &str,
        body: &[u8],
        properties: BasicProperties,
    ) {
        let channel = self.channel().await;
        let sent = channel
            .basic_publish(
                exchange.into(),
                key.into(),
                Default::default(),
                body,
                properties,
            )
            .await;
        assert!(sent.unwrap().await.unwrap().is_ack());
    }

    /// Publishes a raw body, and waits for the response.
    pub async fn request(&self, key: &str, body: impl ToString) -> Response {
        let inbox = self.reply_queue().await;
        self.publish(key, body, inbox.reply_properties()).await;
        inbox.responses(1).await.remove(0)
    }

    /// Returns the number of a queue's waiting messages and of its consumers. Both are 0 if it does
    /// not exist.
    pub async fn message_and_consumer_counts(&self, queue: &str) -> (u32, u32) {
        let passive = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let found = self
            .channel()
            .await
            .queue_declare(queue.into(), passive, FieldTable::default())
            .await;
        found.map_or((0, 0), |queue| {
            (queue.message_count(), queue.consumer_count())
        })
    }
}

impl QueueRecorder {
    pub fn reply_properties(&self) -> BasicProperties {
        BasicProperties::default().with_reply_to(self.queue.as_str().into())
    }

    /// Waits for at least `count` messages, and returns the properties and the body of each.
    pub async fn messages(&self, count: usize) -> Vec<(BasicProperties, String)> {
        eventually(&format!("{count} messages arrive"), async || {
            self.deliveries.lock().len() >= count
        })
        .await;
        let read = |delivery: &Delivery| {
            (
                delivery.properties.clone(),
                String::from_utf8_lossy(&delivery.data).into_owned(),
            )
        };
        self.deliveries.lock().iter().map(read).collect()
    }

    pub async fn responses(&self, count: usize) -> Vec<Response> {
        self.messages(count)
            .await
            .iter()
            .map(|(_, body)| serde_json::from_str(body).unwrap())
            .collect()
    }

    /// Returns the events received so far, without duplicates.
    pub fn distinct_events(&self) -> Vec<Value> {
        let mut events: Vec<Value> = Vec::new();
        for event in self
            .deliveries
            .lock()
            .iter()
            .map(|delivery| serde_json::from_slice(&delivery.data).unwrap())
        {
            if !events.contains(&event) {
                events.push(event);
            }
        }
        events
    }

    pub async fn wait_for_event(&self, kind: &str, id: &str) -> Value {
        let find = || {
            self.distinct_events()
                .into_iter()
                .find(|event| event["type"] == kind && event["data"]["invocation_id"] == id)
        };
        eventually(&format!("{kind} of {id}"), async || find().is_some()).await;
        find().unwrap()
    }

    /// Waits for a call's events, and asserts that their kinds are `expected`, in any order. A kind
    /// is the last part of an event's type, such as `started`.
    pub async fn assert_event_kinds(&self, id: &str, expected: &[&str]) {
        let kinds = || {
            let own = self
                .distinct_events()
                .into_iter()
                .filter(|event| event["data"]["invocation_id"] == id);
            let mut kinds: Vec<_> = own
                .map(|event| {
                    event["type"]
                        .as_str()
                        .unwrap()
                        .rsplit('.')
                        .next()
                        .unwrap()
                        .to_owned()
                })
                .collect();
            kinds.sort();
            kinds
        };
        eventually(&format!("the events of {id}"), async || {
            kinds().len() >= expected.len()
        })
        .await;
        let mut expected = expected.to_vec();
        expected.sort_unstable();
        assert_eq!(kinds(), expected, "the events of {id}");
    }
}

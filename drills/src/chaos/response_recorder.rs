//! Records every response and final event. It reads them through its own durable queue, as a
//! careful caller would.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use lapin::options::{BasicAckOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Connection};
use parking_lot::Mutex;
use tokio::task::JoinSet;
use toolbus_schemas::topology::{RESPONSE_KEY, Topology};
use toolbus_schemas::{Code, Event, Response, Status, event};

const QUEUE: &str = "chaos.witness";
/// How long to keep listening after the last response. It is long enough for the coordinator to
/// republish an outcome that it did not mark as published.
pub(super) const LATE_DUPLICATE_WAIT: Duration = Duration::from_secs(6);

/// The responses and events that were received for one call.
#[derive(Clone, Default)]
pub(super) struct ObservedCall {
    pub sent_at: Option<Instant>,
    pub answered_at: Option<Instant>,
    /// Each distinct outcome that a response or a final event reported, as a status and an optional
    /// error code.
    pub outcomes: BTreeSet<(&'static str, Option<String>)>,
    pub results: BTreeSet<String>,
    pub final_event_ids: BTreeSet<String>,
    /// For a workflow, the error codes of its failed steps.
    pub step_errors: Vec<Code>,
    /// The message of the response's error, which is empty if there was none.
    pub error_message: String,
    /// How often the tool was started, according to the response.
    pub attempts: u32,
}

impl ObservedCall {
    pub(super) fn is_complete(&self) -> bool {
        self.answered_at.is_some() && !self.final_event_ids.is_empty()
    }

    pub(super) fn has_two_outcomes(&self) -> bool {
        self.outcomes.len() > 1 || self.results.len() > 1 || self.final_event_ids.len() > 1
    }

    pub(super) fn ended_as(&self, status: Status, code: Option<Code>) -> bool {
        self.outcomes
            .contains(&(status.as_str(), code.map(String::from)))
    }
}

#[derive(Default)]
pub(super) struct Observations {
    pub calls: Vec<ObservedCall>,
    pub answered: usize,
}

pub(super) struct ResponseRecorder {
    pub observations: Arc<Mutex<Observations>>,
    _reader: JoinSet<()>,
}

impl ResponseRecorder {
    pub(super) async fn start(amqp_url: &str, calls: usize) -> anyhow::Result<Self> {
        let channel = open_channel(amqp_url).await?;
        let topology = Topology::default();
        let mut arguments = FieldTable::default();
        arguments.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("quorum".into()),
        );
        channel
            .queue_declare(
                QUEUE.into(),
                QueueDeclareOptions {
                    durable: true,
                    ..Default::default()
                },
                arguments,
            )
            .await?;
        let responses = &topology.responses_exchange;
        let events = &topology.events_exchange;
        for (exchange, key) in [
            (responses, RESPONSE_KEY),
            (events, event::COMPLETED),
            (events, event::FAILED),
        ] {
            channel
                .queue_bind(
                    QUEUE.into(),
                    exchange.as_str().into(),
                    key.into(),
                    Default::default(),
                    FieldTable::default(),
                )
                .await?;
        }
        let observations = Arc::new(Mutex::new(Observations {
            calls: vec![ObservedCall::default(); calls],
            answered: 0,
        }));
        let mut reader = JoinSet::new();
        let url = amqp_url.to_owned();
        let kept = Arc::clone(&observations);
        reader.spawn(async move {
            // Consuming fails whenever the broker is killed, so reconnect.
            while consume(&url, &kept).await.is_err() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
        });
        Ok(Self {
            observations,
            _reader: reader,
        })
    }
}

pub(super) async fn open_channel(amqp_url: &str) -> anyhow::Result<Channel> {
    let connect = async {
        Connection::connect(amqp_url, Default::default())
            .await?
            .create_channel()
            .await
    };
    Ok(tokio::time::timeout(Duration::from_secs(10), connect).await??)
}

async fn consume(amqp_url: &str, observations: &Mutex<Observations>) -> anyhow::Result<()> {
    let channel = open_channel(amqp_url).await?;
    channel.basic_qos(1000, Default::default()).await?;
    let mut batches = channel
        .basic_consume(
            QUEUE.into(),
            "".into(),
            Default::default(),
            FieldTable::default(),
        )
        .await?
        .ready_chunks(500);
    while let Some(batch) = batches.next().await {
        let mut last_tag = 0;
        for delivery in batch {
            let delivery = delivery?;
            // A message that cannot be parsed counts as never having arrived.
            observations
                .lock()
                .record(delivery.routing_key.as_str(), &delivery.data);
            last_tag = delivery.delivery_tag;
        }
        channel
            .basic_ack(last_tag, BasicAckOptions { multiple: true })
            .await?;
    }
    anyhow::bail!("the consumer ended")
}

impl Observations {
    fn record(&mut self, key: &str, body: &[u8]) -> Option<()> {
        if key == RESPONSE_KEY {
            let response: Response = serde_json::from_slice(body).ok()?;
            let observed = self
                .calls
                .get_mut(response.invocation_id?.parse::<usize>().ok()?)?;
            self.answered += usize::from(observed.answered_at.is_none());
            observed.answered_at.get_or_insert_with(Instant::now);
            observed.attempts = response.attempts;
            if let Some(error) = &response.error {
                observed.error_message.clone_from(&error.message);
            }
            observed.outcomes.insert((
                response.status.as_str(),
                response.error.map(|error| error.code.into()),
            ));
            observed.step_errors = response
                .steps
                .values()
                .filter_map(|step| step.error_code)
                .collect();
            observed
                .results
                .extend(response.result.map(|result| result.as_str().to_owned()));
        } else {
            let Event { id, data, .. } = serde_json::from_slice(body).ok()?;
            let observed = self
                .calls
                .get_mut(data.invocation_id.parse::<usize>().ok()?)?;
            observed.outcomes.insert((
                data.status.as_str(),
                data.error.map(|error| error.code.into()),
            ));
            observed.final_event_ids.insert(id);
        }
        Some(())
    }
}

//! A bare relay, as the baseline for benchmarks. It does the least that the broker must do for a
//! durable call: two hops through quorum queues with confirms, then two events and a response. It
//! batches as toolbus does, but has no authentication, validation or database.

use futures::future::try_join_all;
use futures::{StreamExt, TryStreamExt};
use lapin::options::{BasicAckOptions, ExchangeDeclareOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{BasicProperties, Channel, ExchangeKind};
use tokio::task::JoinSet;
use toolbus_infra::Endpoints;
use toolbus_infra::amqp::{Broker, Delivery};
use toolbus_schemas::event::{self, EventData};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::topology::{REQUEST_KEY, Topology};
use toolbus_schemas::{Event, Json, Outcome, Request, Response, Status};
use uuid::Uuid;

const PREFETCH: u16 = 512;
const BATCH_SIZE: usize = 256;
const BATCH_CONCURRENCY: usize = 2;
/// The broker deletes a queue that has been unused for this long, which cleans up after a relay
/// that was killed.
const QUEUE_EXPIRY_MS: i32 = 60_000;

pub(super) struct Relay {
    pub topology: Topology,
    channel: Channel,
    hops: JoinSet<anyhow::Result<()>>,
}

/// An exchange, a routing key, properties and a body.
type OutgoingMessage = (String, String, BasicProperties, Vec<u8>);

impl Relay {
    pub(super) async fn start(endpoints: &Endpoints) -> anyhow::Result<Self> {
        let topology = Topology::new(&format!(
            "{}.bench-{}",
            endpoints.topology.namespace,
            Uuid::new_v4().simple()
        ));
        let broker = Broker::new(endpoints)?;
        let open = async || anyhow::Ok(broker.connect("bench").await?.create_channel().await?);
        let channel = open().await?;
        for exchange in [&topology.requests_exchange, &topology.events_exchange] {
            let options = ExchangeDeclareOptions {
                durable: true,
                auto_delete: true,
                ..Default::default()
            };
            channel
                .exchange_declare(
                    exchange.as_str().into(),
                    ExchangeKind::Topic,
                    options,
                    FieldTable::default(),
                )
                .await?;
        }
        let [first, second] = queue_names(&topology);
        for queue in [&first, &second] {
            let mut arguments = FieldTable::default();
            arguments.insert(
                "x-queue-type".into(),
                AMQPValue::LongString("quorum".into()),
            );
            arguments.insert("x-expires".into(), QUEUE_EXPIRY_MS.into());
            channel
                .queue_declare(
                    queue.as_str().into(),
                    QueueDeclareOptions {
                        durable: true,
                        ..Default::default()
                    },
                    arguments,
                )
                .await?;
        }
        let queue = first.as_str().into();
        let exchange = topology.requests_exchange.as_str().into();
        channel
            .queue_bind(
                queue,
                exchange,
                REQUEST_KEY.into(),
                Default::default(),
                FieldTable::default(),
            )
            .await?;

        let mut hops = JoinSet::new();
        let onward = second.clone();
        let events = topology.events_exchange.clone();
        let forward = move |request: Delivery| {
            Ok(vec![(
                String::new(),
                onward.clone(),
                request.properties,
                request.data,
            )])
        };
        hops.spawn(run_hop(open().await?, open().await?, first, forward));
        hops.spawn(run_hop(
            open().await?,
            open().await?,
            second,
            move |request| response_and_events(&events, &request),
        ));
        Ok(Self {
            topology,
            channel,
            hops,
        })
    }

    pub(super) async fn remove(mut self) -> anyhow::Result<()> {
        self.hops.shutdown().await;
        for queue in queue_names(&self.topology) {
            self.channel
                .queue_delete(queue.into(), Default::default())
                .await?;
        }
        Ok(())
    }
}

fn queue_names(topology: &Topology) -> [String; 2] {
    [
        topology.requests_queue(),
        topology.work_queue("default", false),
    ]
}

async fn run_hop(
    from: Channel,
    to: Channel,
    queue: String,
    handle: impl Fn(Delivery) -> anyhow::Result<Vec<OutgoingMessage>>,
) -> anyhow::Result<()> {
    to.confirm_select(Default::default()).await?;
    from.basic_qos(PREFETCH, Default::default()).await?;
    let deliveries = from
        .basic_consume(
            queue.into(),
            "".into(),
            Default::default(),
            FieldTable::default(),
        )
        .await?;
    let from = &from;
    let to = &to;
    let handle = &handle;
    let pass_on = |batch: Vec<lapin::Result<Delivery>>| async move {
        let mut last_tag = 0;
        let mut outgoing = Vec::new();
        for delivery in batch {
            let delivery = delivery?;
            last_tag = delivery.delivery_tag;
            outgoing.extend(handle(delivery)?);
        }
        let confirms = outgoing
            .into_iter()
            .map(|(exchange, key, properties, body)| async move {
                to.basic_publish(
                    exchange.into(),
                    key.into(),
                    Default::default(),
                    &body,
                    properties,
                )
                .await?
                .await
            });
        try_join_all(confirms).await?;
        anyhow::Ok(last_tag)
    };
    let confirmed = deliveries
        .ready_chunks(BATCH_SIZE)
        .map(pass_on)
        .buffered(BATCH_CONCURRENCY);
    confirmed
        .try_for_each(|tag| async move {
            Ok(from
                .basic_ack(tag, BasicAckOptions { multiple: true })
                .await?)
        })
        .await
}

fn response_and_events(
    events_exchange: &str,
    delivery: &Delivery,
) -> anyhow::Result<Vec<OutgoingMessage>> {
    let request: Request = serde_json::from_slice(&delivery.data)?;
    let invocation_id = request.invocation_id.unwrap_or_default();
    let persistent = BasicProperties::default().with_delivery_mode(2);
    let event = |kind: &str, status| {
        let data = EventData {
            parent_id: None,
            invocation_id: invocation_id.clone(),
            tenant_id: "relay".to_owned(),
            agent_did: None,
            session_id: None,
            project_id: None,
            tool_id: request.tool_id.clone(),
            tool_version: None,
            attempt: 1,
            status,
            duration_ms: None,
            cached: None,
            error: None,
            retry_in_ms: None,
            progress: None,
        };
        let event = Event::new(
            kind,
            format!("{invocation_id}.{status}"),
            chrono::Utc::now(),
            data,
        );
        (
            events_exchange.to_owned(),
            kind.to_owned(),
            persistent.clone(),
            to_bytes(&event),
        )
    };
    let outcome = Outcome::success(request.parameters.unwrap_or_else(Json::empty_object));
    let response = Response {
        invocation_id: Some(invocation_id.clone()),
        ..Response::new(Some(outcome))
    };
    let reply_to = delivery
        .properties
        .reply_to()
        .clone()
        .unwrap_or_default()
        .to_string();
    let properties = persistent.clone().with_correlation_id(
        delivery
            .properties
            .correlation_id()
            .clone()
            .unwrap_or_default(),
    );
    let reply = (String::new(), reply_to, properties, to_bytes(&response));
    Ok(vec![
        event(event::STARTED, Status::Running),
        reply,
        event(event::COMPLETED, Status::Success),
    ])
}

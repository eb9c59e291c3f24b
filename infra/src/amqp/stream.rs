//! A RabbitMQ stream of one tenant's events.
//!
//! Each reader has its own offset, so a slow reader holds up nobody and any coordinator can resume
//! it. A stream exists only for a tenant that has readers, so other tenants' calls pay nothing for
//! it.

use futures::StreamExt;
use lapin::options::{
    BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions, QueueDeleteOptions,
};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Consumer};
use toolbus_schemas::TenantId;
use toolbus_schemas::topology::{Topology, tenant_key};

use super::{BrokerConnection, BusError, declare, with_broker_timeout};

/// Past this size the oldest events are dropped, a segment at a time.
const MAX_STREAM_BYTES: i64 = 64 << 20;
const SEGMENT_BYTES: i64 = 8 << 20;
const PREFETCH: u16 = 256;
const OFFSET_KEY: &str = "x-stream-offset";

/// Where in the stream a reader begins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum StreamStart {
    Now,
    First,
    At(i64),
}

/// A consumer of one tenant's event stream. Its channel closes when it is dropped.
pub struct StreamReader {
    _channel: Channel,
    consumer: Consumer,
}

impl StreamReader {
    pub async fn open(
        connection: &BrokerConnection,
        topology: &Topology,
        (tenant_id, epoch): (&TenantId, i64),
        start: StreamStart,
    ) -> Result<Self, BusError> {
        let channel = connection.channel().await?;
        let name = topology.event_stream(tenant_id, epoch);
        let mut arguments = FieldTable::default();
        arguments.insert(
            "x-queue-type".into(),
            AMQPValue::LongString("stream".into()),
        );
        arguments.insert(
            "x-max-length-bytes".into(),
            AMQPValue::LongLongInt(MAX_STREAM_BYTES),
        );
        arguments.insert(
            "x-stream-max-segment-size-bytes".into(),
            AMQPValue::LongLongInt(SEGMENT_BYTES),
        );
        with_broker_timeout(channel.queue_declare(
            name.as_str().into(),
            QueueDeclareOptions {
                durable: true,
                ..Default::default()
            },
            arguments,
        ))
        .await?;
        declare::bind(
            &channel,
            &name,
            &topology.events_exchange,
            &tenant_key(tenant_id, "#"),
        )
        .await?;
        with_broker_timeout(channel.basic_qos(PREFETCH, BasicQosOptions::default())).await?;
        let mut consumer_arguments = FieldTable::default();
        consumer_arguments.insert(
            OFFSET_KEY.into(),
            match start {
                StreamStart::Now => AMQPValue::LongString("next".into()),
                StreamStart::First => AMQPValue::LongString("first".into()),
                StreamStart::At(offset) => AMQPValue::LongLongInt(offset),
            },
        );
        let consumer = with_broker_timeout(channel.basic_consume(
            name.as_str().into(),
            "".into(),
            BasicConsumeOptions::default(),
            consumer_arguments,
        ))
        .await?;
        Ok(Self {
            _channel: channel,
            consumer,
        })
    }

    /// Returns the next event's offset and body.
    pub async fn next(&mut self) -> Result<(i64, Vec<u8>), BusError> {
        let delivery = self.consumer.next().await.ok_or(BusError::Closed)??;
        super::ack(&delivery).await;
        let offset = delivery
            .properties
            .headers()
            .as_ref()
            .and_then(|headers| headers.inner().get(OFFSET_KEY)?.as_long_long_int());
        Ok((offset.ok_or(BusError::Closed)?, delivery.data))
    }
}

pub async fn delete(
    connection: &BrokerConnection,
    topology: &Topology,
    (tenant_id, epoch): (&TenantId, i64),
) -> Result<(), BusError> {
    let name = topology.event_stream(tenant_id, epoch);
    with_broker_timeout(
        connection
            .channel()
            .await?
            .queue_delete(name.as_str().into(), QueueDeleteOptions::default()),
    )
    .await
    .map(drop)
}

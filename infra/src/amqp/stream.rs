//! A RabbitMQ stream of one tenant's events.
//!
//! Each reader has its own offset, so a slow reader holds up nobody and any coordinator can resume it. A stream exists only for a tenant that has readers, so other tenants' calls pay nothing for it.

use futures::StreamExt;
use lapin::options::{BasicConsumeOptions, BasicQosOptions, QueueDeclareOptions, QueueDeleteOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, Consumer};
use toolbus_schemas::topology::{Topology, tenant_key};

use super::{BusError, Link, declare, in_time};

/// Past this size the oldest events are dropped, a segment at a time.
const KEPT_BYTES: i64 = 64 << 20;
const SEGMENT_BYTES: i64 = 8 << 20;
const PREFETCH: u16 = 256;
const OFFSET: &str = "x-stream-offset";

/// Where in the stream a reader begins.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Start {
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
        link: &Link,
        topology: &Topology,
        (tenant_id, epoch): (&str, i64),
        start: Start,
    ) -> Result<Self, BusError> {
        let (channel, name) = (link.channel().await?, topology.event_stream(tenant_id, epoch));
        let mut arguments = FieldTable::default();
        arguments.insert("x-queue-type".into(), AMQPValue::LongString("stream".into()));
        arguments.insert("x-max-length-bytes".into(), AMQPValue::LongLongInt(KEPT_BYTES));
        arguments.insert("x-stream-max-segment-size-bytes".into(), AMQPValue::LongLongInt(SEGMENT_BYTES));
        in_time(channel.queue_declare(
            name.as_str().into(),
            QueueDeclareOptions { durable: true, ..Default::default() },
            arguments,
        ))
        .await?;
        declare::bind(&channel, &name, &topology.events_exchange, &tenant_key(tenant_id, "#")).await?;
        in_time(channel.basic_qos(PREFETCH, BasicQosOptions::default())).await?;
        let mut from = FieldTable::default();
        from.insert(
            OFFSET.into(),
            match start {
                Start::Now => AMQPValue::LongString("next".into()),
                Start::First => AMQPValue::LongString("first".into()),
                Start::At(offset) => AMQPValue::LongLongInt(offset),
            },
        );
        let consumer =
            in_time(channel.basic_consume(name.as_str().into(), "".into(), BasicConsumeOptions::default(), from))
                .await?;
        Ok(Self { _channel: channel, consumer })
    }

    /// Returns the next event's offset and body.
    pub async fn next(&mut self) -> Result<(i64, Vec<u8>), BusError> {
        let delivery = self.consumer.next().await.ok_or(BusError::Closed)??;
        super::ack(&delivery).await;
        let offset =
            delivery.properties.headers().as_ref().and_then(|headers| headers.inner().get(OFFSET)?.as_long_long_int());
        Ok((offset.ok_or(BusError::Closed)?, delivery.data))
    }
}

pub async fn delete(link: &Link, topology: &Topology, (tenant_id, epoch): (&str, i64)) -> Result<(), BusError> {
    let name = topology.event_stream(tenant_id, epoch);
    in_time(link.channel().await?.queue_delete(name.as_str().into(), QueueDeleteOptions::default())).await.map(drop)
}

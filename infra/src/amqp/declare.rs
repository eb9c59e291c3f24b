//! Declares exchanges and queues, and never deletes one.
//!
//! No setting affects a queue's arguments, because the broker refuses a declaration that differs from the first.

use lapin::options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, ExchangeKind};
use toolbus_schemas::topology::{CANCEL_KEY, REQUEST_KEY, SANDBOX_REQUEST_KEY, Topology};

use super::high_water_mark::MARKS_KEPT;
use super::{BusError, in_time};

/// After this many deliveries a message moves to the suspects queue, where it is handled on its own and not in a batch.
const DELIVERIES_IN_COMPANY: i32 = 3;
const DELIVERIES_ALONE: i32 = 20;
/// The limit is high because work messages are requeued often. If one is dropped, it is sent again from PostgreSQL.
const WORK_DELIVERIES: i32 = 1000;
/// Listing the dead-letter queue delivers each message, and must never exhaust a message's delivery limit.
const WITHOUT_END: i32 = i32::MAX;
/// Past this size the oldest dead letters are dropped, so that bad input cannot fill the broker's disk.
const DEAD_BYTES: i64 = 1 << 30;

/// Declares everything but the worker pools' queues.
pub(super) async fn base(channel: &Channel, topology: &Topology) -> Result<(), BusError> {
    for name in [&topology.requests_exchange, &topology.responses_exchange, &topology.events_exchange] {
        exchange(channel, name, ExchangeKind::Topic).await?;
    }
    exchange(channel, &topology.work_exchange(), ExchangeKind::Direct).await?;
    // The exchange is a fanout, so that a suspect message keeps the routing key which says what it is.
    let suspects = topology.suspects();
    exchange(channel, &suspects, ExchangeKind::Fanout).await?;

    for name in [topology.dead_queue(), topology.undecodable_queue()] {
        queue(channel, &name, WITHOUT_END, vec![("x-max-length-bytes", AMQPValue::LongLongInt(DEAD_BYTES))]).await?;
    }
    let mut to_undecodable = dead_letter_to("");
    to_undecodable.push(("x-dead-letter-routing-key", text(&topology.undecodable_queue())));
    queue(channel, &suspects, DELIVERIES_ALONE, to_undecodable).await?;
    bind(channel, &suspects, &suspects, "").await?;

    queue(channel, &topology.marks_queue(), WITHOUT_END, vec![("x-max-length", AMQPValue::LongInt(MARKS_KEPT))])
        .await?;

    let entrances = [
        (topology.requests_queue(), &[REQUEST_KEY, SANDBOX_REQUEST_KEY][..]),
        (topology.cancels_queue(), &[CANCEL_KEY]),
    ];
    for (name, keys) in entrances {
        queue(channel, &name, DELIVERIES_IN_COMPANY, dead_letter_to(&suspects)).await?;
        for key in keys {
            bind(channel, &name, &topology.requests_exchange, key).await?;
        }
    }
    Ok(())
}

pub(super) async fn pool(channel: &Channel, topology: &Topology, pool: &str) -> Result<(), BusError> {
    for express in [true, false] {
        let name = topology.work_queue(pool, express);
        queue(channel, &name, WORK_DELIVERIES, Vec::new()).await?;
        bind(channel, &name, &topology.work_exchange(), &name).await?;
    }
    Ok(())
}

type Arguments = Vec<(&'static str, AMQPValue)>;

/// The broker dead-letters without losing messages only if all three of these arguments are set.
fn dead_letter_to(exchange: &str) -> Arguments {
    vec![
        ("x-dead-letter-exchange", text(exchange)),
        ("x-dead-letter-strategy", text("at-least-once")),
        ("x-overflow", text("reject-publish")),
    ]
}

fn text(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

async fn exchange(channel: &Channel, name: &str, kind: ExchangeKind) -> Result<(), BusError> {
    let options = ExchangeDeclareOptions { durable: true, ..Default::default() };
    in_time(channel.exchange_declare(name.into(), kind, options, FieldTable::default())).await
}

async fn queue(channel: &Channel, name: &str, deliveries: i32, more: Arguments) -> Result<(), BusError> {
    let mut arguments = FieldTable::default();
    let always = [("x-queue-type", text("quorum")), ("x-delivery-limit", AMQPValue::LongInt(deliveries))];
    for (key, value) in always.into_iter().chain(more) {
        arguments.insert(key.into(), value);
    }
    let options = QueueDeclareOptions { durable: true, ..Default::default() };
    in_time(channel.queue_declare(name.into(), options, arguments)).await.map(drop)
}

pub(super) async fn bind(channel: &Channel, queue: &str, exchange: &str, key: &str) -> Result<(), BusError> {
    let options = QueueBindOptions::default();
    in_time(channel.queue_bind(queue.into(), exchange.into(), key.into(), options, FieldTable::default())).await
}

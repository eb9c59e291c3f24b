//! Declares exchanges and queues, and never deletes one.
//!
//! No setting affects a queue's arguments, because the broker refuses a declaration that differs
//! from the first.

use lapin::options::{ExchangeDeclareOptions, QueueBindOptions, QueueDeclareOptions};
use lapin::types::{AMQPValue, FieldTable};
use lapin::{Channel, ExchangeKind};
use toolbus_schemas::topology::{CANCEL_KEY, REQUEST_KEY, SANDBOX_REQUEST_KEY, Topology};

use super::{BusError, with_broker_timeout};

/// After this many deliveries a message moves to the suspects queue, where it is handled on its own
/// and not in a batch.
const MAX_BATCHED_DELIVERIES: i32 = 3;
const MAX_SUSPECT_DELIVERIES: i32 = 20;
/// The limit is high because work messages are requeued often. If one is dropped, it is sent again
/// from PostgreSQL.
const MAX_WORK_DELIVERIES: i32 = 1000;
/// Listing the dead-letter queue delivers each message, and must never exhaust a message's delivery
/// limit.
const UNLIMITED_DELIVERIES: i32 = i32::MAX;
/// Past this size the oldest dead letters are dropped, so that bad input cannot fill the broker's
/// disk.
const MAX_DEAD_QUEUE_BYTES: i64 = 1 << 30;
/// The high-water mark's queue keeps several marks, since those of different processes can arrive
/// out of order.
pub(super) const MAX_QUEUED_MARKS: i32 = 8;

/// Declares everything but the worker pools' queues.
pub(super) async fn base_topology(channel: &Channel, topology: &Topology) -> Result<(), BusError> {
    for name in [
        &topology.requests_exchange,
        &topology.responses_exchange,
        &topology.events_exchange,
    ] {
        declare_exchange(channel, name, ExchangeKind::Topic).await?;
    }
    declare_exchange(channel, &topology.work_exchange(), ExchangeKind::Direct).await?;
    // The exchange is a fanout, so that a suspect message keeps the routing key which says what it
    // is.
    let suspects = topology.suspects_queue();
    declare_exchange(channel, &suspects, ExchangeKind::Fanout).await?;

    for name in [topology.dead_queue(), topology.undecodable_queue()] {
        declare_quorum_queue(
            channel,
            &name,
            UNLIMITED_DELIVERIES,
            vec![(
                "x-max-length-bytes",
                AMQPValue::LongLongInt(MAX_DEAD_QUEUE_BYTES),
            )],
        )
        .await?;
    }
    let mut to_undecodable = dead_letter_to("");
    to_undecodable.push((
        "x-dead-letter-routing-key",
        long_string(&topology.undecodable_queue()),
    ));
    declare_quorum_queue(channel, &suspects, MAX_SUSPECT_DELIVERIES, to_undecodable).await?;
    bind(channel, &suspects, &suspects, "").await?;

    declare_quorum_queue(
        channel,
        &topology.marks_queue(),
        UNLIMITED_DELIVERIES,
        vec![("x-max-length", AMQPValue::LongInt(MAX_QUEUED_MARKS))],
    )
    .await?;

    let ingress_queues = [
        (
            topology.requests_queue(),
            &[REQUEST_KEY, SANDBOX_REQUEST_KEY][..],
        ),
        (topology.cancels_queue(), &[CANCEL_KEY]),
    ];
    for (name, keys) in ingress_queues {
        declare_quorum_queue(
            channel,
            &name,
            MAX_BATCHED_DELIVERIES,
            dead_letter_to(&suspects),
        )
        .await?;
        for key in keys {
            bind(channel, &name, &topology.requests_exchange, key).await?;
        }
    }
    Ok(())
}

pub(super) async fn pool_queues(
    channel: &Channel,
    topology: &Topology,
    pool: &str,
) -> Result<(), BusError> {
    for express in [true, false] {
        let name = topology.work_queue(pool, express);
        declare_quorum_queue(channel, &name, MAX_WORK_DELIVERIES, Vec::new()).await?;
        bind(channel, &name, &topology.work_exchange(), &name).await?;
    }
    Ok(())
}

type Arguments = Vec<(&'static str, AMQPValue)>;

/// The broker dead-letters without losing messages only if all three of these arguments are set.
fn dead_letter_to(exchange: &str) -> Arguments {
    vec![
        ("x-dead-letter-exchange", long_string(exchange)),
        ("x-dead-letter-strategy", long_string("at-least-once")),
        ("x-overflow", long_string("reject-publish")),
    ]
}

fn long_string(value: &str) -> AMQPValue {
    AMQPValue::LongString(value.into())
}

async fn declare_exchange(
    channel: &Channel,
    name: &str,
    kind: ExchangeKind,
) -> Result<(), BusError> {
    let options = ExchangeDeclareOptions {
        durable: true,
        ..Default::default()
    };
    with_broker_timeout(channel.exchange_declare(name.into(), kind, options, FieldTable::default()))
        .await
}

async fn declare_quorum_queue(
    channel: &Channel,
    name: &str,
    max_deliveries: i32,
    extra_arguments: Arguments,
) -> Result<(), BusError> {
    let mut arguments = FieldTable::default();
    let always = [
        ("x-queue-type", long_string("quorum")),
        ("x-delivery-limit", AMQPValue::LongInt(max_deliveries)),
    ];
    for (key, value) in always.into_iter().chain(extra_arguments) {
        arguments.insert(key.into(), value);
    }
    let options = QueueDeclareOptions {
        durable: true,
        ..Default::default()
    };
    with_broker_timeout(channel.queue_declare(name.into(), options, arguments))
        .await
        .map(drop)
}

pub(super) async fn bind(
    channel: &Channel,
    queue: &str,
    exchange: &str,
    key: &str,
) -> Result<(), BusError> {
    let options = QueueBindOptions::default();
    with_broker_timeout(channel.queue_bind(
        queue.into(),
        exchange.into(),
        key.into(),
        options,
        FieldTable::default(),
    ))
    .await
}

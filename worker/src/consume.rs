//! Takes one pool's work from the broker. Each pool has its own slots and connection, so a full one
//! holds up no other.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{Instant, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use toolbus_infra::amqp::work::WorkMessage;
use toolbus_infra::amqp::{self, BrokerConnection, BusError, Delivery, Message};
use toolbus_infra::health::HealthCheck;
use toolbus_schemas::Name;

use crate::slot::Slots;
use crate::{Worker, claim};

/// A worker that has been full this long hands its prefetched messages back, for a worker that is
/// not.
const PREFETCH_HOLD_TIMEOUT: Duration = Duration::from_millis(250);
/// The calls of a message that have found no slot after this long go back to the queue.
const SLOT_WAIT_TIMEOUT: Duration = Duration::from_millis(150);
/// While both queues have work, one message in this many comes from the normal queue.
const NORMAL_QUEUE_PERIOD: u32 = 4;

pub(crate) async fn serve(
    worker: Arc<Worker>,
    pool: Name,
    check: HealthCheck,
    stop: CancellationToken,
) {
    let (worker, pool, check, stop) = (&worker, pool.as_str(), &check, &stop);
    let infra = &worker.infra;
    let slots = Slots::new(pool, worker.config.concurrency, &worker.call_counts);
    let consume = |link| {
        let consuming = consume(worker, pool, link, &slots, check);
        async {
            stop.run_until_cancelled(consuming)
                .await
                .map_or(Ok(()), |Err(error)| Err(error))
        }
    };
    infra.run_consumer_loop(check, stop, consume).await;
}

async fn consume(
    worker: &Arc<Worker>,
    pool: &str,
    link: BrokerConnection,
    slots: &Arc<Slots>,
    check: &HealthCheck,
) -> Result<std::convert::Infallible, BusError> {
    let topology = worker.infra.topology();
    let prefetch = (worker.config.concurrency / 2).clamp(2, 32);
    link.declare_pool(pool).await?;
    let own_queue = link
        .declare_exclusive_work_queue(&topology.worker_key(&worker.id.to_string(), pool))
        .await?;
    let mut taken = 0u32;
    loop {
        check.pass();
        slots.until_one_is_free().await;
        let mut express = link
            .consume(&topology.work_queue(pool, true), prefetch)
            .await?;
        let mut normal = link
            .consume(&topology.work_queue(pool, false), prefetch)
            .await?;
        let mut own = link.consume(&own_queue, prefetch).await?;
        // A slot comes before a message, so that waiting work stays where any worker can get it.
        while timeout(PREFETCH_HOLD_TIMEOUT, slots.until_one_is_free())
            .await
            .is_ok()
        {
            taken = taken.wrapping_add(1);
            let (first, second) = if taken.is_multiple_of(NORMAL_QUEUE_PERIOD) {
                (&mut normal, &mut express)
            } else {
                (&mut express, &mut normal)
            };
            let delivery = tokio::select! {
                biased;
                delivery = own.next() => delivery?,
                delivery = first.next() => delivery?,
                delivery = second.next() => delivery?,
            };
            start_calls(worker, delivery, slots).await;
        }
        express.close().await?;
        normal.close().await?;
        own.close().await?;
    }
}

/// Starts each call of a work message as soon as a slot is free. The message is acknowledged once
/// each call has been claimed, or sent on in some other way.
async fn start_calls(worker: &Arc<Worker>, delivery: Delivery, slots: &Arc<Slots>) {
    // The reconciler sends the calls of an unreadable message again, perhaps to a newer worker.
    let work = serde_json::from_slice::<WorkMessage>(&delivery.data)
        .inspect_err(|_| tracing::warn!("passing over a work message that cannot be read"));
    let deadline = Instant::now() + SLOT_WAIT_TIMEOUT;
    // Nothing is sent on this channel. It closes when the last call drops its sender.
    let (unclaimed, mut all_claimed) = mpsc::channel::<()>(1);
    let mut handed_back: Vec<Message> = Vec::new();
    for call in work.into_iter().flat_map(WorkMessage::into_calls) {
        match timeout_at(deadline, slots.take()).await {
            Ok(slot) => {
                let unclaimed = unclaimed.clone();
                let on_claim = move || drop(unclaimed);
                let process = claim::process_call(Arc::clone(worker), call, Some(slot), on_claim);
                worker.tasks.spawn(process);
            }
            // Each gets a message of its own, so that they spread over the workers.
            Err(_) => handed_back.push(WorkMessage::from(call).to_message_with_key(
                worker.infra.topology(),
                delivery.routing_key.as_str(),
                worker.config.lease,
            )),
        }
    }
    let publisher = worker.infra.publisher.clone();
    worker.tasks.spawn(async move {
        // If this fails, the reconciler sends those calls again.
        let _ = publisher.publish(&handed_back).await;
        all_claimed.recv().await;
        amqp::ack(&delivery).await;
    });
}

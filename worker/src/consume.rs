//! Takes one pool's work from the broker. Each pool has its own slots and connection, so a full one
//! holds up no other.

use std::sync::Arc;
use std::time::Duration;

use crate::slot::Slot;
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use toolbus_infra::amqp::{BrokerConnection, BusError};
use toolbus_infra::health::HealthCheck;

use crate::{Worker, claim};

/// A worker that has been full this long hands its prefetched messages back, for a worker that is
/// not.
const PREFETCH_HOLD_TIMEOUT: Duration = Duration::from_millis(250);
/// While both queues have work, one message in this many comes from the normal queue.
const NORMAL_QUEUE_PERIOD: u32 = 4;

pub(crate) async fn serve(
    worker: &Arc<Worker>,
    pool: &str,
    check: &HealthCheck,
    stop: &CancellationToken,
) {
    let infra = &worker.infra;
    let slots = Arc::new(Semaphore::new(worker.config.concurrency.into()));
    metrics::gauge!("toolbus_worker_slots", "pool" => pool.to_owned())
        .set(worker.config.concurrency);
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
    slots: &Arc<Semaphore>,
    check: &HealthCheck,
) -> Result<std::convert::Infallible, BusError> {
    let topology = worker.infra.topology();
    let prefetch = (worker.config.concurrency / 2).clamp(2, 32);
    let busy = metrics::gauge!("toolbus_worker_slots_busy", "pool" => pool.to_owned());
    link.declare_pool(pool).await?;
    let own_queue = link
        .declare_exclusive_work_queue(&topology.worker_key(&worker.id.to_string(), pool))
        .await?;
    let mut taken = 0u32;
    loop {
        check.pass();
        drop(slots.acquire().await);
        let mut express = link
            .consume(&topology.work_queue(pool, true), prefetch)
            .await?;
        let mut normal = link
            .consume(&topology.work_queue(pool, false), prefetch)
            .await?;
        let mut own = link.consume(&own_queue, prefetch).await?;
        // A slot comes before a message, so that waiting work stays where any worker can get it.
        while let Ok(Ok(slot)) =
            timeout(PREFETCH_HOLD_TIMEOUT, Arc::clone(slots).acquire_owned()).await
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
            worker.tasks.spawn(claim::handle_delivery(
                Arc::clone(worker),
                delivery,
                Slot::new(slot, busy.clone()),
            ));
        }
        express.close().await?;
        normal.close().await?;
        own.close().await?;
    }
}

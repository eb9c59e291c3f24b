//! Receives and acknowledges the deliveries of one queue.

use std::task::Waker;

use futures::{FutureExt, StreamExt};
use lapin::options::{BasicAckOptions, BasicConsumeOptions};
use lapin::types::FieldTable;
use lapin::{Channel, Consumer};

use super::read_limit::ReadAheadLimiter;
use super::{BusError, Delivery, with_broker_timeout};

/// A consumer on a channel of its own.
pub struct QueueConsumer {
    channel: Channel,
    consumer: Consumer,
    limiter: Option<LimiterGuard>,
}

/// Tells the limiter when the connection's only consumer is dropped.
struct LimiterGuard(ReadAheadLimiter);

impl Drop for LimiterGuard {
    fn drop(&mut self) {
        self.0.abandon();
    }
}

impl QueueConsumer {
    pub(super) async fn new(
        channel: Channel,
        queue: &str,
        options: BasicConsumeOptions,
        limiter: Option<ReadAheadLimiter>,
    ) -> Result<Self, BusError> {
        let consumer = with_broker_timeout(channel.basic_consume(
            queue.into(),
            "".into(),
            options,
            FieldTable::default(),
        ))
        .await?;
        // Start limiting now, since the first deliveries are already on their way.
        if let Some(limiter) = &limiter {
            limiter.refill(Waker::noop());
        }
        Ok(Self {
            channel,
            consumer,
            limiter: limiter.map(LimiterGuard),
        })
    }

    /// Waits for the next delivery. This is cancel-safe.
    pub async fn next(&mut self) -> Result<Delivery, BusError> {
        let next = std::future::poll_fn(|context| {
            let next = self.consumer.poll_next_unpin(context);
            if next.is_pending()
                && let Some(LimiterGuard(limiter)) = &self.limiter
            {
                limiter.refill(context.waker());
            }
            next
        });
        Ok(next.await.ok_or(BusError::Closed)??)
    }

    /// Returns a delivery that has already arrived, without waiting.
    pub fn try_next(&mut self) -> Result<Option<Delivery>, BusError> {
        self.next().now_or_never().transpose()
    }

    /// Acknowledges every delivery up to and including this one.
    pub async fn ack_through(&self, delivery_tag: u64) -> Result<(), BusError> {
        with_broker_timeout(
            self.channel
                .basic_ack(delivery_tag, BasicAckOptions { multiple: true }),
        )
        .await
    }

    pub async fn ack(&self, delivery_tag: u64) -> Result<(), BusError> {
        with_broker_timeout(
            self.channel
                .basic_ack(delivery_tag, BasicAckOptions::default()),
        )
        .await
    }

    /// Closes the channel, which requeues every delivery that has not been acknowledged.
    pub async fn close(self) -> Result<(), BusError> {
        with_broker_timeout(self.channel.close(200, "handing back".into())).await
    }
}

//! Lets an HTTP caller or a parent call wait for an outcome. Responses come through this process's
//! own queue, and PostgreSQL is polled in case one is lost.

use std::collections::HashMap;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use toolbus_budget::Reservation;
use toolbus_schemas::{Response, TenantId};
use uuid::Uuid;

use crate::amqp::{BrokerConnection, BusError, ReplyTo};
use crate::health::HealthCheck;
use crate::postgres::executions;
use crate::{Infra, memory};

const POLL_INTERVAL: Duration = Duration::from_secs(2);

#[derive(Default)]
pub struct Waiters {
    /// The id changes with each connection, since the broker may still hold the previous
    /// connection's queue.
    queue_id: Mutex<Uuid>,
    waiting: Mutex<HashMap<Uuid, Entry>>,
}

/// A large response comes with the memory that it takes.
type Delivered = (Response, Option<Reservation>);

struct Entry {
    tenant_id: TenantId,
    response: oneshot::Sender<Delivered>,
}

impl Entry {
    /// Hands the response to its waiter. If the tenant has no memory for it, it is dropped and
    /// later read from PostgreSQL.
    fn deliver(self, infra: &Infra, body: &[u8]) -> Option<()> {
        let read = || serde_json::from_slice(body).ok();
        let delivered = if body.len() <= memory::SMALL_BYTES {
            (read()?, None)
        } else {
            let account = memory::replies_account(&self.tenant_id);
            let room = infra
                .budget
                .requests
                .try_reserve(&account, memory::for_reply(body.len()))?;
            (tokio::task::block_in_place(read)?, Some(room))
        };
        self.response.send(delivered).ok()
    }
}

pub struct Waiter<'a> {
    waiters: &'a Waiters,
    id: Uuid,
    response: oneshot::Receiver<Delivered>,
    pub reply_to: ReplyTo,
}

impl Waiters {
    /// Registers a waiter. Do this before recording the call, so that no response can arrive first.
    pub fn register(&self, infra: &Infra, tenant_id: &TenantId) -> Waiter<'_> {
        let id = Uuid::new_v4();
        let (sender, response) = oneshot::channel();
        self.waiting.lock().insert(
            id,
            Entry {
                tenant_id: tenant_id.clone(),
                response: sender,
            },
        );
        let queue = infra
            .topology()
            .outcomes_queue(&self.queue_id.lock().to_string());
        let reply_to = ReplyTo {
            queue: Some(queue),
            correlation_id: Some(id.to_string()),
            ..ReplyTo::default()
        };
        Waiter {
            waiters: self,
            id,
            response,
            reply_to,
        }
    }

    pub async fn listen(&self, infra: &Infra, check: HealthCheck) -> std::convert::Infallible {
        let consume = |link: BrokerConnection| self.consume(infra, link, &check);
        infra
            .run_consumer_loop(&check, &CancellationToken::new(), consume)
            .await;
        std::future::pending().await
    }

    async fn consume(
        &self,
        infra: &Infra,
        link: BrokerConnection,
        check: &HealthCheck,
    ) -> Result<(), BusError> {
        let queue_id = Uuid::new_v4();
        let mut inbox = link
            .consume_exclusive(&infra.topology().outcomes_queue(&queue_id.to_string()))
            .await?;
        *self.queue_id.lock() = queue_id;
        check.pass();
        loop {
            let delivery = inbox.next().await?;
            let id = delivery
                .properties
                .correlation_id()
                .as_ref()
                .and_then(|id| id.as_str().parse().ok());
            // The caller may have just stopped waiting.
            if let Some(waiter) = id.and_then(|id| self.waiting.lock().remove(&id)) {
                waiter.deliver(infra, &delivery.data);
            }
        }
    }
}

impl Waiter<'_> {
    /// Waits for the response from the broker alone, which may never come.
    pub async fn delivered(mut self) -> Option<Response> {
        (&mut self.response)
            .await
            .ok()
            .map(|(response, _)| response)
    }

    /// Returns only with a final response. The caller bounds the wait.
    pub async fn outcome(
        &mut self,
        infra: &Infra,
        tenant_id: &TenantId,
        execution: Uuid,
    ) -> Response {
        let poll = async {
            loop {
                tokio::time::sleep(POLL_INTERVAL).await;
                let Ok(Some(bytes)) = executions::outcome_bytes(&infra.store, execution).await
                else {
                    continue;
                };
                let account = memory::replies_account(tenant_id);
                let _room = infra
                    .budget
                    .requests
                    .reserve(&account, memory::for_reply(bytes))
                    .await;
                let found = executions::by_id(&infra.store, execution)
                    .await
                    .ok()
                    .flatten();
                if let Some(response) = found
                    .map(|found| found.response())
                    .filter(|response| response.status.is_final())
                {
                    return response;
                }
            }
        };
        tokio::select! {
            Ok((response, _)) = &mut self.response => response,
            response = poll => response,
        }
    }
}

impl Drop for Waiter<'_> {
    fn drop(&mut self) {
        self.waiters.waiting.lock().remove(&self.id);
    }
}

//! Consumes requests and cancels from RabbitMQ. A delivery is acknowledged only once it is
//! recorded, answered or in the dead queue.

mod incoming;
pub(crate) mod spool;
pub(crate) mod tenant_queues;

use std::sync::Arc;

use futures::StreamExt;
use futures::future::join_all;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;
use toolbus_budget::{Reservation, run_blocking};
use toolbus_infra::ReconnectBackoff;
use toolbus_infra::amqp::dead_letters::DeadLetter;
use toolbus_infra::amqp::{self, BrokerConnection, BusError, Delivery, Message, ReplyTo};
use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::health::{Health, HealthCheck};
use toolbus_infra::memory;
use toolbus_infra::postgres::Store;
use toolbus_infra::telemetry::traces::{KeyValue, Span, SpanKind};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::limits::MAX_REQUEST_BYTES;
use toolbus_schemas::request::{Cancel, Malformed};
use toolbus_schemas::topology::{CANCEL_KEY, SANDBOX_REQUEST_KEY};
use toolbus_schemas::{CallError, Code, Request, Response};

use self::incoming::IncomingRequest;
use self::tenant_queues::{Batch, PREFETCH, PendingAck, TenantQueues, WaitingDelivery};
use crate::Coordinator;
use crate::admission::{self, Decision, Submission};
use crate::executions::cancel;
use crate::intake::{Recorded, Recorder, unrecorded_refusal};

/// A suspect is consumed alone, so if it has been redelivered this often, no other message can be
/// to blame for the failures. It is then refused.
const MAX_SUSPECT_DELIVERIES: i64 = 10;

#[derive(Clone, Copy, PartialEq)]
enum Source {
    Requests,
    Cancels,
    /// Messages that have been redelivered too often. They are taken one at a time on a connection
    /// of their own, so that a message which breaks its consumer takes no other with it.
    Suspects,
}

/// The queues that a coordinator consumes, each with its health check. The checks are optional,
/// since a coordinator can serve HTTP without the broker.
pub(crate) struct ConsumedQueues([(HealthCheck, Source); 3]);

impl ConsumedQueues {
    pub(crate) fn new(health: &Health) -> Self {
        let sources = [
            ("requests", Source::Requests),
            ("cancels", Source::Cancels),
            ("suspects", Source::Suspects),
        ];
        Self(sources.map(|(name, source)| (health.optional_check(name), source)))
    }
}

pub(crate) async fn serve(
    coordinator: &Arc<Coordinator>,
    ConsumedQueues(sources): ConsumedQueues,
    stop: &CancellationToken,
) {
    let infra = &coordinator.infra;
    let prepared = stop
        .run_until_cancelled(retry_through_outage(&coordinator.infra.store, || {
            coordinator.registry.prepare()
        }))
        .await;
    if let Some(Err(error)) = prepared {
        tracing::error!(%error, "the registry could not be prepared");
    }
    let consumers = sources.iter().map(|(check, source)| {
        infra.run_consumer_loop(check, stop, |link| {
            consume(coordinator, *source, link, check, stop)
        })
    });
    join_all(consumers).await;
}

async fn consume(
    coordinator: &Arc<Coordinator>,
    source: Source,
    connection: BrokerConnection,
    health_check: &HealthCheck,
    stop: &CancellationToken,
) -> Result<(), BusError> {
    let topology = coordinator.infra.topology();
    let mut inbox = match source {
        Source::Requests => {
            connection
                .consume_with_byte_limit(&topology.requests_queue(), PREFETCH)
                .await?
        }
        Source::Cancels => {
            connection
                .consume_with_byte_limit(&topology.cancels_queue(), PREFETCH)
                .await?
        }
        Source::Suspects => {
            connection
                .consume_with_byte_limit(&topology.suspects_queue(), 1)
                .await?
        }
    };
    health_check.pass();
    let recorder = Recorder::new(coordinator);
    let mut queues = TenantQueues::new(coordinator);
    let mut batches_in_flight = FuturesUnordered::new();
    // On shutdown, deliveries that have not been started go back to the broker.
    while !(stop.is_cancelled() && batches_in_flight.is_empty()) {
        let pause_end = queues.large_paused_until();
        tokio::select! {
            biased;
            Some(done) = batches_in_flight.next() => {
                let pending_ack = Result::ok(done).flatten().ok_or(BusError::Closed)?;
                queues.acknowledge(pending_ack, &inbox).await?;
            }
            () = stop.cancelled(), if !stop.is_cancelled() => {}
            first = inbox.next(), if queues.has_room() && !stop.is_cancelled() => {
                let mut next = Some(first?);
                // Small deliveries that have already arrived make one batch. A large one is slow to
                // sort, so it ends the batch.
                while let Some(delivery) = next {
                    let is_small = delivery.data.len() <= memory::SMALL_BYTES;
                    queues.add(delivery).await;
                    next = if is_small { inbox.try_next()? } else { None };
                }
            }
            () = sleep_until(pause_end.unwrap_or_else(Instant::now)), if pause_end.is_some() => {}
            else => break,
        }
        for batch in queues.next_batches(stop.is_cancelled()) {
            // A batch runs to its end even if this connection fails, and its redelivery then finds
            // it recorded.
            batches_in_flight.push(tokio::spawn(process_batch(
                Arc::clone(coordinator),
                recorder.clone(),
                source,
                batch,
            )));
        }
    }
    Ok(())
}

/// Processes a batch, and returns what to acknowledge, if it may be.
async fn process_batch(
    coordinator: Arc<Coordinator>,
    recorder: Recorder,
    source: Source,
    batch: Batch,
) -> Option<PendingAck> {
    let Batch {
        mut waiting,
        pending_ack,
    } = batch;
    let infra = &coordinator.infra;
    if !pending_ack.queue.is_large {
        return handle_deliveries(&coordinator, &recorder, source, waiting, None)
            .await
            .then_some(pending_ack);
    }
    let large = waiting.first_mut()?;
    let account = memory::messages_account(&pending_ack.queue.tenant_id);
    let reservation = infra
        .budget
        .requests
        .reserve(&account, memory::for_request(large.bytes))
        .await;
    if let Some(spooled) = large.spooled.take() {
        let read = tokio::task::block_in_place(|| spooled.read(&infra.vault));
        large.delivery.data = read
            .inspect_err(|error| tracing::warn!(%error, "cannot read a spooled request; the broker will deliver it again"))
            .ok()?;
    }
    run_blocking(Box::pin(handle_deliveries(
        &coordinator,
        &recorder,
        source,
        waiting,
        Some(reservation.into()),
    )))
    .await
    .then_some(pending_ack)
}

#[derive(Default)]
struct Outbox {
    answers: Vec<Message>,
    dead_letters: Vec<Message>,
}

/// Admits, records and answers the deliveries. Returns whether they may be acknowledged.
async fn handle_deliveries(
    coordinator: &Coordinator,
    recorder: &Recorder,
    source: Source,
    mut batch: Vec<WaitingDelivery>,
    reservation: Option<Arc<Reservation>>,
) -> bool {
    let mut decisions = Vec::new();
    let mut messages = Vec::new();
    let mut outbox = Outbox::default();
    for WaitingDelivery {
        delivery, parsed, ..
    } in &mut batch
    {
        let mut message = IncomingMessage::new(coordinator, delivery);
        if delivery.routing_key.as_str() == CANCEL_KEY {
            message.cancel(&mut outbox).await;
            continue;
        }
        let parsed = parsed
            .take()
            .unwrap_or_else(|| IncomingRequest::read(&coordinator.infra.vault, &delivery.data));
        if let Some(call) = message
            .admit(parsed, source, reservation.clone(), &mut outbox)
            .await
        {
            decisions.push(call);
            messages.push(message);
        }
    }
    let recorded = recorder.record(decisions).await;
    if recorded.len() != messages.len() {
        return false;
    }
    for (sender, recorded) in messages.iter().zip(recorded) {
        if let Recorded::MustReply(response) = recorded {
            outbox.answers.push(sender.answer(&response));
        }
    }
    // A reply queue that refuses its answer is the sender's own problem, and must not hold up the
    // others.
    let publisher = &coordinator.infra.publisher;
    publisher.publish_with_retries(&outbox.answers).await;
    outbox.dead_letters.is_empty()
        || publisher
            .publish_mandatory_with_retries(&outbox.dead_letters)
            .await
}

/// One delivery, and where its answer goes.
struct IncomingMessage<'a> {
    coordinator: &'a Coordinator,
    delivery: &'a Delivery,
    reply_to: ReplyTo,
    /// This span lasts until the call is recorded.
    span: Span,
}

impl<'a> IncomingMessage<'a> {
    fn new(coordinator: &'a Coordinator, delivery: &'a Delivery) -> Self {
        let properties = &delivery.properties;
        let reply_to = ReplyTo {
            queue: properties
                .reply_to()
                .as_ref()
                .map(ToString::to_string)
                .filter(|queue| !queue.is_empty()),
            correlation_id: properties
                .correlation_id()
                .as_ref()
                .map(ToString::to_string),
            is_sandbox_request: delivery.routing_key.as_str() == SANDBOX_REQUEST_KEY,
            is_merged: false,
        };
        let span = Span::start(amqp::traceparent(delivery), SpanKind::Consumer, || {
            let destination = format!(
                "{}:{}",
                coordinator.infra.topology().requests_exchange,
                delivery.routing_key
            );
            let attributes = vec![
                KeyValue::new("messaging.system", "rabbitmq"),
                KeyValue::new("messaging.operation.name", "process"),
                KeyValue::new("messaging.operation.type", "process"),
                KeyValue::new("messaging.destination.name", destination.clone()),
                KeyValue::new(
                    "messaging.rabbitmq.destination.routing_key",
                    delivery.routing_key.to_string(),
                ),
                KeyValue::new(
                    "messaging.rabbitmq.message.delivery_tag",
                    delivery.delivery_tag as i64,
                ),
            ];
            (format!("process {destination}"), attributes)
        });
        Self {
            coordinator,
            delivery,
            reply_to,
            span,
        }
    }

    async fn admit(
        &mut self,
        parsed: Result<IncomingRequest, Malformed>,
        source: Source,
        reservation: Option<Arc<Reservation>>,
        outbox: &mut Outbox,
    ) -> Option<Decision> {
        let coordinator = self.coordinator;
        let delivery = self.delivery;
        if let Some(error) = self.sanitize_reply_address() {
            let invocation_id = parsed.map_or_else(
                |malformed| malformed.invocation_id,
                |incoming| incoming.request.invocation_id,
            );
            outbox.dead_letters.push(self.dead_letter(error.clone()));
            outbox
                .answers
                .push(self.answer(&unrecorded_refusal(invocation_id, error)));
            return None;
        }
        let IncomingRequest { request, parent } = parsed
            .map_err(|malformed| self.reject_malformed(malformed, outbox))
            .ok()?;
        if let Some(parent) = &parent {
            self.reply_to = parent.reply_to.clone();
        }
        let is_poison =
            source == Source::Suspects && amqp::delivery_count(delivery) >= MAX_SUSPECT_DELIVERIES;
        let poison_error = is_poison.then(|| {
            CallError::new(
                Code::LOST_TOO_OFTEN,
                "every coordinator that took this request was lost",
            )
        });
        outbox
            .dead_letters
            .extend(poison_error.clone().map(|error| self.dead_letter(error)));
        let mut submission = Submission {
            trace: self.span.context,
            reply_to: self.reply_to.clone(),
            delivery_hash: request
                .invocation_id
                .is_none()
                .then(|| self.delivery_hash()),
            is_redelivered: delivery.redelivered || source == Source::Suspects,
            poison_error,
            reservation,
            ..Submission::new(request, delivery.data.len())
        };
        let store = &coordinator.infra.store;
        let decision = async {
            if let Some(parent) = &parent {
                let origin = || incoming::child_origin(coordinator, &submission.request, parent);
                submission.child_origin =
                    Some(Box::pin(retry_through_outage(store, origin)).await?);
                submission.purpose = parent.purpose;
                submission.trace = parent.trace;
            }
            retry_through_outage(store, || admission::admit(coordinator, &submission)).await
        }
        .await;
        crate::intake::trace_admission(&mut self.span, &decision);
        let error = match decision {
            Ok(admitted) => return Some(admitted),
            Err(error) => error,
        };
        let Request {
            invocation_id,
            tool_id,
            ..
        } = submission.request;
        outbox
            .dead_letters
            .extend((error.code == Code::MALFORMED).then(|| self.dead_letter(error.clone())));
        outbox.answers.push(self.answer(&Response {
            tool_id: Some(tool_id),
            ..unrecorded_refusal(invocation_id, error)
        }));
        None
    }

    /// Handles a cancel message. If it works, the call's own response says so. A refusal goes only
    /// to the cancel's own `reply_to`, where it cannot be mistaken for that response.
    async fn cancel(&mut self, outbox: &mut Outbox) {
        self.sanitize_reply_address();
        let Ok(cancel) = Cancel::read(&self.delivery.data)
            .map_err(|malformed| self.reject_malformed(malformed, outbox))
        else {
            return;
        };
        let cancelled = retry_through_outage(&self.coordinator.infra.store, || {
            cancel::from_bus(self.coordinator, &cancel)
        })
        .await;
        if let (Err(error), Some(_)) = (cancelled, &self.reply_to.queue) {
            outbox
                .answers
                .push(self.answer(&unrecorded_refusal(Some(cancel.invocation_id), error)));
        }
    }

    /// Drops whatever part of the reply address no answer can be sent to, and says what was wrong
    /// with it.
    fn sanitize_reply_address(&mut self) -> Option<CallError> {
        let topology = self.coordinator.infra.topology();
        let id = self.reply_to.correlation_id.take_if(|id| id.contains('\0'));
        let queue = self
            .reply_to
            .queue
            .take_if(|queue| queue.contains('\0') || topology.is_system_queue(queue));
        let problem =
            "holds a NUL or names one of the system's own queues: use a queue of your own";
        let refusal = queue.map(|_| CallError::for_field(Code::MALFORMED, "reply_to", problem));
        refusal.or(
            id.map(|_| CallError::for_field(Code::MALFORMED, "correlation_id", "must hold no NUL"))
        )
    }

    fn reject_malformed(
        &self,
        Malformed {
            invocation_id,
            error,
        }: Malformed,
        outbox: &mut Outbox,
    ) {
        let error = if self.delivery.data.len() > MAX_REQUEST_BYTES {
            admission::request_too_large()
        } else {
            error
        };
        outbox.dead_letters.push(self.dead_letter(error.clone()));
        let refusal = unrecorded_refusal(invocation_id, error);
        outbox
            .answers
            .extend(self.reply_to.queue.is_some().then(|| self.answer(&refusal)));
    }

    fn answer(&self, response: &Response) -> Message {
        self.coordinator
            .infra
            .announcer
            .response_message(&self.reply_to, response)
    }

    fn dead_letter(&self, error: CallError) -> Message {
        let infra = &self.coordinator.infra;
        let letter = DeadLetter::new(
            self.delivery.routing_key.as_str(),
            &self.reply_to,
            &self.delivery.data,
            error,
        );
        tracing::warn!(
            letter = %letter.id,
            code = %letter.error.code,
            bytes = letter.bytes,
            "keeping a message in the dead queue"
        );
        metrics::counter!("toolbus_dead_letters_total").increment(1);
        letter.to_message(infra.topology(), &infra.vault)
    }

    /// Hashes the body and the properties that stay the same when the broker redelivers a message.
    fn delivery_hash(&self) -> Hash {
        let properties = &self.delivery.properties;
        let names = [properties.message_id(), properties.app_id()]
            .map(|name| name.as_ref().map(|name| name.as_str()));
        let identity_bytes = to_bytes(&(names, properties.timestamp(), &self.reply_to));
        self.coordinator
            .infra
            .vault
            .hash("delivery", &[&identity_bytes, &self.delivery.data])
    }
}

/// Retries `operation` while PostgreSQL is unavailable. Handing the delivery back instead would use
/// up its delivery limit.
async fn retry_through_outage<T, F>(
    store: &Store,
    mut operation: impl FnMut() -> F,
) -> Result<T, CallError>
where
    F: Future<Output = Result<T, CallError>>,
{
    let mut backoff = ReconnectBackoff::default();
    loop {
        match operation().await {
            Err(error) if error.code == Code::UNAVAILABLE => {
                backoff.wait().await;
                store.until_up().await;
            }
            done => return done,
        }
    }
}

//! The dead-letter queue: messages that could not be read or handled. Each is encrypted, since it
//! may hold an API key.

use chrono::{DateTime, Utc};
use lapin::options::{BasicAckOptions, BasicGetOptions, QueueDeclareOptions, QueuePurgeOptions};
use lapin::types::FieldTable;
use lapin::{Acker, Channel};
use serde::{Deserialize, Serialize};
use toolbus_schemas::limits::MAX_REQUEST_BYTES;
use toolbus_schemas::topology::Topology;
use toolbus_schemas::{CallError, json};
use uuid::Uuid;

use super::message::to_short_string;
use super::{BrokerConnection, BusError, Message, ReplyTo, with_broker_timeout};
use crate::crypto::vault::Vault;

const ENCRYPTION_CONTEXT: &[u8] = b"dead";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DeadLetter {
    pub id: Uuid,
    pub died_at: DateTime<Utc>,
    pub error: CallError,
    pub routing_key: String,
    pub reply_to: ReplyTo,
    /// The size of the body as it arrived. `body` itself is cut to the maximum size of a request.
    pub bytes: usize,
    #[serde(skip)]
    pub body: Vec<u8>,
}

impl DeadLetter {
    pub fn new(routing_key: &str, reply_to: &ReplyTo, body: &[u8], error: CallError) -> Self {
        Self {
            id: Uuid::new_v4(),
            died_at: Utc::now(),
            error,
            routing_key: routing_key.to_owned(),
            reply_to: reply_to.clone(),
            bytes: body.len(),
            body: body[..body.len().min(MAX_REQUEST_BYTES)].to_vec(),
        }
    }

    /// Builds the message for the dead-letter queue: one line of JSON followed by the body,
    /// encrypted together.
    pub fn to_message(&self, topology: &Topology, vault: &Vault) -> Message {
        let plain = [&json::to_bytes(self), &b"\n"[..], &self.body].concat();
        Message::new(
            "",
            &topology.dead_queue(),
            "application/octet-stream",
            vault.seal(ENCRYPTION_CONTEXT, plain),
        )
    }

    /// Rebuilds the message as its sender published it.
    pub fn to_replay_message(&self, topology: &Topology) -> Message {
        let mut message = Message::new(
            &topology.requests_exchange,
            &self.routing_key,
            "application/json",
            self.body.clone(),
        );
        if let Some(queue) = self.reply_to.queue.as_deref().and_then(to_short_string) {
            message.properties = message.properties.with_reply_to(queue);
        }
        if let Some(id) = self
            .reply_to
            .correlation_id
            .as_deref()
            .and_then(to_short_string)
        {
            message.properties = message.properties.with_correlation_id(id);
        }
        message
    }

    fn open(vault: &Vault, sealed: Vec<u8>) -> Option<Self> {
        let plain = vault.open(ENCRYPTION_CONTEXT, sealed).ok()?;
        let end = plain.iter().position(|byte| *byte == b'\n')?;
        Some(Self {
            body: plain[end + 1..].to_vec(),
            ..serde_json::from_slice(&plain[..end]).ok()?
        })
    }
}

/// Deletes the messages whose AMQP properties no consumer can decode, and returns how many there
/// were. Each may hold an API key, and no process can read one in order to encrypt it.
pub async fn purge_undecodable(
    connection: &BrokerConnection,
    topology: &Topology,
) -> Result<u32, BusError> {
    let queue = topology.undecodable_queue();
    with_broker_timeout(
        connection
            .channel()
            .await?
            .queue_purge(queue.as_str().into(), QueuePurgeOptions::default()),
    )
    .await
}

/// Reads through the dead-letter queue once, oldest first. Entries that are not removed are
/// requeued when the connection closes.
pub struct DeadLetterReader {
    channel: Channel,
    queue: String,
    vault: Vault,
    remaining: u32,
}

/// One message of the dead-letter queue. `letter` is `None` if this master key cannot decrypt it.
pub struct DeadLetterEntry {
    pub letter: Option<DeadLetter>,
    acker: Acker,
}

impl DeadLetterEntry {
    pub async fn remove(self) -> Result<(), BusError> {
        with_broker_timeout(self.acker.ack(BasicAckOptions::default()))
            .await
            .map(drop)
    }
}

impl DeadLetterReader {
    pub async fn new(
        connection: &BrokerConnection,
        topology: &Topology,
        vault: Vault,
    ) -> Result<Self, BusError> {
        let channel = connection.channel().await?;
        let queue = topology.dead_queue();
        let options = QueueDeclareOptions {
            passive: true,
            ..Default::default()
        };
        let left = with_broker_timeout(channel.queue_declare(
            queue.as_str().into(),
            options,
            FieldTable::default(),
        ))
        .await?;
        Ok(Self {
            channel,
            queue,
            vault,
            remaining: left.message_count(),
        })
    }

    /// Returns the next entry. It stops after as many entries as the queue held at the start, so
    /// that a replayed message which is dead-lettered again is not seen twice.
    pub async fn next(&mut self) -> Result<Option<DeadLetterEntry>, BusError> {
        let Some(left) = self.remaining.checked_sub(1) else {
            return Ok(None);
        };
        self.remaining = left;
        let got = with_broker_timeout(
            self.channel
                .basic_get(self.queue.as_str().into(), BasicGetOptions::default()),
        )
        .await?;
        Ok(got.map(|got| DeadLetterEntry {
            letter: DeadLetter::open(&self.vault, got.delivery.data),
            acker: got.delivery.acker,
        }))
    }
}

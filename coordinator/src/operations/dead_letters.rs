//! The operator's routes for the dead queue, whose messages belong to no known tenant.

use axum::Json;
use axum::extract::State;
use toolbus_core::redaction::masking;
use toolbus_infra::amqp::dead_letters::{DeadLetter, DeadReader};
use toolbus_infra::amqp::{BusError, Link};
use toolbus_schemas::api::{DeadMessage, Page, Removed};
use toolbus_schemas::{CallError, excerpt};

use crate::ingress::http::authorize::Changed;
use crate::ingress::http::extract::Id;
use crate::ingress::http::{Answer, App, Failure, removed, turn, whole};

/// A queue can only be read from its oldest message on. `toolbus dead` reaches the messages beyond this limit.
const MOST_READ: usize = 100;
const MOST_BYTES_READ: usize = 64 << 20;
const PREVIEW_BYTES: usize = 2048;

impl From<BusError> for Failure {
    fn from(error: BusError) -> Self {
        tracing::warn!(%error, "a route cannot use the broker");
        CallError::unavailable("RabbitMQ").into()
    }
}

pub(crate) async fn list(State(app): State<App>) -> Answer<Json<Page<DeadMessage>>> {
    let mut all = Vec::new();
    read(&app, |letter| {
        let DeadLetter { id, died_at, error, routing_key, bytes, body, .. } = letter.clone();
        let text = masking::keys(&String::from_utf8_lossy(&body[..body.len().min(8 * PREVIEW_BYTES)]));
        let preview = excerpt(&masking::clean(&text), PREVIEW_BYTES).into_owned();
        all.push(DeadMessage { id: id.to_string(), died_at, error, routing_key, bytes, preview });
        None
    })
    .await?;
    Ok(whole(all))
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Fate {
    Replay,
    Drop,
}

pub(crate) async fn remove(State(app): State<App>, Id(id): Id, fate: Fate) -> Answer<Changed<Removed>> {
    removed(read(&app, |letter| (letter.id.to_string() == id).then_some(fate)).await?, "dead message", id)
}

/// Reads messages until `judge` decides to replay or drop one, and returns whether it did. Only one scan runs at a time, since each hides the messages that it has read from the others.
async fn read(app: &App, mut judge: impl FnMut(&DeadLetter) -> Option<Fate>) -> Answer<bool> {
    let (backplane, _turn) = (&app.coordinator.backplane, turn(&app.dead_queue).await?);
    let link = Link::open(&backplane.broker, "dead queue").await?;
    let read = async {
        let (mut reader, mut bytes) = (DeadReader::new(&link, backplane.topology(), backplane.vault.clone()).await?, 0);
        for _ in 0..MOST_READ {
            let Some(mut entry) = reader.next().await?.filter(|_| bytes < MOST_BYTES_READ) else { break };
            let Some(letter) = entry.letter.take() else { continue };
            bytes += letter.body.len();
            let Some(fate) = judge(&letter) else { continue };
            if fate == Fate::Replay
                && !backplane.publisher.deliver(&[], &[letter.to_replay(backplane.topology())]).await?
            {
                return Err(BusError::Closed);
            }
            return entry.remove().await.map(|()| true);
        }
        Ok(false)
    };
    let found = read.await;
    link.close().await;
    Ok(found?)
}

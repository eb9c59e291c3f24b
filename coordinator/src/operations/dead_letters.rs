//! The operator's routes for the dead queue, whose messages belong to no known tenant.

use axum::Json;
use axum::extract::State;
use toolbus_core::redaction::masking;
use toolbus_infra::amqp::dead_letters::{DeadLetter, DeadLetterReader};
use toolbus_infra::amqp::{BrokerConnection, BusError};
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{DeadMessage, Page, Removed};
use toolbus_schemas::{CallError, excerpt};

use crate::ingress::http::authorize::Audited;
use crate::ingress::http::extract::PathId;
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiError, ApiResult, App, acquire_permit, removed, single_page};

/// A queue can only be read from its oldest message on. `toolbus dead` reaches the messages beyond
/// this limit.
const MAX_MESSAGES_READ: usize = 100;
const MAX_BYTES_READ: usize = 64 << 20;
const PREVIEW_BYTES: usize = 2048;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListDead::handled_by(list),
        endpoints::ReplayDead::handled_by(replay),
        endpoints::DropDead::handled_by(discard),
    ]
}

impl From<BusError> for ApiError {
    fn from(error: BusError) -> Self {
        tracing::warn!(%error, "a route cannot use the broker");
        CallError::unavailable("RabbitMQ").into()
    }
}

async fn list(State(app): State<App>) -> ApiResult<Json<Page<DeadMessage>>> {
    let mut all = Vec::new();
    scan(&app, |letter| {
        let DeadLetter {
            id,
            died_at,
            error,
            routing_key,
            bytes,
            body,
            ..
        } = letter.clone();
        let text = masking::mask_api_keys(&String::from_utf8_lossy(
            &body[..body.len().min(8 * PREVIEW_BYTES)],
        ));
        let preview = excerpt(&masking::sanitize(&text), PREVIEW_BYTES).into_owned();
        all.push(DeadMessage {
            id: id.to_string(),
            died_at,
            error,
            routing_key,
            bytes,
            preview,
        });
        None
    })
    .await?;
    Ok(single_page(all))
}

#[derive(Clone, Copy, PartialEq)]
enum Disposition {
    Replay,
    Drop,
}

async fn replay(app: State<App>, id: PathId) -> ApiResult<Audited<Removed>> {
    remove(app, id, Disposition::Replay).await
}

async fn discard(app: State<App>, id: PathId) -> ApiResult<Audited<Removed>> {
    remove(app, id, Disposition::Drop).await
}

async fn remove(
    State(app): State<App>,
    PathId(id): PathId,
    disposition: Disposition,
) -> ApiResult<Audited<Removed>> {
    removed(
        scan(&app, |letter| {
            (letter.id.to_string() == id).then_some(disposition)
        })
        .await?,
        "dead message",
        id,
    )
}

/// Reads messages until `judge` decides to replay or drop one, and returns whether it did. Only one
/// scan runs at a time, since each hides the messages that it has read from the others.
async fn scan(
    app: &App,
    mut judge: impl FnMut(&DeadLetter) -> Option<Disposition>,
) -> ApiResult<bool> {
    let infra = &app.coordinator.infra;
    let _permit = acquire_permit(&app.dead_queue).await?;
    let link = BrokerConnection::open(&infra.broker, "dead queue").await?;
    let read = async {
        let mut reader =
            DeadLetterReader::new(&link, infra.topology(), infra.vault.clone()).await?;
        let mut bytes = 0;
        for _ in 0..MAX_MESSAGES_READ {
            let Some(mut entry) = reader.next().await?.filter(|_| bytes < MAX_BYTES_READ) else {
                break;
            };
            let Some(letter) = entry.letter.take() else {
                continue;
            };
            bytes += letter.body.len();
            let Some(disposition) = judge(&letter) else {
                continue;
            };
            if disposition == Disposition::Replay
                && !infra
                    .publisher
                    .publish_mandatory(&[], &[letter.to_replay_message(infra.topology())])
                    .await?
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

//! `/v1/events`: a tenant's lifecycle events as server-sent events. An event's id is its position
//! in the tenant's stream.

pub(crate) mod readers;
pub(crate) mod sql;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::HeaderMap;
use axum::response::sse::{Event as Frame, KeepAlive, Sse};
use futures::{StreamExt, stream};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio::time::sleep;
use toolbus_infra::amqp::BrokerConnection;
use toolbus_infra::amqp::stream::{StreamReader, StreamStart};
use toolbus_infra::postgres;
use toolbus_schemas::api::endpoints::{self, EventStream};
use toolbus_schemas::{CallError, Code, Event};

use self::readers::{MAX_READERS, MAX_READERS_PER_TENANT};
use crate::access::Authenticator;
use crate::access::Bearer;
use crate::ingress::http::extract::{BearerSecret, TenantMember};
use crate::ingress::http::handler::{HandledBy, RawReply, RouteHandler};
use crate::ingress::http::{ApiResult, App, acquire_permit};

const FRAME_BUFFER: usize = 32;
const KEY_CHECK_INTERVAL: Duration = Duration::from_secs(5);
/// After this long the client must reconnect, which also records that the stream is still in use.
const MAX_STREAM_DURATION: Duration = Duration::from_hours(1);

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![endpoints::FollowEvents::handled_by(follow)]
}

struct Subscription {
    app: App,
    bearer: Arc<Bearer>,
    reader: StreamReader,
    epoch: i64,
    /// The offset that must come next, or events are missing.
    expected_offset: Option<i64>,
    _slots: [OwnedSemaphorePermit; 2],
}

async fn follow(
    State(app): State<App>,
    TenantMember(bearer): TenantMember,
    BearerSecret(secret): BearerSecret,
    headers: HeaderMap,
) -> ApiResult<RawReply<EventStream<Event>>> {
    let infra = &app.coordinator.infra;
    let readers = &app.event_readers;
    let tenant_id = &bearer.tenant_id;
    let own = readers
        .tenant_slots
        .get_with_by_ref(tenant_id, || Semaphore::new(MAX_READERS_PER_TENANT).into());
    let (Ok(own), Ok(any)) = (
        own.try_acquire_owned(),
        Arc::clone(&readers.slots).try_acquire_owned(),
    ) else {
        return Err(CallError::new(
            Code::TOO_MANY_CALLS,
            format!(
                "a tenant may have {MAX_READERS_PER_TENANT} streams of events open, and a \
                coordinator {MAX_READERS}: close one, or read from the bus"
            ),
        )
        .into());
    };
    let last = headers
        .get("last-event-id")
        .filter(|id| !id.is_empty())
        .map(|id| {
            let position = id.to_str().ok().and_then(|id| id.split_once('-'));
            let position = position.and_then(|(epoch, offset)| {
                Some((
                    epoch.parse::<i64>().ok()?,
                    offset.parse::<i64>().ok()?.checked_add(1)?,
                ))
            });
            position.filter(|(_, next)| *next > 0).ok_or_else(|| {
                CallError::for_field(
                    Code::MALFORMED,
                    "Last-Event-ID",
                    "must be an `id:` of this stream",
                )
            })
        });
    let last = last.transpose()?;
    let epoch = sql::touch(&infra.store, tenant_id).await?;
    let (start, expected) = match last {
        None => (StreamStart::Now, None),
        Some((of, next)) if of == epoch => (StreamStart::At(next), Some(next)),
        Some(_) => (StreamStart::First, Some(i64::MIN)),
    };
    let link = {
        let mut link = readers.link.lock().await;
        match link.clone().filter(BrokerConnection::is_open) {
            Some(open) => open,
            None => link
                .insert(BrokerConnection::open(&infra.broker, "events").await?)
                .clone(),
        }
    };
    let reader = StreamReader::open(&link, infra.topology(), (tenant_id, epoch), start).await?;
    metrics::gauge!("toolbus_event_readers").increment(1);
    let subscription = Subscription {
        app: app.clone(),
        bearer: Arc::clone(&bearer),
        reader,
        epoch,
        expected_offset: expected,
        _slots: [own, any],
    };
    // The stream runs in its own task, so that a client which stops reading still releases its
    // slots.
    let (frames, mut to_send) = mpsc::channel(FRAME_BUFFER);
    tokio::spawn(async move {
        let refused = until_refused(&app.coordinator.access, &secret);
        tokio::select! {
            _ = subscription.send(&frames) => {}
            () = frames.closed() => {}
            () = app.stop.cancelled() => {}
            _ = tokio::time::timeout(MAX_STREAM_DURATION, refused) => {}
        }
    });
    let frames = stream::iter([Frame::default().comment("following")])
        .chain(stream::poll_fn(move |context| to_send.poll_recv(context)));
    let stream = Sse::new(frames.map(Ok::<_, Infallible>)).keep_alive(KeepAlive::default());
    Ok(RawReply::new(([("x-accel-buffering", "no")], stream)))
}

async fn until_refused(access: &Authenticator, secret: &str) {
    while !access
        .authenticate(secret)
        .await
        .is_err_and(|error| error.code != Code::UNAVAILABLE)
    {
        sleep(KEY_CHECK_INTERVAL).await;
    }
}

impl Subscription {
    async fn send(mut self, frames: &mpsc::Sender<Frame>) -> Option<Infallible> {
        loop {
            for frame in self.next().await? {
                frames.send(frame).await.ok()?;
            }
        }
    }

    /// Returns the frames for the next event. `None` ends the stream, and the client then resumes
    /// it.
    async fn next(&mut self) -> Option<Vec<Frame>> {
        let (offset, body) = self.reader.next().await.ok()?;
        // Each segment of a stream begins with a record of the broker's own, which takes an offset.
        let has_gap = self
            .expected_offset
            .replace(offset + 1)
            .is_some_and(|expected| ![offset, offset - 1].contains(&expected));
        let mut frames = Vec::from_iter(has_gap.then(|| {
            Frame::default()
                .event("gap")
                .data(r#"{"message": "some events are no longer kept"}"#)
        }));
        if let Ok(event) = serde_json::from_slice::<Event>(&body)
            && self.may_see(&event).await?
        {
            frames.push(
                Frame::default()
                    .id(format!("{}-{offset}", self.epoch))
                    .json_data(&event)
                    .ok()?,
            );
        }
        Some(frames)
    }

    async fn may_see(&self, Event { data, .. }: &Event) -> Option<bool> {
        let bearer = &self.bearer;
        let is_own_tenant = data.tenant_id == bearer.tenant_id.as_str();
        if bearer.can_read_whole_tenant()
            || !is_own_tenant
            || bearer
                .agent_did()
                .is_some_and(|own| data.agent_did.as_ref() != Some(own))
        {
            return Some(is_own_tenant && bearer.can_read_whole_tenant());
        }
        let _permit = acquire_permit(&self.app.event_readers.lookups).await.ok()?;
        let found = postgres::executions::by_invocation(
            &self.app.coordinator.infra.store,
            &bearer.tenant_id,
            &data.invocation_id,
        )
        .await
        .ok()?;
        Some(found.is_some_and(|found| bearer.can_see(&found.execution)))
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        metrics::gauge!("toolbus_event_readers").decrement(1);
    }
}

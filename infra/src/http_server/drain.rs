//! Reads and discards the rest of a request's body when the request is answered without it.
//! Otherwise the connection would close on a client that is still sending, and the client would see
//! a broken pipe in place of the refusal.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use hyper::Request;
use hyper::body::{Body, Bytes, Frame, Incoming, SizeHint};
use hyper::header::EXPECT;
use tokio::time::{sleep, timeout};
use tokio_util::task::TaskTracker;

use super::{BODY_TIMEOUT, PROGRESS_TIMEOUT};

const MAX_DRAINED_BYTES: usize = 128 << 20;
/// A body of up to this size is drained at once.
const SMALL_BODY_BYTES: u64 = 64 << 10;
/// A larger body waits this long for each drain under way, so that in a flood the drains do not
/// delay the other refusals.
const STAGGER: Duration = Duration::from_millis(10);
const MAX_STAGGER: Duration = Duration::from_secs(5);

/// A request's body that is drained if it is dropped before its end.
pub(super) struct DrainOnDrop {
    /// This is `None` only during the drop.
    body: Option<Incoming>,
    /// This is false for a client that waits to be asked for the body, that has finished, or that
    /// has kept its reader waiting.
    is_client_sending: bool,
    drains: TaskTracker,
}

impl DrainOnDrop {
    pub(super) fn wrap(request: Request<Incoming>, drains: &TaskTracker) -> Request<Self> {
        let is_client_sending = !request.headers().contains_key(EXPECT);
        request.map(|body| Self {
            body: Some(body),
            is_client_sending,
            drains: drains.clone(),
        })
    }
}

impl Body for DrainOnDrop {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(body) = &mut self.body else {
            return Poll::Ready(None);
        };
        let polled = Pin::new(body).poll_frame(context);
        self.is_client_sending = matches!(polled, Poll::Ready(Some(Ok(_))));
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for DrainOnDrop {
    fn drop(&mut self) {
        if self.is_client_sending
            && !self.is_end_stream()
            && let Some(body) = self.body.take()
        {
            let draining = drain(body, self.drains.len());
            self.drains.spawn(timeout(BODY_TIMEOUT, draining));
        }
    }
}

async fn drain(mut body: Incoming, earlier_drains: usize) {
    let bytes_left = body.size_hint().upper();
    if bytes_left.is_none_or(|bytes| bytes > SMALL_BODY_BYTES) {
        sleep((STAGGER * earlier_drains as u32).min(MAX_STAGGER)).await;
    }
    let mut drained_bytes = 0;
    while drained_bytes <= MAX_DRAINED_BYTES {
        let next_frame = poll_fn(|context| Pin::new(&mut body).poll_frame(context));
        let Ok(Some(Ok(frame))) = timeout(PROGRESS_TIMEOUT, next_frame).await else {
            return;
        };
        drained_bytes += frame.data_ref().map_or(0, Bytes::len);
    }
}

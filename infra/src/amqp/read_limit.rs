//! Limits how many bytes a connection reads ahead of its consumer.
//!
//! RabbitMQ counts prefetch only in messages, and the client library reads everything that the
//! broker sends. So the limit is enforced at the socket: once it is reached nothing more is read,
//! and the messages stay with the broker.

use std::io::{self, Read, Write};
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker, ready};
use std::time::{Duration, Instant};

use async_rs::traits::{Reactor, RuntimeKit};
use async_rs::util::RuntimeParts;
use async_rs::{Runtime, Tokio};
use futures::{AsyncRead, AsyncWrite, Stream};
use parking_lot::Mutex;

const READ_AHEAD_BYTES: usize = 2 << 20;

/// The read-ahead allowance of one connection. Reading is unlimited until the first call of
/// [`Self::refill`].
#[derive(Clone, Debug, Default)]
pub(super) struct ReadAheadLimiter(Arc<Mutex<State>>);

#[derive(Debug, Default)]
struct State {
    bytes_left: Option<usize>,
    reader: Option<Waker>,
    consumer: Option<Waker>,
    is_abandoned: bool,
}

impl ReadAheadLimiter {
    /// Resets the allowance, for a consumer that has taken every delivery. The consumer is woken if
    /// the allowance runs out again before a whole delivery has arrived.
    pub(super) fn refill(&self, consumer: &Waker) {
        let mut state = self.0.lock();
        state.bytes_left = Some(READ_AHEAD_BYTES);
        state.consumer = Some(consumer.clone());
        if let Some(reader) = state.reader.take() {
            reader.wake();
        }
    }

    /// Notes that the consumer has gone, so that the connection fails where it would have waited
    /// for a refill.
    pub(super) fn abandon(&self) {
        let mut state = self.0.lock();
        state.is_abandoned = true;
        if let Some(reader) = state.reader.take() {
            reader.wake();
        }
    }

    /// Returns a runtime whose sockets obey this limiter. Use it for one connection only.
    pub(super) fn runtime(&self) -> Runtime<impl RuntimeKit + Clone + Send + Sync + 'static> {
        Runtime::new(RuntimeParts::new(
            Tokio::current(),
            LimitedReactor {
                inner: Tokio::current(),
                limiter: self.clone(),
            },
        ))
    }

    fn poll_may_read(&self, context: &Context) -> Poll<io::Result<()>> {
        let mut state = self.0.lock();
        if state.bytes_left != Some(0) {
            return Poll::Ready(Ok(()));
        }
        if state.is_abandoned {
            return Poll::Ready(Err(io::ErrorKind::ConnectionAborted.into()));
        }
        state.reader = Some(context.waker().clone());
        if let Some(consumer) = state.consumer.take() {
            consumer.wake();
        }
        Poll::Pending
    }
}

#[derive(Clone, Debug)]
struct LimitedReactor {
    inner: Tokio,
    limiter: ReadAheadLimiter,
}

impl Reactor for LimitedReactor {
    type TcpStream = LimitedSocket;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.inner.register(socket)
    }

    fn sleep(&self, span: Duration) -> Self::Sleep {
        self.inner.sleep(span)
    }

    fn interval(&self, span: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.inner.interval(span)
    }

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<LimitedSocket>> + Send + 'static {
        let connecting = self.inner.tcp_connect_addr(address);
        let limiter = self.limiter.clone();
        async move {
            Ok(LimitedSocket {
                socket: connecting.await?,
                limiter,
            })
        }
    }
}

struct LimitedSocket {
    socket: <Tokio as Reactor>::TcpStream,
    limiter: ReadAheadLimiter,
}

impl AsyncRead for LimitedSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        ready!(self.limiter.poll_may_read(context))?;
        let read = ready!(Pin::new(&mut self.socket).poll_read(context, buffer))?;
        if let Some(left) = &mut self.limiter.0.lock().bytes_left {
            *left = left.saturating_sub(read);
        }
        Poll::Ready(Ok(read))
    }
}

impl AsyncWrite for LimitedSocket {
    fn poll_write(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.socket).poll_write(context, bytes)
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_close(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_close(context)
    }
}

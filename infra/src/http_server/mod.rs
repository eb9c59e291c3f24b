//! Serves HTTP with a limit on the number of connections, and on how long each may go without
//! progress.
//!
//! A connection counts as idle unless it is serving an authenticated request. When there are too
//! many connections, the one that has been idle the longest is closed, so that an unauthenticated
//! client cannot lock out a health probe or a caller.

mod drain;

use std::collections::BTreeMap;
use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::Router;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rustix::process::{Resource, getrlimit};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{Instant, Sleep, sleep};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use self::drain::DrainOnDrop;

/// The time allowed for a request's head, counted from the last response, and for each piece of a
/// body or a response.
pub const PROGRESS_TIMEOUT: Duration = Duration::from_secs(25);
/// The time allowed for the whole of a request's body.
pub const BODY_TIMEOUT: Duration = Duration::from_secs(120);
/// A request is refused if its head has not ended within this many bytes.
const MAX_HEAD_BYTES: usize = 32 << 10;
/// One connection is allowed for each this many bytes of the memory budget.
const BUDGET_PER_CONNECTION: usize = 48 << 10;
const MAX_IDLE_CONNECTIONS: usize = 2048;
/// A connection is not closed to make room before it has had this long to send its request.
const NEW_CONNECTION_GRACE: Duration = Duration::from_millis(250);
const ACCEPT_RETRY_PAUSE: Duration = Duration::from_millis(10);

/// Returns how many connections the process can afford. A quarter of the file descriptors is left
/// for the services, for files and for outgoing requests.
pub fn max_connections(memory_bytes: usize) -> usize {
    let descriptors = getrlimit(Resource::Nofile)
        .current
        .map_or(usize::MAX, |limit| limit as usize);
    (descriptors / 4 * 3).min(memory_bytes / BUDGET_PER_CONNECTION)
}

/// Serves until `stop`, and then until the requests that are under way have been answered.
pub async fn serve(
    listener: TcpListener,
    routes: Router,
    max_connections: usize,
    stop: CancellationToken,
) {
    let idle = IdleConnections::default();
    let tasks = TaskTracker::new();
    let drains = TaskTracker::new();
    let accept = async {
        for number in 0_u64.. {
            match listener.accept().await {
                Ok((socket, _)) => {
                    // A connection that is being closed still counts, but ends within moments.
                    while tasks.len() >= max_connections
                        || idle.0.lock().len() >= MAX_IDLE_CONNECTIONS
                    {
                        if idle.close_oldest()
                            && tasks.len() < max_connections + max_connections / 16
                        {
                            break;
                        }
                        sleep(ACCEPT_RETRY_PAUSE).await;
                    }
                    let connection = Connection::new(number, idle.clone());
                    tasks.spawn(serve_connection(
                        socket,
                        routes.clone(),
                        connection,
                        drains.clone(),
                        stop.clone(),
                    ));
                }
                Err(_) => sleep(ACCEPT_RETRY_PAUSE).await,
            }
        }
    };
    stop.run_until_cancelled(accept).await;
    drop(listener);
    tasks.close();
    tasks.wait().await;
}

async fn serve_connection(
    socket: TcpStream,
    routes: Router,
    connection: Connection,
    drains: TaskTracker,
    stop: CancellationToken,
) {
    let _ = socket.set_nodelay(true);
    let routes = TowerToHyperService::new(routes);
    let service = service_fn(|request| {
        let mut request = DrainOnDrop::wrap(request, &drains);
        connection.set_idle(true);
        request.extensions_mut().insert(connection.clone());
        routes.call(request)
    });
    let mut builder = http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(PROGRESS_TIMEOUT)
        .max_buf_size(MAX_HEAD_BYTES);
    let mut serving = pin!(builder.serve_connection(
        TokioIo::new(WriteTimeoutSocket {
            socket,
            stall_timer: None
        }),
        service
    ));
    let serve = async {
        if stop.run_until_cancelled(serving.as_mut()).await.is_none() {
            serving.as_mut().graceful_shutdown();
            let _ = serving.await;
        }
    };
    let open = metrics::gauge!("toolbus_http_connections");
    open.increment(1);
    connection.0.closed.run_until_cancelled(serve).await;
    open.decrement(1);
    connection.0.closed.cancel();
    connection.set_idle(false);
}

/// The tokens that close idle connections, ordered by when each became idle and then by its number.
#[derive(Clone, Default)]
struct IdleConnections(Arc<Mutex<BTreeMap<(Instant, u64), CancellationToken>>>);

impl IdleConnections {
    fn close_oldest(&self) -> bool {
        let mut idle = self.0.lock();
        let Some(oldest) = idle
            .first_entry()
            .filter(|oldest| oldest.key().0.elapsed() >= NEW_CONNECTION_GRACE)
        else {
            return false;
        };
        oldest.remove().cancel();
        metrics::counter!("toolbus_limits_reached_total", "limit" => "connections").increment(1);
        true
    }
}

/// A handle to a client's connection. Every request carries one in its extensions.
#[derive(Clone)]
pub struct Connection(Arc<ConnectionState>);

struct ConnectionState {
    number: u64,
    idle: IdleConnections,
    idle_since: Mutex<Option<Instant>>,
    closed: CancellationToken,
}

/// Keeps a connection from being closed to make room, until this is dropped.
pub struct InUseGuard(Connection);

impl Connection {
    fn new(number: u64, idle: IdleConnections) -> Self {
        let state = ConnectionState {
            number,
            idle,
            idle_since: Mutex::new(None),
            closed: CancellationToken::new(),
        };
        let connection = Self(state.into());
        connection.set_idle(true);
        connection
    }

    pub fn mark_in_use(self) -> InUseGuard {
        self.set_idle(false);
        InUseGuard(self)
    }

    fn set_idle(&self, is_idle: bool) {
        let ConnectionState {
            number,
            idle,
            idle_since,
            closed,
        } = &*self.0;
        let mut idle = idle.0.lock();
        let now = (is_idle && !closed.is_cancelled()).then(Instant::now);
        if let Some(earlier) = std::mem::replace(&mut *idle_since.lock(), now) {
            idle.remove(&(earlier, *number));
        }
        idle.extend(now.map(|now| ((now, *number), closed.clone())));
    }
}

impl Drop for InUseGuard {
    fn drop(&mut self) {
        self.0.set_idle(true);
    }
}

/// A socket whose writes fail once the peer has not read for [`PROGRESS_TIMEOUT`].
struct WriteTimeoutSocket {
    socket: TcpStream,
    stall_timer: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeoutSocket {
    fn poll_read(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for WriteTimeoutSocket {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[io::IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        pieces: &[io::IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.socket).poll_write_vectored(context, pieces);
        if written.is_ready() {
            self.stall_timer = None;
            return written;
        }
        let stalled = self
            .stall_timer
            .get_or_insert_with(|| Box::pin(sleep(PROGRESS_TIMEOUT)));
        stalled
            .as_mut()
            .poll(context)
            .map(|()| Err(io::ErrorKind::TimedOut.into()))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}

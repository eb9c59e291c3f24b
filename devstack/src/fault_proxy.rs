//! A loopback TCP proxy that can be cut, stalled, slowed or pointed elsewhere, to test how a
//! service's clients cope.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

/// A proxy in front of one service. It runs in the runtime that started it, and closes with all its
/// connections when dropped.
pub struct FaultProxy {
    port: u16,
    service_port: u16,
    state: watch::Sender<State>,
    task: AbortHandle,
}

#[derive(Clone, Default)]
struct State {
    targets: Vec<u16>,
    cuts: u32,
    is_cut: bool,
    is_stalled: bool,
    delay: Duration,
}

impl FaultProxy {
    pub async fn start(service_port: u16) -> io::Result<Self> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let (state, watched) = watch::channel(State {
            targets: vec![service_port],
            ..State::default()
        });
        Ok(Self {
            port: listener.local_addr()?.port(),
            service_port,
            state,
            task: tokio::spawn(run_accept_loop(listener, watched)).abort_handle(),
        })
    }

    /// Rewrites the service's URL to go through this proxy.
    pub fn url(&self, service_url: &str) -> String {
        service_url.replace(
            &format!("127.0.0.1:{}", self.service_port),
            &format!("127.0.0.1:{}", self.port),
        )
    }

    /// Closes every connection, and each new one, until [`FaultProxy::restore`].
    pub fn cut(&self) {
        self.state
            .send_modify(|state| (state.cuts, state.is_cut) = (state.cuts + 1, true));
    }

    /// Keeps every connection open and forwards nothing, until [`FaultProxy::restore`].
    pub fn stall(&self) {
        self.state.send_modify(|state| state.is_stalled = true);
    }

    /// Delays all traffic by `delay`, in each direction.
    pub fn set_delay(&self, delay: Duration) {
        self.state.send_modify(|state| state.delay = delay);
    }

    pub fn restore(&self) {
        self.state.send_modify(|state| {
            (state.is_cut, state.is_stalled, state.delay) = (false, false, Duration::ZERO)
        });
    }

    /// Sends new connections round-robin to those of `ports` that listen, and leaves existing
    /// connections where they are.
    pub fn set_targets(&self, ports: &[u16]) {
        self.state
            .send_modify(|state| state.targets = ports.to_vec());
    }
}

impl Drop for FaultProxy {
    fn drop(&mut self) {
        self.task.abort();
    }
}

async fn run_accept_loop(listener: TcpListener, state: watch::Receiver<State>) {
    let mut connections = JoinSet::new();
    let mut connection_number = 0;
    while let Ok((client, _)) = listener.accept().await {
        while connections.try_join_next().is_some() {}
        connections.spawn(proxy_connection(client, connection_number, state.clone()));
        connection_number += 1;
    }
}

async fn proxy_connection(
    mut client: TcpStream,
    connection_number: usize,
    mut state: watch::Receiver<State>,
) -> io::Result<()> {
    let State {
        targets,
        cuts,
        is_cut,
        ..
    } = state.borrow().clone();
    if is_cut {
        return Ok(());
    }
    let rotated = (0..targets.len()).map(|index| {
        (
            Ipv4Addr::LOCALHOST,
            targets[(connection_number + index) % targets.len()],
        )
            .into()
    });
    let mut server = TcpStream::connect(&*rotated.collect::<Vec<SocketAddr>>()).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    let (from_client, to_client) = client.split();
    let (from_server, to_server) = server.split();
    let up = forward_bytes(from_client, to_server, state.clone());
    let down = forward_bytes(from_server, to_client, state.clone());
    tokio::select! {
        ended = up => ended,
        ended = down => ended,
        _ = state.wait_for(|state| state.cuts != cuts) => Ok(()),
    }
}

async fn forward_bytes(
    mut from: ReadHalf<'_>,
    mut to: WriteHalf<'_>,
    mut state: watch::Receiver<State>,
) -> io::Result<()> {
    let mut buffer = vec![0; 64 * 1024];
    loop {
        let count = from.read(&mut buffer).await;
        let delay = state
            .wait_for(|state| !state.is_stalled)
            .await
            .map_err(io::Error::other)?
            .delay;
        if !delay.is_zero() {
            tokio::time::sleep(delay).await;
        }
        match count? {
            0 => return Ok(()),
            count => to.write_all(&buffer[..count]).await?,
        }
    }
}

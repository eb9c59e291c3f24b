//! Registers the drills' tools, and serves the APIs that some of them call.

use std::net::SocketAddr;

use serde_json::Value;
use toolbus_client::{Http, Json};

/// Enough for the most connections that any drill opens at once.
const LISTEN_BACKLOG: u32 = 5000;

pub(crate) async fn register_tool(
    http: &Http,
    tool_id: &str,
    mut manifest: Value,
) -> anyhow::Result<()> {
    manifest["tool_id"] = tool_id.into();
    manifest["description"] = "Part of a benchmark or a drill.".into();
    let manifest = toolbus_core::manifest::read(Json::from(manifest).as_str().as_bytes())?;
    http.register(&manifest).await?;
    Ok(())
}

/// Serves `routes` on loopback for as long as this process runs.
pub(crate) fn serve_api(routes: axum::Router) -> std::io::Result<SocketAddr> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let address = socket.local_addr()?;
    tokio::spawn(axum::serve(socket.listen(LISTEN_BACKLOG)?, routes).into_future());
    Ok(address)
}

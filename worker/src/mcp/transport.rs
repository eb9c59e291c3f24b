//! The transport that `rmcp` is given. It inserts a call's arguments exactly as the caller wrote
//! them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, GetExtensions, JsonRpcMessage, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use tokio::sync::mpsc;
use toolbus_infra::telemetry::traces;
use toolbus_schemas::json::Tree;

use super::http::RemoteServer;
use super::pending_requests::{Outgoing, PendingRequest, PendingRequests};
use super::stdio::StdioServer;

const CAPABILITIES_POINTER: &str = "/_meta/io.modelcontextprotocol~1clientCapabilities";

#[derive(Clone)]
pub(super) enum ServerLink {
    Stdio(Arc<StdioServer>),
    Http(Arc<RemoteServer>),
}

pub(super) struct RmcpTransport {
    pub link: ServerLink,
    pub pending: Arc<PendingRequests>,
    pub inbox: mpsc::Receiver<ServerJsonRpcMessage>,
}

impl Transport<RoleClient> for RmcpTransport {
    /// Failures go to [`PendingRequests`] instead, which ends the requests that they concern.
    type Error = Infallible;

    fn send(
        &mut self,
        item: ClientJsonRpcMessage,
    ) -> impl Future<Output = Result<(), Infallible>> + Send + 'static {
        let link = self.link.clone();
        let pending = Arc::clone(&self.pending);
        let mut outgoing = Outgoing {
            message: Tree::from(&serde_json::json!(item)),
            id: None,
            state: None,
        };
        if let JsonRpcMessage::Request(request) = &item {
            outgoing.id = Some(request.id.clone());
            outgoing.state = request.request.extensions().get().cloned();
        }
        if let Some((params, request_state)) = outgoing
            .message
            .at_mut("/params")
            .zip(outgoing.state.as_ref())
        {
            for (name, value) in &request_state.raw_params {
                match params.at_mut("/_meta") {
                    Some(meta) if *name == traces::HEADER => meta.set(name, value.clone()),
                    None if *name == traces::HEADER => {
                        params.set("_meta", Tree::object([(*name, value.clone())]))
                    }
                    _ => params.set(name, value.clone()),
                }
            }
            if let Some((declared, own)) = params
                .at_mut(CAPABILITIES_POINTER)
                .zip(request_state.capabilities.clone())
            {
                *declared = own;
            }
        }
        let progress_token = outgoing
            .message
            .get("params")
            .get("_meta")
            .get("progressToken")
            .clone();
        let should_send = outgoing.id.as_ref().is_none_or(|id| {
            pending.register(
                id,
                PendingRequest {
                    state: outgoing.state.clone(),
                    progress_token,
                },
            )
        });
        let is_answer = matches!(item, JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_));
        async move {
            match link {
                _ if !should_send => {}
                ServerLink::Stdio(process) => process.send(outgoing).await,
                ServerLink::Http(remote) => remote.send(Arc::clone(&pending), outgoing).await,
            }
            if is_answer {
                let _ = pending.open_server_requests.try_update(
                    Ordering::Relaxed,
                    Ordering::Relaxed,
                    |owed| owed.checked_sub(1),
                );
            }
            Ok(())
        }
    }

    async fn receive(&mut self) -> Option<ServerJsonRpcMessage> {
        self.inbox.recv().await
    }

    /// Does nothing: the link must outlast a failed handshake, and ends with its connection.
    async fn close(&mut self) -> Result<(), Infallible> {
        Ok(())
    }
}

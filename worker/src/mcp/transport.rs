//! The transport that `rmcp` is given. It inserts a call's arguments exactly as the caller wrote them.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use rmcp::RoleClient;
use rmcp::model::{ClientJsonRpcMessage, GetExtensions, JsonRpcMessage, RequestId, ServerJsonRpcMessage};
use rmcp::transport::Transport;
use tokio::sync::mpsc;
use toolbus_infra::telemetry::traces;
use toolbus_schemas::json::Tree;

use super::http::Remote;
use super::pending_requests::{Board, Errand, Waiting};
use super::stdio::Process;

const CAPABILITIES: &str = "/_meta/io.modelcontextprotocol~1clientCapabilities";

#[derive(Clone)]
pub(super) enum Way {
    Stdio(Arc<Process>),
    Http(Arc<Remote>),
}

pub(super) struct Outgoing {
    pub message: Tree,
    /// Set if the message is a request.
    pub id: Option<RequestId>,
    pub errand: Option<Arc<Errand>>,
}

impl Outgoing {
    pub(super) fn may_send(&self) -> bool {
        self.errand.as_ref().is_none_or(|errand| errand.may_send())
    }
}

pub(super) struct Wire {
    pub way: Way,
    pub board: Arc<Board>,
    pub inbox: mpsc::Receiver<ServerJsonRpcMessage>,
}

impl Transport<RoleClient> for Wire {
    /// Failures go to [`PendingRequests`] instead, which ends the requests that they concern.
    type Error = Infallible;

    fn send(&mut self, item: ClientJsonRpcMessage) -> impl Future<Output = Result<(), Infallible>> + Send + 'static {
        let (way, board) = (self.way.clone(), Arc::clone(&self.board));
        let mut outgoing = Outgoing { message: Tree::from(&serde_json::json!(item)), id: None, errand: None };
        if let JsonRpcMessage::Request(request) = &item {
            (outgoing.id, outgoing.errand) = (Some(request.id.clone()), request.request.extensions().get().cloned());
        }
        if let Some((params, errand)) = outgoing.message.at_mut("/params").zip(outgoing.errand.as_ref()) {
            for (name, value) in &errand.raw {
                match params.at_mut("/_meta") {
                    Some(meta) if *name == traces::HEADER => meta.set(name, value.clone()),
                    None if *name == traces::HEADER => params.set("_meta", Tree::object([(*name, value.clone())])),
                    _ => params.set(name, value.clone()),
                }
            }
            if let Some((declared, own)) = params.at_mut(CAPABILITIES).zip(errand.capabilities.clone()) {
                *declared = own;
            }
        }
        let progress_token = outgoing.message.get("params").get("_meta").get("progressToken").clone();
        let is_due = outgoing
            .id
            .as_ref()
            .is_none_or(|id| board.expect(id, Waiting { errand: outgoing.errand.clone(), progress_token }));
        let is_answer = matches!(item, JsonRpcMessage::Response(_) | JsonRpcMessage::Error(_));
        async move {
            match way {
                _ if !is_due => {}
                Way::Stdio(process) => process.send(outgoing).await,
                Way::Http(remote) => remote.send(Arc::clone(&board), outgoing).await,
            }
            if is_answer {
                let _ = board.owed.try_update(Ordering::Relaxed, Ordering::Relaxed, |owed| owed.checked_sub(1));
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

//! The transport to an MCP server in a sandbox, with one message on each line of its stdin and
//! stdout.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use toolbus_schemas::Code;

use super::pending_requests::{
    FailureKind, MAX_INLINE_PARSE_BYTES, MAX_MESSAGE_BYTES, Outgoing, PendingRequests,
    RequestFailure,
};
use crate::sandbox::ResidentProcess;

const OUTBOX_CAPACITY: usize = 16;

pub(super) struct StdioServer {
    pub resident: ResidentProcess,
    outbox: mpsc::Sender<Outgoing>,
    /// Set if several callers may use the process. Its stderr is then shown to none of them.
    pub is_shared: AtomicBool,
}

impl StdioServer {
    pub(super) fn attach(
        (resident, stdin, stdout): (ResidentProcess, pipe::Sender, pipe::Receiver),
        pending: Arc<PendingRequests>,
    ) -> Arc<Self> {
        let (outbox, queued) = mpsc::channel(OUTBOX_CAPACITY);
        let process = Arc::new(Self {
            resident,
            outbox,
            is_shared: false.into(),
        });
        let weak_process = Arc::downgrade(&process);
        tokio::spawn(async move {
            let failure = tokio::select! {
                failure = read(stdout, &pending) => failure,
                () = write(stdin, queued) => None,
            };
            let Some(process) = weak_process.upgrade() else {
                return;
            };
            // No call may be given to the process while its exit is being diagnosed.
            pending.retire();
            pending.close(&match failure {
                Some(failure) => failure,
                None => process.diagnose_exit().await,
            });
            process.resident.kill();
        });
        process
    }

    pub(super) async fn send(&self, outgoing: Outgoing) {
        // If the writer has ended, every pending request is about to be failed.
        let _ = self.outbox.send(outgoing).await;
    }

    pub(super) async fn diagnose_exit(&self) -> RequestFailure {
        let (mut error, log) = self.resident.diagnose_exit().await;
        tracing::debug!(%error, "an MCP server has ended");
        if !log.is_empty() && !self.is_shared.load(Ordering::Relaxed) {
            error.message = format!("{}: {log}", error.message);
        }
        RequestFailure(
            if error.code == Code::RESOURCE_LIMIT {
                FailureKind::Rejected
            } else {
                FailureKind::OutcomeUnknown
            },
            error,
        )
    }
}

async fn write(mut stdin: pipe::Sender, mut queued: mpsc::Receiver<Outgoing>) {
    while let Some(outgoing) = queued.recv().await {
        if outgoing.may_send()
            && stdin
                .write_all(&[outgoing.message.to_json().as_str().as_bytes(), b"\n"].concat())
                .await
                .is_err()
        {
            break;
        }
    }
}

/// Reads messages until that fails. Returns `None` if the server closed its stdout.
async fn read(stdout: pipe::Receiver, pending: &PendingRequests) -> Option<RequestFailure> {
    let mut stdout = BufReader::with_capacity(64 * 1024, stdout);
    let mut line = Vec::new();
    while let Ok(1..) = (&mut stdout)
        .take(MAX_MESSAGE_BYTES as u64 + 1)
        .read_until(b'\n', &mut line)
        .await
    {
        if line.len() > MAX_MESSAGE_BYTES {
            return Some(RequestFailure::too_large());
        }
        pending.receive(&line).await;
        line.clear();
        line.shrink_to(MAX_INLINE_PARSE_BYTES);
    }
    None
}

//! The transport to an MCP server in a sandbox, with one message on each line of its stdin and stdout.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::mpsc;
use toolbus_schemas::Code;

use super::pending_requests::{Board, Fault, MOST_BYTES, QUICK_BYTES, Reach};
use super::transport::Outgoing;
use crate::sandbox::Resident;

const QUEUED: usize = 16;

pub(super) struct Process {
    pub resident: Resident,
    outbox: mpsc::Sender<Outgoing>,
    /// Set if several callers may use the process. Its stderr is then shown to none of them.
    pub is_shared: AtomicBool,
}

impl Process {
    pub(super) fn attach(
        (resident, stdin, stdout): (Resident, pipe::Sender, pipe::Receiver),
        board: Arc<Board>,
    ) -> Arc<Self> {
        let (outbox, queued) = mpsc::channel(QUEUED);
        let process = Arc::new(Self { resident, outbox, is_shared: false.into() });
        let watched = Arc::downgrade(&process);
        tokio::spawn(async move {
            let fault = tokio::select! {
                fault = read(stdout, &board) => fault,
                () = write(stdin, queued) => None,
            };
            let Some(process) = watched.upgrade() else { return };
            // No call may be given to the process while its exit is being diagnosed.
            board.retire();
            board.close(&match fault {
                Some(fault) => fault,
                None => process.autopsy().await,
            });
            process.resident.kill();
        });
        process
    }

    pub(super) async fn send(&self, outgoing: Outgoing) {
        // If the writer has ended, every pending request is about to be failed.
        let _ = self.outbox.send(outgoing).await;
    }

    pub(super) async fn autopsy(&self) -> Fault {
        let (mut error, log) = self.resident.autopsy().await;
        tracing::debug!(%error, "an MCP server has ended");
        if !log.is_empty() && !self.is_shared.load(Ordering::Relaxed) {
            error.message = format!("{}: {log}", error.message);
        }
        Fault(if error.code == Code::RESOURCE_LIMIT { Reach::Refused } else { Reach::Broken }, error)
    }
}

async fn write(mut stdin: pipe::Sender, mut queued: mpsc::Receiver<Outgoing>) {
    while let Some(outgoing) = queued.recv().await {
        if outgoing.may_send()
            && stdin.write_all(&[outgoing.message.to_json().as_str().as_bytes(), b"\n"].concat()).await.is_err()
        {
            break;
        }
    }
}

/// Reads messages until that fails. Returns `None` if the server closed its stdout.
async fn read(stdout: pipe::Receiver, board: &Board) -> Option<Fault> {
    let (mut stdout, mut line) = (BufReader::with_capacity(64 * 1024, stdout), Vec::new());
    while let Ok(1..) = (&mut stdout).take(MOST_BYTES as u64 + 1).read_until(b'\n', &mut line).await {
        if line.len() > MOST_BYTES {
            return Some(Fault::too_large());
        }
        board.hear(&line).await;
        line.clear();
        line.shrink_to(QUICK_BYTES);
    }
    None
}

//! One process of a resident function, and the tasks that write to it and read from it.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::{Semaphore, mpsc};
use tokio::time::{sleep, timeout};
use toolbus_sandbox_runner::protocol::{Report, RunEnd};
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use super::frame::Header;
use super::running_calls::RunningCalls;
use crate::sandbox::resident::StartedResident;
use crate::sandbox::{ResidentProcess, ending};
use crate::supervisor::{Closure, Supervised};

/// The most calls of an `async` function that one process runs at once.
const MAX_ASYNC_CALLS: usize = 256;
const OUTBOX_CAPACITY: usize = 16;
const READ_BUFFER_BYTES: usize = 64 << 10;
/// Reading uses the worker's CPU, which none of the tool's limits covers. It therefore pauses for
/// this long after each quota of bytes, in which a frame counts as some bytes too.
const READ_PAUSE: Duration = Duration::from_millis(4);
const BYTES_PER_PAUSE: u64 = 1 << 20;
/// Bounds one pause, during which the process's end goes unnoticed.
const MAX_PAUSES: u64 = 250;
/// This does not apply to a call's last frame, of which there are only as many as calls.
const BYTES_PER_FRAME: u64 = 8 << 10;
/// How long a new process is kept for the call that it was started for.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct FunctionProcess {
    pub(super) id: Uuid,
    pub(super) resident: ResidentProcess,
    pub(super) is_async: bool,
    /// A call takes a turn before it is sent, so none ever waits inside the process.
    pub(super) turns: Arc<Semaphore>,
    pub(super) calls: Arc<Mutex<RunningCalls>>,
    outbox: mpsc::Sender<Vec<u8>>,
    started_at: Instant,
}

impl FunctionProcess {
    /// Waits until a process has imported its tool.
    pub(super) async fn attach(
        (resident, stdin, stdout): StartedResident,
        calls: Arc<Mutex<RunningCalls>>,
        import_timeout: Duration,
        has_secrets: bool,
    ) -> Result<Arc<Self>, CallError> {
        let mut stdout = BufReader::with_capacity(READ_BUFFER_BYTES, stdout);
        let is_async = match timeout(import_timeout, Header::read(&mut stdout)).await {
            Ok(Some(header)) if header.kind == "ready" => header.number == 1,
            Ok(_) => return Err(import_error(resident.end().await, has_secrets)),
            Err(_) => {
                let seconds = import_timeout.as_secs_f64();
                let message = format!("the tool's import did not finish within {seconds} s");
                return Err(CallError::new(Code::TIMEOUT, message));
            }
        };
        let (outbox, queued) = mpsc::channel(OUTBOX_CAPACITY);
        let process = Arc::new(Self {
            id: Uuid::new_v4(),
            resident,
            is_async,
            turns: Arc::new(Semaphore::new(if is_async { MAX_ASYNC_CALLS } else { 1 })),
            calls: Arc::clone(&calls),
            outbox,
            started_at: Instant::now(),
        });
        tokio::spawn(write_frames(stdin, queued));
        tokio::spawn(read_frames(stdout, calls, Arc::downgrade(&process)));
        Ok(process)
    }

    pub(super) async fn send(&self, frame: Vec<u8>) {
        // If the writer has ended, so has the process, which the call learns from its signals.
        let _ = self.outbox.send(frame).await;
    }

    /// Kills a retired process unless one of its calls is to run on. Returns whether it did.
    pub(super) fn kill_if_unneeded(&self) -> bool {
        let is_unneeded = self.calls.lock().need_no_process();
        if is_unneeded {
            self.resident.kill();
        }
        is_unneeded
    }
}

impl Supervised for FunctionProcess {
    const GAUGE: &str = "toolbus_resident_processes";

    fn closure(&self) -> Option<Closure> {
        self.calls.lock().closure
    }

    fn is_unused_and_new(&self) -> bool {
        self.calls.lock().given == 0 && self.started_at.elapsed() < FIRST_CALL_TIMEOUT
    }
}

async fn write_frames(mut stdin: pipe::Sender, mut queued: mpsc::Receiver<Vec<u8>>) {
    let mut frames = Vec::new();
    while queued.recv_many(&mut frames, OUTBOX_CAPACITY).await > 0 {
        if stdin.write_all(&frames.concat()).await.is_err() {
            break;
        }
        frames.clear();
    }
}

/// Hands each frame to its call. Once the process closes its stdout or breaks the protocol, this
/// ends the process, and then its calls.
async fn read_frames(
    mut stdout: BufReader<pipe::Receiver>,
    calls: Arc<Mutex<RunningCalls>>,
    process: Weak<FunctionProcess>,
) {
    let mut unpaced_bytes = 0;
    while read_frame(&mut stdout, &calls, &mut unpaced_bytes)
        .await
        .is_some()
    {}
    calls.lock().close(true);
    if let Some(process) = process.upgrade() {
        let report = process.resident.end().await;
        calls.lock().end_all(report);
    }
}

async fn read_frame(
    stdout: &mut BufReader<pipe::Receiver>,
    calls: &Mutex<RunningCalls>,
    unpaced_bytes: &mut u64,
) -> Option<()> {
    let header = Header::read(stdout).await?;
    let room_for_files = calls.lock().room_for_files(header.number)?;
    let event = header.read_event(stdout, room_for_files).await?;
    calls.lock().deliver(header.number, event)?;
    *unpaced_bytes += header.body_bytes() + BYTES_PER_FRAME * u64::from(header.kind != "end");
    if *unpaced_bytes >= BYTES_PER_PAUSE {
        let quotas = std::mem::take(unpaced_bytes) / BYTES_PER_PAUSE;
        sleep(READ_PAUSE * quotas.min(MAX_PAUSES) as u32).await;
    }
    Some(())
}

fn import_error(report: Option<Report>, has_secrets: bool) -> CallError {
    let Some(report) = report else {
        return CallError::new(Code::NO_SANDBOX, "the sandbox runner gave no report");
    };
    match &report.end {
        RunEnd::NotStarted(failure) => ending::setup_error(failure.clone()),
        RunEnd::OverLimit(limit) => ending::resident_over_limit("the tool's import", *limit),
        _ => {
            let log = ending::stderr_log(has_secrets, &report);
            let message = format!("the tool's import failed: {}", log.trim());
            CallError::new(Code::TOOL_FAILED, message)
        }
    }
}

//! One process of a resident function, and the calls that it is running.

use std::collections::HashMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::io::{AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::{Semaphore, mpsc, watch};
use tokio::time::timeout;
use toolbus_sandbox_runner::protocol::{BootInstant, Report, RunEnd};
use toolbus_schemas::{CallError, Code};

use super::frame::{self, CallEvent, Frame};
use crate::sandbox::resident::StartedResident;
use crate::sandbox::{LeaseState, ResidentProcess, TempFolder, ending};
use crate::supervisor::{Closure, Supervised};

/// The most calls of an `async` function that one process runs at once.
const MAX_ASYNC_CALLS: usize = 256;
const OUTBOX_CAPACITY: usize = 16;
const EVENTS_CAPACITY: usize = 16;
const READ_BUFFER_BYTES: usize = 64 << 10;
/// How long a new process is kept for the call that it was started for.
const FIRST_CALL_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct FunctionProcess {
    pub(super) resident: ResidentProcess,
    pub(super) is_async: bool,
    /// A call takes a turn before it is sent, so none ever waits inside the process.
    pub(super) turns: Arc<Semaphore>,
    /// The process sees this folder, and each call's input files are moved into it.
    pub(super) inputs: TempFolder,
    pub(super) calls: Arc<Mutex<RunningCalls>>,
    outbox: mpsc::Sender<Vec<u8>>,
    started_at: Instant,
}

/// The calls that a process has been given, and how long it may live for their sake.
pub(super) struct RunningCalls {
    by_number: HashMap<u64, RunningCall>,
    /// How many calls the process has been given, which is also the number of the last.
    given: u64,
    /// The process has been allowed to live until then, and that cannot be taken back.
    allowed_until: BootInstant,
    lease: Duration,
    closure: Option<Closure>,
    /// Set once the process is gone, unless the runner gave no report.
    pub report: Option<Report>,
}

struct RunningCall {
    events: mpsc::Sender<CallEvent>,
    lease_state: watch::Receiver<LeaseState>,
    is_stopping: bool,
    has_overlapped: bool,
}

/// Why a process cannot take a call.
pub(super) enum Refusal {
    Closed,
    /// The process might outlive the call's lease, until that is renewed.
    LeaseEndsFirst,
}

impl RunningCalls {
    pub(super) fn new(lease: Duration) -> Arc<Mutex<Self>> {
        Arc::new(Mutex::new(Self {
            by_number: HashMap::new(),
            given: 0,
            allowed_until: BootInstant::now(),
            lease,
            closure: None,
            report: None,
        }))
    }

    /// Returns how long the runner may let the process live: no longer than the lease of any of
    /// its calls, nor than that of a call that is about to come.
    pub(super) fn extend_life(&mut self) -> BootInstant {
        let deadline = |call: &RunningCall| match *call.lease_state.borrow() {
            LeaseState::HeldUntil(deadline) => Some(deadline),
            LeaseState::Cancelled => None,
            LeaseState::Lost => Some(BootInstant::now()),
        };
        let deadlines = self.by_number.values().filter_map(deadline);
        let until = deadlines.fold(BootInstant::now() + self.lease / 2, Ord::min);
        self.allowed_until = self.allowed_until.max(until);
        self.allowed_until
    }

    /// Returns the call's number, and the events that the process will send for it. Those end once
    /// the process is gone.
    pub(super) fn add(
        &mut self,
        lease_state: &watch::Receiver<LeaseState>,
        lease_deadline: BootInstant,
    ) -> Result<(u64, mpsc::Receiver<CallEvent>), Refusal> {
        if self.closure.is_some() {
            return Err(Refusal::Closed);
        }
        if lease_deadline < self.allowed_until {
            return Err(Refusal::LeaseEndsFirst);
        }
        for other in self.by_number.values_mut() {
            other.has_overlapped = true;
        }
        let (events, receiver) = mpsc::channel(EVENTS_CAPACITY);
        let call = RunningCall {
            events,
            lease_state: lease_state.clone(),
            is_stopping: false,
            has_overlapped: !self.by_number.is_empty(),
        };
        self.given += 1;
        self.by_number.insert(self.given, call);
        Ok((self.given, receiver))
    }

    pub(super) fn has_run_alone(&self, number: u64) -> bool {
        let call = self.by_number.get(&number);
        call.is_some_and(|call| !call.has_overlapped)
    }

    pub(super) fn has_served_only_one(&self) -> bool {
        self.given == 1
    }

    fn close(&mut self, has_failed: bool) {
        let at = Instant::now();
        self.closure.get_or_insert(Closure { at, has_failed });
    }
}

impl FunctionProcess {
    /// Waits until a process has imported its tool.
    pub(super) async fn attach(
        (resident, stdin, stdout): StartedResident,
        calls: Arc<Mutex<RunningCalls>>,
        inputs: TempFolder,
        import_timeout: Duration,
        has_secrets: bool,
    ) -> Result<Arc<Self>, CallError> {
        let mut stdout = BufReader::with_capacity(READ_BUFFER_BYTES, stdout);
        let is_async = match timeout(import_timeout, frame::read(&mut stdout)).await {
            Ok(Some(Frame::Ready { is_async })) => is_async,
            Ok(_) => return Err(import_error(resident.end().await, has_secrets)),
            Err(_) => {
                let seconds = import_timeout.as_secs_f64();
                let message = format!("the tool's import did not finish within {seconds} s");
                return Err(CallError::new(Code::TIMEOUT, message));
            }
        };
        let (outbox, queued) = mpsc::channel(OUTBOX_CAPACITY);
        let process = Arc::new(Self {
            resident,
            is_async,
            turns: Arc::new(Semaphore::new(if is_async { MAX_ASYNC_CALLS } else { 1 })),
            inputs,
            calls: Arc::clone(&calls),
            outbox,
            started_at: Instant::now(),
        });
        tokio::spawn(write_frames(stdin, queued));
        tokio::spawn(read_frames(stdout, calls, Arc::downgrade(&process)));
        Ok(process)
    }

    pub(super) async fn send(&self, frame: Vec<u8>) {
        // If the writer has ended, so has the process, which the call learns from its events.
        let _ = self.outbox.send(frame).await;
    }

    /// Gives the process no more calls, since one of them must stop. It is killed as soon as no
    /// other call needs it.
    pub(super) fn retire_for(&self, number: u64) {
        let mut calls = self.calls.lock();
        calls.close(false);
        if let Some(call) = calls.by_number.get_mut(&number) {
            call.is_stopping = true;
        }
    }

    /// Kills a retired process unless one of its calls is to run on. Returns whether it did.
    pub(super) fn kill_if_unneeded(&self) -> bool {
        let calls = self.calls.lock();
        let is_unneeded =
            calls.closure.is_some() && calls.by_number.values().all(|call| call.is_stopping);
        if is_unneeded {
            self.resident.kill();
        }
        is_unneeded
    }

    pub(super) fn remove_call(&self, number: u64) {
        self.calls.lock().by_number.remove(&number);
        self.kill_if_unneeded();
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

/// Hands each frame to its call. Once the process closes its stdout or sends anything else, this
/// ends the process, and then the events of its calls.
async fn read_frames(
    mut stdout: BufReader<pipe::Receiver>,
    calls: Arc<Mutex<RunningCalls>>,
    process: Weak<FunctionProcess>,
) {
    while let Some(Frame::Call(number, event)) = frame::read(&mut stdout).await {
        let events = calls
            .lock()
            .by_number
            .get(&number)
            .map(|call| call.events.clone());
        let Some(events) = events else { break };
        // The call may have just ended.
        let _ = events.send(event).await;
    }
    calls.lock().close(true);
    if let Some(process) = process.upgrade() {
        let report = process.resident.end().await;
        let mut calls = calls.lock();
        calls.report = report;
        calls.by_number.clear();
    }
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

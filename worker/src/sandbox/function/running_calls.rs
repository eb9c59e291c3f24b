//! The calls that a resident function's process has been given: what it has sent for each, and how
//! long it may live for their sake.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::sync::{mpsc, watch};
use toolbus_sandbox_runner::protocol::{
    BootInstant, MAX_OUT_FILES, OutFile, Report, STDERR_TAIL_BYTES,
};
use toolbus_schemas::limits::MAX_ARTIFACT_BYTES;

use super::frame::{CallEnd, CallEvent};
use crate::sandbox::{Job, LeaseState};
use crate::supervisor::Closure;

pub(super) struct RunningCalls {
    by_number: HashMap<u64, RunningCall>,
    /// How many calls the process has been given, which is also the number of the last.
    pub given: u64,
    /// The process has been allowed to live until then, and that cannot be taken back.
    allowed_until: BootInstant,
    lease: Duration,
    pub closure: Option<Closure>,
    /// Set once the process is gone, unless the runner gave no report.
    pub report: Option<Report>,
}

struct RunningCall {
    /// Dropped once the process is gone.
    signals: Option<mpsc::Sender<Signal>>,
    output: CallOutput,
    lease_state: watch::Receiver<LeaseState>,
    has_lock: bool,
    has_ended: bool,
    is_stopping: bool,
}

/// What a call must act on. The function makes one request at a time, so at most two are pending.
pub(super) enum Signal {
    /// `None` if the line was too long.
    Request(Option<Vec<u8>>),
    End(CallEnd),
}

#[derive(Default)]
pub(super) struct CallOutput {
    pub log: Vec<u8>,
    pub files: Vec<OutFile>,
    pub has_too_many_files: bool,
    /// Whether the process has run another call beside this one.
    pub has_overlapped: bool,
}

/// A call that a process has accepted. Its signals end once the process is gone.
pub(super) struct AcceptedCall {
    pub number: u64,
    pub signals: mpsc::Receiver<Signal>,
    pub is_alone: bool,
}

/// Why a process cannot take a call.
pub(super) enum Refusal {
    Closed,
    /// The process might outlive the call's lease.
    LeaseEndsFirst,
}

impl CallOutput {
    pub(super) fn append_to_log(&mut self, text: &[u8]) {
        self.log.extend_from_slice(text);
        let excess = self.log.len().saturating_sub(STDERR_TAIL_BYTES);
        self.log.drain(..excess);
    }
}

impl RunningCalls {
    pub(super) fn new(lease: Duration) -> Self {
        Self {
            by_number: HashMap::new(),
            given: 0,
            allowed_until: BootInstant::now(),
            lease,
            closure: None,
            report: None,
        }
    }

    /// Returns how long the runner may let the process live: no longer than the lease of any of
    /// its calls, nor than that of a call that is about to come.
    pub(super) fn extend_life(&mut self) -> BootInstant {
        let mut shortest = self.lease;
        let mut uncertainty = Duration::ZERO;
        for call in self.by_number.values() {
            match *call.lease_state.borrow() {
                LeaseState::HeldUntil(deadline) => shortest = shortest.min(deadline.remaining()),
                LeaseState::Lost => shortest = Duration::ZERO,
                // Its lease is still renewed, at most this much earlier than the others'.
                LeaseState::Cancelled if call.has_lock => uncertainty = self.lease / 4,
                LeaseState::Cancelled => {}
            }
        }
        let span = shortest.saturating_sub(uncertainty).min(self.lease / 2);
        self.allowed_until = self.allowed_until.max(BootInstant::now() + span);
        self.allowed_until
    }

    pub(super) fn add(
        &mut self,
        job: &Job,
        lease_deadline: BootInstant,
    ) -> Result<AcceptedCall, Refusal> {
        if self.closure.is_some() {
            return Err(Refusal::Closed);
        }
        if lease_deadline < self.allowed_until {
            return Err(Refusal::LeaseEndsFirst);
        }
        for other in self.by_number.values_mut() {
            other.output.has_overlapped = true;
        }
        let is_alone = self.by_number.is_empty();
        let (sender, signals) = mpsc::channel(2);
        let call = RunningCall {
            signals: Some(sender),
            output: CallOutput {
                has_overlapped: !is_alone,
                ..CallOutput::default()
            },
            lease_state: job.stop_signal.lease_state.clone(),
            has_lock: job.context.fencing_token.is_some(),
            has_ended: false,
            is_stopping: false,
        };
        self.given += 1;
        self.by_number.insert(self.given, call);
        Ok(AcceptedCall {
            number: self.given,
            signals,
            is_alone,
        })
    }

    pub(super) fn remove(&mut self, number: u64) -> CallOutput {
        let call = self.by_number.remove(&number);
        call.map(|call| call.output).unwrap_or_default()
    }

    /// Returns how many more bytes of files a call may send, or `None` if it may send nothing.
    pub(super) fn room_for_files(&self, number: u64) -> Option<u64> {
        let call = self.by_number.get(&number).filter(|call| !call.has_ended)?;
        let stored: usize = call
            .output
            .files
            .iter()
            .map(|file| file.content.len())
            .sum();
        Some((MAX_ARTIFACT_BYTES - stored) as u64)
    }

    /// Gives an event to its call. Returns `None` if the process has broken the protocol.
    pub(super) fn deliver(&mut self, number: u64, event: CallEvent) -> Option<()> {
        let call = self.by_number.get_mut(&number)?;
        let output = &mut call.output;
        match event {
            CallEvent::Log(text) => output.append_to_log(&text),
            CallEvent::File(Some(file)) if output.files.len() < MAX_OUT_FILES => {
                output.files.push(file)
            }
            CallEvent::File(_) => output.has_too_many_files = true,
            CallEvent::Ask(line) => call
                .signals
                .as_ref()?
                .try_send(Signal::Request(line))
                .ok()?,
            CallEvent::End(end) => {
                output.append_to_log(&end.log);
                call.has_ended = true;
                call.signals.as_ref()?.try_send(Signal::End(end)).ok()?;
            }
        }
        Some(())
    }

    /// Gives the process no more calls, since one of them must stop.
    pub(super) fn retire_for(&mut self, number: u64) {
        self.close(false);
        if let Some(call) = self.by_number.get_mut(&number) {
            call.is_stopping = true;
        }
    }

    /// Whether the process takes no more calls, and none of those that it has is to run on.
    pub(super) fn need_no_process(&self) -> bool {
        self.closure.is_some() && self.by_number.values().all(|call| call.is_stopping)
    }

    pub(super) fn close(&mut self, has_failed: bool) {
        let at = Instant::now();
        self.closure.get_or_insert(Closure { at, has_failed });
    }

    /// Tells the calls that the process is gone.
    pub(super) fn end_all(&mut self, report: Option<Report>) {
        self.report = report;
        for call in self.by_number.values_mut() {
            call.signals = None;
        }
    }
}

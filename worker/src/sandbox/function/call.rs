//! One call in a resident function's process, from the frame that starts it to a report such as a
//! forked call gets from the runner.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::{sleep, timeout};
use toolbus_core::channel::{MAX_LINE_BYTES, line_too_long_error};
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_sandbox_runner::protocol::{
    Limit, MAX_OUT_FILES, Report, Reuse, RunEnd, STDERR_TAIL_BYTES,
};
use toolbus_schemas::artifact::Source;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::limits::MAX_ARTIFACT_BYTES;
use toolbus_schemas::{CallError, Code};

use super::frame::{self, CallEvent};
use super::process::FunctionProcess;
use crate::sandbox::channel::{self, LINES_PER_PAUSE, THROTTLE_PAUSE};
use crate::sandbox::ending::{self, FinishedRun};
use crate::sandbox::{AvailableTier, Job, LeaseState};

/// How long a cancelled `async` call has to clean up, and how often it then looks whether its
/// process is still needed.
const STOP_GRACE: Duration = Duration::from_millis(500);

pub(super) struct FunctionCall<'a> {
    job: &'a Job<'a>,
    process: &'a FunctionProcess,
    number: u64,
    events: mpsc::Receiver<CallEvent>,
    report: Report,
    sources: Vec<Source>,
    has_too_many_files: bool,
    /// The function is blocked until its request is answered, and so is its event loop.
    is_answer_owed: bool,
}

/// How a call stopped sending events.
#[derive(PartialEq)]
enum Silence {
    CallEnded,
    ProcessEnded,
}

impl<'a> FunctionCall<'a> {
    pub(super) fn new(
        job: &'a Job,
        available: &AvailableTier,
        process: &'a FunctionProcess,
        (number, events): (u64, mpsc::Receiver<CallEvent>),
    ) -> Self {
        let report = Report {
            end: RunEnd::Killed,
            stdout: Vec::new(),
            stderr_tail: Vec::new(),
            out_files: Vec::new(),
            cpu: Duration::ZERO,
            memory_peak_bytes: 0,
            enforcement: available.enforcement,
            reuse: Reuse::default(),
        };
        Self {
            job,
            process,
            number,
            events,
            report,
            sources: Vec::new(),
            has_too_many_files: false,
            is_answer_owed: false,
        }
    }

    pub(super) async fn run(mut self, parameters: &str) -> Result<FinishedRun, AttemptEnd> {
        let Self {
            job,
            process,
            number,
            ..
        } = self;
        let proxy = &process.resident.proxy;
        let has_run_alone = || process.calls.lock().has_run_alone(number);
        if has_run_alone() {
            proxy.forget_denials();
        }
        let scrubs_before = proxy.scrub_count();
        (job.announce_start)();
        let start = frame::encode(
            "call",
            number,
            &[&to_bytes(&job.context), parameters.as_bytes()],
        );
        let served = async {
            process.send(start).await;
            self.serve().await
        };
        let served = tokio::select! {
            biased;
            silence = served => Ok(silence),
            () = sleep(Duration::from_secs_f64(job.limits.timeout_seconds)) => Err(RunEnd::TimedOut),
            () = job.stop_signal.clone().stop_requested() => Err(RunEnd::Killed),
        };
        // The proxy cannot tell whose request it refused, unless the process had only one call.
        let denials = if has_run_alone() {
            proxy.denials()
        } else {
            Vec::new()
        };
        match served {
            Ok(Silence::CallEnded) => {}
            Ok(Silence::ProcessEnded) => self.take_end_of_process().map_err(|ending| *ending)?,
            Err(reason) => {
                self.stop().await;
                self.report.end = reason;
            }
        }
        if self.report.end != RunEnd::Exited(0) {
            self.report.out_files.clear();
        }
        self.report.out_files.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(FinishedRun {
            report: self.report,
            sources: self.sources,
            denials,
            was_masked: proxy.scrub_count() > scrubs_before,
        })
    }

    async fn serve(&mut self) -> Silence {
        let mut count = 0_u64;
        while let Some(event) = self.events.recv().await {
            // Serving uses the worker's CPU, which none of the tool's limits covers.
            count += 1;
            let mut must_pause = count.is_multiple_of(LINES_PER_PAUSE);
            if let CallEvent::Ask(line) = event {
                self.is_answer_owed = true;
                let handled = match &line {
                    Some(line) => channel::handle_line(line, self.job, &mut self.sources).await,
                    None => Err(line_too_long_error()),
                };
                self.answer(&channel::answer_line(handled)).await;
                must_pause |= line.is_none_or(|line| line.len() > MAX_LINE_BYTES);
            } else if self.collect(event) {
                return Silence::CallEnded;
            }
            if must_pause {
                sleep(THROTTLE_PAUSE).await;
            }
        }
        Silence::ProcessEnded
    }

    async fn answer(&mut self, line: &str) {
        let answer = frame::encode("answer", self.number, &[line.as_bytes()]);
        self.process.send(answer).await;
        self.is_answer_owed = false;
    }

    /// Adds an event to the report, and returns whether it was the call's last.
    fn collect(&mut self, event: CallEvent) -> bool {
        match event {
            CallEvent::Log(text) => self.append_to_log(&text),
            CallEvent::Ask(_) => self.is_answer_owed = true,
            CallEvent::File(file) => {
                let files = &mut self.report.out_files;
                let stored: usize = files.iter().map(|file| file.content.len()).sum();
                match file.filter(|file| stored + file.content.len() <= MAX_ARTIFACT_BYTES) {
                    Some(file) if files.len() < MAX_OUT_FILES => files.push(file),
                    _ => self.has_too_many_files = true,
                }
            }
            CallEvent::End(end) => {
                self.append_to_log(&end.log);
                self.report.cpu = end.cpu;
                self.report.memory_peak_bytes = end.memory_peak_bytes;
                self.report.end = match end.result {
                    None => RunEnd::OverLimit(Limit::Stdout),
                    Some(_) if self.has_too_many_files => RunEnd::OverLimit(Limit::OutFiles),
                    Some(result) => {
                        self.report.stdout = result;
                        RunEnd::Exited(end.exit_code)
                    }
                };
                return true;
            }
        }
        false
    }

    fn append_to_log(&mut self, text: &[u8]) {
        let log = &mut self.report.stderr_tail;
        log.extend_from_slice(text);
        log.drain(..log.len().saturating_sub(STDERR_TAIL_BYTES));
    }

    /// Gives the call the end of its process, which has died under it.
    fn take_end_of_process(&mut self) -> Result<(), Box<AttemptEnd>> {
        let calls = self.process.calls.lock();
        let report = calls.report.clone().ok_or(AttemptEnd::Lost)?;
        // The process's own stderr may tell of any call that it has served.
        if calls.has_served_only_one() {
            self.append_to_log(&report.stderr_tail);
        }
        self.report.memory_peak_bytes = report.memory_peak_bytes;
        self.report.end = report.end;
        // No exit code of the process, not even 0, is this call's result.
        let RunEnd::Exited(code) = self.report.end else {
            return Ok(());
        };
        let log = ending::stderr_log(self.job.has_secrets(), &self.report);
        let what = format!("the tool's resident process exited with code {code}");
        let error = ending::with_log(Code::TOOL_FAILED, what, &log).with_detail("exit_code", code);
        Err(AttemptEnd::FailedByTool(error.into()).into())
    }

    /// Returns once the call's code has stopped. If it will not stop by itself, that is only when
    /// the calls beside it have ended and the process can be killed.
    async fn stop(&mut self) {
        let process = self.process;
        process.retire_for(self.number);
        let mut has_ended = false;
        if process.is_async {
            let cancel = async {
                process
                    .send(frame::encode("cancel", self.number, &[]))
                    .await;
                self.drain().await
            };
            has_ended = timeout(STOP_GRACE, cancel).await.is_ok();
        }
        loop {
            // Another worker may already be running the call again.
            if *self.job.stop_signal.lease_state.borrow() == LeaseState::Lost {
                process.resident.kill();
            }
            // A thread that the call has started may outlive it, which a lock must not allow.
            let has_lock = self.job.context.fencing_token.is_some();
            if !process.kill_if_unneeded() && has_ended && !has_lock {
                return;
            }
            match timeout(STOP_GRACE, self.drain()).await {
                Ok(Silence::ProcessEnded) => return,
                Ok(Silence::CallEnded) => has_ended = true,
                Err(_) => {}
            }
        }
    }

    /// Takes the events of a call that is being stopped, and refuses whatever it asks for.
    async fn drain(&mut self) -> Silence {
        loop {
            if self.is_answer_owed {
                let refusal = CallError::new(Code::CANCELLED, "the call is being stopped");
                self.answer(&channel::answer_line(Err(refusal))).await;
                sleep(THROTTLE_PAUSE).await;
            }
            let Some(event) = self.events.recv().await else {
                return Silence::ProcessEnded;
            };
            if self.collect(event) {
                return Silence::CallEnded;
            }
        }
    }
}

//! One call in a resident function's process, from the frame that starts it to a report such as a
//! forked call gets from the runner.

use std::time::Duration;

use tokio::time::{sleep, timeout};
use toolbus_core::channel::line_too_long_error;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_sandbox_runner::protocol::{Enforcement, Limit, Report, RunEnd};
use toolbus_schemas::artifact::Source;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{CallError, Code, Json, Outcome};

use super::frame::{self, CallEnd};
use super::process::FunctionProcess;
use super::running_calls::{AcceptedCall, CallOutput, Signal};
use crate::sandbox::ending::{self, FinishedRun};
use crate::sandbox::{Job, LeaseState, channel};

/// How long a cancelled `async` call has to clean up, and how often it then looks whether its
/// process is still needed.
const STOP_GRACE: Duration = Duration::from_millis(500);

pub(super) struct FunctionCall<'a> {
    job: &'a Job<'a>,
    process: &'a FunctionProcess,
    accepted: AcceptedCall,
    sources: Vec<Source>,
    /// The function is blocked until its request is answered, and so may its event loop be.
    is_answer_owed: bool,
}

enum Ending {
    Returned(CallEnd),
    Stopped(RunEnd),
    ProcessEnded,
}

impl<'a> FunctionCall<'a> {
    pub(super) fn new(job: &'a Job, process: &'a FunctionProcess, accepted: AcceptedCall) -> Self {
        Self {
            job,
            process,
            accepted,
            sources: Vec::new(),
            is_answer_owed: false,
        }
    }

    pub(super) async fn run(
        mut self,
        parameters: &str,
        enforcement: Enforcement,
    ) -> Result<FinishedRun, AttemptEnd> {
        let Self { job, process, .. } = self;
        let number = self.accepted.number;
        let proxy = &process.resident.proxy;
        if self.accepted.is_alone {
            proxy.forget_denials();
        }
        let scrubs_before = proxy.scrub_count();
        (job.announce_start)();
        let context = to_bytes(&job.context);
        let start = frame::encode("call", number, &[&context, parameters.as_bytes()]);
        let served = async {
            process.send(start).await;
            self.serve().await
        };
        let time_limit = Duration::from_secs_f64(job.limits.timeout_seconds);
        let ending = tokio::select! {
            biased;
            end = served => end.map_or(Ending::ProcessEnded, Ending::Returned),
            () = sleep(time_limit) => Ending::Stopped(RunEnd::TimedOut),
            () = job.stop_signal.clone().stop_requested() => Ending::Stopped(RunEnd::Killed),
        };
        if let Ending::Stopped(_) = ending {
            Box::pin(self.stop()).await;
        }
        let output = process.calls.lock().remove(number);
        process.kill_if_unneeded();
        // The proxy cannot tell whose request it refused, unless the process had only one call.
        let denials = if output.has_overlapped {
            Vec::new()
        } else {
            proxy.denials()
        };
        Ok(FinishedRun {
            report: self
                .report(ending, output, enforcement)
                .map_err(|ending| *ending)?,
            sources: self.sources,
            denials,
            was_masked: proxy.scrub_count() > scrubs_before,
        })
    }

    /// Answers the function's requests until the call ends. Returns `None` if the process did.
    async fn serve(&mut self) -> Option<CallEnd> {
        loop {
            let line = match self.accepted.signals.recv().await? {
                Signal::Request(line) => line,
                Signal::End(end) => return Some(end),
            };
            self.is_answer_owed = true;
            let handled = match line {
                Some(line) => {
                    Box::pin(channel::handle_line(&line, self.job, &mut self.sources)).await
                }
                None => Err(line_too_long_error()),
            };
            self.answer(handled).await;
        }
    }

    async fn answer(&mut self, handled: Result<Option<Json>, CallError>) {
        let line = channel::answer_line(handled);
        let answer = frame::encode("answer", self.accepted.number, &[line.as_bytes()]);
        self.process.send(answer).await;
        self.is_answer_owed = false;
    }

    /// Returns once the call's code has stopped. If it will not stop by itself, that is only when
    /// the calls beside it have ended and the process can be killed.
    async fn stop(&mut self) {
        let Self { job, process, .. } = *self;
        let number = self.accepted.number;
        process.calls.lock().retire_for(number);
        let mut has_ended = false;
        if process.is_async {
            let cancel = async {
                process.send(frame::encode("cancel", number, &[])).await;
                self.refuse_requests().await
            };
            has_ended = timeout(STOP_GRACE, cancel).await.is_ok();
        }
        // A thread that the call has started may outlive it, which a lock must not allow.
        let has_lock = job.context.fencing_token.is_some();
        loop {
            // Another worker may already be running the call again.
            let is_lost = *job.stop_signal.lease_state.borrow() == LeaseState::Lost;
            if is_lost {
                process.resident.kill();
            } else if !process.kill_if_unneeded() && has_ended && !has_lock {
                return;
            }
            match timeout(STOP_GRACE, self.refuse_requests()).await {
                Ok(None) => return,
                Ok(Some(_)) => has_ended = true,
                Err(_) => {}
            }
        }
    }

    /// Like [`Self::serve`], for a call that is being stopped.
    async fn refuse_requests(&mut self) -> Option<CallEnd> {
        loop {
            if self.is_answer_owed {
                let refusal = CallError::new(Code::CANCELLED, "the call is being stopped");
                self.answer(Err(refusal)).await;
            }
            match self.accepted.signals.recv().await? {
                Signal::Request(_) => self.is_answer_owed = true,
                Signal::End(end) => return Some(end),
            }
        }
    }

    fn report(
        &self,
        ending: Ending,
        mut output: CallOutput,
        enforcement: Enforcement,
    ) -> Result<Report, Box<AttemptEnd>> {
        let mut report = Report::empty(RunEnd::Killed, enforcement);
        let has_process_ended = matches!(ending, Ending::ProcessEnded);
        report.end = match ending {
            Ending::Stopped(reason) => reason,
            Ending::Returned(end) => {
                report.cpu = end.cpu;
                report.memory_peak_bytes = end.memory_peak_bytes;
                match end.result {
                    None => RunEnd::OverLimit(Limit::Stdout),
                    Some(_) if output.has_too_many_files => RunEnd::OverLimit(Limit::OutFiles),
                    Some(result) => {
                        report.stdout = result;
                        RunEnd::Exited(end.exit_code)
                    }
                }
            }
            Ending::ProcessEnded => {
                let calls = self.process.calls.lock();
                let of_process = calls.report.as_ref().ok_or(AttemptEnd::Lost)?;
                // The process's own stderr may tell of any call that it has served.
                if calls.given == 1 {
                    output.append_to_log(&of_process.stderr_tail);
                }
                report.memory_peak_bytes = of_process.memory_peak_bytes;
                of_process.end.clone()
            }
        };
        report.stderr_tail = output.log;
        match report.end {
            // No exit code of the process, not even 0, is this call's result.
            RunEnd::Exited(code) if has_process_ended => {
                let log = ending::stderr_log(self.job.has_secrets(), &report);
                let mut what = format!("the tool's resident process exited with code {code}");
                if output.has_overlapped {
                    what.push_str(", perhaps because of another call that it was running");
                }
                let error = ending::with_log(Code::TOOL_FAILED, what, &log);
                let outcome = Outcome {
                    log: Some(log.into_owned()).filter(|log| !log.is_empty()),
                    ..error.with_detail("exit_code", code).into()
                };
                return Err(AttemptEnd::FailedByTool(outcome).into());
            }
            RunEnd::Exited(0) => {
                report.out_files = output.files;
                report.out_files.sort_by(|a, b| a.name.cmp(&b.name));
            }
            _ => {}
        }
        Ok(report)
    }
}

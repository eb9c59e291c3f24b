//! Runs a call of a resident function: finds or starts a process that the call may share, and waits
//! for a turn in it.

mod call;
mod frame;
mod process;
mod running_calls;
mod session;

use std::future::pending;
use std::sync::Arc;
use std::time::Duration;

use futures::future::select_all;
use parking_lot::Mutex;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{sleep, timeout};
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::crypto::vault;
use toolbus_sandbox_runner::protocol::Spec;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::manifest::Handler;
use toolbus_schemas::{CallError, Code};

use self::call::FunctionCall;
use self::running_calls::{AcceptedCall, Refusal, RunningCalls};
use super::ending::FinishedRun;
use super::warm::count_start;
use super::{AvailableTier, Job, Sandbox, ToolContext, host};
use crate::supervisor::{SLOT_HOLD_TIMEOUT, SharingKey};

pub(crate) use self::process::FunctionProcess;
pub use self::session::SessionProcess;

/// A call that has waited this long for a busy process starts another.
const GROW_AFTER: Duration = Duration::from_millis(50);
/// The most processes that serve the same calls in one worker.
const MAX_INSTANCES: u16 = 16;
const BUSY_RECHECK_DELAY: Duration = Duration::from_millis(250);

type Turn = (Arc<FunctionProcess>, OwnedSemaphorePermit);

impl Sandbox {
    pub(super) async fn run_resident(
        &self,
        job: &Job<'_>,
        available: &AvailableTier,
        handler: &Handler,
    ) -> Result<FinishedRun, AttemptEnd> {
        let mut stop_signal = job.stop_signal.clone();
        loop {
            let (process, _turn) = tokio::select! {
                biased;
                turn = self.take_turn(job, available, handler) => turn?,
                () = job.stop_signal.clone().stop_requested() => return Err(AttemptEnd::HandedBack),
            };
            let deadline = stop_signal.lease_deadline().ok_or(AttemptEnd::HandedBack)?;
            let added = process.calls.lock().add(job, deadline);
            match added {
                Ok(accepted) => {
                    if let Some(session) = job.session {
                        session.bind(&process);
                    }
                    return run_call(job, available, &process, accepted).await;
                }
                Err(Refusal::Closed) => {}
                Err(Refusal::LeaseEndsFirst) => return Err(AttemptEnd::HandedBack),
            }
        }
    }

    /// Waits for a turn in the first process that has one free. Earlier processes are preferred, so
    /// that those which a burst has added fall idle.
    async fn take_turn(
        &self,
        job: &Job<'_>,
        available: &AvailableTier,
        handler: &Handler,
    ) -> Result<Turn, AttemptEnd> {
        let supervisor = &self.resident_functions;
        let mut key = sharing_key(job);
        if let Some(session) = job.session {
            key.session = Some([job.context.session_id.map(str::to_owned), None, None]);
            let start = || self.start_function(job, available, handler);
            let process = session.find_or_start(supervisor, &key, start).await?;
            return Ok(first_free_turn(&[process]).await);
        }
        loop {
            let mut busy = Vec::new();
            let mut vacant = None;
            for instance in 0..MAX_INSTANCES {
                key.instance = instance;
                let Some(process) = supervisor.live(&key) else {
                    vacant = vacant.or(Some(instance));
                    continue;
                };
                if let Ok(turn) = Arc::clone(&process.turns).try_acquire_owned() {
                    supervisor.mark_used(&key);
                    return Ok((process, turn));
                }
                busy.push(process);
            }
            let grow = async {
                if !busy.is_empty() {
                    sleep(GROW_AFTER).await;
                }
                key.instance = vacant?;
                let start = || self.start_function(job, available, handler);
                Some(Box::pin(supervisor.get(&key, start)).await)
            };
            let grown = tokio::select! {
                biased;
                turn = first_free_turn(&busy) => return Ok(turn),
                grown = grow => grown,
            };
            match grown {
                Some(Ok(Ok(_))) => {}
                Some(Ok(Err(error))) if busy.is_empty() => return Err(start_failure(error)),
                Some(Err(wait)) if busy.is_empty() => {
                    return Err(AttemptEnd::PausedByUpstream(wait));
                }
                _ => {
                    let turn = timeout(SLOT_HOLD_TIMEOUT, first_free_turn(&busy)).await;
                    return turn.map_err(|_| AttemptEnd::PausedByUpstream(BUSY_RECHECK_DELAY));
                }
            }
        }
    }

    /// Starts a process that knows nothing of the call that it is started for, except for what
    /// [`sharing_key`] covers.
    fn start_function(
        &self,
        job: &Job,
        available: &AvailableTier,
        handler: &Handler,
    ) -> impl Future<Output = Result<Arc<FunctionProcess>, CallError>> + Send + use<> {
        // The caller's timeout must not cut short an import that other callers wait for.
        let tool_timeout = self.own_limits(job).wall_time;
        let calls = Arc::new(Mutex::new(RunningCalls::new(job.lease)));
        let start = || {
            let context = ToolContext {
                tool_id: job.context.tool_id,
                tool_version: job.context.tool_version,
                ..ToolContext::for_tenant(job.context.tenant_id)
            };
            let mut settings = host::import_settings(handler, job.manifest);
            settings["handler"] = handler.function.as_str().into();
            let mut spec = Spec {
                command: job.staged.bundle.host_command("resident", &settings),
                context: to_bytes(&context),
                ..self.spec(job, available)?
            };
            spec.limits.cpu_head_start = Some(tool_timeout);
            let calls = Arc::clone(&calls);
            self.start_resident(job, available, spec, move || calls.lock().extend_life())
        };
        let started = start();
        let has_secrets = !job.credentials.is_empty();
        count_start("resident");
        async move { FunctionProcess::attach(started?, calls, tool_timeout, has_secrets).await }
    }
}

/// The key covers the credentials' values, so a process has only ever known those that are masked
/// in each of its calls.
fn sharing_key(job: &Job) -> SharingKey {
    let credentials = job
        .credentials
        .iter()
        .map(|each| to_bytes(&each.credential));
    let mut key = SharingKey::new(job.context.tenant_id, job.staged.id, job.limits);
    key.credentials = (!job.credentials.is_empty())
        .then(|| vault::sha256(&credentials.collect::<Vec<_>>().concat()));
    key.owner = job.context.owner.map(str::to_owned);
    key
}

async fn first_free_turn(processes: &[Arc<FunctionProcess>]) -> Turn {
    if processes.is_empty() {
        return pending().await;
    }
    let turn_in =
        |process: &Arc<FunctionProcess>| Box::pin(Arc::clone(&process.turns).acquire_owned());
    let (turn, index, _) = select_all(processes.iter().map(turn_in)).await;
    let turn = turn.expect("the semaphore is never closed");
    (Arc::clone(&processes[index]), turn)
}

fn start_failure(error: CallError) -> AttemptEnd {
    if [Code::TOOL_FAILED, Code::TIMEOUT].contains(&error.code) {
        AttemptEnd::FailedBeforeEffect(error.into())
    } else {
        AttemptEnd::NotStarted(error.into())
    }
}

async fn run_call(
    job: &Job<'_>,
    available: &AvailableTier,
    process: &FunctionProcess,
    accepted: AcceptedCall,
) -> Result<FinishedRun, AttemptEnd> {
    let parameters = job.parameters.as_str();
    let show = |folder| process.resident.show_inputs(folder, parameters);
    match job.inputs_dir.map(show).transpose() {
        Ok(shown) => {
            let parameters = shown
                .as_ref()
                .map_or(parameters, |(with_paths, _)| with_paths);
            let call = FunctionCall::new(job, process, accepted);
            call.run(parameters, available.enforcement).await
        }
        Err(error) => {
            process.calls.lock().remove(accepted.number);
            Err(AttemptEnd::NotStarted(error.into()))
        }
    }
}

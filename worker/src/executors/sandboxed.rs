//! Runs one claimed call in the sandbox: provides its inputs, credentials and context, serves its
//! requests, and stores its artifacts.

use std::borrow::Cow;
use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use futures::future::BoxFuture;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::Execution;
use toolbus_infra::redis::status;
use toolbus_schemas::artifact::Progress;
use toolbus_schemas::bridge::Document;
use toolbus_schemas::manifest::Program;
use toolbus_schemas::{CallError, Json, excerpt};

use crate::attempt::children::ChildCaller;
use crate::attempt::masking::OutputMasker;
use crate::attempt::requests::RequestServer;
use crate::attempt::session::FunctionSession;
use crate::attempt::{Attempt, AttemptInput, Executor};
use crate::attempt::{artifacts, bridges, checkpoints, credentials, durable};
use crate::sandbox::{
    CallCredential, Job, RunOutput, StagedTool, StopSignal, TempFolder, ToolContext,
};
use crate::{Worker, staged_tools};

/// A tool may report progress as often as it likes. Its latest report is published this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const MAX_PROGRESS_MESSAGE_BYTES: usize = 1024;
const PROGRESS_PUBLISH_TIMEOUT: Duration = Duration::from_secs(1);

pub(super) struct PreparedProgram<'a> {
    program: &'a Program,
    staged: Arc<StagedTool>,
}

/// Returns `None` while the tool's packages or image are being installed.
pub(super) async fn prepare<'a>(
    worker: &Arc<Worker>,
    tool: &Arc<Definition>,
    program: &'a Program,
) -> Option<Result<PreparedProgram<'a>, CallError>> {
    let staged = staged_tools::get(worker, tool, program).await?;
    Some(staged.map(|staged| PreparedProgram { program, staged }))
}

impl Executor for PreparedProgram<'_> {
    fn run<'a>(&'a self, attempt: Attempt<'a>) -> BoxFuture<'a, AttemptEnd> {
        Box::pin(run_in_sandbox(self, attempt))
    }

    fn announces_its_start(&self) -> bool {
        self.program.is_resident
    }
}

/// What is fetched before the tool starts.
struct Provisions<'a> {
    credentials: Vec<CallCredential>,
    /// The folder of the input files, and the parameters with their paths.
    inputs: Option<(TempFolder, Json)>,
    checkpoint: Option<Json>,
    documents: Vec<Document>,
    session: Option<FunctionSession<'a>>,
}

impl<'a> Provisions<'a> {
    async fn fetch(
        worker: &'a Arc<Worker>,
        tool: &Definition,
        input: &'a AttemptInput<'a>,
    ) -> Result<Self, CallError> {
        let AttemptInput {
            execution, call, ..
        } = input;
        let credentials = credentials::load(worker, tool, input).await?;
        let mut provisions = Self {
            credentials: credentials.into_iter().map(|(each, _)| each).collect(),
            inputs: None,
            checkpoint: checkpoints::restore(worker, input).await?,
            documents: Vec::new(),
            session: None,
        };
        if let Some(wanted) = &call.relations.context.documents {
            provisions.documents =
                bridges::fetch_documents(worker, execution, wanted.clone()).await?;
        }
        if !call.inputs.is_empty() {
            provisions.inputs = Some(artifacts::fetch_inputs(worker, input).await?);
        }
        if tool.manifest.run.is_stateful_function() {
            provisions.session = Some(FunctionSession::open(worker, input).await?);
        }
        Ok(provisions)
    }

    fn context<'c>(&'c self, input: &'c AttemptInput<'c>) -> ToolContext<'c> {
        let AttemptInput {
            execution, call, ..
        } = input;
        ToolContext {
            invocation_id: &execution.invocation_id,
            tenant_id: &execution.tenant_id,
            agent_did: execution.agent_did.as_deref(),
            user_id: call.verified_user(execution),
            claimed_user_id: execution.user_id.as_deref(),
            session_id: execution.session_id.as_deref(),
            project_id: execution.project_id.as_deref(),
            tool_id: &execution.tool_id,
            tool_version: execution.tool_version.as_deref(),
            attempt: execution.attempts,
            deadline: Utc::now() + Duration::from_secs_f64(input.limits.timeout_seconds),
            tool_context: call.tool_context.as_ref(),
            fencing_token: input.fencing_token,
            traceparent: input.trace.map(Into::into),
            checkpoint: self.checkpoint.as_ref(),
            documents: &self.documents,
            replay: None,
            owner: call.owner.as_deref(),
        }
    }
}

async fn run_in_sandbox(prepared: &PreparedProgram<'_>, attempt: Attempt<'_>) -> AttemptEnd {
    let PreparedProgram { program, staged } = prepared;
    let Attempt {
        worker,
        tool,
        input,
        stop_signal,
        announce_start,
        slot,
    } = attempt;
    let stop_signal = StopSignal {
        interrupt: stop_signal.interrupt.child_token(),
        ..stop_signal
    };
    let interrupt = stop_signal.interrupt.clone();
    let mut children = ChildCaller::new(worker, tool, input, slot);
    let fetch = async {
        let unreadable = |_| CallError::unavailable("PostgreSQL");
        children.load_record().await.map_err(unreadable)?;
        Provisions::fetch(worker, tool, input).await
    };
    let provisions = tokio::select! {
        biased;
        fetched = Box::pin(fetch) => match fetched {
            Ok(fetched) => fetched,
            Err(error) => return AttemptEnd::NotStarted(error.into()),
        },
        () = stop_signal.clone().stop_requested() => return AttemptEnd::HandedBack,
    };
    let mut context = provisions.context(input);
    let mut limits = Cow::Borrowed(&input.limits);
    if let Some(clock) = &children.clock {
        let time_left = clock.time_left_at_start();
        if time_left.is_zero() {
            return durable::timed_out(input.limits.timeout_seconds);
        }
        limits.to_mut().timeout_seconds = time_left.as_secs_f64();
        // Nothing that a durable tool can read may differ between its runs.
        context = ToolContext {
            attempt: 1,
            deadline: clock.deadline(),
            traceparent: None,
            replay: Some(clock.replay_start(&worker.infra.vault, input)),
            ..context
        };
    }
    let session = provisions.session.as_ref();
    children.flags.sensitive = session.is_some_and(|session| session.has_secrets);

    let (tool_requests, requests) = mpsc::channel(1);
    let (progress, progress_receiver) = watch::channel(None);
    let inputs = provisions.inputs.as_ref();
    let job = Job {
        manifest: &tool.manifest,
        compiled: &tool.compiled,
        program,
        staged,
        limits: &limits,
        parameters: inputs.map_or(&input.call.parameters, |(_, parameters)| parameters),
        credentials: &provisions.credentials,
        has_sensitive_parameters: !input.call.sensitive.is_empty(),
        inputs_dir: inputs.map(|(folder, _)| folder.0.as_path()),
        context,
        stop_signal,
        lease: worker.lease_of(tool),
        announce_start,
        progress,
        tool_requests: Some(tool_requests),
        session: session.map(|session| &session.process),
    };
    let finished = CancellationToken::new();
    let run = async {
        let job = job;
        let _cancel_on_exit = finished.clone().drop_guard();
        worker.sandbox.run(&job).await
    };
    let masker = OutputMasker::new(input.call, &provisions.credentials);
    let mut server = Box::new(RequestServer::new(worker, tool, input, children));
    server.sources = provisions.documents.iter().map(Document::source).collect();
    let has_checkpoint = server.has_checkpoint.clone();
    if provisions.checkpoint.is_some() {
        has_checkpoint.cancel();
    }
    // A repeatable tool with a checkpoint does not hold up a worker that is shutting down. It is
    // interrupted, and resumes on another.
    let interrupt_on_drain = async {
        tokio::join!(has_checkpoint.cancelled(), worker.draining.cancelled());
        if tool.manifest.is_repeatable() {
            interrupt.cancel();
        }
    };
    let serve = Box::pin(server.serve(requests, &interrupt));
    let (output, (), _) = tokio::join!(
        run,
        publish_progress(
            worker,
            input.execution,
            &masker,
            progress_receiver,
            &finished
        ),
        finished.run_until_cancelled(async { tokio::join!(serve, interrupt_on_drain) })
    );
    let conclusion = Conclusion {
        worker,
        tool,
        input,
        masker: &masker,
        session,
    };
    conclusion.conclude(output, *server).await
}

/// Makes the attempt's ending of what the run has produced and what it has been given.
struct Conclusion<'a> {
    worker: &'a Worker,
    tool: &'a Definition,
    input: &'a AttemptInput<'a>,
    masker: &'a OutputMasker<'a>,
    session: Option<&'a FunctionSession<'a>>,
}

impl Conclusion<'_> {
    async fn conclude(&self, mut output: RunOutput, server: RequestServer<'_>) -> AttemptEnd {
        let Self {
            worker,
            tool,
            input,
            masker,
            session,
        } = *self;
        if let Some(ending) = server.ending {
            output = ending.into();
        } else if server.children.is_behind() && matches!(output.ending, AttemptEnd::Succeeded(_)) {
            output = durable::diverged("came to its end").into();
        }
        let flags = &server.children.flags;
        if let Some(session) = session {
            let has_secrets = flags.sensitive || input.call.is_sensitive();
            if session.close(&output.ending, has_secrets).await.is_err() {
                return AttemptEnd::Lost;
            }
        }
        output.ending = crate::attempt::check_result(worker, tool, input, output.ending).await;
        if let Some(outcome) = output.ending.outcome_mut() {
            outcome.sources.splice(..0, server.sources);
            outcome.execution_metadata.add_flags_of_input(flags);
            outcome.may_quote_secrets = flags.sensitive;
            if tool.manifest.durable && server.children.has_request_under_way {
                outcome.error = outcome.error.take().map(CallError::mark_may_have_acted);
            }
        }
        // The files of a tool that has been given secrets are for its caller alone.
        let mut call = Cow::Borrowed(input.call);
        if flags.sensitive {
            call.to_mut().relations.inherited.inherits_secrets = true;
        }
        let input = AttemptInput {
            call: &call,
            limits: input.limits.clone(),
            ..*input
        };
        let stored = artifacts::store_outputs(worker, &input, masker.apply(output));
        masker.apply_to_references(stored.await)
    }
}

/// Publishes the tool's progress. Progress is not stored in the database, so an outage loses it.
pub(super) async fn publish_progress(
    worker: &Worker,
    execution: &Execution,
    masker: &OutputMasker<'_>,
    mut reported: watch::Receiver<Option<Progress>>,
    finished: &CancellationToken,
) {
    let infra = &worker.infra;
    let mut number = 0;
    while reported.changed().await.is_ok() {
        let Some(mut progress) = reported.borrow_and_update().clone() else {
            continue;
        };
        progress.message = progress.message.map(|message| {
            excerpt(
                &masker.mask_for_observers(&message),
                MAX_PROGRESS_MESSAGE_BYTES,
            )
            .into_owned()
        });
        number += 1;
        let events = [infra
            .announcer
            .progress_event(execution, number, progress.progress)];
        let publish = async {
            let _ = status::put_progress(&infra.redis, &infra.vault, execution, &progress).await;
            infra.publisher.publish(&events).await
        };
        let _ = timeout(PROGRESS_PUBLISH_TIMEOUT, publish).await;
        finished.run_until_cancelled(sleep(PROGRESS_INTERVAL)).await;
    }
}

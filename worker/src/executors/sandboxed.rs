//! Runs one claimed call in the sandbox: provides its inputs, credentials and context, serves its
//! requests, and stores its artifacts.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use toolbus_core::channel::ChannelRequest;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::catalog::Definition;
use toolbus_infra::postgres::Execution;
use toolbus_infra::redis::status;
use toolbus_schemas::artifact::{Progress, Source};
use toolbus_schemas::bridge::Document;
use toolbus_schemas::manifest::Program;
use toolbus_schemas::{CallError, Code, Json, excerpt};

use crate::attempt::checkpoints::{self, CheckpointSaver};
use crate::attempt::masking::OutputMasker;
use crate::attempt::{Attempt, AttemptInput, Executor};
use crate::attempt::{artifacts, bridges, credentials};
use crate::sandbox::{Job, StagedTool, StopSignal, ToolContext, ToolRequest};
use crate::{Worker, staged_tools};
use futures::future::BoxFuture;

/// A tool may report progress as often as it likes. Its latest report is published this often.
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);
const MAX_PROGRESS_MESSAGE_BYTES: usize = 1024;
const MAX_DOCUMENT_REQUESTS: usize = 100;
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

async fn run_in_sandbox(prepared: &PreparedProgram<'_>, attempt: Attempt<'_>) -> AttemptEnd {
    let PreparedProgram { program, staged } = prepared;
    let Attempt {
        worker,
        tool,
        input,
        stop_signal,
        announce_start,
    } = attempt;
    let AttemptInput {
        execution,
        call,
        limits,
        fencing_token,
        trace,
    } = input;
    let stop_signal = StopSignal {
        interrupt: stop_signal.interrupt.child_token(),
        ..stop_signal
    };
    let interrupt = stop_signal.interrupt.clone();
    let fetch = async {
        let credentials: Vec<_> = credentials::load(worker, tool, input)
            .await?
            .into_iter()
            .map(|(credential, _)| credential)
            .collect();
        let checkpoint = checkpoints::restore(worker, input).await?;
        let mut documents = Vec::new();
        let mut inputs = None;
        if let Some(document_request) = &call.relations.context.documents {
            documents =
                bridges::fetch_documents(worker, execution, document_request.clone()).await?;
        }
        if !call.inputs.is_empty() {
            inputs = Some(artifacts::fetch_inputs(worker, input).await?);
        }
        Ok::<_, CallError>((credentials, inputs, checkpoint, documents))
    };
    let (credentials, inputs, checkpoint, documents) = tokio::select! {
        biased;
        fetched = Box::pin(fetch) => match fetched {
            Ok(fetched) => fetched,
            Err(error) => return AttemptEnd::NotStarted(error.into()),
        },
        () = stop_signal.clone().stop_requested() => return AttemptEnd::HandedBack,
    };
    let context = ToolContext {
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
        deadline: Utc::now() + Duration::from_secs_f64(limits.timeout_seconds),
        tool_context: call.tool_context.as_ref(),
        fencing_token: *fencing_token,
        traceparent: trace.map(Into::into),
        checkpoint: checkpoint.as_ref(),
        documents: &documents,
    };
    let (tool_requests, requests) = mpsc::channel(1);
    let (progress, progress_receiver) = watch::channel(None);
    let finished = CancellationToken::new();
    let job = Job {
        manifest: &tool.manifest,
        compiled: &tool.compiled,
        program,
        staged,
        limits,
        parameters: inputs
            .as_ref()
            .map_or(&call.parameters, |(_, parameters)| parameters),
        credentials: &credentials,
        has_sensitive_parameters: !call.sensitive.is_empty(),
        inputs_dir: inputs.as_ref().map(|(folder, _)| folder.0.as_path()),
        context,
        stop_signal,
        lease: worker.lease_of(tool),
        announce_start,
        progress,
        tool_requests: Some(tool_requests),
    };
    let run = async {
        let job = job;
        let _cancel_on_exit = finished.clone().drop_guard();
        worker.sandbox.run(&job).await
    };
    let masker = OutputMasker::new(call, &credentials);
    // This token serves as a flag that can be awaited: cancelling it sets it.
    let has_checkpoint = CancellationToken::new();
    let mut cited_documents = documents.iter().map(Document::source).collect();
    if checkpoint.is_some() {
        has_checkpoint.cancel();
    }
    let serve = async {
        let serve = Box::pin(serve_tool_requests(
            worker,
            input,
            requests,
            &has_checkpoint,
            &mut cited_documents,
        ));
        // A repeatable tool with a checkpoint does not hold up a worker that is shutting down. It
        // is interrupted, and resumes on another.
        let interrupt_on_drain = async {
            tokio::join!(has_checkpoint.cancelled(), worker.draining.cancelled());
            if tool.manifest.is_repeatable() {
                interrupt.cancel();
            }
        };
        tokio::join!(serve, interrupt_on_drain)
    };
    let (mut output, (), _) = tokio::join!(
        run,
        publish_progress(worker, execution, &masker, progress_receiver, &finished),
        finished.run_until_cancelled(serve)
    );
    output.ending = crate::attempt::check_result(worker, tool, input, output.ending).await;
    if let Some(outcome) = output.ending.outcome_mut() {
        outcome.sources.splice(..0, cited_documents);
    }
    masker.apply_to_references(artifacts::store_outputs(worker, input, masker.apply(output)).await)
}

/// Serves the checkpoint and document requests that the tool sends on its channel.
async fn serve_tool_requests(
    worker: &Arc<Worker>,
    input: &AttemptInput<'_>,
    mut requests: mpsc::Receiver<ToolRequest>,
    has_checkpoint: &CancellationToken,
    sources: &mut Vec<Source>,
) {
    let mut saver = CheckpointSaver::new(worker, input);
    let mut document_requests = 0;
    while let Some((request, answer)) = requests.recv().await {
        let done = match request {
            ChannelRequest::Checkpoint(checkpoint) => saver
                .save(checkpoint)
                .await
                .inspect(|()| has_checkpoint.cancel())
                .map(|()| None),
            ChannelRequest::Documents(_) if document_requests == MAX_DOCUMENT_REQUESTS => {
                Err(CallError::new(
                    Code::TOO_LARGE,
                    format!("an attempt may ask for documents {MAX_DOCUMENT_REQUESTS} times"),
                ))
            }
            ChannelRequest::Documents(wanted) => {
                document_requests += 1;
                bridges::fetch_documents(worker, input.execution, wanted)
                    .await
                    .map(|documents| {
                        let new: Vec<_> = documents
                            .iter()
                            .map(Document::source)
                            .filter(|each| !sources.contains(each))
                            .collect();
                        sources.extend(new);
                        Json::of(&documents).ok()
                    })
            }
        };
        // The tool may have ended.
        let _ = answer.send(done);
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

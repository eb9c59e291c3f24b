//! Runs one call of an MCP server's tool, or lists the server's tools. It says of each failure
//! whether the tool can have acted.

pub(crate) mod connect;
mod endings;
mod questions;
mod resources;
mod tasks;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::catalog::Definition;
use toolbus_infra::oauth::GrantClient;
use toolbus_infra::telemetry::traces;
use toolbus_schemas::artifact::Progress;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::McpTool;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::{CallError, Code, Json, Outcome};

use super::sandboxed;
use crate::attempt::masking::OutputMasker;
use crate::attempt::{Attempt, AttemptInput, Executor};
use crate::attempt::{artifacts, credentials};
use crate::mcp::{Connection, FailureKind, RequestFailure, RequestState};
use crate::sandbox::{CallCredential, StagedTool, TempFolder};
use crate::supervisor::SLOT_HOLD_TIMEOUT;
use crate::{Worker, staged_tools};
use futures::future::BoxFuture;

const LISTING_TIMEOUT: Duration = Duration::from_secs(60);

/// The version of a server that a tool belongs to.
pub(crate) struct PreparedServer {
    definition: Arc<Definition>,
    /// The server's files on this worker's disk. A remote server has none.
    staged: Option<Arc<StagedTool>>,
}

impl PreparedServer {
    /// Returns `None` while the server's packages are being installed.
    pub(super) async fn prepare(
        worker: &Arc<Worker>,
        tool: &Arc<Definition>,
    ) -> Option<Result<Self, CallError>> {
        let infra = &worker.infra;
        let id = tool
            .manifest
            .run
            .mcp()
            .map_or(tool.id, |tool| tool.server_ref);
        let definition = match infra
            .store
            .retry_until_available(|| infra.catalog.get(id))
            .await
            .ok()?
        {
            Ok(definition) => definition,
            Err(error) => return Some(Err(error)),
        };
        let staged = match definition.manifest.run.program() {
            Some(program) => Some(staged_tools::get(worker, &definition, program).await?),
            None => None,
        };
        Some(staged.transpose().map(|staged| Self { definition, staged }))
    }

    fn name(&self) -> &str {
        self.definition.manifest.server_name().unwrap_or_default()
    }
}

enum EarlyExit {
    Failure(RequestFailure),
    Ending(Box<AttemptEnd>),
}

impl From<RequestFailure> for EarlyExit {
    fn from(failure: RequestFailure) -> Self {
        Self::Failure(failure)
    }
}

impl From<AttemptEnd> for EarlyExit {
    fn from(ending: AttemptEnd) -> Self {
        Self::Ending(ending.into())
    }
}

struct McpCall<'a> {
    worker: &'a Worker,
    tool: &'a Definition,
    server: &'a PreparedServer,
    input: &'a AttemptInput<'a>,
    /// Announces that the attempt has started. A call that has only waited for its server has made
    /// no attempt.
    announce_start: &'a (dyn Fn() + Sync),
    credentials: Vec<CallCredential>,
    oauth: Option<GrantClient>,
    /// Whether the call uses a user's own credential or OAuth grant, for which the server may list
    /// other tools.
    is_personal: bool,
    connection: Option<Arc<Connection>>,
    request: Option<Arc<RequestState>>,
    awaits_answers: AtomicBool,
    /// The resources that the result links to.
    linked_uris: Vec<String>,
}

impl Executor for PreparedServer {
    fn run<'a>(&'a self, attempt: Attempt<'a>) -> BoxFuture<'a, AttemptEnd> {
        Box::pin(run(self, attempt))
    }

    fn announces_its_start(&self) -> bool {
        true
    }
}

async fn run(server: &PreparedServer, attempt: Attempt<'_>) -> AttemptEnd {
    let Attempt {
        worker,
        tool,
        input,
        stop_signal,
        announce_start,
        ..
    } = attempt;
    let mut mcp_call = McpCall {
        worker,
        tool,
        server,
        input,
        announce_start,
        credentials: Vec::new(),
        oauth: None,
        is_personal: input
            .call
            .credential_owners
            .iter()
            .any(|owner| !owner.is_empty()),
        connection: None,
        request: None,
        awaits_answers: false.into(),
        linked_uris: Vec::new(),
    };
    let ran = tokio::select! {
        biased;
        stopped = stop_signal.clone().stopped_or_expired() => Err(stopped),
        ran = mcp_call.run() => Ok(ran),
    };
    let mut ending = match ran {
        Ok(Ok(ending)) => ending,
        Ok(Err(EarlyExit::Ending(ending))) => *ending,
        Ok(Err(EarlyExit::Failure(failure))) => mcp_call.ending_from_failure(failure).await,
        Err(_) if !mcp_call.was_sent() => return AttemptEnd::HandedBack,
        Err(stopped) => {
            // Another worker may take the call or its lock now, so asking the server to stop is not
            // enough.
            if stopped != AttemptEnd::Cancelled
                && let Some(connection) = &mcp_call.connection
            {
                connection.kill();
            }
            return stopped;
        }
    };
    if !matches!(
        ending,
        AttemptEnd::PausedByUpstream(_) | AttemptEnd::HandedBack | AttemptEnd::NotStarted(_)
    ) {
        announce_start();
    }
    if let Some((outcome, connection)) = ending
        .outcome_mut()
        .zip(mcp_call.connection.as_ref().filter(|_| mcp_call.was_sent()))
    {
        outcome.execution_metadata.isolation = connection.isolation().map(|tier| tier.to_string());
    }
    let all_credentials = mcp_call.all_credentials();
    let mut linked = Vec::new();
    // A file cannot be masked, so it would show the personal data that a masked result hides.
    if let (AttemptEnd::Succeeded(_), Some(connection)) = (&ending, &mcp_call.connection)
        && !input.call.masks_results
    {
        // The result is known by now, so a stop costs only the copies.
        linked = tokio::select! {
            biased;
            copies = resources::read_linked(connection, &mcp_call.linked_uris) => copies,
            () = stop_signal.stop_requested() => Vec::new(),
        };
    }
    drop(mcp_call);
    let masker = OutputMasker::new(input.call, &all_credentials);
    let ending = resources::store_copies(worker, input, &masker, ending, linked).await;
    masker.apply_to_references(artifacts::store_outputs(worker, input, ending.into()).await)
}

impl McpCall<'_> {
    /// Runs the call. A request is resent only if the server provably did not run it, and at most
    /// once for each reason.
    async fn run(&mut self) -> Result<AttemptEnd, EarlyExit> {
        let not_processed = |error| RequestFailure(FailureKind::NotProcessed, error);
        for (current, client) in credentials::load(self.worker, self.tool, self.input)
            .await
            .map_err(not_processed)?
        {
            self.credentials.push(current);
            self.is_personal |= client
                .as_ref()
                .is_some_and(|client| !client.grant.user_id.is_empty());
            self.oauth = client.filter(|_| self.server.staged.is_none());
        }
        let mut has_reconnected = false;
        loop {
            let ran = match self.tool.manifest.run.mcp() {
                Some(tool) => self.call(tool).await,
                None if self.input.execution.purpose == Purpose::ReadServerResource => {
                    self.read_resource().await
                }
                None => self.list().await,
            };
            match (&ran, self.credentials.last().cloned()) {
                (Err(EarlyExit::Failure(RequestFailure(FailureKind::StaleConnection, _))), _)
                    if !has_reconnected =>
                {
                    has_reconnected = true
                }
                (
                    Err(EarlyExit::Failure(RequestFailure(FailureKind::NotProcessed, error))),
                    Some(current),
                ) if error.code == Code::CREDENTIAL_REFUSED => {
                    let Some(client) = self.oauth.take() else {
                        return ran;
                    };
                    let token = credentials::access_token(&client, Some(&current.credential.value))
                        .await
                        .map_err(not_processed)?;
                    self.credentials.push(CallCredential {
                        credential: current.credential.with_access_token(token),
                        ..current
                    });
                    self.worker
                        .mcp_connections
                        .clear_start_failure(&self.connection_key());
                }
                _ => return ran,
            }
            self.request = None;
        }
    }

    /// Lists the server's tools on a new connection, so that the listing shows what a fresh start
    /// gives.
    async fn list(&mut self) -> Result<AttemptEnd, EarlyExit> {
        (self.announce_start)();
        let connection = self
            .open_connection(false)
            .await
            .map_err(|error| RequestFailure(FailureKind::NotProcessed, error))?;
        let timed_out = |_| {
            RequestFailure(
                FailureKind::NotProcessed,
                CallError::new(
                    Code::UPSTREAM_TIMEOUT,
                    "the server did not list its tools in time",
                ),
            )
        };
        let listing = timeout(LISTING_TIMEOUT, connection.list())
            .await
            .map_err(timed_out)??;
        Ok(AttemptEnd::Succeeded(Outcome {
            result: Json::of(&listing).ok(),
            ..Outcome::default()
        }))
    }

    async fn call(&mut self, tool: &McpTool) -> Result<AttemptEnd, EarlyExit> {
        let connection = self.connect(tool).await?;
        self.connection = Some(Arc::clone(&connection));
        let _permit = timeout(SLOT_HOLD_TIMEOUT, connection.call_slots.acquire())
            .await
            .map_err(|_| AttemptEnd::PausedByUpstream(SLOT_HOLD_TIMEOUT))?;
        let (progress, reported) = watch::channel::<Option<Progress>>(None);
        let finished = CancellationToken::new();
        let schema = self
            .server
            .staged
            .is_none()
            .then(|| self.tool.manifest.parameters_schema.clone());
        let (arguments, _input_files) = (self.arguments(&connection).await)
            .map_err(|error| AttemptEnd::NotStarted(error.into()))?;
        let traced = self
            .input
            .trace
            .map(|parent| (traces::HEADER, Tree::String(parent.into())));
        let request_state = RequestState::new(
            [("arguments", arguments)]
                .into_iter()
                .chain(traced)
                .collect(),
            self.capabilities(),
            schema,
            progress,
        );
        self.request = Some(Arc::clone(&request_state));

        let seconds = self.input.limits.timeout_seconds;
        let all_credentials = self.all_credentials();
        let masker = OutputMasker::new(self.input.call, &all_credentials);
        let scrubs_before = connection.scrub_count();
        let ask = async {
            let entry = self.check_pin(&connection, tool).await?;
            (self.announce_start)();
            let answered = self.call_tool(&connection, (tool, &entry), request_state, &masker);
            Ok::<_, EarlyExit>(answered.await?)
        };
        let ask = async {
            let _cancel_on_exit = finished.clone().drop_guard();
            timeout(Duration::from_secs_f64(seconds), ask).await
        };
        let publish_progress = sandboxed::publish_progress(
            self.worker,
            self.input.execution,
            &masker,
            reported,
            &finished,
        );
        let (Ok(answered), _) = tokio::join!(ask, finished.run_until_cancelled(publish_progress))
        else {
            if self.awaits_answers.load(Ordering::Relaxed) {
                let message =
                    format!("the tool's questions were not answered within its {seconds} s");
                return Err(RequestFailure(
                    FailureKind::Rejected,
                    CallError::new(Code::TIMEOUT, message),
                )
                .into());
            }
            // The server may be stuck, so it is replaced, unless that would lose a session's state.
            if !tool.stateful && self.server.staged.is_some() {
                connection.retire();
            }
            let code = if self.server.staged.is_some() {
                Code::TIMEOUT
            } else {
                Code::UPSTREAM_TIMEOUT
            };
            let error = CallError::new(
                code,
                format!("the server did not answer within {seconds} s"),
            )
            .with_detail("timeout_seconds", seconds);
            return Err(RequestFailure(
                if self.was_sent() {
                    FailureKind::OutcomeUnknown
                } else {
                    FailureKind::NotProcessed
                },
                error,
            )
            .into());
        };
        let (result, was_repaired) = answered?;
        self.linked_uris = resources::linked_uris(&result);
        let mut ending = crate::attempt::check_result(
            self.worker,
            self.tool,
            self.input,
            self.ending_from_result(result),
        )
        .await;
        if let Some(outcome) = ending.outcome_mut() {
            outcome.execution_metadata.result_repaired = was_repaired;
            // Calls share the process, so a credential scrubbed for one of them marks all that ran
            // at the time.
            outcome.execution_metadata.masked = connection.scrub_count() > scrubs_before;
        }
        Ok(ending)
    }

    /// Returns the call's arguments, and the folder of the files that they name.
    async fn arguments(
        &self,
        connection: &Connection,
    ) -> Result<(Tree, Option<TempFolder>), CallError> {
        let call = self.input.call;
        let Some(process) = connection.process().filter(|_| !call.inputs.is_empty()) else {
            return Ok((call.parameters.tree().unwrap_or(Tree::Null), None));
        };
        let (folder, parameters) = artifacts::fetch_inputs(self.worker, self.input).await?;
        let (parameters, moved) = process.show_inputs(&folder.0, parameters.as_str())?;
        let arguments = parameters
            .parse::<Json>()
            .ok()
            .and_then(|json| json.tree().ok());
        Ok((arguments.unwrap_or(Tree::Null), Some(moved)))
    }

    fn was_sent(&self) -> bool {
        self.request
            .as_ref()
            .is_some_and(|request_state| request_state.was_sent())
    }

    fn all_credentials(&self) -> Vec<CallCredential> {
        self.connection
            .iter()
            .flat_map(|connection| &connection.initial_credentials)
            .chain(&self.credentials)
            .cloned()
            .collect()
    }
}

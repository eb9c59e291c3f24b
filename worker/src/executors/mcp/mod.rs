//! Runs one call of an MCP server's tool, or lists the server's tools. It says of each failure whether the tool can have acted.

pub(crate) mod connect;
mod questions;
mod resources;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use toolbus_core::lifecycle::Ending;
use toolbus_core::mcp::Presented;
use toolbus_infra::catalog::Definition;
use toolbus_infra::oauth::Client;
use toolbus_infra::redis::pauses;
use toolbus_infra::telemetry::traces;
use toolbus_schemas::artifact::Progress;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::McpTool;
use toolbus_schemas::{CallError, Code, Json, Outcome};

use super::api::LONGEST_PAUSE;
use super::{Input, sandboxed};
use crate::attempt::masking::Masks;
use crate::attempt::{artifacts, credentials};
use crate::mcp::{Connection, Errand, Fault, Reach, Servers};
use crate::sandbox::{self, Leash, Lent, Stage};
use crate::{Worker, staged_tools};

const LISTING_DEADLINE: Duration = Duration::from_secs(60);

/// The version of a server that a tool belongs to.
pub(crate) struct Server {
    definition: Arc<Definition>,
    /// The server's files on this worker's disk. A remote server has none.
    stage: Option<Arc<Stage>>,
}

impl Server {
    /// Returns `None` while the server's packages are being installed.
    pub(super) async fn of(worker: &Arc<Worker>, tool: &Arc<Definition>) -> Option<Result<Self, CallError>> {
        let (backplane, id) = (&worker.backplane, tool.manifest.run.mcp().map_or(tool.id, |tool| tool.server_ref));
        let definition = match backplane.store.persist(|| backplane.catalog.get(id)).await.ok()? {
            Ok(definition) => definition,
            Err(error) => return Some(Err(error)),
        };
        let stage = match definition.manifest.run.program() {
            Some(program) => Some(staged_tools::get(worker, &definition, program).await?),
            None => None,
        };
        Some(stage.transpose().map(|stage| Self { definition, stage }))
    }

    fn name(&self) -> &str {
        self.definition.manifest.server_name().unwrap_or_default()
    }
}

enum Stop {
    Fault(Fault),
    Ending(Box<Ending>),
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

impl From<Ending> for Stop {
    fn from(ending: Ending) -> Self {
        Self::Ending(ending.into())
    }
}

struct Exchange<'a> {
    worker: &'a Worker,
    tool: &'a Definition,
    server: &'a Server,
    input: &'a Input<'a>,
    /// Announces that the attempt has started. A call that has only waited for its server has made no attempt.
    begin: &'a (dyn Fn() + Sync),
    lent: Vec<Lent>,
    oauth: Option<Client>,
    /// Whether the call uses a user's own credential or OAuth grant, for which the server may list other tools.
    is_personal: bool,
    connection: Option<Arc<Connection>>,
    errand: Option<Arc<Errand>>,
    awaits_answers: AtomicBool,
}

pub(super) async fn run(
    worker: &Worker,
    tool: &Definition,
    server: &Server,
    input: &Input<'_>,
    leash: Leash,
    begin: &(dyn Fn() + Sync),
) -> Ending {
    let mut exchange = Exchange {
        worker,
        tool,
        server,
        input,
        begin,
        lent: Vec::new(),
        oauth: None,
        is_personal: input.call.credential_owners.iter().any(|owner| !owner.is_empty()),
        connection: None,
        errand: None,
        awaits_answers: false.into(),
    };
    let ran = tokio::select! {
        biased;
        stopped = leash.ends() => Err(stopped),
        ran = exchange.run() => Ok(ran),
    };
    let mut ending = match ran {
        Ok(Ok(ending)) => ending,
        Ok(Err(Stop::Ending(ending))) => *ending,
        Ok(Err(Stop::Fault(fault))) => exchange.judge(fault).await,
        Err(_) if !exchange.was_sent() => return Ending::HandedBack,
        Err(stopped) => {
            // Another worker may take the call or its lock now, so asking the server to stop is not enough.
            exchange
                .connection
                .iter()
                .filter(|_| stopped != Ending::Cancelled)
                .for_each(|connection| connection.kill());
            return stopped;
        }
    };
    if !matches!(ending, Ending::Deferred(_) | Ending::HandedBack | Ending::NotStarted(_)) {
        begin();
    }
    if let Some((outcome, connection)) =
        ending.outcome_mut().zip(exchange.connection.as_ref().filter(|_| exchange.was_sent()))
    {
        outcome.execution_metadata.isolation = connection.isolation().map(|tier| tier.to_string());
    }
    let lent = exchange.all_lent();
    drop(exchange);
    let masks = Masks::new(input.call, &lent);
    masks.apply_to_references(artifacts::keep(worker, input, masks.apply(ending.into())).await)
}

impl Exchange<'_> {
    /// Runs the call. A request is resent only if the server provably did not run it, and at most once for each reason.
    async fn run(&mut self) -> Result<Ending, Stop> {
        let unheard = |error| Fault(Reach::Unheard, error);
        for (lent, client) in credentials::borrow(self.worker, self.tool, self.input).await.map_err(unheard)? {
            self.lent.push(lent);
            self.is_personal |= client.as_ref().is_some_and(|client| !client.grant.user_id.is_empty());
            self.oauth = client.filter(|_| self.server.stage.is_none());
        }
        let mut has_reconnected = false;
        loop {
            let ran = match self.tool.manifest.run.mcp() {
                Some(tool) => self.call(tool).await,
                None if self.input.call.ties.reads_resource => self.read_resource().await,
                None => self.list().await,
            };
            match (&ran, self.lent.last().cloned()) {
                (Err(Stop::Fault(Fault(Reach::Stale, _))), _) if !has_reconnected => has_reconnected = true,
                (Err(Stop::Fault(Fault(Reach::Unheard, error))), Some(lent))
                    if error.code == Code::CREDENTIAL_REFUSED =>
                {
                    let Some(client) = self.oauth.take() else { return ran };
                    let token =
                        credentials::access_token(&client, Some(&lent.credential.value)).await.map_err(unheard)?;
                    self.lent.push(Lent { credential: lent.credential.bearing(token), ..lent });
                    self.worker.servers.forgive(&self.key());
                }
                _ => return ran,
            }
            self.errand = None;
        }
    }

    /// Lists the server's tools on a new connection, so that the listing shows what a fresh start gives.
    async fn list(&mut self) -> Result<Ending, Stop> {
        (self.begin)();
        let connection = self.start(false).await.map_err(|error| Fault(Reach::Unheard, error))?;
        let late = |_| {
            Fault(Reach::Unheard, CallError::new(Code::UPSTREAM_TIMEOUT, "the server did not list its tools in time"))
        };
        let listing = timeout(LISTING_DEADLINE, connection.list()).await.map_err(late)??;
        Ok(Ending::Succeeded(Outcome { result: Json::of(&listing).ok(), ..Outcome::default() }))
    }

    async fn call(&mut self, tool: &McpTool) -> Result<Ending, Stop> {
        let connection = self.connect(tool).await?;
        self.connection = Some(Arc::clone(&connection));
        let _turn = timeout(Servers::PATIENCE, connection.turns.acquire())
            .await
            .map_err(|_| Ending::Deferred(Servers::PATIENCE))?;
        let ((progress, reported), over) = (watch::channel::<Option<Progress>>(None), CancellationToken::new());
        let schema = self.server.stage.is_none().then(|| self.tool.manifest.parameters_schema.clone());
        let arguments = self.input.call.parameters.tree().unwrap_or(Tree::Null);
        let traced = self.input.trace.map(|parent| (traces::HEADER, Tree::String(parent.into())));
        let errand = Errand::new(
            [("arguments", arguments)].into_iter().chain(traced).collect(),
            self.capabilities(),
            schema,
            progress,
        );
        self.errand = Some(Arc::clone(&errand));

        let (seconds, lent) = (self.input.grant.timeout_seconds, self.all_lent());
        let masks = Masks::new(self.input.call, &lent);
        let overwrites_before = connection.overwrites();
        let ask = async {
            self.check_pin(&connection, tool).await?;
            (self.begin)();
            Ok::<_, Stop>(self.converse(&connection, tool, errand, &masks).await?)
        };
        let ask = async {
            let _ends_the_progress = over.clone().drop_guard();
            timeout(Duration::from_secs_f64(seconds), ask).await
        };
        let pass_on = sandboxed::pass_on(self.worker, self.input.execution, &masks, reported, &over);
        let (Ok(answered), _) = tokio::join!(ask, over.run_until_cancelled(pass_on)) else {
            if self.awaits_answers.load(Ordering::Relaxed) {
                let message = format!("the tool's questions were not answered within its {seconds} s");
                return Err(Fault(Reach::Refused, CallError::new(Code::TIMEOUT, message)).into());
            }
            // The server may be stuck, so it is replaced, unless that would lose a session's state.
            if !tool.stateful && self.server.stage.is_some() {
                connection.retire();
            }
            let code = if self.server.stage.is_some() { Code::TIMEOUT } else { Code::UPSTREAM_TIMEOUT };
            let error = CallError::new(code, format!("the server did not answer within {seconds} s"))
                .with("timeout_seconds", seconds);
            return Err(Fault(if self.was_sent() { Reach::Broken } else { Reach::Unheard }, error).into());
        };
        let (result, was_repaired) = answered?;
        let mut ending = super::check_result(self.worker, self.tool, self.input, self.read(result)).await;
        if let Some(outcome) = ending.outcome_mut() {
            outcome.execution_metadata.result_repaired = was_repaired;
            // Calls share the process, so a credential scrubbed for one of them marks all that ran at the time.
            outcome.execution_metadata.masked = connection.overwrites() > overwrites_before;
        }
        Ok(ending)
    }

    /// An error that the tool itself reports is the caller's fault, and is never checked against the result's schema.
    fn read(&self, result: Tree) -> Ending {
        let refuse = |message: &str| Ending::Rejected(CallError::new(Code::TOOL_FAILED, message).into());
        if result.get("isError") == &Tree::Bool(true) {
            let texts: Vec<_> = result.get("content").items().iter().map(Presented::text_of).collect();
            return refuse(
                if texts.is_empty() { "the tool failed, and gave no reason".into() } else { texts.join("\n") }.as_str(),
            );
        }
        if result.get("resultType").as_str().is_some_and(|kind| kind != "complete") {
            return refuse("the server gave a kind of result that it was not asked for");
        }
        let mut kept = Tree::object([("content", Tree::Array(Vec::new()))]);
        let fields = if let Tree::Object(fields) = result { fields } else { Default::default() };
        for (name, field) in fields {
            if matches!((name.as_str(), &field), ("content", Tree::Array(_)) | ("structuredContent", _)) {
                kept.set(&name, field);
            }
        }
        sandbox::accept(kept.to_json())
    }

    async fn judge(&self, Fault(reach, mut error): Fault) -> Ending {
        if let Some((key, pause)) = self.input.call.pause_key.as_ref().zip(error.retry_after()) {
            // Without Redis each call finds out for itself.
            let _ = pauses::extend(&self.worker.backplane.state, key, pause.min(LONGEST_PAUSE)).await;
        }
        let may_pass = error.retry_after().is_none_or(|pause| pause.as_secs_f64() <= self.input.grant.timeout_seconds)
            && (error.retryable || error.code == Code::UPSTREAM_ERROR);
        match reach {
            Reach::Stale | Reach::Unheard if may_pass => Ending::Unheard(error.into()),
            Reach::Stale | Reach::Unheard => Ending::NotStarted(error.into()),
            Reach::Refused => Ending::Rejected(error.into()),
            Reach::Broken => {
                if error.code == Code::CONNECTION_FAILED && !self.tool.manifest.is_repeatable() {
                    let message = format!(
                        "the outcome is unknown, so check whether it acted before calling again: {}",
                        error.message
                    );
                    error = CallError::new(Code::OUTCOME_UNKNOWN, message);
                }
                Ending::Faulted(error.into())
            }
        }
    }

    fn was_sent(&self) -> bool {
        self.errand.as_ref().is_some_and(|errand| errand.was_sent())
    }

    fn all_lent(&self) -> Vec<Lent> {
        self.connection.iter().flat_map(|connection| &connection.first_lent).chain(&self.lent).cloned().collect()
    }
}

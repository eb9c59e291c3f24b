//! Makes child calls with the rights that the parent's maker has now, and waits for them. A child's
//! id is derived from its key, so launching it again only finds the existing call.

use std::collections::HashMap;
use std::pin::Pin;
use std::time::Duration;

use futures::future::{AbortHandle, abortable};
use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, timeout_at};
use toolbus_core::redaction::sensitive::all_pointers;
use toolbus_core::workflow::StepCall;
use toolbus_infra::artifacts::{ArtifactError, ArtifactReader};
use toolbus_infra::postgres::{self, CallRelations, Execution, Maker, StoredCall, children};
use toolbus_infra::telemetry::traces::TraceParent;
use toolbus_schemas::artifact::{self, Artifact};
use toolbus_schemas::state::Purpose;
use toolbus_schemas::workflow::child_prefix;
use toolbus_schemas::{AgentContext, CallError, Code, Json, Request, Response, TenantId};
use uuid::Uuid;

use crate::Coordinator;
use crate::access::{Caller, TokenExpiry, unavailable};
use crate::admission::{self, ChildOrigin, Parent, Submission};
use crate::intake::{self, Recorded};

/// PostgreSQL is polled in case a response is lost, and more often for calls whose responses go to
/// another coordinator.
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(2);
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_CONTEXT_BYTES_PER_BATCH: usize = 2 << 20;

type PendingResponse<'a> =
    Pin<Box<dyn Future<Output = Option<(String, Response)>> + Send + Sync + 'a>>;

/// Which parameters of the child calls are treated as sensitive.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Secrecy {
    /// Only those that the child's tool or the parent marks as sensitive.
    Marked,
    All,
}

pub(super) struct ChildCalls<'a> {
    coordinator: &'a Coordinator,
    parent: &'a Execution,
    call: &'a StoredCall,
    pub prefix: String,
    pub secrecy: Secrecy,
    pub purpose: Purpose,
    /// What each child gets as its relations.
    pub relations: CallRelations,
    /// Whose rights the children have.
    pub maker: Maker,
    /// Whether the children get the parent's `tool_context`.
    pub shares_context: bool,
    pub may_outlive_parent: bool,
    pub trace: Option<TraceParent>,
    /// The children that an earlier run of the parent made, by key.
    earlier: HashMap<String, Uuid>,
    unfinished: HashMap<String, (Uuid, Option<AbortHandle>)>,
    ended: Vec<(String, Response)>,
    deliveries: FuturesUnordered<PendingResponse<'a>>,
    next_poll: Instant,
    poll_interval: Duration,
}

impl<'a> ChildCalls<'a> {
    /// `scope` is put before each key in the children's invocation ids.
    pub(super) fn new(
        coordinator: &'a Coordinator,
        parent: &'a Execution,
        call: &'a StoredCall,
        scope: &str,
    ) -> Self {
        Self {
            coordinator,
            parent,
            call,
            prefix: child_prefix(parent.id) + scope,
            secrecy: if call.is_sensitive() {
                Secrecy::All
            } else {
                Secrecy::Marked
            },
            purpose: parent.purpose.of_child(Purpose::Call),
            relations: CallRelations {
                inherited: call.relations.inherited.for_child(parent),
                ..CallRelations::default()
            },
            maker: Maker::of(parent, call.token.clone()),
            shares_context: true,
            may_outlive_parent: false,
            trace: call.trace,
            earlier: HashMap::new(),
            unfinished: HashMap::new(),
            ended: Vec::new(),
            deliveries: FuturesUnordered::new(),
            next_poll: Instant::now() + MAX_POLL_INTERVAL,
            poll_interval: MAX_POLL_INTERVAL,
        }
    }

    pub(super) async fn find_earlier(&mut self) -> Result<(), CallError> {
        let store = &self.coordinator.infra.store;
        let made = children::list(store, &self.parent.tenant_id, &self.prefix)
            .await
            .map_err(unavailable)?;
        let keyed = made.into_iter().filter_map(|child| {
            let key = child.invocation_id.strip_prefix(&self.prefix)?;
            Some((key.to_owned(), child.id))
        });
        self.earlier = keyed.collect();
        Ok(())
    }

    pub(super) fn was_made_earlier(&self, key: &str) -> bool {
        self.earlier.contains_key(key)
    }

    fn adopt(&mut self, key: String) {
        self.next_poll = Instant::now();
        self.poll_interval = MIN_POLL_INTERVAL;
        self.unfinished
            .extend(self.earlier.remove(&key).map(|id| (key, (id, None))));
    }

    /// Also waits for the earlier children that have not been launched again. Returns false if
    /// there is nothing to wait for.
    pub(super) fn adopt_remaining(&mut self) -> bool {
        let keys: Vec<_> = self.earlier.keys().cloned().collect();
        for key in keys {
            self.adopt(key);
        }
        !self.unfinished.is_empty()
    }

    pub(super) fn tenant_id(&self) -> &'a TenantId {
        &self.parent.tenant_id
    }

    pub(super) fn is_empty(&self) -> bool {
        self.unfinished.is_empty() && self.ended.is_empty()
    }

    pub(super) async fn caller(&self) -> Result<Caller, CallError> {
        let token_expiry = if self.relations.needs_valid_token {
            TokenExpiry::Enforced
        } else {
            TokenExpiry::Outlived
        };
        let access = &self.coordinator.access;
        access.caller_for(self.maker.clone(), token_expiry).await
    }

    /// Starts the calls. Fails only if a service is unavailable; a refusal becomes that call's
    /// response.
    pub(super) async fn launch(&mut self, step_calls: Vec<StepCall>) -> Result<(), CallError> {
        let (earlier, new): (Vec<_>, Vec<_>) = step_calls
            .into_iter()
            .partition(|each| self.was_made_earlier(&each.key));
        for call in earlier {
            self.adopt(call.key);
        }
        if new.is_empty() {
            return Ok(());
        }
        let caller = self.caller().await;
        let mut new = new.into_iter().peekable();
        while new.peek().is_some() {
            self.submit_batch(new.by_ref().take(self.batch_size()).collect(), &caller)
                .await?;
        }
        Ok(())
    }

    /// The size of the `tool_context`, of which each child gets its own copy.
    pub(super) fn context_bytes(&self) -> usize {
        self.call
            .tool_context
            .as_ref()
            .map_or(0, |context| context.as_str().len())
    }

    pub(super) fn batch_size(&self) -> usize {
        (MAX_CONTEXT_BYTES_PER_BATCH / self.context_bytes().max(1)).max(1)
    }

    async fn submit_batch(
        &mut self,
        step_calls: Vec<StepCall>,
        caller: &Result<Caller, CallError>,
    ) -> Result<(), CallError> {
        let coordinator = self.coordinator;
        let mut batch = Vec::new();
        let mut waiters = Vec::new();
        for step_call in step_calls {
            let key = step_call.key.clone();
            let waiter = coordinator
                .waiters
                .register(&coordinator.infra, &self.parent.tenant_id);
            let decision = match caller.clone() {
                Ok(caller) => {
                    let submission = Submission {
                        reply_to: waiter.reply_to.clone(),
                        ..self.submission(step_call, caller)
                    };
                    Box::pin(admission::admit(coordinator, &submission)).await
                }
                Err(error) => Err(error),
            };
            match decision {
                Ok(decision) => {
                    batch.push(decision);
                    waiters.push((key, waiter));
                }
                Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
                Err(error) => self.ended.push((key, Response::unrecorded(None, error))),
            }
        }
        for ((key, waiter), recorded) in waiters
            .into_iter()
            .zip(Box::pin(intake::record(coordinator, batch)).await)
        {
            match recorded {
                Recorded::Finished(response) | Recorded::MustReply(response) => {
                    self.ended.push((key, *response))
                }
                Recorded::Pending(id) => {
                    let (delivered, handle) = abortable(waiter.delivered());
                    self.unfinished.insert(key.clone(), (id, Some(handle)));
                    self.deliveries
                        .push(Box::pin(async move { Some((key, delivered.await.ok()??)) }));
                }
            }
        }
        Ok(())
    }

    fn submission(&self, step_call: StepCall, caller: Caller) -> Submission {
        let mut sensitive = step_call.sensitive;
        if self.secrecy == Secrecy::All {
            sensitive = all_pointers(&step_call.parameters);
        }
        let bytes = step_call.parameters.as_str().len();
        let request = Request {
            invocation_id: Some(format!("{}{}", self.prefix, step_call.key)),
            tool_version: step_call.tool_version,
            agent_context: AgentContext {
                session_id: self.parent.session_id.clone(),
                ..AgentContext::default()
            },
            priority: self.relations.inherited.priority,
            intent: self.call.intent.clone(),
            tool_context: self
                .call
                .tool_context
                .clone()
                .filter(|_| self.shares_context),
            ..Request::new(step_call.tool_id, step_call.parameters)
        };
        let parent = (!self.may_outlive_parent).then(|| Parent {
            id: self.parent.id,
            invocation_id: self.parent.invocation_id.clone(),
            attempt: None,
        });
        let mut relations = self.relations.clone();
        relations.inherited.inherits_secrets |= !sensitive.is_empty();
        Submission {
            trace: self.trace,
            purpose: self.purpose,
            child_origin: Some(ChildOrigin {
                caller,
                parent,
                relations,
                sensitive,
                is_compensation: step_call.is_compensation,
            }),
            ..Submission::new(request, bytes)
        }
    }

    /// Waits for calls to end and returns them. The list may be empty after a poll. This future is
    /// cancel safe.
    pub(super) async fn next_ended(&mut self) -> Result<Vec<(String, Response)>, CallError> {
        if self.ended.is_empty() {
            match timeout_at(self.next_poll, self.deliveries.next()).await {
                Ok(Some(first)) => {
                    self.mark_ended(first);
                    while let Some(Some(more)) = self.deliveries.next().now_or_never() {
                        self.mark_ended(more);
                    }
                }
                Ok(None) | Err(_) => tokio::time::sleep_until(self.next_poll).await,
            }
        }
        if self.next_poll <= Instant::now() && !self.unfinished.is_empty() {
            self.poll().await?;
        }
        Ok(self.take_ended())
    }

    /// Checks PostgreSQL for calls that have ended.
    pub(super) async fn poll(&mut self) -> Result<(), CallError> {
        let ids: Vec<_> = self.unfinished.values().map(|(id, _)| *id).collect();
        let found = postgres::executions::finished(&self.coordinator.infra.store, &ids)
            .await
            .map_err(unavailable)?;
        let is_elsewhere = self
            .unfinished
            .values()
            .any(|(_, delivery)| delivery.is_none());
        self.poll_interval = if is_elsewhere && !found.is_empty() {
            Duration::ZERO
        } else {
            (self.poll_interval * 2).clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL)
        };
        self.next_poll = Instant::now() + self.poll_interval;
        for found in found {
            let key = found
                .execution
                .invocation_id
                .strip_prefix(&self.prefix)
                .map(str::to_owned);
            self.mark_ended(key.map(|key| (key, found.response())));
        }
        Ok(())
    }

    /// Returns the calls that are known to have ended, without waiting.
    pub(super) fn take_ended(&mut self) -> Vec<(String, Response)> {
        std::mem::take(&mut self.ended)
    }

    fn mark_ended(&mut self, ended: Option<(String, Response)>) {
        if let Some((key, response)) = ended
            && let Some((_, delivery)) = self.unfinished.remove(&key)
        {
            if let Some(delivery) = delivery {
                delivery.abort();
            }
            self.ended.push((key, response));
        }
    }

    /// Starts the calls, waits for every child, and returns the responses by key.
    pub(super) async fn launch_and_wait(
        &mut self,
        step_calls: Vec<StepCall>,
    ) -> Result<HashMap<String, Response>, CallError> {
        self.launch(step_calls).await?;
        let mut responses = HashMap::new();
        while !self.is_empty() {
            responses.extend(self.next_ended().await?);
        }
        Ok(responses)
    }

    /// Starts one call unless an earlier run has, and waits for it.
    pub(super) async fn call_one(&mut self, call: StepCall) -> Result<Response, CallError> {
        let key = call.key.clone();
        let response = self.launch_and_wait(vec![call]).await?.remove(&key);
        response.ok_or_else(|| CallError::unavailable("PostgreSQL"))
    }

    /// Reads a result that was too large for its response. The outer error means that PostgreSQL is
    /// unavailable.
    pub(super) async fn read_result(
        &self,
        artifact: &Artifact,
    ) -> Result<Result<Json, CallError>, CallError> {
        let reader = ArtifactReader {
            tenant_id: &self.maker.tenant_id,
            key_id: self.maker.key_id,
            has_token: self.maker.token.is_some(),
            agent_did: self.maker.agent_did.as_deref(),
            user_id: self.maker.user_id.as_deref(),
        };
        let artifacts = &self.coordinator.infra.artifacts;
        match artifacts.read_result(reader, artifact).await {
            Err(error @ ArtifactError::Store(_)) => Err(error.into()),
            Err(error) => Ok(Err(error.into())),
            Ok(found) => Ok(found.ok_or_else(|| artifact::not_found(&artifact.id))),
        }
    }

    pub(super) async fn cancel_all(&self) -> Result<(), CallError> {
        self.cancel(
            &Vec::from_iter(self.unfinished.keys().map(String::as_str)),
            false,
        )
        .await
    }

    /// Cancels the children with these keys. With `spare_started`, those that have started keep
    /// running.
    pub(super) async fn cancel(&self, keys: &[&str], spare_started: bool) -> Result<(), CallError> {
        let ids: Vec<_> = keys
            .iter()
            .filter_map(|key| Some(self.unfinished.get(*key)?.0))
            .collect();
        children::cancel(&self.coordinator.infra.store, &ids, spare_started)
            .await
            .map_err(unavailable)?;
        self.coordinator.reconciler_poll.wake();
        Ok(())
    }
}

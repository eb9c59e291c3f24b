//! Makes the calls that a tool's code asks for. Each is a child call, which a coordinator admits.
//!
//! A tool that waits gives up its slot. A durable one that waits for long is suspended, and a replay
//! of it finds its earlier calls in the record.

mod answer;
mod idle;
mod wait;

use std::collections::HashMap;
use std::sync::Arc;

use tokio::task::block_in_place;
use tokio::time::Instant;
use toolbus_core::channel::ToolCall;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::replay::{Ledger, RecordedCall};
use toolbus_infra::amqp::ReplyTo;
use toolbus_infra::artifacts::ArtifactReader;
use toolbus_infra::catalog::Definition;
use toolbus_infra::child_calls::{self, ChildRequest, RunningParent};
use toolbus_infra::memory::SMALL_BYTES;
use toolbus_infra::postgres::{Maker, StoreError, children};
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::limits::{MAX_REQUEST_BYTES, MIB};
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::workflow::URGENT_PRIORITY;
use toolbus_schemas::{AgentContext, CallError, Code, Json, Request, Response, artifact};

use self::wait::{Ended, PendingCalls};
use super::AttemptInput;
use super::durable::{self, Clock};
use crate::Worker;
use crate::slot::Slot;

pub(crate) use self::answer::CallAnswer;
pub(crate) use self::wait::run_waiting_child_call;

/// How many calls and sleeps one run may ask for.
const MAX_STEPS: usize = 10_000;
/// The most bytes of results that a tool gets for one request.
const MAX_ANSWER_BYTES: usize = 64 * MIB;
const MAX_COPIED_BYTES: usize = 16 * MIB;
const DIGEST_BYTES: usize = 16;

/// Why a request gets no answer with content.
pub(crate) enum Unanswered {
    /// The tool is told so, and goes on.
    Refused(CallError),
    /// The tool is stopped, and its attempt ends in this way.
    Stopped(Box<AttemptEnd>),
}

impl From<CallError> for Unanswered {
    fn from(error: CallError) -> Self {
        Self::Refused(error)
    }
}

impl From<AttemptEnd> for Unanswered {
    fn from(ending: AttemptEnd) -> Self {
        Self::Stopped(ending.into())
    }
}

pub(crate) struct ChildCaller<'a> {
    worker: &'a Arc<Worker>,
    tool: &'a Definition,
    input: &'a AttemptInput<'a>,
    slot: Option<&'a mut Slot>,
    /// The start of each call's invocation id.
    prefix: String,
    ledger: Ledger,
    steps: usize,
    /// The version that each tool had at its first call, by the tool and the version asked for.
    pinned: HashMap<(String, Option<String>), String>,
    /// Set for a durable tool.
    pub clock: Option<Clock>,
    /// The flags of all that the tool has been given, which its own result gets too.
    pub flags: ExecutionMetadata,
    /// A request has been sent, and may become a call that the record does not have yet.
    pub has_request_under_way: bool,
    has_left_window: bool,
}

impl<'a> ChildCaller<'a> {
    pub(crate) fn new(
        worker: &'a Arc<Worker>,
        tool: &'a Definition,
        input: &'a AttemptInput<'a>,
        slot: Option<&'a mut Slot>,
    ) -> Self {
        let execution = input.execution;
        let mut prefix = child_calls::id_prefix(execution);
        // A tool that is not durable makes its calls afresh in each attempt.
        if !tool.manifest.durable {
            prefix += &format!("{}.", execution.revision);
        }
        Self {
            worker,
            tool,
            input,
            slot,
            prefix,
            ledger: Ledger::default(),
            steps: 0,
            pinned: HashMap::new(),
            clock: tool.manifest.durable.then(|| Clock::new(input)),
            flags: ExecutionMetadata::default(),
            has_request_under_way: false,
            has_left_window: false,
        }
    }

    /// Finds the calls that earlier runs of a durable tool have made.
    pub(crate) async fn load_record(&mut self) -> Result<(), StoreError> {
        let infra = &self.worker.infra;
        let execution = self.input.execution;
        if self.clock.is_none() || execution.attempts == 1 {
            return Ok(());
        }
        let load = || async {
            let mut record = Vec::new();
            for child in children::list(&infra.store, &execution.tenant_id, &self.prefix).await? {
                record.push(RecordedCall {
                    may_act: child_calls::may_act(infra, &child).await?,
                    key: child.invocation_id[self.prefix.len()..].to_owned(),
                });
            }
            Ok(Ledger::new(record))
        };
        self.ledger = infra.store.retry_until_available(load).await?;
        Ok(())
    }

    /// Whether an earlier run made an unrepeatable call that this one has not come to.
    pub(crate) fn is_behind(&self) -> bool {
        self.ledger.is_behind()
    }

    /// Makes the calls side by side, and returns when all have ended.
    pub(crate) async fn call_all(
        &mut self,
        calls: Vec<ToolCall>,
    ) -> Result<Vec<CallAnswer>, Unanswered> {
        if !self.tool.manifest.calls_tools() {
            let message = "this tool may call no other: list them in its `permissions.tools`";
            return Err(CallError::new(Code::NOT_ALLOWED, message).into());
        }
        self.check_copies(calls.len())?;
        self.count_steps(calls.len())?;
        // Every call is matched first, since the record may have any of them without the others.
        let keys: Vec<_> = calls.iter().map(|call| self.enter(call)).collect();
        let mut answers = Vec::new();
        let mut asked = Vec::new();
        let mut pending = PendingCalls::new(self.worker, self.input.execution);
        for (place, (call, key)) in calls.into_iter().zip(keys).enumerate() {
            asked.push((call.tool_id.to_string(), call.tool_version.clone()));
            answers.push(match key {
                Ok(key) => {
                    let id = format!("{}{key}", self.prefix);
                    let is_first = !pending.has_new_calls();
                    let request = (!self.ledger.is_recorded(&key))
                        .then(|| self.request(call, id.clone(), is_first));
                    pending.add(place, id, request);
                    CallAnswer::default()
                }
                Err(refusal) => refusal.into(),
            });
        }

        let mut responses = self.wait_for(pending).await?;
        responses.sort_by_key(|(place, _)| *place);
        for (place, response) in responses {
            let asked = std::mem::take(&mut asked[place]);
            if let Some(version) = &response.tool_version
                && response.tool_id.as_ref() == Some(&asked.0)
            {
                self.pinned.entry(asked).or_insert_with(|| version.clone());
            }
            self.flags.add_flags_of_input(&response.execution_metadata);
            answers[place] = response.into();
        }
        Ok(answers)
    }

    /// Bounds the memory of what each of `calls` gets a copy of.
    fn check_copies(&self, calls: usize) -> Result<(), CallError> {
        let own = self.input.call;
        let terms = (
            &own.token,
            &own.relations.inherited,
            &self.tool.manifest.permissions.tools,
        );
        let context = own.tool_context.as_ref().map_or("", Json::as_str);
        let max_calls = MAX_COPIED_BYTES / (context.len() + to_bytes(&terms).len());
        if calls > max_calls {
            let message = format!(
                "at most {max_calls} calls may be made at once, since each gets a copy of this \
                 call's `tool_context` and rights"
            );
            return Err(CallError::new(Code::TOO_LARGE, message));
        }
        Ok(())
    }

    fn count_steps(&mut self, more: usize) -> Result<(), CallError> {
        if self.steps + more > MAX_STEPS {
            let message = format!("one run may make {MAX_STEPS} calls and sleeps");
            return Err(CallError::new(Code::RESOURCE_LIMIT, message).with_detail("limit", "calls"));
        }
        self.steps += more;
        Ok(())
    }

    /// Returns the call's key, or why it cannot be sent.
    fn enter(&mut self, call: &ToolCall) -> Result<String, CallError> {
        let text = call.parameters.as_ref().map_or("{}", Json::as_str);
        let canonical = || {
            if text.len() > MAX_REQUEST_BYTES - SMALL_BYTES {
                let problem = format!("must be under {} MiB", MAX_REQUEST_BYTES / MIB);
                return Err(CallError::for_field(Code::TOO_LARGE, "parameters", problem));
            }
            JsonSize::of(text).check_value_count("the call")?;
            let Some(parameters) = &call.parameters else {
                return Ok(text.into());
            };
            let tree = parameters.tree();
            let malformed = |error| CallError::for_field(Code::MALFORMED, "parameters", error);
            Ok(tree.map_err(malformed)?.canonical())
        };
        let canonical = if text.len() > SMALL_BYTES {
            block_in_place(canonical)
        } else {
            canonical()
        }?;
        let version = call.tool_version.as_deref().unwrap_or_default();
        let parts = [
            self.input.execution.id.as_bytes(),
            call.tool_id.as_bytes(),
            version.as_bytes(),
            &canonical,
        ];
        let digest = self.worker.infra.vault.hash("child call", &parts);
        Ok(self.ledger.enter(hex::encode(&digest[..DIGEST_BYTES])))
    }

    fn request(&self, call: ToolCall, id: String, gives_up_place: bool) -> ChildRequest {
        let AttemptInput {
            execution,
            call: own,
            trace,
            ..
        } = self.input;
        let manifest = &self.tool.manifest;
        let mut inherited = own.relations.inherited.for_child(execution);
        inherited.priority = Some(URGENT_PRIORITY);
        inherited
            .tool_lists
            .push(manifest.permissions.tools.clone());
        inherited.must_be_repeatable |= manifest.is_repeatable() && !manifest.durable;
        // Nobody can follow a secret through code, so after one every parameter counts as secret.
        let mut credentials = manifest.permissions.credentials.iter();
        inherited.inherits_secrets = own.is_sensitive()
            || self.flags.sensitive
            || credentials.any(|credential| credential.is_exposed());
        let asked = (call.tool_id.to_string(), call.tool_version);
        let tool_version = self.pinned.get(&asked).cloned().or(asked.1);
        let parameters = call.parameters.unwrap_or_else(Json::empty_object);
        let request = Request {
            invocation_id: Some(id),
            tool_version,
            agent_context: AgentContext {
                session_id: execution.session_id.clone(),
                ..AgentContext::default()
            },
            priority: inherited.priority,
            tool_context: own.tool_context.clone(),
            ..Request::new(asked.0, parameters)
        };
        let parent = RunningParent {
            id: execution.id,
            revision: execution.revision,
            invocation_id: execution.invocation_id.clone(),
            maker: Maker::of(execution, own.token.clone()),
            reply_to: ReplyTo::default(),
            trace: *trace,
            purpose: execution.purpose.of_child(Purpose::Call),
            inherited,
            is_behind: self.ledger.is_behind(),
            gives_up_place,
        };
        ChildRequest { request, parent }
    }

    async fn wait_for(
        &mut self,
        mut pending: PendingCalls<'_>,
    ) -> Result<Vec<(usize, Response)>, Unanswered> {
        let began = Instant::now();
        // A replay finds its answers at once, and so keeps its slot.
        let mut has_freed_slot = pending.has_new_calls() && self.free_slot();
        let mut responses = Vec::new();
        let mut bytes_left = MAX_ANSWER_BYTES;
        while !pending.is_empty() {
            self.has_request_under_way = pending.has_new_calls();
            let (ended, standing) = pending.next().await;
            self.has_request_under_way = pending.has_new_calls();
            for (place, ended) in ended {
                responses.push((place, self.response(ended, &mut bytes_left).await?));
            }
            if let Some(standing) = standing.filter(|_| !pending.is_empty()) {
                has_freed_slot = self.free_slot();
                self.make_room(standing, began.elapsed(), has_freed_slot)
                    .await?;
            }
        }
        if has_freed_slot {
            self.resume(began).await?;
        }
        Ok(responses)
    }

    /// Gives the call's response with its whole result, even where that was stored as a file.
    async fn response(
        &mut self,
        ended: Ended,
        bytes_left: &mut usize,
    ) -> Result<Response, Unanswered> {
        let record = match ended {
            Ended::Recorded(record) => record,
            Ended::Refused(response) => {
                return match &response.error {
                    Some(error) if error.code == Code::REPLAY_DIVERGED => {
                        Err(durable::diverged("asked for a new unrepeatable call").into())
                    }
                    // The call has been taken from this attempt, which has yet to learn of it.
                    Some(error) if error.code == Code::CANCELLED => Err(AttemptEnd::Lost.into()),
                    _ => Ok(*response),
                };
            }
        };
        if let Some((clock, finished_at)) = self.clock.as_mut().zip(record.execution.finished_at) {
            clock.advance_to(finished_at);
        }
        let mut response = record.response();
        let file = response.result_artifact().cloned();
        let bytes = (file.as_ref()).map_or(record.response_bytes(), |file| file.bytes as usize);
        *bytes_left = bytes_left.checked_sub(bytes).ok_or_else(|| {
            let message = format!(
                "the results of calls that were made together are over {} MiB: make fewer at once",
                MAX_ANSWER_BYTES / MIB
            );
            AttemptEnd::FailedByCaller(CallError::new(Code::TOO_LARGE, message).into())
        })?;
        if let Some(file) = file {
            let reader = ArtifactReader::caller_of(self.input.execution, self.input.call);
            let read = || self.worker.infra.artifacts.read_result(reader, &file);
            let result = super::artifacts::with_retries(self.worker, read).await;
            let result =
                result.and_then(|found| found.ok_or_else(|| artifact::not_found(&file.id)));
            // The call has succeeded, so the tool must not be told that it has failed.
            response.result =
                Some(result.map_err(|error| AttemptEnd::FailedByCaller(error.into()))?);
            response.artifacts.pop();
        }
        Ok(response)
    }
}

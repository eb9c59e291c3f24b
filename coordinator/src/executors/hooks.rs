//! Has a call's hooks judge its parameters before it runs, or its result afterwards.
//!
//! The judged call waits in PostgreSQL meanwhile, and is not claimed. Each hook is a child call whose
//! id follows from its input, so any coordinator can take the work up when the row is next due.

use std::time::Duration;

use serde_json::json;
use tokio::time::{Instant, timeout_at};
use toolbus_core::hook::{self, Verdict};
use toolbus_core::workflow::StepCall;
use toolbus_infra::catalog::Definition;
use toolbus_infra::memory;
use toolbus_infra::postgres::{
    CallRelations, Execution, HookProgress, Inherited, Maker, StoredCall, executions,
};
use toolbus_infra::redis::results::{self, ResultCacheKey};
use toolbus_schemas::api::HookStage;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MAX_REQUEST_BYTES;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::{Purpose, Wait};
use toolbus_schemas::workflow::URGENT_PRIORITY;
use toolbus_schemas::{CallError, Code, Json, Outcome, artifact, excerpt};

use super::children::{ChildCalls, Secrecy};
use super::memory_share::MemoryAllowance;
use super::tool_call;
use crate::access::{sql::keys, unavailable};
use crate::hooks::sql::Hook;
use crate::{Coordinator, admission};

/// How long one turn waits for hooks. It is shorter than the time until the call is due again.
const TURN_TIMEOUT: Duration = Duration::from_millis(4500);
const MAX_REASON_BYTES: usize = 1024;
const DIGEST_BYTES: usize = 16;

pub(super) fn stage_of(execution: &Execution) -> Option<HookStage> {
    match execution.waiting_for()? {
        Wait::BeforeHooks => Some(HookStage::Before),
        Wait::AfterHooks => Some(HookStage::After),
        _ => None,
    }
}

/// Takes the call as far as its hooks have got. Fails only in an outage, or for want of memory.
pub(super) async fn run(
    coordinator: &Coordinator,
    due: &Execution,
    stage: HookStage,
) -> Result<(), CallError> {
    let deadline = Instant::now() + TURN_TIMEOUT;
    let memory = MemoryAllowance::reserve(coordinator, due).await?;
    let judge = async {
        let catalog = &coordinator.infra.catalog;
        let tool = catalog.get(due.tool_ref.unwrap_or_default()).await;
        let judging = Judging {
            coordinator,
            execution: due,
            tool: &*tool.map_err(unavailable)??,
            call: admission::load_call(coordinator, due).await?,
            stage,
            deadline,
            memory,
        };
        match stage {
            HookStage::Before => judging.judge_parameters().await,
            HookStage::After => judging.judge_result().await,
        }
    };
    let outcome = match judge.await {
        Ok(Some(outcome)) => outcome,
        Ok(None) => return Ok(()),
        Err(outage) if outage.code == Code::UNAVAILABLE => return Err(outage),
        Err(refusal) if stage == HookStage::After => refusal.mark_may_have_acted().into(),
        Err(refusal) => refusal.into(),
    };
    let judged = Execution {
        awaits_hooks: false,
        ..due.clone()
    };
    coordinator.finish(judged, outcome).await;
    Ok(())
}

struct Judging<'a> {
    coordinator: &'a Coordinator,
    execution: &'a Execution,
    tool: &'a Definition,
    call: StoredCall,
    stage: HookStage,
    deadline: Instant,
    memory: MemoryAllowance<'a>,
}

enum Judgement {
    /// A hook has yet to answer.
    Pending,
    Passed,
    Rewritten(Json),
    Denied(CallError),
}

/// Both methods return the call's outcome, if it now has one.
impl Judging<'_> {
    async fn judge_parameters(mut self) -> Result<Option<Outcome>, CallError> {
        let mut progress = HookProgress {
            has_passed: true,
            ..self.call.relations.hooks
        };
        match self.ask_hooks(None).await? {
            Judgement::Pending => return Ok(None),
            Judgement::Denied(error) => return Ok(Some(error.into())),
            Judgement::Passed => {}
            Judgement::Rewritten(parameters) => {
                progress.is_rewritten = true;
                self.call.parameters = parameters;
                self.call.inputs.clear();
            }
        }
        self.call.relations.hooks = progress;
        let version = self.execution.tool_version.as_deref();
        match admission::go_on(self.coordinator, self.execution, self.call, version).await {
            Err(refusal) if refusal.code != Code::UNAVAILABLE => {
                let mut outcome = Outcome::from(refusal);
                outcome.execution_metadata.parameters_rewritten = progress.is_rewritten;
                Ok(Some(outcome))
            }
            admitted => admitted.map(|()| None),
        }
    }

    async fn judge_result(mut self) -> Result<Option<Outcome>, CallError> {
        let infra = &self.coordinator.infra;
        let record = executions::by_id(&infra.store, self.execution.id).await;
        let Some(record) = record.map_err(unavailable)? else {
            return Ok(None);
        };
        if record.execution.revision != self.execution.revision {
            return Ok(None);
        }
        let mut outcome = record.provisional_outcome();
        let cache_terms = outcome.cache_terms.take();
        let file = (self.execution.response(Some(outcome.clone())))
            .result_artifact()
            .cloned();
        let result = match &file {
            Some(file) => {
                let children = ChildCalls::new(self.coordinator, self.execution, &self.call, "");
                self.memory
                    .grow_to(memory::for_reply(file.bytes as usize))?;
                children.read_result(file).await??
            }
            None => (outcome.result.clone()).unwrap_or_else(|| Tree::Null.to_json()),
        };
        match self.ask_hooks(Some(result)).await? {
            Judgement::Pending => Ok(None),
            Judgement::Denied(error) => Ok(Some(self.denied_after(&outcome, error))),
            Judgement::Passed => {
                if let Some((terms, cache_key)) = cache_terms.zip(self.execution.cache_key.as_ref())
                {
                    let entry = ResultCacheKey {
                        tenant_id: &self.execution.tenant_id,
                        tool_id: &self.execution.tool_id,
                        cache_key,
                    };
                    // If this fails, the next call simply runs the tool again.
                    let _ = results::put(&infra.redis, &infra.vault, entry, &outcome, &terms).await;
                }
                Ok(Some(outcome))
            }
            // This is not cached, since the hooks would then rewrite their own result.
            Judgement::Rewritten(result) => {
                outcome.artifacts.pop_if(|_| file.is_some());
                self.replace_result(outcome, result).await.map(Some)
            }
        }
    }

    /// The tool's log goes too, since it may hold what the hook has taken out.
    async fn replace_result(
        &self,
        mut outcome: Outcome,
        result: Json,
    ) -> Result<Outcome, CallError> {
        let infra = &self.coordinator.infra;
        outcome.execution_metadata.result_rewritten = true;
        if let Some(check) = &self.tool.compiled.result {
            let tenant_id = &self.execution.tenant_id;
            match (infra
                .budget
                .evaluator
                .check_result(tenant_id, check, &result))
            .await
            {
                Ok(()) => {}
                Err(outage) if outage.code == Code::UNAVAILABLE => return Err(outage),
                Err(_) => {
                    let message = "the result that a hook gave does not match the tool's schema";
                    let error = CallError::new(Code::HOOK_DENIED, message);
                    return Ok(self.denied_after(&outcome, error));
                }
            }
        }
        outcome.result = Some(result);
        outcome.log = None;
        tool_call::finalize(infra, self.execution, &self.call, outcome).await
    }

    /// Keeps nothing that the tool has produced, and says whether it ran.
    fn denied_after(&self, outcome: &Outcome, mut error: CallError) -> Outcome {
        let has_run = !outcome.cached;
        let may_have_acted = has_run && !self.tool.manifest.is_wholly_repeatable();
        error = error.with_detail("tool_ran", has_run);
        if may_have_acted {
            error.message += ". The tool had already run, and what it did stands";
            error = error.mark_may_have_acted();
        }
        Outcome {
            execution_metadata: ExecutionMetadata {
                next: None,
                ..outcome.execution_metadata.clone()
            },
            ..error.into()
        }
    }
}

impl Judging<'_> {
    /// Calls the hooks in turn, each with what the one before has left.
    async fn ask_hooks(&mut self, result: Option<Json>) -> Result<Judgement, CallError> {
        let texts = std::iter::once(&self.call.parameters).chain(&result);
        let size: JsonSize = texts.clone().map(|json| JsonSize::of(json.as_str())).sum();
        let bytes: usize = texts.map(|json| json.as_str().len()).sum();
        if bytes > MAX_REQUEST_BYTES || size.check_value_count("the call").is_err() {
            let message = "the call is too large for its hooks to judge, so it is denied";
            return Ok(Judgement::Denied(self.denial(None, message)));
        }
        // The input is held as it came, as it was changed, and as a request.
        (self.memory).grow_to(2 * size.weight() + memory::for_request(bytes))?;
        let mut input = self.memory.compute(|| self.input(result)).await;
        let field = hook::judged_field(self.stage);
        let original = input.get(field).canonical();

        let rules = &self.coordinator.rules;
        let tenant = rules.tenant(&self.execution.tenant_id).await?;
        let mut tools = vec![(&*self.execution.tool_id, Some(&self.tool.version))];
        if self.stage == HookStage::After {
            tools.extend(
                self.call
                    .fallback_from
                    .as_deref()
                    .map(|first| (first, None)),
            );
        }
        for hook in tenant.hooks_for(self.stage, &tools) {
            let Ok(verdict) = timeout_at(self.deadline, self.ask(hook, &input)).await else {
                return Ok(Judgement::Pending);
            };
            let name = &hook.name;
            let message = match verdict? {
                Ok(Verdict::Pass) => continue,
                Ok(Verdict::Replace(value)) => {
                    input.set(field, value);
                    continue;
                }
                Ok(Verdict::Deny(reason)) => {
                    let reason = self.call.mask()(&reason).into_owned();
                    let reason = excerpt(&reason, MAX_REASON_BYTES);
                    format!("the hook `{name}` denies the call: {reason}")
                }
                Err(failure) => format!("the hook `{name}` {failure}, so the call is denied"),
            };
            return Ok(Judgement::Denied(self.denial(Some(name), &message)));
        }
        let judged = input.get(field);
        Ok(if judged.canonical() == original {
            Judgement::Passed
        } else {
            Judgement::Rewritten(judged.to_json())
        })
    }

    fn input(&self, result: Option<Json>) -> Tree {
        let execution = self.execution;
        let tree = |json: &Json| json.tree().unwrap_or(Tree::Null);
        let mut parameters = tree(&self.call.parameters);
        artifact::restore_references(&mut parameters, &self.call.inputs);
        let agent = json!({
            "tenant_id": execution.tenant_id,
            "agent_did": execution.agent_did,
            "user_id": self.call.verified_user(execution),
            "project_id": execution.project_id,
            "session_id": execution.session_id,
        });
        let mut input = Tree::object([
            ("tool_id", execution.tool_id.as_str().into()),
            ("parameters", parameters),
            ("agent", tree(&agent.into())),
        ]);
        if let Some(result) = result {
            input.set("result", tree(&result));
        }
        input
    }

    /// The inner error says how the hook has failed. It has nothing of the hook's own error, which
    /// may quote the result.
    async fn ask(&self, hook: &Hook, input: &Tree) -> Result<Result<Verdict, String>, CallError> {
        let mut children = self.children_for(hook).await?;
        let parameters = input.to_json();
        let tool_id = hook.definition.tool_id.to_string();
        let parts = [&hook.name, &tool_id, parameters.as_str()].map(str::as_bytes);
        let digest = self.coordinator.infra.vault.hash("hook", &parts);
        let call = StepCall {
            key: hex::encode(&digest[..DIGEST_BYTES]),
            tool_id,
            tool_version: None,
            parameters,
            sensitive: Vec::new(),
            is_compensation: false,
        };
        children.find_earlier().await?;
        let response = children.call_one(call).await?;
        let id = response.invocation_id.clone().unwrap_or_default();
        let answer = match (&response.error, response.result_artifact()) {
            (Some(error), _) => Err(error.clone()),
            (None, Some(file)) if file.bytes as usize > MAX_REQUEST_BYTES => {
                Err(CallError::new(Code::TOO_LARGE, "the answer is too large"))
            }
            (None, Some(file)) => children.read_result(file).await?.map(Some),
            (None, None) => Ok(response.result),
        };
        let field = hook::judged_field(self.stage);
        Ok(match answer {
            Err(error) => Err(format!("failed with {} in the call {id}", error.code)),
            Ok(answer) => answer
                .filter(|json| (JsonSize::of(json.as_str()).check_value_count("")).is_ok())
                .and_then(|json| hook::read_verdict(self.stage, json.tree().ok()?))
                .ok_or_else(|| format!("did not answer {{}}, {{{field}}} or {{deny}}")),
        })
    }

    /// A hook's call has its creator's rights, and nothing of what bounds the judged call.
    async fn children_for(&self, hook: &Hook) -> Result<ChildCalls<'_>, CallError> {
        let Self {
            coordinator,
            execution,
            call,
            ..
        } = self;
        let creator = keys::by_id(&coordinator.infra.store, hook.key_id).await;
        let creator = creator.map_err(unavailable)?;
        let creator = creator.as_ref();
        let mut children = ChildCalls::new(coordinator, execution, call, "hook.");
        children.purpose = Purpose::Hook;
        children.secrecy = Secrecy::All;
        children.shares_context = false;
        children.maker = Maker {
            tenant_id: execution.tenant_id.clone(),
            key_id: Some(hook.key_id),
            token: None,
            agent_did: creator.and_then(|key| key.agent_did.clone()),
            user_id: creator.and_then(|key| key.user_id.clone()),
            project_id: creator.and_then(|key| key.project_id.clone()),
        };
        children.relations = CallRelations {
            inherited: Inherited {
                priority: Some(URGENT_PRIORITY),
                ..Inherited::default()
            },
            ..CallRelations::default()
        };
        Ok(children)
    }

    fn denial(&self, hook: Option<&str>, message: &str) -> CallError {
        CallError::new(Code::HOOK_DENIED, message)
            .with_detail("hook", hook)
            .with_detail("when", self.stage.as_str())
            .with_detail("tool_ran", false)
    }
}

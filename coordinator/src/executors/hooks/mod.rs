//! Has a call's hooks judge its parameters before it runs, or its result afterwards.
//!
//! The judged call waits in PostgreSQL meanwhile, and is not claimed. Each hook is a child call whose
//! id follows from its input, so any coordinator can take the work up when the row is next due.

mod ask;

use std::time::Duration;

use tokio::time::Instant;
use toolbus_infra::catalog::Definition;
use toolbus_infra::memory;
use toolbus_infra::postgres::{Execution, HookProgress, StoredCall, executions};
use toolbus_infra::redis::results::{self, ResultCacheKey};
use toolbus_schemas::api::HookStage;
use toolbus_schemas::json::Tree;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::state::Wait;
use toolbus_schemas::{CallError, Code, Json, Outcome};

use super::children::ChildCalls;
use super::memory_share::MemoryAllowance;
use super::tool_call;
use crate::access::unavailable;
use crate::{Coordinator, admission};

/// How long one turn waits for hooks. It is shorter than the time until the call is due again.
const TURN_TIMEOUT: Duration = Duration::from_millis(4500);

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

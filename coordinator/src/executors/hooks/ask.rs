//! Calls the tools of a call's hooks, and reads their verdicts.

use serde_json::json;
use tokio::time::timeout_at;
use toolbus_core::hook::{self, Verdict};
use toolbus_core::workflow::StepCall;
use toolbus_infra::memory;
use toolbus_infra::postgres::{CallRelations, Inherited, Maker};
use toolbus_schemas::api::HookStage;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MAX_REQUEST_BYTES;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::workflow::URGENT_PRIORITY;
use toolbus_schemas::{CallError, Code, Json, artifact, excerpt};

use super::{Judgement, Judging};
use crate::access::{sql::keys, unavailable};
use crate::executors::children::{ChildCalls, Secrecy};
use crate::hooks::sql::Hook;

const MAX_REASON_BYTES: usize = 1024;
const DIGEST_BYTES: usize = 16;

impl Judging<'_> {
    /// Calls the hooks in turn, each with what the one before has left.
    pub(super) async fn ask_hooks(&mut self, result: Option<Json>) -> Result<Judgement, CallError> {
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

//! Relays an MCP tool's questions (elicitation, sampling and roots) to the client, and the client's
//! answers back.

use std::future::pending;
use std::time::Duration;

use rmcp::ErrorData;
use rmcp::model::{InputRequests, InputRequiredResult, InputResponses};
use serde_json::{Value, json};
use toolbus_infra::postgres::{self, Execution};
use toolbus_infra::redis::questions::Questions;
use toolbus_schemas::audit::AuditEntry;
use toolbus_schemas::mcp::CLIENT_CAPABILITIES;
use toolbus_schemas::{CallError, Code, Json, Status};
use uuid::Uuid;

use super::McpRequest;
use super::handler::McpContext;
use super::rpc::rpc_error;
use crate::access::unavailable;
use crate::audit;

const POLL_INTERVAL: Duration = Duration::from_millis(200);
const MAX_ANSWER_BYTES: usize = 256 * 1024;
const ELICITATION_ACTIONS: [&str; 3] = ["accept", "decline", "cancel"];

impl McpRequest {
    /// Builds a `tool_context` with the client's capabilities, if the tool's server may ask
    /// questions and the client can answer them.
    pub(super) async fn capabilities_context(&self, context: &McpContext) -> Option<Json> {
        let tool = self.tool.as_ref()?.manifest.run.mcp()?;
        let declared = json!(context.meta.client_capabilities()?);
        let server = self
            .app
            .coordinator
            .infra
            .catalog
            .get(tool.server_ref)
            .await
            .ok()?
            .ok()?;
        server
            .manifest
            .run
            .server()
            .filter(|server| server.may_ask)?;
        let own: Value = ["elicitation", "sampling", "roots"]
            .into_iter()
            .filter_map(|name| Some((name, declared.get(name)?.clone())))
            .collect();
        (own != json!({})).then(|| json!({CLIENT_CAPABILITIES: own}).into())
    }

    /// Returns the call's questions. Only its own maker may see or answer them.
    fn questions<'a>(&'a self, execution: &'a Execution) -> Option<Questions<'a>> {
        let infra = &self.app.coordinator.infra;
        let is_own = self.caller.is_maker_of(execution)
            && (execution.agent_did.is_some() || execution.key_id == self.bearer.key_id());
        (is_own && execution.status() == Some(Status::Running)).then_some(Questions {
            redis: &infra.redis,
            vault: &infra.vault,
            execution,
        })
    }

    pub(super) async fn unanswered(&self, execution: &Execution) -> Option<InputRequests> {
        let round = self.questions(execution)?.latest_round().await.ok()?;
        let open = round
            .into_iter()
            .filter(|(_, (_, answer))| answer.is_none());
        Some(
            open.filter_map(|(key, (question, _))| Some((key, question.parse().ok()?)))
                .collect(),
        )
        .filter(|open: &InputRequests| !open.is_empty())
    }

    /// Forwards the client's answers, ignoring any that matches no open question.
    pub(super) async fn answer(
        &self,
        invocation_id: &str,
        answers: InputResponses,
    ) -> Result<(), ErrorData> {
        let found = self.find(invocation_id).await?;
        let Some(questions) = self.questions(&found.execution) else {
            return Ok(());
        };
        let away = |_| rpc_error(CallError::unavailable("Redis"));
        let round = questions.latest_round().await.map_err(away)?;
        for (key, answer) in answers.into_iter().filter(|(_, answer)| answer.is_object()) {
            let Some((question, None)) = round.get(&key) else {
                continue;
            };
            let answer = Json::from(answer);
            if answer.as_str().len() > MAX_ANSWER_BYTES {
                return Err(rpc_error(CallError::for_field(
                    Code::TOO_LARGE,
                    "inputResponses",
                    format!("may each have {MAX_ANSWER_BYTES} bytes"),
                )));
            }
            self.forward_answer(&questions, &key, question, &answer)
                .await
                .map_err(rpc_error)?;
        }
        Ok(())
    }

    /// The answer is audited first, so that none reaches the server unrecorded.
    async fn forward_answer(
        &self,
        questions: &Questions<'_>,
        key: &str,
        question: &Json,
        answer: &Json,
    ) -> Result<(), CallError> {
        let auditor = &self.app.coordinator.auditor;
        let tenant_id = &self.caller.tenant_id;
        let entry = AuditEntry {
            action: "call.answer".to_owned(),
            actor: Some(self.bearer.actor()),
            details: Some(summary(key, question, answer).to_string()),
            ..audit::call_entry(questions.execution, None)
        };
        let change_id = auditor
            .begin_change(tenant_id, entry.clone())
            .await
            .map_err(unavailable)?;
        // Redis may have taken it all the same, so after an error the entry stays as `unknown`.
        let is_taken = questions
            .answer(key, answer)
            .await
            .map_err(|_| CallError::unavailable("Redis"))?;
        let too_late = CallError::new(Code::ALREADY_FINISHED, "the question was no longer open");
        auditor
            .finish_change(
                change_id,
                tenant_id,
                if is_taken {
                    entry
                } else {
                    audit::refused(entry, &too_late)
                },
            )
            .await;
        Ok(())
    }

    /// Waits until the tool asks something. The returned request state only names the call, so
    /// forging it gains nothing that a task's id would not give.
    pub(super) async fn wait_for_questions(&self, execution: Option<Uuid>) -> InputRequiredResult {
        let Some(id) = execution else {
            return pending().await;
        };
        loop {
            tokio::time::sleep(POLL_INTERVAL).await;
            if let Ok(Some(found)) =
                postgres::executions::by_id(&self.app.coordinator.infra.store, id).await
                && let Some(open) = self.unanswered(&found.execution).await
            {
                return InputRequiredResult::new(
                    Some(open),
                    Some(format!(
                        "{}:{}",
                        Uuid::new_v4(),
                        found.execution.invocation_id
                    )),
                );
            }
        }
    }

    /// Forwards the answers of a repeated request, and returns the id of the call that it
    /// continues.
    pub(super) async fn resume(
        &self,
        state: &str,
        answers: Option<InputResponses>,
    ) -> Result<String, ErrorData> {
        let invocation_id = state.split_once(':').unwrap_or_default().1;
        self.answer(invocation_id, answers.unwrap_or_default())
            .await
            .map(|()| invocation_id.to_owned())
    }
}

/// What the audit trail keeps of an answer. It has none of the content, which a person or a model
/// wrote.
fn summary(key: &str, question: &Json, answer: &Json) -> Value {
    let text_of = |json: &Json, field: &str| {
        json.lenient_tree()
            .ok()?
            .get(field)
            .as_str()
            .map(str::to_owned)
    };
    let action =
        text_of(answer, "action").filter(|action| ELICITATION_ACTIONS.contains(&action.as_str()));
    json!({
        "question": key,
        "method": text_of(question, "method"),
        "action": action,
        "bytes": answer.as_str().len(),
    })
}

//! Passes a server's questions to the call's own client, and calls the tool again with the answers.
//!
//! Only questions that come in a result are passed on. Under the 2025 revisions a server asks in a
//! request that names no call, and on a shared process that could reach the wrong person.

use std::collections::{BTreeMap, HashSet};
use std::sync::atomic::Ordering;
use std::time::Duration;

use serde_json::json;
use toolbus_core::redaction::masking;
use toolbus_infra::redis::questions::Questions;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::McpTool;
use toolbus_schemas::mcp::CLIENT_CAPABILITIES;
use toolbus_schemas::{CallError, Code, Json};

use super::McpCall;
use crate::attempt::masking::OutputMasker;
use crate::mcp::{Connection, FailureKind, RequestFailure, RequestState};

const MAX_ROUNDS: usize = 16;
const MAX_QUESTIONS: usize = 16;
const MAX_ROUND_BYTES: usize = 256 * 1024;
const POLL_INTERVAL: Duration = Duration::from_millis(100);
const CAPABILITY_BY_METHOD: [(&str, &str); 3] = [
    ("elicitation/create", "elicitation"),
    ("sampling/createMessage", "sampling"),
    ("roots/list", "roots"),
];

impl McpCall<'_> {
    /// Returns what the caller can answer, or `None` if the server may ask nothing. A cached tool
    /// may not ask, since a result that rests on answers must not be cached.
    pub(super) fn capabilities(&self) -> Option<Tree> {
        self.server
            .definition
            .manifest
            .run
            .server()
            .filter(|server| server.may_ask && self.tool.manifest.cache.is_none())?;
        let context = self.input.call.tool_context.as_ref()?.tree().ok()?;
        Some(context.get(CLIENT_CAPABILITIES).clone())
            .filter(|declared| declared.fields().next().is_some())
    }

    /// Calls the tool until it needs no more input. Returns the last result, and whether it had to
    /// be repaired.
    pub(super) async fn call_with_input_rounds(
        &self,
        connection: &Connection,
        tool: &McpTool,
        first: std::sync::Arc<RequestState>,
        masker: &OutputMasker<'_>,
    ) -> Result<(Tree, bool), RequestFailure> {
        let ask = |request_state| {
            connection.request("tools/call", json!({"name": tool.tool}), request_state)
        };
        let mut answered = ask(first.clone()).await?;
        let mut used = HashSet::new();
        for _ in 0..MAX_ROUNDS {
            if answered.0.get("resultType").as_str() != Some("input_required") {
                return Ok(answered);
            }
            let mut raw_params = first.raw_params.clone();
            raw_params.push((
                "inputResponses",
                self.relay_questions(answered.0.get("inputRequests"), &mut used, masker)
                    .await?,
            ));
            raw_params.extend(
                answered
                    .0
                    .get("requestState")
                    .as_str()
                    .map(|state| ("requestState", state.into())),
            );
            let next = RequestState::new(
                raw_params,
                first.capabilities.clone(),
                first.schema.clone(),
                first.progress.clone(),
            );
            answered = ask(next).await.map_err(RequestFailure::after_processing)?;
        }
        Err(rejection(&format!(
            "the server asked for input {MAX_ROUNDS} times"
        )))
    }

    pub(super) async fn relay_questions(
        &self,
        requests: &Tree,
        used: &mut HashSet<String>,
        masker: &OutputMasker<'_>,
    ) -> Result<Tree, RequestFailure> {
        let declared = self.capabilities().unwrap_or(Tree::Null);
        let is_answerable = |request: &Tree| {
            CAPABILITY_BY_METHOD.iter().any(|(method, needs)| {
                request.get("method").as_str() == Some(method) && *declared.get(needs) != Tree::Null
            })
        };
        if !requests.fields().all(|(_, request)| is_answerable(request)) {
            return Err(rejection(
                "the server asks for input. That needs its `may_ask`, no `cache`, and an MCP \
                 client that can answer",
            ));
        } else if requests.fields().count() > MAX_QUESTIONS
            || requests.text().len() > MAX_ROUND_BYTES
        {
            return Err(rejection("the server asks too much at once"));
        }
        let mut asked = BTreeMap::<String, Json>::new();
        let mut own_keys = Vec::new();
        for (own_key, request) in requests.fields() {
            let mut key = masker.mask_for_observers(own_key);
            let mut question = request.to_json();
            while !used.insert(key.clone()) {
                key.push('+');
            }
            masking::mask_json(&mut question, &|text| masker.mask_for_caller(text));
            asked.insert(key.clone(), question);
            own_keys.push((own_key.as_str(), key));
        }
        let infra = &self.worker.infra;
        let questions = Questions {
            redis: &infra.redis,
            vault: &infra.vault,
            execution: self.input.execution,
        };
        self.awaits_answers.store(true, Ordering::Relaxed);
        loop {
            let round = questions.latest_round().await.unwrap_or_default();
            let answer = |(own_key, key): &(_, String)| {
                Some((*own_key, round.get(key)?.1.as_ref()?.lenient_tree().ok()?))
            };
            if let Some(answers) = own_keys.iter().map(answer).collect::<Option<Vec<_>>>() {
                self.awaits_answers.store(false, Ordering::Relaxed);
                return Ok(Tree::object(answers));
            }
            // The questions are stored on the first pass, and again if Redis has lost them.
            if !round.keys().eq(asked.keys()) {
                let _ = questions
                    .ask(
                        &asked,
                        Duration::from_secs_f64(self.input.limits.timeout_seconds),
                    )
                    .await;
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}

fn rejection(message: &str) -> RequestFailure {
    RequestFailure(
        FailureKind::Rejected,
        CallError::new(Code::TOOL_FAILED, message),
    )
}

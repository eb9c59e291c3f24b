//! The calls that a tool's own code makes, as far as workers and coordinators both deal with them.
//!
//! Only a coordinator can admit a call, so a worker publishes a request as any caller does. In
//! place of a key, it carries the parent's maker and claim, and is sealed to show who wrote it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use toolbus_core::lifecycle::NextStep;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::workflow::child_prefix;
use toolbus_schemas::{CallError, Manifest, Request};
use uuid::Uuid;

use crate::Infra;
use crate::amqp::{Message, ReplyTo};
use crate::crypto::vault::Vault;
use crate::postgres::children::{self, ListedChild};
use crate::postgres::{Execution, Inherited, Maker, StoreError};
use crate::telemetry::traces::TraceParent;

const ENCRYPTION_CONTEXT: &[u8] = b"child request";
const MAX_TOOLS_LISTED: usize = 20;

#[derive(Serialize, Deserialize)]
pub struct ChildRequest {
    pub request: Request,
    pub parent: RunningParent,
}

/// The attempt that makes a call, and the terms on which it does.
#[derive(Clone, Serialize, Deserialize)]
pub struct RunningParent {
    pub id: Uuid,
    pub revision: i32,
    pub invocation_id: String,
    pub maker: Maker,
    pub reply_to: ReplyTo,
    pub trace: Option<TraceParent>,
    /// The child's purpose.
    pub purpose: Purpose,
    /// What the child inherits. If that includes secrets, any of its parameters may hold one.
    pub inherited: Inherited,
    /// The attempt is a replay that has yet to come to an unrepeatable call of an earlier run.
    pub is_behind: bool,
    /// The child may take the place that its parent has in the window.
    pub gives_up_place: bool,
}

impl ChildRequest {
    pub fn to_message(&self, infra: &Infra) -> Message {
        let sealed = infra.vault.seal(ENCRYPTION_CONTEXT, to_bytes(self));
        Message::sealed_request(infra.topology(), sealed)
    }

    /// Returns `None` for any message that no worker has written.
    pub fn open(vault: &Vault, body: &[u8]) -> Option<Self> {
        let sealed = Vault::is_sealed(body).then(|| body.to_vec())?;
        serde_json::from_slice(&vault.open(ENCRYPTION_CONTEXT, sealed).ok()?).ok()
    }
}

/// The start of the ids of the calls that a tool's code makes.
pub fn id_prefix(parent: &Execution) -> String {
    format!("{}call.", child_prefix(parent.id))
}

/// Whether the call has had an effect that must not be repeated, or may yet have one.
pub async fn may_act(infra: &Infra, child: &ListedChild) -> Result<bool, StoreError> {
    if child.is_finished && !child.has_started {
        return Ok(false);
    }
    let tool = infra.catalog.get(child.tool_ref.unwrap_or_default());
    let is_harmless = (tool.await?).is_ok_and(|tool| tool.manifest.is_wholly_repeatable());
    Ok(!is_harmless)
}

/// Prepares for a step that ends a call with an error. If the tool calls tools, this cancels those
/// calls, and has the error say which of them may have acted.
pub async fn stop_on_failure(
    infra: &Infra,
    parent: &Execution,
    tool: &Manifest,
    step: &mut NextStep,
) -> Result<(), StoreError> {
    let NextStep::Finish(outcome) = step else {
        return Ok(());
    };
    if outcome.error.is_none() || !tool.calls_tools() {
        return Ok(());
    }
    let made = children::list(&infra.store, &parent.tenant_id, &id_prefix(parent)).await?;
    let unfinished = made.iter().filter(|child| !child.is_finished);
    let ids: Vec<_> = unfinished.map(|child| child.id).collect();
    if !ids.is_empty() {
        children::cancel(&infra.store, &ids, false).await?;
    }
    let mut counts = BTreeMap::new();
    for child in &made {
        if may_act(infra, child).await? {
            *counts.entry(child.tool_id.as_str()).or_default() += 1;
        }
    }
    if !counts.is_empty() {
        outcome.error = (outcome.error.take()).map(|error| list_calls(error, &counts));
    }
    Ok(())
}

/// The message has the list, since a model may be shown nothing else.
fn list_calls(mut error: CallError, counts: &BTreeMap<&str, usize>) -> CallError {
    let mut listed = Vec::from_iter(counts.iter().take(MAX_TOOLS_LISTED).map(
        |(tool_id, count)| match count {
            1 => format!("{tool_id} (1 call)"),
            _ => format!("{tool_id} ({count} calls)"),
        },
    ));
    listed.extend((counts.len() > MAX_TOOLS_LISTED).then(|| "and other tools".to_owned()));
    error.message += &format!(
        "\nThese calls had been made, and what they did stands: {}.",
        listed.join(", ")
    );
    error.mark_may_have_acted()
}

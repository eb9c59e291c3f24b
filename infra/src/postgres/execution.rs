//! An execution's row, and the messages that are made from it.

use chrono::{DateTime, Utc};
use toolbus_core::lifecycle::ExecutionProgress;
use toolbus_schemas::capability::AgentShare;
use toolbus_schemas::event::EventData;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::state::{Purpose, State, Wait};
use toolbus_schemas::{CallError, Code, Json, Outcome, Response, Status, TenantId};
use uuid::Uuid;

use crate::amqp::ReplyTo;
use crate::crypto::vault::{Hash, Vault};

/// The pool of the calls that coordinators run. No worker can have it, since it is not a name.
pub const COORDINATOR_POOL: &str = "";

/// Larger metadata is not repeated on each artifact, or the response could exceed the broker's
/// message size.
const MAX_REPEATED_METADATA_BYTES: usize = 16 * 1024;

/// The columns of [`Execution`], on a table called `e`. The call and the outcome are large, and
/// read only on demand.
#[macro_export]
macro_rules! execution_columns {
    () => {
        "e.id, e.revision, e.state, e.tenant_id, e.invocation_id, e.key_id, e.agent_did, e.user_id,
        e.session_id, e.project_id, e.tool_id, e.tool_version, e.tool_ref, e.attempts, e.retries,
        e.losses, e.fallbacks, e.cancel_requested, e.wait, e.lock_key, e.cache_key, e.share,
        e.reply, e.metadata, e.created_at, e.started_at, e.finished_at, e.parent_id,
        e.first_started_at, e.awaits_hooks,
        CASE WHEN e.parent_id IS NOT NULL THEN
            (SELECT parent.invocation_id FROM executions parent WHERE parent.id = e.parent_id)
        END AS parent_invocation_id,
        coalesce(e.purpose, 'call') AS purpose"
    };
}
pub use execution_columns as columns;

/// A recorded call.
#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub struct Execution {
    pub id: Uuid,
    /// Every change of state raises it, and every write must match it.
    pub revision: i32,
    pub state: State,
    pub tenant_id: TenantId,
    pub invocation_id: String,
    pub key_id: Option<Uuid>,
    pub agent_did: Option<String>,
    pub user_id: Option<String>,
    pub session_id: Option<String>,
    pub project_id: Option<String>,
    pub tool_id: String,
    pub tool_version: Option<String>,
    /// The id of the tool's version. It is absent if the call was refused before a version was
    /// found.
    pub tool_ref: Option<Uuid>,
    pub attempts: i32,
    pub retries: i32,
    /// How many attempts lost their worker.
    pub losses: i32,
    pub fallbacks: i32,
    pub cancel_requested: bool,
    /// The word of the last [`Wait`]. See [`Self::waiting_for`].
    pub wait: Option<String>,
    pub lock_key: Option<Hash>,
    pub cache_key: Option<Hash>,
    /// What the call takes of the memory and CPU that its agent's token allows.
    #[sqlx(json(nullable))]
    pub share: Option<AgentShare>,
    /// Where the response goes. See [`Self::reply_to`].
    pub reply: Vec<u8>,
    pub metadata: Option<Vec<u8>>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    /// The start of the first attempt, if a later one has begun or is to come.
    pub first_started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    /// The call on whose behalf this one is made.
    pub parent_id: Option<Uuid>,
    pub parent_invocation_id: Option<String>,
    pub purpose: Purpose,
    /// Hooks must judge its result before it can succeed.
    pub awaits_hooks: bool,
}

impl Execution {
    /// Creates an execution in the state `Held`, with no caller and no tool version.
    pub fn new(id: Uuid, tenant_id: TenantId, invocation_id: String, tool_id: String) -> Self {
        Self {
            id,
            revision: 0,
            state: State::Held,
            tenant_id,
            invocation_id,
            key_id: None,
            agent_did: None,
            user_id: None,
            session_id: None,
            project_id: None,
            tool_id,
            tool_version: None,
            tool_ref: None,
            attempts: 0,
            retries: 0,
            losses: 0,
            fallbacks: 0,
            cancel_requested: false,
            wait: None,
            lock_key: None,
            cache_key: None,
            share: None,
            reply: Vec::new(),
            metadata: None,
            created_at: Utc::now(),
            started_at: None,
            first_started_at: None,
            finished_at: None,
            parent_id: None,
            parent_invocation_id: None,
            purpose: Purpose::Call,
            awaits_hooks: false,
        }
    }

    /// Decrypts the metadata of a row that has just been read. Release 0.1.0 stored it as plain
    /// JSON.
    pub fn decrypted(self, vault: &Vault) -> Self {
        let open = |stored: Vec<u8>| match Vault::is_sealed(&stored) {
            true => vault.open(&metadata_context(self.id), stored).ok(),
            false => Some(stored),
        };
        Self {
            metadata: self.metadata.and_then(open),
            ..self
        }
    }

    pub fn sealed_metadata(&self, vault: &Vault) -> Option<Vec<u8>> {
        Some(vault.seal(&metadata_context(self.id), self.metadata.clone()?))
    }

    pub fn counters(&self) -> ExecutionProgress {
        ExecutionProgress {
            attempts: self.attempts.unsigned_abs(),
            retries: self.retries.unsigned_abs(),
            lost_workers: self.losses.unsigned_abs(),
            fallbacks: self.fallbacks.unsigned_abs(),
            is_cancelled: self.cancel_requested,
        }
    }

    pub fn waiting_for(&self) -> Option<Wait> {
        self.wait
            .as_ref()
            .filter(|_| self.state == State::Delayed)?
            .parse()
            .ok()
    }

    /// Returns the status of an unfinished execution, or `None` once it has an outcome.
    pub fn status(&self) -> Option<Status> {
        match self.waiting_for() {
            Some(Wait::Approval) => Some(Status::PendingApproval),
            // A suspended attempt is still running, as far as its caller can tell.
            Some(Wait::Coordinator) if self.started_at.is_some() => Some(Status::Running),
            Some(Wait::Children | Wait::Sleep | Wait::AfterHooks) => Some(Status::Running),
            _ => self.state.status(),
        }
    }

    pub fn reply_to(&self) -> ReplyTo {
        serde_json::from_slice(&self.reply).unwrap_or_default()
    }

    /// Builds the response so far. It is final when there is an outcome.
    pub fn response(&self, outcome: Option<Outcome>) -> Response {
        let mut response = Response::new(outcome);
        let metadata: Option<Json> = self
            .metadata
            .as_ref()
            .and_then(|bytes| serde_json::from_slice(bytes).ok());
        let repeated = metadata
            .as_ref()
            .filter(|metadata| metadata.as_str().len() <= MAX_REPEATED_METADATA_BYTES);
        response
            .artifacts
            .iter_mut()
            .for_each(|artifact| artifact.metadata = repeated.cloned());
        Response {
            invocation_id: Some(self.invocation_id.clone()),
            tenant_id: Some(self.tenant_id.to_string()),
            tool_id: Some(self.tool_id.clone()),
            tool_version: self.tool_version.clone(),
            status: self.status().unwrap_or(response.status),
            attempts: self.attempts.unsigned_abs(),
            metadata,
            ..response
        }
    }

    pub fn event_data(&self, status: Status) -> EventData {
        EventData {
            invocation_id: self.invocation_id.clone(),
            parent_id: self.parent_invocation_id.clone(),
            tenant_id: self.tenant_id.to_string(),
            agent_did: self.agent_did.clone(),
            session_id: self.session_id.clone(),
            project_id: self.project_id.clone(),
            tool_id: self.tool_id.clone(),
            tool_version: self.tool_version.clone(),
            attempt: self.attempts.unsigned_abs(),
            status,
            duration_ms: None,
            cached: None,
            error: None,
            retry_in_ms: None,
            progress: None,
        }
    }
}

fn metadata_context(execution: Uuid) -> Vec<u8> {
    [execution.as_bytes(), &b"metadata"[..]].concat()
}

pub fn seal_outcome(vault: &Vault, execution: Uuid, outcome: &Outcome) -> Vec<u8> {
    vault.seal(
        &[execution.as_bytes(), &b"outcome"[..]].concat(),
        to_bytes(outcome),
    )
}

/// Decrypts a stored outcome. Returns no bytes if it is damaged.
pub fn open_outcome(vault: &Vault, execution: Uuid, stored: Vec<u8>) -> Vec<u8> {
    vault
        .open(&[execution.as_bytes(), &b"outcome"[..]].concat(), stored)
        .unwrap_or_default()
}

/// Parses a decrypted outcome. A damaged one still ends the call, as an error.
pub fn parse_outcome(bytes: &[u8]) -> Outcome {
    serde_json::from_slice(bytes).unwrap_or_else(|_| {
        CallError::new(Code::OUTCOME_UNKNOWN, "the stored outcome cannot be read").into()
    })
}

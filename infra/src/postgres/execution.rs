//! An execution's row, and the messages that are made from it.

use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use toolbus_core::lifecycle::ExecutionProgress;
use toolbus_core::redaction::masking::Mask;
use toolbus_core::redaction::sensitive;
use toolbus_schemas::artifact::ArtifactInput;
use toolbus_schemas::bridge::DocumentContext;
use toolbus_schemas::capability::{AgentShare, CapabilityClaims};
use toolbus_schemas::event::EventData;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{CallError, Code, Json, Outcome, Response, Status};
use uuid::Uuid;

use crate::amqp::ReplyTo;
use crate::crypto::vault::{Hash, Vault};
use crate::telemetry::traces::TraceParent;

/// Larger metadata is not repeated on each artifact, or the response could exceed the broker's
/// message size.
const MAX_REPEATED_METADATA_BYTES: usize = 16 * 1024;

/// The columns of [`Execution`], on a table called `e`. The call and the outcome are large, and
/// read only on demand.
#[macro_export]
macro_rules! execution_columns {
    () => {
        "e.id, e.revision, e.state, e.tenant_id, e.invocation_id, e.key_id, e.agent_did, e.user_id, e.session_id,
        e.project_id, e.tool_id, e.tool_version, e.tool_ref, e.attempts, e.retries, e.losses, e.fallbacks,
        e.cancel_requested, e.wait, e.lock_key, e.cache_key, e.share, e.reply, e.metadata, e.created_at, e.started_at,
        e.finished_at, e.parent_id"
    };
}
pub use execution_columns as columns;

#[derive(Clone, Debug, sqlx::FromRow)]
pub struct Execution {
    pub id: Uuid,
    pub revision: i32,
    #[sqlx(try_from = "String")]
    pub state: State,
    pub tenant_id: String,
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
    pub losses: i32,
    pub fallbacks: i32,
    pub cancel_requested: bool,
    pub wait: Option<String>,
    pub lock_key: Option<Hash>,
    pub cache_key: Option<Hash>,
    #[sqlx(json(nullable))]
    pub share: Option<AgentShare>,
    pub reply: Vec<u8>,
    pub metadata: Option<Vec<u8>>,
    pub created_at: DateTime<Utc>,
    pub started_at: Option<DateTime<Utc>>,
    pub finished_at: Option<DateTime<Utc>>,
    pub parent_id: Option<Uuid>,
}

impl Execution {
    /// Creates an execution in the state `Held`, with no caller and no tool version.
    pub fn new(id: Uuid, tenant_id: String, invocation_id: String, tool_id: String) -> Self {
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
            finished_at: None,
            parent_id: None,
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

    pub fn progress(&self) -> ExecutionProgress {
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
            Some(Wait::Steps) if self.started_at.is_some() => Some(Status::Running),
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
            tenant_id: Some(self.tenant_id.clone()),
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
            tenant_id: self.tenant_id.clone(),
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

/// The parts of an admitted request that a worker needs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredCall {
    /// The parameters, after any repair.
    pub parameters: Json,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tool_context: Option<Json>,
    /// The artifacts whose placeholders are in the parameters.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub inputs: Vec<ArtifactInput>,
    /// The limits and permissions of the caller's API key.
    #[serde(default, skip_serializing_if = "Bounds::is_empty")]
    pub agent_bounds: Bounds,
    #[serde(default, skip_serializing_if = "Bounds::is_empty")]
    pub request_bounds: Bounds,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub intent: Option<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub repaired: Vec<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fallback_from: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub token: Option<CapabilityClaims>,
    /// A pointer to each parameter that is marked as sensitive by any tool that the call has been
    /// meant for.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub sensitive: Vec<String>,
    /// For each of the tool's credentials, the user who owns it, or an empty string for the
    /// tenant's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub credential_owners: Vec<String>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub approval_reasons: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub masks_results: bool,
    /// The coordinators' public URL, for a call that may need a consent link or a callback.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub public_url: Option<String>,
    /// The call's user is verified, so the call may use that user's own grants.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_verified_user: bool,
    /// Identifies the call's API and credential together. Upstream pauses and MCP connections are
    /// kept by this key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause_key: Option<Hash>,
    #[serde(default, skip_serializing_if = "CallRelations::is_empty")]
    pub ties: CallRelations,
    /// The span in which the call was admitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<TraceParent>,
    /// How long PostgreSQL keeps the call once it has finished.
    #[serde(default)]
    pub retention_days: u64,
}

/// How a call relates to other calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallRelations {
    /// How many workflows enclose the call.
    pub depth: u8,
    /// The priority to give to its child calls.
    pub priority: Option<u8>,
    /// The call receives another call's sensitive data: in its parameters, as a file or as a
    /// checkpoint.
    pub inherits_secrets: bool,
    pub documents: Option<DocumentContext>,
    pub resume: Option<ResumePoint>,
    /// The call's checkpoints are also sent to the tenant's state bridge.
    pub is_mirrored: bool,
    /// The call reads a resource of the MCP server that it names.
    pub reads_resource: bool,
}

impl CallRelations {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// The checkpoint that a call starts from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ResumePoint {
    pub invocation_id: String,
    /// The execution that saved the checkpoint, if PostgreSQL still has it.
    pub execution_id: Option<Uuid>,
    /// The checkpoint's name. Without one, the last checkpoint is used.
    pub name: Option<String>,
}

impl StoredCall {
    pub fn token_bounds(&self) -> Bounds {
        self.token
            .as_ref()
            .map(|token| token.bounds.clone())
            .unwrap_or_default()
    }

    /// Returns whether only the caller may read the call's output.
    pub fn is_sensitive(&self) -> bool {
        !self.sensitive.is_empty() || self.ties.inherits_secrets
    }

    /// Returns the user that `execution` acts for, if that user is verified and not just a label.
    pub fn verified_user<'a>(&self, execution: &'a Execution) -> Option<&'a str> {
        execution
            .user_id
            .as_deref()
            .filter(|_| self.has_verified_user)
    }

    /// Adds what admission knows about the call to an outcome's metadata.
    pub fn annotate(&self, about: ExecutionMetadata) -> ExecutionMetadata {
        ExecutionMetadata {
            repaired: self.repaired.clone(),
            fallback_from: self.fallback_from.clone(),
            sensitive: about.sensitive || self.is_sensitive(),
            ..about
        }
    }

    /// Returns the parameters with the sensitive ones masked.
    pub fn masked_parameters(&self) -> Json {
        if self.sensitive.is_empty() {
            return self.parameters.clone();
        }
        let mut parameters = self.parameters.tree().unwrap_or(Tree::Null);
        sensitive::redact(&mut parameters, &self.sensitive);
        parameters.to_json()
    }

    /// Returns a mask that hides the values of the sensitive parameters.
    pub fn mask(&self) -> impl Mask + use<> {
        let parameters = Some(&self.parameters)
            .filter(|_| !self.sensitive.is_empty())
            .and_then(|json| json.tree().ok());
        sensitive::mask(parameters.unwrap_or(Tree::Null), &self.sensitive)
    }

    pub fn seal(&self, vault: &Vault, execution: Uuid) -> Vec<u8> {
        vault.seal(execution.as_bytes(), to_bytes(self))
    }

    pub fn open(vault: &Vault, execution: Uuid, bytes: Vec<u8>) -> Result<Self, CallError> {
        let plain = vault.open(execution.as_bytes(), bytes).ok();
        let call = plain.and_then(|plain| serde_json::from_slice(&plain).ok());
        call.ok_or_else(|| CallError::new(Code::MALFORMED, "the stored call cannot be read"))
    }
}

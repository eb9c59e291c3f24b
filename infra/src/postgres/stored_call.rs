//! An admitted request, as it is sealed into its execution's row for whoever runs it.

use super::execution::Execution;
use crate::crypto::vault::{HASH_BYTES, Hash, Vault};
use crate::telemetry::traces::TraceParent;
use serde::{Deserialize, Serialize};
use toolbus_core::redaction::masking::Mask;
use toolbus_core::redaction::sensitive;
use toolbus_schemas::artifact::ArtifactInput;
use toolbus_schemas::bridge::DocumentContext;
use toolbus_schemas::capability::{CapabilityClaims, ToolRule};
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::manifest::is_default;
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::{CallError, Code, Json, TenantId};
use uuid::Uuid;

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
    /// A keyed hash of the call's owner, for a tool that calls tools or keeps something of theirs.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// Identifies the call's API and credential together. Upstream pauses and MCP connections are
    /// kept by this key.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub pause_key: Option<UpstreamKey>,
    #[serde(
        rename = "ties",
        default,
        skip_serializing_if = "CallRelations::is_empty"
    )]
    pub relations: CallRelations,
    /// The span in which the call was admitted.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trace: Option<TraceParent>,
    /// How long PostgreSQL keeps the call once it has finished.
    #[serde(default)]
    pub retention_days: u64,
}

/// Who made a call. Their rights are looked up from this whenever they are needed.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Maker {
    pub tenant_id: TenantId,
    pub key_id: Option<Uuid>,
    pub token: Option<CapabilityClaims>,
    pub agent_did: Option<String>,
    pub user_id: Option<String>,
    pub project_id: Option<String>,
}

impl Maker {
    pub fn of(execution: &Execution, token: Option<CapabilityClaims>) -> Self {
        Self {
            tenant_id: execution.tenant_id.clone(),
            key_id: execution.key_id,
            token,
            agent_did: execution.agent_did.clone(),
            user_id: execution.user_id.clone(),
            project_id: execution.project_id.clone(),
        }
    }
}

/// The first 16 bytes of a keyed hash.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "StoredUpstreamKey")]
pub struct UpstreamKey(Uuid);

#[derive(Deserialize)]
#[serde(untagged)]
enum StoredUpstreamKey {
    Text(Uuid),
    /// Release 0.1.0 stored the whole hash, as a list of numbers.
    Hash([u8; HASH_BYTES]),
}

impl From<StoredUpstreamKey> for UpstreamKey {
    fn from(stored: StoredUpstreamKey) -> Self {
        match stored {
            StoredUpstreamKey::Text(key) => Self(key),
            StoredUpstreamKey::Hash(hash) => Self::from_hash(&hash),
        }
    }
}

impl UpstreamKey {
    pub fn from_hash(hash: &[u8]) -> Self {
        let start = hash.first_chunk().expect("a hash is longer than a key");
        Self(Uuid::from_bytes(*start))
    }

    pub fn as_bytes(&self) -> &[u8] {
        self.0.as_bytes()
    }
}

/// How a call relates to other calls. It is stored as one flat object.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct CallRelations {
    #[serde(flatten)]
    pub inherited: Inherited,
    #[serde(flatten)]
    pub context: ContextInputs,
    #[serde(default, skip_serializing_if = "is_default")]
    pub hooks: HookProgress,
    /// A tool that this one call may be of, though the caller's lists of tools lack it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub granted_tool: Option<String>,
    /// Unlike a workflow's step, this child call does not go on once its caller's token has expired.
    #[serde(default, skip_serializing_if = "is_default")]
    pub needs_valid_token: bool,
}

/// What the hooks that come before a call have done with it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct HookProgress {
    pub has_passed: bool,
    pub is_rewritten: bool,
}

/// What a call has from its parent, and hands on to its own child calls.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inherited {
    /// How many calls enclose this one.
    pub depth: u8,
    pub priority: Option<u8>,
    /// The call receives another call's sensitive data: in its parameters, as a file or as a
    /// checkpoint.
    pub inherits_secrets: bool,
    /// The triggers whose firings led to this call, the earliest first.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub triggers: Vec<String>,
    /// The `permissions.tools` of the tools that enclose this call. Each narrows the caller's rights.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tool_lists: Vec<Vec<ToolRule>>,
    /// A tool that encloses this call may be run again, so this one must be repeatable too.
    #[serde(skip_serializing_if = "is_default")]
    pub must_be_repeatable: bool,
    /// The keys of the locks that the enclosing calls hold.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub held_locks: Vec<Hash>,
}

impl Inherited {
    /// `parent` is the call that has these terms.
    pub fn for_child(&self, parent: &Execution) -> Self {
        Self {
            held_locks: [&self.held_locks, parent.lock_key.as_slice()].concat(),
            depth: self.depth.saturating_add(1),
            inherits_secrets: false,
            ..self.clone()
        }
    }
}

/// What a tool's context is filled from: documents, and a checkpoint.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ContextInputs {
    pub documents: Option<DocumentContext>,
    pub resume: Option<ResumePoint>,
    /// The call's checkpoints are also sent to the tenant's state bridge.
    pub is_mirrored: bool,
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
        !self.sensitive.is_empty() || self.relations.inherited.inherits_secrets
    }

    /// Returns the user that `execution` acts for, if that user is verified and not just a label.
    pub fn verified_user<'a>(&self, execution: &'a Execution) -> Option<&'a str> {
        execution
            .user_id
            .as_deref()
            .filter(|_| self.has_verified_user)
    }

    /// Adds what admission knows about the call to an outcome's metadata.
    pub fn add_call_metadata(&self, metadata: ExecutionMetadata) -> ExecutionMetadata {
        // A preset's outcome says what admission did to the call that it made.
        let repaired = if self.repaired.is_empty() {
            metadata.repaired
        } else {
            self.repaired.clone()
        };
        ExecutionMetadata {
            repaired,
            fallback_from: self.fallback_from.clone().or(metadata.fallback_from),
            parameters_rewritten: metadata.parameters_rewritten
                || self.relations.hooks.is_rewritten,
            sensitive: metadata.sensitive || self.is_sensitive(),
            ..metadata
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_upstream_key_is_the_same_in_both_stored_forms() {
        let vault = Vault::new(&crate::crypto::vault::new_master_key()).unwrap();
        let hash = vault.hash("pause", &[]);
        let key = UpstreamKey::from_hash(&hash);
        for stored in [to_bytes(&hash), to_bytes(&key)] {
            let read: UpstreamKey = serde_json::from_slice(&stored).unwrap();
            assert_eq!(read.as_bytes(), &hash[..16]);
        }
    }
}

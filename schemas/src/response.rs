//! How a call ended, and the response that says so.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize, Serializer};

use crate::artifact::{Artifact, JSON_RESULT_NAME, Source, TEXT_RESULT_NAME};
use crate::json::Tree;
use crate::limits::MAX_RESULT_BYTES;
use crate::manifest::is_default;
use crate::workflow::StepReports;
use crate::{CallError, Json, Status};

/// The answer to a request.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Response {
    /// Null only where a malformed message had no readable id.
    pub invocation_id: Option<String>,
    pub tenant_id: Option<String>,
    pub tool_id: Option<String>,
    pub tool_version: Option<String>,
    pub status: Status,
    pub result: Option<Json>,
    pub error: Option<CallError>,
    pub cached: bool,
    /// How often a worker started the tool.
    pub attempts: u32,
    pub artifacts: Vec<Artifact>,
    pub sources: Vec<Source>,
    pub execution_metadata: ExecutionMetadata,
    /// What became of each step of a workflow.
    #[serde(default, skip_serializing_if = "StepReports::is_empty")]
    pub steps: StepReports,
    /// The request's own `metadata`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<Json>,
    /// False for a refusal that is not the outcome of this id.
    pub recorded: bool,
}

impl Response {
    /// Builds a response whose identifying fields are still empty. Without an outcome, its status
    /// is `pending`.
    pub fn new(outcome: Option<Outcome>) -> Self {
        let status = outcome.as_ref().map_or(Status::Pending, Outcome::status);
        let Outcome {
            result,
            error,
            cached,
            artifacts,
            sources,
            execution_metadata,
            steps,
            ..
        } = outcome.unwrap_or_default();
        Self {
            invocation_id: None,
            tenant_id: None,
            tool_id: None,
            tool_version: None,
            status,
            result,
            error,
            cached,
            attempts: 0,
            artifacts,
            sources,
            execution_metadata,
            steps: *steps,
            metadata: None,
            recorded: true,
        }
    }

    /// Returns the artifact that holds the result, if the result was too large to include in the
    /// response.
    pub fn result_artifact(&self) -> Option<&Artifact> {
        let names = [JSON_RESULT_NAME, TEXT_RESULT_NAME];
        let last = self.artifacts.last().filter(|last| {
            last.name
                .as_deref()
                .is_some_and(|name| names.contains(&name))
        })?;
        let reference: Artifact = self.result.as_ref()?.parse().ok()?;
        (reference.id == last.id).then_some(last)
    }

    /// Builds a refusal that is not stored as the id's outcome. The id stays unused, or stays with
    /// the call that already has it.
    pub fn unrecorded(invocation_id: Option<String>, error: CallError) -> Self {
        Self {
            invocation_id,
            recorded: false,
            ..Self::new(Some(error.into()))
        }
    }
}

/// What a run cost and how it was confined.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct ExecutionMetadata {
    /// How long the last attempt ran.
    pub duration_ms: u64,
    /// From admission to the start of the last attempt.
    pub queued_ms: u64,
    pub cpu_ms: u64,
    pub memory_peak_mb: u64,
    /// The sandbox's tier. Null where no sandbox ran.
    pub isolation: Option<String>,
    /// `cgroup`, `polled` where the worker has no writable cgroup, or `nothing` under the tier
    /// `none`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limits_enforced_by: Option<String>,
    /// How a `python` tool started: `warm`, `resident`, or `cold: ` and the reason.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub start: Option<String>,
    /// The first hosts that the proxy refused to let the tool reach.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub network_denied: Vec<String>,
    /// JSON Pointers to the parameters that were repaired.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub repaired: Vec<String>,
    /// Set where an MCP server's reply held broken characters, which were replaced with U+FFFD.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub result_repaired: bool,
    /// Set where a hook changed the parameters before the tool got them.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub parameters_rewritten: bool,
    /// Set where a hook changed the result.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub result_rewritten: bool,
    /// The tool that was asked for, where a fallback answered in its place.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fallback_from: Option<String>,
    /// Set where the version that ran is deprecated.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub deprecated: bool,
    /// Set where a value in what this reader gets was replaced.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub masked: bool,
    /// Set where the upstream has more than this result holds.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub truncated: bool,
    /// The link, cursor or offset at which a truncated result continues, if there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub next: Option<Json>,
    /// The id of the earlier call, when a redelivered request without an id was treated as a repeat
    /// of it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub merged_with: Option<String>,
    /// Set when the call had sensitive data. Only the caller that made it can read its result.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub sensitive: bool,
}

impl ExecutionMetadata {
    /// Keeps only the fields that describe the result itself, and not the run that produced it.
    pub fn result_flags(&self) -> Self {
        let Self {
            masked,
            truncated,
            result_repaired,
            parameters_rewritten,
            result_rewritten,
            ..
        } = *self;
        Self {
            masked,
            truncated,
            result_repaired,
            parameters_rewritten,
            result_rewritten,
            next: self.next.clone(),
            ..Self::default()
        }
    }

    /// Adds the flags of a result that this call's own may have been made from.
    pub fn add_flags_of_input(&mut self, input: &Self) {
        self.masked |= input.masked;
        self.truncated |= input.truncated;
        self.result_repaired |= input.result_repaired;
        self.parameters_rewritten |= input.parameters_rewritten;
        self.result_rewritten |= input.result_rewritten;
        self.sensitive |= input.sensitive;
    }

    /// Describes, for a model or a person, how the result differs from what the tool returned or
    /// the upstream holds.
    pub fn notices(&self) -> Vec<String> {
        let mut notices = Vec::new();
        if self.masked {
            notices.push(
                "Some values in this response were masked, so they are not the real ones."
                    .to_owned(),
            );
        }
        if self.result_repaired {
            let notice = "The tool's reply was repaired: a broken character became U+FFFD, \
                or a key that was given twice kept only its last value.";
            notices.push(notice.to_owned());
        }
        if self.parameters_rewritten {
            notices.push("A hook changed the parameters before the tool got them.".to_owned());
        }
        if self.result_rewritten {
            notices.push("A hook changed the result that the tool returned.".to_owned());
        }
        if self.truncated {
            let rest = self
                .next
                .as_ref()
                .map(|next| format!(" It continues at {}.", next.as_str()));
            notices.push(format!(
                "This result is truncated: there is more than it holds.{}",
                rest.unwrap_or_default()
            ));
        }
        if let Some(earlier) = &self.merged_with {
            notices.push(format!(
                "This request had no id, and was taken for a repeat of the call {earlier}."
            ));
        }
        notices
    }
}

/// How a call ended, in the form that the database stores.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Outcome {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub result: Option<Json>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<CallError>,
    #[serde(skip_serializing_if = "is_default")]
    pub cached: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub artifacts: Vec<Artifact>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub sources: Vec<Source>,
    #[serde(skip_serializing_if = "is_default", serialize_with = "without_zeros")]
    pub execution_metadata: ExecutionMetadata,
    #[serde(skip_serializing_if = "StepReports::is_empty")]
    pub steps: Box<StepReports>,
    /// The end of the tool's stderr.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub log: Option<String>,
    /// Whether a secret in the log was masked. Only the history shows the log, so this does not set
    /// the response's `masked` flag.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub is_log_masked: bool,
    /// The tool was handed another call's sensitive data, which no mask would find in its error or
    /// its log. Only the call's maker reads those.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_quote_secrets: bool,
    /// Set while hooks judge a result that is to be cached if they pass it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_terms: Option<Box<CacheTerms>>,
}

/// The conditions on which a result is cached.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CacheTerms {
    pub ttl_seconds: f64,
    pub max_tenant_bytes: u64,
    /// The generation of the tool's cache before the run began. The result is dropped if the cache
    /// has been cleared since.
    pub generation: String,
}

/// Leaves out the measurements that a response shows even when they are zero.
fn without_zeros<S: Serializer>(
    metadata: &ExecutionMetadata,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let Ok(Ok(Tree::Object(mut fields))) = Json::of(metadata).map(|json| json.tree()) else {
        return metadata.serialize(serializer);
    };
    // A cursor is the upstream's own value, and may well be 0.
    fields.retain(|name, value| match value {
        _ if name == "next" => true,
        Tree::Null => false,
        Tree::Number(digits) => digits != "0",
        _ => true,
    });
    Tree::Object(fields).to_json().serialize(serializer)
}

impl Outcome {
    pub fn success(result: Json) -> Self {
        Self {
            result: Some(result),
            ..Self::default()
        }
    }

    /// Returns the form of a success that the cache stores, to be read by [`Self::from_cache`].
    ///
    /// An outcome with artifacts is not cached, since they could expire first. Nor is one that
    /// cites documents, since other callers may not be allowed to read them.
    pub fn for_cache(&self) -> Option<Json> {
        let may_keep =
            self.artifacts.is_empty() && self.sources.iter().all(|source| source.sha256.is_none());
        Json::of(&(
            self.result.as_ref().filter(|_| may_keep)?,
            &self.sources,
            ExecutionMetadata {
                // A later caller may send these very parameters itself.
                parameters_rewritten: false,
                ..self.execution_metadata.result_flags()
            },
        ))
        .ok()
    }

    pub fn from_cache(kept: &Json) -> Option<Self> {
        let (result, sources, execution_metadata) = kept.parse().ok()?;
        Some(Self {
            cached: true,
            sources,
            execution_metadata,
            ..Self::success(result)
        })
    }

    /// Takes the result out if it is too large to travel in a response.
    pub fn take_large_result(&mut self) -> Option<Json> {
        self.result
            .take_if(|result| result.as_str().len() > MAX_RESULT_BYTES)
    }

    /// Replaces the result with a reference to the artifact that holds it.
    pub fn set_result_artifact(&mut self, artifact: Artifact) {
        self.result = Json::of(&artifact).ok();
        self.artifacts.push(artifact);
    }

    pub fn status(&self) -> Status {
        self.error
            .as_ref()
            .map_or(Status::Success, |error| error.code.status())
    }
}

impl From<CallError> for Outcome {
    fn from(error: CallError) -> Self {
        Self {
            error: Some(error),
            ..Self::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stored_outcome_leaves_out_zeros_and_reads_back_the_same() {
        let mut outcome = Outcome::success(Json::empty_object());
        outcome.execution_metadata.queued_ms = 3;
        outcome.execution_metadata.next = Json::of(&0).ok();
        let stored = Json::of(&outcome).unwrap();
        let expected = r#"{"result":{},"execution_metadata":{"queued_ms":3,"next":0}}"#;
        assert_eq!(stored.as_str(), expected);
        assert_eq!(stored.parse::<Outcome>().unwrap(), outcome);
    }
}

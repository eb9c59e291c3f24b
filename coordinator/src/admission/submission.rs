//! A request as admission receives it, and the row that it becomes.

use std::sync::Arc;

use toolbus_budget::Reservation;
use toolbus_infra::amqp::ReplyTo;
use toolbus_infra::crypto::vault::{Hash, Vault};
use toolbus_infra::postgres::transitions::insert::NewExecution;
use toolbus_infra::postgres::{CallRelations, Execution};
use toolbus_infra::telemetry::traces::TraceParent;
use toolbus_schemas::json::{Tree, TreeError, to_bytes};
use toolbus_schemas::limits::{MAX_REQUEST_BYTES, MIB};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::{CallError, Code, Json, Request};
use uuid::Uuid;

use crate::access::{Bearer, Caller};

/// A request as it was received over the bus or HTTP, or made by a coordinator.
pub(crate) struct Submission {
    pub request: Request,
    pub bytes: usize,
    pub bearer: Option<Arc<Bearer>>,
    pub reply_to: ReplyTo,
    /// Identifies a bus delivery that has no `invocation_id`, so that a redelivery can be
    /// recognized.
    pub delivery_hash: Option<Hash>,
    pub is_redelivered: bool,
    /// Set for a poison message. The call is recorded with this error as its outcome, and never
    /// runs.
    pub poison_error: Option<CallError>,
    pub purpose: Purpose,
    pub child_origin: Option<ChildOrigin>,
    /// The parent span of the call's attempts.
    pub trace: Option<TraceParent>,
    /// The memory that was reserved when the request was received.
    pub reservation: Option<Arc<Reservation>>,
}

impl Submission {
    pub(crate) fn new(request: Request, bytes: usize) -> Self {
        Self {
            request,
            bytes,
            bearer: None,
            reply_to: ReplyTo::default(),
            delivery_hash: None,
            is_redelivered: false,
            poison_error: None,
            purpose: Purpose::Call,
            child_origin: None,
            trace: None,
            reservation: None,
        }
    }

    pub(super) fn parent(&self) -> Option<&Parent> {
        self.child_origin.as_ref()?.parent.as_ref()
    }
}

/// What a call inherits when it is made on another call's behalf.
pub(crate) struct ChildOrigin {
    pub caller: Caller,
    /// `None` for a call that may outlive its parent.
    pub parent: Option<Parent>,
    pub relations: CallRelations,
    /// JSON pointers to the parameters that hold the parent's secrets.
    pub sensitive: Vec<String>,
    /// Whether the call undoes an earlier step of the parent.
    pub is_compensation: bool,
}

pub(crate) struct Parent {
    pub id: Uuid,
    pub invocation_id: String,
    /// Set if the parent's own code makes the call.
    pub attempt: Option<ParentAttempt>,
}

#[derive(Clone, Copy)]
pub(crate) struct ParentAttempt {
    pub revision: i32,
    /// It is a replay that has yet to come to an unrepeatable call of an earlier run.
    pub is_behind: bool,
    pub gives_up_place: bool,
}

/// Measures the JSON in a request of `bytes` bytes. Fails if either size is over its limit.
pub(super) fn measure_json(request: &Request, bytes: usize) -> Result<JsonSize, CallError> {
    if bytes > MAX_REQUEST_BYTES {
        return Err(request_too_large());
    }
    let parts = [
        &request.parameters,
        &request.tool_context,
        &request.metadata,
    ]
    .into_iter()
    .flatten();
    parts
        .map(|json| JsonSize::of(json.as_str()))
        .sum::<JsonSize>()
        .check_value_count("the request")
}

pub(crate) fn read_parameters(request: &Request) -> Result<Tree, CallError> {
    let refusal = |field, error| {
        CallError::for_field(
            if error == TreeError::TooDeep {
                Code::TOO_LARGE
            } else {
                Code::MALFORMED
            },
            field,
            error,
        )
    };
    for (field, json) in [
        ("tool_context", &request.tool_context),
        ("metadata", &request.metadata),
    ] {
        json.as_ref()
            .map(Json::check)
            .transpose()
            .map_err(|error| refusal(field, error))?;
    }
    let parameters = request.parameters.as_ref().map(Json::tree).transpose();
    Ok(parameters
        .map_err(|error| refusal("parameters", error))?
        .unwrap_or_else(|| Tree::object([])))
}

pub(crate) fn request_too_large() -> CallError {
    CallError::new(
        Code::TOO_LARGE,
        format!(
            "the request is over {} MiB: send less in `parameters`",
            MAX_REQUEST_BYTES / MIB
        ),
    )
    .with_detail("limit", "request_bytes")
}

/// Builds the row as far as it is known before any check. The fingerprint tells a resent request
/// from another call under the same id.
pub(super) fn new_row(
    vault: &Vault,
    submission: &Submission,
    caller: &Caller,
    canonical_parameters: &[u8],
    is_within_limits: bool,
) -> NewExecution {
    let request = &submission.request;
    let id = Uuid::now_v7();
    let [agent, user] = caller.identity();
    let invocation_id = request
        .invocation_id
        .clone()
        .unwrap_or_else(|| id.to_string());
    let parent = submission.parent();
    let parent_attempt = parent.and_then(|parent| parent.attempt);
    let execution = Execution {
        key_id: caller.key().map(|key| key.id),
        agent_did: caller.agent_did.clone(),
        user_id: caller.user_id.clone(),
        session_id: request.agent_context.session_id.clone(),
        project_id: caller.project_id.clone(),
        purpose: submission.purpose,
        reply: to_bytes(&submission.reply_to),
        metadata: request
            .metadata
            .as_ref()
            .filter(|_| is_within_limits)
            .map(|json| json.as_str().into()),
        parent_id: parent.map(|parent| parent.id),
        parent_invocation_id: parent.map(|parent| parent.invocation_id.clone()),
        ..Execution::new(
            id,
            caller.tenant_id.clone(),
            invocation_id,
            request.tool_id.clone(),
        )
    };
    let mut identifying = vec![
        request.tool_id.as_bytes(),
        agent,
        user,
        canonical_parameters,
    ];
    // A caller that only claims a user must get another fingerprint than the verified user.
    identifying.extend(caller.verified_user().map(str::as_bytes));
    let starts_from = (&request.document_context, &request.resume_from);
    let starts_from = (starts_from != (&None, &None)).then(|| to_bytes(&starts_from));
    identifying.extend(starts_from.as_deref());
    let run_at = request.run_at.map(|at| to_bytes(&at));
    identifying.extend(run_at.as_deref());
    let defaults = NewExecution::new(execution, vault.hash("fingerprint", &identifying));
    let context = request.tool_context.as_ref().filter(|_| is_within_limits);
    let context = context
        .and_then(|json| json.tree().ok())
        .map(|tree| tree.canonical());
    NewExecution {
        context_hash: context
            .map(|text| vault.hash("context", &[&text]))
            .unwrap_or_default(),
        asked_version: request.tool_version.clone(),
        is_compensation: submission
            .child_origin
            .as_ref()
            .is_some_and(|origin| origin.is_compensation),
        token_id: caller.token().map(|token| token.id.clone()),
        priority: request.priority.unwrap_or(defaults.priority),
        expires_in_seconds: request.expires_in_seconds,
        parent_revision: parent_attempt.map(|attempt| attempt.revision),
        takes_parents_place: parent_attempt.is_some_and(|attempt| attempt.gives_up_place),
        delivery_hash: submission.delivery_hash.clone(),
        is_redelivered: submission.is_redelivered,
        ..defaults
    }
}

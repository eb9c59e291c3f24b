//! Turns a request into a row to record. Every request goes through [`check`], and the result cache
//! is consulted only afterwards.

pub(crate) mod callable_tools;
mod checks;
pub(crate) mod project_quota;
pub(crate) mod relations;
mod versions;

use std::sync::Arc;

use toolbus_budget::Reservation;
use toolbus_core::redaction::masking;
use toolbus_infra::amqp::ReplyTo;
use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::postgres::insert::NewExecution;
use toolbus_infra::postgres::steps::AdmissionTerms;
use toolbus_infra::postgres::{CallRelations, Execution};
use toolbus_infra::redis::results::{self, ResultCacheKey};
use toolbus_infra::telemetry::traces::TraceParent;
use toolbus_schemas::json::{Tree, TreeError, to_bytes};
use toolbus_schemas::limits::{MAX_REQUEST_BYTES, MIB};
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::state::State;
use toolbus_schemas::{CallError, Code, Json, Manifest, Outcome, Request};
use uuid::Uuid;

use self::checks::Refusal;
use crate::Coordinator;
use crate::access::{Bearer, Caller};
use crate::projects::sql::ProjectId;

pub(crate) use checks::{CheckedCall, ProposedCall, check, check_again};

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
    /// Whether this call lists the tools of an MCP server that an admin is registering.
    pub is_server_listing: bool,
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
            is_server_listing: false,
            child_origin: None,
            trace: None,
            reservation: None,
        }
    }
}

/// What a call inherits when a coordinator makes it on another call's behalf.
pub(crate) struct ChildOrigin {
    pub caller: Caller,
    /// `None` for a call that may outlive its parent.
    pub parent_id: Option<Uuid>,
    pub ties: CallRelations,
    /// JSON pointers to the parameters that hold the parent's secrets.
    pub sensitive: Vec<String>,
    /// Whether the call undoes an earlier step of the parent.
    pub is_compensation: bool,
}

/// A row to record. It already has its outcome if the call was refused.
pub(crate) struct Admitted {
    pub row: NewExecution,
    /// The project whose rate limit and quota it counts against.
    pub metered_project: Option<ProjectId>,
    /// The metadata to report if the call is answered from the result cache.
    cached_metadata: ExecutionMetadata,
    /// Held until the row is written, even if the sender has gone by then.
    pub reservation: Option<Arc<Reservation>>,
}

/// Checks a request and builds its row. Most refusals are a row with an outcome. An `Err` is a
/// refusal that is not recorded and so does not use up the id: no identity, unreadable JSON, or an
/// unavailable service.
pub(crate) async fn admit(
    coordinator: &Coordinator,
    submission: &Submission,
) -> Result<Admitted, CallError> {
    let request = &submission.request;
    let caller = match &submission.child_origin {
        Some(lineage) => lineage.caller.clone(),
        None => {
            coordinator
                .access
                .identify(&request.agent_context, submission.bearer.as_ref())
                .await?
        }
    };
    if submission.child_origin.is_none()
        && request
            .invocation_id
            .as_deref()
            .is_some_and(toolbus_schemas::workflow::is_child_id)
    {
        return Err(CallError::for_field(
            Code::MALFORMED,
            "invocation_id",
            "has the form that is kept for the steps of workflows",
        ));
    }
    let size = measure_json(request, submission.bytes);
    let parsed = size.clone().unwrap_or_default();
    let admit = admit_from(coordinator, submission, &caller, size);
    coordinator
        .infra
        .budget
        .parse(&caller.tenant_id, parsed, admit)
        .await
}

async fn admit_from(
    coordinator: &Coordinator,
    submission: &Submission,
    caller: &Caller,
    size: Result<JsonSize, CallError>,
) -> Result<Admitted, CallError> {
    let request = &submission.request;
    let vault = &coordinator.infra.vault;
    let parameters = match size.and_then(|_| read_parameters(request)) {
        Err(error) if error.code == Code::MALFORMED => return Err(error),
        read => read,
    };
    let canonical = parameters.as_ref().map(Tree::canonical).unwrap_or_default();
    let mut row = new_row(
        coordinator,
        submission,
        caller,
        &canonical,
        parameters.is_ok(),
    );
    drop(canonical);
    let checked = match (parameters, submission.poison_error.clone()) {
        (Err(error), _) | (_, Some(error)) => Err(error.into()),
        (Ok(parameters), None) => {
            let needs_sandbox = submission.reply_to.sandbox;
            let is_listing = submission.is_server_listing;
            let mut proposal = ProposedCall {
                needs_sandbox,
                is_server_listing: is_listing,
                trace: submission.trace,
                ..ProposedCall::from_request(request, parameters)
            };
            if let Some(lineage) = &submission.child_origin {
                proposal.ties = lineage.ties.clone();
                proposal.sensitive = &lineage.sensitive;
            }
            check(coordinator, caller, proposal).await
        }
    };
    if let Some(tool) = checked.as_ref().map_or_else(
        |refusal| refusal.tool.as_ref(),
        |cleared| Some(&cleared.tool),
    ) {
        row.execution.tool_ref = Some(tool.id);
        row.execution.tool_version = Some(tool.version.to_string());
        row.pool = tool.manifest.pool.to_string();
    }
    if checked
        .as_ref()
        .is_ok_and(|cleared| may_run_twice(&cleared.tool.manifest))
    {
        row.delivery_hash = None;
    }
    let cleared = match checked {
        Ok(cleared) => cleared,
        Err(Refusal { error, .. }) if error.code == Code::UNAVAILABLE => return Err(error),
        Err(Refusal { error, .. }) => {
            let mut refused = Admitted {
                row,
                metered_project: None,
                cached_metadata: ExecutionMetadata::default(),
                reservation: submission.reservation.clone(),
            };
            refused.refuse(error);
            return Ok(refused);
        }
    };
    let AdmissionTerms {
        call,
        lock_key,
        cache_key,
        share,
        wait,
    } = cleared.terms(vault, row.execution.id);
    row.call = Some(call);
    row.execution.lock_key = lock_key;
    row.execution.share = share;
    row.passed_checks = true;
    row.has_learnable_intent = cleared.has_learnable_intent && submission.child_origin.is_none();
    if let Some(wait) = wait {
        row.execution.state = State::Delayed;
        row.execution.wait = Some(wait.to_string());
    } else {
        row.execution.cache_key = cache_key;
    }
    row.idempotency_hash = request.idempotency_key.as_ref().map(|key| {
        vault.hash(
            "idempotency",
            &[caller.tenant_id.as_bytes(), key.as_bytes()],
        )
    });
    let CheckedCall {
        call,
        is_deprecated,
        metered_project: metered,
        ..
    } = cleared;
    let about = call.annotate(ExecutionMetadata {
        deprecated: is_deprecated,
        ..Default::default()
    });
    Ok(Admitted {
        row,
        metered_project: metered,
        cached_metadata: about,
        reservation: submission.reservation.clone(),
    })
}

/// Whether running a possible duplicate is safer than merging it with the earlier call. A fallback
/// or a workflow's step may be any tool, so those never are.
fn may_run_twice(tool: &Manifest) -> bool {
    tool.is_repeatable() && tool.fallback.is_none() && !tool.run.profile().makes_child_calls
}

/// Gives an outcome to each call whose result is cached. Without Redis they all run.
pub(crate) async fn answer_from_cache(coordinator: &Coordinator, batch: &mut [Admitted]) {
    let cacheable: Vec<_> = batch
        .iter_mut()
        .filter(|each| each.row.execution.cache_key.is_some())
        .collect();
    if cacheable.is_empty() {
        return;
    }
    let slots: Vec<_> = cacheable
        .iter()
        .filter_map(|each| cache_slot(&each.row.execution))
        .collect();
    let found = results::get(&coordinator.infra.redis, &coordinator.infra.vault, &slots)
        .await
        .unwrap_or_default();
    for (admitted, result) in cacheable.into_iter().zip(found) {
        metrics::counter!("toolbus_result_cache_lookups_total", "result" => if result.is_some() { "hit" } else { "miss" }).increment(1);
        if let Some(result) = result {
            let ExecutionMetadata {
                repaired,
                deprecated,
                sensitive,
                ..
            } = std::mem::take(&mut admitted.cached_metadata);
            let execution_metadata = ExecutionMetadata {
                repaired,
                deprecated,
                sensitive,
                ..result.execution_metadata
            };
            admitted.finish(Outcome {
                execution_metadata,
                ..result
            });
        }
    }
}

fn cache_slot(execution: &Execution) -> Option<ResultCacheKey<'_>> {
    Some(ResultCacheKey {
        tenant_id: &execution.tenant_id,
        tool_id: &execution.tool_id,
        cache_key: execution.cache_key.as_ref()?,
    })
}

impl Admitted {
    /// Ends the call with `error`. A refused call keeps no parameters and binds no idempotency key.
    pub(crate) fn refuse(&mut self, error: CallError) {
        self.row.call = None;
        self.row.idempotency_hash = None;
        self.metered_project = None;
        self.row.execution.cache_key = None;
        self.row.execution.wait = None;
        // A policy's reason may have quoted a sensitive parameter.
        let execution_metadata = ExecutionMetadata {
            masked: error.message.contains(masking::SECRET_PLACEHOLDER),
            ..ExecutionMetadata::default()
        };
        self.finish(Outcome {
            execution_metadata,
            ..error.into()
        });
    }

    fn finish(&mut self, outcome: Outcome) {
        self.row.execution.state = State::Finished;
        self.row.outcome = Some(outcome);
    }
}

/// Measures the JSON in a request of `bytes` bytes. Fails if either size is over its limit.
fn measure_json(request: &Request, bytes: usize) -> Result<JsonSize, CallError> {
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

fn new_row(
    coordinator: &Coordinator,
    submission: &Submission,
    caller: &Caller,
    canonical: &[u8],
    is_within_limits: bool,
) -> NewExecution {
    let request = &submission.request;
    let id = Uuid::now_v7();
    let [agent, user] = caller.identity();
    let invocation_id = request
        .invocation_id
        .clone()
        .unwrap_or_else(|| id.to_string());
    let execution = Execution {
        key_id: caller.key().map(|key| key.id),
        agent_did: caller.agent_did.clone(),
        user_id: caller.user_id.clone(),
        session_id: request.agent_context.session_id.clone(),
        project_id: caller.project_id.clone(),
        reply: to_bytes(&submission.reply_to),
        metadata: request
            .metadata
            .as_ref()
            .filter(|_| is_within_limits)
            .map(|json| json.as_str().into()),
        parent_id: submission
            .child_origin
            .as_ref()
            .and_then(|lineage| lineage.parent_id),
        ..Execution::new(
            id,
            caller.tenant_id.clone(),
            invocation_id,
            request.tool_id.clone(),
        )
    };
    let mut identifying = vec![request.tool_id.as_bytes(), agent, user, canonical];
    // A caller that only claims a user must get another fingerprint than the verified user.
    identifying.extend(caller.verified_user().map(str::as_bytes));
    let starts_from = (&request.document_context, &request.resume_from);
    let starts_from = (starts_from != (&None, &None)).then(|| to_bytes(&starts_from));
    identifying.extend(starts_from.as_deref());
    let usual = NewExecution::new(
        execution,
        coordinator.infra.vault.hash("fingerprint", &identifying),
    );
    let context = request.tool_context.as_ref().filter(|_| is_within_limits);
    let context = context
        .and_then(|json| json.tree().ok())
        .map(|tree| tree.canonical());
    NewExecution {
        context_hash: context
            .map(|text| coordinator.infra.vault.hash("context", &[&text]))
            .unwrap_or_default(),
        asked_version: request.tool_version.clone(),
        is_compensation: submission
            .child_origin
            .as_ref()
            .is_some_and(|lineage| lineage.is_compensation),
        token_id: caller.token().map(|token| token.id.clone()),
        priority: request.priority.unwrap_or(usual.priority),
        expires_in_seconds: request.expires_in_seconds,
        delivery_hash: submission.delivery_hash.clone(),
        is_redelivered: submission.is_redelivered,
        ..usual
    }
}

//! Checks what links a call to others: its workflow steps, its documents, and the checkpoint that
//! it resumes from.

use toolbus_core::manifest::inline_plan;
use toolbus_core::preset;
use toolbus_core::workflow::WorkflowPlan;
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::postgres::{self, CallRelations, Inherited, ResumePoint, checkpoints};
use toolbus_schemas::api::TenantSettings;
use toolbus_schemas::bridge::ResumeFrom;
use toolbus_schemas::json::Tree;
use toolbus_schemas::manifest::{Builtin, Run};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::workflow::MAX_DEPTH;
use toolbus_schemas::{CallError, Code, Manifest, TenantId};

use super::proposal::ProposedCall;
use super::submission::Submission;
use crate::Coordinator;
use crate::access::{Caller, unavailable};

const UNREPEATABLE_DETAIL: &str = "is_unrepeatable";

/// Validates the call's `document_context` and `resume_from`, and fills in its links.
pub(super) async fn resolve(
    coordinator: &Coordinator,
    caller: &Caller,
    settings: &TenantSettings,
    tool: &Definition,
    proposal: &mut ProposedCall<'_>,
) -> Result<(), CallError> {
    let has_context = tool.manifest.run.profile().has_context;
    for (field, is_given) in [
        (
            "document_context",
            proposal.relations.context.documents.is_some(),
        ),
        ("resume_from", proposal.resume_from.is_some()),
    ] {
        if is_given && !has_context {
            return Err(CallError::for_field(
                Code::MALFORMED,
                field,
                "is only for `process` and `python` tools",
            ));
        }
    }
    proposal.relations.context.is_mirrored = has_context && settings.state.is_some();
    if let Some(from) = proposal.resume_from {
        Box::pin(resolve_resume(
            coordinator,
            caller,
            from,
            proposal.tool_id,
            &mut proposal.relations,
        ))
        .await?;
    }
    Ok(())
}

async fn resolve_resume(
    coordinator: &Coordinator,
    caller: &Caller,
    from: &ResumeFrom,
    tool_id: &str,
    relations: &mut CallRelations,
) -> Result<(), CallError> {
    let store = &coordinator.infra.store;
    let not_found = || {
        CallError::for_field(
            Code::CHECKPOINT_NOT_FOUND,
            "resume_from",
            "names no checkpoint that this tool saved in a call of yours",
        )
    };
    let name = from.name.as_deref();
    let mut number = None;
    let mut resume = ResumePoint {
        invocation_id: from.invocation_id.clone(),
        execution_id: None,
        name: name.map(str::to_owned),
    };
    if let Some(found) =
        postgres::executions::by_invocation(store, &caller.tenant_id, &from.invocation_id)
            .await
            .map_err(unavailable)?
    {
        let earlier = found.execution;
        let call = postgres::executions::stored_call(store, earlier.id)
            .await
            .map_err(unavailable)?
            .ok_or_else(not_found)?;
        // A caller that only claims a user must not resume the verified user's call.
        let is_own = caller.is_maker_of(&earlier)
            && caller
                .bearer
                .as_ref()
                .is_none_or(|bearer| bearer.can_see(&earlier))
            && (caller.verified_user().is_some() || !call.has_verified_user);
        resume.execution_id = Some(is_own.then_some(earlier.id).ok_or_else(not_found)?);
        number = checkpoints::find(store, earlier.id, tool_id, name)
            .await
            .map_err(unavailable)?;
        relations.inherited.inherits_secrets |= call.is_sensitive();
        relations.context.documents = relations
            .context
            .documents
            .take()
            .or(call.relations.context.documents);
    }
    if number.is_none() && (name.is_some() || !relations.context.is_mirrored) {
        return Err(not_found());
    }
    relations.context.resume = Some(resume);
    Ok(())
}

/// JSON pointers to the calls that are embedded in a built-in tool's parameters. Any of those
/// calls' parameters may be sensitive.
pub(super) fn inline_call_pointers(run: &Run) -> &'static [&'static str] {
    match run {
        Run::Builtin(Builtin::Workflow) => &["/steps", "/parameters"],
        Run::Builtin(Builtin::Batch) => &["/calls"],
        _ => &[],
    }
}

/// Checks what the calls that enclose this one demand of it.
pub(super) fn check_nesting(tool: &Manifest, inherited: &Inherited) -> Result<(), CallError> {
    let makes_calls = tool.calls_tools() || tool.run.profile().is_composite;
    if makes_calls && inherited.depth >= MAX_DEPTH {
        let message = format!("workflows and tools that call tools may be nested {MAX_DEPTH} deep");
        return Err(CallError::new(Code::INVALID_WORKFLOW, message));
    }
    if inherited.must_be_repeatable && !tool.is_repeatable() {
        let problem = "names an unrepeatable tool, which a repeatable one may call only if it is \
            `durable`";
        let error = CallError::for_field(Code::NOT_ALLOWED, "tool_id", problem);
        return Err(error.with_detail(UNREPEATABLE_DETAIL, true));
    }
    Ok(())
}

pub(super) fn check_lock(lock_key: Option<&Hash>, inherited: &Inherited) -> Result<(), CallError> {
    if lock_key.is_some_and(|key| inherited.held_locks.contains(key)) {
        let message = "the call would wait for itself, since a call that encloses it holds the \
            lock or the session that it needs";
        return Err(CallError::new(Code::NOT_ALLOWED, message));
    }
    Ok(())
}

/// Whether a call was refused as unrepeatable only because its parent's replay is behind.
pub(super) fn is_divergence(submission: &Submission, error: &CallError) -> bool {
    let attempt = submission.parent().and_then(|parent| parent.attempt);
    attempt.is_some_and(|attempt| attempt.is_behind)
        && error.details.contains_key(UNREPEATABLE_DETAIL)
}

/// Checks the parameters and the bounds of a workflow's or a preset's call.
pub(super) fn check_composite(
    tool: &Definition,
    parameters: &Tree,
    bounds: &Bounds,
) -> Result<(), CallError> {
    let run = &tool.manifest.run;
    if let Some(preset) = run.preset() {
        preset::check_parameters(preset, parameters)?;
    }
    if bounds.limits.has_process_limits() || bounds.permissions != Default::default() {
        let message = "a workflow or a preset takes only `resource_limits.timeout_seconds`: bound \
            its calls with a token";
        return Err(CallError::new(Code::INVALID_WORKFLOW, message));
    }
    inline_plan(run, parameters)?
        .iter()
        .chain(&tool.compiled.workflow)
        .try_for_each(WorkflowPlan::check_paths)
}

/// Returns JSON pointers to the workflow's parameters that a step would pass to a sensitive field
/// of its tool.
pub(super) async fn sensitive_inputs(
    coordinator: &Coordinator,
    tenant_id: &TenantId,
    plan: &WorkflowPlan,
    parameters: &Tree,
) -> Result<Vec<String>, CallError> {
    let mut pointers = Vec::new();
    for (tool_id, tool_version) in plan.tools() {
        let registry = &coordinator.registry;
        let found = registry.find_if_registered(tenant_id, tool_id, tool_version);
        let Some(version) = found.await? else {
            // The step will fail by itself, if it ever runs.
            continue;
        };
        let tool = registry.definition(&version).await?;
        if tool.compiled.is_sensitive {
            let find =
                || plan.sensitive_inputs(tool_id, &tool.manifest.parameters_schema, parameters);
            pointers.extend(
                coordinator
                    .infra
                    .budget
                    .run_cpu_bound(tenant_id, find)
                    .await,
            );
        }
    }
    Ok(pointers)
}

//! Resolves a request that matches an existing execution: by its id, by its idempotency key, or as
//! a redelivery of a request without an id. The existing execution is never changed or run again.

use toolbus_infra::ReconnectBackoff;
use toolbus_infra::amqp::ReplyTo;
use toolbus_infra::postgres::executions::{self, ExecutionRecord};
use toolbus_infra::postgres::lanes::QueuedCall;
use toolbus_infra::postgres::transitions::insert::{self, Inserted, NewExecution};
use toolbus_infra::postgres::{StoreError, duplicates, replies};
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{CallError, Code, Response, Status};
use uuid::Uuid;

use crate::{Coordinator, audit};

/// The reconciler sends any larger outcome, so that a batch of small requests cannot hold gigabytes
/// of answers.
const MAX_INLINE_ANSWER_BYTES: usize = 64 * 1024;

pub(super) enum Resolution {
    New(Box<NewExecution>, Inserted),
    /// The sender will be answered with this execution's outcome.
    Joined {
        id: Uuid,
        resend: Option<QueuedCall>,
    },
    Answer(Box<Response>),
}

pub(super) async fn resolve(
    coordinator: &Coordinator,
    inserted: Option<Inserted>,
    row: Box<NewExecution>,
) -> Resolution {
    match inserted {
        Some(inserted) => Resolution::New(row, inserted),
        // This future is large and rarely needed, so only a duplicate pays for it.
        None => Box::pin(resolve_conflict(coordinator, row)).await,
    }
}

async fn resolve_conflict(coordinator: &Coordinator, mut row: Box<NewExecution>) -> Resolution {
    let mut pacer = ReconnectBackoff::default();
    loop {
        match try_resolve(coordinator, &mut row).await {
            Ok(Some(settled)) => return settled,
            Err(error) if error.is_data_error() => {
                tracing::error!(execution = %row.execution.id, %error, "the record refused a request");
                return refuse(
                    coordinator,
                    &row,
                    CallError::new(Code::MALFORMED, "the request cannot be recorded"),
                );
            }
            Err(_) => coordinator.infra.store.until_up().await,
            // Another request inserted a conflicting row in between.
            Ok(None) => {}
        }
        pacer.wait().await;
    }
}

async fn try_resolve(
    coordinator: &Coordinator,
    row: &mut NewExecution,
) -> Result<Option<Resolution>, StoreError> {
    let store = &coordinator.infra.store;
    let mut existing = executions::by_invocation(
        store,
        &row.execution.tenant_id,
        &row.execution.invocation_id,
    )
    .await?;
    if existing.is_none() && row.delivery_hash.is_some() {
        existing = duplicates::find_redelivery_original(store, row).await?;
    }
    if let Some(existing) = existing {
        coordinator.reconciler_poll.wake();
        return join(coordinator, row, existing).await.map(Some);
    }
    if let Some(hash) = &row.idempotency_hash
        && let Some(leader) = duplicates::idempotency_holder(store, hash).await?
    {
        if !is_same_call(row, &leader) {
            return Ok(Some(refuse(coordinator, row, id_reused("idempotency_key"))));
        }
        make_follower(row, &leader);
    }
    let Some(inserted) = insert::insert_all(store, &[row], coordinator.dispatcher.claim_timeout)
        .await?
        .pop()
    else {
        return refuse_if_parent_has_moved_on(coordinator, row).await;
    };
    if let Some(leader) = row.leader {
        // If this fails, the follower polls its leader a little later.
        let _ = replies::add_waiter(store, leader, None).await;
    }
    Ok(Some(Resolution::New(row.clone().into(), inserted)))
}

/// A row is also not inserted if it is a call from an attempt that no longer holds its own call.
async fn refuse_if_parent_has_moved_on(
    coordinator: &Coordinator,
    row: &NewExecution,
) -> Result<Option<Resolution>, StoreError> {
    let Some((id, revision)) = row.execution.parent_id.zip(row.parent_revision) else {
        return Ok(None);
    };
    let parent = executions::by_id(&coordinator.infra.store, id).await?;
    if parent.is_some_and(|parent| parent.execution.revision == revision) {
        return Ok(None);
    }
    let error = CallError::new(Code::CANCELLED, "the attempt that made this call is over");
    let refusal = super::unrecorded_refusal(Some(row.execution.invocation_id.clone()), error);
    Ok(Some(Resolution::Answer(refusal.into())))
}

async fn join(
    coordinator: &Coordinator,
    row: &NewExecution,
    existing: ExecutionRecord,
) -> Result<Resolution, StoreError> {
    if !is_same_call(row, &existing) {
        return Ok(refuse(coordinator, row, id_reused("invocation_id")));
    }
    if let Some(error) = reason_to_withhold_outcome(row, &existing) {
        return Ok(refuse(coordinator, row, error));
    }
    let execution = &existing.execution;
    let is_finished = execution.state == State::Finished;
    // A request without an id was matched to this call, though it may be another that only looks
    // the same.
    let is_merged = execution.invocation_id != row.execution.invocation_id;
    let reply_to = ReplyTo {
        is_merged,
        ..row.execution.reply_to()
    };
    if is_finished && existing.response_bytes() <= MAX_INLINE_ANSWER_BYTES {
        return Ok(Resolution::Answer(existing.response_to(&reply_to).into()));
    }
    let is_same_delivery = execution.id == row.execution.id
        || (row.is_redelivered && execution.reply == row.execution.reply);
    if is_finished || is_merged || !is_same_delivery {
        replies::add_waiter(&coordinator.infra.store, execution.id, Some(&reply_to)).await?;
    }
    // Whoever recorded it may have died before dispatching it.
    let may_be_stranded =
        is_same_delivery && execution.state == State::Queued && execution.revision == 0;
    Ok(Resolution::Joined {
        id: execution.id,
        resend: super::queued_call_for(row, execution).filter(|_| may_be_stranded),
    })
}

fn is_same_call(row: &NewExecution, earlier: &ExecutionRecord) -> bool {
    // The same range may have come to mean a newer version, and another range may mean the same
    // one.
    let has_same_version = earlier.asked_version == row.asked_version
        || earlier.execution.tool_version == row.execution.tool_version;
    earlier.fingerprint == row.fingerprint
        && earlier.execution.project_id == row.execution.project_id
        && earlier
            .context_hash
            .as_ref()
            .is_none_or(|hash| *hash == row.context_hash && has_same_version)
}

/// Whoever may not make a call may not read its outcome either. Any failed check can hide a denial
/// that comes after it, so after one, only the very key and token that made the call get the
/// outcome.
fn reason_to_withhold_outcome(row: &NewExecution, existing: &ExecutionRecord) -> Option<CallError> {
    let error = row
        .outcome
        .as_ref()
        .filter(|_| !row.passed_checks)?
        .error
        .as_ref()?;
    let is_denial =
        error.code.status() == Status::PermissionDenied || error.code == Code::CREDENTIAL_MISSING;
    let is_maker =
        (row.execution.key_id, &row.token_id) == (existing.execution.key_id, &existing.token_id);
    let has_nothing_to_tell = existing.execution.attempts == 0
        && existing.execution.wait.is_none()
        && existing
            .outcome()
            .is_some_and(|outcome| outcome.error.is_some());
    (!has_nothing_to_tell && (is_denial || !is_maker)).then(|| CallError {
        retryable: false,
        ..error.clone()
    })
}

/// Turns `row` into an execution that runs nothing and gets the outcome of `leader`.
fn make_follower(row: &mut NewExecution, leader: &ExecutionRecord) {
    row.idempotency_hash = None;
    row.call = None;
    row.expires_in_seconds = None;
    row.run_at = None;
    row.execution.awaits_hooks = false;
    row.execution.lock_key = None;
    row.execution.cache_key = None;
    row.execution.tool_id.clone_from(&leader.execution.tool_id);
    row.execution
        .tool_version
        .clone_from(&leader.execution.tool_version);
    row.outcome = (leader.response_bytes() <= MAX_INLINE_ANSWER_BYTES)
        .then(|| leader.outcome())
        .flatten();
    // This is set even if the row ends at once, so that the leader's error is never mistaken for a
    // refusal of its own.
    row.execution.wait = Some(Wait::IdempotencyKey.to_string());
    if row.outcome.is_some() {
        row.execution.state = State::Finished;
    } else {
        row.execution.state = State::Delayed;
        row.leader = Some(leader.execution.id);
    }
}

fn id_reused(field: &str) -> CallError {
    let problem = "belongs to a call with another tool, version, parameters, `tool_context`, project or caller";
    CallError::for_field(Code::ID_REUSED, field, format!("{problem}: use a new one"))
}

fn refuse(coordinator: &Coordinator, row: &NewExecution, error: CallError) -> Resolution {
    coordinator.auditor.record_refusal(
        &row.execution.tenant_id,
        audit::call_entry(&row.execution, row.token_id.as_deref()),
        &error,
    );
    let own = row.execution.response(None);
    let refusal = super::unrecorded_refusal(own.invocation_id, error);
    Resolution::Answer(
        Response {
            tenant_id: own.tenant_id,
            tool_id: own.tool_id,
            metadata: own.metadata,
            ..refusal
        }
        .into(),
    )
}

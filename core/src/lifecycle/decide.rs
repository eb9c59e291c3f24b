//! Decides what happens to an execution next. It never restarts an unrepeatable tool that may have
//! acted.

use std::time::Duration;

use toolbus_schemas::limits::{MAX_FALLBACKS, MAX_LOST_WORKERS, MAX_RUN_SECONDS};
use toolbus_schemas::manifest::Retry;
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{CallError, Code, Manifest, Outcome};

use super::NextStep;
use crate::delay;

const LONGEST_WAIT: Duration = Duration::from_secs(MAX_RUN_SECONDS as u64);

/// What the manifest allows after a failure.
#[derive(Clone, Copy, Debug, Default)]
pub struct FailurePolicy {
    /// A durable tool counts as repeatable, since a replay repeats none of its calls.
    pub is_repeatable: bool,
    pub retry: Option<Retry>,
    pub has_fallback: bool,
}

impl From<&Manifest> for FailurePolicy {
    fn from(manifest: &Manifest) -> Self {
        Self {
            is_repeatable: manifest.is_repeatable() || manifest.durable,
            retry: manifest.retry,
            has_fallback: manifest.fallback.is_some(),
        }
    }
}

/// What an execution has used up so far, and whether it has been cancelled.
#[derive(Clone, Copy, Debug, Default)]
pub struct ExecutionProgress {
    pub attempts: u32,
    pub retries: u32,
    pub lost_workers: u32,
    pub fallbacks: u32,
    pub is_cancelled: bool,
}

/// How a worker's claim on an execution ended.
#[derive(Clone, Debug, PartialEq)]
pub enum AttemptEnd {
    Succeeded(Outcome),
    /// The tool ran and failed by its own fault.
    FailedByTool(Outcome),
    /// The tool ran and the call was at fault, so a retry would fail in the same way.
    FailedByCaller(Outcome),
    /// The tool provably never started, for the reason in the outcome.
    NotStarted(Outcome),
    /// An API call was attempted and provably had no effect: the API was never reached, or it asked
    /// for a pause.
    FailedBeforeEffect(Outcome),
    /// The tool never started, because its API has asked for this pause.
    PausedByUpstream(Duration),
    /// A webhook was delivered, and its callback must arrive within this time.
    AwaitingCallback(Duration),
    /// A durable tool was stopped while it waited. It is replayed once the wait is over, and at the
    /// latest when it has no `time_left`.
    Suspended {
        reason: Wait,
        after: Duration,
        time_left: Duration,
    },
    /// The tool provably never started, and nothing is wrong with the call.
    HandedBack,
    /// The tool was stopped because the call was cancelled.
    Cancelled,
    /// The tool was stopped because its worker is shutting down.
    Interrupted,
    /// The lease lapsed. The tool may have done anything.
    Lost,
}

impl AttemptEnd {
    pub fn outcome_mut(&mut self) -> Option<&mut Outcome> {
        match self {
            Self::Succeeded(outcome)
            | Self::FailedByTool(outcome)
            | Self::FailedByCaller(outcome)
            | Self::NotStarted(outcome)
            | Self::FailedBeforeEffect(outcome) => Some(outcome),
            Self::PausedByUpstream(_)
            | Self::AwaitingCallback(_)
            | Self::Suspended { .. }
            | Self::HandedBack
            | Self::Cancelled
            | Self::Interrupted
            | Self::Lost => None,
        }
    }
}

/// Decides what follows an attempt. `jitter` is a uniform random number from 0 to 1.
pub fn after_attempt(
    policy: FailurePolicy,
    progress: ExecutionProgress,
    ending: AttemptEnd,
    jitter: f64,
) -> NextStep {
    let may_fall_back =
        policy.has_fallback && progress.fallbacks < MAX_FALLBACKS && !progress.is_cancelled;
    let give_up = |outcome| {
        if may_fall_back {
            NextStep::FallBack(outcome)
        } else {
            NextStep::Finish(outcome)
        }
    };
    match ending {
        AttemptEnd::Succeeded(outcome) => NextStep::Finish(outcome),
        AttemptEnd::NotStarted(outcome) => give_up(outcome),
        AttemptEnd::HandedBack if progress.is_cancelled => {
            NextStep::Finish(cancelled_error().into())
        }
        AttemptEnd::HandedBack => NextStep::Requeue,
        AttemptEnd::PausedByUpstream(after) => NextStep::wait(Wait::Upstream, after),
        AttemptEnd::AwaitingCallback(limit) => NextStep::Wait {
            reason: Wait::Callback,
            after: Duration::ZERO,
            wake_key: None,
            limit: Some(limit),
        },
        AttemptEnd::Suspended {
            reason,
            after,
            time_left,
        } => NextStep::Wait {
            reason,
            after,
            wake_key: None,
            limit: Some(time_left),
        },

        AttemptEnd::FailedByTool(outcome) | AttemptEnd::FailedByCaller(outcome)
            if !policy.is_repeatable =>
        {
            NextStep::Finish(Outcome {
                error: outcome.error.map(CallError::mark_may_have_acted),
                ..outcome
            })
        }
        AttemptEnd::Cancelled if !policy.is_repeatable => {
            NextStep::Finish(cancelled_error().mark_may_have_acted().into())
        }
        AttemptEnd::Interrupted | AttemptEnd::Lost if !policy.is_repeatable => {
            let message = "the worker was lost while the tool ran: check whether it acted before calling again";
            NextStep::Finish(
                CallError::new(Code::OUTCOME_UNKNOWN, message)
                    .mark_may_have_acted()
                    .into(),
            )
        }

        AttemptEnd::FailedByCaller(outcome) => NextStep::Finish(outcome),
        AttemptEnd::FailedByTool(outcome) | AttemptEnd::FailedBeforeEffect(outcome) => {
            match (policy.retry, &outcome.error) {
                (Some(retry), Some(error))
                    if progress.retries < retry.max_retries && !progress.is_cancelled =>
                {
                    let backoff = delay::before_retry(&retry, progress.retries, jitter);
                    NextStep::Retry {
                        after: backoff.max(error.retry_after().unwrap_or_default()),
                        code: error.code,
                    }
                }
                _ => give_up(outcome),
            }
        }
        AttemptEnd::Cancelled => NextStep::Finish(cancelled_error().into()),
        AttemptEnd::Interrupted | AttemptEnd::Lost if progress.is_cancelled => {
            NextStep::Finish(cancelled_error().into())
        }
        AttemptEnd::Interrupted => NextStep::Requeue,
        AttemptEnd::Lost if progress.lost_workers < MAX_LOST_WORKERS => NextStep::Recover,
        AttemptEnd::Lost => {
            let message = format!(
                "the call lost its worker {} times, and may be what kills it",
                progress.lost_workers + 1
            );
            give_up(CallError::new(Code::LOST_TOO_OFTEN, message).into())
        }
    }
}

/// The error for an unrepeatable call that was unfinished in the backup from which the database was
/// restored.
pub fn restored_from_backup_error() -> CallError {
    let message = "the database was restored from a backup, and the call may have run since: check whether it acted before calling again";
    CallError::new(Code::OUTCOME_UNKNOWN, message).mark_may_have_acted()
}

/// The state of an unfinished execution whose due time has come.
#[derive(Clone, Copy, Debug)]
pub struct DueState {
    pub state: State,
    pub wait: Option<Wait>,
    /// Whether the call's `expires_in_seconds` has passed.
    pub is_expired: bool,
    /// Whether the call has waited as long as it may for its lock, its approval, its callback,
    /// its child calls or its `run_at`.
    pub has_wait_timed_out: bool,
    pub is_run_by_coordinator: bool,
    /// Whether an attempt has started and not ended, though nobody may hold it now.
    pub has_open_attempt: bool,
}

/// Decides what the reconciler does with a due execution. It never requeues a call that is waiting
/// for approval, for hooks or for its `run_at`: only another admission does that.
pub fn when_due(due: DueState, policy: FailurePolicy, progress: ExecutionProgress) -> NextStep {
    let end = |code, message| NextStep::Finish(CallError::new(code, message).into());
    if due.wait == Some(Wait::AfterHooks) && progress.is_cancelled {
        NextStep::Finish(cancelled_error().mark_may_have_acted().into())
    } else if due.wait == Some(Wait::AfterHooks) {
        NextStep::wait(Wait::AfterHooks, Duration::ZERO)
    } else if due.is_run_by_coordinator && due.state == State::Running {
        // All that the lost coordinator did is recorded as child calls, so another can go on.
        NextStep::Suspend {
            after: Duration::ZERO,
        }
    } else if due.is_run_by_coordinator && due.has_open_attempt {
        // Only its executor may end it, even after a cancel, since its child calls must end first.
        NextStep::Requeue
    } else if due.state == State::Running {
        after_attempt(policy, progress, AttemptEnd::Lost, 0.0)
    } else if due.wait == Some(Wait::Callback) {
        let late = CallError::new(
            Code::UPSTREAM_TIMEOUT,
            "the webhook was delivered, and no callback came within the timeout",
        );
        match (progress.is_cancelled, due.has_wait_timed_out) {
            (true, _) => NextStep::Finish(cancelled_error().mark_may_have_acted().into()),
            (false, true) => NextStep::Finish(late.mark_may_have_acted().into()),
            (false, false) => wait_to_limit(Wait::Callback, LONGEST_WAIT, None),
        }
    } else if progress.is_cancelled {
        NextStep::Finish(cancelled_error().into())
    } else if due.is_expired && progress.attempts == 0 {
        end(
            Code::EXPIRED,
            "the call was not started within `expires_in_seconds`",
        )
    } else if due.has_wait_timed_out && matches!(due.wait, Some(Wait::Lock | Wait::Redis)) {
        end(
            Code::LOCK_NOT_OBTAINED,
            "the call's lock did not come free within the tool's `lock_wait_seconds`",
        )
    } else if due.wait == Some(Wait::Approval) && due.has_wait_timed_out {
        end(
            Code::NOT_APPROVED,
            "nobody approved the call in time, and it did not run",
        )
    } else if let Some(reason @ (Wait::Approval | Wait::BeforeHooks)) = due.wait {
        NextStep::wait(reason, Duration::ZERO)
    } else if due.wait == Some(Wait::RunAt) {
        wait_to_limit(Wait::RunAt, LONGEST_WAIT, None)
    } else {
        NextStep::Requeue
    }
}

/// Goes on with a wait, until `after` or the limit that the call already has, whichever is sooner.
pub fn wait_to_limit(reason: Wait, after: Duration, wake_key: Option<Vec<u8>>) -> NextStep {
    NextStep::Wait {
        reason,
        after,
        wake_key,
        limit: Some(LONGEST_WAIT),
    }
}

pub fn cancelled_error() -> CallError {
    CallError::new(Code::CANCELLED, "the call was cancelled")
}

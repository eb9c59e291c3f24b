//! Decides what happens to an execution next. It never restarts an unrepeatable tool that may have acted.

use std::time::Duration;

use toolbus_schemas::limits::{FALLBACKS, LOST_WORKERS};
use toolbus_schemas::manifest::Retry;
use toolbus_schemas::state::{State, Wait};
use toolbus_schemas::{CallError, Code, Manifest, Outcome};

use super::Step;
use crate::delay;

/// What the manifest allows after a failure.
#[derive(Clone, Copy, Debug, Default)]
pub struct Rules {
    pub is_repeatable: bool,
    pub retry: Option<Retry>,
    pub has_fallback: bool,
}

impl From<&Manifest> for Rules {
    fn from(manifest: &Manifest) -> Self {
        Self {
            is_repeatable: manifest.is_repeatable(),
            retry: manifest.retry,
            has_fallback: manifest.fallback.is_some(),
        }
    }
}

/// What an execution has used up so far, and whether it has been cancelled.
#[derive(Clone, Copy, Debug, Default)]
pub struct Progress {
    pub attempts: u32,
    pub retries: u32,
    pub losses: u32,
    pub fallbacks: u32,
    pub is_cancelled: bool,
}

/// How a worker's claim on an execution ended.
#[derive(Clone, Debug, PartialEq)]
pub enum Ending {
    Succeeded(Outcome),
    /// The tool ran and failed by its own fault.
    Faulted(Outcome),
    /// The tool ran and the call was at fault, so a retry would fail in the same way.
    Rejected(Outcome),
    /// The tool provably never started, for the reason in the outcome.
    NotStarted(Outcome),
    /// An API call was attempted and provably had no effect: the API was never reached, or it asked for a pause.
    Unheard(Outcome),
    /// The tool never started, because its API has asked for this pause.
    Deferred(Duration),
    /// A webhook was delivered, and its callback must arrive within this time.
    Delivered(Duration),
    /// The tool provably never started, and nothing is wrong with the call.
    HandedBack,
    /// The tool was stopped because the call was cancelled.
    Cancelled,
    /// The tool was stopped because its worker is shutting down.
    Interrupted,
    /// The lease lapsed. The tool may have done anything.
    Lost,
}

impl Ending {
    pub fn outcome_mut(&mut self) -> Option<&mut Outcome> {
        match self {
            Self::Succeeded(outcome)
            | Self::Faulted(outcome)
            | Self::Rejected(outcome)
            | Self::NotStarted(outcome)
            | Self::Unheard(outcome) => Some(outcome),
            Self::Deferred(_)
            | Self::Delivered(_)
            | Self::HandedBack
            | Self::Cancelled
            | Self::Interrupted
            | Self::Lost => None,
        }
    }
}

/// Decides what follows an attempt. `jitter` is a uniform random number from 0 to 1.
pub fn after_attempt(rules: Rules, progress: Progress, ending: Ending, jitter: f64) -> Step {
    let may_fall_back = rules.has_fallback && progress.fallbacks < FALLBACKS && !progress.is_cancelled;
    let give_up = |outcome| if may_fall_back { Step::FallBack(outcome) } else { Step::Finish(outcome) };
    match ending {
        Ending::Succeeded(outcome) => Step::Finish(outcome),
        Ending::NotStarted(outcome) => give_up(outcome),
        Ending::HandedBack if progress.is_cancelled => Step::Finish(cancelled().into()),
        Ending::HandedBack => Step::Requeue,
        Ending::Deferred(after) => Step::Wait { reason: Wait::Upstream, after, on: None, limit: None },
        Ending::Delivered(limit) => {
            Step::Wait { reason: Wait::Callback, after: Duration::ZERO, on: None, limit: Some(limit) }
        }

        Ending::Faulted(outcome) | Ending::Rejected(outcome) if !rules.is_repeatable => {
            Step::Finish(Outcome { error: outcome.error.map(CallError::after_side_effect), ..outcome })
        }
        Ending::Cancelled if !rules.is_repeatable => Step::Finish(cancelled().after_side_effect().into()),
        Ending::Interrupted | Ending::Lost if !rules.is_repeatable => {
            let message = "the worker was lost while the tool ran: check whether it acted before calling again";
            Step::Finish(CallError::new(Code::OUTCOME_UNKNOWN, message).after_side_effect().into())
        }

        Ending::Rejected(outcome) => Step::Finish(outcome),
        Ending::Faulted(outcome) | Ending::Unheard(outcome) => match (rules.retry, &outcome.error) {
            (Some(policy), Some(error)) if progress.retries < policy.max_retries && !progress.is_cancelled => {
                let backoff = delay::before_retry(&policy, progress.retries, jitter);
                Step::Retry { after: backoff.max(error.retry_after().unwrap_or_default()), code: error.code }
            }
            _ => give_up(outcome),
        },
        Ending::Cancelled => Step::Finish(cancelled().into()),
        Ending::Interrupted | Ending::Lost if progress.is_cancelled => Step::Finish(cancelled().into()),
        Ending::Interrupted => Step::Requeue,
        Ending::Lost if progress.losses < LOST_WORKERS => Step::Recover,
        Ending::Lost => {
            let message = format!("the call lost its worker {} times, and may be what kills it", progress.losses + 1);
            give_up(CallError::new(Code::LOST_TOO_OFTEN, message).into())
        }
    }
}

/// The error for an unrepeatable call that was unfinished in the backup from which the database was restored.
pub fn restored() -> CallError {
    let message = "the database was restored from a backup, and the call may have run since: check whether it acted before calling again";
    CallError::new(Code::OUTCOME_UNKNOWN, message).after_side_effect()
}

/// The state of an unfinished execution whose due time has come.
#[derive(Clone, Copy, Debug)]
pub struct Due {
    pub state: State,
    pub wait: Option<Wait>,
    /// Whether the call's `expires_in_seconds` has passed.
    pub is_expired: bool,
    /// Whether the call has waited as long as it may for its lock, its approval or its callback.
    pub is_out_of_patience: bool,
}

/// Decides what the reconciler does with a due execution. It never requeues a call that is waiting for approval: only an approver's decision does that.
pub fn when_due(due: Due, rules: Rules, progress: Progress) -> Step {
    let end = |code, message| Step::Finish(CallError::new(code, message).into());
    if due.state == State::Running {
        after_attempt(rules, progress, Ending::Lost, 0.0)
    } else if due.wait == Some(Wait::Callback) {
        let late = CallError::new(
            Code::UPSTREAM_TIMEOUT,
            "the webhook was delivered, and no callback came within the timeout",
        );
        match (progress.is_cancelled, due.is_out_of_patience) {
            (true, _) => Step::Finish(cancelled().after_side_effect().into()),
            (false, true) => Step::Finish(late.after_side_effect().into()),
            // The wait limit that the call already has will end this wait sooner.
            (false, false) => {
                let longest = Duration::from_secs_f64(toolbus_schemas::limits::RUN_SECONDS);
                Step::Wait { reason: Wait::Callback, after: longest, on: None, limit: Some(longest) }
            }
        }
    } else if progress.is_cancelled {
        Step::Finish(cancelled().into())
    } else if due.is_expired && progress.attempts == 0 {
        end(Code::EXPIRED, "the call was not started within `expires_in_seconds`")
    } else if due.is_out_of_patience && matches!(due.wait, Some(Wait::Lock | Wait::Redis)) {
        end(Code::LOCK_NOT_OBTAINED, "the call's lock did not come free within the tool's `lock_wait_seconds`")
    } else if due.wait == Some(Wait::Approval) && due.is_out_of_patience {
        end(Code::NOT_APPROVED, "nobody approved the call in time, and it did not run")
    } else if due.wait == Some(Wait::Approval) {
        Step::Wait { reason: Wait::Approval, after: Duration::ZERO, on: None, limit: None }
    } else {
        Step::Requeue
    }
}

pub fn cancelled() -> CallError {
    CallError::new(Code::CANCELLED, "the call was cancelled")
}

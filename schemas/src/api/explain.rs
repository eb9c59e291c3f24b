//! Says in words where a call stands, and what to do about it.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::History;
use crate::state::Wait;
use crate::{CallError, Code, Response, Status};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Explanation {
    pub summary: String,
    pub next: Option<String>,
}

pub fn explain(response: &Response, history: &History) -> Explanation {
    let about = &response.execution_metadata;
    let pool = &history.pool;
    if let Some(child) = &history.approval_id
        && response.status != Status::PendingApproval
    {
        return Explanation {
            summary: format!("It waits for the approval of its call {child}."),
            next: Some("An approver must approve or reject that call.".to_owned()),
        };
    }
    let (summary, next) = match (&response.error, history.waiting_for.as_deref()) {
        (Some(error), _) => {
            let when = match response.attempts {
                0 if error.code.is_refusal() => "was refused".to_owned(),
                0 => "ended before it started".to_owned(),
                1 => "failed".to_owned(),
                attempts => format!("failed after {attempts} attempts"),
            };
            (format!("It {when} with {error}"), remedy(error))
        }
        (None, _) if response.cached => ("It was answered from the cache.".to_owned(), None),
        (None, _) if response.status.is_final() => {
            let by = about
                .fallback_from
                .as_ref()
                .map(|first| format!(" as the fallback of {first},"))
                .unwrap_or_default();
            (
                format!(
                    "It succeeded{by} in {} ms, after waiting {} ms.",
                    about.duration_ms, about.queued_ms
                ),
                None,
            )
        }
        (None, None) if response.status == Status::Running => (
            format!("It is running, in attempt {}.", response.attempts),
            None,
        ),
        (None, Some("worker")) => (
            format!("It waits, because the pool `{pool}` has no worker."),
            Some(format!("Start one: `toolbus worker --pool {pool}`.")),
        ),
        (None, Some(wait)) => {
            let (what, next) = wait.parse().map(describe_wait).unwrap_or((wait, None));
            let reasons = history
                .approval_reasons
                .iter()
                .filter(|_| response.status == Status::PendingApproval);
            (
                format!(
                    "It waits for {what}{}.",
                    String::from_iter(reasons.map(|reason| format!(": {reason}")))
                ),
                next.map(Into::into),
            )
        }
        (None, None) => (
            format!("It is in line for a free slot in the pool `{pool}`."),
            Some("If the line is long, add workers.".to_owned()),
        ),
    };
    Explanation { summary, next }
}

/// Returns what the call is waiting for, and what the user can do about it.
fn describe_wait(wait: Wait) -> (&'static str, Option<&'static str>) {
    match wait {
        Wait::Retry => ("its next attempt", None),
        Wait::Lock => (
            "its lock, which another call holds",
            Some("Look among the running calls for the holder."),
        ),
        Wait::Concurrency => (
            "one of the tool's running calls to end",
            Some("Raise the tool's `max_concurrency` if it can take more."),
        ),
        Wait::RateLimit => ("its turn under the tool's `rate_limit`", None),
        Wait::IdenticalCall => ("an identical call, whose result it will share", None),
        Wait::IdempotencyKey => ("the earlier call with its idempotency key", None),
        Wait::Fallback => ("its fallback to be admitted", None),
        Wait::NewVersion => ("its move to the tool's new version", None),
        Wait::Redis => (
            "Redis, which holds its guards",
            Some("Bring Redis back. `toolbus doctor` checks it."),
        ),
        Wait::Sandbox => (
            "a worker that can build its sandbox",
            Some("`toolbus status` says which workers cannot, and why."),
        ),
        Wait::Packages => ("a worker to install the tool's packages or image", None),
        Wait::Approval => ("approval", Some("An approver must approve or reject it.")),
        Wait::AgentLimits => ("its agent's other calls to free memory or CPU", None),
        Wait::Upstream => ("the end of a pause that its API asked for", None),
        Wait::Callback => ("its webhook's receiver to call back", None),
        Wait::Coordinator => ("a coordinator to start it", None),
        Wait::RunAt => ("its `run_at`", None),
        Wait::BeforeHooks => ("hooks to pass its parameters", None),
        Wait::AfterHooks => ("hooks to pass its result", None),
        Wait::Children => ("the calls that it has made", None),
        Wait::Sleep => ("the end of a sleep", None),
    }
}

fn remedy(error: &CallError) -> Option<String> {
    if let Some(remedy) = error
        .details
        .get("remedy")
        .and_then(|remedy| remedy.as_str())
    {
        return Some(remedy.to_owned());
    }
    let remedy = match error.code {
        Code::OUTCOME_UNKNOWN => "Check whether it acted before you run it again.",
        Code::TIMEOUT | Code::UPSTREAM_TIMEOUT => {
            "Find out what was slow, or raise the tool's `limits.timeout_seconds`."
        }
        Code::RESOURCE_LIMIT => "Raise that limit, or give the tool less to do.",
        Code::TOOL_FAILED | Code::SIGNALLED => {
            "`toolbus tool test` runs the tool alone. It has no file or network that its `permissions` do not name."
        }
        Code::SCHEMA_VIOLATION => "Compare it with the schemas that `toolbus tool show` prints.",
        Code::NOT_ALLOWED => {
            "`toolbus policy test` says what a key, a project and the policies make of a call."
        }
        Code::BREAKER_OPEN => {
            "Earlier calls failed. Mend their cause, and the breaker closes by itself."
        }
        Code::CREDENTIAL_MISSING | Code::CREDENTIAL_REFUSED => {
            "Store or renew it with `toolbus credential`."
        }
        Code::EXPIRED => "Add workers to its pool, or give such calls longer.",
        Code::HOOK_DENIED => {
            "`toolbus hook show` says which tool judged the call. If that has failed, an admin can explain its call."
        }
        Code::REPLAY_DIVERGED => {
            "Check which of its calls were made, and have the code decide only on their results."
        }
        Code::STEP_FAILED => "Look at the call of that step.",
        Code::TOOL_NOT_FOUND => "`toolbus tool search` finds tools by what they do.",
        _ if error.retryable => "It did nothing, so it can be run again.",
        _ => return None,
    };
    Some(remedy.to_owned())
}

//! What is the same in every run of a durable call: its clock, its seed and its deadline.

use std::time::Duration;

use chrono::{DateTime, Utc};
use tokio::time::Instant;
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::crypto::vault::Vault;
use toolbus_schemas::{CallError, Code};

use super::AttemptInput;
use crate::sandbox::ReplayStart;

/// How long a durable tool may compute between two requests. Its timeout is too long to bound that.
pub(crate) const COMPUTE_TIMEOUT: Duration = Duration::from_mins(5);

/// The time that a durable tool sees. It starts at the call's first start, and moves only to the end
/// of a child call or of a sleep, so it follows from the record. All its times are the database's.
pub(crate) struct Clock {
    now: DateTime<Utc>,
    deadline: DateTime<Utc>,
    started_at: DateTime<Utc>,
    began: Instant,
}

impl Clock {
    pub(super) fn new(input: &AttemptInput) -> Self {
        let execution = input.execution;
        let started_at = execution.started_at.unwrap_or(execution.created_at);
        let first_start = execution.first_started_at.unwrap_or(started_at);
        Self {
            now: first_start,
            deadline: first_start + Duration::from_secs_f64(input.limits.timeout_seconds),
            started_at,
            began: Instant::now(),
        }
    }

    /// The tool's time, in seconds since the epoch.
    pub(crate) fn seconds(&self) -> f64 {
        self.now.timestamp_micros() as f64 / 1e6
    }

    pub(crate) fn deadline(&self) -> DateTime<Utc> {
        self.deadline
    }

    pub(crate) fn replay_start(&self, vault: &Vault, input: &AttemptInput) -> ReplayStart {
        ReplayStart {
            now: self.seconds(),
            seed: hex::encode(vault.hash("seed", &[input.execution.id.as_bytes()])),
        }
    }

    /// How much of the timeout was left when this attempt started.
    pub(crate) fn time_left_at_start(&self) -> Duration {
        (self.deadline - self.started_at)
            .to_std()
            .unwrap_or_default()
    }

    pub(super) fn time_left(&self) -> Duration {
        self.really_until(self.deadline)
    }

    pub(super) fn advance_to(&mut self, time: DateTime<Utc>) {
        self.now = self.now.max(time);
    }

    /// Returns how long it really is until the new time.
    pub(super) fn advance_by(&mut self, span: Duration) -> Duration {
        self.now += span;
        self.really_until(self.now)
    }

    fn really_until(&self, time: DateTime<Utc>) -> Duration {
        let real_now = self.started_at + self.began.elapsed();
        (time - real_now).to_std().unwrap_or_default()
    }
}

/// Ends a replay that `did` something else than an earlier run.
pub(crate) fn diverged(did: &str) -> AttemptEnd {
    let message = format!(
        "the code ran again after a wait or a crash, and {did} without making one that its earlier \
         run had made. It was stopped, so that no effect happens twice. The code must do the same \
         each time that it gets the same results"
    );
    AttemptEnd::FailedByCaller(CallError::new(Code::REPLAY_DIVERGED, message).into())
}

pub(crate) fn timed_out(seconds: f64) -> AttemptEnd {
    let message = format!("the tool did not finish within {seconds} s, which include its waits");
    let error = CallError::new(Code::TIMEOUT, message).with_detail("timeout_seconds", seconds);
    AttemptEnd::FailedByCaller(error.into())
}

pub(super) fn computed_too_long() -> AttemptEnd {
    let seconds = COMPUTE_TIMEOUT.as_secs();
    let message = format!("the tool computed for {seconds} s without a call or a sleep");
    AttemptEnd::FailedByCaller(CallError::new(Code::TIMEOUT, message).into())
}

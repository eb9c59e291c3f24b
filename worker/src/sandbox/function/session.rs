//! The one process of a stateful function's session. A call never starts another in silence.

use std::sync::{Arc, OnceLock};

use toolbus_core::lifecycle::AttemptEnd;
use toolbus_schemas::{CallError, Code};
use uuid::Uuid;

use super::{FunctionProcess, start_failure};
use crate::supervisor::{SharingKey, Supervisor};

pub struct SessionProcess {
    /// The process that served the session's last call. `None` if the session is new.
    expected: Option<Uuid>,
    served_by: OnceLock<Uuid>,
}

impl SessionProcess {
    pub(crate) fn new(expected: Option<Uuid>) -> Self {
        Self {
            expected,
            served_by: OnceLock::new(),
        }
    }

    /// The process that got the call, if one did.
    pub(crate) fn served_by(&self) -> Option<Uuid> {
        self.served_by.get().copied()
    }

    pub(super) fn bind(&self, process: &FunctionProcess) {
        self.served_by.get_or_init(|| process.id);
    }

    pub(super) async fn find_or_start<F>(
        &self,
        supervisor: &Supervisor<FunctionProcess>,
        key: &SharingKey,
        start: impl Fn() -> F,
    ) -> Result<Arc<FunctionProcess>, AttemptEnd>
    where
        F: Future<Output = Result<Arc<FunctionProcess>, CallError>> + Send + 'static,
    {
        match supervisor.live(key) {
            Some(process) if self.expected == Some(process.id) => {
                supervisor.mark_used(key);
                return Ok(process);
            }
            // The session has been elsewhere since, so what this process has kept is stale.
            Some(process) if process.calls.lock().given > 0 => {
                process.calls.lock().close(false);
                process.kill_if_unneeded();
            }
            Some(_) | None => {}
        }
        if self.expected.is_some() {
            let message = "the session's process has ended, and its variables and files are gone. \
                This call did not run, and the next begins a new session";
            let error = CallError::new(Code::SESSION_LOST, message);
            return Err(AttemptEnd::NotStarted(error.into()));
        }
        let started = Box::pin(supervisor.get(key, start)).await;
        started
            .map_err(AttemptEnd::PausedByUpstream)?
            .map_err(start_failure)
    }
}

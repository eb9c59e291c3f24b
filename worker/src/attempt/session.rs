//! Remembers which process has a stateful function's session, so that its loss is noticed on any
//! worker. The session's lock has its calls come here one at a time.

use toolbus_core::lifecycle::AttemptEnd;
use toolbus_infra::postgres::session_memory::Entry;
use toolbus_schemas::{CallError, Code};

use super::AttemptInput;
use super::memory::SessionMemory;
use crate::Worker;
use crate::sandbox::SessionProcess;

pub(crate) struct FunctionSession<'a> {
    memory: SessionMemory<'a>,
    tool_id: &'a str,
    pub process: SessionProcess,
    /// An earlier call has given the process sensitive data.
    pub has_secrets: bool,
}

impl<'a> FunctionSession<'a> {
    pub(crate) async fn open(
        worker: &'a Worker,
        input: &'a AttemptInput<'a>,
    ) -> Result<Self, CallError> {
        let memory = SessionMemory::of_processes(worker, input);
        let tool_id = &input.execution.tool_id;
        let entry = memory.get(tool_id).await?;
        Ok(Self {
            memory,
            tool_id,
            has_secrets: entry.as_ref().is_some_and(|entry| entry.is_sensitive),
            process: SessionProcess::new(entry.and_then(|entry| entry.value.parse().ok())),
        })
    }

    /// Records the process that has run the call, or forgets one whose loss the call reports.
    pub(crate) async fn close(
        &self,
        ending: &AttemptEnd,
        has_secrets: bool,
    ) -> Result<(), CallError> {
        if let Some(id) = self.process.served_by() {
            let entry = Entry {
                value: serde_json::json!(id).into(),
                is_sensitive: has_secrets,
            };
            return self.memory.set(self.tool_id, &entry, None).await;
        }
        if let AttemptEnd::NotStarted(outcome) = ending
            && (outcome.error.as_ref()).is_some_and(|error| error.code == Code::SESSION_LOST)
        {
            return self.memory.delete(self.tool_id).await;
        }
        Ok(())
    }
}

//! Runs the built-in tools that only look something up for their caller: `search_tools` and
//! `get_result`. Only a coordinator knows what a caller may see.

use tokio::time::timeout_at;
use toolbus_schemas::{CallError, Code, Outcome};

use super::attempt::ToolCall;
use crate::access::{Caller, TokenExpiry};
use crate::discovery::search;
use crate::executions::own::{self, OwnCall};

pub(super) async fn search_tools(tool_call: &ToolCall<'_>) -> Result<Outcome, CallError> {
    let parameters = &tool_call.call.parameters;
    let search = async {
        let caller = caller(tool_call).await?;
        let found = search::run_search_tool(tool_call.coordinator, &caller, parameters).await?;
        Ok(Outcome::success(found))
    };
    finish_in_time(tool_call, search).await
}

pub(super) async fn get_result(tool_call: &ToolCall<'_>) -> Result<Outcome, CallError> {
    let store = &tool_call.coordinator.infra.store;
    let parameters = Some(&tool_call.call.parameters);
    let read = async {
        let caller = caller(tool_call).await?;
        let OwnCall { record, call } = own::find_named(store, &caller, parameters).await?;
        let earlier = record.outcome();
        let earlier = earlier.ok_or_else(|| own::no_outcome_yet(&record.execution))?;
        let mut execution_metadata = earlier.execution_metadata.result_flags();
        execution_metadata.sensitive =
            earlier.execution_metadata.sensitive || call.is_some_and(|call| call.is_sensitive());
        Ok(Outcome {
            result: earlier.result,
            error: earlier.error,
            artifacts: earlier.artifacts,
            sources: earlier.sources,
            execution_metadata,
            ..Outcome::default()
        })
    };
    finish_in_time(tool_call, read).await
}

async fn caller(tool_call: &ToolCall<'_>) -> Result<Caller, CallError> {
    let access = &tool_call.coordinator.access;
    let token = tool_call.call.token.clone();
    let caller = access
        .caller_of(&tool_call.attempt.execution, token, TokenExpiry::Outlived)
        .await?;
    let inherited = &tool_call.call.relations.inherited;
    Ok(caller.narrowed(inherited).into_owned())
}

/// Makes a refusal or a timeout the call's outcome. Fails only in an outage.
async fn finish_in_time(
    tool_call: &ToolCall<'_>,
    lookup: impl Future<Output = Result<Outcome, CallError>>,
) -> Result<Outcome, CallError> {
    match timeout_at(tool_call.deadline(), lookup).await {
        Ok(Ok(outcome)) => Ok(outcome),
        Ok(Err(outage)) if outage.code == Code::UNAVAILABLE => Err(outage),
        Ok(Err(refusal)) => Ok(refusal.into()),
        Err(_) => {
            let message = "the call did not end within its timeout";
            Ok(CallError::new(Code::TIMEOUT, message).into())
        }
    }
}

//! Runs the built-in tool `search_tools`. Only a coordinator knows which tools a caller has.

use tokio::time::timeout_at;
use toolbus_schemas::{CallError, Code, Outcome};

use super::attempt::ToolCall;
use crate::discovery::search;

pub(super) async fn run(tool_call: &ToolCall<'_>) -> Result<Outcome, CallError> {
    let ToolCall {
        coordinator,
        attempt,
        call,
        ..
    } = tool_call;
    let search = async {
        let caller = coordinator
            .access
            .caller_of(&attempt.execution, call.token.clone())
            .await?;
        search::run_search_tool(coordinator, &caller, &call.parameters).await
    };
    match timeout_at(tool_call.deadline(), search).await {
        Ok(Ok(found)) => Ok(Outcome::success(found)),
        Ok(Err(outage)) if outage.code == Code::UNAVAILABLE => Err(outage),
        Ok(Err(refusal)) => Ok(refusal.into()),
        Err(_) => {
            let message = "the search did not end within its timeout";
            Ok(CallError::new(Code::TIMEOUT, message).into())
        }
    }
}

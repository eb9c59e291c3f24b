//! Tools, tool calls and their results in the shapes of the model APIs.

mod definition;
mod keys;
mod messages;
mod reply;
mod schema;

use toolbus_schemas::Response;
use toolbus_schemas::model_api::CallStatus;

pub use self::definition::{build_definition, definition, max_tools, restore_parameters, tool_id};
pub use self::messages::{CallResult, image_types, messages};
pub use self::reply::{ModelReply, ToolCall, read_arguments};

pub fn call_status(call: &ToolCall, response: &Response) -> CallStatus {
    let metadata = &response.execution_metadata;
    CallStatus {
        call_id: call.id_or_name().to_owned(),
        invocation_id: response.invocation_id.clone(),
        status: response.status,
        masked: metadata.masked,
        truncated: metadata.truncated,
        next: metadata.next.clone(),
        merged_with: metadata.merged_with.clone(),
    }
}

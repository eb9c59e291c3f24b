//! Converts values and errors to `rmcp`'s types.

use rmcp::ErrorData;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use toolbus_schemas::{CallError, Code};

pub(super) fn from_json<T: DeserializeOwned>(value: Value) -> Result<T, ErrorData> {
    serde_json::from_value(value)
        .map_err(|error| ErrorData::internal_error(error.to_string(), None))
}

/// The JSON-RPC error for a request that is wrong or cannot be served. A tool's own failure is a
/// result instead.
pub(super) fn rpc_error(error: CallError) -> ErrorData {
    let message = error.to_string();
    let data = Some(json!(error));
    if error.code == Code::UNAVAILABLE {
        ErrorData::internal_error(message, data)
    } else {
        ErrorData::invalid_params(message, data)
    }
}

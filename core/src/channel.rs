//! The messages that a tool may write to its file descriptor 3, one JSON object per line.

use std::time::Duration;

use serde::{Deserialize, Deserializer};
use toolbus_schemas::artifact::{Progress, Source};
use toolbus_schemas::bridge::{DocumentContext, MAX_CHECKPOINT_BYTES};
use toolbus_schemas::limits::{MAX_RUN_SECONDS, MIB};
use toolbus_schemas::{CallError, Code, Json, Name, check_id, excerpt};

/// The limit on every line except a checkpoint, a call or a value for the memory.
pub const MAX_LINE_BYTES: usize = 16 * 1024;
const MAX_CALLS_PER_LINE: usize = 1000;

pub enum ChannelMessage {
    Progress(Progress),
    Source(Source),
    Request(ChannelRequest),
}

/// Something that the tool asks its worker to do.
pub enum ChannelRequest {
    Checkpoint(CheckpointRequest),
    Documents(DocumentContext),
    Call(ToolCall),
    /// Calls that run side by side.
    Calls(Vec<ToolCall>),
    Sleep(Duration),
    Memory(MemoryRequest),
}

pub struct CheckpointRequest {
    pub state: Json,
    pub name: Option<Name>,
    pub expires_in_seconds: Option<f64>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ToolCall {
    pub tool_id: Name,
    pub tool_version: Option<String>,
    pub parameters: Option<Json>,
}

pub enum MemoryRequest {
    Get {
        key: String,
    },
    Set {
        key: String,
        value: Json,
        expires_in_seconds: Option<f64>,
    },
    Delete {
        key: String,
    },
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MessageFields {
    progress: Option<f64>,
    message: Option<String>,
    source: Option<Source>,
    #[serde(default, deserialize_with = "even_null")]
    checkpoint: Option<Json>,
    name: Option<Name>,
    expires_in_seconds: Option<f64>,
    document: Option<DocumentContext>,
    call: Option<ToolCall>,
    calls: Option<Vec<ToolCall>>,
    sleep: Option<f64>,
    memory: Option<MemoryFields>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct MemoryFields {
    get: Option<String>,
    set: Option<String>,
    delete: Option<String>,
    #[serde(default, deserialize_with = "even_null")]
    value: Option<Json>,
    expires_in_seconds: Option<f64>,
}

fn even_null<'a, D: Deserializer<'a>>(given: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(given).map(Some)
}

impl ChannelMessage {
    pub fn read(bytes: &[u8]) -> Result<Self, CallError> {
        let fields: MessageFields = serde_json::from_slice(bytes)
            .map_err(|error| malformed(&excerpt(&error.to_string(), 200)))?;
        let may_be_long = fields.checkpoint.is_some()
            || fields.call.is_some()
            || fields.calls.is_some()
            || fields.memory.is_some();
        if bytes.len() > MAX_LINE_BYTES && !may_be_long {
            return Err(line_too_long_error());
        }
        fields.into_message()
    }
}

impl MessageFields {
    fn into_message(self) -> Result<ChannelMessage, CallError> {
        let checkpoint = |state| {
            Ok(ChannelRequest::Checkpoint(CheckpointRequest {
                state,
                name: self.name,
                expires_in_seconds: self.expires_in_seconds,
            }))
        };
        let requests = [
            self.checkpoint.map(checkpoint),
            self.document.map(read_documents),
            self.call.map(|call| call.check().map(ChannelRequest::Call)),
            self.calls.map(read_calls),
            self.sleep.map(read_sleep),
            self.memory.map(read_memory),
        ];
        let mut requests = requests.into_iter().flatten();
        match (self.progress, self.source, requests.next(), requests.next()) {
            (Some(progress @ 0.0..=100.0), None, None, _) => {
                let message = self.message;
                Ok(ChannelMessage::Progress(Progress { progress, message }))
            }
            (None, Some(source), None, _) => Ok(ChannelMessage::Source(Source {
                sha256: None,
                ..source
            })),
            (None, None, Some(request), None) => request.map(ChannelMessage::Request),
            _ => Err(malformed(
                "expected a `progress` from 0 to 100, or one of `checkpoint`, `source`, \
                 `document`, `call`, `calls`, `sleep` and `memory`",
            )),
        }
    }
}

impl ToolCall {
    fn check(self) -> Result<Self, CallError> {
        check_id("tool_version", self.tool_version.as_deref())?;
        Ok(self)
    }
}

fn read_documents(wanted: DocumentContext) -> Result<ChannelRequest, CallError> {
    if wanted.is_empty() {
        return Err(malformed("expected a `document` with `refs` or a `query`"));
    }
    wanted.check()?;
    Ok(ChannelRequest::Documents(wanted))
}

fn read_calls(calls: Vec<ToolCall>) -> Result<ChannelRequest, CallError> {
    if calls.len() > MAX_CALLS_PER_LINE {
        let message = format!("at most {MAX_CALLS_PER_LINE} calls may be made at once");
        return Err(CallError::new(Code::TOO_LARGE, message));
    }
    let checked: Result<_, _> = calls.into_iter().map(ToolCall::check).collect();
    checked.map(ChannelRequest::Calls)
}

fn read_sleep(seconds: f64) -> Result<ChannelRequest, CallError> {
    if !(0.0..=MAX_RUN_SECONDS).contains(&seconds) {
        let message = format!("a sleep must last from 0 to {MAX_RUN_SECONDS} seconds");
        return Err(malformed(&message));
    }
    Ok(ChannelRequest::Sleep(Duration::from_secs_f64(seconds)))
}

fn read_memory(fields: MemoryFields) -> Result<ChannelRequest, CallError> {
    let request = match (fields.get, fields.set, fields.delete, fields.value) {
        (Some(key), None, None, None) => MemoryRequest::Get { key },
        (None, None, Some(key), None) => MemoryRequest::Delete { key },
        (None, Some(key), None, Some(value)) => MemoryRequest::Set {
            key,
            value,
            expires_in_seconds: fields.expires_in_seconds,
        },
        _ => {
            let expected = "expected a `memory` with `get`, `delete`, or `set` and a `value`";
            return Err(malformed(expected));
        }
    };
    Ok(ChannelRequest::Memory(request))
}

fn malformed(message: &str) -> CallError {
    CallError::new(Code::MALFORMED, message)
}

pub fn line_too_long_error() -> CallError {
    let message = format!(
        "a line may have {MAX_LINE_BYTES} bytes, or {} MiB of JSON as a checkpoint or as calls",
        MAX_CHECKPOINT_BYTES / MIB
    );
    CallError::new(Code::TOO_LARGE, message)
}

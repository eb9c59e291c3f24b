//! The messages that a tool may write to its file descriptor 3, one JSON object per line.

use serde::{Deserialize, Deserializer};
use toolbus_schemas::artifact::{Progress, Source};
use toolbus_schemas::bridge::{DocumentContext, MAX_CHECKPOINT_BYTES};
use toolbus_schemas::limits::MIB;
use toolbus_schemas::{CallError, Code, Json, Name, excerpt};

/// The limit on every line except a checkpoint.
pub const MAX_LINE_BYTES: usize = 16 * 1024;

pub enum ChannelMessage {
    Progress(Progress),
    Source(Source),
    Request(ChannelRequest),
}

/// Something that the tool asks its worker to do.
pub enum ChannelRequest {
    Checkpoint(CheckpointRequest),
    Documents(DocumentContext),
}

pub struct CheckpointRequest {
    pub state: Json,
    pub name: Option<Name>,
    pub expires_in_seconds: Option<f64>,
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
}

fn even_null<'a, D: Deserializer<'a>>(given: D) -> Result<Option<Json>, D::Error> {
    Json::deserialize(given).map(Some)
}

impl ChannelMessage {
    pub fn read(bytes: &[u8]) -> Result<Self, CallError> {
        let is_long = bytes.len() > MAX_LINE_BYTES;
        let fields = match serde_json::from_slice::<MessageFields>(bytes) {
            Ok(fields) if fields.checkpoint.is_some() || !is_long => fields,
            Err(error) if !is_long => {
                return Err(CallError::new(
                    Code::MALFORMED,
                    excerpt(&error.to_string(), 200),
                ));
            }
            _ => return Err(line_too_long_error()),
        };
        let MessageFields {
            name,
            expires_in_seconds,
            message,
            ..
        } = fields;
        Ok(
            match (
                fields.progress,
                fields.source,
                fields.checkpoint,
                fields.document,
            ) {
                (Some(progress @ 0.0..=100.0), None, None, None) => {
                    Self::Progress(Progress { progress, message })
                }
                (None, Some(source), None, None) => Self::Source(Source {
                    sha256: None,
                    ..source
                }),
                (None, None, Some(state), None) => {
                    Self::Request(ChannelRequest::Checkpoint(CheckpointRequest {
                        state,
                        name,
                        expires_in_seconds,
                    }))
                }
                (None, None, None, Some(wanted)) if !wanted.is_empty() => wanted
                    .check()
                    .map(|()| Self::Request(ChannelRequest::Documents(wanted)))?,
                _ => {
                    let expected = "expected a `progress` from 0 to 100, a `checkpoint`, a \
                        `source`, or a `document` with `refs` or a `query`";
                    return Err(CallError::new(Code::MALFORMED, expected));
                }
            },
        )
    }
}

pub fn line_too_long_error() -> CallError {
    let message = format!(
        "a line may have {MAX_LINE_BYTES} bytes, or {} MiB of JSON as a checkpoint",
        MAX_CHECKPOINT_BYTES / MIB
    );
    CallError::new(Code::TOO_LARGE, message)
}

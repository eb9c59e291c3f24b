//! A tool's descriptor 3: JSON lines, each answered with one.

use std::time::Duration;

use serde::{Deserialize, Deserializer};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::block_in_place;
use toolbus_schemas::artifact::{Progress, Source};
use toolbus_schemas::bridge::{CHECKPOINT_BYTES, DocumentContext};
use toolbus_schemas::limits::MIB;
use toolbus_schemas::{CallError, Code, Json, Name, excerpt};

use super::Job;

/// Of any line but a checkpoint's.
const LINE_BYTES: usize = 16 * 1024;
const MOST_SOURCES: usize = 100;
const LINES_PER_PAUSE: u64 = 100;
const PAUSE: Duration = Duration::from_millis(10);

pub struct Checkpoint {
    pub state: Json,
    pub name: Option<Name>,
    pub expires_in_seconds: Option<f64>,
}

/// What only a worker can do for a tool.
pub enum Want {
    Checkpoint(Checkpoint),
    Documents(DocumentContext),
}

/// With where its answer goes, which holds the documents if it asked for any.
pub type Errand = (Want, oneshot::Sender<Result<Option<Json>, CallError>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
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

/// Ends when the tool's end closes.
pub(super) async fn listen(mut channel: UnixStream, job: &Job<'_>, sources: &mut Vec<Source>) {
    let (from_tool, mut to_tool) = channel.split();
    let (mut from_tool, mut line, mut is_too_long) = (BufReader::new(from_tool), Vec::new(), false);
    let mut lines = 0_u64;
    while let Ok(1..) = (&mut from_tool).take(CHECKPOINT_BYTES as u64).read_until(b'\n', &mut line).await {
        if line.len() == CHECKPOINT_BYTES && !line.ends_with(b"\n") {
            is_too_long = true;
        } else {
            let taken =
                if std::mem::take(&mut is_too_long) { Err(too_long()) } else { take(&line, job, sources).await };
            let answer = match taken {
                Ok(Some(documents)) => {
                    let _ = to_tool
                        .write_all(format!("{{\"ok\":true,\"documents\":{}}}\n", documents.as_str()).as_bytes())
                        .await;
                    None
                }
                Ok(None) => Some(json!({"ok": true})),
                Err(error) => Some(json!({"ok": false, "error": error.message, "code": error.code})),
            };
            // A tool that never reads these answers is not held up by them.
            let _ = answer.map(|answer| rustix::io::write(to_tool.as_ref(), format!("{answer}\n").as_bytes()));
        }
        // Reading costs the worker, and no limit of the tool's.
        lines += 1;
        if lines.is_multiple_of(LINES_PER_PAUSE) || line.len() > LINE_BYTES {
            tokio::time::sleep(PAUSE).await;
        }
        line.clear();
    }
}

async fn take(line: &[u8], job: &Job<'_>, sources: &mut Vec<Source>) -> Result<Option<Json>, CallError> {
    let (is_long, read) = (line.len() > LINE_BYTES, || serde_json::from_slice::<Line>(line));
    let line = match if is_long { block_in_place(read) } else { read() } {
        Ok(line) if line.checkpoint.is_some() || !is_long => line,
        Err(error) if !is_long => return Err(CallError::new(Code::MALFORMED, excerpt(&error.to_string(), 200))),
        _ => return Err(too_long()),
    };
    let Line { name, expires_in_seconds, message, .. } = line;
    let want = match (line.progress, line.source, line.checkpoint, line.document) {
        (Some(progress @ 0.0..=100.0), None, None, None) => {
            job.progress.send_replace(Some(Progress { progress, message }));
            return Ok(None);
        }
        (None, Some(source), None, None) if sources.contains(&source) => return Ok(None),
        (None, Some(source), None, None) if sources.len() < MOST_SOURCES => {
            sources.push(Source { sha256: None, ..source });
            return Ok(None);
        }
        (None, None, Some(state), None) => Want::Checkpoint(Checkpoint { state, name, expires_in_seconds }),
        (None, None, None, Some(wanted)) if !wanted.is_empty() => wanted.check().map(|()| Want::Documents(wanted))?,
        _ => {
            let expected = format!(
                "expected a `progress` from 0 to 100, a `checkpoint`, a `document` with `refs` or a `query`, or one of at most {MOST_SOURCES} of `source`"
            );
            return Err(CallError::new(Code::MALFORMED, expected));
        }
    };
    let Some(errands) = &job.errands else {
        let none = CallError::new(Code::DOCUMENT_NOT_FOUND, "there is no document bridge outside a worker");
        return if let Want::Checkpoint(_) = want { Ok(None) } else { Err(none) };
    };
    let (sender, answer) = oneshot::channel();
    let _ = errands.send((want, sender)).await;
    answer.await.unwrap_or_else(|_| Err(CallError::new(Code::CHECKPOINT_NOT_SAVED, "the attempt is over")))
}

fn too_long() -> CallError {
    let message =
        format!("a line may have {LINE_BYTES} bytes, or {} MiB of JSON as a checkpoint", CHECKPOINT_BYTES / MIB);
    CallError::new(Code::TOO_LARGE, message)
}

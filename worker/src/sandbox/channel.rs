//! Serves a tool's descriptor 3, on which each line of JSON is answered with another.

use std::time::Duration;

use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::oneshot;
use tokio::task::block_in_place;
use toolbus_core::channel::{ChannelMessage, ChannelRequest, MAX_LINE_BYTES, line_too_long_error};
use toolbus_schemas::artifact::Source;
use toolbus_schemas::bridge::MAX_CHECKPOINT_BYTES;
use toolbus_schemas::{CallError, Code, Json};

use super::Job;

const MAX_SOURCES: usize = 100;
const LINES_PER_PAUSE: u64 = 100;
const THROTTLE_PAUSE: Duration = Duration::from_millis(10);

/// A tool's request, and the sender for its answer. That is the whole line, unless it only
/// says that the request was met.
pub type ToolRequest = (
    ChannelRequest,
    oneshot::Sender<Result<Option<Json>, CallError>>,
);

/// Serves the channel until the tool's end closes.
pub(super) async fn listen(mut channel: UnixStream, job: &Job<'_>, sources: &mut Vec<Source>) {
    let (from_tool, mut to_tool) = channel.split();
    let mut from_tool = BufReader::new(from_tool);
    let mut line = Vec::new();
    let mut is_too_long = false;
    let mut lines = 0_u64;
    while let Ok(1..) = (&mut from_tool)
        .take(MAX_CHECKPOINT_BYTES as u64)
        .read_until(b'\n', &mut line)
        .await
    {
        if line.len() == MAX_CHECKPOINT_BYTES && !line.ends_with(b"\n") {
            is_too_long = true;
        } else {
            let taken = if std::mem::take(&mut is_too_long) {
                Err(line_too_long_error())
            } else {
                handle_line(&line, job, sources).await
            };
            let has_content = matches!(taken, Ok(Some(_)));
            let answer = answer_line(taken);
            if has_content {
                let _ = to_tool.write_all(answer.as_bytes()).await;
            } else {
                // A tool that never reads these answers is not held up by them.
                let _ = rustix::io::write(to_tool.as_ref(), answer.as_bytes());
            }
        }
        // Reading uses the worker's CPU, which none of the tool's limits covers, so a flood is
        // throttled.
        lines += 1;
        if lines.is_multiple_of(LINES_PER_PAUSE) || line.len() > MAX_LINE_BYTES {
            tokio::time::sleep(THROTTLE_PAUSE).await;
        }
        line.clear();
    }
}

pub(super) fn answer_line(handled: Result<Option<Json>, CallError>) -> String {
    match handled {
        // A result is kept as its tool wrote it, and a line break in JSON is only white space.
        Ok(Some(answer)) => answer.as_str().replace(['\n', '\r'], " ") + "\n",
        Ok(None) => format!("{}\n", json!({"ok": true})),
        Err(error) => {
            let answer = json!({"ok": false, "error": error.message, "code": error.code});
            format!("{answer}\n")
        }
    }
}

/// Acts on one line, and returns its answer if that has any content.
pub(super) async fn handle_line(
    line: &[u8],
    job: &Job<'_>,
    sources: &mut Vec<Source>,
) -> Result<Option<Json>, CallError> {
    let read = || ChannelMessage::read(line);
    let want = match if line.len() > MAX_LINE_BYTES {
        block_in_place(read)
    } else {
        read()
    }? {
        ChannelMessage::Progress(progress) => {
            job.progress.send_replace(Some(progress));
            return Ok(None);
        }
        ChannelMessage::Source(source) if sources.contains(&source) => return Ok(None),
        ChannelMessage::Source(source) if sources.len() < MAX_SOURCES => {
            sources.push(source);
            return Ok(None);
        }
        ChannelMessage::Source(_) => {
            return Err(CallError::new(
                Code::MALFORMED,
                format!("a call may have at most {MAX_SOURCES} of `source`"),
            ));
        }
        ChannelMessage::Request(want) => want,
    };
    let Some(tool_requests) = &job.tool_requests else {
        return match want {
            ChannelRequest::Checkpoint(_) | ChannelRequest::Sleep(_) => Ok(None),
            ChannelRequest::Documents(_) => Err(CallError::new(
                Code::DOCUMENT_NOT_FOUND,
                "there is no document bridge outside a worker",
            )),
            ChannelRequest::Call(_) | ChannelRequest::Calls(_) | ChannelRequest::Memory(_) => {
                let message = "there are no other tools and no memory outside a worker: test this \
                    with a fake context, or call it in `toolbus dev`";
                Err(CallError::new(Code::NOT_FOUND, message))
            }
        };
    };
    let (sender, answer) = oneshot::channel();
    let _ = tool_requests.send((want, sender)).await;
    answer.await.unwrap_or_else(|_| {
        Err(CallError::new(
            Code::CHECKPOINT_NOT_SAVED,
            "the attempt is over",
        ))
    })
}

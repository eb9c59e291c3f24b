//! A tool's descriptor 3: JSON lines, each answered with one.

use std::time::Duration;

use serde::Deserialize;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::sync::watch;
use toolbus_schemas::artifact::{Progress, Source};
use toolbus_schemas::excerpt;

const LINE_BYTES: u64 = 16 * 1024;
const MOST_SOURCES: usize = 100;
const LINES_PER_PAUSE: u64 = 100;
const PAUSE: Duration = Duration::from_millis(10);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Line {
    progress: Option<f64>,
    message: Option<String>,
    source: Option<Source>,
}

/// Ends when the tool's end closes.
pub(super) async fn listen(
    mut channel: UnixStream,
    progress: &watch::Sender<Option<Progress>>,
    sources: &mut Vec<Source>,
) {
    let (from_tool, to_tool) = channel.split();
    let (mut from_tool, mut line, mut is_too_long) = (BufReader::new(from_tool), Vec::new(), false);
    let mut lines = 0_u64;
    while let Ok(1..) = (&mut from_tool).take(LINE_BYTES).read_until(b'\n', &mut line).await {
        if line.len() as u64 == LINE_BYTES && !line.ends_with(b"\n") {
            is_too_long = true;
        } else {
            let taken = match std::mem::take(&mut is_too_long) {
                true => Err(format!("a line may have {LINE_BYTES} bytes")),
                false => take(&line, progress, sources),
            };
            let answer = taken.map_or_else(|error| json!({"ok": false, "error": error}), |()| json!({"ok": true}));
            // A tool that never reads its answers is not held up by them.
            let _ = rustix::io::write(to_tool.as_ref(), format!("{answer}\n").as_bytes());
        }
        line.clear();
        // Reading costs the worker, and no limit of the tool's.
        lines += 1;
        if lines.is_multiple_of(LINES_PER_PAUSE) {
            tokio::time::sleep(PAUSE).await;
        }
    }
}

fn take(line: &[u8], latest: &watch::Sender<Option<Progress>>, sources: &mut Vec<Source>) -> Result<(), String> {
    match serde_json::from_slice(line).map_err(|error| excerpt(&error.to_string(), 200).into_owned())? {
        Line { progress: Some(progress @ 0.0..=100.0), message, source: None } => {
            latest.send_replace(Some(Progress { progress, message }));
        }
        Line { progress: None, message: None, source: Some(source) } if sources.contains(&source) => {}
        Line { progress: None, message: None, source: Some(source) } if sources.len() < MOST_SOURCES => {
            sources.push(source)
        }
        Line { .. } => {
            return Err(format!("expected a `progress` from 0 to 100, or one of at most {MOST_SOURCES} of `source`"));
        }
    }
    Ok(())
}

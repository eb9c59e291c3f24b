//! The frames that a worker and a resident function's process exchange on its stdin and stdout.
//!
//! A frame is the line `KIND NUMBER LENGTH...`, followed by one part of each length. The number is
//! the call's. The worker sends `call` with the context and the parameters, `answer` and `cancel`.

use std::fmt::Write;
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use toolbus_sandbox_runner::protocol::{OutFile, STDERR_TAIL_BYTES};
use toolbus_schemas::bridge::MAX_CHECKPOINT_BYTES;
use toolbus_schemas::limits::MAX_ARTIFACT_BYTES;

const MAX_HEADER_BYTES: u64 = 128;
const MAX_FILE_NAME_BYTES: u64 = 255;
const MAX_SUMMARY_BYTES: u64 = 128;
/// A part over its limit is skipped, unless it is even longer than this.
const MAX_SKIPPED_BYTES: u64 = 4 << 30;

/// The start of a frame from the process. That runs the tool's code, so none of this is trusted.
#[derive(Debug, PartialEq)]
pub(super) struct Header {
    /// `ready`, which follows the import, or one of the kinds of [`CallEvent`].
    pub kind: String,
    /// For `ready`, this is 1 if the function is `async`.
    pub number: u64,
    lengths: Vec<u64>,
}

/// In each variant, `None` stands for a part that was over its limit, and was skipped.
#[derive(Debug, PartialEq)]
pub(super) enum CallEvent {
    Log(Vec<u8>),
    /// A line such as a forked tool writes to its descriptor 3.
    Ask(Option<Vec<u8>>),
    File(Option<OutFile>),
    End(CallEnd),
}

#[derive(Debug, PartialEq)]
pub(super) struct CallEnd {
    pub exit_code: i32,
    pub cpu: Duration,
    pub memory_peak_bytes: u64,
    pub result: Option<Vec<u8>>,
    pub log: Vec<u8>,
}

pub(super) fn encode(kind: &str, number: u64, parts: &[&[u8]]) -> Vec<u8> {
    let mut header = format!("{kind} {number}");
    for part in parts {
        let _ = write!(header, " {}", part.len());
    }
    header.push('\n');
    [&[header.as_bytes()], parts].concat().concat()
}

impl Header {
    /// Returns `None` at the end of the stream, or at anything that is no header.
    pub(super) async fn read(stream: &mut (impl AsyncBufRead + Unpin)) -> Option<Self> {
        let mut line = String::new();
        stream
            .take(MAX_HEADER_BYTES)
            .read_line(&mut line)
            .await
            .ok()?;
        let mut words = line.strip_suffix('\n')?.split(' ');
        let length = |word: &str| {
            word.parse()
                .ok()
                .filter(|bytes| *bytes <= MAX_SKIPPED_BYTES)
        };
        Some(Self {
            kind: words.next()?.to_owned(),
            number: words.next()?.parse().ok()?,
            lengths: words.map(length).collect::<Option<_>>()?,
        })
    }

    pub(super) fn body_bytes(&self) -> u64 {
        self.lengths.iter().sum()
    }

    /// Reads the rest of a call's frame. A file may have `max_file_bytes`.
    pub(super) async fn read_event(
        &self,
        stream: &mut (impl AsyncBufRead + Unpin),
        max_file_bytes: u64,
    ) -> Option<CallEvent> {
        let max_log = STDERR_TAIL_BYTES as u64;
        Some(match (self.kind.as_str(), &self.lengths[..]) {
            ("log", &[text]) => CallEvent::Log(read_part(stream, text, max_log).await??),
            ("ask", &[line]) => {
                CallEvent::Ask(read_part(stream, line, MAX_CHECKPOINT_BYTES as u64).await?)
            }
            ("file", &[name, content]) => {
                let name = read_part(stream, name, MAX_FILE_NAME_BYTES).await?;
                let content = read_part(stream, content, max_file_bytes).await?;
                CallEvent::File(name.zip(content).map(|(name, content)| OutFile {
                    name: String::from_utf8_lossy(&name).into_owned(),
                    content,
                }))
            }
            ("end", &[summary, result, log]) => {
                let summary = read_part(stream, summary, MAX_SUMMARY_BYTES).await??;
                let (exit_code, cpu_micros, memory_peak_bytes) =
                    serde_json::from_slice(&summary).ok()?;
                CallEvent::End(CallEnd {
                    exit_code,
                    cpu: Duration::from_micros(cpu_micros),
                    memory_peak_bytes,
                    result: read_part(stream, result, MAX_ARTIFACT_BYTES as u64).await?,
                    log: read_part(stream, log, max_log).await??,
                })
            }
            _ => return None,
        })
    }
}

/// The outer `None` means that the stream has ended, and the inner one that the part was too long.
async fn read_part(
    stream: &mut (impl AsyncBufRead + Unpin),
    length: u64,
    max_length: u64,
) -> Option<Option<Vec<u8>>> {
    let mut part = stream.take(length);
    if length > max_length {
        let skipped = tokio::io::copy_buf(&mut part, &mut tokio::io::sink()).await;
        return (skipped.ok()? == length).then_some(None);
    }
    let mut bytes = vec![0; length as usize];
    part.read_exact(&mut bytes).await.ok()?;
    Some(Some(bytes))
}

#[cfg(test)]
mod tests {
    use super::*;

    async fn read(stream: &mut &[u8]) -> Option<(u64, CallEvent)> {
        let header = Header::read(stream).await?;
        Some((header.number, header.read_event(stream, 4).await?))
    }

    #[tokio::test]
    async fn parts_keep_their_bytes_and_no_cut_frame_is_read() {
        let mut random = fastrand::Rng::with_seed(1);
        for number in 0..200 {
            let mut bytes = || {
                let length = random.usize(..40);
                Vec::from_iter((0..length).map(|_| *random.choice(b"\n 1a\0\xff").unwrap()))
            };
            let (result, log) = (bytes(), bytes());
            let frame = encode("end", number, &[b"[64,5,7]", &result, &log]);
            let expected = CallEvent::End(CallEnd {
                exit_code: 64,
                cpu: Duration::from_micros(5),
                memory_peak_bytes: 7,
                result: Some(result),
                log,
            });
            assert_eq!(read(&mut &frame[..]).await, Some((number, expected)));
            let cut = &frame[..random.usize(..frame.len())];
            assert_eq!(read(&mut { cut }).await, None);
        }
    }

    #[tokio::test]
    async fn a_part_over_its_limit_is_skipped_and_the_next_frame_is_read() {
        let frames = [
            encode("file", 1, &[b"name", b"too long"]),
            encode("log", 2, &[b"text"]),
        ];
        let stream = &mut &frames.concat()[..];
        assert_eq!(read(stream).await, Some((1, CallEvent::File(None))));
        assert_eq!(
            read(stream).await,
            Some((2, CallEvent::Log(b"text".into())))
        );
    }
}

//! Bodies: encodes a request's with its files, and reads a reply's within the call's bound.

use std::io::Read;

use flate2::read::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use reqwest::Response;
use toolbus_backplane::outside::{self, Trouble};
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::{ARTIFACT_BYTES, INPUT_BYTES, MIB};
use toolbus_schemas::network::HostRule;
use toolbus_schemas::upstream::{Outgoing, Payload, Reply};
use toolbus_schemas::{CallError, Code, Json, excerpt};

use super::{Exchange, Stop, rejected};
use crate::run::artifacts;
use crate::sandbox::Scrubber;

pub(super) const QUICK_BYTES: usize = 256 * 1024;
/// What each value of JSON counts for beside its text, since it takes far more room once it is parsed.
const PART_BYTES: usize = 16;
const BINARY: &str = "application/octet-stream";

impl Exchange<'_> {
    /// The media type and the bytes.
    pub(super) async fn encode(&self, request: &Outgoing) -> Result<Option<(String, Vec<u8>)>, CallError> {
        Ok(Some(match request.payload()? {
            None => return Ok(None),
            Some(Payload::Bytes { media_type, bytes }) => (media_type.to_owned(), bytes),
            Some(Payload::Raw(value)) => {
                self.file(value).await?.unwrap_or_else(|| ("text/plain; charset=utf-8".to_owned(), value.text().into()))
            }
            Some(Payload::Multipart(parts)) => {
                let (boundary, mut body) = (uuid::Uuid::new_v4().simple().to_string(), Vec::new());
                for (name, value) in parts {
                    let (about, content) = match self.file(value).await? {
                        Some((media_type, content)) => {
                            let file_name =
                                if let Tree::String(file_name) = value.get("name") { file_name } else { name };
                            (format!("; filename=\"{}\"\r\nContent-Type: {media_type}", quoted(file_name)), content)
                        }
                        None if matches!(value, Tree::Object(_)) => {
                            ("\r\nContent-Type: application/json".to_owned(), value.text().into())
                        }
                        None => (String::new(), value.text().into()),
                    };
                    let head = format!(
                        "--{boundary}\r\nContent-Disposition: form-data; name=\"{}\"{about}\r\n\r\n",
                        quoted(name)
                    );
                    body.extend([head.as_bytes(), &content, b"\r\n"].concat());
                    if body.len() > INPUT_BYTES {
                        return Err(CallError::at(
                            Code::TOO_LARGE,
                            "parameters",
                            format!("make a body of over {} MiB", INPUT_BYTES / MIB),
                        ));
                    }
                }
                body.extend(format!("--{boundary}--\r\n").bytes());
                (format!("multipart/form-data; boundary={boundary}"), body)
            }
        }))
    }

    async fn file(&self, value: &Tree) -> Result<Option<(String, Vec<u8>)>, CallError> {
        let Tree::String(id) = value.get("$artifact") else { return Ok(None) };
        artifacts::read(self.worker, &self.input.execution.tenant_id, id).await.map(Some)
    }

    pub(super) async fn read(&mut self, response: Response, target: &HostRule) -> Result<Reply, Stop> {
        let (status, mut headers) = (response.status().as_u16(), Tree::object([]));
        for name in response.headers().keys() {
            let values: Vec<_> = response
                .headers()
                .get_all(name)
                .iter()
                .map(|value| String::from_utf8_lossy(value.as_bytes()))
                .collect();
            headers.set(name.as_str(), Tree::String(values.join(", ")));
        }
        let header =
            |name| if let Tree::String(text) = headers.get(name) { text.to_lowercase() } else { String::new() };
        let (encoding, content_type, most) = (header("content-encoding"), header("content-type"), self.bytes_left);
        let bytes = outside::read(response, most).await.and_then(|bytes| unpack(&encoding, bytes, most));
        let too_large =
            |trouble| if let Trouble::TooLarge(_) = trouble { Trouble::TooLarge(ARTIFACT_BYTES) } else { trouble };
        let bytes = bytes.map_err(|trouble| self.stop(too_large(trouble), target))?;
        self.bytes_left -= bytes.len();
        let body = match self.computing(|| decode(&content_type, &bytes)) {
            _ if bytes.is_empty() => Tree::Null,
            Some((text, true)) => self.parse(text).map_err(rejected)?,
            Some((text, false)) => Tree::String(text),
            None if (200..300).contains(&status) => self.keep(&content_type, bytes).await.map_err(rejected)?,
            None => Tree::Null,
        };
        Ok(Reply { status, headers, body })
    }

    fn parse(&mut self, text: String) -> Result<Tree, CallError> {
        let Ok(json) = self.computing(|| text.parse::<Json>()) else { return Ok(Tree::String(text)) };
        let too_large =
            |why: String| CallError::new(Code::TOO_LARGE, format!("the API's reply {why}")).with("side", "result");
        let parts = self.computing(|| text.bytes().filter(|byte| b",[{".contains(byte)).count());
        self.bytes_left = self
            .bytes_left
            .checked_sub(parts * PART_BYTES)
            .ok_or_else(|| too_large("has too many parts".to_owned()))?;
        self.computing(|| json.lenient_tree()).map_err(|error| too_large(format!("cannot be read: {error}")))
    }

    /// Gives the artifact's reference.
    async fn keep(&mut self, content_type: &str, bytes: Vec<u8>) -> Result<Tree, CallError> {
        let media_type = content_type
            .split(';')
            .next()
            .filter(|kind| kind.contains('/') && kind.is_ascii() && kind.len() < 128)
            .unwrap_or(BINARY);
        let known = mime_guess::get_mime_extensions_str(media_type).unwrap_or_default();
        let extension =
            known.iter().find(|known| media_type.ends_with(*known)).or(known.first().filter(|_| known.len() <= 4));
        let content = match Scrubber::of(&self.lent) {
            Some(mut scrubber) => self.computing(|| scrubber.whole(&bytes)),
            None => bytes,
        };
        let name = format!("reply.{}", extension.unwrap_or(&"bin"));
        let artifact =
            artifacts::put(self.worker, &self.input.execution.tenant_id, (name, media_type), content).await?;
        let reference = Tree::from(&serde_json::json!(artifact));
        self.artifacts.push(artifact);
        Ok(reference)
    }
}

/// As browsers write a name in a part's head.
fn quoted(name: &str) -> String {
    excerpt(name, 255).replace('"', "%22").replace('\r', "%0D").replace('\n', "%0A")
}

fn unpack(encoding: &str, bytes: Vec<u8>, most: usize) -> Result<Vec<u8>, Trouble> {
    let packed: Box<dyn Read> = match (encoding, bytes.first()) {
        ("" | "identity", _) | (_, None) => return Ok(bytes),
        ("gzip" | "x-gzip", _) => Box::new(MultiGzDecoder::new(&bytes[..])),
        ("deflate", Some(0x78)) => Box::new(ZlibDecoder::new(&bytes[..])),
        // Some servers leave out the wrapping.
        ("deflate", _) => Box::new(DeflateDecoder::new(&bytes[..])),
        _ => return Err(Trouble::Broken("its answer has an encoding that was not asked for".to_owned())),
    };
    let mut plain = Vec::new();
    let read = tokio::task::block_in_place(|| packed.take(most as u64 + 1).read_to_end(&mut plain));
    read.map_err(|error| Trouble::Broken(format!("its answer cannot be unpacked: {error}")))?;
    if plain.len() > most { Err(Trouble::TooLarge(most)) } else { Ok(plain) }
}

/// The text, and whether it may be JSON. `None` for a file.
fn decode(content_type: &str, bytes: &[u8]) -> Option<(String, bool)> {
    let is_said_to_be = |kinds: &[&str]| {
        kinds.iter().any(|kind| {
            content_type.split(';').next().is_some_and(|own| own.trim().starts_with(kind) || own.trim().ends_with(kind))
        })
    };
    let is_text = is_said_to_be(&["text/", "json", "+xml", "/xml", "yaml", "javascript", "urlencoded"]);
    let text = match std::str::from_utf8(bytes) {
        _ if is_said_to_be(&["image/", "audio/", "video/", "pdf", BINARY]) => return None,
        Ok(text) if is_text || !text.contains('\0') => text.trim_start_matches('\u{feff}').to_owned(),
        Err(_) if content_type.contains("8859-1") => bytes.iter().copied().map(char::from).collect(),
        Err(_) if is_text => String::from_utf8_lossy(bytes).into_owned(),
        _ => return None,
    };
    // Servers often label JSON as plain text, or not at all.
    let may_be_json = is_said_to_be(&["json"]) || text.trim_start().starts_with(['{', '[']);
    Some((text, may_be_json))
}

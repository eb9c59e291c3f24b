//! Encodes a request's body with its files, and reads a reply's body within the call's size limit.

use std::borrow::Cow;
use std::io::Read;

use flate2::read::{DeflateDecoder, MultiGzDecoder, ZlibDecoder};
use reqwest::Response;
use reqwest::header::{HeaderMap, HeaderValue};
use toolbus_core::http_tool::{
    BodyFormat, DecodedBody, OutgoingRequest, Part, Payload, Reply, UnreadableJson,
};
use toolbus_infra::artifacts::ArtifactOrigin;
use toolbus_infra::egress::{self, EgressError};
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::{MAX_ARTIFACT_BYTES, MAX_INPUT_BYTES, MIB};
use toolbus_schemas::network::HostRule;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, excerpt};

use super::{ApiCall, CallFailure, rejected};
use crate::attempt::artifacts;
use crate::sandbox::Scrubber;

impl ApiCall<'_> {
    /// Returns the media type and the bytes of the request's body, if it has one.
    pub(super) async fn encode_body(
        &self,
        request: &OutgoingRequest,
    ) -> Result<Option<(String, Vec<u8>)>, CallError> {
        Ok(Some(match request.payload()? {
            None => return Ok(None),
            Some(Payload::Bytes { media_type, bytes }) => (media_type.to_owned(), bytes),
            Some(Payload::Raw(value)) => self
                .read_artifact(value)
                .await?
                .unwrap_or_else(|| ("text/plain; charset=utf-8".to_owned(), value.text().into())),
            Some(Payload::Multipart(parts)) => {
                let boundary = uuid::Uuid::new_v4().simple().to_string();
                let mut body = Vec::new();
                for Part {
                    name,
                    value,
                    media_type,
                } in parts
                {
                    let (part_headers, content) =
                        match (self.read_artifact(&value).await?, media_type) {
                            (Some((own_type, content)), media_type) => {
                                let file_name = quoted(value.get("name").as_str().unwrap_or(&name));
                                let media_type = media_type.unwrap_or(own_type);
                                (
                                    format!(
                                        "; filename=\"{file_name}\"\r\nContent-Type: {media_type}"
                                    ),
                                    content,
                                )
                            }
                            (None, Some(media_type)) => (
                                format!("\r\nContent-Type: {media_type}"),
                                value.text().into(),
                            ),
                            (None, None) => (String::new(), value.text().into()),
                        };
                    let head = format!(
                        "--{boundary}\r\nContent-Disposition: form-data; \
                         name=\"{}\"{part_headers}\r\n\r\n",
                        quoted(&name)
                    );
                    body.extend([head.as_bytes(), &content, b"\r\n"].concat());
                    if body.len() > MAX_INPUT_BYTES {
                        return Err(CallError::for_field(
                            Code::TOO_LARGE,
                            "parameters",
                            format!("make a body of over {} MiB", MAX_INPUT_BYTES / MIB),
                        ));
                    }
                }
                body.extend(format!("--{boundary}--\r\n").bytes());
                (format!("multipart/form-data; boundary={boundary}"), body)
            }
        }))
    }

    async fn read_artifact(&self, value: &Tree) -> Result<Option<(String, Vec<u8>)>, CallError> {
        let Tree::String(id) = value.get("$artifact") else {
            return Ok(None);
        };
        artifacts::read(self.worker, self.input, id).await.map(Some)
    }

    pub(super) async fn read_reply(
        &mut self,
        response: Response,
        target: &HostRule,
    ) -> Result<Reply, CallFailure> {
        let status = response.status().as_u16();
        let headers = self.read_headers(response.headers());
        let header = |name| {
            headers
                .get(name)
                .as_str()
                .unwrap_or_default()
                .to_lowercase()
        };
        let encoding = header("content-encoding");
        let content_type = header("content-type");
        let max_bytes = self.bytes_left;
        let bytes = egress::read_body(response, max_bytes)
            .await
            .and_then(|bytes| decompress(&encoding, bytes, max_bytes));
        let too_large = |egress_error| {
            if let EgressError::TooLarge(_) = egress_error {
                EgressError::TooLarge(MAX_ARTIFACT_BYTES)
            } else {
                egress_error
            }
        };
        let bytes = bytes
            .map_err(|egress_error| self.failure_from_egress(too_large(egress_error), target))?;
        self.bytes_left -= bytes.len();
        self.reserve_parse_memory(JsonSize::of(&bytes)).await;
        let is_success = (200..300).contains(&status);
        let content = self.run_cpu_bound(|| {
            self.plan
                .decode_body(&content_type, &bytes, is_success, self.bytes_left)
        });
        let DecodedBody {
            body,
            format,
            extra_bytes,
            was_repaired,
        } = content.map_err(unreadable_reply)?;
        self.bytes_left -= extra_bytes;
        self.was_repaired |= was_repaired;
        self.format = format;
        let body = match format {
            BodyFormat::File if is_success => self
                .store_as_artifact(&content_type, bytes)
                .await
                .map_err(rejected)?,
            _ => body,
        };
        Ok(Reply {
            status,
            headers,
            body,
        })
    }

    fn read_headers(&mut self, received: &HeaderMap) -> Tree {
        let mut headers = Tree::object([]);
        for name in received.keys() {
            let values: Vec<_> = received
                .get_all(name)
                .iter()
                .map(HeaderValue::as_bytes)
                .collect();
            let bytes = values.join(&b", "[..]);
            let text = String::from_utf8_lossy(&bytes);
            self.has_broken_header |= matches!(text, Cow::Owned(_));
            headers.set(name.as_str(), text.as_ref().into());
        }
        headers
    }

    /// Stores a reply's body, and returns the artifact's reference.
    async fn store_as_artifact(
        &mut self,
        content_type: &str,
        bytes: Vec<u8>,
    ) -> Result<Tree, CallError> {
        let media_type = content_type
            .split(';')
            .next()
            .filter(|kind| kind.contains('/') && kind.is_ascii() && kind.len() < 128)
            .unwrap_or(artifacts::BINARY_MEDIA_TYPE);
        let known = mime_guess::get_mime_extensions_str(media_type).unwrap_or_default();
        let extension = known
            .iter()
            .find(|known| media_type.ends_with(*known))
            .or(known.first().filter(|_| known.len() <= 4));
        let content = match Scrubber::for_credentials(&self.credentials) {
            Some(mut scrubber) => {
                let scrubbed = self.run_cpu_bound(|| scrubber.scrub_all(&bytes));
                self.was_masked |= scrubbed != bytes;
                scrubbed
            }
            None => bytes,
        };
        let name = format!("reply.{}", extension.unwrap_or(&"bin"));
        let artifact = artifacts::put(
            self.worker,
            ArtifactOrigin::Result(self.input.execution, self.input.call),
            (name, media_type),
            content,
        )
        .await?;
        let reference = Tree::from(&serde_json::json!(artifact));
        self.artifacts.push(artifact);
        Ok(reference)
    }
}

fn unreadable_reply(why: UnreadableJson) -> CallFailure {
    rejected(
        CallError::new(Code::TOO_LARGE, format!("the API's reply {why}"))
            .with_detail("side", "result"),
    )
}

/// Escapes a name for a multipart header, as browsers do.
fn quoted(name: &str) -> String {
    excerpt(name, 255)
        .replace('"', "%22")
        .replace('\r', "%0D")
        .replace('\n', "%0A")
}

fn decompress(encoding: &str, bytes: Vec<u8>, max_bytes: usize) -> Result<Vec<u8>, EgressError> {
    let decoder: Box<dyn Read> = match (encoding, bytes.first()) {
        ("" | "identity", _) | (_, None) => return Ok(bytes),
        ("gzip" | "x-gzip", _) => Box::new(MultiGzDecoder::new(&bytes[..])),
        ("deflate", Some(0x78)) => Box::new(ZlibDecoder::new(&bytes[..])),
        // Some servers leave out the zlib wrapper.
        ("deflate", _) => Box::new(DeflateDecoder::new(&bytes[..])),
        _ => {
            return Err(EgressError::Interrupted(
                "its answer has an encoding that was not asked for".to_owned(),
            ));
        }
    };
    let mut plain = Vec::new();
    let read =
        tokio::task::block_in_place(|| decoder.take(max_bytes as u64 + 1).read_to_end(&mut plain));
    read.map_err(|error| {
        EgressError::Interrupted(format!("its answer cannot be unpacked: {error}"))
    })?;
    if plain.len() > max_bytes {
        Err(EgressError::TooLarge(max_bytes))
    } else {
        Ok(plain)
    }
}

//! Decodes the bytes of a reply into `body`. The `Content-Type` and the manifest decide the format:
//! nothing is guessed from the bytes, and no character is replaced.

use encoding_rs::{Encoding, UTF_8, UTF_16BE};
use toolbus_schemas::Json;
use toolbus_schemas::json::{Tree, TreeError};
use toolbus_schemas::manifest::Kind;

use super::ApiPlan;
use super::body_usage::BodyUsage;
use super::paging::PagingPlan;

/// The size charged for each JSON value in addition to its text, since it takes far more memory
/// once parsed.
const PARSED_VALUE_OVERHEAD_BYTES: usize = 16;
const JSON_LINES_SUBTYPES: [&str; 6] = [
    "ndjson",
    "x-ndjson",
    "jsonl",
    "x-jsonl",
    "jsonlines",
    "x-jsonlines",
];

/// What a body turned out to be.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BodyFormat {
    Empty,
    Json,
    Text,
    /// Text that is declared to be JSON, and is not.
    BrokenJson,
    /// Binary data, or text that is not valid in its declared encoding.
    File,
}

#[derive(Debug)]
pub struct DecodedBody {
    /// Null for a file.
    pub body: Tree,
    pub format: BodyFormat,
    /// The size charged for the parsed JSON, in addition to its text.
    pub extra_bytes: usize,
    /// Set if the JSON had an unpaired surrogate or a duplicate key.
    pub was_repaired: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum UnreadableJson {
    #[error("has too many parts")]
    TooManyParts,
    #[error(transparent)]
    Tree(#[from] TreeError),
}

/// A `Content-Type` in lower case.
struct MediaType<'a> {
    kind: &'a str,
    subtype: &'a str,
    charset: Option<&'a str>,
}

impl ApiPlan {
    /// Decodes a reply's body. `content_type` must be in lower case. `room` is the limit for
    /// [`DecodedBody::extra_bytes`].
    pub fn decode_body(
        &self,
        content_type: &str,
        bytes: &[u8],
        is_success: bool,
        room: usize,
    ) -> Result<DecodedBody, UnreadableJson> {
        let plain = |body, format| {
            Ok(DecodedBody {
                body,
                format,
                extra_bytes: 0,
                was_repaired: false,
            })
        };
        if bytes.is_empty() {
            return plain(Tree::Null, BodyFormat::Empty);
        }
        let media_type = MediaType::parse(content_type);
        let Some(text) = media_type.decode(bytes) else {
            return plain(Tree::Null, BodyFormat::File);
        };
        let is_lines = JSON_LINES_SUBTYPES.contains(&media_type.subtype);
        // Servers often label JSON as plain text, or not at all. A failure's body is only read for
        // its message.
        let is_expected = !is_success || self.expects_json();
        let is_unlabelled = content_type.is_empty() && text.trim_start().starts_with(['{', '[']);
        let json = match is_lines {
            true if self.expects_json() => list_of_lines(&text),
            false if media_type.is_json() || is_expected || is_unlabelled => text.parse().ok(),
            true | false => None,
        };
        match json {
            Some(json) => read_json(&json, room),
            None if media_type.is_json() => plain(Tree::String(text), BodyFormat::BrokenJson),
            None => plain(Tree::String(text), BodyFormat::Text),
        }
    }

    /// Whether the manifest reads inside the body, which implies that it is JSON whatever its
    /// `Content-Type`.
    fn expects_json(&self) -> bool {
        let conditions = [
            &self.next,
            &self.error_when,
            &self.credential_refused_when,
            &self.rate_limited_when,
        ];
        self.kind == Kind::Graphql
            || self.pager.as_ref().is_some_and(PagingPlan::expects_json)
            || self.result_body_usage.looks_inside()
            || !self.result_body_usage.takes_whole()
                && BodyUsage::of(conditions.into_iter().flatten()).looks_inside()
    }
}

/// Converts JSON Lines to an array. Returns `None` if any line is not one JSON value.
fn list_of_lines(text: &str) -> Option<Json> {
    let mut list = String::from("[");
    for (index, line) in text
        .lines()
        .filter(|line| !line.trim().is_empty())
        .enumerate()
    {
        serde_json::from_str::<serde::de::IgnoredAny>(line).ok()?;
        list.extend([if index > 0 { "," } else { "" }, line]);
    }
    list.push(']');
    list.parse().ok()
}

fn read_json(json: &Json, room: usize) -> Result<DecodedBody, UnreadableJson> {
    let extra_bytes = json
        .as_str()
        .bytes()
        .filter(|byte| b",[{".contains(byte))
        .count()
        * PARSED_VALUE_OVERHEAD_BYTES;
    if extra_bytes > room {
        return Err(UnreadableJson::TooManyParts);
    }
    let (body, was_repaired) = match json.tree() {
        Ok(body) => (body, false),
        Err(_) => (json.lenient_tree()?, true),
    };
    Ok(DecodedBody {
        body,
        format: BodyFormat::Json,
        extra_bytes,
        was_repaired,
    })
}

impl<'a> MediaType<'a> {
    fn parse(content_type: &'a str) -> Self {
        // A header that was sent twice is joined with a comma.
        let mut parts = content_type.split([';', ',']).map(str::trim);
        let (kind, subtype) = parts
            .next()
            .and_then(|essence| essence.split_once('/'))
            .unwrap_or_default();
        let charset = parts.find_map(|parameter| parameter.strip_prefix("charset="));
        Self {
            kind,
            subtype,
            charset: charset
                .map(|label| label.trim_matches('"'))
                .filter(|label| !label.is_empty()),
        }
    }

    fn is_json(&self) -> bool {
        // The second form is that of AWS, such as `x-amz-json-1.1`.
        let is_json = self.subtype.ends_with("json") || self.subtype.starts_with("x-amz-json");
        is_json && !JSON_LINES_SUBTYPES.contains(&self.subtype)
    }

    /// Decodes the bytes as text. Returns `None` if they must be treated as a file.
    fn decode(&self, bytes: &[u8]) -> Option<String> {
        if ["image", "audio", "video"].contains(&self.kind)
            || ["pdf", "octet-stream"].contains(&self.subtype)
        {
            return None;
        }
        let encoding = match self.charset {
            None => UTF_8,
            // With this label, the byte order mark decides the byte order.
            Some("utf-16") if bytes.starts_with(b"\xfe\xff") => UTF_16BE,
            Some(label) => Encoding::for_label(label.as_bytes())?,
        };
        let (text, had_errors) = encoding.decode_with_bom_removal(bytes);
        let is_declared_text = self.kind == "text"
            || ["json", "xml", "yaml", "javascript", "urlencoded"]
                .iter()
                .any(|end| self.subtype.ends_with(end));
        (!had_errors && (is_declared_text || !text.contains('\0'))).then(|| text.into_owned())
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::http_tool::testing::plan;
    use crate::testing::any_tree;

    fn read(result: &str, content_type: &str, bytes: &[u8]) -> DecodedBody {
        plan(json!({"result": result}))
            .decode_body(content_type, bytes, true, usize::MAX)
            .unwrap()
    }

    #[test]
    fn text_is_read_by_its_label_and_other_bytes_are_a_file() {
        let cases: [(&str, &[u8], Option<&str>); 12] = [
            (
                "text/plain; charset=shift_jis",
                b"\x93\xfa\x96\x7b",
                Some("日本"),
            ),
            (
                "text/csv; header=present; charset=\"windows-1252\"",
                b"\x80 5 \x93a\x94",
                Some("€ 5 “a”"),
            ),
            ("text/plain; charset=iso-8859-1", b"\xc3\xa9", Some("Ã©")),
            ("text/plain; charset=utf-16", b"\xff\xfea\0", Some("a")),
            ("text/plain; charset=utf-16", b"\xfe\xff\0a", Some("a")),
            ("text/plain", "\u{feff}é".as_bytes(), Some("é")),
            ("text/plain", b"caf\xe9", None),
            ("text/plain", b"\xff\xfea\0", None),
            ("text/plain; charset=shift_jis", b"\x93", None),
            ("text/plain; charset=no-such-thing", b"a", None),
            ("application/json", b"{\"a\": \"caf\xe9\"}", None),
            ("application/zip; charset=iso-8859-1", b"PK\x03\x04\0", None),
        ];
        for (content_type, bytes, expected) in cases {
            let content = read("body", content_type, bytes);
            assert_eq!(content.body.as_str(), expected, "{content_type}");
            assert_eq!(
                content.format == BodyFormat::File,
                expected.is_none(),
                "{content_type}"
            );
        }
    }

    #[test]
    fn the_declared_type_and_the_manifest_decide_what_is_json() {
        let one = "{\"a\":1}\n";
        let two = "{\"a\":1}\n{\"a\":2}\n";
        for (result, content_type, text, expected, format) in [
            (
                "body",
                "application/x-ndjson",
                one,
                json!(one),
                BodyFormat::Text,
            ),
            (
                "body",
                "application/x-ndjson",
                two,
                json!(two),
                BodyFormat::Text,
            ),
            (
                "lines(body)",
                "application/jsonl",
                one,
                json!(one),
                BodyFormat::Text,
            ),
            (
                "body[].a",
                "application/x-ndjson",
                one,
                json!([{"a": 1}]),
                BodyFormat::Json,
            ),
            (
                "body[].a",
                "application/x-ndjson",
                two,
                json!([{"a": 1}, {"a": 2}]),
                BodyFormat::Json,
            ),
            (
                "body[].a",
                "application/x-ndjson",
                "1,2\n",
                json!("1,2\n"),
                BodyFormat::Text,
            ),
            ("body", "text/plain", one, json!(one), BodyFormat::Text),
            (
                "body.a",
                "text/plain",
                one,
                json!({"a": 1}),
                BodyFormat::Json,
            ),
            ("body", "", one, json!({"a": 1}), BodyFormat::Json),
            (
                "body",
                "application/problem+json",
                one,
                json!({"a": 1}),
                BodyFormat::Json,
            ),
            (
                "body",
                "application/json",
                two,
                json!(two),
                BodyFormat::BrokenJson,
            ),
        ] {
            let content = read(result, content_type, text.as_bytes());
            assert_eq!(
                (content.body, content.format),
                ((&expected).into(), format),
                "{result} of {content_type}"
            );
        }
    }

    #[test]
    fn json_that_is_not_read_as_it_was_written_is_flagged() {
        for (text, expected) in [
            (r#"{"a": 1, "a": 2}"#, true),
            (r#""\ud83d""#, true),
            (r#""\ufffd""#, false),
        ] {
            assert_eq!(
                read("body", "application/json", text.as_bytes()).was_repaired,
                expected,
                "{text}"
            );
        }
    }

    fn any_encoding() -> impl Strategy<Value = &'static Encoding> {
        let labels = [
            "utf-8",
            "shift_jis",
            "euc-kr",
            "gb18030",
            "big5",
            "windows-1252",
            "iso-8859-2",
            "koi8-r",
        ];
        prop::sample::select(
            labels
                .map(|label| Encoding::for_label(label.as_bytes()).unwrap())
                .to_vec(),
        )
    }

    fn labelled(encoding: &'static Encoding) -> String {
        format!("text/plain; charset={}", encoding.name().to_lowercase())
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn json_keeps_every_digit_and_character(value in any_tree()) {
            let content = read("body", "application/json", value.to_json().as_str().as_bytes());
            prop_assert_eq!((content.body, content.was_repaired), (value, false));
        }

        #[test]
        fn json_lines_keep_every_value_however_many_there_are(
            values in prop::collection::vec(any_tree(), 1..4),
            ending in "\r?\n",
        ) {
            let text: String = values
                .iter()
                .map(|value| value.to_json().as_str().to_owned() + &ending)
                .collect();
            prop_assert_eq!(
                read("body[0]", "application/x-ndjson", text.as_bytes()).body,
                Tree::Array(values)
            );
            prop_assert_eq!(
                read("body", "application/x-ndjson", text.as_bytes()).body,
                Tree::String(text)
            );
        }

        #[test]
        fn text_in_a_declared_charset_arrives_as_it_was_written(
            text in "[ -~\r\n€éßłЖя日本語한글中文😀]{1,20}",
            encoding in any_encoding(),
        ) {
            let is_writable = |character: &char| !encoding.encode(&character.to_string()).2;
            let text: String = text.chars().filter(is_writable).chain(['.']).collect();
            let content = read("body", &labelled(encoding), &encoding.encode(&text).0);
            prop_assert_eq!(content.body, Tree::String(text));
        }

        #[test]
        fn any_bytes_are_text_with_nothing_replaced_or_else_a_file(
            bytes in prop::collection::vec(any::<u8>(), 1..6),
            encoding in any_encoding(),
        ) {
            let content = read("body", &labelled(encoding), &bytes);
            match content.body.as_str() {
                Some(text) => prop_assert!(!text.contains(char::REPLACEMENT_CHARACTER)),
                None => prop_assert_eq!(content.format, BodyFormat::File),
            }
        }
    }
}

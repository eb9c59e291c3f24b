//! Parses a manifest in the formats that people save it in, and reports errors with their line
//! numbers.

use std::borrow::Cow;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use toolbus_schemas::limits::MAX_MANIFEST_BYTES;
use toolbus_schemas::manifest::Manifest;
use toolbus_schemas::{CallError, Code, closest_match, excerpt};

use super::check::check;
use super::written;

/// Pairs of a YAML reader's message and the plainer message to show instead.
const MESSAGE_REWRITES: [(&str, &str); 4] = [
    (
        "expected sequence start",
        "expected a list, written like [first, second]",
    ),
    (
        "expected mapping start",
        "expected fields, each written like `name: value` with a plain space after the colon",
    ),
    ("cannot deserialize null", "it has no value"),
    (
        "JSON number out of range",
        "the number is too long: put it in quotes, or in a template write ${to_number('DIGITS')}",
    ),
];

/// Parses and checks a manifest in YAML or JSON, encoded as UTF-8, or as UTF-16 with a byte-order
/// mark.
pub fn read(bytes: &[u8]) -> Result<Manifest, CallError> {
    let text = decode(bytes)?;
    let manifest: Manifest = parse(&text)?;
    if manifest.run.is_mcp() {
        let problem =
            "is made by registering an MCP server: use `toolbus mcp add` or POST /v1/mcp-servers";
        return Err(CallError::for_field(
            Code::INVALID_MANIFEST,
            "run.kind",
            problem,
        ));
    }
    check(&manifest).map_err(|error| {
        let line = error
            .details
            .get("field")
            .and_then(|field| line_of(&text, field.as_str()?));
        with_line_number(line, error)
    })?;
    Ok(manifest)
}

/// Reads a manifest that a program has put together, and that therefore has no lines. The caller
/// must still [`check`] it.
pub fn from_value(value: &serde_json::Value) -> Result<Manifest, CallError> {
    serde_path_to_error::deserialize(value).map_err(|error| {
        manifest_error(None, &error.path().to_string(), &error.inner().to_string())
    })
}

/// Parses YAML or JSON, and refuses anything that would be read differently from how it was meant.
pub fn parse<T: DeserializeOwned + Serialize>(text: &str) -> Result<T, CallError> {
    let (read, as_written): (T, _) = match serde_json::from_str::<VersionField>(text) {
        Ok(versioned) => (
            from_json(&versioned.quote_numeric_version(text))?,
            written::json_as_written(text),
        ),
        Err(_) => (from_yaml(text)?, written::yaml_as_written(text)),
    };
    let refuse = |doubt: written::Misreading| {
        manifest_error(
            doubt.line.or_else(|| line_of(text, &doubt.field)),
            &doubt.field,
            &doubt.cause,
        )
    };
    let mut value = serde_json::json!(read);
    if !written::preserve_numbers(&as_written.map_err(refuse)?, &mut value).map_err(refuse)? {
        return Ok(read);
    }
    serde_json::from_value(value).map_err(|error| manifest_error(None, "", &error.to_string()))
}

/// Decodes text as editors save it: UTF-8 with or without a byte-order mark, or UTF-16 with one.
pub fn decode(bytes: &[u8]) -> Result<Cow<'_, str>, CallError> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units)
            .map(Cow::Owned)
            .map_err(|_| manifest_error(None, "", "the text is not valid UTF-16"))
    };
    match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => std::str::from_utf8(rest)
            .map(Cow::Borrowed)
            .map_err(|error| {
                let line = rest[..error.valid_up_to()]
                    .split(|byte| *byte == b'\n')
                    .count();
                manifest_error(
                    Some(line),
                    "",
                    "the text is not UTF-8: save the file as UTF-8",
                )
            }),
    }
}

#[derive(Deserialize)]
struct VersionField<'a> {
    #[serde(borrow)]
    version: Option<&'a RawValue>,
}

impl VersionField<'_> {
    /// Returns `text` with a numeric version put in quotes, so that `1.10` stays `1.10`. `self`
    /// must have been parsed from `text`.
    fn quote_numeric_version<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let number = self
            .version
            .map(RawValue::get)
            .filter(|raw| raw.starts_with(|first: char| first.is_ascii_digit()));
        let Some(number) = number else {
            return text.into();
        };
        let start = number.as_ptr().addr() - text.as_ptr().addr();
        format!(
            "{}\"{number}\"{}",
            &text[..start],
            &text[start + number.len()..]
        )
        .into()
    }
}

fn from_json<T: DeserializeOwned>(text: &str) -> Result<T, CallError> {
    serde_path_to_error::deserialize(&mut serde_json::Deserializer::from_str(text)).map_err(
        |error| {
            manifest_error(
                Some(error.inner().line()),
                &error.path().to_string(),
                &error.inner().to_string(),
            )
        },
    )
}

fn from_yaml<T: DeserializeOwned>(text: &str) -> Result<T, CallError> {
    let options = serde_saphyr::options! {
        strict_booleans: true,
        with_snippet: false,
        budget: serde_saphyr::budget! { max_total_scalar_bytes: MAX_MANIFEST_BYTES },
    };
    let mut track = serde_path_to_error::Track::new();
    let read =
        serde_saphyr::with_deserializer_from_str_with_options(text, options, |deserializer| {
            T::deserialize(serde_path_to_error::Deserializer::new(
                deserializer,
                &mut track,
            ))
        });
    read.map_err(|error| {
        let field = track.path().to_string();
        let reported = error.location().map(|location| location.line() as usize);
        manifest_error(
            reported.or_else(|| line_of(text, &field)),
            &field,
            &error.to_string(),
        )
    })
}

fn manifest_error(line: Option<usize>, field: &str, cause: &str) -> CallError {
    let cause = cause
        .rsplit_once(" at line ")
        .map_or(cause, |(cause, _)| cause);
    let cause = MESSAGE_REWRITES
        .iter()
        .find(|(jargon, _)| cause.starts_with(jargon))
        .map_or(cause, |(_, plain)| plain);
    let cause = suggestion(cause).unwrap_or_else(|| excerpt(cause, 600).into_owned());
    let error = match field.trim_end_matches(['?', '.']) {
        "" => CallError::new(Code::INVALID_MANIFEST, cause),
        field => CallError::for_field(Code::INVALID_MANIFEST, field, format!("is wrong: {cause}")),
    };
    with_line_number(line, error)
}

/// Rewrites serde's "unknown field `x`, expected one of ..." to suggest the closest match.
fn suggestion(cause: &str) -> Option<String> {
    let (what, rest) = cause.strip_prefix("unknown ")?.split_once(" `")?;
    let (typed, expected) = rest.rsplit_once("`, expected ")?;
    let words = expected.split(|letter: char| !letter.is_alphanumeric() && letter != '_');
    let known: Vec<_> = words
        .filter(|word| !["", "one", "of", "or"].contains(word))
        .collect();
    let what = if what == "field" { "field" } else { "value" };
    let typed = excerpt(typed, 64);
    let is_a_limit = known.contains(&"limits") && typed.starts_with("timeout");
    Some(
        match closest_match(&typed, known.iter().copied())
            .or(is_a_limit.then_some("limits.timeout_seconds"))
        {
            Some(meant) => format!("unknown {what} `{typed}`; did you mean `{meant}`?"),
            None => format!(
                "unknown {what} `{typed}`; this release knows: {}",
                known.join(", ")
            ),
        },
    )
}

fn with_line_number(line: Option<usize>, error: CallError) -> CallError {
    let Some(line) = line else { return error };
    CallError {
        message: format!("line {line}: {}", error.message),
        ..error
    }
    .with_detail("line", line)
}

/// Finds the line of a dotted field, by searching for each part from the line of the part before
/// it.
fn line_of(text: &str, field: &str) -> Option<usize> {
    let mut found = None;
    for part in field.split('.') {
        let bare = format!("{part}:");
        let quoted = format!("\"{part}\":");
        let holds = |line: &str| match found {
            None => line.starts_with(&bare) || line.contains(&quoted),
            Some(_) => line.contains(&bare) || line.contains(&quoted),
        };
        let next = text
            .lines()
            .enumerate()
            .skip(found.unwrap_or(0))
            .find(|(_, line)| holds(line));
        let Some((index, _)) = next else { break };
        found = Some(index);
    }
    found.map(|index| index + 1)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    const CLEAN: &str = "tool_id: t\nversion: 1.10.0\ndescription: Zählt.\nlimits:\n  \
        timeout_seconds: 1.5\nparameters_schema: {properties: {on: {enum: [yes, no]}}}\nrun:\n  \
        kind: process\n  command: [sleep, 1.50]\n  files:\n    a.sh: |\n      one\n      two\n";

    #[test]
    fn a_manifest_reads_the_same_however_it_was_saved() {
        let clean = read(CLEAN.as_bytes()).unwrap();
        assert_eq!(serde_json::json!(clean)["run"]["command"][1], "1.50");
        assert_eq!(clean.parameters_schema["properties"]["on"]["enum"][1], "no");
        let json = serde_json::to_string_pretty(&clean).unwrap();
        for saved in [
            format!("\u{feff}{}", CLEAN.replace('\n', "\r\n")).into_bytes(),
            format!("---\n# A tool\n{}", CLEAN.replace("1.10.0", "1.10")).into_bytes(),
            format!("\u{feff}{CLEAN}")
                .encode_utf16()
                .flat_map(u16::to_le_bytes)
                .collect(),
            format!("\u{feff}{}", json.replace("\"1.10.0\"", "1.10")).into_bytes(),
        ] {
            assert_eq!(
                read(&saved).unwrap(),
                clean,
                "{}",
                String::from_utf8_lossy(&saved)
            );
        }
    }

    #[test]
    fn a_refusal_gives_the_line_and_the_cause() {
        for (from, to, line, cause) in [
            (
                "description",
                "descripton",
                3,
                "did you mean `description`?",
            ),
            (
                "description",
                "timeout",
                3,
                "did you mean `limits.timeout_seconds`?",
            ),
            (
                "timeout_seconds: 1.5",
                "timeout: 1",
                5,
                "did you mean `timeout_seconds`?",
            ),
            ("1.5\n", "soon\n", 5, "`limits.timeout_seconds`"),
            ("1.5\n", "90000\n", 5, "must be from 0.001 to 86400"),
            ("tool_id: t", "tool_id: a b", 1, "not a valid name"),
            ("1.10.0", "one", 2, "not a version"),
            (
                "kind: process",
                "kind: proces",
                8,
                "did you mean `process`?",
            ),
            ("  kind", "\tkind", 8, "tab"),
            (
                "{enum: [yes, no]}",
                "{type: int}",
                6,
                "not a valid JSON Schema",
            ),
            (
                "limits:",
                "cache: {}\nlimits:",
                4,
                "needs `side_effects: pure`",
            ),
            ("[sleep, 1.50]", "sleep 1", 9, "expected a list"),
            ("Zählt.", "", 3, "it has no value"),
            ("a.sh", "../a.sh", 10, "relative path"),
            (
                "{enum: [yes, no]}",
                "{title: Yes, or no}",
                6,
                "`or no` has no value",
            ),
            ("[yes, no]", "[007]", 6, "007 would be read as 7"),
            (
                "[yes, no]",
                "[0.12345678901234567890]",
                6,
                "would be read as 0.12345678901234568",
            ),
            (
                "[yes, no]",
                "[18446744073709551617]",
                6,
                "the number is too long",
            ),
            ("Zählt.", "! Zählt.", 3, "begins with `!`"),
            ("limits:", "description: Again.\nlimits:", 4, "duplicate"),
        ] {
            let error = read(CLEAN.replace(from, to).as_bytes()).unwrap_err();
            assert_eq!(error.code, Code::INVALID_MANIFEST);
            assert!(
                error.message.starts_with(&format!("line {line}: "))
                    && error.message.contains(cause),
                "{error}"
            );
        }
    }

    #[test]
    fn a_second_document_or_a_repeated_key_is_refused() {
        let json = r#"{"tool_id": "t", "description": "d", "run": {"kind": "process", "command": ["x"], "env": {"A": "1", "A": "2"}}}"#;
        for (text, cause) in [
            (format!("{CLEAN}---\n{CLEAN}"), "document"),
            (json.to_owned(), "twice"),
        ] {
            let error = read(text.as_bytes()).unwrap_err();
            assert!(error.message.contains(cause), "{error}");
        }
    }

    #[test]
    fn a_number_in_a_template_keeps_its_digits_or_is_refused() {
        let api = |fields: &str| {
            format!(
                "tool_id: t\ndescription: d\nrun:\n  kind: http\n  url: https://a.example\n  \
                 {fields}\n"
            )
        };
        let sent = |text: &str| {
            let manifest = read(text.as_bytes()).map_err(|error| error.message)?;
            let body = crate::expression::JsonTemplate::compile(
                manifest.run.api().unwrap().body.as_ref().unwrap(),
                &[],
            )
            .unwrap();
            Ok::<_, String>(
                body.value(&toolbus_schemas::json::Tree::Null)
                    .unwrap()
                    .to_json()
                    .as_str()
                    .to_owned(),
            )
        };
        for (fields, expected) in [
            (
                "body: {v: 1.10, n: [7, 1e3, 0.12345678901234567890], on: no}",
                r#"{"v":1.10,"n":[7,1e3,0.12345678901234567890],"on":"no"}"#,
            ),
            (
                "query: &both {a: 2.50, b: 1.0}\n  body: {<<: *both, b: 3}",
                r#"{"b":3,"a":2.50}"#,
            ),
        ] {
            let tree = |text: &str| {
                text.parse::<toolbus_schemas::Json>()
                    .unwrap()
                    .tree()
                    .unwrap()
            };
            assert_eq!(tree(&sent(&api(fields)).unwrap()), tree(expected));
        }
        let json = r#"{"tool_id": "t", "description": "d", "run": {"kind": "http", "url": "https://a.example", "body": [18446744073709551617]}}"#;
        assert_eq!(sent(json).unwrap(), "[18446744073709551617]");
        for written in ["01234", "0x1F", "1_000", "+4420", "5."] {
            let message = sent(&api(&format!("body: {{zip: {written}}}"))).unwrap_err();
            assert!(
                message.starts_with("line 6: `run.body.zip`") && message.contains("in quotes"),
                "{message}"
            );
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(500))]

        #[test]
        fn a_damaged_manifest_is_read_or_refused(
            at in 0..CLEAN.len(),
            cut in 0..8usize,
            junk in "(?s).{0,4}",
        ) {
            let mut bytes = CLEAN.as_bytes().to_vec();
            bytes.splice(at..(at + cut).min(CLEAN.len()), junk.bytes());
            match read(&bytes) {
                Ok(manifest) => prop_assert_eq!(
                    read(&toolbus_schemas::json::to_bytes(&manifest)).unwrap(),
                    manifest
                ),
                Err(error) => prop_assert_eq!(error.code, Code::INVALID_MANIFEST),
            }
        }
    }
}

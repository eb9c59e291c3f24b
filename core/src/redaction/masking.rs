//! Hides personal data, invisible characters and known secrets in text that people or models will
//! read.

use std::borrow::Cow;
use std::collections::HashSet;
use std::sync::LazyLock;

use regex::{Regex, RegexSet};
use toolbus_schemas::size::skip_string;
use toolbus_schemas::{CallError, Json, Outcome};

/// A shorter value would be found in ordinary text.
pub const MIN_SECRET_BYTES: usize = 4;
const MIN_SECRET_LINE_BYTES: usize = 16;
pub const SECRET_PLACEHOLDER: &str = "[secret]";

/// Matches control characters other than tab and line ends, format characters, blank fillers, and
/// the selectors that can carry hidden text.
static INVISIBLE: LazyLock<Regex> = LazyLock::new(|| {
    compile(concat!(
        r"[[\p{Cc}--[\t\n\r]]\p{Cf}\u{34f}\u{115f}\u{1160}\u{3164}\u{ffa0}",
        r"\u{fe00}-\u{fe0d}\u{e0000}-\u{e0fff}]"
    ))
});

/// A placeholder, the pattern of the text that it replaces, and an optional checksum test for a
/// match.
type Detector = (&'static str, &'static str, Option<fn(&str) -> bool>);

const KEY_PATTERN: &str = r"(?x) -----BEGIN[\ A-Z]*PRIVATE\ KEY-----
    (?s:.*?) (-----END[\ A-Z]*PRIVATE\ KEY-----|$)
    | (?-u:\b) ( tbk_[0-9a-f]{16,}
    | eyJ[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]{8,}\.[A-Za-z0-9_-]* | (AKIA|ASIA)[0-9A-Z]{16}
    | (gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|sk-|[sr]k_(live|test)_|whsec_|hf_|npm_|AIza)
      [A-Za-z0-9_-]{20,} )";

const DETECTORS: [Detector; 6] = [
    ("[key]", KEY_PATTERN, None),
    (
        "[email]",
        r"[\pL0-9._%+-]+@[\pL0-9-]+(\.[\pL0-9-]+)*\.\pL{2,}",
        None,
    ),
    (
        "[iban]",
        r"(?-u:\b)[A-Z]{2}[0-9]{2}( ?[A-Z0-9]){11,30}(?-u:\b)",
        Some(is_iban),
    ),
    // Digits must come in groups of four or more, so that neighbouring shorter numbers are not
    // mistaken for a card.
    (
        "[card]",
        r"(?-u:\b)[2-6]([0-9]{12,18}|[0-9]{3}([ -][0-9]{4,6}){2,3}([ -][0-9]{1,3})?)(?-u:\b)",
        Some(is_card),
    ),
    (
        "[ssn]",
        r"(?-u:\b)[0-8][0-9]{2}-[0-9]{2}-[0-9]{4}(?-u:\b)",
        None,
    ),
    (
        "[phone]",
        r"(?x) ( \+[1-9]([\ ().-]{0,2}[0-9]){7,14}
        | (\([0-9]{3}\)\ ?|(?-u:\b)[0-9]{3}[.-])[0-9]{3}[\ .-][0-9]{4}
        | (?-u:\b)0[1-9][0-9]{1,3}[\ /][0-9]{3,4}\ ?[0-9]{3,5} ) (?-u:\b)",
        None,
    ),
];

static COMPILED_PATTERNS: LazyLock<(RegexSet, [Regex; 6])> = LazyLock::new(|| {
    (
        RegexSet::new(DETECTORS.map(|kind| kind.1)).expect("the patterns are well formed"),
        DETECTORS.map(|kind| compile(kind.1)),
    )
});

fn compile(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are well formed")
}

/// Removes invisible characters and masks personal data. Invisible characters go first, so that
/// they cannot disguise the rest.
pub fn sanitize(text: &str) -> Cow<'_, str> {
    match INVISIBLE.replace_all(text, "") {
        Cow::Borrowed(text) => mask_personal_data(text),
        Cow::Owned(visible) => mask_personal_data(&visible).into_owned().into(),
    }
}

pub fn mask_personal_data(text: &str) -> Cow<'_, str> {
    let (any, patterns) = &*COMPILED_PATTERNS;
    let mut masked = Cow::Borrowed(text);
    if any.is_match(text) {
        for (pattern, (mask, _, check)) in patterns.iter().zip(DETECTORS) {
            masked = replace(&masked, pattern, mask, check).into();
        }
    }
    masked
}

/// Masks keys and tokens alone.
pub fn mask_api_keys(text: &str) -> String {
    replace(text, &COMPILED_PATTERNS.1[0], DETECTORS[0].0, None)
}

fn replace(text: &str, pattern: &Regex, mask: &str, check: Option<fn(&str) -> bool>) -> String {
    let mut masked = String::new();
    let mut copied = 0;
    let mut from = 0;
    while let Some(found) = pattern.find_at(text, from) {
        let end = check.map_or(Some(found.len()), |check| {
            // The match may include a neighbouring number or word, or be the fraction of a decimal.
            let is_fraction = matches!(text.as_bytes()[..found.start()], [.., b'0'..=b'9', b'.']);
            let ends = found
                .as_str()
                .rmatch_indices([' ', '-'])
                .map(|(end, _)| end);
            [found.len()]
                .into_iter()
                .chain(ends)
                .find(|end| !is_fraction && check(&found.as_str()[..*end]))
        });
        from = found.start() + end.unwrap_or(1);
        if end.is_some() {
            masked.extend([&text[copied..found.start()], mask]);
            copied = from;
        }
    }
    masked + &text[copied..]
}

fn is_card(text: &str) -> bool {
    let digits: Vec<_> = text
        .chars()
        .rev()
        .filter_map(|letter| letter.to_digit(10))
        .collect();
    let weigh = |(place, digit): (usize, &u32)| {
        if place % 2 == 1 {
            digit * 2 % 10 + digit / 5
        } else {
            *digit
        }
    };
    digits.len() >= 13 && digits.iter().enumerate().map(weigh).sum::<u32>() % 10 == 0
}

fn is_iban(text: &str) -> bool {
    let values: Vec<_> = text
        .chars()
        .filter_map(|letter| letter.to_digit(36))
        .collect();
    let append = |rest: u32, value: &u32| (rest * if *value < 10 { 10 } else { 100 } + value) % 97;
    values.len() >= 15 && values[4..].iter().chain(&values[..4]).fold(0, append) == 1
}

/// Returns the same JSON with each invisible character written as an escape.
pub fn escape_invisible(json: &str) -> Cow<'_, str> {
    INVISIBLE.replace_all(json, |found: &regex::Captures| {
        found[0]
            .encode_utf16()
            .map(|unit| format!("\\u{unit:04x}"))
            .collect::<String>()
    })
}

/// Returns the forms in which a value may appear in text: as it is, escaped for JSON, and escaped
/// for a URL.
pub fn encoded_forms(value: &str) -> Vec<String> {
    let quoted = serde_json::Value::from(value).to_string();
    let in_json = &quoted[1..quoted.len() - 1];
    let in_url: String = url::form_urlencoded::byte_serialize(value.as_bytes()).collect();
    let mut all = vec![
        value.to_owned(),
        in_json.to_owned(),
        in_json.replace('/', "\\/"),
        in_url.replace('+', "%20"),
        in_url,
    ];
    // A log may begin in the middle of a value that has several lines.
    all.extend(
        value
            .lines()
            .filter(|line| line.len() >= MIN_SECRET_LINE_BYTES)
            .map(str::to_owned),
    );
    all.sort_unstable();
    all.dedup();
    all
}

/// Values that must not be shown.
#[derive(Default)]
pub struct Secrets(Vec<String>);

impl FromIterator<String> for Secrets {
    fn from_iter<T: IntoIterator<Item = String>>(values: T) -> Self {
        let mut values: Vec<_> = values
            .into_iter()
            .filter(|value| value.len() >= MIN_SECRET_BYTES)
            .collect();
        values.sort_unstable();
        values.dedup();
        Self(values)
    }
}

impl Secrets {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Replaces each secret with a placeholder. It searches only the original text, since one
    /// secret may overlap another or be a part of the placeholder.
    pub fn hide<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let mut covered = Vec::new();
        for (start, found) in self
            .0
            .iter()
            .flat_map(|value| text.match_indices(value.as_str()))
        {
            covered.resize(text.len(), false);
            covered[start..start + found.len()].fill(true);
        }
        let mut at = 0;
        let shown = covered.chunk_by(|a, b| a == b).map(|stretch| {
            at += stretch.len();
            if stretch[0] {
                SECRET_PLACEHOLDER
            } else {
                &text[at - stretch.len()..at]
            }
        });
        if covered.is_empty() {
            text.into()
        } else {
            shown.collect()
        }
    }
}

/// A function that returns a text either unchanged or with parts hidden.
pub trait Mask: for<'a> Fn(&'a str) -> Cow<'a, str> {}

impl<F: for<'a> Fn(&'a str) -> Cow<'a, str>> Mask for F {}

/// Masks a text in place, and says whether that changed it.
pub fn mask_text(text: &mut String, mask: &impl Mask) -> bool {
    let masked = Some(mask(text))
        .filter(|masked| masked != text)
        .map(Cow::into_owned);
    masked.map(|masked| *text = masked).is_some()
}

/// Masks every string, key and number, and returns whether anything changed. JSON that needs no
/// masking stays as it was written, and JSON that cannot be parsed becomes one masked string.
pub fn mask_json(json: &mut Json, mask: &impl Mask) -> bool {
    let masked = match json.check() {
        Ok(()) => mask_json_tokens(json.as_str(), mask).and_then(|text| text.parse().ok()),
        Err(_) => Json::of(&mask(json.as_str())).ok(),
    };
    masked.map(|masked| *json = masked).is_some()
}

/// Masks each string, key and number of well-formed JSON, without building a tree. Returns `None`
/// if nothing changes.
fn mask_json_tokens(mut rest: &str, mask: &impl Mask) -> Option<String> {
    let mut out = String::with_capacity(rest.len());
    let mut has_changed = false;
    // The keys seen in each open object, since masking may make two keys equal.
    let mut keys: Vec<HashSet<String>> = Vec::new();
    while let Some(first) = rest.chars().next() {
        let length = match first {
            '"' => rest.len() - skip_string(&rest.as_bytes()[1..]).len(),
            '-' | '0'..='9' => rest
                .find([',', ']', '}', ' ', '\t', '\r', '\n'])
                .unwrap_or(rest.len()),
            _ => 1,
        };
        let token;
        (token, rest) = rest.split_at(length);
        let text: Cow<str> = match first {
            '"' => serde_json::from_str::<String>(token).ok()?.into(),
            '-' | '0'..='9' => token.into(),
            _ => {
                match first {
                    '{' => keys.push(HashSet::new()),
                    '}' => drop(keys.pop()),
                    _ => {}
                }
                out.push_str(token.trim());
                continue;
            }
        };
        let mut masked = mask(&text);
        if let Some(taken) = keys
            .last_mut()
            .filter(|_| rest.trim_start().starts_with(':'))
        {
            while !taken.insert(masked.to_string()) {
                masked = format!("{masked} {}", taken.len()).into();
            }
        }
        if masked == text {
            out.push_str(token);
        } else {
            has_changed = true;
            out.push_str(&serde_json::to_string(&masked).ok()?);
        }
    }
    has_changed.then_some(out)
}

/// Masks an error's message and details, and returns whether anything changed.
pub fn mask_error(error: &mut CallError, mask: &impl Mask) -> bool {
    let mut details = Json::from(serde_json::Value::Object(std::mem::take(
        &mut error.details,
    )));
    let has_changed = mask_text(&mut error.message, mask) | mask_json(&mut details, mask);
    error.details = details.parse().unwrap_or_default();
    has_changed
}

/// Masks the error, the log and the list of denied hosts, and records in the outcome whether
/// anything was replaced.
pub fn mask_diagnostics(outcome: &mut Outcome, mask: &impl Mask) {
    let metadata = &mut outcome.execution_metadata;
    metadata.masked |= outcome
        .error
        .as_mut()
        .is_some_and(|each| mask_error(each, mask));
    for host in &mut metadata.network_denied {
        metadata.masked |= mask_text(host, mask);
    }
    outcome.is_log_masked |= outcome.log.as_mut().is_some_and(|log| mask_text(log, mask));
}

/// Masks everything in an outcome that the tool wrote, except the content of its files.
pub fn mask_outcome(outcome: &mut Outcome, mask: &impl Mask) {
    mask_diagnostics(outcome, mask);
    mask_references(outcome, mask);
    let metadata = &mut outcome.execution_metadata;
    metadata.masked |= outcome
        .result
        .as_mut()
        .is_some_and(|result| mask_json(result, mask));
    // A link or a cursor with a part masked would lead nowhere.
    metadata.masked |= metadata
        .next
        .take_if(|next| mask_json(next, mask))
        .is_some();
}

/// Masks what the outcome says of its sources and its artifacts.
pub fn mask_references(outcome: &mut Outcome, mask: &impl Mask) {
    let sources = outcome
        .sources
        .iter_mut()
        .flat_map(|source| [&mut source.title, &mut source.url]);
    let artifacts = outcome
        .artifacts
        .iter_mut()
        .flat_map(|artifact| [&mut artifact.name, &mut artifact.preview]);
    for each in sources.chain(artifacts).flatten() {
        outcome.execution_metadata.masked |= mask_text(each, mask);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn personal_data_is_masked() {
        let key = format!("ghp_{}", "a".repeat(36));
        for (text, expected) in [
            ("to jörg.m+x@mail.example.org.", "to [email]."),
            ("a\u{200b}b@exam\u{ad}ple.org\u{1b}\u{e0041}\n", "[email]\n"),
            (
                "4111 1111 1111 1111 123, 22 5555-5555-5555-4444, 378282246310005",
                "[card] 123, 22 [card], [card]",
            ),
            (
                "DE89 3704 0044 0532 0130 00 EUR or GB82WEST12345698765432",
                "[iban] EUR or [iban]",
            ),
            ("415-555-2671 123-45-6789", "[phone] [ssn]"),
            (
                "+44 20 7946 0958, (202) 555-0143, 202-555-0143, 020 7946 0958",
                "[phone], [phone], [phone], [phone]",
            ),
            (
                &format!("{key} eyJhbGciOiJub25lIn0.eyJzdWIiOiJhIn0.c2ln"),
                "[key] [key]",
            ),
            (
                "-----BEGIN EC PRIVATE KEY-----\nabc\n-----END EC PRIVATE KEY----- then",
                "[key] then",
            ),
        ] {
            assert_eq!(sanitize(text), expected);
        }
    }

    #[test]
    fn ordinary_text_is_left_alone() {
        let text = "4111111111111112 0.4111111111111111 1766690000000 2026-12-25T19:00:00+01:00 10.100.200.1 csv@1.2.0
            DE00370400440532013000 7f0c1a52-4111-4111-8111-111111111111 risk-assessment-for-the-quarter\tÜbung ❤️";
        assert_eq!(sanitize(text), text);
    }

    #[test]
    fn masked_json_keeps_every_field_and_digit() {
        let mut value =
            r#"{"a@b.org":1,"c@d.org":[4111111111111111,18446744073709551617],"t":"x\u0079\"z"}"#
                .parse()
                .unwrap();
        let secrets: Secrets = encoded_forms("xy\"z").into_iter().collect();
        mask_json(&mut value, &|text| {
            sanitize(&secrets.hide(text)).into_owned().into()
        });
        assert_eq!(
            value.as_str(),
            r#"{"[email]":1,"[email] 1":["[card]",18446744073709551617],"t":"[secret]"}"#
        );
    }

    #[test]
    fn a_mask_is_never_masked_again_and_overlapping_secrets_go_whole() {
        let secrets: Secrets = ["abcd", "cdef-gh", "[sec", "ret]"]
            .map(String::from)
            .into_iter()
            .collect();
        assert_eq!(secrets.hide("é abcdef-gh abcd."), "é [secret] [secret].");
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(500))]

        #[test]
        fn a_card_is_found_in_any_text(
            before in "[\\PC&&[^0-9@]]{0,8}",
            number in "4[0-9]{14}",
            after in "[\\PC&&[^0-9@]]{0,8}",
        ) {
            let card = (0..10)
                .map(|digit| format!("{number}{digit}"))
                .find(|card| is_card(card))
                .unwrap();
            let masked = sanitize(&format!("{before} {card} {after}")).into_owned();
            prop_assert!(
                masked.contains("[card]") && !masked.contains(&number),
                "{masked}"
            );
        }

        #[test]
        fn spelling_out_keeps_the_value(text in "[\\p{Cf}\\p{Cc}a\\\\]{0,8}") {
            let json = serde_json::to_string(&text).unwrap();
            prop_assert!(!INVISIBLE.is_match(&escape_invisible(&json)));
            prop_assert_eq!(
                serde_json::from_str::<String>(&escape_invisible(&json)).unwrap(),
                text
            );
        }
    }
}

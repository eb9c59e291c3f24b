//! Tool versions: how people write them, and which one a request gets.

use semver::{Version, VersionReq};

use crate::{CallError, Code, excerpt, words};

words! {
    /// Whether a version may be called.
    ToolStatus {
        Active = "active",
        /// The tool's MCP server has changed its definition, and no admin has accepted the change.
        Held = "held",
        /// Still runs, but a range prefers any active version.
        Deprecated = "deprecated",
        Disabled = "disabled",
        /// Gone for good. Its number is never used again.
        Removed = "removed",
    }
}

impl ToolStatus {
    pub fn check_callable(self, tool_id: &str, version: &Version) -> Result<(), CallError> {
        let code = match self {
            Self::Active | Self::Deprecated => return Ok(()),
            Self::Held => {
                let problem = format!(
                    "names {tool_id}, which its MCP server has changed: \
                     it is held until an admin accepts the change"
                );
                return Err(CallError::for_field(
                    Code::UPSTREAM_CHANGED,
                    "tool_id",
                    problem,
                ));
            }
            Self::Disabled => Code::TOOL_DISABLED,
            Self::Removed => Code::TOOL_REMOVED,
        };
        Err(CallError::for_field(
            code,
            "tool_id",
            format!("names {tool_id} {version}, which is {self}: use another tool"),
        ))
    }
}

/// Parses a version. Besides `1.2.3`, it accepts `1`, `1.2` and `v1.2.3`.
pub fn parse(text: &str) -> Result<Version, String> {
    let bare = text.trim().trim_start_matches('v');
    let is_short = bare
        .bytes()
        .all(|byte| byte.is_ascii_digit() || byte == b'.');
    let padding = if is_short {
        ".0".repeat(2usize.saturating_sub(bare.matches('.').count()))
    } else {
        String::new()
    };
    let version = Version::parse(&format!("{bare}{padding}"))
        .ok()
        .filter(|_| bare.len() <= 64);
    version.ok_or_else(|| format!("{:?} is not a version such as 1.0.0", excerpt(text, 64)))
}

const DRAFT_PREFIX: &str = "draft.";

/// Returns a draft of `version`, such as `1.0.3+draft.00c0ffee`.
pub fn draft_of(version: &Version, tag: u32) -> Version {
    let build = format!("{DRAFT_PREFIX}{tag:08x}");
    Version {
        build: build
            .parse()
            .expect("hexadecimal digits are valid metadata"),
        ..version.clone()
    }
}

pub fn is_draft(version: &Version) -> bool {
    version.build.starts_with(DRAFT_PREFIX)
}

/// Picks the version among `known` that `wanted` refers to: the newest active match, or failing
/// that the match whose status is closest to active.
pub fn select<'a, T>(
    tool_id: &str,
    wanted: Option<&str>,
    known: &'a [T],
    describe: impl Fn(&'a T) -> (&'a Version, ToolStatus),
) -> Result<&'a T, CallError> {
    // A range ignores build metadata, by which alone the drafts of one version differ.
    let exact = wanted
        .and_then(|text| Version::parse(text).ok())
        .filter(is_draft);
    let range = wanted
        .filter(|text| *text != "latest")
        .map(parse_range)
        .transpose()?;
    let matching = known.iter().filter(|each| {
        let (version, _) = describe(each);
        range.as_ref().is_none_or(|range| range.matches(version))
            && exact.as_ref().is_none_or(|exact| exact == version)
    });
    let best = matching.max_by_key(|each| {
        let (version, status) = describe(each);
        // A held version ranks as active, so that a call cannot bypass the hold by getting an older
        // version.
        let status = if status == ToolStatus::Held {
            ToolStatus::Active
        } else {
            status
        };
        let is_callable = matches!(status, ToolStatus::Active | ToolStatus::Deprecated);
        (
            is_callable,
            version.pre.is_empty(),
            std::cmp::Reverse(status as u8),
            version,
        )
    });
    best.ok_or_else(|| {
        let mut versions: Vec<_> = known
            .iter()
            .map(&describe)
            .filter(|each| each.1 != ToolStatus::Removed)
            .collect();
        versions.sort_by(|a, b| b.0.cmp(a.0));
        let newest: Vec<_> = versions
            .iter()
            .take(10)
            .map(|each| each.0.to_string())
            .collect();
        let problem = format!(
            "matches no version of {tool_id}, which has: {}",
            newest.join(", ")
        );
        CallError::for_field(Code::VERSION_NOT_FOUND, "tool_version", problem)
    })
}

/// Parses a version range. As in npm, a bare version matches only itself and `1.2` means `1.2.x`.
/// Comparators are separated by commas or spaces.
pub(crate) fn parse_range(text: &str) -> Result<VersionReq, CallError> {
    let mut comparators: Vec<String> = Vec::new();
    for word in text
        .split([' ', ','])
        .filter(|word| !word.is_empty())
        .map(|word| word.trim_start_matches('v'))
    {
        match comparators.last_mut() {
            Some(operator) if operator.ends_with(['<', '>', '=', '^', '~']) => {
                operator.push_str(word)
            }
            _ if word.starts_with(|first: char| first.is_ascii_digit()) => {
                comparators.push(format!("={word}"))
            }
            _ => comparators.push(word.to_owned()),
        }
    }
    VersionReq::parse(&comparators.join(", ")).map_err(|_| {
        CallError::for_field(
            Code::VERSION_NOT_FOUND,
            "tool_version",
            "must be a version such as 1.2.0 or a range such as ^1",
        )
    })
}

#[cfg(test)]
mod tests {
    use super::ToolStatus::*;
    use super::*;

    #[test]
    fn a_range_gets_the_newest_active_match() {
        let known = [
            ("1", Active),
            ("1.2", Active),
            ("1.10", Active),
            ("1.11", Deprecated),
            ("v2.0.0", Active),
            ("3.0.0", Disabled),
            ("4.0.0-beta.1", Active),
            ("0.1.0+draft.a", Deprecated),
            ("0.1.0+draft.b", Active),
        ]
        .map(|(text, status)| (parse(text).unwrap(), status));
        let chosen = |wanted| {
            select("t", wanted, &known, |each| (&each.0, each.1)).map(|each| each.0.to_string())
        };
        for (wanted, expected) in [
            (None, "2.0.0"),
            (Some("latest"), "2.0.0"),
            (Some("*"), "2.0.0"),
            (Some("^1"), "1.10.0"),
            (Some("1.x"), "1.10.0"),
            (Some("1.0.0"), "1.0.0"),
            (Some("1.2"), "1.2.0"),
            (Some(">= 1.0 <1.5"), "1.2.0"),
            (Some("1.11.0"), "1.11.0"),
            (Some("^3"), "3.0.0"),
            (Some("0.1"), "0.1.0+draft.b"),
            (Some("0.1.0+draft.a"), "0.1.0+draft.a"),
            (Some("4.0.0-beta.1"), "4.0.0-beta.1"),
        ] {
            assert_eq!(chosen(wanted).unwrap(), expected, "{wanted:?}");
        }
        for wanted in ["^9", "newest"] {
            assert_eq!(
                chosen(Some(wanted)).unwrap_err().code,
                Code::VERSION_NOT_FOUND
            );
        }
    }
}

//! What a key or a capability token lets its holder call.

use std::fmt;

use chrono::{DateTime, Utc};
use semver::{Version, VersionReq};
use serde::{Deserialize, Serialize};

use crate::resources::Bounds;
use crate::{Name, excerpt, version};

/// A tool's name or a name prefix, with the versions allowed: `csv_parser@^1`, `github__*`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(try_from = "Written", into = "String")]
#[schemars(with = "String")]
pub struct ToolRule {
    pattern: String,
    versions: Option<VersionReq>,
}

#[derive(Deserialize)]
#[serde(
    untagged,
    deny_unknown_fields,
    expecting = "expected \"NAME\", \"NAME@RANGE\" or {tool_id, version}"
)]
enum Written {
    Text(String),
    Parts {
        tool_id: String,
        version: Option<String>,
    },
}

impl ToolRule {
    pub fn matches_name(&self, tool_id: &str) -> bool {
        self.pattern
            .strip_suffix('*')
            .map_or(self.pattern == tool_id, |start| tool_id.starts_with(start))
    }

    pub fn allows(&self, tool_id: &str, version: &Version) -> bool {
        self.matches_name(tool_id)
            && self
                .versions
                .as_ref()
                .is_none_or(|range| range.matches(version))
    }

    /// Whether this rule matches every tool name that `inner` matches, ignoring versions.
    pub fn covers(&self, inner: &Self) -> bool {
        self.matches_name(&inner.pattern)
    }
}

/// The tool names that several lists of rules all match, in a form that a SQL query can use.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolNameSet {
    pub names: Vec<String>,
    pub prefixes: Vec<String>,
}

impl ToolNameSet {
    pub fn common_to<'a>(lists: impl IntoIterator<Item = &'a [ToolRule]>) -> Self {
        let everything = ToolRule {
            pattern: "*".to_owned(),
            versions: None,
        };
        let mut common = vec![&everything];
        for list in lists {
            let narrower = list
                .iter()
                .filter(|rule| common.iter().any(|kept| kept.covers(rule)));
            let kept = common
                .iter()
                .copied()
                .filter(|kept| list.iter().any(|rule| rule.covers(kept)));
            common = narrower.chain(kept).collect();
        }
        let patterns = common.iter().map(|rule| rule.pattern.as_str());
        Self {
            names: patterns
                .clone()
                .filter(|pattern| !pattern.ends_with('*'))
                .map(Into::into)
                .collect(),
            prefixes: patterns
                .filter_map(|pattern| pattern.strip_suffix('*'))
                .map(Into::into)
                .collect(),
        }
    }
}

impl std::str::FromStr for ToolRule {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || {
            format!(
                "{:?} must be a tool's name, with an optional `*` and then `@RANGE`",
                excerpt(text, 80)
            )
        };
        let (pattern, range) = text
            .split_once('@')
            .map_or((text, None), |(pattern, range)| (pattern, Some(range)));
        if text.len() > 256
            || pattern != "*" && !Name::is_valid(pattern.strip_suffix('*').unwrap_or(pattern))
        {
            return Err(bad());
        }
        Ok(Self {
            pattern: pattern.to_owned(),
            versions: range
                .map(version::parse_range)
                .transpose()
                .map_err(|_| bad())?,
        })
    }
}

impl TryFrom<Written> for ToolRule {
    type Error = String;

    fn try_from(written: Written) -> Result<Self, String> {
        match written {
            Written::Text(text)
            | Written::Parts {
                tool_id: text,
                version: None,
            } => text.parse(),
            Written::Parts {
                tool_id,
                version: Some(range),
            } => format!("{tool_id}@{range}").parse(),
        }
    }
}

impl fmt::Display for ToolRule {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.pattern)?;
        self.versions
            .iter()
            .try_for_each(|range| write!(formatter, "@{range}"))
    }
}

impl From<ToolRule> for String {
    fn from(rule: ToolRule) -> Self {
        rule.to_string()
    }
}

/// The verified claims of a capability token. The database stores these, and never the token.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct CapabilityClaims {
    pub id: String,
    /// Changes when the issuer's registration does. Absent for a token that was minted from a key.
    pub issuer: Option<String>,
    pub expires_at: DateTime<Utc>,
    pub agent_did: String,
    pub user_id: Option<String>,
    pub project_id: Option<String>,
    pub tools: Vec<ToolRule>,
    pub bounds: Bounds,
}

/// One call's share of the memory and CPU that its agent's running calls may use together.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct AgentShare {
    /// A keyed hash of the tenant and the agent.
    pub agent: String,
    pub memory_mb: u32,
    pub cpu_millicores: u32,
    pub most_memory_mb: Option<u32>,
    pub most_cpu_millicores: Option<u32>,
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_rule_allows_only_its_names_and_versions() {
        for (rule, tool_id, version, expected) in [
            ("a", "a", "9", true),
            ("a", "ab", "1", false),
            ("a*", "ab", "1", true),
            ("a@^1", "a", "1.5", true),
            ("a@^1", "a", "2", false),
            ("*@1.2.0", "b", "1.2.1", false),
        ] {
            let allowed = rule
                .parse::<ToolRule>()
                .unwrap()
                .allows(tool_id, &version::parse(version).unwrap());
            assert_eq!(allowed, expected, "{rule} for {tool_id} {version}");
        }
        for bad in ["", "*a", "a**", "a@", "a@newest", "a b"] {
            assert!(bad.parse::<ToolRule>().is_err(), "{bad}");
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(1000))]

        #[test]
        fn a_covered_rule_names_nothing_more(
            outer in "[ab]{1,2}\\*?",
            inner in "[ab]{1,3}\\*?",
            tool in "[ab]{1,4}",
        ) {
            let [outer, inner] = [outer, inner].map(|text| text.parse::<ToolRule>().unwrap());
            if outer.covers(&inner) && inner.matches_name(&tool) {
                prop_assert!(outer.matches_name(&tool));
            }
        }

        #[test]
        fn a_rule_reads_back_as_itself(text in "[a*]{1,2}(@[0-2.^~<>=x* ]{1,8})?") {
            if let Ok(rule) = text.parse::<ToolRule>() {
                prop_assert_eq!(rule.to_string().parse(), Ok(rule));
            }
        }
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn a_name_set_holds_what_every_list_names(
            lists in prop::collection::vec(prop::collection::vec("[ab]{1,3}\\*?|\\*", 0..4), 0..4),
            name in "[ab]{1,4}",
        ) {
            let lists: Vec<Vec<ToolRule>> = lists
                .iter()
                .map(|list| list.iter().map(|rule| rule.parse().unwrap()).collect())
                .collect();
            let set = ToolNameSet::common_to(lists.iter().map(Vec::as_slice));
            let is_in = set.names.contains(&name)
                || set.prefixes.iter().any(|prefix| name.starts_with(prefix));
            let every_list_matches = lists
                .iter()
                .all(|list| list.iter().any(|rule| rule.matches_name(&name)));
            prop_assert_eq!(is_in, every_list_matches);
        }
    }
}

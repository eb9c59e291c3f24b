//! The tool definitions that an MCP server lists, and how they differ from the definitions pinned
//! at registration.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use toolbus_schemas::manifest::SideEffects;
use toolbus_schemas::mcp::Difference;
use toolbus_schemas::{Json, Manifest, excerpt};

/// The result of asking a server for its tools. Entries stay unparsed, so that one bad entry does
/// not affect the others.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct ToolListing {
    pub tools: Vec<Json>,
    /// False if a page failed, a cursor was repeated or a limit was reached.
    pub is_complete: bool,
}

/// One entry of `tools/list`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ListedTool {
    pub name: String,
    pub title: Option<String>,
    pub description: Option<String>,
    pub input_schema: Value,
    pub output_schema: Option<Value>,
    pub annotations: Option<Value>,
}

impl ListedTool {
    pub fn read(entry: &Json) -> Result<Self, String> {
        let reader = &mut serde_json::Deserializer::from_str(entry.as_str());
        serde_path_to_error::deserialize(reader)
            .map_err(|error| excerpt(&error.to_string(), 300).into_owned())
    }

    /// Returns an entry's name, even if the rest of the entry is invalid.
    pub fn name_of(entry: &Json) -> Option<String> {
        entry.tree().ok()?.get("name").as_str().map(str::to_owned)
    }

    /// Falls back on the name, since a manifest must have a description.
    pub(super) fn description(&self) -> &str {
        self.description
            .as_deref()
            .filter(|text| !text.trim().is_empty())
            .unwrap_or(&self.name)
    }

    /// Returns the parts of the definition that must not change without review. Trusted annotations
    /// are included, since they decide whether a call may be repeated.
    pub fn pin(&self, trusts_annotations: bool) -> Value {
        json!({
            "description": self.description(),
            "inputSchema": self.input_schema,
            "outputSchema": self.output_schema,
            "annotations": self.annotations.as_ref().filter(|_| trusts_annotations),
        })
    }
}

/// Returns the pinned definition of a registered tool, in the form that [`ListedTool::pin`] gives.
pub fn pin_of(manifest: &Manifest, trusts_annotations: bool) -> Value {
    let listed = ListedTool {
        name: String::new(),
        title: None,
        description: Some(manifest.description.clone()),
        input_schema: manifest.parameters_schema.clone(),
        output_schema: manifest.result_schema.clone(),
        annotations: manifest.run.mcp().and_then(|tool| tool.annotations.clone()),
    };
    listed.pin(trusts_annotations)
}

/// Returns the side effects that a server's annotations claim, and whether they say that the tool
/// is idempotent.
pub fn suggested_side_effects(annotations: Option<&Value>) -> (SideEffects, bool) {
    let hint = |name: &str| annotations?.get(name)?.as_bool();
    match (hint("readOnlyHint"), hint("openWorldHint")) {
        (Some(true), _) => (SideEffects::Read, false),
        (_, Some(true)) => (SideEffects::External, hint("idempotentHint") == Some(true)),
        _ => (SideEffects::Write, hint("idempotentHint") == Some(true)),
    }
}

/// Lists the differences between two values. The list is empty only if they are equal.
pub fn differences(pinned: &Value, now: &Value) -> Vec<Difference> {
    at_pointer(String::new(), Some(pinned), Some(now))
}

fn at_pointer(at: String, pinned: Option<&Value>, now: Option<&Value>) -> Vec<Difference> {
    match (pinned, now) {
        _ if pinned == now => Vec::new(),
        (Some(Value::Object(pinned)), Some(Value::Object(now))) => {
            let keys: BTreeSet<_> = pinned.keys().chain(now.keys()).collect();
            let within = |key: &String| {
                at_pointer(
                    format!("{at}/{}", toolbus_schemas::json::escape_pointer(key)),
                    pinned.get(key),
                    now.get(key),
                )
            };
            keys.into_iter().flat_map(within).collect()
        }
        _ => {
            vec![Difference {
                at,
                pinned: pinned.cloned().unwrap_or_default(),
                now: now.cloned().unwrap_or_default(),
            }]
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::testing::any_tree;

    proptest! {
        #![proptest_config(crate::testing::seeded_config(300))]

        #[test]
        fn every_change_shows_and_points_at_its_place(pinned in any_tree(), now in any_tree()) {
            let pinned = pinned.into_approximate();
            let now = now.into_approximate();
            let differences = differences(&pinned, &now);
            prop_assert_eq!(differences.is_empty(), pinned == now);
            for each in differences {
                prop_assert_eq!(pinned.pointer(&each.at).unwrap_or(&Value::Null), &each.pinned);
                prop_assert_eq!(now.pointer(&each.at).unwrap_or(&Value::Null), &each.now);
            }
        }
    }
}

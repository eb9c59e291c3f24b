//! Finds misspelt names in a policy. Rego treats such a name as undefined, so the rule would
//! silently never apply.

use toolbus_schemas::request::is_misspelling;
use toolbus_schemas::{CallError, Code};

/// The rules through which a policy decides.
pub(super) const RULES: [&str; 2] = ["deny", "require_approval"];

/// The parts of `input`, with their fields. The fields of `parameters` depend on the tool, and are
/// not checked.
const INPUT_FIELDS: [(&str, &[&str]); 3] = [
    (
        "tool",
        &[
            "tool_id",
            "version",
            "category",
            "tags",
            "side_effects",
            "kind",
            "pool",
        ],
    ),
    (
        "agent",
        &["tenant_id", "agent_did", "user_id", "project_id", "role"],
    ),
    ("parameters", &[]),
];

/// Refuses a misspelt rule or input field. The policy must already compile.
pub(super) fn check(rego: &str) -> Result<(), CallError> {
    let lines: Vec<String> = without_comments_and_strings(rego)
        .lines()
        .map(str::to_owned)
        .collect();
    let is_named = |rule: &str| {
        lines
            .iter()
            .flat_map(|line| dotted_names(line))
            .any(|name| name == rule)
    };
    let absent_rules: Vec<_> = RULES.into_iter().filter(|rule| !is_named(rule)).collect();
    for (index, line) in lines.iter().enumerate() {
        let problem = misspelt_rule(line, &absent_rules)
            .or_else(|| dotted_names(line).find_map(unknown_input));
        if let Some(problem) = problem {
            let number = index + 1;
            let problem = format!("is wrong in line {number}: {problem}");
            return Err(
                CallError::for_field(Code::MALFORMED, "rego", problem).with_detail("line", number)
            );
        }
    }
    Ok(())
}

fn misspelt_rule(line: &str, absent_rules: &[&str]) -> Option<String> {
    let head = dotted_names(line)
        .next()
        .filter(|head| line.starts_with(head))?;
    let meant = absent_rules
        .iter()
        .find(|rule| is_misspelling(head, rule))?;
    Some(format!(
        "the rule `{head}` decides nothing: call it `{meant}`"
    ))
}

fn unknown_input(name: &str) -> Option<String> {
    let mut path = name.strip_prefix("input.")?.split('.');
    let part = path.next()?;
    let Some((_, fields)) = INPUT_FIELDS.into_iter().find(|(known, _)| *known == part) else {
        return Some(format!(
            "`input` has no `{part}`, only: {}",
            INPUT_FIELDS.map(|(known, _)| known).join(", ")
        ));
    };
    let field = path
        .next()
        .filter(|field| !fields.is_empty() && !fields.contains(field))?;
    Some(format!(
        "`input.{part}` has no `{field}`, only: {}",
        fields.join(", ")
    ))
}

/// Returns the names in a line, each with the fields that follow it, as in `input.tool.tags`.
fn dotted_names(line: &str) -> impl Iterator<Item = &str> {
    let is_separator =
        |letter: char| !letter.is_ascii_alphanumeric() && letter != '_' && letter != '.';
    line.split(is_separator).filter(|name| !name.is_empty())
}

/// Strips comments and strings, keeping the line numbers unchanged.
fn without_comments_and_strings(rego: &str) -> String {
    let mut code = String::new();
    let mut closer = None;
    let mut letters = rego.chars();
    while let Some(letter) = letters.next() {
        match (closer, letter) {
            (None, '#') => closer = Some('\n'),
            (None, '"' | '`') => closer = Some(letter),
            (Some('"'), '\\') => drop(letters.next()),
            (Some(awaited), _) if awaited == letter => closer = None,
            _ => {}
        }
        if closer.is_none() || letter == '\n' {
            code.push(letter);
        }
    }
    code
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_misspelt_rule_or_input_is_named_with_its_line() {
        for (rules, expected) in [
            (
                "deny if false\nrequires_approval if true",
                "line 3: the rule `requires_approval`",
            ),
            (
                "require_approval if false\ndenny contains 1",
                "call it `deny`",
            ),
            (
                "# \"\ndeny if input.tool.id == \"refund\"",
                "line 3: `input.tool` has no `id`",
            ),
            (
                "deny if not input.agent.userid",
                "`input.agent` has no `userid`",
            ),
            (
                "deny if count(input.params.rows) > 1",
                "`input` has no `params`",
            ),
        ] {
            let message = check(&format!("package toolbus\n{rules}"))
                .unwrap_err()
                .message;
            assert!(message.contains(expected), "{message}");
        }
    }

    #[test]
    fn comments_strings_helpers_and_parameters_are_left_alone() {
        let rego = r#"package toolbus
# input.anything
requires_approval := input.parameters.input.any
require_approval contains "a \" input.other" if { requires_approval; input.tool.tags[_] == `input.
x` }"#;
        assert_eq!(check(rego), Ok(()));
    }
}

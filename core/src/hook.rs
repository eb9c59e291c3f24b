//! Reads what a hook's tool has answered. Anything unclear is a failure, which denies the call.

use toolbus_schemas::api::HookStage;
use toolbus_schemas::json::Tree;

#[derive(Debug, PartialEq)]
pub enum Verdict {
    Pass,
    /// The parameters before the call, or the result after it.
    Replace(Tree),
    Deny(String),
}

/// The field of a hook's input that it judges, and of its answer that replaces it.
pub fn judged_field(stage: HookStage) -> &'static str {
    match stage {
        HookStage::Before => "parameters",
        HookStage::After => "result",
    }
}

/// Returns `None` unless the answer is one that a hook of this stage may give.
pub fn read_verdict(stage: HookStage, answer: Tree) -> Option<Verdict> {
    let Tree::Object(fields) = answer else {
        return None;
    };
    let mut fields = fields.into_iter();
    match (fields.next(), fields.next()) {
        (None, _) => Some(Verdict::Pass),
        (Some((name, Tree::String(reason))), None) if name == "deny" => Some(Verdict::Deny(reason)),
        (Some((name, value)), None) if name == judged_field(stage) => Some(Verdict::Replace(value)),
        (Some(_), _) => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_clear_answer_for_the_stage_is_a_verdict() {
        let read = |stage, text: &str| {
            let answer = text.parse::<toolbus_schemas::Json>().unwrap();
            read_verdict(stage, answer.tree().unwrap())
        };
        assert_eq!(read(HookStage::Before, "{}"), Some(Verdict::Pass));
        assert_eq!(
            read(HookStage::After, r#"{"deny": "no"}"#),
            Some(Verdict::Deny("no".to_owned()))
        );
        assert_eq!(
            read(HookStage::After, r#"{"result": null}"#),
            Some(Verdict::Replace(Tree::Null))
        );
        for unclear in [
            "null",
            "true",
            r#"{"deny": false}"#,
            r#"{"denied": "no"}"#,
            r#"{"result": 1}"#,
            r#"{"parameters": {}, "deny": "no"}"#,
        ] {
            assert_eq!(read(HookStage::Before, unclear), None, "{unclear}");
        }
    }
}

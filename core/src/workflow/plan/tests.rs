use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::testing::any_tree;

#[test]
fn every_way_of_reading_a_step_implies_the_dependency() {
    for expression in [
        "steps.a.result",
        "steps.a",
        "steps.\"a\".result[*].x",
        "length(steps.a.result)",
        "steps | a.result[0]",
    ] {
        let steps = json!({"b": {"tool_id": "t", "when": expression}, "a": {"tool_id": "t"}});
        let plan = WorkflowPlan::compile(&Workflow {
            steps,
            result: None,
        })
        .unwrap();
        assert_eq!(plan.steps[0].needs, [1].into(), "{expression}");
    }
}

#[test]
fn what_could_not_run_is_refused() {
    for (more, said) in [
        (json!({"depends_on": ["a"]}), "cycle"),
        (json!({"depends_on": "z"}), "the step `z`"),
        (
            json!({"parameters": {"x": "${steps.z.result}"}}),
            "the step `z`",
        ),
        (
            json!({"parameters": "${steps.*.result}"}),
            "must name each step",
        ),
        (json!({"parameters": "${@}"}), "must name each step"),
        (json!({"parameters": "${item}"}), "looks up `item`"),
        (json!({"when": "a ="}), "JMESPath"),
        (
            json!({"parameters": "${steps.b.reslt.id}"}),
            "in place of `reslt`",
        ),
        (
            json!({"when": "steps.b.error.cod == 'E3108'"}),
            "in place of `cod`",
        ),
        (
            json!({"for_each": {"items": [], "concurrency": 0}}),
            "from 1 to",
        ),
        (json!({"on_error": "ignore"}), "must be `fail`"),
        (json!({"retry": 1}), "takes no `retry`"),
    ] {
        let mut steps = json!({"a": more, "b": {"tool_id": "t"}});
        steps["a"]["tool_id"] = "t".into();
        let error = WorkflowPlan::compile(&Workflow {
            steps,
            result: None,
        })
        .and_then(|plan| plan.check_paths())
        .unwrap_err();
        assert!(
            error.code == Code::INVALID_WORKFLOW && error.message.contains(said),
            "{error}"
        );
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(500))]

    #[test]
    fn any_value_in_any_field_is_read_or_refused(value in any_tree(), field in 0..6_usize) {
        let field = [
            "tool_version",
            "parameters",
            "depends_on",
            "when",
            "for_each",
            "on_error",
        ][field];
        let step = Tree::object([("tool_id", "t".into()), (field, value)]);
        let read =
            WorkflowPlan::compile_inline(&Tree::object([("steps", Tree::object([("a", step)]))]));
        prop_assert!(
            read.err()
                .is_none_or(|error| error.code == Code::INVALID_WORKFLOW)
        );
    }
}

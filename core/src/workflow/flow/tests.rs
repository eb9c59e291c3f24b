use std::collections::BTreeMap;

use proptest::prelude::*;
use serde_json::json;
use toolbus_schemas::workflow::Workflow;

use super::*;

/// Every call made so far, with its response once it has finished.
type Record = BTreeMap<String, (StepCall, Option<Response>)>;

fn all_due_calls(flow: &mut WorkflowRun, record: &Record, may_start: MayStart) -> Vec<StepCall> {
    let mut launches = flow.next_calls(|key| record.contains_key(key), may_start);
    while flow.has_more() {
        launches.extend(flow.next_calls(|key| record.contains_key(key), may_start));
    }
    launches
}

#[test]
fn items_count_towards_what_a_run_may_hold() {
    let step = json!({"tool_id": "t", "for_each": "parameters", "on_error": "continue"});
    let steps = (0..500)
        .map(|at| (format!("s{at}"), step.clone()))
        .collect();
    let plan = WorkflowPlan::compile(&Workflow {
        steps,
        result: None,
    })
    .unwrap();
    let mut flow = WorkflowRun::new(
        &plan,
        String::new(),
        Tree::Array(vec![Tree::String("x".repeat(7 * MIB))]),
        &[],
    );
    assert_eq!(
        all_due_calls(&mut flow, &Record::new(), MayStart::Anything).len(),
        4
    );
    assert_eq!(flow.finish(None).error.unwrap().code, Code::TOO_LARGE);
}

fn rebuild_from_record<'a>(plan: &'a WorkflowPlan, record: &Record) -> WorkflowRun<'a> {
    let mut flow = WorkflowRun::new(plan, String::new(), Tree::Null, &[]);
    while let launches @ [_, ..] = &all_due_calls(&mut flow, record, MayStart::Nothing)[..] {
        for StepCall {
            key, parameters, ..
        } in launches
        {
            assert_eq!(*parameters, record[key].0.parameters);
            if let Some(response) = record[key].1.clone() {
                flow.record_response(key, response);
            }
        }
    }
    flow
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(400))]

    #[test]
    fn a_run_taken_over_at_any_point_makes_each_call_once_and_accounts_for_all(
        steps in prop::collection::vec((any::<u8>(), 0..5_u8, 0..3_usize, 0..6_u8), 1..8),
        choices in prop::collection::vec((any::<usize>(), any::<bool>()), 64),
    ) {
        let mut source = json!({});
        for (at, (needs, kind, on_error, failure_roll)) in steps.iter().enumerate() {
            let read: Vec<_> = (0..at)
                .filter(|other| needs >> other & 1 == 1)
                .map(|other| format!("${{steps.s{other}.status}}"))
                .collect();
            source[format!("s{at}")] = json!({
                "tool_id": if *failure_roll == 0 { "fails" } else { "echo" },
                "parameters": {"read": read},
                "when": *kind != 0,
                "for_each": (*kind == 1).then(|| json!({"items": [1, 2, 3], "concurrency": 2})),
                "on_error": ([json!("fail"), json!("continue"), json!({"tool_id": "undo"})][*on_error]),
            });
        }
        let plan = WorkflowPlan::compile(&Workflow {
            steps: source,
            result: None,
        })
        .unwrap();
        let mut record = Record::new();
        let mut flow = rebuild_from_record(&plan, &record);
        for (choice, is_taken_over) in choices {
            for call in all_due_calls(&mut flow, &record, MayStart::Anything) {
                prop_assert!(
                    !call.parameters.as_str().contains("null"),
                    "it began before what it reads had ended"
                );
                prop_assert!(record.insert(call.key.clone(), (call, None)).is_none());
            }
            let mut open: Vec<_> = record
                .values_mut()
                .filter(|(_, response)| response.is_none())
                .collect();
            let Some(at) = choice.checked_rem(open.len()) else {
                break;
            };
            let (call, response) = &mut *open[at];
            let fails =
                (call.tool_id == "fails").then(|| CallError::new(Code::TOOL_FAILED, "no").into());
            let ended = response.insert(Response::new(
                fails.or(Some(Outcome::success(call.parameters.clone()))),
            ));
            flow.record_response(&call.key, ended.clone());
            if is_taken_over {
                flow = rebuild_from_record(&plan, &record);
            }
        }
        prop_assert!(flow.in_flight.is_empty() && flow.pending_compensations.is_empty());
        let outcome = flow.finish(None);
        let must_fail = steps.iter().any(|(_, kind, on_error, failure_roll)| {
            *kind != 0 && *on_error != 1 && *failure_roll == 0
        });
        prop_assert_eq!(outcome.error.is_some(), must_fail);
        for (name, report) in outcome.steps.iter() {
            let was_called = record.keys().any(|key| key.starts_with(name));
            prop_assert_eq!(was_called, report.invocation_id.is_some());
            prop_assert!(must_fail || report.status != StepStatus::NotRun);
        }
    }
}

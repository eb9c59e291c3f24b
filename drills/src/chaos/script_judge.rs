//! Compares each script's outcome with the writes that the tools logged for it, and counts
//! violations of what durable scripts promise.

use std::collections::{HashMap, HashSet};

use serde::Serialize;
use serde_json::Value;
use toolbus_cli_support::output::{print_table, say};
use toolbus_schemas::limits::MAX_LOST_WORKERS;
use toolbus_schemas::{Code, Status};

use super::response_recorder::ObservedCall;
use super::script_kinds::{FAILED_WRITES, ScriptKind};
use crate::scripts::read_result;

const MAX_EXAMPLES: usize = 10;

/// A script that was sent, and what its caller saw of it.
pub(super) struct SentScript<'a> {
    pub number: usize,
    pub kind: ScriptKind,
    pub observed: &'a ObservedCall,
    /// How many faults that can make a lease expire were under way while it was.
    pub faults_met: usize,
}

#[derive(Default, Serialize)]
pub(super) struct ScriptVerdict {
    pub sent: usize,
    /// The writes that the tools logged.
    writes: usize,
    /// Scripts that were started more than once.
    replayed: usize,
    succeeded: usize,
    /// Scripts that diverged on purpose, and ended in E3703 (replay diverged).
    stopped_diverging: usize,
    /// Scripts whose failure a fault explains. These are not violations.
    failed_by_fault: usize,
    lost: usize,
    two_outcomes: usize,
    writes_repeated: usize,
    successes_with_other_writes: usize,
    wrong_outcomes: usize,
    pub violations: usize,
    examples: Vec<String>,
}

/// Checks every script. `effects` is the tools' log, with one line of parameters for each time that
/// a tool ran.
pub(super) fn judge<'a>(
    scripts: impl IntoIterator<Item = SentScript<'a>>,
    effects: &str,
) -> ScriptVerdict {
    let mut writes = writes_by_script(effects);
    let mut verdict = ScriptVerdict::default();
    for script in scripts {
        let writes = writes.remove(&script.number).unwrap_or_default();
        verdict.check_script(&script, &writes);
    }
    verdict
}

/// Returns the parameters of each script's writes, in the order of its steps.
pub(super) fn writes_by_script(effects: &str) -> HashMap<usize, Vec<Value>> {
    let mut writes = HashMap::<_, Vec<_>>::new();
    for line in effects.lines() {
        if let Ok(write) = serde_json::from_str::<Value>(line)
            && let Some(script) = write["script"].as_u64()
        {
            writes.entry(script as usize).or_default().push(write);
        }
    }
    for writes in writes.values_mut() {
        writes.sort_by_key(step_of);
    }
    writes
}

fn step_of(write: &Value) -> Option<u64> {
    write["step"].as_u64()
}

impl SentScript<'_> {
    /// Whether the result lists exactly these writes, and they are all that the script has to make.
    fn reports(&self, writes: &[Value]) -> bool {
        let lists_them = |text: &String| {
            read_result::<Vec<Value>>(text).is_some_and(|reported| reported == writes)
        };
        writes.len() == self.kind.writes() && self.observed.results.iter().any(lists_them)
    }

    /// Only a fault can keep the write of a diverging script out of the log.
    fn was_stopped_diverging(&self, writes: &[Value]) -> bool {
        self.kind == ScriptKind::Diverging
            && self.has_failed_with(Code::REPLAY_DIVERGED)
            && (!writes.is_empty() || self.faults_met > 0)
    }

    /// A fault explains a write whose outcome is unknown. Enough of them also explain a script that
    /// has lost its worker too often.
    fn has_failed_by_fault(&self) -> bool {
        let unknown_write = format!("{FAILED_WRITES} {}.", Code::OUTCOME_UNKNOWN);
        let has_unknown_write = self.has_failed_with(Code::TOOL_FAILED)
            && self.observed.error_message.contains(&unknown_write);
        let was_lost_too_often = self.has_failed_with(Code::LOST_TOO_OFTEN);
        (has_unknown_write && self.faults_met > 0)
            || (was_lost_too_often && self.faults_met > MAX_LOST_WORKERS as usize)
    }

    fn has_failed_with(&self, code: Code) -> bool {
        self.observed.ended_as(Status::Error, Some(code))
    }
}

impl ScriptVerdict {
    fn check_script(&mut self, script: &SentScript, writes: &[Value]) {
        let observed = script.observed;
        let has_succeeded = observed.ended_as(Status::Success, None);
        let was_stopped = script.was_stopped_diverging(writes);
        let is_excused = script.has_failed_by_fault();
        let is_right =
            was_stopped || is_excused || (has_succeeded && script.kind != ScriptKind::Diverging);
        // A step that is logged twice is a repeat, whatever its other parameters are.
        let steps: HashSet<_> = writes.iter().map(step_of).collect();
        self.sent += 1;
        self.writes += writes.len();
        self.replayed += usize::from(observed.attempts > 1);
        self.succeeded += usize::from(has_succeeded);
        self.stopped_diverging += usize::from(was_stopped);
        self.failed_by_fault += usize::from(is_excused);
        for (is_broken, count, what) in [
            (!observed.is_complete(), &mut self.lost, "lost"),
            (
                observed.has_two_outcomes(),
                &mut self.two_outcomes,
                "two outcomes",
            ),
            (
                steps.len() < writes.len(),
                &mut self.writes_repeated,
                "write repeated",
            ),
            (
                has_succeeded && !script.reports(writes),
                &mut self.successes_with_other_writes,
                "success with other writes than it reports",
            ),
            (
                observed.is_complete() && !is_right,
                &mut self.wrong_outcomes,
                "wrong outcome",
            ),
        ] {
            *count += usize::from(is_broken);
            self.violations += usize::from(is_broken);
            if is_broken && self.examples.len() < MAX_EXAMPLES {
                self.examples.push(format!(
                    "script {} ({:?}): {what}; wrote steps {:?} in {} attempts; ended as {:?} {:?}",
                    script.number,
                    script.kind,
                    Vec::from_iter(writes.iter().filter_map(step_of)),
                    observed.attempts,
                    observed.outcomes,
                    observed.error_message
                ));
            }
        }
    }

    pub(super) fn print(&self) {
        let counts = [
            ("succeeded", self.succeeded),
            ("diverged on purpose, E3703", self.stopped_diverging),
            ("failed because of a fault", self.failed_by_fault),
            ("VIOLATION: lost", self.lost),
            ("VIOLATION: two outcomes", self.two_outcomes),
            ("VIOLATION: write repeated", self.writes_repeated),
            (
                "VIOLATION: success with other writes than it reports",
                self.successes_with_other_writes,
            ),
            ("VIOLATION: any other outcome", self.wrong_outcomes),
        ];
        print_table(
            ["SCRIPTS", ""],
            counts.map(|(what, count)| [count.to_string(), what.to_owned()]),
        );
        say!(
            "\n{} scripts made {} writes, and {} of the scripts were replayed.",
            self.sent,
            self.writes,
            self.replayed
        );
        for example in &self.examples {
            say!("{example}");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use serde_json::json;

    use super::*;

    fn write(step: u64, token: u64) -> Value {
        json!({"script": 0, "step": step, "token": token})
    }

    fn ended(status: Status, code: Option<Code>) -> ObservedCall {
        ObservedCall {
            answered_at: Some(Instant::now()),
            outcomes: [(status.as_str(), code.map(String::from))].into(),
            final_event_ids: ["one".to_owned()].into(),
            ..ObservedCall::default()
        }
    }

    fn succeeded(reported: &[Value]) -> ObservedCall {
        ObservedCall {
            results: [json!({"result": reported}).to_string()].into(),
            ..ended(Status::Success, None)
        }
    }

    fn judge_one(
        kind: ScriptKind,
        observed: &ObservedCall,
        writes: &[Value],
        faults_met: usize,
    ) -> ScriptVerdict {
        let script = SentScript {
            number: 0,
            kind,
            observed,
            faults_met,
        };
        let lines: Vec<_> = writes.iter().map(Value::to_string).collect();
        judge([script], &lines.join("\n"))
    }

    #[test]
    fn a_success_must_have_made_exactly_the_writes_that_it_reports() {
        let reported = [write(0, 1), write(1, 2)];
        let counts = |reported: &[Value], logged: &[Value]| {
            let kind = ScriptKind::AwaitingApproval;
            let verdict = judge_one(kind, &succeeded(reported), logged, 1);
            [verdict.writes_repeated, verdict.successes_with_other_writes]
        };
        assert_eq!(counts(&reported, &[write(1, 2), write(0, 1)]), [0, 0]);
        assert_eq!(counts(&reported, &[write(0, 9), write(1, 2)]), [0, 1]);
        assert_eq!(counts(&reported, &reported[..1]), [0, 1]);
        assert_eq!(counts(&reported[..1], &reported[..1]), [0, 1]);
        let repeated = [write(0, 9), write(0, 1), write(1, 2)];
        assert_eq!(counts(&reported, &repeated), [1, 1]);
    }

    #[test]
    fn a_script_has_exactly_one_outcome() {
        let kind = ScriptKind::Straight;
        assert_eq!(judge_one(kind, &ObservedCall::default(), &[], 1).lost, 1);
        let mut twice = succeeded(&[]);
        twice.final_event_ids.insert("two".to_owned());
        assert_eq!(judge_one(kind, &twice, &[], 1).two_outcomes, 1);
    }

    #[test]
    fn only_a_script_that_diverges_on_purpose_ends_as_diverged_and_it_writes_once() {
        let diverged = ended(Status::Error, Some(Code::REPLAY_DIVERGED));
        let once = [write(0, 1)];
        let twice = [write(0, 1), write(0, 2)];
        let violations = |kind, observed: &ObservedCall, writes: &[Value], faults_met| {
            judge_one(kind, observed, writes, faults_met).violations
        };
        let kind = ScriptKind::Diverging;
        assert_eq!(violations(kind, &diverged, &once, 0), 0);
        assert_eq!(violations(kind, &diverged, &twice, 1), 1);
        assert_eq!(violations(kind, &diverged, &[], 0), 1);
        assert_eq!(violations(kind, &diverged, &[], 1), 0);
        assert_eq!(violations(kind, &succeeded(&once), &once, 1), 1);
        assert_eq!(violations(ScriptKind::Sleeping, &diverged, &once, 9), 1);
    }

    #[test]
    fn a_failure_is_excused_only_by_faults_that_explain_it() {
        let write_failed = |code: Code| ObservedCall {
            error_message: format!("{FAILED_WRITES} {code}."),
            ..ended(Status::Error, Some(Code::TOOL_FAILED))
        };
        let violations = |observed: &ObservedCall, faults_met| {
            judge_one(ScriptKind::Straight, observed, &[], faults_met).violations
        };
        assert_eq!(violations(&write_failed(Code::OUTCOME_UNKNOWN), 1), 0);
        assert_eq!(violations(&write_failed(Code::OUTCOME_UNKNOWN), 0), 1);
        assert_eq!(violations(&write_failed(Code::CANCELLED), 1), 1);
        let unknown = ended(Status::Error, Some(Code::OUTCOME_UNKNOWN));
        assert_eq!(violations(&unknown, 1), 1);
        let lost = ended(Status::Error, Some(Code::LOST_TOO_OFTEN));
        assert_eq!(violations(&lost, MAX_LOST_WORKERS as usize), 1);
        assert_eq!(violations(&lost, MAX_LOST_WORKERS as usize + 1), 0);
    }
}

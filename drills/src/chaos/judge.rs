//! Compares the responses and events that callers received with what the tools really did, and
//! counts violations of the delivery guarantees.

use std::collections::HashSet;
use std::time::Instant;

use serde::Serialize;
use toolbus_cli_support::output::{percentile, print_table, say};
use toolbus_schemas::{Code, Status};

use super::response_recorder::ObservedCall;
use super::script_judge::{self, ScriptVerdict, SentScript};
use super::workload::{CallKind, parameters};

const MAX_EXAMPLES: usize = 10;

pub(super) struct InjectedFault {
    pub began: Instant,
    pub healed: Instant,
    /// Whether the fault cannot make a worker lose its lease. Such a fault does not excuse an
    /// unknown outcome.
    pub is_harmless: bool,
}

impl InjectedFault {
    /// Whether the fault may have cost this call a lease.
    fn may_have_hit(&self, call: &ObservedCall) -> bool {
        !self.is_harmless
            && call.sent_at <= Some(self.healed)
            && call.answered_at >= Some(self.began)
    }
}

#[derive(Default, Serialize)]
pub(super) struct Verdict {
    seed: u64,
    /// The calls other than scripts. The counts below are of these too.
    calls: usize,
    faults: usize,
    seconds: f64,
    succeeded: usize,
    /// Unrepeatable calls that were in flight during a fault and ended in E3109 (outcome unknown).
    /// These are not violations.
    outcome_unknown: usize,
    /// Repeatable calls whose tool ran more than once. These are not violations.
    run_again: usize,
    lost: usize,
    two_outcomes: usize,
    effects_repeated: usize,
    checkpoints_lost: usize,
    successes_without_effect: usize,
    wrong_outcomes: usize,
    scripts: ScriptVerdict,
    /// The violations of calls and of scripts together.
    pub violations: usize,
    examples: Vec<String>,
    /// Recovery is the time from the healing of a fault until every call sent before then has been
    /// answered. Scripts that sleep are left out, since they are late on purpose.
    recovery_median_seconds: f64,
    recovery_longest_seconds: f64,
}

/// Checks every call. `effects` is the tools' log, with one line of parameters for each time that a
/// tool ran.
pub(super) fn judge(
    kinds: &[CallKind],
    calls: &[ObservedCall],
    effects: &str,
    injected: &[InjectedFault],
    seed: u64,
    seconds: f64,
) -> Verdict {
    let mut runs = vec![0; calls.len()];
    for line in effects.lines() {
        let number = serde_json::from_str::<serde_json::Value>(line)
            .ok()
            .and_then(|call| call["n"].as_u64());
        if let Some(count) = number.and_then(|number| runs.get_mut(number as usize)) {
            *count += 1;
        }
    }
    let mut verdict = Verdict {
        seed,
        seconds,
        faults: injected.len(),
        ..Verdict::default()
    };
    let mut saved = HashSet::new();
    verdict.checkpoints_lost = effects
        .lines()
        .filter(|line| line.starts_with(r#"{"saved""#) && !saved.insert(*line))
        .count();
    verdict.violations = verdict.checkpoints_lost;
    let mut scripts = Vec::new();
    for (number, ((kind, observed), runs)) in kinds.iter().zip(calls).zip(runs).enumerate() {
        let faults = injected.iter().filter(|fault| fault.may_have_hit(observed));
        let faults_met = faults.count();
        match *kind {
            CallKind::Script(kind) => scripts.push(SentScript {
                number,
                kind,
                observed,
                faults_met,
            }),
            kind => verdict.check_call(number, kind, observed, runs, faults_met),
        }
    }
    verdict.scripts = script_judge::judge(scripts, effects);
    verdict.violations += verdict.scripts.violations;
    let recovery = |fault: &InjectedFault| {
        let earlier = kinds
            .iter()
            .zip(calls)
            .filter(|(kind, _)| !matches!(kind, CallKind::Script(script) if script.sleeps()))
            .map(|(_, observed)| observed)
            .filter(|observed| observed.sent_at.is_some_and(|at| at <= fault.healed));
        earlier
            .filter_map(|observed| observed.answered_at)
            .max()
            .map_or(0.0, |at| (at - fault.healed).as_secs_f64())
    };
    let mut recoveries: Vec<_> = injected.iter().map(recovery).collect();
    recoveries.sort_by(f64::total_cmp);
    Verdict {
        recovery_median_seconds: percentile(&recoveries, 50),
        recovery_longest_seconds: percentile(&recoveries, 100),
        ..verdict
    }
}

impl Verdict {
    fn check_call(
        &mut self,
        number: usize,
        kind: CallKind,
        observed: &ObservedCall,
        runs: u32,
        faults_met: usize,
    ) {
        let is_unrepeatable = matches!(
            kind,
            CallKind::Unrepeatable
                | CallKind::Locked
                | CallKind::Workflow
                | CallKind::Api
                | CallKind::Resident
        );
        let has_succeeded = observed.ended_as(Status::Success, None);
        let is_unknown = observed.ended_as(Status::Error, Some(Code::OUTCOME_UNKNOWN))
            || observed.step_errors == [Code::OUTCOME_UNKNOWN];
        let is_excused = is_unrepeatable && is_unknown && faults_met > 0;
        let is_right = is_excused
            || (has_succeeded && observed.results.contains(&parameters(number).to_string()));
        self.calls += 1;
        self.succeeded += usize::from(has_succeeded);
        self.outcome_unknown += usize::from(is_excused);
        self.run_again += usize::from(!is_unrepeatable && runs > 1);
        for (is_broken, count, what) in [
            (!observed.is_complete(), &mut self.lost, "lost"),
            (
                observed.has_two_outcomes(),
                &mut self.two_outcomes,
                "two outcomes",
            ),
            (
                is_unrepeatable && runs > 1,
                &mut self.effects_repeated,
                "effect repeated",
            ),
            (
                has_succeeded && kind != CallKind::Echo && runs == 0,
                &mut self.successes_without_effect,
                "success without an effect",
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
                    "call {number} ({kind:?}): {what}; ran {runs} times; ended as {:?}",
                    observed.outcomes
                ));
            }
        }
    }

    pub(super) fn print(&self) {
        say!(
            "{} calls, {} scripts and {} faults in {:.0} s, seed {}\n",
            self.calls,
            self.scripts.sent,
            self.faults,
            self.seconds,
            self.seed
        );
        let counts = [
            ("succeeded", self.succeeded),
            (
                "unrepeatable, under way at a fault, E3109",
                self.outcome_unknown,
            ),
            ("repeatable, run again", self.run_again),
            ("VIOLATION: lost", self.lost),
            ("VIOLATION: two outcomes", self.two_outcomes),
            ("VIOLATION: effect repeated", self.effects_repeated),
            ("VIOLATION: checkpoint lost", self.checkpoints_lost),
            (
                "VIOLATION: success without an effect",
                self.successes_without_effect,
            ),
            (
                "VIOLATION: any other failure or result",
                self.wrong_outcomes,
            ),
        ];
        print_table(
            ["CALLS", ""],
            counts.map(|(what, count)| [count.to_string(), what.to_owned()]),
        );
        say!("");
        self.scripts.print();
        say!(
            "\nRecovery took {:.1} s at the median and {:.1} s at most.",
            self.recovery_median_seconds,
            self.recovery_longest_seconds
        );
        for example in &self.examples {
            say!("{example}");
        }
        say!("{} violations.", self.violations);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_broken_promise_is_counted() {
        let now = Instant::now();
        let ended = |number, outcomes: &[(&'static str, Option<&str>)]| ObservedCall {
            sent_at: Some(now),
            answered_at: Some(now),
            outcomes: outcomes
                .iter()
                .map(|(status, code)| (*status, code.map(str::to_owned)))
                .collect(),
            results: [parameters(number).to_string()].into(),
            final_event_ids: ["one".to_owned()].into(),
            ..ObservedCall::default()
        };
        let success = ("success", None);
        let unknown = ("error", Some("E3109"));
        let calls = [
            ended(0, &[success]),
            ObservedCall::default(),
            ended(2, &[success, unknown]),
            ended(3, &[success]),
            ended(4, &[success]),
            ended(5, &[unknown]),
        ];
        let effects = [0, 2, 3, 3]
            .map(|number| parameters(number).to_string())
            .join("\n");
        let counts = |injected: &[InjectedFault]| {
            let verdict = judge(
                &[CallKind::Unrepeatable; 6],
                &calls,
                &effects,
                injected,
                0,
                0.0,
            );
            [
                verdict.lost,
                verdict.two_outcomes,
                verdict.effects_repeated,
                verdict.successes_without_effect,
                verdict.wrong_outcomes,
            ]
        };
        let saved = [1, 2, 2]
            .map(|at| format!(r#"{{"saved":{at}}}"#))
            .join("\n");
        assert_eq!(judge(&[], &[], &saved, &[], 0, 0.0).violations, 1);
        assert_eq!(counts(&[]), [1, 1, 1, 1, 1]);
        assert_eq!(
            counts(&[InjectedFault {
                began: now,
                healed: now,
                is_harmless: false
            }]),
            [1, 1, 1, 1, 0]
        );
    }
}

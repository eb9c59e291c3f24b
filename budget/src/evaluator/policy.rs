//! Compiles and evaluates a tenant's Rego policies. Whatever goes wrong in an evaluation denies the
//! call.

use std::collections::BTreeMap;
use std::num::NonZeroU32;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use regorus::utils::limits::ExecutionTimerConfig;
use regorus::{Engine, Value};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};
use toolbus_schemas::json::Tree;
use toolbus_schemas::{CallError, Code};

use super::policy_names::{self, RULES};

const MAX_POLICY_BYTES: usize = 64 * 1024;
/// The CPU time for all of one call's policies together. The engine checks it between built-in
/// functions. A built-in that never returns is stopped by the limit on the whole job.
const TIME_LIMIT: Duration = Duration::from_millis(100);
const MAX_TRIES: usize = 3;
const MAX_REASONS: usize = 16;
const MAX_RANGE_LENGTH: usize = 10_000;
const MAX_EXACT_DIGITS: usize = 400;

/// A compiled policy. Each has its own engine, so that no policy can break or redefine another.
pub(super) struct CompiledPolicy {
    name: String,
    /// The engine and which of [`RULES`] the policy defines, or the reason that it does not
    /// compile.
    engine: Result<(Engine, [bool; 2]), String>,
}

#[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Verdict {
    pub denials: Vec<String>,
    pub approval_reasons: Vec<String>,
}

impl CompiledPolicy {
    /// Compiles a policy that an admin has submitted, and checks it for misspelt names.
    pub(super) fn compile(name: &str, rego: &str) -> Result<Self, CallError> {
        let policy = Self::build(name, rego)?;
        policy_names::check(rego)?;
        Ok(policy)
    }

    fn build(name: &str, rego: &str) -> Result<Self, CallError> {
        let engine = build_engine(name, rego).map_err(|error| {
            let (line, problem) = line_and_cause(&error);
            let at = line
                .map(|line| format!(" in line {line}"))
                .unwrap_or_default();
            CallError::for_field(Code::MALFORMED, "rego", format!("is wrong{at}: {problem}"))
                .with_detail("line", line)
        })?;
        Ok(Self {
            name: name.to_owned(),
            engine: Ok(engine),
        })
    }

    /// Compiles a stored policy. One that no longer compiles denies every call.
    pub(super) fn from_stored(name: &str, rego: &str) -> Self {
        Self::build(name, rego).unwrap_or_else(|error| Self {
            name: name.to_owned(),
            engine: Err(error.message),
        })
    }

    fn evaluate(
        &self,
        input: &Value,
        began: Duration,
        verdict: &mut Verdict,
    ) -> anyhow::Result<()> {
        let (engine, has) = self
            .engine
            .as_ref()
            .map_err(|problem| anyhow::anyhow!("{problem}"))?;
        let mut engine = engine.clone();
        engine.set_input(input.clone());
        let lists = [&mut verdict.denials, &mut verdict.approval_reasons];
        for ((rule, list), _) in RULES
            .into_iter()
            .zip(lists)
            .zip(has)
            .filter(|(_, has)| **has)
        {
            let found = eval_rule_with_time_limit(&mut engine, rule, began)?;
            list.extend(
                self.reasons(&found)
                    .with_context(|| format!("`{rule}` must be a set of reasons"))?,
            );
            list.truncate(MAX_REASONS);
        }
        Ok(())
    }

    fn reasons(&self, found: &Value) -> Option<Vec<String>> {
        let say = |reason: &Value| {
            reason
                .as_string()
                .map_or_else(|_| reason.to_string(), |text| text.to_string())
        };
        Some(match found {
            Value::Undefined | Value::Bool(false) => Vec::new(),
            Value::Bool(true) => vec![format!("the policy `{}` says so", self.name)],
            Value::Set(reasons) => reasons.iter().take(MAX_REASONS).map(say).collect(),
            Value::Array(reasons) => reasons.iter().take(MAX_REASONS).map(say).collect(),
            // A rule written as `deny[reason] if` produces an object.
            Value::Object(reasons) => reasons.keys().take(MAX_REASONS).map(say).collect(),
            _ => return None,
        })
    }
}

/// Evaluates the policies. `context` is their whole `input` except for the parameters.
pub(super) fn evaluate_policies(
    policies: &[&CompiledPolicy],
    context: serde_json::Value,
    parameters: &Tree,
) -> Verdict {
    let mut verdict = Verdict::default();
    let input = || -> anyhow::Result<_> {
        let mut input: Value = serde_json::from_value(context)?;
        input
            .as_object_mut()?
            .insert("parameters".into(), to_rego_value(parameters)?);
        Ok(input)
    };
    match input() {
        Ok(input) => {
            let began = cpu_time();
            for policy in policies {
                if let Err(error) = policy.evaluate(&input, began, &mut verdict) {
                    let (line, problem) = line_and_cause(&error);
                    let at = line
                        .map(|line| format!(" in line {line}"))
                        .unwrap_or_default();
                    verdict.denials.push(format!(
                        "the policy `{}` failed{at}: {problem}",
                        policy.name
                    ));
                    break;
                }
            }
        }
        Err(_) => verdict
            .denials
            .push("the parameters hold a number that a policy cannot read".to_owned()),
    }
    verdict
}

/// Integers stay exact, so that no rounding carries one past a policy's bound.
fn to_rego_value(tree: &Tree) -> anyhow::Result<Value> {
    Ok(match tree {
        Tree::Null => Value::Null,
        Tree::Bool(truth) => (*truth).into(),
        Tree::String(text) => text.as_str().into(),
        Tree::Number(digits)
            if digits.len() <= MAX_EXACT_DIGITS && !digits.contains(['.', 'e', 'E']) =>
        {
            Value::from_numeric_string(digits)?
        }
        Tree::Number(text) => text
            .parse()
            .ok()
            .filter(|number: &f64| number.is_finite())
            .context("it is too large")?
            .into(),
        Tree::Array(items) => items
            .iter()
            .map(to_rego_value)
            .collect::<Result<Vec<_>, _>>()?
            .into(),
        Tree::Object(fields) => {
            let fields = fields
                .iter()
                .map(|(name, field)| Ok((name.as_str().into(), to_rego_value(field)?)));
            fields
                .collect::<anyhow::Result<BTreeMap<Value, Value>>>()?
                .into()
        }
    })
}

fn build_engine(name: &str, rego: &str) -> anyhow::Result<(Engine, [bool; 2])> {
    ensure!(
        rego.len() <= MAX_POLICY_BYTES && !rego.contains('\0'),
        "it must be text of at most {MAX_POLICY_BYTES} bytes, with no NUL"
    );
    let mut engine = Engine::new();
    let path = format!("{name}.rego");
    engine.set_strict_builtin_errors(true);
    // Otherwise `print` would write parameters to the log.
    engine.set_gather_prints(true);
    // Replace the engine's own range functions, which its timer cannot interrupt.
    for (function, arguments) in [("numbers.range", 2), ("numbers.range_step", 3)] {
        engine.add_extension(function.to_owned(), arguments, Box::new(bounded_range))?;
    }
    let package =
        engine.add_policy(path.clone(), rego.trim_start_matches('\u{feff}').to_owned())?;
    ensure!(
        package == "data.toolbus",
        "it must begin with `package toolbus`"
    );
    let [denies, requires] = RULES.map(|rule| engine.has_declared_rule_rooted_at(&path, rule));
    let has = [denies?, requires?];
    ensure!(
        has.contains(&true),
        "it has neither `deny` nor `require_approval`"
    );
    for (rule, _) in RULES.into_iter().zip(has).filter(|(_, has)| *has) {
        engine.compile_with_entrypoint(&format!("data.toolbus.{rule}").into())?;
    }
    Ok((engine, has))
}

/// Evaluates a rule within the CPU time limit. The engine's timer uses the wall clock, so a try
/// that timed out only because the machine was busy is repeated.
fn eval_rule_with_time_limit(
    engine: &mut Engine,
    rule: &str,
    began: Duration,
) -> anyhow::Result<Value> {
    for _ in 0..MAX_TRIES {
        let Some(limit) = TIME_LIMIT.checked_sub(cpu_time() - began) else {
            break;
        };
        engine.set_execution_timer_config(ExecutionTimerConfig {
            limit,
            check_interval: NonZeroU32::MIN,
        });
        let started = std::time::Instant::now();
        match engine.eval_rule(format!("data.toolbus.{rule}")) {
            Err(_) if started.elapsed() >= limit => {}
            ended => return ended,
        }
    }
    bail!("it took longer than {} ms", TIME_LIMIT.as_millis())
}

fn bounded_range(arguments: Vec<Value>) -> anyhow::Result<Value> {
    let numbers: Vec<_> = arguments
        .iter()
        .map(Value::as_i64)
        .collect::<Result<_, _>>()?;
    let first = numbers[0];
    let last = numbers[1];
    let step = usize::try_from(*numbers.get(2).unwrap_or(&1))?;
    ensure!(
        step > 0 && first.abs_diff(last) / (step as u64) < MAX_RANGE_LENGTH as u64,
        "a range may have {MAX_RANGE_LENGTH} numbers"
    );
    let values: Vec<_> = match first <= last {
        true => (first..=last).step_by(step).map(Value::from).collect(),
        false => (last..=first)
            .rev()
            .step_by(step)
            .map(Value::from)
            .collect(),
    };
    Ok(values.into())
}

/// Extracts an error's line and cause, leaving out the engine's source excerpt and the offending
/// value.
fn line_and_cause(error: &anyhow::Error) -> (Option<u32>, String) {
    let text = format!("{error:#}");
    let line = text
        .split_once(".rego:")
        .and_then(|(_, place)| place.split(':').next()?.parse().ok());
    let cause = text
        .rsplit_once("\nerror: ")
        .map_or(&*text, |(_, cause)| cause);
    (
        line,
        cause
            .split(" Got `")
            .next()
            .unwrap_or_default()
            .trim()
            .to_owned(),
    )
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn verdict_for(rules: &str, parameters: &str) -> Verdict {
        let policy = CompiledPolicy::compile("p", &format!("package toolbus\n{rules}")).unwrap();
        evaluate_policies(
            &[&policy],
            json!({}),
            &parameters
                .parse::<toolbus_schemas::Json>()
                .unwrap()
                .tree()
                .unwrap(),
        )
    }

    #[test]
    fn each_way_to_write_a_rule_gives_its_reasons() {
        let rules = r#"deny contains "too much" if input.parameters.n > 18446744073709551616
            require_approval[reason] if {
                some n in numbers.range(2, 1); reason := sprintf("%d", [n])
            }"#;
        let verdict = verdict_for(rules, r#"{"n": 18446744073709551617}"#);
        assert_eq!(
            json!([verdict.denials, verdict.approval_reasons]),
            json!([["too much"], ["1", "2"]])
        );
        assert!(
            verdict_for(rules, r#"{"n": 18446744073709551616}"#)
                .denials
                .is_empty()
        );
        assert_eq!(
            verdict_for("deny if true", "{}").denials,
            ["the policy `p` says so"]
        );
    }

    #[test]
    fn whatever_goes_wrong_denies() {
        let slow = "deny contains 1 if { r := numbers.range(1, 9000); \
            some a in r; some b in r; some c in r; a + b + c < 0 }";
        for (rules, parameters, expected) in [
            (
                "\ndeny contains 1 if 1 / input.parameters.n",
                r#"{"n": 0}"#,
                "failed in line 3",
            ),
            (
                "deny contains 1 if upper(input.parameters.n)",
                r#"{"n": 1}"#,
                "expects string",
            ),
            (
                "deny contains 1 if numbers.range(1, 9999999999)",
                "{}",
                "a range may have",
            ),
            (
                r#"deny contains 1 if http.send({"url": "x"})"#,
                "{}",
                "http.send",
            ),
            ("deny := 5", "{}", "must be a set"),
            ("f(x) := f(x)\ndeny contains f(1)", "{}", "failed"),
            (
                "deny contains 1 if input.parameters.n > 1",
                r#"{"n": 1e999999999}"#,
                "",
            ),
            (slow, "{}", "longer than 100 ms"),
        ] {
            let denials = verdict_for(rules, parameters).denials;
            assert!(
                denials.len() == 1 && denials[0].contains(expected),
                "{rules}: {denials:?}"
            );
        }
    }

    #[test]
    fn a_wrong_policy_is_refused_with_its_line() {
        let deep = format!("package toolbus\ndeny := {}", "[\n".repeat(9000));
        for (rego, expected) in [
            (
                "\u{feff}package toolbus\r\n\r\ndeny contains x if {\r\n  1 >\r\n}",
                "in line 5",
            ),
            (
                "package toolbus\ndeny contains 1 if { unknown > 1 }",
                "in line 2",
            ),
            ("package other\ndeny if true", "package toolbus"),
            ("package toolbus\nallow if true", "neither"),
            (&deep, "is wrong"),
        ] {
            let message = CompiledPolicy::compile("p", rego).err().unwrap().message;
            assert!(message.contains(expected), "{message}");
        }
    }
}

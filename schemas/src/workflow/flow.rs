//! One run of a plan: which calls to make next, and how it ended. It is a function of its calls' responses, so whoever
//! takes a run over rebuilds it from the record.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::plan::{Call, OnError, Plan};
use super::{StepReport, StepStatus};
use crate::json::Tree;
use crate::limits::{MIB, RESULT_BYTES};
use crate::{CallError, Code, Json, Outcome, Response};

const MOST_ITEMS: usize = 50_000;
/// Of the items and the results that one run keeps.
const KEPT_BYTES: usize = 32 * MIB;
const CALLS_AT_ONCE: usize = 256;
/// One [`Flow::next`] gives no more parameters once it has this many bytes.
const LAUNCHED_BYTES: usize = 8 * MIB;
/// It stops after this long too, so that costly expressions hold up nothing else.
const TURN: Duration = Duration::from_millis(50);
const LISTED: usize = 100;

/// A call to make.
#[derive(Debug)]
pub struct Launch {
    /// The end of its id.
    pub key: String,
    pub tool_id: String,
    pub tool_version: Option<String>,
    pub parameters: Json,
}

#[derive(Clone, Copy)]
struct Place {
    step: usize,
    item: usize,
    is_undo: bool,
}

#[derive(Default)]
struct Run {
    /// Once the step has begun. One without `for_each` has one.
    items: Option<Vec<Tree>>,
    results: Vec<Tree>,
    launched: usize,
    open: usize,
    failed: Vec<usize>,
    error: Option<CallError>,
    compensated: Option<bool>,
    status: Option<StepStatus>,
}

pub struct Flow<'a> {
    plan: &'a Plan,
    prefix: String,
    scope: Tree,
    runs: Vec<Run>,
    open: HashMap<String, Place>,
    /// Compensations that are yet to be made.
    owed: Vec<(Place, CallError)>,
    failure: Option<CallError>,
    kept_bytes: usize,
    may_have_acted: bool,
    has_more: bool,
    /// Gathers the artifacts and sources of the steps.
    outcome: Outcome,
}

impl<'a> Flow<'a> {
    /// `prefix` and a call's key make its id.
    pub fn new(plan: &'a Plan, prefix: String, parameters: Tree) -> Self {
        Self {
            plan,
            prefix,
            scope: Tree::object([("parameters", parameters), ("steps", Tree::object([]))]),
            runs: plan.steps.iter().map(|_| Run::default()).collect(),
            open: HashMap::new(),
            owed: Vec::new(),
            failure: None,
            kept_bytes: 0,
            may_have_acted: false,
            has_more: false,
            outcome: Outcome::default(),
        }
    }

    /// The calls that are due. One that `exists` was made by an earlier holder of the run, and is given whatever has
    /// happened since; any other only if `may_start`.
    pub fn next(&mut self, exists: impl Fn(&str) -> bool, may_start: bool) -> Vec<Launch> {
        let (plan, mut launches, mut bytes) = (self.plan, Vec::new(), 0);
        let began = Instant::now();
        self.has_more = false;
        loop {
            let ended = self.ended();
            for (at, step) in plan.steps.iter().enumerate() {
                if self.runs[at].items.is_none() && step.needs.iter().all(|need| self.runs[*need].status.is_some()) {
                    if self.kept_bytes > KEPT_BYTES || self.is_out_of_time(began) {
                        continue;
                    }
                    self.begin(at);
                }
                while let Run { items: Some(items), status: None, launched, open, .. } = &self.runs[at]
                    && *launched < items.len()
                    && bytes < LAUNCHED_BYTES
                {
                    let place = Place { step: at, item: *launched, is_undo: false };
                    let has_room = *open < step.concurrency && self.open.len() < CALLS_AT_ONCE;
                    if !(may_start && has_room && self.failure.is_none() || exists(&self.key(place)))
                        || self.is_out_of_time(began)
                    {
                        break;
                    }
                    self.runs[at].launched += 1;
                    let launch = self.launch(place, &step.call, None);
                    bytes += launch.as_ref().map_or(0, |launch| launch.parameters.as_str().len());
                    launches.extend(launch);
                }
            }
            if self.ended() == ended {
                break;
            }
        }
        for (place, error) in std::mem::take(&mut self.owed) {
            let is_due = may_start && self.open.len() < CALLS_AT_ONCE || exists(&self.key(place));
            match &plan.steps[place.step].on_error {
                OnError::Compensate(call) if is_due && bytes < LAUNCHED_BYTES && !self.is_out_of_time(began) => {
                    let launch = self.launch(place, call, Some(&error));
                    bytes += launch.as_ref().map_or(0, |launch| launch.parameters.as_str().len());
                    launches.extend(launch);
                }
                _ => self.owed.push((place, error)),
            }
        }
        launches
    }

    /// Whether the last [`Self::next`] ran out of time, and is to be called again.
    pub fn has_more(&self) -> bool {
        self.has_more
    }

    fn is_out_of_time(&mut self, began: Instant) -> bool {
        self.has_more |= began.elapsed() > TURN;
        self.has_more
    }

    /// Fails the run once it holds too much.
    fn keep(&mut self, bytes: usize) -> Result<(), CallError> {
        self.kept_bytes += bytes;
        if self.kept_bytes <= KEPT_BYTES {
            return Ok(());
        }
        let message =
            format!("the steps' items and results are over {} MiB together: pass artifacts", KEPT_BYTES / MIB);
        Err(self.failure.get_or_insert_with(|| CallError::new(Code::TOO_LARGE, message)).clone())
    }

    /// Takes a call's final response.
    pub fn note(&mut self, key: &str, response: Response) {
        self.may_have_acted |= response.error.as_ref().is_none_or(|error| error.details.contains_key("may_have_acted"));
        let Some(place) = self.open.remove(key) else { return };
        if let Err(error) = self.keep(response.result.as_ref().map_or(0, |result| result.as_str().len())) {
            return self.settle(place, Tree::Null, Some(error));
        }
        if self.plan.is_batch {
            return self.settle(place, tree_of(&response), response.error);
        }
        let Outcome { artifacts, sources, .. } = &mut self.outcome;
        artifacts.extend(response.artifacts.into_iter().take(LISTED - artifacts.len()));
        for source in response.sources {
            if sources.len() < LISTED && !sources.contains(&source) {
                sources.push(source);
            }
        }
        match response.result.map(|result| result.lenient_tree()).transpose() {
            Ok(result) => self.settle(place, result.unwrap_or(Tree::Null), response.error),
            Err(error) => self.settle(place, Tree::Null, Some(CallError::at(Code::TOO_LARGE, "result", error))),
        }
    }

    /// Once a step has failed the run: the calls that need not start any more.
    pub fn needless(&self) -> Vec<&str> {
        let open = self.open.iter().filter(|(_, place)| self.failure.is_some() && !place.is_undo);
        open.map(|(key, _)| key.as_str()).collect()
    }

    /// For when no call is open and none is due. `stop` is why the run was cut short.
    pub fn finish(mut self, stop: Option<CallError>) -> Outcome {
        let mut outcome = std::mem::take(&mut self.outcome);
        if !self.plan.is_batch || stop.is_some() || self.failure.is_some() {
            let names = self.plan.steps.iter().map(|step| step.name.clone());
            *outcome.steps = names.enumerate().map(|(at, name)| (name, self.report(at))).collect();
        }
        let is_whole = self.runs.iter().all(|run| run.status.is_some()) && self.failure.is_none();
        let stop = stop.filter(|_| !is_whole || self.runs.iter().any(|run| run.error.is_some()));
        match stop.or(self.failure.take()).map_or_else(|| self.result(), Err) {
            Ok(result) => outcome.result = Some(result),
            Err(error) if self.may_have_acted => outcome.error = Some(error.after_side_effect()),
            Err(error) => outcome.error = Some(error),
        }
        outcome
    }

    fn ended(&self) -> usize {
        self.runs.iter().filter(|run| run.status.is_some()).count()
    }

    fn key(&self, Place { step, item, is_undo }: Place) -> String {
        let step = &self.plan.steps[step];
        let item = if step.for_each.is_some() { format!(".{item}") } else { String::new() };
        format!("{}{item}{}", step.name, if is_undo { ".undo" } else { "" })
    }

    fn begin(&mut self, at: usize) {
        let step = &self.plan.steps[at];
        let items = || match step.for_each.as_ref().map(|items| items.value(&self.scope)).transpose()? {
            None => Ok(vec![Tree::Null]),
            Some(Tree::Array(items)) if items.len() <= MOST_ITEMS => Ok(items),
            Some(_) => {
                let problem = format!("must give a list of at most {MOST_ITEMS} items");
                Err(CallError::at(Code::SCHEMA_VIOLATION, "for_each", problem))
            }
        };
        let holds = step.when.as_ref().map_or(Ok(true), |when| when.holds(&self.scope)).map_err(CallError::from);
        let items = holds.and_then(|holds| holds.then(items).transpose());
        let bytes =
            items.iter().flatten().flatten().map(|item| item.to_json().as_str().len() + size_of::<Tree>()).sum();
        let items = self.keep(bytes).and(items);
        self.runs[at].items = Some(Vec::new());
        match items {
            Ok(None) => self.end(at, StepStatus::Skipped),
            Ok(Some(items)) if items.is_empty() => self.end(at, StepStatus::Success),
            Ok(Some(items)) => {
                (self.runs[at].results, self.runs[at].items) = (vec![Tree::Null; items.len()], Some(items));
            }
            Err(error) => {
                self.fail(at, error);
                self.end(at, StepStatus::Failed);
            }
        }
    }

    /// A call whose parameters cannot be worked out fails here.
    fn launch(&mut self, place: Place, call: &Call, error: Option<&CallError>) -> Option<Launch> {
        let run = &mut self.runs[place.step];
        run.open += usize::from(!place.is_undo);
        self.scope.set("item", run.items.iter().find_map(|items| items.get(place.item).cloned()).unwrap_or(Tree::Null));
        self.scope.set("index", Tree::Number(place.item.to_string()));
        self.scope.set("error", error.map_or(Tree::Null, tree_of));
        let parameters = match call.parameters.value(&self.scope) {
            Ok(parameters) => parameters.to_json(),
            Err(why) => {
                self.settle(place, Tree::Null, Some(why.into()));
                return None;
            }
        };
        let key = self.key(place);
        self.open.insert(key.clone(), place);
        Some(Launch { key, tool_id: call.tool_id.clone(), tool_version: call.tool_version.clone(), parameters })
    }

    fn settle(&mut self, place: Place, result: Tree, error: Option<CallError>) {
        let run = &mut self.runs[place.step];
        if place.is_undo {
            run.compensated = Some(run.compensated.unwrap_or(true) && error.is_none());
            return;
        }
        (run.open, run.results[place.item]) = (run.open - 1, result);
        if let Some(error) = error {
            run.failed.push(place.item);
            if matches!(self.plan.steps[place.step].on_error, OnError::Compensate(_)) && error.code != Code::CANCELLED {
                self.owed.push((Place { is_undo: true, ..place }, error.clone()));
            }
            // The lowest index, whatever the order in which the items ended.
            if run.failed.iter().all(|item| place.item <= *item) {
                run.error = None;
            }
            self.fail(place.step, error);
        }
        let run = &self.runs[place.step];
        if run.open == 0 && run.launched == run.results.len() {
            self.end(place.step, if run.error.is_some() { StepStatus::Failed } else { StepStatus::Success });
        }
    }

    fn fail(&mut self, at: usize, error: CallError) {
        let step = &self.plan.steps[at];
        // A call that was cancelled because another had failed is not the cause.
        let cause = self.failure.as_ref().map(|failure| failure.details.get("cause").and_then(|code| code.as_str()));
        let was_a_cancel = cause == Some(Some(&Code::CANCELLED.to_string())) && error.code != Code::CANCELLED;
        if !matches!(step.on_error, OnError::Continue) && (cause.is_none() || was_a_cancel) {
            let failure = CallError::new(Code::STEP_FAILED, format!("the step `{}` failed with {error}", step.name));
            self.failure = Some(failure.with("step", step.name.as_str()).with("cause", error.code.to_string()));
        }
        self.runs[at].error.get_or_insert(error);
    }

    /// Shows the step to those after it.
    fn end(&mut self, at: usize, status: StepStatus) {
        let (step, run) = (&self.plan.steps[at], &mut self.runs[at]);
        run.status = Some(status);
        let mut results = std::mem::take(&mut run.results);
        let result = match status {
            StepStatus::Skipped => Tree::Null,
            _ if step.for_each.is_some() => Tree::Array(results),
            _ => results.pop().unwrap_or(Tree::Null),
        };
        let error = run.error.as_ref().map_or(Tree::Null, tree_of);
        let shown = Tree::object([("status", status.as_str().into()), ("result", result), ("error", error)]);
        if let Tree::Object(scope) = &mut self.scope
            && let Some(steps) = scope.get_mut("steps")
        {
            steps.set(&step.name, shown);
        }
    }

    fn report(&self, at: usize) -> StepReport {
        let (step, run) = (&self.plan.steps[at], &self.runs[at]);
        let error_code = run.error.as_ref().map(|error| error.code);
        let status = match (run.status, error_code) {
            (_, Some(Code::CANCELLED)) => StepStatus::Cancelled,
            (_, Some(_)) => StepStatus::Failed,
            (Some(status), None) => status,
            (None, None) if run.launched > 0 => StepStatus::Cancelled,
            (None, None) => StepStatus::NotRun,
        };
        let mut failed_items = if step.for_each.is_some() { run.failed.clone() } else { Vec::new() };
        failed_items.sort_unstable();
        failed_items.truncate(LISTED);
        StepReport {
            status,
            invocation_id: (run.launched > 0).then(|| format!("{}{}", self.prefix, step.name)),
            error_code,
            items: step.for_each.as_ref().and(run.items.as_ref()).map(Vec::len),
            failed_items,
            compensated: run.compensated,
        }
    }

    fn result(&self) -> Result<Json, CallError> {
        let steps = self.scope.get("steps");
        let results = self.plan.steps.iter().map(|step| (&*step.name, steps.get(&step.name).get("result").clone()));
        let result = match &self.plan.result {
            Some(shape) => shape
                .value(&self.scope)
                .map_err(|why| CallError::at(Code::STEP_FAILED, "result", format!("has no value: {why}")))?,
            None if self.plan.is_batch => {
                Tree::object([("items", Tree::Array(results.map(|(_, each)| each).collect()))])
            }
            None => Tree::object(results),
        };
        let problem = format!("is over {} MiB: each step's own can be read under its id", RESULT_BYTES / MIB);
        let result = Some(result.to_json()).filter(|result| result.as_str().len() <= RESULT_BYTES);
        result.ok_or_else(|| CallError::at(Code::TOO_LARGE, "result", problem))
    }
}

fn tree_of(value: &impl serde::Serialize) -> Tree {
    Json::of(value).ok().and_then(|json| json.lenient_tree().ok()).unwrap_or(Tree::Null)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::workflow::Workflow;

    /// Each call that was ever made, and its response once it has ended.
    type Record = BTreeMap<String, (Launch, Option<Response>)>;

    fn due(flow: &mut Flow, record: &Record, may_start: bool) -> Vec<Launch> {
        let mut launches = flow.next(|key| record.contains_key(key), may_start);
        while flow.has_more() {
            launches.extend(flow.next(|key| record.contains_key(key), may_start));
        }
        launches
    }

    #[test]
    fn items_count_towards_what_a_run_may_hold() {
        let step = json!({"tool_id": "t", "for_each": "parameters", "on_error": "continue"});
        let steps = (0..500).map(|at| (format!("s{at}"), step.clone())).collect();
        let plan = Plan::of(&Workflow { steps, result: None }).unwrap();
        let mut flow = Flow::new(&plan, String::new(), Tree::Array(vec![Tree::String("x".repeat(7 * MIB))]));
        assert_eq!(due(&mut flow, &Record::new(), true).len(), 4);
        assert_eq!(flow.finish(None).error.unwrap().code, Code::TOO_LARGE);
    }

    fn take_over<'a>(plan: &'a Plan, record: &Record) -> Flow<'a> {
        let mut flow = Flow::new(plan, String::new(), Tree::Null);
        while let launches @ [_, ..] = &due(&mut flow, record, false)[..] {
            for Launch { key, parameters, .. } in launches {
                assert_eq!(*parameters, record[key].0.parameters);
                record[key].1.clone().into_iter().for_each(|response| flow.note(key, response));
            }
        }
        flow
    }

    proptest! {
        #![proptest_config(crate::seeded(400))]

        #[test]
        fn a_run_that_changes_hands_anywhere_makes_each_call_once_and_accounts_for_all(
            steps in prop::collection::vec((any::<u8>(), 0..5_u8, 0..3_usize, 0..6_u8), 1..8),
            choices in prop::collection::vec((any::<usize>(), any::<bool>()), 64),
        ) {
            let mut source = json!({});
            for (at, (needs, kind, on_error, luck)) in steps.iter().enumerate() {
                let read: Vec<_> = (0..at).filter(|other| needs >> other & 1 == 1).map(|other| format!("${{steps.s{other}.status}}")).collect();
                source[format!("s{at}")] = json!({
                    "tool_id": if *luck == 0 { "fails" } else { "echo" },
                    "parameters": {"read": read},
                    "when": *kind != 0,
                    "for_each": (*kind == 1).then(|| json!({"items": [1, 2, 3], "concurrency": 2})),
                    "on_error": ([json!("fail"), json!("continue"), json!({"tool_id": "undo"})][*on_error]),
                });
            }
            let plan = Plan::of(&Workflow { steps: source, result: None }).unwrap();
            let mut record = Record::new();
            let mut flow = take_over(&plan, &record);
            for (choice, changes_hands) in choices {
                for launch in due(&mut flow, &record, true) {
                    prop_assert!(!launch.parameters.as_str().contains("null"), "it began before what it reads had ended");
                    prop_assert!(record.insert(launch.key.clone(), (launch, None)).is_none());
                }
                let mut open: Vec<_> = record.values_mut().filter(|(_, response)| response.is_none()).collect();
                let Some(at) = choice.checked_rem(open.len()) else { break };
                let (launch, response) = &mut *open[at];
                let fails = (launch.tool_id == "fails").then(|| CallError::new(Code::TOOL_FAILED, "no").into());
                let ended = response.insert(Response::new(fails.or(Some(Outcome::success(launch.parameters.clone())))));
                flow.note(&launch.key, ended.clone());
                if changes_hands {
                    flow = take_over(&plan, &record);
                }
            }
            prop_assert!(flow.open.is_empty() && flow.owed.is_empty());
            let outcome = flow.finish(None);
            let must_fail = steps.iter().any(|(_, kind, on_error, luck)| *kind != 0 && *on_error != 1 && *luck == 0);
            prop_assert_eq!(outcome.error.is_some(), must_fail);
            for (name, report) in outcome.steps.iter() {
                let was_called = record.keys().any(|key| key.starts_with(name));
                prop_assert_eq!(was_called, report.invocation_id.is_some());
                prop_assert!(must_fail || report.status != StepStatus::NotRun);
            }
        }
    }
}

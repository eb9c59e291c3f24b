//! One run of a workflow plan: which calls to make next, and how the run ended.
//!
//! A run's state depends only on its calls' responses, so a coordinator that takes a run over can
//! rebuild it from the database.

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::limits::{MAX_ARTIFACT_BYTES, MIB};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::workflow::{StepReport, StepStatus};
use toolbus_schemas::{CallError, Code, Json, Outcome, Response};

use super::plan::{CallTemplate, OnError, WorkflowPlan};
use super::scope::{EndedStep, ExpressionScope, tree_of};

const MAX_ITEMS: usize = 50_000;
/// The most JSON text that one run may retain as items and results.
const MAX_RETAINED_BYTES: usize = 32 * MIB;
/// The most memory that those items and results may take once parsed.
const MAX_RETAINED_WEIGHT: usize = 128 * MIB;
const CALL_CONCURRENCY: usize = 256;
/// One pass of [`WorkflowRun::next_calls`] stops once the parameters that it has produced reach
/// this size.
const MAX_PARAMETER_BYTES_PER_PASS: usize = 8 * MIB;
/// A pass also stops after this long, so that expensive expressions do not block other work.
const MAX_TIME_PER_PASS: Duration = Duration::from_millis(50);
const MAX_LISTED: usize = 100;

/// A call that the run needs to have made.
#[derive(Debug)]
pub struct StepCall {
    /// The suffix of the call's id, after the run's prefix.
    pub key: String,
    pub tool_id: String,
    pub tool_version: Option<String>,
    pub parameters: Json,
    /// JSON Pointers to the parameters that are derived from sensitive data.
    pub sensitive: Vec<String>,
    /// Whether the call undoes a failed step.
    pub is_compensation: bool,
}

/// Which new calls a run may make.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MayStart {
    Anything,
    /// The run was cancelled or has timed out, but must still make its compensating calls.
    Compensations,
    Nothing,
}

/// Where a call belongs in the plan, by step index and item index.
#[derive(Clone, Copy)]
struct CallPosition {
    step: usize,
    item: usize,
    is_compensation: bool,
}

#[derive(Default)]
struct StepState {
    /// Set once the step has begun. A step without `for_each` has a single null item.
    items: Option<Vec<Tree>>,
    results: Vec<Tree>,
    /// The artifacts of each item's call, by item index.
    artifacts: BTreeMap<usize, Vec<Artifact>>,
    is_sensitive: bool,
    is_truncated: bool,
    launched: usize,
    in_flight: usize,
    failed_items: Vec<usize>,
    error: Option<CallError>,
    compensated: Option<bool>,
    status: Option<StepStatus>,
}

pub struct WorkflowRun<'a> {
    plan: &'a WorkflowPlan,
    prefix: String,
    scope: ExpressionScope,
    step_states: Vec<StepState>,
    /// The calls that have been made and have not finished, by key.
    in_flight: HashMap<String, CallPosition>,
    /// The compensating calls that have not been made yet, each with the error that it compensates
    /// for.
    pending_compensations: Vec<(CallPosition, CallError)>,
    failure: Option<CallError>,
    retained_bytes: usize,
    retained_weight: usize,
    may_have_acted: bool,
    has_more: bool,
    /// Accumulates the steps' artifacts, sources and flags for the run's own response.
    outcome: Outcome,
}

impl<'a> WorkflowRun<'a> {
    /// A call's id is `prefix` followed by the call's key. `sensitive` holds JSON Pointers into
    /// `parameters`.
    pub fn new(
        plan: &'a WorkflowPlan,
        prefix: String,
        parameters: Tree,
        sensitive: &[String],
    ) -> Self {
        Self {
            plan,
            prefix,
            scope: ExpressionScope::new(parameters, sensitive),
            step_states: plan.steps.iter().map(|_| StepState::default()).collect(),
            in_flight: HashMap::new(),
            pending_compensations: Vec::new(),
            failure: None,
            retained_bytes: 0,
            retained_weight: 0,
            may_have_acted: false,
            has_more: false,
            outcome: Outcome::default(),
        }
    }

    /// Returns the calls that are due.
    ///
    /// A call for which `exists` is true was made by an earlier owner of the run, and is returned
    /// whatever has happened since. Any other call is returned only if `may_start` allows it.
    pub fn next_calls(
        &mut self,
        exists: impl Fn(&str) -> bool,
        may_start: MayStart,
    ) -> Vec<StepCall> {
        let plan = self.plan;
        let mut launches = Vec::new();
        let mut bytes = 0;
        let began = Instant::now();
        self.has_more = false;
        loop {
            let ended = self.ended_step_count();
            for (at, step) in plan.steps.iter().enumerate() {
                if self.step_states[at].items.is_none()
                    && step
                        .needs
                        .iter()
                        .all(|need| self.step_states[*need].status.is_some())
                {
                    if self.is_too_large() || self.is_out_of_time(began) {
                        continue;
                    }
                    self.begin_step(at);
                }
                while let StepState {
                    items: Some(items),
                    status: None,
                    launched,
                    in_flight: open,
                    ..
                } = &self.step_states[at]
                    && *launched < items.len()
                    && bytes < MAX_PARAMETER_BYTES_PER_PASS
                {
                    let place = CallPosition {
                        step: at,
                        item: *launched,
                        is_compensation: false,
                    };
                    let has_room =
                        *open < step.concurrency && self.in_flight.len() < CALL_CONCURRENCY;
                    let is_allowed = may_start == MayStart::Anything && self.failure.is_none();
                    if !(is_allowed && has_room || exists(&self.call_key(place)))
                        || self.is_out_of_time(began)
                    {
                        break;
                    }
                    self.step_states[at].launched += 1;
                    let launch = self.prepare_call(place, &step.call, None);
                    bytes += launch
                        .as_ref()
                        .map_or(0, |launch| launch.parameters.as_str().len());
                    launches.extend(launch);
                }
            }
            if self.ended_step_count() == ended {
                break;
            }
        }
        for (place, error) in std::mem::take(&mut self.pending_compensations) {
            let is_due = may_start != MayStart::Nothing && self.in_flight.len() < CALL_CONCURRENCY
                || exists(&self.call_key(place));
            match &plan.steps[place.step].on_error {
                OnError::Compensate(call)
                    if is_due
                        && bytes < MAX_PARAMETER_BYTES_PER_PASS
                        && !self.is_out_of_time(began) =>
                {
                    let launch = self.prepare_call(place, call, Some(&error));
                    bytes += launch
                        .as_ref()
                        .map_or(0, |launch| launch.parameters.as_str().len());
                    launches.extend(launch);
                }
                _ => self.pending_compensations.push((place, error)),
            }
        }
        launches
    }

    /// Whether the last [`Self::next_calls`] ran out of time and must be called again.
    pub fn has_more(&self) -> bool {
        self.has_more
    }

    fn is_out_of_time(&mut self, began: Instant) -> bool {
        self.has_more |= began.elapsed() > MAX_TIME_PER_PASS;
        self.has_more
    }

    /// Estimates the memory that the run's items and results take.
    pub fn weight(&self) -> usize {
        self.retained_weight.min(MAX_RETAINED_WEIGHT)
    }

    fn is_too_large(&self) -> bool {
        self.retained_bytes > MAX_RETAINED_BYTES || self.retained_weight > MAX_RETAINED_WEIGHT
    }

    /// Adds `size` to what the run retains, and fails the run if that is now too much.
    fn count_retained(&mut self, size: JsonSize) -> Result<(), CallError> {
        self.retained_bytes += size.bytes;
        self.retained_weight += size.weight();
        if !self.is_too_large() {
            return Ok(());
        }
        let text = MAX_RETAINED_BYTES / MIB;
        let parsed = MAX_RETAINED_WEIGHT / MIB;
        let message = format!(
            "the steps' items and results are over {text} MiB together, or {parsed} MiB once parsed: pass artifacts"
        );
        Err(self
            .failure
            .get_or_insert_with(|| CallError::new(Code::TOO_LARGE, message))
            .clone())
    }

    /// Returns the artifact whose content must replace the response's result before the response is
    /// recorded. If the run has no room for that content, this returns `None`, and recording the
    /// response fails the run.
    pub fn result_artifact_to_load<'r>(&self, response: &'r Response) -> Option<&'r Artifact> {
        let has_room = |artifact: &&Artifact| {
            self.retained_bytes + artifact.bytes as usize <= MAX_RETAINED_BYTES
        };
        response
            .result_artifact()
            .filter(has_room)
            .filter(|_| !self.plan.is_batch)
    }

    /// Fails the run for a reason that is not the fault of any step.
    pub fn abandon(&mut self, error: CallError) {
        self.failure.get_or_insert(error);
    }

    /// Records a call's final response.
    pub fn record_response(&mut self, key: &str, response: Response) {
        self.may_have_acted |= response
            .error
            .as_ref()
            .is_none_or(|error| error.details.contains_key("may_have_acted"));
        let Some(place) = self.in_flight.remove(key) else {
            return;
        };
        self.merge_flags(place, &response);
        let result_size = match response.result_artifact().filter(|_| !self.plan.is_batch) {
            Some(artifact) => JsonSize {
                bytes: artifact.bytes as usize,
                values: 0,
            },
            None => response
                .result
                .as_ref()
                .map(|result| JsonSize::of(result.as_str()))
                .unwrap_or_default(),
        };
        if self
            .count_retained(
                [result_size, JsonSize::of(to_bytes(&response.artifacts))]
                    .into_iter()
                    .sum(),
            )
            .is_err()
        {
            // The run has failed, but the call's own outcome stands, so it is compensated only if
            // it failed.
            return self.finish_call(place, Tree::Null, response.error);
        }
        if self.plan.is_batch {
            return self.finish_call(place, tree_of(&response), response.error);
        }
        self.collect_artifacts_and_sources(place, &response);
        match response
            .result
            .map(|result| result.lenient_tree())
            .transpose()
        {
            Ok(result) => self.finish_call(place, result.unwrap_or(Tree::Null), response.error),
            Err(error) => self.finish_call(
                place,
                Tree::Null,
                Some(CallError::for_field(Code::TOO_LARGE, "result", error)),
            ),
        }
    }

    /// Copies the flags that describe a call's result, such as `truncated`, to its step and to the
    /// run's result.
    fn merge_flags(
        &mut self,
        place: CallPosition,
        Response {
            execution_metadata: flags,
            ..
        }: &Response,
    ) {
        let run = &mut self.step_states[place.step];
        run.is_sensitive |= flags.sensitive;
        run.is_truncated |= flags.truncated;
        let own = &mut self.outcome.execution_metadata;
        own.sensitive |= flags.sensitive;
        own.truncated |= flags.truncated;
        own.masked |= flags.masked;
        own.result_repaired |= flags.result_repaired;
    }

    /// Keeps a call's artifacts for later steps, and the first [`MAX_LISTED`] artifacts and sources
    /// for the run's own response.
    fn collect_artifacts_and_sources(&mut self, place: CallPosition, response: &Response) {
        if !place.is_compensation && !response.artifacts.is_empty() {
            self.step_states[place.step]
                .artifacts
                .insert(place.item, response.artifacts.clone());
        }
        let Outcome {
            artifacts,
            sources,
            execution_metadata,
            ..
        } = &mut self.outcome;
        artifacts.extend(response.artifacts.iter().cloned());
        for source in &response.sources {
            if sources.len() <= MAX_LISTED && !sources.contains(source) {
                sources.push(source.clone());
            }
        }
        execution_metadata.truncated |= artifacts.len().max(sources.len()) > MAX_LISTED;
        artifacts.truncate(MAX_LISTED);
        sources.truncate(MAX_LISTED);
    }

    /// Returns the keys of the calls in flight, except for compensations.
    pub fn in_flight_step_calls(&self) -> Vec<&str> {
        self.in_flight
            .iter()
            .filter(|(_, place)| !place.is_compensation)
            .map(|(key, _)| key.as_str())
            .collect()
    }

    /// Returns the keys of the calls that are no longer needed because the run has failed.
    pub fn calls_to_cancel(&self) -> Vec<&str> {
        if self.failure.is_some() {
            self.in_flight_step_calls()
        } else {
            Vec::new()
        }
    }

    /// Builds the run's outcome. Call this when no call is in flight or due. `stop` is the reason
    /// that the run was cut short, if it was.
    pub fn finish(mut self, stop: Option<CallError>) -> Outcome {
        let mut outcome = std::mem::take(&mut self.outcome);
        for (place, _) in &self.pending_compensations {
            self.step_states[place.step].compensated = Some(false);
        }
        if !self.plan.is_batch || stop.is_some() || self.failure.is_some() {
            let names = self.plan.steps.iter().map(|step| step.name.clone());
            *outcome.steps = names
                .enumerate()
                .map(|(at, name)| (name, self.step_report(at)))
                .collect();
        }
        let is_whole =
            self.step_states.iter().all(|run| run.status.is_some()) && self.failure.is_none();
        let stop =
            stop.filter(|_| !is_whole || self.step_states.iter().any(|run| run.error.is_some()));
        match stop
            .or(self.failure.take())
            .map_or_else(|| self.build_result(), Err)
        {
            Ok(result) => outcome.result = Some(result),
            Err(error) if self.may_have_acted => outcome.error = Some(error.mark_may_have_acted()),
            Err(error) => outcome.error = Some(error),
        }
        outcome
    }

    fn ended_step_count(&self) -> usize {
        self.step_states
            .iter()
            .filter(|run| run.status.is_some())
            .count()
    }

    fn call_key(
        &self,
        CallPosition {
            step,
            item,
            is_compensation: is_undo,
        }: CallPosition,
    ) -> String {
        let step = &self.plan.steps[step];
        let item = if step.for_each.is_some() {
            format!(".{item}")
        } else {
            String::new()
        };
        format!("{}{item}{}", step.name, if is_undo { ".undo" } else { "" })
    }

    fn begin_step(&mut self, at: usize) {
        let step = &self.plan.steps[at];
        let items = || match step
            .for_each
            .as_ref()
            .map(|items| self.scope.evaluate(items))
            .transpose()?
        {
            None => Ok(vec![Tree::Null]),
            Some(Tree::Array(items)) if items.len() <= MAX_ITEMS => Ok(items),
            Some(_) => {
                let problem = format!("must give a list of at most {MAX_ITEMS} items");
                Err(CallError::for_field(
                    Code::SCHEMA_VIOLATION,
                    "for_each",
                    problem,
                ))
            }
        };
        let holds = step
            .when
            .as_ref()
            .map_or(Ok(true), |when| self.scope.evaluate_condition(when))
            .map_err(CallError::from);
        let items = holds.and_then(|holds| holds.then(items).transpose());
        let size = items
            .iter()
            .flatten()
            .flatten()
            .map(|item| JsonSize::of(item.to_json().as_str()))
            .sum();
        let items = self.count_retained(size).and(items);
        self.step_states[at].items = Some(Vec::new());
        match items {
            Ok(None) => self.end_step(at, StepStatus::Skipped),
            Ok(Some(items)) if items.is_empty() => self.end_step(at, StepStatus::Success),
            Ok(Some(items)) => {
                self.step_states[at].results = vec![Tree::Null; items.len()];
                self.step_states[at].items = Some(items);
            }
            Err(error) => {
                self.record_step_error(at, error);
                self.end_step(at, StepStatus::Failed);
            }
        }
    }

    /// Evaluates a call's parameters. If that fails, the call is finished with the error and `None`
    /// is returned.
    fn prepare_call(
        &mut self,
        place: CallPosition,
        call: &CallTemplate,
        error: Option<&CallError>,
    ) -> Option<StepCall> {
        let run = &mut self.step_states[place.step];
        run.in_flight += usize::from(!place.is_compensation);
        let item = run
            .items
            .iter()
            .find_map(|items| items.get(place.item).cloned())
            .unwrap_or(Tree::Null);
        self.scope.enter_call(item, place.item, error);
        let parameters = match self.scope.evaluate(&call.parameters) {
            Ok(parameters) => parameters.to_json(),
            Err(why) => {
                self.finish_call(place, Tree::Null, Some(why.into()));
                return None;
            }
        };
        let key = self.call_key(place);
        self.in_flight.insert(key.clone(), place);
        Some(StepCall {
            key,
            tool_id: call.tool_id.clone(),
            tool_version: call.tool_version.clone(),
            parameters,
            sensitive: self.scope.sensitive_parts(
                &call.parameters,
                self.plan.steps[place.step].for_each.as_ref(),
            ),
            is_compensation: place.is_compensation,
        })
    }

    fn finish_call(&mut self, place: CallPosition, result: Tree, error: Option<CallError>) {
        let run = &mut self.step_states[place.step];
        if place.is_compensation {
            run.compensated = Some(run.compensated.unwrap_or(true) && error.is_none());
            return;
        }
        run.in_flight = run.in_flight - 1;
        run.results[place.item] = result;
        if let Some(error) = error {
            run.failed_items.push(place.item);
            if matches!(self.plan.steps[place.step].on_error, OnError::Compensate(_))
                && error.code != Code::CANCELLED
            {
                self.pending_compensations.push((
                    CallPosition {
                        is_compensation: true,
                        ..place
                    },
                    error.clone(),
                ));
            }
            // The step reports the error of its lowest failed item, whatever the order in which the
            // items ended.
            if run.failed_items.iter().all(|item| place.item <= *item) {
                run.error = None;
            }
            self.record_step_error(place.step, error);
        }
        let run = &self.step_states[place.step];
        if run.in_flight == 0 && run.launched == run.results.len() {
            self.end_step(
                place.step,
                if run.error.is_some() {
                    StepStatus::Failed
                } else {
                    StepStatus::Success
                },
            );
        }
    }

    fn record_step_error(&mut self, at: usize, error: CallError) {
        let step = &self.plan.steps[at];
        // A call that was cancelled because another failed is not the cause of the run's failure.
        let cause = self
            .failure
            .as_ref()
            .map(|failure| failure.details.get("cause").and_then(|code| code.as_str()));
        let was_a_cancel =
            cause == Some(Some(&Code::CANCELLED.to_string())) && error.code != Code::CANCELLED;
        if !matches!(step.on_error, OnError::Continue) && (cause.is_none() || was_a_cancel) {
            let failure = CallError::new(
                Code::STEP_FAILED,
                format!("the step `{}` failed with {error}", step.name),
            );
            self.failure = Some(
                failure
                    .with_detail("step", step.name.as_str())
                    .with_detail("cause", error.code.to_string()),
            );
        }
        self.step_states[at].error.get_or_insert(error);
    }

    /// Marks a step as ended, and makes its result readable by later steps.
    fn end_step(&mut self, at: usize, status: StepStatus) {
        let step = &self.plan.steps[at];
        let run = &mut self.step_states[at];
        run.status = Some(status);
        let mut results = std::mem::take(&mut run.results);
        let result = match status {
            StepStatus::Skipped => Tree::Null,
            _ if step.for_each.is_some() => Tree::Array(results),
            _ => results.pop().unwrap_or(Tree::Null),
        };
        let artifacts = Tree::Array(
            std::mem::take(&mut run.artifacts)
                .values()
                .flatten()
                .map(tree_of)
                .collect(),
        );
        let ended = EndedStep {
            status,
            result,
            error: run.error.as_ref(),
            artifacts,
            is_sensitive: run.is_sensitive,
        };
        self.scope.add_step(&step.name, ended);
    }

    fn step_report(&self, at: usize) -> StepReport {
        let step = &self.plan.steps[at];
        let run = &self.step_states[at];
        let error_code = run.error.as_ref().map(|error| error.code);
        let status = match (run.status, error_code) {
            (_, Some(Code::CANCELLED)) => StepStatus::Cancelled,
            (_, Some(_)) => StepStatus::Failed,
            (Some(status), None) => status,
            (None, None) if run.launched > 0 => StepStatus::Cancelled,
            (None, None) => StepStatus::NotRun,
        };
        let mut failed_items = if step.for_each.is_some() {
            run.failed_items.clone()
        } else {
            Vec::new()
        };
        failed_items.sort_unstable();
        failed_items.truncate(MAX_LISTED);
        StepReport {
            status,
            invocation_id: (run.launched > 0).then(|| format!("{}{}", self.prefix, step.name)),
            error_code,
            items: step.for_each.as_ref().and(run.items.as_ref()).map(Vec::len),
            failed_items,
            compensated: run.compensated,
            truncated: run.is_truncated,
        }
    }

    fn build_result(&self) -> Result<Json, CallError> {
        let results = self
            .plan
            .steps
            .iter()
            .map(|step| (&*step.name, self.scope.result_of(&step.name).clone()));
        let result = match &self.plan.result {
            Some(shape) => self.scope.evaluate(shape).map_err(|why| {
                CallError::for_field(Code::STEP_FAILED, "result", format!("has no value: {why}"))
            })?,
            None if self.plan.is_batch => Tree::object([(
                "items",
                Tree::Array(results.map(|(_, each)| each).collect()),
            )]),
            None => Tree::object(results),
        };
        let problem = format!(
            "is over {} MiB: each step's own can be read under its id",
            MAX_ARTIFACT_BYTES / MIB
        );
        let result =
            Some(result.to_json()).filter(|result| result.as_str().len() <= MAX_ARTIFACT_BYTES);
        result.ok_or_else(|| CallError::for_field(Code::TOO_LARGE, "result", problem))
    }
}

#[cfg(test)]
mod tests;

//! One run of a workflow plan: which calls to make next, and how the run ended.
//!
//! A run's state depends only on its calls' responses, so a coordinator that takes a run over can
//! rebuild it from the database.

mod steps;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, HashMap};
use std::time::{Duration, Instant};

use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::json::{Tree, to_bytes};
use toolbus_schemas::limits::{MAX_ARTIFACT_BYTES, MIB};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::workflow::{StepReport, StepStatus};
use toolbus_schemas::{CallError, Code, Json, Outcome, Response};

use super::plan::{OnError, WorkflowPlan};
use super::scope::{ExpressionScope, tree_of};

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
        let mut calls = Vec::new();
        let mut bytes = 0;
        let started_at = Instant::now();
        self.has_more = false;
        loop {
            let ended = self.ended_step_count();
            for (step_index, step) in plan.steps.iter().enumerate() {
                if self.step_states[step_index].items.is_none()
                    && step
                        .needs
                        .iter()
                        .all(|need| self.step_states[*need].status.is_some())
                {
                    if self.is_too_large() || self.is_out_of_time(started_at) {
                        continue;
                    }
                    self.begin_step(step_index);
                }
                while let StepState {
                    items: Some(items),
                    status: None,
                    launched,
                    in_flight,
                    ..
                } = &self.step_states[step_index]
                    && *launched < items.len()
                    && bytes < MAX_PARAMETER_BYTES_PER_PASS
                {
                    let position = CallPosition {
                        step: step_index,
                        item: *launched,
                        is_compensation: false,
                    };
                    let has_room =
                        *in_flight < step.concurrency && self.in_flight.len() < CALL_CONCURRENCY;
                    let is_allowed = may_start == MayStart::Anything && self.failure.is_none();
                    if !(is_allowed && has_room || exists(&self.call_key(position)))
                        || self.is_out_of_time(started_at)
                    {
                        break;
                    }
                    self.step_states[step_index].launched += 1;
                    let step_call = self.prepare_call(position, &step.call, None);
                    bytes += step_call
                        .as_ref()
                        .map_or(0, |step_call| step_call.parameters.as_str().len());
                    calls.extend(step_call);
                }
            }
            if self.ended_step_count() == ended {
                break;
            }
        }
        for (position, error) in std::mem::take(&mut self.pending_compensations) {
            let is_due = may_start != MayStart::Nothing && self.in_flight.len() < CALL_CONCURRENCY
                || exists(&self.call_key(position));
            match &plan.steps[position.step].on_error {
                OnError::Compensate(call)
                    if is_due
                        && bytes < MAX_PARAMETER_BYTES_PER_PASS
                        && !self.is_out_of_time(started_at) =>
                {
                    let step_call = self.prepare_call(position, call, Some(&error));
                    bytes += step_call
                        .as_ref()
                        .map_or(0, |step_call| step_call.parameters.as_str().len());
                    calls.extend(step_call);
                }
                _ => self.pending_compensations.push((position, error)),
            }
        }
        calls
    }

    /// Whether the last [`Self::next_calls`] ran out of time and must be called again.
    pub fn has_more(&self) -> bool {
        self.has_more
    }

    fn is_out_of_time(&mut self, started_at: Instant) -> bool {
        self.has_more |= started_at.elapsed() > MAX_TIME_PER_PASS;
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
            "the steps' items and results are over {text} MiB together, or {parsed} MiB once \
             parsed: pass artifacts"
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
        let Some(position) = self.in_flight.remove(key) else {
            return;
        };
        self.merge_flags(position, &response);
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
            return self.finish_call(position, Tree::Null, response.error);
        }
        if self.plan.is_batch {
            return self.finish_call(position, tree_of(&response), response.error);
        }
        self.collect_artifacts_and_sources(position, &response);
        match response
            .result
            .map(|result| result.lenient_tree())
            .transpose()
        {
            Ok(result) => self.finish_call(position, result.unwrap_or(Tree::Null), response.error),
            Err(error) => self.finish_call(
                position,
                Tree::Null,
                Some(CallError::for_field(Code::TOO_LARGE, "result", error)),
            ),
        }
    }

    /// Copies the flags that describe a call's result, such as `truncated`, to its step and to the
    /// run's result.
    fn merge_flags(
        &mut self,
        position: CallPosition,
        Response {
            execution_metadata: flags,
            ..
        }: &Response,
    ) {
        let state = &mut self.step_states[position.step];
        state.is_sensitive |= flags.sensitive;
        state.is_truncated |= flags.truncated;
        let merged = &mut self.outcome.execution_metadata;
        merged.sensitive |= flags.sensitive;
        merged.truncated |= flags.truncated;
        merged.masked |= flags.masked;
        merged.result_repaired |= flags.result_repaired;
    }

    /// Keeps a call's artifacts for later steps, and the first [`MAX_LISTED`] artifacts and sources
    /// for the run's own response.
    fn collect_artifacts_and_sources(&mut self, position: CallPosition, response: &Response) {
        if !position.is_compensation && !response.artifacts.is_empty() {
            self.step_states[position.step]
                .artifacts
                .insert(position.item, response.artifacts.clone());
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
            .filter(|(_, position)| !position.is_compensation)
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
        for (position, _) in &self.pending_compensations {
            self.step_states[position.step].compensated = Some(false);
        }
        if !self.plan.is_batch || stop.is_some() || self.failure.is_some() {
            let names = self.plan.steps.iter().map(|step| step.name.clone());
            *outcome.steps = names
                .enumerate()
                .map(|(step_index, name)| (name, self.step_report(step_index)))
                .collect();
        }
        let is_complete =
            self.step_states.iter().all(|state| state.status.is_some()) && self.failure.is_none();
        let stop = stop
            .filter(|_| !is_complete || self.step_states.iter().any(|state| state.error.is_some()));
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
            .filter(|state| state.status.is_some())
            .count()
    }

    fn call_key(
        &self,
        CallPosition {
            step,
            item,
            is_compensation,
        }: CallPosition,
    ) -> String {
        let step = &self.plan.steps[step];
        let item = if step.for_each.is_some() {
            format!(".{item}")
        } else {
            String::new()
        };
        format!(
            "{}{item}{}",
            step.name,
            if is_compensation { ".undo" } else { "" }
        )
    }

    fn step_report(&self, step_index: usize) -> StepReport {
        let step = &self.plan.steps[step_index];
        let state = &self.step_states[step_index];
        let error_code = state.error.as_ref().map(|error| error.code);
        let status = match (state.status, error_code) {
            (_, Some(Code::CANCELLED)) => StepStatus::Cancelled,
            (_, Some(_)) => StepStatus::Failed,
            (Some(status), None) => status,
            (None, None) if state.launched > 0 => StepStatus::Cancelled,
            (None, None) => StepStatus::NotRun,
        };
        let mut failed_items = if step.for_each.is_some() {
            state.failed_items.clone()
        } else {
            Vec::new()
        };
        failed_items.sort_unstable();
        failed_items.truncate(MAX_LISTED);
        StepReport {
            status,
            invocation_id: (state.launched > 0).then(|| format!("{}{}", self.prefix, step.name)),
            error_code,
            items: step
                .for_each
                .as_ref()
                .and(state.items.as_ref())
                .map(Vec::len),
            failed_items,
            compensated: state.compensated,
            truncated: state.is_truncated,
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

//! The life of one step in a run: it begins, makes a call for each item, and ends.

use toolbus_schemas::json::Tree;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::workflow::StepStatus;
use toolbus_schemas::{CallError, Code};

use super::{CallPosition, StepCall, WorkflowRun};
use crate::workflow::plan::{CallTemplate, OnError};
use crate::workflow::scope::{EndedStep, tree_of};

const MAX_ITEMS: usize = 50_000;

impl WorkflowRun<'_> {
    /// Evaluates a step's `when` and `for_each`. A step with nothing to call ends at once.
    pub(super) fn begin_step(&mut self, step_index: usize) {
        let step = &self.plan.steps[step_index];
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
        self.step_states[step_index].items = Some(Vec::new());
        match items {
            Ok(None) => self.end_step(step_index, StepStatus::Skipped),
            Ok(Some(items)) if items.is_empty() => self.end_step(step_index, StepStatus::Success),
            Ok(Some(items)) => {
                self.step_states[step_index].results = vec![Tree::Null; items.len()];
                self.step_states[step_index].items = Some(items);
            }
            Err(error) => {
                self.record_step_error(step_index, error);
                self.end_step(step_index, StepStatus::Failed);
            }
        }
    }

    /// Evaluates a call's parameters. If that fails, the call is finished with the error and `None`
    /// is returned.
    pub(super) fn prepare_call(
        &mut self,
        position: CallPosition,
        call: &CallTemplate,
        error: Option<&CallError>,
    ) -> Option<StepCall> {
        let state = &mut self.step_states[position.step];
        state.in_flight += usize::from(!position.is_compensation);
        let item = state
            .items
            .iter()
            .find_map(|items| items.get(position.item).cloned())
            .unwrap_or(Tree::Null);
        self.scope.enter_call(item, position.item, error);
        let parameters = match self.scope.evaluate(&call.parameters) {
            Ok(parameters) => parameters.to_json(),
            Err(why) => {
                self.finish_call(position, Tree::Null, Some(why.into()));
                return None;
            }
        };
        let key = self.call_key(position);
        self.in_flight.insert(key.clone(), position);
        Some(StepCall {
            key,
            tool_id: call.tool_id.clone(),
            tool_version: call.tool_version.clone(),
            parameters,
            sensitive: self.scope.sensitive_parts(
                &call.parameters,
                self.plan.steps[position.step].for_each.as_ref(),
            ),
            is_compensation: position.is_compensation,
        })
    }

    pub(super) fn finish_call(
        &mut self,
        position: CallPosition,
        result: Tree,
        error: Option<CallError>,
    ) {
        let state = &mut self.step_states[position.step];
        if position.is_compensation {
            state.compensated = Some(state.compensated.unwrap_or(true) && error.is_none());
            return;
        }
        state.in_flight -= 1;
        state.results[position.item] = result;
        if let Some(error) = error {
            state.failed_items.push(position.item);
            if matches!(
                self.plan.steps[position.step].on_error,
                OnError::Compensate(_)
            ) && error.code != Code::CANCELLED
            {
                self.pending_compensations.push((
                    CallPosition {
                        is_compensation: true,
                        ..position
                    },
                    error.clone(),
                ));
            }
            // The step reports the error of its lowest failed item, whatever the order in which the
            // items ended.
            if state.failed_items.iter().all(|item| position.item <= *item) {
                state.error = None;
            }
            self.record_step_error(position.step, error);
        }
        let state = &self.step_states[position.step];
        if state.in_flight == 0 && state.launched == state.results.len() {
            self.end_step(
                position.step,
                if state.error.is_some() {
                    StepStatus::Failed
                } else {
                    StepStatus::Success
                },
            );
        }
    }

    fn record_step_error(&mut self, step_index: usize, error: CallError) {
        let step = &self.plan.steps[step_index];
        // A call that was cancelled because another failed is not the cause of the run's failure.
        let cause = self
            .failure
            .as_ref()
            .map(|failure| failure.details.get("cause").and_then(|code| code.as_str()));
        let replaces_cancellation =
            cause == Some(Some(&Code::CANCELLED.to_string())) && error.code != Code::CANCELLED;
        if !matches!(step.on_error, OnError::Continue) && (cause.is_none() || replaces_cancellation)
        {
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
        self.step_states[step_index].error.get_or_insert(error);
    }

    /// Marks a step as ended, and makes its result readable by later steps.
    fn end_step(&mut self, step_index: usize, status: StepStatus) {
        let step = &self.plan.steps[step_index];
        let state = &mut self.step_states[step_index];
        state.status = Some(status);
        let mut results = std::mem::take(&mut state.results);
        let result = match status {
            StepStatus::Skipped => Tree::Null,
            _ if step.for_each.is_some() => Tree::Array(results),
            _ => results.pop().unwrap_or(Tree::Null),
        };
        let artifacts = Tree::Array(
            std::mem::take(&mut state.artifacts)
                .values()
                .flatten()
                .map(tree_of)
                .collect(),
        );
        let ended = EndedStep {
            status,
            result,
            error: state.error.as_ref(),
            artifacts,
            is_sensitive: state.is_sensitive,
        };
        self.scope.add_step(&step.name, ended);
    }
}

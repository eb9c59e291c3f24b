//! Compiles a workflow or a batch into a plan, and refuses any that could not run to completion.

use std::collections::BTreeSet;

use serde_json::Value;
use toolbus_schemas::api::GraphStep;
use toolbus_schemas::json::Tree;
use toolbus_schemas::workflow::Workflow;
use toolbus_schemas::{CallError, Code, Name};

use crate::expression::{Expression, JsonTemplate, Path};
use crate::redaction::sensitive;

const MAX_STEPS: usize = 500;
/// The most memory that all the compiled expressions of one plan may take. This allows about 20,000
/// short ones.
const MAX_COMPILED_WEIGHT: usize = 64 << 20;
const MAX_BATCH_CALLS: usize = 1000;
const DEFAULT_CONCURRENCY: usize = 16;
const MAX_CONCURRENCY: usize = 256;
const SCOPE_NAMES: [&str; 2] = ["parameters", "steps"];
const STEP_FIELDS: [&str; 4] = ["result", "status", "error", "artifacts"];
const ERROR_FIELDS: [&str; 4] = ["code", "message", "retryable", "details"];

/// A compiled workflow or batch, whose steps have no dependency cycle.
#[derive(Debug)]
pub struct WorkflowPlan {
    pub(super) steps: Vec<Step>,
    pub(super) result: Option<JsonTemplate>,
    /// A batch's result lists the response of each of its calls.
    pub(super) is_batch: bool,
}

#[derive(Debug)]
pub(super) struct Step {
    pub name: String,
    pub call: CallTemplate,
    /// The indexes of the steps that must end before this one starts.
    pub needs: BTreeSet<usize>,
    pub when: Option<Expression>,
    pub for_each: Option<JsonTemplate>,
    pub concurrency: usize,
    pub on_error: OnError,
}

/// A tool call whose parameters are still a template.
#[derive(Debug)]
pub(super) struct CallTemplate {
    pub tool_id: String,
    pub tool_version: Option<String>,
    pub parameters: JsonTemplate,
}

#[derive(Debug)]
pub(super) enum OnError {
    Fail,
    Continue,
    Compensate(CallTemplate),
}

impl WorkflowPlan {
    /// Compiles a registered workflow.
    pub fn compile(workflow: &Workflow) -> Result<Self, CallError> {
        let result = workflow.result.as_ref().map_or(Tree::Null, Tree::from);
        Self::compile_inline(&Tree::object([
            ("steps", (&workflow.steps).into()),
            ("result", result),
        ]))
    }

    /// Compiles the parameters of the built-in tool `workflow`.
    pub fn compile_inline(source: &Tree) -> Result<Self, CallError> {
        refuse_unknown_fields(source, "parameters", &["steps", "result", "parameters"])?;
        let names: Vec<_> = source
            .get("steps")
            .fields()
            .map(|(name, _)| name.as_str())
            .collect();
        if !(1..=MAX_STEPS).contains(&names.len()) {
            return Err(invalid(
                "steps",
                format!("must map 1 to {MAX_STEPS} names to steps"),
            ));
        }
        let compiled =
            |field| crate::expression::compiled_weight(source.get(field).to_json().as_str());
        if compiled("steps") + compiled("result") > MAX_COMPILED_WEIGHT {
            let problem = "hold too many expressions, or too much text beside them: move the \
                data to `parameters`";
            return Err(CallError::for_field(Code::TOO_LARGE, "steps", problem));
        }
        let steps = source
            .get("steps")
            .fields()
            .map(|(name, step)| Step::read(name, step, &names));
        let steps = steps.collect::<Result<Vec<_>, _>>()?;
        refuse_cycles(&steps)?;
        let result = non_null(source.get("result"))
            .map(|result| compile_template("result", result, &SCOPE_NAMES))
            .transpose()?;
        for path in result
            .iter()
            .flat_map(JsonTemplate::expressions)
            .flat_map(Expression::paths)
        {
            if let ["steps", name, ..] = path.names[..] {
                step_index("result", name, &names)?;
            }
        }
        Ok(Self {
            steps,
            result,
            is_batch: false,
        })
    }

    /// Compiles the parameters of the built-in tool `batch`. They are taken literally, never as
    /// templates.
    pub fn compile_batch(source: &Tree) -> Result<Self, CallError> {
        refuse_unknown_fields(source, "parameters", &["calls"])?;
        let calls = source.get("calls").items();
        if !(1..=MAX_BATCH_CALLS).contains(&calls.len()) {
            return Err(invalid(
                "calls",
                format!("must list 1 to {MAX_BATCH_CALLS} calls"),
            ));
        }
        let read = |(index, call): (usize, &Tree)| {
            let at = format!("calls[{index}]");
            refuse_unknown_fields(call, &at, &CallTemplate::FIELDS)?;
            Ok(Step {
                name: index.to_string(),
                call: CallTemplate::read(&at, call, |parameters| {
                    Ok(JsonTemplate::Fixed(parameters.clone()))
                })?,
                needs: BTreeSet::new(),
                when: None,
                for_each: None,
                concurrency: 1,
                on_error: OnError::Continue,
            })
        };
        let steps = calls
            .iter()
            .enumerate()
            .map(read)
            .collect::<Result<_, CallError>>()?;
        Ok(Self {
            steps,
            result: None,
            is_batch: true,
        })
    }

    /// Refuses expressions that read a misspelt field of a step. This is separate from compiling,
    /// so that a stored plan always compiles.
    pub fn check_paths(&self) -> Result<(), CallError> {
        for step in &self.steps {
            step.paths()
                .iter()
                .try_for_each(|path| check_path(&format!("steps.{}", step.name), path))?;
        }
        let mut result_paths = self
            .result
            .iter()
            .flat_map(JsonTemplate::expressions)
            .flat_map(Expression::paths);
        result_paths.try_for_each(|path| check_path("result", &path))
    }

    /// Describes the steps and their dependencies. `prefix` starts the id of each of the run's
    /// calls.
    pub fn graph(&self, prefix: &str) -> Vec<GraphStep> {
        let describe = |step: &Step| GraphStep {
            name: step.name.clone(),
            tool_id: step.call.tool_id.clone(),
            needs: step
                .needs
                .iter()
                .map(|need| self.steps[*need].name.clone())
                .collect(),
            invocation_id: format!("{prefix}{}", step.name),
        };
        self.steps.iter().map(describe).collect()
    }

    /// Returns each tool that the plan may call, with the version that it asks for.
    pub fn tools(&self) -> BTreeSet<(&str, Option<&str>)> {
        self.steps
            .iter()
            .flat_map(Step::calls)
            .map(|call| (&*call.tool_id, call.tool_version.as_deref()))
            .collect()
    }

    /// Returns a JSON Pointer to each part of the workflow's `parameters` that a call to `tool_id`
    /// would put in a field which `schema` marks sensitive.
    pub fn sensitive_inputs(
        &self,
        tool_id: &str,
        schema: &Value,
        parameters: &Tree,
    ) -> Vec<String> {
        let mut sources = Vec::new();
        for step in &self.steps {
            let calls = step.calls().filter(|call| call.tool_id == tool_id);
            let read =
                sensitive::source_pointers(schema, calls.map(|call| &call.parameters), parameters);
            if read.iter().any(|pointer| pointer.starts_with("/item")) {
                let item_paths = step
                    .for_each
                    .iter()
                    .flat_map(JsonTemplate::expressions)
                    .flat_map(Expression::paths);
                sources.extend(item_paths.map(|path| path.pointer()));
            }
            sources.extend(read);
        }
        sources
            .iter()
            .filter_map(|pointer| pointer.strip_prefix("/parameters"))
            .map(str::to_owned)
            .collect()
    }

    /// Returns `(tool, prerequisite)` pairs of distinct tools, taken from the steps for which `ran`
    /// is true.
    pub fn tool_dependencies(&self, ran: impl Fn(&str) -> bool) -> BTreeSet<(&str, &str)> {
        let steps = self.steps.iter().filter(|step| ran(&step.name));
        let pairs = steps.flat_map(|step| {
            step.needs
                .iter()
                .map(move |need| (step, &self.steps[*need]))
        });
        let tools = pairs
            .filter(|(_, need)| ran(&need.name))
            .map(|(step, need)| (&*step.call.tool_id, &*need.call.tool_id));
        tools.filter(|(tool, other)| tool != other).collect()
    }
}

impl Step {
    fn read(name: &str, source: &Tree, names: &[&str]) -> Result<Self, CallError> {
        let at = format!("steps.{name}");
        let field = |field: &str| format!("{at}.{field}");
        if !Name::is_valid(name) {
            return Err(invalid(
                &at,
                "must have a name of 1 to 64 letters, digits, `_` or `-`",
            ));
        }
        refuse_unknown_fields(
            source,
            &at,
            &[
                &CallTemplate::FIELDS[..],
                &["depends_on", "when", "for_each", "on_error"],
            ]
            .concat(),
        )?;
        let (for_each, concurrency) = read_for_each(&field("for_each"), source.get("for_each"))?;
        let scope = [
            &SCOPE_NAMES[..],
            if for_each.is_some() {
                &["item", "index"]
            } else {
                &[]
            },
        ]
        .concat();
        let call = CallTemplate::read(&at, source, |parameters| {
            compile_template(&field("parameters"), parameters, &scope)
        })?;
        let when = non_null(source.get("when")).map(|when| {
            let text = if let Tree::Bool(flag) = when {
                format!("`{flag}`")
            } else {
                when.text()
            };
            Expression::compile(&text, &SCOPE_NAMES)
                .map_err(|problem| invalid(&field("when"), problem))
        });
        let when = when.transpose()?;
        let on_error = read_on_error(&field("on_error"), source.get("on_error"), &scope)?;

        let mut step = Self {
            name: name.to_owned(),
            call,
            needs: BTreeSet::new(),
            when,
            for_each,
            concurrency,
            on_error,
        };
        let mut needs = BTreeSet::new();
        for path in step.paths() {
            match path.names[..] {
                [] | ["steps"] => {
                    return Err(invalid(
                        &at,
                        "must name each step that it reads, as in `steps.NAME.result`",
                    ));
                }
                ["steps", other, ..] => drop(needs.insert(step_index(&at, other, names)?)),
                _ => {}
            }
        }
        let listed = source.get("depends_on");
        let listed = match listed {
            Tree::Array(items) => &items[..],
            single => std::slice::from_ref(single),
        };
        for other in listed {
            needs.extend(
                non_null(other)
                    .map(|other| step_index(&field("depends_on"), &other.text(), names))
                    .transpose()?,
            );
        }
        step.needs = needs;
        Ok(step)
    }

    /// Returns the step's own call, and its compensating call if it has one.
    fn calls(&self) -> impl Iterator<Item = &CallTemplate> {
        let compensation = if let OnError::Compensate(call) = &self.on_error {
            Some(call)
        } else {
            None
        };
        std::iter::once(&self.call).chain(compensation)
    }

    /// Returns the paths that the step's expressions read, including those of its compensation.
    fn paths(&self) -> Vec<Path<'_>> {
        let templates = self
            .calls()
            .map(|call| &call.parameters)
            .chain(&self.for_each);
        templates
            .flat_map(JsonTemplate::expressions)
            .chain(&self.when)
            .flat_map(Expression::paths)
            .collect()
    }
}

/// Refuses a path that names a field which no step or error has.
fn check_path(at: &str, path: &Path) -> Result<(), CallError> {
    let (name, fields) = match path.names[..] {
        ["steps", _, "error", name, ..] | ["error", name, ..] => (name, &ERROR_FIELDS),
        ["steps", _, name, ..] => (name, &STEP_FIELDS),
        _ => return Ok(()),
    };
    if fields.contains(&name) {
        return Ok(());
    }
    let written = path.names.join(".");
    Err(invalid(
        at,
        format!(
            "reads `{written}`, but in place of `{name}` there is only: {}",
            fields.join(", ")
        ),
    ))
}

impl CallTemplate {
    const FIELDS: [&str; 3] = ["tool_id", "tool_version", "parameters"];

    fn read(
        at: &str,
        source: &Tree,
        compile: impl Fn(&Tree) -> Result<JsonTemplate, CallError>,
    ) -> Result<Self, CallError> {
        let tool_id = source
            .get("tool_id")
            .as_str()
            .filter(|tool_id| Name::is_valid(tool_id));
        let tool_version = non_null(source.get("tool_version")).map(Tree::text);
        if tool_version
            .as_ref()
            .is_some_and(|text| text.len() > 128 || text.contains(char::is_control))
        {
            return Err(invalid(
                &format!("{at}.tool_version"),
                "must be a version or a range",
            ));
        }
        Ok(Self {
            tool_id: tool_id
                .ok_or_else(|| invalid(&format!("{at}.tool_id"), "must name a tool"))?
                .to_owned(),
            tool_version,
            parameters: compile(non_null(source.get("parameters")).unwrap_or(&Tree::object([])))?,
        })
    }
}

fn read_for_each(at: &str, source: &Tree) -> Result<(Option<JsonTemplate>, usize), CallError> {
    let (items, concurrency) = match source {
        Tree::Null => return Ok((None, 1)),
        Tree::Object(_) => {
            refuse_unknown_fields(source, at, &["items", "concurrency"])?;
            (source.get("items"), non_null(source.get("concurrency")))
        }
        items => (items, None),
    };
    let items = match items {
        Tree::String(text) if !text.contains("${") => Tree::String(format!("${{{text}}}")),
        Tree::String(_) | Tree::Array(_) => items.clone(),
        _ => {
            return Err(invalid(
                at,
                "must be a list, an expression that gives one, or {items, concurrency}",
            ));
        }
    };
    let concurrency = concurrency.map_or(Some(DEFAULT_CONCURRENCY), |number| {
        number.text().parse().ok()
    });
    let concurrency = concurrency.filter(|number| (1..=MAX_CONCURRENCY).contains(number));
    let wrong = || {
        invalid(
            &format!("{at}.concurrency"),
            format!("must be from 1 to {MAX_CONCURRENCY}"),
        )
    };
    Ok((
        Some(compile_template(at, &items, &SCOPE_NAMES)?),
        concurrency.ok_or_else(wrong)?,
    ))
}

fn read_on_error(at: &str, source: &Tree, scope: &[&str]) -> Result<OnError, CallError> {
    match (source, source.as_str()) {
        (Tree::Null, _) | (_, Some("fail")) => Ok(OnError::Fail),
        (_, Some("continue")) => Ok(OnError::Continue),
        (Tree::Object(_), _) => {
            refuse_unknown_fields(source, at, &CallTemplate::FIELDS)?;
            let scope = [scope, &["error"]].concat();
            CallTemplate::read(at, source, |parameters| {
                compile_template(at, parameters, &scope)
            })
            .map(OnError::Compensate)
        }
        _ => Err(invalid(
            at,
            "must be `fail`, `continue`, or a compensating call as {tool_id, parameters}",
        )),
    }
}

fn refuse_cycles(steps: &[Step]) -> Result<(), CallError> {
    let mut is_reached = vec![false; steps.len()];
    while let Some(next) = (0..steps.len())
        .find(|at| !is_reached[*at] && steps[*at].needs.iter().all(|need| is_reached[*need]))
    {
        is_reached[next] = true;
    }
    let stuck = steps
        .iter()
        .zip(is_reached)
        .filter(|(_, is_reached)| !is_reached);
    let stuck: Vec<_> = stuck.map(|(step, _)| step.name.as_str()).collect();
    if stuck.is_empty() {
        return Ok(());
    }
    Err(invalid(
        "steps",
        format!(
            "has a cycle, so these could never start: {}",
            stuck.join(", ")
        ),
    ))
}

fn step_index(at: &str, name: &str, names: &[&str]) -> Result<usize, CallError> {
    let unknown = || {
        invalid(
            at,
            format!(
                "names the step `{name}`, and there are only: {}",
                names.join(", ")
            ),
        )
    };
    names
        .iter()
        .position(|each| *each == name)
        .ok_or_else(unknown)
}

fn refuse_unknown_fields(source: &Tree, at: &str, fields: &[&str]) -> Result<(), CallError> {
    match source
        .fields()
        .find(|(name, _)| !fields.contains(&name.as_str()))
    {
        Some((name, _)) => Err(invalid(
            at,
            format!("takes no `{name}`, but only: {}", fields.join(", ")),
        )),
        None => Ok(()),
    }
}

fn compile_template(at: &str, source: &Tree, scope: &[&str]) -> Result<JsonTemplate, CallError> {
    JsonTemplate::from_tree(source, scope).map_err(|problem| invalid(at, problem))
}

fn non_null(value: &Tree) -> Option<&Tree> {
    (*value != Tree::Null).then_some(value)
}

fn invalid(field: &str, problem: impl std::fmt::Display) -> CallError {
    CallError::for_field(Code::INVALID_WORKFLOW, field, problem)
}

#[cfg(test)]
mod tests;

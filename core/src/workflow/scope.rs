//! The values that a workflow's expressions can read: its parameters and the steps that have ended.
//! Also tracks which of those values are sensitive.

use toolbus_schemas::json::Tree;
use toolbus_schemas::workflow::StepStatus;
use toolbus_schemas::{CallError, Json};

use crate::expression::{Expression, JsonTemplate, Path, PathExpectation, TemplateError};

pub(super) struct ExpressionScope {
    values: Tree,
    /// JSON Pointers to the sensitive parts of `values`.
    sensitive: Vec<String>,
}

/// A step that has ended, as later steps read it.
pub(super) struct EndedStep<'a> {
    pub status: StepStatus,
    pub result: Tree,
    pub error: Option<&'a CallError>,
    pub artifacts: Tree,
    pub is_sensitive: bool,
}

impl ExpressionScope {
    /// `sensitive` holds JSON Pointers into `parameters`.
    pub(super) fn new(parameters: Tree, sensitive: &[String]) -> Self {
        Self {
            values: Tree::object([("parameters", parameters), ("steps", Tree::object([]))]),
            sensitive: sensitive
                .iter()
                .map(|pointer| format!("/parameters{pointer}"))
                .collect(),
        }
    }

    pub(super) fn add_step(&mut self, name: &str, step: EndedStep) {
        let step_value = Tree::object([
            ("status", step.status.as_str().into()),
            ("result", step.result),
            ("error", step.error.map_or(Tree::Null, tree_of)),
            ("artifacts", step.artifacts),
        ]);
        if let Some(steps) = self.values.at_mut("/steps") {
            steps.set(name, step_value);
        }
        if step.is_sensitive {
            // An artifact's reference includes a preview of its content, so it is sensitive too.
            self.sensitive
                .extend(["result", "artifacts"].map(|field| format!("/steps/{name}/{field}")));
        }
    }

    /// Sets the values that belong to a single call: its `for_each` item, that item's index, and
    /// the error that it compensates for.
    pub(super) fn enter_call(&mut self, item: Tree, index: usize, error: Option<&CallError>) {
        self.values.set("item", item);
        self.values.set("index", Tree::Number(index.to_string()));
        self.values.set("error", error.map_or(Tree::Null, tree_of));
    }

    pub(super) fn result_of(&self, step: &str) -> &Tree {
        self.values.get("steps").get(step).get("result")
    }

    pub(super) fn evaluate(&self, shape: &JsonTemplate) -> Result<Tree, TemplateError> {
        shape.value_expecting(&self.values, &|path| self.expected_presence(path))
    }

    pub(super) fn evaluate_condition(&self, condition: &Expression) -> Result<bool, TemplateError> {
        condition.holds_expecting(&self.values, &|path| self.expected_presence(path))
    }

    /// Returns a JSON Pointer to each part of a call's parameters that is derived from sensitive
    /// data. `for_each` is the template that produced the call's item.
    pub(super) fn sensitive_parts(
        &self,
        parameters: &JsonTemplate,
        for_each: Option<&JsonTemplate>,
    ) -> Vec<String> {
        if self.sensitive.is_empty() {
            return Vec::new();
        }
        let mut sources = self.sensitive.clone();
        if for_each.is_some_and(|items| !items.pointers_derived_from(&self.sensitive).is_empty()) {
            sources.push("/item".to_owned());
        }
        parameters.pointers_derived_from(&sources)
    }

    /// Says whether it is an error for an expression to find nothing at `path`.
    fn expected_presence(&self, path: &Path) -> PathExpectation {
        match path.names[..] {
            ["parameters", ..] => PathExpectation::Optional,
            ["error", ..] | ["steps", _, "error", ..] => PathExpectation::Unset,
            ["steps", name, "result", ref rest @ ..] => {
                let status = self.values.get("steps").get(name).get("status").as_str();
                match status.and_then(|word| word.parse().ok()) {
                    Some(StepStatus::Skipped) => PathExpectation::Unset,
                    // A workflow that goes on after a failure may pass the missing result on, but
                    // not look into it.
                    Some(StepStatus::Failed) if rest.is_empty() && path.is_entire_expression => {
                        PathExpectation::Unset
                    }
                    _ => PathExpectation::Present,
                }
            }
            _ => PathExpectation::Present,
        }
    }
}

pub(super) fn tree_of(value: &impl serde::Serialize) -> Tree {
    Json::of(value)
        .ok()
        .and_then(|json| json.lenient_tree().ok())
        .unwrap_or(Tree::Null)
}

//! Evaluates the syntax tree that the JMESPath library has parsed. The library's own interpreter
//! rounds numbers, sorts keys, can panic on a slice and builds values of any size, so this one
//! works on a [`Tree`] and within a budget.
//!
//! Standard JMESPath gives null for a null, for a missing field and for a failed conversion. Here
//! the last two give no value, and record a [`DeferredError`]. A default value cancels that error,
//! and one that remains at the end fails the evaluation.

use std::borrow::Cow;

use jmespath::ast::{Ast, Comparator};
use toolbus_schemas::json::Tree;

use super::budget::{Budget, STEP_COST};
use super::compile::Literals;
use super::{EvaluationError, ExpectationFn, Path, PathExpectation, compare, functions};

/// `None` means that there is no value, which differs from a null in the data.
type Evaluated<'a> = Option<Cow<'a, Tree>>;

#[derive(Clone, Copy)]
enum DeferredError<'e> {
    /// This node found nothing. It is recorded only if the caller has given an [`ExpectationFn`].
    Missing(&'e Ast),
    Conversion(&'static str),
}

pub(super) struct Evaluation<'e, 's> {
    scope: &'e Tree,
    literals: &'e Literals,
    expect: Option<ExpectationFn<'e>>,
    /// Set while a path is being followed, so that the expectation applies to the whole path and
    /// not to each prefix.
    is_on_path: bool,
    deferred_errors: Vec<DeferredError<'e>>,
    budget: &'e mut Budget<'s>,
}

impl<'e, 's> Evaluation<'e, 's> {
    pub(super) fn new(
        budget: &'e mut Budget<'s>,
        literals: &'e Literals,
        expect: Option<ExpectationFn<'e>>,
    ) -> Self {
        Self {
            scope: budget.scope,
            literals,
            expect,
            is_on_path: false,
            deferred_errors: Vec::new(),
            budget,
        }
    }

    pub(super) fn value(mut self, root: &'e Ast) -> Result<Option<Tree>, String> {
        let found = self
            .evaluate(root, Some(self.scope))
            .and_then(|found| self.copy_if_borrowed(found));
        self.finish(found)
    }

    pub(super) fn holds(mut self, root: &'e Ast) -> Result<bool, String> {
        let holds = self.evaluate_condition(root, Some(self.scope));
        self.finish(holds)
    }

    /// A deferred error is reported in preference to an immediate one, which it has most likely
    /// caused.
    fn finish<T>(self, answer: Result<T, EvaluationError>) -> Result<T, String> {
        let problem = match self.deferred_errors.first() {
            None => return answer.map_err(|fault| fault.to_string()),
            Some(DeferredError::Conversion(problem)) => (*problem).to_owned(),
            Some(DeferredError::Missing(Ast::Field { name, .. })) => {
                format!("there is no `{name}`")
            }
            Some(DeferredError::Missing(Ast::Index { idx, .. })) => {
                format!("there is no item {idx}")
            }
            Some(DeferredError::Missing(Ast::ObjectValues { .. })) => {
                "it finds no object".to_owned()
            }
            Some(DeferredError::Missing(
                Ast::MultiList { .. } | Ast::MultiHash { .. } | Ast::Identity { .. },
            )) => "it finds nothing".to_owned(),
            Some(DeferredError::Missing(_)) => "it finds no list".to_owned(),
        };
        Err(format!(
            "{problem}; correct that, or give a default with `not_null`"
        ))
    }

    fn evaluate<'a>(
        &mut self,
        node: &'e Ast,
        current: Option<&'a Tree>,
    ) -> Result<Evaluated<'a>, EvaluationError> {
        let live_bytes = self.budget.live_bytes();
        self.budget.spend(STEP_COST)?;
        let found = self.evaluate_with_expectation(node, current)?;
        self.budget.release_except(
            live_bytes,
            if let Some(Cow::Owned(built)) = &found {
                Some(built)
            } else {
                None
            },
        )?;
        Ok(found)
    }

    fn evaluate_with_expectation<'a>(
        &mut self,
        node: &'e Ast,
        current: Option<&'a Tree>,
    ) -> Result<Evaluated<'a>, EvaluationError> {
        let is_at_scope =
            !self.is_on_path && current.is_some_and(|current| std::ptr::eq(current, self.scope));
        let Some(expected) = self
            .expect
            .filter(|_| is_at_scope)
            .and_then(|expect| Some(expect(&Path::of(node)?)))
        else {
            return self.apply(node, current);
        };
        let errors_before = self.deferred_errors.len();
        self.is_on_path = true;
        let found = self.apply(node, current);
        self.is_on_path = false;
        if expected != PathExpectation::Present {
            self.discard_missing_errors(errors_before);
        }
        Ok(found?.filter(|value| expected != PathExpectation::Unset || **value != Tree::Null))
    }

    fn apply<'a>(
        &mut self,
        node: &'e Ast,
        current: Option<&'a Tree>,
    ) -> Result<Evaluated<'a>, EvaluationError> {
        let part = match (node, current) {
            (Ast::Identity { .. }, _) => current,
            (Ast::Field { name, .. }, Some(Tree::Object(fields))) => fields.get(name),
            (Ast::Index { idx, .. }, Some(Tree::Array(items))) => {
                let distance = idx.unsigned_abs() as usize;
                let index = if *idx < 0 {
                    items.len().checked_sub(distance)
                } else {
                    Some(distance)
                };
                index.and_then(|index| items.get(index))
            }
            (Ast::Subexpr { lhs, rhs, .. }, _) => {
                return self.evaluate_subexpression(lhs, rhs, current);
            }
            (Ast::Or { lhs, rhs, .. }, _) => {
                return self.first_acceptable(&[&**lhs, &**rhs], current, is_truthy);
            }
            (Ast::And { lhs, rhs, .. }, _) => {
                let left = self.evaluate(lhs, current)?;
                return if left.as_deref().is_some_and(is_truthy) {
                    self.evaluate(rhs, current)
                } else {
                    Ok(left)
                };
            }
            (Ast::Function { name, args, .. }, _) if name == "not_null" => {
                return self.first_acceptable(&Vec::from_iter(args), current, |value| {
                    *value != Tree::Null
                });
            }
            _ => return Ok(self.build(node, current)?.map(Cow::Owned)),
        };
        Ok(part.map(Cow::Borrowed).or_else(|| self.defer_missing(node)))
    }

    fn build(
        &mut self,
        node: &'e Ast,
        current: Option<&Tree>,
    ) -> Result<Option<Tree>, EvaluationError> {
        Ok(Some(match (node, current) {
            // An expression that ends in the literal null asks for its field to be left out.
            (Ast::Literal { offset, .. }, _) => match &self.literals[offset] {
                Tree::Null => return Ok(None),
                literal => self.budget.copy(literal)?,
            },
            (Ast::Not { node, .. }, _) => Tree::Bool(!self.evaluate_condition(node, current)?),
            (
                Ast::Comparison {
                    comparator,
                    lhs,
                    rhs,
                    ..
                },
                _,
            ) => return self.compare(comparator, lhs, rhs, current),
            (Ast::Function { name, args, .. }, _) => return self.call(name, args, current),
            (
                Ast::Slice {
                    start, stop, step, ..
                },
                Some(Tree::Array(items)),
            ) => {
                let picked = slice_indexes(items.len(), *start, *stop, *step)
                    .map(|index| self.budget.copy(&items[index]));
                Tree::Array(picked.collect::<Result<_, _>>()?)
            }
            (Ast::Projection { lhs, rhs, .. }, _) => {
                match self.evaluate(lhs, current)?.as_deref() {
                    Some(Tree::Array(items)) => self.project(items, rhs)?,
                    Some(_) => return Ok(self.defer_missing(node)),
                    None => return Ok(None),
                }
            }
            (Ast::Flatten { node: list, .. }, _) => match self.evaluate_owned(list, current)? {
                Some(Tree::Array(items)) => {
                    let spread = |item| {
                        if let Tree::Array(inner) = item {
                            inner
                        } else {
                            vec![item]
                        }
                    };
                    Tree::Array(items.into_iter().flat_map(spread).collect())
                }
                Some(_) => return Ok(self.defer_missing(node)),
                None => return Ok(None),
            },
            (Ast::ObjectValues { node: object, .. }, _) => {
                match self.evaluate_owned(object, current)? {
                    Some(Tree::Object(fields)) => Tree::Array(fields.into_values().collect()),
                    Some(_) => return Ok(self.defer_missing(node)),
                    None => return Ok(None),
                }
            }
            (Ast::MultiList { .. } | Ast::MultiHash { .. }, Some(Tree::Null)) => Tree::Null,
            (Ast::MultiList { elements, .. }, Some(_)) => Tree::Array(
                elements
                    .iter()
                    .map(|each| self.evaluate_or_null(each, current))
                    .collect::<Result<_, _>>()?,
            ),
            (Ast::MultiHash { elements, .. }, Some(_)) => {
                let mut fields = indexmap::IndexMap::new();
                for pair in elements {
                    self.budget.spend(pair.key.len())?;
                    fields.insert(
                        pair.key.clone(),
                        self.evaluate_or_null(&pair.value, current)?,
                    );
                }
                Tree::Object(fields)
            }
            _ => return Ok(self.defer_missing(node)),
        }))
    }

    /// Applies `rhs` to what `lhs` finds.
    fn evaluate_subexpression<'a>(
        &mut self,
        lhs: &'e Ast,
        rhs: &'e Ast,
        current: Option<&'a Tree>,
    ) -> Result<Evaluated<'a>, EvaluationError> {
        let errors_before = self.deferred_errors.len();
        match self.evaluate(lhs, current)? {
            Some(Cow::Borrowed(inner)) => self.evaluate(rhs, Some(inner)),
            Some(Cow::Owned(inner)) => Ok(self.evaluate_owned(rhs, Some(&inner))?.map(Cow::Owned)),
            None => {
                // The left side's errors are the cause of any on the right, and a default on the
                // right cancels them.
                let errors_after_left = self.deferred_errors.len();
                let found = self.evaluate(rhs, None)?;
                let has_default =
                    found.is_some() && self.deferred_errors.len() == errors_after_left;
                self.deferred_errors.truncate(if has_default {
                    errors_before
                } else {
                    errors_after_left
                });
                Ok(found)
            }
        }
    }

    /// Returns the first of `choices` whose value is acceptable, or else the last. Each is the
    /// default for those before it.
    fn first_acceptable<'a>(
        &mut self,
        choices: &[&'e Ast],
        current: Option<&'a Tree>,
        is_acceptable: fn(&Tree) -> bool,
    ) -> Result<Evaluated<'a>, EvaluationError> {
        let errors_before = self.deferred_errors.len();
        let mut found = None;
        for choice in choices {
            self.deferred_errors.truncate(errors_before);
            found = self.evaluate(choice, current)?;
            if found.as_deref().is_some_and(is_acceptable) {
                break;
            }
        }
        Ok(found)
    }

    /// Whether a condition holds. A bare path that finds nothing is false, and is not an error.
    fn evaluate_condition(
        &mut self,
        node: &'e Ast,
        current: Option<&Tree>,
    ) -> Result<bool, EvaluationError> {
        let errors_before = self.deferred_errors.len();
        match node {
            Ast::And { lhs, rhs, .. } => {
                Ok(self.evaluate_condition(lhs, current)?
                    && self.evaluate_condition(rhs, current)?)
            }
            Ast::Or { lhs, rhs, .. } => {
                if self.evaluate_condition(lhs, current)? {
                    return Ok(true);
                }
                let errors_after_left = self.deferred_errors.len();
                let holds = self.evaluate_condition(rhs, current)?;
                if holds {
                    self.deferred_errors.drain(errors_before..errors_after_left);
                }
                Ok(holds)
            }
            _ => {
                let found = self.evaluate(node, current)?;
                let is_bare_path = matches!(node, Ast::Subexpr { .. }) || Path::of(node).is_some();
                if found.is_none() && is_bare_path {
                    self.discard_missing_errors(errors_before);
                }
                Ok(found.as_deref().is_some_and(is_truthy))
            }
        }
    }

    fn compare(
        &mut self,
        comparator: &Comparator,
        lhs: &'e Ast,
        rhs: &'e Ast,
        current: Option<&Tree>,
    ) -> Result<Option<Tree>, EvaluationError> {
        let errors_before = self.deferred_errors.len();
        let left = self.evaluate(lhs, current)?;
        let right = self.evaluate(rhs, current)?;
        let [left, right] = [&left, &right].map(|side| side.as_deref().unwrap_or(&Tree::Null));
        self.budget.spend(left.weight() + right.weight())?;
        // A comparison with the literal null asks whether the other side is there.
        if [lhs, rhs]
            .iter()
            .any(|side| matches!(side, Ast::Literal { value, .. } if value.is_null()))
        {
            self.deferred_errors.truncate(errors_before);
        }
        let holds = match comparator {
            Comparator::Equal => compare::equal(left, right),
            Comparator::NotEqual => compare::equal(left, right).map(|is_equal| !is_equal),
            _ if [left, right].contains(&&Tree::Null) => return Ok(None),
            Comparator::LessThan => compare::order(left, right).map(|order| order.is_lt()),
            Comparator::LessThanEqual => compare::order(left, right).map(|order| order.is_le()),
            Comparator::GreaterThan => compare::order(left, right).map(|order| order.is_gt()),
            Comparator::GreaterThanEqual => compare::order(left, right).map(|order| order.is_ge()),
        };
        self.defer_conversion_error(holds.map(Tree::Bool))
    }

    fn call(
        &mut self,
        name: &str,
        arguments: &'e [Ast],
        current: Option<&Tree>,
    ) -> Result<Option<Tree>, EvaluationError> {
        if let Some((list, key)) = functions::keyed_call(name, arguments) {
            let list = self.evaluate(list, current)?;
            let Some(list @ Tree::Array(items)) = list.as_deref() else {
                return Err(functions::wrong_arguments(
                    name,
                    &[list.as_deref().unwrap_or(&Tree::Null)],
                ));
            };
            let keys = self.map_items(items, |evaluation, item| {
                evaluation.evaluate_or_null(key, Some(item))
            })?;
            if name == "map" {
                return Ok(Some(Tree::Array(keys)));
            }
            self.budget.spend(list.weight())?;
            return functions::sort_or_pick_by_keys(name, items, &keys).map(Some);
        }
        let errors_before = self.deferred_errors.len();
        let found = arguments
            .iter()
            .map(|argument| self.evaluate(argument, current))
            .collect::<Result<Vec<_>, _>>()?;
        match (name, &found[..]) {
            ("to_string" | "to_number" | "to_array", [None]) => return Ok(None),
            ("type", [None]) => self.deferred_errors.truncate(errors_before),
            _ => {}
        }
        let values: Vec<_> = found
            .iter()
            .map(|value| value.as_deref().unwrap_or(&Tree::Null))
            .collect();
        let answer = functions::call(self.budget, name, &values);
        self.defer_conversion_error(answer)
    }

    /// As in standard JMESPath, a projection leaves out the items that give null or nothing.
    fn project(&mut self, items: &[Tree], body: &'e Ast) -> Result<Tree, EvaluationError> {
        let (passed, body) = match body {
            Ast::Condition {
                predicate, then, ..
            } => (
                self.map_items(items, |evaluation, item| {
                    evaluation.evaluate_condition(predicate, Some(item))
                })?,
                &**then,
            ),
            _ => (vec![true; items.len()], body),
        };
        let items = items
            .iter()
            .zip(passed)
            .filter_map(|(item, has_passed)| has_passed.then_some(item));
        let mut values = self.map_items(items, |evaluation, item| {
            evaluation.evaluate_or_null(body, Some(item))
        })?;
        values.retain(|value| *value != Tree::Null);
        Ok(Tree::Array(values))
    }

    /// Applies `visit` to each item. A missing field is an error only if every item lacks it. A
    /// failed conversion always is.
    fn map_items<'a, T>(
        &mut self,
        items: impl IntoIterator<Item = &'a Tree>,
        mut visit: impl FnMut(&mut Self, &Tree) -> Result<T, EvaluationError>,
    ) -> Result<Vec<T>, EvaluationError> {
        let errors_before = self.deferred_errors.len();
        let mut values = Vec::new();
        let mut missing_in_all: Option<Vec<&'e Ast>> = None;
        let mut unconverted = None;
        for item in items {
            values.push(visit(self, item)?);
            let mut missing = Vec::new();
            for deferred in self.deferred_errors.drain(errors_before..) {
                match deferred {
                    DeferredError::Missing(node) => missing.push(node),
                    DeferredError::Conversion(_) => unconverted = Some(deferred),
                }
            }
            // A null stands for an item that failed, and says nothing about the fields of the
            // others.
            if *item != Tree::Null {
                let common = missing_in_all.get_or_insert_with(|| missing.clone());
                common.retain(|node| missing.iter().any(|other| std::ptr::eq(*node, *other)));
            }
        }
        self.deferred_errors.extend(
            missing_in_all
                .into_iter()
                .flatten()
                .map(DeferredError::Missing)
                .chain(unconverted),
        );
        Ok(values)
    }

    fn evaluate_owned(
        &mut self,
        node: &'e Ast,
        current: Option<&Tree>,
    ) -> Result<Option<Tree>, EvaluationError> {
        let found = self.evaluate(node, current)?;
        self.copy_if_borrowed(found)
    }

    fn evaluate_or_null(
        &mut self,
        node: &'e Ast,
        current: Option<&Tree>,
    ) -> Result<Tree, EvaluationError> {
        Ok(self.evaluate_owned(node, current)?.unwrap_or(Tree::Null))
    }

    fn copy_if_borrowed(&mut self, found: Evaluated) -> Result<Option<Tree>, EvaluationError> {
        match found {
            Some(Cow::Borrowed(part)) => self.budget.copy(part).map(Some),
            other => Ok(other.map(Cow::into_owned)),
        }
    }

    fn defer_missing<T>(&mut self, node: &'e Ast) -> Option<T> {
        if self.expect.is_some() {
            self.deferred_errors.push(DeferredError::Missing(node));
        }
        None
    }

    fn discard_missing_errors(&mut self, since: usize) {
        let recent = self.deferred_errors.split_off(since);
        self.deferred_errors.extend(
            recent
                .into_iter()
                .filter(|deferred| matches!(deferred, DeferredError::Conversion(_))),
        );
    }

    fn defer_conversion_error(
        &mut self,
        answer: Result<Tree, EvaluationError>,
    ) -> Result<Option<Tree>, EvaluationError> {
        if let Err(EvaluationError::Conversion(problem)) = answer {
            self.deferred_errors
                .push(DeferredError::Conversion(problem));
            return Ok(None);
        }
        answer.map(Some)
    }
}

fn is_truthy(value: &Tree) -> bool {
    match value {
        Tree::Null | Tree::Bool(false) => false,
        Tree::String(text) => !text.is_empty(),
        Tree::Array(items) => !items.is_empty(),
        Tree::Object(fields) => !fields.is_empty(),
        Tree::Bool(true) | Tree::Number(_) => true,
    }
}

/// Returns the indexes that a slice selects, with the same rules as in Python.
fn slice_indexes(
    length: usize,
    start: Option<i32>,
    stop: Option<i32>,
    step: i32,
) -> impl Iterator<Item = usize> {
    let length = length as i64;
    let step = i64::from(step);
    let (least, most) = if step > 0 {
        (0, length)
    } else {
        (-1, length - 1)
    };
    let place =
        |given: i32| (i64::from(given) + if given < 0 { length } else { 0 }).clamp(least, most);
    let (first, last) = if step > 0 {
        (least, most)
    } else {
        (most, least)
    };
    let start = start.map_or(first, place);
    let stop = stop.map_or(last, place);
    (0..)
        .map(move |count| start + count * step)
        .take_while(move |at| (stop - at) * step.signum() > 0)
        .map(|at| at as usize)
}

//! Evaluates what the JMESPath library has parsed. Its own interpreter rounds numbers, sorts keys, can panic on a slice
//! and builds values of any size, so this one works on a [`Tree`] and within a budget.

use std::borrow::Cow;
use std::cmp::Ordering;

use jmespath::ast::{Ast, Comparator};

use super::functions;
use crate::json::Tree;

/// In bytes copied, where a step or a value counts as [`STEP`].
pub(super) const BUDGET: usize = 256 << 20;
pub(super) const TOO_MUCH: &str = "it builds too much";
const STEP: usize = 32;
const DEPTH: usize = 64;

pub(super) type Found<'a> = Result<Cow<'a, Tree>, String>;

#[derive(Default)]
pub(super) struct Evaluation {
    spent: usize,
}

/// `names` is set where the expression is applied to the scope itself.
pub(super) fn check(expression: &Ast, names: Option<&[&str]>, depth: usize) -> Result<(), String> {
    let (here, within) = (|inner: &Ast| check(inner, names, depth + 1), |inner: &Ast| check(inner, None, depth + 1));
    match expression {
        _ if depth > DEPTH => Err("has an expression that is nested too deeply".to_owned()),
        Ast::Field { name, .. } => match names.filter(|names| !names.contains(&name.as_str())) {
            Some(names) if names[0] != "parameters" || matches!(name.as_str(), "item" | "index") => {
                Err(format!("looks up `{name}`, and only `{}` is there", names.join("`, `")))
            }
            Some(names) => Err(format!(
                "looks up `{name}`, and only `{}` is there: write `{}.{name}`",
                names.join("`, `"),
                names[0]
            )),
            None => Ok(()),
        },
        Ast::Slice { step: 0, .. } => Err("has a slice with the step 0".to_owned()),
        Ast::Identity { .. } | Ast::Index { .. } | Ast::Literal { .. } | Ast::Slice { .. } => Ok(()),
        Ast::Expref { .. } => Err("has an `&` that is not the first argument of `map`".to_owned()),
        Ast::Subexpr { lhs, rhs, .. } | Ast::Projection { lhs, rhs, .. } => here(lhs).and_then(|()| within(rhs)),
        Ast::Or { lhs, rhs, .. } | Ast::And { lhs, rhs, .. } | Ast::Comparison { lhs, rhs, .. } => {
            here(lhs).and_then(|()| here(rhs))
        }
        Ast::Condition { predicate, then, .. } => here(predicate).and_then(|()| here(then)),
        Ast::Flatten { node, .. } | Ast::Not { node, .. } | Ast::ObjectValues { node, .. } => here(node),
        Ast::MultiList { elements, .. } => elements.iter().try_for_each(here),
        Ast::MultiHash { elements, .. } => elements.iter().try_for_each(|pair| here(&pair.value)),
        Ast::Function { name, args, .. } => match (name.as_str(), &args[..]) {
            ("map", [Ast::Expref { ast, .. }, items]) => within(ast).and_then(|()| here(items)),
            _ => functions::check(name, args.len()).and_then(|()| args.iter().try_for_each(here)),
        },
    }
}

pub(super) fn is_truthy(value: &Tree) -> bool {
    match value {
        Tree::Null | Tree::Bool(false) => false,
        Tree::String(text) => !text.is_empty(),
        Tree::Array(items) => !items.is_empty(),
        Tree::Object(fields) => !fields.is_empty(),
        Tree::Bool(true) | Tree::Number(_) => true,
    }
}

pub(super) fn weight(value: &Tree) -> usize {
    STEP + match value {
        Tree::Null | Tree::Bool(_) => 0,
        Tree::String(text) | Tree::Number(text) => text.len(),
        Tree::Array(items) => items.iter().map(weight).sum(),
        Tree::Object(fields) => fields.iter().map(|(key, field)| key.len() + weight(field)).sum(),
    }
}

impl Evaluation {
    pub(super) fn spend(&mut self, bytes: usize) -> Result<(), String> {
        self.spent = self.spent.saturating_add(bytes);
        if self.spent > BUDGET { Err(TOO_MUCH.to_owned()) } else { Ok(()) }
    }

    pub(super) fn copy(&mut self, value: &Tree) -> Result<Tree, String> {
        self.spend(weight(value)).map(|()| value.clone())
    }

    pub(super) fn whole(&mut self, expression: &Ast, current: &Tree) -> Result<Tree, String> {
        match self.find(expression, current)? {
            Cow::Borrowed(part) => self.copy(part),
            Cow::Owned(value) => Ok(value),
        }
    }

    fn find<'a>(&mut self, expression: &Ast, current: &'a Tree) -> Found<'a> {
        self.spend(STEP)?;
        let part = |part: Option<&'a Tree>| Cow::Borrowed(part.unwrap_or(&Tree::Null));
        Ok(match (expression, current) {
            (Ast::Identity { .. }, _) => Cow::Borrowed(current),
            (Ast::Field { name, .. }, _) => Cow::Borrowed(current.get(name)),
            (Ast::Index { idx, .. }, Tree::Array(items)) => {
                let index =
                    if *idx < 0 { items.len().checked_sub(idx.unsigned_abs() as usize) } else { Some(*idx as usize) };
                part(index.and_then(|index| items.get(index)))
            }
            (Ast::Subexpr { lhs, rhs, .. }, _) => match self.find(lhs, current)? {
                Cow::Borrowed(inner) => self.find(rhs, inner)?,
                Cow::Owned(inner) => Cow::Owned(self.whole(rhs, &inner)?),
            },
            (Ast::Or { lhs, rhs, .. } | Ast::And { lhs, rhs, .. }, _) => match self.find(lhs, current)? {
                left if is_truthy(&left) == matches!(expression, Ast::Or { .. }) => left,
                _ => self.find(rhs, current)?,
            },
            (Ast::Condition { predicate, then, .. }, _) if is_truthy(&*self.find(predicate, current)?) => {
                self.find(then, current)?
            }
            _ => Cow::Owned(self.build(expression, current)?),
        })
    }

    fn build(&mut self, expression: &Ast, current: &Tree) -> Result<Tree, String> {
        Ok(match (expression, current) {
            (Ast::Literal { value, .. }, _) => self.copy(&(&serde_json::json!(value)).into())?,
            (Ast::Not { node, .. }, _) => Tree::Bool(!is_truthy(&*self.find(node, current)?)),
            (Ast::Comparison { comparator, lhs, rhs, .. }, _) => {
                let (left, right) = (self.find(lhs, current)?, self.find(rhs, current)?);
                self.spend(weight(&left) + weight(&right))?;
                compare(comparator, &left, &right).map_or(Tree::Null, Tree::Bool)
            }
            (Ast::Slice { start, stop, step, .. }, Tree::Array(items)) => Tree::Array(
                slice(items.len(), *start, *stop, *step)
                    .map(|index| self.copy(&items[index]))
                    .collect::<Result<_, _>>()?,
            ),
            (Ast::Projection { lhs, rhs, .. }, _) => match &*self.find(lhs, current)? {
                Tree::Array(items) => {
                    Tree::Array(self.each(rhs, items)?.into_iter().filter(|item| *item != Tree::Null).collect())
                }
                _ => Tree::Null,
            },
            (Ast::Flatten { node, .. }, _) => match self.whole(node, current)? {
                Tree::Array(items) => Tree::Array(
                    items
                        .into_iter()
                        .flat_map(|item| if let Tree::Array(inner) = item { inner } else { vec![item] })
                        .collect(),
                ),
                _ => Tree::Null,
            },
            (Ast::ObjectValues { node, .. }, _) => match self.whole(node, current)? {
                Tree::Object(fields) => Tree::Array(fields.into_values().collect()),
                _ => Tree::Null,
            },
            (Ast::MultiList { .. } | Ast::MultiHash { .. }, Tree::Null) => Tree::Null,
            (Ast::MultiList { elements, .. }, _) => {
                Tree::Array(elements.iter().map(|element| self.whole(element, current)).collect::<Result<_, _>>()?)
            }
            (Ast::MultiHash { elements, .. }, _) => {
                let fields = elements.iter().map(|pair| {
                    self.spend(pair.key.len()).and_then(|()| Ok((pair.key.clone(), self.whole(&pair.value, current)?)))
                });
                Tree::Object(fields.collect::<Result<_, _>>()?)
            }
            (Ast::Function { name, args, .. }, _) => match &args[..] {
                [Ast::Expref { ast, .. }, items] => match &*self.find(items, current)? {
                    Tree::Array(items) => Tree::Array(self.each(ast, items)?),
                    _ => return Err("`map` takes an array".to_owned()),
                },
                _ => {
                    let arguments =
                        args.iter().map(|argument| self.find(argument, current)).collect::<Result<Vec<_>, _>>()?;
                    functions::call(self, name, &arguments.iter().map(|argument| &**argument).collect::<Vec<_>>())?
                }
            },
            _ => Tree::Null,
        })
    }

    fn each(&mut self, expression: &Ast, items: &[Tree]) -> Result<Vec<Tree>, String> {
        items.iter().map(|item| self.whole(expression, item)).collect()
    }
}

fn compare(comparator: &Comparator, left: &Tree, right: &Tree) -> Option<bool> {
    let order = match (left, right) {
        (Tree::Number(left), Tree::Number(right)) => match (left.parse::<i128>(), right.parse::<i128>()) {
            (Ok(left), Ok(right)) => Some(left.cmp(&right)),
            _ => left.parse::<f64>().ok()?.partial_cmp(&right.parse().ok()?),
        },
        _ => None,
    };
    Some(match comparator {
        Comparator::Equal => order.map_or_else(|| left == right, Ordering::is_eq),
        Comparator::NotEqual => order.map_or_else(|| left != right, Ordering::is_ne),
        Comparator::LessThan => order?.is_lt(),
        Comparator::LessThanEqual => order?.is_le(),
        Comparator::GreaterThan => order?.is_gt(),
        Comparator::GreaterThanEqual => order?.is_ge(),
    })
}

/// As in Python.
fn slice(length: usize, start: Option<i32>, stop: Option<i32>, step: i32) -> impl Iterator<Item = usize> {
    let (length, step) = (length as i64, i64::from(step));
    let (least, most) = if step > 0 { (0, length) } else { (-1, length - 1) };
    let place = |given: i32| (i64::from(given) + if given < 0 { length } else { 0 }).clamp(least, most);
    let (first, last) = if step > 0 { (least, most) } else { (most, least) };
    let (start, stop) = (start.map_or(first, place), stop.map_or(last, place));
    (0..)
        .map(move |count| start + count * step)
        .take_while(move |at| (stop - at) * step.signum() > 0)
        .map(|at| at as usize)
}

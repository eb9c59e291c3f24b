//! Finds, without running them, what a tool's expressions expect of a reply's body.
//!
//! JMESPath gives null for a path that is not there, so the value alone cannot tell an answer from
//! a login page.

use jmespath::ast::Ast;
use toolbus_schemas::json::Tree;

use crate::expression::Expression;

/// How some expressions use `body`.
#[derive(Debug, Default)]
pub(super) struct BodyUsage {
    paths: Vec<BodyPath>,
    /// Set where a list of lists is flattened into one.
    joins_lists: bool,
}

/// A path into the body, up to the first projection, filter or function.
#[derive(Debug)]
struct BodyPath {
    steps: Vec<Step>,
    expects: ExpectedType,
    /// Set if `||` or `not_null` supplies a default for a missing value.
    has_default: bool,
}

/// The type that the rest of the expression expects at the end of a path.
#[derive(Clone, Copy, Debug, PartialEq)]
enum ExpectedType {
    Anything,
    List,
    Object,
    ListOrObject,
}

#[derive(Clone, Debug)]
enum Step {
    Field(String),
    Index(i32),
}

impl BodyUsage {
    pub(super) fn of<'a>(expressions: impl IntoIterator<Item = &'a Expression>) -> Self {
        let mut found = Self::default();
        for expression in expressions {
            found.visit(&[], expression.syntax(), ExpectedType::Anything, false);
        }
        found
    }

    /// Whether any expression reads a field or an item of the body.
    pub(super) fn looks_inside(&self) -> bool {
        self.paths.iter().any(BodyPath::goes_inside)
    }

    /// Whether any expression uses the whole body, as its value or as a function's argument.
    pub(super) fn takes_whole(&self) -> bool {
        self.paths.iter().any(|path| !path.goes_inside())
    }

    /// Whether `body` has any of the parts that are looked for.
    pub(super) fn finds_any(&self, body: &Tree) -> bool {
        self.paths.iter().any(|path| path.follow(body).is_some())
    }

    /// Whether every path has a default for when it is missing.
    pub(super) fn has_defaults(&self) -> bool {
        self.paths.iter().all(|path| path.has_default)
    }

    /// The list of `body` that the expression starts from, before any filter. `None` where there is
    /// no single one.
    pub(super) fn source_list<'a>(&self, body: &'a Tree) -> Option<&'a [Tree]> {
        let mut lists = self
            .paths
            .iter()
            .filter_map(|path| match path.follow(body)? {
                Tree::Array(rows) => Some(&rows[..]),
                _ => None,
            });
        let first = lists.next().filter(|_| !self.joins_lists)?;
        lists
            .all(|other| std::ptr::eq(other, first))
            .then_some(first)
    }

    /// `expression` is applied to the part of the scope that `base` leads to.
    fn visit(&mut self, base: &[Step], expression: &Ast, expects: ExpectedType, has_default: bool) {
        if let Some(steps) = extend_path(base, expression) {
            if let Some((Step::Field(first), rest)) = steps.split_first()
                && first == "body"
            {
                self.paths.push(BodyPath {
                    steps: rest.to_vec(),
                    expects,
                    has_default,
                });
            }
            return;
        }
        match expression {
            Ast::Subexpr { lhs, rhs, .. } => match extend_path(base, lhs) {
                Some(inner) => self.visit(&inner, rhs, expects, has_default),
                None => self.visit(base, lhs, ExpectedType::Anything, has_default),
            },
            Ast::Flatten { node, .. } => {
                self.joins_lists |= matches!(**node, Ast::Projection { .. });
                self.visit(base, node, ExpectedType::List, has_default);
            }
            Ast::Projection { lhs, .. } => self.visit(base, lhs, ExpectedType::List, has_default),
            Ast::Slice { .. } => self.visit(
                base,
                &Ast::Identity { offset: 0 },
                ExpectedType::List,
                has_default,
            ),
            Ast::ObjectValues { node, .. } => {
                self.visit(base, node, ExpectedType::Object, has_default)
            }
            Ast::Or { lhs, rhs, .. } => {
                self.visit(base, lhs, expects, true);
                self.visit(base, rhs, expects, has_default);
            }
            Ast::And { lhs, rhs, .. } | Ast::Comparison { lhs, rhs, .. } => {
                self.visit(base, lhs, ExpectedType::Anything, has_default);
                self.visit(base, rhs, ExpectedType::Anything, has_default);
            }
            Ast::Not { node, .. } => self.visit(base, node, ExpectedType::Anything, has_default),
            Ast::Function { name, args, .. } => {
                let expects = match name.as_str() {
                    "avg" | "map" | "max" | "max_by" | "min" | "min_by" | "sort" | "sort_by"
                    | "sum" => ExpectedType::List,
                    "keys" | "merge" | "values" => ExpectedType::Object,
                    "descendants" => ExpectedType::ListOrObject,
                    _ => ExpectedType::Anything,
                };
                for argument in args {
                    self.visit(base, argument, expects, has_default || name == "not_null");
                }
            }
            Ast::MultiList { elements, .. } => {
                for element in elements {
                    self.visit(base, element, ExpectedType::Anything, has_default);
                }
            }
            Ast::MultiHash { elements, .. } => {
                for pair in elements {
                    self.visit(base, &pair.value, ExpectedType::Anything, has_default);
                }
            }
            _ => {}
        }
    }
}

/// Returns `base` followed by the steps of `expression`, or `None` if that is not a plain path of
/// fields and indexes.
fn extend_path(base: &[Step], expression: &Ast) -> Option<Vec<Step>> {
    let step = match expression {
        Ast::Field { name, .. } => Some(Step::Field(name.clone())),
        Ast::Index { idx, .. } => Some(Step::Index(*idx)),
        Ast::Identity { .. } => None,
        Ast::Subexpr { lhs, rhs, .. } => return extend_path(&extend_path(base, lhs)?, rhs),
        _ => return None,
    };
    Some(base.iter().cloned().chain(step).collect())
}

impl BodyPath {
    fn goes_inside(&self) -> bool {
        self.expects != ExpectedType::Anything || !self.steps.is_empty()
    }

    /// Follows the path. A null on the way, or an index past the end of a list, is valid and gives
    /// null. Returns `None` if the body has a different shape.
    fn follow<'a>(&self, body: &'a Tree) -> Option<&'a Tree> {
        let mut part = body;
        for step in &self.steps {
            part = match (step, part) {
                (Step::Field(name), Tree::Object(fields)) => fields.get(name)?,
                (Step::Index(index), Tree::Array(items)) => {
                    let distance = index.unsigned_abs() as usize;
                    let index = if *index < 0 {
                        items.len().checked_sub(distance)
                    } else {
                        Some(distance)
                    };
                    index
                        .and_then(|index| items.get(index))
                        .unwrap_or(&Tree::Null)
                }
                (_, Tree::Null) => part,
                _ => return None,
            };
        }
        let fits = match self.expects {
            ExpectedType::Anything => true,
            ExpectedType::List => matches!(part, Tree::Array(_) | Tree::Null),
            ExpectedType::Object => matches!(part, Tree::Object(_) | Tree::Null),
            ExpectedType::ListOrObject => {
                matches!(part, Tree::Array(_) | Tree::Object(_) | Tree::Null)
            }
        };
        fits.then_some(part)
    }
}

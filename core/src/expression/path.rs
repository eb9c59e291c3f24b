//! Finds, without running an expression, which parts of its scope it reads.

use jmespath::ast::Ast;
use toolbus_schemas::json::escape_pointer;

/// The fields that an expression follows from its scope, such as `steps`, `a` and `result` in
/// `steps.a.result[0]`.
#[derive(Debug, PartialEq)]
pub struct Path<'a> {
    pub names: Vec<&'a str>,
    /// Whether the expression consists of these fields and nothing more.
    pub is_entire_expression: bool,
}

impl<'a> Path<'a> {
    /// `None` for an expression that begins with an operator, a function or a literal.
    pub(super) fn of(node: &'a Ast) -> Option<Self> {
        match node {
            Ast::Identity { .. } => Some(Self {
                names: Vec::new(),
                is_entire_expression: true,
            }),
            Ast::Field { name, .. } => Some(Self {
                names: vec![name],
                is_entire_expression: true,
            }),
            Ast::Subexpr { lhs, rhs, .. } => {
                let start = Self::of(lhs)?;
                Some(match Self::of(rhs) {
                    Some(rest) if start.is_entire_expression => Self {
                        names: [start.names, rest.names].concat(),
                        ..rest
                    },
                    _ => Self {
                        is_entire_expression: false,
                        ..start
                    },
                })
            }
            Ast::Projection { lhs: start, .. }
            | Ast::Flatten { node: start, .. }
            | Ast::ObjectValues { node: start, .. } => Some(Self {
                is_entire_expression: false,
                ..Self::of(start)?
            }),
            _ => None,
        }
    }

    /// Every path that the expression follows from its scope.
    pub(super) fn all_in(node: &'a Ast) -> Vec<Self> {
        match Self::of(node) {
            Some(path) => vec![path],
            None => operands(node).into_iter().flat_map(Self::all_in).collect(),
        }
    }

    /// The same fields as a JSON Pointer.
    pub fn pointer(&self) -> String {
        self.names
            .iter()
            .map(|name| format!("/{}", escape_pointer(name)))
            .collect()
    }
}

/// The operands that are applied to the same value as the expression is.
fn operands(node: &Ast) -> Vec<&Ast> {
    match node {
        Ast::Identity { .. } | Ast::Field { .. } | Ast::Index { .. } => Vec::new(),
        Ast::Literal { .. } | Ast::Slice { .. } | Ast::Expref { .. } => Vec::new(),
        Ast::Subexpr { lhs, .. } | Ast::Projection { lhs, .. } => vec![lhs],
        Ast::Or { lhs, rhs, .. } | Ast::And { lhs, rhs, .. } | Ast::Comparison { lhs, rhs, .. } => {
            vec![lhs, rhs]
        }
        Ast::Condition {
            predicate, then, ..
        } => vec![predicate, then],
        Ast::Flatten { node, .. } | Ast::Not { node, .. } | Ast::ObjectValues { node, .. } => {
            vec![node]
        }
        Ast::MultiList { elements, .. } | Ast::Function { args: elements, .. } => {
            elements.iter().collect()
        }
        Ast::MultiHash { elements, .. } => elements.iter().map(|pair| &pair.value).collect(),
    }
}

//! Finds, without running an expression, which fields of one part of its scope it reads.

use jmespath::ast::Ast;

pub(super) fn fields_of<'a>(expression: &'a Ast, part: &str) -> Option<Vec<&'a str>> {
    match expression {
        Ast::Subexpr { lhs, rhs, .. } if matches!(&**lhs, Ast::Field { name, .. } if name == part) => {
            first_field(rhs).map(|name| vec![name])
        }
        Ast::Field { name, .. } if name == part => None,
        Ast::Identity { .. } => None,
        _ => {
            let found = beside(expression).into_iter().map(|inner| fields_of(inner, part));
            found.collect::<Option<Vec<_>>>().map(|found| found.concat())
        }
    }
}

/// The field that a path begins with.
fn first_field(path: &Ast) -> Option<&str> {
    match path {
        Ast::Field { name, .. } => Some(name),
        Ast::Subexpr { lhs: start, .. }
        | Ast::Projection { lhs: start, .. }
        | Ast::Flatten { node: start, .. }
        | Ast::ObjectValues { node: start, .. } => first_field(start),
        _ => None,
    }
}

/// The operands that are applied to the same value as the expression is.
fn beside(expression: &Ast) -> Vec<&Ast> {
    match expression {
        Ast::Identity { .. } | Ast::Field { .. } | Ast::Index { .. } => Vec::new(),
        Ast::Literal { .. } | Ast::Slice { .. } | Ast::Expref { .. } => Vec::new(),
        Ast::Subexpr { lhs, .. } | Ast::Projection { lhs, .. } => vec![lhs],
        Ast::Or { lhs, rhs, .. } | Ast::And { lhs, rhs, .. } | Ast::Comparison { lhs, rhs, .. } => vec![lhs, rhs],
        Ast::Condition { predicate, then, .. } => vec![predicate, then],
        Ast::Flatten { node, .. } | Ast::Not { node, .. } | Ast::ObjectValues { node, .. } => vec![node],
        Ast::MultiList { elements, .. } | Ast::Function { args: elements, .. } => elements.iter().collect(),
        Ast::MultiHash { elements, .. } => elements.iter().map(|pair| &pair.value).collect(),
    }
}

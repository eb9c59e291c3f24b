//! Text with `${...}` JMESPath expressions in it. What an expression yields is never expanded again.

use jmespath::ast::Ast;
use jmespath::{Expression, Variable};
use serde_json::Value;

use crate::json::Tree;

const TEMPLATE_BYTES: usize = 512;

#[derive(Debug)]
pub struct Template {
    parts: Vec<Part>,
}

#[derive(Debug)]
enum Part {
    Text(String),
    Expression(Expression<'static>),
}

impl Template {
    pub fn compile(source: &str) -> Result<Self, String> {
        if !(1..=TEMPLATE_BYTES).contains(&source.len()) {
            return Err(format!("must be 1 to {TEMPLATE_BYTES} bytes"));
        }
        let (mut parts, mut rest) = (Vec::new(), source);
        while let Some((text, after)) = rest.split_once("${") {
            // An expression may hold braces of its own, so it ends at the first one that completes it.
            let mut ends = after.match_indices('}').map(|(end, _)| end);
            let found = ends.find_map(|end| Some((jmespath::compile(&after[..end]).ok()?, end)));
            let (expression, end) = found.ok_or("has a `${` that no valid JMESPath expression and `}` follow")?;
            if !is_lookup(expression.as_ast()) {
                return Err("may hold only fields, indexes, literals and `||` within `${...}`".to_owned());
            }
            if let Some(name) = first_field(expression.as_ast()).filter(|name| *name != "parameters") {
                return Err(format!("looks up `{name}`, and only `parameters` is there: write `parameters.{name}`"));
            }
            parts.extend([Part::Text(text.to_owned()), Part::Expression(expression)]);
            rest = &after[end + 1..];
        }
        parts.push(Part::Text(rest.to_owned()));
        Ok(Self { parts })
    }

    /// Fills in the expressions over `{"parameters": ...}`. One that finds nothing is the error.
    pub fn render(&self, parameters: &Tree) -> Result<String, &str> {
        let scope: Value = [("parameters", parameters.approximate())].into_iter().collect();
        let mut text = String::new();
        for part in &self.parts {
            match part {
                Part::Text(literal) => text.push_str(literal),
                Part::Expression(expression) => match expression.search(&scope).as_deref() {
                    Ok(Variable::Null) | Err(_) => return Err(expression.as_str()),
                    Ok(Variable::String(found)) => text.push_str(found),
                    Ok(found) => text.push_str(&found.to_string()),
                },
            }
        }
        Ok(text)
    }
}

/// The rest of JMESPath can build values of exponential size, and its slices can panic.
fn is_lookup(expression: &Ast) -> bool {
    match expression {
        Ast::Identity { .. } | Ast::Field { .. } | Ast::Index { .. } | Ast::Literal { .. } => true,
        Ast::Subexpr { lhs, rhs, .. } | Ast::Or { lhs, rhs, .. } => is_lookup(lhs) && is_lookup(rhs),
        _ => false,
    }
}

fn first_field(expression: &Ast) -> Option<&str> {
    match expression {
        Ast::Field { name, .. } => Some(name),
        Ast::Subexpr { lhs, .. } | Ast::Or { lhs, .. } => first_field(lhs),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::json::tests::tree;

    #[test]
    fn values_are_filled_in_once() {
        let template = Template::compile("a-${parameters.id}-${parameters.tag || '}'}").unwrap();
        assert_eq!(template.render(&tree(r#"{"id": 7, "tag": "${x}"}"#)).unwrap(), "a-7-${x}");
        assert_eq!(template.render(&tree(r#"{"id": "7"}"#)).unwrap(), "a-7-}");
        assert_eq!(template.render(&tree("{}")), Err("parameters.id"));
        for refused in ["a-${parameters.", "${parameters.a[1::2147483647]}", "${@|[@,@]|[@,@]}", "${account}"] {
            assert!(Template::compile(refused).is_err(), "{refused}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(1000))]

        #[test]
        fn any_expression_compiles_or_is_refused(
            expression in r"(parameters|\.a|\[|\]|-?[0-9]{1,12}|:|\*|\||'|`|\{|\}|\(|\)|length|é){0,8}",
        ) {
            if let Ok(template) = Template::compile(&format!("x${{{expression}}}")) {
                let rendered = template.render(&tree(r#"{"a": [1, 2]}"#));
                prop_assert!(rendered.map_or(true, |text| text.starts_with('x')));
            }
        }
    }
}

//! Parses an expression, and rejects one that could never be evaluated.

use std::collections::HashMap;

use jmespath::ast::Ast;
use toolbus_schemas::Json;
use toolbus_schemas::json::Tree;

use super::functions;

pub(super) const MAX_EXPRESSION_BYTES: usize = 4096;
/// The parser goes one level deeper at each of these.
const NESTING_CHARACTERS: [char; 7] = ['(', '[', '{', '!', '&', '*', '`'];
pub(super) const MAX_NESTING_CHARACTERS: usize = 100;
const MAX_DEPTH: usize = 64;

/// The value of each literal, by its offset in the source.
pub(super) type Literals = HashMap<usize, Tree>;

pub(super) fn check_length(source: &str) -> Result<(), String> {
    if source.len() <= MAX_EXPRESSION_BYTES
        && source.matches(NESTING_CHARACTERS).count() <= MAX_NESTING_CHARACTERS
    {
        return Ok(());
    }
    Err(format!(
        "has an expression that is too long: one may have {MAX_EXPRESSION_BYTES} bytes and \
         {MAX_NESTING_CHARACTERS} brackets"
    ))
}

pub(super) fn parse(source: &str) -> Result<Ast, String> {
    check_length(source)?;
    jmespath::parse(source).map_err(|error| format!("is not valid JMESPath: {}", error.reason))
}

/// Checks the parsed `source` against the `names` that its scope will have, and reads its literals.
pub(super) fn check(source: &str, root: &Ast, names: &[&str]) -> Result<Literals, String> {
    let mut checker = Checker {
        source,
        literals: Literals::new(),
    };
    checker.visit(root, Some(names), 0)?;
    Ok(checker.literals)
}

struct Checker<'a> {
    source: &'a str,
    literals: Literals,
}

impl Checker<'_> {
    /// `names` is set where the node is applied to the scope itself.
    fn visit(&mut self, node: &Ast, names: Option<&[&str]>, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err("has an expression that is nested too deeply".to_owned());
        }
        let depth = depth + 1;
        match node {
            Ast::Field { name, .. } => names.map_or(Ok(()), |names| check_name(name, names)),
            Ast::Slice { step: 0, .. } => Err("has a slice with the step 0".to_owned()),
            Ast::Identity { .. } | Ast::Index { .. } | Ast::Slice { .. } => Ok(()),
            Ast::Literal { offset, value } => {
                let literal = match self.source[*offset..].strip_prefix('`') {
                    Some(rest) => read_literal(rest)?,
                    None => value
                        .as_string()
                        .map_or(Tree::Null, |text| text.as_str().into()),
                };
                self.literals.insert(*offset, literal);
                Ok(())
            }
            Ast::Expref { .. } => {
                Err("has an `&` outside `map`, `sort_by`, `min_by` and `max_by`".to_owned())
            }
            Ast::Subexpr { lhs, rhs, .. } | Ast::Projection { lhs, rhs, .. } => {
                self.visit(lhs, names, depth)?;
                self.visit(rhs, None, depth)
            }
            Ast::Or { lhs, rhs, .. }
            | Ast::And { lhs, rhs, .. }
            | Ast::Comparison { lhs, rhs, .. }
            | Ast::Condition {
                predicate: lhs,
                then: rhs,
                ..
            } => {
                self.visit(lhs, names, depth)?;
                self.visit(rhs, names, depth)
            }
            Ast::Flatten { node, .. } | Ast::Not { node, .. } | Ast::ObjectValues { node, .. } => {
                self.visit(node, names, depth)
            }
            Ast::MultiList { elements, .. } => elements
                .iter()
                .try_for_each(|each| self.visit(each, names, depth)),
            Ast::MultiHash { elements, .. } => elements
                .iter()
                .try_for_each(|pair| self.visit(&pair.value, names, depth)),
            Ast::Function { name, args, .. } => match functions::keyed_call(name, args) {
                Some((items, key)) => {
                    self.visit(items, names, depth)?;
                    self.visit(key, None, depth)
                }
                None => {
                    functions::check(name, args.len())?;
                    args.iter()
                        .try_for_each(|argument| self.visit(argument, names, depth))
                }
            },
        }
    }
}

fn check_name(name: &str, names: &[&str]) -> Result<(), String> {
    if names.contains(&name) {
        return Ok(());
    }
    let problem = format!(
        "looks up `{name}`, and only `{}` is there",
        names.join("`, `")
    );
    Err(match name {
        "true" | "false" | "null" => format!("{problem}: a literal stands between backticks"),
        "item" | "index" => problem,
        _ if names.first() == Some(&"parameters") => {
            format!("{problem}: write `parameters.{name}`")
        }
        _ => problem,
    })
}

/// Reads a literal again from the source, up to its closing backtick, since the parser has rounded
/// its numbers.
fn read_literal(rest: &str) -> Result<Tree, String> {
    let mut is_escaped = false;
    let end = rest.find(|letter| {
        let is_end = letter == '`' && !is_escaped;
        is_escaped = letter == '\\' && !is_escaped;
        is_end
    });
    let text = rest[..end.unwrap_or(rest.len())].replace("\\`", "`");
    let json: Json = text
        .parse()
        .map_err(|error| format!("has a literal that is not JSON: {error}"))?;
    json.tree()
        .map_err(|error| format!("has a literal that {error}"))
}

//! Text and JSON with `${...}` JMESPath expressions in them. What an expression yields is never expanded again.

mod evaluate;
mod functions;
mod reads;

use jmespath::ast::Ast;
use serde_json::Value;

use self::evaluate::Evaluation;
use crate::excerpt;
use crate::json::Tree;

const EXPRESSION_BYTES: usize = 4096;
/// The parser goes one level deeper at each of these.
const OPENERS: [char; 7] = ['(', '[', '{', '!', '&', '*', '`'];
const MOST_OPENERS: usize = 100;

/// Why a template has no value for one call.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Unfilled {
    #[error("`{0}` is required")]
    Missing(String),
    #[error("`{0}` cannot be worked out: {1}")]
    Failed(String, String),
}

#[derive(Debug)]
pub struct Expression {
    source: String,
    tree: Ast,
}

impl Expression {
    /// `names` are the fields that its scope will have. It may be written bare, or as one `${...}`.
    pub fn compile(source: &str, names: &[&str]) -> Result<Self, String> {
        let source = source.trim();
        let source = source.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')).unwrap_or(source);
        Self::checked(source, parse(source)?, names)
    }

    fn checked(source: &str, tree: Ast, names: &[&str]) -> Result<Self, String> {
        evaluate::check(&tree, Some(names), 0).map(|()| Self { source: excerpt(source.trim(), 200).into_owned(), tree })
    }

    pub fn value(&self, scope: &Tree) -> Result<Tree, Unfilled> {
        Evaluation::default().whole(&self.tree, scope).map_err(|problem| Unfilled::Failed(self.source.clone(), problem))
    }

    /// Which fields of the scope's `name` it reads. `None` where it may read any.
    pub fn fields_of(&self, name: &str) -> Option<Vec<&str>> {
        reads::fields_of(&self.tree, name)
    }

    pub fn holds(&self, scope: &Tree) -> Result<bool, Unfilled> {
        self.value(scope).map(|value| evaluate::is_truthy(&value))
    }
}

fn parse(source: &str) -> Result<Ast, String> {
    if source.len() > EXPRESSION_BYTES || source.matches(OPENERS).count() > MOST_OPENERS {
        return Err("has an expression that is too long".to_owned());
    }
    jmespath::parse(source).map_err(|error| format!("is not valid JMESPath: {}", error.reason))
}

#[derive(Debug)]
pub struct Template {
    parts: Vec<Part>,
}

#[derive(Debug)]
enum Part {
    Text(String),
    Expression(Expression),
}

impl Template {
    pub fn compile(source: &str, names: &[&str]) -> Result<Self, String> {
        let (mut parts, mut rest) = (Vec::new(), source);
        while let Some((text, after)) = rest.split_once("${") {
            // An expression may hold braces of its own, so it ends at the first one that completes it.
            let mut ends = after.match_indices('}').map(|(end, _)| end).take(MOST_OPENERS);
            let found = ends.find_map(|end| Some((parse(&after[..end]).ok()?, end)));
            let (tree, end) = found.ok_or("has a `${` that no valid JMESPath expression and `}` follow")?;
            parts.extend([
                Part::Text(text.to_owned()),
                Part::Expression(Expression::checked(&after[..end], tree, names)?),
            ]);
            rest = &after[end + 1..];
        }
        parts.push(Part::Text(rest.to_owned()));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        Ok(Self { parts })
    }

    pub fn text(&self, scope: &Tree) -> Result<String, Unfilled> {
        self.text_with(scope, |value, _| Ok(value.text()))
    }

    /// `write` spells each value, given the text so far. An expression that finds nothing is an error.
    pub fn text_with(
        &self,
        scope: &Tree,
        write: impl Fn(&Tree, &str) -> Result<String, &'static str>,
    ) -> Result<String, Unfilled> {
        let mut text = String::new();
        for part in &self.parts {
            let piece = match part {
                Part::Text(literal) => literal.clone(),
                Part::Expression(expression) => {
                    let failed = |problem: &str| Unfilled::Failed(expression.source.clone(), problem.to_owned());
                    match expression.value(scope)? {
                        _ if text.len() > evaluate::BUDGET => return Err(failed(evaluate::TOO_MUCH)),
                        Tree::Null => return Err(Unfilled::Missing(expression.source.clone())),
                        value => write(&value, &text).map_err(failed)?,
                    }
                }
            };
            text.push_str(&piece);
        }
        Ok(text)
    }

    /// A template that is one expression keeps the value's type.
    fn value(&self, scope: &Tree) -> Result<Tree, Unfilled> {
        match &self.parts[..] {
            [Part::Expression(expression)] => expression.value(scope),
            _ => self.text(scope).map(Tree::String),
        }
    }
}

/// JSON whose strings are templates. A field whose expression finds nothing is left out.
#[derive(Debug)]
pub enum Shape {
    Fixed(Tree),
    Template(Template),
    Array(Vec<Shape>),
    Object(Vec<(String, Shape)>),
}

impl Shape {
    pub fn compile(source: &Value, names: &[&str]) -> Result<Self, String> {
        Self::of(&source.into(), names)
    }

    pub fn of(source: &Tree, names: &[&str]) -> Result<Self, String> {
        Ok(match source {
            Tree::String(text) => Self::Template(Template::compile(text, names)?),
            Tree::Array(items) => {
                Self::Array(items.iter().map(|item| Self::of(item, names)).collect::<Result<_, _>>()?)
            }
            Tree::Object(fields) => {
                let fields = fields.iter().map(|(key, field)| Ok((key.clone(), Self::of(field, names)?)));
                Self::Object(fields.collect::<Result<_, String>>()?)
            }
            fixed => Self::Fixed(fixed.clone()),
        })
    }

    pub fn expressions(&self) -> Vec<&Expression> {
        match self {
            Self::Fixed(_) => Vec::new(),
            Self::Template(Template { parts }) => parts
                .iter()
                .filter_map(|part| if let Part::Expression(each) = part { Some(each) } else { None })
                .collect(),
            Self::Array(items) => items.iter().flat_map(Self::expressions).collect(),
            Self::Object(fields) => fields.iter().flat_map(|(_, field)| field.expressions()).collect(),
        }
    }

    pub fn value(&self, scope: &Tree) -> Result<Tree, Unfilled> {
        self.within(scope, &mut 0)
    }

    fn within(&self, scope: &Tree, spent: &mut usize) -> Result<Tree, Unfilled> {
        Ok(match self {
            Self::Fixed(value) => value.clone(),
            Self::Template(template) => {
                let value = template.value(scope)?;
                *spent += evaluate::weight(&value);
                if *spent > evaluate::BUDGET {
                    return Err(Unfilled::Failed("${...}".to_owned(), evaluate::TOO_MUCH.to_owned()));
                }
                value
            }
            Self::Array(items) => {
                Tree::Array(items.iter().map(|item| item.within(scope, spent)).collect::<Result<_, _>>()?)
            }
            Self::Object(fields) => {
                let mut object = indexmap::IndexMap::new();
                for (key, field) in fields {
                    let value = field.within(scope, spent)?;
                    if value != Tree::Null || matches!(field, Self::Fixed(_)) {
                        object.insert(key.clone(), value);
                    }
                }
                Tree::Object(object)
            }
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::json::tests::tree;

    #[test]
    fn values_are_filled_in_once_with_their_digits_and_types() {
        let template = Template::compile("a-${p.id}-${p.tag || '}'}", &["p"]).unwrap();
        assert_eq!(template.text(&tree(r#"{"p": {"id": 7, "tag": "${x}"}}"#)).unwrap(), "a-7-${x}");
        assert_eq!(template.text(&tree(r#"{"p": {"id": "7"}}"#)).unwrap(), "a-7-}");
        assert_eq!(template.text(&tree("{}")), Err(Unfilled::Missing("p.id".into())));
        let shape =
            Shape::compile(&json!({"n": "${p.n}", "absent": "${p.x}", "none": null, "l": ["${lines(p.t)}"]}), &["p"]);
        let value = shape.unwrap().value(&tree(r#"{"p": {"n": 18446744073709551617.10, "t": "a\r\nb"}}"#)).unwrap();
        assert_eq!(value.to_json().as_str(), r#"{"n":18446744073709551617.10,"none":null,"l":[["a","b"]]}"#);
        for refused in ["a-${p.", "${account}", "${length(other)}", "${nothing(p)}", "${length(p, p)}", "${&p}"] {
            assert!(Template::compile(refused, &["p"]).is_err(), "{refused}");
        }
    }

    #[test]
    fn an_expression_cannot_build_without_bound() {
        let doubling = Expression::compile(&format!("p{}", "|[@,@]".repeat(40)), &["p"]).unwrap();
        let scope = json!({"p": "x".repeat(1 << 20)});
        assert!(doubling.value(&(&scope).into()).unwrap_err().to_string().contains(evaluate::TOO_MUCH));
        assert!(Expression::compile(&format!("p{}", ".a".repeat(2000)), &["p"]).is_err());
    }

    proptest! {
        #![proptest_config(crate::seeded(3000))]

        #[test]
        fn the_library_finds_the_same(
            expression in r"p(\.[abs]|\[-?[0-3]\]|\[\*\]|\[\]|\.\*|\[-?[0-4]?:-?[0-4]?(:-?[12])?\]|\[\?a (<|==|!=|>=) `[12]`\]|\[\?!b\]|\.\{a: a, b: s\}|\.\[a, b\]| \|\| p\.s| && p\.b| \| (length|keys|to_array|type|reverse|not_null)\(@\)){0,4}",
        ) {
            let scope = json!({"p": {"a": [{"a": 1, "b": [3, [4]]}, {"a": 2, "s": ""}, null, [5, 6]], "b": {"a": false, "s": "x"}, "s": "é"}});
            if let Ok(theirs) = jmespath::compile(&expression) {
                let ours = Expression::compile(&expression, &["p"]).unwrap().value(&(&scope).into());
                let theirs = theirs.search(&scope).ok().map(|found| json!(found));
                prop_assert_eq!(ours.ok().map(|found| found.approximate()), theirs, "{}", expression);
            }
        }

        #[test]
        fn any_expression_compiles_or_is_refused(
            expression in r"(p|\.a|\[|\]|-?[0-9]{1,12}|:|\*|\||'|`|\{|\}|\(|\)|length|é){0,8}",
        ) {
            if let Ok(template) = Template::compile(&format!("x${{{expression}}}"), &["p"]) {
                let text = template.text(&tree(r#"{"p": {"a": [1, 2]}}"#));
                prop_assert!(text.map_or(true, |text| text.starts_with('x')));
            }
        }
    }
}

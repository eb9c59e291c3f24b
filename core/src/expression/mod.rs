//! Text and JSON with `${...}` JMESPath expressions in them. What an expression yields is never
//! expanded again.

mod budget;
mod compare;
mod compile;
mod evaluate;
mod functions;
mod path;
#[cfg(test)]
mod tests;

use jmespath::ast::Ast;
use serde_json::Value;
use toolbus_schemas::excerpt;
use toolbus_schemas::json::{Tree, escape_pointer};

use self::budget::Budget;
use self::evaluate::Evaluation;
use crate::number;

pub use path::Path;

/// Why a template has no value for one call.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum TemplateError {
    #[error("`{0}` is required")]
    Missing(String),
    #[error("`{0}` cannot be worked out: {1}")]
    Failed(String, String),
}

/// Why a part of an expression has no value. No message quotes a value, which could be a secret.
#[derive(Debug, thiserror::Error)]
enum EvaluationError {
    #[error("{0}")]
    Invalid(String),
    /// A value could not be converted to the type that its use needs. A default may replace it.
    #[error("{0}")]
    Conversion(&'static str),
}

impl From<number::TooLong> for EvaluationError {
    fn from(error: number::TooLong) -> Self {
        Self::Invalid(error.to_string())
    }
}

/// What a path into the scope must find.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathExpectation {
    /// Finding nothing is an error, unless the expression gives a default.
    Present,
    Optional,
    /// The path is known to have no value, so the null placeholder in the scope counts as missing.
    Unset,
}

/// Says what each path must find. Where none is given, every path is optional.
pub type ExpectationFn<'a> = &'a dyn Fn(&Path) -> PathExpectation;

#[derive(Debug)]
pub struct Expression {
    source: String,
    root: Ast,
    literals: compile::Literals,
}

impl Expression {
    /// Compiles an expression, written bare or as one `${...}`. `names` are the variables that its
    /// scope will have.
    pub fn compile(source: &str, names: &[&str]) -> Result<Self, String> {
        let source = source.trim();
        let source = source
            .strip_prefix("${")
            .and_then(|rest| rest.strip_suffix('}'))
            .unwrap_or(source);
        Self::from_ast(source, compile::parse(source)?, names)
    }

    fn from_ast(source: &str, root: Ast, names: &[&str]) -> Result<Self, String> {
        let literals = compile::check(source, &root, names)?;
        Ok(Self {
            source: excerpt(source.trim(), 200).into_owned(),
            root,
            literals,
        })
    }

    /// Evaluates the expression. Returns null if it finds nothing.
    pub fn value(&self, scope: &Tree) -> Result<Tree, TemplateError> {
        Ok(self
            .evaluate(&mut Budget::new(scope), None)?
            .unwrap_or(Tree::Null))
    }

    pub fn holds(&self, scope: &Tree) -> Result<bool, TemplateError> {
        Evaluation::new(&mut Budget::new(scope), &self.literals, None)
            .holds(&self.root)
            .map_err(|problem| self.error(problem))
    }

    pub fn holds_expecting(
        &self,
        scope: &Tree,
        expect: ExpectationFn,
    ) -> Result<bool, TemplateError> {
        Evaluation::new(&mut Budget::new(scope), &self.literals, Some(expect))
            .holds(&self.root)
            .map_err(|problem| self.error(problem))
    }

    pub(crate) fn syntax(&self) -> &Ast {
        &self.root
    }

    /// Returns the paths in the scope that the expression reads.
    pub fn paths(&self) -> Vec<Path<'_>> {
        Path::all_in(&self.root)
    }

    fn evaluate(
        &self,
        budget: &mut Budget,
        expect: Option<ExpectationFn>,
    ) -> Result<Option<Tree>, TemplateError> {
        Evaluation::new(budget, &self.literals, expect)
            .value(&self.root)
            .map_err(|problem| self.error(problem))
    }

    fn error(&self, problem: impl ToString) -> TemplateError {
        TemplateError::Failed(self.source.clone(), problem.to_string())
    }
}

/// Text with `${...}` expressions in it.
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
        let mut parts = Vec::new();
        let mut rest = source;
        while let Some((text, after)) = rest.split_once("${") {
            // An expression may hold braces of its own, so it ends at the first one that completes
            // it.
            let mut ends = after
                .match_indices('}')
                .map(|(end, _)| end)
                .take(compile::MAX_NESTING_CHARACTERS);
            let found = ends.find_map(|end| Some((compile::parse(&after[..end]).ok()?, end)));
            let (root, end) = found.ok_or_else(|| {
                let too_long = after
                    .split_once('}')
                    .and_then(|(source, _)| compile::check_length(source).err());
                let unended =
                    "has a `${` that no valid JMESPath expression and `}` follow; for the text \
                     `${`, write `${'${'}`";
                too_long.unwrap_or_else(|| unended.to_owned())
            })?;
            parts.push(Part::Text(text.to_owned()));
            parts.push(Part::Expression(Expression::from_ast(
                &after[..end],
                root,
                names,
            )?));
            rest = &after[end + 1..];
        }
        parts.push(Part::Text(rest.to_owned()));
        parts.retain(|part| !matches!(part, Part::Text(text) if text.is_empty()));
        Ok(Self { parts })
    }

    pub fn text(&self, scope: &Tree) -> Result<String, TemplateError> {
        self.text_with(scope, |value, _| Ok(value.text()))
    }

    /// Renders the template. `write` formats each value, given the text so far. An expression that
    /// gives null or nothing is an error.
    pub fn text_with(
        &self,
        scope: &Tree,
        write: impl Fn(&Tree, &str) -> Result<String, &'static str>,
    ) -> Result<String, TemplateError> {
        self.fill_text(&mut Budget::new(scope), None, write)
    }

    pub fn expressions(&self) -> impl Iterator<Item = &Expression> {
        self.parts.iter().filter_map(|part| match part {
            Part::Expression(expression) => Some(expression),
            Part::Text(_) => None,
        })
    }

    fn fill_text(
        &self,
        budget: &mut Budget,
        expect: Option<ExpectationFn>,
        write: impl Fn(&Tree, &str) -> Result<String, &'static str>,
    ) -> Result<String, TemplateError> {
        let mut text = String::new();
        for part in &self.parts {
            match part {
                Part::Text(literal) => text.push_str(literal),
                Part::Expression(expression) => {
                    let live_bytes = budget.live_bytes();
                    let value = expression
                        .evaluate(budget, expect)?
                        .filter(|value| *value != Tree::Null);
                    let value =
                        value.ok_or_else(|| TemplateError::Missing(expression.source.clone()))?;
                    let piece =
                        write(&value, &text).map_err(|problem| expression.error(problem))?;
                    budget
                        .release_except(live_bytes, None)
                        .and_then(|()| budget.spend(piece.len()))
                        .map_err(|fault| expression.error(fault))?;
                    text.push_str(&piece);
                }
            }
        }
        Ok(text)
    }

    /// A template that is one expression keeps the value's type.
    fn fill(
        &self,
        budget: &mut Budget,
        expect: Option<ExpectationFn>,
    ) -> Result<Option<Tree>, TemplateError> {
        match &self.parts[..] {
            [Part::Expression(expression)] => expression.evaluate(budget, expect),
            _ => self
                .fill_text(budget, expect, |value, _| Ok(value.text()))
                .map(|text| Some(Tree::String(text))),
        }
    }

    /// Returns the path if the template is just one plain path, and so copies that part of the
    /// scope unchanged.
    pub(crate) fn as_plain_path(&self) -> Option<Path<'_>> {
        let [Part::Expression(expression)] = &self.parts[..] else {
            return None;
        };
        Path::of(&expression.root).filter(|path| path.is_entire_expression)
    }

    /// Returns a JSON Pointer to the part of this template's value that derives from `source`,
    /// which points into the scope.
    fn pointer_derived_from(&self, source: &str) -> Option<String> {
        let beneath = |outer: &str, inner: &str| {
            let rest = inner.strip_prefix(outer)?;
            (rest.is_empty() || rest.starts_with('/')).then(|| rest.to_owned())
        };
        if let Some(copied) = self.as_plain_path()
            && let Some(rest) = beneath(&copied.pointer(), source)
        {
            return Some(rest);
        }
        let mut read = self
            .expressions()
            .flat_map(Expression::paths)
            .map(|path| path.pointer());
        read.any(|pointer| {
            beneath(&pointer, source)
                .or(beneath(source, &pointer))
                .is_some()
        })
        .then(String::new)
    }
}

/// Returns an upper bound on the memory that the expressions in `text` take once compiled.
pub fn compiled_weight(text: &str) -> usize {
    const EXPRESSION_BYTES: usize = 512;
    const BYTES_PER_CHARACTER: usize = 40;
    let pieces = text.split("${").skip(1);
    pieces
        .map(|piece| {
            EXPRESSION_BYTES + piece.len().min(compile::MAX_EXPRESSION_BYTES) * BYTES_PER_CHARACTER
        })
        .sum()
}

/// JSON whose strings are templates. A field whose expression finds nothing is left out, and a null
/// in the data is kept.
#[derive(Debug)]
pub enum JsonTemplate {
    Fixed(Tree),
    Template(Template),
    Array(Vec<JsonTemplate>),
    Object(Vec<(String, JsonTemplate)>),
}

impl JsonTemplate {
    pub fn compile(source: &Value, names: &[&str]) -> Result<Self, String> {
        Self::from_tree(&source.into(), names)
    }

    pub fn from_tree(source: &Tree, names: &[&str]) -> Result<Self, String> {
        Ok(match source {
            Tree::String(text) => Self::Template(Template::compile(text, names)?),
            Tree::Array(items) => Self::Array(
                items
                    .iter()
                    .map(|item| Self::from_tree(item, names))
                    .collect::<Result<_, _>>()?,
            ),
            Tree::Object(fields) => {
                let fields = fields
                    .iter()
                    .map(|(key, field)| Ok((key.clone(), Self::from_tree(field, names)?)));
                Self::Object(fields.collect::<Result<_, String>>()?)
            }
            fixed => Self::Fixed(fixed.clone()),
        })
    }

    pub fn expressions(&self) -> Vec<&Expression> {
        match self {
            Self::Fixed(_) => Vec::new(),
            Self::Template(template) => template.expressions().collect(),
            Self::Array(items) => items.iter().flat_map(Self::expressions).collect(),
            Self::Object(fields) => fields
                .iter()
                .flat_map(|(_, field)| field.expressions())
                .collect(),
        }
    }

    /// Evaluates the template. Returns null if the template as a whole finds nothing.
    pub fn value(&self, scope: &Tree) -> Result<Tree, TemplateError> {
        Ok(self
            .fill(&mut Budget::new(scope), None)?
            .unwrap_or(Tree::Null))
    }

    pub fn value_expecting(
        &self,
        scope: &Tree,
        expect: ExpectationFn,
    ) -> Result<Tree, TemplateError> {
        Ok(self
            .fill(&mut Budget::new(scope), Some(expect))?
            .unwrap_or(Tree::Null))
    }

    /// A JSON Pointer to each part of its value that is made from one of `sources`, which point
    /// into the scope.
    pub fn pointers_derived_from(&self, sources: &[String]) -> Vec<String> {
        let within = |step: String, shape: &Self| {
            shape
                .pointers_derived_from(sources)
                .into_iter()
                .map(move |pointer| format!("/{step}{pointer}"))
        };
        let mut parts: Vec<_> = match self {
            Self::Fixed(_) => Vec::new(),
            Self::Template(template) => sources
                .iter()
                .filter_map(|source| template.pointer_derived_from(source))
                .collect(),
            Self::Array(items) => items
                .iter()
                .zip(0..)
                .flat_map(|(item, at)| within(format!("{at}"), item))
                .collect(),
            Self::Object(fields) => fields
                .iter()
                .flat_map(|(key, field)| within(escape_pointer(key), field))
                .collect(),
        };
        parts.sort_unstable();
        parts.dedup();
        parts
    }

    fn fill(
        &self,
        budget: &mut Budget,
        expect: Option<ExpectationFn>,
    ) -> Result<Option<Tree>, TemplateError> {
        Ok(match self {
            Self::Fixed(value) => Some(value.clone()),
            Self::Template(template) => template.fill(budget, expect)?,
            Self::Array(items) => {
                let items = items
                    .iter()
                    .map(|item| Ok(item.fill(budget, expect)?.unwrap_or(Tree::Null)));
                Some(Tree::Array(items.collect::<Result<_, TemplateError>>()?))
            }
            Self::Object(fields) => {
                let mut object = indexmap::IndexMap::new();
                for (key, field) in fields {
                    object.extend(
                        field
                            .fill(budget, expect)?
                            .map(|value| (key.clone(), value)),
                    );
                }
                Some(Tree::Object(object))
            }
        })
    }
}

//! Reads a project's dependencies from its own files, as entries of `run.packages`.

mod node;
mod python;

use std::fs;
use std::path::{Path, PathBuf};

use toolbus_core::manifest::decode;
use toolbus_schemas::manifest::Language;
use toolbus_schemas::{CallError, Code};

pub use self::python::has_inline_metadata;
use super::{Place, Problem, refusal};

#[derive(Debug, Default)]
pub struct Dependencies {
    /// The name that the project gives itself.
    pub project_name: Option<String>,
    /// Each entry, and where it is declared.
    entries: Vec<(String, Place)>,
}

/// A text file, whose positions can be named.
struct TextFile {
    path: PathBuf,
    text: String,
}

impl Dependencies {
    /// `scripts` are the files that may have inline metadata. With `is_alone`, nothing else in
    /// `root` belongs to them.
    pub fn read(
        language: Language,
        root: &Path,
        scripts: &[String],
        is_alone: bool,
    ) -> Result<Self, CallError> {
        let read = match language {
            Language::Python => python::read(root, scripts, is_alone),
            Language::Node => node::read(root),
        };
        read.map_err(|problem| refusal(&[problem]))
    }

    pub fn packages(&self) -> Vec<String> {
        self.entries
            .iter()
            .map(|(entry, _)| entry.clone())
            .collect()
    }

    /// Restates a failure to resolve the packages at the line of the first one that it names.
    pub fn locate(&self, error: CallError) -> CallError {
        if error.code != Code::INVALID_MANIFEST
            || error
                .details
                .get("field")
                .is_none_or(|field| field != "run.packages")
        {
            return error;
        }
        let cause = error.message.trim_start_matches("`run.packages` ");
        let words: Vec<_> = cause
            .split(|c: char| !c.is_ascii_alphanumeric() && !"-_".contains(c))
            .collect();
        let position = |entry: &String| {
            let name = toolbus_packages::package_name(entry).unwrap_or_default();
            let last_part = name.rsplit('/').next().unwrap_or_default();
            let named = words.iter().position(|word| *word == last_part);
            cause.contains(&format!("`{entry}`")).then_some(0).or(named)
        };
        let named = self
            .entries
            .iter()
            .filter_map(|(entry, place)| Some((position(entry)?, place)));
        let place = match (
            named.min_by_key(|(position, _)| *position),
            self.entries.first(),
        ) {
            (Some((_, place)), _) => place.clone(),
            (None, Some((_, place))) => Place {
                line: None,
                ..place.clone()
            },
            (None, None) => return error,
        };
        refusal(&[place.problem(format!(
            "the dependencies {}. Correct the name or the version, or remove it",
            cause.trim_end_matches(['.', '\n'])
        ))])
    }
}

impl TextFile {
    fn read(path: &Path) -> Result<Self, Problem> {
        let place = Place {
            file: path.to_owned(),
            line: None,
        };
        let bytes = fs::read(path).map_err(|error| place.problem(error))?;
        let text = decode(&bytes).map_err(|error| place.problem(error.message))?;
        Ok(Self {
            path: place.file,
            text: text.into_owned(),
        })
    }

    fn line(&self, number: usize) -> Place {
        Place {
            file: self.path.clone(),
            line: Some(number),
        }
    }

    fn place_at(&self, offset: usize) -> Place {
        let before = self.text.bytes().take(offset);
        self.line(before.filter(|byte| *byte == b'\n').count() + 1)
    }
}

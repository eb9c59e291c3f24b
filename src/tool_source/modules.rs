//! Picks the files of a project that may declare tools. Only these are imported, since any other
//! may be a script that acts when it is imported.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::bytes::Regex;
use toolbus_schemas::manifest::Language;

/// A source file, by its path from the project's root.
pub(super) struct SourceFile {
    pub name: String,
    pub language: Language,
    pub text: Vec<u8>,
}

struct Patterns {
    uses_tool: Regex,
    /// Captures each name that the top level of a file defines.
    definition: Regex,
    /// Captures each name that is used as `tool` would be.
    declaration: Regex,
}

static PYTHON: LazyLock<Patterns> = LazyLock::new(|| Patterns {
    uses_tool: pattern(
        r"from\s+toolbus\s+import\s+(\([^)]*|[^\n]*)(\btool\b|\*)|(?s:import\s+toolbus\b.*\.tool\b)",
    ),
    definition: pattern(r"^(?:def\s+)?(\w+)\s*[=(:\[]"),
    declaration: pattern(r"^\s*@(?:\w+\.)*(\w+)"),
});
static NODE: LazyLock<Patterns> = LazyLock::new(|| Patterns {
    uses_tool: pattern(r#"(?s)\btool\b.*["']toolbus["']|["']toolbus["'].*\btool\b"#),
    definition: pattern(r"^export\s+(?:const|function)\s+(\w+)"),
    declaration: pattern(r"^export\s+(?:const\s+\w+[^=\n]*=|default)\s*(?:\w+\.)*(\w+)\s*[(<]"),
});
static TEST_OR_BUILD_FOLDER: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(^|/)(tests?|__tests__)/|^(build|dist|out)/|\.d\.\w+$"));
static TEST_FILE: LazyLock<Regex> =
    LazyLock::new(|| pattern(r"(^|/)(test_[^/]*|[^/]*_test|conftest)\.py$|\.(test|spec)\.\w+$"));

fn pattern(source: &str) -> Regex {
    Regex::new(&format!("(?m-u){source}")).expect("a valid pattern")
}

pub(super) fn is_in_test_or_build_folder(name: &str) -> bool {
    TEST_OR_BUILD_FOLDER.is_match(name.as_bytes())
}

pub(super) fn is_named_as_test(name: &str) -> bool {
    TEST_FILE.is_match(name.as_bytes())
}

/// Returns the files that use `tool`, and those that use in its place something that such a file
/// defines, as a decorator of the author's own.
pub(super) fn declaring(files: &[SourceFile]) -> Vec<&SourceFile> {
    let direct = files.iter().filter(|file| file.uses_tool());
    let defined: HashSet<_> = direct
        .flat_map(|file| file.captures(&file.patterns().definition))
        .collect();
    let has_any = files.iter().any(SourceFile::uses_tool);
    let stands_for_tool = |name: &[u8]| defined.contains(name) || has_any && name == b"tool";
    let declares = |file: &&SourceFile| {
        file.uses_tool()
            || file
                .captures(&file.patterns().declaration)
                .any(stands_for_tool)
    };
    files.iter().filter(declares).collect()
}

impl SourceFile {
    fn patterns(&self) -> &'static Patterns {
        match self.language {
            Language::Python => &PYTHON,
            Language::Node => &NODE,
        }
    }

    fn uses_tool(&self) -> bool {
        self.patterns().uses_tool.is_match(&self.text)
    }

    fn captures<'a>(&'a self, pattern: &'a Regex) -> impl Iterator<Item = &'a [u8]> {
        let all = pattern.captures_iter(&self.text);
        all.filter_map(|found| Some(found.get(1)?.as_bytes()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_is_imported_if_it_uses_tool_under_any_name() {
        let sources = [
            (
                "plain.py",
                "from toolbus import (\r\n    File,\r\n    tool,\r\n)",
                true,
            ),
            (
                "alias.py",
                "import toolbus as tb\n@tb.tool\ndef f(): pass",
                true,
            ),
            (
                "base.py",
                "from toolbus import tool\npure = partial(tool)",
                true,
            ),
            (
                "wrapped.py",
                "from .base import pure\n@pure()\ndef f(): pass",
                true,
            ),
            (
                "again.py",
                "from .base import tool\n@tool\ndef f(): pass",
                true,
            ),
            (
                "errors.py",
                "from toolbus import ToolError\n@dataclass\nclass A: pass",
                false,
            ),
            (
                "base.ts",
                "import { tool } from 'toolbus';\nexport function readOnly() {}",
                true,
            ),
            ("wrapped.ts", "export const f = readOnly({});", true),
            ("server.ts", "export const app = express();", false),
        ];
        let files = sources.map(|(name, text, _)| SourceFile {
            name: name.to_owned(),
            language: if name.ends_with(".py") {
                Language::Python
            } else {
                Language::Node
            },
            text: text.into(),
        });
        let found = Vec::from_iter(declaring(&files).iter().map(|file| file.name.as_str()));
        let expected = sources.iter().filter(|(.., declares)| *declares);
        assert_eq!(found, Vec::from_iter(expected.map(|(name, ..)| *name)));
    }
}

//! Dependencies from a script's inline metadata, `pyproject.toml` or `requirements.txt`.

use std::path::Path;

use pep440_rs::{Version, VersionSpecifiers};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use toml::Spanned;
use toolbus_packages::package_name;

use super::{Dependencies, TextFile};
use crate::tool_source::{Place, Problem};

/// A project gets the first of these minor versions of Python 3 that it allows.
const PYTHON_MINORS: [u64; 5] = [12, 13, 14, 11, 10];
const MAX_PATCH: u64 = 99;
const MAX_INCLUDE_DEPTH: usize = 8;
const METADATA_START: &str = "# /// script";
const METADATA_END: &str = "# ///";

/// Both the table `[project]` and a script's inline metadata have these fields.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
struct Metadata {
    name: Option<String>,
    requires_python: Option<Spanned<String>>,
    dependencies: Option<Vec<Spanned<String>>>,
    tool: ToolTables,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct PyProject {
    project: Metadata,
    tool: ToolTables,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct ToolTables {
    toolbus: OwnSettings,
    poetry: Poetry,
    uv: Uv,
}

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct OwnSettings {
    packages: Vec<Spanned<String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Poetry {
    dependencies: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Uv {
    sources: std::collections::BTreeMap<Spanned<String>, IgnoredAny>,
}

pub fn has_inline_metadata(script: &Path) -> bool {
    TextFile::read(script).is_ok_and(|file| inline_metadata(&file).is_some())
}

pub(super) fn read(
    root: &Path,
    scripts: &[String],
    is_alone: bool,
) -> Result<Dependencies, Problem> {
    let mut found = Dependencies::default();
    let mut has_list = is_alone;
    let pyproject = root.join("pyproject.toml");
    let requirements = root.join("requirements.txt");
    if !is_alone && pyproject.is_file() {
        let file = TextFile::read(&pyproject)?;
        let PyProject { project, tool } = parse_toml(&file)?;
        has_list = project.dependencies.is_some();
        if !has_list && tool.poetry.dependencies.is_some() && !requirements.is_file() {
            let table = file
                .text
                .find("[tool.poetry.dependencies")
                .unwrap_or_default();
            return Err(file.place_at(table).problem(
                "Poetry's own table is not read: list these as `dependencies` under [project], or \
                 export them to requirements.txt",
            ));
        }
        found.add_metadata(&file, Metadata { tool, ..project })?;
    }
    if !has_list && requirements.is_file() {
        found.add_requirements(&requirements, 0)?;
    }
    for script in scripts {
        // A source file that is not UTF-8 says so itself, and Python reads it.
        let file = TextFile::read(&root.join(script)).ok();
        if let Some(file) = file.as_ref().and_then(inline_metadata) {
            found.add_metadata(&file, parse_toml(&file)?)?;
        }
    }
    Ok(found)
}

impl Dependencies {
    fn add_metadata(&mut self, file: &TextFile, metadata: Metadata) -> Result<(), Problem> {
        let place_of = |text: &Spanned<String>| file.place_at(text.span().start);
        self.project_name = self.project_name.take().or(metadata.name);
        for entry in &metadata.tool.toolbus.packages {
            self.entries
                .push((entry.get_ref().clone(), place_of(entry)));
        }
        let has_python = self
            .packages()
            .iter()
            .any(|entry| entry.starts_with("python="));
        if let Some(range) = metadata.requires_python.filter(|_| !has_python) {
            let place = place_of(&range);
            let minor = choose_python(range.get_ref()).ok_or_else(|| {
                place.problem(
                    "`requires-python` must be a range that allows one of Python 3.10 to 3.14",
                )
            })?;
            self.entries.push((format!("python=3.{minor}"), place));
        }
        for requirement in metadata.dependencies.iter().flatten() {
            self.add_requirement(requirement.get_ref(), place_of(requirement))?;
        }
        // The index may have a stranger's package under the name of one that comes from elsewhere.
        let names: Vec<_> = self
            .packages()
            .iter()
            .filter_map(|entry| package_name(entry))
            .collect();
        let is_needed = |name: &&Spanned<String>| {
            package_name(&format!("pip:{name}")).is_some_and(|name| names.contains(&name))
        };
        match metadata.tool.uv.sources.keys().find(is_needed) {
            Some(name) => Err(place_of(name).problem(format!(
                "{name} has a source of its own, and a tool's packages come only from the index: \
                 publish it there and remove this line, or copy its code into the project"
            ))),
            None => Ok(()),
        }
    }

    fn add_requirements(&mut self, path: &Path, depth: usize) -> Result<(), Problem> {
        let file = TextFile::read(path)?;
        for (number, line) in logical_lines(&file.text) {
            let place = file.line(number);
            let included = ["-r", "--requirement"]
                .iter()
                .find_map(|option| line.strip_prefix(option));
            if let Some(included) = included {
                if depth == MAX_INCLUDE_DEPTH {
                    return Err(place.problem("these files include each other without end"));
                }
                let included = included.trim_start_matches([' ', '=']);
                self.add_requirements(&path.with_file_name(included), depth + 1)?;
            } else if !["-e .", "."].contains(&line.as_str()) {
                let requirement = line.split(" --hash").next().unwrap_or_default();
                self.add_requirement(requirement, place)?;
            }
        }
        Ok(())
    }

    fn add_requirement(&mut self, text: &str, place: Place) -> Result<(), Problem> {
        let text = text.trim();
        // Authors install toolbus from a path or a repository, and workers have their own copy.
        let name = text.split([' ', '@', '[', '=', '>', '<', '~', ';']).next();
        let is_sdk = name.is_some_and(|name| name.eq_ignore_ascii_case("toolbus"))
            || text.trim_end_matches('/').ends_with("sdk/python");
        if is_sdk {
            return Ok(());
        }
        // Older tools put the versions in brackets.
        let entry = match text.split_once(';') {
            Some((wanted, marker)) => format!("pip:{};{marker}", wanted.replace(['(', ')'], "")),
            None => format!("pip:{}", text.replace(['(', ')'], "")),
        };
        if package_name(&entry).is_none() {
            return Err(place.problem(format!(
                "`{text}` cannot be installed: give a package's name and versions, such as \
                 pandas>=2, and no option, address or path"
            )));
        }
        self.entries.push((entry, place));
        Ok(())
    }
}

fn parse_toml<T: DeserializeOwned>(file: &TextFile) -> Result<T, Problem> {
    toml::from_str(&file.text).map_err(|error: toml::de::Error| {
        let offset = error.span().unwrap_or_default().start;
        file.place_at(offset).problem(error.message())
    })
}

/// Returns the TOML in a script's `# /// script` block, on the lines that it has in the script.
fn inline_metadata(script: &TextFile) -> Option<TextFile> {
    let mut lines = script.text.lines().map(str::trim_end);
    let before = lines.position(|line| line == METADATA_START)?;
    let mut text = "\n".repeat(before + 1);
    for line in lines {
        if line == METADATA_END {
            let path = script.path.clone();
            return Some(TextFile { path, text });
        }
        text += line.strip_prefix('#')?;
        text.push('\n');
    }
    None
}

/// Joins the lines that a backslash continues, and leaves out comments and empty lines. Returns
/// each line with its number.
fn logical_lines(text: &str) -> Vec<(usize, String)> {
    let mut joined: Vec<(usize, String)> = Vec::new();
    let mut is_continued = false;
    for (number, line) in (1..).zip(text.lines()) {
        let words = line
            .split_whitespace()
            .take_while(|word| !word.starts_with('#'));
        let line = words.collect::<Vec<_>>().join(" ");
        let content = line.trim_end_matches('\\').trim_end();
        match joined.last_mut().filter(|_| is_continued) {
            Some((_, last)) => *last = format!("{last} {content}"),
            None if !line.is_empty() => joined.push((number, content.to_owned())),
            None => {}
        }
        is_continued = line.ends_with('\\');
    }
    joined
}

fn choose_python(range: &str) -> Option<u64> {
    let range: VersionSpecifiers = range.parse().ok()?;
    let is_allowed = |minor: &u64| {
        (0..=MAX_PATCH).any(|patch| range.contains(&Version::new([3, *minor, patch])))
    };
    PYTHON_MINORS.into_iter().find(is_allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn packages(files: &[(&str, &[u8])]) -> Result<Vec<String>, String> {
        let folder = tempfile::tempdir().unwrap();
        for (name, content) in files {
            std::fs::write(folder.path().join(name), content).unwrap();
        }
        let found = read(folder.path(), &["main.py".to_owned()], false);
        found.map(|found| found.packages()).map_err(|problem| {
            let Place { file, line } = problem.place;
            format!("{}:{}", file.file_name().unwrap().display(), line.unwrap())
        })
    }

    #[test]
    fn requirements_give_the_same_packages_however_they_are_saved() {
        let lines = [
            "PyJWT[crypto]==2.10.1",
            "colorama==0.4.6 ; sys_platform == 'win32'",
            "six",
        ];
        let expected: Vec<_> = lines.iter().map(|line| format!("pip:{line}")).collect();
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let mut text = String::from(*random.choice(&["", "\u{feff}"]).unwrap());
            for line in lines {
                let before = [
                    "",
                    "\n",
                    "# a note\n",
                    "  ",
                    "-e .\n",
                    "toolbus @ file:///sdk\n",
                ];
                let after = [
                    "",
                    "\t",
                    "  # via x",
                    " \\\n    --hash=sha256:ab \\\n --hash=sha256:cd",
                ];
                text += random.choice(before).unwrap();
                text += line;
                text += random.choice(after).unwrap();
                text.push('\n');
            }
            if random.bool() {
                text = text.replace('\n', "\r\n");
            }
            let bytes = match text.starts_with('\u{feff}') && random.bool() {
                true => text.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                false => text.clone().into_bytes(),
            };
            assert_eq!(
                packages(&[("requirements.txt", &bytes)]).as_ref(),
                Ok(&expected),
                "{text}"
            );
        }
    }

    #[test]
    fn each_place_that_python_has_for_dependencies_is_read() {
        let project = b"[project]\nrequires-python = '>=3.13'\ndependencies = ['a (>=1,<2)']\n\
            [tool.toolbus]\npackages = ['ffmpeg']";
        let unread = ("requirements.txt", &b"unread"[..]);
        assert_eq!(
            packages(&[("pyproject.toml", project), unread]).unwrap(),
            ["ffmpeg", "python=3.13", "pip:a >=1,<2"]
        );
        let only_settings = ("pyproject.toml", &b"[tool.ruff]"[..]);
        let including = ("requirements.txt", &b"-r base.txt\nb"[..]);
        assert_eq!(
            packages(&[only_settings, including, ("base.txt", b"a")]).unwrap(),
            ["pip:a", "pip:b"]
        );
        let script =
            b"#!/bin/sh\r\n# /// script\r\n# dependencies = [\r\n#   'a',\r\n# ]\r\n# ///\r\n";
        assert_eq!(packages(&[("main.py", script)]).unwrap(), ["pip:a"]);
    }

    #[test]
    fn what_cannot_be_installed_is_refused_at_its_line() {
        for (name, text, line) in [
            ("requirements.txt", "a\n--index-url http://other", 2),
            ("requirements.txt", "\ngit+https://host/a.git", 2),
            ("requirements.txt", "-r requirements.txt", 1),
            (
                "pyproject.toml",
                "[project]\ndependencies = [\n'a',\n'b @ file:///b']",
                4,
            ),
            ("pyproject.toml", "[project]\nrequires-python = '<3.9'", 2),
            ("pyproject.toml", "[project]\ndependencies = 'a'", 2),
            (
                "pyproject.toml",
                "\n[tool.poetry.dependencies]\na = '^1'",
                2,
            ),
            (
                "pyproject.toml",
                "[project]\ndependencies = ['a']\n[tool.uv.sources]\na = {path = '..'}",
                4,
            ),
            (
                "main.py",
                "\n# /// script\n# dependencies = ['./a']\n# ///",
                3,
            ),
        ] {
            assert_eq!(
                packages(&[(name, text.as_bytes())]),
                Err(format!("{name}:{line}")),
                "{text}"
            );
        }
    }
}

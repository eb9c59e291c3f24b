//! A project on disk: where its root is, which files belong to it, and which of those may declare
//! tools.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use toolbus_cli_support::output::note;
use toolbus_schemas::manifest::{Files, Language};

use super::files::{self, is_tool_manifest, list_files};
use super::modules::{self, SourceFile};

const PROJECT_FILES: [&str; 3] = ["pyproject.toml", "requirements.txt", "package.json"];
const NODE_EXTENSIONS: [&str; 7] = ["ts", "mts", "cts", "tsx", "js", "mjs", "cjs"];

pub struct Project {
    /// The path that the author gave, which may be a part of the project.
    pub given: PathBuf,
    pub root: PathBuf,
    pub language: Language,
    /// Every file, by its path from the root.
    pub names: Vec<PathBuf>,
    /// The files beneath `given` that look as if they declare tools.
    pub modules: Vec<String>,
}

impl Project {
    /// Returns the project whose tools are declared in this file or folder, if any are.
    pub fn at(path: &Path) -> anyhow::Result<Option<Self>> {
        if !path.is_dir() && language_of(path).is_none() {
            return Ok(None);
        }
        let folder = if path.is_dir() {
            path
        } else {
            path.parent().unwrap_or(path)
        };
        let folder = if folder == Path::new("") {
            Path::new(".")
        } else {
            folder
        };
        let is_script = !path.is_dir() && super::dependencies::has_inline_metadata(path);
        let (root, names) = match root_of(folder).filter(|_| !is_script) {
            Some(root) => {
                let names = list_files(&root)?;
                (root, names)
            }
            None if path.is_dir() => (folder.to_owned(), list_files(folder)?),
            // Nothing says that the files beside it are its own.
            None => (
                folder.to_owned(),
                Vec::from_iter(path.file_name().map(PathBuf::from)),
            ),
        };
        let within = folder
            .canonicalize()?
            .strip_prefix(root.canonicalize()?)?
            .to_owned();
        let within = within.join(
            path.file_name()
                .filter(|_| !path.is_dir())
                .unwrap_or_default(),
        );
        let modules = find_modules(&root, &names, &within);
        let mut languages = modules.iter().filter_map(|name| language_of(name.as_ref()));
        let Some(language) = languages.next() else {
            return Ok(None);
        };
        ensure!(
            languages.all(|other| other == language),
            "{} declares tools both in Python and in TypeScript or JavaScript: give each language \
             a folder of its own, and register those",
            path.display()
        );
        Ok(Some(Self {
            given: path.to_owned(),
            root,
            language,
            names,
            modules,
        }))
    }

    pub fn read_files(&self) -> anyhow::Result<Files> {
        let mut files = Files::new();
        files::add_files(&self.root, &self.names, &mut files)?;
        Ok(files)
    }
}

/// Returns the files beneath `within` that may declare tools.
fn find_modules(root: &Path, names: &[PathBuf], within: &Path) -> Vec<String> {
    // A folder with a manifest is a tool by itself.
    let own_folders: Vec<_> = names
        .iter()
        .filter(|name| is_tool_manifest(name))
        .filter_map(|name| name.parent().filter(|parent| !within.starts_with(parent)))
        .collect();
    let from_given = |name: &str| {
        Some(
            Path::new(name)
                .strip_prefix(within)
                .ok()?
                .to_str()?
                .to_owned(),
        )
    };
    let read = |name: &PathBuf| {
        Some(SourceFile {
            language: language_of(name)?,
            name: name.to_str()?.to_owned(),
            // A file that cannot be read is reported when the files are uploaded.
            text: fs::read(root.join(name)).ok()?,
        })
    };
    let sources: Vec<_> = names
        .iter()
        .filter(|name| !own_folders.iter().any(|own| name.starts_with(own)))
        .filter_map(read)
        .collect();
    let mut found = Vec::new();
    for SourceFile { name, .. } in modules::declaring(&sources) {
        match from_given(name).filter(|name| !modules::is_in_test_or_build_folder(name)) {
            Some(relative) if modules::is_named_as_test(&relative) => {
                note!("warning: no tool is taken from {name}, since it is named as a test");
            }
            Some(_) => found.push(name.clone()),
            None => {}
        }
    }
    found
}

pub fn language_of(file: &Path) -> Option<Language> {
    match file.extension()?.to_str()? {
        "py" => Some(Language::Python),
        other => NODE_EXTENSIONS.contains(&other).then_some(Language::Node),
    }
}

pub fn has_project_file(folder: &Path) -> bool {
    PROJECT_FILES.iter().any(|name| folder.join(name).is_file())
}

/// Returns the folder itself if it is a project's root, or else the root above its packages and its
/// `src`.
pub fn root_of(folder: &Path) -> Option<PathBuf> {
    let mut folder = folder.to_owned();
    while !has_project_file(&folder) {
        let whole = folder.canonicalize().ok()?;
        if !whole.ends_with("src") && !folder.join("__init__.py").is_file() {
            return None;
        }
        folder = match folder
            .parent()
            .filter(|_| folder.file_name().is_some() && !folder.is_symlink())
        {
            Some(parent) if parent == Path::new("") => ".".into(),
            Some(parent) => parent.to_owned(),
            None => whole.parent()?.to_owned(),
        };
    }
    Some(folder)
}

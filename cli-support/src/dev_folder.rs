//! The `NAME=value` files in the folder of `toolbus dev`. Client commands take their default
//! address and keys from them.

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Context;
use indexmap::IndexMap;

pub type Variables = IndexMap<String, String>;

/// Where `toolbus dev` keeps its data unless told otherwise.
pub fn default_dir() -> PathBuf {
    let set = |name| {
        std::env::var_os(name)
            .map(PathBuf::from)
            .filter(|path| path.is_absolute())
    };
    let data = set("XDG_DATA_HOME").or_else(|| Some(std::env::home_dir()?.join(".local/share")));
    data.map_or_else(|| ".toolbus".into(), |data| data.join("toolbus/dev"))
}

/// Reads a file of `NAME=value` lines. A missing file counts as empty.
pub fn read_variables(path: &Path) -> anyhow::Result<Variables> {
    let text = match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => String::new(),
        read => read.with_context(|| format!("cannot read {}", path.display()))?,
    };
    let pairs = text.lines().filter_map(|line| line.split_once('='));
    Ok(pairs
        .map(|(name, value)| (name.to_owned(), shell_unquote(value)))
        .collect())
}

/// Replaces the file atomically. Only its owner can read the new one.
pub fn write_variables(path: &Path, variables: &Variables) -> anyhow::Result<()> {
    let replace = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(path))?;
        variables
            .iter()
            .try_for_each(|(name, value)| writeln!(file, "{name}={}", shell_quote(value)))?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    replace().with_context(|| format!("cannot write {}", path.display()))
}

/// Quotes a value for a shell, if it needs quotes. Generated values never do, so any reader of
/// `NAME=value` lines can use them.
pub fn shell_quote(value: &str) -> String {
    let is_plain = value
        .chars()
        .all(|letter| letter.is_ascii_alphanumeric() || "_-+=/:@%.,".contains(letter));
    if is_plain {
        value.to_owned()
    } else {
        format!("'{}'", value.replace('\'', r"'\''"))
    }
}

fn shell_unquote(value: &str) -> String {
    let quoted = value
        .strip_prefix('\'')
        .and_then(|rest| rest.strip_suffix('\''));
    quoted.map_or_else(|| value.to_owned(), |inner| inner.replace(r"'\''", "'"))
}

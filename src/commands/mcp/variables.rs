//! The variables of one server in a client's settings: those of its `envFile`, and the `${...}` in
//! its values.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, anyhow, bail, ensure};
use toolbus_core::manifest::decode;

use super::secrets::is_secret;
use super::settings::{ClientSettings, slug};

pub(super) struct ServerVariables<'a> {
    settings: &'a ClientSettings,
    /// The value of `${workspaceFolder}`.
    workspace: &'a Path,
    /// The server's environment variables.
    pub env: BTreeMap<String, String>,
    /// Every secret value that has been substituted for a `${...}`, in any field.
    pub secrets: Vec<String>,
}

impl<'a> ServerVariables<'a> {
    pub(super) fn new(settings: &'a ClientSettings, workspace: &'a Path) -> Self {
        Self {
            settings,
            workspace,
            env: BTreeMap::new(),
            secrets: Vec::new(),
        }
    }

    pub(super) fn load_env_file(&mut self, file: &str) -> anyhow::Result<()> {
        let file = self.workspace.join(self.expand(file)?);
        let read = std::fs::read(&file)
            .map_err(Into::into)
            .and_then(|bytes| read_dotenv(&decode(&bytes)?));
        self.env
            .extend(read.with_context(|| format!("cannot read {}", file.display()))?);
        Ok(())
    }

    /// Substitutes each `${...}` in `text`. A variable that has no value is an error, since the
    /// server would otherwise get the literal placeholder.
    pub(super) fn expand(&mut self, text: &str) -> anyhow::Result<String> {
        let is_name = |name: &&str| {
            name.len() > 1
                && name.starts_with(|first: char| first.is_ascii_uppercase())
                && name
                    .bytes()
                    .all(|byte| byte.is_ascii_uppercase() || byte.is_ascii_digit() || byte == b'_')
        };
        let last_word = text.strip_prefix("Bearer ").unwrap_or(text);
        let bare = last_word.strip_prefix('$').or(last_word
            .strip_prefix('%')
            .and_then(|rest| rest.strip_suffix('%')));
        if let Some(name) = bare.filter(is_name) {
            bail!("some clients fill in {last_word} and others do not: write ${{{name}}}");
        }
        let mut filled = String::new();
        let mut rest = text;
        while let Some((before, after)) = rest.split_once("${")
            && let Some((variable, after)) = after.split_once('}')
        {
            filled.extend([before, &self.value_of(variable)?]);
            rest = after;
        }
        Ok(filled + rest)
    }

    fn value_of(&mut self, variable: &str) -> anyhow::Result<String> {
        let (name, default) = variable
            .split_once(":-")
            .map_or((variable, None), |(name, default)| (name, Some(default)));
        let (name, is_password) = match name.split_once(':') {
            Some(("input", id)) => {
                let is_password = self
                    .settings
                    .input(id)
                    .is_none_or(|input| input["password"] == true);
                (
                    slug(id, 64).replace('-', "_").to_uppercase(),
                    Some(is_password),
                )
            }
            Some(("env" | "localEnv", name)) => (name.to_owned(), None),
            Some(_) => bail!(
                "it needs ${{{variable}}}, which only its client knows: write the value in its \
                 place"
            ),
            None if name == "workspaceFolder" => return Ok(self.workspace.display().to_string()),
            None if name == "userHome" => ("HOME".to_owned(), None),
            None => (name.to_owned(), None),
        };
        let source = if is_password.is_some() {
            format!("TOOLBUS_INPUT_{name}")
        } else {
            name.clone()
        };
        let value = self
            .env
            .get(&source)
            .cloned()
            .or(std::env::var(&source).ok())
            .or(default.map(str::to_owned));
        let value = value.with_context(|| {
            format!("it needs ${{{variable}}}: set {source} and import it again")
        })?;
        if is_secret(&name, &value) || (is_password == Some(true) && is_secret("password", &value))
        {
            self.secrets.push(value.clone());
        }
        Ok(value)
    }
}

/// Parses a `.env` file. The errors of `dotenvy` quote the line, which may hold a secret, so they
/// are replaced with our own.
fn read_dotenv(text: &str) -> anyhow::Result<Vec<(String, String)>> {
    let text = text.replace("\r\n", "\n") + "\n";
    let mut variables: Vec<(String, String)> = Vec::new();
    for read in dotenvy::from_read_iter(text.as_bytes()) {
        let (name, value) = read.map_err(|_| {
            let place = variables
                .last()
                .map_or("its first variable".to_owned(), |(name, _)| {
                    format!("the one after {name}")
                });
            anyhow!(
                "{place} is not NAME=VALUE. A value with a space or a backslash needs single quotes"
            )
        })?;
        ensure!(
            is_written_literally(&text, &name, &value),
            "{name} holds a `$`, a backslash or quotes, which clients read in different ways: \
             put its value in single quotes"
        );
        variables.push((name, value));
    }
    Ok(variables)
}

/// Returns whether `value` appears unchanged in the file. `dotenvy` reads a value as a shell would,
/// while most clients take it literally, so it is unambiguous only if the two agree.
fn is_written_literally(text: &str, name: &str, value: &str) -> bool {
    let escaped = value.replace('\n', "\\n");
    let spellings = [
        value.to_owned(),
        format!("'{value}'"),
        format!("\"{value}\""),
        format!("\"{escaped}\""),
    ];
    let ends_value = |rest: &str| {
        rest.trim_start_matches([' ', '\t'])
            .starts_with(['\n', '#'])
    };
    let mut assignments = text.match_indices(name).filter_map(|(start, _)| {
        let line_start = text[..start].rsplit('\n').next().unwrap_or_default().trim();
        let assigned = text[start + name.len()..]
            .trim_start_matches([' ', '\t'])
            .strip_prefix('=')?;
        ["", "export"]
            .contains(&line_start)
            .then(|| assigned.trim_start_matches([' ', '\t']))
    });
    assignments.any(|assigned| {
        spellings
            .iter()
            .any(|each| assigned.strip_prefix(each.as_str()).is_some_and(ends_value))
    })
}

#[cfg(test)]
mod tests {
    use super::read_dotenv;

    #[test]
    fn a_dotenv_file_is_read_as_its_author_meant_or_refused() {
        for (line, expected) in [
            ("A=readonly # or write", "readonly"),
            ("# A=old\r\nexport A = \"two words\"\r\n", "two words"),
            ("A='pa$$word # \"kept\"'", "pa$$word # \"kept\""),
            ("A=\"one\\ntwo\"", "one\ntwo"),
            ("A=\"one\r\ntwo\" ", "one\ntwo"),
            ("A= # nothing", ""),
            ("A=b=c#d", "b=c#d"),
        ] {
            assert_eq!(
                read_dotenv(line).unwrap(),
                [("A".to_owned(), expected.to_owned())]
            );
        }
        for line in [
            "A=canary$word",
            r#"A={"canary":1}"#,
            r"A=C:\new\\canary",
            "A=two canary",
            "canary",
        ] {
            let error = read_dotenv(line).unwrap_err().to_string();
            assert!(
                error.contains("single quotes") && !error.contains("canary"),
                "{error}"
            );
        }
    }
}

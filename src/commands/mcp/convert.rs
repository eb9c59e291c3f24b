//! Turns one entry of an MCP client's settings into a server. Each value that the server is given
//! becomes a credential.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use toolbus_core::credential::{Credential, MIN_MASKED_BYTES};
use toolbus_schemas::Name;
use toolbus_schemas::credential::{CredentialUse, NewCredential};
use toolbus_schemas::mcp::NewServer;
use toolbus_schemas::network::{self, HostRule};
use toolbus_schemas::resources::{Mount, MountMode};
use url::Url;

use super::secrets::{has_token_in_path, is_secret};
use super::settings::{ClientSettings, ServerEntry, slug};
use super::variables::ServerVariables;
use super::{launcher, restrictions};

/// A server that has a variable with one of these prefixes is allowed to reach the matching host.
const HOSTS_BY_VARIABLE_PREFIX: [(&str, &str); 5] = [
    ("GITHUB_", "api.github.com"),
    ("GITLAB_", "gitlab.com"),
    ("SLACK_", "slack.com"),
    ("NOTION_", "api.notion.com"),
    ("BRAVE_", "api.search.brave.com"),
];

/// The transport sets these itself.
const TRANSPORT_HEADERS: [&str; 2] = ["accept", "content-type"];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct EntryFields {
    command: Option<String>,
    args: Vec<Value>,
    env: BTreeMap<String, Value>,
    env_file: Option<String>,
    cwd: Option<String>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    headers: BTreeMap<String, Value>,
}

#[derive(Default)]
pub(super) struct ImportedServer {
    pub server: NewServer,
    pub credentials: Vec<(String, NewCredential)>,
    /// Messages to show to the person who runs the import.
    pub notes: Vec<String>,
}

/// Converts one entry of a settings file. `workspace` is the value of `${workspaceFolder}`.
pub(super) fn convert(
    settings: &ClientSettings,
    entry: &ServerEntry,
    hosts: Vec<HostRule>,
    workspace: &Path,
) -> anyhow::Result<ImportedServer> {
    // Drop serde's error, since it would quote the value, which may be a secret.
    let fields = EntryFields::deserialize(&entry.fields)
        .ok()
        .context("its `command`, `args`, `env`, `url` or `headers` has the wrong type")?;
    let mut imported = ImportedServer::default();
    imported.server.name = entry.name.clone();
    let unused = restrictions::apply(settings, entry, &mut imported.server)?;
    imported.notes.extend(
        unused
            .iter()
            .map(|field| format!("its `{field}` is not used")),
    );
    imported.notes.extend(
        fields
            .cwd
            .map(|_| "its `cwd` is not used: it starts in its own files".to_owned()),
    );
    for kind in ["type", "transport", "transportType"].map(|field| &entry.fields[field]) {
        ensure!(
            !kind.is_object(),
            "its transport must be given by `command` or `url`, beside its other fields"
        );
        check_transport(kind.as_str().unwrap_or_default())?;
    }
    ensure!(
        fields.command.is_none() || fields.url.is_none(),
        "it has both a `command` and a `url`: remove one"
    );

    let mut variables = ServerVariables::new(settings, workspace);
    if let Some(file) = &fields.env_file {
        variables.load_env_file(file)?;
    }
    for (name, value) in &fields.env {
        let value = variables.expand(&value_as_text(name, value)?)?;
        variables.env.insert(name.clone(), value);
    }
    let mut command = Vec::new();
    for word in command_words(fields.command, &fields.args)? {
        command.push(variables.expand(&word)?);
    }
    let mut headers = Vec::new();
    for (name, value) in &fields.headers {
        headers.push((
            name.clone(),
            variables.expand(&value_as_text(name, value)?)?,
        ));
    }
    let mut url = fields.url.map(|url| variables.expand(&url)).transpose()?;
    let packages = launcher::extract_packages(&mut command)?;
    if command
        .first()
        .is_some_and(|program| program == "mcp-remote")
    {
        url = Some(imported.parse_mcp_remote(&command[1..], &mut headers)?);
    } else if url.is_some() && !variables.env.is_empty() {
        imported.notes.push(
            "its variables only fill in its `url` and `headers`, and are not sent".to_owned(),
        );
    }
    match url {
        Some(url) => imported.configure_remote(&url, headers, &variables.secrets)?,
        None => {
            ensure!(!command.is_empty(), "it has no `command` and no `url`");
            ensure!(
                headers.is_empty(),
                "it has `headers`, which only a server with a `url` gets"
            );
            imported.server.packages = packages;
            imported.server.permissions.network = hosts;
            imported.configure_command(command, variables.env, &variables.secrets)?;
        }
    }
    imported.describe_masking();
    Ok(imported)
}

fn check_transport(kind: &str) -> anyhow::Result<()> {
    let is_sse = ["sse", "sse-only"].contains(&kind.to_lowercase().as_str());
    ensure!(
        !is_sse,
        "it speaks HTTP with SSE, which MCP has withdrawn: give its streamable HTTP address"
    );
    Ok(())
}

fn value_as_text(name: &str, value: &Value) -> anyhow::Result<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Bool(flag) => Ok(flag.to_string()),
        _ => bail!("its `{name}` has a value that is no text: put that in quotes"),
    }
}

/// Returns the program and its arguments. Some clients accept a whole command line in `command`,
/// which is then split.
fn command_words(command: Option<String>, arguments: &[Value]) -> anyhow::Result<Vec<String>> {
    let mut words = match command {
        Some(line) if arguments.is_empty() && !Path::new(&line).is_file() => {
            ensure!(
                !line.contains(['"', '\'']),
                "its `command` has quotes: list its arguments under `args`"
            );
            line.split_whitespace().map(String::from).collect()
        }
        Some(program) => vec![program],
        None => return Ok(Vec::new()),
    };
    for argument in arguments {
        words.push(value_as_text("args", argument)?);
    }
    Ok(words)
}

/// Whether the text is one of the secrets, or holds one that is too long to be there by chance.
fn contains_secret(text: &str, secrets: &[String]) -> bool {
    secrets
        .iter()
        .any(|secret| text == secret || (secret.len() >= MIN_MASKED_BYTES && text.contains(secret)))
}

/// Returns the prefix of the names of the credentials that an import creates for `server`.
pub(super) fn credential_prefix(server: &str) -> String {
    format!("mcp_{server}__")
}

impl ImportedServer {
    fn add_credential(&mut self, label: &str, credential: Value) -> anyhow::Result<Name> {
        let credential: NewCredential = serde_json::from_value(credential)?;
        Credential::try_from(credential.clone())
            .with_context(|| format!("its {label} cannot be stored"))?;
        // The name is unique to this import, so that a failed import overwrites no existing
        // credential.
        let prefix = credential_prefix(&self.server.name);
        let unique = fastrand::u32(..) >> 8;
        let name = format!(
            "{prefix}{}_{unique:06x}",
            slug(&label.to_lowercase(), 57_usize.saturating_sub(prefix.len()))
        );
        self.credentials.push((name.clone(), credential));
        name.parse().map_err(anyhow::Error::msg)
    }

    fn describe_masking(&mut self) {
        let mut by_treatment = BTreeMap::<_, Vec<_>>::new();
        for (_, credential) in &self.credentials {
            let is_short = credential
                .value
                .as_ref()
                .is_some_and(|value| value.reveal().len() < MIN_MASKED_BYTES);
            let treatment = match (credential.setting, is_short) {
                (true, _) => "sealed as settings, and not masked",
                (false, true) => "sealed, but too short to be masked except right after its name",
                (false, false) => "sealed, and masked in results",
            };
            by_treatment
                .entry(treatment)
                .or_default()
                .push(credential.name.as_deref().unwrap_or("Authorization"));
        }
        self.notes.extend(
            by_treatment
                .iter()
                .map(|(treatment, names)| format!("{treatment}: {}", names.join(", "))),
        );
    }

    /// Parses the arguments of `mcp-remote`, and returns the URL of the server that it would
    /// connect to.
    fn parse_mcp_remote(
        &mut self,
        arguments: &[String],
        headers: &mut Vec<(String, String)>,
    ) -> anyhow::Result<String> {
        let mut url = None;
        let mut words = arguments.iter().map(String::as_str);
        while let Some(word) = words.next() {
            if !word.starts_with('-') {
                url = url.or(word.starts_with("http").then_some(word));
                continue;
            }
            let (flag, inline) = word
                .split_once('=')
                .map_or((word, None), |(flag, value)| (flag, Some(value)));
            let mut value = || {
                inline
                    .or_else(|| words.next())
                    .with_context(|| format!("{flag} has no value"))
            };
            match flag {
                "--header" => {
                    let (name, value) = value()?
                        .split_once(':')
                        .context("its --header must be NAME:VALUE")?;
                    headers.push((name.trim().to_owned(), value.trim().to_owned()));
                }
                "--ignore-tool" => restrictions::disable_tool(&mut self.server, value()?)?,
                "--transport" => check_transport(value()?)?,
                "--allow-http" | "--debug" | "--silent" => {}
                _ => bail!(
                    "the option {flag} of mcp-remote has no counterpart here: remove it, or use \
                     `mcp add`"
                ),
            }
        }
        url.map(str::to_owned)
            .context("its mcp-remote names no address")
    }

    fn configure_remote(
        &mut self,
        url: &str,
        headers: Vec<(String, String)>,
        known: &[String],
    ) -> anyhow::Result<()> {
        let mut url = Url::parse(url).context("its `url` is no URL")?;
        let host = network::target(&url)
            .context("its `url` must be http:// or https://, without a user")?
            .to_string();
        ensure!(
            !has_token_in_path(&url) && !contains_secret(url.path(), known),
            "its address seems to hold a secret, which no credential can stand for. `mcp add` \
             stores it as it is"
        );
        let is_secret =
            |name: &str, value: &str| is_secret(name, value) || contains_secret(value, known);
        let (secret_pairs, plain): (Vec<_>, Vec<_>) = url
            .query_pairs()
            .into_owned()
            .partition(|(name, value)| is_secret(name, value));
        if !secret_pairs.is_empty() {
            url.set_query(None);
            for (name, value) in &plain {
                url.query_pairs_mut().append_pair(name, value);
            }
        }
        let mut values = Vec::new();
        for (name, value) in secret_pairs {
            values.push((
                name.clone(),
                json!({"kind": "query", "name": name, "value": value}),
            ));
        }
        for (name, value) in headers
            .into_iter()
            .filter(|(name, _)| !TRANSPORT_HEADERS.contains(&name.to_lowercase().as_str()))
        {
            let credential = match value
                .strip_prefix("Bearer ")
                .filter(|_| name.eq_ignore_ascii_case("authorization"))
            {
                Some(token) => json!({"kind": "bearer", "value": token}),
                None => {
                    let is_setting = !is_secret(&name, &value);
                    json!({
                        "kind": "header",
                        "name": name,
                        "value": value,
                        "setting": is_setting,
                        "allow_http": is_setting,
                    })
                }
            };
            values.push((name, credential));
        }
        for (label, mut credential) in values {
            credential["hosts"] = json!([host]);
            let is_secret = credential["setting"] != true;
            let name = self.add_credential(&label, credential)?;
            if is_secret && self.server.credential.is_none() {
                self.server.credential = Some(name);
            } else {
                self.server
                    .permissions
                    .credentials
                    .push(CredentialUse::Named(name));
            }
        }
        self.server.url = Some(url.into());
        Ok(())
    }

    /// Configures a server that runs as a command. We cannot know where the program sends a value,
    /// so it gets the real value and not a placeholder. In return, its network is limited to the
    /// hosts that the values are for.
    fn configure_command(
        &mut self,
        mut command: Vec<String>,
        env: BTreeMap<String, String>,
        filled_in: &[String],
    ) -> anyhow::Result<()> {
        let network = &mut self.server.permissions.network;
        let usual = HOSTS_BY_VARIABLE_PREFIX
            .iter()
            .filter(|(start, _)| env.keys().any(|name| name.starts_with(start)))
            .map(|(_, host)| (*host).to_owned());
        let named = env
            .values()
            .chain(&command)
            .filter_map(|text| Url::parse(text).ok());
        let named = named.filter_map(|url| {
            Some(format!(
                "{}:{}",
                url.host_str()?,
                url.port_or_known_default()?
            ))
        });
        for host in usual
            .chain(named)
            .filter_map(|host| host.parse::<HostRule>().ok())
        {
            network.extend((!network.contains(&host)).then_some(host));
        }
        let mut hosts: Vec<_> = network.iter().map(ToString::to_string).collect();
        self.notes.push(match hosts.is_empty() {
            true => format!(
                "it has no network: give it some with --host {}=HOST",
                self.server.name
            ),
            false => format!("it may reach {}", hosts.join(", ")),
        });
        // A credential must have a host, so use one that never resolves.
        hosts.extend(hosts.is_empty().then(|| "nowhere.invalid".to_owned()));

        let is_masked =
            |name: &str, value: &str| is_secret(name, value) || contains_secret(value, filled_in);
        let secrets = env
            .iter()
            .filter(|(name, value)| is_masked(name, value))
            .map(|(_, value)| value);
        let known: Vec<_> = secrets.chain(filled_in).cloned().collect();
        let is_hidden = |index: usize| {
            let flag = command[index - 1]
                .strip_prefix('-')
                .filter(|flag| !flag.contains('=') && !command[index].starts_with('-'));
            let inline = command[index]
                .split_once('=')
                .filter(|(name, _)| !name.contains(':'));
            contains_secret(&command[index], &known)
                || inline.map_or_else(
                    || is_secret(flag.unwrap_or_default(), &command[index]),
                    |(name, value)| is_secret(name, value),
                )
        };
        let hidden: Vec<_> = (1..command.len())
            .filter(|index| is_hidden(*index))
            .collect();
        let mut variables = Vec::new();
        for (variable, value) in env {
            let is_setting = !is_masked(&variable, &value);
            if is_setting && value.starts_with('/') {
                self.notes.push(format!(
                    "it does not see the path in {variable}: that needs `mcp add` with --mount"
                ));
            }
            variables.push((variable, value, is_setting));
        }
        variables.extend(hidden.iter().map(|index| {
            (
                format!("ARGUMENT_{index}"),
                std::mem::take(&mut command[*index]),
                false,
            )
        }));
        for (variable, value, is_setting) in variables {
            let credential = json!({
                "kind": "env",
                "name": variable,
                "hosts": hosts,
                "value": value,
                "setting": is_setting,
            });
            let name = self.add_credential(&variable, credential)?;
            self.server
                .permissions
                .credentials
                .push(CredentialUse::Detailed {
                    name,
                    env: Some(variable),
                    expose: true,
                });
        }
        self.add_mounts(command.iter().skip(1).map(PathBuf::from));
        if !hidden.is_empty() {
            // A shell puts the secret arguments back from the environment. Its script contains only
            // positions and our own variable names, so no part of the command can be injected into
            // it.
            let word = |index| {
                if hidden.contains(&index) {
                    format!(r#" "$ARGUMENT_{index}""#)
                } else {
                    format!(r#" "${{{index}}}""#)
                }
            };
            command.splice(
                ..0,
                [
                    "sh".to_owned(),
                    "-c".to_owned(),
                    format!("exec{}", (0..command.len()).map(word).collect::<String>()),
                ],
            );
        }
        self.server.command = command;
        Ok(())
    }

    fn add_mounts(&mut self, paths: impl Iterator<Item = PathBuf>) {
        for path in paths.filter(|path| path.is_absolute() || path.starts_with("~")) {
            if !path.exists() {
                self.notes.push(format!(
                    "it does not see {}, which is no path of this machine",
                    path.display()
                ));
                continue;
            }
            let mode = if path.is_dir() {
                MountMode::ReadWrite
            } else {
                MountMode::ReadOnly
            };
            let mount = Mount {
                path: path.components().collect::<PathBuf>().display().to_string(),
                mode,
            };
            self.notes.push(format!("it sees {mount}"));
            self.server.permissions.filesystem.push(mount);
        }
    }
}

//! Reads the servers out of an MCP client's settings, and takes the secrets out of each.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use toolbus_schemas::credential::{CredentialUse, NewCredential};
use toolbus_schemas::manifest::{Mount, MountMode, decode};
use toolbus_schemas::masking::SHORTEST_SECRET;
use toolbus_schemas::mcp::NewServer;
use toolbus_schemas::network::HostRule;
use toolbus_schemas::upstream;
use url::Url;

use super::launcher;
use super::secrets::{has_token_in_path, is_secret};

/// A server that has such a variable needs these.
const USUAL_HOSTS: [(&str, &str); 5] = [
    ("GITHUB_", "api.github.com"),
    ("GITLAB_", "gitlab.com"),
    ("SLACK_", "slack.com"),
    ("NOTION_", "api.notion.com"),
    ("BRAVE_", "api.search.brave.com"),
];

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Entry {
    #[serde(rename = "type")]
    kind: String,
    command: Option<String>,
    args: Vec<Value>,
    env: BTreeMap<String, Value>,
    env_file: Option<String>,
    cwd: Option<String>,
    #[serde(alias = "serverUrl", alias = "httpUrl")]
    url: Option<String>,
    headers: BTreeMap<String, String>,
}

#[derive(Default)]
pub(super) struct Imported {
    pub server: NewServer,
    pub credentials: Vec<(String, NewCredential)>,
    /// What its owner should know.
    pub notes: Vec<String>,
}

/// Each entry, under a name that a server may have.
pub(super) fn entries(bytes: &[u8]) -> anyhow::Result<Vec<(String, Value)>> {
    let settings: Value = jsonc_parser::parse_to_serde_value(&decode(bytes)?, &Default::default())?;
    let servers = [&settings["mcpServers"], &settings["servers"], &settings["mcp"]["servers"]]
        .into_iter()
        .find_map(Value::as_object);
    let servers = servers.context("it has no `mcpServers` and no `servers`")?;
    Ok(servers.iter().map(|(name, entry)| (slug(name, 40), entry.clone())).collect())
}

fn slug(text: &str, most: usize) -> String {
    let words: Vec<_> = text
        .split(|letter: char| !letter.is_ascii_alphanumeric() && letter != '-')
        .filter(|word| !word.is_empty())
        .collect();
    let joined = words.join("_");
    joined[..joined.len().min(most)].trim_end_matches('_').to_owned()
}

/// `workspace` is what `${workspaceFolder}` means.
pub(super) fn convert(name: &str, entry: Value, hosts: Vec<HostRule>, workspace: &Path) -> anyhow::Result<Imported> {
    // The reader's own message would quote the value, which may be a secret.
    let entry: Entry = serde_json::from_value(entry)
        .ok()
        .context("its `command`, `args`, `env`, `url` or `headers` has the wrong type")?;
    ensure!(entry.kind != "sse", "it speaks HTTP with SSE, which MCP has withdrawn: give its streamable HTTP address");
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
    let mut env = BTreeMap::new();
    if let Some(file) = &entry.env_file {
        let file = workspace.join(expand(file, &env, workspace)?);
        let bytes = std::fs::read(&file).with_context(|| format!("cannot read {}", file.display()))?;
        for (name, value) in decode(&bytes)?
            .lines()
            .filter(|line| !line.trim_start().starts_with('#'))
            .filter_map(|line| line.split_once('='))
        {
            env.insert(
                name.trim().trim_start_matches("export ").to_owned(),
                value.trim().trim_matches(['"', '\'']).to_owned(),
            );
        }
    }
    let inputs = entry.args.iter().chain(entry.env.values()).map(text).collect::<String>();
    let inputs = inputs
        .split("${input:")
        .skip(1)
        .filter_map(|rest| expand(&format!("${{input:{}}}", rest.split_once('}')?.0), &env, workspace).ok());
    let asked_for: Vec<_> =
        inputs.filter(|value| value.len() >= SHORTEST_SECRET && !Path::new(value).exists()).collect();
    for (name, value) in entry.env.iter().filter(|(_, value)| !value.is_null()) {
        env.insert(name.clone(), expand(&text(value), &env, workspace)?);
    }
    let fill = |text: &str| expand(text, &env, workspace);
    // Some clients take a whole line as the command.
    let program = entry.command.map(|line| {
        if entry.args.is_empty() && !line.starts_with('/') {
            line.split_whitespace().map(String::from).collect()
        } else {
            vec![line]
        }
    });
    let mut command = program
        .into_iter()
        .flatten()
        .chain(entry.args.iter().map(text))
        .map(|word| fill(&word))
        .collect::<Result<Vec<_>, _>>()?;
    let mut headers = entry
        .headers
        .iter()
        .map(|(name, value)| Ok((name.clone(), fill(value)?)))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let (packages, mut url) = (launcher::unwrap(&mut command)?, entry.url.as_deref().map(fill).transpose()?);
    if command.first().is_some_and(|program| program == "mcp-remote") {
        url = command.iter().find(|word| word.starts_with("http")).cloned();
        let given = command.windows(2).filter(|pair| pair[0] == "--header").filter_map(|pair| pair[1].split_once(':'));
        headers.extend(given.map(|(name, value)| (name.trim().to_owned(), value.trim().to_owned())));
    }
    let mut imported =
        Imported { server: NewServer { name: name.to_owned(), ..NewServer::default() }, ..Imported::default() };
    imported.notes.extend(entry.cwd.map(|_| "its `cwd` is not used: it starts in its own files".to_owned()));
    match url {
        Some(url) => imported.remote(&url, headers)?,
        None => {
            ensure!(!command.is_empty(), "it has no `command` and no `url`");
            (imported.server.packages, imported.server.permissions.network) = (packages, hosts);
            imported.program(command, env, &asked_for)?;
        }
    }
    Ok(imported)
}

/// The variables of the clients. One that has no value is an error, since the server would get the placeholder.
fn expand(text: &str, env: &BTreeMap<String, String>, workspace: &Path) -> anyhow::Result<String> {
    let Some((before, (variable, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return Ok(text.to_owned());
    };
    let (name, default) =
        variable.split_once(":-").map_or((variable, None), |(name, default)| (name, Some(default.to_owned())));
    let name = match name.split_once(':') {
        Some(("input", id)) => format!("TOOLBUS_INPUT_{}", slug(id, 64).replace('-', "_").to_uppercase()),
        Some((_, name)) => name.to_owned(),
        None if name == "userHome" => "HOME".to_owned(),
        None => name.to_owned(),
    };
    let value = match name.as_str() {
        "workspaceFolder" => Some(workspace.display().to_string()),
        name => env.get(name).cloned().or_else(|| std::env::var(name).ok()).or(default),
    };
    let value = value.with_context(|| format!("it needs ${{{variable}}}: set {name} and import it again"))?;
    Ok(format!("{before}{value}{}", expand(after, env, workspace)?))
}

/// What the credentials of an imported server begin with.
pub(super) fn credential_prefix(server: &str) -> String {
    format!("mcp_{server}__")
}

impl Imported {
    fn keep(&mut self, label: &str, credential: Value) -> anyhow::Result<toolbus_schemas::Name> {
        // New each time, so that an import which fails has replaced nothing.
        let (prefix, unique) = (credential_prefix(&self.server.name), fastrand::u32(..) >> 8);
        let name =
            format!("{prefix}{}_{unique:06x}", slug(&label.to_lowercase(), 57_usize.saturating_sub(prefix.len())));
        self.credentials.push((name.clone(), serde_json::from_value(credential)?));
        name.parse().map_err(anyhow::Error::msg)
    }

    fn remote(&mut self, url: &str, headers: Vec<(String, String)>) -> anyhow::Result<()> {
        let mut url = Url::parse(url).context("its `url` is no URL")?;
        let host = upstream::target(&url).context("its `url` must be http:// or https://, without a user")?.to_string();
        ensure!(
            !has_token_in_path(&url),
            "its address seems to hold a secret, which no credential can stand for. `mcp add` stores it as it is"
        );
        let (secret_pairs, plain): (Vec<_>, Vec<_>) =
            url.query_pairs().into_owned().partition(|(name, value)| is_secret(name, value));
        if !secret_pairs.is_empty() {
            url.set_query(None);
            plain.iter().for_each(|(name, value)| _ = url.query_pairs_mut().append_pair(name, value));
        }
        let is_only = headers.len() + secret_pairs.len() == 1;
        let mut secrets: Vec<_> =
            secret_pairs.iter().map(|(name, value)| json!({"kind": "query", "name": name, "value": value})).collect();
        for (name, value) in headers {
            match value.strip_prefix("Bearer ").filter(|_| name.eq_ignore_ascii_case("authorization")) {
                Some(token) => secrets.push(json!({"kind": "bearer", "value": token})),
                None if is_secret(&name, &value) || is_only && value.len() >= SHORTEST_SECRET => {
                    secrets.push(json!({"kind": "header", "name": name, "value": value}))
                }
                None => self.notes.push(format!("its header {name} is not sent")),
            }
        }
        if secrets.len() > 1 {
            bail!("it has {} secrets, and a remote server takes one", secrets.len());
        }
        if let Some(mut secret) = secrets.pop() {
            secret["hosts"] = json!([host]);
            self.server.credential = Some(self.keep("auth", secret)?);
        }
        self.server.url = Some(url.into());
        Ok(())
    }

    /// Nothing says where a program sends a secret, so it gets the value itself, and only the hosts that the secret is for.
    fn program(
        &mut self,
        mut command: Vec<String>,
        env: BTreeMap<String, String>,
        asked_for: &[String],
    ) -> anyhow::Result<()> {
        let network = &mut self.server.permissions.network;
        let usual = USUAL_HOSTS
            .iter()
            .filter(|(start, _)| env.keys().any(|name| name.starts_with(start)))
            .map(|(_, host)| (*host).to_owned());
        let named = env.values().chain(&command).filter_map(|text| Url::parse(text).ok());
        let named = named.filter_map(|url| Some(format!("{}:{}", url.host_str()?, url.port_or_known_default()?)));
        for host in usual.chain(named).filter_map(|host| host.parse::<HostRule>().ok()) {
            network.extend((!network.contains(&host)).then_some(host));
        }
        let mut hosts: Vec<_> = network.iter().map(ToString::to_string).collect();
        self.notes.push(match hosts.is_empty() {
            true => format!("it has no network: give it some with --host {}=HOST", self.server.name),
            false => format!("it may reach {}", hosts.join(", ")),
        });
        // A credential must have a host, and this one resolves nowhere.
        hosts.extend(hosts.is_empty().then(|| "nowhere.invalid".to_owned()));

        let holds_any = |text: &str, values: &[String]| values.iter().any(|value| text.contains(value));
        let (mut secrets, plain): (Vec<_>, Vec<_>) =
            env.into_iter().partition(|(name, value)| is_secret(name, value) || holds_any(value, asked_for));
        let known: Vec<_> = secrets.iter().map(|(_, value)| value).chain(asked_for).cloned().collect();
        let is_hidden = |index: usize| {
            let flag = command[index - 1]
                .strip_prefix('-')
                .filter(|flag| !flag.contains('=') && !command[index].starts_with('-'));
            let inline = command[index].split_once('=').filter(|(name, _)| !name.contains(':'));
            holds_any(&command[index], &known)
                || inline.map_or_else(
                    || is_secret(flag.unwrap_or_default(), &command[index]),
                    |(name, value)| is_secret(name, value),
                )
        };
        let hidden: Vec<_> = (1..command.len()).filter(|index| is_hidden(*index)).collect();
        secrets.extend(hidden.iter().map(|index| (format!("ARGUMENT_{index}"), std::mem::take(&mut command[*index]))));
        for (variable, value) in secrets {
            let name = self.keep(&variable, json!({"kind": "bearer", "hosts": hosts, "value": value}))?;
            self.server.permissions.credentials.push(CredentialUse::Detailed {
                name,
                env: Some(variable),
                expose: true,
            });
        }
        self.server.env.extend(plain);
        self.mount(command.iter().skip(1).map(PathBuf::from));
        if !hidden.is_empty() {
            // The shell reads only numbers and our own names, and none of the command.
            let word = |index| {
                if hidden.contains(&index) { format!(r#" "$ARGUMENT_{index}""#) } else { format!(r#" "${{{index}}}""#) }
            };
            command.splice(
                ..0,
                ["sh".to_owned(), "-c".to_owned(), format!("exec{}", (0..command.len()).map(word).collect::<String>())],
            );
        }
        self.server.command = command;
        Ok(())
    }

    fn mount(&mut self, paths: impl Iterator<Item = PathBuf>) {
        for path in paths.filter(|path| path.is_absolute() || path.starts_with("~")) {
            if !path.exists() {
                self.notes.push(format!("it does not see {}, which is no path of this machine", path.display()));
                continue;
            }
            let mode = if path.is_dir() { MountMode::ReadWrite } else { MountMode::ReadOnly };
            let mount = Mount { path: path.components().collect::<PathBuf>().display().to_string(), mode };
            self.notes.push(format!("it sees {mount}"));
            self.server.permissions.filesystem.push(mount);
        }
        for (name, _) in self.server.env.iter().filter(|(_, value)| value.starts_with('/')) {
            self.notes.push(format!("it does not see the path in {name}: that needs `mcp add` with --mount"));
        }
    }
}

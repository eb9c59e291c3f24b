//! Builds an MCP server's definition from the arguments of `toolbus mcp add`.

use std::path::PathBuf;

use anyhow::{Context, bail, ensure};
use toolbus_schemas::Name;
use toolbus_schemas::credential::CredentialUse;
use toolbus_schemas::mcp::NewServer;
use toolbus_schemas::network::HostRule;
use toolbus_schemas::resources::{Mount, MountMode};

use super::{launcher, secrets};
use crate::tool_source::files;

#[derive(clap::Args)]
#[command(after_help = "Examples:
  toolbus mcp add memory --stateful --env MEMORY_FILE_PATH=/tmp/memory.jsonl -- npx -y @modelcontextprotocol/server-memory
  toolbus mcp add mine --files my_server --package pip:mcp -- python3 server.py
  toolbus mcp add docs https://mcp.example.com/mcp --credential docs")]
pub struct Args {
    /// Its tools become NAME__TOOL
    #[arg(required_unless_present = "file")]
    name: Option<String>,
    /// The address of a remote server
    #[arg(id = "server_url", value_name = "URL", conflicts_with = "command")]
    url: Option<String>,
    /// The command of a server that runs in the sandbox. `npx` and `uvx` become pinned packages
    #[arg(last = true)]
    command: Vec<String>,
    /// Start from the server in this YAML or JSON file, which has the fields of POST
    /// /v1/mcp-servers
    #[arg(long)]
    file: Option<PathBuf>,
    /// Send this folder as the server's own files
    #[arg(long, value_name = "FOLDER")]
    files: Option<PathBuf>,
    /// A package from conda-forge, or `npm:NAME` or `pip:NAME`; repeat it for more
    #[arg(long = "package", value_name = "PACKAGE")]
    packages: Vec<String>,
    /// An environment variable that is not a secret, as NAME=VALUE; repeat it for more
    #[arg(long, value_parser = parse_key_value)]
    env: Vec<(String, String)>,
    /// A host that it may reach, as HOST, HOST:PORT or *.NAME; repeat it for more
    #[arg(long = "host", value_name = "HOST")]
    hosts: Vec<HostRule>,
    /// A host folder that it sees, as PATH or PATH:rw; repeat it for more
    #[arg(long = "mount", value_name = "PATH")]
    mounts: Vec<String>,
    /// A stored credential. For a command, VARIABLE=NAME puts its placeholder in that variable
    #[arg(long = "credential", value_name = "NAME")]
    credentials: Vec<String>,
    /// Register only this tool, by the server's name for it; repeat it for more
    #[arg(long, value_name = "TOOL")]
    only: Vec<String>,
    /// Give each session a process of its own
    #[arg(long)]
    stateful: bool,
    /// Let its annotations say which tools only read, and which may be repeated
    #[arg(long)]
    trust_annotations: bool,
    /// Pass its questions for a person or a model on to MCP clients
    #[arg(long)]
    may_ask: bool,
    /// Replace a server of this name, with all of its settings
    #[arg(long)]
    pub replace: bool,
}

pub(super) fn parse_key_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=')
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or("expected two parts with `=` between them")
}

impl Args {
    pub(super) fn into_server(self) -> anyhow::Result<NewServer> {
        let mut server = match &self.file {
            Some(file) => toolbus_core::mcp::read_server(
                &std::fs::read(file).with_context(|| format!("cannot read {}", file.display()))?,
            )?,
            None => NewServer::default(),
        };
        server.name = self.name.unwrap_or(server.name);
        server.url = self.url.or(server.url);
        let address = server
            .url
            .as_deref()
            .and_then(|url| url::Url::parse(url).ok());
        if let Some((name, _)) = address
            .iter()
            .flat_map(|url| url.query_pairs())
            .find(|(name, value)| secrets::is_secret(name, value))
        {
            bail!(
                "the URL's {name} would be stored in the clear: use `toolbus credential set \
                 --kind query --name {name}` and --credential"
            );
        }
        if !self.command.is_empty() {
            server.command = self.command;
        }
        server.packages.extend(
            launcher::extract_packages(&mut server.command)?
                .into_iter()
                .chain(self.packages),
        );
        self.files
            .map(|folder| files::add_folder(&folder, &mut server.files))
            .transpose()?;
        server.env.extend(self.env);
        server.only.extend(self.only);
        server.permissions.network.extend(self.hosts);
        server
            .permissions
            .filesystem
            .extend(
                self.mounts
                    .iter()
                    .map(|mount| match mount.strip_suffix(":rw") {
                        Some(path) => Mount {
                            path: path.to_owned(),
                            mode: MountMode::ReadWrite,
                        },
                        None => Mount {
                            path: mount.strip_suffix(":ro").unwrap_or(mount).to_owned(),
                            mode: MountMode::ReadOnly,
                        },
                    }),
            );
        server.stateful = server.stateful || self.stateful;
        server.trust_annotations = server.trust_annotations || self.trust_annotations;
        server.may_ask |= self.may_ask;
        for given in &self.credentials {
            let (env, name) = given
                .split_once('=')
                .map_or((None, given.as_str()), |(env, name)| {
                    (Some(env.to_owned()), name)
                });
            let name: Name = name.parse().ok().context(
                "--credential takes the name of a stored credential, and never its value",
            )?;
            if server.url.is_some() {
                ensure!(
                    env.is_none() && server.credential.replace(name).is_none(),
                    "a remote server takes one credential, by its name"
                );
            } else {
                server
                    .permissions
                    .credentials
                    .push(CredentialUse::Detailed {
                        name,
                        env,
                        expose: false,
                    });
            }
        }
        Ok(server)
    }
}

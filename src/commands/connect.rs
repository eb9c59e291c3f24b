//! `toolbus connect`: registers a bundled connector's tools, and stores their credential.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::{Context, ensure};
use serde::Deserialize;
use serde_json::{Map, Value, json};
use toolbus_cli_support::options::{ClientArgs, parse_base_url};
use toolbus_cli_support::output::{Printer, note, say};
use toolbus_client::{Error, Http};
use toolbus_schemas::{Manifest, Name, network};

use super::credential::{print_consent_link, read_secret};
use crate::embedded::CONNECTORS;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_parser = ["confluence", "github", "jira", "slack"])]
    vendor: String,
    /// The API's address: a self-hosted edition's, or for Atlassian the site's [default: that of
    /// the registered tools]
    #[arg(long, value_parser = parse_base_url)]
    base_url: Option<String>,
    /// The credential's name, and the tools' prefix [default: the vendor]
    #[arg(long)]
    name: Option<Name>,
    /// Holds the token, or with --client-id the client's secret [default: stdin]
    #[arg(long, default_value = "-", hide_default_value = true)]
    file: String,
    /// For an Atlassian API token: its owner's address
    #[arg(long, conflicts_with = "client_id")]
    email: Option<String>,
    /// Register the tools, and leave the credential as it is
    #[arg(long, conflicts_with_all = ["client_id", "email"])]
    tools_only: bool,
    /// Use OAuth, as this app
    #[arg(long, help_heading = "OAuth")]
    client_id: Option<String>,
    /// Each user consents for themselves
    #[arg(long, requires = "client_id", help_heading = "OAuth")]
    per_user: bool,
    /// For Atlassian: the site's id
    #[arg(long, conflicts_with = "base_url", help_heading = "OAuth")]
    cloud_id: Option<Name>,
    /// The origin for consent and tokens, in place of the vendor's usual one
    #[arg(long, requires = "client_id", value_parser = parse_base_url, help_heading = "OAuth")]
    oauth_url: Option<String>,
    #[command(flatten)]
    client: ClientArgs,
}

/// One file of `tools/connectors/`.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Connector {
    base_url: Option<String>,
    /// The base URL of a site that is reached through OAuth. The site's id is appended to it.
    gateway_url: Option<String>,
    oauth_url: String,
    /// The fields of an OAuth credential. Its two URLs are paths relative to `oauth_url`.
    oauth: Map<String, Value>,
    /// Replaces fields of `oauth` where each user consents for themselves.
    #[serde(default)]
    per_user_oauth: Map<String, Value>,
    /// The defaults for every tool's manifest, both at the top level and under `run`.
    every_tool: Map<String, Value>,
    /// Holds the YAML anchors that the tools refer to.
    #[serde(rename = "parts")]
    _parts: Value,
    /// The tools' manifests. Each id lacks the connector's prefix, and each URL is relative to the
    /// base URL.
    tools: Vec<Map<String, Value>>,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let text = CONNECTORS
        .get_file(format!("{}.yaml", args.vendor))
        .and_then(|file| file.contents_utf8())
        .unwrap_or_default();
    let connector: Connector = serde_saphyr::from_str(text)?;
    let name = args.name.as_deref().unwrap_or(&args.vendor);
    let gateway = connector
        .gateway_url
        .as_ref()
        .zip(args.cloud_id.as_ref())
        .map(|(gateway, id)| format!("{gateway}/{id}"));
    let http = args.client.http()?;
    let base = match args.base_url.clone().or(gateway) {
        Some(given) => Some(given),
        None => connector
            .registered_base_url(&http, name)
            .await?
            .or(connector.base_url.clone()),
    };
    let base = base.context(
        "give the site as --base-url https://NAME.atlassian.net, or for OAuth its --cloud-id",
    )?;
    let manifests = connector
        .tools
        .iter()
        .map(|tool| connector.manifest(tool, name, &base))
        .collect::<anyhow::Result<Vec<_>>>()?;
    let mut consent = None;
    let mut items = Vec::new();
    if !args.tools_only {
        ensure!(
            args.file != "-" || !std::io::stdin().is_terminal(),
            "pipe the token in, or give --file, --client-id or --tools-only"
        );
        http.put_credential(
            name,
            &serde_json::from_value(connector.credential(&args, &base)?)?,
        )
        .await?;
    }
    for manifest in &manifests {
        items.push(http.register(manifest).await?);
    }
    if args.client_id.is_some() && !args.per_user {
        consent = Some(http.consent(name, None).await?);
    }
    printer.show(&json!({"items": items, "consent": consent}), |_| {
        for tool in &items {
            say!("{} {}", tool.tool_id, tool.version);
        }
        if let Some(consent) = &consent {
            print_consent_link(consent);
        }
        if args.per_user {
            note!(
                "Each user's first call gives a link for consent. \
                 `toolbus credential consent {name} --user ID` gives one now."
            );
        }
    })
}

impl Connector {
    /// Returns the base URL of the tools that are already registered under `name`. Connecting again
    /// must keep it, or the tools and their token would move to the vendor's public host.
    async fn registered_base_url(&self, http: &Http, name: &str) -> anyhow::Result<Option<String>> {
        for tool in &self.tools {
            let tool_id = format!("{name}__{}", tool["tool_id"].as_str().unwrap_or_default());
            let registered: Value = match http.tool(&tool_id, None).await {
                Ok(registered) => registered.parse()?,
                Err(Error::Refused(error))
                    if error.code.http_status() > 403 && !error.retryable =>
                {
                    continue;
                }
                Err(error) => return Err(error.into()),
            };
            let urls = registered["run"]["url"]
                .as_str()
                .zip(tool["run"]["url"].as_str());
            if let Some(base) = urls.and_then(|(url, path)| url.strip_suffix(path)) {
                return Ok(Some(base.to_owned()));
            }
        }
        Ok(None)
    }

    fn manifest(
        &self,
        tool: &Map<String, Value>,
        name: &str,
        base: &str,
    ) -> anyhow::Result<Manifest> {
        let mut manifest = Value::Object(
            self.every_tool
                .clone()
                .into_iter()
                .chain(tool.clone())
                .collect(),
        );
        let runs = [&self.every_tool, tool]
            .into_iter()
            .filter_map(|fields| fields.get("run")?.as_object().cloned());
        manifest["run"] = runs.flatten().collect();
        manifest["tool_id"] = format!(
            "{name}__{}",
            manifest["tool_id"].as_str().unwrap_or_default()
        )
        .into();
        manifest["run"]["url"] = format!(
            "{base}{}",
            manifest["run"]["url"].as_str().unwrap_or_default()
        )
        .into();
        manifest["run"]["credential"] = name.into();
        manifest["parameters_schema"]["type"] = "object".into();
        manifest["parameters_schema"]["additionalProperties"] = false.into();
        toolbus_core::manifest::read(manifest.to_string().as_bytes())
            .with_context(|| manifest["tool_id"].to_string())
    }

    fn credential(&self, args: &Args, base: &str) -> anyhow::Result<Value> {
        let host = network::origin(base)
            .map_err(anyhow::Error::msg)?
            .to_string();
        let secret = read_secret(&args.file)?;
        let Some(client_id) = &args.client_id else {
            ensure!(
                args.email.is_some() == self.gateway_url.is_some(),
                "--email goes with an Atlassian API token, and with no other"
            );
            let kind = if args.email.is_some() {
                "basic"
            } else {
                "bearer"
            };
            return Ok(
                json!({"kind": kind, "hosts": [host], "value": secret, "username": args.email}),
            );
        };
        let mut credential = json!({
            "kind": "oauth2",
            "hosts": [host],
            "value": secret,
            "client_id": client_id,
            "per_user": args.per_user,
        });
        let per_user_fields = self.per_user_oauth.iter().filter(|_| args.per_user);
        for (field, value) in self.oauth.iter().chain(per_user_fields) {
            credential[field] = match value.as_str().filter(|_| field.ends_with("_url")) {
                Some(path) => format!(
                    "{}{path}",
                    args.oauth_url.as_ref().unwrap_or(&self.oauth_url)
                )
                .into(),
                None => value.clone(),
            };
        }
        Ok(credential)
    }
}

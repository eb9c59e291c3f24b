//! The options that find a running system. Each is a variable and a flag, and is read before
//! anything connects.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Context;
use toolbus_client::Http;
use toolbus_infra::Endpoints;
use toolbus_infra::crypto::vault::Vault;
use toolbus_schemas::Name;
use toolbus_schemas::topology::Topology;

use crate::dev_folder::{self, Variables};

pub const DEFAULT_LISTEN: &str = "127.0.0.1:7070";

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Services")]
pub struct ServiceArgs {
    /// RabbitMQ [default: amqp://127.0.0.1:5672]
    #[arg(long, env = "AMQP_URL", hide_env_values = true, global = true)]
    pub amqp_url: Option<String>,
    /// PostgreSQL [default: postgres://127.0.0.1:5432/toolbus]
    #[arg(long, env = "POSTGRES_URL", hide_env_values = true, global = true)]
    pub postgres_url: Option<String>,
    /// Redis [default: redis://127.0.0.1:6379]
    #[arg(long, env = "REDIS_URL", hide_env_values = true, global = true)]
    pub redis_url: Option<String>,
    /// The prefix of every exchange, queue and Redis key [default: toolbus]
    #[arg(long, env = "TOOLBUS_NAMESPACE", value_parser = parse_bus_name, global = true)]
    pub namespace: Option<String>,
    /// [default: NAMESPACE.requests]
    #[arg(long, env = "TOOLBUS_REQUESTS_EXCHANGE", value_parser = parse_bus_name, global = true)]
    pub requests_exchange: Option<String>,
    /// [default: NAMESPACE.responses]
    #[arg(long, env = "TOOLBUS_RESPONSES_EXCHANGE", value_parser = parse_bus_name, global = true)]
    pub responses_exchange: Option<String>,
    /// [default: NAMESPACE.events]
    #[arg(long, env = "TOOLBUS_EVENTS_EXCHANGE", value_parser = parse_bus_name, global = true)]
    pub events_exchange: Option<String>,
}

impl ServiceArgs {
    /// Builds the services' endpoints. A setting that was not given comes from `fallback`, or else
    /// from its default.
    pub fn endpoints(&self, trust: &TrustArgs, fallback: &Variables) -> anyhow::Result<Endpoints> {
        let pick = |given: &Option<String>, name: &str, default: &str| {
            given
                .as_ref()
                .or(fallback.get(name))
                .map_or(default, String::as_str)
                .to_owned()
        };
        let usual = Topology::new(&pick(&self.namespace, "TOOLBUS_NAMESPACE", "toolbus"));
        Ok(Endpoints {
            amqp_url: pick(&self.amqp_url, "AMQP_URL", "amqp://127.0.0.1:5672"),
            postgres_url: pick(
                &self.postgres_url,
                "POSTGRES_URL",
                "postgres://127.0.0.1:5432/toolbus",
            ),
            redis_url: pick(&self.redis_url, "REDIS_URL", "redis://127.0.0.1:6379"),
            trusted_roots: trust.roots()?,
            topology: Topology {
                requests_exchange: pick(
                    &self.requests_exchange,
                    "TOOLBUS_REQUESTS_EXCHANGE",
                    &usual.requests_exchange,
                ),
                responses_exchange: pick(
                    &self.responses_exchange,
                    "TOOLBUS_RESPONSES_EXCHANGE",
                    &usual.responses_exchange,
                ),
                events_exchange: pick(
                    &self.events_exchange,
                    "TOOLBUS_EVENTS_EXCHANGE",
                    &usual.events_exchange,
                ),
                ..usual
            },
        })
    }
}

#[derive(clap::Args, Clone)]
pub struct TrustArgs {
    /// More trusted roots, as PEM
    #[arg(long, env = "TOOLBUS_CA_FILE", global = true)]
    pub ca_file: Option<PathBuf>,
}

impl TrustArgs {
    pub fn roots(&self) -> anyhow::Result<Option<String>> {
        let Some(path) = &self.ca_file else {
            return Ok(None);
        };
        let pem = std::fs::read_to_string(path)
            .with_context(|| format!("TOOLBUS_CA_FILE: cannot read {}", path.display()))?;
        anyhow::ensure!(
            pem.contains("BEGIN CERTIFICATE"),
            "TOOLBUS_CA_FILE: {} holds no PEM certificate",
            path.display()
        );
        Ok(Some(pem))
    }
}

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Connection")]
pub struct ClientArgs {
    /// The coordinator [default: that of the local `dev`]
    #[arg(long, env = "TOOLBUS_URL", global = true)]
    pub url: Option<String>,
    /// The caller's key or token [default: that of the local `dev`]
    #[arg(long, env = "TOOLBUS_KEY", hide_env_values = true, global = true)]
    pub key: Option<String>,
    /// The folder of the local `dev`
    #[arg(long, env = "TOOLBUS_DIR", global = true)]
    pub dir: Option<PathBuf>,
    #[command(flatten)]
    pub trust: TrustArgs,
}

impl ClientArgs {
    /// Returns the variables of the local `toolbus dev`. Returns none if the command targets
    /// another URL, so that the local keys are never sent elsewhere.
    pub fn dev_variables(&self) -> Variables {
        let variables = dev_folder::read_variables(
            &self
                .dir
                .clone()
                .unwrap_or_else(dev_folder::default_dir)
                .join("env"),
        )
        .unwrap_or_default();
        let is_elsewhere = self
            .url
            .as_ref()
            .is_some_and(|url| Some(url) != variables.get("TOOLBUS_URL"));
        if is_elsewhere {
            Variables::new()
        } else {
            variables
        }
    }

    pub fn url(&self) -> String {
        self.url
            .clone()
            .or_else(|| self.dev_variables().swap_remove("TOOLBUS_URL"))
            .unwrap_or(format!("http://{DEFAULT_LISTEN}"))
    }

    pub fn key(&self) -> anyhow::Result<String> {
        let key = self
            .key
            .clone()
            .or_else(|| self.dev_variables().swap_remove("TOOLBUS_KEY"));
        key.with_context(|| match &self.url {
            Some(url) if !url.contains("://") => "TOOLBUS_URL must begin with http:// or https://",
            Some(_) => "there is no key for that TOOLBUS_URL: set TOOLBUS_KEY",
            None => {
                "there is no key: set TOOLBUS_KEY, or start `toolbus dev` and wait for `ready`. \
                 If it was given --dir, set TOOLBUS_DIR to that folder"
            }
        })
    }

    pub fn http(&self) -> anyhow::Result<Http> {
        self.http_with(self.key()?)
    }

    pub fn http_with(&self, key: String) -> anyhow::Result<Http> {
        Ok(Http::with_trusted_roots(
            &self.url(),
            key,
            self.trust.roots()?.as_deref(),
        )?)
    }
}

#[derive(clap::Args, Clone)]
pub struct OperatorArgs {
    /// The operator's key: 24 characters or more
    #[arg(long, env = "TOOLBUS_ADMIN_KEY", hide_env_values = true, global = true)]
    pub admin_key: Option<String>,
}

impl OperatorArgs {
    /// Returns the operator's key, from the arguments or else from the local `toolbus dev`.
    pub fn key(&self, client: &ClientArgs) -> Option<String> {
        self.admin_key
            .clone()
            .or_else(|| client.dev_variables().swap_remove("TOOLBUS_ADMIN_KEY"))
    }
}

#[derive(clap::Args, Clone)]
pub struct DirectAccessArgs {
    /// The coordinators' master key [default: that of the local `dev`]
    #[arg(
        long,
        env = "TOOLBUS_MASTER_KEY",
        hide_env_values = true,
        global = true
    )]
    master_key: Option<String>,
    #[command(flatten)]
    services: ServiceArgs,
    #[command(flatten)]
    pub client: ClientArgs,
}

impl DirectAccessArgs {
    pub fn endpoints_and_vault(&self) -> anyhow::Result<(Endpoints, Vault)> {
        let local = self.client.dev_variables();
        let vault = self
            .master_key
            .as_ref()
            .or(local.get("TOOLBUS_MASTER_KEY"))
            .and_then(|key| Vault::new(key));
        let vault =
            vault.context("TOOLBUS_MASTER_KEY must be set to the coordinators' master key")?;
        Ok((self.endpoints()?, vault))
    }

    pub fn endpoints(&self) -> anyhow::Result<Endpoints> {
        self.services
            .endpoints(&self.client.trust, &self.client.dev_variables())
    }
}

pub fn parse_json<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

/// Parses an HTTP or HTTPS base URL, and removes any trailing slash.
pub fn parse_base_url(text: &str) -> Result<String, &'static str> {
    let is_valid =
        toolbus_schemas::network::origin(text).is_ok() && !text.contains(['?', '#', '$']);
    is_valid
        .then(|| text.trim_end_matches('/').to_owned())
        .ok_or("expected an http:// or https:// URL, without a query")
}

fn parse_bus_name(text: &str) -> Result<String, &'static str> {
    let is_valid =
        text.len() <= 100 && text.split('.').all(Name::is_valid) && !text.starts_with("amq.");
    if is_valid {
        Ok(text.to_owned())
    } else {
        Err("expected up to 100 letters, digits, `_`, `-` or `.`")
    }
}

/// Parses a number of seconds from `LEAST` to a day.
pub fn parse_seconds<const LEAST: u32>(text: &str) -> Result<Duration, String> {
    let seconds = text
        .parse::<f64>()
        .ok()
        .filter(|seconds| (f64::from(LEAST)..=86_400.0).contains(seconds));
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| format!("expected a number of seconds from {LEAST} to 86400"))
}

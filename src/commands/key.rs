//! `toolbus key`.

use std::process::ExitCode;

use serde_json::json;
use toolbus_schemas::Name;
use toolbus_schemas::api::{KeyInfo, NewKey, Role};
use toolbus_schemas::nesting::{Limits, Scope};

use crate::output::{Printer, note, or_dash, say, table, time};
use crate::settings::{ClientArgs, OperatorArgs};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Act on this tenant, with the operator's key [default: the tenant of TOOLBUS_KEY]
    #[arg(long, global = true)]
    tenant: Option<Name>,
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a key and print it, once. With --tenant, this makes the tenant if it is new
    Create {
        /// agent, viewer, approver or admin
        #[arg(long, default_value = "agent")]
        role: Role,
        /// Bind the key to one agent
        #[arg(long)]
        agent: Option<String>,
        /// Bind the key to one project
        #[arg(long)]
        project: Option<String>,
        /// A tool that the key may call, or a pattern such as `crm_*`; repeat it for more [default: all]
        #[arg(long = "tool", value_name = "TOOL")]
        tools: Option<Vec<String>>,
        #[arg(long, value_name = "SECONDS")]
        expires_in: Option<u32>,
        /// The most that each call may use, as in a manifest: '{"memory_mb": 256}'
        #[arg(long, value_name = "JSON", value_parser = from_json::<Limits>)]
        limits: Option<Limits>,
        /// The mounts and hosts that its tools may have, as in a manifest: '{"network": []}'
        #[arg(long, value_name = "JSON", value_parser = from_json::<Scope>)]
        permissions: Option<Scope>,
    },
    /// List the keys
    List,
    /// End a key, by the id that `list` shows
    Revoke { id: String },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let operator_key = args.operator.find(&args.client).filter(|_| args.tenant.is_some() || args.client.key().is_err());
    let http = operator_key.map_or_else(|| args.client.http(), |key| args.client.http_with(key))?;
    match args.action {
        Action::Create { role, agent, project, tools, expires_in, limits, permissions } => {
            let new = NewKey {
                tenant_id: args.tenant,
                role,
                agent_did: agent,
                project_id: project,
                tools,
                expires_in_seconds: expires_in,
                limits,
                permissions,
            };
            printer.show(&http.create_key(&new).await?, |made| {
                note!("Made key {} ({}, tenant {}). It is shown only now:", made.id, made.role, made.tenant_id);
                say!("{}", made.key.as_deref().unwrap_or_default());
            })
        }
        Action::List => {
            let mut keys = http.keys().await?;
            keys.retain(|key| args.tenant.as_deref().is_none_or(|tenant| key.tenant_id == tenant));
            printer.show(&json!({"items": keys, "next_cursor": null}), |_| {
                table(["ID", "TENANT", "ROLE", "AGENT", "TOOLS", "ENDS"], keys.iter().map(row));
            })
        }
        Action::Revoke { id } => printer.show(&http.revoke_key(&id).await?, |key| say!("revoked {}", key.id)),
    }
}

fn from_json<T: serde::de::DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    serde_json::from_str(text)
}

fn row(key: &KeyInfo) -> [String; 6] {
    let tools = key.tools.as_ref().map_or("*".to_owned(), |tools| tools.join(","));
    let ends = key.revoked_at.map(|_| "revoked".to_owned()).or(key.expires_at.map(time));
    [key.id.clone(), key.tenant_id.clone(), key.role.to_string(), or_dash(key.agent_did.as_ref()), tools, or_dash(ends)]
}

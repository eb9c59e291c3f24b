//! `toolbus key`: creates, lists and revokes keys.

use std::process::ExitCode;

use toolbus_cli_support::options::{ClientArgs, OperatorArgs, parse_json};
use toolbus_cli_support::output::{Printer, format_time, note, or_dash, say};
use toolbus_schemas::Name;
use toolbus_schemas::api::{KeyInfo, NewKey, Role};
use toolbus_schemas::capability::ToolRule;
use toolbus_schemas::resources::{Limits, Scope};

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
        /// Let its calls name any user, and so use that user's credentials and memberships
        #[arg(long)]
        act_for_users: bool,
        #[command(flatten)]
        restrictions: Box<RestrictionArgs>,
    },
    /// List the keys
    List,
    /// Revoke a key, by the id that `list` shows
    Revoke { id: String },
}

/// What a key or a token is confined to.
#[derive(clap::Args)]
pub struct RestrictionArgs {
    /// Bind it to one agent
    #[arg(long)]
    pub agent: Option<String>,
    /// Bind it to one user
    #[arg(long)]
    pub user: Option<String>,
    /// Bind it to one project
    #[arg(long)]
    pub project: Option<String>,
    /// A tool that it may call, as `csv_parser`, `crm_*` or `refund@^2`; repeat it for more
    /// [default: all]
    #[arg(long = "tool", value_name = "TOOL")]
    pub tools: Option<Vec<ToolRule>>,
    /// [default: never for a key, 900 for a token]
    #[arg(long, value_name = "SECONDS")]
    pub expires_in: Option<u32>,
    /// The most that each call may use, as in a manifest: '{"memory_mb": 256}'
    #[arg(long, value_name = "JSON", value_parser = parse_json::<Limits>)]
    pub limits: Option<Limits>,
    /// The mounts and hosts that its tools may have, as in a manifest: '{"network": []}'
    #[arg(long, value_name = "JSON", value_parser = parse_json::<Scope>)]
    pub permissions: Option<Scope>,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let operator_key = args
        .operator
        .key(&args.client)
        .filter(|_| args.tenant.is_some() || args.client.key().is_err());
    let http = operator_key.map_or_else(|| args.client.http(), |key| args.client.http_with(key))?;
    match args.action {
        Action::Create {
            role,
            act_for_users,
            restrictions,
        } => {
            let RestrictionArgs {
                agent,
                user,
                project,
                tools,
                expires_in,
                limits,
                permissions,
            } = *restrictions;
            let new = NewKey {
                tenant_id: args.tenant,
                role,
                agent_did: agent,
                project_id: project,
                user_id: user,
                act_for_users,
                tools: tools.map(|rules| rules.into_iter().map(Into::into).collect()),
                expires_in_seconds: expires_in,
                limits,
                permissions,
            };
            printer.show(&http.create_key(&new).await?, |made| {
                note!(
                    "Made key {} ({}, tenant {}). It is shown only now:",
                    made.id,
                    made.role,
                    made.tenant_id
                );
                say!("{}", made.key.as_deref().unwrap_or_default());
            })
        }
        Action::List => {
            let mut keys = http.keys().await?;
            keys.retain(|key| {
                args.tenant
                    .as_deref()
                    .is_none_or(|tenant| key.tenant_id == tenant)
            });
            printer.list(
                keys,
                [
                    "ID", "TENANT", "ROLE", "AGENT", "USER", "PROJECT", "TOOLS", "ENDS",
                ],
                row,
            )
        }
        Action::Revoke { id } => printer.show(&http.revoke_key(&id).await?, |key| {
            say!("revoked {}", key.id)
        }),
    }
}

fn row(key: &KeyInfo) -> [String; 8] {
    let tools = key
        .tools
        .as_ref()
        .map_or("*".to_owned(), |tools| tools.join(","));
    let user = or_dash(
        key.user_id
            .as_deref()
            .or(key.act_for_users.then_some("any")),
    );
    let ends = key
        .revoked_at
        .map(|_| "revoked".to_owned())
        .or(key.expires_at.map(format_time));
    [
        key.id.clone(),
        key.tenant_id.clone(),
        key.role.to_string(),
        or_dash(key.agent_did.as_ref()),
        user,
        or_dash(key.project_id.as_ref()),
        tools,
        or_dash(ends),
    ]
}

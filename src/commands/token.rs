//! `toolbus token`: mints and revokes capability tokens.

use std::process::ExitCode;

use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, format_time, note, say};
use toolbus_schemas::api::NewToken;

use super::key::RestrictionArgs;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a short-lived token for a sub-agent. It can do no more than the key that mints it
    Mint(Box<RestrictionArgs>),
    /// Revoke a token, by the id that `mint` shows or by an issuer's `jti`
    Revoke { id: String },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Mint(restrictions) => {
            let new = NewToken {
                agent_did: restrictions.agent,
                user_id: restrictions.user,
                project_id: restrictions.project,
                tools: restrictions.tools,
                expires_in_seconds: restrictions.expires_in,
                limits: restrictions.limits.unwrap_or_default(),
                permissions: restrictions.permissions.unwrap_or_default(),
            };
            printer.show(&http.mint_token(&new).await?, |minted| {
                note!(
                    "Minted token {} for the agent {}, until {}:",
                    minted.id,
                    minted.agent_did,
                    format_time(minted.expires_at)
                );
                say!("{}", minted.token);
            })
        }
        Action::Revoke { id } => printer.show(&http.revoke_token(&id).await?, |revoked| {
            say!("any token with the id {id} is refused from now on");
            if !revoked.checked {
                note!(
                    "warning: only its issuer knows whether a token has this id, so check its \
                     spelling"
                );
            }
        }),
    }
}

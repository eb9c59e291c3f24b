//! `toolbus issuer`: manages the outside issuers whose tokens the tenant accepts.

use std::process::ExitCode;

use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, say};
use toolbus_schemas::api::NewIssuer;

use super::invoke::read_text;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Accept an issuer's tokens, or replace its registration
    Set {
        name: String,
        /// The tokens' `iss`
        #[arg(long)]
        issuer: String,
        /// The tokens' `aud` [default: toolbus:TENANT]
        #[arg(long)]
        audience: Option<String>,
        /// An RSA, P-256 or Ed25519 public key, as PEM
        #[arg(
            long,
            value_name = "FILE",
            required_unless_present = "jwks_url",
            conflicts_with = "jwks_url"
        )]
        public_key: Option<String>,
        /// Where the issuer publishes its keys
        #[arg(long)]
        jwks_url: Option<String>,
    },
    /// List the issuers
    List,
    /// Stop accepting an issuer's tokens
    Remove { name: String },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Set {
            name,
            issuer,
            audience,
            public_key,
            jwks_url,
        } => {
            let new = NewIssuer {
                issuer,
                audience,
                public_key: public_key.as_deref().map(read_text).transpose()?,
                jwks_url,
            };
            printer.show(&http.put_issuer(&name, &new).await?, |set| {
                say!(
                    "{name}: accepting tokens from {} for {}",
                    set.issuer,
                    set.audience
                )
            })
        }
        Action::List => printer.list(
            http.issuers().await?,
            ["NAME", "ISSUER", "AUDIENCE", "KEYS"],
            |each| {
                [
                    &each.name,
                    &each.issuer,
                    &each.audience,
                    each.jwks_url.as_deref().unwrap_or("a public key"),
                ]
                .map(str::to_owned)
            },
        ),
        Action::Remove { name } => printer.show_removed(&http.remove_issuer(&name).await?),
    }
}

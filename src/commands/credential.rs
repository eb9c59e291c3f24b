//! `toolbus credential`. A secret is never passed as an argument, since other users of the machine
//! could read it there.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::ensure;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, format_time, note, or_dash, say};
use toolbus_schemas::credential::{Consent, Kind, NewCredential, TokenRequest};
use toolbus_schemas::request::Secret;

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
    /// Store the value on stdin, or replace the one with that name and user
    Set(Box<SetArgs>),
    /// List the credentials, without their values
    List,
    /// Remove the tenant's credential, or one user's
    Remove(CredentialSelector),
    /// Print the link at which a person connects an `oauth2` credential
    Consent(CredentialSelector),
    /// Forget an `oauth2` credential's grant
    Disconnect(CredentialSelector),
}

#[derive(clap::Args)]
struct CredentialSelector {
    name: String,
    #[arg(long)]
    user: Option<String>,
}

#[derive(clap::Args)]
struct SetArgs {
    name: String,
    /// Where it may be sent, as HOST, HOST:PORT or *.NAME; repeat it for more
    #[arg(long = "host", value_name = "HOST", required = true)]
    hosts: Vec<String>,
    /// bearer, header, basic, query, env, webhook, or oauth2, whose value is the client's secret
    #[arg(long, default_value = "bearer")]
    kind: Kind,
    /// For `header`, `query` and `env`: the header, the parameter or the variable that carries it
    #[arg(long = "name", id = "place", value_name = "NAME")]
    place: Option<String>,
    /// For `basic`
    #[arg(long)]
    username: Option<String>,
    /// Keep it for this user's calls alone
    #[arg(long)]
    user: Option<String>,
    /// Let it travel without TLS
    #[arg(long)]
    allow_http: bool,
    /// The value is an ordinary setting and not a secret: encrypt it, but never mask it
    #[arg(long)]
    setting: bool,
    /// Read the value from this file
    #[arg(long, default_value = "-")]
    file: String,
    #[arg(long, help_heading = "OAuth")]
    token_url: Option<String>,
    #[arg(long, help_heading = "OAuth")]
    client_id: Option<String>,
    /// Where a person consents [default: the client's own credentials are the grant]
    #[arg(long, help_heading = "OAuth")]
    authorize_url: Option<String>,
    /// Start from the refresh token in this file
    #[arg(long, value_name = "FILE", help_heading = "OAuth")]
    refresh_token: Option<String>,
    #[arg(long, help_heading = "OAuth")]
    scope: Option<String>,
    /// Each user consents for themselves
    #[arg(long, help_heading = "OAuth")]
    per_user: bool,
    /// How the client authenticates to the token URL: form, basic or json
    #[arg(long, default_value = "form", help_heading = "OAuth")]
    token_request: TokenRequest,
}

impl SetArgs {
    fn into_credential(self) -> anyhow::Result<(String, NewCredential)> {
        let new = NewCredential {
            kind: self.kind,
            hosts: self.hosts,
            user_id: self.user,
            allow_http: self.allow_http,
            setting: self.setting,
            name: self.place,
            username: self.username,
            value: Some(read_secret(&self.file)?),
            token_url: self.token_url,
            client_id: self.client_id,
            authorize_url: self.authorize_url,
            refresh_token: self.refresh_token.as_deref().map(read_secret).transpose()?,
            scope: self.scope,
            per_user: self.per_user,
            token_request: self.token_request,
        };
        Ok((self.name, new))
    }
}

/// Reads a secret from a file, or from stdin for `-`, without its trailing newline.
pub fn read_secret(file: &str) -> anyhow::Result<Secret> {
    ensure!(
        file != "-" || !std::io::stdin().is_terminal(),
        "pipe the secret in, or give --file: typed, it would show"
    );
    Ok(read_text(file)?.trim_end_matches(['\r', '\n']).into())
}

pub fn print_consent_link(consent: &Consent) {
    note!(
        "The provider must know {} as the client's redirect address. Open this within an hour:",
        consent.redirect_uri
    );
    say!("{}", consent.consent_url);
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Set(set) => {
            let (name, new) = set.into_credential()?;
            printer.show(&http.put_credential(&name, &new).await?, |stored| {
                say!("stored {name} for {}", stored.hosts.join(", "))
            })
        }
        Action::Consent(CredentialSelector { name, user }) => printer.show(
            &http.consent(&name, user.as_deref()).await?,
            print_consent_link,
        ),
        Action::Disconnect(CredentialSelector { name, user }) => printer
            .show(&http.disconnect(&name, user.as_deref()).await?, |_| {
                say!("disconnected {name}")
            }),
        Action::List => printer.list(
            http.credentials().await?,
            ["NAME", "USER", "KIND", "HOSTS", "UPDATED"],
            |each| {
                [
                    each.name.clone(),
                    or_dash(each.user_id.as_ref()),
                    each.kind.to_string(),
                    each.hosts.join(","),
                    format_time(each.updated_at),
                ]
            },
        ),
        Action::Remove(CredentialSelector { name, user }) => {
            printer.show_removed(&http.remove_credential(&name, user.as_deref()).await?)
        }
    }
}

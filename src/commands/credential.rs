//! `toolbus credential`. A value is never an argument, which other users of the machine could read.

use std::io::IsTerminal;
use std::process::ExitCode;

use anyhow::ensure;
use toolbus_schemas::credential::{Kind, NewCredential};

use super::invoke::read_text;
use crate::output::{Printer, or_dash, say, time};
use crate::settings::ClientArgs;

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
    Set {
        name: String,
        /// Where it may be sent, as HOST, HOST:PORT or *.NAME; repeat it for more
        #[arg(long = "host", value_name = "HOST", required = true)]
        hosts: Vec<String>,
        /// bearer, header, basic or query
        #[arg(long, default_value = "bearer")]
        kind: Kind,
        /// For `header` and `query`: the header or the parameter that carries it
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
        /// Read the value from this file
        #[arg(long, default_value = "-")]
        file: String,
    },
    /// List the credentials, without their values
    List,
    /// Remove the tenant's credential, or one user's
    Remove {
        name: String,
        #[arg(long)]
        user: Option<String>,
    },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Set { name, hosts, kind, place, username, user, allow_http, file } => {
            ensure!(
                file != "-" || !std::io::stdin().is_terminal(),
                "pipe the value in, or give --file: typed, it would show"
            );
            let value = read_text(&file)?.trim_end_matches(['\r', '\n']).into();
            let new = NewCredential { kind, hosts, user_id: user, allow_http, name: place, username, value };
            printer.show(&http.put_credential(&name, &new).await?, |stored| {
                say!("stored {name} for {}", stored.hosts.join(", "))
            })
        }
        Action::List => printer.list(http.credentials().await?, ["NAME", "USER", "KIND", "HOSTS", "UPDATED"], |each| {
            [
                each.name.clone(),
                or_dash(each.user_id.as_ref()),
                each.kind.to_string(),
                each.hosts.join(","),
                time(each.updated_at),
            ]
        }),
        Action::Remove { name, user } => printer.removed(&http.remove_credential(&name, user.as_deref()).await?),
    }
}

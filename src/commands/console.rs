//! `toolbus console`: prints a link that signs in to the web console.

use std::process::ExitCode;

use toolbus_cli_support::options::{ClientArgs, OperatorArgs};
use toolbus_cli_support::output::{Printer, say};

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let link = match (args.client.http(), args.operator.key(&args.client)) {
        (Ok(http), operator_key) => http.sign_in_link(operator_key).await?,
        (Err(_), Some(operator_key)) => {
            args.client
                .http_with(operator_key)?
                .sign_in_link(None)
                .await?
        }
        (Err(error), None) => return Err(error),
    };
    printer.show(&link, |link| say!("{}", link.url))
}

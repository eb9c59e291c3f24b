//! `toolbus explain`: says why a call waits, failed or was refused.

use std::process::ExitCode;

use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, say};

#[derive(clap::Args)]
pub struct Args {
    /// The invocation's id
    id: String,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let execution = args.client.http()?.execution(&args.id).await?;
    printer.show(&execution, |execution| {
        let history = &execution.history;
        say!("{}", history.explanation.summary);
        if let Some(next) = &history.explanation.next {
            say!("{next}");
        }
        if let Some(trace) = &history.trace_id {
            say!("Its trace is {trace}.");
        }
        say!("");
        super::executions::print_execution(execution, false);
    })
}

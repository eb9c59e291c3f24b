//! `toolbus events`: prints lifecycle events as they happen.

use std::process::ExitCode;

use serde_json::json;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, format_time, note, write_line};
use toolbus_client::EventStreamItem;

#[derive(clap::Args)]
pub struct Args {
    /// Only this tool's events
    #[arg(long)]
    tool: Option<String>,
    /// Only this kind, such as `failed`; repeat it for more
    #[arg(long = "type", value_name = "TYPE")]
    kinds: Vec<String>,
    /// Stop after this many
    #[arg(long)]
    count: Option<u64>,
    #[command(flatten)]
    client: ClientArgs,
}

/// Runs `toolbus events`. With `--json` it prints one event per line.
pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let mut events = args.client.http()?.events(None).await?;
    let mut shown = 0;
    note!("following; Ctrl-C stops");
    while args.count.is_none_or(|count| shown < count) {
        let EventStreamItem::Event(event) = events.next().await? else {
            note!("warning: some events were missed");
            continue;
        };
        let data = &event.data;
        let kind = event
            .kind
            .trim_start_matches("tool.")
            .trim_start_matches("execution.");
        if args.tool.as_ref().is_some_and(|tool| *tool != data.tool_id)
            || !(args.kinds.is_empty()
                || args.kinds.iter().any(|wanted| event.kind.ends_with(wanted)))
        {
            continue;
        }
        let details = [
            data.error.as_ref().map(|error| error.code.to_string()),
            data.duration_ms.map(|ms| format!("{ms} ms")),
        ];
        let details = details.into_iter().flatten().collect::<Vec<_>>().join("  ");
        let line = if printer.json {
            json!(event).to_string()
        } else {
            format!(
                "{}  {kind:9}  {}  {}  {details}",
                format_time(event.time),
                data.tool_id,
                data.invocation_id
            )
        };
        if !write_line(&mut std::io::stdout(), line.trim_end()) {
            break;
        }
        shown += 1;
    }
    Ok(ExitCode::SUCCESS)
}

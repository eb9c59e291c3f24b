//! `toolbus approvals`: lists, approves and rejects the calls that wait for a decision.

use std::process::ExitCode;

use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{
    Printer, exit_code, format_time, note, or_dash, pretty_json, say,
};
use toolbus_core::redaction::masking;
use toolbus_schemas::Json;
use toolbus_schemas::api::{Approval, Ruling};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Continue a list
    #[arg(long, global = true)]
    cursor: Option<String>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the calls that wait, oldest first, with their parameters (the default)
    List,
    /// Let a call run
    Approve(DecisionArgs),
    /// End a call without running it. Its caller is told the reason
    Reject(DecisionArgs),
}

#[derive(clap::Args)]
struct DecisionArgs {
    id: String,
    /// Kept in the audit trail
    #[arg(long)]
    reason: Option<String>,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        None | Some(Action::List) => {
            printer.show(&http.approvals(&[("cursor", args.cursor)]).await?, |page| {
                for approval in &page.items {
                    print_approval(approval);
                }
                match &page.next_cursor {
                    Some(cursor) => note!("For later calls, add: --cursor {cursor}"),
                    None if page.items.is_empty() => note!("No call waits for approval."),
                    None => {}
                }
            })
        }
        Some(Action::Approve(DecisionArgs { id, reason })) => {
            let response = http.approve(&id, &Ruling { reason }).await?;
            let refusal = response.error.as_ref().filter(|_| response.attempts == 0);
            printer.show(&response, |_| match refusal {
                Some(error) => note!("error: {id} was approved, but cannot run any more: {error}"),
                None => say!("approved {id}"),
            })?;
            Ok(exit_code(refusal.is_none()))
        }
        Some(Action::Reject(DecisionArgs { id, reason })) => printer
            .show(&http.reject(&id, &Ruling { reason }).await?, |_| {
                say!("rejected {id}")
            }),
    }
}

/// Prints a call that waits for approval. Text that the caller supplied is quoted, with its
/// invisible characters escaped, so that it cannot pass for our own output.
fn print_approval(call: &Approval) {
    let quoted = |text: &str| {
        masking::escape_invisible(&serde_json::Value::from(text).to_string()).into_owned()
    };
    let shown = |json: &Json| masking::escape_invisible(&pretty_json(json)).replace('\n', "\n  ");
    say!(
        "{} calls {} {}",
        quoted(&call.invocation_id),
        call.tool_id,
        or_dash(call.tool_version.as_ref())
    );
    let unverified = call
        .claimed_user_id
        .clone()
        .filter(|_| call.user_id.is_none());
    let labels = [
        ("agent", &call.agent_did),
        ("user", &call.user_id),
        ("user, not verified", &unverified),
        ("project", &call.project_id),
        ("intent", &call.intent),
    ];
    for (label, text) in labels {
        if let Some(text) = text {
            say!("  {label}: {}", quoted(text));
        }
    }
    for reason in &call.reasons {
        say!("  because: {}", quoted(reason));
    }
    if let Some(context) = &call.tool_context {
        say!("  context: {}", shown(context));
    }
    say!(
        "  expires: {}\n  parameters: {}\n",
        or_dash(call.expires_at.map(format_time)),
        shown(&call.parameters)
    );
}

//! `toolbus executions`: lists, shows, cancels and reruns calls.

use std::process::ExitCode;

use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{
    Printer, format_time, note, or_dash, pretty_json, print_table, say,
};
use toolbus_core::redaction::masking;
use toolbus_schemas::Status;
use toolbus_schemas::api::{Execution, ExecutionSummary};

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// List only this tool's calls
    #[arg(long, global = true)]
    tool: Option<String>,
    /// List only calls with this status
    #[arg(long, global = true)]
    status: Option<Status>,
    /// List only this agent's calls
    #[arg(long, global = true)]
    agent: Option<String>,
    /// List only calls that ended with this code
    #[arg(long, global = true)]
    code: Option<String>,
    /// List only this session's calls
    #[arg(long, global = true)]
    session: Option<String>,
    /// List only this project's calls
    #[arg(long, global = true)]
    project: Option<String>,
    /// List at most this many
    #[arg(long, global = true, default_value_t = 20)]
    limit: u32,
    /// Continue a list
    #[arg(long, global = true)]
    cursor: Option<String>,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List calls, newest first (the default)
    List,
    /// Show a call's outcome, timeline and log
    Show { id: String },
    /// Cancel a waiting or a running call
    Cancel { id: String },
    /// Make a finished call again under a new id, with the rights that its caller has now
    Rerun { id: String },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action.unwrap_or(Action::List) {
        Action::List => {
            let query = [
                ("tool_id", args.tool),
                ("status", args.status.map(|status| status.to_string())),
                ("agent_did", args.agent),
                ("error_code", args.code),
                ("session_id", args.session),
                ("project_id", args.project),
                ("limit", Some(args.limit.to_string())),
                ("cursor", args.cursor),
            ];
            let query: Vec<_> = query
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?)))
                .collect();
            printer.show(&http.executions(&query).await?, |page| {
                print_table(
                    ["ID", "TOOL", "STATUS", "CODE", "ATTEMPTS", "ADMITTED"],
                    page.items.iter().map(row),
                );
                if let Some(cursor) = &page.next_cursor {
                    note!("For older calls, add: --cursor {cursor}");
                }
            })
        }
        Action::Show { id } => printer.show(&http.execution(&id).await?, |found| {
            print_execution(found, true)
        }),
        Action::Rerun { id } => printer.show(&http.rerun(&id).await?, |new| {
            say!("{}: {}", or_dash(new.invocation_id.as_ref()), new.status)
        }),
        Action::Cancel { id } => {
            printer.show(&http.cancel(&id).await?, |response| match response.status {
                status if status.is_final() => say!("{id}: {status}"),
                status => say!("{id}: still {status}, and will be cancelled"),
            })
        }
    }
}

fn row(call: &ExecutionSummary) -> [String; 6] {
    let id = call.invocation_id.clone();
    let tool = call.tool_id.clone();
    let attempts = call.attempts.to_string();
    [
        id,
        tool,
        call.status.to_string(),
        or_dash(call.error_code),
        attempts,
        format_time(call.created_at),
    ]
}

pub(super) fn print_execution(Execution { response, history }: &Execution, with_error: bool) {
    let waiting = history
        .waiting_for
        .as_ref()
        .map(|wait| format!(" in pool {}, waiting for: {wait}", history.pool));
    let waiting = waiting.unwrap_or_default();
    let cached = if response.cached {
        ", from the cache"
    } else {
        ""
    };
    say!(
        "{} {}: {}{waiting}{cached}\n",
        or_dash(response.tool_id.as_ref()),
        or_dash(response.tool_version.as_ref()),
        response.status
    );
    let moments = history.timeline.iter();
    let rows = moments.map(|moment| {
        [
            format_time(moment.at),
            moment.event.clone(),
            or_dash(moment.attempt),
            or_dash(moment.error_code),
        ]
    });
    print_table(["TIME", "EVENT", "ATTEMPT", "CODE"], rows);
    if !response.steps.is_empty() {
        say!("");
        let rows = response.steps.iter().map(|(name, step)| {
            [
                name.clone(),
                step.status.to_string(),
                or_dash(step.error_code),
                or_dash(step.invocation_id.as_ref()),
            ]
        });
        print_table(["STEP", "STATUS", "CODE", "ID"], rows);
    }
    if let Some(parameters) = &history.parameters {
        say!(
            "\nCalled with:\n{}",
            masking::escape_invisible(&pretty_json(parameters))
        );
    }
    for reason in &history.approval_reasons {
        say!("Approval needed: {reason}");
    }
    if with_error && let Some(error) = &response.error {
        say!("\n{error}");
    }
    if let Some(result) = &response.result {
        say!("\n{}", pretty_json(result));
    }
    for artifact in &response.artifacts {
        say!("{}", super::artifact::download_hint(artifact));
    }
    for notice in response.execution_metadata.notices() {
        say!("{notice}");
    }
    if let Some(now) = &history.progress {
        say!(
            "\n{}% {}",
            now.progress,
            now.message.as_deref().unwrap_or_default()
        );
    }
    let is_in_the_error = |log: &str| {
        response
            .error
            .as_ref()
            .is_some_and(|error| error.message.contains(log.trim()))
    };
    if let Some(log) = &history.log
        && !is_in_the_error(log)
    {
        say!("\nThe end of its log:\n{}", log.trim_end());
    }
}

//! `toolbus audit`: searches, exports and verifies the audit trail.

use std::io::Write;
use std::process::ExitCode;

use anyhow::Context;
use chrono::{DateTime, NaiveDate, NaiveTime, Utc};
use serde::Serialize;
use toolbus_cli_support::options::{ClientArgs, OperatorArgs};
use toolbus_cli_support::output::{Printer, exit_code, note, or_dash, print_table, say};
use toolbus_client::Http;
use toolbus_schemas::api::Page;
use toolbus_schemas::audit::SealedEntry;
use toolbus_schemas::excerpt;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    command: Option<Action>,
    #[command(flatten)]
    search: SearchArgs,
    /// Read the trail that belongs to no tenant, with the operator's key
    #[arg(long = "operator", global = true)]
    as_operator: bool,
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// List entries, newest first (the default)
    List,
    /// Print the trail as JSON Lines, oldest first
    Export {
        /// Start after this entry
        #[arg(long, value_name = "SEQ", default_value_t = 0)]
        after: u64,
    },
    /// Check that no entry is altered or missing
    Verify {
        /// A head from an earlier verification or export, which the trail must still hold
        #[arg(long, value_name = "SEQ:HASH")]
        head: Option<String>,
    },
}

#[derive(clap::Args, Serialize)]
#[command(next_help_heading = "Search")]
struct SearchArgs {
    /// Such as `call`, `call.approve` or `key.create`
    #[arg(long, global = true)]
    action: Option<String>,
    /// A call's status, or `done`, `refused` or `unknown`
    #[arg(long, global = true)]
    outcome: Option<String>,
    /// An error code
    #[arg(long, global = true)]
    code: Option<String>,
    /// `operator`, `broker`, `key:ID` or `token:ID`
    #[arg(long, global = true)]
    actor: Option<String>,
    #[arg(long = "agent", global = true)]
    agent_did: Option<String>,
    #[arg(long = "user", global = true)]
    user_id: Option<String>,
    #[arg(long = "project", global = true)]
    project_id: Option<String>,
    /// The tool that was called, or the thing that was changed
    #[arg(long, visible_alias = "tool", global = true)]
    subject: Option<String>,
    #[arg(long = "id", global = true)]
    invocation_id: Option<String>,
    /// Text anywhere in an entry
    #[arg(long, global = true)]
    text: Option<String>,
    /// A day of UTC, or a time as 2030-01-31T08:00:00Z
    #[arg(long, global = true, value_parser = parse_day_or_time)]
    since: Option<DateTime<Utc>>,
    /// The end of the period, in the same form as --since. It is not included
    #[arg(long, global = true, value_parser = parse_day_or_time)]
    until: Option<DateTime<Utc>>,
    #[arg(long, global = true, default_value_t = 20)]
    limit: u32,
    /// Continue a list
    #[arg(long, global = true)]
    cursor: Option<String>,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = match args.as_operator {
        true => args.client.http_with(
            args.operator
                .key(&args.client)
                .context("TOOLBUS_ADMIN_KEY must be set")?,
        )?,
        false => args.client.http()?,
    };
    let has_filter = serde_json::json!(args.search)
        .as_object()
        .is_some_and(|fields| fields.values().any(|value| value.is_string()));
    anyhow::ensure!(
        !has_filter || matches!(args.command, None | Some(Action::List)),
        "only a list takes filters: a chain is exported and verified whole"
    );
    match args.command.unwrap_or(Action::List) {
        Action::List => printer.show(&first_nonempty_page(&http, args.search).await?, |page| {
            print_table(
                ["SEQ", "TIME", "ACTION", "SUBJECT", "OUTCOME", "WHO", "WHY"],
                page.items.iter().map(row),
            );
            if let Some(cursor) = &page.next_cursor {
                note!("For older entries, add: --cursor {cursor}");
            }
        }),
        Action::Export { after } => {
            let mut written = Ok(());
            let write = |piece: &[u8]| {
                written = std::io::stdout().write_all(piece);
                written.is_ok()
            };
            http.export_audit(after, write).await?;
            written
                .map(|()| ExitCode::SUCCESS)
                .context("the export is incomplete")
        }
        Action::Verify { head } => {
            let found = http.verify_audit(head.as_deref()).await?;
            if head
                .and_then(|head| head.split_once(':')?.0.parse::<i64>().ok())
                .is_some_and(|seq| seq <= found.retired)
            {
                toolbus_cli_support::output::note!(
                    "warning: that head has been retired, so it was not compared"
                );
            }
            printer.show(&found, |found| match &found.problem {
                Some(problem) => say!("FAIL: {problem}"),
                None => say!(
                    "ok: {} entries, each sealed within {} s, after {} that were retired\nhead: {}",
                    found.entries,
                    found.longest_wait_seconds + 1,
                    found.retired,
                    or_dash(found.head.as_ref())
                ),
            })?;
            Ok(exit_code(found.ok))
        }
    }
}

/// Follows the cursor past empty pages, which the coordinator returns for stretches of the trail
/// that hold no match.
async fn first_nonempty_page(
    http: &Http,
    mut search: SearchArgs,
) -> anyhow::Result<Page<SealedEntry>> {
    loop {
        let page = http.audit(&search).await?;
        if !page.items.is_empty() || page.next_cursor.is_none() {
            return Ok(page);
        }
        search.cursor = page.next_cursor;
    }
}

fn row(sealed: &SealedEntry) -> [String; 7] {
    let field = |names: &[&str]| {
        or_dash(
            names
                .iter()
                .find_map(|name| Some(excerpt(sealed.entry.get(*name)?.as_str()?, 60))),
        )
    };
    let [at, action, subject, outcome] =
        ["at", "action", "subject", "outcome"].map(|name| field(&[name]));
    [
        sealed.seq.to_string(),
        at,
        action,
        subject,
        outcome,
        field(&["agent_did", "actor"]),
        field(&["reason", "code"]),
    ]
}

fn parse_day_or_time(text: &str) -> chrono::ParseResult<DateTime<Utc>> {
    text.parse::<NaiveDate>()
        .map(|day| day.and_time(NaiveTime::MIN).and_utc())
        .or_else(|_| text.parse())
}

//! `toolbus status`, `events`, `explain` and `console`.

use std::process::ExitCode;

use serde_json::json;
use toolbus_cli_support::options::{ClientArgs, OperatorArgs};
use toolbus_cli_support::output::{
    Printer, exit_code, format_time, note, or_dash, print_table, say,
};
use toolbus_client::EventStreamItem;
use toolbus_schemas::api::{Execution, Overview};
use toolbus_schemas::limits::MIB;

#[derive(clap::Args)]
pub struct StatusArgs {
    /// How far back to count
    #[arg(long, default_value_t = 5)]
    minutes: u32,
    /// Count every tenant's calls, with the operator's key
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    client: ClientArgs,
}

/// Runs `toolbus status`. It exits non-zero if one of the coordinator's checks fails, a worker has
/// no sandbox, or calls wait in a pool that has no worker.
pub async fn status(args: StatusArgs, printer: Printer) -> anyhow::Result<ExitCode> {
    let operator_key = || {
        args.operator
            .key(&args.client)
            .ok_or_else(|| anyhow::anyhow!("--all needs TOOLBUS_ADMIN_KEY"))
    };
    let http = if args.all {
        args.client.http_with(operator_key()?)?
    } else {
        args.client.http()?
    };
    let readiness = http.readiness().await?;
    let failing = readiness.checks.iter().filter(|(_, state)| *state != "ok");
    let mut problems: Vec<_> = failing
        .map(|(check, state)| format!("{check}: {state}"))
        .collect();
    let overview = http
        .overview(args.minutes)
        .await
        .inspect_err(|_| problems.iter().for_each(|problem| note!("{problem}")))?;
    let stranded = overview
        .pools
        .iter()
        .filter(|load| load.workers == 0 && load.waiting > 0);
    problems.extend(stranded.map(|load| {
        format!(
            "calls wait in a pool with no worker: start `toolbus worker --pool {}`",
            load.pool
        )
    }));
    let breakers = if args.all {
        Vec::new()
    } else {
        http.breakers().await.unwrap_or_default()
    };
    let Overview {
        total,
        pools,
        workers,
        storage,
        ..
    } = &overview;
    let unfit = workers
        .iter()
        .filter_map(|worker| Some((&worker.id, worker.problem.as_ref()?)));
    problems.extend(
        unfit.map(|(id, problem)| format!("the worker {id} runs no sandboxed tool: {problem}")),
    );
    printer.show(
        &json!({"problems": problems, "total": total, "pools": pools, "workers": workers, "storage": storage, "breakers": breakers}),
        |_| {
for problem in &problems {
say!("PROBLEM: {problem}");
}
            let p50 = or_dash(total.p50_ms);
            let p95 = or_dash(total.p95_ms);
            say!(
                "Last {} min: {} calls, {} failed, {} from the cache; p50 {p50} ms, p95 {p95} ms\n",
                args.minutes,
                total.calls,
                total.failures,
                total.cached
            );
            let rows = pools.iter().map(|load| {
                let [workers, running, waiting, undecided] =
                    [load.workers, load.running, load.waiting, load.awaiting_approval].map(|count| count.to_string());
                [load.pool.clone(), workers, running, waiting, format!("{:.0} s", load.oldest_seconds), undecided]
            });
            print_table(["POOL", "WORKERS", "RUNNING", "WAITING", "OLDEST", "FOR APPROVAL"], rows);
            say!("");
            let rows = workers.iter().map(|each| {
                [
                    each.id.clone(),
                    each.pool.clone(),
                    format!("{}/{}", each.busy, each.slots),
                    or_dash(each.isolation.as_ref()),
                ]
            });
            print_table(["WORKER", "POOL", "BUSY", "ISOLATION"], rows);
            say!("");
            let rows = storage.iter().map(|each| {
                let [used, quota] = [each.used_bytes, each.quota_bytes].map(|bytes| bytes as f64 / MIB as f64);
                let full = format!("{:.0}%", each.fraction() * 100.0);
                [each.tenant_id.clone(), each.kind.to_string(), format!("{used:.1} MB"), format!("{quota} MB"), full]
            });
            print_table(["TENANT", "STORAGE", "USED", "QUOTA", "FULL"], rows);
for breaker in &breakers {
say!("The breaker {} is {}.", breaker.name, breaker.state);
}
        },
    )?;
    Ok(exit_code(problems.is_empty()))
}

#[derive(clap::Args)]
pub struct EventsArgs {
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
pub async fn events(args: EventsArgs, printer: Printer) -> anyhow::Result<ExitCode> {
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
        let more = [
            data.error.as_ref().map(|error| error.code.to_string()),
            data.duration_ms.map(|ms| format!("{ms} ms")),
        ];
        let more = more.into_iter().flatten().collect::<Vec<_>>().join("  ");
        let line = if printer.json {
            json!(event).to_string()
        } else {
            format!(
                "{}  {kind:9}  {}  {}  {more}",
                format_time(event.time),
                data.tool_id,
                data.invocation_id
            )
        };
        if !toolbus_cli_support::output::write_line(&mut std::io::stdout(), line.trim_end()) {
            break;
        }
        shown += 1;
    }
    Ok(ExitCode::SUCCESS)
}

#[derive(clap::Args)]
pub struct ExplainArgs {
    /// The invocation's id
    id: String,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn explain(args: ExplainArgs, printer: Printer) -> anyhow::Result<ExitCode> {
    printer.show(
        &args.client.http()?.execution(&args.id).await?,
        |found @ Execution { history, .. }| {
            say!("{}", history.explanation.summary);
            if let Some(next) = &history.explanation.next {
                say!("{next}");
            }
            if let Some(trace) = &history.trace_id {
                say!("Its trace is {trace}.");
            }
            say!("");
            super::executions::print_execution(found, false);
        },
    )
}

#[derive(clap::Args)]
pub struct ConsoleArgs {
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn console(args: ConsoleArgs, printer: Printer) -> anyhow::Result<ExitCode> {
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

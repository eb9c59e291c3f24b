//! `toolbus status`: shows recent calls, the backlog, the workers and any problems.

use std::process::ExitCode;

use serde_json::json;
use toolbus_cli_support::options::{ClientArgs, OperatorArgs};
use toolbus_cli_support::output::{Printer, exit_code, note, or_dash, print_table, say};
use toolbus_schemas::api::Overview;
use toolbus_schemas::limits::MIB;

#[derive(clap::Args)]
pub struct Args {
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
pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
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
    let overview = http.overview(args.minutes).await.inspect_err(|_| {
        for problem in &problems {
            note!("{problem}");
        }
    })?;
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
    let without_sandbox = workers
        .iter()
        .filter_map(|worker| Some((&worker.id, worker.problem.as_ref()?)));
    problems.extend(
        without_sandbox
            .map(|(id, problem)| format!("the worker {id} runs no sandboxed tool: {problem}")),
    );
    let report = json!({
        "problems": problems,
        "total": total,
        "pools": pools,
        "workers": workers,
        "storage": storage,
        "breakers": breakers,
    });
    printer.show(&report, |_| {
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
        print_pools(&overview);
        say!("");
        print_workers(&overview);
        say!("");
        print_storage(&overview);
        for breaker in &breakers {
            say!("The breaker {} is {}.", breaker.name, breaker.state);
        }
    })?;
    Ok(exit_code(problems.is_empty()))
}

fn print_pools(overview: &Overview) {
    let rows = overview.pools.iter().map(|load| {
        let [workers, running, waiting, awaiting_approval] = [
            load.workers,
            load.running,
            load.waiting,
            load.awaiting_approval,
        ]
        .map(|count| count.to_string());
        [
            load.pool.clone(),
            workers,
            running,
            waiting,
            format!("{:.0} s", load.oldest_seconds),
            awaiting_approval,
        ]
    });
    print_table(
        [
            "POOL",
            "WORKERS",
            "RUNNING",
            "WAITING",
            "OLDEST",
            "FOR APPROVAL",
        ],
        rows,
    );
}

fn print_workers(overview: &Overview) {
    let rows = overview.workers.iter().map(|each| {
        [
            each.id.clone(),
            each.pool.clone(),
            format!("{}/{}", each.busy, each.slots),
            or_dash(each.isolation.as_ref()),
        ]
    });
    print_table(["WORKER", "POOL", "BUSY", "ISOLATION"], rows);
}

fn print_storage(overview: &Overview) {
    let rows = overview.storage.iter().map(|each| {
        let [used, quota] =
            [each.used_bytes, each.quota_bytes].map(|bytes| bytes as f64 / MIB as f64);
        let full = format!("{:.0}%", each.fraction() * 100.0);
        [
            each.tenant_id.clone(),
            each.kind.to_string(),
            format!("{used:.1} MB"),
            format!("{quota} MB"),
            full,
        ]
    });
    print_table(["TENANT", "STORAGE", "USED", "QUOTA", "FULL"], rows);
}

//! `toolbus bench sandbox`: end-to-end calls of sandboxed tools, compared with bubblewrap alone and
//! with a cold start of Python.

use std::process::{Command, ExitCode};
use std::time::Instant;

use anyhow::{Context, ensure};
use serde_json::{Value, json};
use toolbus_cli_support::output::{Printer, note, print_table, say};
use toolbus_infra::Endpoints;

use super::load_generator::{BenchTool, LoadGenerator};
use super::{Args, column_medians};
use crate::tools::register_tool;

const DEFAULT_CALLS: u32 = 2000;
const PYTHON_CALLS: u32 = 30;
const BWRAP_ARGUMENTS: [&str; 9] = [
    "--unshare-all",
    "--ro-bind",
    "/",
    "/",
    "--proc",
    "/proc",
    "--dev",
    "/dev",
    "true",
];
const BWRAP_CONCURRENCY_PER_CORE: u32 = 2;
const NUMPY_SCRIPT: &str = "import json, sys, numpy
def run(parameters): return {'n': int(numpy.array([parameters['n']]).sum())}
if __name__ == '__main__': print(json.dumps(run(json.load(sys.stdin)), separators=',:'))
";

pub(super) async fn run(
    args: &Args,
    endpoints: &Endpoints,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let has_bwrap = run_bwrap()
        .inspect_err(|error| note!("warning: {error:#}"))
        .is_ok();
    let [nothing, warm, cold] = register_tools(args).await?;
    let generator = LoadGenerator::new(
        endpoints,
        endpoints.topology.clone(),
        &args.system.client.key()?,
    )
    .await?;
    for tool in [nothing, warm, cold] {
        generator.measure(tool, 8, 8).await?;
    }
    let calls = args.calls.unwrap_or(DEFAULT_CALLS);
    let mut rounds = Vec::new();
    for number in 1..=args.rounds {
        let round = [
            generator
                .measure(nothing, calls, args.in_flight)
                .await?
                .calls_per_second,
            if has_bwrap {
                tokio::task::block_in_place(|| bwrap_runs_per_second(calls))?
            } else {
                f64::NAN
            },
            generator
                .measure(warm, calls.min(PYTHON_CALLS), 1)
                .await?
                .p50_ms,
            generator
                .measure(cold, calls.min(PYTHON_CALLS), 1)
                .await?
                .p50_ms,
        ];
        note!("round {number}: {round:.1?}");
        rounds.push(round);
    }
    let [ours, bwrap, warm_ms, process_ms] = column_medians(&rounds);
    let report = json!({
        "true_per_second": ours,
        "bwrap_per_second": bwrap,
        "warm_ms": warm_ms,
        "process_ms": process_ms,
    });
    printer.show(&report, |_| {
        let rows = [
            ("calls of a sandboxed `true`", format!("{ours:.0} a second")),
            (
                "bwrap --unshare-all alone",
                if has_bwrap {
                    format!("{bwrap:.0} a second")
                } else {
                    "-".to_owned()
                },
            ),
            ("numpy as a `python` tool", format!("{warm_ms:.1} ms")),
            ("numpy as a `process` tool", format!("{process_ms:.1} ms")),
        ];
        print_table(
            ["", "MEDIAN"],
            rows.map(|(name, figure)| [name.to_owned(), figure]),
        );
        say!(
            "\nA warm start answers {:.1} times as fast.",
            process_ms / warm_ms
        );
    })
}

async fn register_tools(args: &Args) -> anyhow::Result<[BenchTool; 3]> {
    let with_numpy = |mut run: Value| {
        run["files"] = json!({"main.py": NUMPY_SCRIPT});
        run["packages"] = json!(["python=3.12", "numpy"]);
        run
    };
    let tools = [
        (
            "bench_true",
            json!({"kind": "process", "command": ["true"]}),
        ),
        (
            "bench_numpy_warm",
            with_numpy(json!({"kind": "python", "handler": "main.py:run"})),
        ),
        (
            "bench_numpy_process",
            with_numpy(json!({"kind": "process", "command": ["python3", "main.py"]})),
        ),
    ];
    let http = args.system.client.http()?;
    for (tool_id, run) in &tools {
        register_tool(&http, tool_id, json!({"side_effects": "pure", "run": run})).await?;
    }
    Ok(tools.map(|(tool_id, run)| BenchTool {
        tool_id,
        echoes: run.get("files").is_some(),
    }))
}

fn run_bwrap() -> anyhow::Result<()> {
    let status = Command::new("bwrap")
        .args(BWRAP_ARGUMENTS)
        .status()
        .context("bubblewrap is not installed")?;
    ensure!(status.success(), "bwrap does not work here");
    Ok(())
}

fn bwrap_runs_per_second(runs: u32) -> anyhow::Result<f64> {
    let concurrency =
        std::thread::available_parallelism()?.get() as u32 * BWRAP_CONCURRENCY_PER_CORE;
    let each = runs.div_ceil(concurrency);
    let began = Instant::now();
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..concurrency)
            .map(|_| scope.spawn(|| (0..each).try_for_each(|_| run_bwrap())))
            .collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().ok().context("a thread failed")?)
    })?;
    Ok(f64::from(each * concurrency) / began.elapsed().as_secs_f64())
}

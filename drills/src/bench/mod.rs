//! `toolbus bench`: the arguments of every suite, and the default one, which sends `echo` through a
//! running system and the same load through a bare relay on the same broker.

#[cfg(target_os = "linux")]
mod fleet;
mod governed;
mod history;
mod load_generator;
mod mcp;
mod real_tools;
mod relay;
mod sandbox;
mod scale;
mod scripts;
mod search;
mod workflow;

use std::process::ExitCode;

use anyhow::Context;
use clap::value_parser;
use futures::future::LocalBoxFuture;
use serde_json::json;
use toolbus_cli_support::options::{DirectAccessArgs, OperatorArgs};
use toolbus_cli_support::output::{Printer, note, percentile, print_table, say};
use toolbus_client::Topology;
use toolbus_infra::Endpoints;

use self::governed::GovernedProject;
use self::load_generator::{BenchTool, LoadGenerator, Measurement};
use self::relay::Relay;

const ECHO_TOOL: BenchTool = BenchTool {
    tool_id: "echo",
    echoes: true,
};
const DEFAULT_CALLS: u32 = 20_000;
const SEQUENTIAL_CALLS: u32 = 200;
const WARM_UP_CALLS: u32 = 4000;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, default_value_t = Suite::Echo)]
    suite: Suite,
    /// Calls in each round [default: 20000, 2000 for `sandbox`, 200 for `mcp`]. For `scale` and
    /// `tenfold`, the executions to store [default: 1000000]
    #[arg(long, value_parser = value_parser!(u32).range(1..=10_000_000))]
    calls: Option<u32>,
    /// Calls that are unanswered at any moment
    #[arg(long, default_value_t = 512, value_parser = value_parser!(u32).range(1..=65_536))]
    in_flight: u32,
    /// Rounds of each, in turn. The figures are those of the median round
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u8).range(1..))]
    rounds: u8,
    #[command(flatten)]
    set: search::LabelledSetArgs,
    /// For `scale` and `tenfold`: the tools to register
    #[arg(long, default_value_t = 20_000, value_parser = value_parser!(u32).range(10..=1_000_000))]
    catalogue: u32,
    /// For `api`: the URL to post to, which must answer with success [default: a server of this
    /// command's own]
    #[arg(long)]
    post_to: Option<String>,
    /// For `soak`: how long it runs
    #[arg(long, default_value_t = 30)]
    minutes: u16,
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    system: DirectAccessArgs,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Suite {
    /// `echo` beside a bare relay
    Echo,
    /// The same in a project with a rate limit and a quota, under a policy. It makes both as
    /// `bench`, and removes them
    Governed,
    /// An unrepeatable POST to an API, over the bus and over HTTP. It registers `bench_post`
    Api,
    /// A resident Python function that returns its parameters. It registers `bench_resident`
    Resident,
    /// Sandboxed tools beside bubblewrap, and a warm Python beside a cold one. It registers three
    /// `bench_*` tools
    Sandbox,
    /// One call at a time to a stdio MCP server, beside a direct call and the relay. It registers
    /// `bench`, and removes it
    Mcp,
    /// A chain of 40 `echo` steps beside 40 single calls, and a `for_each` over 1,000 and 10,000
    /// items
    Workflow,
    /// A script that calls `echo` 40 times beside 40 single calls, and replays of 100 and 1,000
    /// calls. It makes a tenant, and leaves it
    Scripts,
    /// Recall on a labelled set, cold and after its usage has been replayed as calls. It makes a
    /// tenant, and leaves it
    Search,
    /// Search, recommendations and lists with a large catalogue and history. It makes a tenant, and
    /// leaves it
    Scale,
    /// Memory and CPU at rest and for each call, 1 to 8 workers, and 5,000 calls in flight. It
    /// starts a private stack
    #[cfg(target_os = "linux")]
    Fleet,
    /// `echo` before and after a large catalogue and history, and 1,000 tenants with a backlog. It
    /// starts a private stack
    #[cfg(target_os = "linux")]
    Tenfold,
    /// Disk for each call, with and without retention, and the rate while a snapshot is open. It
    /// starts a private stack
    #[cfg(target_os = "linux")]
    Record,
    /// Memory, descriptors, Redis keys and rate under mixed load. It starts a private stack
    #[cfg(target_os = "linux")]
    Soak,
    /// One tenant's worst inputs while another calls `echo`, and valid work at two sizes. It starts
    /// a private stack
    #[cfg(target_os = "linux")]
    Abuse,
}

impl Args {
    /// Creates a tenant, and returns its id and an admin key.
    async fn create_tenant(&self) -> anyhow::Result<(String, String)> {
        let client = &self.system.client;
        let tenant_id = format!("bench-{:08x}", fastrand::u32(..));
        let operator = client.http_with(
            self.operator
                .key(client)
                .context("this suite needs TOOLBUS_ADMIN_KEY")?,
        )?;
        let key = operator
            .create_key(&serde_json::from_value(
                json!({"tenant_id": tenant_id, "role": "admin"}),
            )?)
            .await?;
        note!("in the new tenant {tenant_id}");
        Ok((tenant_id, key.key.context("the coordinator gave no key")?))
    }
}

/// Runs `toolbus bench`. The future is boxed so that its code is generated in this crate, which
/// builds in parallel with others, and not in the root crate, which builds alone.
pub fn run(args: Args, printer: Printer) -> LocalBoxFuture<'static, anyhow::Result<ExitCode>> {
    Box::pin(run_suite(args, printer))
}

async fn run_suite(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let endpoints = || args.system.endpoints();
    match args.suite {
        Suite::Echo | Suite::Governed => run_echo_suite(&args, &endpoints()?, printer).await,
        Suite::Api | Suite::Resident => real_tools::run(&args, &endpoints()?, printer).await,
        Suite::Sandbox => sandbox::run(&args, &endpoints()?, printer).await,
        Suite::Mcp => mcp::run(&args, &endpoints()?, printer).await,
        Suite::Workflow => workflow::run(&args, &endpoints()?, printer).await,
        Suite::Scripts => scripts::run(&args, &endpoints()?, printer).await,
        Suite::Search => search::run(&args, printer).await,
        Suite::Scale => scale::run(&args, printer).await,
        #[cfg(target_os = "linux")]
        Suite::Fleet | Suite::Tenfold | Suite::Record | Suite::Soak | Suite::Abuse => {
            fleet::run(&args, printer).await
        }
    }
}

async fn run_echo_suite(
    args: &Args,
    endpoints: &Endpoints,
    printer: Printer,
) -> anyhow::Result<ExitCode> {
    let key = args.system.client.key()?;
    let calls = args.calls.unwrap_or(DEFAULT_CALLS);
    let relay = Relay::start(endpoints)
        .await
        .context("cannot start the relay")?;
    let mut governed = None;
    let measure = async {
        if args.suite == Suite::Governed {
            governed = Some(GovernedProject::set_up(args.system.client.http()?).await?);
        }
        let key = governed.as_ref().map_or(&key, |governed| &governed.key);
        compare_with_relay(args, calls, endpoints, key, relay.topology.clone()).await
    };
    let measured = tokio::select! {
        measured = measure => measured,
        _ = tokio::signal::ctrl_c() => Err(anyhow::anyhow!("interrupted")),
    };
    relay.remove().await?;
    if let Some(governed) = governed {
        governed.remove().await?;
    }
    let [toolbus, relay] = measured?;
    let share = toolbus.calls_per_second / relay.calls_per_second;
    let report = json!({
        "toolbus": toolbus,
        "relay": relay,
        "share_of_relay": share,
        "calls": calls,
        "in_flight": args.in_flight,
    });
    printer.show(&report, |_| {
        let row = |name: &str, figures: Measurement| {
            let [p50, p99, alone] =
                [figures.p50_ms, figures.p99_ms, figures.alone_ms].map(|ms| format!("{ms:.1} ms"));
            [
                name.to_owned(),
                format!("{:.0}", figures.calls_per_second),
                p50,
                p99,
                alone,
            ]
        };
        print_table(
            ["", "CALLS/S", "P50", "P99", "ONE CALL ALONE"],
            [row("toolbus echo", toolbus), row("bare relay", relay)],
        );
        say!(
            "\ntoolbus has {:.0}% of the relay's rate, with {} calls in flight.",
            share * 100.0,
            args.in_flight
        );
    })
}

async fn compare_with_relay(
    args: &Args,
    calls: u32,
    endpoints: &Endpoints,
    key: &str,
    relay: Topology,
) -> anyhow::Result<[Measurement; 2]> {
    let generators = [
        LoadGenerator::new(endpoints, endpoints.topology.clone(), key).await?,
        LoadGenerator::new(endpoints, relay, key).await?,
    ];
    let mut rounds = [Vec::new(), Vec::new()];
    for generator in &generators {
        generator.measure(ECHO_TOOL, 1, 1).await?;
        generator
            .measure(ECHO_TOOL, calls.min(WARM_UP_CALLS), args.in_flight)
            .await?;
    }
    for round in 1..=args.rounds {
        for (generator, rounds) in generators.iter().zip(&mut rounds) {
            let alone_ms = generator
                .measure(ECHO_TOOL, calls.min(SEQUENTIAL_CALLS), 1)
                .await?
                .p50_ms;
            rounds.push(Measurement {
                alone_ms,
                ..generator.measure(ECHO_TOOL, calls, args.in_flight).await?
            });
        }
        let [toolbus, relay] = rounds
            .each_ref()
            .map(|rounds| rounds[usize::from(round) - 1].calls_per_second);
        note!("round {round}: toolbus {toolbus:.0} calls/s, relay {relay:.0} calls/s");
    }
    Ok(rounds.map(|mut rounds| {
        rounds.sort_by(|a, b| a.calls_per_second.total_cmp(&b.calls_per_second));
        rounds[(rounds.len() - 1) / 2]
    }))
}

/// Returns the median of each column, where each round is a row.
fn column_medians<const N: usize>(rounds: &[[f64; N]]) -> [f64; N] {
    std::array::from_fn(|column| {
        let mut values: Vec<_> = rounds.iter().map(|round| round[column]).collect();
        values.sort_by(f64::total_cmp);
        percentile(&values, 50)
    })
}

//! `toolbus chaos`: drills on a private stack, judged from outside by what callers and tools saw.

mod approvals;
mod faults;
mod faults_drill;
mod flood;
mod judge;
mod processes;
mod response_recorder;
mod script_judge;
mod script_kinds;
mod stack;
mod takeover;
mod workload;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::ensure;
use clap::value_parser;
use futures::future::LocalBoxFuture;
use toolbus_cli_support::options::parse_seconds;
use toolbus_cli_support::output::Printer;

const DEFAULT_CALLS: u32 = 10_000;
const DEFAULT_WAITING_SCRIPTS: u32 = 1000;

#[derive(clap::Args)]
pub struct Args {
    #[arg(value_enum, default_value_t = Drill::Faults)]
    drill: Drill,
    /// The calls to send: in all for `faults`, which adds scripts to them, and in each tenant's
    /// flood for `flood` [default: 10000]. For `approvals`, the scripts [default: 1000]
    #[arg(long, value_parser = value_parser!(u32).range(1..=1_000_000))]
    calls: Option<u32>,
    /// The faults to inject
    #[arg(long, default_value_t = 12, value_parser = value_parser!(u32).range(0..=1000))]
    faults: u32,
    /// The same seed gives the same calls and the same faults
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// The lease of the stack's workers
    #[arg(long, default_value = "5", value_parser = parse_seconds::<1>)]
    lease_seconds: Duration,
    /// Run RabbitMQ as three nodes behind a balancer. A node that is killed stays down until the
    /// next is
    #[arg(long)]
    cluster: bool,
    /// Keep the stack's data and logs in this new folder
    #[arg(long, value_name = "FOLDER")]
    keep: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Drill {
    /// Kill, freeze and cut everything under load, and count broken promises
    Faults,
    /// Flood a pool from one tenant, and time another's calls
    Flood,
    /// Kill a worker, and time its calls' start on another
    Takeover,
    /// Restart everything while scripts wait for approval, then approve them and see them finish
    Approvals,
}

impl Args {
    fn calls(&self) -> u32 {
        self.calls.unwrap_or(match self.drill {
            Drill::Faults | Drill::Flood | Drill::Takeover => DEFAULT_CALLS,
            Drill::Approvals => DEFAULT_WAITING_SCRIPTS,
        })
    }
}

/// Runs `toolbus chaos`. The future is boxed so that its code is generated in this crate, which
/// builds in parallel with others, and not in the root crate, which builds alone.
pub fn run(args: Args, printer: Printer) -> LocalBoxFuture<'static, anyhow::Result<ExitCode>> {
    Box::pin(run_drill(args, printer))
}

async fn run_drill(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    ensure!(
        !(args.cluster && args.drill == Drill::Approvals),
        "`approvals` restarts a single broker, so leave out --cluster"
    );
    let mut stack = stack::Stack::start(&args).await?;
    let outcome = match args.drill {
        Drill::Faults => faults_drill::run(&mut stack, &args, printer).await,
        Drill::Flood => flood::run(&stack, &args, printer).await,
        Drill::Takeover => takeover::run(&mut stack, &args, printer).await,
        Drill::Approvals => approvals::run(&mut stack, &args, printer).await,
    };
    tokio::task::block_in_place(|| drop(stack));
    outcome
}

//! `toolbus cache`: shows or clears the result cache.

use std::process::ExitCode;

use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, say};
use toolbus_schemas::api::CacheStats;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show the size and the hit rate of the tenant's cache
    Stats,
    /// Forget a tool's cached results
    Clear { tool: String },
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    match args.action {
        Action::Stats => printer.show(&http.cache_stats().await?, print_stats),
        Action::Clear { tool } => printer.show(&http.clear_cache(&tool).await?, |cleared| {
            say!("removed {} results", cleared.removed)
        }),
    }
}

fn print_stats(stats: &CacheStats) {
    let CacheStats { hits, misses, .. } = *stats;
    let rate = 100.0 * hits as f64 / (hits + misses).max(1) as f64;
    say!("{} results in {} bytes", stats.entries, stats.bytes);
    say!("{hits} hits and {misses} misses ({rate:.0}% hit)");
    say!("{} evicted for room", stats.evictions);
}

//! The `toolbus` command. It parses arguments, connects the other crates and prints results, and
//! holds no business rules.

mod allocator;
mod cli;
mod commands;
mod embedded;
mod python;
mod settings;
#[cfg(all(test, target_os = "linux"))]
mod surface;
mod tool_source;

use std::process::ExitCode;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use toolbus_cli_support::output;
use toolbus_infra::load::USABLE_CORES;

/// A debug build needs more than the usual 2 MiB to poll a call through `/mcp`.
const THREAD_STACK_BYTES: usize = 8 << 20;
/// Threads are joined at exit, since glibc can crash when it detaches one that is just ending. The
/// wait is short because a thread may be blocked for good, as on stdin.
const THREAD_JOIN_TIMEOUT: Duration = Duration::from_millis(250);
const OPEN_FILE_LIMIT: u64 = 1 << 16;

fn main() -> ExitCode {
    allocator::shorten_purge_delay();
    toolbus_budget::evaluator::run_if_evaluator_process();
    // These two fork, so they must run before any thread exists.
    toolbus_sandbox_runner::run_if_asked();
    #[cfg(target_os = "linux")]
    toolbus_devstack::run_if_asked();

    raise_open_file_limit();
    let cli = cli::Cli::parse_or_exit();
    settings::warn_of_unknown_variables();
    let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    let printer = output::Printer { json: cli.json };
    let runtime = tokio::runtime::Builder::new_multi_thread()
        .worker_threads(runtime_threads(&cli.command))
        .enable_all()
        .thread_stack_size(THREAD_STACK_BYTES)
        .build();
    let outcome = runtime.map_err(anyhow::Error::from).and_then(|runtime| {
        let outcome = runtime.block_on(commands::run(cli.command, printer));
        runtime.shutdown_timeout(THREAD_JOIN_TIMEOUT);
        outcome
    });
    outcome.unwrap_or_else(|error| printer.show_error(&error))
}

/// A worker shares its cores with its tools, and a benchmark with the system that it measures. With
/// a thread on each core, a worker spends a tenth of its time on waking threads and passing tasks
/// between them.
fn runtime_threads(command: &cli::Command) -> usize {
    match command {
        cli::Command::Worker(_) | cli::Command::Bench(_) => USABLE_CORES.div_ceil(2),
        _ => *USABLE_CORES,
    }
}

/// Each call in flight holds a socket or two, and the usual soft limit is 1,024.
fn raise_open_file_limit() {
    let Rlimit { current, maximum } = getrlimit(Resource::Nofile);
    let wanted = maximum.unwrap_or(u64::MAX).min(OPEN_FILE_LIMIT);
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit {
            current: current.map(|current| current.max(wanted)),
            maximum,
        },
    );
}

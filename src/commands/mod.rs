pub mod artifact;
pub mod bench;
pub mod cache;
#[cfg(target_os = "linux")]
pub mod chaos;
pub mod dead;
#[cfg(target_os = "linux")]
pub mod dev;
pub mod doctor;
pub mod executions;
pub mod invoke;
pub mod key;
pub mod serve;
pub mod tool;
mod tool_files;

use std::process::ExitCode;

use crate::cli::Command;
use crate::output::Printer;

pub async fn run(command: Command, printer: Printer) -> anyhow::Result<ExitCode> {
    match command {
        #[cfg(target_os = "linux")]
        Command::Dev(args) => dev::run(args).await,
        Command::Coordinator(args) => serve::coordinator(args).await,
        Command::Worker(args) => serve::worker(args).await,
        Command::Invoke(args) => invoke::run(args, printer).await,
        Command::Tool(args) => tool::run(args, printer).await,
        Command::Key(args) => key::run(args, printer).await,
        Command::Executions(args) => executions::run(args, printer).await,
        Command::Artifact(args) => artifact::run(args, printer).await,
        Command::Cache(args) => cache::run(args, printer).await,
        Command::Dead(args) => dead::run(args, printer).await,
        Command::Doctor(args) => doctor::run(args, printer).await,
        Command::Bench(args) => bench::run(args, printer).await,
        #[cfg(target_os = "linux")]
        Command::Chaos(args) => chaos::run(args, printer).await,
    }
}

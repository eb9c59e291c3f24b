//! One module for each command, and the dispatch to them.

pub mod approvals;
pub mod artifact;
pub mod audit;
pub mod cache;
pub mod connect;
pub mod console;
pub mod credential;
pub mod dead;
#[cfg(target_os = "linux")]
pub mod dev;
pub mod doctor;
pub mod events;
pub mod executions;
pub mod explain;
pub mod folder;
pub mod hook;
pub mod invoke;
pub mod issuer;
pub mod key;
pub mod master_key;
pub mod mcp;
pub mod policy;
pub mod project;
pub mod rollout;
pub mod serve;
pub mod status;
pub mod tenant;
pub mod token;
pub mod tool;
pub mod trigger;

use std::process::ExitCode;

use toolbus_cli_support::output::Printer;
use toolbus_drills::{bench, chaos};

use crate::cli::{Cli, Command};

pub async fn run(command: Command, printer: Printer) -> anyhow::Result<ExitCode> {
    match command {
        #[cfg(target_os = "linux")]
        Command::Dev(args) => dev::run(args).await,
        Command::Coordinator(args) => serve::coordinator(args).await,
        Command::Worker(args) => serve::worker(args).await,
        Command::Invoke(args) => invoke::run(args, printer).await,
        Command::Tool(args) => tool::run(args, printer).await,
        Command::Connect(args) => connect::run(args, printer).await,
        Command::Mcp(args) => mcp::run(args, printer).await,
        Command::Key(args) => key::run(args, printer).await,
        Command::Token(args) => token::run(args, printer).await,
        Command::Issuer(args) => issuer::run(args, printer).await,
        Command::Tenant(args) => tenant::run(args, printer).await,
        Command::Project(args) => project::run(args, printer).await,
        Command::Policy(args) => policy::run(args, printer).await,
        Command::Hook(args) => hook::run(args, printer).await,
        Command::Trigger(args) => trigger::run(args, printer).await,
        Command::Approvals(args) => approvals::run(args, printer).await,
        Command::Credential(args) => credential::run(args, printer).await,
        Command::Audit(args) => audit::run(args, printer).await,
        Command::MasterKey(args) => master_key::run(args, printer).await,
        Command::Executions(args) => executions::run(args, printer).await,
        Command::Artifact(args) => artifact::run(args, printer).await,
        Command::Cache(args) => cache::run(args, printer).await,
        Command::Dead(args) => dead::run(args, printer).await,
        Command::Status(args) => status::run(args, printer).await,
        Command::Events(args) => events::run(args, printer).await,
        Command::Explain(args) => explain::run(args, printer).await,
        Command::Console(args) => console::run(args, printer).await,
        Command::Apply(args) => folder::apply::run(args, printer).await,
        Command::Export(args) => folder::export::run(args, printer).await,
        Command::Rollout(args) => rollout::run(args, printer).await,
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(
                shell,
                &mut <Cli as clap::CommandFactory>::command(),
                "toolbus",
                &mut script,
            );
            toolbus_cli_support::output::say!("{}", String::from_utf8_lossy(&script));
            Ok(ExitCode::SUCCESS)
        }
        Command::Doctor(args) => doctor::run(args, printer).await,
        Command::Bench(args) => bench::run(args, printer).await,
        #[cfg(target_os = "linux")]
        Command::Chaos(args) => chaos::run(args, printer).await,
    }
}

//! The list of commands. Each command's arguments are defined beside its code.

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{Parser, Subcommand};
use toolbus_drills::bench;

use crate::commands::{
    approvals, artifact, audit, cache, connect, console, credential, dead, doctor, events,
    executions, explain, folder, hook, invoke, issuer, key, master_key, mcp, policy, project,
    rollout, serve, status, tenant, token, tool, trigger,
};

/// The tool-execution layer for AI agents
#[derive(Parser)]
#[command(name = "toolbus", version)]
pub struct Cli {
    /// Print JSON and not text
    #[arg(long, global = true)]
    pub json: bool,
    #[command(subcommand)]
    pub command: Command,
}

impl Cli {
    /// Parses the command line, or prints a usage error and exits.
    pub fn parse_or_exit() -> Self {
        Self::try_parse().unwrap_or_else(|mut error| {
            if error.kind() == ErrorKind::UnknownArgument
                && std::env::args_os()
                    .nth(1)
                    .is_some_and(|word| word == "invoke")
            {
                let tip = "a tool's parameters are written name=value, with no dashes".into();
                error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip]));
            }
            error.exit()
        })
    }
}

#[derive(Subcommand)]
pub enum Command {
    /// Install and start private services, a coordinator and workers
    #[cfg(target_os = "linux")]
    Dev(crate::commands::dev::Args),
    /// Admit and dispatch calls from the bus and HTTP
    Coordinator(serve::CoordinatorArgs),
    /// Run tools
    Worker(serve::WorkerArgs),
    /// Call a tool and print its result
    Invoke(invoke::Args),
    /// Make, test, register, find and retire tools
    Tool(tool::Args),
    /// Print a link that signs in to the console
    Console(console::Args),
    /// Show recent calls, the backlog and the workers
    Status(status::Args),
    /// Follow the lifecycle events
    Events(events::Args),
    /// Say why a call waits, failed or was refused
    Explain(explain::Args),
    /// Make tools, projects, policies, hooks and triggers match a folder
    Apply(folder::apply::Args),
    /// Write tools, projects, policies, hooks and triggers to a folder
    Export(folder::export::Args),
    /// Give a new version to some callers first, or go back to the one before
    Rollout(rollout::Args),
    /// Register the tools of GitHub, Jira, Slack or Confluence, with a token or OAuth
    Connect(connect::Args),
    /// Register MCP servers as tools, or serve every tool to an MCP client
    Mcp(mcp::Args),
    /// Make, list and revoke keys
    Key(key::Args),
    /// Mint and revoke capability tokens
    Token(token::Args),
    /// Say whose capability tokens the tenant accepts
    Issuer(issuer::Args),
    /// Show or change the tenant's settings
    Tenant(tenant::Args),
    /// Manage projects: their tools, members, limits and usage
    Project(project::Args),
    /// Store and test Rego policies
    Policy(policy::Args),
    /// Have a tool judge the calls of other tools, before or after they run
    Hook(hook::Args),
    /// Call a tool on a schedule or on an event
    Trigger(trigger::Args),
    /// List, approve and reject the calls that wait for a decision
    Approvals(approvals::Args),
    /// Store the secrets that tools use
    Credential(credential::Args),
    /// Search, export and verify the audit trail
    Audit(audit::Args),
    /// Replace the master key without downtime
    MasterKey(master_key::Args),
    /// List, show and cancel calls
    #[command(alias = "execution")]
    Executions(executions::Args),
    /// Upload and fetch the files that tools take and make
    #[command(alias = "artifacts")]
    Artifact(artifact::Args),
    /// Show or clear the result cache
    Cache(cache::Args),
    /// List, inspect and replay messages that could not be handled
    Dead(dead::Args),
    /// Check the services and the sandbox, and name each remedy
    Doctor(doctor::Args),
    /// Print a script of completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Measure a running system beside a bare relay, or beside bubblewrap
    Bench(bench::Args),
    /// Break a private stack under load, and count broken promises
    #[cfg(target_os = "linux")]
    Chaos(toolbus_drills::chaos::Args),
}

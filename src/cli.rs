//! The commands. Each keeps its arguments beside its code.

use clap::{Parser, Subcommand};

use crate::commands::{
    approvals, artifact, audit, bench, cache, connect, credential, dead, doctor, executions, invoke, issuer, key,
    master_key, mcp, policy, project, serve, tenant, token, tool,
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
    /// Make, test, register, list and retire tools
    Tool(tool::Args),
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
    /// Measure a running system beside a bare relay, or beside bubblewrap
    Bench(bench::Args),
    /// Break a private stack under load, and count broken promises
    #[cfg(target_os = "linux")]
    Chaos(crate::commands::chaos::Args),
}

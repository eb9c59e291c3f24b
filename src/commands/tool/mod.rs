//! `toolbus tool`.

mod add;
mod discovery;
mod import;
mod init;
mod test;
mod test_credentials;
mod watch;

use std::process::ExitCode;

use anyhow::Context;
use serde_json::json;
use toolbus_cli_support::options::{ClientArgs, OperatorArgs};
use toolbus_cli_support::output::{Printer, pretty_json, print_table, say};
use toolbus_client::Http;
use toolbus_schemas::excerpt;
use toolbus_schemas::version::ToolStatus;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    /// Act on the tools that every tenant has, with the operator's key
    #[arg(long, global = true)]
    shared: bool,
    #[command(flatten)]
    operator: OperatorArgs,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Make a project with a working tool in it, or write the manifest for a Python function
    Init(init::Args),
    /// Run tools' examples in the sandbox, with no services
    Test(Box<test::Args>),
    /// Register the tools of a project, a Python file or a manifest, or of a folder of those
    Add(add::Args),
    /// Write manifests from an API's description, and register them
    #[command(subcommand)]
    Import(Box<import::Source>),
    /// List the tools
    List,
    #[command(flatten)]
    Find(discovery::Action),
    /// Print a tool's manifest and versions
    Show(ToolSelector),
    /// Keep it running, but prefer any other version that a range allows
    Deprecate(ToolSelector),
    /// Refuse its calls, including those that are waiting
    Disable(ToolSelector),
    /// Undo `deprecate` or `disable`
    Enable(ToolSelector),
    /// Refuse its calls for good, and delete its files
    Remove(ToolSelector),
}

#[derive(clap::Args)]
struct ToolSelector {
    /// NAME for the whole tool, or NAME@VERSION
    tool: String,
}

impl ToolSelector {
    fn id_and_version(&self) -> (&str, Option<&str>) {
        self.tool
            .split_once('@')
            .map_or((&self.tool, None), |(id, version)| (id, Some(version)))
    }
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = || match args.shared {
        true => args.client.http_with(
            args.operator
                .key(&args.client)
                .context("--shared needs TOOLBUS_ADMIN_KEY")?,
        ),
        false => args.client.http(),
    };
    let (selector, status) = match &args.action {
        Action::Init(args) => return init::run(args, printer).await,
        Action::Test(args) => return test::run(args, printer).await,
        Action::Add(args) if args.watch => return watch::run(&http()?, args, printer).await,
        Action::Add(args) => return add::run(&http()?, args, printer).await,
        Action::Import(source) => return import::run(source, http, printer).await,
        Action::List => return list(&http()?, printer).await,
        Action::Find(action) => return discovery::run(action, &http()?, printer).await,
        Action::Show(selector) => {
            let (tool_id, version) = selector.id_and_version();
            return printer.show(&http()?.tool(tool_id, version).await?, |tool| {
                say!("{}", pretty_json(tool))
            });
        }
        Action::Deprecate(selector) => (selector, ToolStatus::Deprecated),
        Action::Disable(selector) => (selector, ToolStatus::Disabled),
        Action::Enable(selector) => (selector, ToolStatus::Active),
        Action::Remove(selector) => (selector, ToolStatus::Removed),
    };
    let (tool_id, version) = selector.id_and_version();
    printer.show(
        &http()?.set_tool_status(tool_id, version, status).await?,
        |changed| {
            for each in &changed.versions {
                say!("{} {} is {}", changed.tool_id, each.version, each.status);
            }
        },
    )
}

async fn list(http: &Http, printer: Printer) -> anyhow::Result<ExitCode> {
    let tools = http.tools().await?;
    printer.show(&json!({"items": tools, "next_cursor": null}), |_| {
        let rows = tools.iter().map(|tool| {
            let description = excerpt(tool.description.trim(), 70).into_owned();
            [
                tool.tool_id.clone(),
                tool.version.to_string(),
                tool.status.to_string(),
                tool.kind.clone(),
                description,
            ]
        });
        print_table(["TOOL", "VERSION", "STATUS", "KIND", "DESCRIPTION"], rows);
    })
}

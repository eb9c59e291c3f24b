//! `toolbus tool`.

mod discovery;
mod import;
mod init;
mod test;

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::Context;
use serde_json::json;
use toolbus_cli_support::options::{ClientArgs, OperatorArgs};
use toolbus_cli_support::output::{Printer, exit_code, note, pretty_json, print_table, say};
use toolbus_client::{Error, Http};
use toolbus_schemas::api::Registered;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, excerpt};

use super::tool_files;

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
    /// Make a folder with a working tool in it, or write the manifest for a Python function
    Init {
        /// FOLDER, or FILE.py:FUNCTION. The tool is named after the folder
        target: PathBuf,
    },
    /// Run a manifest's examples in the sandbox, with no services
    Test(Box<test::Args>),
    /// Register a manifest, a tool's folder, or a folder of those
    Add {
        #[arg(required = true)]
        paths: Vec<PathBuf>,
    },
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
        Action::Init { target } => return init::run(target, printer).await,
        Action::Test(args) => return test::run(args, printer).await,
        Action::Add { paths } => return add(&http()?, paths, printer).await,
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

/// Registers every manifest under `paths`. A bad manifest is reported, and the others are still
/// registered.
async fn add(http: &Http, paths: &[PathBuf], printer: Printer) -> anyhow::Result<ExitCode> {
    let mut items = Vec::new();
    let mut errors = Vec::new();
    for source in paths
        .iter()
        .map(|path| tool_files::find_manifests(path))
        .collect::<Result<Vec<_>, _>>()?
        .concat()
    {
        match register(http, &source).await {
            Ok(registered) => items.push(registered),
            Err(error) if matches!(error.downcast_ref(), Some(Error::Http(_))) => {
                return Err(error);
            }
            Err(error) => {
                note!("error: {}: {error:#}", source.display());
                let detail = error.downcast_ref::<CallError>().map_or_else(
                    || json!({"message": format!("{error:#}")}),
                    |coded| json!(coded),
                );
                errors.push(json!({"path": source.to_string_lossy(), "error": detail}));
            }
        }
    }
    printer.show(&json!({"items": items, "errors": errors}), |_| {
        for Registered {
            tool_id,
            version,
            status,
            created,
        } in &items
        {
            if *created {
                say!("registered {tool_id} {version}")
            } else {
                say!("unchanged {tool_id} {version} ({status})")
            }
        }
    })?;
    Ok(exit_code(errors.is_empty()))
}

async fn register(http: &Http, source: &Path) -> anyhow::Result<Registered> {
    let manifest = tool_files::load_manifest(source)?;
    init::warn_of_drift(source, &manifest).await;
    http.register(&manifest).await.map_err(|error| match error {
        Error::Refused(refusal) => refusal.into(),
        other => other.into(),
    })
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

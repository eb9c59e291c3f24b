//! `toolbus tool add`.

use std::path::PathBuf;
use std::process::ExitCode;

use serde::Serialize;
use serde_json::{Value, json};
use toolbus_cli_support::output::{Printer, exit_code, note, say};
use toolbus_client::{Error, Http};
use toolbus_schemas::CallError;
use toolbus_schemas::api::{Bundle, Registered};

use crate::settings::RuntimeArgs;
use crate::tool_source::sandbox::LocalSandbox;
use crate::tool_source::{self, Source, describe, written};

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true)]
    pub paths: Vec<PathBuf>,
    /// Register each saved change as a draft, which lasts until the tool is registered again
    #[arg(long)]
    pub watch: bool,
    #[command(flatten)]
    pub runtime: RuntimeArgs,
}

#[derive(Default, Serialize)]
pub struct Report {
    pub items: Vec<Registered>,
    pub errors: Vec<Value>,
}

pub async fn run(http: &Http, args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let mut sandbox = LocalSandbox::new(args.runtime.config());
    let report = register_all(http, &mut sandbox, &find_all(args)?, false).await?;
    report.show(printer)?;
    Ok(exit_code(report.errors.is_empty()))
}

pub fn find_all(args: &Args) -> anyhow::Result<Vec<Source>> {
    let mut sources = Vec::new();
    for path in &args.paths {
        sources.extend(tool_source::find(path)?);
    }
    Ok(sources)
}

/// A bad manifest or project is reported, and the others are still registered.
pub async fn register_all(
    http: &Http,
    sandbox: &mut LocalSandbox,
    sources: &[Source],
    is_draft: bool,
) -> anyhow::Result<Report> {
    let mut report = Report::default();
    for source in sources {
        match register(http, sandbox, source, is_draft).await {
            Ok(registered) => report.items.extend(registered),
            Err(error) if matches!(error.downcast_ref(), Some(Error::Http(_))) => {
                return Err(error);
            }
            Err(error) => {
                let path = source.path().to_string_lossy();
                let coded = error.downcast_ref::<CallError>();
                match coded.filter(|coded| coded.details.contains_key("problems")) {
                    Some(located) => note!("error: {located}"),
                    None => note!("error: {path}: {error:#}"),
                }
                let detail = coded.map_or_else(
                    || json!({"message": format!("{error:#}")}),
                    |coded| json!(coded),
                );
                report.errors.push(json!({"path": path, "error": detail}));
            }
        }
    }
    Ok(report)
}

async fn register(
    http: &Http,
    sandbox: &mut LocalSandbox,
    source: &Source,
    is_draft: bool,
) -> anyhow::Result<Vec<Registered>> {
    let mut project = None;
    let registered = match source {
        Source::Manifest(path) => {
            let manifest = written::load_manifest(sandbox, path).await?;
            if is_draft {
                http.register_bundle(&Bundle {
                    draft: true,
                    ..Bundle::from(manifest)
                })
                .await
            } else {
                http.register(&manifest).await.map(|only| vec![only])
            }
        }
        Source::Project(source) => {
            let hosts = describe::stored_credential_hosts(http).await?;
            let project =
                project.insert(describe::describe_project(sandbox, source, &hosts).await?);
            project.bundle.draft = is_draft;
            http.register_bundle(&project.bundle).await
        }
    };
    registered.map_err(|error| match (error, project) {
        (Error::Refused(refusal), Some(project)) => project.locate(refusal).into(),
        (Error::Refused(refusal), None) => refusal.into(),
        (other, _) => other.into(),
    })
}

impl Report {
    pub fn show(&self, printer: Printer) -> anyhow::Result<ExitCode> {
        for item in &self.items {
            for warning in &item.warnings {
                note!("warning: {}: {warning}", item.tool_id);
            }
        }
        printer.show(self, |_| {
            for item in &self.items {
                let Registered {
                    tool_id,
                    version,
                    status,
                    ..
                } = item;
                if item.created {
                    say!("registered {tool_id} {version}")
                } else {
                    say!("unchanged {tool_id} {version} ({status})")
                }
            }
        })
    }
}

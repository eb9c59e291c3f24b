//! `toolbus tenant`: shows or changes the tenant's settings.

use std::process::ExitCode;

use serde_json::json;
use toolbus_cli_support::options::ClientArgs;
use toolbus_cli_support::output::{Printer, say};
use toolbus_schemas::api::TenantChange;

use crate::settings::FeatureArgs;

#[derive(clap::Args)]
pub struct Args {
    /// Whether every call must name a project that exists
    #[arg(long, value_name = "true|false", hide_possible_values = true)]
    require_project: Option<bool>,
    /// How long a call waits for a decision
    #[arg(long)]
    approval_seconds: Option<u32>,
    /// The packages of run_script and python_session, such as `pandas pip:duckdb`. With none, they
    /// get the usual ones again
    #[arg(long, value_name = "PACKAGE", num_args = 0..)]
    code_packages: Option<Vec<String>>,
    #[command(flatten)]
    features: FeatureArgs,
    #[command(flatten)]
    client: ClientArgs,
}

pub async fn run(args: Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let http = args.client.http()?;
    let change = TenantChange {
        require_project: args.require_project.map(Some),
        approval_seconds: args.approval_seconds.map(Some),
        features: args.features.changes(),
        code_packages: (args.code_packages)
            .map(|packages| Some(packages).filter(|packages| !packages.is_empty())),
        ..TenantChange::default()
    };
    let settings = if change == TenantChange::default() {
        http.tenant_settings().await?
    } else {
        http.change_tenant_settings(&change).await?
    };
    printer.show(&settings, |now| {
        say!(
            "require_project: {}\napproval_seconds: {}",
            now.require_project,
            now.approval_seconds
        );
        say!(
            "documents: {}\nstate: {}\nfeatures: {}\ncode_packages: {}",
            json!(now.documents),
            json!(now.state),
            json!(now.features),
            json!(now.code_packages)
        );
    })
}

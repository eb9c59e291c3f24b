//! The suites that start their own coordinator and workers on private services. Only `abuse` loads
//! the embedding model.

mod abuse;
mod costs;
mod process;
mod record;
mod soak;
mod tenfold;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::routing::get;
use indexmap::IndexMap;
use serde_json::json;
use tokio::sync::Barrier;
use tokio::time::sleep;
use toolbus_cli_support::dev_folder::Variables;
use toolbus_cli_support::fleet::{self, ChildNode};
use toolbus_cli_support::output::{Printer, note, print_table};
use toolbus_client::{Http, Topology};
use toolbus_infra::Endpoints;
use toolbus_infra::crypto::vault;

use super::load_generator::{BenchTool, LoadGenerator};
use super::{Args, Suite};
use crate::tools::{register_tool, serve_api};

const SLOTS_PER_WORKER: u32 = 16;
const SLOW_API_DELAY: Duration = Duration::from_millis(100);
const BARRIER_CALLS: u32 = 5000;

/// A tool whose API answers after [`SLOW_API_DELAY`].
const SLOW_TOOL: BenchTool = BenchTool {
    tool_id: "waits",
    echoes: false,
};
/// The same as [`SLOW_TOOL`], but with cached results.
const CACHED_TOOL: BenchTool = BenchTool {
    tool_id: "cached",
    echoes: false,
};
/// A tool whose API answers only once [`BARRIER_CALLS`] calls are waiting for it.
const BARRIER_TOOL: BenchTool = BenchTool {
    tool_id: "gathers",
    echoes: false,
};

struct BenchStack {
    dir: PathBuf,
    variables: Variables,
    endpoints: Endpoints,
    coordinator: ChildNode,
    operator: Http,
    /// A tenant admin's key, which the HTTP client and the load generator use.
    key: String,
    http: Http,
    generator: LoadGenerator,
    figures: IndexMap<String, f64>,
}

pub(super) async fn run(args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let dir = tempfile::Builder::new()
        .prefix("toolbus-bench-")
        .tempdir()?
        .keep();
    let services = fleet::start_services(&dir, true, false).await?;
    let urls = services.urls().clone();
    let operator_key = vault::new_api_key();
    let mut variables = fleet::url_variables(&urls);
    let settings = [
        ("TOOLBUS_MASTER_KEY", vault::new_master_key()),
        ("TOOLBUS_ADMIN_KEY", operator_key.clone()),
        ("TOOLBUS_ALLOW_PRIVATE", "127.0.0.1".to_owned()),
    ];
    variables.extend(settings.map(|(name, value)| (name.to_owned(), value)));
    let (name, value) = match args.suite {
        Suite::Abuse => abuse::SMALL_QUOTA_SETTING,
        _ => ("TOOLBUS_EMBEDDING_MODEL", "none"),
    };
    variables.insert(name.to_owned(), value.to_owned());
    let coordinator = ChildNode::start(
        "coordinator",
        "coordinator".to_owned(),
        None,
        &variables,
        &dir,
    )?;
    coordinator.wait_until_ready().await?;
    let operator = Http::new(&coordinator.url, &operator_key)?;
    let key = fleet::new_admin_key(&operator, "bench").await?;
    let http = Http::new(&coordinator.url, &key)?;
    start_mock_apis(&http).await?;
    let endpoints = Endpoints {
        amqp_url: urls.amqp,
        postgres_url: urls.postgres,
        redis_url: urls.redis,
        trusted_roots: None,
        topology: Topology::default(),
    };
    let generator = LoadGenerator::new(&endpoints, Topology::default(), &key).await?;
    let figures = IndexMap::new();
    let mut fleet = BenchStack {
        dir,
        variables,
        endpoints,
        coordinator,
        operator,
        key,
        http,
        generator,
        figures,
    };
    match args.suite {
        Suite::Abuse => fleet.run_abuse_suite().await?,
        Suite::Record => fleet.run_record_suite(args).await?,
        Suite::Soak => fleet.run_soak_suite(args).await?,
        Suite::Tenfold => fleet.run_tenfold_suite(args).await?,
        _ => fleet.run_fleet_suite(args).await?,
    }
    printer.show(&fleet.figures, |figures| {
        print_table(
            ["", "FIGURE"],
            figures
                .iter()
                .map(|(name, figure)| [name.clone(), format!("{figure:.1}")]),
        );
    })
}

async fn start_mock_apis(http: &Http) -> anyhow::Result<()> {
    let gather = async |State(all): State<Arc<Barrier>>| _ = all.wait().await;
    let routes = axum::Router::new()
        .route("/gathers", get(gather))
        .fallback(async || sleep(SLOW_API_DELAY).await);
    let address = serve_api(routes.with_state(Barrier::new(BARRIER_CALLS as usize).into()))?;
    for BenchTool { tool_id, .. } in [SLOW_TOOL, CACHED_TOOL, BARRIER_TOOL] {
        let run =
            json!({"kind": "http", "method": "GET", "url": format!("http://{address}/{tool_id}")});
        let mut manifest =
            json!({"side_effects": "read", "limits": {"timeout_seconds": 120}, "run": run});
        if tool_id == CACHED_TOOL.tool_id {
            manifest["cache"] = json!({"ttl_seconds": 300});
        }
        register_tool(http, tool_id, manifest).await?;
    }
    Ok(())
}

impl BenchStack {
    async fn start_worker(&self, slots: u32) -> anyhow::Result<ChildNode> {
        let mut variables = self.variables.clone();
        variables.insert("TOOLBUS_CONCURRENCY".to_owned(), slots.to_string());
        let worker = ChildNode::start("worker", "worker".to_owned(), None, &variables, &self.dir)?;
        worker.wait_until_ready().await.map(|()| worker)
    }

    fn record_figure(&mut self, name: impl Into<String>, figure: f64) {
        let name = name.into();
        note!("{name}: {figure:.1}");
        self.figures.insert(name, figure);
    }
}

//! The suites that start their own coordinator and workers on private services. Only `abuse` loads the embedding model.

mod abuse;
mod costs;
mod process;
mod soak;
mod tenfold;

use std::path::PathBuf;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::routing::get;
use indexmap::IndexMap;
use serde_json::{Value, json};
use tokio::sync::Barrier;
use tokio::time::sleep;
use toolbus_cli_support::dev_folder::Variables;
use toolbus_cli_support::fleet::{self, Member};
use toolbus_cli_support::output::{Printer, note, table};
use toolbus_client::{Http, Json, Topology};
use toolbus_infra::Endpoints;
use toolbus_infra::crypto::vault;

use super::subject::{Load, Subject};
use super::{Args, Suite};

const SLOTS: u32 = 16;
const WAIT: Duration = Duration::from_millis(100);
const IN_FLIGHT: u32 = 5000;

/// A tool whose API answers after [`SLOW_API_DELAY`].
const WAITS: Load = Load { tool_id: "waits", echoes: false };
/// The same as [`SLOW_TOOL`], but with cached results.
const CACHED: Load = Load { tool_id: "cached", echoes: false };
/// A tool whose API answers only once [`BARRIER_CALLS`] calls are waiting for it.
const GATHERS: Load = Load { tool_id: "gathers", echoes: false };

struct Fleet {
    dir: PathBuf,
    variables: Variables,
    endpoints: Endpoints,
    coordinator: Member,
    operator: Http,
    /// A tenant admin's key, which the HTTP client and the load generator use.
    key: String,
    http: Http,
    subject: Subject,
    figures: IndexMap<String, f64>,
}

pub(super) async fn run(args: &Args, printer: Printer) -> anyhow::Result<ExitCode> {
    let dir = tempfile::Builder::new().prefix("toolbus-bench-").tempdir()?.keep();
    let services = fleet::start_services(&dir, true, false).await?;
    let (urls, operator_key) = (services.urls().clone(), vault::new_key());
    let mut variables = fleet::url_variables(&urls);
    let settings = [
        ("TOOLBUS_MASTER_KEY", vault::new_master_key()),
        ("TOOLBUS_ADMIN_KEY", operator_key.clone()),
        ("TOOLBUS_ALLOW_PRIVATE", "127.0.0.1".to_owned()),
    ];
    variables.extend(settings.map(|(name, value)| (name.to_owned(), value)));
    let (name, value) = match args.suite {
        Suite::Abuse => abuse::SMALL_QUOTA,
        _ => ("TOOLBUS_EMBEDDING_MODEL", "none"),
    };
    variables.insert(name.to_owned(), value.to_owned());
    let coordinator = Member::start("coordinator", "coordinator".to_owned(), None, &variables, &dir)?;
    coordinator.until_ready().await?;
    let operator = Http::new(&coordinator.url, &operator_key)?;
    let key = fleet::new_admin_key(&operator, "bench").await?;
    let http = Http::new(&coordinator.url, &key)?;
    serve_apis(&http).await?;
    let endpoints = Endpoints {
        amqp_url: urls.amqp,
        postgres_url: urls.postgres,
        redis_url: urls.redis,
        trusted_roots: None,
        topology: Topology::default(),
    };
    let (subject, figures) = (Subject::new(&endpoints, Topology::default(), &key).await?, IndexMap::new());
    let mut fleet = Fleet { dir, variables, endpoints, coordinator, operator, key, http, subject, figures };
    match args.suite {
        Suite::Abuse => fleet.abuse().await?,
        Suite::Soak => fleet.soak(args).await?,
        Suite::Tenfold => fleet.tenfold(args).await?,
        _ => fleet.costs(args).await?,
    }
    printer.show(&fleet.figures, |figures| {
        table(["", "FIGURE"], figures.iter().map(|(name, figure)| [name.clone(), format!("{figure:.1}")]));
    })
}

async fn serve_apis(http: &Http) -> anyhow::Result<()> {
    let socket = tokio::net::TcpSocket::new_v4()?;
    socket.bind(([127, 0, 0, 1], 0).into())?;
    let (address, listener) = (socket.local_addr()?, socket.listen(IN_FLIGHT)?);
    let gather = async |State(all): State<Arc<Barrier>>| _ = all.wait().await;
    let routes = axum::Router::new().route("/gathers", get(gather)).fallback(async || sleep(WAIT).await);
    tokio::spawn(axum::serve(listener, routes.with_state(Barrier::new(IN_FLIGHT as usize).into())).into_future());
    for Load { tool_id, .. } in [WAITS, CACHED, GATHERS] {
        let run = json!({"kind": "http", "method": "GET", "url": format!("http://{address}/{tool_id}")});
        let mut manifest = json!({"side_effects": "read", "limits": {"timeout_seconds": 120}, "run": run});
        if tool_id == CACHED.tool_id {
            manifest["cache"] = json!({"ttl_seconds": 300});
        }
        register(http, tool_id, manifest).await?;
    }
    Ok(())
}

async fn register(http: &Http, tool_id: &str, mut manifest: Value) -> anyhow::Result<()> {
    (manifest["tool_id"], manifest["description"]) = (tool_id.into(), "For `toolbus bench`.".into());
    http.register(&toolbus_core::manifest::read(Json::from(manifest).as_str().as_bytes())?).await?;
    Ok(())
}

impl Fleet {
    async fn worker(&self, slots: u32) -> anyhow::Result<Member> {
        let mut variables = self.variables.clone();
        variables.insert("TOOLBUS_CONCURRENCY".to_owned(), slots.to_string());
        let worker = Member::start("worker", "worker".to_owned(), None, &variables, &self.dir)?;
        worker.until_ready().await.map(|()| worker)
    }

    fn note(&mut self, name: impl Into<String>, figure: f64) {
        let name = name.into();
        note!("{name}: {figure:.1}");
        self.figures.insert(name, figure);
    }
}

//! Claims calls, runs their tools and reports the outcomes. It decides nothing about who may call what.

mod attempt;
mod breaker;
mod claim;
mod consume;
mod executors;
mod guards;
mod leases;
mod mcp;
mod report;
pub mod sandbox;
mod sandbox_health;
mod staged_tools;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use toolbus_infra::batch::Batcher;
use toolbus_infra::egress::Outside;
use toolbus_infra::postgres::claims::{Claim, Claimed};
use toolbus_infra::postgres::steps::{self, Applied, Change};
use toolbus_infra::postgres::workers::{self, Presence};
use toolbus_infra::{Backplane, http_server, telemetry};
use toolbus_sandbox_runner::protocol::Moment;
use toolbus_schemas::Name;
use uuid::Uuid;

use self::sandbox_health::Fitness;
use self::staged_tools::Stages;
use crate::breaker::Breakers;
use crate::leases::Leases;
use crate::sandbox::{Sandbox, SandboxConfig};

/// How many database connections a worker opens beside its pool: one watches the database, and one renews leases.
pub const OTHER_CONNECTIONS: u32 = 2;
/// How long stopped tools have to end, and their outcomes to be recorded, after the drain's deadline.
const LAST_WRITES: Duration = Duration::from_secs(5);
/// The most connections for health probes and metric scrapes.
const MAX_CONNECTIONS: usize = 64;
const EXAMINE_EVERY: Duration = Duration::from_millis(500);
/// How long a claim, and below it an outcome, may wait to be batched with others while sandboxes are waiting for a core.
const CLAIMS_WAIT: Duration = Duration::from_millis(5);
const OUTCOMES_WAIT: Duration = Duration::from_millis(80);

pub struct Config {
    pub pools: Vec<Name>,
    /// How many calls each pool runs at once.
    pub concurrency: u16,
    pub lease: Duration,
    pub drain: Duration,
    pub cache_bytes_per_tenant: u64,
    /// Packages and images that no tool has used for this long are removed.
    pub evict_after: Duration,
    /// The most MCP server processes that the worker keeps running.
    pub mcp_servers: u16,
    /// An MCP server that has had no call for this long is stopped.
    pub mcp_idle: Duration,
    /// This binary, which is started again as the sandbox runner.
    pub executable: PathBuf,
    pub sandbox: SandboxConfig,
    pub outside: Outside,
}

struct Worker {
    id: Uuid,
    config: Config,
    backplane: Arc<Backplane>,
    stages: Stages,
    // Declared before `sandbox`, so that the MCP servers end before their runner.
    servers: mcp::Servers,
    sandbox: Sandbox,
    fitness: Fitness,
    leases: Leases,
    breakers: Breakers,
    claims: Batcher<Claim, Option<(Claimed, Moment)>>,
    changes: Batcher<Change, Option<Applied>>,
    tasks: TaskTracker,
    /// Stops the tools that are still running when the drain's deadline passes.
    interrupt: CancellationToken,
    /// Cancelled once the worker takes no more work.
    draining: CancellationToken,
}

/// Runs a worker until `stop` is cancelled, then drains it.
pub async fn run(config: Config, backplane: Arc<Backplane>, listener: Option<TcpListener>, stop: CancellationToken) {
    let worker = Arc::new(Worker::new(config, backplane));
    tracing::info!(worker = %worker.id, isolation = worker.isolation(), "starting");
    // Every check exists before health is served, or the worker would be ready for a moment without its queues.
    let add_check = |name| (name, worker.backplane.health.check(format!("pool {name}")));
    let pools: Vec<(&Name, _)> = worker.config.pools.iter().map(add_check).collect();
    let work = async {
        join_all(pools.iter().map(|(name, check)| consume::serve(&worker, name, check, &stop))).await;
        worker.drain().await;
    };
    let report_health = async {
        if let Some(listener) = listener {
            let routes = telemetry::routes(Arc::clone(&worker.backplane));
            http_server::serve(listener, routes, MAX_CONNECTIONS, CancellationToken::new()).await;
        }
        std::future::pending().await
    };
    tokio::select! {
        () = work => {}
        never = report_health => never,
        never = worker.leases.keep(&worker.backplane.store, worker.config.lease) => match never {},
        never = staged_tools::keep_tidy(&worker) => match never {},
        never = worker.servers.keep_tidy() => match never {},
        never = worker.stay_present() => match never {},
    }
    worker.servers.stop_all();
    let goodbye = async {
        worker.backplane.announcer.flush().await;
        // If this fails, the worker's row expires within a lease.
        let _ = workers::leave(&worker.backplane.store, worker.id).await;
    };
    let _ = timeout(LAST_WRITES, goodbye).await;
}

impl Worker {
    fn new(config: Config, backplane: Arc<Backplane>) -> Self {
        let (id, store) = (Uuid::new_v4(), backplane.store.clone());
        let sandbox = Sandbox::start(&config.executable, config.sandbox.clone());
        let claims = Batcher::gathering(
            1,
            |_| 0,
            sandbox.turns.patience(CLAIMS_WAIT),
            move |claims| claim::claim_all(store.clone(), id, claims),
        );
        let store = backplane.store.clone();
        let result_bytes = |change: &Change| {
            change.outcome().and_then(|end| end.result.as_ref()).map_or(0, |json| json.as_str().len())
        };
        let changes =
            Batcher::gathering(1, result_bytes, sandbox.turns.patience(OUTCOMES_WAIT), move |changes: Vec<Change>| {
                let store = store.clone();
                async move { steps::apply(&store, &changes).await }
            });
        Self {
            id,
            servers: mcp::Servers::new(config.mcp_servers, config.mcp_idle),
            sandbox,
            fitness: Fitness::new(&backplane.health),
            config,
            backplane,
            stages: Stages::default(),
            leases: Leases::default(),
            breakers: Breakers::default(),
            claims,
            changes,
            tasks: TaskTracker::new(),
            interrupt: CancellationToken::new(),
            draining: CancellationToken::new(),
        }
    }

    fn isolation(&self) -> Option<&'static str> {
        self.sandbox.tiers.choose(None).ok().map(|offer| offer.isolation.as_str())
    }

    async fn drain(&self) {
        self.tasks.close();
        self.draining.cancel();
        if timeout(self.config.drain, self.tasks.wait()).await.is_err() {
            tracing::warn!(
                calls = self.tasks.len(),
                "the drain's deadline has passed; stopping the tools that still run"
            );
            self.interrupt.cancel();
            if timeout(LAST_WRITES, self.tasks.wait()).await.is_err() {
                tracing::warn!("leaving the last calls to lapse with their leases");
            }
        }
    }

    fn presence(&self) -> Presence {
        let (refuses_from, problem) = self.fitness.examine(&self.sandbox);
        Presence {
            worker_id: self.id,
            pools: self.config.pools.iter().map(Name::to_string).collect(),
            slots: self.config.concurrency,
            isolation: self.isolation(),
            refuses_from,
            problem,
        }
    }

    async fn stay_present(&self) -> std::convert::Infallible {
        let store = &self.backplane.store;
        loop {
            let presence = self.presence();
            let _ = store.persist(|| workers::beat(store, &presence, self.config.lease)).await;
            let until_changed = async {
                while self.presence() == presence {
                    sleep(EXAMINE_EVERY).await;
                }
            };
            let _ = timeout(self.config.lease / 3, until_changed).await;
        }
    }
}

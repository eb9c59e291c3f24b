//! Claims calls, runs their tools and reports the outcomes. It decides nothing about who may call
//! what.

mod attempt;
mod breaker;
mod claim;
mod consume;
mod executors;
mod guards;
mod mcp;
mod report;
mod run;
pub mod sandbox;
mod sandbox_health;
mod session_routing;
mod slot;
mod staged_tools;
mod supervisor;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{BoxFuture, LocalBoxFuture, try_join_all};
use tokio::net::TcpListener;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};
use toolbus_core::lifecycle::NextStep;
use toolbus_infra::amqp::work::{OfferedCall, Ticket};
use toolbus_infra::batch::Batcher;
use toolbus_infra::catalog::Definition;
use toolbus_infra::egress::EgressClient;
use toolbus_infra::leases::Leases;
use toolbus_infra::postgres::transitions::claims::{Claim, ClaimedExecution};
use toolbus_infra::postgres::transitions::steps::{self, AppliedChange, ExecutionChange};
use toolbus_infra::postgres::workers::{self, WorkerPresence};
use toolbus_infra::redis::run_recorder::RunRecorder;
use toolbus_infra::waiters::Waiters;
use toolbus_infra::{Infra, http_server, load, telemetry};
use toolbus_sandbox_runner::protocol::BootInstant;
use toolbus_schemas::Name;
use uuid::Uuid;

use self::sandbox_health::SandboxHealth;
use self::slot::CallCounts;
use self::staged_tools::StagedTools;
use crate::breaker::LocalBreakers;
use crate::sandbox::{Sandbox, SandboxConfig};
use crate::supervisor::Supervisor;

/// How many database connections a worker opens beside its pool: one watches the database, and one
/// renews leases.
pub const OTHER_CONNECTIONS: u32 = 2;
/// How long an overloaded worker's writes may wait to share a commit.
const MAX_CLAIM_WAIT: Duration = Duration::from_millis(25);
const MAX_OUTCOME_WAIT: Duration = Duration::from_millis(80);
/// How long stopped tools have to end, and their outcomes to be recorded, after the drain's
/// deadline.
const FINAL_WRITES_TIMEOUT: Duration = Duration::from_secs(5);
/// The most connections for health probes and metric scrapes.
const MAX_HEALTH_CONNECTIONS: usize = 64;
const HEALTH_CHECK_INTERVAL: Duration = Duration::from_millis(500);

pub struct Config {
    pub pools: Vec<Name>,
    /// How many calls each pool runs at once.
    pub concurrency: u16,
    pub lease: Duration,
    pub drain_timeout: Duration,
    pub cache_bytes_per_tenant: u64,
    /// Packages and images that no tool has used for this long are removed.
    pub evict_after: Duration,
    /// The most MCP server processes that the worker keeps running.
    pub max_mcp_processes: u16,
    /// An MCP server that has had no call for this long is stopped.
    pub mcp_idle_timeout: Duration,
    /// This binary, which is started again as the sandbox runner.
    pub executable: PathBuf,
    pub sandbox: SandboxConfig,
    pub egress: EgressClient,
}

struct Worker {
    id: Uuid,
    config: Config,
    infra: Arc<Infra>,
    staged_tools: StagedTools,
    // Declared before `sandbox`, so that the MCP servers end before their runner.
    mcp_connections: Supervisor<mcp::Connection>,
    sandbox: Sandbox,
    sandbox_health: SandboxHealth,
    leases: Arc<Leases>,
    breakers: LocalBreakers,
    /// Hands the outcomes of child calls to the tools that have made them.
    waiters: Waiters,
    run_recorder: RunRecorder,
    call_counts: Arc<CallCounts>,
    /// Writes the claims of many calls in one statement, with `claim::write_claim_batch`.
    claim_writer: Batcher<Claim, Option<(ClaimedExecution, BootInstant)>>,
    /// Writes the next steps of many calls in one statement, with `steps::apply`.
    change_writer: Batcher<ExecutionChange, Option<AppliedChange>>,
    tasks: TaskTracker,
    /// Stops the tools that are still running when the drain's deadline passes.
    interrupt: CancellationToken,
    /// Cancelled once the worker takes no more work.
    draining: CancellationToken,
}

/// Runs a worker until `stop` is cancelled, then drains it.
///
/// The future is boxed so that its code is generated in this crate, and not in the caller's.
pub fn run(
    config: Config,
    infra: Arc<Infra>,
    listener: Option<TcpListener>,
    stop: CancellationToken,
) -> LocalBoxFuture<'static, ()> {
    Box::pin(serve_until_stopped(config, infra, listener, stop))
}

async fn serve_until_stopped(
    config: Config,
    infra: Arc<Infra>,
    listener: Option<TcpListener>,
    stop: CancellationToken,
) {
    let worker = Arc::new(Worker::new(config, infra));
    tracing::info!(worker = %worker.id, isolation = worker.isolation(), "starting");
    // Every check exists before health is served, or the worker would be ready for a moment without
    // its queues.
    let start_consumer = |pool: &Name| {
        let check = worker.infra.health.required_check(format!("pool {pool}"));
        // This future runs on the main thread. There a consumer would cost two switches of thread
        // for each call, since it takes every slot that comes free.
        let consume = consume::serve(Arc::clone(&worker), pool.clone(), check, stop.clone());
        AbortOnDropHandle::new(tokio::spawn(consume))
    };
    let consumers: Vec<_> = worker.config.pools.iter().map(start_consumer).collect();
    let responses = worker.infra.health.optional_check("responses");
    let shared = Arc::clone(&worker);
    let listen = async move { shared.waiters.listen(&shared.infra, responses).await };
    let _listener = AbortOnDropHandle::new(tokio::spawn(listen));
    let work = async {
        try_join_all(consumers)
            .await
            .expect("a consumer does not panic");
        worker.drain().await;
    };
    let report_health = async {
        if let Some(listener) = listener {
            let routes = telemetry::routes(Arc::clone(&worker.infra));
            http_server::serve(
                listener,
                routes,
                MAX_HEALTH_CONNECTIONS,
                CancellationToken::new(),
            )
            .await;
        }
        std::future::pending().await
    };
    let renew_leases = worker
        .leases
        .run_renewal_loop(&worker.infra.store, worker.config.lease);
    tokio::select! {
        () = work => {}
        never = report_health => never,
        never = renew_leases => match never {},
        never = staged_tools::run_cleanup_loop(&worker) => match never {},
        never = worker.mcp_connections.run_eviction_loop() => match never {},
        never = worker.sandbox.resident_functions.run_eviction_loop() => match never {},
        never = worker.run_heartbeat_loop() => match never {},
    }
    worker.mcp_connections.stop_all();
    worker.sandbox.resident_functions.stop_all();
    let goodbye = async {
        worker.infra.announcer.flush().await;
        // If this fails, the worker's row expires within a lease.
        let _ = workers::deregister(&worker.infra.store, worker.id).await;
    };
    let _ = timeout(FINAL_WRITES_TIMEOUT, goodbye).await;
}

impl Worker {
    fn new(config: Config, infra: Arc<Infra>) -> Self {
        let id = Uuid::new_v4();
        let store = infra.store.clone();
        let sandbox = Sandbox::start(&config.executable, config.sandbox.clone());
        let call_counts = Arc::<CallCounts>::default();
        let counts = Arc::clone(&call_counts);
        let claims = Batcher::with_wait_rule(
            1,
            |_| 0,
            load::wait_while_overloaded(move || counts.in_slots(), MAX_CLAIM_WAIT),
            move |claims| claim::write_claim_batch(store.clone(), id, claims),
        );
        let store = infra.store.clone();
        let counts = Arc::clone(&call_counts);
        let changes = Batcher::with_wait_rule(
            1,
            ExecutionChange::result_bytes,
            load::wait_while_overloaded(move || counts.unrecorded(), MAX_OUTCOME_WAIT),
            move |changes: Vec<ExecutionChange>| {
                let store = store.clone();
                async move { steps::apply(&store, &changes).await }
            },
        );
        Self {
            id,
            mcp_connections: Supervisor::new(config.max_mcp_processes, config.mcp_idle_timeout),
            sandbox,
            sandbox_health: SandboxHealth::new(&infra.health),
            run_recorder: RunRecorder::new(infra.redis.clone()),
            call_counts,
            config,
            infra,
            staged_tools: StagedTools::default(),
            leases: Arc::default(),
            breakers: LocalBreakers::default(),
            waiters: Waiters::default(),
            claim_writer: claims,
            change_writer: changes,
            tasks: TaskTracker::new(),
            interrupt: CancellationToken::new(),
            draining: CancellationToken::new(),
        }
    }

    /// Runs a child call that came in no message, while its parent holds a slot and waits for it.
    fn run_without_slot(self: Arc<Self>, call: OfferedCall) -> BoxFuture<'static, ()> {
        Box::pin(claim::process_call(self, call, None, || {}))
    }

    /// Sends a call that has not been claimed back to wait in the database.
    async fn defer(&self, ticket: &Ticket, step: NextStep) {
        let change = ExecutionChange::for_ticket(ticket, step);
        self.change_writer.submit(vec![change]).await;
    }

    fn lease_of(&self, tool: &Definition) -> Duration {
        tool.manifest
            .lease_seconds
            .map_or(self.config.lease, Duration::from_secs_f64)
    }

    fn isolation(&self) -> Option<&'static str> {
        self.sandbox
            .tiers
            .choose(None)
            .ok()
            .map(|offer| offer.isolation.as_str())
    }

    async fn drain(&self) {
        self.tasks.close();
        self.draining.cancel();
        if timeout(self.config.drain_timeout, self.tasks.wait())
            .await
            .is_err()
        {
            tracing::warn!(
                calls = self.tasks.len(),
                "the drain's deadline has passed; stopping the tools that still run"
            );
            self.interrupt.cancel();
            if timeout(FINAL_WRITES_TIMEOUT, self.tasks.wait())
                .await
                .is_err()
            {
                tracing::warn!("leaving the last calls to lapse with their leases");
            }
        }
    }

    fn presence(&self) -> WorkerPresence {
        let (refuses_from, problem) = self.sandbox_health.check(&self.sandbox);
        let allow_paths = self.sandbox.config.allow_paths.iter();
        WorkerPresence {
            worker_id: self.id,
            pools: self.config.pools.iter().map(Name::to_string).collect(),
            slots: self.config.concurrency,
            isolation: self.isolation(),
            weakest_refused_tier: refuses_from,
            problem,
            allow_paths: allow_paths.map(|path| path.display().to_string()).collect(),
        }
    }

    async fn run_heartbeat_loop(&self) -> std::convert::Infallible {
        let store = &self.infra.store;
        loop {
            let presence = self.presence();
            let _ = store
                .retry_until_available(|| workers::heartbeat(store, &presence, self.config.lease))
                .await;
            let until_changed = async {
                while self.presence() == presence {
                    sleep(HEALTH_CHECK_INTERVAL).await;
                }
            };
            let _ = timeout(self.config.lease / 3, until_changed).await;
        }
    }
}

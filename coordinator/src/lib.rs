//! Admits calls, records and dispatches them, and sees each to its outcome. It never runs a tool's
//! code.
//!
//! Any number of coordinators may run at once: they share nothing but the services.

mod access;
mod admission;
mod approvals;
mod audit;
mod callbacks;
mod discovery;
mod epoch_cache;
mod events;
mod executions;
mod executors;
mod hooks;
mod ingress;
mod intake;
mod jobs;
mod operations;
mod overview;
mod poll_interval;
mod projects;
mod reconciler;
mod registry;
mod scan_pacer;
mod scheduler;
mod triggers;

use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use tokio::net::TcpListener;
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;
use toolbus_core::lifecycle::NextStep;
use toolbus_infra::egress::EgressClient;
use toolbus_infra::postgres::Execution;
use toolbus_infra::postgres::transitions::steps::{self, ExecutionChange};
use toolbus_infra::waiters::Waiters;
use toolbus_infra::{Infra, announce};
use toolbus_packages::tool_environments::Environments;
use toolbus_schemas::request::Secret;
use toolbus_schemas::{Outcome, TenantId};

use self::epoch_cache::Epoch;
use self::executors::Executors;
use self::poll_interval::PollInterval;
use self::scheduler::Dispatcher;
use self::scheduler::outstanding::OutstandingCalls;
use crate::access::Authenticator;
use crate::access::rules::TenantRules;
use crate::audit::Auditor;
use crate::discovery::{EmbeddingIndex, LearnedCache, SearchLimiter};
use crate::registry::Registry;

pub use access::BusAuth;
pub use discovery::neo4j::Neo4jConfig as Neo4jAddress;
pub use ingress::router::routes;
pub use toolbus_embedding::ModelSource as EmbeddingSource;

/// The database connections that a coordinator opens beside its pool: one watches the database's
/// health, one listens for changes, one renews leases, and the rest serve searches.
pub const OTHER_CONNECTIONS: u32 = 3 + toolbus_infra::postgres::REPORTING_CONNECTIONS;
/// The time after the drain's deadline in which callers that still wait are sent a 202.
const FINAL_REPLY_GRACE: Duration = Duration::from_secs(3);

pub struct Config {
    pub admin_key: Secret,
    pub bus_auth: BusAuth,
    pub default_tenant: TenantId,
    pub lease: Duration,
    pub drain: Duration,
    /// The unfinished calls that one tenant may have.
    pub max_outstanding: u32,
    pub retention: Duration,
    pub audit_retention: Duration,
    /// Where registration resolves packages and images.
    pub environments: Environments,
    /// Where people's browsers and webhooks' receivers reach the coordinators, without a slash at
    /// its end.
    pub public_url: String,
    /// The HTTP client for token issuers and OAuth providers.
    pub egress: EgressClient,
    /// The embedding model. Without one, search goes by words alone.
    pub embedding: Option<EmbeddingSource>,
    /// Extra root certificates as PEM, for the model's hub and Ollama.
    pub trusted_roots: Option<String>,
    pub neo4j: Option<discovery::neo4j::Neo4jConfig>,
}

/// The parts of one coordinator, which its ingresses, executors and background loops share.
struct Coordinator {
    id: uuid::Uuid,
    config: Config,
    infra: Arc<Infra>,
    epoch: Epoch,
    access: Authenticator,
    rules: TenantRules,
    auditor: Arc<Auditor>,
    registry: Registry,
    dispatcher: Dispatcher,
    outstanding: OutstandingCalls,
    waiters: Waiters,
    executors: Executors,
    embeddings: EmbeddingIndex,
    learned: LearnedCache,
    search_limiter: SearchLimiter,
    reconciler_poll: PollInterval,
    /// Ends the waits of HTTP callers when the drain's deadline passes.
    drain_expired: CancellationToken,
}

impl Coordinator {
    /// Ends a call that no worker holds, and announces it. Returns false if its row has changed
    /// meanwhile.
    async fn finish(&self, execution: Execution, outcome: Outcome) -> bool {
        let changes = [ExecutionChange::for_execution(
            &execution,
            NextStep::Finish(outcome.clone()),
        )];
        let Some(applied) = steps::apply(&self.infra.store, &changes)
            .await
            .pop()
            .flatten()
        else {
            return false;
        };
        if let NextStep::Judge(_) = changes[0].step {
            self.reconciler_poll.wake();
        } else if !execution.purpose.is_internal() {
            announce::record_outcome_metrics(&outcome);
            let finished = [(applied.merge_into(execution), outcome)];
            // What the broker does not take stays due.
            let _ = self.infra.announcer.announce_finished(&[], &finished).await;
        }
        true
    }
}

/// Serves the bus and `listener` until `stop`, then drains.
///
/// The future is boxed so that its code is generated in this crate, and not in the caller's.
pub fn run(
    config: Config,
    infra: Arc<Infra>,
    listener: TcpListener,
    stop: CancellationToken,
) -> LocalBoxFuture<'static, ()> {
    Box::pin(serve_until_stopped(config, infra, listener, stop))
}

async fn serve_until_stopped(
    config: Config,
    infra: Arc<Infra>,
    listener: TcpListener,
    stop: CancellationToken,
) {
    let epoch = Epoch::default();
    let auditor = Arc::new(Auditor::new(infra.store.clone(), infra.vault.clone()));
    let coordinator = Arc::new(Coordinator {
        access: Authenticator::new(&config, Arc::clone(&infra), Arc::clone(&auditor), &epoch),
        rules: TenantRules::new(infra.store.clone(), &epoch),
        auditor,
        registry: Registry::new(
            Arc::clone(&infra),
            epoch.clone(),
            config.environments.clone(),
        ),
        dispatcher: Dispatcher::new(Arc::clone(&infra), config.lease),
        outstanding: OutstandingCalls::new(config.max_outstanding),
        waiters: Waiters::default(),
        executors: Executors::new(),
        embeddings: EmbeddingIndex::new(config.embedding.is_some()),
        learned: LearnedCache::new(),
        search_limiter: SearchLimiter::default(),
        id: uuid::Uuid::new_v4(),
        reconciler_poll: PollInterval::default(),
        drain_expired: CancellationToken::new(),
        epoch,
        config,
        infra,
    });
    let infra = &coordinator.infra;
    let store = &coordinator.infra.store;
    // Every check exists before health is served, or the coordinator would be ready for a moment
    // without its queues.
    let sources = ingress::amqp::ConsumedQueues::new(&infra.health);
    let responses = infra.health.optional_check("responses");
    let serve = async {
        let from_the_bus = ingress::amqp::serve(&coordinator, sources, &stop);
        tokio::join!(
            ingress::router::serve(&coordinator, listener, stop.clone()),
            from_the_bus
        );
        tokio::join!(infra.announcer.flush(), coordinator.auditor.flush());
    };
    let deadline = async {
        stop.cancelled().await;
        tokio::time::sleep(coordinator.config.drain).await;
        coordinator.drain_expired.cancel();
        tokio::time::sleep(FINAL_REPLY_GRACE).await;
        tracing::warn!(
            "the drain's deadline has passed; what is unanswered will be delivered again"
        );
    };
    // Each of these loops has a task of its own, so that none of its work holds up the calls.
    let mut background = JoinSet::new();
    let shared = Arc::clone(&coordinator);
    background.spawn(async move { discovery::run_background_loops(&shared).await });
    let shared = Arc::clone(&coordinator);
    background.spawn(async move { reconciler::run_reconciler(&shared).await });
    let shared = Arc::clone(&coordinator);
    background.spawn(async move { executors::run_executors(&shared).await });
    let shared = Arc::clone(&coordinator);
    background.spawn(async move { triggers::run_triggers(&shared).await });
    let shared = Arc::clone(&coordinator);
    background.spawn(async move { shared.waiters.listen(&shared.infra, responses).await });
    let dispatcher = &coordinator.dispatcher;
    let outstanding = &coordinator.outstanding;
    // These go on through the drain, since the calls that are being waited for need them.
    tokio::select! {
        () = serve => {}
        () = deadline => {}
        Some(Err(error)) = background.join_next() => std::panic::resume_unwind(error.into_panic()),
        never = store.watch_changes(|| coordinator.epoch.advance()) => match never {},
        never = dispatcher.run_release_loop(outstanding) => match never {},
        never = outstanding.run_count_loop(store) => match never {},
        never = coordinator.auditor.run_sealer() => match never {},
        never = reconciler::run_storage_meter(&coordinator) => match never {},
        never = reconciler::run_sweeper(&coordinator) => match never {},
        never = reconciler::run_retention_job(&coordinator) => match never {},
    }
    background.shutdown().await;
    // The job leases are released, so that the next coordinator need not wait for them to expire.
    let _ = tokio::time::timeout(
        FINAL_REPLY_GRACE,
        jobs::sql::release_all(store, coordinator.id),
    )
    .await;
}

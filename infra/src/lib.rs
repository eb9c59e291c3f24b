//! RabbitMQ, PostgreSQL and Redis as the coordinator and the worker use them, and what else both
//! need: encryption, outbound HTTP, OAuth and tools' environments.
//!
//! PostgreSQL is the source of truth, RabbitMQ moves the work, and Redis holds only what can be
//! rebuilt.

pub mod amqp;
pub mod announce;
pub mod artifacts;
pub mod batch;
pub mod catalog;
pub mod child_calls;
pub mod crypto;
pub mod delta;
pub mod egress;
pub mod health;
pub mod http_server;
pub mod leases;
pub mod load;
pub mod memory;
pub mod oauth;
pub mod postgres;
pub mod quota;
pub mod redis;
pub mod telemetry;
pub mod waiters;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use tokio::task::JoinSet;
use toolbus_budget::Budget;
use toolbus_core::delay;
use toolbus_schemas::topology::Topology;

use self::amqp::{Broker, HighWaterMark, Publisher};
use self::announce::Announcer;
use self::artifacts::{ArtifactStoreConfig, Artifacts};
use self::catalog::Catalog;
use self::crypto::vault::Vault;
use self::health::Health;
use self::postgres::{FatalError, Migration, Store};
use self::quota::{QuotaSettings, Quotas};
use self::redis::RedisClient;

/// Where the services are. It has no `Debug`, since the URLs hold passwords.
#[derive(Clone)]
pub struct Endpoints {
    pub amqp_url: String,
    pub postgres_url: String,
    pub redis_url: String,
    /// Additional trusted root certificates, as PEM.
    pub trusted_roots: Option<String>,
    pub topology: Topology,
}

impl Endpoints {
    /// Returns an error for each URL that is malformed, without connecting to anything.
    pub fn problems(&self) -> Vec<BadSetting> {
        [
            Broker::new(self).err(),
            postgres::connect_options(self).err(),
            RedisClient::new(self).err(),
        ]
        .into_iter()
        .flatten()
        .collect()
    }
}

/// A setting that cannot be used. The message never quotes its value, which may hold a password.
#[derive(Debug, thiserror::Error)]
#[error("{variable} {problem}")]
pub struct BadSetting {
    pub variable: &'static str,
    pub problem: String,
}

/// One process's connections to the services. Each connects in the background and reconnects by
/// itself.
pub struct Infra {
    pub budget: Budget,
    pub quotas: Quotas,
    pub health: Health,
    pub vault: Vault,
    pub store: Store,
    pub redis: RedisClient,
    pub broker: Broker,
    pub publisher: Publisher,
    pub high_water_mark: HighWaterMark,
    pub catalog: Catalog,
    pub announcer: Announcer,
    pub artifacts: Artifacts,
}

/// How much memory and how many connections one process may use, and how much a tenant may store.
pub struct InfraLimits {
    pub memory_bytes: usize,
    pub database_connections: u32,
    pub quotas: QuotaSettings,
}

/// The tasks that keep an [`Infra`] connected. They end when this is dropped.
pub struct ConnectionTasks(JoinSet<FatalError>);

impl ConnectionTasks {
    /// Returns only when a connection has failed in a way that retrying cannot fix.
    pub async fn wait_for_fatal_error(&mut self) -> FatalError {
        match self.0.join_next().await {
            Some(Ok(failure)) => failure,
            Some(Err(_)) | None => FatalError::TaskStopped,
        }
    }
}

impl Infra {
    /// Starts connecting in the background. With `migrations` this process migrates the database;
    /// without, it waits until another process has.
    pub fn start(
        endpoints: &Endpoints,
        vault: Vault,
        artifact_config: ArtifactStoreConfig,
        limits: InfraLimits,
        migrations: Option<Vec<Migration>>,
    ) -> Result<(Arc<Self>, ConnectionTasks), BadSetting> {
        let health = Health::default();
        let store = Store::new(endpoints, limits.database_connections, vault.clone())?;
        let redis = RedisClient::new(endpoints)?;
        let broker = Broker::new(endpoints)?;
        let publisher = Publisher::default();
        let high_water_mark = HighWaterMark::new(broker.clone(), publisher.clone());
        let budget = Budget::new(limits.memory_bytes);
        let catalog = Catalog::new(store.clone(), redis.clone(), budget.catalog_bytes());
        let announcer = Announcer::new(
            &endpoints.topology,
            publisher.clone(),
            store.clone(),
            redis.clone(),
        );
        let quotas = Quotas::new(store.clone(), limits.quotas);
        let artifacts = Artifacts::new(store.clone(), artifact_config, quotas.clone());
        let infra = Self {
            budget,
            quotas,
            health,
            vault,
            store,
            redis,
            broker,
            publisher,
            high_water_mark,
            catalog,
            announcer,
            artifacts,
        };
        let tasks = infra.spawn_connection_tasks(migrations);
        Ok((Arc::new(infra), tasks))
    }

    fn spawn_connection_tasks(&self, migrations: Option<Vec<Migration>>) -> ConnectionTasks {
        let health = &self.health;
        let postgres_monitor = self.store.clone().run_monitor(
            health.required_check("postgres"),
            migrations,
            self.high_water_mark.clone(),
        );
        let mark_raiser = self
            .store
            .clone()
            .run_high_water_mark_loop(self.high_water_mark.clone());
        // These checks are optional: calls are admitted, run and recorded without Redis and without
        // publishing, and only some calls have to wait.
        let redis_monitor = self.redis.clone().run_monitor(
            health.optional_check("redis"),
            health.optional_check("redis_eviction"),
        );
        let publisher = self
            .publisher
            .clone()
            .run_connection_loop(self.broker.clone(), health.optional_check("publishing"));
        let refusal_monitor = self
            .announcer
            .clone()
            .run_refusal_monitor(health.optional_check("events"));

        // Only the PostgreSQL monitor can end. The other tasks return `Infallible`.
        let never_ends = |never: Infallible| -> FatalError { match never {} };
        let mut tasks = JoinSet::new();
        tasks.spawn(postgres_monitor);
        tasks.spawn(mark_raiser.map(never_ends));
        tasks.spawn(redis_monitor.map(never_ends));
        tasks.spawn(publisher.map(never_ends));
        tasks.spawn(refusal_monitor.map(never_ends));
        ConnectionTasks(tasks)
    }

    pub fn topology(&self) -> &Topology {
        self.broker.topology()
    }
}

/// A growing, jittered delay between attempts to reach a service that is unavailable.
#[derive(Default)]
pub struct ReconnectBackoff {
    failures: u32,
}

impl ReconnectBackoff {
    pub async fn wait(&mut self) {
        tokio::time::sleep(self.next_delay()).await;
    }

    pub fn next_delay(&mut self) -> Duration {
        self.failures = self.failures.saturating_add(1);
        delay::before_reconnect(self.failures - 1, fastrand::f64())
    }
}

//! The connection to PostgreSQL, and the SQL that coordinators and workers share. SQL that only a
//! coordinator runs is kept beside the feature that it serves.
//!
//! Every write is one statement that carries its own guard, so no transaction is ever open between
//! two round trips and a dropped future cannot leave one behind. Losing a race is a return value.
//! Times are the database's.

pub mod announcements;
pub mod artifacts;
pub mod checkpoints;
pub mod children;
pub mod credentials;
pub mod duplicates;
pub mod execution;
pub mod executions;
pub mod grants;
mod heartbeat;
pub mod internal_calls;
pub mod keyring;
pub mod lanes;
mod monitor;
mod pool;
pub mod replies;
mod restore_detection;
pub mod servers;
pub mod session_memory;
pub mod storage;
mod stored_call;
pub mod tools;
pub mod transitions;
pub mod triggers;
pub mod workers;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sqlx::postgres::{PgArguments, PgConnectOptions, PgRow};
use sqlx::query::QueryAs;
use sqlx::{ConnectOptions, Connection, FromRow, Postgres};
use tokio::sync::watch;
use tokio::time::timeout;

use self::pool::{PlanMode, Pool};
use crate::crypto::vault::Vault;
use crate::{BadSetting, Endpoints, ReconnectBackoff};

pub use execution::{COORDINATOR_POOL, Execution};
pub use heartbeat::find_stall;
pub use monitor::{FatalError, Migration, describe_server};
pub use stored_call::{
    CallRelations, ContextInputs, HookProgress, Inherited, Maker, ResumePoint, StoredCall,
    UpstreamKey,
};

const QUERY_TIMEOUT: Duration = Duration::from_secs(10);
/// The size of the reporting pool. Only a coordinator opens these connections.
pub const REPORTING_CONNECTIONS: u32 = 4;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("PostgreSQL: {0}")]
    Database(#[from] sqlx::Error),
    #[error("PostgreSQL did not answer in time")]
    TimedOut,
    #[error("PostgreSQL is away")]
    Unavailable,
    #[error(transparent)]
    Setting(#[from] BadSetting),
}

impl StoreError {
    fn sql_state(&self) -> Option<String> {
        let Self::Database(sqlx::Error::Database(error)) = self else {
            return None;
        };
        error.code().map(Into::into)
    }

    /// Returns whether the data was at fault, so that the same statement would fail again.
    pub fn is_data_error(&self) -> bool {
        self.sql_state().is_some_and(|code| {
            ["22", "23", "54"]
                .iter()
                .any(|class| code.starts_with(class))
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Availability {
    Starting,
    Up { since_outage: Option<Instant> },
    Down,
}

/// The connection pools to PostgreSQL, and whether it is available.
#[derive(Clone)]
pub struct Store {
    pool: Pool,
    /// The pool for the four writes that every call makes.
    hot_path_pool: Pool,
    /// The pool for searches, the graph and reports, which must not take connections from calls.
    reporting_pool: Pool,
    availability: watch::Sender<Availability>,
    /// Set when a statement finds the disk full, and cleared by the monitor once it finds space.
    suspects_disk_full: Arc<AtomicBool>,
    stall_seen_at: Arc<Mutex<Option<Instant>>>,
    query_timeout: Duration,
    pub vault: Vault,
}

pub type Query<'q, T> = QueryAs<'q, Postgres, T, PgArguments>;

impl Store {
    pub(crate) fn new(
        endpoints: &Endpoints,
        connections: u32,
        vault: Vault,
    ) -> Result<Self, BadSetting> {
        let options = connect_options(endpoints)?;
        let hot_path_connections = (connections / 3).max(2).min(connections - 1);
        let pool = Pool::new(
            &options,
            PlanMode::Custom,
            connections - hot_path_connections,
        );
        let hot_path_pool = Pool::new(&options, PlanMode::Generic, hot_path_connections);
        let reporting_pool = Pool::new(&options, PlanMode::Unrestricted, REPORTING_CONNECTIONS);
        Ok(Self {
            pool,
            hot_path_pool,
            reporting_pool,
            availability: watch::Sender::new(Availability::Starting),
            suspects_disk_full: Arc::default(),
            stall_seen_at: Arc::default(),
            query_timeout: QUERY_TIMEOUT,
            vault,
        })
    }

    /// Returns a store with one connection of its own, which no other work can hold up.
    pub fn with_dedicated_connection(&self, query_timeout: Duration) -> Self {
        Self {
            pool: Pool::new(self.pool.options(), PlanMode::Custom, 1),
            query_timeout,
            ..self.clone()
        }
    }

    pub fn is_up(&self) -> bool {
        matches!(*self.availability.borrow(), Availability::Up { .. })
    }

    /// Returns whether PostgreSQL has been available without a break for `span`, or ever since this
    /// process first reached it.
    pub fn has_been_up_for(&self, span: Duration) -> bool {
        let availability = *self.availability.borrow();
        match availability {
            Availability::Up { since_outage } => since_outage.is_none_or(|at| at.elapsed() >= span),
            Availability::Starting | Availability::Down => false,
        }
    }

    fn mark_down(&self) {
        if self.is_up() {
            self.availability.send_replace(Availability::Down);
        }
    }

    pub async fn until_up(&self) {
        let _ = self
            .availability
            .subscribe()
            .wait_for(|availability| matches!(availability, Availability::Up { .. }))
            .await;
    }

    pub async fn until_down_for(&self, span: Duration) {
        loop {
            let _ = self
                .availability
                .subscribe()
                .wait_for(|availability| *availability == Availability::Down)
                .await;
            if timeout(span, self.until_up()).await.is_err() {
                return;
            }
        }
    }

    /// Retries `operation` through an outage. It gives up only on an error that the data caused.
    pub async fn retry_until_available<T, F>(
        &self,
        mut operation: impl FnMut() -> F,
    ) -> Result<T, StoreError>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        let mut backoff = ReconnectBackoff::default();
        loop {
            match operation().await {
                Err(error) if !error.is_data_error() => {
                    if self.is_up() {
                        tracing::warn!(%error, "trying a statement again");
                    }
                    backoff.wait().await;
                    self.until_up().await;
                }
                done => return done,
            }
        }
    }

    pub async fn fetch_all<T>(&self, query: Query<'_, T>) -> Result<Vec<T>, StoreError>
    where
        T: for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        self.fetch_all_on(&self.pool, query).await
    }

    pub async fn fetch_all_reporting<T>(&self, query: Query<'_, T>) -> Result<Vec<T>, StoreError>
    where
        T: for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        self.fetch_all_on(&self.reporting_pool, query).await
    }

    pub async fn execute_reporting(&self, query: Query<'_, ()>) -> Result<(), StoreError> {
        self.fetch_all_reporting(query).await.map(drop)
    }

    /// Runs a statement that returns one number.
    pub async fn fetch_number_reporting(
        &self,
        query: Query<'_, (i64,)>,
    ) -> Result<i64, StoreError> {
        Ok(self
            .fetch_all_reporting(query)
            .await?
            .pop()
            .map_or(0, |(count,)| count))
    }

    async fn fetch_all_on<T>(&self, pool: &Pool, query: Query<'_, T>) -> Result<Vec<T>, StoreError>
    where
        T: for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        if !self.is_up() {
            return Err(StoreError::Unavailable);
        }
        let rows = timeout(self.query_timeout, Box::pin(pool.fetch(query)))
            .await
            .map_err(|_| StoreError::TimedOut)?;
        if rows
            .as_ref()
            .is_err_and(|error| error.sql_state().as_deref() == Some(heartbeat::DISK_FULL))
        {
            self.suspects_disk_full.store(true, Ordering::SeqCst);
        }
        rows
    }

    pub async fn fetch_optional<T>(&self, query: Query<'_, T>) -> Result<Option<T>, StoreError>
    where
        T: for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        Ok(self.fetch_all(query).await?.into_iter().next())
    }

    pub async fn execute(&self, query: Query<'_, ()>) -> Result<(), StoreError> {
        self.fetch_all(query).await.map(drop)
    }
}

pub(crate) fn connect_options(endpoints: &Endpoints) -> Result<PgConnectOptions, BadSetting> {
    let has_scheme = ["postgres://", "postgresql://"]
        .iter()
        .any(|scheme| endpoints.postgres_url.starts_with(scheme));
    let options = endpoints
        .postgres_url
        .parse::<PgConnectOptions>()
        .ok()
        .filter(|_| has_scheme);
    let mut options = options.ok_or_else(|| BadSetting {
        variable: "POSTGRES_URL",
        problem: "must look like postgres://USER:PASSWORD@HOST:5432/DATABASE".to_owned(),
    })?;
    if let Some(roots) = &endpoints.trusted_roots {
        options = options.ssl_root_cert_from_pem(roots.clone().into_bytes());
    }
    Ok(options
        .application_name("toolbus")
        .disable_statement_logging())
}

/// Opens one connection outside the pools.
async fn connect(options: &PgConnectOptions) -> Result<sqlx::PgConnection, StoreError> {
    Ok(
        timeout(QUERY_TIMEOUT, sqlx::PgConnection::connect_with(options))
            .await
            .map_err(|_| StoreError::TimedOut)??,
    )
}

/// Returns one column of a batch, as the array that `unnest` takes.
pub fn column<'a, R, T>(rows: &[&'a R], field: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(|row| field(row)).collect()
}

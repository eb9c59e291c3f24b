//! Connections to PostgreSQL. The driver's own pool is not used because it makes a round trip at
//! every release, with no timeout.

use std::time::Duration;

use deadpool::managed::{
    self, Manager, Metrics, Object, PoolError, QueueMode, RecycleError, RecycleResult,
};
use sqlx::postgres::{PgConnectOptions, PgRow};
use sqlx::{Connection, Executor, FromRow, PgConnection};

use super::{Query, StoreError, connect, restore_detection};

const PING_TIMEOUT: Duration = Duration::from_secs(2);
/// A connection that has been idle this long is pinged before use, since the server may have
/// restarted.
const PING_AFTER_IDLE: Duration = Duration::from_millis(1500);
/// The executions table goes from empty to huge between two runs of ANALYZE, so the statistics
/// mislead. Every statement here is written for index lookups in nested loops, and these settings
/// leave the planner no other choice. The last two settings free the locks of a client that has
/// frozen.
const SESSION_SETTINGS: &str = "
    SET enable_seqscan = off;
    SET enable_bitmapscan = off;
    SET enable_hashjoin = off;
    SET enable_mergejoin = off;
    SET jit = off;
    SET statement_timeout = '10s';
    SET tcp_user_timeout = '15s'";

/// How the connections of a pool plan their statements.
#[derive(Clone, Copy)]
pub(super) enum PlanMode {
    /// Plans each execution of a statement afresh.
    Custom,
    /// Plans each statement once. Use it only for statements that can reach each table through just
    /// one index, whatever the table's size.
    Generic,
    /// Plans each execution afresh, and allows every kind of join and bitmap scans, which text
    /// indexes need.
    Unrestricted,
}

#[derive(Clone)]
pub(super) struct Pool(managed::Pool<Connector>);

struct Connector(PgConnectOptions, PlanMode);

impl Manager for Connector {
    type Type = PgConnection;
    type Error = StoreError;

    async fn create(&self) -> Result<PgConnection, StoreError> {
        let plan_mode = match self.1 {
            PlanMode::Custom => "SET plan_cache_mode = force_custom_plan",
            PlanMode::Generic => "SET plan_cache_mode = force_generic_plan",
            PlanMode::Unrestricted => {
                "SET plan_cache_mode = force_custom_plan;
                RESET enable_bitmapscan;
                RESET enable_hashjoin;
                RESET enable_mergejoin;
                SET max_parallel_workers_per_gather = 0;
                SET hnsw.ef_search = 100;
                -- pgvector has iterative scans from version 0.8 on.
                SELECT set_config('hnsw.iterative_scan', 'relaxed_order', false)
                FROM pg_extension
                WHERE extname = 'vector' AND extversion !~ '^0[.][0-7][.]'"
            }
        };
        let mut connection = connect(&self.0).await?;
        for settings in [SESSION_SETTINGS, plan_mode] {
            connection.execute(settings).await?;
        }
        if restore_detection::is_checked(&mut connection).await? {
            Ok(connection)
        } else {
            Err(StoreError::Unavailable)
        }
    }

    async fn recycle(
        &self,
        connection: &mut PgConnection,
        metrics: &Metrics,
    ) -> RecycleResult<StoreError> {
        let is_alive = metrics.last_used() < PING_AFTER_IDLE
            || matches!(
                tokio::time::timeout(PING_TIMEOUT, connection.ping()).await,
                Ok(Ok(()))
            );
        if is_alive {
            Ok(())
        } else {
            Err(RecycleError::Backend(StoreError::Unavailable))
        }
    }
}

impl Pool {
    pub(super) fn new(options: &PgConnectOptions, plan_mode: PlanMode, connections: u32) -> Self {
        let pool = managed::Pool::builder(Connector(options.clone(), plan_mode))
            .max_size(connections as usize)
            .queue_mode(QueueMode::Lifo);
        Self(
            pool.build()
                .expect("a pool without timeouts needs no runtime"),
        )
    }

    pub(super) fn options(&self) -> &PgConnectOptions {
        &self.0.manager().0
    }

    /// Runs a query on a pooled connection. The caller must apply a timeout.
    pub(super) async fn fetch<T>(&self, query: Query<'_, T>) -> Result<Vec<T>, StoreError>
    where
        T: for<'r> FromRow<'r, PgRow> + Send + Unpin,
    {
        let borrowed = self.0.get().await.map_err(|error| {
            if let PoolError::Backend(error) = error {
                error
            } else {
                StoreError::Unavailable
            }
        })?;
        let mut borrowed = CloseOnDrop(Some(borrowed));
        let Some(connection) = &mut borrowed.0 else {
            return Err(StoreError::Unavailable);
        };
        let rows = query
            .fetch_all(&mut **connection)
            .await
            .map_err(StoreError::from);
        // Otherwise each connection keeps buffers as large as its largest row.
        connection.shrink_buffers();
        // Keep the connection only after success or a data error. Any other error may come from a
        // demoted server, and only a new connection reaches the new primary.
        borrowed
            .0
            .take_if(|_| rows.as_ref().err().is_none_or(StoreError::is_data_error));
        rows
    }
}

/// Closes its connection when dropped, unless the connection was taken out after a statement that
/// ran to the end.
struct CloseOnDrop(Option<Object<Connector>>);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}

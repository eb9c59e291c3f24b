//! `toolbus bench record`: what a call leaves on PostgreSQL's disk, whether retention gives that
//! back, and what an open snapshot does to the rate.

use std::time::Duration;

use sqlx::{Connection, Executor, PgConnection};
use tokio::time::sleep;

use super::{BenchStack, SLOTS_PER_WORKER};
use crate::bench::load_generator::BenchTool;
use crate::bench::{Args, DEFAULT_CALLS, column_medians, real_tools};

/// The growth of the tables is measured over this many batches of calls, after as many again.
const BATCHES: u32 = 4;
/// A snapshot has been open for this many batches of calls before the rate is measured under it.
const BATCHES_UNDER_SNAPSHOT: u32 = 10;
/// Tables that grow with each call, and for each what is measured of it.
const PARTS: [(&str, &str); 3] = [
    ("its row", "pg_table_size('executions')"),
    ("its indexes", "pg_indexes_size('executions')"),
    ("its audit entry", "pg_total_relation_size('audit')"),
];

impl BenchStack {
    pub(super) async fn run_record_suite(&mut self, args: &Args) -> anyhow::Result<()> {
        let _workers = [
            self.start_worker(SLOTS_PER_WORKER).await?,
            self.start_worker(SLOTS_PER_WORKER).await?,
        ];
        let tool = real_tools::register_post(&self.http, None).await?;
        let database = &mut PgConnection::connect(&self.endpoints.postgres_url).await?;
        self.measure_disk(args, tool, database).await?;
        self.measure_retention(args, tool, database).await?;
        self.measure_snapshots(args, tool, database).await
    }

    /// Sends one batch of calls, and returns their rate.
    async fn send_batch(&self, args: &Args, tool: BenchTool) -> anyhow::Result<f64> {
        let calls = args.calls.unwrap_or(DEFAULT_CALLS);
        let measured = self.generator.measure(tool, calls, args.in_flight).await?;
        Ok(measured.calls_per_second)
    }

    /// A table that has run for days holds few old versions of rows for its size, because
    /// autovacuum has freed their space for later calls. A plain vacuum after each batch stands in
    /// for that.
    async fn measure_disk(
        &mut self,
        args: &Args,
        tool: BenchTool,
        database: &mut PgConnection,
    ) -> anyhow::Result<()> {
        const WAL_BYTES: &str = "SELECT (pg_current_wal_lsn() - '0/0')::float8";
        let mut sizes = Vec::new();
        let mut wal = Vec::<f64>::new();
        for _ in 0..2 {
            for _ in 0..BATCHES {
                self.send_batch(args, tool).await?;
                vacuum(database).await?;
            }
            sizes.push(measure_parts(database).await?);
            wal.push(
                sqlx::query_scalar(WAL_BYTES)
                    .fetch_one(&mut *database)
                    .await?,
            );
        }
        let calls = f64::from(BATCHES * args.calls.unwrap_or(DEFAULT_CALLS));
        let growth = |part: usize| (sizes[1][part] - sizes[0][part]) / calls;
        for (part, (name, _)) in PARTS.into_iter().enumerate() {
            self.record_figure(format!("bytes for a call: {name}"), growth(part));
        }
        self.record_figure(
            "bytes for a call: in all",
            (0..PARTS.len()).map(growth).sum(),
        );
        self.record_figure("bytes of WAL for a call", (wal[1] - wal[0]) / calls);
        Ok(())
    }

    /// Retention counts in days, so this deletes the oldest calls itself, as the sweeper would.
    async fn measure_retention(
        &mut self,
        args: &Args,
        tool: BenchTool,
        database: &mut PgConnection,
    ) -> anyhow::Result<()> {
        const DELETE_OLDEST: &str = "
            DELETE FROM executions WHERE id IN (SELECT id FROM executions ORDER BY id LIMIT $1)";
        const SIZE: &str = "SELECT pg_total_relation_size('executions')";
        let calls = args.calls.unwrap_or(DEFAULT_CALLS);
        let mut sizes = Vec::<i64>::new();
        for _ in 0..2 {
            for _ in 0..BATCHES {
                self.send_batch(args, tool).await?;
                let delete = sqlx::query(DELETE_OLDEST).bind(i64::from(calls));
                delete.execute(&mut *database).await?;
                vacuum(database).await?;
            }
            sizes.push(sqlx::query_scalar(SIZE).fetch_one(&mut *database).await?);
        }
        let growth = (sizes[1] - sizes[0]) as f64 / f64::from(BATCHES * calls);
        self.record_figure("bytes for a call while as many are deleted", growth);
        Ok(())
    }

    async fn measure_snapshots(
        &mut self,
        args: &Args,
        tool: BenchTool,
        database: &mut PgConnection,
    ) -> anyhow::Result<()> {
        let mut rounds = Vec::new();
        for _ in 0..args.rounds {
            // This is how `pg_dump` holds its snapshot.
            database
                .execute("BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; SELECT 1")
                .await?;
            for _ in 0..BATCHES_UNDER_SNAPSHOT {
                self.send_batch(args, tool).await?;
            }
            let under_snapshot = self.send_batch(args, tool).await?;
            database.execute("COMMIT").await?;
            vacuum(database).await?;
            let without = self.send_batch(args, tool).await?;
            rounds.push([under_snapshot, without, 100.0 * under_snapshot / without]);
        }
        let [under_snapshot, without, share] = column_medians(&rounds);
        self.record_figure("calls a second under a snapshot", under_snapshot);
        self.record_figure("calls a second without one", without);
        self.record_figure("% of the rate under a snapshot", share);
        Ok(())
    }
}

/// Waits until every call has its audit entry, and vacuums.
async fn vacuum(database: &mut PgConnection) -> sqlx::Result<()> {
    const IS_SEALING: &str = "SELECT EXISTS (SELECT FROM audit_pending)";
    while sqlx::query_scalar(IS_SEALING)
        .fetch_one(&mut *database)
        .await?
    {
        sleep(Duration::from_millis(100)).await;
    }
    database
        .execute("VACUUM executions, audit, audit_pending")
        .await?;
    Ok(())
}

async fn measure_parts(database: &mut PgConnection) -> sqlx::Result<Vec<f64>> {
    let sizes = PARTS.map(|(_, size)| size).join(", ");
    let query = sqlx::AssertSqlSafe(format!("SELECT ARRAY[{sizes}]::float8[]"));
    sqlx::query_scalar(query).fetch_one(database).await
}

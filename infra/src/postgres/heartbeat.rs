//! Checks that the database commits, and diagnoses why when it does not.
//!
//! A server that answers may still commit nothing: its synchronous standby may be frozen, or its
//! disk full. Workers cannot renew leases then, so the heartbeat row also tells every coordinator
//! since when commits have been succeeding.

use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use sqlx::postgres::PgConnectOptions;
use sqlx::{Executor, PgConnection};
use tokio::time::{sleep, timeout};

use super::{QUERY_TIMEOUT, Store, StoreError, connect, connect_options};
use crate::Endpoints;
use crate::health::HealthCheck;

/// A longer gap between two heartbeats is a stall. The SQL here and the reconciler's query for
/// due executions repeat this value.
const STALL_THRESHOLD: Duration = Duration::from_secs(3);
const STALL_POLL_INTERVAL: Duration = Duration::from_secs(1);
pub(super) const DISK_FULL: &str = "53100";

const STANDBY_PROBLEM: &str = "commits wait for a synchronous standby that does not answer";
const DISK_PROBLEM: &str = "PostgreSQL has no disk space left for new rows";

/// One process in a fleet writes the heartbeat, and the others find it fresh and write nothing. In
/// a stall they all wait for the row's lock.
const WRITE_HEARTBEAT: &str = "
    UPDATE heartbeat
    SET beat_at = clock_timestamp(),
        steady_since = CASE
            WHEN beat_at < clock_timestamp() - interval '3 s' THEN clock_timestamp()
            ELSE steady_since
        END
    WHERE beat_at < clock_timestamp() - interval '500 ms'";
const RESET_STEADY_SINCE: &str = "UPDATE heartbeat SET steady_since = clock_timestamp()";
/// The heartbeat row is updated within its own page, so only creating a table shows whether the
/// disk has space. The table is rolled back.
const PROBE_DISK_SPACE: &str = "
    DO $$ BEGIN
        -- Probes the tablespace that holds the executions.
        PERFORM set_config('default_tablespace', coalesce((
            SELECT spcname FROM pg_tablespace t, pg_class c
            WHERE t.oid = c.reltablespace AND c.oid = 'executions'::regclass), ''), true);
        EXECUTE format(
            'CREATE UNLOGGED TABLE %I AS SELECT repeat(''x'', 1000) FROM generate_series(1, 4000)',
            'space_probe_' || pg_backend_pid());
        RAISE 'undo';
    EXCEPTION WHEN raise_exception OR insufficient_privilege THEN NULL;
    END $$";

#[derive(sqlx_macros::FromRow)]
struct StallDiagnosis {
    waits_for_standby: bool,
    is_beat_under_way: bool,
    /// The stall has lasted so long that the first heartbeat after it will reset `steady_since`,
    /// even if an earlier heartbeat commits late.
    is_certain: bool,
}

impl Store {
    /// Returns once the database has committed a write and has disk space. Until then the store is
    /// marked down.
    pub(super) async fn until_committing(
        &self,
        connection: &mut PgConnection,
        check: &HealthCheck,
    ) -> Result<(), StoreError> {
        let mut sql = WRITE_HEARTBEAT;
        loop {
            let asked_at = Instant::now();
            match self.commit_watching_for_stall(connection, sql, check).await {
                Err(error) if error.sql_state().as_deref() == Some(DISK_FULL) => {
                    self.suspects_disk_full.store(true, Ordering::SeqCst)
                }
                Ok(()) if sql == RESET_STEADY_SINCE => *self.stall_seen_at.lock() = Some(asked_at),
                done => done?,
            }
            if !self.suspects_disk_full.load(Ordering::SeqCst) {
                return Ok(());
            }
            // A statement has failed for lack of space, so the store goes down once even if space
            // has been freed since.
            if sql == RESET_STEADY_SINCE && has_disk_space(connection).await? {
                self.suspects_disk_full.store(false, Ordering::SeqCst);
                return Ok(());
            }
            self.mark_down();
            check.fail(DISK_PROBLEM);
            if std::mem::replace(&mut sql, RESET_STEADY_SINCE) == RESET_STEADY_SINCE {
                sleep(STALL_POLL_INTERVAL).await;
            }
        }
    }

    /// Runs `sql`, and diagnoses the stall if it is slow. It keeps waiting on one connection: a
    /// commit that waits for a standby outlives its client, so retrying on new connections would
    /// exhaust them.
    async fn commit_watching_for_stall(
        &self,
        connection: &mut PgConnection,
        sql: &'static str,
        check: &HealthCheck,
    ) -> Result<(), StoreError> {
        let began = Instant::now();
        let mut committed = connection.execute(sql);
        let mut wait = STALL_THRESHOLD;
        loop {
            if let Ok(done) = timeout(wait, &mut committed).await {
                return Ok(done.map(drop)?);
            }
            wait = STALL_POLL_INTERVAL;
            let asked_at = Instant::now();
            let stall = timeout(STALL_THRESHOLD, diagnose_stall(self.pool.options()))
                .await
                .map_err(|_| StoreError::TimedOut)??;
            if !stall.is_beat_under_way && began.elapsed() > QUERY_TIMEOUT {
                return Err(StoreError::TimedOut);
            }
            if stall.waits_for_standby || began.elapsed() > QUERY_TIMEOUT {
                self.mark_down();
                check.fail(if stall.waits_for_standby {
                    STANDBY_PROBLEM
                } else {
                    "a commit has not ended in 10 s"
                });
            }
            if stall.is_certain {
                *self.stall_seen_at.lock() = Some(asked_at);
            }
        }
    }

    /// Returns when the database was last seen to be stalled. No lease can be reaped for a whole
    /// lease period after that moment.
    pub fn last_stall_seen_at(&self) -> Option<Instant> {
        *self.stall_seen_at.lock()
    }
}

async fn diagnose_stall(options: &PgConnectOptions) -> Result<StallDiagnosis, StoreError> {
    const DIAGNOSE: &str = "
        SELECT
            coalesce(
                bool_or(wait_event = 'SyncRep' AND query_start < now() - interval '1 s'),
                false) AS waits_for_standby,
            coalesce(bool_or(query ~ '^\\s*UPDATE heartbeat'), false) AS is_beat_under_way,
            (SELECT beat_at < now() - interval '6 s' FROM heartbeat) AS is_certain
        FROM pg_stat_activity
        WHERE datname = current_database() AND state = 'active'";
    Ok(sqlx::query_as(DIAGNOSE)
        .fetch_one(&mut connect(options).await?)
        .await?)
}

async fn has_disk_space(connection: &mut PgConnection) -> Result<bool, StoreError> {
    let tried = timeout(QUERY_TIMEOUT, connection.execute(PROBE_DISK_SPACE))
        .await
        .map_err(|_| StoreError::TimedOut)?;
    match tried.map_err(StoreError::from) {
        Err(error) if error.sql_state().as_deref() == Some(DISK_FULL) => Ok(false),
        tried => tried.map(|_| true),
    }
}

/// Returns the reason why a migrated database accepts no new rows, or `None` if it does accept
/// them. It commits nothing itself.
pub async fn find_stall(endpoints: &Endpoints) -> Result<Option<&'static str>, StoreError> {
    let options = connect_options(endpoints)?;
    if timeout(QUERY_TIMEOUT, diagnose_stall(&options))
        .await
        .map_err(|_| StoreError::TimedOut)??
        .waits_for_standby
    {
        return Ok(Some(STANDBY_PROBLEM));
    }
    let mut connection = connect(&options).await?;
    connection.execute("SET synchronous_commit = off").await?;
    Ok((!has_disk_space(&mut connection).await?).then_some(DISK_PROBLEM))
}

//! Detects that the database has been restored from a backup, before this process does anything
//! else with it.
//!
//! A restored dump is easy to detect, since loading it creates new tables. But a copy of
//! PostgreSQL's files looks just like a server that has crashed, and point-in-time recovery looks
//! just like a failover. Only something outside the database can tell them apart, and that is the
//! high-water mark: a restored copy's mark is lower than the one in the broker.

use std::convert::Infallible;
use std::time::Duration;

use sqlx::{Connection, Executor, PgConnection};
use tokio::time::{sleep, timeout};

use super::Store;
use crate::amqp::{BusError, HighWaterMark};

/// The mark is raised this often. A claim has it raised sooner, but never within
/// `MIN_RAISE_INTERVAL`.
const MAX_RAISE_INTERVAL: Duration = Duration::from_secs(5);
const MIN_RAISE_INTERVAL: Duration = Duration::from_millis(250);

macro_rules! read_own_mark {
    () => {
        "SELECT mark,
            server_started_at IS NOT DISTINCT FROM pg_postmaster_start_time() AS is_checked
        FROM high_water_mark"
    };
}

#[derive(sqlx_macros::FromRow)]
struct DatabaseMark {
    mark: i64,
    /// Some process has compared the mark with the broker's since this server started.
    is_checked: bool,
}

#[derive(Debug, PartialEq)]
enum RestoreVerdict {
    Current,
    Restored,
    /// Only the broker can tell, and it is unavailable.
    Undecided,
}

/// Decides whether the database has been restored. `in_broker` is `None` if the broker cannot be
/// read, and `Some(None)` if it has no mark.
fn compare_marks(
    own: i64,
    in_memory: Option<i64>,
    in_broker: Option<Option<i64>>,
) -> RestoreVerdict {
    match in_memory.max(in_broker.flatten()) {
        Some(external_mark) if external_mark > own => RestoreVerdict::Restored,
        Some(_) => RestoreVerdict::Current,
        // No process has used this database yet.
        None if own == 0 => RestoreVerdict::Current,
        // An empty broker and new processes are typical of a restore, and nothing rules one out.
        None if in_broker.is_some() => RestoreVerdict::Restored,
        None => RestoreVerdict::Undecided,
    }
}

/// Checks for a restore, and marks the unfinished calls if there was one. The inner error means
/// that the database must not be used yet, and says why the broker cannot vouch for it.
pub(super) async fn check_for_restore(
    connection: &mut PgConnection,
    high_water_mark: &HighWaterMark,
) -> sqlx::Result<Result<(), BusError>> {
    // Read this before the database's mark, which can then only be the same or higher.
    let in_memory = high_water_mark.in_memory();
    let own: DatabaseMark = sqlx::query_as(read_own_mark!())
        .fetch_one(&mut *connection)
        .await?;
    if own.is_checked && in_memory <= Some(own.mark) {
        return mark_calls_if_restored(connection, false).await.map(Ok);
    }

    // The row lock admits one reader of the broker's marks at a time. The timeout releases the lock
    // if this process freezes.
    let mut transaction = connection.begin().await?;
    transaction
        .execute("SET LOCAL idle_in_transaction_session_timeout = '25s'")
        .await?;
    let own: DatabaseMark = sqlx::query_as(concat!(read_own_mark!(), " FOR UPDATE"))
        .fetch_one(&mut *transaction)
        .await?;
    // If another process has checked meanwhile, it found the mark as high as the broker's.
    let in_broker = if own.is_checked {
        Ok(Some(own.mark))
    } else {
        high_water_mark.read_from_broker().await
    };
    let readable = in_broker.as_ref().ok().copied();
    let verdict = compare_marks(own.mark, in_memory, readable);
    if verdict == RestoreVerdict::Undecided {
        return Ok(in_broker.map(drop));
    }
    const RECORD: &str = "
        UPDATE high_water_mark
        SET mark = greatest(mark, $1), server_started_at = pg_postmaster_start_time()";
    sqlx::query(RECORD)
        .bind(in_memory.max(readable.flatten()))
        .execute(&mut *transaction)
        .await?;
    mark_calls_if_restored(&mut transaction, verdict == RestoreVerdict::Restored).await?;
    transaction.commit().await.map(Ok)
}

/// Returns whether [`check_for_restore`] has passed since this connection's server started. A
/// server can come back from an older copy before a process notices that it was down.
pub(super) async fn is_checked(connection: &mut PgConnection) -> sqlx::Result<bool> {
    let own: DatabaseMark = sqlx::query_as(read_own_mark!())
        .fetch_one(connection)
        .await?;
    Ok(own.is_checked)
}

/// If the database is an older copy or comes from a dump, marks every unfinished call as restored
/// and makes it due. Fencing tokens and the high-water mark jump past any value that was issued
/// since the backup.
async fn mark_calls_if_restored(
    connection: &mut PgConnection,
    is_older_copy: bool,
) -> sqlx::Result<()> {
    const MARK: &str = "
        WITH restored AS (
            UPDATE provenance SET relation = tableoid, written_by = pg_current_xact_id()::xid
            -- Loading a dump gives the table a new id, or the row a new writing transaction.
            WHERE $1 OR relation <> tableoid OR written_by <> xmin
            RETURNING setval('fencing_tokens', nextval('fencing_tokens') + 1e9::bigint)
        ),
        leap AS (
            UPDATE high_water_mark SET mark = mark + 1e9::bigint
            WHERE EXISTS (SELECT FROM restored)
        ),
        streams AS (DELETE FROM event_streams WHERE EXISTS (SELECT FROM restored)),
        marked AS (
            UPDATE executions SET is_restored = true, due_at = now()
            WHERE due_at IS NOT NULL AND status IS NULL AND EXISTS (SELECT FROM restored)
            RETURNING 1
        )
        SELECT (SELECT count(*) FROM marked) FROM restored";
    let query = sqlx::query_scalar::<_, i64>(MARK).bind(is_older_copy);
    if let Some(unfinished) = query.fetch_optional(connection).await? {
        tracing::warn!(
            unfinished,
            "the database is from a backup; unfinished calls that are not repeatable end in E3109"
        );
    }
    Ok(())
}

impl Store {
    pub(crate) async fn run_high_water_mark_loop(
        self,
        high_water_mark: HighWaterMark,
    ) -> Infallible {
        loop {
            self.until_up().await;
            let raise = sqlx::query_as("UPDATE high_water_mark SET mark = mark + 1 RETURNING mark");
            let is_recorded = match self.fetch_optional::<(i64,)>(raise).await {
                Ok(Some((mark,))) => high_water_mark.record(mark).await,
                Ok(None) | Err(_) => false,
            };
            sleep(MIN_RAISE_INTERVAL).await;
            if is_recorded {
                let _ = timeout(MAX_RAISE_INTERVAL, high_water_mark.until_raise_requested()).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_database_is_current_only_where_something_outside_it_says_so() {
        let unavailable = None;
        let empty = Some(None);
        for (own, in_memory, in_broker, expected) in [
            (9, None, Some(Some(9)), RestoreVerdict::Current),
            (9, None, Some(Some(10)), RestoreVerdict::Restored),
            (9, Some(8), Some(Some(10)), RestoreVerdict::Restored),
            (9, Some(10), Some(Some(8)), RestoreVerdict::Restored),
            (9, Some(9), unavailable, RestoreVerdict::Current),
            (9, Some(9), empty, RestoreVerdict::Current),
            (9, None, empty, RestoreVerdict::Restored),
            (9, None, unavailable, RestoreVerdict::Undecided),
            (0, None, empty, RestoreVerdict::Current),
            (0, None, unavailable, RestoreVerdict::Current),
            (0, None, Some(Some(1)), RestoreVerdict::Restored),
        ] {
            assert_eq!(
                compare_marks(own, in_memory, in_broker),
                expected,
                "{own} {in_memory:?} {in_broker:?}"
            );
        }
    }
}

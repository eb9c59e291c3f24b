//! A lane is one tenant's calls in one pool. This module counts the calls in each lane.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use toolbus_schemas::TenantId;
use uuid::Uuid;

use super::{Store, StoreError, column};
use crate::amqp::work::Ticket;

#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, sqlx_macros::FromRow)]
pub struct LaneId {
    pub pool: String,
    pub tenant_id: TenantId,
}

#[derive(Clone, Debug, PartialEq)]
pub struct LaneLoad {
    pub lane: LaneId,
    /// The number of calls that are queued or running.
    pub active: i64,
    pub has_held: bool,
}

/// Follows the lanes from one survey to the next. The first survey reads every call that is held,
/// queued or running. A later one reads the active calls, the calls that have been held since, and
/// each lane's first held call.
///
/// Its cost thus grows neither with the backlog, nor with the old versions of rows that PostgreSQL
/// keeps until a vacuum, or for as long as a snapshot is open.
#[derive(Default)]
pub struct LaneSurvey {
    /// No active call was written by an earlier transaction than this.
    active_since: i64,
    /// The last survey saw the work of every transaction before this one.
    seen_until: i64,
    /// The rank of each lane's first held call.
    first_held: BTreeMap<LaneId, DateTime<Utc>>,
}

#[derive(sqlx_macros::FromRow)]
struct SurveyRow {
    seen_until: i64,
    /// The other columns are null in the one row that stands for no lanes.
    pool: Option<String>,
    tenant_id: Option<TenantId>,
    active: Option<i64>,
    active_since: Option<i64>,
    first_held: Option<DateTime<Utc>>,
}

impl LaneSurvey {
    /// Returns the lanes that have an active or a held call, in order, for the pools that
    /// `has_workers` accepts.
    pub async fn refresh(
        &mut self,
        store: &Store,
        has_workers: impl Fn(&str) -> bool,
    ) -> Result<Vec<LaneLoad>, StoreError> {
        const SURVEY: &str = "
            WITH seen AS (
                SELECT pool, tenant_id, written_by AS active_since, NULL::timestamptz AS rank_at
                FROM executions WHERE state IN ('queued', 'running') AND written_by >= $1
                    -- A running call that has a wait has given up its slot.
                    AND (claim IS NULL OR wait IS NULL)
                UNION ALL
                SELECT pool, tenant_id, NULL, rank_at
                FROM (
                    SELECT pool, tenant_id, rank_at FROM executions
                    WHERE state = 'held' AND written_by >= $2
                    ORDER BY written_by
                ) newly_held
                UNION ALL
                SELECT l.pool, l.tenant_id, NULL, first.rank_at
                FROM unnest($3::text[], $4::text[], $5::timestamptz[])
                    AS l(pool, tenant_id, rank_at),
                LATERAL (
                    SELECT rank_at FROM executions
                    WHERE state = 'held' AND pool = l.pool AND tenant_id = l.tenant_id
                        AND rank_at >= l.rank_at
                    ORDER BY rank_at LIMIT 1
                ) first
            )
            SELECT seen_until, lanes.*
            FROM (SELECT pg_snapshot_xmin(pg_current_snapshot())::text::bigint AS seen_until) s
            LEFT JOIN (
                SELECT pool, tenant_id, count(active_since) AS active,
                    min(active_since) AS active_since, min(rank_at) AS first_held
                -- The coordinators' pool has the empty name, and no window.
                FROM seen WHERE pool > ''
                GROUP BY pool, tenant_id
            ) lanes ON true";
        let is_served = |(lane, _): &(&LaneId, _)| has_workers(&lane.pool);
        let known: Vec<_> = self.first_held.iter().filter(is_served).collect();
        let known: Vec<_> = known.iter().collect();
        let query = sqlx::query_as(SURVEY)
            .bind(self.active_since)
            .bind(self.seen_until)
            .bind(column(&known, |(lane, _)| lane.pool.as_str()))
            .bind(column(&known, |(lane, _)| &lane.tenant_id))
            .bind(column(&known, |(_, rank)| **rank));
        let rows: Vec<SurveyRow> = store.fetch_all(query).await?;

        self.first_held.retain(|lane, _| !has_workers(&lane.pool));
        self.seen_until = rows.first().map_or(0, |row| row.seen_until);
        let oldest_writers = rows.iter().filter_map(|row| row.active_since);
        self.active_since = oldest_writers.fold(self.seen_until, i64::min);
        let mut loads = Vec::new();
        for row in rows {
            let Some((pool, tenant_id)) = row.pool.zip(row.tenant_id) else {
                continue;
            };
            let lane = LaneId { pool, tenant_id };
            if let Some(rank) = row.first_held {
                let first = self.first_held.entry(lane.clone()).or_insert(rank);
                *first = rank.min(*first);
            }
            if has_workers(&lane.pool) {
                loads.push(LaneLoad {
                    lane,
                    active: row.active.unwrap_or(0),
                    has_held: row.first_held.is_some(),
                });
            }
        }
        loads.sort_by(|a, b| a.lane.cmp(&b.lane));
        Ok(loads)
    }

    pub(super) fn active_since(&self) -> i64 {
        self.active_since
    }

    pub(super) fn first_held_rank(&self, lane: &LaneId) -> Option<DateTime<Utc>> {
        self.first_held.get(lane).copied()
    }
}

/// A queued execution, with the facts needed to build its work message.
#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub struct QueuedCall {
    #[sqlx(flatten)]
    pub lane: LaneId,
    pub tool_ref: Uuid,
    #[sqlx(flatten)]
    pub ticket: Ticket,
    pub bytes: i32,
}

#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub struct LaneBacklog {
    #[sqlx(flatten)]
    pub lane: LaneId,
    pub waiting: i64,
    pub running: i64,
    /// The calls that wait for approval, which no number of workers would start.
    pub undecided: i64,
    /// The calls that wait for a time or for other calls, which no worker would start either.
    pub dormant: i64,
    /// The age of the oldest call that lacks only a worker for its first attempt.
    pub oldest_seconds: f64,
}

/// Counts every unfinished call, so its cost grows with the backlog.
pub async fn count_unfinished(store: &Store) -> Result<Vec<LaneBacklog>, StoreError> {
    const COUNT: &str = "
        SELECT pool, tenant_id,
            count(*) - count(claim) - count(undecided) - count(dormant) AS waiting,
            count(claim) AS running,
            count(undecided) AS undecided,
            count(dormant) AS dormant,
            coalesce(extract(epoch FROM now() - min(in_line_since)), 0)::float8 AS oldest_seconds
        FROM (
            SELECT pool, tenant_id, claim,
                CASE WHEN wait = 'approval' AND state = 'delayed' THEN true END AS undecided,
                CASE WHEN wait IN ('run_at', 'sleep', 'child_calls', 'before_hooks', 'after_hooks')
                    AND state = 'delayed' THEN true END AS dormant,
                CASE WHEN state IN ('held', 'queued') AND wait IS NULL AND attempts = 0
                    THEN created_at END AS in_line_since
            FROM executions WHERE due_at IS NOT NULL AND status IS NULL AND NOT is_internal
            OFFSET 0
        ) e
        GROUP BY pool, tenant_id";
    store.fetch_all(sqlx::query_as(COUNT)).await
}

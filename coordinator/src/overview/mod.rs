//! Routes that report the caller's identity, and the recent calls, backlog and workers.

pub(crate) mod sql;

use axum::Json;
use axum::extract::State;
use chrono::{DateTime, TimeDelta, Utc};
use toolbus_infra::postgres::workers;
use toolbus_schemas::api::endpoints::{self, OverviewQuery};
use toolbus_schemas::api::{Identity, Overview, Point};
use toolbus_schemas::{CallError, Code, TenantId};

use crate::access::Principal;
use crate::ingress::http::extract::Query;
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App};
use sql::LatencyBucket;

const MAX_STORAGE_ROWS: usize = 20;
const MAX_POINTS: u32 = 90;
const MIN_STEP_SECONDS: u32 = 10;

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::GetIdentity::handled_by(identity),
        endpoints::GetOverview::handled_by(overview),
    ]
}

async fn identity(asker: Principal) -> Json<Identity> {
    let role = if let Principal::Member(bearer) = &asker {
        Some(bearer.role())
    } else {
        None
    };
    Json(Identity {
        tenant_id: asker.tenant_id().map(TenantId::to_string),
        role,
    })
}

async fn overview(
    State(app): State<App>,
    reader: Principal,
    Query(query): Query<OverviewQuery>,
) -> ApiResult<Json<Overview>> {
    let store = &app.coordinator.infra.store;
    let tenant_id = reader.tenant_id();
    let seconds = match query.minutes.unwrap_or(15) {
        minutes @ 1..=1440 => minutes * 60,
        _ => {
            return Err(
                CallError::for_field(Code::MALFORMED, "minutes", "must be from 1 to 1440").into(),
            );
        }
    };
    let step_seconds = seconds
        .div_ceil(MAX_POINTS)
        .next_multiple_of(MIN_STEP_SECONDS);
    let step = i64::from(step_seconds);
    let count = i64::from(seconds.div_ceil(step_seconds));
    let now = Utc::now().timestamp();
    let since =
        DateTime::from_timestamp(now - now % step - (count - 1) * step, 0).unwrap_or_default();
    let mut bands = sql::latency_buckets(store, tenant_id, since, step_seconds).await?;
    bands.sort_by(|a, b| a.most_ms.total_cmp(&b.most_ms));
    let backlogs = sql::backlogs(store, tenant_id, since).await?;
    let point = |first: i64, steps: i64| {
        let span = since + TimeDelta::seconds(first * step)
            ..since + TimeDelta::seconds((first + steps) * step);
        let backlog = backlogs
            .iter()
            .filter(|(at, _)| span.contains(at))
            .map(|(_, waiting)| *waiting)
            .max()
            .unwrap_or(0);
        Point {
            at: span.start,
            backlog,
            ..sum(&Vec::from_iter(
                bands.iter().filter(|band| span.contains(&band.at)),
            ))
        }
    };
    let workers = workers::loads(store).await?;
    let mut pools = app
        .coordinator
        .outstanding
        .loads(workers.iter().map(|worker| worker.pool.clone()), tenant_id);
    pools.iter_mut().for_each(|load| {
        load.workers = workers
            .iter()
            .filter(|worker| worker.pool == load.pool)
            .count() as i64
    });
    let quotas = &app.coordinator.infra.quotas;
    let mut storage = match tenant_id {
        Some(tenant_id) => quotas.tenant_usage(tenant_id).await?,
        None => quotas.all_usage_fullest_first().await?,
    };
    storage.truncate(MAX_STORAGE_ROWS);
    Ok(Json(Overview {
        storage,
        step_seconds,
        points: (0..count).map(|at| point(at, 1)).collect(),
        total: point(0, count),
        pools,
        workers,
    }))
}

/// Sums `bands`, which must be sorted by latency.
fn sum(bands: &[&LatencyBucket]) -> Point {
    let total =
        |field: fn(&LatencyBucket) -> i64| bands.iter().map(|band| field(band)).sum::<i64>();
    let calls = total(|band| band.calls);
    let percentile = |percent: i64| {
        let mut so_far = 0;
        let reaches = |band: &&&LatencyBucket| {
            so_far += band.calls;
            so_far * 100 >= calls * percent
        };
        bands.iter().find(reaches).map(|band| band.most_ms.ceil())
    };
    let failures = total(|band| band.failures);
    let cached = total(|band| band.cached);
    Point {
        calls,
        failures,
        cached,
        p50_ms: percentile(50),
        p95_ms: percentile(95),
        ..Point::default()
    }
}

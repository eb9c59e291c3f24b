//! The operator's routes for scheduled jobs.

use axum::Json;
use axum::extract::State;
use toolbus_schemas::api::endpoints;
use toolbus_schemas::api::{JobInfo, Page};

use super::sql;
use crate::ingress::http::authorize::{Audited, with_audit};
use crate::ingress::http::extract::PathId;
use crate::ingress::http::handler::{HandledBy, RouteHandler};
use crate::ingress::http::{ApiResult, App, no_such, single_page};

pub(crate) fn routes() -> Vec<RouteHandler> {
    vec![
        endpoints::ListJobs::handled_by(list),
        endpoints::RunJob::handled_by(run),
    ]
}

async fn list(State(app): State<App>) -> ApiResult<Json<Page<JobInfo>>> {
    Ok(single_page(sql::list(&app.coordinator.infra.store).await?))
}

async fn run(State(app): State<App>, PathId(name): PathId) -> ApiResult<Audited<JobInfo>> {
    let store = &app.coordinator.infra.store;
    sql::make_due(store, name.parse().map_err(|_| no_such("job"))?).await?;
    let job = sql::list(store)
        .await?
        .into_iter()
        .find(|job| job.name == name);
    Ok(with_audit(name, job.ok_or_else(|| no_such("job"))?))
}

//! The operator's routes for scheduled jobs.

use axum::Json;
use axum::extract::State;
use toolbus_schemas::api::{JobInfo, Page};

use super::sql;
use crate::ingress::http::authorize::{Changed, changed};
use crate::ingress::http::extract::Id;
use crate::ingress::http::{Answer, App, no_such, whole};

pub(crate) async fn list(State(app): State<App>) -> Answer<Json<Page<JobInfo>>> {
    Ok(whole(sql::list(&app.coordinator.backplane.store).await?))
}

pub(crate) async fn run(State(app): State<App>, Id(name): Id) -> Answer<Changed<JobInfo>> {
    let store = &app.coordinator.backplane.store;
    sql::make_due(store, name.parse().map_err(|_| no_such("job"))?).await?;
    let job = sql::list(store).await?.into_iter().find(|job| job.name == name);
    Ok(changed(name, job.ok_or_else(|| no_such("job"))?))
}

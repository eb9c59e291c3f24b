//! A project's A/B experiment between two rankings, and the recommendations made under it.

use chrono::{DateTime, Utc};
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::api::Ranking;
use uuid::Uuid;

use crate::projects::sql::ProjectId;

#[derive(Clone, Debug, sqlx_macros::FromRow)]
pub(crate) struct ExperimentArm {
    pub experiment: Uuid,
    arm: i32,
    pub ranking: Ranking,
    pub offered: i64,
    pub followed: i64,
    pub started_at: DateTime<Utc>,
}

pub(crate) async fn get(
    store: &Store,
    project: &ProjectId,
) -> Result<Option<[ExperimentArm; 2]>, StoreError> {
    let query = sqlx::query_as(
        "SELECT * FROM experiment_arms WHERE tenant_id = $1 AND project_id = $2 ORDER BY arm",
    );
    Ok(store
        .fetch_all_reporting(query.bind(&project.tenant_id).bind(&project.id))
        .await?
        .try_into()
        .ok())
}

/// Starts an experiment, which replaces any earlier one. It does nothing if there is no such
/// project.
pub(crate) async fn start(
    store: &Store,
    project: &ProjectId,
    rankings: [Ranking; 2],
) -> Result<(), StoreError> {
    const START: &str = "
        INSERT INTO experiment_arms (tenant_id, project_id, arm, experiment, ranking)
        SELECT tenant_id, id, arm, $3, ranking
        FROM projects, unnest($4::text[]) WITH ORDINALITY AS n(ranking, arm)
        WHERE tenant_id = $1 AND id = $2
        ON CONFLICT (tenant_id, project_id, arm)
        DO UPDATE SET experiment = $3,
            ranking = excluded.ranking,
            offered = 0,
            followed = 0,
            started_at = now()";
    let query = sqlx::query_as(START)
        .bind(&project.tenant_id)
        .bind(&project.id)
        .bind(Uuid::new_v4());
    store
        .execute_reporting(query.bind(rankings.map(Ranking::as_str)))
        .await
}

pub(crate) async fn end(store: &Store, project: &ProjectId) -> Result<bool, StoreError> {
    let query = sqlx::query_as(
        "DELETE FROM experiment_arms WHERE tenant_id = $1 AND project_id = $2 RETURNING 1",
    );
    Ok(!store
        .fetch_all_reporting::<()>(query.bind(&project.tenant_id).bind(&project.id))
        .await?
        .is_empty())
}

/// Records that `tools` were recommended to an agent. The commit does not wait for the disk: a lost
/// offer only shrinks the sample by one.
pub(crate) async fn record_offer(
    store: &Store,
    project: &ProjectId,
    arm: &ExperimentArm,
    agent_did: &str,
    tools: &[&str],
) -> Result<(), StoreError> {
    const OFFER: &str = "
        WITH counted AS (
            UPDATE experiment_arms
            SET offered = offered + 1
            WHERE (tenant_id, project_id, experiment, arm) = ($1, $2, $3, $4)
                AND (SELECT set_config('synchronous_commit', 'off', true)) IS NOT NULL
            RETURNING 1
        )
        INSERT INTO offers (tenant_id, project_id, experiment, arm, agent_did, tools)
        SELECT $1, $2, $3, $4, $5, $6
        FROM counted";
    let query = sqlx::query_as(OFFER)
        .bind(&project.tenant_id)
        .bind(&project.id)
        .bind(arm.experiment)
        .bind(arm.arm);
    store
        .execute_reporting(query.bind(agent_did).bind(tools))
        .await
}

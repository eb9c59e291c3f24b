//! Requests that a worker makes of the coordinators for a call that it runs, kept in the `asks`
//! table. Answering one takes further calls, which only a coordinator can admit.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use toolbus_schemas::bridge::DocumentContext;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{CallError, Json};
use uuid::Uuid;

use super::{Store, StoreError};

/// A coordinator has this long to answer.
pub const ANSWER_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum WorkerRequestKind {
    /// Read documents. The answer is a list of them.
    Documents(DocumentContext),
    /// Fetch the state that the call resumes from. The answer is that state.
    Restore,
    /// Copy the call's last checkpoint to the state bridge. Nobody waits for an answer.
    Mirror,
}

pub struct WorkerRequest {
    pub id: Uuid,
    pub execution_id: Uuid,
    /// `None` once the request has been answered, or if it cannot be read.
    pub question: Option<WorkerRequestKind>,
    pub round: i32,
    pub tries: i32,
}

/// Stores a request. If one with the same id still exists, its `round` is raised so that it is
/// handled once more.
pub async fn put(
    store: &Store,
    id: Uuid,
    execution_id: Uuid,
    question: &WorkerRequestKind,
) -> Result<(), StoreError> {
    const PUT: &str = "INSERT INTO asks (id, execution_id, question) VALUES ($1, $2, $3)
        ON CONFLICT (id) DO UPDATE SET round = asks.round + 1";
    let question = store.vault.seal(id.as_bytes(), to_bytes(question));
    store
        .execute(
            sqlx::query_as(PUT)
                .bind(id)
                .bind(execution_id)
                .bind(question),
        )
        .await
}

/// Takes due requests, which become due again once the answer timeout has passed. Mirror requests,
/// whose id is their call's id, have a separate limit.
pub async fn take_due(
    store: &Store,
    most_awaited: usize,
    most_mirrors: usize,
) -> Result<Vec<WorkerRequest>, StoreError> {
    const TAKE: &str = "
        UPDATE asks SET due_at = now() + $2 * interval '1 s' + interval '5 s', tries = tries + 1
        WHERE id = ANY(ARRAY(SELECT due.id FROM (VALUES (false, $1), (true, $3)) AS kinds(is_mirror, most),
            LATERAL (SELECT id FROM asks WHERE due_at <= now() AND (id = execution_id) = is_mirror
                ORDER BY due_at LIMIT most FOR UPDATE SKIP LOCKED) due))
        RETURNING id, execution_id, CASE WHEN answer IS NULL THEN question END, round, tries";
    let rows = store
        .fetch_all(
            sqlx::query_as(TAKE)
                .bind(most_awaited as i64)
                .bind(ANSWER_TIMEOUT.as_secs_f64())
                .bind(most_mirrors as i64),
        )
        .await?;
    let read = |(id, execution_id, question, round, tries): (Uuid, _, Option<Vec<u8>>, _, _)| {
        let question = question.and_then(|sealed| {
            serde_json::from_slice(&store.vault.open(id.as_bytes(), sealed).ok()?).ok()
        });
        WorkerRequest {
            id,
            execution_id,
            question,
            round,
            tries,
        }
    };
    Ok(rows.into_iter().map(read).collect())
}

pub async fn answer(
    store: &Store,
    id: Uuid,
    answer: &Result<Json, CallError>,
) -> Result<(), StoreError> {
    const ANSWER: &str =
        "UPDATE asks SET answer = $2, due_at = now() + interval '5 min' WHERE id = $1";
    store
        .execute(
            sqlx::query_as(ANSWER)
                .bind(id)
                .bind(store.vault.seal(id.as_bytes(), to_bytes(answer))),
        )
        .await
}

/// Returns the answer and deletes the request, once there is an answer.
pub async fn take_answer(
    store: &Store,
    id: Uuid,
) -> Result<Option<Result<Json, CallError>>, StoreError> {
    let query =
        sqlx::query_as("DELETE FROM asks WHERE id = $1 AND answer IS NOT NULL RETURNING answer")
            .bind(id);
    let sealed = store.fetch_optional::<(Vec<u8>,)>(query).await?;
    Ok(sealed.and_then(|(sealed,)| {
        serde_json::from_slice(&store.vault.open(id.as_bytes(), sealed).ok()?).ok()
    }))
}

/// Deletes the request. If it has been repeated meanwhile, it becomes due again instead.
pub async fn remove_unless_repeated(store: &Store, ask: &WorkerRequest) -> Result<(), StoreError> {
    let query = sqlx::query_as("DELETE FROM asks WHERE id = $1 AND round = $2 RETURNING 1")
        .bind(ask.id)
        .bind(ask.round);
    if store.fetch_optional::<()>(query).await?.is_none() {
        store
            .execute(
                sqlx::query_as("UPDATE asks SET due_at = now(), tries = 0 WHERE id = $1")
                    .bind(ask.id),
            )
            .await?;
    }
    Ok(())
}

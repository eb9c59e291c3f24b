//! Has the coordinators read a call's documents, and mirror and restore its checkpoints. Each of
//! these is an internal child call.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use toolbus_infra::postgres::transitions::insert::insert_internal;
use toolbus_infra::postgres::{Execution, Store, StoreError, internal_calls};
use toolbus_schemas::bridge::{Document, DocumentContext};
use toolbus_schemas::state::Purpose;
use toolbus_schemas::{CallError, Code, Json};
use uuid::Uuid;

use super::children::run_waiting_child_call;
use crate::Worker;

/// Long enough for a second coordinator to answer if the first has died.
const OUTCOME_TIMEOUT: Duration = internal_calls::TIMEOUT
    .saturating_mul(2)
    .saturating_add(Duration::from_secs(10));
const MIN_POLL_INTERVAL: Duration = Duration::from_millis(25);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(100);

pub(crate) async fn fetch_documents(
    worker: &Arc<Worker>,
    execution: &Execution,
    wanted: DocumentContext,
) -> Result<Vec<Document>, CallError> {
    let code = Code::DOCUMENTS_UNAVAILABLE;
    let documents = call_and_wait(
        worker,
        execution,
        Purpose::ReadDocuments,
        Some(&wanted),
        code,
    )
    .await?;
    documents
        .parse()
        .map_err(|_| CallError::new(code, "the documents cannot be read"))
}

/// Returns the mirrored state that the call resumes from.
pub(crate) async fn restore_mirrored(
    worker: &Arc<Worker>,
    execution: &Execution,
) -> Result<Json, CallError> {
    call_and_wait(
        worker,
        execution,
        Purpose::RestoreCheckpoint,
        None,
        Code::RESTORE_FAILED,
    )
    .await
}

/// Has the call's latest checkpoint mirrored, and returns the id of the internal call that does it.
/// A mirror reads the latest checkpoint when it starts, so a `previous` one that still waits will
/// do.
pub(crate) async fn request_mirror(
    store: &Store,
    execution: &Execution,
    previous: Option<Uuid>,
) -> Result<Uuid, StoreError> {
    if let Some(previous) = previous
        && internal_calls::is_waiting(store, previous).await?
    {
        return Ok(previous);
    }
    let id = Uuid::now_v7();
    insert_internal(store, id, execution, Purpose::MirrorCheckpoint, None).await?;
    Ok(id)
}

/// Makes an internal call and waits for its result. `timeout_code` is the error if none comes.
async fn call_and_wait(
    worker: &Arc<Worker>,
    parent: &Execution,
    purpose: Purpose,
    wanted: Option<&DocumentContext>,
    timeout_code: Code,
) -> Result<Json, CallError> {
    let store = &worker.infra.store;
    let id = Uuid::now_v7();
    let request =
        wanted.map(|wanted| internal_calls::seal_request(&worker.infra.vault, id, wanted));
    let wait = async {
        let insert = || insert_internal(store, id, parent, purpose, request.as_deref());
        store.retry_until_available(insert).await.ok()?;
        let mut interval = MIN_POLL_INTERVAL;
        loop {
            sleep(interval).await;
            if let Ok(Some(outcome)) = internal_calls::take_outcome(store, id).await {
                return Some(outcome);
            }
            // A failure here is harmless, since any other worker may run the child call too.
            interval = match run_waiting_child_call(worker, parent).await {
                Ok(Some(_)) => MIN_POLL_INTERVAL,
                Ok(None) | Err(_) => (interval * 5 / 4).min(MAX_POLL_INTERVAL),
            };
        }
    };
    let Ok(Some(outcome)) = timeout(OUTCOME_TIMEOUT, wait).await else {
        return Err(CallError::new(
            timeout_code,
            "no coordinator answered in time",
        ));
    };
    match outcome.error {
        Some(error) => Err(error),
        None => Ok(outcome
            .result
            .unwrap_or_else(|| serde_json::Value::Null.into())),
    }
}

//! Asks the coordinators for a call's documents or its mirrored state, and waits for the answer.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};
use toolbus_infra::amqp::work::WorkMessage;
use toolbus_infra::postgres::asks::{self, WorkerRequestKind};
use toolbus_infra::postgres::{Execution, StoreError, children};
use toolbus_schemas::bridge::{Document, DocumentContext};
use toolbus_schemas::{CallError, Code, Json};
use uuid::Uuid;

use crate::{Worker, claim};

/// Long enough for a second coordinator to answer if the first has died.
const ANSWER_TIMEOUT: Duration = asks::ANSWER_TIMEOUT
    .saturating_mul(2)
    .saturating_add(Duration::from_secs(10));
const POLL_INTERVAL: Duration = Duration::from_millis(25);

pub(crate) async fn fetch_documents(
    worker: &Arc<Worker>,
    execution: &Execution,
    wanted: DocumentContext,
) -> Result<Vec<Document>, CallError> {
    let answer = ask_coordinator(
        worker,
        execution,
        WorkerRequestKind::Documents(wanted),
        Code::DOCUMENTS_UNAVAILABLE,
    )
    .await?;
    answer
        .parse()
        .map_err(|_| CallError::new(Code::DOCUMENTS_UNAVAILABLE, "the documents cannot be read"))
}

/// Asks a question and waits for the answer. `code` is the error to give if none comes.
pub(crate) async fn ask_coordinator(
    worker: &Arc<Worker>,
    execution: &Execution,
    question: WorkerRequestKind,
    code: Code,
) -> Result<Json, CallError> {
    let store = &worker.infra.store;
    let id = Uuid::new_v4();
    let wait = async {
        store
            .retry_until_available(|| asks::put(store, id, execution.id, &question))
            .await
            .ok()?;
        loop {
            sleep(POLL_INTERVAL).await;
            if let Ok(Some(answer)) = asks::take_answer(store, id).await {
                return Some(answer);
            }
            // A failure here is harmless, since any other worker may run the child call too.
            let _ = run_waiting_child_call(worker, execution).await;
        }
    };
    let answer = timeout(ANSWER_TIMEOUT, wait).await.ok().flatten();
    answer.unwrap_or_else(|| Err(CallError::new(code, "no coordinator answered in time")))
}

async fn run_waiting_child_call(
    worker: &Arc<Worker>,
    execution: &Execution,
) -> Result<(), StoreError> {
    let pools: Vec<_> = worker
        .config
        .pools
        .iter()
        .map(ToString::to_string)
        .collect();
    let Some(child) = children::next_waiting(&worker.infra.store, execution, &pools).await? else {
        return Ok(());
    };
    if let Ok(tool) = worker.infra.catalog.get(child.tool_ref).await? {
        let work = WorkMessage {
            tenant_id: child.lane.tenant_id,
            tool_ref: child.tool_ref,
            tickets: vec![child.ticket],
        };
        // The child runs as a task of its own, so that it ends properly whatever becomes of the
        // call that waits for it.
        let _ = worker
            .tasks
            .spawn(claim::run_in_parent_slot(Arc::clone(worker), work, tool))
            .await;
    }
    Ok(())
}

//! Answers the further senders of a call, once it has finished.

use toolbus_infra::postgres::{self, StoreError, replies};

use super::MAX_BATCH_BYTES;
use crate::Coordinator;

/// Sends finished calls' outcomes to the senders of duplicate requests. Returns how many replies it
/// took.
pub(super) async fn answer_duplicates(coordinator: &Coordinator) -> Result<usize, StoreError> {
    let infra = &coordinator.infra;
    let store = &coordinator.infra.store;
    let due = replies::take_due(store).await?;
    let mut left = due.iter().peekable();
    while left.peek().is_some() {
        let mut gone = Vec::new();
        let mut answered = Vec::new();
        let mut messages = Vec::new();
        let mut bytes = 0;
        while let Some(reply) = left.next_if(|_| bytes < MAX_BATCH_BYTES) {
            match postgres::executions::by_id(store, reply.execution_id).await? {
                None => gone.push(reply.id),
                Some(found) if found.execution.finished_at.is_some() => {
                    bytes += found.response_bytes();
                    answered.push(reply.id);
                    let sender = reply.reply_to();
                    messages.push(
                        infra
                            .announcer
                            .response_message(&sender, &found.response_to(&sender)),
                    );
                }
                Some(_) => {}
            }
        }
        let taken = infra.publisher.publish(&messages).await.unwrap_or_default();
        gone.extend(
            answered
                .into_iter()
                .zip(taken)
                .filter_map(|(id, is_taken)| is_taken.then_some(id)),
        );
        if !gone.is_empty() {
            replies::remove(store, &gone).await?;
        }
    }
    Ok(due.len())
}

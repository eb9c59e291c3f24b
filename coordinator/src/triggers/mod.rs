//! Triggers: calls that are made on a schedule, or when an event is recorded.
//!
//! A coordinator takes a trigger that has work by moving its due time a little ahead, fires it, and
//! then notes how far it got. If it dies in between, another repeats those firings. That is
//! harmless, because a call's id is derived from its trigger and its due time or event.

mod definition;
mod events;
mod firing;
pub(crate) mod routes;
mod schedule;
mod scope;
mod sql;

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use toolbus_schemas::Code;

use crate::poll_interval::PollInterval;
use crate::{Coordinator, jobs};

const MAX_POLL_INTERVAL: Duration = Duration::from_millis(500);
const TRIGGER_CONCURRENCY: usize = 8;

/// Fires the triggers that are due. Each has a task of its own, so a slow one holds up no other.
pub(crate) async fn run_triggers(coordinator: &Arc<Coordinator>) -> Infallible {
    let store = &coordinator.infra.store;
    let poll = PollInterval::default();
    let mut running = JoinSet::new();
    loop {
        store.until_up().await;
        let was_running = !running.is_empty();
        while let Some(ended) = running.try_join_next() {
            if let Err(error) = ended {
                std::panic::resume_unwind(error.into_panic());
            }
        }
        let free_slots = TRIGGER_CONCURRENCY - running.len();
        let pass = sql::take_due(store, free_slots).await.map(|taken| {
            for due in taken {
                running.spawn(fire_and_log(Arc::clone(coordinator), due));
            }
            was_running || !running.is_empty()
        });
        let was_busy = jobs::was_busy("taking the due triggers", pass);
        poll.wait(was_busy, MAX_POLL_INTERVAL).await;
    }
}

async fn fire_and_log(coordinator: Arc<Coordinator>, due: sql::DueTrigger) {
    // After a failure the trigger is due again in a few seconds.
    if let Err(error) = Box::pin(firing::fire(&coordinator, &due)).await
        && error.code != Code::UNAVAILABLE
    {
        tracing::warn!(trigger = %due.trigger.id, code = %error.code, "a trigger cannot be fired");
    }
}

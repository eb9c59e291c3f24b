//! The fleet's copy of tool definitions, which spares the record when many processes start at once.

use uuid::Uuid;

use super::{SharedState, StateError};

const LIFETIME_SECONDS: u32 = 3600;

fn key(state: &SharedState, id: Uuid) -> String {
    state.key(format_args!("definition:{id}"))
}

pub(crate) async fn get(state: &SharedState, id: Uuid) -> Result<Option<String>, StateError> {
    state.command(redis::cmd("GET").arg(key(state, id))).await
}

pub(crate) async fn put(state: &SharedState, id: Uuid, text: &str) -> Result<(), StateError> {
    state.command(redis::cmd("SET").arg(key(state, id)).arg(text).arg("EX").arg(LIFETIME_SECONDS)).await
}

pub(crate) async fn delete(state: &SharedState, id: Uuid) -> Result<(), StateError> {
    state.command(redis::cmd("DEL").arg(key(state, id))).await
}

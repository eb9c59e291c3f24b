//! The vectors that tools have learned from a tenant's intents. An embedding can reveal its text,
//! so these are stored encrypted, and are compared in the coordinator.

use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;

/// However many intents a tool has, together they weigh at most this many times its own text.
const MAX_WEIGHT: f32 = 4.0;

/// The mean of a tool's intent vectors, scaled by their weight relative to the tool's own text.
#[derive(Clone, Debug)]
pub(crate) struct LearnedVector(pub Vec<f32>);

impl LearnedVector {
    pub(crate) fn from_intents(vectors: &[Vec<f32>]) -> Option<Self> {
        let mut total = vec![0.0; vectors.first()?.len()];
        let count = vectors.len() as f32;
        let share = count.min(MAX_WEIGHT) / count;
        for vector in vectors {
            total
                .iter_mut()
                .zip(vector)
                .for_each(|(sum, part)| *sum += part * share);
        }
        Some(Self(total))
    }
}

/// Identifies one state of a tenant's learned vectors, since each change takes a new and greater
/// revision.
#[derive(Clone, Copy, Debug, Default, PartialEq, sqlx_macros::FromRow)]
pub(crate) struct LearnedVectorsVersion {
    pub tools: i64,
    pub revisions: i64,
}

pub(crate) async fn current_version(
    store: &Store,
    tenant_id: &TenantId,
    model: i32,
) -> Result<LearnedVectorsVersion, StoreError> {
    const STAMP: &str = "SELECT count(*) AS tools, coalesce(sum(revision), 0)::bigint AS revisions
        FROM learned_vectors WHERE tenant_id = $1 AND model = $2";
    Ok(store
        .fetch_all_reporting(sqlx::query_as(STAMP).bind(tenant_id).bind(model))
        .await?
        .pop()
        .unwrap_or_default())
}

/// Returns each tool whose vector has changed after `revision`, with its new revision. A damaged
/// vector is returned empty.
pub(crate) async fn changed_since(
    store: &Store,
    tenant_id: &TenantId,
    model: i32,
    revision: i64,
) -> Result<Vec<(String, i64, LearnedVector)>, StoreError> {
    const SINCE: &str = "
        SELECT tool_id, revision, sealed
        FROM learned_vectors
        WHERE tenant_id = $1 AND model = $2 AND revision > $3";
    let rows = store
        .fetch_all_reporting(
            sqlx::query_as(SINCE)
                .bind(tenant_id)
                .bind(model)
                .bind(revision),
        )
        .await?;
    let read = |(tool_id, revision, sealed)| {
        (
            tool_id,
            revision,
            LearnedVector(open(store, tenant_id, sealed).unwrap_or_default()),
        )
    };
    Ok(rows.into_iter().map(read).collect())
}

pub(crate) fn seal(store: &Store, tenant_id: &TenantId, vector: &[f32]) -> Vec<u8> {
    store.vault.seal(
        &encryption_context(tenant_id),
        vector.iter().flat_map(|part| part.to_le_bytes()).collect(),
    )
}

pub(crate) fn open(store: &Store, tenant_id: &TenantId, sealed: Vec<u8>) -> Option<Vec<f32>> {
    let bytes = store
        .vault
        .open(&encryption_context(tenant_id), sealed)
        .ok()?;
    Some(
        bytes
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(f32::from_le_bytes)
            .collect(),
    )
}

fn encryption_context(tenant_id: &TenantId) -> Vec<u8> {
    format!("embedding {tenant_id}").into_bytes()
}

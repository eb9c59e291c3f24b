//! Compares a query with what a tenant's tools have learned from its intents, on a decrypted copy
//! in memory.

use std::collections::HashMap;
use std::sync::Arc;

use moka::sync::Cache;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::TenantId;
use toolbus_schemas::capability::ToolNameSet;

use super::sql::search::learned::{self, LearnedVector, LearnedVectorsVersion};
use super::sql::search::matches::{IntentSimilarity, Match};

/// The cache's size for all tenants together. If a tenant's vectors do not fit, they are read again
/// for each search.
const MAX_BYTES: u64 = 128 << 20;

/// Caches learned vectors by tenant and embedding model.
pub(crate) struct LearnedCache(Cache<(TenantId, i32), Arc<LearnedVectors>>);

/// Each tool's vector, with its revision.
#[derive(Clone, Default)]
pub(super) struct LearnedVectors(HashMap<String, (i64, Arc<LearnedVector>)>);

impl LearnedCache {
    pub(crate) fn new() -> Self {
        Self(
            Cache::builder()
                .max_capacity(MAX_BYTES)
                .weigher(|_, vectors: &Arc<LearnedVectors>| vectors.bytes())
                .build(),
        )
    }

    /// Returns the tenant's current vectors, reading only what has changed.
    pub(super) async fn get(
        &self,
        store: &Store,
        tenant_id: &TenantId,
        model: i32,
    ) -> Result<Arc<LearnedVectors>, StoreError> {
        let key = (tenant_id.clone(), model);
        let stamp = learned::current_version(store, tenant_id, model).await?;
        let known = self.0.get(&key).unwrap_or_default();
        if known.stamp() == stamp {
            return Ok(known);
        }
        let mut vectors = Arc::unwrap_or_clone(known)
            .updated(store, tenant_id, model)
            .await?;
        // Only a full read notices that a vector has been deleted.
        if vectors.stamp().tools != stamp.tools || vectors.stamp().revisions < stamp.revisions {
            vectors = LearnedVectors::default()
                .updated(store, tenant_id, model)
                .await?;
        }
        let vectors = Arc::new(vectors);
        self.0.insert(key, Arc::clone(&vectors));
        Ok(vectors)
    }
}

impl LearnedVectors {
    /// Returns the tools in `among` that have learned intents, nearest to `query` first.
    pub(super) fn nearest(&self, query: &[f32], among: &ToolNameSet) -> Vec<&str> {
        let is_among = |tool_id: &String| {
            among.names.contains(tool_id)
                || among
                    .prefixes
                    .iter()
                    .any(|prefix| tool_id.starts_with(prefix))
        };
        let allowed = self.0.iter().filter(|(tool_id, _)| is_among(tool_id));
        let mut scored: Vec<_> = allowed
            .map(|(tool_id, (_, learned))| (cosine(query, learned), tool_id))
            .collect();
        scored.sort_unstable_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(b.1)));
        scored
            .into_iter()
            .map(|(_, tool_id)| tool_id.as_str())
            .collect()
    }

    /// Measures how well a matched tool's learned intents fit `query`.
    pub(super) fn learning_for(&self, query: &[f32], tool: &Match) -> Option<IntentSimilarity> {
        let (_, learned) = self.0.get(&tool.tool_id)?;
        Some(IntentSimilarity {
            similarity: cosine(query, learned),
            agreement: tool
                .embedding
                .as_deref()
                .map_or(0.0, |own| cosine(own, learned)),
            weight: dot(&learned.0, &learned.0).sqrt(),
        })
    }

    async fn updated(
        mut self,
        store: &Store,
        tenant_id: &TenantId,
        model: i32,
    ) -> Result<Self, StoreError> {
        let newest = self
            .0
            .values()
            .map(|(revision, _)| *revision)
            .max()
            .unwrap_or(0);
        for (tool_id, revision, learned) in
            learned::changed_since(store, tenant_id, model, newest).await?
        {
            self.0.insert(tool_id, (revision, Arc::new(learned)));
        }
        Ok(self)
    }

    fn stamp(&self) -> LearnedVectorsVersion {
        LearnedVectorsVersion {
            tools: self.0.len() as i64,
            revisions: self.0.values().map(|(revision, _)| revision).sum(),
        }
    }

    fn bytes(&self) -> u32 {
        let bytes: usize = self
            .0
            .iter()
            .map(|(tool_id, (_, learned))| tool_id.len() + size_of_val(&*learned.0))
            .sum();
        u32::try_from(bytes).unwrap_or(u32::MAX)
    }
}

/// The cosine similarity of two vectors, of which `unit` must have length 1.
fn cosine(unit: &[f32], learned: &LearnedVector) -> f64 {
    dot(unit, &learned.0) / dot(&learned.0, &learned.0).sqrt().max(f64::MIN_POSITIVE)
}

fn dot(one: &[f32], other: &[f32]) -> f64 {
    f64::from(one.iter().zip(other).map(|(a, b)| a * b).sum::<f32>())
}

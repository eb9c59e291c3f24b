//! Looks up tool definitions by id: in memory, then in Redis, then in PostgreSQL.
//!
//! A definition never changes, so no cached copy can be stale. Which version a name refers to, and
//! whether it may run, is decided elsewhere.

use std::sync::Arc;

use moka::sync::Cache;
use semver::Version;
use tokio::sync::Mutex;
use tokio::task::block_in_place;
use toolbus_core::expression;
use toolbus_core::manifest::CompiledManifest;
use toolbus_core::mcp::pin_of;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Manifest};
use uuid::Uuid;

use crate::postgres::{Store, StoreError, servers, tools};
use crate::redis::{RedisClient, definitions};

/// A longer manifest is compiled with `block_in_place`, so that it does not hold up other tasks.
const MAX_INLINE_COMPILE_BYTES: usize = 16 << 10;

/// One version of a tool, without its files.
#[derive(Debug)]
pub struct Definition {
    pub id: Uuid,
    pub version: Version,
    pub manifest: Manifest,
    pub compiled: CompiledManifest,
    /// An estimate of the memory that the definition takes.
    pub memory_bytes: usize,
}

/// Estimates the memory that a definition with this manifest text takes.
pub fn estimate_memory_bytes(text: &str) -> usize {
    2 * JsonSize::of(text).weight() + expression::compiled_weight(text)
}

/// A definition, or the reason why this process cannot use it.
pub type LoadedDefinition = Result<Arc<Definition>, CallError>;

pub struct Catalog {
    memory: Cache<Uuid, Arc<Definition>>,
    /// Locks, chosen by id, that make concurrent lookups of one definition wait for the first to
    /// load it.
    load_locks: [Mutex<()>; 64],
    store: Store,
    redis: RedisClient,
}

impl Catalog {
    pub(crate) fn new(store: Store, redis: RedisClient, memory_bytes: usize) -> Self {
        let memory = Cache::builder().max_capacity(memory_bytes as u64);
        // Cap the weight. A definition heavier than the whole cache would never be kept, and every
        // call would load a copy of its own.
        let weigh =
            move |_: &Uuid, tool: &Arc<Definition>| tool.memory_bytes.min(memory_bytes / 2) as u32;
        Self {
            memory: memory.weigher(weigh).build(),
            load_locks: std::array::from_fn(|_| Mutex::new(())),
            store,
            redis,
        }
    }

    pub async fn get(&self, id: Uuid) -> Result<LoadedDefinition, StoreError> {
        let mut found = self.memory.get(&id);
        let mut _load_lock = None;
        if found.is_none() {
            _load_lock = Some(
                self.load_locks[id.as_u128() as usize % self.load_locks.len()]
                    .lock()
                    .await,
            );
            found = self.memory.get(&id);
        }
        if let Some(definition) = found {
            count_lookup("memory");
            return Ok(Ok(definition));
        }
        if let Ok(Some(text)) = definitions::get(&self.redis, &self.store.vault, id).await
            && let Ok(definition) = self.load_into_memory(id, &text)
        {
            count_lookup("redis");
            return Ok(Ok(definition));
        }
        count_lookup("postgres");
        let Some(text) = tools::definition(&self.store, id).await? else {
            return Ok(Err(CallError::new(
                Code::TOOL_NOT_FOUND,
                "the tool is no longer in the registry",
            )));
        };
        Ok(self.put_in_caches(id, &text).await)
    }

    /// Returns the version that takes over the waiting calls of an MCP tool whose server has been
    /// registered again.
    ///
    /// There is one only if the tool is unchanged. A call that `has_run` is never taken over by a
    /// version that must not run twice.
    pub async fn successor(
        &self,
        tool: &Definition,
        has_run: bool,
    ) -> Result<Option<Arc<Definition>>, StoreError> {
        let Some(own) = tool.manifest.run.mcp() else {
            return Ok(None);
        };
        let Some(id) = servers::replacement(&self.store, tool.id).await? else {
            return Ok(None);
        };
        let Ok(later) = self.get(id).await? else {
            return Ok(None);
        };
        let is_unchanged = later
            .manifest
            .run
            .mcp()
            .is_some_and(|theirs| theirs.tool == own.tool)
            && pin_of(&later.manifest, false) == pin_of(&tool.manifest, false);
        let could_repeat_effect =
            has_run && tool.manifest.is_repeatable() && !later.manifest.is_repeatable();
        Ok((is_unchanged && !could_repeat_effect).then_some(later))
    }

    /// Puts a definition that was read from PostgreSQL into Redis and into memory.
    pub async fn put_in_caches(&self, id: Uuid, text: &str) -> LoadedDefinition {
        // If Redis is unavailable, the next process reads PostgreSQL instead.
        let _ = definitions::put(&self.redis, &self.store.vault, id, text).await;
        self.load_into_memory(id, text)
    }

    /// Loads the most recently registered definitions.
    pub async fn warm(&self) -> Result<(), StoreError> {
        for (id, text) in tools::recent_definitions(&self.store).await? {
            if let Err(error) = self.put_in_caches(id, &text).await {
                tracing::warn!(tool = %id, %error, "a stored tool cannot be used");
            }
        }
        Ok(())
    }

    pub async fn evict(&self, id: Uuid) {
        self.memory.invalidate(&id);
        // If the delete fails, the copy in Redis expires by itself.
        let _ = definitions::delete(&self.redis, id).await;
    }

    fn load_into_memory(&self, id: Uuid, text: &str) -> LoadedDefinition {
        if text.len() > MAX_INLINE_COMPILE_BYTES {
            block_in_place(|| self.compile_and_cache(id, text))
        } else {
            self.compile_and_cache(id, text)
        }
    }

    fn compile_and_cache(&self, id: Uuid, text: &str) -> LoadedDefinition {
        let unreadable = |cause: String| {
            CallError::new(
                Code::INVALID_MANIFEST,
                format!("this release cannot read the tool's manifest: {cause}"),
            )
        };
        let manifest: Manifest =
            serde_json::from_str(text).map_err(|error| unreadable(error.to_string()))?;
        let version = manifest
            .version
            .clone()
            .ok_or_else(|| unreadable("it has no version".to_owned()))?;
        let compiled = toolbus_core::manifest::compile(&manifest)?;
        let definition = Arc::new(Definition {
            id,
            version,
            manifest,
            compiled,
            memory_bytes: estimate_memory_bytes(text),
        });
        self.memory.insert(id, Arc::clone(&definition));
        Ok(definition)
    }
}

fn count_lookup(source: &'static str) {
    metrics::counter!("toolbus_definition_lookups_total", "source" => source).increment(1);
}

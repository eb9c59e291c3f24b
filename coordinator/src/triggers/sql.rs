//! The rows of triggers, and of the events that wait for them.

use chrono::{DateTime, Utc};
use serde::Serialize;
use serde::de::DeserializeOwned;
use toolbus_infra::crypto::vault::Vault;
use toolbus_infra::postgres::triggers::encryption_context;
use toolbus_infra::postgres::{Store, StoreError};
use toolbus_schemas::api::{Firing, TriggerEvent};
use toolbus_schemas::capability::ToolNameSet;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{CallError, Code, TenantId};
use uuid::Uuid;

use super::definition::StoredDefinition;

pub(super) const MAX_TRIGGERS: i64 = 64;
const EVENT_BATCH_SIZE: i64 = 100;

macro_rules! columns {
    () => {
        "id, tenant_id, name, key_id, sealed, schedule, scheduled_at, updated_at"
    };
}

macro_rules! status_columns {
    () => {
        concat!(
            columns!(),
            ", last_firing, last_refusal, dropped_events,
            (SELECT count(*) FROM trigger_events WHERE trigger_id = triggers.id) AS waiting_events"
        )
    };
}

#[derive(sqlx_macros::FromRow)]
pub(super) struct Trigger {
    pub id: Uuid,
    pub tenant_id: TenantId,
    pub name: String,
    pub key_id: Uuid,
    sealed: Vec<u8>,
    schedule: Option<String>,
    /// The earliest time of the schedule that has not fired.
    pub scheduled_at: Option<DateTime<Utc>>,
    pub updated_at: DateTime<Utc>,
}

impl Trigger {
    pub(super) fn definition(&self, vault: &Vault) -> Result<StoredDefinition, CallError> {
        self.open(vault, &self.sealed).ok_or_else(|| {
            let message = format!("the stored trigger `{}` cannot be read", self.name);
            CallError::new(Code::MALFORMED, message)
        })
    }

    fn open<T: DeserializeOwned>(&self, vault: &Vault, sealed: &[u8]) -> Option<T> {
        let context = encryption_context(&self.tenant_id, &self.name);
        serde_json::from_slice(&vault.open(&context, sealed.to_vec()).ok()?).ok()
    }
}

fn seal(vault: &Vault, tenant_id: &TenantId, name: &str, value: &impl Serialize) -> Vec<u8> {
    vault.seal(&encryption_context(tenant_id, name), to_bytes(value))
}

/// A trigger, with what has become of its firings.
#[derive(sqlx_macros::FromRow)]
pub(super) struct TriggerStatus {
    #[sqlx(flatten)]
    pub trigger: Trigger,
    last_firing: Option<Vec<u8>>,
    last_refusal: Option<Vec<u8>>,
    pub waiting_events: i64,
    pub dropped_events: i64,
}

impl TriggerStatus {
    pub(super) fn last_firing(&self, vault: &Vault) -> Option<Firing> {
        self.trigger.open(vault, self.last_firing.as_ref()?)
    }

    pub(super) fn last_refusal(&self, vault: &Vault) -> Option<Firing> {
        self.trigger.open(vault, self.last_refusal.as_ref()?)
    }
}

pub(super) async fn list(
    store: &Store,
    tenant_id: &TenantId,
) -> Result<Vec<TriggerStatus>, StoreError> {
    const LIST: &str = concat!(
        "SELECT ",
        status_columns!(),
        " FROM triggers WHERE tenant_id = $1 ORDER BY name"
    );
    store.fetch_all(sqlx::query_as(LIST).bind(tenant_id)).await
}

pub(super) async fn get(
    store: &Store,
    tenant_id: &TenantId,
    name: &str,
) -> Result<Option<TriggerStatus>, StoreError> {
    const GET: &str = concat!(
        "SELECT ",
        status_columns!(),
        " FROM triggers WHERE tenant_id = $1 AND name = $2"
    );
    let query = sqlx::query_as(GET).bind(tenant_id).bind(name);
    store.fetch_optional(query).await
}

/// Stores a trigger, whose schedule begins at `first_at`. Returns `None` if the tenant already has
/// [`MAX_TRIGGERS`] others.
pub(super) async fn put(
    store: &Store,
    tenant_id: &TenantId,
    name: &str,
    stored: &StoredDefinition,
    key_id: Uuid,
    first_at: Option<DateTime<Utc>>,
) -> Result<Option<TriggerStatus>, StoreError> {
    const PUT: &str = concat!(
        "INSERT INTO triggers (
            id, tenant_id, name, key_id, sealed, schedule, events, tool_names, tool_prefixes,
            scheduled_at, due_at
        )
        SELECT gen_random_uuid(), $1, $2, $3, $4, $5, $6, $7, $8, $9, now()
        WHERE (SELECT count(*) FROM triggers WHERE tenant_id = $1 AND name <> $2) < $10
        ON CONFLICT (tenant_id, name) DO UPDATE
        SET key_id = $3, sealed = $4, schedule = $5, events = $6, tool_names = $7,
            tool_prefixes = $8, due_at = now(), updated_at = now(),
            -- An unchanged schedule keeps its place, so that it misses no time that is due.
            scheduled_at = coalesce(
                CASE WHEN triggers.schedule = $5 THEN triggers.scheduled_at END, $9)
        RETURNING ",
        status_columns!()
    );
    let definition = &stored.definition;
    let timezone = definition.timezone.as_deref().unwrap_or("UTC");
    let cron = definition.cron.as_ref();
    let events = Vec::from_iter(definition.events.iter().map(|event| event.as_str()));
    let tools = ToolNameSet::common_to(definition.tools.as_deref());
    let query = sqlx::query_as(PUT)
        .bind(tenant_id)
        .bind(name)
        .bind(key_id)
        .bind(seal(&store.vault, tenant_id, name, stored))
        .bind(cron.map(|cron| format!("{cron} {timezone}")))
        .bind(events)
        .bind(tools.names)
        .bind(tools.prefixes)
        .bind(first_at)
        .bind(MAX_TRIGGERS);
    store.fetch_optional(query).await
}

/// Returns false if there was no such trigger.
pub(super) async fn remove(
    store: &Store,
    tenant_id: &TenantId,
    name: &str,
) -> Result<bool, StoreError> {
    const REMOVE: &str = "DELETE FROM triggers WHERE tenant_id = $1 AND name = $2 RETURNING 1";
    let query = sqlx::query_as(REMOVE).bind(tenant_id).bind(name);
    Ok(store.fetch_optional::<()>(query).await?.is_some())
}

#[derive(sqlx_macros::FromRow)]
pub(super) struct DueTrigger {
    #[sqlx(flatten)]
    pub trigger: Trigger,
    /// The database's time when the trigger was taken.
    pub now: DateTime<Utc>,
}

/// Takes the triggers that have waited longest with work to do. Each gets a new due time, in case
/// this coordinator dies.
pub(super) async fn take_due(store: &Store, limit: usize) -> Result<Vec<DueTrigger>, StoreError> {
    const TAKE: &str = concat!(
        "-- This skips from trigger to trigger through the index, however many events wait.
        WITH RECURSIVE with_events (id) AS (
            (SELECT trigger_id FROM trigger_events ORDER BY trigger_id LIMIT 1)
            UNION ALL
            SELECT (
                SELECT trigger_id FROM trigger_events
                WHERE trigger_id > w.id ORDER BY trigger_id LIMIT 1
            )
            FROM with_events w
            WHERE w.id IS NOT NULL
        ),
        on_schedule AS (
            SELECT id FROM triggers
            WHERE scheduled_at IS NOT NULL AND due_at <= now()
            ORDER BY due_at LIMIT $1
        )
        UPDATE triggers SET due_at = now() + interval '5 s'
        WHERE id = ANY(ARRAY(
            SELECT id FROM triggers
            WHERE id = ANY(ARRAY(TABLE with_events UNION ALL TABLE on_schedule))
                AND due_at <= now()
            ORDER BY due_at LIMIT $1
            FOR NO KEY UPDATE SKIP LOCKED))
        RETURNING now() AS now, ",
        columns!()
    );
    let query = sqlx::query_as(TAKE).bind(limit as i64);
    store.fetch_all(query).await
}

/// An event on which a trigger has yet to fire, with its call as it was at that time.
#[derive(sqlx_macros::FromRow)]
pub(super) struct WaitingEvent {
    pub id: i64,
    #[sqlx(json)]
    pub kind: TriggerEvent,
    pub execution_id: Uuid,
    pub tool_id: String,
    pub tool_version: Option<String>,
    pub attempts: i32,
    pub fallbacks: i32,
}

/// Returns the trigger's oldest events, or none if it has been replaced since it was taken.
pub(super) async fn waiting_events(
    store: &Store,
    trigger: &Trigger,
) -> Result<Vec<WaitingEvent>, StoreError> {
    const WAITING: &str = "
        SELECT id, to_jsonb(kind) AS kind, execution_id, tool_id, tool_version, attempts, fallbacks
        FROM trigger_events
        WHERE trigger_id = $1 AND (SELECT updated_at FROM triggers WHERE id = $1) = $2
        ORDER BY id LIMIT $3";
    let query = sqlx::query_as(WAITING)
        .bind(trigger.id)
        .bind(trigger.updated_at)
        .bind(EVENT_BATCH_SIZE);
    store.fetch_all(query).await
}

/// How far one batch of firings got.
#[derive(Default)]
pub(super) struct Progress {
    /// The schedule's time after the last that fired.
    pub next_at: Option<DateTime<Utc>>,
    /// The waiting events that have been dealt with.
    pub event_ids: Vec<i64>,
    pub last_firing: Option<Firing>,
    pub last_refusal: Option<Firing>,
}

/// Notes firings that have been recorded, and makes the trigger due for its next. A coordinator
/// that is late with this can neither move a schedule back nor restart a trigger that has stopped.
pub(super) async fn note_progress(
    store: &Store,
    trigger: &Trigger,
    progress: &Progress,
) -> Result<(), StoreError> {
    const NOTE: &str = "
        WITH noted AS (
            UPDATE triggers
            SET scheduled_at = greatest(scheduled_at, CASE WHEN schedule = $2 THEN $3 END),
                due_at = greatest(now(), scheduled_at, CASE WHEN schedule = $2 THEN $3 END),
                last_firing = coalesce($5, last_firing),
                last_refusal = coalesce($6, last_refusal)
            WHERE id = $1 AND due_at IS NOT NULL
            RETURNING schedule
        )
        DELETE FROM trigger_events
        WHERE trigger_id = $1 AND EXISTS (SELECT FROM noted)
            -- A trigger that has become a schedule has no use for any of its events.
            AND (id = ANY($4) OR (SELECT schedule FROM noted) IS NOT NULL)";
    let seal = |firing| seal(&store.vault, &trigger.tenant_id, &trigger.name, firing);
    let query = sqlx::query_as(NOTE)
        .bind(trigger.id)
        .bind(&trigger.schedule)
        .bind(progress.next_at)
        .bind(&progress.event_ids)
        .bind(progress.last_firing.as_ref().map(seal))
        .bind(progress.last_refusal.as_ref().map(seal));
    store.execute(query).await
}

/// Stops a trigger and drops its events, unless another key has stored it since it was taken.
pub(super) async fn stop(store: &Store, trigger: &Trigger) -> Result<(), StoreError> {
    const STOP: &str = "
        WITH stopped AS (
            UPDATE triggers SET scheduled_at = NULL, due_at = NULL
            WHERE id = $1 AND key_id = $2
            RETURNING 1
        )
        DELETE FROM trigger_events WHERE trigger_id = $1 AND EXISTS (SELECT FROM stopped)";
    let query = sqlx::query_as(STOP).bind(trigger.id).bind(trigger.key_id);
    store.execute(query).await
}

//! Intents, which say what tools were called for, and the vector that each tool has learned from
//! them.

use std::collections::BTreeMap;

use chrono::{DateTime, Utc};
use toolbus_infra::crypto::vault::Hash;
use toolbus_infra::postgres::{Store, StoreError, column};
use toolbus_schemas::TenantId;

use super::search::learned::{self, LearnedVector};

/// How many of a tool's newest intents are kept: for each caller, and in total.
const MAX_INTENTS_PER_CALLER: i64 = 50;
const MAX_INTENTS_PER_TOOL: i64 = 500;

pub(crate) struct Intent {
    pub tenant_id: TenantId,
    pub tool_id: String,
    pub caller: String,
    pub text: String,
    pub at: DateTime<Utc>,
}

/// Stores intents, and trims each tool's to the limits. The same text from the same caller counts
/// once.
pub(crate) async fn add(store: &Store, intents: &[Intent]) -> Result<(), StoreError> {
    const ADD: &str = "
        INSERT INTO intents (tenant_id, tool_id, caller, digest, at, sealed)
        SELECT *
        FROM unnest(
            $1::text[], $2::text[], $3::bytea[], $4::bytea[], $5::timestamptz[], $6::bytea[]
        )
        ON CONFLICT (tenant_id, tool_id, caller, digest)
        DO UPDATE SET at = greatest(intents.at, excluded.at)";
    const TRIM: &str = "
        WITH of_callers AS (
            SELECT tenant_id, tool_id, caller, digest, at,
                row_number() OVER (
                    PARTITION BY tenant_id, tool_id, caller ORDER BY at DESC
                ) > $3 AS is_old
            FROM intents
            WHERE (tenant_id, tool_id) IN (SELECT * FROM unnest($1::text[], $2::text[]))
        ),
        placed AS (
            SELECT *,
                row_number() OVER (
                    PARTITION BY tenant_id, tool_id ORDER BY is_old, at DESC
                ) AS place
            FROM of_callers
        )
        DELETE FROM intents i
        USING placed p
        WHERE (p.is_old OR p.place > $4)
            AND (
                i.tenant_id, i.tool_id, i.caller, i.digest
            ) = (p.tenant_id, p.tool_id, p.caller, p.digest)";
    let hash = |intent: &Intent, text: &str| {
        store
            .vault
            .hash("intent", &[intent.tenant_id.as_bytes(), text.as_bytes()])
    };
    let keyed = intents.iter().map(|each| {
        (
            (
                &each.tool_id,
                hash(each, &each.caller),
                hash(each, &each.text),
            ),
            each,
        )
    });
    let keyed: BTreeMap<_, _> = keyed.collect();
    let (keys, rows): (Vec<_>, Vec<_>) = keyed.iter().map(|(key, intent)| (key, *intent)).unzip();
    let tenants = column(&rows, |row| &row.tenant_id);
    let tools = column(&rows, |row| row.tool_id.as_str());
    let query = sqlx::query_as(ADD).bind(&tenants).bind(&tools);
    let query = query
        .bind(column(&keys, |key| key.1.as_slice()))
        .bind(column(&keys, |key| key.2.as_slice()));
    let sealed = column(&rows, |row| {
        store.vault.seal(
            &encryption_context(&row.tenant_id),
            row.text.clone().into_bytes(),
        )
    });
    store
        .execute_reporting(query.bind(column(&rows, |row| row.at)).bind(sealed))
        .await?;
    store
        .execute_reporting(
            sqlx::query_as(TRIM)
                .bind(&tenants)
                .bind(&tools)
                .bind(MAX_INTENTS_PER_CALLER)
                .bind(MAX_INTENTS_PER_TOOL),
        )
        .await
}

fn encryption_context(tenant_id: &TenantId) -> Vec<u8> {
    format!("intent {tenant_id}").into_bytes()
}

#[derive(sqlx_macros::FromRow)]
pub(crate) struct UnembeddedIntent {
    tenant_id: TenantId,
    tool_id: String,
    caller: Hash,
    digest: Hash,
    sealed: Vec<u8>,
}

impl UnembeddedIntent {
    /// Decrypts the text. Returns an empty string if it is damaged.
    pub fn text(&self, store: &Store) -> String {
        let plain = store
            .vault
            .open(&encryption_context(&self.tenant_id), self.sealed.clone());
        plain
            .ok()
            .and_then(|bytes| String::from_utf8(bytes).ok())
            .unwrap_or_default()
    }
}

/// Returns the oldest intents that `model` has not embedded, with tenants taking turns.
pub(crate) async fn unembedded(
    store: &Store,
    model: i32,
    limit: i64,
) -> Result<Vec<UnembeddedIntent>, StoreError> {
    const DUE: &str = "
        SELECT *
        FROM (
            SELECT tenant_id, tool_id, caller, digest, sealed
            FROM intents
            WHERE model < $1
            ORDER BY model, at
            LIMIT 5000
        ) oldest
        ORDER BY row_number() OVER (PARTITION BY tenant_id)
        LIMIT $2";
    store
        .fetch_all_reporting(sqlx::query_as(DUE).bind(model).bind(limit))
        .await
}

/// Stores the intents' vectors, and sets each tool's learned vector to the mean of the vectors that
/// it now has.
pub(crate) async fn put_embeddings(
    store: &Store,
    model: i32,
    intents: &[UnembeddedIntent],
    vectors: Vec<Option<Vec<f32>>>,
) -> Result<(), StoreError> {
    let mut by_tool: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for (intent, vector) in intents.iter().zip(vectors) {
        by_tool
            .entry((&intent.tenant_id, intent.tool_id.as_str()))
            .or_default()
            .push((intent, vector));
    }
    for ((tenant_id, tool_id), embedded) in by_tool {
        put_tool_embeddings(store, model, tenant_id, tool_id, &embedded).await?;
    }
    Ok(())
}

async fn put_tool_embeddings(
    store: &Store,
    model: i32,
    tenant_id: &TenantId,
    tool_id: &str,
    embedded: &[(&UnembeddedIntent, Option<Vec<f32>>)],
) -> Result<(), StoreError> {
    const KNOWN: &str = "SELECT sealed_embedding FROM intents
        WHERE tenant_id = $1 AND tool_id = $2 AND model = $3 AND sealed_embedding IS NOT NULL";
    // The mean is written only if one of its intents still exists, so an intent that was deleted
    // meanwhile does not come back.
    const TEACH: &str = "
        WITH taught AS (
            UPDATE intents i
            SET model = $3, sealed_embedding = n.sealed
            FROM unnest($4::bytea[], $5::bytea[], $6::bytea[]) AS n(caller, digest, sealed)
            WHERE (i.tenant_id, i.tool_id, i.caller, i.digest) = ($1, $2, n.caller, n.digest)
                AND i.model < $3
            RETURNING 1
        )
        INSERT INTO learned_vectors (tenant_id, tool_id, model, sealed)
        SELECT $1, $2, $3, $7
        WHERE $7::bytea IS NOT NULL AND EXISTS (SELECT FROM taught)
        ON CONFLICT (tenant_id, tool_id)
        DO UPDATE SET model = $3, revision = excluded.revision, sealed = excluded.sealed";
    let known: Vec<(Vec<u8>,)> = store
        .fetch_all_reporting(
            sqlx::query_as(KNOWN)
                .bind(tenant_id)
                .bind(tool_id)
                .bind(model),
        )
        .await?;
    let known = known
        .into_iter()
        .filter_map(|(sealed,)| learned::open(store, tenant_id, sealed));
    let vectors: Vec<_> = known
        .chain(embedded.iter().filter_map(|(_, vector)| vector.clone()))
        .collect();
    let seal = |vector: &[f32]| learned::seal(store, tenant_id, vector);
    let rows: Vec<_> = embedded.iter().collect();
    let query = sqlx::query_as(TEACH)
        .bind(tenant_id)
        .bind(tool_id)
        .bind(model)
        .bind(column(&rows, |(intent, _)| intent.caller.as_slice()))
        .bind(column(&rows, |(intent, _)| intent.digest.as_slice()))
        .bind(column(&rows, |(_, vector)| vector.as_deref().map(seal)))
        .bind(LearnedVector::from_intents(&vectors).map(|learned| seal(&learned.0)));
    store.execute_reporting(query).await
}

/// Deletes the tenant's intents and learned vectors, for one tool or for all. Returns how many
/// intents it deleted.
pub(crate) async fn forget(
    store: &Store,
    tenant_id: &TenantId,
    tool_id: Option<&str>,
) -> Result<i64, StoreError> {
    const INTENTS: &str = "
        WITH gone AS (DELETE FROM intents WHERE ctid = ANY(ARRAY(SELECT ctid FROM intents
            WHERE tenant_id = $1 AND ($2::text IS NULL OR tool_id = $2) LIMIT 5000)) RETURNING 1)
        SELECT count(*) FROM gone";
    const VECTORS: &str =
        "DELETE FROM learned_vectors WHERE tenant_id = $1 AND ($2::text IS NULL OR tool_id = $2)";
    let mut total = 0;
    while let gone @ 1.. = store
        .fetch_number_reporting(sqlx::query_as(INTENTS).bind(tenant_id).bind(tool_id))
        .await?
    {
        total += gone;
    }
    // Delete the vectors last, since an embedding that was under way may have created one.
    store
        .execute_reporting(sqlx::query_as(VECTORS).bind(tenant_id).bind(tool_id))
        .await
        .map(|()| total)
}

/// Deletes one batch of intents that are over 90 days old, and has their tools' vectors recomputed
/// from the rest.
pub(crate) async fn expire(store: &Store) -> Result<i64, StoreError> {
    const EXPIRE: &str = "
        WITH gone AS (
            DELETE FROM intents
            WHERE ctid = ANY(ARRAY(
                SELECT ctid
                FROM intents
                WHERE at < now() - interval '90 d'
                LIMIT 2000
                FOR UPDATE SKIP LOCKED
            ))
            RETURNING tenant_id, tool_id
        ),
        tools AS (
            SELECT tenant_id, tool_id,
                (
                    SELECT ctid
                    FROM intents i
                    WHERE (i.tenant_id, i.tool_id) = (g.tenant_id, g.tool_id)
                        AND at >= now() - interval '90 d'
                    LIMIT 1
                ) AS survivor
            FROM (SELECT DISTINCT * FROM gone) g
        ),
        relearned AS (
            UPDATE intents
            SET model = 0
            WHERE ctid = ANY(ARRAY(SELECT survivor FROM tools))
        ),
        unlearned AS (
            DELETE FROM learned_vectors v
            USING tools t
            WHERE (v.tenant_id, v.tool_id) = (t.tenant_id, t.tool_id) AND survivor IS NULL
        )
        SELECT count(*)
        FROM gone";
    store.fetch_number_reporting(sqlx::query_as(EXPIRE)).await
}

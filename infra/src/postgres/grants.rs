//! OAuth grants, and the lease under which one process at a time renews each.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sqlx::PgConnection;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::request::Secret;
use uuid::Uuid;

use super::{Store, StoreError};
use crate::crypto::vault::Vault;

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct GrantId {
    pub credential_id: Uuid,
    /// Empty unless each user has a grant of their own.
    pub user_id: String,
}

impl GrantId {
    fn encryption_context(&self) -> Vec<u8> {
        to_bytes(&("grant", self))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tokens {
    pub access_token: Secret,
    pub refresh_token: Option<Secret>,
    /// When to renew the access token, in Unix milliseconds. It is somewhat before the token
    /// expires.
    pub renew_at: Option<i64>,
}

/// A grant's stored state. Its id is nil until it has had a token.
#[derive(Clone, Debug, Default)]
pub struct OauthGrant {
    pub id: Uuid,
    pub revision: i64,
    pub tokens: Option<Tokens>,
}

pub async fn get(store: &Store, grant: &GrantId) -> Result<OauthGrant, StoreError> {
    let query = sqlx::query_as(
        "SELECT id, revision, sealed FROM grants WHERE credential_id = $1 AND user_id = $2",
    );
    let row: Option<(_, _, Option<Vec<u8>>)> = store
        .fetch_optional(query.bind(grant.credential_id).bind(&grant.user_id))
        .await?;
    let open = |sealed| {
        serde_json::from_slice(&store.vault.open(&grant.encryption_context(), sealed).ok()?).ok()
    };
    Ok(row
        .map(|(id, revision, sealed)| OauthGrant {
            id,
            revision,
            tokens: sealed.and_then(open),
        })
        .unwrap_or_default())
}

/// Takes the renewal lease. It succeeds for one holder at a time, and only while the grant is still
/// at `revision`. It is safe to repeat.
pub async fn acquire_lease(
    store: &Store,
    grant: &GrantId,
    revision: i64,
    holder: Uuid,
    lease: Duration,
) -> Result<bool, StoreError> {
    const ACQUIRE: &str = "
        INSERT INTO grants AS g (credential_id, user_id, id, holder, held_until)
        VALUES ($1, $2, $6, $4, now() + $5 * interval '1 s')
        ON CONFLICT (credential_id, user_id) DO UPDATE
        SET holder = $4, held_until = excluded.held_until
        WHERE g.revision = $3 AND (g.holder IS NULL OR g.holder = $4 OR g.held_until < now())
        RETURNING 1";
    let query = sqlx::query_as(ACQUIRE)
        .bind(grant.credential_id)
        .bind(&grant.user_id)
        .bind(revision)
        .bind(holder);
    Ok(store
        .fetch_optional::<()>(query.bind(lease.as_secs_f64()).bind(Uuid::nil()))
        .await?
        .is_some())
}

pub async fn release_lease(store: &Store, grant: &GrantId, holder: Uuid) -> Result<(), StoreError> {
    let query = sqlx::query_as(
        "UPDATE grants SET holder = NULL WHERE credential_id = $1 AND user_id = $2 AND holder = $3",
    );
    store
        .execute(
            query
                .bind(grant.credential_id)
                .bind(&grant.user_id)
                .bind(holder),
        )
        .await
}

/// Stores renewed tokens, unless a consent has replaced the grant. An expired lease does not
/// matter, since these may be the only tokens that still work.
pub async fn put_renewed_tokens(
    store: &Store,
    grant: &GrantId,
    revision: i64,
    tokens: &Tokens,
) -> Result<(), StoreError> {
    const RENEW: &str = "UPDATE grants SET sealed = $4, revision = revision + 1, holder = NULL
        WHERE credential_id = $1 AND user_id = $2 AND revision = $3";
    let query = sqlx::query_as(RENEW)
        .bind(grant.credential_id)
        .bind(&grant.user_id)
        .bind(revision);
    store
        .execute(
            query.bind(
                store
                    .vault
                    .seal(&grant.encryption_context(), to_bytes(tokens)),
            ),
        )
        .await
}

/// Stores the tokens from a consent, in place of the grant `replaced`. Returns false if another
/// consent came first.
pub async fn put_consented_tokens(
    store: &Store,
    grant: &GrantId,
    (replaced, id): (Uuid, Uuid),
    tokens: &Tokens,
) -> Result<bool, StoreError> {
    const PUT: &str = "
        INSERT INTO grants AS g (credential_id, user_id, id, revision, sealed)
        VALUES ($1, $2, $4, 1, $5)
        ON CONFLICT (credential_id, user_id) DO UPDATE
        SET id = $4, revision = g.revision + 1, sealed = $5, holder = NULL
        WHERE g.id IN ($3, $4)
        RETURNING 1";
    let query = sqlx::query_as(PUT)
        .bind(grant.credential_id)
        .bind(&grant.user_id)
        .bind(replaced)
        .bind(id);
    Ok(store
        .fetch_optional::<()>(
            query.bind(
                store
                    .vault
                    .seal(&grant.encryption_context(), to_bytes(tokens)),
            ),
        )
        .await?
        .is_some())
}

pub async fn remove(store: &Store, grant: &GrantId) -> Result<bool, StoreError> {
    // The row stays with a new id, so that no earlier consent link works again.
    const REMOVE: &str = "UPDATE grants SET sealed = NULL, id = $3, revision = revision + 1
        WHERE credential_id = $1 AND user_id = $2 AND sealed IS NOT NULL RETURNING 1";
    Ok(store
        .fetch_optional::<()>(
            sqlx::query_as(REMOVE)
                .bind(grant.credential_id)
                .bind(&grant.user_id)
                .bind(Uuid::now_v7()),
        )
        .await?
        .is_some())
}

/// Re-encrypts each grant under the current generation, unless it is replaced meanwhile.
pub(super) async fn reseal(connection: &mut PgConnection, vault: &Vault) -> sqlx::Result<()> {
    const NEXT: &str = "
        SELECT credential_id, user_id, sealed FROM grants
        WHERE (credential_id, user_id) > ($1, $2) AND sealed IS NOT NULL
        ORDER BY credential_id, user_id
        LIMIT 1";
    const SWAP: &str =
        "UPDATE grants SET sealed = $4 WHERE credential_id = $1 AND user_id = $2 AND sealed = $3";
    let mut grant = GrantId {
        credential_id: Uuid::nil(),
        user_id: String::new(),
    };
    while let Some((credential_id, user_id, sealed)) = sqlx::query_as::<_, (_, _, Vec<u8>)>(NEXT)
        .bind(grant.credential_id)
        .bind(&grant.user_id)
        .fetch_optional(&mut *connection)
        .await?
    {
        grant = GrantId {
            credential_id,
            user_id,
        };
        let Ok(plain) = vault.open(&grant.encryption_context(), sealed.clone()) else {
            continue;
        };
        let swap = sqlx::query(SWAP)
            .bind(grant.credential_id)
            .bind(&grant.user_id)
            .bind(sealed);
        swap.bind(vault.seal(&grant.encryption_context(), plain))
            .execute(&mut *connection)
            .await?;
    }
    Ok(())
}

//! Credentials, each encrypted and bound to its tenant, name and user.

use chrono::{DateTime, Utc};
use sqlx::PgConnection;
use toolbus_core::credential::Credential;
use toolbus_schemas::TenantId;
use toolbus_schemas::credential::{CredentialInfo, Kind};
use toolbus_schemas::json::to_bytes;
use uuid::Uuid;

use super::{Store, StoreError};
use crate::crypto::vault::Vault;

#[derive(Clone, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct CredentialKey {
    pub tenant_id: TenantId,
    pub name: String,
    /// Empty for a credential that belongs to the whole tenant.
    pub user_id: String,
}

impl CredentialKey {
    fn encryption_context(&self) -> Vec<u8> {
        to_bytes(&("credential", &self.tenant_id, &self.name, &self.user_id))
    }
}

#[derive(Clone)]
pub struct StoredCredential {
    /// The id that OAuth grants refer to. It changes whenever the credential is replaced, unless
    /// the grants remain valid.
    pub id: Uuid,
    pub credential: Credential,
}

#[derive(sqlx_macros::FromRow)]
struct CredentialRow {
    name: String,
    user_id: String,
    kind: Kind,
    hosts: Vec<String>,
    updated_at: DateTime<Utc>,
}

impl From<CredentialRow> for CredentialInfo {
    fn from(
        CredentialRow {
            name,
            user_id,
            kind,
            hosts,
            updated_at,
        }: CredentialRow,
    ) -> Self {
        Self {
            name,
            user_id: Some(user_id).filter(|id| !id.is_empty()),
            kind,
            hosts,
            updated_at,
        }
    }
}

/// Stores a credential. The grants of the one that it replaces are deleted, unless they also serve
/// the new one.
pub async fn put(
    store: &Store,
    key: &CredentialKey,
    credential: &Credential,
) -> Result<CredentialInfo, StoreError> {
    const PUT: &str = "
        WITH ended AS (
            DELETE FROM grants
            WHERE credential_id = (
                    SELECT id FROM credentials WHERE tenant_id = $1 AND name = $2 AND user_id = $3)
                -- Without a consent flow, storing the credential again undoes a disconnection.
                AND (credential_id <> $4 OR sealed IS NULL AND NOT $8)
        )
        INSERT INTO credentials (tenant_id, name, user_id, id, kind, hosts, sealed)
        VALUES ($1, $2, $3, $4, $5, $6, $7)
        ON CONFLICT (tenant_id, name, user_id) DO UPDATE
        SET id = $4, kind = $5, hosts = $6, sealed = $7, updated_at = now()
        RETURNING name, user_id, kind, hosts, updated_at";
    let hosts: Vec<_> = credential.hosts.iter().map(ToString::to_string).collect();
    let kept = get(store, key)
        .await?
        .filter(|old| can_keep_grants(&old.credential, credential));
    let id = kept.map_or_else(Uuid::now_v7, |old| old.id);
    let takes_consent = credential
        .oauth
        .as_ref()
        .is_some_and(|client| client.authorize_url.is_some());
    let query = sqlx::query_as(PUT)
        .bind(&key.tenant_id)
        .bind(&key.name)
        .bind(&key.user_id)
        .bind(id);
    let query = query.bind(credential.kind.as_str()).bind(hosts).bind(
        store
            .vault
            .seal(&key.encryption_context(), to_bytes(credential)),
    );
    Ok(store
        .fetch_optional::<CredentialRow>(query.bind(takes_consent))
        .await?
        .ok_or(sqlx::Error::RowNotFound)?
        .into())
}

/// Returns whether `new` is the same OAuth client as `old`, asks for the same access, and sends its
/// tokens to no additional host.
fn can_keep_grants(old: &Credential, new: &Credential) -> bool {
    let (Some(before), Some(after)) = (&old.oauth, &new.oauth) else {
        return false;
    };
    let is_same_client = before.token_url == after.token_url && before.client_id == after.client_id;
    let asks_for_the_same = before.authorize_url == after.authorize_url
        && before.scope == after.scope
        && before.per_user == after.per_user;
    // A client-credentials client loses nothing with its grant, and should try its new secret at
    // once.
    let has_same_origin = match &after.refresh_token {
        Some(token) => before.refresh_token.as_ref() == Some(token),
        None => after.authorize_url.is_some(),
    };
    let goes_no_further =
        new.hosts.iter().all(|host| old.allows_host(host)) && (old.allow_http || !new.allow_http);
    is_same_client && asks_for_the_same && has_same_origin && goes_no_further
}

/// Returns `None` if there is no such credential, and also if its row was tampered with or moved.
pub async fn get(
    store: &Store,
    key: &CredentialKey,
) -> Result<Option<StoredCredential>, StoreError> {
    let query = sqlx::query_as(
        "SELECT id, sealed FROM credentials WHERE tenant_id = $1 AND name = $2 AND user_id = $3",
    );
    let Some((id, sealed)) = store
        .fetch_optional(
            query
                .bind(&key.tenant_id)
                .bind(&key.name)
                .bind(&key.user_id),
        )
        .await?
    else {
        return Ok(None);
    };
    let opened = store
        .vault
        .open(&key.encryption_context(), sealed)
        .ok()
        .and_then(|plain| serde_json::from_slice(&plain).ok());
    if opened.is_none() {
        tracing::error!(
            tenant = key.tenant_id.as_str(),
            credential = key.name,
            "a stored credential cannot be opened"
        );
    }
    Ok(opened.map(|credential| StoredCredential { id, credential }))
}

/// Lists a tenant's credentials, ordered by name and user.
pub async fn list(
    store: &Store,
    after: &CredentialKey,
    limit: u32,
) -> Result<Vec<CredentialInfo>, StoreError> {
    const LIST: &str = "SELECT name, user_id, kind, hosts, updated_at FROM credentials
        WHERE tenant_id = $1 AND (name, user_id) > ($2, $3) ORDER BY name, user_id LIMIT $4";
    let query = sqlx::query_as(LIST)
        .bind(&after.tenant_id)
        .bind(&after.name)
        .bind(&after.user_id);
    Ok(store
        .fetch_all::<CredentialRow>(query.bind(i64::from(limit)))
        .await?
        .into_iter()
        .map(Into::into)
        .collect())
}

pub async fn remove(store: &Store, key: &CredentialKey) -> Result<bool, StoreError> {
    let query = sqlx::query_as(
        "WITH gone AS (
            DELETE FROM credentials WHERE tenant_id = $1 AND name = $2 AND user_id = $3
            RETURNING id
        ),
        ended AS (DELETE FROM grants WHERE credential_id = (SELECT id FROM gone))
        SELECT FROM gone",
    );
    Ok(store
        .fetch_optional::<()>(
            query
                .bind(&key.tenant_id)
                .bind(&key.name)
                .bind(&key.user_id),
        )
        .await?
        .is_some())
}

/// Re-encrypts each credential under the current generation, unless it is replaced meanwhile.
pub(super) async fn reseal(connection: &mut PgConnection, vault: &Vault) -> sqlx::Result<usize> {
    const NEXT: &str = "SELECT tenant_id, name, user_id, sealed FROM credentials
        WHERE (tenant_id, name, user_id) > ($1, $2, $3) ORDER BY tenant_id, name, user_id LIMIT 1";
    const SWAP: &str = "
        UPDATE credentials SET sealed = $5
        WHERE tenant_id = $1 AND name = $2 AND user_id = $3 AND sealed = $4";
    let mut key = CredentialKey {
        tenant_id: TenantId::none(),
        name: String::new(),
        user_id: String::new(),
    };
    let mut count = 0;
    loop {
        let next = sqlx::query_as(NEXT)
            .bind(&key.tenant_id)
            .bind(&key.name)
            .bind(&key.user_id);
        let Some((tenant_id, name, user_id, sealed)): Option<(_, _, _, Vec<u8>)> =
            next.fetch_optional(&mut *connection).await?
        else {
            return Ok(count);
        };
        key = CredentialKey {
            tenant_id,
            name,
            user_id,
        };
        let Ok(plain) = vault.open(&key.encryption_context(), sealed.clone()) else {
            continue;
        };
        let swap = sqlx::query(SWAP)
            .bind(&key.tenant_id)
            .bind(&key.name)
            .bind(&key.user_id)
            .bind(sealed);
        swap.bind(vault.seal(&key.encryption_context(), plain))
            .execute(&mut *connection)
            .await?;
        count += 1;
    }
}

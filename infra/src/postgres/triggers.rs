//! The encryption of triggers' definitions. Their other statements are the coordinator's.

use sqlx::PgConnection;
use toolbus_schemas::TenantId;

use crate::crypto::vault::Vault;

/// Binds what is sealed in a trigger's row to that trigger.
pub fn encryption_context(tenant_id: &TenantId, name: &str) -> Vec<u8> {
    format!("trigger {tenant_id} {name}").into_bytes()
}

/// Re-encrypts each definition under the current generation, unless it is replaced meanwhile.
pub(super) async fn reseal(connection: &mut PgConnection, vault: &Vault) -> sqlx::Result<()> {
    const NEXT: &str = "
        SELECT tenant_id, name, sealed FROM triggers
        WHERE (tenant_id, name) > ($1, $2)
        ORDER BY tenant_id, name LIMIT 1";
    const SWAP: &str = "
        UPDATE triggers SET sealed = $4
        WHERE tenant_id = $1 AND name = $2 AND sealed = $3";
    let mut tenant_id = TenantId::none();
    let mut name = String::new();
    loop {
        let next = sqlx::query_as::<_, (_, _, Vec<u8>)>(NEXT)
            .bind(&tenant_id)
            .bind(&name);
        let Some(row) = next.fetch_optional(&mut *connection).await? else {
            return Ok(());
        };
        let sealed;
        (tenant_id, name, sealed) = row;
        let context = encryption_context(&tenant_id, &name);
        let Ok(plain) = vault.open(&context, sealed.clone()) else {
            continue;
        };
        sqlx::query(SWAP)
            .bind(&tenant_id)
            .bind(&name)
            .bind(sealed)
            .bind(vault.seal(&context, plain))
            .execute(&mut *connection)
            .await?;
    }
}

//! Reads a call's credentials as they are now, so one that was replaced or removed while the call
//! waited is not used.

use std::time::Duration;

use toolbus_core::credential;
use toolbus_infra::catalog::Definition;
use toolbus_infra::oauth::GrantClient;
use toolbus_infra::postgres::credentials::{self, CredentialKey};
use toolbus_schemas::request::Secret;
use toolbus_schemas::{CallError, Code};

use super::AttemptInput;
use crate::Worker;
use crate::sandbox::CallCredential;

/// Long enough for a dead worker's lease on an OAuth grant to expire.
const TOKEN_TIMEOUT: Duration = Duration::from_secs(45);

/// Loads the call's credentials. An `oauth2` credential is returned as a bearer credential for its
/// access token, with the client that can renew that token.
pub(crate) async fn load(
    worker: &Worker,
    tool: &Definition,
    input: &AttemptInput<'_>,
) -> Result<Vec<(CallCredential, Option<GrantClient>)>, CallError> {
    let store = &worker.infra.store;
    let AttemptInput {
        execution, call, ..
    } = input;
    let mut loaded = Vec::new();
    for (declared, owner) in tool
        .manifest
        .credentials()
        .into_iter()
        .zip(&call.credential_owners)
    {
        let place = CredentialKey {
            tenant_id: execution.tenant_id.clone(),
            name: declared.name().to_owned(),
            user_id: owner.clone(),
        };
        let stored = store
            .retry_until_available(|| credentials::get(store, &place))
            .await
            .ok()
            .flatten();
        let stored = stored.ok_or_else(|| credential::missing_error(declared.name()))?;
        stored.credential.check_use(&declared, &tool.manifest)?;
        let user_id = execution
            .user_id
            .as_deref()
            .filter(|_| call.has_verified_user);
        let public_url = call.public_url.as_deref();
        let client = GrantClient::new(
            (store, &worker.config.egress),
            (&place, &stored),
            user_id,
            public_url.unwrap_or_default(),
        )?;
        let credential = match &client {
            Some(client) => stored
                .credential
                .with_access_token(access_token(client, None).await?),
            None => stored.credential,
        };
        loaded.push((
            CallCredential {
                declared,
                credential,
            },
            client,
        ));
    }
    Ok(loaded)
}

pub(crate) async fn access_token(
    client: &GrantClient,
    refused: Option<&Secret>,
) -> Result<Secret, CallError> {
    let timed_out = |_| {
        CallError::new(
            Code::CONNECTION_FAILED,
            "the credential's token was not renewed in time",
        )
    };
    tokio::time::timeout(TOKEN_TIMEOUT, client.access_token(refused))
        .await
        .map_err(timed_out)?
}

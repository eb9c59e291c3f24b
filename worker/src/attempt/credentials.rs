//! Reads a call's credentials as they are now, so one that was replaced or removed while the call waited is not used.

use std::time::Duration;

use toolbus_core::credential;
use toolbus_infra::catalog::Definition;
use toolbus_infra::oauth::Client;
use toolbus_infra::postgres::credentials::{self, Place};
use toolbus_schemas::request::Secret;
use toolbus_schemas::{CallError, Code};

use crate::Worker;
use crate::executors::Input;
use crate::sandbox::Lent;

/// Long enough for a dead worker's lease on an OAuth grant to expire.
const TOKEN_PATIENCE: Duration = Duration::from_secs(45);

/// Loads the call's credentials. An `oauth2` credential is returned as a bearer credential for its access token, with the client that can renew that token.
pub(crate) async fn borrow(
    worker: &Worker,
    tool: &Definition,
    input: &Input<'_>,
) -> Result<Vec<(Lent, Option<Client>)>, CallError> {
    let (store, Input { execution, call, .. }, mut borrowed) = (&worker.backplane.store, input, Vec::new());
    for (asked, owner) in tool.manifest.credentials().into_iter().zip(&call.credential_owners) {
        let place =
            Place { tenant_id: execution.tenant_id.clone(), name: asked.name().to_owned(), user_id: owner.clone() };
        let stored = store.persist(|| credentials::get(store, &place)).await.ok().flatten();
        let stored = stored.ok_or_else(|| credential::missing(asked.name()))?;
        stored.credential.check(&asked, &tool.manifest)?;
        let (user_id, public_url) =
            (execution.user_id.as_deref().filter(|_| call.has_verified_user), call.public_url.as_deref());
        let client =
            Client::new((store, &worker.config.outside), (&place, &stored), user_id, public_url.unwrap_or_default())?;
        let credential = match &client {
            Some(client) => stored.credential.bearing(access_token(client, None).await?),
            None => stored.credential,
        };
        borrowed.push((Lent { asked, credential }, client));
    }
    Ok(borrowed)
}

pub(crate) async fn access_token(client: &Client, refused: Option<&Secret>) -> Result<Secret, CallError> {
    let late = |_| CallError::new(Code::CONNECTION_FAILED, "the credential's token was not renewed in time");
    tokio::time::timeout(TOKEN_PATIENCE, client.access_token(refused)).await.map_err(late)?
}

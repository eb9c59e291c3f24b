//! Accepts the one callback that a webhook call awaits. The callback's URL and signature
//! authenticate it in place of a key.

pub(crate) mod routes;

use chrono::Utc;
use toolbus_core::redaction::masking::{self, Secrets};
use toolbus_infra::crypto::webhook;
use toolbus_infra::postgres;
use toolbus_infra::postgres::credentials::{self, CredentialKey};
use toolbus_infra::postgres::transitions::callback;
use toolbus_schemas::response::ExecutionMetadata;
use toolbus_schemas::{CallError, Code, Json, Outcome};

use crate::access::unavailable;
use crate::{Coordinator, audit};

/// `signed` holds the values of the webhook's three headers. If the body is refused, the call goes
/// on waiting for another.
pub(crate) async fn accept(
    coordinator: &Coordinator,
    id: &str,
    signed: [&str; 3],
    body: &[u8],
) -> Result<(), CallError> {
    let infra = &coordinator.infra;
    let store = &coordinator.infra.store;
    let unknown = || {
        CallError::for_field(
            Code::NOT_FOUND,
            "id",
            "names no call that awaits a callback",
        )
    };
    let id = webhook::verify_callback_id(&infra.vault, id).ok_or_else(unknown)?;
    let execution = postgres::executions::by_id(store, id)
        .await
        .map_err(unavailable)?
        .ok_or_else(unknown)?
        .execution;
    let call = postgres::executions::stored_call(store, id)
        .await
        .map_err(unavailable)?
        .ok_or_else(unknown)?;
    let tool = infra
        .catalog
        .get(execution.tool_ref.unwrap_or_default())
        .await
        .map_err(unavailable)??;
    let name = tool
        .manifest
        .run
        .api()
        .filter(|api| api.await_callback)
        .and_then(|api| api.credential.as_ref())
        .ok_or_else(unknown)?;
    let key = CredentialKey {
        tenant_id: execution.tenant_id.clone(),
        name: name.to_string(),
        user_id: call.credential_owners.concat(),
    };
    let credential = credentials::get(store, &key)
        .await
        .map_err(unavailable)?
        .map(|stored| stored.credential);
    let credential = credential
        .filter(|credential| credential.kind == toolbus_schemas::credential::Kind::Webhook);
    let Some(credential) = credential.filter(|credential| {
        webhook::verify(
            &credential.signing_key(),
            signed,
            body,
            Utc::now().timestamp(),
        )
    }) else {
        let error = CallError::new(
            Code::INVALID_TOKEN,
            "the callback is not signed with the webhook's secret within the last five minutes",
        );
        let entry = toolbus_schemas::audit::AuditEntry {
            action: "call.callback".to_owned(),
            actor: None,
            ..audit::call_entry(&execution, None)
        };
        coordinator
            .auditor
            .record_refusal(&execution.tenant_id, entry, &error);
        return Err(error);
    };

    let malformed = |problem: &dyn std::fmt::Display| {
        CallError::new(
            Code::MALFORMED,
            format!("the callback's body is not usable JSON: {problem}"),
        )
    };
    let result: Json = serde_json::from_slice(body).map_err(|error| malformed(&error))?;
    result.check().map_err(|error| malformed(&error))?;
    if let Some(check) = &tool.compiled.result {
        infra
            .budget
            .evaluator
            .check_result(&execution.tenant_id, check, &result)
            .await?;
    }
    let duration_ms = (Utc::now() - execution.created_at)
        .num_milliseconds()
        .unsigned_abs();
    let execution_metadata = call.add_call_metadata(ExecutionMetadata {
        duration_ms,
        ..Default::default()
    });
    let mut outcome = Outcome {
        execution_metadata,
        ..Outcome::success(result)
    };
    let secrets = Secrets::from_iter(credential.masked_spellings());
    masking::mask_outcome(&mut outcome, &|text| secrets.hide(text));
    if call.masks_results {
        masking::mask_outcome(&mut outcome, &masking::sanitize);
    }
    if !callback::put(store, id, &outcome)
        .await
        .map_err(unavailable)?
    {
        return Err(CallError::new(
            Code::ALREADY_FINISHED,
            "the call has had its callback, or has ended without it",
        ));
    }
    coordinator.reconciler_poll.wake();
    Ok(())
}

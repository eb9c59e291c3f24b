//! The audit trail. A call's entry is written by the SQL statement that finishes the call; every
//! other entry is written here. No entry holds a parameter, a result, a secret or personal data.

pub(crate) mod chain;
pub(crate) mod routes;
pub(crate) mod sql;
mod trigger_events;

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use moka::sync::Cache;
use toolbus_core::redaction::masking;
use toolbus_infra::batch::Batcher;
use toolbus_infra::crypto::vault::Vault;
use toolbus_infra::postgres::{Execution, Store, StoreError};
use toolbus_schemas::audit::{AuditEntry, format_time};
use toolbus_schemas::{CallError, TenantId, excerpt};
use uuid::Uuid;

use crate::scan_pacer::DueScans;

/// The chain for entries that concern no tenant.
pub(crate) const OPERATOR_CHAIN: &TenantId = &TenantId::none();
/// The limit for one chain on one coordinator. Strangers can cause refusals, and must not be able
/// to fill the disk quickly.
const MAX_REFUSALS_PER_SECOND: u32 = 50;
/// A change whose result has not been recorded within this time is sealed as `unknown`.
const CHANGE_TIMEOUT: Duration = Duration::from_secs(60);
const MAX_TEXT_BYTES: usize = 4096;

pub(crate) struct Auditor {
    store: Store,
    vault: Vault,
    refusals: Batcher<(TenantId, AuditEntry), ()>,
    recent_refusals: Cache<TenantId, Arc<AtomicU32>>,
    /// Locked for a whole pass, so that this coordinator's passes do not race each other.
    sealing: tokio::sync::Mutex<DueScans>,
}

impl Auditor {
    pub(crate) fn new(store: Store, vault: Vault) -> Self {
        let writer = store.clone();
        let refusals = Batcher::new(
            1,
            |_| 0,
            move |entries: Vec<_>| {
                let store = writer.clone();
                async move {
                    let _ = store
                        .retry_until_available(|| sql::enqueue(&store, &entries))
                        .await;
                    Vec::new()
                }
            },
        );
        let recent_refusals = Cache::builder()
            .time_to_live(Duration::from_secs(1))
            .build();
        Self {
            store,
            vault,
            refusals,
            recent_refusals,
            sealing: Default::default(),
        }
    }

    /// Records that the calls wait for approval, which may fire triggers.
    pub(crate) async fn record_approval_requests(
        &self,
        entries: Vec<(&Execution, AuditEntry)>,
    ) -> Result<(), StoreError> {
        let masked: Vec<_> = entries
            .into_iter()
            .map(|(execution, entry)| (execution, self.masked(entry)))
            .collect();
        sql::enqueue_approval_requests(&self.store, &masked).await
    }

    /// Records a refusal that has no execution row. The write happens in the background.
    pub(crate) fn record_refusal(
        &self,
        tenant_id: &TenantId,
        entry: AuditEntry,
        error: &CallError,
    ) {
        let recent = self
            .recent_refusals
            .get_with_by_ref(tenant_id, Arc::default);
        if recent.fetch_add(1, Ordering::Relaxed) >= MAX_REFUSALS_PER_SECOND {
            return metrics::counter!("toolbus_audit_refusals_skipped_total").increment(1);
        }
        self.refusals.submit_best_effort(vec![(
            tenant_id.clone(),
            self.masked(refused(entry, error)),
        )]);
    }

    /// Records a change before it is made, so that none can go unrecorded. Pass the returned id to
    /// [`Self::finish_change`].
    pub(crate) async fn begin_change(
        &self,
        tenant_id: &TenantId,
        entry: AuditEntry,
    ) -> Result<i64, StoreError> {
        let entry = self.masked(AuditEntry {
            outcome: "unknown".to_owned(),
            ..entry
        });
        sql::enqueue_provisional(&self.store, tenant_id, &entry, CHANGE_TIMEOUT).await
    }

    pub(crate) async fn finish_change(
        &self,
        change_id: i64,
        tenant_id: &TenantId,
        entry: AuditEntry,
    ) {
        if let Err(error) =
            sql::replace_provisional(&self.store, change_id, tenant_id, &self.masked(entry)).await
        {
            tracing::warn!(%error, "a change stays in the audit trail as `unknown`");
        }
    }

    pub(crate) async fn flush(&self) {
        self.refusals.flush().await;
    }

    /// Masks an id that is personal data, and appends a keyed hash so that it can still be told
    /// apart and searched for.
    pub(crate) fn pseudonym(&self, id: String) -> String {
        match masking::sanitize(&id) {
            masked if masked == id => id,
            masked => format!(
                "{masked} {}",
                hex::encode(&self.vault.hash("pseudonym", &[id.as_bytes()])[..8])
            ),
        }
    }

    fn masked(&self, mut entry: AuditEntry) -> AuditEntry {
        let AuditEntry {
            actor,
            agent_did,
            user_id,
            project_id,
            subject,
            invocation_id,
            reason,
            details,
            ..
        } = &mut entry;
        for id in [
            actor,
            agent_did,
            user_id,
            project_id,
            subject,
            invocation_id,
        ] {
            *id = id.take().map(|id| shortened(self.pseudonym(id)));
        }
        for text in [reason, details].into_iter().flatten() {
            *text = shortened(masking::sanitize(text).into_owned());
        }
        entry
    }
}

fn shortened(text: String) -> String {
    if text.len() <= MAX_TEXT_BYTES {
        text
    } else {
        excerpt(&text, MAX_TEXT_BYTES).into_owned()
    }
}

pub(crate) fn entry(action: &str) -> AuditEntry {
    AuditEntry {
        at: format_time(chrono::Utc::now()),
        action: action.to_owned(),
        outcome: "done".to_owned(),
        ..AuditEntry::default()
    }
}

pub(crate) fn actor(key_id: Option<Uuid>, token_id: Option<&str>) -> String {
    match (token_id, key_id) {
        (Some(id), _) => format!("token:{id}"),
        (None, Some(id)) => format!("key:{id}"),
        (None, None) => "broker".to_owned(),
    }
}

pub(crate) fn call_entry(execution: &Execution, token_id: Option<&str>) -> AuditEntry {
    let Execution {
        key_id,
        agent_did,
        user_id,
        project_id,
        tool_id,
        tool_version,
        invocation_id,
        ..
    } = execution.clone();
    let actor = Some(actor(key_id, token_id));
    let subject = Some(tool_id);
    let invocation_id = Some(invocation_id);
    AuditEntry {
        actor,
        agent_did,
        user_id,
        project_id,
        subject,
        tool_version,
        invocation_id,
        ..entry("call")
    }
}

pub(crate) fn refused(entry: AuditEntry, error: &CallError) -> AuditEntry {
    AuditEntry {
        outcome: "refused".to_owned(),
        code: Some(error.code),
        reason: reason(error),
        ..entry
    }
}

/// The error's message, unless it is of a kind that may quote the request.
fn reason(error: &CallError) -> Option<String> {
    use toolbus_schemas::Code;
    let quotes_input = [
        Code::SCHEMA_VIOLATION,
        Code::MALFORMED,
        Code::INVALID_MANIFEST,
        Code::TOOL_FAILED,
    ]
    .contains(&error.code);
    (!quotes_input).then(|| error.message.clone())
}

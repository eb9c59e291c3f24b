//! Fires one trigger for its due times or its waiting events. Each firing is one ordinary call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{DateTime, Utc};
use toolbus_core::expression::JsonTemplate;
use toolbus_infra::postgres::{CallRelations, Inherited};
use toolbus_schemas::api::Firing;
use toolbus_schemas::audit::AuditEntry;
use toolbus_schemas::json::Tree;
use toolbus_schemas::workflow::child_prefix;
use toolbus_schemas::{AgentContext, CallError, Code, Json, Request};

use super::definition::{self, StoredDefinition};
use super::events::{self, FiringMetadata};
use super::schedule::Schedule;
use super::scope;
use super::sql::{self, DueTrigger, Progress, Trigger};
use crate::access::sql::keys;
use crate::access::{Bearer, Caller, unavailable};
use crate::admission::{self, ChildOrigin, Decision, Submission};
use crate::intake::{self, Recorded};
use crate::{Coordinator, audit};

/// A batch takes no further firing after this long, so that other triggers get their turn.
const MAX_BATCH_DURATION: Duration = Duration::from_secs(1);
/// The most triggers that may follow one from another. Without it, one event could fire a tenant's
/// triggers in every possible order.
const MAX_CHAIN_LENGTH: usize = 4;

/// Records one batch of firings, and then notes them in the trigger's row.
pub(super) async fn fire(coordinator: &Coordinator, due: &DueTrigger) -> Result<(), CallError> {
    let store = &coordinator.infra.store;
    let trigger = &due.trigger;
    let key = keys::by_id(store, trigger.key_id).await;
    let key = key.map_err(unavailable)?;
    if let Some(reason) = keys::why_unusable(key.as_ref()) {
        audit_refusal(coordinator, trigger, &reason);
        return sql::stop(store, trigger).await.map_err(unavailable);
    }
    let creator = Arc::new(Bearer {
        tenant_id: trigger.tenant_id.clone(),
        key,
        token: None,
    });
    let stored = trigger.definition(&store.vault)?;
    let budget = &coordinator.infra.budget;
    let compile = || definition::compile(&stored.definition);
    let mut batch = FiringBatch {
        coordinator,
        trigger,
        caller: creator.to_caller(&AgentContext {
            project_id: stored.definition.project_id.clone(),
            ..AgentContext::default()
        })?,
        template: budget.run_cpu_bound(&trigger.tenant_id, compile).await?,
        stored: &stored,
        deadline: Instant::now() + MAX_BATCH_DURATION,
        decisions: Vec::new(),
        firings: Vec::new(),
        progress: Progress::default(),
    };
    match definition::schedule(&stored.definition)? {
        Some(schedule) => batch.add_due_times(&schedule, due.now).await?,
        None => batch.add_waiting_events().await?,
    }
    let progress = batch.record().await;
    sql::note_progress(store, trigger, &progress)
        .await
        .map_err(unavailable)
}

/// The firings of one trigger that are recorded together. Its methods fail only if a service is
/// unavailable, since a refusal is the outcome of one firing.
struct FiringBatch<'a> {
    coordinator: &'a Coordinator,
    trigger: &'a Trigger,
    stored: &'a StoredDefinition,
    caller: Caller,
    template: JsonTemplate,
    deadline: Instant,
    /// There is one decision for each of `firings` that has an invocation id.
    decisions: Vec<Decision>,
    firings: Vec<Firing>,
    progress: Progress,
}

impl FiringBatch<'_> {
    async fn add_due_times(
        &mut self,
        schedule: &Schedule,
        now: DateTime<Utc>,
    ) -> Result<(), CallError> {
        let Some(earliest) = self.trigger.scheduled_at else {
            return Ok(());
        };
        for time in schedule.due_times(earliest, now) {
            let key = time.format("%Y%m%dT%H%M%SZ").to_string();
            self.add(&key, &scope::of_due_time(time), Vec::new())
                .await?;
            self.progress.next_at = schedule.next_after(time);
            if Instant::now() > self.deadline {
                break;
            }
        }
        Ok(())
    }

    async fn add_waiting_events(&mut self) -> Result<(), CallError> {
        let store = &self.coordinator.infra.store;
        let waiting = sql::waiting_events(store, self.trigger).await;
        for waiting in waiting.map_err(unavailable)? {
            let definition = &self.stored.definition;
            let loaded = events::load(store, &self.trigger.name, definition, &waiting).await;
            if let Some((event, led_by)) = loaded.map_err(unavailable)? {
                self.add(&event.id, &scope::of_event(&event), led_by)
                    .await?;
            }
            self.progress.event_ids.push(waiting.id);
            if Instant::now() > self.deadline {
                break;
            }
        }
        Ok(())
    }

    /// `key` tells this firing from the trigger's others, and `led_by` has the triggers before it.
    async fn add(&mut self, key: &str, scope: &Tree, led_by: Vec<String>) -> Result<(), CallError> {
        let invocation_id = child_prefix(self.trigger.id) + key;
        let mut firing = Firing {
            at: Utc::now(),
            invocation_id: None,
            refusal: None,
        };
        match self.admit(&invocation_id, scope, led_by).await {
            Ok(decision) => {
                self.decisions.push(decision);
                firing.invocation_id = Some(invocation_id);
            }
            Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
            Err(error) => {
                audit_refusal(self.coordinator, self.trigger, &error);
                firing.refusal = Some(error);
            }
        }
        self.firings.push(firing);
        Ok(())
    }

    async fn admit(
        &self,
        invocation_id: &str,
        scope: &Tree,
        mut triggers: Vec<String>,
    ) -> Result<Decision, CallError> {
        if triggers.len() >= MAX_CHAIN_LENGTH {
            let message = format!(
                "a chain may have {MAX_CHAIN_LENGTH} triggers, and these led to the event: {}",
                triggers.join(", ")
            );
            return Err(CallError::new(Code::TOO_LARGE, message));
        }
        triggers.push(self.trigger.name.clone());
        let metadata = FiringMetadata {
            triggers: triggers.clone(),
        };
        let budget = &self.coordinator.infra.budget;
        let fill = || self.stored.fill(&self.template, scope);
        let parameters = budget.run_cpu_bound(&self.trigger.tenant_id, fill).await?;
        let bytes = parameters.as_str().len();
        let request = Request {
            invocation_id: Some(invocation_id.to_owned()),
            metadata: Some(Json::from(serde_json::json!(metadata))),
            ..Request::new(self.stored.definition.tool_id.as_str(), parameters)
        };
        let origin = ChildOrigin {
            caller: self.caller.clone(),
            parent: None,
            relations: CallRelations {
                inherited: Inherited {
                    triggers,
                    ..Inherited::default()
                },
                ..CallRelations::default()
            },
            sensitive: self.stored.sensitive.clone(),
            is_compensation: false,
        };
        let submission = Submission {
            child_origin: Some(origin),
            ..Submission::new(request, bytes)
        };
        Box::pin(admission::admit(self.coordinator, &submission)).await
    }

    async fn record(mut self) -> Progress {
        let answers = Box::pin(intake::record(self.coordinator, self.decisions)).await;
        let recorded = self.firings.iter_mut();
        let recorded = recorded.filter(|firing| firing.invocation_id.is_some());
        for (firing, answer) in recorded.zip(answers) {
            firing.refusal = refusal_in(answer);
        }
        let last_refusal = self.firings.iter().rfind(|firing| firing.refusal.is_some());
        Progress {
            last_refusal: last_refusal.cloned(),
            last_firing: self.firings.pop(),
            ..self.progress
        }
    }
}

/// A firing that is repeated finds its earlier call. That is no refusal, even if the call has run
/// and failed, or was made before the trigger's parameters were changed.
fn refusal_in(answer: Recorded) -> Option<CallError> {
    let (Recorded::Finished(response) | Recorded::MustReply(response)) = answer else {
        return None;
    };
    let has_run = response.attempts > 0;
    let error = response.error;
    error.filter(|error| !has_run && error.code != Code::ID_REUSED)
}

/// Audits a refusal that has no call, and so would have no entry otherwise.
fn audit_refusal(coordinator: &Coordinator, trigger: &Trigger, error: &CallError) {
    let entry = AuditEntry {
        actor: Some(audit::actor(Some(trigger.key_id), None)),
        subject: Some(trigger.name.clone()),
        ..audit::entry("trigger.fire")
    };
    let auditor = &coordinator.auditor;
    auditor.record_refusal(&trigger.tenant_id, entry, error);
}

//! Makes one call for an HTTP caller and waits for it. Every route that runs a tool comes through
//! here.

use std::sync::Arc;
use std::time::Duration;

use axum::http::StatusCode;
use chrono::{TimeDelta, Utc};
use tokio::time::{sleep, timeout};
use toolbus_infra::amqp::ReplyTo;
use toolbus_infra::memory::SMALL_BYTES;
use toolbus_infra::postgres::executions::ExecutionRecord;
use toolbus_infra::postgres::{self, children, replies};
use toolbus_infra::telemetry::traces::{KeyValue, Span, SpanKind};
use toolbus_infra::waiters::Waiter;
use toolbus_schemas::{CallError, Code, Request, Response, Status, TenantId};
use uuid::Uuid;

use super::App;
use super::extract::RequestOrigin;
use crate::access::Bearer;
use crate::admission::{self, Submission};
use crate::intake::{self, Recorded, unrecorded_refusal};

pub(crate) const MAX_WAIT: Duration = Duration::from_hours(1);
const RECORD_TIMEOUT: Duration = Duration::from_secs(15);
const MAX_AGE_FOR_MESSAGE: TimeDelta = TimeDelta::minutes(1);
const APPROVAL_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// A call that has been recorded or refused.
pub(crate) struct SubmittedCall<'a> {
    app: &'a App,
    tenant_id: TenantId,
    pub response_so_far: Response,
    /// The execution's id and its waiter, while the call has no outcome.
    pending: Option<(Uuid, Waiter<'a>)>,
}

/// Converts the query's `wait` to a duration.
pub(crate) fn wait_duration(seconds: Option<f64>, default: f64) -> Result<Duration, CallError> {
    let wait = Duration::try_from_secs_f64(seconds.unwrap_or(default).min(MAX_WAIT.as_secs_f64()));
    wait.map_err(|_| {
        CallError::for_field(
            Code::MALFORMED,
            "wait",
            "must be a number of seconds, 0 or more",
        )
    })
}

/// The HTTP status after a wait: 200 if the call has ended, and 202 if it has not.
pub(crate) fn status_of_wait(status: Status) -> StatusCode {
    if status.is_final() {
        StatusCode::OK
    } else {
        StatusCode::ACCEPTED
    }
}

impl App {
    /// Submits a request as `bearer`. `bytes` is the size of the request as it was received.
    pub(crate) async fn submit_request(
        &self,
        bearer: &Arc<Bearer>,
        request: Request,
        bytes: usize,
        origin: RequestOrigin,
    ) -> SubmittedCall<'_> {
        self.submit(
            Submission {
                bearer: Some(Arc::clone(bearer)),
                ..Submission::new(request, bytes)
            },
            origin,
        )
        .await
    }

    pub(crate) async fn submit(
        &self,
        mut submission: Submission,
        RequestOrigin { route, trace }: RequestOrigin,
    ) -> SubmittedCall<'_> {
        let coordinator = &self.coordinator;
        // The id is generated here, so that an error which asks the caller to resend can include
        // it.
        let invocation_id = submission
            .request
            .invocation_id
            .get_or_insert_with(|| Uuid::now_v7().to_string())
            .clone();
        let mut span = Span::start(trace, SpanKind::Server, || {
            (
                format!("POST {route}"),
                vec![
                    KeyValue::new("http.request.method", "POST"),
                    KeyValue::new("http.route", route),
                ],
            )
        });
        let maker = submission
            .child_origin
            .as_ref()
            .map(|child_origin| &child_origin.caller.tenant_id);
        let tenant_id = maker
            .or(submission.bearer.as_ref().map(|bearer| &bearer.tenant_id))
            .cloned()
            .unwrap_or_else(TenantId::none);
        let waiter = coordinator.waiters.register(&coordinator.infra, &tenant_id);
        submission.reply_to = ReplyTo {
            is_sandbox_request: submission.reply_to.is_sandbox_request,
            ..waiter.reply_to.clone()
        };
        submission.trace = span.context;
        // The row may still get written, so resending under another id could run the call twice.
        let away = || {
            let message = "PostgreSQL is unavailable, and the call may yet run: send it again \
                shortly, with this `invocation_id`";
            CallError::new(Code::UNAVAILABLE, message).with_detail("service", "PostgreSQL")
        };
        let record = async {
            let admitted = admission::admit(coordinator, &submission).await;
            intake::trace_admission(&mut span, &admitted);
            let admitted = admitted?;
            let status = admission::row_of(&admitted)
                .execution
                .status()
                .unwrap_or(Status::Pending);
            let so_far = Response {
                status,
                ..admission::row_of(&admitted).execution.response(None)
            };
            let recorded = if coordinator.infra.store.is_up() {
                self.recorder.record(vec![admitted]).await.pop()
            } else {
                None
            };
            Ok((recorded.ok_or_else(away)?, so_far))
        };
        let (so_far, pending) = match timeout(RECORD_TIMEOUT, record)
            .await
            .unwrap_or_else(|_| Err(away()))
        {
            Ok((Recorded::Pending(id), so_far)) => (so_far, Some((id, waiter))),
            Ok((Recorded::Finished(response) | Recorded::MustReply(response), _)) => {
                (*response, None)
            }
            Err(error) => (unrecorded_refusal(Some(invocation_id), error), None),
        };
        SubmittedCall {
            app: self,
            tenant_id,
            response_so_far: so_far,
            pending,
        }
    }

    /// Follows a call that was recorded earlier. The caller must have checked who may see it.
    pub(crate) async fn watch(&self, found: &ExecutionRecord) -> SubmittedCall<'_> {
        let coordinator = &self.coordinator;
        let execution = &found.execution;
        let response_so_far = found.response();
        let mut pending = None;
        if !response_so_far.status.is_final() {
            let waiter = (coordinator.waiters).register(&coordinator.infra, &execution.tenant_id);
            // Each wait for a message is a row until the call ends, so a long call is only polled.
            if Utc::now() - execution.created_at < MAX_AGE_FOR_MESSAGE {
                let store = &coordinator.infra.store;
                let _ = replies::add_waiter(store, execution.id, Some(&waiter.reply_to)).await;
                coordinator.reconciler_poll.wake();
            }
            pending = Some((execution.id, waiter));
        }
        SubmittedCall {
            app: self,
            tenant_id: execution.tenant_id.clone(),
            response_so_far,
            pending,
        }
    }

    /// Returns the invocation id that an approver must decide on, if the call or one of its steps
    /// waits for approval.
    pub(crate) async fn find_unapproved(&self, execution: Option<Uuid>) -> Option<String> {
        let store = &self.coordinator.infra.store;
        children::find_unapproved(store, execution?).await.ok()?
    }

    /// Waits for `delay`, and then until [`Self::find_unapproved`] finds something.
    pub(crate) async fn until_unapproved(
        &self,
        execution: Option<Uuid>,
        delay: Duration,
    ) -> String {
        sleep(delay).await;
        loop {
            if let Some(invocation_id) = self.find_unapproved(execution).await {
                return invocation_id;
            }
            sleep(APPROVAL_POLL_INTERVAL).await;
        }
    }
}

impl SubmittedCall<'_> {
    pub(crate) fn execution(&self) -> Option<Uuid> {
        self.pending.as_ref().map(|(id, _)| *id)
    }

    /// Waits for the outcome. The response is not final if the time runs out, or the coordinator is
    /// stopping.
    pub(crate) async fn wait(self, max_wait: Duration) -> Response {
        let coordinator = &self.app.coordinator;
        let store = &self.app.coordinator.infra.store;
        // Only PostgreSQL knows whether a call that needs approval duplicates one that is already
        // approved.
        let must_look =
            !max_wait.is_zero() || self.response_so_far.status == Status::PendingApproval;
        let Some((id, mut waiter)) = self.pending.filter(|_| must_look) else {
            return self.response_so_far;
        };
        let outcome = waiter.outcome(&coordinator.infra, &self.tenant_id, id);
        match coordinator
            .drain_expired
            .run_until_cancelled(timeout(max_wait, outcome))
            .await
        {
            Some(Ok(response)) => response,
            // A large outcome may be read only within the tenant's memory share, which the wait did
            // not obtain.
            _ => match postgres::executions::outcome_bytes(store, id).await {
                Ok(bytes) if bytes.is_none_or(|bytes| bytes <= SMALL_BYTES) => {
                    postgres::executions::by_id(store, id)
                        .await
                        .ok()
                        .flatten()
                        .map_or(self.response_so_far, |found| found.response())
                }
                _ => self.response_so_far,
            },
        }
    }
}

//! Makes one call for an HTTP caller and waits for it. Every route that runs a tool comes through
//! here.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;
use toolbus_core::mcp::ModelContent;
use toolbus_infra::amqp::ReplyTo;
use toolbus_infra::postgres;
use toolbus_infra::telemetry::traces::{KeyValue, Span, SpanKind};
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Request, Response, Status, TenantId};
use uuid::Uuid;

use super::App;
use super::extract::RequestOrigin;
use crate::access::Bearer;
use crate::admission::{self, Submission};
use crate::executions::waiters::Waiter;
use crate::intake::{self, Recorded, unrecorded_refusal};
use crate::memory::SMALL_BYTES;

pub(crate) const MAX_WAIT: Duration = Duration::from_hours(1);
const RECORD_TIMEOUT: Duration = Duration::from_secs(15);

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

    /// Converts one of the tenant's responses to the form that a model reads.
    pub(crate) async fn present(&self, tenant_id: &TenantId, response: &Response) -> ModelContent {
        let registry = &self.coordinator.registry;
        let mut is_mcp = false;
        if let Some(tool_id) = response
            .tool_id
            .as_ref()
            .filter(|_| response.result.is_some())
            && let Ok(version) = registry
                .find(tenant_id, tool_id, response.tool_version.as_deref())
                .await
        {
            is_mcp = registry
                .definition(&version)
                .await
                .is_ok_and(|tool| tool.manifest.run.mcp().is_some());
        }
        let size = JsonSize::of(
            response
                .result
                .as_ref()
                .map_or("", |result| result.as_str()),
        );
        self.coordinator
            .infra
            .budget
            .with_parse_memory(tenant_id, size, async {
                ModelContent::of(response, is_mcp)
            })
            .await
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

//! Runs one call of an `http`, `graphql` or `webhook` tool. It says of each failure whether the API
//! can have acted.

mod body;
mod send;

use std::time::{Duration, Instant};

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use chrono::{SecondsFormat, Utc};
use toolbus_budget::{Reservation, SMALL_WEIGHT};
use toolbus_core::http_tool::{
    ApiPlan, BodyFormat, Continuation, OutgoingRequest, Paginator, Reply, ResponseClass,
    retry_after,
};
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::resource_limits::ResolvedLimits;
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::webhook;
use toolbus_infra::oauth::GrantClient;
use toolbus_infra::postgres::StoredCall;
use toolbus_infra::redis::pauses;
use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::json::Tree;
use toolbus_schemas::limits::MAX_ARTIFACT_BYTES;
use toolbus_schemas::manifest::Api;
use toolbus_schemas::size::JsonSize;
use toolbus_schemas::{CallError, Code, Outcome, excerpt};
use url::Url;

use crate::Worker;
use crate::attempt::masking::OutputMasker;
use crate::attempt::{Attempt, AttemptInput, Executor};
use crate::attempt::{artifacts, credentials};
use crate::sandbox::{self, CallCredential};
use futures::future::BoxFuture;

pub(super) const MAX_PAUSE: Duration = Duration::from_hours(1);
const MAX_ERROR_MESSAGE_BYTES: usize = 2000;
const SIGNATURE_BYTES: usize = 12;

/// The constructor for the way the attempt ends, and the error to end it with.
type CallFailure = (fn(Outcome) -> AttemptEnd, CallError);

struct ApiCall<'a> {
    worker: &'a Worker,
    tool: &'a Definition,
    api: &'a Api,
    plan: &'a ApiPlan,
    input: &'a AttemptInput<'a>,
    /// The last credential is the one in use. Earlier tokens are kept so that they are masked too.
    credentials: Vec<CallCredential>,
    oauth: Option<GrantClient>,
    may_have_acted: bool,
    /// How many more bytes may be read, for the replies of all pages together.
    bytes_left: usize,
    /// Memory reserved for parsing the parameters and the replies, whose total weight is
    /// `parsed_weight`.
    parse_reservation: Reservation,
    parsed_weight: usize,
    artifacts: Vec<Artifact>,
    /// The format of the last reply's body.
    format: BodyFormat,
    /// Where the last reply came from, if its request was redirected.
    redirected_to: Option<Url>,
    /// Set where a reply's JSON could not be read as it was written.
    was_repaired: bool,
    /// Set where a header was not UTF-8.
    has_broken_header: bool,
    /// Set where a credential was taken out of a file.
    was_masked: bool,
}

/// Returns the key under which a tool's calls share a rate-limit pause. It covers their credential
/// and host, and the tool's bucket if it has one.
fn pause_key(tool: &Definition, call: &StoredCall) -> Option<Vec<u8>> {
    let bucket = tool
        .manifest
        .run
        .api()
        .and_then(|api| api.rate_limit_bucket.as_deref())
        .unwrap_or_default();
    Some([call.pause_key?.as_bytes(), bucket.as_bytes()].concat())
}

/// Returns how a call ends without starting, if its API has asked for a pause.
pub(crate) async fn ending_if_paused(
    worker: &Worker,
    tool: &Definition,
    call: &StoredCall,
    limits: &ResolvedLimits,
) -> Option<AttemptEnd> {
    let left = pauses::remaining(&worker.infra.redis, &pause_key(tool, call)?).await?;
    Some(match left.as_secs_f64() <= limits.timeout_seconds {
        true => AttemptEnd::PausedByUpstream(left.mul_f64(1.0 + fastrand::f64() / 10.0)),
        false => AttemptEnd::NotStarted(rate_limited(left).into()),
    })
}

pub(super) struct PreparedApi<'a> {
    api: &'a Api,
    plan: &'a ApiPlan,
}

pub(super) fn prepare<'a>(tool: &'a Definition, api: &'a Api) -> Option<PreparedApi<'a>> {
    let plan = tool.compiled.api_plan.as_ref()?;
    Some(PreparedApi { api, plan })
}

impl Executor for PreparedApi<'_> {
    fn run<'a>(&'a self, attempt: Attempt<'a>) -> BoxFuture<'a, AttemptEnd> {
        Box::pin(run(self, attempt))
    }
}

async fn run(prepared: &PreparedApi<'_>, attempt: Attempt<'_>) -> AttemptEnd {
    let PreparedApi { api, plan } = *prepared;
    let Attempt {
        worker,
        tool,
        input,
        stop_signal,
        ..
    } = attempt;
    let began = Instant::now();
    let timeout = Duration::from_secs_f64(input.limits.timeout_seconds);
    let mut api_call = ApiCall {
        worker,
        tool,
        api,
        plan,
        input,
        credentials: Vec::new(),
        oauth: None,
        may_have_acted: false,
        bytes_left: MAX_ARTIFACT_BYTES,
        parse_reservation: worker
            .infra
            .budget
            .parsing
            .force_reserve(&input.execution.tenant_id, 0),
        parsed_weight: 0,
        artifacts: Vec::new(),
        format: BodyFormat::Empty,
        redirected_to: None,
        was_repaired: false,
        has_broken_header: false,
        was_masked: false,
    };
    let ran = tokio::select! {
        biased;
        stopped = stop_signal.stopped_or_expired() => {
            return if api_call.may_have_acted { stopped } else { AttemptEnd::HandedBack };
        }
        ran = tokio::time::timeout(timeout, api_call.run()) => ran,
    };
    let timed_out = |_| {
        let message = format!(
            "{} did not answer within {} s",
            plan.origin.host.as_str(),
            timeout.as_secs_f64()
        );
        let kind: fn(_) -> _ = if api_call.may_have_acted {
            AttemptEnd::FailedByTool
        } else {
            AttemptEnd::FailedBeforeEffect
        };
        Err((
            kind,
            CallError::new(Code::UPSTREAM_TIMEOUT, message)
                .with_detail("timeout_seconds", timeout.as_secs_f64()),
        ))
    };
    let ending = match ran.unwrap_or_else(timed_out) {
        Ok(AttemptEnd::Succeeded(_)) if api.await_callback => {
            return AttemptEnd::AwaitingCallback(timeout.saturating_sub(began.elapsed()));
        }
        Ok(AttemptEnd::Succeeded(outcome)) => AttemptEnd::Succeeded(Outcome {
            artifacts: std::mem::take(&mut api_call.artifacts),
            ..outcome
        }),
        Ok(other) => other,
        Err((kind, error)) => match kind(error.into()) {
            // An earlier request may have acted, as when a redirect after a POST cannot be
            // followed.
            AttemptEnd::FailedBeforeEffect(outcome) | AttemptEnd::NotStarted(outcome)
                if api_call.may_have_acted && !tool.manifest.is_repeatable() =>
            {
                AttemptEnd::FailedByCaller(outcome)
            }
            ending => ending,
        },
    };
    let ending = crate::attempt::check_result(worker, tool, input, ending).await;
    let masker = OutputMasker::new(input.call, &api_call.credentials);
    let mut ran = masker.apply(ending.into());
    if let Some(error) = ran
        .ending
        .outcome_mut()
        .and_then(|outcome| outcome.error.as_mut())
        .filter(|error| error.code != Code::CREDENTIAL_MISSING)
    {
        error.message = excerpt(&error.message, MAX_ERROR_MESSAGE_BYTES).into_owned();
    }
    masker.apply_to_references(Box::pin(artifacts::store_outputs(worker, input, ran)).await)
}

impl ApiCall<'_> {
    async fn run(&mut self) -> Result<AttemptEnd, CallFailure> {
        self.reserve_parse_memory(JsonSize::of(self.input.call.parameters.as_str()))
            .await;
        let mut scope = self.run_cpu_bound(|| self.scope()).map_err(not_started)?;
        let mut request = self
            .run_cpu_bound(|| self.plan.request(&scope))
            .map_err(not_started)?;
        let vault = &self.worker.infra.vault;
        let tenant_id = &self.input.execution.tenant_id;
        let sign = |first: &str, link: &str| {
            let hash = vault.hash(
                "next link",
                &[tenant_id.as_bytes(), first.as_bytes(), link.as_bytes()],
            );
            BASE64_URL_SAFE_NO_PAD.encode(&hash[..SIGNATURE_BYTES])
        };
        let pages = self
            .plan
            .start_paging(&mut request, &scope, &sign)
            .map_err(not_started)?;
        for (current, client) in Box::pin(credentials::load(self.worker, self.tool, self.input))
            .await
            .map_err(token_failure)?
        {
            self.credentials = vec![current];
            self.oauth = client;
        }
        self.request_with_token_refresh(&request, &mut scope)
            .await?;
        if self.api.await_callback {
            return Ok(AttemptEnd::Succeeded(Outcome::default()));
        }
        let remainder = match pages {
            None => self
                .run_cpu_bound(|| self.plan.continuation(&scope))
                .map_err(rejected)?,
            Some(mut pages) => {
                if let Some(name) = self.credential_in_query() {
                    pages.strip_from_links(name);
                }
                Box::pin(self.follow_pages(pages, request, &mut scope)).await?
            }
        };
        self.finish(scope, remainder).map_err(rejected)
    }

    /// Fetches the remaining pages. On entry `scope` holds the reply to `request`. On return it
    /// holds the last page that arrived, and all the `items`.
    async fn follow_pages(
        &mut self,
        mut pages: Paginator<'_>,
        mut request: OutgoingRequest,
        scope: &mut Tree,
    ) -> Result<Continuation, CallFailure> {
        while let Some(next) = self
            .run_cpu_bound(|| pages.add_page(&request, self.redirected_to.as_ref(), scope))
            .map_err(rejected)?
        {
            request = next;
            let last_page = Reply::take_from_scope(scope);
            let last_format = self.format;
            match (
                self.request_with_token_refresh(&request, scope).await,
                last_page,
            ) {
                (Ok(()), _) => {}
                // Failing would throw the pages away, and another attempt would spend the rate
                // limit on them again.
                (Err((_, error)), Some(last_page)) if error.code == Code::RATE_LIMITED => {
                    last_page.add_to_scope(scope);
                    self.format = last_format;
                    break;
                }
                (Err(stop), _) => return Err(stop),
            }
        }
        Ok(pages.finish(scope))
    }

    fn finish(
        &self,
        mut scope: Tree,
        mut remainder: Continuation,
    ) -> Result<AttemptEnd, CallError> {
        if let Some(name) = self.credential_in_query() {
            remainder.strip_from_link(name);
        }
        remainder.add_to_scope(&mut scope);
        let result = self.run_cpu_bound(|| self.plan.result(&scope, self.format))?;
        let shows_broken_header =
            self.has_broken_header && result.as_str().contains(char::REPLACEMENT_CHARACTER);
        let mut ending = sandbox::accept_result(result);
        if let AttemptEnd::Succeeded(Outcome {
            execution_metadata: metadata,
            ..
        }) = &mut ending
        {
            metadata.truncated = remainder.is_truncated;
            metadata.next = remainder.next.map(|next| next.to_json());
            metadata.result_repaired = self.was_repaired || shows_broken_header;
            metadata.masked = self.was_masked;
        }
        Ok(ending)
    }

    /// Returns the query parameter that carries the credential. An API's links tend to repeat it.
    fn credential_in_query(&self) -> Option<&str> {
        let credential = &self.credentials.last()?.credential;
        (credential.kind == toolbus_schemas::credential::Kind::Query).then_some(&credential.place)
    }

    fn scope(&self) -> Result<Tree, CallError> {
        let AttemptInput {
            execution, call, ..
        } = self.input;
        let callback_url = call
            .public_url
            .as_ref()
            .filter(|_| self.api.await_callback)
            .map(|public_url| {
                format!(
                    "{public_url}/v1/callbacks/{}",
                    webhook::callback_id(&self.worker.infra.vault, execution.id)
                )
            });
        let created_at = execution
            .created_at
            .to_rfc3339_opts(SecondsFormat::AutoSi, true);
        let texts = [
            ("invocation_id", Some(execution.invocation_id.as_str())),
            ("tenant_id", Some(execution.tenant_id.as_str())),
            ("agent_did", execution.agent_did.as_deref()),
            ("user_id", call.verified_user(execution)),
            ("claimed_user_id", execution.user_id.as_deref()),
            ("session_id", execution.session_id.as_deref()),
            ("project_id", execution.project_id.as_deref()),
            ("tool_id", Some(execution.tool_id.as_str())),
            ("created_at", Some(created_at.as_str())),
            ("callback_url", callback_url.as_deref()),
        ];
        let tool_context = call
            .tool_context
            .as_ref()
            .and_then(|json| json.tree().ok())
            .filter(|tree| *tree != Tree::Null);
        // What the call lacks is absent and not null, so that a field which reads it is left out of
        // the request.
        let context = Tree::object(
            texts
                .into_iter()
                .filter_map(|(name, text)| Some((name, Tree::from(text?))))
                .chain(tool_context.map(|tree| ("tool_context", tree))),
        );
        let parameters = call
            .parameters
            .tree()
            .map_err(|error| CallError::for_field(Code::TOO_LARGE, "parameters", error))?;
        Ok(Tree::object([
            ("parameters", parameters),
            ("context", context),
        ]))
    }

    /// Sends a request, and on success leaves the reply in `scope`. A refused OAuth token is
    /// renewed once.
    async fn request_with_token_refresh(
        &mut self,
        request: &OutgoingRequest,
        scope: &mut Tree,
    ) -> Result<(), CallFailure> {
        let mut has_renewed = false;
        loop {
            let (reply, was_redirected) = self.send_following_redirects(request).await?;
            reply.add_to_scope(scope);
            let timeout_seconds = self.input.limits.timeout_seconds;
            match self.run_cpu_bound(|| self.plan.classify(scope, Utc::now())) {
                ResponseClass::Success => return Ok(()),
                ResponseClass::RateLimited(requested_wait) => {
                    self.may_have_acted &= was_redirected;
                    let pause = requested_wait.unwrap_or(Duration::from_secs(
                        self.api.rate_limited_seconds.unwrap_or(1).into(),
                    ));
                    if let Some(key) = pause_key(self.tool, self.input.call) {
                        // Without Redis each call finds out for itself.
                        let _ =
                            pauses::extend(&self.worker.infra.redis, &key, pause.min(MAX_PAUSE))
                                .await;
                    }
                    let kind: fn(_) -> _ = if pause.as_secs_f64() <= timeout_seconds {
                        AttemptEnd::FailedBeforeEffect
                    } else {
                        AttemptEnd::NotStarted
                    };
                    return Err((kind, rate_limited(pause)));
                }
                ResponseClass::UpstreamFault(error) => {
                    let requested_wait = retry_after(
                        &Tree::object([(
                            "retry-after",
                            scope.get("headers").get("retry-after").clone(),
                        )]),
                        Utc::now(),
                    );
                    return Err(
                        match requested_wait.filter(|wait| wait.as_secs_f64() <= timeout_seconds) {
                            Some(wait) => (
                                AttemptEnd::FailedByTool,
                                error.with_detail("retry_after_ms", wait.as_millis() as u64),
                            ),
                            None => (AttemptEnd::FailedByTool, error),
                        },
                    );
                }
                ResponseClass::Rejected(error) => {
                    let renewable = self.oauth.as_ref().zip(self.credentials.last().cloned());
                    let Some((client, current)) = renewable
                        .filter(|_| error.code == Code::CREDENTIAL_REFUSED && !has_renewed)
                    else {
                        return Err(rejected(error));
                    };
                    // A token may be revoked before it expires. The next call needs a new one even
                    // if this request may not be repeated.
                    let token = credentials::access_token(client, Some(&current.credential.value))
                        .await
                        .map_err(token_failure)?;
                    if !self.tool.manifest.is_repeatable() {
                        return Err(rejected(error));
                    }
                    self.credentials.push(CallCredential {
                        credential: current.credential.with_access_token(token),
                        ..current
                    });
                    has_renewed = true;
                }
            }
        }
    }

    /// Waits until the tenant's memory budget has room to parse `size` more.
    async fn reserve_parse_memory(&mut self, size: JsonSize) {
        self.parsed_weight += size.weight();
        if self.parsed_weight > SMALL_WEIGHT {
            self.parse_reservation.grow_to(2 * self.parsed_weight).await;
        }
    }

    /// Runs `work` as blocking work if the values are large, so that it cannot hold up the renewal
    /// of leases.
    fn run_cpu_bound<T>(&self, work: impl FnOnce() -> T) -> T {
        if self.parsed_weight > SMALL_WEIGHT {
            tokio::task::block_in_place(work)
        } else {
            work()
        }
    }
}

fn rate_limited(pause: Duration) -> CallError {
    let message = format!(
        "the API is limiting calls: call again in {} s",
        pause.as_secs_f64().ceil()
    );
    CallError::new(Code::RATE_LIMITED, message)
        .with_detail("retry_after_ms", pause.as_millis() as u64)
}

fn not_started(error: CallError) -> CallFailure {
    (AttemptEnd::NotStarted, error)
}

fn rejected(error: CallError) -> CallFailure {
    (AttemptEnd::FailedByCaller, error)
}

fn token_failure(error: CallError) -> CallFailure {
    (
        if [Code::CONNECTION_FAILED, Code::UPSTREAM_ERROR].contains(&error.code) {
            AttemptEnd::FailedBeforeEffect
        } else {
            AttemptEnd::NotStarted
        },
        error,
    )
}

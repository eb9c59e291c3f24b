//! The client over a coordinator's HTTP routes.

mod access;
mod discovery;
mod hooks;
mod mcp;
mod operations;
mod request;
mod triggers;

use std::time::{Duration, Instant};

use reqwest::{Method, RequestBuilder};
use toolbus_schemas::api::endpoints::{self, Endpoint};
use toolbus_schemas::api::{
    Bundle, CacheCleared, CacheStats, ErrorBody, ExecutionSummary, History, KeyInfo, NewKey, Page,
    Readiness, Registered, StatusChanged, ToolSummary,
};
use toolbus_schemas::artifact::Artifact;
use toolbus_schemas::request::Secret;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{Manifest, api};
use url::Url;

pub use self::operations::{EventStreamItem, Events};
pub use self::request::EndpointRequest;
use self::request::{fetch, fetch_json, open};
use crate::{Code, Error, Json, RETRY_DELAY, Request, Response, ensure_invocation_id};

/// Short enough for the idle timeout of a load balancer.
const MAX_WAIT_PER_REQUEST: Duration = Duration::from_secs(50);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);
/// Shorter than the time for which a coordinator keeps an idle connection.
const IDLE_TIMEOUT: Duration = Duration::from_secs(20);
/// Resolving packages can take minutes.
const REGISTRATION_TIMEOUT: Duration = Duration::from_secs(900);
/// How long a coordinator that has not yet taken the call may be unreachable.
const FIRST_CONTACT_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Clone)]
pub struct Http {
    client: reqwest::Client,
    base: Url,
    key: Secret,
}

impl Http {
    pub fn new(url: &str, key: impl Into<Secret>) -> Result<Self, Error> {
        Self::with_trusted_roots(url, key, None)
    }

    /// Like [`Self::new`], but also trusts the root certificates in `pem`.
    pub fn with_trusted_roots(
        url: &str,
        key: impl Into<Secret>,
        pem: Option<&str>,
    ) -> Result<Self, Error> {
        let base = Url::parse(url)
            .ok()
            .filter(|url| ["http", "https"].contains(&url.scheme()));
        let base = base.ok_or(Error::BadAddress(
            "coordinator's URL, which should look like http://127.0.0.1:7070,",
        ))?;
        let mut client = reqwest::Client::builder()
            .timeout(REQUEST_TIMEOUT)
            .connect_timeout(Duration::from_secs(10))
            .pool_idle_timeout(IDLE_TIMEOUT);
        if matches!(base.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")) {
            client = client.no_proxy();
        }
        let roots = pem
            .map(|pem| reqwest::Certificate::from_pem_bundle(pem.as_bytes()))
            .transpose()
            .map_err(Error::Http)?;
        // Plain HTTP needs no roots, and must work on a machine that has none.
        let roots = roots.unwrap_or_default();
        client = if base.scheme() == "http" {
            client.tls_certs_only(roots)
        } else {
            client.tls_certs_merge(roots)
        };
        Ok(Self {
            client: client.build().map_err(Error::Http)?,
            base,
            key: key.into().reveal().trim().into(),
        })
    }

    /// Starts a request to any route of the API. The other methods are shorthands for this.
    ///
    /// ```no_run
    /// # async fn example(http: toolbus_client::Http) -> Result<(), toolbus_client::Error> {
    /// use toolbus_client::schemas::api::endpoints::{ListJobs, RunJob};
    ///
    /// for job in http.request(ListJobs).all_pages().await? {
    ///     http.request(RunJob { name: &job.name }).send().await?;
    /// }
    /// # Ok(())
    /// # }
    /// ```
    pub fn request<E: Endpoint>(&self, endpoint: E) -> EndpointRequest<E> {
        let route = E::ROUTE;
        let parameters = Vec::from_iter(endpoint.path_parameters());
        let mut parameters = parameters.iter().map(AsRef::<str>::as_ref);
        let segments = route.path.split('/').skip(1).map(|segment| {
            if segment.starts_with('{') {
                parameters
                    .next()
                    .expect("an endpoint has a field for each parameter of its path")
            } else {
                segment
            }
        });
        EndpointRequest::new(self.request_to(route.method, &Vec::from_iter(segments)))
    }

    /// Waits up to `max_wait` for the final response. It survives a coordinator's restart by
    /// sending the same id again, which never runs the tool twice.
    pub async fn invoke(
        &self,
        mut request: Request,
        max_wait: Duration,
    ) -> Result<Response, Error> {
        let invocation_id = ensure_invocation_id(&mut request);
        let began = Instant::now();
        let mut was_reached = false;
        loop {
            let cause = match self
                .submit(
                    &request,
                    max_wait
                        .saturating_sub(began.elapsed())
                        .min(MAX_WAIT_PER_REQUEST),
                )
                .await
            {
                Ok(response) => match &response.error {
                    Some(error) if error.code == Code::UNAVAILABLE => error.to_string(),
                    // A tenant that is over its share is refused before the request is read, so the
                    // id is still unused.
                    Some(error) if error.code == Code::TOO_MANY_CALLS && !response.recorded => {
                        tokio::time::sleep(error.retry_after().unwrap_or_default().min(max_wait))
                            .await;
                        error.to_string()
                    }
                    _ if response.status.is_final() => return Ok(response),
                    _ => format!("it is {}", response.status),
                },
                Err(Error::Http(error)) if error.is_connect() && !was_reached => {
                    if began.elapsed() >= FIRST_CONTACT_TIMEOUT.min(max_wait) {
                        return Err(Error::Http(error));
                    }
                    tokio::time::sleep(RETRY_DELAY).await;
                    continue;
                }
                Err(Error::Http(error)) if error.is_builder() => {
                    return Err(Error::BadAddress("key"));
                }
                Err(error @ (Error::Http(_) | Error::Unexpected(502..=504))) => error.to_string(),
                Err(error) => return Err(error),
            };
            if began.elapsed() >= max_wait {
                return Err(Error::NoOutcome {
                    invocation_id,
                    cause,
                });
            }
            was_reached = true;
            tokio::time::sleep(RETRY_DELAY).await;
        }
    }

    /// Sends the request once. The response is not final if the call outlasts `wait`.
    pub async fn submit(&self, request: &Request, wait: Duration) -> Result<Response, Error> {
        let post = self
            .request(endpoints::CallTool)
            .query(&endpoints::WaitQuery {
                wait: Some(wait.as_secs_f64()),
            })
            .timeout(wait + REQUEST_TIMEOUT)
            .body(request);
        let (status, body) = fetch(post.untyped()).await?;
        serde_json::from_slice(&body).or_else(|_| {
            match serde_json::from_slice::<ErrorBody>(&body) {
                Ok(ErrorBody { error }) => {
                    Ok(Response::unrecorded(request.invocation_id.clone(), error))
                }
                Err(_) => Err(Error::Unexpected(status)),
            }
        })
    }

    pub async fn execution(&self, invocation_id: &str) -> Result<api::Execution, Error> {
        let body: Json = fetch_json(
            self.request(endpoints::GetExecution { id: invocation_id })
                .untyped(),
        )
        .await?;
        let parts = body
            .parse::<Response>()
            .and_then(|response| Ok((response, body.parse::<History>()?)));
        parts
            .map(|(response, history)| api::Execution { response, history })
            .map_err(|_| Error::Unexpected(200))
    }

    /// `query` takes `tool_id`, `status`, `agent_did`, `error_code`, `session_id`, `project_id`,
    /// `id_prefix`, `limit` and `cursor`.
    pub async fn executions(
        &self,
        query: &[(&str, String)],
    ) -> Result<Page<ExecutionSummary>, Error> {
        self.request(endpoints::ListExecutions)
            .query_pairs(query)
            .send()
            .await
    }

    /// The response is not final if the call has not stopped within two seconds.
    pub async fn cancel(&self, invocation_id: &str) -> Result<Response, Error> {
        self.cancel_as(invocation_id, &[]).await
    }

    /// `caller` takes `agent_did` and `user_id`, which say whose call is meant if it has yet to
    /// arrive.
    pub async fn cancel_as(
        &self,
        invocation_id: &str,
        caller: &[(&str, String)],
    ) -> Result<Response, Error> {
        self.request(endpoints::CancelExecution { id: invocation_id })
            .query_pairs(caller)
            .send()
            .await
    }

    pub async fn register(&self, manifest: &Manifest) -> Result<Registered, Error> {
        self.request(endpoints::RegisterTool)
            .timeout(REGISTRATION_TIMEOUT)
            .body(manifest)
            .send()
            .await
    }

    pub async fn register_bundle(&self, bundle: &Bundle) -> Result<Vec<Registered>, Error> {
        let request = self.request(endpoints::RegisterBundle);
        let registered = request.timeout(REGISTRATION_TIMEOUT).body(bundle).send();
        Ok(registered.await?.items)
    }

    /// Uploads an artifact. The returned reference can be a parameter of any sandboxed tool.
    pub async fn upload(
        &self,
        name: Option<&str>,
        media_type: &str,
        content: Vec<u8>,
    ) -> Result<Artifact, Error> {
        let post = self
            .request(endpoints::UploadArtifact)
            .query_pairs(&[("name", name)]);
        fetch_json(
            post.untyped()
                .header(reqwest::header::CONTENT_TYPE, media_type)
                .body(content),
        )
        .await
    }

    pub async fn artifact(&self, id: &str) -> Result<Vec<u8>, Error> {
        let response = open(self.request(endpoints::GetArtifact { id }).untyped()).await?;
        Ok(response.bytes().await.map_err(Error::Http)?.into())
    }

    pub async fn tools(&self) -> Result<Vec<ToolSummary>, Error> {
        self.request(endpoints::ListTools).all_pages().await
    }

    /// Returns the manifest's fields, with `status`, `shared` and `versions`.
    pub async fn tool(&self, tool_id: &str, version: Option<&str>) -> Result<Json, Error> {
        let get = self
            .request(endpoints::GetTool { id: tool_id })
            .query_pairs(&[("version", version)]);
        fetch_json(get.untyped()).await
    }

    /// Sets the status of one version, or of all versions if `version` is `None`.
    pub async fn set_tool_status(
        &self,
        tool_id: &str,
        version: Option<&str>,
        status: ToolStatus,
    ) -> Result<StatusChanged, Error> {
        let request = match status {
            ToolStatus::Active => self
                .request(endpoints::EnableTool { id: tool_id })
                .untyped(),
            ToolStatus::Held => {
                return Err(Error::Refused(crate::CallError::new(
                    Code::MALFORMED,
                    "only a change of its server holds a tool",
                )));
            }
            ToolStatus::Deprecated => self
                .request(endpoints::DeprecateTool { id: tool_id })
                .untyped(),
            ToolStatus::Disabled => self
                .request(endpoints::DisableTool { id: tool_id })
                .untyped(),
            ToolStatus::Removed => self
                .request(endpoints::RemoveTool { id: tool_id })
                .untyped(),
        };
        fetch_json(request.query(&[("version", version)])).await
    }

    pub async fn clear_cache(&self, tool_id: &str) -> Result<CacheCleared, Error> {
        self.request(endpoints::ClearCache { id: tool_id })
            .send()
            .await
    }

    pub async fn cache_stats(&self) -> Result<CacheStats, Error> {
        self.request(endpoints::GetCacheStats).send().await
    }

    pub async fn create_key(&self, key: &NewKey) -> Result<KeyInfo, Error> {
        self.request(endpoints::CreateKey).body(key).send().await
    }

    pub async fn keys(&self) -> Result<Vec<KeyInfo>, Error> {
        self.request(endpoints::ListKeys).all_pages().await
    }

    pub async fn revoke_key(&self, id: &str) -> Result<KeyInfo, Error> {
        self.request(endpoints::RevokeKey { id }).send().await
    }

    pub async fn readiness(&self) -> Result<Readiness, Error> {
        let (status, body) = fetch(
            self.request_to(Method::GET, &["readyz"])
                .timeout(Duration::from_secs(5)),
        )
        .await?;
        serde_json::from_slice(&body).map_err(|_| Error::Unexpected(status))
    }

    /// Starts an authenticated request. Each segment is escaped, so an id stays one segment
    /// whatever it holds.
    fn request_to(&self, method: Method, segments: &[&str]) -> RequestBuilder {
        let mut url = self.base.clone();
        if let Ok(mut path) = url.path_segments_mut() {
            path.pop_if_empty().extend(segments);
        }
        self.client
            .request(method, url)
            .bearer_auth(self.key.reveal())
    }
}

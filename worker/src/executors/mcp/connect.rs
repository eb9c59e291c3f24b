//! Finds the connection that a call may use, and checks that its tool is still the one that was
//! registered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{TimeDelta, Utc};
use toolbus_core::lifecycle::AttemptEnd;
use toolbus_core::mcp::pin_of;
use toolbus_infra::postgres::servers;
use toolbus_schemas::manifest::McpTool;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, Json, network};
use url::Url;

use super::{EarlyExit, McpCall};
use crate::attempt::AttemptInput;
use crate::mcp::{Connection, Endpoint, FailureKind, RemoteServer, RequestFailure, Session};
use crate::sandbox::{CallCredential, Job, StopSignal, ToolContext};
use crate::supervisor::SharingKey;

impl McpCall<'_> {
    pub(super) fn connection_key(&self) -> SharingKey {
        let AttemptInput {
            execution,
            call,
            limits,
            ..
        } = self.input;
        let is_stateful = self
            .tool
            .manifest
            .run
            .mcp()
            .is_some_and(|tool| tool.stateful);
        SharingKey {
            is_remote: self.server.staged.is_none(),
            is_verified_session: is_stateful && call.has_verified_user,
            credentials: call.pause_key.map(|key| key.as_bytes().to_vec()),
            session: is_stateful.then(|| {
                [
                    &execution.session_id,
                    &execution.agent_did,
                    &execution.user_id,
                ]
                .map(Clone::clone)
            }),
            ..SharingKey::new(&execution.tenant_id, self.server.definition.id, limits)
        }
    }

    pub(super) async fn connect(&self, tool: &McpTool) -> Result<Arc<Connection>, EarlyExit> {
        let key = self.connection_key();
        let session = tool.stateful.then(|| {
            Session::new(
                self.worker,
                self.input.execution.id,
                &tool.server,
                self.input.call.has_verified_user,
            )
        });
        // A credential in a process's environment cannot be renewed, so a process with an outdated
        // one is retired.
        let is_outdated = |(first, now): (&CallCredential, &CallCredential)| {
            now.declared.is_exposed() && first.credential.value != now.credential.value
        };
        if let Some(live) = self.worker.mcp_connections.live(&key)
            && live
                .initial_credentials
                .iter()
                .zip(&self.credentials)
                .any(is_outdated)
        {
            live.retire();
        }
        if let Some(session) = &session {
            session.check(&key).await?;
        }
        let found = self
            .worker
            .mcp_connections
            .get(&key, || self.open_connection(!tool.stateful))
            .await
            .map_err(AttemptEnd::PausedByUpstream)?;
        let connection = found.map_err(|error| RequestFailure(FailureKind::NotProcessed, error))?;
        if let Some(session) = &session {
            session.bind(&connection).await?;
        }
        connection.set_credentials(&self.credentials);
        Ok(connection)
    }

    /// The connection takes calls for only half of the worker's slots, so a server that hangs
    /// cannot hold them all.
    pub(super) fn open_connection(
        &self,
        is_shared: bool,
    ) -> impl Future<Output = Result<Arc<Connection>, CallError>> + Send + use<> {
        let endpoint = self.endpoint();
        let credentials = self.credentials.clone();
        let name = self.server.name().to_owned();
        let call_slots = self.worker.config.concurrency.div_ceil(2);
        let may_ask = self
            .server
            .definition
            .manifest
            .run
            .server()
            .is_some_and(|server| server.may_ask);
        async move {
            Connection::open(
                name,
                endpoint?,
                may_ask,
                credentials,
                call_slots.into(),
                is_shared,
            )
            .await
        }
    }

    /// Starts the server's process, or prepares to reach its URL. The server's context says nothing
    /// of this call, except that a stateful server learns the session and the caller.
    fn endpoint(&self) -> Result<Endpoint, CallError> {
        let definition = &self.server.definition;
        let AttemptInput {
            execution,
            call,
            limits,
            ..
        } = self.input;
        let Some((program, staged)) = definition
            .manifest
            .run
            .program()
            .zip(self.server.staged.as_ref())
        else {
            return self
                .remote_server()
                .map(|remote| Endpoint::Http(remote.into()));
        };
        let [session_id, agent_did, user_id] = self.connection_key().session.unwrap_or_default();
        let context = ToolContext {
            session_id: session_id.as_deref(),
            agent_did: agent_did.as_deref(),
            user_id: user_id.as_deref().filter(|_| call.has_verified_user),
            claimed_user_id: user_id.as_deref(),
            tool_id: &definition.manifest.tool_id,
            deadline: Utc::now() + TimeDelta::days(365),
            ..ToolContext::for_tenant(&execution.tenant_id)
        };
        let job = Job {
            manifest: &definition.manifest,
            compiled: &definition.compiled,
            program,
            staged,
            limits,
            parameters: &Json::empty_object(),
            credentials: &self.credentials,
            has_sensitive_parameters: false,
            inputs_dir: None,
            context,
            stop_signal: StopSignal::without_lease(Duration::ZERO),
            lease: self.worker.config.lease,
            announce_start: &|| {},
            progress: Default::default(),
            tool_requests: None,
            session: None,
        };
        self.worker.sandbox.start_server(&job).map(Endpoint::Stdio)
    }

    fn remote_server(&self) -> Result<RemoteServer, CallError> {
        let url = self
            .server
            .definition
            .manifest
            .run
            .endpoint()
            .and_then(|(url, _)| Url::parse(url).ok());
        let is_granted = |url: &Url| {
            network::target(url).is_some_and(|target| {
                self.input
                    .limits
                    .network
                    .iter()
                    .any(|rule| rule.covers(&target))
            })
        };
        let url = url.filter(is_granted).ok_or_else(|| {
            CallError::new(
                Code::NETWORK_DENIED,
                "the server's host is not in the call's `permissions.network`",
            )
        })?;
        self.credentials
            .iter()
            .try_for_each(|credentials| credentials.check_transport(&url))?;
        Ok(RemoteServer::new(self.worker.config.egress.clone(), url))
    }

    /// Checks that the server still lists the tool as it was registered. A changed tool is put on
    /// hold only on the evidence of a listing fetched after this check began. Returns the tool's
    /// entry in the listing.
    pub(super) async fn check_pin(
        &self,
        connection: &Connection,
        tool: &McpTool,
    ) -> Result<Json, EarlyExit> {
        let pinned = pin_of(&self.tool.manifest, tool.trust_annotations);
        let began = Instant::now();
        let mut since = None;
        loop {
            let listing = connection.cached_listing(since).await;
            let listing = listing.map_err(|RequestFailure(kind, error)| {
                RequestFailure(
                    if kind == FailureKind::StaleConnection {
                        kind
                    } else {
                        FailureKind::NotProcessed
                    },
                    error,
                )
            })?;
            let (entry, listed) = listing
                .tools
                .get(&tool.tool)
                .map(|(entry, listed)| (entry, listed.as_ref()))
                .unzip();
            if let Some((entry, listed)) = entry.zip(listed.flatten())
                && listed.pin(tool.trust_annotations) == pinned
            {
                return Ok(entry.clone());
            } else if listing.listed_at < began {
                since = Some(began);
                continue;
            } else if entry.is_none() && !listing.is_complete {
                let message =
                    "the server's list of tools broke off before this one, so it cannot be checked";
                return Err(RequestFailure(
                    FailureKind::NotProcessed,
                    CallError::new(Code::UPSTREAM_ERROR, message),
                )
                .into());
            }
            if self.is_personal {
                let message = "with this user's credential the server lists the tool \
                               otherwise, or not at all. If it has changed for everyone, an \
                               admin must register the server again";
                return Err(AttemptEnd::NotStarted(
                    CallError::new(Code::UPSTREAM_CHANGED, message).into(),
                )
                .into());
            }
            let store = &self.worker.infra.store;
            let _ = store
                .retry_until_available(|| servers::mark_held(store, self.tool.id, entry))
                .await;
            metrics::counter!("toolbus_mcp_holds_total").increment(1);
            tracing::warn!(
                tenant = self.input.execution.tenant_id.as_str(),
                tool = %self.tool.manifest.tool_id,
                "held a tool that its server has changed"
            );
            let held = ToolStatus::Held;
            held.check_callable(&self.tool.manifest.tool_id, &self.tool.version)
                .map_err(|held| AttemptEnd::NotStarted(held.into()))?;
        }
    }
}

//! Finds the connection that a call may use, and checks that its tool is still the one that was registered.

use std::sync::Arc;
use std::time::{Duration, Instant};

use chrono::{TimeDelta, Utc};
use toolbus_core::lifecycle::Ending;
use toolbus_core::mcp::pin_of;
use toolbus_infra::postgres::servers;
use toolbus_schemas::manifest::McpTool;
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, Json, network};
use url::Url;

use super::{Exchange, Stop};
use crate::executors::Input;
use crate::mcp::{Connection, Fault, Key, Opening, Reach, Remote, Session};
use crate::sandbox::{Context, Job, Leash, Lent};

impl Exchange<'_> {
    pub(super) fn key(&self) -> Key {
        let Input { execution, call, grant, .. } = self.input;
        let is_stateful = self.tool.manifest.run.mcp().is_some_and(|tool| tool.stateful);
        Key {
            tenant_id: execution.tenant_id.clone(),
            server_ref: self.server.definition.id,
            is_remote: self.server.stage.is_none(),
            is_verified_session: is_stateful && call.has_verified_user,
            credentials: call.pause_key.clone(),
            mounts: grant.mounts.clone(),
            network: grant.network.clone(),
            limits: [grant.memory_mb, grant.cpu_millicores, grant.processes, grant.scratch_mb],
            session: is_stateful
                .then(|| [&execution.session_id, &execution.agent_did, &execution.user_id].map(Clone::clone)),
        }
    }

    pub(super) async fn connect(&self, tool: &McpTool) -> Result<Arc<Connection>, Stop> {
        let (key, session) = (
            self.key(),
            tool.stateful.then(|| {
                Session::new(self.worker, self.input.execution.id, &tool.server, self.input.call.has_verified_user)
            }),
        );
        // A credential in a process's environment cannot be renewed, so a process with an outdated one is retired.
        let is_outdated =
            |(first, now): (&Lent, &Lent)| now.asked.is_exposed() && first.credential.value != now.credential.value;
        self.worker
            .servers
            .live(&key)
            .filter(|live| live.first_lent.iter().zip(&self.lent).any(is_outdated))
            .inspect(|live| live.retire());
        if let Some(session) = &session {
            session.check(&key).await?;
        }
        let found = self.worker.servers.get(&key, || self.start(!tool.stateful)).await.map_err(Ending::Deferred)?;
        let connection = found.map_err(|error| Fault(Reach::Unheard, error))?;
        if let Some(session) = &session {
            session.bind(&connection).await?;
        }
        connection.lend(&self.lent);
        Ok(connection)
    }

    /// The connection takes calls for only half of the worker's slots, so a server that hangs cannot hold them all.
    pub(super) fn start(
        &self,
        is_shared: bool,
    ) -> impl Future<Output = Result<Arc<Connection>, CallError>> + Send + use<> {
        let (opening, lent) = (self.opening(), self.lent.clone());
        let (name, turns) = (self.server.name().to_owned(), self.worker.config.concurrency.div_ceil(2));
        let may_ask = self.server.definition.manifest.run.server().is_some_and(|server| server.may_ask);
        async move { Connection::open(name, opening?, may_ask, lent, turns.into(), is_shared).await }
    }

    /// Starts the server's process, or prepares to reach its URL. The server's context says nothing of this call, except that a stateful server learns the session and the caller.
    fn opening(&self) -> Result<Opening, CallError> {
        let (definition, Input { execution, call, grant, .. }) = (&self.server.definition, self.input);
        let Some((program, stage)) = definition.manifest.run.program().zip(self.server.stage.as_ref()) else {
            return self.remote().map(|remote| Opening::Http(remote.into()));
        };
        let [session_id, agent_did, user_id] = self.key().session.unwrap_or_default();
        let context = Context {
            tenant_id: &execution.tenant_id,
            session_id: session_id.as_deref(),
            agent_did: agent_did.as_deref(),
            user_id: user_id.as_deref().filter(|_| call.has_verified_user),
            claimed_user_id: user_id.as_deref(),
            tool_id: &definition.manifest.tool_id,
            deadline: Utc::now() + TimeDelta::days(365),
            ..Context::default()
        };
        let job = Job {
            manifest: &definition.manifest,
            compiled: &definition.compiled,
            program,
            stage,
            grant,
            parameters: &Json::empty_object(),
            credentials: &self.lent,
            has_sensitive_parameters: false,
            inputs_dir: None,
            context,
            leash: Leash::slack(Duration::ZERO),
            progress: Default::default(),
            errands: None,
        };
        self.worker.sandbox.reside(&job, self.worker.config.lease).map(Opening::Stdio)
    }

    fn remote(&self) -> Result<Remote, CallError> {
        let url = self.server.definition.manifest.run.endpoint().and_then(|(url, _)| Url::parse(url).ok());
        let is_granted = |url: &Url| {
            network::target(url).is_some_and(|target| self.input.grant.network.iter().any(|rule| rule.covers(&target)))
        };
        let url = url.filter(is_granted).ok_or_else(|| {
            CallError::new(Code::NETWORK_DENIED, "the server's host is not in the call's `permissions.network`")
        })?;
        self.lent.iter().try_for_each(|lent| lent.check_way(&url))?;
        Ok(Remote::new(self.worker.config.outside.clone(), url))
    }

    /// Checks that the server still lists the tool as it was registered. A changed tool is put on hold only on the evidence of a listing fetched after this check began.
    pub(super) async fn check_pin(&self, connection: &Connection, tool: &McpTool) -> Result<(), Stop> {
        let (pinned, began) = (pin_of(&self.tool.manifest, tool.trust_annotations), Instant::now());
        let mut since = None;
        loop {
            let known = connection.known(since).await;
            let known = known.map_err(|Fault(reach, error)| {
                Fault(if reach == Reach::Stale { reach } else { Reach::Unheard }, error)
            })?;
            let (entry, listed) = known.tools.get(&tool.tool).map(|(entry, listed)| (entry, listed.as_ref())).unzip();
            if listed.flatten().is_some_and(|listed| listed.pin(tool.trust_annotations) == pinned) {
                return Ok(());
            } else if known.at < began {
                since = Some(began);
                continue;
            } else if entry.is_none() && !known.is_complete {
                let message = "the server's list of tools broke off before this one, so it cannot be checked";
                return Err(Fault(Reach::Unheard, CallError::new(Code::UPSTREAM_ERROR, message)).into());
            }
            if self.is_personal {
                let message = "with this user's credential the server lists the tool otherwise, or not at all. If it has changed for everyone, an admin must register the server again";
                return Err(Ending::NotStarted(CallError::new(Code::UPSTREAM_CHANGED, message).into()).into());
            }
            let store = &self.worker.backplane.store;
            let _ = store.persist(|| servers::hold(store, self.tool.id, entry)).await;
            metrics::counter!("toolbus_mcp_holds_total").increment(1);
            tracing::warn!(tenant = self.input.execution.tenant_id, tool = %self.tool.manifest.tool_id, "held a tool that its server has changed");
            return ToolStatus::Held
                .check(&self.tool.manifest.tool_id, &self.tool.version)
                .map_err(|held| Ending::NotStarted(held.into()).into());
        }
    }
}

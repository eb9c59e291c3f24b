//! Keeps an MCP server's tools in the registry. Nothing that a model is shown changes unless an
//! admin has seen the change.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use serde_json::Value;
use toolbus_core::mcp::{ListedTool, ToolListing, pin_of};
use toolbus_infra::catalog::Definition;
use toolbus_infra::crypto::vault::sha256;
use toolbus_infra::postgres::servers::{self, ServerToolVersion};
use toolbus_infra::postgres::tools;
use toolbus_schemas::manifest::McpTool;
use toolbus_schemas::mcp::{Acceptance, Change, ServerInfo, ServerTool, Skipped, server_id};
use toolbus_schemas::version::ToolStatus;
use toolbus_schemas::{CallError, Code, Json, Manifest, TenantId, excerpt};

use crate::Coordinator;
use crate::access::unavailable;

/// A snapshot of one tenant's MCP server and its tools.
pub(crate) struct RegisteredServer<'a> {
    coordinator: &'a Coordinator,
    owner: &'a TenantId,
    /// The server's newest version.
    server: Arc<Definition>,
    tools: Vec<RegisteredTool>,
    parts: Vec<ServerToolVersion>,
}

/// The newest version of one of the server's tools.
struct RegisteredTool {
    definition: Arc<Definition>,
    status: ToolStatus,
    /// The server's entry for the tool when it was last put on hold. It is also `None` if the
    /// server no longer listed it.
    upstream: Option<Json>,
}

impl<'a> RegisteredServer<'a> {
    pub(crate) async fn read(
        coordinator: &'a Coordinator,
        owner: &'a TenantId,
        name: &str,
    ) -> Result<Self, CallError> {
        let parts = servers::tool_versions(&coordinator.infra.store, owner, name)
            .await
            .map_err(unavailable)?;
        let mut server = None;
        let mut tools = Vec::new();
        for versions in parts.chunk_by(|a, b| a.version.tool_id == b.version.tool_id) {
            let Some(ServerToolVersion { version, upstream }) =
                versions.iter().max_by_key(|part| &part.version.version)
            else {
                continue;
            };
            let definition = coordinator.registry.definition(version).await?;
            if version.tool_id == server_id(name) {
                server = Some(definition);
            } else {
                let upstream = upstream
                    .as_deref()
                    .filter(|text| *text != "null")
                    .and_then(|text| text.parse().ok());
                tools.push(RegisteredTool {
                    definition,
                    status: version.status,
                    upstream,
                });
            }
        }
        let server = server.ok_or_else(|| {
            CallError::for_field(
                Code::NOT_FOUND,
                "name",
                format!("names no MCP server: {name}"),
            )
        })?;
        Ok(Self {
            coordinator,
            owner,
            server,
            tools,
            parts,
        })
    }

    pub(crate) fn info(&self) -> ServerInfo {
        let manifest = &self.server.manifest;
        ServerInfo {
            name: manifest.server_name().unwrap_or_default().to_owned(),
            transport: if manifest.run.profile().is_sandboxed {
                "stdio"
            } else {
                "http"
            }
            .to_owned(),
            stateful: manifest.run.server().is_some_and(|server| server.stateful),
            tools: self
                .tools
                .iter()
                .filter_map(|tool| self.describe(tool))
                .collect(),
            settings: settings(manifest),
            skipped: Vec::new(),
            partial_listing: false,
        }
    }

    fn describe(&self, tool: &RegisteredTool) -> Option<ServerTool> {
        let Definition {
            manifest, version, ..
        } = &*tool.definition;
        let mcp = tool.mcp()?;
        Some(ServerTool {
            tool_id: manifest.tool_id.to_string(),
            tool: mcp.tool.clone(),
            version: version.clone(),
            status: tool.status,
            side_effects: manifest.side_effects,
            requires_approval: manifest.requires_approval,
            suggested_side_effects: toolbus_core::mcp::suggested_side_effects(
                mcp.annotations.as_ref(),
            )
            .0,
            change: (tool.status == ToolStatus::Held).then(|| self.change(tool)),
        })
    }

    fn change(&self, tool: &RegisteredTool) -> Change {
        let entry = tool.upstream.as_ref().map_or("null", Json::as_str);
        let digest =
            hex::encode(&sha256(&[tool.definition.id.as_bytes(), entry.as_bytes()].concat())[..16]);
        let now = match tool.upstream.as_ref().map(ListedTool::read) {
            Some(Ok(listed)) => listed.pin(self.trusts_annotations()),
            Some(Err(problem)) => format!("an entry that cannot be read: {problem}").into(),
            None => Value::Null,
        };
        Change {
            digest,
            differences: toolbus_core::mcp::differences(
                &pin_of(&tool.definition.manifest, self.trusts_annotations()),
                &now,
            ),
        }
    }

    fn trusts_annotations(&self) -> bool {
        self.server
            .manifest
            .run
            .server()
            .is_some_and(|server| server.trust_annotations)
    }

    /// Checks that the tools named in the server's settings exist. A mistyped name would drop a
    /// tool, or leave one without its approval.
    pub(crate) fn check_names(
        &self,
        server: &Definition,
        listing: &ToolListing,
    ) -> Result<(), CallError> {
        let Some(server) = server.manifest.run.server().filter(|_| listing.is_complete) else {
            return Ok(());
        };
        let registered = self
            .tools
            .iter()
            .filter_map(|tool| Some(tool.mcp()?.tool.clone()));
        let known: BTreeSet<_> = listing
            .tools
            .iter()
            .filter_map(ListedTool::name_of)
            .chain(registered)
            .collect();
        // A tool may stay switched off after the server has dropped it.
        let set = server
            .tools
            .iter()
            .filter(|(_, fields)| fields.get("enabled") != Some(&Value::Bool(false)));
        let Some(unknown) = server
            .only
            .iter()
            .chain(set.map(|(name, _)| name))
            .find(|name| *name != "*" && !known.contains(*name))
        else {
            return Ok(());
        };
        let problem = format!(
            "names {unknown}, which the server does not list. It has: {}",
            Vec::from_iter(known).join(", ")
        );
        Err(CallError::for_field(
            Code::INVALID_MANIFEST,
            if server.only.contains(unknown) {
                "only"
            } else {
                "tools"
            },
            problem,
        ))
    }

    /// Registers the tools that are new or unchanged, and puts those that have changed or gone on
    /// hold. Returns the tools that it skipped.
    pub(crate) async fn reconcile(
        &self,
        server: &Definition,
        listing: &ToolListing,
    ) -> Result<Vec<Skipped>, CallError> {
        let is_wanted = |name: &String| {
            server
                .manifest
                .run
                .server()
                .is_none_or(|server| server.includes_tool(name))
        };
        let mut skipped = Vec::new();
        let mut seen = HashSet::new();
        let mut taken = HashSet::new();
        let mut skip = |tool: &str, reason| {
            skipped.push(Skipped {
                tool: excerpt(tool, 128).into_owned(),
                reason,
            })
        };
        for entry in &listing.tools {
            let name = ListedTool::name_of(entry).unwrap_or_default();
            seen.insert(name.clone());
            if is_wanted(&name) {
                match self
                    .reconcile_tool(server, (&name, entry), &mut taken)
                    .await
                {
                    Err(error) if error.code == Code::UNAVAILABLE => return Err(error),
                    Err(error) => skip(&name, error.message),
                    Ok(()) => {}
                }
            }
        }
        for (tool, mcp) in self
            .tools
            .iter()
            .filter_map(|tool| Some((tool, tool.mcp()?)))
        {
            if !is_wanted(&mcp.tool) {
                self.remove_where(|id| id == tool.id()).await?;
            } else if listing.is_complete && !seen.contains(&mcp.tool) {
                self.hold(tool, None).await?;
            }
        }
        Ok(skipped)
    }

    async fn reconcile_tool(
        &self,
        server: &Definition,
        (name, entry): (&str, &Json),
        taken: &mut HashSet<String>,
    ) -> Result<(), CallError> {
        let listed = read_listed(entry);
        let trusts = self.trusts_annotations();
        let known = self
            .tools
            .iter()
            .find(|tool| tool.mcp().is_some_and(|mcp| mcp.tool == name));
        let is_as_pinned = |tool: &RegisteredTool| {
            listed
                .as_ref()
                .is_ok_and(|listed| listed.pin(trusts) == pin_of(&tool.definition.manifest, trusts))
        };
        if let Some(changed) = known.filter(|tool| !is_as_pinned(tool)) {
            taken.insert(changed.id().to_owned());
            return self.hold(changed, Some(entry)).await;
        }
        let manifest = self.manifest_of(server, entry).await?;
        if !taken.insert(manifest.tool_id.to_string()) {
            return Err(id_taken(&manifest));
        }
        self.register_version(manifest, known).await
    }

    async fn manifest_of(&self, server: &Definition, entry: &Json) -> Result<Manifest, CallError> {
        read_listed(entry)?;
        let evaluator = &self.coordinator.infra.budget.evaluator;
        evaluator
            .read_listed_tool(self.owner, (server.id, &server.manifest), entry)
            .await
    }

    /// Registers a new version, which keeps the status that an admin gave the last. The earlier
    /// versions are disabled, or they would be a way around its approval and its permissions.
    async fn register_version(
        &self,
        manifest: Manifest,
        last: Option<&RegisteredTool>,
    ) -> Result<(), CallError> {
        let registry = &self.coordinator.registry;
        let tool_id = manifest.tool_id.to_string();
        if last.is_none_or(|last| last.id() != tool_id) {
            let others = registry.versions(self.owner, &tool_id).await?;
            if others
                .iter()
                .any(|other| other.status != ToolStatus::Removed)
            {
                return Err(id_taken(&manifest));
            }
        }
        let registered = registry.register(self.owner, manifest).await?;
        let status = last
            .map(|last| last.status)
            .filter(|status| *status != ToolStatus::Held)
            .unwrap_or(ToolStatus::Active);
        if status != registered.status {
            registry
                .set_status(self.owner, &tool_id, Some(&registered.version), status)
                .await?;
        }
        let earlier = self
            .parts
            .iter()
            .map(|part| &part.version)
            .filter(|each| each.tool_id == tool_id && each.version < registered.version);
        let callable: Vec<_> = earlier
            .filter(|each| matches!(each.status, ToolStatus::Active | ToolStatus::Deprecated))
            .map(|each| each.id)
            .collect();
        tools::set_status(
            &self.coordinator.infra.store,
            &callable,
            ToolStatus::Disabled,
        )
        .await
        .map_err(unavailable)?;
        match last.filter(|last| last.id() != tool_id) {
            Some(renamed) => self.remove_where(|id| id == renamed.id()).await,
            None => Ok(()),
        }
    }

    async fn hold(&self, tool: &RegisteredTool, entry: Option<&Json>) -> Result<(), CallError> {
        servers::mark_held(&self.coordinator.infra.store, tool.definition.id, entry)
            .await
            .map_err(unavailable)
    }

    /// Makes the shown change a new version, or removes a tool that is no longer listed. Gives what
    /// was accepted.
    pub(crate) async fn accept(
        &self,
        Acceptance { tool_id, digest }: &Acceptance,
    ) -> Result<Change, CallError> {
        let held = self
            .tools
            .iter()
            .find(|tool| tool.id() == tool_id && tool.status == ToolStatus::Held);
        let held = held.ok_or_else(|| {
            CallError::for_field(
                Code::NOT_FOUND,
                "tool_id",
                "names no held tool of this server",
            )
        })?;
        let change = self.change(held);
        if change.digest != *digest {
            return Err(CallError::for_field(
                Code::UPSTREAM_CHANGED,
                "digest",
                "is not that of the tool's latest change: look at it again",
            ));
        }
        match &held.upstream {
            Some(entry) => {
                self.register_version(self.manifest_of(&self.server, entry).await?, Some(held))
                    .await?
            }
            None => self.remove_where(|id| id == tool_id).await?,
        }
        Ok(change)
    }

    pub(crate) async fn remove_where(
        &self,
        is_meant: impl Fn(&str) -> bool,
    ) -> Result<(), CallError> {
        let ids: Vec<_> = self
            .parts
            .iter()
            .filter(|part| is_meant(&part.version.tool_id))
            .map(|part| part.version.id)
            .collect();
        tools::set_status(&self.coordinator.infra.store, &ids, ToolStatus::Removed)
            .await
            .map_err(unavailable)
    }
}

impl RegisteredTool {
    fn id(&self) -> &str {
        &self.definition.manifest.tool_id
    }

    fn mcp(&self) -> Option<&McpTool> {
        self.definition.manifest.run.mcp()
    }
}

/// Recovers a server's settings from its manifest: the inverse of `NewServer::manifest`.
fn settings(manifest: &Manifest) -> Value {
    let whole = serde_json::json!(manifest);
    let own = ["permissions", "limits", "pool", "isolation"]
        .into_iter()
        .filter_map(|field| Some((field, whole.get(field)?.clone())));
    let run = whole["run"]
        .as_object()
        .into_iter()
        .flatten()
        .filter(|(field, _)| *field != "kind")
        .map(|(field, value)| (field.as_str(), value.clone()));
    [("name", manifest.server_name().into())]
        .into_iter()
        .chain(run)
        .chain(own)
        .collect()
}

fn read_listed(entry: &Json) -> Result<ListedTool, CallError> {
    ListedTool::read(entry).map_err(|problem| {
        CallError::new(
            Code::INVALID_MANIFEST,
            format!("its entry cannot be read: {problem}"),
        )
    })
}

fn id_taken(manifest: &Manifest) -> CallError {
    CallError::new(
        Code::VERSION_EXISTS,
        format!(
            "another tool has the id {}: give this one a `tool_id` under `tools`",
            manifest.tool_id
        ),
    )
}

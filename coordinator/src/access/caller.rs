//! The identity that a key or a token carries, and what its holder may call and see.

use std::borrow::Cow;
use std::sync::Arc;

use chrono::{DateTime, Utc};
use semver::Version;
use toolbus_infra::artifacts::ArtifactReader;
use toolbus_infra::postgres::{Execution, Inherited};
use toolbus_schemas::api::Role;
use toolbus_schemas::api::endpoints::Access;
use toolbus_schemas::capability::{CapabilityClaims, ToolRule};
use toolbus_schemas::resources::Bounds;
use toolbus_schemas::state::Purpose;
use toolbus_schemas::{AgentContext, CallError, Code, TenantId};
use uuid::Uuid;

use super::invalid_context;
use super::sql::keys::ApiKey;

/// The roles that may call tools.
pub(crate) const CALLER_ROLES: &[Role] = Access::CALLER.roles;

/// An authenticated credential: a key, an issuer's token, or a minted token together with the key
/// that it was minted from. Where there are both, whatever either forbids is forbidden.
#[derive(Debug)]
pub(crate) struct Bearer {
    pub tenant_id: TenantId,
    pub key: Option<ApiKey>,
    pub token: Option<CapabilityClaims>,
}

/// A filter for the executions that a bearer may read. An execution must match every field that is
/// set.
#[derive(Default)]
pub(crate) struct ExecutionVisibility<'a> {
    pub key_id: Option<Uuid>,
    pub agent_did: Option<&'a str>,
    /// An empty string matches the calls that have no user.
    pub user_id: Option<&'a str>,
}

impl Bearer {
    pub(crate) fn role(&self) -> Role {
        self.key
            .as_ref()
            .filter(|_| self.token.is_none())
            .map_or(Role::Agent, |key| key.role)
    }

    /// Whether the bearer may read all of its tenant's executions. Only the `agent` role may not.
    pub(crate) fn can_read_whole_tenant(&self) -> bool {
        self.role() != Role::Agent
    }

    pub(crate) fn key_id(&self) -> Option<Uuid> {
        self.key.as_ref().map(|key| key.id)
    }

    pub(crate) fn actor(&self) -> String {
        crate::audit::actor(
            self.key_id(),
            self.token.as_ref().map(|token| token.id.as_str()),
        )
    }

    pub(super) fn credential_kind(&self) -> &'static str {
        if self.token.is_some() { "token" } else { "key" }
    }

    pub(super) fn expires_at(&self) -> Option<DateTime<Utc>> {
        self.key
            .iter()
            .filter_map(|key| key.expires_at)
            .chain(self.token.iter().map(|token| token.expires_at))
            .min()
    }

    pub(crate) fn agent_did(&self) -> Option<&String> {
        self.token
            .as_ref()
            .map(|token| &token.agent_did)
            .or_else(|| self.key.as_ref()?.agent_did.as_ref())
    }

    pub(crate) fn user_id(&self) -> Option<&String> {
        self.token.as_ref().map_or_else(
            || self.key.as_ref()?.user_id.as_ref(),
            |token| token.user_id.as_ref(),
        )
    }

    pub(crate) fn project_id(&self) -> Option<&String> {
        self.token.as_ref().map_or_else(
            || self.key.as_ref()?.project_id.as_ref(),
            |token| token.project_id.as_ref(),
        )
    }

    pub(crate) fn require_role(&self, roles: &[Role], action: &str) -> Result<(), CallError> {
        if roles.contains(&self.role()) {
            return Ok(());
        }
        let message = format!(
            "a {} with the role `{}` may not {action}",
            self.credential_kind(),
            self.role()
        );
        Err(CallError::new(Code::NOT_ALLOWED, message))
    }

    pub(crate) fn tool_lists(&self) -> impl Iterator<Item = &Vec<ToolRule>> {
        self.token
            .iter()
            .map(|token| &token.tools)
            .chain(self.key.iter().filter_map(|key| key.tools.as_ref()))
    }

    pub(crate) fn lists_tool(&self, tool_id: &str) -> bool {
        self.tool_lists()
            .all(|rules| rules.iter().any(|rule| rule.matches_name(tool_id)))
    }

    /// An agent sees the executions of the agent that it is bound to, or else those made with its
    /// key.
    pub(crate) fn visibility(&self) -> ExecutionVisibility<'_> {
        if self.can_read_whole_tenant() {
            return ExecutionVisibility::default();
        }
        let unbound = self
            .key
            .as_ref()
            .filter(|key| key.agent_did.is_none() && key.role == Role::Agent);
        ExecutionVisibility {
            key_id: unbound.map(|key| key.id),
            agent_did: self.agent_did().map(String::as_str),
            user_id: self
                .user_id()
                .map(String::as_str)
                .or(self.token.as_ref().map(|_| "")),
        }
    }

    pub(crate) fn can_see(&self, execution: &Execution) -> bool {
        let visibility = self.visibility();
        visibility.includes(execution.key_id, execution.agent_did.as_deref())
            && visibility
                .user_id
                .is_none_or(|own| own == execution.user_id.as_deref().unwrap_or_default())
            && self.can_see_calls_of(&execution.tool_id)
            && (execution.purpose != Purpose::Hook || self.can_read_whole_tenant())
    }

    /// Whether the bearer reads a visible call unmasked. Only the call's maker does; other keys of
    /// the tenant read it masked. Nobody does for a preset's call, which may echo a sealed value,
    /// or for a hook's, which may hold a result that it went on to deny.
    pub(crate) fn can_read_unmasked(&self, execution: &Execution) -> bool {
        let is_maker = !self.can_read_whole_tenant() || self.key_id() == execution.key_id;
        is_maker && !matches!(execution.purpose, Purpose::Preset | Purpose::Hook)
    }

    /// A token sees only the calls of tools that it lists, so that a sub-agent cannot read what its
    /// agent got from other tools.
    pub(crate) fn can_see_calls_of(&self, tool_id: &str) -> bool {
        self.token.is_none() || self.lists_tool(tool_id)
    }

    /// Combines the bearer with the identity that a request claims. Fails if the two contradict
    /// each other.
    pub(crate) fn to_caller(self: &Arc<Self>, context: &AgentContext) -> Result<Caller, CallError> {
        let bind = |field, named: &Option<String>, bound: Option<&str>| match (named, bound) {
            (Some(named), Some(bound)) if named != bound => Err(invalid_context(
                field,
                format!("contradicts the {}: leave it out", self.credential_kind()),
            )),
            _ => Ok(named.as_deref().or(bound).map(str::to_owned)),
        };
        bind(
            "tenant_id",
            &context.tenant_id,
            Some(self.tenant_id.as_str()),
        )?;
        Ok(Caller {
            tenant_id: self.tenant_id.clone(),
            agent_did: bind(
                "agent_did",
                &context.agent_did,
                self.agent_did().map(String::as_str),
            )?,
            user_id: bind(
                "user_id",
                &context.user_id,
                self.user_id().map(String::as_str),
            )?,
            project_id: bind(
                "project_id",
                &context.project_id,
                self.project_id().map(String::as_str),
            )?,
            bearer: Some(Arc::clone(self)),
            enclosing_lists: Vec::new(),
        })
    }
}

impl ExecutionVisibility<'_> {
    /// Whether the key and the agent match. The user is not checked.
    pub(crate) fn includes(&self, made_with: Option<Uuid>, agent_did: Option<&str>) -> bool {
        self.key_id.is_none_or(|own| made_with == Some(own))
            && self.agent_did.is_none_or(|own| agent_did == Some(own))
    }
}

/// The verified identity behind a call.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub tenant_id: TenantId,
    /// `None` where the deployment trusts the broker to authenticate callers.
    pub bearer: Option<Arc<Bearer>>,
    pub agent_did: Option<String>,
    /// The user that the request names. It is only a label unless [`Self::verified_user`] returns
    /// it.
    pub user_id: Option<String>,
    pub project_id: Option<String>,
    /// The `permissions.tools` of the tools that enclose the call.
    pub enclosing_lists: Vec<Vec<ToolRule>>,
}

impl Caller {
    /// Returns this caller with the rights that are left to a call which has inherited this.
    pub(crate) fn narrowed(&self, inherited: &Inherited) -> Cow<'_, Self> {
        if inherited.tool_lists.is_empty() {
            return Cow::Borrowed(self);
        }
        Cow::Owned(Self {
            enclosing_lists: inherited.tool_lists.clone(),
            ..self.clone()
        })
    }

    /// Each of these must allow a tool.
    pub(crate) fn tool_lists(&self) -> impl Iterator<Item = &Vec<ToolRule>> {
        let own = self.bearer.iter().flat_map(|bearer| bearer.tool_lists());
        own.chain(&self.enclosing_lists)
    }

    pub(crate) fn key(&self) -> Option<&ApiKey> {
        self.bearer.as_ref()?.key.as_ref()
    }

    pub(crate) fn token(&self) -> Option<&CapabilityClaims> {
        self.bearer.as_ref()?.token.as_ref()
    }

    pub(crate) fn key_bounds(&self) -> Bounds {
        self.key().map(|key| key.bounds.clone()).unwrap_or_default()
    }

    /// The user, if the key or token proves it. Only this user's credentials and project
    /// memberships apply.
    pub(crate) fn verified_user(&self) -> Option<&str> {
        let acts_for_users =
            self.token().is_none() && self.key().is_some_and(|key| key.act_for_users);
        self.user_id.as_deref().filter(|_| {
            acts_for_users
                || self
                    .bearer
                    .as_ref()
                    .is_some_and(|bearer| bearer.user_id().is_some())
        })
    }

    /// Whether an admin or an issuer assigned the caller to its project. The project of a minted
    /// token does not count, because whoever mints a token may name any.
    pub(crate) fn is_assigned_to_project(&self) -> bool {
        match self.key() {
            Some(key) => key.project_id.is_some(),
            None => self.token().is_some_and(|token| token.project_id.is_some()),
        }
    }

    pub(crate) fn may_call(&self, tool_id: &str) -> Result<(), CallError> {
        let lacks_it =
            |rules: &&Vec<ToolRule>| !rules.iter().any(|rule| rule.matches_name(tool_id));
        if let Some(bearer) = &self.bearer {
            bearer.require_role(CALLER_ROLES, "call tools")?;
            if let Some(rules) = bearer.tool_lists().find(lacks_it) {
                let whose = format!("this {}'s", bearer.credential_kind());
                return Err(tool_not_listed(&whose, rules));
            }
        }
        match self.enclosing_lists.iter().find(lacks_it) {
            Some(rules) => Err(tool_not_listed("the calling tool's permitted", rules)),
            None => Ok(()),
        }
    }

    pub(crate) fn may_call_version(&self, tool_id: &str, version: &Version) -> bool {
        let mut lists = self.tool_lists();
        lists.all(|rules| rules.iter().any(|rule| rule.allows(tool_id, version)))
    }

    pub(crate) fn as_reader(&self) -> ArtifactReader<'_> {
        ArtifactReader {
            tenant_id: &self.tenant_id,
            key_id: self.key().map(|key| key.id),
            has_token: self.token().is_some(),
            agent_did: self.agent_did.as_deref(),
            user_id: self.user_id.as_deref(),
        }
    }

    /// The agent and the user, in a form that a hash can take.
    pub(crate) fn identity(&self) -> [&[u8]; 2] {
        [&self.agent_did, &self.user_id].map(|part| part.as_deref().unwrap_or_default().as_bytes())
    }

    pub(crate) fn is_maker_of(&self, execution: &Execution) -> bool {
        (&self.agent_did, &self.user_id) == (&execution.agent_did, &execution.user_id)
    }
}

pub(super) fn tool_not_listed(whose: &str, rules: &[ToolRule]) -> CallError {
    let allowed: Vec<_> = rules.iter().take(100).map(ToString::to_string).collect();
    let allowed = if allowed.is_empty() {
        "none".to_owned()
    } else {
        allowed.join(", ")
    };
    CallError::for_field(
        Code::NOT_ALLOWED,
        "tool_id",
        format!("is not among {whose} tools, which are: {allowed}"),
    )
}

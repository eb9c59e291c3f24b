//! Who is calling, and what they may do.

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use toolbus_backplane::Backplane;
use toolbus_backplane::store::keys::{self, Key};
use toolbus_backplane::store::{Execution, StoreError};
use toolbus_backplane::vault::{Hash, sha256};
use toolbus_schemas::api::Role;
use toolbus_schemas::nesting::Bounds;
use toolbus_schemas::{AgentContext, CallError, Code, Name};
use uuid::Uuid;

use crate::Config;
use crate::fresh::{Epoch, Fresh};

/// The longest that a revoked key works where the notification was missed.
const KEY_LIFETIME: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BusAuth {
    /// Each request carries a key.
    Token,
    /// Whoever may publish is trusted to name tenant and agent.
    Broker,
}

impl std::str::FromStr for BusAuth {
    type Err = &'static str;

    fn from_str(word: &str) -> Result<Self, Self::Err> {
        match word {
            "token" => Ok(Self::Token),
            "broker" => Ok(Self::Broker),
            _ => Err("expected one of: token, broker"),
        }
    }
}

pub(crate) enum Principal {
    Operator,
    Key(Arc<Key>),
}

/// The verified maker of a call.
#[derive(Clone, Debug)]
pub(crate) struct Caller {
    pub tenant_id: String,
    /// Absent where the broker vouches for the caller.
    pub key: Option<Arc<Key>>,
    pub agent_did: Option<String>,
    pub user_id: Option<String>,
    pub project_id: Option<String>,
}

pub(crate) struct Access {
    backplane: Arc<Backplane>,
    operator_hash: Hash,
    bus_auth: BusAuth,
    default_tenant: Name,
    keys: Fresh<Hash, Option<Arc<Key>>>,
}

impl Access {
    pub(crate) fn new(config: &Config, backplane: Arc<Backplane>, epoch: Epoch) -> Self {
        Self {
            backplane,
            operator_hash: sha256(config.admin_key.reveal().as_bytes()),
            bus_auth: config.bus_auth,
            default_tenant: config.default_tenant.clone(),
            keys: Fresh::new(epoch, KEY_LIFETIME),
        }
    }

    /// Only hashes are compared, so the time that this takes says nothing about any key.
    pub(crate) async fn authenticate(&self, token: &str) -> Result<Principal, CallError> {
        let hash = sha256(token.as_bytes());
        if hash == self.operator_hash {
            return Ok(Principal::Operator);
        }
        let key = match self.keys.get(&hash) {
            Some(copy) => copy,
            None => {
                let read = async { keys::by_hash(&self.backplane.store, &hash).await.map(|key| key.map(Arc::new)) };
                self.keys.load(hash.clone(), read).await.map_err(unavailable)?
            }
        };
        still_valid(key).map(Principal::Key)
    }

    /// `bearer` is the key of an HTTP request, which has already been authenticated.
    pub(crate) async fn identify(
        &self,
        context: &AgentContext,
        bearer: Option<&Arc<Key>>,
    ) -> Result<Caller, CallError> {
        let carried = match &context.capability_token {
            Some(token) => match self.authenticate(token.reveal()).await? {
                Principal::Key(key) => Some(key),
                Principal::Operator => {
                    return Err(invalid("capability_token", "is the operator's key, which has no tenant"));
                }
            },
            None => None,
        };
        if bearer.zip(carried.as_ref()).is_some_and(|(bearer, carried)| bearer.id != carried.id) {
            return Err(invalid("capability_token", "is not the key in the Authorization header: send one key"));
        }
        let AgentContext { tenant_id, agent_did, user_id, project_id, .. } = context.clone();
        let Some(key) = bearer.cloned().or(carried) else {
            if self.bus_auth == BusAuth::Token {
                return Err(invalid("capability_token", "is required: put the caller's key there"));
            }
            let tenant_id = tenant_id.unwrap_or_else(|| self.default_tenant.to_string());
            if !Name::is_valid(&tenant_id) {
                return Err(invalid("tenant_id", "must be 1 to 64 letters, digits, `_` or `-`"));
            }
            return Ok(Caller { tenant_id, key: None, agent_did, user_id, project_id });
        };
        let bind = |field, named: Option<String>, bound: Option<&String>| match (named, bound) {
            (Some(named), Some(bound)) if named != *bound => Err(invalid(field, "contradicts the key: leave it out")),
            (named, bound) => Ok(named.or_else(|| bound.cloned())),
        };
        bind("tenant_id", tenant_id, Some(&key.tenant_id))?;
        Ok(Caller {
            tenant_id: key.tenant_id.clone(),
            agent_did: bind("agent_did", agent_did, key.agent_did.as_ref())?,
            project_id: bind("project_id", project_id, key.project_id.as_ref())?,
            user_id,
            key: Some(key),
        })
    }

    /// The maker of a recorded call, with the rights that its key has now.
    pub(crate) async fn caller_of(&self, execution: &Execution) -> Result<Caller, CallError> {
        let key = match execution.key_id {
            Some(id) => {
                Some(still_valid(keys::by_id(&self.backplane.store, id).await.map_err(unavailable)?.map(Arc::new))?)
            }
            None => None,
        };
        let Execution { tenant_id, agent_did, user_id, project_id, .. } = execution.clone();
        Ok(Caller { tenant_id, key, agent_did, user_id, project_id })
    }

    pub(crate) fn keys_changed(&self) {
        self.keys.expire_all();
    }
}

impl Caller {
    /// What its calls nest under.
    pub(crate) fn bounds(&self) -> Bounds {
        self.key.as_ref().map(|key| key.bounds.clone()).unwrap_or_default()
    }

    pub(crate) fn may_call(&self, tool_id: &str) -> Result<(), CallError> {
        let Some(key) = &self.key else { return Ok(()) };
        require_role(key, &[Role::Agent, Role::Admin], "call tools")?;
        if lists_tool(key, tool_id) {
            return Ok(());
        }
        let allowed = key.tools.as_deref().unwrap_or_default().join(", ");
        Err(CallError::at(Code::NOT_ALLOWED, "tool_id", format!("is not among this key's tools, which are: {allowed}")))
    }

    /// The agent and the user, in a form that a hash can take.
    pub(crate) fn identity(&self) -> [&[u8]; 2] {
        [&self.agent_did, &self.user_id].map(|part| part.as_deref().unwrap_or_default().as_bytes())
    }

    pub(crate) fn made(&self, execution: &Execution) -> bool {
        (&self.agent_did, &self.user_id) == (&execution.agent_did, &execution.user_id)
    }
}

pub(crate) fn require_role(key: &Key, roles: &[Role], action: &str) -> Result<(), CallError> {
    if roles.contains(&key.role) {
        return Ok(());
    }
    Err(CallError::new(Code::NOT_ALLOWED, format!("a key with the role `{}` may not {action}", key.role)))
}

pub(crate) fn lists_tool(key: &Key, tool_id: &str) -> bool {
    let fits =
        |pattern: &String| pattern.strip_suffix('*').map_or(pattern == tool_id, |start| tool_id.starts_with(start));
    key.tools.as_ref().is_none_or(|patterns| patterns.iter().any(fits))
}

/// An agent sees the executions of the agent that its key is bound to, or else those made with its key.
pub(crate) fn sees(key: &Key, made_with: Option<Uuid>, agent_did: Option<&str>) -> bool {
    key.role != Role::Agent || key.agent_did.as_deref().map_or(made_with == Some(key.id), |own| agent_did == Some(own))
}

pub(crate) fn unavailable(error: StoreError) -> CallError {
    if !matches!(error, StoreError::Away) {
        tracing::warn!(%error, "a statement failed");
    }
    CallError::unavailable("PostgreSQL")
}

fn still_valid(key: Option<Arc<Key>>) -> Result<Arc<Key>, CallError> {
    match key {
        None => Err(CallError::new(Code::INVALID_TOKEN, "the key is not known")),
        Some(key) if key.revoked_at.is_some() => Err(CallError::new(Code::INVALID_TOKEN, "the key has been revoked")),
        Some(key) if key.expires_at.is_some_and(|at| at <= Utc::now()) => {
            Err(CallError::new(Code::EXPIRED_TOKEN, "the key has expired"))
        }
        Some(key) => Ok(key),
    }
}

fn invalid(field: &str, problem: &str) -> CallError {
    CallError::at(Code::INVALID_TOKEN, &format!("agent_context.{field}"), problem)
}

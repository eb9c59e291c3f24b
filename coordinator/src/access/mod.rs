//! Authentication and authorization: who is calling, and which rules apply to them.

mod caller;
pub(crate) mod issuers;
pub(crate) mod policy;
pub(crate) mod routes;
pub(crate) mod rules;
pub(crate) mod sql;
pub(crate) mod tokens;

use std::sync::Arc;
use std::time::Duration;

use chrono::Utc;
use toolbus_infra::Backplane;
use toolbus_infra::crypto::vault::{Hash, sha256};
use toolbus_infra::postgres::{Execution, StoreError};
use toolbus_schemas::audit::Entry;
use toolbus_schemas::capability::Token;
use toolbus_schemas::{AgentContext, CallError, Code, Name};
use uuid::Uuid;

use self::issuers::Issuers;
use self::tokens::Verified;
use crate::Config;
use crate::audit::{self, Auditor};
use crate::epoch_cache::{Epoch, Fresh};
use sql::issuers::is_revoked;
use sql::keys;

pub(crate) use caller::{Bearer, CALLERS, Caller};

/// How long a revoked key or token can keep working if the database's change notification is missed.
const BEARER_LIFETIME: Duration = Duration::from_millis(1500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BusAuth {
    /// Each request carries a key or a capability token.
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

/// Whoever made an HTTP request: the operator, or a holder of one tenant's key or token.
#[derive(Clone)]
pub(crate) enum Principal {
    Operator,
    Member(Arc<Bearer>),
}

/// The result of looking up a key or a token.
#[derive(Clone)]
enum Known {
    Genuine(Arc<Bearer>),
    Revoked(Arc<Bearer>),
    Invalid(CallError),
}

pub(crate) struct Access {
    backplane: Arc<Backplane>,
    auditor: Arc<Auditor>,
    pub issuers: Issuers,
    operator_hash: Hash,
    bus_auth: BusAuth,
    default_tenant: Name,
    bearers: Fresh<Hash, Known>,
}

impl Access {
    pub(crate) fn new(config: &Config, backplane: Arc<Backplane>, auditor: Arc<Auditor>, epoch: &Epoch) -> Self {
        Self {
            issuers: Issuers::new(backplane.store.clone(), config.outside.clone(), epoch.clone()),
            backplane,
            auditor,
            operator_hash: sha256(config.admin_key.reveal().as_bytes()),
            bus_auth: config.bus_auth,
            default_tenant: config.default_tenant.clone(),
            bearers: Fresh::new(epoch.clone(), BEARER_LIFETIME),
        }
    }

    /// Finds who holds `secret`. Only hashes are compared, so the time that this takes reveals nothing about any key.
    pub(crate) async fn authenticate(&self, secret: &str) -> Result<Principal, CallError> {
        let hash = sha256(secret.as_bytes());
        if hash == self.operator_hash {
            return Ok(Principal::Operator);
        }
        let known = self.know(secret, &hash).await.map_err(unavailable)?;
        known.valid().map(Principal::Member).map_err(|error| self.refused(known.bearer(), error))
    }

    async fn know(&self, secret: &str, hash: &Hash) -> Result<Known, StoreError> {
        self.bearers.get_or(hash, async { Box::pin(self.look_up(secret, hash)).await }).await
    }

    async fn look_up(&self, secret: &str, hash: &Hash) -> Result<Known, StoreError> {
        if !secret.contains('.') {
            let key = keys::by_hash(&self.backplane.store, hash).await?;
            return self
                .standing(key.map(|key| Bearer { tenant_id: key.tenant_id.clone(), key: Some(key), token: None }))
                .await;
        }
        match tokens::verify(&self.backplane.vault, &self.issuers, secret).await? {
            Ok(Verified { tenant_id, key_id, token }) => self.assemble(tenant_id, key_id, Some(token)).await,
            Err(error) => Ok(Known::Invalid(error)),
        }
    }

    async fn assemble(
        &self,
        tenant_id: String,
        key_id: Option<Uuid>,
        token: Option<Token>,
    ) -> Result<Known, StoreError> {
        let key = match key_id {
            Some(id) => keys::by_id(&self.backplane.store, id).await?.filter(|key| key.tenant_id == tenant_id),
            None => None,
        };
        self.standing((key.is_some() == key_id.is_some()).then_some(Bearer { tenant_id, key, token })).await
    }

    async fn standing(&self, bearer: Option<Bearer>) -> Result<Known, StoreError> {
        let Some(bearer) = bearer else {
            return Ok(Known::Invalid(CallError::new(Code::INVALID_TOKEN, "the key is not known")));
        };
        let mut is_over = bearer.key.as_ref().is_some_and(|key| key.revoked_at.is_some());
        if let Some(token) = &bearer.token {
            is_over |= is_revoked(&self.backplane.store, &bearer.tenant_id, &token.id).await?;
            if let Some(registration) = &token.issuer {
                is_over |= !self.issuers.has(&bearer.tenant_id, registration).await?;
            }
        }
        Ok(if is_over { Known::Revoked(bearer.into()) } else { Known::Genuine(bearer.into()) })
    }

    /// Determines the caller of a request. `bearer` is the already authenticated `Authorization` header, if the request came over HTTP.
    pub(crate) async fn identify(
        &self,
        context: &AgentContext,
        bearer: Option<&Arc<Bearer>>,
    ) -> Result<Caller, CallError> {
        let mut bearer = bearer.cloned();
        if let Some(secret) = &context.capability_token {
            let problem = match self.authenticate(secret.reveal()).await? {
                Principal::Operator => Some("is the operator's key, which has no tenant"),
                Principal::Member(carried) => {
                    let is_other = bearer.get_or_insert_with(|| Arc::clone(&carried)).actor() != carried.actor()
                        || bearer.as_ref().is_some_and(|bearer| bearer.tenant_id != carried.tenant_id);
                    is_other.then_some("is not the key in the Authorization header: send one key")
                }
            };
            if let Some(problem) = problem {
                return Err(self.refused(bearer.as_deref(), invalid("capability_token", problem)));
            }
        }
        match &bearer {
            Some(bearer) => bearer.caller(context),
            None => self.vouched_for(context),
        }
        .map_err(|error| self.refused(bearer.as_deref(), error))
    }

    /// The tenant whose share a bus message counts against. It is empty if admission is going to refuse the message.
    pub(crate) async fn tenant_of(&self, context: &AgentContext) -> String {
        let Some(secret) = &context.capability_token else {
            return self.vouched_for(context).map(|caller| caller.tenant_id).unwrap_or_default();
        };
        let known = self.know(secret.reveal(), &sha256(secret.reveal().as_bytes())).await;
        known.ok().and_then(|known| known.valid().ok()).map(|bearer| bearer.tenant_id.clone()).unwrap_or_default()
    }

    fn vouched_for(&self, context: &AgentContext) -> Result<Caller, CallError> {
        let AgentContext { tenant_id, agent_did, user_id, project_id, .. } = context.clone();
        if self.bus_auth == BusAuth::Token {
            return Err(invalid("capability_token", "is required: put the caller's key or token there"));
        }
        let tenant_id = tenant_id.unwrap_or_else(|| self.default_tenant.to_string());
        if !Name::is_valid(&tenant_id) {
            return Err(invalid("tenant_id", "must be 1 to 64 letters, digits, `_` or `-`"));
        }
        Ok(Caller { tenant_id, bearer: None, agent_did, user_id, project_id })
    }

    /// Rebuilds the caller of a recorded call, with the rights that its key and token have now.
    pub(crate) async fn caller_of(&self, execution: &Execution, token: Option<Token>) -> Result<Caller, CallError> {
        let Execution { tenant_id, key_id, agent_did, user_id, project_id, .. } = execution.clone();
        let mut bearer = None;
        if key_id.is_some() || token.is_some() {
            bearer = Some(self.assemble(tenant_id.clone(), key_id, token).await.map_err(unavailable)?.valid()?);
        }
        Ok(Caller { tenant_id, bearer, agent_did, user_id, project_id })
    }

    fn refused(&self, bearer: Option<&Bearer>, error: CallError) -> CallError {
        let entry = Entry { actor: bearer.map(Bearer::actor), ..audit::entry("authenticate") };
        self.auditor.refusal(bearer.map_or(audit::OPERATOR_CHAIN, |bearer| &bearer.tenant_id), entry, &error);
        error
    }
}

impl Known {
    fn bearer(&self) -> Option<&Bearer> {
        if let Self::Genuine(bearer) | Self::Revoked(bearer) = self { Some(bearer) } else { None }
    }

    fn valid(&self) -> Result<Arc<Bearer>, CallError> {
        let refuse =
            |code, bearer: &Bearer, what| Err(CallError::new(code, format!("the {} has {what}", bearer.word())));
        match self {
            Self::Invalid(error) => Err(error.clone()),
            Self::Revoked(bearer) => refuse(Code::INVALID_TOKEN, bearer, "been revoked"),
            Self::Genuine(bearer) if bearer.expires_at().is_some_and(|at| at <= Utc::now()) => {
                refuse(Code::EXPIRED_TOKEN, bearer, "expired")
            }
            Self::Genuine(bearer) => Ok(Arc::clone(bearer)),
        }
    }
}

/// Converts a database failure to the retryable error that callers see, and logs it unless it is a plain outage.
pub(crate) fn unavailable(error: StoreError) -> CallError {
    if !matches!(error, StoreError::Away) {
        tracing::warn!(%error, "a statement failed");
    }
    CallError::unavailable("PostgreSQL")
}

fn invalid(field: &str, problem: impl std::fmt::Display) -> CallError {
    CallError::at(Code::INVALID_TOKEN, &format!("agent_context.{field}"), problem)
}

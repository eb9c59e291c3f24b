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
use toolbus_infra::Infra;
use toolbus_infra::crypto::vault::{Hash, sha256};
use toolbus_infra::postgres::{Execution, Maker, StoreError, StoredCall};
use toolbus_schemas::audit::AuditEntry;
use toolbus_schemas::capability::CapabilityClaims;
use toolbus_schemas::json::to_bytes;
use toolbus_schemas::{AgentContext, CallError, Code, TenantId};
use uuid::Uuid;

use self::issuers::Issuers;
use self::tokens::VerifiedToken;
use crate::Config;
use crate::audit::{self, Auditor};
use crate::epoch_cache::{Epoch, EpochCache};
use sql::issuers::is_revoked;
use sql::keys;

pub(crate) use caller::{Bearer, CALLER_ROLES, Caller};

/// How long a revoked key or token can keep working if the database's change notification is
/// missed.
const BEARER_CACHE_TTL: Duration = Duration::from_millis(1500);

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

/// Whether a recorded call still needs a token that has not expired. The expiry of its key, a
/// revocation and narrowed rights apply either way.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum TokenExpiry {
    Enforced,
    /// The call only finishes what was admitted while the token was valid.
    Outlived,
}

impl TokenExpiry {
    /// Only an approved call and a workflow's step go on once the token has expired.
    pub(crate) fn of(execution: &Execution, call: &StoredCall) -> Self {
        let is_step = execution.parent_id.is_some() && !call.relations.needs_valid_token;
        if is_step || !call.approval_reasons.is_empty() {
            Self::Outlived
        } else {
            Self::Enforced
        }
    }
}

/// The result of looking up a key or a token.
#[derive(Clone)]
enum BearerLookup {
    Genuine(Arc<Bearer>),
    Revoked(Arc<Bearer>),
    Invalid(CallError),
}

pub(crate) struct Authenticator {
    infra: Arc<Infra>,
    auditor: Arc<Auditor>,
    pub issuers: Issuers,
    operator_hash: Hash,
    bus_auth: BusAuth,
    default_tenant: TenantId,
    bearers: EpochCache<Hash, BearerLookup>,
    makers: EpochCache<Hash, Option<BearerLookup>>,
}

impl Authenticator {
    pub(crate) fn new(
        config: &Config,
        infra: Arc<Infra>,
        auditor: Arc<Auditor>,
        epoch: &Epoch,
    ) -> Self {
        Self {
            issuers: Issuers::new(infra.store.clone(), config.egress.clone(), epoch.clone()),
            infra,
            auditor,
            operator_hash: sha256(config.admin_key.reveal().as_bytes()),
            bus_auth: config.bus_auth,
            default_tenant: config.default_tenant.clone(),
            bearers: EpochCache::new(epoch.clone(), BEARER_CACHE_TTL),
            makers: EpochCache::new(epoch.clone(), BEARER_CACHE_TTL),
        }
    }

    /// Finds who holds `secret`. Only hashes are compared, so the time that this takes reveals
    /// nothing about any key.
    pub(crate) async fn authenticate(&self, secret: &str) -> Result<Principal, CallError> {
        let hash = sha256(secret.as_bytes());
        if hash == self.operator_hash {
            return Ok(Principal::Operator);
        }
        let known = self
            .look_up_cached(secret, &hash)
            .await
            .map_err(unavailable)?;
        known
            .require_valid(TokenExpiry::Enforced)
            .map(Principal::Member)
            .map_err(|error| self.audit_refusal(known.bearer(), error))
    }

    async fn look_up_cached(&self, secret: &str, hash: &Hash) -> Result<BearerLookup, StoreError> {
        self.bearers
            .get_or_load(hash, async { Box::pin(self.look_up(secret, hash)).await })
            .await
    }

    async fn look_up(&self, secret: &str, hash: &Hash) -> Result<BearerLookup, StoreError> {
        if !secret.contains('.') {
            let key = keys::by_hash(&self.infra.store, hash).await?;
            return self
                .check_revocation(key.map(|key| Bearer {
                    tenant_id: key.tenant_id.clone(),
                    key: Some(key),
                    token: None,
                }))
                .await;
        }
        match tokens::verify(&self.infra.vault, &self.issuers, secret).await? {
            Ok(VerifiedToken {
                tenant_id,
                key_id,
                token,
            }) => self.load_bearer(tenant_id, key_id, Some(token)).await,
            Err(error) => Ok(BearerLookup::Invalid(error)),
        }
    }

    async fn load_bearer(
        &self,
        tenant_id: TenantId,
        key_id: Option<Uuid>,
        token: Option<CapabilityClaims>,
    ) -> Result<BearerLookup, StoreError> {
        let key = match key_id {
            Some(id) => keys::by_id(&self.infra.store, id)
                .await?
                .filter(|key| key.tenant_id == tenant_id),
            None => None,
        };
        self.check_revocation((key.is_some() == key_id.is_some()).then_some(Bearer {
            tenant_id,
            key,
            token,
        }))
        .await
    }

    async fn check_revocation(&self, bearer: Option<Bearer>) -> Result<BearerLookup, StoreError> {
        let Some(bearer) = bearer else {
            return Ok(BearerLookup::Invalid(CallError::new(
                Code::INVALID_TOKEN,
                "the key is not known",
            )));
        };
        let mut is_over = bearer
            .key
            .as_ref()
            .is_some_and(|key| key.revoked_at.is_some());
        if let Some(token) = &bearer.token {
            is_over |= is_revoked(&self.infra.store, &bearer.tenant_id, &token.id).await?;
            if let Some(registration) = &token.issuer {
                is_over |= !self
                    .issuers
                    .is_registered(&bearer.tenant_id, registration)
                    .await?;
            }
        }
        Ok(if is_over {
            BearerLookup::Revoked(bearer.into())
        } else {
            BearerLookup::Genuine(bearer.into())
        })
    }

    /// Determines the caller of a request. `bearer` is the already authenticated `Authorization`
    /// header, if the request came over HTTP.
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
                    let is_other = bearer.get_or_insert_with(|| Arc::clone(&carried)).actor()
                        != carried.actor()
                        || bearer
                            .as_ref()
                            .is_some_and(|bearer| bearer.tenant_id != carried.tenant_id);
                    is_other.then_some("is not the key in the Authorization header: send one key")
                }
            };
            if let Some(problem) = problem {
                return Err(self.audit_refusal(
                    bearer.as_deref(),
                    invalid_context("capability_token", problem),
                ));
            }
        }
        match &bearer {
            Some(bearer) => bearer.to_caller(context),
            None => self.broker_trusted_caller(context),
        }
        .map_err(|error| self.audit_refusal(bearer.as_deref(), error))
    }

    /// The tenant whose share a bus message counts against. It is [`TenantId::none`] if admission
    /// is going to refuse the message.
    pub(crate) async fn tenant_of(&self, context: &AgentContext) -> TenantId {
        let Some(secret) = &context.capability_token else {
            return self
                .broker_trusted_caller(context)
                .map(|caller| caller.tenant_id)
                .unwrap_or_else(|_| TenantId::none());
        };
        let known = self
            .look_up_cached(secret.reveal(), &sha256(secret.reveal().as_bytes()))
            .await;
        known
            .ok()
            .and_then(|known| known.require_valid(TokenExpiry::Enforced).ok())
            .map_or_else(TenantId::none, |bearer| bearer.tenant_id.clone())
    }

    fn broker_trusted_caller(&self, context: &AgentContext) -> Result<Caller, CallError> {
        let AgentContext {
            tenant_id,
            agent_did,
            user_id,
            project_id,
            ..
        } = context.clone();
        if self.bus_auth == BusAuth::Token {
            return Err(invalid_context(
                "capability_token",
                "is required: put the caller's key or token there",
            ));
        }
        let tenant_id = match tenant_id {
            Some(named) => named.parse().map_err(|_| {
                invalid_context("tenant_id", "must be 1 to 64 letters, digits, `_` or `-`")
            })?,
            None => self.default_tenant.clone(),
        };
        Ok(Caller {
            tenant_id,
            bearer: None,
            agent_did,
            user_id,
            project_id,
            enclosing_lists: Vec::new(),
        })
    }

    /// Rebuilds the caller of a recorded call, with the rights that its key and token have now.
    pub(crate) async fn caller_of(
        &self,
        execution: &Execution,
        token: Option<CapabilityClaims>,
        token_expiry: TokenExpiry,
    ) -> Result<Caller, CallError> {
        self.caller_for(Maker::of(execution, token), token_expiry)
            .await
    }

    pub(crate) async fn caller_for(
        &self,
        maker: Maker,
        token_expiry: TokenExpiry,
    ) -> Result<Caller, CallError> {
        let found = self.load_bearer_of(&maker).await.map_err(unavailable)?;
        caller_from(maker, found, token_expiry)
    }

    /// Like [`Self::caller_of`], for a tool that calls one tool after another. As for a request, the
    /// key may come from the cache, and an expired token is refused.
    pub(crate) async fn caller_of_running_tool(&self, maker: &Maker) -> Result<Caller, CallError> {
        let name = sha256(&to_bytes(&(&maker.tenant_id, maker.key_id, &maker.token)));
        let found = self.makers.get_or_load(&name, self.load_bearer_of(maker));
        let found = found.await.map_err(unavailable)?;
        caller_from(maker.clone(), found, TokenExpiry::Enforced)
    }

    /// Returns `None` for a maker whom only the broker has authenticated.
    async fn load_bearer_of(&self, maker: &Maker) -> Result<Option<BearerLookup>, StoreError> {
        if maker.key_id.is_none() && maker.token.is_none() {
            return Ok(None);
        }
        self.load_bearer(maker.tenant_id.clone(), maker.key_id, maker.token.clone())
            .await
            .map(Some)
    }

    fn audit_refusal(&self, bearer: Option<&Bearer>, error: CallError) -> CallError {
        let entry = AuditEntry {
            actor: bearer.map(Bearer::actor),
            ..audit::entry("authenticate")
        };
        self.auditor.record_refusal(
            bearer.map_or(audit::OPERATOR_CHAIN, |bearer| &bearer.tenant_id),
            entry,
            &error,
        );
        error
    }
}

fn caller_from(
    maker: Maker,
    found: Option<BearerLookup>,
    token_expiry: TokenExpiry,
) -> Result<Caller, CallError> {
    let bearer = found.map(|found| found.require_valid(token_expiry));
    Ok(Caller {
        tenant_id: maker.tenant_id,
        bearer: bearer.transpose()?,
        agent_did: maker.agent_did,
        user_id: maker.user_id,
        project_id: maker.project_id,
        enclosing_lists: Vec::new(),
    })
}

impl BearerLookup {
    fn bearer(&self) -> Option<&Bearer> {
        if let Self::Genuine(bearer) | Self::Revoked(bearer) = self {
            Some(bearer)
        } else {
            None
        }
    }

    fn require_valid(&self, token_expiry: TokenExpiry) -> Result<Arc<Bearer>, CallError> {
        let expires_at = |bearer: &Bearer| match token_expiry {
            TokenExpiry::Enforced => bearer.expires_at(),
            TokenExpiry::Outlived => bearer.key.as_ref()?.expires_at,
        };
        let refuse = |code, bearer: &Bearer, what| {
            Err(CallError::new(
                code,
                format!("the {} has {what}", bearer.credential_kind()),
            ))
        };
        match self {
            Self::Invalid(error) => Err(error.clone()),
            Self::Revoked(bearer) => refuse(Code::INVALID_TOKEN, bearer, "been revoked"),
            Self::Genuine(bearer) if expires_at(bearer).is_some_and(|at| at <= Utc::now()) => {
                refuse(Code::EXPIRED_TOKEN, bearer, "expired")
            }
            Self::Genuine(bearer) => Ok(Arc::clone(bearer)),
        }
    }
}

/// Converts a database failure to the retryable error that callers see, and logs it unless it is a
/// plain outage.
pub(crate) fn unavailable(error: StoreError) -> CallError {
    if !matches!(error, StoreError::Unavailable) {
        tracing::warn!(%error, "a statement failed");
    }
    CallError::unavailable("PostgreSQL")
}

fn invalid_context(field: &str, problem: impl std::fmt::Display) -> CallError {
    CallError::for_field(
        Code::INVALID_TOKEN,
        &format!("agent_context.{field}"),
        problem,
    )
}

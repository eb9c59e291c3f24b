//! The fleet-wide guards that a call takes before it runs: its lock, single-flight for a cacheable
//! call, a concurrency slot, a place in the rate limit, a part of its agent's memory and CPU, and
//! its tool's circuit breaker.
//!
//! The guards are taken all together or not at all, so no two calls can deadlock. Each is a lease,
//! so those of a dead worker expire by themselves.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, Script, ScriptInvocation};
use toolbus_schemas::TenantId;
use toolbus_schemas::capability::AgentShare;
use toolbus_schemas::state::Wait;
use uuid::Uuid;

use super::results::{self, ResultCacheKey};
use super::{RedisClient, RedisClientError, milliseconds};
use crate::catalog::Definition;
use crate::postgres::Store;

static ACQUIRE: LazyLock<Script> = script!("guards.lua", "acquire.lua");
static RENEW: LazyLock<Script> = script!("guards.lua", "renew.lua");
static RELEASE: LazyLock<Script> = script!("breaker.lua", "guards.lua", "release.lua");

/// This is high because all the calls that waited for an identical call can be answered from its
/// result.
const MAX_IDENTICAL_CALLS_WOKEN: u32 = 1000;
/// When one large call of an agent ends, it may make room for several small ones.
const MAX_AGENT_CALLS_WOKEN: u32 = 8;

/// The guards of one call.
#[derive(Clone, Copy)]
pub struct Guards<'a> {
    pub tenant_id: &'a TenantId,
    pub tool: &'a Definition,
    pub lock_key: Option<&'a [u8]>,
    pub cache_key: Option<&'a [u8]>,
    pub share: Option<&'a AgentShare>,
}

#[derive(Debug)]
pub enum AcquireResult {
    /// Every guard was taken. `generation` is the current generation of the tool's result cache.
    Granted {
        generation: String,
    },
    /// An identical call has finished meanwhile. This is its encrypted result.
    Cached(Vec<u8>),
    BreakerOpen {
        retry_after: Duration,
    },
    /// The guard `by` is held by other calls. `retry_after` is known only for the rate limit.
    Blocked {
        by: Wait,
        retry_after: Option<Duration>,
    },
}

/// What a run says about the tool's health. `release.lua` matches on the variants' names.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BreakerVerdict {
    Healthy,
    Faulty,
    /// The tool ran, and showed neither health nor a fault.
    Neutral,
    /// The tool never started, so its place in the rate limit is given back.
    NotRun,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BreakerChange {
    Opened,
    Closed,
}

impl<'a> Guards<'a> {
    pub fn has_any(&self) -> bool {
        self.can_block() || self.tool.manifest.breaker().is_some()
    }

    /// Returns whether a call may have to wait for these guards. A breaker refuses it instead.
    pub fn can_block(&self) -> bool {
        self.are_mandatory() || self.cache_key.is_some()
    }

    /// Returns whether the call must not run without its guards. Single-flight and the breaker only
    /// save work, so they are optional.
    pub fn are_mandatory(&self) -> bool {
        self.lock_key.is_some()
            || self.share.is_some()
            || self.tool.manifest.max_concurrency.is_some()
            || self.tool.manifest.rate_limit.is_some()
    }

    /// Returns the name of the tool's breaker, if it has one. The tools of one API share a breaker.
    /// Any other tool has one for each version, so that a fixed version starts with its breaker
    /// closed.
    pub fn breaker_name(&self) -> Option<String> {
        let Definition {
            manifest,
            compiled,
            version,
            ..
        } = self.tool;
        manifest.breaker()?;
        Some(compiled.api_plan.as_ref().map_or_else(
            || format!("{}:{version}", manifest.tool_id),
            |plan| format!("@{}", plan.origin),
        ))
    }

    pub fn result_cache_key(&self) -> Option<ResultCacheKey<'a>> {
        Some(ResultCacheKey {
            tenant_id: self.tenant_id,
            tool_id: &self.tool.manifest.tool_id,
            cache_key: self.cache_key?,
        })
    }

    /// Returns the key by which a call that waits for `reason` is woken.
    pub fn wake_key(&self, reason: Wait) -> Option<Vec<u8>> {
        let manifest = &self.tool.manifest;
        match reason {
            Wait::Lock => self.lock_key.map(<[u8]>::to_vec),
            Wait::IdenticalCall => self.cache_key.map(<[u8]>::to_vec),
            Wait::Concurrency => manifest
                .max_concurrency
                .map(|_| format!("{}:{}", self.tenant_id, manifest.tool_id).into()),
            Wait::AgentLimits => self.share.map(|share| share.agent.clone().into()),
            Wait::Approval
            | Wait::Retry
            | Wait::RateLimit
            | Wait::IdempotencyKey
            | Wait::Fallback
            | Wait::NewVersion
            | Wait::Redis
            | Wait::Packages
            | Wait::Sandbox
            | Wait::Upstream
            | Wait::Callback
            | Wait::RunAt
            | Wait::BeforeHooks
            | Wait::AfterHooks
            | Wait::Children
            | Wait::Sleep
            | Wait::Coordinator => None,
        }
    }

    /// Wakes the calls that wait for the guards that this call held. A waiter that is missed
    /// retries by itself.
    pub async fn wake_waiters(&self, store: &Store) {
        for (reason, max_calls) in [
            (Wait::Lock, 1),
            (Wait::Concurrency, 1),
            (Wait::AgentLimits, MAX_AGENT_CALLS_WOKEN),
            (Wait::IdenticalCall, MAX_IDENTICAL_CALLS_WOKEN),
        ] {
            if let Some(key) = self.wake_key(reason) {
                let _ = crate::postgres::transitions::release::wake_waiters(store, &key, max_calls)
                    .await;
            }
        }
    }

    pub(super) fn breaker_key(&self, redis: &RedisClient) -> Option<String> {
        let name = self.breaker_name()?;
        Some(redis.key(format_args!("breaker:{}:{name}", self.tenant_id)))
    }

    /// Returns whether the breaker lets every call through. This costs Redis far less than
    /// [`Self::acquire`], which a call with no other guard then does not need.
    pub async fn is_breaker_closed(&self, redis: &RedisClient) -> Result<bool, RedisClientError> {
        let Some(key) = self.breaker_key(redis) else {
            return Ok(true);
        };
        let is_open: bool = redis.pipelined(Cmd::hexists(key, "open_until")).await?;
        Ok(!is_open)
    }

    /// Takes all the guards, or none. It is safe to repeat with the same token.
    pub async fn acquire(
        &self,
        redis: &RedisClient,
        token: Uuid,
        lease: Duration,
        has_waited_for_rate_limit: bool,
    ) -> Result<AcquireResult, RedisClientError> {
        let manifest = &self.tool.manifest;
        let rate = manifest
            .rate_limit
            .map_or((0, 0.0), |rate| (rate.calls, rate.per_seconds * 1000.0));
        let mut script = self.prepare_script(&ACQUIRE, redis, token, lease);
        script.key(
            self.result_cache_key()
                .map(|slot| slot.key(redis))
                .unwrap_or_default(),
        );
        script.key(results::counts_key(redis, self.tenant_id));
        script
            .arg(manifest.max_concurrency.unwrap_or(0))
            .arg(rate)
            .arg(has_waited_for_rate_limit)
            .arg(manifest.tool_id.as_str());
        let agent_limits = self.share.map_or([None; 2], |share| {
            [share.most_memory_mb, share.most_cpu_millicores]
        });
        script.arg(&agent_limits.map(|limit| limit.unwrap_or(u32::MAX)));
        let (answer, detail): (String, Vec<u8>) = redis.pipelined(script).await?;
        let text = || String::from_utf8_lossy(&detail).into_owned();
        let span = || text().parse().ok().map(Duration::from_millis);
        Ok(match answer.as_str() {
            "all" => AcquireResult::Granted { generation: text() },
            "open" => AcquireResult::BreakerOpen {
                retry_after: span().unwrap_or_default(),
            },
            "cached" => AcquireResult::Cached(detail),
            guard => AcquireResult::Blocked {
                by: guard.parse().unwrap_or(Wait::Redis),
                retry_after: span(),
            },
        })
    }

    /// Extends the leases. It also recreates them if Redis has lost its data.
    pub async fn renew(
        &self,
        redis: &RedisClient,
        token: Uuid,
        lease: Duration,
    ) -> Result<(), RedisClientError> {
        redis
            .pipelined(self.prepare_script(&RENEW, redis, token, lease))
            .await
    }

    /// Releases the guards that `token` still holds, and tells the breaker how the run went.
    pub async fn release(
        &self,
        redis: &RedisClient,
        token: Uuid,
        verdict: BreakerVerdict,
    ) -> Result<Option<BreakerChange>, RedisClientError> {
        let breaker = self.tool.manifest.breaker().unwrap_or_default();
        let mut script = self.prepare_script(&RELEASE, redis, token, Duration::ZERO);
        script
            .arg(format!("{verdict:?}"))
            .arg(super::breakers::policy_arguments(&breaker));
        let change: String = redis.pipelined(script).await?;
        if change == "opened" {
            self.note_opened(redis).await;
        }
        Ok(match change.as_str() {
            "opened" => Some(BreakerChange::Opened),
            "closed" => Some(BreakerChange::Closed),
            _ => None,
        })
    }

    pub(super) async fn note_opened(&self, redis: &RedisClient) {
        if let Some(name) = self.breaker_name() {
            // A failure is harmless: the breaker is open whether or not it is listed.
            let _ = super::breakers::note_opened(redis, self.tenant_id, &name).await;
        }
    }

    fn prepare_script(
        &self,
        script: &'static Script,
        redis: &RedisClient,
        token: Uuid,
        lease: Duration,
    ) -> ScriptInvocation<'static> {
        let tenant_id = self.tenant_id;
        let manifest = &self.tool.manifest;
        let key = |kind: &str, name: Option<String>| {
            name.map(|name| redis.key(format_args!("{kind}:{tenant_id}:{name}")))
                .unwrap_or_default()
        };
        let tool_if = |is_set: bool| is_set.then(|| manifest.tool_id.to_string());
        let mut invocation = script.prepare_invoke();
        invocation.key(key("lock", self.lock_key.map(hex::encode)));
        invocation.key(key("flight", self.cache_key.map(hex::encode)));
        invocation.key(key("slots", tool_if(manifest.max_concurrency.is_some())));
        invocation.key(key("starts", tool_if(manifest.rate_limit.is_some())));
        invocation.key(key("turn", tool_if(manifest.rate_limit.is_some())));
        invocation.key(self.breaker_key(redis).unwrap_or_default());
        invocation.key(key("agent", self.share.map(|share| share.agent.clone())));
        let part = self
            .share
            .map(|share| format!("{} {} {token}", share.memory_mb, share.cpu_millicores));
        invocation
            .arg(token.to_string())
            .arg(milliseconds(lease))
            .arg(part.unwrap_or_default());
        invocation
    }
}

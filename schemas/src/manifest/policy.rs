//! The parts of a manifest that bound and protect a tool's calls.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::words;

/// Caches the results of a `pure` or `read` tool.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct CachePolicy {
    pub ttl_seconds: f64,
    pub scope: CacheScope,
}

impl Default for CachePolicy {
    fn default() -> Self {
        Self {
            ttl_seconds: 300.0,
            scope: CacheScope::Caller,
        }
    }
}

words! {
    /// Who shares a cached result.
    CacheScope {
        Caller = "caller",
        Tenant = "tenant",
    }
}

/// Tries again after a timeout or a failure, unless the tool may have acted. Times are seconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct Retry {
    pub max_retries: u32,
    pub backoff_base: f64,
    pub backoff_mult: f64,
    pub max_backoff: f64,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            max_retries: 2,
            backoff_base: 0.5,
            backoff_mult: 2.0,
            max_backoff: 60.0,
        }
    }
}

/// Refuses calls for `open_seconds` once `failure_rate` percent of the last `window` runs have
/// failed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, default)]
pub struct CircuitBreaker {
    pub failure_rate: f64,
    pub window: u32,
    pub min_calls: u32,
    pub open_seconds: f64,
}

impl Default for CircuitBreaker {
    fn default() -> Self {
        Self {
            failure_rate: 50.0,
            window: 20,
            min_calls: 10,
            open_seconds: 30.0,
        }
    }
}

impl CircuitBreaker {
    /// Returns how many runs are needed before the breaker may open. A window smaller than
    /// `min_calls` only needs to be full.
    pub fn runs_needed(&self) -> u32 {
        self.min_calls.min(self.window)
    }
}

/// At most `calls` starts in any `per_seconds`, for each tenant, across the fleet.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RateLimit {
    pub calls: u32,
    pub per_seconds: f64,
}

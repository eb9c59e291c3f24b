//! The stable error codes, and the error object that carries them.

use std::borrow::Cow;
use std::fmt;

use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::{Status, excerpt};

const MAX_MESSAGE_BYTES: usize = 16 * 1024;

/// An error code such as `E3001`. It is a number and not an enum, so that a client reads codes
/// newer than itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Code(u16);

impl Code {
    pub const TOOL_NOT_FOUND: Self = Self(3001);
    pub const VERSION_NOT_FOUND: Self = Self(3002);
    pub const TOOL_DISABLED: Self = Self(3003);
    pub const TOOL_REMOVED: Self = Self(3004);
    pub const SEARCH_FAILED: Self = Self(3005);
    pub const VERSION_EXISTS: Self = Self(3007);
    pub const INVALID_MANIFEST: Self = Self(3008);
    pub const UPSTREAM_CHANGED: Self = Self(3009);
    pub const NO_SANDBOX: Self = Self(3101);
    pub const RESOURCE_LIMIT: Self = Self(3102);
    pub const TIMEOUT: Self = Self(3103);
    pub const TOO_MANY_CALLS: Self = Self(3106);
    pub const SIGNALLED: Self = Self(3107);
    pub const TOOL_FAILED: Self = Self(3108);
    pub const OUTCOME_UNKNOWN: Self = Self(3109);
    pub const CANCELLED: Self = Self(3110);
    pub const LOCK_NOT_OBTAINED: Self = Self(3111);
    pub const EXPIRED: Self = Self(3112);
    pub const LOST_TOO_OFTEN: Self = Self(3113);
    pub const SESSION_LOST: Self = Self(3114);
    pub const NO_OUTCOME_YET: Self = Self(3115);
    pub const NOT_FOUND: Self = Self(3150);
    pub const ALREADY_FINISHED: Self = Self(3151);
    pub const ARTIFACT_NOT_FOUND: Self = Self(3152);
    pub const OVER_STORAGE_QUOTA: Self = Self(3153);
    pub const INVALID_TOKEN: Self = Self(3201);
    pub const EXPIRED_TOKEN: Self = Self(3202);
    pub const FILESYSTEM_DENIED: Self = Self(3203);
    pub const NETWORK_DENIED: Self = Self(3204);
    pub const CREDENTIAL_DENIED: Self = Self(3205);
    pub const DOCUMENT_DENIED: Self = Self(3206);
    pub const NOT_ALLOWED: Self = Self(3209);
    pub const NOT_APPROVED: Self = Self(3210);
    pub const HOOK_DENIED: Self = Self(3211);
    pub const BREAKER_OPEN: Self = Self(3301);
    pub const RATE_LIMITED: Self = Self(3302);
    pub const UPSTREAM_TIMEOUT: Self = Self(3303);
    pub const CONNECTION_FAILED: Self = Self(3304);
    pub const CREDENTIAL_MISSING: Self = Self(3305);
    pub const CREDENTIAL_REFUSED: Self = Self(3307);
    pub const UPSTREAM_ERROR: Self = Self(3308);
    pub const SCHEMA_VIOLATION: Self = Self(3401);
    pub const TOO_LARGE: Self = Self(3404);
    pub const MALFORMED: Self = Self(3405);
    pub const ID_REUSED: Self = Self(3406);
    pub const DOCUMENT_NOT_FOUND: Self = Self(3501);
    pub const DOCUMENT_CHANGED: Self = Self(3502);
    pub const DOCUMENTS_UNAVAILABLE: Self = Self(3504);
    pub const CHECKPOINT_NOT_SAVED: Self = Self(3601);
    pub const RESTORE_FAILED: Self = Self(3602);
    pub const CHECKPOINT_NOT_FOUND: Self = Self(3603);
    pub const INVALID_WORKFLOW: Self = Self(3701);
    pub const STEP_FAILED: Self = Self(3702);
    pub const REPLAY_DIVERGED: Self = Self(3703);
    pub const UNAVAILABLE: Self = Self(3901);

    /// Whether a new call may succeed, provided that this one had no side effect.
    fn is_retryable(self) -> bool {
        matches!(
            self,
            Self::TIMEOUT
                | Self::TOO_MANY_CALLS
                | Self::LOCK_NOT_OBTAINED
                | Self::EXPIRED
                | Self::NO_OUTCOME_YET
                | Self::BREAKER_OPEN
                | Self::RATE_LIMITED
                | Self::UPSTREAM_TIMEOUT
                | Self::CONNECTION_FAILED
                | Self::DOCUMENTS_UNAVAILABLE
                | Self::CHECKPOINT_NOT_SAVED
                | Self::UNAVAILABLE
        )
    }

    /// The final status of a call that ends with this code.
    pub fn status(self) -> Status {
        match self {
            Self::TIMEOUT | Self::UPSTREAM_TIMEOUT => Status::Timeout,
            Self::CANCELLED => Status::Cancelled,
            Self(3200..=3299) => Status::PermissionDenied,
            Self(_) => Status::Error,
        }
    }

    /// Whether admission can return this code. The other codes arise only while a call waits or
    /// runs.
    pub fn is_refusal(self) -> bool {
        // The two ranges are the codes for denied permissions and for invalid requests.
        matches!(
            self,
            Self::TOOL_NOT_FOUND
                | Self::VERSION_NOT_FOUND
                | Self::TOOL_DISABLED
                | Self::TOOL_REMOVED
                | Self::VERSION_EXISTS
                | Self::INVALID_MANIFEST
                | Self::UPSTREAM_CHANGED
                | Self::NO_SANDBOX
                | Self::RESOURCE_LIMIT
                | Self::TOO_MANY_CALLS
                | Self::ARTIFACT_NOT_FOUND
                | Self::RATE_LIMITED
                | Self::CREDENTIAL_MISSING
                | Self::CHECKPOINT_NOT_FOUND
                | Self::INVALID_WORKFLOW
                | Self::UNAVAILABLE
                | Self(3200..=3209 | 3400..=3499)
        )
    }

    /// The HTTP status of a request that is refused with this code.
    pub fn http_status(self) -> u16 {
        match self {
            Self::INVALID_TOKEN | Self::EXPIRED_TOKEN => 401,
            Self(3200..=3299) | Self::CREDENTIAL_MISSING => 403,
            Self::TOOL_NOT_FOUND
            | Self::VERSION_NOT_FOUND
            | Self::NOT_FOUND
            | Self::ARTIFACT_NOT_FOUND => 404,
            Self::TOOL_DISABLED
            | Self::VERSION_EXISTS
            | Self::ALREADY_FINISHED
            | Self::ID_REUSED => 409,
            Self::UPSTREAM_CHANGED => 409,
            Self::CHECKPOINT_NOT_FOUND => 404,
            Self::INVALID_WORKFLOW => 422,
            Self::TOOL_REMOVED => 410,
            Self::TOO_LARGE | Self::OVER_STORAGE_QUOTA => 413,
            Self::SCHEMA_VIOLATION
            | Self::INVALID_MANIFEST
            | Self::RESOURCE_LIMIT
            | Self::NO_SANDBOX => 422,
            Self::TOO_MANY_CALLS | Self::RATE_LIMITED => 429,
            Self::CONNECTION_FAILED | Self::CREDENTIAL_REFUSED | Self::UPSTREAM_ERROR => 502,
            Self::UNAVAILABLE | Self::SEARCH_FAILED => 503,
            Self(_) => 400,
        }
    }
}

impl fmt::Display for Code {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "E{}", self.0)
    }
}

impl From<Code> for String {
    fn from(code: Code) -> Self {
        code.to_string()
    }
}

impl TryFrom<String> for Code {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.strip_prefix('E')
            .and_then(|digits| digits.parse().ok())
            .map(Self)
            .ok_or("expected a code such as E3001")
    }
}

impl JsonSchema for Code {
    fn schema_name() -> Cow<'static, str> {
        "Code".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "pattern": "^E[0-9]{4}$"})
    }
}

/// Why a call or a request failed. The message is written so that a model can correct its call from
/// it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema, thiserror::Error)]
#[error("{code}: {message}")]
pub struct CallError {
    pub code: Code,
    pub message: String,
    /// The caller may send the call again under a new id. Never set where a side effect may have
    /// happened.
    pub retryable: bool,
    #[serde(default)]
    pub details: Box<Map<String, Value>>,
}

impl CallError {
    pub fn new(code: Code, message: impl AsRef<str>) -> Self {
        let message = excerpt(message.as_ref(), MAX_MESSAGE_BYTES).into_owned();
        Self {
            code,
            message,
            retryable: code.is_retryable(),
            details: Box::default(),
        }
    }

    /// Builds an error that names the field at fault. `problem` completes a sentence that starts
    /// with the field's name.
    pub fn for_field(code: Code, field: &str, problem: impl fmt::Display) -> Self {
        let field = excerpt(field, 256);
        Self::new(code, format!("`{field}` {problem}")).with_detail("field", field.as_ref())
    }

    pub fn unavailable(service: &str) -> Self {
        Self::new(
            Code::UNAVAILABLE,
            format!("{service} is unavailable; send the same request again shortly"),
        )
        .with_detail("service", service)
    }

    pub fn with_detail(mut self, detail: &str, value: impl Into<Value>) -> Self {
        self.details.insert(detail.to_owned(), value.into());
        self
    }

    pub fn retry_after(&self) -> Option<std::time::Duration> {
        self.details
            .get("retry_after_ms")?
            .as_u64()
            .map(std::time::Duration::from_millis)
    }

    /// Marks the error of an unrepeatable tool that was started, so that the caller does not simply
    /// retry.
    pub fn mark_may_have_acted(mut self) -> Self {
        self.retryable = false;
        self.with_detail("may_have_acted", true)
    }
}

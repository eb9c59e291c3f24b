//! The accepted names of each request field, and how to recognise an unknown name that was meant
//! for one.

/// A longer name is never treated as a misspelling.
const MAX_NAME_BYTES: usize = 64;
/// A name with at least this many letters is still recognised with two typos in it.
const MIN_LETTERS_FOR_TWO_TYPOS: usize = 10;

pub(super) struct Field {
    /// The accepted names, with the canonical one first.
    pub spellings: &'static [&'static str],
    /// What other APIs call this field. These names are recognised in order to refuse them
    /// helpfully.
    synonyms: &'static [&'static str],
    /// An unknown name in the same object that contains this text was probably meant for this
    /// field.
    stem: Option<&'static str>,
}

impl Field {
    const fn new(spellings: &'static [&'static str]) -> Self {
        Self {
            spellings,
            synonyms: &[],
            stem: None,
        }
    }

    const fn with_synonyms(self, synonyms: &'static [&'static str]) -> Self {
        Self { synonyms, ..self }
    }

    const fn with_stem(self, stem: &'static str) -> Self {
        Self {
            stem: Some(stem),
            ..self
        }
    }

    pub fn name(&self) -> &'static str {
        self.spellings[0]
    }

    pub fn resembles(&self, typed: &str) -> bool {
        is_misspelling(typed, self.name())
            || self
                .spellings
                .iter()
                .chain(self.synonyms)
                .any(|other| normalize(other) == normalize(typed))
    }

    pub fn shares_stem(&self, typed: &str) -> bool {
        self.stem
            .is_some_and(|stem| normalize(typed).contains(stem))
    }
}

/// The field of an envelope that holds the request.
pub(super) const DATA: Field = Field::new(&["data"]);

pub(super) const INVOCATION_ID: Field =
    Field::new(&["invocation_id", "invocationId", "requestId", "request_id"]);
pub(super) const TOOL_ID: Field = Field::new(&["tool_id", "toolId"]);
pub(super) const TOOL_VERSION: Field = Field::new(&["tool_version", "toolVersion"]);
pub(super) const PARAMETERS: Field = Field::new(&["parameters"]).with_synonyms(&[
    "arguments",
    "argument",
    "args",
    "kwargs",
    "params",
    "param",
    "input",
    "inputs",
    "payload",
    "body",
    "data",
    "tool_arguments",
    "tool_args",
    "tool_input",
    "tool_parameters",
    "tool_params",
]);
pub(super) const RUN_AT: Field =
    Field::new(&["run_at", "runAt"]).with_synonyms(&["execute_at", "schedule_at", "not_before"]);
pub(super) const AGENT_CONTEXT: Field =
    Field::new(&["agent_context", "agentContext"]).with_synonyms(&["agent_ctx"]);
pub(super) const RESOURCE_LIMITS: Field =
    Field::new(&["resource_limits", "resourceLimits"]).with_synonyms(&["limits"]);
pub(super) const PERMISSIONS: Field = Field::new(&["permissions"]);
pub(super) const IDEMPOTENCY_KEY: Field =
    Field::new(&["idempotency_key", "idempotencyKey"]).with_stem("idempoten");
pub(super) const PRIORITY: Field = Field::new(&["priority"]);
pub(super) const EXPIRES_IN_SECONDS: Field =
    Field::new(&["expires_in_seconds", "expiresInSeconds"]).with_stem("expiresin");
pub(super) const INTENT: Field = Field::new(&["intent"]);
pub(super) const TOOL_CONTEXT: Field = Field::new(&["tool_context", "toolContext"]);
pub(super) const DOCUMENT_CONTEXT: Field = Field::new(&["document_context", "documentContext"]);
pub(super) const RESUME_FROM: Field =
    Field::new(&["resume_from", "resumeFrom"]).with_synonyms(&["resume"]);
pub(super) const METADATA: Field = Field::new(&["metadata"]);
pub(super) const REQUEST_FIELDS: &[Field] = &[
    INVOCATION_ID,
    TOOL_ID,
    TOOL_VERSION,
    PARAMETERS,
    AGENT_CONTEXT,
    RESOURCE_LIMITS,
    PERMISSIONS,
    IDEMPOTENCY_KEY,
    PRIORITY,
    EXPIRES_IN_SECONDS,
    RUN_AT,
    INTENT,
    TOOL_CONTEXT,
    DOCUMENT_CONTEXT,
    RESUME_FROM,
    METADATA,
];
/// The fields that change what a call does, and that have no other meaning in an envelope or an
/// agent context. Finding one there is an error.
pub(super) const REQUEST_ONLY_FIELDS: &[Field] = &[
    TOOL_VERSION,
    IDEMPOTENCY_KEY,
    Field::new(RUN_AT.spellings),
    Field::new(PARAMETERS.spellings),
    Field::new(RESOURCE_LIMITS.spellings),
];

pub(super) const TENANT_ID: Field =
    Field::new(&["tenant_id", "tenantId"]).with_synonyms(&["tenant"]);
pub(super) const AGENT_DID: Field = Field::new(&["agent_did", "agentDid", "agentId", "agent_id"]);
pub(super) const SESSION_ID: Field =
    Field::new(&["session_id", "sessionId"]).with_synonyms(&["session"]);
pub(super) const PROJECT_ID: Field =
    Field::new(&["project_id", "projectId"]).with_synonyms(&["project"]);
pub(super) const USER_ID: Field = Field::new(&["user_id", "userId"]).with_synonyms(&["user"]);
pub(super) const CAPABILITY_TOKEN: Field = Field::new(&["capability_token", "capabilityToken"]);
pub(super) const AGENT_FIELDS: &[Field] = &[
    TENANT_ID,
    AGENT_DID,
    SESSION_ID,
    PROJECT_ID,
    USER_ID,
    CAPABILITY_TOKEN,
];

pub(super) const TIMEOUT_SECONDS: Field = Field::new(&["timeout_seconds", "timeoutSeconds"])
    .with_synonyms(&["timeout", "timeout_ms"])
    .with_stem("timeout");
pub(super) const MEMORY_MB: Field = Field::new(&["memory_mb", "memoryMb"]).with_stem("mem");
pub(super) const CPU_MILLICORES: Field =
    Field::new(&["cpu_millicores", "cpuMillicores"]).with_stem("cpu");
pub(super) const PROCESSES: Field = Field::new(&["processes"]).with_stem("proc");
pub(super) const SCRATCH_MB: Field = Field::new(&["scratch_mb", "scratchMb"]).with_stem("scratch");
pub(super) const LIMIT_FIELDS: &[Field] = &[
    TIMEOUT_SECONDS,
    MEMORY_MB,
    CPU_MILLICORES,
    PROCESSES,
    SCRATCH_MB,
];

pub(super) const FILESYSTEM: Field = Field::new(&["filesystem"]).with_stem("file");
pub(super) const NETWORK: Field = Field::new(&["network"]).with_stem("net");
pub(super) const PERMISSION_FIELDS: &[Field] = &[FILESYSTEM, NETWORK];
pub(super) const MOUNT_FIELDS: &[Field] = &[Field::new(&["path"]), Field::new(&["mode"])];
pub(super) const HOST_FIELDS: &[Field] = &[Field::new(&["host"]), Field::new(&["port"])];

pub(super) const DOCUMENT_REFS: Field =
    Field::new(&["document_refs", "documentRefs", "refs"]).with_stem("doc");
pub(super) const DOCUMENT_FIELDS: &[Field] = &[
    DOCUMENT_REFS,
    Field::new(&["query"]),
    Field::new(&["version_pinning", "versionPinning"]).with_stem("pinning"),
];
pub(super) const RESUME_FIELDS: &[Field] = &[Field::new(&["invocation_id"]), Field::new(&["name"])];

/// Whether `typed` differs from `name` only by case, separators and a typo.
///
/// The test is strict, because a match gets the request refused: `event_id` must not match
/// `agent_id`, nor `product_id` match `project_id`.
pub fn is_misspelling(typed: &str, name: &str) -> bool {
    if typed.len() > MAX_NAME_BYTES {
        return false;
    }
    let typed = normalize(typed);
    let name = normalize(name);
    let starts_alike = typed.bytes().next() == name.bytes().next();
    let max_typos = if name.len() >= MIN_LETTERS_FOR_TWO_TYPOS && starts_alike {
        2
    } else {
        1
    };
    typed.len().abs_diff(name.len()) <= max_typos
        && strsim::osa_distance(&typed, &name) <= max_typos
}

/// Lowercases a name and drops its separators.
fn normalize(name: &str) -> String {
    name.chars()
        .filter(|letter| letter.is_alphanumeric())
        .flat_map(char::to_lowercase)
        .collect()
}

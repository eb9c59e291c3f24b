//! Reads requests in every form that publishers use. An error names the field and never quotes its
//! value, which could be a key.

use chrono::{DateTime, TimeDelta, Utc};
use serde_json::value::RawValue;

use super::fields::Fields;
use super::names::{self, Field};
use super::{AgentContext, Cancel, Malformed, Request, ResourceLimits, is_invocation_id};
use crate::bridge::{DocumentContext, ResumeFrom};
use crate::limits::{MAX_ID_BYTES, MAX_INTENT_BYTES, MAX_TOKEN_BYTES};
use crate::resources::{MAX_PERMISSIONS, Scope};
use crate::{CallError, Code, check_id, excerpt};

const MAX_EXPIRY_SECONDS: f64 = 366.0 * 86_400.0;
const MAX_DAYS_AHEAD: i64 = 366;

impl Request {
    pub fn read(body: &[u8]) -> Result<Self, Malformed> {
        read_message(body, |fields, invocation_id| {
            let tool_id = fields.id(&names::TOOL_ID)?;
            let tool_id =
                tool_id.ok_or_else(|| malformed("tool_id", "is required: name the tool to run"))?;
            let request = Self {
                invocation_id,
                tool_id,
                tool_version: fields.id(&names::TOOL_VERSION)?,
                parameters: fields.json(&names::PARAMETERS)?,
                agent_context: read_agent_context(fields)?,
                resource_limits: read_resource_limits(fields)?,
                permissions: read_permissions(fields)?,
                idempotency_key: fields.id(&names::IDEMPOTENCY_KEY)?,
                priority: fields
                    .whole_number(&names::PRIORITY, 10)?
                    .map(|priority| priority as u8),
                expires_in_seconds: fields
                    .positive_number(&names::EXPIRES_IN_SECONDS)?
                    .map(|seconds| seconds.min(MAX_EXPIRY_SECONDS)),
                run_at: read_run_at(fields)?,
                intent: fields
                    .text(&names::INTENT)?
                    .map(|intent| excerpt(&intent, MAX_INTENT_BYTES).into_owned()),
                tool_context: fields.json(&names::TOOL_CONTEXT)?,
                document_context: read_document_context(fields)?,
                resume_from: fields
                    .raw(&names::RESUME_FROM)?
                    .map(read_resume_from)
                    .transpose()?,
                metadata: fields.json(&names::METADATA)?,
            };
            check_unknown_names(fields)?;
            Ok(request)
        })
    }

    /// Applies one value of the HTTP header `Idempotency-Key`, which may be in double quotes.
    pub fn apply_idempotency_header(&mut self, value: &[u8]) -> Result<(), CallError> {
        const HEADER: &str = "Idempotency-Key";
        let text = str::from_utf8(value)
            .map_err(|_| malformed(HEADER, "must be UTF-8"))?
            .trim();
        let key = serde_json::from_str::<String>(text).unwrap_or_else(|_| text.to_owned());
        check_id(HEADER, Some(&key))?;
        if *self.idempotency_key.get_or_insert_with(|| key.clone()) != key {
            return Err(malformed(
                "idempotency_key",
                "differs from the header `Idempotency-Key`: give it once",
            ));
        }
        Ok(())
    }
}

impl Cancel {
    pub fn read(body: &[u8]) -> Result<Self, Malformed> {
        read_message(body, |fields, invocation_id| {
            let invocation_id = invocation_id.ok_or_else(|| {
                malformed("invocation_id", "is required: name the call to cancel")
            })?;
            let agent_context = read_agent_context(fields)?;
            fields
                .unknown_names(&[names::REQUEST_FIELDS])
                .check_misspelt(&[names::AGENT_CONTEXT], &[fields])?;
            Ok(Self {
                invocation_id,
                agent_context,
            })
        })
    }
}

/// Reads a message's invocation id, and then the rest with `read`, so that a refusal can carry the
/// id.
fn read_message<T>(
    body: &[u8],
    read: impl FnOnce(&Fields, Option<String>) -> Result<T, CallError>,
) -> Result<T, Malformed> {
    let nameless = |error| Malformed {
        invocation_id: None,
        error,
    };
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    let outer = Fields::read(body).map_err(nameless)?;
    let enveloped = unwrap_envelope(&outer).map_err(nameless)?;
    let fields = enveloped.as_ref().unwrap_or(&outer);
    let invocation_id = fields.text(&names::INVOCATION_ID).map_err(nameless)?;
    if invocation_id
        .as_deref()
        .is_some_and(|id| !is_invocation_id(id))
    {
        return Err(nameless(malformed(
            "invocation_id",
            "must be 1 to 128 characters with no control character",
        )));
    }
    let read = read(fields, invocation_id.clone()).and_then(|message| match enveloped {
        Some(_) => check_envelope(&outer).map(|()| message),
        None => Ok(message),
    });
    read.map_err(|error| Malformed {
        invocation_id,
        error,
    })
}

/// Returns the request's own fields if they are wrapped in an envelope, such as a CloudEvent.
fn unwrap_envelope<'a>(outer: &Fields<'a>) -> Result<Option<Fields<'a>>, CallError> {
    let is_envelope = (outer.has("type") || outer.has("specversion"))
        && !names::TOOL_ID.spellings.iter().any(|name| outer.has(name));
    if !is_envelope {
        return Ok(None);
    }
    let read = |raw| {
        Fields::nested(raw, String::new())?.ok_or_else(|| malformed("data", "must be an object"))
    };
    outer.raw(&names::DATA)?.map(read).transpose()
}

/// Refuses request fields that were put on the envelope, since nothing outside `data` is read.
fn check_envelope(outer: &Fields) -> Result<(), CallError> {
    let data = outer.object(&names::DATA)?;
    outer
        .unknown_names(&[])
        .check_misplaced(names::REQUEST_ONLY_FIELDS, &data)
}

/// Refuses a top-level name that was probably meant for a known field at any level. Names inside
/// nested objects are checked as those are read.
fn check_unknown_names(top: &Fields) -> Result<(), CallError> {
    let unknown = top.unknown_names(&[names::REQUEST_FIELDS, names::AGENT_FIELDS]);
    unknown.check_misspelt(names::REQUEST_FIELDS, &[top])?;
    unknown.check_version(&names::TOOL_VERSION)?;
    unknown.check_misplaced(names::LIMIT_FIELDS, &top.object(&names::RESOURCE_LIMITS)?)?;
    unknown.check_misplaced(names::PERMISSION_FIELDS, &top.object(&names::PERMISSIONS)?)?;
    unknown.check_misplaced(
        &[names::DOCUMENT_REFS],
        &top.object(&names::DOCUMENT_CONTEXT)?,
    )
}

fn read_agent_context(top: &Fields) -> Result<AgentContext, CallError> {
    let nested = top.object(&names::AGENT_CONTEXT)?;
    let homes = [top, &nested];
    top.unknown_names(&[names::REQUEST_FIELDS, names::AGENT_FIELDS])
        .check_misspelt(names::AGENT_FIELDS, &homes)?;
    let unknown = nested.unknown_names(&[names::AGENT_FIELDS]);
    unknown.check_misspelt(names::AGENT_FIELDS, &homes)?;
    unknown.check_misplaced(names::REQUEST_ONLY_FIELDS, top)?;

    let either = |field: &Field, bytes: usize| match (
        nested.bounded_text(field, bytes)?,
        top.bounded_text(field, bytes)?,
    ) {
        (Some(inner), Some(outer)) if inner != outer => Err(malformed(
            field.name(),
            "differs between `agent_context` and the top level: give it once",
        )),
        (inner, outer) => Ok(inner.or(outer)),
    };
    Ok(AgentContext {
        tenant_id: either(&names::TENANT_ID, MAX_ID_BYTES)?,
        agent_did: either(&names::AGENT_DID, MAX_ID_BYTES)?,
        session_id: either(&names::SESSION_ID, MAX_ID_BYTES)?,
        project_id: either(&names::PROJECT_ID, MAX_ID_BYTES)?,
        user_id: either(&names::USER_ID, MAX_ID_BYTES)?,
        capability_token: either(&names::CAPABILITY_TOKEN, MAX_TOKEN_BYTES)?.map(Into::into),
    })
}

fn read_run_at(top: &Fields) -> Result<Option<DateTime<Utc>>, CallError> {
    let Some(text) = top.text(&names::RUN_AT)? else {
        return Ok(None);
    };
    let shape = "must be an RFC 3339 time with its offset, such as 2030-05-01T09:00:00+02:00";
    let run_at = DateTime::parse_from_rfc3339(&text).map_err(|_| malformed("run_at", shape))?;
    if run_at > Utc::now() + TimeDelta::days(MAX_DAYS_AHEAD) {
        let problem = format!("may be at most {MAX_DAYS_AHEAD} days ahead");
        return Err(malformed("run_at", &problem));
    }
    Ok(Some(run_at.to_utc()))
}

fn read_resource_limits(top: &Fields) -> Result<Option<ResourceLimits>, CallError> {
    if top.raw(&names::RESOURCE_LIMITS)?.is_none() {
        return Ok(None);
    }
    let fields = top.object(&names::RESOURCE_LIMITS)?;
    fields.check_spelling(names::LIMIT_FIELDS)?;
    Ok(Some(ResourceLimits {
        timeout_seconds: fields.positive_number(&names::TIMEOUT_SECONDS)?,
        memory_mb: fields.whole_number(&names::MEMORY_MB, u32::MAX)?,
        cpu_millicores: fields.whole_number(&names::CPU_MILLICORES, u32::MAX)?,
        processes: fields.whole_number(&names::PROCESSES, u32::MAX)?,
        scratch_mb: fields.whole_number(&names::SCRATCH_MB, u32::MAX)?,
    }))
}

/// Refuses any unknown field, since ignoring it would give the call wider permissions than its
/// caller meant.
fn read_permissions(top: &Fields) -> Result<Option<Scope>, CallError> {
    let Some(raw) = top.raw(&names::PERMISSIONS)? else {
        return Ok(None);
    };
    let shape = concat!(
        r#"must look like {"filesystem": [{"path": "/data", "mode": "ro"}], "#,
        r#""network": [{"host": "example.com", "port": 443}]}"#,
    );
    let fields = Fields::nested(raw, "permissions".to_owned())?
        .ok_or_else(|| malformed("permissions", shape))?;
    fields.check_spelling(names::PERMISSION_FIELDS)?;
    check_entries(&fields, &names::FILESYSTEM, names::MOUNT_FIELDS)?;
    check_entries(&fields, &names::NETWORK, names::HOST_FIELDS)?;
    let scope: Scope =
        serde_json::from_str(raw.get()).map_err(|_| malformed("permissions", shape))?;
    scope.check(Code::MALFORMED)?;
    Ok(Some(scope))
}

/// Checks the spelling of the names in each object of a list. The caller checks that it is a list
/// of objects.
fn check_entries(parent: &Fields, list: &Field, own: &[Field]) -> Result<(), CallError> {
    let entries = parent
        .raw(list)?
        .and_then(|raw| serde_json::from_str::<Vec<&RawValue>>(raw.get()).ok());
    for entry in entries.into_iter().flatten().take(MAX_PERMISSIONS) {
        if let Some(fields) = Fields::nested(entry, parent.path_of(list.name()))? {
            fields.check_spelling(own)?;
        }
    }
    Ok(())
}

fn read_document_context(top: &Fields) -> Result<Option<DocumentContext>, CallError> {
    let Some(raw) = top.raw(&names::DOCUMENT_CONTEXT)? else {
        return Ok(None);
    };
    let shape =
        r#"must look like {"document_refs": ["a.md"], "query": "words", "version_pinning": true}"#;
    let wrong = || malformed("document_context", shape);
    Fields::nested(raw, "document_context".to_owned())?
        .ok_or_else(wrong)?
        .check_spelling(names::DOCUMENT_FIELDS)?;
    let context: DocumentContext = serde_json::from_str(raw.get()).map_err(|_| wrong())?;
    context.check()?;
    Ok(Some(context).filter(|context| !context.is_empty()))
}

fn read_resume_from(raw: &RawValue) -> Result<ResumeFrom, CallError> {
    if let Some(fields) = Fields::nested(raw, "resume_from".to_owned())? {
        fields.check_spelling(names::RESUME_FIELDS)?;
    }
    let bare = serde_json::from_str(raw.get()).map(|invocation_id| ResumeFrom {
        invocation_id,
        name: None,
    });
    let read = bare.or_else(|_| serde_json::from_str(raw.get())).ok();
    let shape = r#"must be an earlier call's id, or {"invocation_id": ID, "name": NAME}"#;
    read.filter(|from| is_invocation_id(&from.invocation_id))
        .ok_or_else(|| malformed("resume_from", shape))
}

fn malformed(field: &str, problem: &str) -> CallError {
    CallError::for_field(Code::MALFORMED, field, problem)
}

#[cfg(test)]
mod tests;

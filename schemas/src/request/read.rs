//! Reads requests in every form that publishers use. An error names the field and never quotes its
//! value, which could be a key.

use serde_json::value::RawValue;

use super::fields::Fields;
use super::names::{self, Field};
use super::{AgentContext, Cancel, Malformed, Request, ResourceLimits, is_invocation_id};
use crate::bridge::{DocumentContext, ResumeFrom};
use crate::limits::{MAX_ID_BYTES, MAX_INTENT_BYTES, MAX_TOKEN_BYTES};
use crate::resources::{MAX_PERMISSIONS, Scope};
use crate::{CallError, Code, check_id, excerpt};

const MAX_EXPIRY_SECONDS: f64 = 366.0 * 86_400.0;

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
    let shape = r#"must look like {"filesystem": [{"path": "/data", "mode": "ro"}], "network": [{"host": "example.com", "port": 443}]}"#;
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
mod tests {
    use proptest::prelude::*;
    use serde_json::json;

    use super::*;
    use crate::testing::any_tree;

    fn read(body: &serde_json::Value) -> Result<Request, Malformed> {
        Request::read(body.to_string().as_bytes())
    }

    #[test]
    fn every_form_reads_as_the_same_request() {
        let plain = json!({"invocation_id": "7", "tool_id": "echo", "parameters": {"a": 1.5},
            "agent_context": {"tenant_id": "acme", "agent_did": "a", "user_id": "9", "project_id": "p"}});
        let camel = json!({"requestId": 7, "toolId": "echo", "parameters": {"a": 1.5}, "extra": [1],
            "tenantId": "acme", "agentId": "a", "userId": 9, "projectId": "p", "priority": null});
        let event = json!({"specversion": "1.0", "id": "envelope", "type": "tool.execute.request", "data": camel});
        let expected: Request = serde_json::from_str(&plain.to_string()).unwrap();
        for form in [&plain, &camel, &event, &json!({"type": "x", "data": plain})] {
            assert_eq!(read(form).unwrap(), expected, "{form}");
        }
    }

    #[test]
    fn a_refusal_names_its_field_and_keeps_the_id() {
        for (extra, field) in [
            (json!({"tool_id": null}), "tool_id"),
            (json!({"toolId": "other"}), "tool_id"),
            (json!({"priority": 11}), "priority"),
            (json!({"expires_in_seconds": -1}), "expires_in_seconds"),
            (json!({"agent_context": "canary"}), "agent_context"),
            (
                json!({"agent_context": {"agent_did": "a\u{0}"}}),
                "agent_context.agent_did",
            ),
            (
                json!({"agent_context": {"tenant_id": "a"}, "tenantId": "b"}),
                "tenant_id",
            ),
            (
                json!({"resource_limits": {"memory_mb": 0.5}}),
                "resource_limits.memory_mb",
            ),
        ] {
            let mut body = json!({"invocation_id": "x", "tool_id": "echo"});
            body.as_object_mut()
                .unwrap()
                .extend(extra.as_object().unwrap().clone());
            let refusal = read(&body).unwrap_err();
            assert_eq!(
                (refusal.error.code, &refusal.error.details["field"]),
                (Code::MALFORMED, &json!(field))
            );
            assert_eq!(refusal.invocation_id.as_deref(), Some("x"));
            assert!(!refusal.error.message.contains("canary"));
        }
    }

    /// Builds a request for `echo` with the fields of `more` added.
    fn echo_request_with(more: &serde_json::Value) -> serde_json::Value {
        let mut body = json!({"invocation_id": "x", "tool_id": "echo"});
        body.as_object_mut()
            .unwrap()
            .extend(more.as_object().unwrap().clone());
        body
    }

    #[test]
    fn a_name_that_was_meant_for_one_of_ours_is_refused_with_that_one() {
        for (more, meant) in [
            (json!({"arguments": {"a": 1}}), "parameters"),
            (json!({"arguments": "{}", "parameters": {}}), "parameters"),
            (json!({"toolInput": {"a": 1}}), "parameters"),
            (json!({"paramaters": {"a": 1}}), "parameters"),
            (json!({"idempotency_kye": "canary"}), "idempotency_key"),
            (json!({"X-Idempotency-Key": "canary"}), "idempotency_key"),
            (json!({"version": "1.2.0"}), "tool_version"),
            (json!({"version": "^1"}), "tool_version"),
            (json!({"expires_in": 5}), "expires_in_seconds"),
            (
                json!({"agent_contxt": {"project_id": "p"}}),
                "agent_context",
            ),
            (json!({"ProjectID": "p"}), "project_id"),
            (
                json!({"agent_context": {"project": "p"}}),
                "agent_context.project_id",
            ),
            (
                json!({"agent_context": {"usre_id": "u"}}),
                "agent_context.user_id",
            ),
            (
                json!({"agent_context": {"idempotency_key": "canary"}}),
                "idempotency_key",
            ),
            (json!({"limits": {"memory_mb": 1}}), "resource_limits"),
            (
                json!({"timeout_seconds": 1}),
                "resource_limits.timeout_seconds",
            ),
            (
                json!({"resource_limits": {"timeout_ms": 1}}),
                "resource_limits.timeout_seconds",
            ),
            (
                json!({"resource_limits": {"max_memory": 1}}),
                "resource_limits.memory_mb",
            ),
            (json!({"permission": {"network": []}}), "permissions"),
            (json!({"network": []}), "permissions.network"),
            (
                json!({"permissions": {"netwrok": []}}),
                "permissions.network",
            ),
            (
                json!({"permissions": {"network": [{"host": "a.test", "prot": 1}]}}),
                "permissions.network.port",
            ),
            (
                json!({"document_context": {"documents": ["a"]}}),
                "document_context.document_refs",
            ),
            (
                json!({"document_context": {"refs": ["a"], "versionPining": false}}),
                "document_context.version_pinning",
            ),
            (
                json!({"resume_from": {"invocation_id": "a", "nmae": "b"}}),
                "resume_from.name",
            ),
        ] {
            let Malformed {
                invocation_id,
                error,
            } = read(&echo_request_with(&more)).unwrap_err();
            assert_eq!(
                (error.code, &error.details["field"]),
                (Code::MALFORMED, &json!(meant)),
                "{more}"
            );
            assert_eq!(invocation_id.as_deref(), Some("x"));
            assert!(!error.message.contains("canary"));
        }
        let outside = json!({"type": "t", "idempotency_key": "k", "data": {"tool_id": "echo"}});
        assert_eq!(
            read(&outside).unwrap_err().error.details["field"],
            "data.idempotency_key"
        );
        let cancel =
            Cancel::read(br#"{"invocation_id": "x", "agent_context": {"agnet_did": "a"}}"#);
        assert_eq!(
            cancel.unwrap_err().error.details["field"],
            "agent_context.agent_did"
        );
    }

    #[test]
    fn a_name_unlike_ours_or_beside_the_right_one_is_ignored() {
        let own =
            json!({"parameters": {"a": 1}, "user_id": "u", "resource_limits": {"processes": 9}});
        let mut body = echo_request_with(&own);
        let foreign = "id type source timestamp trace_id event_id parent_id product_id section_id client_id pool_id \
            correlation_id content context memory schema_version version agent user input";
        for name in foreign.split_whitespace() {
            body[name] = "1.0".into();
        }
        body["idempotency_kye"] = json!(null);
        body["agent_context"] =
            json!({"request_id": "r", "role": "clerk", "permissions": ["read"]});
        body["resource_limits"]["gpus"] = 1.into();
        assert_eq!(
            read(&body).unwrap(),
            read(&echo_request_with(&own)).unwrap()
        );
    }

    #[test]
    fn a_field_that_is_given_twice_is_refused() {
        for (body, field) in [
            (
                r#"{"tool_id": "echo", "parameters": {"a": 1}, "parameters": {}}"#,
                "parameters",
            ),
            (
                r#"{"tool_id": "echo", "agentContext": {"userId": "a", "userId": "b"}}"#,
                "agent_context.userId",
            ),
        ] {
            assert_eq!(
                Request::read(body.as_bytes()).unwrap_err().error.details["field"],
                field
            );
        }
    }

    #[test]
    fn the_header_gives_the_idempotency_key_unless_it_contradicts_the_body() {
        let mut request = Request::default();
        for same in [r#""k 1""#, "k 1"] {
            request.apply_idempotency_header(same.as_bytes()).unwrap();
            assert_eq!(request.idempotency_key.as_deref(), Some("k 1"));
        }
        assert!(request.apply_idempotency_header(b"k 2").is_err());
        assert!(Request::default().apply_idempotency_header(b"").is_err());
    }

    proptest! {
        #![proptest_config(crate::testing::seeded_config(500))]

        #[test]
        fn no_single_slip_drops_a_field(
            name in prop::sample::select(Vec::from_iter(names::REQUEST_FIELDS.iter().chain(names::AGENT_FIELDS).map(Field::name))),
            place in any::<prop::sample::Index>(),
            slip in 0..4,
        ) {
            let mut typed: Vec<char> = name.chars().collect();
            let at = place.index(typed.len() - 1);
            match slip {
                0 => typed.swap(at, at + 1),
                1 => drop(typed.remove(at)),
                2 => typed.insert(at, 'q'),
                _ => typed[at] = 'q',
            }
            let typed = String::from_iter(typed);
            let is_ours = names::REQUEST_FIELDS.iter().chain(names::AGENT_FIELDS).any(|field| field.spellings.contains(&&*typed));
            prop_assume!(!is_ours && name != "tool_id");
            let refusal = read(&json!({"tool_id": "echo", typed: "1"})).unwrap_err();
            prop_assert_eq!(&refusal.error.details["field"], name);
        }

        #[test]
        fn any_value_in_any_field_is_read_or_refused(
            field in prop::sample::select(&["invocation_id", "toolId", "parameters", "agent_context", "priority",
                "resource_limits", "expires_in_seconds", "intent", "tenantId", "data", "metadata"][..]),
            value in any_tree(),
            cut in 0..200usize,
        ) {
            let body = format!(r#"{{"tool_id":"echo","{field}":{}}}"#, value.to_json().as_str());
            match Request::read(body.as_bytes()) {
                Ok(request) => prop_assert_eq!(Request::read(&crate::json::to_bytes(&request)).unwrap(), request),
                Err(refusal) => prop_assert_eq!(refusal.error.code, Code::MALFORMED),
            }
            prop_assert!(Request::read(&body.as_bytes()[..cut.min(body.len() - 1)]).is_err());
        }
    }
}

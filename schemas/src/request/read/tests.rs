use proptest::prelude::*;
use serde_json::json;

use super::*;
use crate::testing::any_tree;

fn read(body: &serde_json::Value) -> Result<Request, Malformed> {
    Request::read(body.to_string().as_bytes())
}

#[test]
fn every_form_reads_as_the_same_request() {
    let plain = json!({
        "invocation_id": "7",
        "tool_id": "echo",
        "parameters": {"a": 1.5},
        "agent_context": {
            "tenant_id": "acme",
            "agent_did": "a",
            "user_id": "9",
            "project_id": "p",
        },
    });
    let camel = json!({"requestId": 7, "toolId": "echo", "parameters": {"a": 1.5}, "extra": [1],
        "tenantId": "acme", "agentId": "a", "userId": 9, "projectId": "p", "priority": null});
    let event = json!({
        "specversion": "1.0",
        "id": "envelope",
        "type": "tool.execute.request",
        "data": camel,
    });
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
    let cancel = Cancel::read(br#"{"invocation_id": "x", "agent_context": {"agnet_did": "a"}}"#);
    assert_eq!(
        cancel.unwrap_err().error.details["field"],
        "agent_context.agent_did"
    );
}

#[test]
fn a_name_unlike_ours_or_beside_the_right_one_is_ignored() {
    let own = json!({"parameters": {"a": 1}, "user_id": "u", "resource_limits": {"processes": 9}});
    let mut body = echo_request_with(&own);
    let foreign = "id type source timestamp trace_id event_id parent_id product_id section_id \
        client_id pool_id correlation_id content context memory schema_version version agent \
        user input";
    for name in foreign.split_whitespace() {
        body[name] = "1.0".into();
    }
    body["idempotency_kye"] = json!(null);
    body["agent_context"] = json!({"request_id": "r", "role": "clerk", "permissions": ["read"]});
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

fn top_level_fields() -> impl Iterator<Item = &'static Field> {
    names::REQUEST_FIELDS.iter().chain(names::AGENT_FIELDS)
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(500))]

    #[test]
    fn no_single_typo_drops_a_field(
        name in prop::sample::select(Vec::from_iter(top_level_fields().map(Field::name))),
        place in any::<prop::sample::Index>(),
        typo in 0..4,
    ) {
        let mut typed: Vec<char> = name.chars().collect();
        let at = place.index(typed.len() - 1);
        match typo {
            0 => typed.swap(at, at + 1),
            1 => drop(typed.remove(at)),
            2 => typed.insert(at, 'q'),
            _ => typed[at] = 'q',
        }
        let typed = String::from_iter(typed);
        let is_ours = top_level_fields().any(|field| field.spellings.contains(&&*typed));
        prop_assume!(!is_ours && name != "tool_id");
        let refusal = read(&json!({"tool_id": "echo", typed: "1"})).unwrap_err();
        prop_assert_eq!(&refusal.error.details["field"], name);
    }

    #[test]
    fn any_value_in_any_field_is_read_or_refused(
        field in prop::sample::select(&[
            "invocation_id", "toolId", "parameters", "agent_context", "priority",
            "resource_limits", "expires_in_seconds", "intent", "tenantId", "data", "metadata",
        ][..]),
        value in any_tree(),
        cut in 0..200usize,
    ) {
        let body = format!(r#"{{"tool_id":"echo","{field}":{}}}"#, value.to_json().as_str());
        match Request::read(body.as_bytes()) {
            Ok(request) => {
                let written = crate::json::to_bytes(&request);
                prop_assert_eq!(Request::read(&written).unwrap(), request);
            }
            Err(refusal) => prop_assert_eq!(refusal.error.code, Code::MALFORMED),
        }
        prop_assert!(Request::read(&body.as_bytes()[..cut.min(body.len() - 1)]).is_err());
    }
}

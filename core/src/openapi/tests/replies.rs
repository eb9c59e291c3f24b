//! What an imported tool learns from its response schemas: paging, and failures under a 2xx.

use super::*;
use crate::http_tool::{Reply, ResponseClass};

/// A tool whose reply has these properties, and which takes this parameter.
fn tool_with_reply(properties: &str, parameter: &str) -> Manifest {
    let schema = format!("{{allOf: [{{properties: {{{properties}}}}}]}}");
    let responses = format!("{{200: {{content: {{application/json: {{schema: {schema}}}}}}}}}");
    tool(
        &format!("{{parameters: [{{name: {parameter}, in: query}}], responses: {responses}}}"),
        "{}",
    )
}

fn scope_of(body: &Value) -> Tree {
    let mut scope = Tree::object([]);
    Reply {
        status: 200,
        headers: Tree::object([]),
        body: body.into(),
    }
    .add_to_scope(&mut scope);
    scope
}

#[test]
fn a_list_says_whether_there_is_more() {
    let links = "links: {properties: {pages: {anyOf: [{properties: {next: {type: string}}}, {}]}}}";
    let flag = "has_more: {type: boolean}";
    let both = "has_more: {type: boolean}, next_page: {type: string}";
    let numbers = "paging: {properties: {page: {type: integer}, pages: {type: integer}}}";
    for (properties, parameter, more, next, last) in [
        (
            links,
            "page",
            json!({"links": {"pages": {"next": "u"}}}),
            Some("u"),
            json!({"links": {}}),
        ),
        (
            "next_page_uri: {type: string}",
            "page",
            json!({"next_page_uri": "u"}),
            Some("u"),
            json!({"next_page_uri": null}),
        ),
        (
            "'@odata.nextLink': {}",
            "top",
            json!({"@odata.nextLink": "u"}),
            Some("u"),
            json!({}),
        ),
        (
            "metadata: {properties: {continue: {}}}",
            "limit",
            json!({"metadata": {"continue": "c"}}),
            Some("c"),
            json!({"metadata": {"continue": ""}}),
        ),
        (
            flag,
            "starting_after",
            json!({"has_more": true, "data": [{"id": "a"}, {"id": "b"}]}),
            Some("b"),
            json!({"has_more": false, "data": [{"id": "a"}]}),
        ),
        (
            flag,
            "page",
            json!({"has_more": true}),
            None,
            json!({"has_more": false}),
        ),
        (
            both,
            "page",
            json!({"has_more": true, "next_page": "c"}),
            Some("c"),
            json!({"has_more": false, "next_page": "c"}),
        ),
        (both, "page", json!({"has_more": true}), None, json!({})),
        (
            "isLast: {type: boolean}",
            "startAt",
            json!({"isLast": false}),
            None,
            json!({"isLast": true}),
        ),
        (
            numbers,
            "page",
            json!({"paging": {"page": 1, "pages": 2}}),
            None,
            json!({"paging": {"page": 2, "pages": 2}}),
        ),
        (
            "ok: {enum: [true]}",
            "cursor",
            json!({"response_metadata": {"next_cursor": "c"}}),
            Some("c"),
            json!({}),
        ),
    ] {
        let plan = crate::manifest::compile(&tool_with_reply(
            &format!("data: {{type: array}}, {properties}"),
            parameter,
        ))
        .unwrap()
        .api_plan
        .unwrap();
        let remainder = plan.continuation(&scope_of(&more)).unwrap();
        assert_eq!(
            (remainder.is_truncated, remainder.next),
            (true, next.map(Tree::from)),
            "{more}"
        );
        for last in [last, json!({})] {
            assert!(
                !plan.continuation(&scope_of(&last)).unwrap().is_truncated,
                "{last}"
            );
        }
    }
    assert_eq!(
        tool_with_reply("next: {type: string}", "id")
            .run
            .api()
            .unwrap()
            .next,
        None
    );
}

#[test]
fn a_reply_that_says_it_failed_is_no_success() {
    let code = |properties: &str, body: Value| {
        let plan = crate::manifest::compile(&tool_with_reply(properties, "id"))
            .unwrap()
            .api_plan
            .unwrap();
        match plan.classify(&scope_of(&body), chrono::DateTime::UNIX_EPOCH) {
            ResponseClass::Rejected(error) => Some(error.code),
            _ => None,
        }
    };
    let envelope = "ok: {type: boolean, enum: [true]}";
    assert_eq!(code(envelope, json!({"ok": true})), None);
    assert_eq!(
        code(envelope, json!({"ok": false, "error": "no_channel"})),
        Some(Code::UPSTREAM_ERROR)
    );
    assert_eq!(
        code(envelope, json!({"ok": false, "error": "token_revoked"})),
        Some(Code::CREDENTIAL_REFUSED)
    );
    assert_eq!(code("ok: {type: boolean}", json!({"ok": false})), None);
}

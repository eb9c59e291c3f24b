//! Whatever a call holds reaches the API unchanged, or the call is refused.

use crate::testing::{any_tree, tree};
use percent_encoding::percent_decode_str;
use proptest::prelude::*;
use serde_json::json;
use toolbus_schemas::Manifest;

use super::*;

fn plan(mut run: Value) -> Result<ApiPlan, CallError> {
    run["kind"] = "http".into();
    let manifest: Manifest =
        serde_json::from_value(json!({"tool_id": "t", "description": "d", "run": run})).unwrap();
    Ok(crate::manifest::compile(&manifest)?.api_plan.unwrap())
}

/// `value` is the parameter `v`.
fn request(run: Value, value: &Tree) -> Result<OutgoingRequest, CallError> {
    plan(run).unwrap().request(&Tree::object([(
        "parameters",
        Tree::object([("v", value.clone())]),
    )]))
}

fn body_of(request: &OutgoingRequest) -> Result<Vec<u8>, CallError> {
    let Some(Payload::Bytes { bytes, .. }) = request.payload()? else {
        panic!("the body is not JSON or a form")
    };
    Ok(bytes)
}

fn pairs(form: &[u8]) -> Vec<(String, String)> {
    url::form_urlencoded::parse(form).into_owned().collect()
}

fn text() -> impl Strategy<Value = String> {
    prop_oneof![
        r#"[a./\\?#&=%@:+,;|"\[\] \t\r\n$\{\}é2eE]{0,8}"#,
        "(?s).{0,8}"
    ]
}

fn scalar() -> impl Strategy<Value = Tree> {
    prop_oneof![
        text().prop_map(Tree::String),
        r"-?(0|[1-9][0-9]{0,30})(\.[0-9]{1,25})?([eE][+-]?[0-9]{1,3})?".prop_map(Tree::Number),
    ]
}

/// Each leaf with the keys that lead to it. Null and what is empty are leaves without text.
fn leaves(value: &Tree, keys: Vec<String>) -> Vec<(Vec<String>, Option<String>)> {
    let under = |key: String, inner| leaves(inner, [keys.clone(), vec![key]].concat());
    match value {
        _ if *value == Tree::Null || encode::is_empty(value) => vec![(keys.clone(), None)],
        Tree::Array(items) => items
            .iter()
            .enumerate()
            .flat_map(|(at, item)| under(at.to_string(), item))
            .collect(),
        Tree::Object(fields) => fields
            .iter()
            .flat_map(|(key, field)| under(key.clone(), field))
            .collect(),
        scalar => vec![(keys.clone(), Some(scalar.text()))],
    }
}

proptest! {
    #![proptest_config(crate::testing::seeded_config(300))]

    #[test]
    fn a_value_stays_where_it_was_put_in_a_url(value in scalar()) {
        let url = "https://a.example/x/${parameters.v}/y?fixed=${parameters.v}#end";
        let text = value.text();
        match request(
            json!({"url": url, "query": {"q": "${parameters.v}"}}),
            &value,
        ) {
            Err(_) => prop_assert!(["", ".", ".."].contains(&text.as_str())),
            Ok(OutgoingRequest { url, .. }) => {
                let segments = url
                    .path_segments()
                    .unwrap()
                    .map(|part| percent_decode_str(part).decode_utf8().unwrap());
                prop_assert_eq!(segments.collect::<Vec<_>>(), ["x", &text, "y"]);
                prop_assert_eq!(
                    json!(url.query_pairs().collect::<Vec<_>>()),
                    json!([["fixed", text], ["q", text]])
                );
                prop_assert_eq!(url.host_str(), Some("a.example"));
            }
        }
    }

    #[test]
    fn a_header_is_sent_unchanged_or_refused(value in scalar()) {
        let text = value.text();
        let survives = !text.contains(char::is_control) && text.trim_matches(' ') == text;
        let sent = request(
            json!({"url": "https://a.example", "headers": {"X-V": "${parameters.v}"}}),
            &value,
        );
        prop_assert_eq!(
            sent.ok().map(|sent| sent.headers),
            survives.then(|| vec![("x-v".to_owned(), text)])
        );
    }

    #[test]
    fn a_joined_list_splits_into_its_items_or_is_refused(
        items in prop::collection::vec(scalar(), 2..4),
        (style, separator) in prop::sample::select(
            &[("comma", ','), ("space", ' '), ("pipe", '|'), ("tab", '\t')][..],
        ),
    ) {
        let texts: Vec<_> = items.iter().map(Tree::text).collect();
        let run = json!({
            "url": "https://a.example/${parameters.v}", "query": {"v": "${parameters.v}"},
            "styles": {"path": {"v": style}, "query": {"v": style}},
        });
        match request(run, &Tree::Array(items)) {
            Err(_) => prop_assert!(texts.iter().any(|text| text.contains(separator))),
            Ok(OutgoingRequest { url, .. }) => {
                let in_path = percent_decode_str(&url.path()[1..]).decode_utf8().unwrap();
                for sent in [in_path, url.query_pairs().next().unwrap().1] {
                    prop_assert_eq!(&sent.split(separator).collect::<Vec<_>>(), &texts);
                }
            }
        }
    }

    #[test]
    fn forms_and_parts_keep_their_names_and_values(
        name in text(),
        items in prop::collection::vec(scalar(), 1..4),
    ) {
        let expected: Vec<_> = items
            .iter()
            .map(|item| (name.clone(), item.text()))
            .collect();
        let body = Tree::object([(name.as_str(), Tree::Array(items))]);
        let send = |encoding| {
            let run = json!({
                "url": "https://a.example",
                "query": "${parameters.v}",
                "body": "${parameters.v}",
                "encoding": encoding,
            });
            request(run, &body).unwrap()
        };
        let form = send("form");
        prop_assert_eq!(&pairs(form.url.query().unwrap().as_bytes()), &expected);
        prop_assert_eq!(&pairs(&body_of(&form).unwrap()), &expected);
        let parts = send("multipart").parts(&body).unwrap();
        prop_assert_eq!(
            parts
                .into_iter()
                .map(|part| (part.name, part.value.text()))
                .collect::<Vec<_>>(),
            expected
        );
    }

    #[test]
    fn a_deep_form_holds_every_leaf_or_is_refused(
        value in any_tree().prop_filter("given", |value| *value != Tree::Null),
    ) {
        let run = json!({
            "url": "https://a.example", "body": {"v": "${parameters.v}"}, "encoding": "form",
            "styles": {"body": {"*": "deep_object"}},
        });
        let expected = leaves(&value, vec!["v".to_owned()]);
        match body_of(&request(run, &value).unwrap()) {
            Err(_) => {
                let is_unclear = |key: &String| key.is_empty() || key.contains(['[', ']']);
                prop_assert!(
                    expected
                        .iter()
                        .any(|(keys, text)| text.is_none() || keys.iter().any(is_unclear))
                );
            }
            Ok(form) => {
                let keys = |name: &str| {
                    name.split('[')
                        .map(|key| key.trim_end_matches(']').to_owned())
                        .collect()
                };
                let sent: Vec<_> = pairs(&form)
                    .into_iter()
                    .map(|(name, text)| (keys(&name), Some(text)))
                    .collect();
                prop_assert_eq!(sent, expected);
            }
        }
    }

    #[test]
    fn json_is_sent_unchanged(
        value in any_tree().prop_filter("given", |value| *value != Tree::Null),
    ) {
        let run = json!({
            "url": "https://a.example",
            "query": {"v": "${parameters.v}"},
            "body": "${parameters.v}",
            "styles": {"query": {"v": "json"}},
        });
        let sent = request(run, &value).unwrap();
        prop_assert_eq!(&tree(&sent.url.query_pairs().next().unwrap().1), &value);
        prop_assert_eq!(
            &tree(std::str::from_utf8(&body_of(&sent).unwrap()).unwrap()),
            &value
        );
    }
}

#[test]
fn a_query_or_a_form_that_is_no_object_is_refused() {
    let list = tree("[1]");
    let query = request(
        json!({"url": "https://a.example", "query": "${parameters.v}"}),
        &list,
    );
    assert_eq!(query.unwrap_err().code, Code::SCHEMA_VIOLATION);
    for encoding in ["form", "multipart"] {
        let sent = request(
            json!({"url": "https://a.example", "body": "${parameters.v}", "encoding": encoding}),
            &list,
        );
        assert_eq!(
            sent.unwrap().payload().err().unwrap().code,
            Code::SCHEMA_VIOLATION
        );
    }
}

#[test]
fn a_style_that_would_have_no_effect_is_refused() {
    for (styles, cause) in [
        (json!({"query": {"idz": "comma"}}), "no such field"),
        (json!({"path": {"ids": "comma"}}), "no such field"),
        (json!({"query": {"ids": "matrix"}}), "does not take"),
        (json!({"body": {"*": "deep_object"}}), "needs a form"),
        (
            json!({"part_types": {"a": "text/plain\r\nX: y"}}),
            "no media type",
        ),
    ] {
        let run = json!({
            "url": "https://a.example",
            "query": {"ids": "${parameters.ids}"},
            "styles": styles,
        });
        let error = plan(run).unwrap_err();
        assert!(error.message.contains(cause), "{error}");
    }
}

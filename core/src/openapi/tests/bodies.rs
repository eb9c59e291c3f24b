//! Which request bodies an imported tool accepts, and how it sends them.

use super::*;

#[test]
fn each_field_of_a_form_has_its_own_encoding() {
    let encoding = "encoding: {deep: {style: deepObject}, joined: {explode: false}, json: \
        {contentType: application/json}}";
    let body = json!({
        "deep": ["card"],
        "joined": [1, 2],
        "json": [1],
        "list": [1, 2],
        "object": {"a": 1},
    });
    let form = tool_with_body(
        &format!("{{application/x-www-form-urlencoded: {{{encoding}}}}}"),
        "{}",
    );
    assert_eq!(
        sent_body(&form, body.clone()),
        r#"application/x-www-form-urlencoded deep[0]=card&joined=1,2&json=[1]&list=1&list=2&object={"a":1}"#
    );
    let multipart = tool_with_body(&format!("{{multipart/form-data: {{{encoding}}}}}"), "{}");
    assert_eq!(
        sent_body(&multipart, body),
        r#"multipart deep[0]()=card joined()=1,2 json(application/json)=[1] list()=1 list()=2 object(application/json)={"a":1}"#
    );
}

#[test]
fn a_body_is_sent_as_the_media_type_that_fits_it() {
    let patches = "{application/json-patch+json: {schema: {type: object}},
        application/strategic-merge-patch+json: {schema: {type: object}}, application/merge-patch+json: {schema: {type: object}}}";
    let uploads = "{multipart/form-data: {schema: {properties: {file: {type: string, format: binary}}}},
        application/json: {schema: {type: object, properties: {file: {type: string, format: binary}}}}}";
    let steps = json!([{"op": "remove", "path": "/a"}]);
    let file = json!({"$artifact": "id"});
    for (content, body, expected) in [
        (
            "{'*/*': {schema: {type: object}}}",
            json!({"a": 1}),
            r#"application/json {"a":1}"#,
        ),
        (
            "{'*/*': {}}",
            json!({"a": 1}),
            r#"application/json {"a":1}"#,
        ),
        ("{'*/*': {}}", file.clone(), r#"raw {"$artifact":"id"}"#),
        (
            patches,
            json!({"a": null}),
            r#"application/merge-patch+json {"a":null}"#,
        ),
        (
            patches,
            steps.clone(),
            r#"application/json-patch+json [{"op":"remove","path":"/a"}]"#,
        ),
        (
            uploads,
            json!({"file": "id"}),
            r#"application/json {"file":"id"}"#,
        ),
        (
            uploads,
            json!({"file": file}),
            r#"multipart file()={"$artifact":"id"}"#,
        ),
        (
            "{application/vnd.a+json: {}, application/json: {}}",
            json!(1),
            "application/json 1",
        ),
        (
            "{application/x-ndjson: {}}",
            json!("1\n2"),
            "application/x-ndjson 1\n2",
        ),
        (
            "{application/yaml: {schema: {type: object}}}",
            json!({}),
            "application/yaml {}",
        ),
        (
            "{text/csv: {}, image/png: {}}",
            json!("a,b"),
            "text/csv a,b",
        ),
        (
            "{text/csv: {}, image/png: {}}",
            file.clone(),
            r#"raw {"$artifact":"id"}"#,
        ),
    ] {
        assert_eq!(
            sent_body(&tool_with_body(content, "{}"), body),
            expected,
            "{content}"
        );
    }
    let only_patch = tool_with_body(
        "{application/json-patch+json: {schema: {type: object}}}",
        "{}",
    );
    assert!(accepts(&only_patch, steps) && !accepts(&only_patch, json!({"a": 1})));
    assert!(
        request(&tool_with_body(patches, "{}"), json!({}))
            .unwrap()
            .payload()
            .unwrap()
            .is_none()
    );
}

#[test]
fn a_read_only_property_is_not_asked_for_however_it_is_composed() {
    let schemas = "{Id: {type: string, readOnly: true},
        Marks: {properties: {id: {$ref: '#/components/schemas/Id'}}},
        Needs: {required: [id, name]}}";
    for schema in [
        "{required: [id, name], properties: {id: {allOf: [{$ref: '#/components/schemas/Id'}]}}}",
        "{required: [id, name], properties: {id: {$ref: '#/components/schemas/Needs', readOnly: \
         true}}}",
        "{required: [id, name], properties: {id: {anyOf: [{$ref: '#/components/schemas/Id'}, \
         {type: 'null'}]}}}",
        "{required: [id, name], allOf: [{$ref: '#/components/schemas/Marks'}]}",
        "{required: [id, name], oneOf: [{$ref: '#/components/schemas/Marks'}]}",
        "{allOf: [{$ref: '#/components/schemas/Needs'}, {$ref: '#/components/schemas/Marks'}]}",
    ] {
        let tool = tool_with_body(
            &format!("{{application/json: {{schema: {schema}}}}}"),
            schemas,
        );
        assert!(
            accepts(&tool, json!({"name": "n"})) && !accepts(&tool, json!({})),
            "{schema}"
        );
        assert!(
            !tool.parameters_schema.to_string().contains("\"id\""),
            "{schema}"
        );
    }
}

#[test]
fn schemas_keep_their_meaning_in_each_dialect() {
    let schemas = "{Rule: {$recursiveAnchor: true, type: object, properties: {all: {items: {$recursiveRef: '#'}}}},
        Node: {$dynamicAnchor: node, type: object, properties: {child: {$dynamicRef: '#node'}}}}";
    for (schema, good, bad) in [
        (
            "{type: integer, minimum: -9223372036854776000, maximum: .inf}",
            json!(i64::MIN),
            json!(-1e20),
        ),
        (
            "{$ref: '#/components/schemas/Rule'}",
            json!({"all": [{"all": []}]}),
            json!({"all": [1]}),
        ),
        (
            "{$ref: '#/components/schemas/Node'}",
            json!({"child": {}}),
            json!({"child": 1}),
        ),
        (
            "{items: {nullable: true, allOf: [{type: integer}]}}",
            json!([null]),
            json!([true]),
        ),
        ("{minimum: 1, exclusiveMinimum: true}", json!(2), json!(1)),
        ("{enum: [007, 1_000, no]}", json!("007"), json!(7)),
        ("{items: [{type: boolean}]}", json!([true, 1]), json!([1])),
        (
            "{oneOf: [{type: object}, {required: [a], type: object}], discriminator: \
             {propertyName: a}}",
            json!({"a": 1}),
            json!(1),
        ),
        (
            "{type: object, const: {$ref: a}}",
            json!({"$ref": "a"}),
            json!({}),
        ),
        (
            "{type: string, format: int-or-string}",
            json!(80),
            json!(true),
        ),
        (
            "{type: string, pattern: '(', description: null}",
            json!("a"),
            json!(1),
        ),
    ] {
        let tool = tool_with_body(
            &format!("{{application/json: {{schema: {schema}}}}}"),
            schemas,
        );
        assert!(accepts(&tool, good) && !accepts(&tool, bad), "{schema}");
    }
}

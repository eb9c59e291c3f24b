//! Small descriptions are imported, and judged by the requests that their tools make.

use serde_json::json;
use toolbus_schemas::json::Tree;

use super::*;
use crate::http_tool::{OutgoingRequest, Payload, Reply, ResponseClass};

const PETS: &str = r#"
openapi: 3.1.0
info: {title: Pets and more}
servers: [{url: "https://{region}.example.com/v1", variables: {region: {default: eu}}}]
security: [{key: []}]
components: {securitySchemes: {key: {type: apiKey, in: header, name: X-Key}}}
paths:
  /pets/{ids}:
    parameters: [{name: ids, in: path, schema: {anyOf: [{type: "null"}, {type: array}]}}]
    get:
      operationId: listPets
      tags: [store]
      parameters:
        - {name: kinds, in: query, explode: false, schema: {type: [array, "null"]}}
        - {name: x-key, in: header, required: true}
        - {name: theme, in: cookie}
    put:
      requestBody: {content: {multipart/form-data: {schema: {properties: {photo: {type: string, contentMediaType: image/png}}}}}}
    delete: {parameters: [{name: session, in: cookie, required: true}]}
"#;

fn import_files(text: &str, files: &[(&str, &str)], options: &Options) -> Import {
    let read_file = |wanted: &str| {
        assert!(
            !wanted.contains("..") && !wanted.contains(':') && !wanted.starts_with('/'),
            "{wanted} was read"
        );
        let file = files.iter().find(|(name, _)| *name == wanted);
        file.map(|(_, text)| text.as_bytes().to_vec())
            .ok_or("cannot be read".to_owned())
    };
    import(text.as_bytes(), &read_file, options).unwrap()
}

/// A description of OpenAPI 3.0 with the one operation `PATCH path`, and these schemas.
fn description(path: &str, operation: &str, schemas: &str) -> String {
    format!(
        "openapi: 3.0.3\nservers: [{{url: 'https://a.example'}}]\npaths:\n  '{path}':\n    patch: {}\n\
         components:\n  schemas: {}\n",
        operation.replace('\n', " "),
        schemas.replace('\n', " "),
    )
}

#[track_caller]
fn only_tool(mut import: Import) -> Manifest {
    assert_eq!(import.skipped, []);
    assert_eq!(import.tools.len(), 1);
    import.tools.remove(0).0
}

#[track_caller]
fn tool(operation: &str, schemas: &str) -> Manifest {
    only_tool(import_files(
        &description("/x", operation, schemas),
        &[],
        &Options::default(),
    ))
}

#[track_caller]
fn tool_with_body(content: &str, schemas: &str) -> Manifest {
    tool(&format!("{{requestBody: {{content: {content}}}}}"), schemas)
}

fn request(tool: &Manifest, parameters: Value) -> Result<OutgoingRequest, CallError> {
    let compiled = crate::manifest::compile(&tool).unwrap();
    let mut parameters = Tree::from(&parameters);
    compiled.parameters.accept(&mut parameters)?;
    compiled
        .api_plan
        .unwrap()
        .request(&Tree::object([("parameters", parameters)]))
}

fn accepts(tool: &Manifest, body: Value) -> bool {
    request(tool, json!({"body": body})).is_ok()
}

fn unescaped(text: &str) -> String {
    percent_encoding::percent_decode_str(text)
        .decode_utf8()
        .unwrap()
        .into_owned()
}

/// The media type, a space and the body. Each part is written as `name(media type)=value`.
#[track_caller]
fn sent_body(tool: &Manifest, body: Value) -> String {
    let request = request(tool, json!({"body": body})).unwrap();
    let (usual, text) = match request.payload().unwrap().unwrap() {
        Payload::Bytes { media_type, bytes } => {
            (media_type, unescaped(std::str::from_utf8(&bytes).unwrap()))
        }
        Payload::Raw(value) => ("raw", value.text()),
        Payload::Multipart(parts) => {
            let parts = parts.into_iter().map(|part| {
                format!(
                    "{}({})={}",
                    part.name,
                    part.media_type.unwrap_or_default(),
                    part.value.text()
                )
            });
            ("multipart", parts.collect::<Vec<_>>().join(" "))
        }
    };
    let given = request
        .headers
        .iter()
        .find(|(name, _)| name == "content-type");
    format!(
        "{} {text}",
        given.map_or(usual, |(_, media_type)| media_type)
    )
}

#[test]
fn operations_become_tools_or_are_skipped_with_a_reason() {
    let Import {
        tools,
        skipped,
        credentials,
        notes,
        ..
    } = import_files(PETS, &[], &Options::default());
    let [(list, _), (put, text)] = &tools[..] else {
        panic!("{skipped:?}")
    };
    assert_eq!(
        [&*list.tool_id, &*put.tool_id],
        ["pets__list_pets", "pets__put_pets_ids"]
    );
    assert!(list.is_repeatable() && !put.is_repeatable() && text.contains("$artifact"));
    let request = request(list, json!({"ids": [1, 2], "kinds": ["a", "b"]})).unwrap();
    assert_eq!(
        request.url.as_str(),
        "https://eu.example.com/v1/pets/1,2?kinds=a,b"
    );
    assert_eq!(
        skipped,
        [(
            "DELETE /pets/{ids}".into(),
            "it needs the cookie `session`".into()
        )]
    );
    assert_eq!(
        json!(notes),
        json!({"the cookie parameter `theme` is left out": 1})
    );
    assert_eq!(
        json!(credentials["pets"]),
        json!({"kind": "header", "name": "X-Key", "hosts": ["eu.example.com:443"]})
    );
}

#[test]
fn each_filter_narrows() {
    let one = |text: &str| vec![text.to_owned()];
    for (options, count) in [
        (
            Options {
                tags: one("store"),
                ..Options::default()
            },
            1,
        ),
        (
            Options {
                operations: one("list*"),
                ..Options::default()
            },
            1,
        ),
        (
            Options {
                paths: one("/pets"),
                ..Options::default()
            },
            2,
        ),
        (
            Options {
                paths: one("/other"),
                tags: one("store"),
                ..Options::default()
            },
            0,
        ),
    ] {
        assert_eq!(import_files(PETS, &[], &options).tools.len(), count);
    }
}

#[test]
fn a_reference_is_followed_from_the_file_that_holds_it() {
    let files = [
        (
            "ops/add boat.yaml",
            "{\"operationId\": \"add\", \"description\": {\"$ref\": \"../text.yaml#/add\"}, \"requestBody\": {\"$ref\": \"body.yaml\"}}",
        ),
        ("text.yaml", "add: Adds a boat."),
        (
            "ops/body.yaml",
            "content: {application/json: {schema: {$ref: '../models/all.yaml#/Boat'}}}",
        ),
        (
            "models/all.yaml",
            "Boat: {properties: {length: {$ref: '#/Metres'}, tender: {$ref: '#/Boat'}}}\nMetres: {type: number}",
        ),
    ];
    let text = description("/x", "{$ref: './ops/add%20boat.yaml'}", "{}");
    let tool = only_tool(import_files(&text, &files, &Options::default()));
    assert_eq!(
        (&*tool.tool_id, &*tool.description),
        ("api__add", "Adds a boat.")
    );
    assert!(accepts(&tool, json!({"tender": {"length": 3}})));
    assert!(!accepts(&tool, json!({"tender": {"length": "long"}})));
}

#[test]
fn what_cannot_be_resolved_or_sent_is_skipped() {
    for (operation, cause) in [
        ("{$ref: ../above.yaml}", "not beneath"),
        ("{$ref: 'a/%2e%2e/%2e%2e/above.yaml'}", "not beneath"),
        ("{$ref: /absolute.yaml}", "not beneath"),
        ("{$ref: 'https://a.example/op.yaml'}", "not beneath"),
        ("{$ref: missing.yaml}", "cannot be read"),
        ("{$ref: '#/openapi'}", "not an object"),
        ("{$ref: '#/paths/~1x/patch'}", "circle"),
        (
            "{parameters: [{name: a, in: query, schema: {$ref: '#/nowhere'}}]}",
            "not there",
        ),
        ("{parameters: {name: a, in: query}}", "not a list"),
        ("{parameters: [{name: a, in: body}]}", "not supported"),
        (
            "{parameters: [{name: a, in: query, style: matrix}]}",
            "does not take",
        ),
        (
            "{parameters: [{name: a, in: query, content: {text/xml: {schema: {type: object}}}}]}",
            "text/xml",
        ),
        (
            "{requestBody: {content: {multipart/mixed: {}}}}",
            "multipart/mixed",
        ),
        ("{security: [{a: [], b: []}]}", "several credentials"),
        ("{security: [{a: []}]}", "not defined"),
        (
            "{servers: [{url: 'https://{tenant}.example'}]}",
            "--base-url",
        ),
    ] {
        let Import { tools, skipped, .. } = import_files(
            &description("/x", operation, "{}"),
            &[],
            &Options::default(),
        );
        assert!(
            tools.is_empty() && skipped[0].1.contains(cause),
            "{operation}: {skipped:?}"
        );
    }
}

#[test]
fn a_parameter_is_sent_in_its_style_however_its_schema_is_composed() {
    let schemas = "{Ids: {allOf: [{type: array}]}, Range: {allOf: [{properties: {from: {}}}, {properties: {to: {}}}]}}";
    let ids = "schema: {$ref: '#/components/schemas/Ids'}";
    let range = "schema: {$ref: '#/components/schemas/Range'}";
    let either = "schema: {oneOf: [{type: string}, {type: array}, {type: object}]}";
    for (parameter, value, expected) in [
        (
            format!("style: deepObject, {ids}"),
            json!(["a", "b"]),
            "v[0]=a&v[1]=b",
        ),
        (
            format!("style: deepObject, {range}"),
            json!({"from": 1, "or": [2]}),
            "v[from]=1&v[or][0]=2",
        ),
        (ids.to_owned(), json!([1, 2]), "v=1&v=2"),
        (format!("explode: false, {ids}"), json!([1, 2]), "v=1,2"),
        (
            format!("style: pipeDelimited, {ids}"),
            json!([1, 2]),
            "v=1|2",
        ),
        (
            range.to_owned(),
            json!({"from": 1, "to": 2, "undeclared": 3}),
            "from=1&to=2&undeclared=3",
        ),
        (
            format!("explode: false, {range}"),
            json!({"from": 1}),
            "v=from,1",
        ),
        (format!("explode: false, {either}"), json!("a"), "v=a"),
        (
            format!("explode: false, {either}"),
            json!(["a", "b"]),
            "v=a,b",
        ),
        (either.to_owned(), json!({"a": false}), "a=false"),
        (
            "content: {application/json: {}}".to_owned(),
            json!({}),
            "v={}",
        ),
        (
            "content: {application/json: {}}".to_owned(),
            json!("a"),
            "v=\"a\"",
        ),
    ] {
        let tool = tool(
            &format!("{{parameters: [{{name: v, in: query, {parameter}}}]}}"),
            schemas,
        );
        let url = request(&tool, json!({"v": value})).unwrap().url;
        assert_eq!(unescaped(url.query().unwrap()), expected, "{parameter}");
        assert_eq!(request(&tool, json!({})).unwrap().url.query(), None);
    }

    let operation = "{parameters: [{name: a, in: path, schema: {type: string}},
        {name: b-c, in: path, style: matrix, explode: true, schema: {type: array}},
        {name: a, in: header, explode: true, schema: {type: object}}]}";
    let tool = only_tool(import_files(
        &description("/{a}/x{b-c}", operation, "{}"),
        &[],
        &Options::default(),
    ));
    let request = request(
        &tool,
        json!({"a": "p", "b-c": [1, 2], "a_header": {"k": 1, "l": 2}}),
    )
    .unwrap();
    assert_eq!(request.url.path(), "/p/x;b-c=1;b-c=2");
    assert_eq!(request.headers, [("a".to_owned(), "k=1,l=2".to_owned())]);
}

#[test]
fn each_field_of_a_form_has_its_own_encoding() {
    let encoding = "encoding: {deep: {style: deepObject}, joined: {explode: false}, json: {contentType: application/json}}";
    let body = json!({"deep": ["card"], "joined": [1, 2], "json": [1], "list": [1, 2], "object": {"a": 1}});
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
        "{required: [id, name], properties: {id: {$ref: '#/components/schemas/Needs', readOnly: true}}}",
        "{required: [id, name], properties: {id: {anyOf: [{$ref: '#/components/schemas/Id'}, {type: 'null'}]}}}",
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
            "{oneOf: [{type: object}, {required: [a], type: object}], discriminator: {propertyName: a}}",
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

#[test]
fn swagger_2_is_imported() {
    let text = "
swagger: '2.0'
host: a.example
basePath: /api
schemes: [http, https]
securityDefinitions: {login: {type: oauth2, flow: accessCode, authorizationUrl: /allow, tokenUrl: 'https://id.example/token'}}
parameters: {ids: {name: ids, in: query, type: array, items: {type: integer}}}
definitions: {Note: {type: object, required: [text]}}
paths:
  /notes:
    get:
      security: [{login: [notes.read]}]
      parameters:
        - $ref: '#/parameters/ids'
        - {name: tag, in: query, type: array, collectionFormat: multi}
        - {name: token, in: header, type: string, required: true, description: Authentication token.}
    post:
      security: [{login: [notes.write, notes.read]}]
      parameters:
        - {name: text, in: formData, type: string, required: true}
        - {name: to, in: formData, type: array, collectionFormat: pipes}
    put: {parameters: [{name: note, in: body, schema: {$ref: '#/definitions/Note'}}]}
    patch: {parameters: [{name: scan, in: formData, type: file}]}
";
    let Import {
        tools,
        skipped,
        credentials,
        ..
    } = import_files(text, &[], &Options::default());
    let [(get, _), (post, _), (put, _), (patch, _)] = &tools[..] else {
        panic!("{skipped:?}")
    };
    let url = request(get, json!({"ids": [1, 2], "tag": ["a", "b"]}))
        .unwrap()
        .url;
    assert_eq!(
        url.as_str(),
        "https://a.example/api/notes?ids=1,2&tag=a&tag=b"
    );
    assert_eq!(
        sent_body(post, json!({"text": "t", "to": [1, 2]})),
        "application/x-www-form-urlencoded text=t&to=1|2"
    );
    assert_eq!(
        sent_body(put, json!({"text": "t"})),
        r#"application/json {"text":"t"}"#
    );
    assert_eq!(
        sent_body(patch, json!({"scan": {"$artifact": "id"}})),
        r#"multipart scan()={"$artifact":"id"}"#
    );
    assert!(!accepts(post, json!({})) && !accepts(put, json!({})));
    let expected = json!({
        "kind": "oauth2", "token_url": "https://id.example/token", "authorize_url": "https://a.example/allow",
        "scope": "notes.read notes.write", "hosts": ["a.example:443"],
    });
    assert_eq!(json!(credentials["api"]), expected);
}

#[test]
fn a_relative_server_is_a_path_on_the_given_host() {
    let text = description("/x", "{servers: [{url: /v3}]}", "{}");
    for (base_url, expected) in [
        ("https://b.example", "https://b.example/v3/x"),
        ("https://b.example/own", "https://b.example/own/x"),
    ] {
        let options = Options {
            base_url: Some(base_url.to_owned()),
            ..Options::default()
        };
        assert_eq!(
            request(&only_tool(import_files(&text, &[], &options)), json!({}))
                .unwrap()
                .url
                .as_str(),
            expected
        );
    }
}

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

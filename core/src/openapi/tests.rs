//! Small descriptions are imported, and judged by the requests that their tools make.

mod bodies;
mod replies;

use serde_json::json;
use toolbus_schemas::json::Tree;

use super::*;
use crate::http_tool::{OutgoingRequest, Payload};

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
        "openapi: 3.0.3\nservers: [{{url: 'https://a.example'}}]\npaths:\n  '{path}':\n    \
         patch: {}\ncomponents:\n  schemas: {}\n",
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
    let compiled = crate::manifest::compile(tool).unwrap();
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
            "{\"operationId\": \"add\", \"description\": {\"$ref\": \"../text.yaml#/add\"}, \
             \"requestBody\": {\"$ref\": \"body.yaml\"}}",
        ),
        ("text.yaml", "add: Adds a boat."),
        (
            "ops/body.yaml",
            "content: {application/json: {schema: {$ref: '../models/all.yaml#/Boat'}}}",
        ),
        (
            "models/all.yaml",
            "Boat: {properties: {length: {$ref: '#/Metres'}, tender: {$ref: '#/Boat'}}}\nMetres: \
             {type: number}",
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
    let schemas = "{Ids: {allOf: [{type: array}]}, Range: {allOf: [{properties: {from: {}}}, \
        {properties: {to: {}}}]}}";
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
        "kind": "oauth2",
        "token_url": "https://id.example/token",
        "authorize_url": "https://a.example/allow",
        "scope": "notes.read notes.write",
        "hosts": ["a.example:443"],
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

//! Tools that are imported from OpenAPI descriptions.

use serde_json::{Value, json};
use toolbus_client::Code;

use crate::support::{
    MockUpstream, Stack, code, github_openapi_path, http_response, json_ok, result,
};

#[tokio::test]
async fn the_coordinators_own_description_gives_tools_that_work_against_it() {
    let stack = Stack::builder().workers(0).start().await;
    let host = stack.coordinator.url.strip_prefix("http://").unwrap();
    let _worker = stack
        .add_node("worker", &[("TOOLBUS_ALLOW_PRIVATE", host)])
        .await;
    let description = stack.admin_request("GET", "/openapi.json", json!({})).await;
    for route in toolbus_coordinator::routes() {
        let method = route.method.as_str().to_lowercase();
        let path = route.path;
        assert!(
            description["paths"][path][&method].is_object(),
            "{method} {path} is not described"
        );
    }
    std::fs::write(stack.dir.path().join("own.json"), description.to_string()).unwrap();
    let report = stack
        .command_json(&["tool", "import", "openapi", "own.json"])
        .await;
    assert_eq!(report["skipped"], json!([]));
    stack
        .admin_request(
            "PUT",
            "/v1/credentials/toolbus",
            json!({"kind": "bearer", "value": stack.key, "hosts": [host]}),
        )
        .await;

    let call = async |operation: &str, parameters| {
        stack
            .call(&format!("toolbus__{operation}"), parameters)
            .await
    };
    assert_eq!(
        result(&call("list_tools", json!({"limit": 2})).await)["items"]
            .as_array()
            .unwrap()
            .len(),
        2
    );
    result(
        &call(
            "put_project",
            json!({"id": "p", "body": {"daily_quota": 5}}),
        )
        .await,
    );
    assert_eq!(
        result(&call("get_project", json!({"id": "p"})).await)["daily_quota"],
        5
    );
    let echoed = call(
        "call_tool",
        json!({"body": {"tool_id": "echo", "parameters": {"a": 1}}}),
    )
    .await;
    assert_eq!(result(&echoed)["result"], json!({"a": 1}));
    result(&call("remove_project", json!({"id": "p"})).await);
    let missing = call("get_project", json!({"id": "p"})).await.error.unwrap();
    assert_eq!(missing.details["http_status"], 404);
    assert_eq!(
        code(&call("list_tools", json!({"limit": "many"})).await),
        Code::SCHEMA_VIOLATION
    );
}

#[tokio::test]
async fn githubs_whole_description_is_registered() {
    let api = MockUpstream::start(|_| json_ok(json!({"number": 1}))).await;
    let stack = api.stack_builder().start().await;
    let path = github_openapi_path().await;
    let import = [
        "tool",
        "import",
        "openapi",
        path.to_str().unwrap(),
        "--base-url",
        &api.url,
        "--prefix",
        "gh",
    ];
    let report = stack.command_json(&import).await;
    let [registered, skipped] = ["items", "skipped"].map(|list| report[list].as_array().unwrap());
    assert!(
        registered.len() + skipped.len() == 1234 && skipped.len() <= 12,
        "{skipped:?}"
    );
    assert!(
        skipped
            .iter()
            .all(|skipped| skipped["reason"].as_str().unwrap().len() > 10)
    );

    let parameters = json!({"owner": "o", "repo": "r", "body": {"title": "t"}});
    assert_eq!(
        result(&stack.call("gh__issues_create", parameters).await),
        json!({"number": 1})
    );
    let seen = api.take_only_request();
    assert_eq!(seen.method.as_str(), "POST");
    assert_eq!(seen.uri.path(), "/repos/o/r/issues");
    assert_eq!(seen.json(), json!({"title": "t"}));
    let manifest =
        std::fs::read_to_string(stack.dir.path().join("gh/gh__issues_get.yaml")).unwrap();
    assert!(manifest.contains("side_effects: read"), "{manifest}");
}

const SHOP: &str = "
openapi: 3.0.3
info: {title: Shop}
paths:
  /orders:
    get: {$ref: orders/list.yaml}
    post: {$ref: orders/create.yaml}
    put:
      operationId: upload
      requestBody:
        content:
          multipart/form-data:
            encoding: {offer: {contentType: application/sdp}, tags: {style: deepObject}}
    patch:
      operationId: change
      requestBody:
        content:
          application/json-patch+json: {schema: {type: object}}
          application/merge-patch+json: {schema: {type: object}}
    delete: {$ref: linked.yaml}
";
const LIST_ORDERS: &str = "
operationId: list
parameters: [{name: filter, in: query, schema: {type: object, additionalProperties: {type: \
    string}}}]
responses:
  200:
    content:
      application/json:
        schema: {properties: {ok: {enum: [true]}, orders: {type: array}, next_page_uri: {type: \
            string}}}
";
const CREATE_ORDER: &str = "
operationId: create
requestBody:
  content:
    application/x-www-form-urlencoded:
      encoding: {ways: {style: deepObject, explode: true}}
      schema: {properties: {ways: {type: array}}}
";

fn write(stack: &Stack, name: &str, text: &str) {
    let path = stack.dir.path().join(name);
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, text).unwrap();
}

#[tokio::test]
async fn a_description_in_several_files_gives_tools_that_send_what_it_says() {
    let api = MockUpstream::start(|_| {
        json_ok(json!({"ok": true, "orders": [], "next_page_uri": "/orders?page=2"}))
    })
    .await;
    let stack = api.stack_builder().start().await;
    write(&stack, "spec/api.yaml", SHOP);
    write(&stack, "spec/orders/list.yaml", LIST_ORDERS);
    write(&stack, "spec/orders/create.yaml", CREATE_ORDER);
    write(&stack, "outside.yaml", "operationId: outside");
    std::os::unix::fs::symlink("../outside.yaml", stack.dir.path().join("spec/linked.yaml"))
        .unwrap();
    let report = stack
        .command_json(&[
            "tool",
            "import",
            "openapi",
            "spec/api.yaml",
            "--base-url",
            &api.url,
        ])
        .await;
    let reason = "it refers to linked.yaml, which is not beneath the description's folder";
    assert_eq!(
        report["skipped"],
        json!([{"operation": "DELETE /orders", "reason": reason}])
    );

    let listed = stack
        .call("shop__list", json!({"filter": {"colour": "red & blue"}}))
        .await;
    assert_eq!(
        api.take_only_request().query(),
        json!({"colour": "red & blue"})
    );
    let flags = &json!(listed)["execution_metadata"];
    assert_eq!(flags["truncated"], json!(true));
    assert_eq!(flags["next"], json!("/orders?page=2"));

    result(
        &stack
            .call("shop__create", json!({"body": {"ways": ["card", "cash"]}}))
            .await,
    );
    assert_eq!(
        api.take_only_request().form(),
        json!({"ways[0]": "card", "ways[1]": "cash"})
    );
    let cleared = stack
        .call("shop__create", json!({"body": {"ways": []}}))
        .await;
    assert_eq!(cleared.error.unwrap().code, Code::SCHEMA_VIOLATION);
    assert_eq!(api.request_count(), 0);

    result(
        &stack
            .call(
                "shop__upload",
                json!({"body": {"offer": "v=0", "tags": ["a"]}}),
            )
            .await,
    );
    let parts = String::from_utf8(api.take_only_request().body.to_vec()).unwrap();
    assert!(
        parts.contains("name=\"offer\"\r\nContent-Type: application/sdp\r\n\r\nv=0\r\n"),
        "{parts}"
    );
    assert!(parts.contains("name=\"tags[0]\"\r\n\r\na\r\n"), "{parts}");

    for (body, media_type) in [
        (json!({"note": null}), "application/merge-patch+json"),
        (
            json!([{"op": "remove", "path": "/note"}]),
            "application/json-patch+json",
        ),
    ] {
        result(&stack.call("shop__change", json!({"body": body})).await);
        let seen = api.take_only_request();
        assert_eq!(seen.header("content-type"), media_type);
        assert_eq!(seen.json(), body);
    }

    api.answer_with(|_| json_ok(json!({"ok": false, "error": "shop_closed"})));
    let error = stack.call("shop__list", json!({})).await.error.unwrap();
    assert!(
        error.code == Code::UPSTREAM_ERROR && error.message.contains("shop_closed"),
        "{error}"
    );
    api.answer_with(|_| {
        http_response(
            200,
            &[],
            axum::response::Html("<html><title>Sign in</title></html>"),
        )
    });
    assert_eq!(
        code(&stack.call("shop__list", json!({})).await),
        Code::UPSTREAM_ERROR
    );
}

#[tokio::test]
async fn importing_again_overwrites_an_edit_only_when_told_to() {
    let stack = Stack::builder().workers(0).start().await;
    let describe = |summary: &str| {
        let flows = json!({"clientCredentials": {"tokenUrl": "https://bank.example/token"}});
        let description = json!({
            "openapi": "3.0.3",
            "info": {"title": "Bank"},
            "servers": [{"url": "https://bank.example"}],
            "components": {"securitySchemes": {"login": {"type": "oauth2", "flows": flows}}},
            "paths": {
                "/pay": {
                    "post": {
                        "operationId": "pay",
                        "summary": summary,
                        "security": [{"login": ["pay"]}],
                    },
                },
            },
        });
        write(&stack, "bank.json", &description.to_string());
    };
    let import = async |more: &[&str]| {
        let output = stack
            .command(&[&["tool", "import", "openapi", "bank.json"], more].concat())
            .await;
        (
            output.status.success(),
            String::from_utf8(output.stderr).unwrap(),
        )
    };
    let registered = async |field: &str| {
        stack
            .admin_request("GET", "/v1/tools/bank__pay", json!({}))
            .await[field]
            .clone()
    };
    let file = stack.dir.path().join("bank/bank__pay.yaml");

    describe("Pays.");
    let (is_done, printed) = import(&[]).await;
    assert!(is_done && printed.contains("--scope pay"), "{printed}");
    describe("Pays at once.");
    assert!(import(&[]).await.0);
    assert_eq!(registered("description").await, "Pays at once.");

    let edited = std::fs::read_to_string(&file).unwrap() + "requires_approval: true\n";
    std::fs::write(&file, &edited).unwrap();
    stack
        .command_json(&["tool", "add", "bank/bank__pay.yaml"])
        .await;
    for (more, named) in [
        (&[][..], "bank/bank__pay.yaml"),
        (&["--no-register"], "bank/bank__pay.yaml"),
        (&["--out", "elsewhere"], "the registered tool bank__pay"),
    ] {
        let (is_done, printed) = import(more).await;
        assert!(
            !is_done && printed.contains(named) && printed.contains("--replace"),
            "{printed}"
        );
    }
    assert_eq!(std::fs::read_to_string(&file).unwrap(), edited);
    assert_eq!(registered("requires_approval").await, true);

    assert!(import(&["--replace"]).await.0);
    assert_eq!(registered("requires_approval").await, Value::Null);
}

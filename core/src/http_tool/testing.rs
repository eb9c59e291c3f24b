//! What the tests of replies share.

use serde_json::{Value, json};
use toolbus_schemas::Manifest;
use toolbus_schemas::json::Tree;

use super::{ApiPlan, Reply};

/// The plan of an `http` tool at `https://a.example/list`, unless `run` says otherwise.
pub(super) fn plan(run: Value) -> ApiPlan {
    let mut manifest = json!({
        "tool_id": "t",
        "description": "d",
        "run": {"kind": "http", "url": "https://a.example/list"},
    });
    for (name, field) in run.as_object().unwrap() {
        manifest["run"][name] = field.clone();
    }
    crate::manifest::compile(&serde_json::from_value::<Manifest>(manifest).unwrap())
        .unwrap()
        .api_plan
        .unwrap()
}

/// What expressions see after a reply that has no headers.
pub(super) fn scope_with(status: u16, body: &Value) -> Tree {
    let mut scope = Tree::object([]);
    Reply {
        status,
        headers: Tree::object([]),
        body: body.into(),
    }
    .add_to_scope(&mut scope);
    scope
}

//! Builds the coordinator's OpenAPI document from the declarations of its endpoints.

use axum::Json;
use axum::extract::State;
use schemars::SchemaGenerator;
use schemars::generate::SchemaSettings;
use serde_json::{Value, json};
use toolbus_schemas::api::ErrorBody;
use toolbus_schemas::api::endpoints::{self, Access, Content, JsonObject, Route};

use crate::ingress::http::App;
use crate::ingress::http::handler::{HandledBy, RawReply, RouteHandler};

pub(super) fn routes() -> Vec<RouteHandler> {
    vec![endpoints::GetDescription::handled_by(serve)]
}

async fn serve(State(app): State<App>) -> RawReply<JsonObject> {
    RawReply::new(Json(document(&app.coordinator.config.public_url)))
}

fn document(public_url: &str) -> Value {
    let mut types = SchemaSettings::draft2020_12()
        .with(|settings| settings.definitions_path = "/components/schemas".into())
        .into_generator();
    let mut paths = json!({});
    for route in super::routes() {
        let method = route.method.as_str().to_lowercase();
        paths[route.path][method] = operation(&route, &mut types);
    }
    json!({
        "openapi": "3.1.0",
        "info": {"title": "toolbus", "version": env!("CARGO_PKG_VERSION")},
        "servers": [{"url": public_url}],
        "security": [{"key": []}],
        "paths": paths,
        "components": {
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
            "schemas": types.take_definitions(true),
        },
    })
}

fn operation(route: &Route, types: &mut SchemaGenerator) -> Value {
    let mut operation = json!({
        "operationId": snake_case(route.name),
        "summary": route.summary.trim(),
        "tags": [route.path.trim_start_matches("/v1").split('/').nth(1)],
        "parameters": parameters(route),
        "responses": {
            "2XX": {"description": "It was done.", "content": (route.describe_reply)(types)},
            "default": {"description": "It was refused.", "content": ErrorBody::describe(types)},
        },
    });
    if let Some(describe_body) = route.describe_body {
        let content = describe_body(types);
        // An absent JSON body is read as `{}`.
        operation["requestBody"] = if content.get("application/json").is_some() {
            json!({"content": content})
        } else {
            json!({"required": true, "content": content})
        };
    }
    if route.access == Access::OPEN {
        operation["security"] = json!([]);
    }
    operation
}

fn parameters(route: &Route) -> Value {
    let parameter = |name: &str, location: &str, json_type: &str| {
        json!({
            "name": name,
            "in": location,
            "required": location == "path",
            "schema": {"type": json_type},
        })
    };
    let in_path = route
        .path
        .split('/')
        .filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'))
        .map(|name| parameter(name, "path", "string"));
    let in_query = (route.query_fields)()
        .iter()
        .map(|field| parameter(&field.name, "query", field.json_type));
    in_path.chain(in_query).collect()
}

fn snake_case(camel_case: &str) -> String {
    let mut name = String::new();
    for letter in camel_case.chars() {
        if letter.is_ascii_uppercase() && !name.is_empty() {
            name.push('_');
        }
        name.push(letter.to_ascii_lowercase());
    }
    name
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_route_describes_its_reply() {
        let document = document("http://localhost");
        for route in super::super::routes() {
            let operation = &document["paths"][route.path][route.method.as_str().to_lowercase()];
            assert_eq!(operation["operationId"], snake_case(route.name));
            let content = operation["responses"]["2XX"]["content"]
                .as_object()
                .unwrap();
            assert!(!content.is_empty(), "{}", route.name);
            for (media_type, described) in content {
                // A file has no schema, and the schema `true` would describe nothing.
                let is_described = media_type == "*/*" || described["schema"].is_object();
                assert!(is_described, "{} as {media_type}", route.name);
            }
        }
    }

    #[test]
    fn an_operation_is_named_after_its_endpoint() {
        let operation = &document("http://localhost")["paths"]["/v1/mcp-servers"]["post"];
        assert_eq!(operation["operationId"], "register_mcp_server");
        assert_eq!(
            operation["summary"],
            "Register an MCP server and its tools."
        );
    }
}

//! The registration of an MCP server, and the manifests that are generated from it.

use serde_json::{Value, json};
use toolbus_schemas::manifest::SideEffects;
use toolbus_schemas::mcp::{NewServer, server_id};
use toolbus_schemas::{CallError, Code, Manifest, Name, closest_match, excerpt, network};
use uuid::Uuid;

use super::ListedTool;
use crate::validation::Schema;

/// A tool id may have 64 bytes, so this leaves 22 for the tool's own name.
const MAX_SERVER_NAME_BYTES: usize = 40;
const MAX_TOOL_NAME_BYTES: usize = 512;
/// The manifest fields that a registration may set for a tool. The others are defined by the
/// server, or shared by all of its tools because they share its process.
const OVERRIDABLE_TOOL_FIELDS: &str = "enabled tool_id tool_name category tags examples validate \
    coerce side_effects idempotent timeout_seconds cache retry circuit_breaker rate_limit \
    max_concurrency lock lock_wait_seconds requires_approval mask_results fallback mcp_tasks";

/// Parses a registration from YAML or JSON, in any encoding that a manifest may have.
pub fn read_server(bytes: &[u8]) -> Result<NewServer, CallError> {
    crate::manifest::parse(&crate::manifest::decode(bytes)?)
}

/// Validates the registration, and builds the manifest that represents the server itself.
pub fn server_manifest(server: &NewServer) -> Result<Manifest, CallError> {
    check(server)?;
    let mut run = json!(server);
    let mut manifest = json!({
        "tool_id": server_id(&server.name),
        "description": "Lists an MCP server's tools.",
        "side_effects": "read",
    });
    if let Value::Object(run) = &mut run {
        run.remove("name");
        run.insert("kind".to_owned(), "mcp_server".into());
        for field in ["permissions", "limits", "pool", "isolation"] {
            if let Some(value) = run.remove(field) {
                manifest[field] = value;
            }
        }
    }
    manifest["run"] = run;
    let manifest = manifest_from_value(manifest).map_err(|mut error| {
        error.message = error.message.replacen("`run.", "`", 1);
        error
    })?;
    // Check each tool's settings now, against a placeholder, rather than only when the server lists
    // that tool.
    for name in server.tools.keys() {
        let any = json!({"name": name, "inputSchema": {}, "annotations": {"readOnlyHint": true}});
        let listed = ListedTool::read(&any.into()).map_err(|problem| invalid("tools", problem))?;
        tool_manifest((Uuid::nil(), &manifest), &listed).map_err(|error| {
            invalid(
                &format!("tools.{name}"),
                format!("is wrong: {}", error.message),
            )
        })?;
    }
    Ok(manifest)
}

fn check(server: &NewServer) -> Result<(), CallError> {
    let NewServer {
        name, command, url, ..
    } = server;
    // The rules about `_` ensure that two servers can never produce the same tool id.
    if !Name::is_valid(name)
        || name.len() > MAX_SERVER_NAME_BYTES
        || name.contains("__")
        || name.ends_with('_')
    {
        let problem = format!(
            "must be 1 to {MAX_SERVER_NAME_BYTES} letters, digits, `-` or `_`, with no `__` and \
             no `_` at its end"
        );
        return Err(invalid("name", problem));
    }
    let has_program_parts =
        !(server.files.is_empty() && server.packages.is_empty() && server.env.is_empty())
            || server.image.is_some();
    match url {
        _ if command.is_empty() == url.is_none() => {
            return Err(invalid("command", "or `url` is required, and not both"));
        }
        None if server.credential.is_some() => {
            return Err(invalid(
                "credential",
                "is for a `url`: a `command` takes `permissions.credentials`",
            ));
        }
        Some(_) if has_program_parts => {
            return Err(invalid(
                "url",
                "takes no `files`, `packages`, `image` or `env`",
            ));
        }
        Some(url) if url.contains("${") || network::origin(url).is_err() => {
            return Err(invalid(
                "url",
                "must be a fixed http:// or https:// URL without a user",
            ));
        }
        _ => {}
    }
    for (tool, field) in server
        .tools
        .iter()
        .flat_map(|(tool, fields)| fields.keys().map(move |field| (tool, field)))
    {
        if field == "enabled" && !server.tools[tool][field].is_boolean() {
            return Err(invalid(
                &format!("tools.{tool}.enabled"),
                "must be true or false",
            ));
        }
        if !OVERRIDABLE_TOOL_FIELDS
            .split(' ')
            .any(|known| known == field)
            || (tool == "*" && field == "tool_id")
        {
            let meant = closest_match(field, OVERRIDABLE_TOOL_FIELDS.split(' '))
                .filter(|meant| meant != field);
            let hint = meant.map_or_else(
                || {
                    format!(
                        "a tool takes: {}",
                        OVERRIDABLE_TOOL_FIELDS.replace(' ', ", ")
                    )
                },
                |meant| format!("did you mean `{meant}`?"),
            );
            return Err(invalid(
                &format!("tools.{tool}.{field}"),
                format!("cannot be set here; {hint}"),
            ));
        }
    }
    Ok(())
}

/// Builds and validates the manifest for one tool of a registered server.
pub fn tool_manifest(
    (server_ref, parent_manifest): (Uuid, &Manifest),
    listed: &ListedTool,
) -> Result<Manifest, CallError> {
    let server = parent_manifest
        .run
        .server()
        .ok_or_else(|| invalid("name", "names no MCP server"))?;
    let name = parent_manifest.server_name().unwrap_or_default();
    if !(1..=MAX_TOOL_NAME_BYTES).contains(&listed.name.len())
        || listed.name.contains(char::is_control)
    {
        return Err(invalid(
            "name",
            format!("must be 1 to {MAX_TOOL_NAME_BYTES} bytes with no control character"),
        ));
    }
    for (field, schema) in [
        ("inputSchema", Some(&listed.input_schema)),
        ("outputSchema", listed.output_schema.as_ref()),
    ] {
        schema
            .map(Schema::compile)
            .transpose()
            .map_err(|problem| invalid(field, problem))?;
    }
    let (side_effects, idempotent) = match crate::mcp::suggested_side_effects(
        listed
            .annotations
            .as_ref()
            .filter(|_| server.trust_annotations),
    ) {
        (SideEffects::Write, idempotent) if server.stateful => (SideEffects::Stateful, idempotent),
        suggested => suggested,
    };
    let (url, credential) = parent_manifest.run.endpoint().unzip();
    let mut manifest = json!({
        "tool_id": tool_id_for(name, &listed.name),
        "tool_name": listed.title,
        "description": listed.description(),
        "parameters_schema": listed.input_schema,
        "result_schema": listed.output_schema,
        "side_effects": side_effects,
        "idempotent": idempotent,
        "pool": parent_manifest.pool,
        "limits": parent_manifest.limits,
        "isolation": parent_manifest.isolation,
        "permissions": parent_manifest.permissions,
        "run": {
            "kind": "mcp",
            "server": name,
            "tool": listed.name,
            "server_ref": server_ref,
            "url": url,
            "credential": credential,
            "stateful": server.stateful,
            "trust_annotations": server.trust_annotations,
            "annotations": listed.annotations,
        },
    });
    let settings = ["*", &listed.name]
        .into_iter()
        .filter_map(|key| server.tools.get(key))
        .flatten();
    for (field, value) in settings.filter(|(field, _)| *field != "enabled") {
        let target = if field == "timeout_seconds" {
            &mut manifest["limits"]
        } else {
            &mut manifest
        };
        target[field] = value.clone();
    }
    manifest_from_value(manifest)
}

/// Returns `SERVER__TOOL` if every model API accepts that name. Otherwise the name is shortened and
/// ends in a hash of the tool's name, so that it does not depend on the server's other tools.
fn tool_id_for(server: &str, tool: &str) -> String {
    let plain = format!("{server}__{tool}");
    if Name::is_valid(&plain) {
        return plain;
    }
    let fnv = tool.bytes().fold(0x811c_9dc5_u32, |hash, byte| {
        (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193)
    });
    let safe = plain.chars().map(|letter| {
        if letter.is_ascii_alphanumeric() || letter == '-' {
            letter
        } else {
            '_'
        }
    });
    format!("{}_{fnv:08x}", safe.take(55).collect::<String>())
}

fn manifest_from_value(value: Value) -> Result<Manifest, CallError> {
    let manifest: Manifest = serde_path_to_error::deserialize(value).map_err(|error| {
        invalid(
            &error.path().to_string(),
            format!("is wrong: {}", excerpt(&error.inner().to_string(), 400)),
        )
    })?;
    crate::manifest::check(&manifest).map(|()| manifest)
}

fn invalid(field: &str, problem: impl std::fmt::Display) -> CallError {
    CallError::for_field(Code::INVALID_MANIFEST, field, problem)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded_config(500))]

        #[test]
        fn aliases_are_safe_and_distinct(
            server in "[a-z-]{1,40}",
            one in "(x{60})?[x._é]{1,4}",
            other in "(x{60})?[x._é]{1,4}",
        ) {
            prop_assert!(Name::is_valid(&tool_id_for(&server, &one)));
            prop_assert_eq!(
                tool_id_for(&server, &one) == tool_id_for(&server, &other),
                one == other
            );
        }
    }

    #[test]
    fn a_wrong_server_is_refused_by_its_field() {
        for (text, said) in [
            ("{name: a__b, command: [x]}", "`name`"),
            ("{name: a}", "`command` or `url`"),
            ("{name: a, comand: [x]}", "did you mean `command`"),
            ("{name: a, url: 'ftp://x'}", "`url`"),
            ("{name: a, url: 'https://x', env: {A: b}}", "takes no"),
            (
                "{name: a, command: [x], credential: c}",
                "permissions.credentials",
            ),
            (
                "{name: a, command: [x], tools: {t: {side_effect: read}}}",
                "did you mean `side_effects`",
            ),
            (
                "{name: a, command: [x], tools: {t: {description: other}}}",
                "cannot be set",
            ),
            (
                "{name: a, command: [x], tools: {t: {enabled: no}}}",
                "true or false",
            ),
            (
                "{name: a, command: [x], tools: {t: {cache: {}}}}",
                "`cache` needs",
            ),
            ("{name: a, command: [x], files: {../x: y}}", "`files.../x`"),
        ] {
            let error = read_server(text.as_bytes())
                .and_then(|server| server_manifest(&server))
                .unwrap_err();
            assert!(
                error.code == Code::INVALID_MANIFEST && error.message.contains(said),
                "{text}: {error}"
            );
        }
    }
}

//! The official conformance suite against `/mcp`. The tools that it asks for come from a server in
//! a sandbox.

use serde_json::{Value, json};

use crate::support::{Stack, ThirdPartyServer, node_command, npm_packages_dir, tool_listing};

const BOTH: &str = "tools-list tools-call-simple-text tools-call-image tools-call-audio tools-call-embedded-resource tools-call-mixed-content \
    tools-call-error tools-call-with-progress json-schema-2020-12 server-sse-multiple-streams dns-rebinding-protection resources-list";
const OLDER: &str =
    "server-initialize server-session-lifecycle ping logging-set-level tools-call-with-logging";
const NEWER: &str = "server-stateless http-header-validation http-custom-header-server-validation sep-2164-resource-not-found \
    tasks-lifecycle tasks-capability-negotiation tasks-wire-fields tasks-request-state-removal tasks-request-headers \
    tasks-dispatch-and-envelope tasks-status-notifications tasks-required-task-error tasks-mrtr-input tasks-mrtr-composition";
/// Each follows `input-required-result-`.
const INPUT: &str = "basic-elicitation basic-sampling basic-list-roots request-state multiple-input-requests multi-round \
    missing-input-response result-type unsupported-methods tampered-state capability-check ignore-extra-params validate-input";
/// The suite gives some answers only half a second, which a busy machine can miss.
const TRIES: usize = 4;

fn fixtures() -> Vec<(Value, &'static str)> {
    let text = json!({"type": "text", "text": "A text."});
    let image = json!({"type": "image", "mimeType": "image/png", "data": "AAAA"});
    let resource = json!({"type": "resource", "resource": {"uri": "test://one", "mimeType": "text/plain", "text": "A resource."}});
    let gives =
        |name, content| tool_listing(name, json!({"steps": [["result", {"content": content}]]}));
    let does = |name, steps| tool_listing(name, json!({"steps": steps}));
    let takes = |name, schema| tool_listing(name, json!({"inputSchema": schema}));
    let reports: Value = (1..=3)
        .flat_map(|step| [json!(["progress", step]), json!(["sleep", 2])])
        .collect();
    let failure = json!([["result", {"isError": true, "content": [text]}]]);
    let needs_sampling = json!([["error", {"code": -32021, "message": "no", "data": {"requiredCapabilities": {"sampling": {}}}}]]);
    let asks = |kind| json!([["need", {"user_name": kind}]]);
    let all = json!([["need", {"a": "elicitation", "b": "sampling", "c": "roots"}]]);
    let rich = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema", "type": "object", "additionalProperties": false,
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {}, "email": {}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"required": ["address"]}, "then": {"required": ["phone"]}, "else": {"required": ["email"]},
    });
    vec![
        (gives("test_simple_text", json!([text])), "never"),
        (gives("test_image_content", json!([image])), "never"),
        (
            gives(
                "test_audio_content",
                json!([{"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}]),
            ),
            "never",
        ),
        (gives("test_embedded_resource", json!([resource])), "never"),
        (
            gives(
                "test_multiple_content_types",
                json!([text, image, resource]),
            ),
            "never",
        ),
        (does("test_error_handling", failure.clone()), "never"),
        (does("test_tool_with_progress", reports.clone()), "never"),
        (does("test_tool_with_logging", reports), "never"),
        (takes("json_schema_2020_12_tool", rich), "never"),
        (
            takes(
                "routed",
                json!({"type": "object", "properties": {"region": {"type": "string", "x-mcp-header": "Region"}}}),
            ),
            "never",
        ),
        (does("test_missing_capability", needs_sampling), "never"),
        (
            does("test_streaming_elicitation", asks("elicitation")),
            "never",
        ),
        (does("test_logging_tool", json!([["progress", 1]])), "never"),
        (does("a_first_tool", json!([])), "never"),
        (does("greet", json!([["greet"]])), "never"),
        (does("slow_compute", json!([["sleep", 1]])), "always"),
        (does("failing_job", failure), "required"),
        (
            does(
                "protocol_error_job",
                json!([["error", {"code": -32603, "message": "broken"}]]),
            ),
            "always",
        ),
        (does("confirm_delete", asks("elicitation")), "always"),
        (
            does(
                "multi_input",
                json!([["need", {"a": "elicitation", "b": "elicitation"}]]),
            ),
            "always",
        ),
        (
            does(
                "test_tool_with_task",
                json!([["need", {"a": "elicitation"}], ["sleep", 6]]),
            ),
            "when_slow",
        ),
        (
            does(
                "test_input_required_result_elicitation",
                asks("elicitation"),
            ),
            "never",
        ),
        (
            does("test_input_required_result_sampling", asks("sampling")),
            "never",
        ),
        (
            does("test_input_required_result_list_roots", asks("roots")),
            "never",
        ),
        (
            does(
                "test_input_required_result_request_state",
                asks("elicitation"),
            ),
            "never",
        ),
        (
            does(
                "test_input_required_result_tampered_state",
                asks("elicitation"),
            ),
            "never",
        ),
        (
            does("test_input_required_result_multiple_inputs", all.clone()),
            "never",
        ),
        (
            does("test_input_required_result_capabilities", all),
            "never",
        ),
        (
            does(
                "test_input_required_result_multi_round",
                json!([["need", {"a": "elicitation"}], ["need", {"b": "elicitation"}]]),
            ),
            "never",
        ),
    ]
}

#[tokio::test]
async fn every_scenario_on_lifecycle_transport_tools_and_tasks_passes_in_both_revisions() {
    // The suite leaves questions unanswered, and each holds a slot.
    let stack = Stack::builder()
        .set("TOOLBUS_CONCURRENCY", 128)
        .start()
        .await;
    stack.set_listed_tools(
        &fixtures()
            .into_iter()
            .map(|(tool, _)| tool)
            .collect::<Vec<_>>(),
    );
    let settings = |(tool, tasks): (Value, _)| {
        (
            tool["name"].as_str().unwrap().to_owned(),
            json!({"tool_id": tool["name"], "mcp_tasks": tasks}),
        )
    };
    let mut server = stack.scripted_server(
        "fixtures",
        json!({"may_ask": true, "tools": fixtures().into_iter().map(settings).collect::<Value>()}),
    );
    server["env"]["IS_MODERN"] = "1".into();
    stack.add_server(server).await;
    let mut keyed = ThirdPartyServer::reserve();
    keyed
        .start(
            "keyed.mjs",
            &format!("{} {}", stack.coordinator.url, stack.key),
        )
        .await;

    let run = async |revision: &str, scenario: &str| {
        let mut suite = node_command("node").await;
        suite
            .arg(
                npm_packages_dir()
                    .await
                    .join("node_modules/.bin/conformance"),
            )
            .current_dir(stack.dir.path());
        suite.args([
            "server",
            "--url",
            &format!("{}/mcp", keyed.url),
            "--scenario",
            scenario,
            "--spec-version",
            revision,
            "--force",
        ]);
        let mut printed = String::new();
        for _ in 0..TRIES {
            let output = suite.output().await.unwrap();
            printed =
                String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
            println!(
                "{revision} {scenario}: {}",
                printed
                    .lines()
                    .rfind(|line| line.contains("Passed:"))
                    .unwrap_or_default()
            );
            if output.status.success() {
                return None;
            }
        }
        Some(printed)
    };
    let mut failures = Vec::new();
    let inputs = INPUT
        .split(' ')
        .map(|name| format!(" input-required-result-{name}"))
        .collect::<String>();
    for (revision, own) in [
        ("2025-11-25", OLDER),
        ("2026-07-28", &format!("{NEWER}{inputs}")),
    ] {
        for scenario in BOTH.split(' ').chain(own.split(' ')) {
            failures.extend(run(revision, scenario).await);
        }
    }
    assert!(failures.is_empty(), "{}", failures.concat());
}

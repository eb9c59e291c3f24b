//! The official conformance suite against `/mcp`. The tools that it asks for come from a server in
//! a sandbox.

use serde_json::{Value, json};

use crate::support::{Stack, ThirdPartyServer, node_command, npm_packages_dir, tool_listing};

/// The scenarios that run under both revisions.
const COMMON_SCENARIOS: &str = "tools-list tools-call-simple-text tools-call-image \
    tools-call-audio tools-call-embedded-resource tools-call-mixed-content \
    tools-call-error tools-call-with-progress json-schema-2020-12 server-sse-multiple-streams \
    dns-rebinding-protection resources-list";
const SCENARIOS_2025: &str =
    "server-initialize server-session-lifecycle ping logging-set-level tools-call-with-logging";
const SCENARIOS_2026: &str = "server-stateless http-header-validation \
    http-custom-header-server-validation sep-2164-resource-not-found \
    tasks-lifecycle tasks-capability-negotiation tasks-wire-fields tasks-request-state-removal \
    tasks-request-headers \
    tasks-dispatch-and-envelope tasks-status-notifications tasks-required-task-error \
    tasks-mrtr-input tasks-mrtr-composition";
/// More scenarios of the 2026 revision. The full name of each starts with `input-required-result-`.
const INPUT_SCENARIOS: &str = "basic-elicitation basic-sampling basic-list-roots request-state \
    multiple-input-requests multi-round \
    missing-input-response result-type unsupported-methods tampered-state capability-check \
    ignore-extra-params validate-input";
/// How often a scenario may be run. The suite allows only half a second for some responses, which a
/// busy machine can miss.
const MAX_TRIES: usize = 4;

/// Returns each tool that the suite calls, with its `mcp_tasks` setting.
fn fixtures() -> Vec<(Value, &'static str)> {
    let text = json!({"type": "text", "text": "A text."});
    let image = json!({"type": "image", "mimeType": "image/png", "data": "AAAA"});
    let resource = json!({
        "type": "resource",
        "resource": {"uri": "test://one", "mimeType": "text/plain", "text": "A resource."},
    });
    let with_content =
        |name, content| tool_listing(name, json!({"steps": [["result", {"content": content}]]}));
    let with_steps = |name, steps| tool_listing(name, json!({"steps": steps}));
    let with_schema = |name, schema| tool_listing(name, json!({"inputSchema": schema}));
    let reports: Value = (1..=3)
        .flat_map(|step| [json!(["progress", step]), json!(["sleep", 2])])
        .collect();
    let failure = json!([["result", {"isError": true, "content": [text]}]]);
    let needs_sampling = json!([
        [
            "error",
            {"code": -32021, "message": "no", "data": {"requiredCapabilities": {"sampling": {}}}},
        ],
    ]);
    let asks = |kind| json!([["need", {"user_name": kind}]]);
    let all = json!([["need", {"a": "elicitation", "b": "sampling", "c": "roots"}]]);
    let rich_schema = json!({
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "type": "object",
        "additionalProperties": false,
        "$defs": {"address": {"$anchor": "addressDef", "type": "object"}},
        "properties": {"address": {"$ref": "#/$defs/address"}, "phone": {}, "email": {}},
        "allOf": [{"anyOf": [{"required": ["phone"]}, {"required": ["email"]}]}],
        "if": {"required": ["address"]},
        "then": {"required": ["phone"]},
        "else": {"required": ["email"]},
    });
    vec![
        (with_content("test_simple_text", json!([text])), "never"),
        (with_content("test_image_content", json!([image])), "never"),
        (
            with_content(
                "test_audio_content",
                json!([{"type": "audio", "mimeType": "audio/wav", "data": "AAAA"}]),
            ),
            "never",
        ),
        (
            with_content("test_embedded_resource", json!([resource])),
            "never",
        ),
        (
            with_content(
                "test_multiple_content_types",
                json!([text, image, resource]),
            ),
            "never",
        ),
        (with_steps("test_error_handling", failure.clone()), "never"),
        (
            with_steps("test_tool_with_progress", reports.clone()),
            "never",
        ),
        (with_steps("test_tool_with_logging", reports), "never"),
        (
            with_schema("json_schema_2020_12_tool", rich_schema),
            "never",
        ),
        (
            with_schema(
                "routed",
                json!({
                    "type": "object",
                    "properties": {"region": {"type": "string", "x-mcp-header": "Region"}},
                }),
            ),
            "never",
        ),
        (
            with_steps("test_missing_capability", needs_sampling),
            "never",
        ),
        (
            with_steps("test_streaming_elicitation", asks("elicitation")),
            "never",
        ),
        (
            with_steps("test_logging_tool", json!([["progress", 1]])),
            "never",
        ),
        (with_steps("a_first_tool", json!([])), "never"),
        (with_steps("greet", json!([["greet"]])), "never"),
        (with_steps("slow_compute", json!([["sleep", 1]])), "always"),
        (with_steps("failing_job", failure), "required"),
        (
            with_steps(
                "protocol_error_job",
                json!([["error", {"code": -32603, "message": "broken"}]]),
            ),
            "always",
        ),
        (with_steps("confirm_delete", asks("elicitation")), "always"),
        (
            with_steps(
                "multi_input",
                json!([["need", {"a": "elicitation", "b": "elicitation"}]]),
            ),
            "always",
        ),
        (
            with_steps(
                "test_tool_with_task",
                json!([["need", {"a": "elicitation"}], ["sleep", 6]]),
            ),
            "when_slow",
        ),
        (
            with_steps(
                "test_input_required_result_elicitation",
                asks("elicitation"),
            ),
            "never",
        ),
        (
            with_steps("test_input_required_result_sampling", asks("sampling")),
            "never",
        ),
        (
            with_steps("test_input_required_result_list_roots", asks("roots")),
            "never",
        ),
        (
            with_steps(
                "test_input_required_result_request_state",
                asks("elicitation"),
            ),
            "never",
        ),
        (
            with_steps(
                "test_input_required_result_tampered_state",
                asks("elicitation"),
            ),
            "never",
        ),
        (
            with_steps("test_input_required_result_multiple_inputs", all.clone()),
            "never",
        ),
        (
            with_steps("test_input_required_result_capabilities", all),
            "never",
        ),
        (
            with_steps(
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
        for _ in 0..MAX_TRIES {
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
    let inputs = INPUT_SCENARIOS
        .split(' ')
        .map(|name| format!(" input-required-result-{name}"))
        .collect::<String>();
    for (revision, own) in [
        ("2025-11-25", SCENARIOS_2025),
        ("2026-07-28", &format!("{SCENARIOS_2026}{inputs}")),
    ] {
        for scenario in COMMON_SCENARIOS.split(' ').chain(own.split(' ')) {
            failures.extend(run(revision, scenario).await);
        }
    }
    assert!(failures.is_empty(), "{}", failures.concat());
}

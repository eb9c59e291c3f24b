//! Calls that are made on a schedule or on an event.

use chrono::{DateTime, Datelike, TimeDelta, Utc};
use serde_json::{Value, json};
use toolbus_client::schemas::api::TriggerInfo;
use toolbus_client::schemas::event::COMPLETED;
use toolbus_client::{Code, Request};

use crate::support::{
    BINARY, MockUpstream, Stack, assert_success, code, eventually, json_ok, merge,
};

/// A schedule that comes too rarely to fire during a test.
const LEAP_DAYS: &str = "0 0 29 2 *";

async fn put(stack: &Stack, name: &str, definition: Value) -> Value {
    let path = format!("/v1/triggers/{name}");
    stack.admin_request("PUT", &path, definition).await
}

async fn show(stack: &Stack, name: &str) -> TriggerInfo {
    stack.http.trigger(name).await.unwrap()
}

/// Registers tools that return their parameters.
async fn add_echoes(stack: &Stack, tool_ids: &[&str], more: Value) {
    for tool_id in tool_ids {
        let usual = json!({
            "tool_id": tool_id,
            "description": "For a test.",
            "run": {"kind": "builtin", "name": "echo"},
        });
        stack.register(merge(usual, more.clone())).await;
    }
}

/// Waits until no event can fire anything more. A call, its pending audit entry, its waiting event
/// and the call that this makes each exist before the one before it is gone.
async fn wait_until_quiet(stack: &Stack) {
    const IS_QUIET: &str = "
        SELECT NOT EXISTS (
                SELECT FROM executions WHERE status IS NULL AND wait IS DISTINCT FROM 'approval')
            AND NOT EXISTS (SELECT FROM audit_pending)
            AND NOT EXISTS (SELECT FROM trigger_events)";
    let mut database = stack.database().await;
    let is_quiet = async || {
        let query = sqlx::query_scalar(IS_QUIET);
        query.fetch_one(&mut database).await.unwrap()
    };
    eventually("every event has fired", is_quiet).await;
}

async fn calls_of(stack: &Stack, tool_id: &str) -> i64 {
    let condition = format!("tool_id = '{tool_id}'");
    stack.count_executions(&condition).await
}

/// Returns one field of the parameters of each logged run that has it, in sorted order.
fn logged(stack: &Stack, field: &str) -> Vec<String> {
    let read = |line: String| {
        let parameters: Value = serde_json::from_str(&line).ok()?;
        Some(parameters[field].as_str()?.to_owned())
    };
    let mut values: Vec<_> = stack.effects().into_iter().filter_map(read).collect();
    values.sort();
    values
}

#[tokio::test]
async fn each_due_time_and_event_fires_once_though_a_coordinator_is_killed() {
    let stack = Stack::start().await;
    let survivor = stack.add_node("coordinator", &[]).await;
    stack.add_logging_tool("log", json!({})).await;
    // Firings are now recorded but cannot be noted, as if their coordinator died in between.
    stack
        .execute_sql("ALTER TABLE triggers ADD CONSTRAINT unnoted CHECK (last_firing IS NULL)")
        .await;
    let on_events = json!({
        "tool_id": "log",
        "parameters": {"id": "${event.data.invocation_id}"},
        "events": ["completed"],
        "tools": ["echo"],
    });
    put(&stack, "events", on_events).await;
    let ids = Vec::from_iter((10..30).map(|number| format!("call-{number}")));
    let call = async |ids: &[String]| {
        for id in ids {
            stack
                .submit(Request::new("echo", json!({})).with_id(id))
                .await;
        }
    };
    call(&ids[..10]).await;
    let every_second = json!({
        "tool_id": "log",
        "parameters": {"at": "${scheduled_at}"},
        "cron": "* * * * * *",
    });
    let first_at = put(&stack, "clock", every_second).await["next_at"].take();
    let have_fired = async || !logged(&stack, "id").is_empty() && !logged(&stack, "at").is_empty();
    eventually("both fire", have_fired).await;
    call(&ids[10..]).await;

    stack.coordinator.kill().await;
    let killed_at = Utc::now();
    stack
        .execute_sql("ALTER TABLE triggers DROP CONSTRAINT unnoted")
        .await;
    let http = toolbus_client::Http::new(&survivor.url, &stack.key).unwrap();
    let has_caught_up = async || {
        let clock = http.trigger("clock").await.unwrap();
        assert!(clock.last_refusal.is_none(), "{clock:?}");
        clock.next_at.unwrap() > killed_at + TimeDelta::seconds(2)
    };
    eventually("the schedule catches up", has_caught_up).await;
    http.remove_trigger("clock").await.unwrap();
    wait_until_quiet(&stack).await;

    assert_eq!(logged(&stack, "id"), ids);
    let first_at: DateTime<Utc> = serde_json::from_value(first_at).unwrap();
    let times = logged(&stack, "at");
    assert!(times.len() > 2);
    for (time, seconds) in times.iter().zip(0..) {
        let expected = first_at + TimeDelta::seconds(seconds);
        assert_eq!(time.parse(), Ok(expected), "{times:?}");
    }
}

#[tokio::test]
async fn after_downtime_every_event_fires_and_a_schedule_fires_once() {
    let mut stack = Stack::start().await;
    stack.add_logging_tool("log", json!({})).await;
    stack.add_gated_tool("slow", json!({})).await;
    let parameters = json!({"at": "${scheduled_at}", "id": "from the schedule"});
    let schedule = json!({"tool_id": "log", "parameters": parameters, "cron": LEAP_DAYS});
    let next_at = put(&stack, "leap", schedule).await["next_at"].take();
    let on_events = json!({
        "tool_id": "log",
        "parameters": {"id": "${event.subject}"},
        "events": [COMPLETED],
        "tools": ["slow"],
    });
    put(&stack, "events", on_events).await;
    stack
        .submit(Request::new("slow", json!({})).with_id("meanwhile"))
        .await;
    stack.wait_for_effects(1).await;

    stack.coordinator.kill().await;
    stack.open_gate();
    stack.events.wait_for_event(COMPLETED, "meanwhile").await;
    stack
        .execute_sql(
            "UPDATE triggers SET scheduled_at = '2004-02-29Z', due_at = '2004-02-29Z'
            WHERE name = 'leap'",
        )
        .await;
    stack.coordinator = stack.add_node("coordinator", &[]).await;
    stack.http = stack.http_as(&stack.key);
    let has_fired = async || show(&stack, "leap").await.last_firing.is_some();
    eventually("the schedule fires", has_fired).await;
    wait_until_quiet(&stack).await;

    let leap = show(&stack, "leap").await;
    assert_eq!(json!(leap.next_at), next_at);
    let latest = format!("{}-02-29T00:00:00Z", leap.next_at.unwrap().year() - 4);
    assert_eq!(logged(&stack, "at"), [latest]);
    assert_eq!(logged(&stack, "id"), ["from the schedule", "meanwhile"]);
}

#[tokio::test]
async fn only_recorded_events_of_its_tenant_and_tools_fire_a_trigger() {
    let stack = Stack::start().await;
    add_echoes(&stack, &["sink", "crm_old"], json!({"version": "1.0.0"})).await;
    add_echoes(&stack, &["crm_new"], json!({"version": "2.0.0"})).await;
    let call = async |tool_id, id| {
        let request = Request::new(tool_id, json!({})).with_id(id);
        stack.send(request).await
    };
    assert_success(&call("crm_new", "before").await);
    let definition = json!({
        "tool_id": "sink",
        "parameters": {"event": "${event}"},
        "events": ["completed"],
        "tools": ["crm_*@^2", "echo"],
    });
    put(&stack, "t", definition).await;
    // The trigger would match this hook's tool and its step, if calls for hooks fired anything.
    let run = json!({"kind": "workflow", "steps": {"only": {"tool_id": "echo"}}, "result": {}});
    let judge = json!({"version": "2.0.0", "run": run});
    add_echoes(&stack, &["crm_judge"], judge).await;
    let hook = json!({"tools": ["crm_new"], "when": "after", "tool_id": "crm_judge"});
    stack.admin_request("PUT", "/v1/hooks/h", hook).await;

    let forged = stack.events.wait_for_event(COMPLETED, "before").await;
    let forged = merge(forged, json!({"id": "forged", "time": Utc::now()})).to_string();
    let exchange = &stack.topology.events_exchange;
    stack
        .amqp
        .publish_to(exchange, COMPLETED, forged.as_bytes(), Default::default())
        .await;
    let other = json!({"tenant_id": "other"});
    let other = stack.new_key(other).await;
    assert_success(&stack.call_as(&other, "echo", json!({})).await);
    assert_success(&call("crm_old", "another-version").await);
    assert_success(&call("sink", "another-tool").await);
    assert_eq!(code(&call("crm_x", "failed").await), Code::TOOL_NOT_FOUND);
    assert_success(&call("crm_new", "real").await);
    wait_until_quiet(&stack).await;

    assert_eq!(stack.count_executions("purpose = 'hook'").await, 2);
    let made = stack.count_executions("invocation_id LIKE 'toolbus.%' AND purpose IS NULL");
    assert_eq!(made.await, 1);
    let firing = show(&stack, "t").await.last_firing.unwrap();
    let id = firing.invocation_id.unwrap();
    let response = json!(stack.wait_for_outcome(&id).await);
    let published = stack.events.wait_for_event(COMPLETED, "real").await;
    assert_eq!(response["result"]["event"], published);
    assert_eq!(response["metadata"], json!({"triggers": ["t"]}));

    // No caller can take the id of a later firing.
    let request = Request::new("sink", json!({})).with_id(format!("{id}2"));
    assert_eq!(code(&stack.send(request).await), Code::MALFORMED);
}

#[tokio::test]
async fn no_trigger_feeds_itself() {
    let stack = Stack::start().await;
    let echoes = [
        "own", "ping", "pong", "step", "c0", "c1", "c2", "c3", "c4", "c5",
    ];
    add_echoes(&stack, &echoes, json!({})).await;
    let schema = json!({"parameters_schema": {"required": ["absent"]}});
    add_echoes(&stack, &["strict", "strict_step"], schema).await;
    for (tool_id, step) in [("flow", "step"), ("failing_flow", "strict_step")] {
        let run = json!({"kind": "workflow", "steps": {"only": {"tool_id": step}}});
        let manifest = json!({"tool_id": tool_id, "description": "For a test.", "run": run});
        stack.register(manifest).await;
    }
    for (on, tool_id) in [
        ("own", "own"),
        ("ping", "pong"),
        ("pong", "ping"),
        ("step", "flow"),
        // A refused call is not stored, and so has to be traced in another way.
        ("strict", "strict"),
        ("strict_step", "failing_flow"),
        ("c0", "c1"),
        ("c1", "c2"),
        ("c2", "c3"),
        ("c3", "c4"),
        ("c4", "c5"),
    ] {
        let events = ["completed", "failed"];
        let definition = json!({"tool_id": tool_id, "events": events, "tools": [on]});
        put(&stack, &format!("on_{on}"), definition).await;
    }
    let watcher = json!({"tool_id": "echo", "events": ["failed"], "tools": ["strict*"]});
    put(&stack, "watcher", watcher).await;
    for tool_id in ["own", "ping", "step", "strict", "strict_step", "c0"] {
        stack.call(tool_id, json!({})).await;
    }
    wait_until_quiet(&stack).await;

    for (tool_id, expected) in [
        ("own", 2),
        ("ping", 2),
        ("pong", 1),
        ("flow", 1),
        ("step", 2),
        ("strict", 2),
        ("failing_flow", 1),
        ("strict_step", 2),
        // Another trigger does fire on the refused calls that those led to.
        ("echo", 4),
        ("c4", 1),
        ("c5", 0),
    ] {
        assert_eq!(calls_of(&stack, tool_id).await, expected, "{tool_id}");
    }
    for (name, expected) in [
        ("on_strict", Code::SCHEMA_VIOLATION),
        ("on_c4", Code::TOO_LARGE),
    ] {
        let firing = show(&stack, name).await.last_refusal.unwrap();
        assert_eq!(firing.refusal.unwrap().code, expected, "{name}");
    }
}

#[tokio::test]
async fn a_trigger_has_its_creators_rights_and_stops_without_them() {
    let stack = Stack::start().await;
    add_echoes(&stack, &["sink", "source"], json!({})).await;
    let definition = json!({"tool_id": "sink", "events": ["completed"], "tools": ["source"]});
    let put_as = async |key: &str, name: &str, definition: &Value| {
        let path = format!("/v1/triggers/{name}");
        stack.http_request(key, "PUT", &path, definition).await.0
    };
    for not_allowed in [
        json!({"role": "agent"}),
        json!({"role": "approver"}),
        json!({"role": "admin", "tools": ["source"]}),
    ] {
        let key = stack.new_key(not_allowed).await;
        assert_eq!(put_as(&key, "t", &definition).await, 403);
    }
    for name in ["revoked", "expired"] {
        let key = stack.new_key(json!({"role": "admin"})).await;
        assert_eq!(put_as(&key, name, &definition).await, 200);
    }
    let fire = async |more| {
        assert_success(&stack.call_as(&stack.key, "source", more).await);
        wait_until_quiet(&stack).await;
    };
    fire(json!({})).await;
    let key_id = show(&stack, "revoked").await.key_id;
    let condition = format!("tool_id = 'sink' AND key_id = '{key_id}'");
    assert_eq!(stack.count_executions(&condition).await, 1);

    stack.http.revoke_key(&key_id).await.unwrap();
    let key_id = show(&stack, "expired").await.key_id;
    let expire = format!("UPDATE keys SET expires_at = now() WHERE id = '{key_id}'");
    stack.execute_sql(&expire).await;
    fire(json!({})).await;
    assert_eq!(calls_of(&stack, "sink").await, 2);
    let listed = String::from_utf8(stack.command(&["trigger", "list"]).await.stdout).unwrap();
    for reason in [
        "stopped: its key has been revoked",
        "stopped: its key has expired",
    ] {
        assert!(listed.contains(reason), "{listed}");
    }

    // Another key starts it again, and the tenant's rules apply to it as to any caller.
    let changes = [
        ("PUT", "/v1/tenant", json!({"require_project": true})),
        ("PUT", "/v1/projects/p", json!({})),
        ("POST", "/v1/projects/p/tools", json!({"tool_id": "s*"})),
    ];
    for (method, path, body) in changes {
        stack.admin_request(method, path, body).await;
    }
    assert_eq!(put_as(&stack.key, "revoked", &definition).await, 403);
    let in_project = json!({"project_id": "p"});
    put(&stack, "revoked", merge(definition, in_project.clone())).await;
    fire(json!({"agent_context": in_project})).await;
    let condition = "tool_id = 'sink' AND project_id = 'p' AND status = 'success'";
    assert_eq!(stack.count_executions(condition).await, 1);
    stack
        .put_policy(
            "no",
            r#"deny contains "not now" if input.tool.tool_id == "sink""#,
        )
        .await;
    fire(json!({"agent_context": in_project})).await;
    let shown = stack.command(&["trigger", "show", "revoked"]).await;
    let shown = String::from_utf8(shown.stdout).unwrap();
    assert!(shown.contains("not now"), "{shown}");
}

#[tokio::test]
async fn the_guide_posts_approvals_to_slack() {
    let slack = MockUpstream::start(|_| json_ok(json!({"ok": true, "channel": "C", "ts": "1"})));
    let slack = slack.await;
    let stack = slack.stack_builder().start().await;
    std::fs::write(stack.dir.path().join("token"), "the-token").unwrap();
    stack
        .command_json(&[
            "connect",
            "slack",
            "--base-url",
            &slack.url,
            "--file",
            "token",
        ])
        .await;
    let guide = include_str!("../../docs/triggers.md");
    let mut examples = guide.split("```sh").skip(1);
    let example = examples.find(|text| text.contains("slack__post_message"));
    let (example, _) = example.unwrap().split_once("```").unwrap();
    let output = tokio::process::Command::new("sh")
        .args(["-c", &example.replacen("toolbus", r#""$0""#, 1)])
        .arg(BINARY)
        .envs(stack.client_variables(&stack.key))
        .output()
        .await
        .unwrap();
    assert!(output.status.success(), "{output:?}");

    add_echoes(&stack, &["refund"], json!({"requires_approval": true})).await;
    let request = Request::new("refund", json!({"amount": 7})).with_id("r-1");
    stack.submit(request).await;
    eventually("Slack is called", async || slack.request_count() > 0).await;
    stack.approve("r-1").await;
    assert_success(&stack.wait_for_outcome("r-1").await);
    wait_until_quiet(&stack).await;

    let posted = slack.take_only_request();
    assert_eq!(posted.uri.path(), "/chat.postMessage");
    assert_eq!(posted.header("authorization"), "Bearer the-token");
    let body = posted.json();
    assert_eq!(body["channel"], "C0123456789");
    assert_eq!(body["text"], "refund waits for approval.");
    let shown = &body["blocks"][0]["text"]["text"];
    assert_eq!(shown, "refund waits for approval, as call r-1.");
}

#[tokio::test]
async fn hooks_and_triggers_follow_a_folder_and_an_export_holds_no_secret() {
    let stack = Stack::start().await;
    let folder = stack.dir.path();
    let write = |path: &str, content: &str| {
        let path = folder.join(path);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, content).unwrap();
    };
    let read = |path: &str| std::fs::read_to_string(folder.join(path)).unwrap();
    let apply = async |arguments: &[&str]| {
        let arguments = [&["apply"], arguments].concat();
        stack.command_json(&arguments).await["changes"].take()
    };
    let tool = "tool_id: pay\ndescription: Pays.\nrun: {kind: builtin, name: echo}\n";
    let schema = "parameters_schema: {properties: {pin: {x-sensitive: true}}}\n";
    write("git/tools/pay.yaml", &format!("{tool}{schema}"));
    write(
        "git/hooks/h.yaml",
        "{tools: [crm_*], when: before, tool_id: pay}",
    );
    let long_number = "12345678901234567890123.10";
    let leap = format!(
        r#"{{"tool_id": "pay", "cron": "{LEAP_DAYS}", "parameters": {{"n": {long_number}}}}}"#
    );
    write("git/triggers/leap.json", &leap);
    write(
        "git/triggers/t.yaml",
        "tool_id: pay\nevents: [completed]\ntools: [echo]\n\
         parameters: {pin: open-sesame, note: old, of: '${event.data.tool_id}'}\n",
    );
    let all = [
        "register tool pay",
        "set hook h",
        "set trigger leap",
        "set trigger t",
    ];
    let first_key = stack.new_key(json!({"role": "admin"})).await;
    assert_eq!(apply(&["git", "--key", &first_key]).await, json!(all));

    // The value stays masked even when the tool no longer asks for that.
    write("git/tools/pay.yaml", tool);
    stack
        .command_json(&["tool", "add", "git/tools/pay.yaml"])
        .await;
    stack.command_json(&["export", "copy"]).await;
    assert_eq!(apply(&["copy", "--prune"]).await, json!([]));
    assert!(read("copy/triggers/leap.json").contains(long_number));
    let exported = read("copy/triggers/t.yaml");
    assert!(exported.contains("[secret]") && !exported.contains("sesame"));
    let in_the_clear = "
        SELECT EXISTS (SELECT FROM triggers WHERE position('sesame' IN sealed) > 0)
            OR EXISTS (SELECT FROM audit_pending p WHERE p::text LIKE '%sesame%')
            OR EXISTS (SELECT FROM audit a WHERE a::text LIKE '%sesame%')";
    let query = sqlx::query_scalar::<_, bool>(in_the_clear);
    assert!(!query.fetch_one(&mut stack.database().await).await.unwrap());

    let other = json!({"tenant_id": "other", "role": "admin"});
    let other = stack.new_key(other).await;
    let refused = stack.command(&["apply", "copy", "--key", &other]).await;
    assert!(String::from_utf8_lossy(&refused.stderr).contains("triggers/t has `[secret]`"));

    // Applying gives a new key to what has lost its own, and an edit keeps the secret.
    let hook = stack.command_json(&["hook", "show", "h"]).await;
    let first_key_id = hook["key_id"].as_str().unwrap();
    stack.http.revoke_key(first_key_id).await.unwrap();
    write("copy/triggers/t.yaml", &exported.replace("old", "new"));
    assert_eq!(apply(&["copy"]).await, json!(all[1..]));
    assert_success(&stack.call("echo", json!({})).await);
    wait_until_quiet(&stack).await;
    let id = show(&stack, "t").await.last_firing.unwrap().invocation_id;
    let call = json!(stack.http.execution(&id.unwrap()).await.unwrap());
    assert_eq!(call["parameters"]["pin"], "[secret]");
    let expected = json!({"pin": "open-sesame", "note": "new", "of": "echo"});
    assert_eq!(call["result"], expected);

    // A tenant's copy of a tool that runs code follows its settings, and not the folder.
    stack
        .execute_sql(
            "INSERT INTO tools
            SELECT (jsonb_populate_record(t, jsonb_build_object(
                'id', gen_random_uuid(), 'owner', 'acme'))).*
            FROM tools t WHERE tool_id = 'run_script'",
        )
        .await;
    let code_on = json!({"features": {"code": true}});
    stack.admin_request("PUT", "/v1/tenant", code_on).await;
    let tools = stack.http.tools().await.unwrap();
    assert!(
        tools
            .iter()
            .any(|tool| tool.tool_id == "run_script" && !tool.shared)
    );
    let exported = stack.command_json(&["export", "copy", "--replace"]).await;
    assert_eq!(exported["tools"], 1);

    let set_hook = [
        "hook", "set", "stray", "pay", "--when", "after", "--tool", "x",
    ];
    stack.command_json(&set_hook).await;
    let set_trigger = ["trigger", "set", "stray", "pay", "--cron", LEAP_DAYS];
    stack.command_json(&set_trigger).await;
    let removals = json!(["remove trigger stray", "remove hook stray"]);
    assert_eq!(apply(&["copy", "--prune"]).await, removals);
}

#[tokio::test]
async fn bad_definitions_are_refused_and_every_limit_holds() {
    let stack = Stack::start().await;
    let schema = json!({"properties": {"pin": {"x-sensitive": true}}});
    add_echoes(&stack, &["pay"], json!({"parameters_schema": schema})).await;
    let refusal = async |path: &str, body: Value| {
        let (status, answer) = stack.http_request(&stack.key, "PUT", path, &body).await;
        assert!((400..500).contains(&status), "{body}: {answer}");
        answer["error"]["message"].as_str().unwrap().to_owned()
    };
    let schedule = |more| merge(json!({"tool_id": "pay", "cron": LEAP_DAYS}), more);
    let on_events = |more| merge(json!({"tool_id": "pay", "events": ["failed"]}), more);
    let reading = |text: &str| json!({"parameters": {"a": text}});
    for (definition, expected) in [
        (json!({"tool_id": "pay"}), "either `cron` or `events`"),
        (schedule(json!({"events": ["failed"]})), "not both"),
        (schedule(json!({"tool_id": "absent"})), "absent"),
        (schedule(json!({"cron": "daily"})), "not a cron expression"),
        (schedule(json!({"cron": "0 0 * * *\0"})), "one line"),
        (schedule(json!({"cron": "0 0 30 2 *"})), "matches no date"),
        (schedule(json!({"timezone": "Berlin"})), "IANA"),
        (schedule(json!({"tools": ["echo"]})), "goes with `events`"),
        (schedule(json!({"project_id": ""})), "project_id"),
        (schedule(json!({"when": "now"})), "unknown field"),
        (schedule(reading("${event}")), "scheduled_at"),
        (schedule(reading("${")), "JMESPath"),
        (schedule(reading(&"x".repeat(70_000))), "64 KiB"),
        (schedule(json!({"parameters": {"pin": "[secret]"}})), "/pin"),
        (on_events(json!({"events": ["started"]})), "`failed` and"),
        (on_events(json!({"events": ["failed", "failed"]})), "twice"),
        (on_events(json!({"timezone": "UTC"})), "goes with `cron`"),
        (on_events(json!({"tools": []})), "1 to 100"),
        (on_events(reading("${event.tool_id}")), "`event.data`"),
    ] {
        let message = refusal("/v1/triggers/t", definition).await;
        assert!(message.contains(expected), "{expected}: {message}");
    }
    let hook = json!({"tools": ["crm_*"], "when": "before", "tool_id": "pay"});
    for (more, expected) in [
        (json!({"tools": []}), "1 to 100"),
        (json!({"when": "during"}), "before"),
        (json!({"tool_id": "absent"}), "absent"),
    ] {
        let message = refusal("/v1/hooks/h", merge(hook.clone(), more)).await;
        assert!(message.contains(expected), "{expected}: {message}");
    }

    // An expression that fails refuses its firing, and is not quoted if it is sensitive.
    for field in ["note", "pin"] {
        let parameters = json!({field: "by ${event.data.session_id}"});
        put(&stack, field, on_events(json!({"parameters": parameters}))).await;
    }
    stack.call("absent", json!({})).await;
    wait_until_quiet(&stack).await;
    for (name, is_quoted) in [("note", true), ("pin", false)] {
        let firing = show(&stack, name).await.last_refusal.unwrap();
        assert_eq!(firing.invocation_id, None);
        let message = firing.refusal.unwrap().message;
        assert_eq!(message.contains("session_id"), is_quoted, "{message}");
    }

    stack
        .execute_sql(
            "UPDATE triggers SET due_at = now() + interval '1 h' WHERE name = 'note';
            INSERT INTO trigger_events (trigger_id, kind, execution_id, tool_id, attempts, fallbacks)
            SELECT id, 'failed', id, '', 0, 0 FROM triggers, generate_series(1, 9999)
            WHERE name = 'note'",
        )
        .await;
    for _ in 0..3 {
        stack.call("absent", json!({})).await;
    }
    let has_dropped = async || show(&stack, "note").await.dropped_events == 2;
    eventually("two events are dropped", has_dropped).await;
    assert_eq!(show(&stack, "note").await.waiting_events, 10_000);

    for (kind, definition, room) in [("triggers", schedule(json!({})), 62), ("hooks", hook, 32)] {
        // The first is stored twice, since a full tenant can still replace one.
        for number in (0..room).chain([0]) {
            let path = format!("/v1/{kind}/n{number}");
            stack.admin_request("PUT", &path, definition.clone()).await;
        }
        let message = refusal(&format!("/v1/{kind}/more"), definition).await;
        assert!(message.contains("a tenant may have"), "{message}");
    }
}

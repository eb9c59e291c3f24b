//! Resident functions: what their calls share, what they do not, and how their processes end.

use futures::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use toolbus_client::{Code, Request, Response};

use crate::support::{
    SHORT_LEASE_SECONDS, Stack, assert_success, code, count_processes_with, eventually, merge,
    python_stack_builder, result,
};

/// What every function here starts with. `PROCESS` tells one process from another.
const PRELUDE: &str = r#"
import asyncio, os, sys, time, uuid
from pathlib import Path
PROCESS = str(uuid.uuid4())
DIR = Path(os.environ["DIR"])
def note(text):
    with open(DIR / "log", "a") as log:
        log.write(f"{text}\n")
async def gate():
    while not (DIR / "gate").exists():
        await asyncio.sleep(0.02)
"#;
/// A function that runs the code that each call gives it.
const EVALUATE: &str = r#"
def run(code, context, file=None):
    exec(code, globals(), {"context": context, "file": file})
    return PROCESS
"#;
const EVALUATE_ASYNC: &str = r#"
async def run(code, context):
    scope = {}
    exec(f"async def body(context): {code}", globals(), scope)
    await scope["body"](context)
    return PROCESS
"#;

/// Registers the resident function `t`. Its command line holds the stack's process marker.
async fn add_function(stack: &Stack, source: &str, more: Value) {
    let file = format!("{}.py", stack.process_marker());
    let schema = json!({"type": "object", "properties": {"code": {}, "file": {"type": "string"}}});
    let mut manifest =
        stack.shell_manifest("t", "", merge(json!({"parameters_schema": schema}), more));
    manifest["run"] = json!({
        "kind": "python",
        "handler": format!("{file}:run"),
        "resident": true,
        "files": {file: format!("{PRELUDE}{source}")},
        "env": manifest["run"]["env"],
    });
    stack.register(manifest).await;
}

async fn stack_with(source: &str, more: Value) -> Stack {
    let stack = python_stack_builder().await.start().await;
    add_function(&stack, source, more).await;
    stack
}

fn request(code: &str) -> Request {
    Request::new("t", json!({"code": code}))
}

fn request_with_timeout(code: &str, seconds: f64) -> Request {
    let limits = json!({"timeout_seconds": seconds});
    Request {
        resource_limits: serde_json::from_value(limits).unwrap(),
        ..request(code)
    }
}

/// Returns which process serves a call now.
async fn serving_process(stack: &Stack) -> Value {
    result(&stack.send(request("pass")).await)
}

async fn log_of(stack: &Stack, response: &Response) -> String {
    let id = response.invocation_id.as_ref().unwrap();
    let found = stack.http.execution(id).await.unwrap();
    found.history.log.unwrap_or_default()
}

#[tokio::test]
async fn each_call_gets_its_own_arguments_whatever_the_last_one_gave() {
    let source = r#"
import weakref
def run(a, context, b="no b", *, c="no c", unused=weakref.proxy(set()), **more):
    return [a, b, c, more, context.invocation_id]
"#;
    let stack = stack_with(source, json!({})).await;
    for (parameters, expected) in [
        (json!({"a": 1, "b": 2}), Some(json!([1, 2, "no c", {}]))),
        (json!({"a": 3, "b": 4}), Some(json!([3, 4, "no c", {}]))),
        (json!({"a": 5, "c": 6}), Some(json!([5, "no b", 6, {}]))),
        (json!({"b": 7}), None),
        (json!({"b": 8}), None),
        (
            json!({"a": 9, "d": 0}),
            Some(json!([9, "no b", "no c", {"d": 0}])),
        ),
    ] {
        let response = stack.send(Request::new("t", parameters)).await;
        let Some(Value::Array(mut expected)) = expected else {
            assert_eq!(code(&response), Code::SCHEMA_VIOLATION);
            continue;
        };
        expected.push(json!(response.invocation_id));
        assert_eq!(result(&response), json!(expected));
    }
}

#[tokio::test]
async fn memory_outlasts_a_call_and_its_failure_but_not_a_crash() {
    let stack = stack_with(EVALUATE, json!({})).await;
    let first = stack.send(request("global kept; kept = 7")).await;
    assert_eq!(first.execution_metadata.start.as_deref(), Some("resident"));
    assert_eq!(first.attempts, 1);
    for (failing, exit_code) in [("1 / 0", 1), ("sys.exit(64)", 64), ("sys.exit('no')", 1)] {
        let error = stack.send(request(failing)).await.error.unwrap();
        assert_eq!(error.code, Code::TOOL_FAILED);
        assert_eq!(error.details["exit_code"], exit_code);
    }
    let later = stack.send(request("assert kept == 7")).await;
    assert_eq!(result(&later), result(&first));

    for (crash, expected) in [
        ("os._exit(0)", Code::TOOL_FAILED),
        ("os.kill(os.getpid(), 9)", Code::SIGNALLED),
    ] {
        let before = serving_process(&stack).await;
        let crashed = stack
            .send(request(&format!("print('last words'); {crash}")))
            .await;
        assert_eq!(log_of(&stack, &crashed).await, "last words\n");
        let error = crashed.error.unwrap();
        assert_eq!(error.code, expected);
        assert!(error.message.contains("last words"), "{error}");
        assert_eq!(error.details["may_have_acted"], true);
        assert_ne!(serving_process(&stack).await, before);
    }
}

#[tokio::test]
async fn a_process_serves_one_tenant_version_set_of_limits_and_credential() {
    let stack = python_stack_builder().await.start().await;
    let put_secret = async |value: &str| {
        let credential =
            json!({"kind": "env", "name": "SECRET", "hosts": ["localhost"], "value": value});
        stack
            .admin_request("PUT", "/v1/credentials/secret", credential)
            .await;
    };
    put_secret("the-first-secret-value").await;
    let mut permissions = stack.shell_manifest("t", "", json!({}))["permissions"].take();
    permissions["credentials"] = json!([{"name": "secret", "env": "SECRET", "expose": true}]);
    permissions["network"] = json!([{"host": "localhost"}]);
    add_function(&stack, EVALUATE, json!({"permissions": permissions})).await;
    let mut seen = vec![serving_process(&stack).await];
    assert_eq!(serving_process(&stack).await, seen[0]);

    put_secret("the-second-secret-value").await;
    let printed = stack.send(request("print(os.environ['SECRET'])")).await;
    assert!(!log_of(&stack, &printed).await.contains("secret-value"));
    seen.push(result(&printed));
    let less_memory =
        json!({"parameters": {"code": "pass"}, "resource_limits": {"memory_mb": 200}});
    seen.push(result(&stack.call_as(&stack.key, "t", less_memory).await));
    add_function(&stack, EVALUATE, json!({})).await;
    seen.push(serving_process(&stack).await);

    let mut shared = stack.shell_manifest("shared", "", json!({}));
    shared["run"] = json!({
        "kind": "python",
        "handler": "main.py:run",
        "resident": true,
        "files": {"main.py": format!("{PRELUDE}def run(): return PROCESS")},
        "env": shared["run"]["env"],
    });
    let shared = toolbus_core::manifest::read(shared.to_string().as_bytes()).unwrap();
    stack.operator.register(&shared).await.unwrap();
    for key in [
        stack.key.clone(),
        stack.new_key(json!({"tenant_id": "other"})).await,
    ] {
        seen.push(result(&stack.call_as(&key, "shared", json!({})).await));
    }
    let distinct: std::collections::HashSet<_> = seen.iter().collect();
    assert_eq!(distinct.len(), 6, "{seen:?}");
}

#[tokio::test]
async fn a_slow_call_of_a_plain_function_does_not_hold_up_the_next() {
    let stack = stack_with(EVALUATE, json!({})).await;
    let slow = stack
        .submit(request("note(PROCESS); asyncio.run(gate())"))
        .await;
    stack.wait_for_effects(1).await;
    assert_ne!(serving_process(&stack).await, json!(stack.effects()[0]));
    stack.open_gate();
    assert_success(&stack.wait_for_outcome(&slow).await);
}

#[tokio::test]
async fn async_calls_run_side_by_side_and_keep_their_own_logs_files_and_contexts() {
    let stack = stack_with(EVALUATE_ASYNC, json!({})).await;
    serving_process(&stack).await;
    let own_things = "name = context.invocation_id; print('before', name); note(name); await gate(); \
        print('after', name); context.source(title=name); context.save(name); \
        assert name in Path(os.environ['TOOLBUS_CONTEXT']).read_text(); \
        Path(os.environ['TOOLBUS_OUT'], 'own.txt').write_text(name)";
    let calls =
        (0..5).map(|number| stack.send(request(own_things).with_id(format!("call-{number}"))));
    let open_when_all_run = async {
        stack.wait_for_effects(5).await;
        stack.open_gate();
    };
    let (responses, ()) = tokio::join!(join_all(calls), open_when_all_run);
    for response in &responses {
        let name = response.invocation_id.as_deref().unwrap();
        assert_eq!(result(response), result(&responses[0]));
        assert_eq!(
            log_of(&stack, response).await,
            format!("before {name}\nafter {name}\n")
        );
        assert_eq!(response.sources[0].title.as_deref(), Some(name));
        let previews: Vec<_> = response
            .artifacts
            .iter()
            .map(|file| file.preview.as_deref())
            .collect();
        assert_eq!(previews, [Some(name)]);
    }
}

#[tokio::test]
async fn files_that_could_be_anothers_fail_the_calls_and_reach_nobody() {
    let source = format!("OUT = Path(os.environ['TOOLBUS_OUT'])\n{EVALUATE_ASYNC}");
    let stack = stack_with(&source, json!({})).await;
    let write = "(OUT / 'report.txt').write_text('private')";
    assert_eq!(stack.send(request(write)).await.artifacts.len(), 1);

    let writer = stack
        .submit(request(&format!("{write}; note('written'); await gate()")))
        .await;
    stack.wait_for_effects(1).await;
    let bystander = stack.send(request("pass")).await;
    stack.open_gate();
    for response in [bystander, stack.wait_for_outcome(&writer).await] {
        assert!(response.artifacts.is_empty());
        assert!(
            response
                .error
                .unwrap()
                .message
                .contains("nobody knows whose")
        );
    }
    assert!(stack.send(request("pass")).await.artifacts.is_empty());
}

#[tokio::test]
async fn a_task_that_serves_several_calls_gives_none_the_file_or_the_log_of_another() {
    let source = format!(
        r#"
jobs = asyncio.Queue()
def save(name):
    print(name)
    Path(os.environ["TOOLBUS_OUT"], name).write_text("")
async def serve():
    while True:
        await asyncio.to_thread(save, await jobs.get())
        jobs.task_done()
{EVALUATE_ASYNC}"#
    );
    let stack = stack_with(&source, json!({})).await;
    let alone = stack
        .send(request(
            "await asyncio.gather(asyncio.to_thread(save, 'own'))",
        ))
        .await;
    assert_eq!(alone.artifacts.len(), 1, "{alone:?}");
    assert_eq!(log_of(&stack, &alone).await, "own\n");

    let create = "task = asyncio.create_task(serve()); note('created'); await gate()";
    let creator = stack.submit(request(create)).await;
    stack.wait_for_effects(1).await;
    let other = stack
        .send(request("jobs.put_nowait('private'); await jobs.join()"))
        .await;
    stack.open_gate();
    for response in [other, stack.wait_for_outcome(&creator).await] {
        assert!(response.artifacts.is_empty());
        assert!(!log_of(&stack, &response).await.contains("private"));
        let error = response.error.unwrap();
        assert!(error.message.contains("nobody knows whose"), "{error}");
    }
}

#[tokio::test]
async fn a_call_that_writes_to_the_folder_of_an_earlier_call_fails() {
    let stack = stack_with(EVALUATE, json!({})).await;
    let remember = "global out; out = Path(os.environ['TOOLBUS_OUT'])";
    assert_success(&stack.send(request(remember)).await);

    let write = "out.mkdir(parents=True, exist_ok=True); (out / 'report.txt').write_text('')";
    let error = stack.send(request(write)).await.error.unwrap();
    assert!(error.message.contains("again in each call"), "{error}");

    let repaired = stack.send(request(&format!("{remember}; {write}"))).await;
    assert_eq!(repaired.artifacts.len(), 1, "{repaired:?}");
}

#[tokio::test]
async fn a_call_gets_what_its_threads_and_forks_write_and_nothing_that_another_left() {
    let source = format!(
        "import io, multiprocessing, threading\nOUT = Path(os.environ['TOOLBUS_OUT'])\n{EVALUATE}"
    );
    let stack = stack_with(&source, json!({})).await;
    let helpers = "
sys.stdout = io.TextIOWrapper(sys.stdout.buffer)
def write(name): print(name); Path(os.environ['TOOLBUS_OUT'], name).write_text('')
for kind in [multiprocessing.get_context('fork').Process, threading.Thread]:
    helper = kind(target=write, args=[kind.__name__]); helper.start(); helper.join()
def late():
    asyncio.run(gate()); (OUT / 'late').write_text(''); note('written')
    while not (DIR / 'next').exists(): time.sleep(0.02)
    print('private', flush=True)
global leftover; leftover = threading.Thread(target=late); leftover.start()";
    let first = stack.send(request(helpers)).await;
    let names: Vec<_> = first.artifacts.iter().flat_map(|file| &file.name).collect();
    assert_eq!(names, ["ForkProcess", "Thread"], "{first:?}");
    assert_eq!(log_of(&stack, &first).await, "Thread\n");

    stack.open_gate();
    stack.wait_for_effects(1).await;
    let next = stack
        .send(request("(DIR / 'next').touch(); leftover.join()"))
        .await;
    assert_eq!((result(&next), next.artifacts.len()), (result(&first), 0));
    assert_eq!(log_of(&stack, &next).await, "");
}

#[tokio::test]
async fn a_plain_function_and_its_threads_get_the_answers_to_their_requests() {
    let source = format!("from concurrent.futures import ThreadPoolExecutor\n{EVALUATE}");
    let stack = stack_with(&source, json!({})).await;
    let cite = "context.source('main'); list(ThreadPoolExecutor(4).map(context.source, 'abcd'))";
    for _ in 0..2 {
        let response = stack.send(request(cite)).await;
        let cited = response.sources.iter();
        let mut titles: Vec<_> = cited.flat_map(|source| &source.title).collect();
        titles.sort();
        assert_eq!(titles, ["a", "b", "c", "d", "main"], "{response:?}");
    }
}

#[tokio::test]
async fn an_exit_in_a_task_ends_only_the_call_that_awaits_it() {
    let source = format!("async def leave(): sys.exit(64)\n{EVALUATE_ASYNC}");
    let stack = stack_with(&source, json!({})).await;
    let process = serving_process(&stack).await;
    let error = stack
        .send(request("await asyncio.gather(leave())"))
        .await
        .error
        .unwrap();
    assert_eq!(error.details["exit_code"], 64);
    assert_eq!(serving_process(&stack).await, process);
}

#[tokio::test]
async fn too_many_bytes_of_files_fail_the_call_and_a_false_frame_ends_the_process() {
    let stack = stack_with(EVALUATE, json!({})).await;
    let process = serving_process(&stack).await;
    let large =
        "for name in 'ab': Path(os.environ['TOOLBUS_OUT'], name).write_bytes(bytes(30 << 20))";
    assert_eq!(code(&stack.send(request(large)).await), Code::TOO_LARGE);
    assert_eq!(serving_process(&stack).await, process);

    let for_no_call = "sys.modules['toolbus_host.resident_call'].current_call().outbox.send(b'log', 999, b''); time.sleep(600)";
    assert_eq!(
        code(&stack.send(request(for_no_call)).await),
        Code::OUTCOME_UNKNOWN
    );
    assert_ne!(serving_process(&stack).await, process);
}

#[tokio::test]
async fn an_input_file_is_there_for_its_call_alone() {
    let stack = stack_with(EVALUATE, json!({})).await;
    std::fs::write(stack.dir.path().join("in.txt"), "quiet").unwrap();
    let file = stack.command_json(&["artifact", "put", "in.txt"]).await;
    let shout = "global path; path = Path(file); \
        Path(os.environ['TOOLBUS_OUT'], 'out.txt').write_text(path.read_text().upper())";
    let process = serving_process(&stack).await;
    let response = stack.call("t", json!({"code": shout, "file": file})).await;
    assert_eq!(result(&response), process);
    assert_eq!(response.artifacts[0].preview.as_deref(), Some("QUIET"));
    let next = stack.send(request("assert not path.exists()")).await;
    assert_eq!((result(&next), next.artifacts.len()), (process, 0));
}

#[tokio::test]
async fn a_timeout_or_a_cancel_stops_a_plain_function_and_replaces_its_process() {
    let stack = stack_with(EVALUATE, json!({})).await;
    let first = serving_process(&stack).await;
    let timed_out = stack
        .send(request_with_timeout("print('stuck'); time.sleep(600)", 1.0))
        .await;
    assert_eq!(code(&timed_out), Code::TIMEOUT);
    assert_eq!(count_processes_with(&stack.process_marker()), 0);

    let id = stack
        .submit(request("note(PROCESS); time.sleep(600)"))
        .await;
    stack.wait_for_effects(1).await;
    assert_ne!(json!(stack.effects()[0]), first);
    stack.http.cancel(&id).await.unwrap();
    assert_eq!(code(&stack.wait_for_outcome(&id).await), Code::CANCELLED);
    assert_eq!(count_processes_with(&stack.process_marker()), 0);
}

#[tokio::test]
async fn a_cancel_or_a_timeout_spares_the_neighbours_and_then_their_process_ends() {
    let stack = stack_with(EVALUATE_ASYNC, json!({})).await;
    let first = serving_process(&stack).await;
    let neighbour = stack
        .submit(request("note('neighbour'); await gate()"))
        .await;
    let cancelled = stack
        .submit(request("note('cancelled'); await gate(); note('went on')"))
        .await;
    stack.wait_for_effects(2).await;
    let timed_out = stack
        .send(request_with_timeout("await gate(); note('went on')", 0.5))
        .await;
    assert_eq!(code(&timed_out), Code::TIMEOUT);
    stack.http.cancel(&cancelled).await.unwrap();
    assert_eq!(
        code(&stack.wait_for_outcome(&cancelled).await),
        Code::CANCELLED
    );

    stack.open_gate();
    assert_eq!(result(&stack.wait_for_outcome(&neighbour).await), first);
    stack.wait_until_no_tool_runs().await;
    assert_eq!(stack.effects().len(), 2);
    assert_ne!(serving_process(&stack).await, first);
}

#[tokio::test]
async fn a_call_that_ignores_its_cancel_ends_only_with_its_process() {
    let source = format!(
        "async def stubborn():\n    while True:\n        try: await asyncio.sleep(600)\n        \
        except asyncio.CancelledError: note('ignored')\n{EVALUATE_ASYNC}"
    );
    let stack = stack_with(&source, json!({})).await;
    serving_process(&stack).await;
    let neighbour = stack
        .submit(request("note('neighbour'); await gate()"))
        .await;
    let stubborn = stack
        .submit(request("note('stubborn'); await stubborn()"))
        .await;
    stack.wait_for_effects(2).await;
    stack.http.cancel(&stubborn).await.unwrap();
    stack.wait_for_effects(3).await;

    stack.open_gate();
    assert_success(&stack.wait_for_outcome(&neighbour).await);
    assert_eq!(
        code(&stack.wait_for_outcome(&stubborn).await),
        Code::CANCELLED
    );
    assert_eq!(count_processes_with(&stack.process_marker()), 0);
}

#[tokio::test]
async fn the_process_keeps_its_limits_and_stops_when_idle() {
    let stack = python_stack_builder()
        .await
        .set("TOOLBUS_RESIDENT_IDLE_SECONDS", 1)
        .start()
        .await;
    add_function(&stack, EVALUATE, json!({"limits": {"memory_mb": 64}})).await;
    let hungry = stack
        .send(request("held = b'x' * (200 << 20); time.sleep(600)"))
        .await;
    let error = hungry.error.unwrap();
    assert_eq!(
        (error.code, &error.details["limit"]),
        (Code::RESOURCE_LIMIT, &json!("memory_mb"))
    );

    serving_process(&stack).await;
    stack.wait_until_no_tool_runs().await;
}

#[tokio::test]
async fn a_frozen_workers_function_is_gone_before_its_call_runs_elsewhere() {
    let stack = python_stack_builder()
        .await
        .set("TOOLBUS_LEASE_SECONDS", SHORT_LEASE_SECONDS)
        .start()
        .await;
    add_function(&stack, EVALUATE, json!({"idempotent": true})).await;
    // The lock on the file is held for as long as the process that took it lives.
    let alone = "import fcntl; held = open(DIR / 'lock', 'a'); \
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB); note(PROCESS); asyncio.run(gate())";
    let id = stack.submit(request(alone)).await;
    stack.wait_for_effects(1).await;
    stack.workers[0].signal(Signal::STOP);
    let _replacement = stack.add_node("worker", &[]).await;
    eventually("the call runs again, or fails to", async || {
        stack.effects().len() > 1 || stack.count_executions("status IS NOT NULL").await == 1
    })
    .await;
    stack.open_gate();
    assert_ne!(
        result(&stack.wait_for_outcome(&id).await),
        json!(stack.effects()[0])
    );
    stack.workers[0].signal(Signal::CONT);
}

#[tokio::test]
async fn a_slow_import_is_waited_for_and_a_broken_one_is_reported() {
    let stack = stack_with(&format!("asyncio.run(gate())\n{EVALUATE}"), json!({})).await;
    let id = stack.submit(request("pass")).await;
    stack.wait_until_waiting_for(&id, "upstream").await;
    stack.open_gate();
    let response = stack.wait_for_outcome(&id).await;
    assert_success(&response);
    assert_eq!(response.attempts, 1);

    add_function(&stack, "import no_such_module", json!({})).await;
    let error = stack.send(request("pass")).await.error.unwrap();
    assert_eq!(error.code, Code::TOOL_FAILED);
    assert!(
        error.message.contains("No module named 'no_such_module'"),
        "{error}"
    );
    assert!(!error.message.contains("importlib"), "{error}");
    assert!(!error.details.contains_key("may_have_acted"));
}
